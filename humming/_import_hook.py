"""Imports a module of ours once another package's is in use: transformers has no plugins, and is slow to import."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def import_after(theirs: str, ours: str) -> None:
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
