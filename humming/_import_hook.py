"""Imports that happen later: on a name's first use, or once another package is in use."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def lazy_names(module: str, sources: dict[str, Sequence[str]]) -> Callable[[str], Any]:
    """A `__getattr__` for `module`, which passes on some names of each source."""

    def get(name: str) -> Any:
        for source, names in sources.items():
            if name in names:
                return getattr(import_module(source), name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return get


def import_after(theirs: str, ours: str) -> None:
    """For transformers, which has no plugins and is slow to import."""
    if theirs in sys.modules:
        import_module(ours)
    else:
        sys.meta_path.insert(0, _Follower(theirs, ours))


class _Follower:
    def __init__(self, theirs: str, ours: str) -> None:
        self.theirs, self.ours = theirs, ours

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.theirs or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_both(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            import_module(self.ours)

        loader.exec_module = execute_both
        return spec
