"""Puts float layers back in place of a model's quantized ones."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from humming.experts import dequantize_experts, gate_rows_first, interleave_rows
from humming.hadamard import rotate
from humming.model.experts import Experts, is_transposed, projection_names, without_parameters
from humming.model.layers import Replacement, ScaledActivation, with_hooks_of
from humming.model.placement import is_offloaded
from humming.standard import WIDE_FLOATS


def dequantize_layers(model: Any, dtype: torch.dtype | None) -> None:
    """Each packed weight is freed once it is decoded. If memory runs out, the model still runs."""
    if dtype is not None and dtype not in WIDE_FLOATS:
        raise ValueError(f"dtype is {dtype!r}; accepted: None, {', '.join(map(str, WIDE_FLOATS))}")
    if dtype is None and {each.dtype for each in model.parameters()} == {torch.float32}:
        dtype = torch.float32  # PEFT's `prepare_model_for_kbit_training` casts parameters, and does not tell the layers
    for names in find_quantized(model):
        layer = model.get_submodule(names[0])
        decoded = float_experts(layer, dtype) if isinstance(layer, Experts) else float_linear(layer, dtype)
        for name in names:
            model.set_submodule(name, with_hooks_of(layer, decoded).train(layer.training))


def find_quantized(model: nn.Module) -> list[list[str]]:
    """The names of each quantized layer, of which a shared one has several. Raises if any cannot be decoded."""
    names: dict[nn.Module, list[str]] = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, Replacement | Experts):
            names.setdefault(layer, []).append(name)
        if is_offloaded(layer):
            raise ValueError(f"{name} is offloaded; load the model on the CPU to dequantize it")
        if isinstance(layer, Experts):
            check_experts(name, layer)
    if any(isinstance(layer, ScaledActivation) for layer in model.modules()):
        warnings.warn(
            "the model keeps AWQ's scales of its activation functions, which transformers does not read back from a "
            "saved float model",
            stacklevel=4,
        )
    return list(names.values())


def check_experts(name: str, layer: Experts) -> None:
    if "replaced" not in vars(layer):
        raise ValueError(f"{name} was pickled without the class of its float experts; save the model and load it again")
    biases = (layer.moe.w13.bias, layer.moe.w2.bias)
    if not getattr(layer.replaced, "has_bias", False) and any(bias is not None and bias.any() for bias in biases):
        raise ValueError(f"{name} has biases, for which {type(layer.replaced).__name__} has no place")


def frozen(tensor: Tensor, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(tensor.to(dtype).contiguous(), requires_grad=False)


def float_linear(layer: Replacement, dtype: torch.dtype | None) -> nn.Module:
    from transformers.pytorch_utils import Conv1D

    dtype = dtype or layer.float_dtype
    sizes = (layer.in_features, layer.out_features)
    with torch.device("meta"):
        new: Any = Conv1D(*sizes[::-1]) if layer.is_transposed else nn.Linear(*sizes)
    new.weight = frozen(layer.float_weight(dtype), dtype)
    new.bias = layer.bias
    if new.bias is not None:  # the same parameter, since an optimizer may hold it
        new.bias.data = new.bias.data.to(dtype)
    new._is_hf_initialized = True
    return new


def float_experts(layer: Experts, dtype: torch.dtype | None) -> nn.Module:
    """The inverse of `float_projections`."""
    new = without_parameters(layer.replaced)
    dtype = dtype or layer.moe.dtype
    for leaf, part in zip(projection_names(new), (layer.moe.w13, layer.moe.w2), strict=True):
        weight = dequantize_experts(part.layer_config, part.weight, part.weight_scale)
        if size := part.config.hadamard_block_size:
            weight = rotate(weight, size)
        bias = weight.new_zeros(weight.shape[:2]) if part.bias is None else part.bias  # packed, gate and up alternate
        if leaf == "gate_up_proj" and getattr(new, "is_concatenated", True):
            bias = gate_rows_first(bias, 1)
        elif leaf == "gate_up_proj":
            weight = interleave_rows(weight, 1)
        new.register_parameter(leaf, frozen(weight.mT if is_transposed(new) else weight, dtype))
        if getattr(new, "has_bias", False):
            new.register_parameter(f"{leaf}_bias", frozen(bias, dtype))
    new._is_hf_initialized = True  # type: ignore[assignment]
    return new
