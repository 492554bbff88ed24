"""Rounds the layers of a model that is already in memory."""

from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from humming.config import QuantConfig
from humming.dtypes import default_dtype
from humming.model.experts import find_activation, is_experts, round_experts
from humming.model.formats import Formats, assign_formats, find_layers, parse_formats
from humming.model.install import install, untie
from humming.model.layers import round_linear, with_hooks_of
from humming.model.names import StoredNames

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(module: Model, formats: Formats) -> Model:
    """Replaces the linear layers and experts within `module` by quantized ones, and returns it.

    `formats` is what `load_model` takes as `quantize`. Each layer stays on its device and keeps its hooks.
    After an error the module is as it was.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if formats is None:
        raise TypeError("formats is None; expected a format such as 'int4-g128', or a dict of formats by pattern")
    if isinstance(module, nn.Linear):
        raise ValueError("module is itself a linear layer, which cannot be replaced in place; use Linear.from_float")
    layers: dict[str, Any] = find_layers(module)
    embeddings = {id(each.weight) for each in module.modules() if isinstance(each, nn.Embedding)}
    weights = {name: layer.weight for name, layer in layers.items() if not is_experts(layer)}
    tied_heads = {name for name, weight in weights.items() if id(weight) in embeddings}
    # transformers keeps a layer of a 16-bit model in float32 where 16 bits would overflow.
    is_16_bit = hasattr(module, "all_tied_weights_keys") and any(each.element_size() == 2 for each in weights.values())
    float32 = {name for name, weight in weights.items() if is_16_bit and weight.dtype == torch.float32}

    rounded: dict[tuple[nn.Module, tuple[QuantConfig, ...]], nn.Module] = {}  # a shared layer stays shared
    assigned = assign_formats(parse_formats(formats), layers, tied_heads, float32)
    for name, chosen in assigned.items():
        if (layers[name], chosen) not in rounded:
            try:
                rounded[layers[name], chosen] = round_layer(layers[name], chosen)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name}: {error}") from error

    untie(module, assigned)
    earlier = getattr(vars(module).get("save_pretrained"), "args", ())
    names = next((each for each in earlier if isinstance(each, StoredNames)), StoredNames({}, {}))
    install(module, {name: rounded[layers[name], chosen] for name, chosen in assigned.items()}, names)
    return module


def round_layer(layer: Any, formats: tuple[QuantConfig, ...]) -> nn.Module:
    if "forward" in vars(layer):
        raise ValueError("its forward has been replaced, as accelerate does; round a model before it is dispatched")
    weight = next(layer.parameters())
    dtype = default_dtype(weight.device, weight.dtype)
    new: nn.Module
    if is_experts(layer):
        config = layer.config.to_dict() if hasattr(layer, "config") else {}
        new = round_experts(layer, partial(getattr, layer), formats, find_activation(layer, config), dtype)
    else:
        new = round_linear(layer, layer.weight, layer.bias, formats[0], dtype)
    return with_hooks_of(layer, new)
