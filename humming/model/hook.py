"""Imports a module of ours as soon as a module of transformers is in use, in whichever order the two are imported.

transformers has no plugins, and is too slow to import with Humming. So this file imports nothing else of this folder.
"""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def import_after(theirs: str, ours: str) -> None:
    call_after(theirs, lambda: import_module(ours))


def call_after(theirs: str, ours: Callable[[], object]) -> None:
    if theirs in sys.modules:
        ours()
    else:
        sys.meta_path.insert(0, _Finder(theirs, ours))


class _Finder:
    def __init__(self, theirs: str, ours: Callable[[], object]) -> None:
        self.theirs = theirs
        self.ours = ours

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.theirs or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        spec.loader = _DelegatingLoader(spec.loader, self.ours)  # type: ignore[assignment]
        return spec


class _DelegatingLoader:
    """Leaves everything to the module's own loader, and calls ours once that has run the module."""

    def __init__(self, loader: Any, ours: Callable[[], object]) -> None:
        self.loader = loader
        self.ours = ours

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        self.ours()
