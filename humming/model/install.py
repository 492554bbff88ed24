"""Puts quantized layers into a model of transformers, and keeps that model's methods true."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from humming.checkpoint.reader import QUANTIZATION_KEYS
from humming.model.dequantize import dequantize_layers
from humming.model.names import StoredNames, owner
from humming.model.routing import restore_blocks, route_blocks
from humming.model.save import save_model
from humming.model.training import train


def untie(model: nn.Module, layers: Collection[str]) -> None:
    """Or else transformers' `tie_weights` would put a float weight in place of a packed one."""
    parts: dict[str, Any] = {
        name: part for name, part in model.named_modules() if hasattr(part, "all_tied_weights_keys")
    }
    for name, part in parts.items():
        ties = part.all_tied_weights_keys
        prefix = f"{name}." if name else ""
        kept = {a: b for a, b in ties.items() if owner(prefix + a) not in layers and owner(prefix + b) not in layers}
        if kept == ties:
            continue
        part.all_tied_weights_keys = kept
        part._tied_weights_keys = dict(kept)
        # Other readers of a saved model go by the config. In T5 the same key also scales the logits.
        if not kept and not getattr(part.config, "is_encoder_decoder", False):
            part.config.tie_word_embeddings = part.config.get_text_config().tie_word_embeddings = False


def install(model: Any, layers: Mapping[str, nn.Module], names: StoredNames) -> None:
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    route_blocks(model)
    if layers and hasattr(model, "all_tied_weights_keys"):
        model.save_pretrained = partial(save_model, model, names)
        # transformers forbids these two casts for all quantized models. Our layers follow them.
        model.half = partial(nn.Module.half, model)
        model.float = partial(nn.Module.float, model)
        model.train, model.dequantize = partial(train, model), partial(dequantize, model)


def dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    """Makes the model a float model again, in place, and returns it. `dtype` is that of the decoded weights."""
    dequantize_layers(model, dtype)
    restore_blocks(model)
    for name in ("save_pretrained", "half", "float", "train", "dequantize"):
        vars(model).pop(name, None)
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.remove_quantization_config(model)
    parts = [part.config for part in model.modules() if hasattr(part, "all_tied_weights_keys")]
    for config in (*parts, model.config.get_text_config()):
        for key in (*QUANTIZATION_KEYS, "_is_quantized"):
            vars(config).pop(key, None)
    return model
