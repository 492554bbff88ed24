"""What facades are made with: names that are imported on first use, and further paths to a module."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_READERS = "awq base bitnet compressed_tensors experts files gptq humming marlin mxfp4 quark row_major stacks"

# Programs and pickles that were written with version 0.1.0 name modules by the paths on the left.
ALIASES = {
    "humming._transformers": "humming.model.quantizer",
    "humming.diagnosis": "humming.cli.info",
    "humming.marlin.convert": "humming.standard.marlin",
    "humming.marlin.layout": "humming.standard.marlin_layout",
    "humming.module": "humming._module",
    "humming.schema.checkpoint": "humming.checkpoint.reader",
    "humming.speed": "humming.cli.bench",
    "humming.stream": "humming.standard.stream",
    "humming.summary": "humming.cli.inspect",
    "humming.timing": "humming.cli.timing",
    **{f"humming.schema.{name}": f"humming.checkpoint.{name}" for name in _READERS.split()},
}


def lazy_names(module: str, sources: dict[str, Sequence[str]]) -> Callable[[str], Any]:
    """A `__getattr__` for `module`, which passes on some names of each source."""

    def get(name: str) -> Any:
        for source, names in sources.items():
            if name in names:
                return getattr(import_module(source), name)
        if f"{module}.{name}" in ALIASES:
            return import_module(f"{module}.{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return get


class _AliasImporter(Loader):
    """Importing an alias gives the very module that it stands for."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in ALIASES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(ALIASES[module.__name__])


sys.meta_path.append(_AliasImporter())
