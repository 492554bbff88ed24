"""Which layers of a float model get which format."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from humming.config import QuantConfig

Formats = QuantConfig | str | Mapping[str, QuantConfig | str | None]
Rules = dict[str, QuantConfig | None]

EVERYTHING = "*"
# An embedding rounds badly: as SmolLM2's head, int4 changes the likeliest token at a fifth of all positions.
TIED_HEAD_FORMAT = QuantConfig("int8")


def parse_formats(formats: Formats | None) -> Rules:
    if formats is None:
        return {}
    if isinstance(formats, str) and formats.strip().lower() == "experts_int8":  # vLLM's name
        formats = {"experts": "int8"}
    if not isinstance(formats, Mapping):
        return {EVERYTHING: QuantConfig.parse(formats)}
    if not formats or not all(isinstance(pattern, str) for pattern in formats):
        raise ValueError(f"quantize is {formats!r}; expected name patterns as keys, as in {{'experts': 'int4-g128'}}")
    return {pattern: None if name is None else QuantConfig.parse(name) for pattern, name in formats.items()}


def first_match(patterns: Iterable[str], layer: str) -> str | None:
    """A pattern is a glob for one or more whole parts of a dotted name: "experts", "layers.0" or "*_proj"."""
    return next((pattern for pattern in patterns if fnmatchcase(f".{layer}.", f"*.{pattern}.*")), None)


def assign_formats(rules: Rules, layers: Sequence[str], tied_head: str | None) -> dict[str, QuantConfig]:
    """The format of each layer that gets one. A pattern that decides nothing is a mistake."""
    winners = {layer: first_match(rules, layer) for layer in layers}
    for pattern in rules:
        if pattern not in winners.values():
            shadowed = any(first_match([pattern], layer) for layer in layers)
            cause = "matches only layers that earlier ones took" if shadowed else "matches no layer"
            examples = ", ".join(dict.fromkeys([*layers[:1], *layers[-2:]]))
            raise ValueError(f"quantize: the pattern {pattern!r} {cause}; this model's names look like {examples}")
    return {
        layer: TIED_HEAD_FORMAT if (layer, pattern) == (tied_head, EVERYTHING) else config
        for layer, pattern in winners.items()
        if pattern is not None and (config := rules[pattern])
    }
