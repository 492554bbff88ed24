"""Marlin's GEMMs, in each order of arguments that callers use. The workspace and the tuning hints are not read."""

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_exporting

from humming._autograd import may_be_differentiated, write
from humming.marlin._ops import (
    WithoutGradient,
    marlin_experts,
    marlin_linear,
    marlin_linear_no_grad,
    marlin_linear_out,
    operator,
)
from humming.standard.marlin import WeightType, scalar_types, type_id


def _check_rows(a: Tensor, size_m: int, size_k: int) -> None:
    if not isinstance(a, Tensor):
        raise TypeError(f"a must be a float16 or bfloat16 tensor, got {type(a).__name__}")
    if a.shape != (size_m, size_k):
        raise ValueError(f"a must have shape [size_m, size_k] = [{size_m}, {size_k}], got {list(a.shape)}")


def _as_passed(b_scales: Tensor) -> Tensor:
    """Views e8m0 scales as bytes, because torch's stable ABI lacks that type."""
    if not isinstance(b_scales, Tensor):
        raise TypeError(f"b_scales must be a tensor, got {type(b_scales).__name__}")
    return b_scales.view(torch.uint8) if b_scales.dtype is torch.float8_e8m0fnu else b_scales


def _needs_grad(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def multiply(
    a: Tensor,
    c: Tensor | None,
    b_q_weight: Tensor,
    b_bias: Tensor | None,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
    b_q_type: WeightType,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool = True,
    is_zp_float: bool = False,
) -> Tensor:
    """Runs every dense call. Decoding is bound by host time, so each line here costs for each layer and token."""
    _check_rows(a, size_m, size_k)
    arguments = (
        *(a, b_q_weight, b_bias, _as_passed(b_scales), global_scale, b_zeros, g_idx, perm),
        *(type_id(b_q_type), size_n, size_k, is_k_full, is_zp_float),
    )
    needs_grad = is_grad_enabled() and _needs_grad(a, c, b_bias, b_scales, global_scale, b_zeros)
    if needs_grad or (c is None and may_be_differentiated()):
        if c is None:
            return marlin_linear(*arguments)
        if c.shape != (size_m, size_n):
            raise ValueError(f"the output must have shape [{size_m}, {size_n}], got {list(c.shape)}")
        if (c.dtype, c.device) != (a.dtype, a.device):
            raise ValueError(f"the output must be {a.dtype} on {a.device}, like a, got {c.dtype} on {c.device}")
        return c.copy_(marlin_linear(*arguments))
    if c is None:
        return marlin_linear_no_grad(*arguments)
    write(marlin_linear_out, (c, *arguments))
    return c


@operator(writes="c")
def marlin_gemm(
    a: Tensor,
    c: Tensor | None,
    b_q_weight: Tensor,
    b_bias: Tensor | None,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros: Tensor | None,
    workspace: Tensor | None,
    b_q_type: WeightType,
    size_m: int,
    size_n: int,
    size_k: int,
    use_atomic_add: bool = False,
    use_fp32_reduce: bool = False,
    is_zp_float: bool = False,
) -> Tensor:
    """Returns a W + bias as [size_m, size_n], in `c` if that is given. An absent tensor is None or empty."""
    weight = b_q_weight, b_bias, b_scales, global_scale, b_zeros
    return multiply(a, c, *weight, None, None, b_q_type, size_m, size_n, size_k, True, is_zp_float)


@operator(writes="output")
def moe_wna16_marlin_gemm(
    input: Tensor,
    output: Tensor | None,
    b_qweight: Tensor,
    b_bias: Tensor | None,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_qzeros: Tensor | None,
    workspace: Tensor | None,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_past_padded: Tensor,
    topk_weights: Tensor,
    moe_block_size: int,
    top_k: int,
    mul_topk_weights: bool,
    b_q_type: WeightType,
    size_m: int,
    size_n: int,
    size_k: int,
    use_atomic_add: bool,
    use_fp32_reduce: bool,
    is_zp_float: bool,
    thread_k: int = -1,
    thread_n: int = -1,
    blocks_per_sm: int = -1,
) -> Tensor:
    """Route i multiplies row i // top_k of `input` by its expert, into row i. Rows without an expert are left alone."""
    _check_rows(input, size_m, size_k)
    if not 1 <= top_k <= 2**30 // max(size_m, 1):
        raise ValueError(f"top_k must be at least 1, and size_m * top_k at most 2^30, got {size_m} * {top_k}")
    if size_n < 1 or size_n not in b_scales.shape[-1:]:
        raise ValueError(f"b_scales must have shape [experts, groups, {size_n}], got {list(b_scales.shape)}")
    if mul_topk_weights and topk_weights is None:
        raise ValueError("mul_topk_weights needs topk_weights, got None")
    out = input.new_empty(size_m * top_k, size_n) if output is None else output
    weights = topk_weights if mul_topk_weights else None
    arguments = (
        *(out, input, b_qweight, b_bias, _as_passed(b_scales), global_scale, b_qzeros),
        *(sorted_token_ids, expert_ids, num_tokens_past_padded, weights, moe_block_size, top_k),
        *(type_id(b_q_type), size_n, size_k, is_zp_float),
    )
    floats = input, b_bias, b_scales, global_scale, b_qzeros, weights
    if is_grad_enabled() and _needs_grad(out, *floats):
        with torch.set_grad_enabled(is_exporting()):  # an exported graph loses `WithoutGradient`, so it fails at once
            marlin_experts(*arguments)
        return WithoutGradient.apply(out, *floats)
    write(marlin_experts, arguments)
    return out


# ---- `gptq_marlin_gemm`, which has had four orders ----


@operator()
def gptq_marlin_gemm_v1(
    a: Tensor,
    b_q_weight: Tensor,
    b_scales: Tensor,
    b_zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
    workspace: Tensor | None,
    b_q_type: WeightType,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool,
    has_zp: bool = False,
    use_fp32_reduce: bool = False,
    is_zp_float: bool = False,
) -> Tensor:
    """The order of TGI and early GPTQModel. `b_q_type` may also be a number of bits, 4 or 8."""
    kind = type_id(b_q_type)
    if kind == 4:
        kind = scalar_types.uint4 if has_zp else scalar_types.uint4b8
    elif kind == 8:
        kind = scalar_types.uint8 if has_zp else scalar_types.uint8b128
    weight = b_q_weight, None, b_scales, None, b_zeros if has_zp else None
    return multiply(a, None, *weight, g_idx, perm, kind, size_m, size_n, size_k, is_k_full, is_zp_float)


@operator(writes="c")
def gptq_marlin_gemm_v2(
    a: Tensor,
    c: Tensor | None,
    b_q_weight: Tensor,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
    workspace: Tensor | None,
    b_q_type: WeightType,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool = True,
    use_atomic_add: bool = False,
    use_fp32_reduce: bool = False,
    is_zp_float: bool = False,
) -> Tensor:
    """The order of SGLang and older vLLM."""
    weight = b_q_weight, None, b_scales, global_scale, b_zeros
    return multiply(a, c, *weight, g_idx, perm, b_q_type, size_m, size_n, size_k, is_k_full, is_zp_float)


@operator(writes="c")
def gptq_marlin_gemm_v3(
    a: Tensor,
    c: Tensor | None,
    b_q_weight: Tensor,
    b_bias: Tensor | None,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
    workspace: Tensor | None,
    b_q_type: WeightType,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool = True,
    use_atomic_add: bool = False,
    use_fp32_reduce: bool = False,
    is_zp_float: bool = False,
) -> Tensor:
    """The order of GPTQModel and later vLLM, which adds a bias."""
    weight = b_q_weight, b_bias, b_scales, global_scale, b_zeros
    return multiply(a, c, *weight, g_idx, perm, b_q_type, size_m, size_n, size_k, is_k_full, is_zp_float)


@operator(writes="c")
def gptq_marlin_gemm_v4(
    a: Tensor,
    c: Tensor | None,
    b_q_weight: Tensor,
    b_bias: Tensor | None,
    b_scales: Tensor,
    a_scales: Tensor | None,
    global_scale: Tensor | None,
    b_zeros: Tensor | None,
    g_idx: Tensor | None,
    perm: Tensor | None,
    workspace: Tensor | None,
    b_q_type: WeightType,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool = True,
    use_atomic_add: bool = False,
    use_fp32_reduce: bool = False,
    is_zp_float: bool = False,
) -> Tensor:
    """The order that adds `a_scales`, which must be absent."""
    if a_scales is not None and a_scales.numel():
        raise ValueError(
            f"a_scales must be None or empty, got shape {list(a_scales.shape)}: Marlin's layout for 8-bit activations "
            "is not supported; humming.Linear has such formats"
        )
    weight = b_q_weight, b_bias, b_scales, global_scale, b_zeros
    return multiply(a, c, *weight, g_idx, perm, b_q_type, size_m, size_n, size_k, is_k_full, is_zp_float)
