"""Which layers of a float model get which format."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from humming.config import QuantConfig
from humming.model.experts import is_experts, projection_names
from humming.model.layers import is_linear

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


def find_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The linear layers and the modules of experts. One that is used in several places comes under each name."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if name and (is_linear(name, module) or is_experts(module))}


def assign_formats(
    rules: Rules, layers: Mapping[str, nn.Module], tied_heads: Collection[str], float32: Collection[str]
) -> dict[str, tuple[QuantConfig, ...]]:
    """The format of each linear layer that gets one, and the two of each module of experts.

    The pattern for everything spares the layers that their model keeps in `float32`.
    """
    parts = {
        name: [f"{name}.{leaf}" for leaf in projection_names(module)] if is_experts(module) else [name]
        for name, module in layers.items()
    }
    winners = match_patterns(rules, [part for names in parts.values() for part in names])
    assigned = {}
    for name, names in parts.items():
        formats = [rules[pattern] if (pattern := winners[part]) is not None else None for part in names]
        if winners[names[0]] == EVERYTHING and formats[0] and (name in tied_heads or name in float32):
            formats = [TIED_HEAD_FORMAT] if name in tied_heads else []
        if any(formats) and not all(formats):
            both = " and ".join(projection_names(layers[name]))
            raise ValueError(f"quantize: {name} needs a format for both {both}, or for neither")
        if any(formats):
            assigned[name] = tuple(filter(None, formats))
    return assigned


def match_patterns(rules: Rules, layers: Sequence[str]) -> dict[str, str | None]:
    """The pattern that decides each layer. A pattern that decides nothing is a mistake."""
    winners = {layer: first_match(rules, layer) for layer in layers}
    used = set(winners.values())
    for pattern in rules:
        if pattern not in used:
            shadowed = any(first_match([pattern], layer) for layer in layers)
            cause = "matches only layers that earlier ones took" if shadowed else "matches no layer"
            examples = ", ".join(dict.fromkeys([*layers[:1], *layers[-2:]]))
            hint = f"this model's names look like {examples}" if layers else "this model has none that can be rounded"
            raise ValueError(f"quantize: the pattern {pattern!r} {cause}; {hint}")
    return winners
