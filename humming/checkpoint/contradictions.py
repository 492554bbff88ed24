"""Where a checkpoint's tensors and its config disagree: which of them is believed, and the warning that says so."""

import reprlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_reporter: ContextVar[Callable[[str], None]] = ContextVar("reporter", default=warnings.warn)


def warn(text: str) -> None:
    """A schema knows neither its file nor its module, so whoever calls it adds them with `reporting_to`."""
    _reporter.get()(text)


@contextmanager
def reporting_to(reporter: Callable[[str], None]) -> Iterator[None]:
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)


def differ(first: object, second: object) -> bool:
    """Whether a config's two values are both given, and are not spellings of one thing."""
    if isinstance(first, str) and isinstance(second, str):
        first, second = (text.strip().lower().replace("_", "-") for text in (first, second))
    return first is not None and second is not None and first != second


def compare_aliases(config: Mapping[str, Any], *keys: str) -> None:
    """Several keys name one setting, and the first that is given is used."""
    given = [key for key in keys if config.get(key) is not None]
    for other in given[1:]:
        if differ(config[given[0]], config[other]):
            used, ignored = (f"{key} is {reprlib.repr(config[key])}" for key in (given[0], other))
            warn(f"{used}, but {ignored}; {given[0]} is used")


def uses_zero_points(leaf: str, offsets: torch.Tensor, placeholders: tuple[int, ...] = ()) -> bool:
    """Whether stored zero points count although the config calls the weight symmetric.

    `offsets` are their distances from the midpoint. A table that holds one of `placeholders` throughout is a writer's
    mistake: no calibration gives the same zero point to every group.
    """
    if not offsets.any():
        return False
    if (offset := int(offsets.min())) in placeholders and offset == int(offsets.max()):
        warn(
            f"every zero point in {leaf} is {offset:+} from the midpoint, but the config says that the weight is "
            "symmetric; the midpoint is used"
        )
        return False
    warn(f"the config does not say that the weight is asymmetric, but {leaf} holds zero points; they are used")
    return True
