"""Refusals that name the layer and the scheme."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack

from humming.checkpoint.base import CheckpointError


@contextmanager
def refusing(scheme: object) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"Humming cannot load {_layer_name()} as {scheme}: {error}") from error


def _layer_name() -> str:
    """An engine passes no layer and adds no name to an error, so this looks at its nearest caller that holds one."""
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith(("vllm.", "sglang.")):
            layer = frame.f_locals.get("layer")
            for name in (getattr(layer, "layer_name", ""), getattr(layer, "prefix", ""), frame.f_locals.get("prefix")):
                if name and isinstance(name, str):
                    return name
    return "a layer"
