"""GPTQ, as AutoGPTQ and GPTQModel write it: codes are streams along K, zero points are streams along N."""

from dataclasses import dataclass

import torch

from humming.checkpoint.base import (
    Json,
    QuantizedWeight,
    Tensors,
    WeightSchema,
    bits_option,
    check_integer_codes,
    choice,
    count_groups,
    group_size_option,
    option,
    take,
    take_group_index,
    without_nulls,
)
from humming.checkpoint.contradictions import compare_aliases, uses_zero_points
from humming.checkpoint.patterns import dynamic_overrides
from humming.config import QuantConfig, ceil_div
from humming.standard import WIDE_FLOATS
from humming.standard.stream import pack_stream, unpack_stream

PLANE_WIDTHS = {3: (2, 1), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1)}
LAYOUT_KEYS = ("checkpoint_format", "format")


def default_layout(config: Json) -> str:
    """The layout of a config that has none of the `LAYOUT_KEYS`."""
    return "marlin" if option(config, "is_marlin_format", bool, False) else "gptq"


def has_act_order(config: Json) -> bool:
    """With `static_groups`, columns were rounded in another order, but each kept its group."""
    return option(config, "desc_act", bool, False) and not option(config, "static_groups", bool, False)


def unpack_planes(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Codes along the last dimension, where each `bits` words hold 32 codes, a plane of their bits at a time."""
    runs = words.unflatten(-1, (-1, bits))
    codes = torch.zeros(*runs.shape[:-1], 32, dtype=torch.uint8, device=words.device)
    done = 0  # bits of each code, and so also words of each run
    for width in PLANE_WIDTHS[bits]:
        codes |= unpack_stream(runs[..., done : done + width], width, 32).to(torch.uint8) << done
        done += width
    return codes.flatten(-2)


@dataclass(frozen=True)
class GptqSchema(WeightSchema):
    bits: int
    group_size: int | None
    symmetric: bool
    zeros_less_one: bool  # version 1 stores zero - 1
    needs_group_index: bool = False
    planar: bool = False
    zeros_borrow: bool = False  # the 1 was taken from whole words, so a zero of 0 borrowed from its neighbour

    @classmethod
    def module_config(cls, config: Json, module: str, kind: str = "Linear") -> Json | None:
        overrides = dynamic_overrides(config, module)
        return None if overrides is None else {**config, **without_nulls(overrides)}

    @classmethod
    def from_config(cls, config: Json) -> WeightSchema:
        layout = choice(config, LAYOUT_KEYS, ("gptq", "gptq_v2", "gptq_p"), default_layout(config))
        compare_aliases(config, *LAYOUT_KEYS)
        check_integer_codes(config)
        choice(config, "pack_dtype", ("int32", "torch.int32"), "int32")
        bits = bits_option(config, "bits")
        group_size = group_size_option(config, "group_size", -1)
        shuffled = has_act_order(config)
        writer = str(option(config, "meta", dict, {}).get("quantizer")).lower()
        return cls(
            bits=bits,
            group_size=group_size,
            symmetric=option(config, "sym", bool, True),
            needs_group_index=shuffled and group_size is not None,
            planar=bits in (5, 6, 7) or (bits == 3 and layout == "gptq_p"),
            zeros_less_one=layout == "gptq",
            zeros_borrow=layout == "gptq" and bits in (2, 4, 8) and "gptqmodel" in writer,
        )

    def convert(self, tensors: Tensors) -> QuantizedWeight:
        words, n = take(tensors, "qweight", [torch.int32], [None, None]).shape
        k = tensors["g_idx"].numel() if "g_idx" in tensors else words * 32 // self.bits
        groups = count_groups(k, self.group_size)
        weight = take(tensors, "qweight", [torch.int32], [self._words(k), n]).t()
        if self.planar:
            weight = pack_stream(unpack_planes(weight, self.bits)[:, :k], self.bits)
        standard = {"weight": weight, "weight_scale": take(tensors, "scales", WIDE_FLOATS, [groups, n]).t()}
        standard |= take_group_index(tensors, "g_idx", k, self.group_size, self.needs_group_index)

        # Symmetric files store zero points too. Some hold the other version's midpoint, or were never filled.
        if not self.symmetric or "qzeros" in tensors:
            zeros = self._true_zeros(take(tensors, "qzeros", [torch.int32], [groups, self._words(n)]), n)
            midpoint = 1 << (self.bits - 1)
            placeholders = (-1, 1, self.zeros_less_one - midpoint)
            if not self.symmetric or uses_zero_points("qzeros", zeros.int() - midpoint, placeholders):
                standard["zero_point"] = pack_stream(zeros, self.bits).t()
        config = QuantConfig(weight=f"int{self.bits}", group_size=self.group_size, zero_point="zero_point" in standard)
        return QuantizedWeight(config, standard, n, k)

    def _words(self, codes: int) -> int:
        return ceil_div(codes, 32) * self.bits if self.planar else ceil_div(codes * self.bits, 32)

    def _true_zeros(self, words: torch.Tensor, n: int) -> torch.Tensor:
        largest = (1 << self.bits) - 1
        if self.zeros_borrow:
            one_in_each_field = 0xFFFFFFFF // largest
            return unpack_stream((words.long() + one_in_each_field).int(), self.bits, n)
        zeros = unpack_planes(words, self.bits)[:, :n] if self.planar else unpack_stream(words, self.bits, n)
        return (zeros.int() + int(self.zeros_less_one)) & largest
