"""Writes a model as safetensors with `quant_method: "humming"`, one layer at a time."""

import copy
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from humming._module import PackedModule
from humming.checkpoint import QuantizedWeight
from humming.checkpoint.base import Json
from humming.checkpoint.files import as_path, join_name
from humming.checkpoint.humming import describe_model, describe_module, stored_tensors
from humming.checkpoint.reader import QUANTIZATION_KEYS
from humming.checkpoint.stacks import split, unstack
from humming.linear import Linear
from humming.model.experts import Experts
from humming.model.folder import replacing
from humming.model.layers import Replacement
from humming.model.names import StoredNames
from humming.model.placement import device_hook

if TYPE_CHECKING:
    from transformers import PreTrainedModel

NamedTensors = Iterator[tuple[str, torch.Tensor]]

# Keywords of transformers' own `save_pretrained`: those that change nothing here, and those that must stay unset.
NEUTRAL_KEYWORDS = ("save_original_format", "save_peft_format", "token")
UNSET_KEYWORDS = ("distributed_checkpoint", "push_to_hub", "variant")


def save_model(
    model: "PreTrainedModel",
    names: StoredNames,
    save_directory: str | os.PathLike[str],
    *,
    max_shard_size: int | str = "5GB",
    safe_serialization: bool = True,
    extra_files: Iterable[Path] = (),
    is_main_process: bool = True,
    state_dict: Mapping[str, torch.Tensor] | None = None,
    **others: Any,
) -> None:
    """The `save_pretrained` of a model with quantized layers. If it fails, the folder stays as it was.

    `extra_files`, such as a tokenizer's, are copied into the folder in the same step. `state_dict` replaces the values
    of the model's own.
    """
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers then saves only the adapters
        return type(model).save_pretrained(model, save_directory, is_main_process, state_dict, **others)  # type: ignore[arg-type]
    if not safe_serialization:
        raise ValueError("safe_serialization is False, but a quantized model is saved only as safetensors")
    for name, value in others.items():
        if name not in NEUTRAL_KEYWORDS and (name not in UNSET_KEYWORDS or value):
            raise TypeError(f"the save_pretrained of a quantized model does not support {name}={value!r}")
    limit = parse_size(max_shard_size)
    if is_main_process:
        with replacing(as_path(save_directory)) as folder:
            for path in extra_files:
                shutil.copyfile(path, folder / path.name)
            write_model(folder, Contents(model, names, state_dict), limit)


def write_model(folder: Path, contents: "Contents", limit: int, more: Iterable[tuple[str, torch.Tensor]] = ()) -> None:
    """`more` are tensors that the model does not hold."""
    model = contents.model
    write_shards(folder, itertools.chain(contents.tensors(), more), limit)
    config = copy.deepcopy(model.config)
    for part in (config, config.get_text_config()):
        for key in ("auto_map", *QUANTIZATION_KEYS, "transformers_weights"):
            vars(part).pop(key, None)
    config.quantization_config = describe_model(contents.formats)
    config.dtype = model_dtype(model)
    config.architectures = [type(model).__name__]
    if config.dtype == torch.float32 and len(contents.layer_dtypes) == 1:  # the model's type does not tell the layers'
        config.quantization_config["layer_dtype"] = str(*contents.layer_dtypes).removeprefix("torch.")
    config.to_json_file(folder / "config.json")
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")


def model_dtype(model: "PreTrainedModel") -> torch.dtype:
    """transformers takes that of the first parameter, which a 16-bit model may keep in float32."""
    matrices = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.Linear | Replacement))
    return min((module.weight.dtype for module in matrices), key=lambda dtype: dtype.itemsize, default=model.dtype)


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMGT]?)(I?)B?", str(size).strip().upper())
    if not match or not float(match[1]):
        raise ValueError(f"max_shard_size is {size!r}; expected a number of bytes, or a size such as '5GB'")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


class Contents:
    """A model's tensors under their stored names. Reading them fills `formats`, where a float layer has None."""

    def __init__(self, model: Any, names: StoredNames, state: Mapping[str, torch.Tensor] | None = None) -> None:
        self.model, self.names = model, names
        self.formats: dict[str, Json | None] = {}
        self.layer_dtypes: set[torch.dtype] = set()
        self._given = None if state is None else dict(state)
        self._seen: set[int] = set()
        self._groups = {name: group for group in names.converted for name in group[0]}
        self._held: dict[str, torch.Tensor] = {}  # until the rest of their group has come

    def tensors(self) -> NamedTensors:
        yield from self._walk("", self.model)
        yield from self._held.items()
        if self._given:
            raise ValueError(f"state_dict has {min(self._given)}, which is not a tensor of this model")

    def _walk(self, name: str, module: nn.Module) -> NamedTensors:
        if isinstance(module, Linear):
            yield from self.quantized(self.names.module(name), self._weight(name, module))
        elif isinstance(module, Experts):
            yield from self._experts(name, module)
        else:
            yield from self._plain(name, module)
            for child_name, child in module._modules.items():
                yield from self._walk(join_name(name, child_name), child) if child is not None else ()

    def _value(self, name: str, own: torch.Tensor) -> torch.Tensor:
        if self._given is None:
            return own
        given = self._given.pop(name, None)
        if given is None or given.shape != own.shape:
            found = "lacks it" if given is None else f"has the shape {list(given.shape)}"
            raise ValueError(f"the model's {name} has the shape {list(own.shape)}, but state_dict {found}")
        return own if given.is_meta else given

    def _weight(self, name: str, module: PackedModule) -> QuantizedWeight:
        self.layer_dtypes.add(module.dtype)
        tensors = {leaf: self._value(f"{name}.{leaf}", own).cpu() for leaf, own in module.state_dict().items()}
        return QuantizedWeight(module.config, tensors, module.layer_config.shape_n, module.layer_config.shape_k)

    def quantized(self, stored: str, weight: QuantizedWeight) -> NamedTensors:
        self.formats[stored] = describe_module(weight)
        return ((f"{stored}.{leaf}", tensor) for leaf, tensor in stored_tensors(weight).items())

    def _experts(self, name: str, module: Experts) -> NamedTensors:
        moe, gated = module.moe, module.moe.activation.gated
        w13 = self._weight(f"{name}.moe.w13", moe.w13)
        w2 = self._weight(f"{name}.moe.w2", moe.w2)
        where = self.names.expert_modules(name, moe.num_experts, gated)
        for projection, part in zip(where.projections, (*(split(w13) if gated else [w13]), w2), strict=True):
            for stored, weight in zip(where.names(projection), unstack(part), strict=True):
                yield from self.quantized(stored, weight)

    def _plain(self, name: str, module: nn.Module) -> NamedTensors:
        own: dict[str, torch.Tensor] = {}
        module._save_to_state_dict(own, join_name(name, ""), keep_vars=True)
        for key, tensor in own.items():
            leaf = key.rpartition(".")[2]
            if leaf == "down_proj":
                self.formats[where.prefix if (where := self.names.experts.get(name)) else name] = None
            elif leaf == "weight" and tensor.dim() == 2 and not isinstance(module, nn.Embedding):
                self.formats[self.names.module(name)] = None
            value = self._value(key, tensor)
            if id(tensor) in self._seen:  # a tied weight is stored once
                continue
            self._seen.add(id(tensor))
            if value.is_meta and (hook := device_hook(module)):
                value = hook.weights_map[leaf].to(value.dtype)
            yield from self._converted(key, value) if key in self._groups else [(self.names.tensor(key), value)]

    def _converted(self, name: str, tensor: torch.Tensor) -> NamedTensors:
        """What transformers joined, split or reordered goes back to its stored form, such as a module per expert."""
        from transformers.core_model_loading import revert_weight_conversion

        self._held[name] = tensor.detach().cpu()
        members, stored = self._groups[name]
        if all(member in self._held for member in members):
            tensors = {member: self._held.pop(member) for member in members}
            reverted = revert_weight_conversion(self.model, dict(tensors))
            yield from (reverted if reverted.keys() == stored else tensors).items()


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
