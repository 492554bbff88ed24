"""The operators that the compiler pass puts into vLLM's graphs. They are private to the plugin."""

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.utils.torch_utils import direct_register_custom_op

from humming import _ops
from humming.config import Format
from humming.vllm.plugin.router import FusedRunner, rule_of

_HALVES = 1  # the `gating` of a row whose first half is the gate
_LIBRARY = torch.library.Library("humming_vllm", "DEF")


def _gated_gemm(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    format: int,
    n: int,
    k: int,
    plan: int,
    function: int,
    residual: Tensor | None,
) -> Tensor:
    """The second product of an MLP. The activation function runs in the pass that prepares its input."""
    if Format.decode(format).activation:
        values, scales = _ops.quantize_activations(x[:0], format, None, None, function, _HALVES)
        values = values.new_empty(len(x), values.shape[1])
        # The scales are stored group-major, which is how the GEMM loads them.
        scales = scales.new_empty(scales.shape[1], len(x)).t() if scales.dim() == 2 else None
        _ops.quantize_activations_out(values, scales, x, format, None, None, function, _HALVES)
    else:
        values, scales = _ops.quantize_activations(x, format, None, None, function, _HALVES)[0], None
    return _ops.fused_gemm_no_grad(
        *(values, weight, weight_scale, bias, format, n, k, plan, scales, None), *(None, 0.0, residual)
    )


def _experts(
    x: Tensor,
    layer_name: moe_runner._layer_name_type,
    norm_weight: Tensor | None,
    norm_eps: float,
    residual: Tensor | None,
) -> Tensor:
    """A layer of experts that holds its own gate. One compiled graph serves many layers, and some may not be fused."""
    runner = moe_runner.get_layer_from_name(moe_runner._resolve_layer_name(layer_name))
    if isinstance(runner, FusedRunner) and runner.gate is not None and (rule := rule_of(runner.router)):
        return runner.forward_fused(x, rule, norm_weight, norm_eps, residual)
    x = x.clone() if norm_weight is None else F.rms_norm(x, norm_weight.shape, norm_weight, norm_eps)
    y = runner._forward_impl(x, x, None, None)  # This may overwrite x.
    return y if residual is None else y + residual


def _gated_gemm_fake(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, format: int, n: int, *others: object
) -> Tensor:
    return x.new_empty(x.shape[0], n)


def _experts_fake(x: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape)


direct_register_custom_op("gated_gemm", _gated_gemm, fake_impl=_gated_gemm_fake, target_lib=_LIBRARY)
direct_register_custom_op("experts", _experts, fake_impl=_experts_fake, target_lib=_LIBRARY)
gated_gemm = torch.ops.humming_vllm.gated_gemm.default
experts = torch.ops.humming_vllm.experts.default
