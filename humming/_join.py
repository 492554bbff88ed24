"""Joins packed linear layers that share their input into one product. No weight or scale changes its value."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from humming import standard
from humming._functional import packing
from humming._projections import Packed
from humming.activation import Activation
from humming.config import QuantConfig
from humming.experts import concatenate_rows, per_row, repack_gated
from humming.linear import Linear
from humming.mlp import MLP
from humming.standard import Tensors


def join_linears(layers: Sequence[Linear]) -> Linear:
    """A layer whose output is those of `layers` side by side. Raises a ValueError if one product cannot give that."""
    _check_settings(layers)
    config, tensors = _joined_tensors(layers)
    first = layers[0]
    fold = all(layer.layer_config.folded for layer in layers)
    joined = Linear(*packing.repack(tensors, config, len(tensors["weight"]), first.in_features, first.dtype, fold))
    joined.may_fall_back = all(layer.may_fall_back for layer in layers)
    joined.batch_invariant, joined.fast_accumulation = first.batch_invariant, first.fast_accumulation
    return joined


def mlp_from_linears(gate: Linear, up: Linear | None, down: Linear, activation: Activation | str) -> MLP:
    """The MLP down(f(gate(x), up(x))). Raises a ValueError if gate and up cannot be joined.

    `up` is None if `gate` holds all gate rows and then all up rows, or if the function is not gated.
    The result shares the memory of `down`, and for an ungated function that of `gate`.
    """
    activation = Activation.parse(activation)
    first = [gate] if up is None else [gate, up]
    _check_settings([*first, down])
    if up is not None and not activation.gated:
        raise ValueError(f"up must be None for {activation}, which has one input")
    if up is not None and up.out_features != gate.out_features:
        raise ValueError(f"gate and up must have as many rows, got {gate.out_features} and {up.out_features}")
    if activation.gated:
        config, tensors = _joined_tensors(first, halves=True)
        fold = all(layer.layer_config.folded for layer in first)
        w13: Packed = repack_gated(tensors, config, gate.in_features, gate.dtype, fold=fold)
    else:
        w13 = _packed(gate)
    mlp = MLP(w13, _packed(down), activation)
    mlp.w13.may_fall_back = all(layer.may_fall_back for layer in first)
    mlp.w2.may_fall_back = down.may_fall_back
    mlp.batch_invariant, mlp.fast_accumulation = gate.batch_invariant, gate.fast_accumulation
    return mlp


def _packed(layer: Linear) -> Packed:
    packed = {name: tensor for name, tensor in layer._buffers.items() if tensor is not None}
    return layer.layer_config, packed if layer.bias is None else packed | {"bias": layer.bias.detach().to(layer.dtype)}


def _require_one(what: str, values: Sequence[object]) -> None:
    if any(value != values[0] for value in values):
        raise ValueError(f"layers with different {what} cannot be joined, got {', '.join(map(str, values))}")


def _check_settings(layers: Sequence[Linear]) -> None:
    if not layers or not all(isinstance(layer, Linear) for layer in layers):
        raise TypeError(f"only humming.Linear layers can be joined, got {[type(layer).__name__ for layer in layers]}")
    _require_one("devices", [layer._packed("weight").device for layer in layers])
    if layers[0]._packed("weight").is_meta:
        raise ValueError("layers on the meta device cannot be joined, since they have no values")
    for name in ("dtype", "batch_invariant", "fast_accumulation"):
        _require_one(name, [getattr(layer, name) for layer in layers])


def _joined_tensors(layers: Sequence[Linear], halves: bool = False) -> tuple[QuantConfig, Tensors]:
    """The standard tensors of all rows. With `halves`, no scale is shared between the upper and the lower half."""
    _require_one("in_features", [layer.in_features for layer in layers])
    _require_one("formats", [per_row(layer.config) for layer in layers])
    _require_one("types of scales", [layer.layer_config.scale_dtype for layer in layers])
    parts = [layer._unpack() for layer in layers]
    for name in standard.INPUT_KEYS:
        _require_one(f"static scales ({name})", [part[name].item() for part in parts if name in part])
    orders = [(part["g_idx"].tolist() if "g_idx" in part else None, part["weight_scale"].shape[1:]) for part in parts]
    if layers[0].config.group_size and any(order != orders[0] for order in orders):
        raise ValueError("layers with different column orders (g_idx) cannot be joined")

    # Blocks are kept where they can be, since one kernel needs them.
    sizes = [layer.out_features for layer in layers]
    block = layers[0].config.group_size_n
    cuts = [sum(sizes) // 2] if halves else sizes[:-1]
    is_shared = all(layer.config.group_size_n == block for layer in layers)
    keeps_blocks = block and is_shared and all(size % block == 0 for size in cuts)
    config = per_row(layers[0].config)
    tensors = concatenate_rows(
        [(layer.config, part) for layer, part in zip(layers, parts, strict=True)], layers[0].in_features
    )
    if keeps_blocks:
        config = replace(config, group_size_n=block)
        tensors["weight_scale"] = tensors["weight_scale"][::block]
    if any(layer.bias is not None for layer in layers):
        zeros = tensors["weight"].new_zeros(sum(sizes), dtype=layers[0].dtype).split(sizes)
        biases = [zero if layer.bias is None else layer.bias for layer, zero in zip(layers, zeros, strict=True)]
        tensors["bias"] = torch.cat([bias.detach().to(zeros[0]) for bias in biases])
    return config, tensors
