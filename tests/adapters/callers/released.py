"""Imports single modules of a released package. Its other modules, and its compiled dependencies, are stand-ins."""

import os
import sys
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

import pytest


class Absent:
    """Says no to every question, and leaves alone whatever it decorates."""

    def __call__(self, *arguments, **keywords):
        return arguments[0] if len(arguments) == 1 and callable(arguments[0]) else self

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __bool__(self):
        return False


class StandIn(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, type(name, (), {}) if name[0].isupper() else Absent())
        return getattr(self, name)


class Finder:
    def __init__(self, folder, packages, real):
        self.folder, self.packages, self.real = folder, packages, real

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in self.packages:
            return None
        if name in self.real:
            return PathFinder.find_spec(name, path)
        spec = ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations.append(str(Path(self.folder, *name.split("."))))
        return spec

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


@contextmanager
def released(packages, real):
    """Gives `import_module`, and then removes the packages, which transformers would take for real."""
    if not (folder := os.environ.get("HUMMING_CALLERS")):
        pytest.skip("HUMMING_CALLERS does not name a folder made by scripts/fetch-callers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, folder])
        patch.setattr(sys, "meta_path", [Finder(folder, packages, real), *sys.meta_path])
        yield import_module
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
