"""Gives the fused layer FP8 activations for an FP8 checkpoint, where vLLM's own classes ask for 16 bits."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe
from vllm.model_executor.layers.quantization.utils import humming as theirs
from vllm.model_executor.layers.quantization.utils.humming.schema import humming_is_layer_skipped
from vllm.model_executor.utils import move_parameter, set_kernel_parameter
from vllm.platforms import current_platform

from humming import dtypes
from humming.config import ACTIVATION_GROUP_SIZES
from humming.vllm.inputs import HummingInputSchema


def take_over(method: Any) -> None:
    """vLLM has no registry for the classes of a built-in back end, so this replaces the one that it has chosen."""
    chosen = getattr(method, "experts_cls", None)
    if hasattr(method, "fp8_backend") and chosen and issubclass(chosen, fused_humming_moe.HummingExpertsBase):
        method.experts_cls = _subclass(chosen)


@cache
def _subclass(base: type) -> type:
    name = base.__name__.replace("Humming", "HummingFp8")
    globals()[name] = type(name, (Fp8Experts, base), {"__module__": __name__})  # pickle looks for it here
    return globals()[name]


class Fp8Experts:
    @staticmethod
    def prepare_fp8_weights(layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, *scales: Tensor | None) -> Any:
        """The steps of the base class, which takes no schema for the activations."""
        if (inputs := _inputs(layer, w13_scale)) is None:
            return fused_humming_moe.HummingExpertsBase.prepare_fp8_weights(layer, w13, w2, w13_scale, *scales)
        loaded_as = theirs.stage_moe_weights_for_humming(layer, w13, w2, w13_scale, *scales)
        weights = fused_humming_moe._humming_fp8_weight_schema(layer, w13, w13_scale)
        # With fallback allowed, vLLM would take 16 bits wherever there are groups.
        theirs.convert_to_humming_moe_kernel_format(
            layer, weights, input_schema=inputs, allow_input_schema_fallback=False
        )
        for prefix in ("w13", "w2") if loaded_as != "weight_scale" else ():  # one parameter then has both names
            scale = layer._parameters.pop(f"{prefix}_weight_scale").data
            move_parameter(layer, f"{prefix}_{loaded_as}", f"{prefix}_weight_scale")
            set_kernel_parameter(layer, f"{prefix}_weight_scale", scale)
        return layer.w13_weight, layer.w2_weight, layer.w13_weight_scale, layer.w2_weight_scale


def _inputs(layer: Any, weight_scale: Tensor) -> HummingInputSchema | None:
    """A scale for each group under block scales, and else for each token. None leaves the choice to vLLM."""
    if not humming_is_layer_skipped(envs.VLLM_HUMMING_INPUT_QUANT_CONFIG or {}, layer.layer_name):
        return None
    is_mxfp8 = weight_scale.dtype in (torch.uint8, torch.float8_e8m0fnu)
    _, group_size = getattr(layer, "weight_block_size", None) or (0, 0)
    if is_mxfp8 or group_size not in (0, *ACTIVATION_GROUP_SIZES) or not current_platform.has_device_capability(89):
        return None
    return HummingInputSchema(a_dtype=dtypes.float8e4m3, input_scale_group_size=group_size)
