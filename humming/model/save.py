"""Writes a model as safetensors with `quant_method: "humming"`, one layer at a time."""

import copy
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from humming.checkpoint import QuantizedWeight
from humming.checkpoint.base import Json
from humming.checkpoint.experts import FUSED_PROJECTIONS
from humming.checkpoint.files import as_path
from humming.checkpoint.humming import describe_model, describe_module
from humming.checkpoint.stacks import split, unstack
from humming.linear import Linear
from humming.model.experts import Experts
from humming.model.folder import replacing
from humming.model.names import StoredNames

if TYPE_CHECKING:
    from transformers import PreTrainedModel

NamedTensors = Iterator[tuple[str, torch.Tensor]]


def save_model(
    model: "PreTrainedModel",
    names: StoredNames,
    save_directory: str | os.PathLike[str],
    *,
    max_shard_size: int | str = "5GB",
    safe_serialization: bool = True,
    extra_files: Iterable[Path] = (),
) -> None:
    """The `save_pretrained` of a model with quantized layers. If it fails, the folder stays as it was.

    `extra_files`, such as a tokenizer's, are copied into the folder in the same step.
    """
    if not safe_serialization:
        raise ValueError("safe_serialization is False, but a quantized model is saved only as safetensors")
    limit, contents = parse_size(max_shard_size), Contents(model, names)
    with replacing(as_path(save_directory)) as folder:
        for path in extra_files:
            shutil.copyfile(path, folder / path.name)
        write_shards(folder, contents.tensors(), limit)
        config = copy.deepcopy(model.config)
        config.quantization_config = describe_model(contents.formats)
        config.dtype, config.architectures = model.dtype, [type(model).__name__]
        config.to_json_file(folder / "config.json")
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMGT]?)(I?)B?", str(size).strip().upper())
    if not match or not float(match[1]):
        raise ValueError(f"max_shard_size is {size!r}; expected a number of bytes, or a size such as '5GB'")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


class Contents:
    """A model's tensors under their stored names. Reading them fills `formats`, where a float layer has None."""

    def __init__(self, model: "PreTrainedModel", names: StoredNames) -> None:
        self.model, self.names = model, names
        self.formats: dict[str, Json | None] = {}
        self._seen: set[int] = set()

    def tensors(self) -> NamedTensors:
        return self._walk("", self.model)

    def _walk(self, name: str, module: nn.Module) -> NamedTensors:
        if isinstance(module, Linear):
            weight = QuantizedWeight(module.config, module.state_dict(), module.out_features, module.in_features)
            yield from self._quantized(self.names.module(name), weight)
        elif isinstance(module, Experts):
            yield from self._experts(name, module)
        else:
            yield from self._plain(name, module)
            for child_name, child in module.named_children():
                yield from self._walk(f"{name}.{child_name}".removeprefix("."), child)

    def _quantized(self, stored: str, weight: QuantizedWeight) -> NamedTensors:
        self.formats[stored] = describe_module(weight)
        return ((f"{stored}.{leaf}", tensor) for leaf, tensor in weight.tensors.items())

    def _experts(self, name: str, module: Experts) -> NamedTensors:
        moe = module.moe
        w13, w2 = (
            QuantizedWeight(part.config, part.state_dict(), part.layer_config.shape_n, part.layer_config.shape_k)
            for part in (moe.w13, moe.w2)
        )
        where = self.names.expert_modules(name, moe.num_experts)
        for projection, part in zip(where.projections, (*split(w13), w2), strict=True):
            for stored, weight in zip(where.names(projection), unstack(part), strict=True):
                yield from self._quantized(stored, weight)

    def _plain(self, name: str, module: nn.Module) -> NamedTensors:
        own: dict[str, torch.Tensor] = {}
        module._save_to_state_dict(own, f"{name}." if name else "", keep_vars=True)
        where = self.names.experts.get(name)
        for key, tensor in own.items():
            leaf = key.rpartition(".")[2]
            if leaf in FUSED_PROJECTIONS:
                self.formats[where.prefix if where else name] = None
            elif leaf == "weight" and tensor.dim() == 2 and not isinstance(module, nn.Embedding):
                self.formats[self.names.module(name)] = None
            if id(tensor) in self._seen:  # a tied weight is stored once
                continue
            self._seen.add(id(tensor))
            if where and where.count and leaf in FUSED_PROJECTIONS:
                projections = where.parts(leaf)
                for projection, part in zip(projections, tensor.chunk(len(projections), 1), strict=True):
                    yield from zip((f"{each}.weight" for each in where.names(projection)), part, strict=True)
            else:
                yield self.names.tensor(key), tensor


def write_shards(folder: Path, tensors: NamedTensors, limit: int) -> None:
    """Holds one shard in the CPU's memory at a time."""
    shard: dict[str, torch.Tensor] = {}
    written: list[list[str]] = []
    size = total = 0

    def flush() -> None:
        try:
            save_file(shard, folder / str(len(written)), metadata={"format": "pt"})
        except SafetensorError as error:  # a full disk, for one
            raise OSError(f"the weights cannot be written: {error}") from error
        written.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            flush()
            size = 0
        shard[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()

    count = len(written)
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(written):
        file = "model.safetensors" if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
        (folder / str(number)).rename(folder / file).chmod(folder.stat().st_mode & 0o666)  # as the umask says
        weight_map |= dict.fromkeys(keys, file)
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
