"""The files of a model folder: JSON, and safetensors in one file or in shards. Nothing here unpickles."""

import json
import math
import os
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from humming.checkpoint.base import CheckpointError, blame, option

MAX_JSON_BYTES = 128 << 20
MAX_OPEN_FILES = 64
# transformers writes the numbers that JSON lacks as {"__float__": "Infinity"}.
TAGGED_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}
TENSOR_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    **{f"I{dtype.itemsize * 8}": dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)},
    **{f"F{dtype.itemsize * 8}": dtype for dtype in (torch.float16, torch.float32, torch.float64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
}


def as_path(path: object) -> Path:
    """An empty name would otherwise stand for the current folder."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {path!r}; expected a model's folder, as a string or a Path")
    if path == "":
        raise FileNotFoundError("path is ''; expected a model's folder")
    return Path(path).expanduser()


def untag_float(value: dict[str, Any]) -> Any:
    return TAGGED_FLOATS.get(str(value["__float__"]), value) if value.keys() == {"__float__"} else value


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; empty if there is no such file."""
    if not path.is_file():
        return {}
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise CheckpointError(f"{path}: has {size} bytes; at most {MAX_JSON_BYTES} are accepted")
    try:
        # Given bytes, json detects the encoding and a byte-order mark.
        content = json.loads(path.read_bytes(), object_hook=untag_float)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path}: holds {reprlib.repr(content)}; expected a JSON object")
    return content


@contextmanager
def reading(path: Path, wanted: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        if not path.is_file():
            raise CheckpointError(f"{path}: cannot read {wanted}: the file is missing") from error
        if not isinstance(error, SafetensorError):
            raise
        cause = describe_truncation(path) or error
        raise CheckpointError(f"{path}: cannot read {wanted}: the file is damaged or incomplete ({cause})") from error


def describe_truncation(path: Path) -> str | None:
    """Where a safetensors file is cut off, if its header is whole. The library does not say."""
    with path.open("rb") as file, suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, MAX_JSON_BYTES)))
        header.pop("__metadata__", None)
        ends = {name: 8 + length + item["data_offsets"][1] for name, item in header.items()}
        size = path.stat().st_size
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


class TensorFiles:
    """A folder's tensors. Reading one copies it, so neither its file nor its neighbours stay in memory.

    They are those of model.safetensors, else of an index, else of every safetensors file.
    """

    def __init__(self, folder: Path) -> None:
        self._open_files: dict[Path, Any] = {}
        self.paths: dict[str, Path] = {}
        self.leaves: dict[str, list[str]] = {}
        usual = folder / "model.safetensors"
        indexes = sorted(folder.glob("*.safetensors.index.json"), key=lambda path: path.stem != f"{usual.name}.index")
        if indexes and not usual.is_file():
            self._set_paths(read_index(indexes[0]))
        elif paths := [usual] if usual.is_file() else sorted(folder.glob("*.safetensors")):
            self.use(paths)
        else:
            raise CheckpointError(f"{folder}: has no .safetensors file; pickled weights (.bin, .pt) are never read")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open_files": {}}

    def use(self, paths: Iterable[Path]) -> None:
        """From now on the tensors are all those that these files hold, whether an index lists them or not."""
        files = dict.fromkeys(paths)
        chosen = {name: path for name, path in self.paths.items() if path in files}
        located: dict[str, Path] = {}
        for path in files:
            with reading(path, "its list of tensors"):
                names = self._open(path).keys()
            for name in names:
                if located.setdefault(name, path) != path and name not in chosen:
                    raise CheckpointError(f"{path}: {name} is also in {located[name].name}, and no index chooses one")
        self._set_paths(located | chosen)

    def _set_paths(self, paths: dict[str, Path]) -> None:
        modules = defaultdict(list)
        for name in paths:
            module, _, leaf = name.rpartition(".")
            modules[module].append(leaf)
        self.paths = paths
        self.leaves = dict(modules)

    def _open(self, path: Path) -> Any:
        """Files stay open, because opening one parses its whole header."""
        file = self._open_files.pop(path, None) or safe_open(path, framework="pt", backend="pread")
        if len(self._open_files) >= MAX_OPEN_FILES:
            del self._open_files[next(iter(self._open_files))]  # the least recently used
        self._open_files[path] = file
        return file

    def read(self, name: str) -> torch.Tensor:
        with reading(path := self.paths[name], name):
            return self._open(path).get_tensor(name)

    def dtype(self, name: str) -> torch.dtype:
        with reading(path := self.paths[name], name):
            return TENSOR_DTYPES.get(self._open(path).get_slice(name).get_dtype()) or self.read(name).dtype

    def shape(self, name: str) -> list[int]:
        with reading(path := self.paths[name], name):
            return self._open(path).get_slice(name).get_shape()

    def read_modules(self, modules: Sequence[str]) -> dict[str, dict[str, torch.Tensor]]:
        """Each module's tensors by their last name."""
        return {
            module: {leaf: self.read(join_name(module, leaf)) for leaf in self.leaves[module]} for module in modules
        }

    def describe(self, *modules: str) -> str:
        """The files that hold some modules, for messages."""
        paths = {self.paths[join_name(module, leaf)] for module in modules for leaf in self.leaves.get(module, ())}
        return ", ".join(map(str, sorted(paths)))


def join_name(module: str, leaf: str) -> str:
    """A model's own tensors have no module in front of their names."""
    return f"{module}.{leaf}" if module else leaf
