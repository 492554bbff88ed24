"""The files of a model folder: JSON, and safetensors in one file or in shards. Nothing here unpickles."""

import json
import os
import reprlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from humming.checkpoint.base import CheckpointError, blame, option

MAX_JSON_BYTES = 128 << 20


def as_path(path: object) -> Path:
    """An empty name would otherwise stand for the current folder."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {path!r}; expected a model's folder, as a string or a Path")
    if path == "":
        raise FileNotFoundError("path is ''; expected a model's folder")
    return Path(path).expanduser()


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; empty if there is no such file."""
    if not path.is_file():
        return {}
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise CheckpointError(f"{path}: has {size} bytes; at most {MAX_JSON_BYTES} are accepted")
    try:
        content = json.loads(path.read_bytes())  # given bytes, json detects the encoding and a byte-order mark
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path}: holds {reprlib.repr(content)}; expected a JSON object")
    return content


@contextmanager
def open_tensors(path: Path, wanted: str) -> Iterator[Any]:
    if not path.is_file():
        raise CheckpointError(f"{path}: cannot read {wanted}: the file is missing")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        cause = describe_truncation(path) or error
        raise CheckpointError(f"{path}: cannot read {wanted}: the file is damaged or incomplete ({cause})") from error


def describe_truncation(path: Path) -> str | None:
    """Where a safetensors file is cut off, if its header is whole. The library does not say."""
    with path.open("rb") as file, suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, MAX_JSON_BYTES)))
        header.pop("__metadata__", None)
        ends, size = {name: 8 + length + item["data_offsets"][1] for name, item in header.items()}, path.stat().st_size
        _, first_lost = min((end, name) for name, end in ends.items() if end > size)
        return f"it has {size} of {max(ends.values())} bytes, and ends in {first_lost}"
    return None


def read_index(index: Path) -> dict[str, Path]:
    with blame(index):
        weight_map = option(read_json(index), "weight_map", dict)
        for name, shard in weight_map.items():
            # The name is judged, not where it leads: in the hub's cache every file is a link out of the folder.
            if not isinstance(shard, str) or PurePath(shard).anchor or ".." in PurePath(shard).parts:
                raise ValueError(f"{name} is said to be in {shard!r}; expected a file inside the model's folder")
    return {name: index.parent / shard for name, shard in weight_map.items()}


def locate_tensors(folder: Path) -> dict[str, Path]:
    """The file of each tensor: from model.safetensors, else from an index, else from every safetensors file."""
    usual = folder / "model.safetensors"
    indexes = sorted(folder.glob("*.safetensors.index.json"), key=lambda path: path.stem != f"{usual.name}.index")
    if indexes and not usual.is_file():
        return read_index(indexes[0])
    paths = [usual] if usual.is_file() else sorted(folder.glob("*.safetensors"))
    if not paths:
        raise CheckpointError(f"{folder}: has no .safetensors file; pickled weights (.bin, .pt) are never read")
    located: dict[str, Path] = {}
    for path in paths:
        with open_tensors(path, "its list of tensors") as file:
            names = file.keys()
        for name in names:
            if located.setdefault(name, path) != path:
                raise CheckpointError(f"{path}: {name} is also in {located[name].name}, and no index chooses one")
    return located


class TensorFiles:
    """A folder's tensors. A file is mapped only while tensors read from it live, so a model is never all in memory."""

    def __init__(self, folder: Path) -> None:
        self.paths = locate_tensors(folder)
        modules = defaultdict(list)
        for name in self.paths:
            module, _, leaf = name.rpartition(".")
            modules[module].append(leaf)
        self.leaves: dict[str, list[str]] = dict(modules)

    def read(self, name: str) -> torch.Tensor:
        with open_tensors(self.paths[name], name) as file:
            return file.get_tensor(name)

    def read_modules(self, modules: Sequence[str]) -> dict[str, dict[str, torch.Tensor]]:
        """Each module's tensors by their last name. A file is opened once: with many experts its header is long."""
        by_file = defaultdict(list)
        for module in modules:
            for leaf in self.leaves[module]:
                by_file[self.paths[f"{module}.{leaf}"]].append((module, leaf))
        tensors: dict[str, dict[str, torch.Tensor]] = {module: {} for module in modules}
        for path, wanted in by_file.items():
            with open_tensors(path, ".".join(wanted[0])) as file:
                for module, leaf in wanted:
                    tensors[module][leaf] = file.get_tensor(f"{module}.{leaf}")
        return tensors

    def describe(self, *modules: str) -> str:
        """The files that hold some modules, for messages."""
        paths = {self.paths[f"{module}.{leaf}"] for module in modules for leaf in self.leaves.get(module, ())}
        return ", ".join(map(str, sorted(paths)))
