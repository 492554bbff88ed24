"""What vLLM calls for every batch. Nothing here waits for the GPU, and a dense call is one operator."""

import json
import math
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from humming import _ops
from humming._autograd import may_be_differentiated
from humming.config import HADAMARD_BLOCK_SIZES, MAX_FEATURES, Format, LayerConfig, QuantConfig, ceil_div
from humming.dtypes import TORCH_DTYPES, DataType
from humming.experts import ExpertsConfig
from humming.planner import Plan, legal_launches
from humming.vllm.enums import GemmType, InputQuantizationMode
from humming.vllm.expressions import NO_FUNCTION, recognise

_DEFAULT_BLOCK_SIZE = 64  # vLLM uses this if no row of the table applies.
# With at most so many routes for each expert, blocks of that many routes are the fastest.
_SMALL_BLOCKS = {1 / 5: 1, 20: 32, 44: 64}
_NO_FIELDS = Format.decode(0)
_ROTATIONS: dict[int | None, int] = {
    **dict.fromkeys((None, 0, 1), 0),
    **{size: _NO_FIELDS._replace(log2_hadamard=size.bit_length() - 1).encode() for size in HADAMARD_BLOCK_SIZES},
}


class PreparedLayer:
    """A LayerConfig, with the attributes that vLLM reads."""

    pad_shape_n = pad_shape_k = 0

    def __init__(self, layer: LayerConfig, input_quant_mode: InputQuantizationMode, invariant_plan: int) -> None:
        self.layer, self.input_quant_mode, self.invariant_plan = layer, input_quant_mode, invariant_plan
        self.shape_n, self.shape_k = layer.shape_n, layer.shape_k
        self.num_experts = layer.num_experts if isinstance(layer, ExpertsConfig) else 0
        self.b_dtype = replace(layer.quant.weight, is_unsigned=not layer.quant.weight.is_floating_point_type)
        self.c_dtype = DataType.from_torch_dtype(layer.dtype)
        self.a_dtype = layer.quant.activation or self.c_dtype
        self.fp4_activation = layer.quant.fp4_activation
        # The rotation is left out, because vLLM passes its size to the call that should apply it.
        self.format_code = layer.format_code ^ _ROTATIONS[layer.quant.hadamard_block_size]
        self.input_width = Format.decode(layer.format_code).input_width(layer.shape_k)

    def __repr__(self) -> str:
        return f"PreparedLayer({self.layer})"


def _rotation(size: int | None) -> int:
    if size not in _ROTATIONS:
        raise ValueError(f"hadamard_block_size must be None, 0, 1 or one of {HADAMARD_BLOCK_SIZES}, got {size!r}")
    return _ROTATIONS[size]


def get_heuristics_config(
    layer_config: PreparedLayer,
    use_f16_accum: bool = False,
    use_batch_invariant: bool = False,
    gemm_type: GemmType | str = GemmType.DENSE,
) -> list[list[Any]]:
    """Rows of [low, high, choice], which tell vLLM the block size to sort `low < routes <= high` routes into.

    The planner chooses the rest. A block is as large as a tile, because padding costs nothing and a tile cannot span
    two blocks. While routes seldom share an expert, each is a block, which lets the GEMV kernel run.
    """
    limits = [0, *(math.ceil(routes * max(layer_config.num_experts, 1)) for routes in _SMALL_BLOCKS), MAX_FEATURES**2]
    sizes = [*_SMALL_BLOCKS.values(), _wide_tile(layer_config.layer)]
    return [[*span, {"block_shape": [size]}] for span, size in zip(pairwise(limits), sizes, strict=True)]


@lru_cache(maxsize=64)
def _wide_tile(layer: LayerConfig) -> int:
    """The tokens of Hopper's narrowest expert tile above the small blocks. Other GPUs' tiles nearly divide it."""
    shape = (1, layer.shape_n, layer.shape_k)
    plan = Plan(family="wgmma", row_groups=1, residency=1)
    launches = legal_launches(layer.quant, *shape, dtype=layer.dtype, gpu="H200", experts=1, plan=plan)
    return min((each.plan.tokens for each in launches if each.plan.tokens > max(_SMALL_BLOCKS.values())), default=128)


_parse_json = lru_cache(maxsize=256)(json.loads)


@torch.compiler.assume_constant_result  # torch.compile cannot trace a JSON parser.
def _is_batch_invariant(compute_config: str) -> bool:
    return bool(_parse_json(compute_config).get("use_batch_invariant"))


def _fp4_inputs(
    config: PreparedLayer, inputs: Tensor, input_scale: Tensor | None, input_scale_2: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The operators' x and x_scale. They take codes and scale bytes in one row, where a caller has two tensors."""
    if inputs.dtype != torch.uint8:
        return inputs, input_scale_2 if config.input_quant_mode.has_tensor_scale else None
    if input_scale is None or input_scale.dtype == torch.float32:  # from may_process_input or may_quant_input
        return inputs, input_scale if input_scale_2 is None else input_scale_2
    rows = len(inputs)
    k = config.shape_k
    scale_bytes = input_scale.view(torch.uint8)
    shapes = [[rows, ceil_div(k, 2)], [rows, ceil_div(k, config.layer.quant.group_size or k)]]
    if (given := [list(inputs.shape), list(scale_bytes.shape)]) != shapes:
        raise ValueError(f"4-bit inputs and the bytes of their input_scale must have the shapes {shapes}, got {given}")
    scales_at = ceil_div(k, _ops.TILE_COLUMNS) * _ops.TILE_COLUMNS // 2
    width = config.input_width
    gaps = [inputs.new_zeros(rows, size) for size in (scales_at - shapes[0][1], width - scales_at - shapes[1][1])]
    return torch.cat([inputs, gaps[0], scale_bytes, gaps[1]], 1), input_scale_2


def humming_forward(
    config: PreparedLayer,
    inputs: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    bias: Tensor | None = None,
    weight_scale_2: Tensor | None = None,
    input_scale: Tensor | None = None,
    input_scale_2: Tensor | None = None,
    hadamard_block_size: int | None = None,
    outputs: Tensor | None = None,
    locks: Tensor | None = None,
    compute_config: str | None = None,
    tuning_config: str | None = None,
    valid_shape_m: int = 0,
    sorted_ids: Tensor | None = None,
    expert_ids: Tensor | None = None,
    num_tokens_padded: Tensor | None = None,
    top_k: int = 1,
    expert_layout: Tensor | None = None,
) -> Tensor:
    """Runs the GEMM of a prepared weight, or of one projection of experts.

    16-bit inputs are first rotated by `hadamard_block_size`, and quantized if the format says so.
    """
    if weight_scale_2 is None:
        raise ValueError("weight_scale_2 must be the tensor that prepare_and_transform_humming_tensors gave, got None")
    code, n, k = config.format_code, config.shape_n, config.shape_k
    if hadamard_block_size:
        code |= _rotation(hadamard_block_size)
    if config.fp4_activation:
        inputs, input_scale = _fp4_inputs(config, inputs, input_scale, input_scale_2)
    plan = config.invariant_plan if compute_config and _is_batch_invariant(compute_config) else 0
    if not config.num_experts:
        if outputs is None:
            needs_grad = is_grad_enabled() and (inputs.requires_grad or (bias is not None and bias.requires_grad))
            operator = _ops.gemm if needs_grad or may_be_differentiated() else _ops.gemm_no_grad
            return operator(inputs, weight, weight_scale_2, bias, code, n, k, plan, input_scale)
        _ops.gemm_out(outputs, inputs, weight, weight_scale_2, bias, code, n, k, plan, input_scale)
        return outputs

    if getattr(config.layer, "gated", False):
        raise ValueError("these experts were packed for fused_moe; set HUMMING_VLLM_FUSED_MOE=0")
    if outputs is None:
        outputs = inputs.new_empty(inputs.shape[0] * top_k, n, dtype=config.layer.dtype)
    block_size, offsets, counts = 0, None, None
    if expert_layout is None:
        if tuning_config is None:
            raise ValueError("tuning_config must be the table of get_heuristics_config, as JSON, got None")
        sizes = (row["block_shape"][0] for low, high, row in _parse_json(tuning_config) if low < valid_shape_m <= high)
        block_size = next(sizes, _DEFAULT_BLOCK_SIZE)
    elif expert_layout.numel() == config.num_experts:
        counts = expert_layout
    else:
        offsets = expert_layout
    _ops.moe_gemm(
        *(outputs, inputs, weight, weight_scale_2, bias, code, n, k),
        *(sorted_ids, expert_ids, num_tokens_padded, block_size, top_k, offsets, counts),
        *(None, valid_shape_m, plan, input_scale),
    )
    return outputs


def may_process_input(
    config: PreparedLayer,
    inputs: Tensor,
    outputs: Tensor | None = None,
    token_scales: Tensor | None = None,
    hadamard_block_size: int | None = None,
    layout: str = "normal",
    expert_tokens: Tensor | None = None,
    scatter_idx: Tensor | None = None,
    num_valid_tokens: Tensor | None = None,
    activation_type: str | None = None,
    activation_impl: str | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Applies an activation function, the rotation and any quantization to [rows, columns], in one pass.

    Returns the values, their scales per group, and their scales per token, or the static one given as `token_scales`.
    4-bit values have their group scales in the same rows.
    `outputs` is a buffer that need not be used. With the layout "scatter", row r goes to the rows `scatter_idx[r]`.
    """
    if layout not in ("normal", "scatter", "grouped_mask") or (layout == "scatter") != (scatter_idx is not None):
        given = f"{layout!r} with{'out' * (scatter_idx is None)} scatter_idx"
        raise ValueError(f"layout must be 'normal', 'grouped_mask', or 'scatter' with scatter_idx, got {given}")
    quant = config.layer.quant
    rotation = _rotation(hadamard_block_size)
    function = recognise(activation_type, activation_impl)
    values = inputs
    scales = None
    if quant.activation or rotation or function != NO_FUNCTION:
        rows = inputs.shape[0]
        k = config.shape_k
        if outputs is None or scatter_idx is not None or config.fp4_activation:
            outputs = inputs.new_empty(rows, config.input_width, dtype=TORCH_DTYPES.get(config.a_dtype, torch.uint8))
        if quant.activation and not quant.activation_scale_type and config.fp4_activation != "mxfp4":
            # The scales are stored group-major, which is how the GEMM loads them.
            scales = inputs.new_empty(ceil_div(k, quant.activation_group_size or k), rows, dtype=torch.float32).t()
        used_rows = None
        if num_valid_tokens is not None and scatter_idx is None:
            used_rows = num_valid_tokens.view(torch.int32)[:1]  # the low word
        code = config.format_code | rotation
        _ops.quantize_activations_out(outputs, scales, inputs, code, token_scales, None, *function, used_rows)
        values = outputs

    if scatter_idx is not None:
        # Entries that are not in use go to a row that no expert has: the first past the valid ones, or a spare one.
        target = scatter_idx.clamp(-1, scatter_idx.numel())
        target = target.long() if num_valid_tokens is None else torch.minimum(target, num_valid_tokens)
        values = _scatter(values, target)
        scales = None if scales is None else _scatter(scales, target)
    if quant.activation_group_size:
        return values, scales, None
    return values, None, token_scales if scales is None else scales


def _scatter(rows: Tensor, target: Tensor) -> Tensor:
    result = rows.new_empty(target.numel() + 1, rows.shape[1])
    # torch moves an element for each thread, so wide ones are faster. It has no kernel for 8-bit floats.
    size = rows.element_size()
    if rows.stride(1) != 1:
        result[target] = rows[:, None]
    else:
        is_aligned = all(count * size % 8 == 0 for count in (rows.shape[1], rows.stride(0), rows.storage_offset()))
        words = torch.int64 if is_aligned else torch.uint8
        result.view(words)[target] = rows.view(words)[:, None]
    return result[:-1]


def may_quant_input(config: PreparedLayer, inputs: Tensor, **keywords: Any) -> tuple[Tensor, Tensor | None]:
    """`may_process_input`, returning the values and the `input_scale` of `humming_forward`."""
    values, group_scales, token_scales = may_process_input(config, inputs, **keywords)
    return values, token_scales if group_scales is None else group_scales


def process_input(
    inputs: Tensor,
    quant_mode: str = "none",
    hadamard_block_size: int | None = None,
    activation_type: str | None = None,
    activation_impl: str | None = None,
) -> tuple[Tensor, None, None]:
    """The activation function and the rotation of `may_process_input`, without a layer or any quantization."""
    if quant_mode != InputQuantizationMode.Disabled:
        raise ValueError(f"quant_mode must be 'none', got {quant_mode!r}; may_process_input quantizes for a layer")
    code = LayerConfig(QuantConfig("int8"), inputs.dtype, 1, 1).format_code | _rotation(hadamard_block_size)
    function = recognise(activation_type, activation_impl)
    return _ops.quantize_activations(inputs, code, None, None, *function)[0], None, None
