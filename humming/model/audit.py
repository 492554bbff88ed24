"""Refuses a folder whose tensors do not fit its model: missing ones, wrong ones, and ones that nothing would use."""

import math
import re
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch

from humming.checkpoint import CheckpointError
from humming.checkpoint.base import blame
from humming.checkpoint.leftovers import INPUT_LEAVES, OUTPUT_LEAVES, is_unused, refuse_tensors
from humming.model.names import owner
from humming.model.sources import Sources
from humming.standard import PLAIN_FLOATS, WIDE_FLOATS

PREDICTION_LAYER_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")


def audit(sources: Sources, is_saved_class: bool) -> None:
    """A class other than the saved one may lack or add whole parts, such as heads. transformers lists those."""
    state, model = sources.state, sources.model
    missing = {name for name in state.keys() - sources.of.keys() if owner(name) not in sources.quantized_experts}
    report = SimpleNamespace(missing_keys=missing, unexpected_keys=set(sources.unused.values()))
    model._adjust_missing_and_unexpected_keys(report)  # removes what the architecture declares ignorable
    unused = [key for key, name in sources.unused.items() if name in report.unexpected_keys]
    missing = report.missing_keys
    if not is_saved_class:
        stored_parts = {part_of(model, name) for name in (*sources.shapes, *sources.quantized_experts)}
        model_parts = {part_of(model, name) for name in state}
        missing = {name for name in missing if part_of(model, name) in stored_parts or not is_head(model, name)}
        unused = [key for key in unused if part_of(model, sources.unused[key]) in model_parts]

    for name in state:
        if name in missing:
            raise missing_error(sources, name)
        if name in sources.shapes:
            check_tensor(sources, name)
    check_unused(sources, unused)


def part_of(model: Any, name: str) -> str:
    """The child of the model, or of its base model, that holds a tensor."""
    return name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]


def is_head(model: Any, name: str) -> bool:
    is_outside = model.base_model is not model and not name.startswith(f"{model.base_model_prefix}.")
    return is_outside or part_of(model, name) == "pooler"


def missing_error(sources: Sources, name: str) -> CheckpointError:
    module, _, leaf = name.rpartition(".")
    if (source := sources.of.get(f"{module}.weight")) and not source.converter:
        stored = owner(next(iter(source.keys)))
        return CheckpointError(f"{sources.describe(source)}: {stored}: the tensor {leaf} is missing")
    files = sources.files
    found = ", ".join(files.leaves.get(module, ["no tensors"]))
    where = files.describe(module) or sources.checkpoint.folder
    others = f"; nothing uses the stored {min(sources.unused)}" if sources.unused and module not in files.leaves else ""
    return CheckpointError(f"{where}: the tensor {name} is missing; its module has {found}{others}")


def check_tensor(sources: Sources, name: str) -> None:
    source, empty, files = sources.of[name], sources.state[name], sources.files
    for key in source.keys.keys() - sources.coded.keys():
        dtype = files.dtype(key)
        if dtype not in PLAIN_FLOATS if empty.is_floating_point() else dtype.is_floating_point:
            expected = " or ".join(map(str, WIDE_FLOATS if empty.is_floating_point() else [empty.dtype]))
            raise CheckpointError(f"{files.paths[key]}: {key} has type {dtype}; expected {expected}")
    if (shape := sources.shapes[name]) != list(empty.shape):
        key = next(iter(source.keys))
        subject = f"{name}, which is made from {key}," if source.converter or source.stacked else key
        raise CheckpointError(
            f"{sources.describe(source)}: {subject} has shape {shape}; config.json implies {list(empty.shape)}"
        )


def check_unused(sources: Sources, unused: Collection[str]) -> None:
    checkpoint = sources.checkpoint
    refused = []
    for key in unused:
        if is_unused(key):
            checkpoint.warn("its scales for the KV cache or for attention are not used; those keep 16 bits")
        elif key.rpartition(".")[2] in (*INPUT_LEAVES, *OUTPUT_LEAVES) and math.prod(sources.files.shape(key)) == 1:
            checkpoint.warn("it has a scale for rounding activations, but no quantized weight to use it", owner(key))
        elif predicts_ahead(checkpoint.text_config, key):
            checkpoint.warn("its layers for multi-token prediction are not loaded, as transformers does not run them")
        else:
            refused.append(key)
    if refused:
        with blame(sources.files.paths[min(refused)]):
            refuse_tensors(refused, type(sources.model).__name__)


def predicts_ahead(config: Any, key: str) -> bool:
    """Whether a tensor belongs to the multi-token-prediction layers that the config states.

    transformers declares them ignorable too, but for some architectures only at the index that the largest model uses.
    """
    count = next((value for value in map(config.get, PREDICTION_LAYER_KEYS) if isinstance(value, int)), 0)
    layer = re.search(r"(?:^|\.)layers\.([0-9]{1,9})\.", key)
    first = config.get("num_hidden_layers")
    is_appended = layer is not None and isinstance(first, int) and first <= int(layer[1]) < first + count
    return is_appended or (count > 0 and re.search(r"(^|\.)mtp(_layers)?\.", key) is not None)


def check_values(sources: Sources, name: str, tensor: torch.Tensor) -> None:
    """A buffer may hold infinity, as the bound of a clamp does."""
    if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta:
        extremes = torch.stack(tensor.detach().aminmax())
        if extremes.isnan().any() or (extremes.isinf().any() and isinstance(sources.state[name], torch.nn.Parameter)):
            source = sources.of[name]
            subject = name if source.converter or source.stacked else next(iter(source.keys))
            raise CheckpointError(f"{sources.describe(source)}: {subject} holds NaN or infinity as {tensor.dtype}")
