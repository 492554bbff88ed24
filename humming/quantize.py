"""Quantizes float weights to standard tensors, in plain torch on the weight's device.

Each scale is the best, by squared error, of a few candidates: the one that clips nothing, and some that trade the
largest weights for a finer grid. Candidates are rounded to their stored type first, so the search sees what will run.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from humming import dtypes
from humming.config import QuantConfig, ceil_div, check_shape
from humming.dtypes import DataType
from humming.hadamard import rotate
from humming.standard import PLAIN_FLOATS, Tensors, check_finite, check_tensor, dequantize
from humming.standard.stream import pack_stream, unpack_stream

__all__ = ["dequantize", "pack_stream", "quantize", "unpack_stream"]

# Weights handled at once: few enough for a CPU's cache, and enough to hide a GPU's launches.
_CPU_CHUNK, _GPU_CHUNK = 2**18, 2**25
_CLIPPED_CANDIDATES = 6


def quantize(
    weight: torch.Tensor, config: QuantConfig | str, dtype: torch.dtype | None = None, *, parts: int = 1
) -> Tensors:
    """Quantizes `weight` [N, K] to the standard tensors of `config`, for a layer whose activations are `dtype`.

    `dtype` defaults to the weight's own if that has 16 bits, else to bfloat16 (float16 on a GPU without it).
    int1 always gets float zero points of 0.5, since any integer zero would lose one of the two signs.
    With a `hadamard_block_size`, the weight is rotated first. The caller adds any static `input_scale`.
    The rows may be `parts` stacked weights of equal size. Each then gets its own per-tensor scale.
    """
    config = QuantConfig.parse(config)
    weight = check_tensor("weight", weight, PLAIN_FLOATS)
    if weight.dim() != 2:
        raise ValueError(f"weight must have shape [out_features, in_features], got {list(weight.shape)}")
    check_shape(*weight.shape)
    if not isinstance(parts, int) or parts < 1 or len(weight) % parts:
        raise ValueError(f"parts must divide the {len(weight)} rows of weight, got {parts!r}")
    dtype = dtype or dtypes.default_dtype(weight.device, weight.dtype)
    config.check_dtype(dtype)
    config.check_columns(weight.shape[1])
    if config.hadamard_block_size:
        check_finite("weight", weight)
        rows = ceil_div(_CPU_CHUNK if weight.is_cpu else _GPU_CHUNK, weight.shape[1])
        weight = torch.cat([rotate(part, config.hadamard_block_size) for part in weight.split(rows)])
    if config.weight == dtypes.int1:
        config = replace(config, float_zero_point=True)
    return _Quantizer(weight, config, dtype, len(weight) // parts).run()


def _spacing(values: torch.Tensor, min_normal: float, mantissa_bits: int) -> torch.Tensor:
    """The distance between a float type's numbers around each float32 value."""
    power_of_two = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    return power_of_two.clamp_min_(min_normal).mul_(2.0**-mantissa_bits)


def _nonzero(divisor: torch.Tensor) -> torch.Tensor:
    return divisor.masked_fill(divisor == 0, 1)


def _divide(values: torch.Tensor, divisor: float) -> torch.Tensor:
    """Divides with correct rounding. Given a Python number, a GPU multiplies by its reciprocal instead."""
    return values / values.new_full((), divisor)


class _Grid(NamedTuple):
    """The numbers that each group can be rounded to. Every field is float32 [N, groups]."""

    scale: torch.Tensor  # as it will be stored
    step: torch.Tensor  # the scale times any second scale
    zero: torch.Tensor


class _Quantizer:
    """Quantizes one weight. A scale that several rows share is repeated for each of them until the end."""

    def __init__(self, weight: torch.Tensor, config: QuantConfig, dtype: torch.dtype, tensor_rows: int) -> None:
        self.weight, self.config, self.dtype = weight, config, dtype
        self.n, self.k = weight.shape
        self.bits = config.weight.num_bits
        self.width = min(config.group_size or self.k, self.k)
        self.second_rows = tensor_rows if config.scale_2_type == "tensor" else 1
        self.block_rows = tensor_rows if config.scale_type == "tensor" else min(config.group_size_n or 1, self.n)
        self.magnitudes = config.weight.magnitudes() if config.weight.is_floating_point_type else []
        self.scale_dtype = config.scale_dtype or (DataType.from_any(dtype) if config.group_size else dtypes.float32)

        self.low = self._per_group(lambda _, values: values.amin(-1)).clamp_max_(0)
        self.high = self._per_group(lambda _, values: values.amax(-1)).clamp_min_(0)
        self.peak = torch.maximum(self.high, -self.low)
        if not self.peak.isfinite().all():
            check_finite("weight", weight.float())
        self.full_step = self._full_step()
        self.second = self._second_scale()
        if self.scale_dtype == dtypes.float16 and not config.scale_dtype and not self._scales_fit_float16():
            self.scale_dtype = dtypes.float32

    def run(self) -> Tensors:
        grid = self._search()
        scale = grid.scale[:: self.block_rows].contiguous()
        if self.scale_dtype == dtypes.float8e8m0:
            scale = (scale.view(torch.int32) >> 23).to(torch.uint8)
        else:
            scale = scale.to(dtypes.TORCH_DTYPES[self.scale_dtype])
            if not scale.float().isfinite().all():
                raise ValueError(
                    f"weight reaches {self.peak.max().item():g}, too much for {self.scale_dtype} scales; "
                    "use scale_dtype='float32' or a second scale"
                )
        tensors = {
            "weight": torch.cat([pack_stream(self._codes(grid, *chunk), self.bits) for chunk in self._chunks()]),
            "weight_scale": scale.flatten() if self.config.scale_type == "tensor" else scale,
        }
        if self.config.float_zero_point:
            tensors["zero_point"] = grid.zero.to(self.dtype)
        elif self.config.zero_point:
            tensors["zero_point"] = pack_stream(grid.zero.T.int(), self.bits).T.contiguous()
        if self.config.scale_2_type:
            tensors["weight_scale_2"] = self.second[:: self.second_rows].flatten().contiguous()
        return tensors

    # ---- Walking the weight ----

    def _chunks(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Runs of rows, as float32 [rows, groups, width]. A partial last group is filled with zeros."""
        count = ceil_div(_CPU_CHUNK if self.weight.is_cpu else _GPU_CHUNK, self.k)
        for start in range(0, self.n, count):
            rows = slice(start, start + count)
            values = self.weight[rows].float()
            if self.k % self.width:
                values = F.pad(values, (0, -self.k % self.width))
            yield rows, values.contiguous().unflatten(1, (-1, self.width))

    def _per_group(self, reduce: Callable[[slice, torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return torch.cat([reduce(rows, values) for rows, values in self._chunks()])

    def _pooled(self, values: torch.Tensor, reduce: Callable[[torch.Tensor, int], torch.Tensor]) -> torch.Tensor:
        """Reduces [N, groups] over the rows that share a scale, and gives each of them the result."""
        if self.block_rows == 1:
            return values
        blocks = F.pad(values, (0, 0, 0, -self.n % self.block_rows)).unflatten(0, (-1, self.block_rows))
        return reduce(blocks, 1)[:, None].expand_as(blocks).flatten(0, 1)[: self.n]

    def _mean(self, power: int) -> torch.Tensor:
        """The mean of (|weight| / peak) ** power under each scale. Dividing first keeps it within float32."""
        peak = _nonzero(self._pooled(self.peak, torch.amax))
        norms = self._per_group(lambda rows, values: torch.linalg.vector_norm(values / peak[rows, :, None], power, -1))
        counts = torch.full_like(norms, self.width)
        counts[:, -1:].fill_((self.k - 1) % self.width + 1)
        return self._pooled(norms**power, torch.sum) / self._pooled(counts, torch.sum)

    # ---- Choosing scales ----

    def _full_step(self) -> torch.Tensor:
        """The step at which the codes just span each group."""
        half = 2 ** (self.bits - 1)
        if self.bits == 1:  # two levels are best at plus and minus the mean magnitude
            return self._pooled(self.peak, torch.amax) * (2 * self._mean(1))
        if self.magnitudes:  # the widest types leave their top unused, so that squared errors stay finite
            return _divide(self._pooled(self.peak, torch.amax), min(self.magnitudes[-1], 2.0**32))
        if self.config.zero_point:
            return self._pooled(_divide(self.high / 2 - self.low / 2, half - 0.5), torch.amax)
        low = self._pooled(self.low, torch.amin)
        high = self._pooled(self.high, torch.amax)
        if self.scale_dtype == dtypes.float8e8m0:
            return torch.maximum(_divide(high, half - 1), low / -half)
        # There is one more negative code than positive ones. The scale's sign gives it to the larger side.
        return torch.where(high > -low, high, low) / -half

    def _second_scale(self) -> torch.Tensor:
        """The second scale, as [N, 1] or [1, 1]. It puts the largest first scale at 1, or at e4m3's largest value."""
        if not self.config.scale_2_type:
            return self.peak.new_ones(1, 1)
        largest = self.full_step.abs().amax(1).view(-1, self.second_rows).amax(1)
        largest = largest[:, None].expand(-1, self.second_rows).reshape(-1, 1)
        top = dtypes.float8e4m3.magnitudes()[-1] if self.scale_dtype == dtypes.float8e4m3 else 1
        return _nonzero(_divide(largest, top)).clamp_min_(dtypes.float32.min_normal)

    def _scales_fit_float16(self) -> bool:
        """If they do not, float32 scales cost nothing, since packing stores each relative to its row's largest."""
        largest = (self.full_step / self.second).abs().max().item()
        return largest == 0 or dtypes.float16.min_normal <= largest <= torch.finfo(torch.float16).max / 2

    def _ratios(self) -> Iterator[torch.Tensor | float]:
        """The other candidates, as multiples of the full step."""
        if self.scale_dtype == dtypes.float8e8m0:
            yield from (0.5, 0.25)
        elif self.bits > 1:
            # Gaussian weights are best clipped near (4 + bits) / 3 deviations; go a little further. Where that clips
            # nothing, a slightly finer grid may still happen to fit a small group better.
            gaussian = self._mean(2).sqrt_() * (0.85 * (4 + self.bits) / 3)
            tightest = gaussian.clamp_(2.0**-6, 0.85 if self.magnitudes else 1 - 2.0 ** (1 - self.bits))
            yield from (tightest ** (step / _CLIPPED_CANDIDATES) for step in range(1, _CLIPPED_CANDIDATES + 1))
            # A coarser grid may also fit better: it avoids a float's widest gap, or clipping the positive integers.
            yield from (1.1, 1.5) if self.magnitudes else (1 + 2.0**-self.bits,)

    def _stored(self, scale: torch.Tensor) -> torch.Tensor:
        """Rounds scales to the precision that packing keeps. It rounds away from zero, so that nothing is clipped."""
        if self.scale_dtype == dtypes.float8e8m0:
            scale = scale.clamp(dtypes.float32.min_normal, 2.0**127)
        elif self.scale_dtype == dtypes.float8e4m3:
            top = dtypes.float8e4m3.magnitudes()[-1]
            scale = scale.clamp(-top, top)
        mantissa_bits = self.scale_dtype.mantissa_bits
        if self.config.group_size:
            mantissa_bits = min(mantissa_bits, DataType.from_any(self.dtype).mantissa_bits)
        spacing = _spacing(scale, self.scale_dtype.min_normal, mantissa_bits)
        return scale.abs().div_(spacing).ceil_().mul_(spacing).copysign_(scale)

    def _grid(self, ratio: torch.Tensor | float) -> _Grid:
        scale = self._stored(self.full_step * ratio / self.second)
        step = scale * self.second
        if self.config.zero_point and self.bits > 1:
            top = 2**self.bits - 1
            zero = (top / 2 - (self.high / 2 + self.low / 2) * ratio / _nonzero(step)).clamp_(0, top)
            zero = zero.to(self.dtype).float() if self.config.float_zero_point else zero.round_()
        else:
            zero = torch.full_like(step, 0 if self.magnitudes else 0.5 if self.bits == 1 else 2 ** (self.bits - 1))
        return _Grid(scale, step, zero)

    def _error(self, grid: _Grid) -> torch.Tensor:
        """The squared error of the weights that share each scale, in full steps."""

        def distance(rows: slice, values: torch.Tensor) -> torch.Tensor:
            exact = self._on_grid(grid, rows, values)
            error = self._nearest(exact).sub_(exact)
            error.flatten(1)[:, self.k :].zero_()
            return torch.linalg.vector_norm(error, dim=-1)

        error = (self._per_group(distance) * (grid.step / _nonzero(self.full_step))).square_()
        return self._pooled(error, torch.sum)

    def _search(self) -> _Grid:
        best = self._grid(1.0)
        least = self._error(best)
        for ratio in self._ratios():
            grid = self._grid(ratio)
            error = self._error(grid)
            wins = (error < least) & (grid.step != 0)
            best = _Grid(*(torch.where(wins, new, old) for new, old in zip(grid, best, strict=True)))
            least = torch.where(wins, error, least)
        return best

    # ---- Rounding weights ----

    def _on_grid(self, grid: _Grid, rows: slice, values: torch.Tensor) -> torch.Tensor:
        """The values in units of codes, before rounding."""
        return torch.addcdiv(grid.zero[rows, :, None], values, _nonzero(grid.step[rows, :, None]))

    def _nearest(self, exact: torch.Tensor) -> torch.Tensor:
        if not self.magnitudes:
            return exact.round().clamp_(0, 2**self.bits - 1)
        clipped = exact.clamp(-self.magnitudes[-1], self.magnitudes[-1])
        spacing = _spacing(clipped, self.config.weight.min_normal, self.config.weight.mantissa_bits)
        return clipped.div_(spacing).round_().mul_(spacing)

    def _codes(self, grid: _Grid, rows: slice, values: torch.Tensor) -> torch.Tensor:
        if self.bits == 1:  # by sign: adding the zero point would absorb a small weight
            return (values > 0).flatten(1)[:, : self.k]
        nearest = self._nearest(self._on_grid(grid, rows, values)).flatten(1)[:, : self.k]
        if not self.magnitudes:
            return nearest
        # A code counts the numbers below it: whole binades, then spacings within its own.
        weight_type = self.config.weight
        magnitude = nearest.abs()
        binade = _spacing(magnitude, weight_type.min_normal, 0)
        codes = (binade / weight_type.min_normal).log2_().round_().addcdiv_(magnitude, binade)
        return codes.mul_(2**weight_type.mantissa_bits).add_(nearest < 0, alpha=2 ** (self.bits - 1))
