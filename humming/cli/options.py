"""The `--quantize` option, which `generate` and `quantize` share."""

from collections.abc import Sequence

from humming.checkpoint import Checkpoint
from humming.config import QuantConfig
from humming.model.formats import EVERYTHING, Rules, parse_formats


def default_format(checkpoint: Checkpoint) -> QuantConfig:
    """int4 with zero points, in the largest usual group that divides the model's widths."""
    widths = [checkpoint.text_config.get(key) for key in ("hidden_size", "intermediate_size", "moe_intermediate_size")]
    fitting = (size for size in (128, 64) if all(width % size == 0 for width in widths if isinstance(width, int)))
    return QuantConfig(weight="int4", group_size=next(fitting, 32), zero_point=True)


def read_formats(options: Sequence[str]) -> Rules:
    """Each option is FORMAT, or PATTERN=FORMAT, and FORMAT may be "none". A bare format takes what patterns leave."""
    rules: Rules = {}
    for option in sorted(options, key=lambda option: "=" not in option):
        pattern, _, name = option.rpartition("=")
        if name.strip().lower() == "none":
            added = parse_formats({pattern or EVERYTHING: None})
        else:
            added = parse_formats({pattern: name} if pattern else name)
        if repeated := added.keys() & rules.keys():
            raise ValueError(f"--quantize gives {min(repeated)!r} two formats; give each pattern one")
        rules |= added
    return rules
