"""What a reader does not apply: the tensors and config keys that may be left out, and the refusal of the others."""

import re
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

# Leaving these out only skips a rounding: they belong to the KV cache, to attention, or to calibration.
UNUSED = re.compile(
    r"(^|\.)(([qkv]|kv|prob|prob_output)_(scale|zero_point)|(q|k|v|qkv)_proj\.(output_(scale|zero_point)|[kv]_bias)"
    r"|\w+_quantizer\._amax)$"
)
STATIC_SCALE_LEAVES = ("input_scale", "activation_scale", "qscale_act")
INPUT_LEAVES = (*STATIC_SCALE_LEAVES, "input_zero_point", "input_global_scale", "input_scale_2", "act_scale")
OUTPUT_LEAVES = ("output_scale", "output_zero_point", "output_global_scale")

# Each tool spells its keys differently, so they are recognized by their words.
UNAPPLIED_KEYS = {
    "rotated weights": "rotation|rotations|rotate|rotated|hadamard|spinquant|quarot|transform|transforms",
    "a low-rank correction": "adapter|adapters|lora|eora|svdquant|low_rank",
    "codes that index a table": "codebook|codebooks|lut|lookup_table",
    "a second level of scales": "super_bits|super_group_size|sub_block_structure|double_quant",
    "pruned or constant experts": "moe_sparsity",
}
_UNAPPLIED = re.compile("|".join(f"(?:^|_)({words})(?:_|$)" for words in UNAPPLIED_KEYS.values()))


def is_unused(name: str) -> bool:
    """Whether a stored tensor is one that Humming knows and has no use for."""
    return UNUSED.search(name) is not None


def refuse_unapplied_keys(config: Mapping[str, Any], applied: Collection[str] = ()) -> None:
    """Raises for a key that makes a layer more than x W^T + bias. Other unknown keys only describe a checkpoint."""
    for key, value in config.items():
        if key not in applied and (match := _UNAPPLIED.search(key.lower())) and _is_on(value):
            meaning = list(UNAPPLIED_KEYS)[(match.lastindex or 1) - 1]
            raise ValueError(f"{key[:100]} is {reprlib.repr(value)}; that stands for {meaning}, which is not supported")


def _is_on(value: object) -> bool:
    if isinstance(value, str):
        return value.strip().lower() not in ("", "none", "false")
    return bool(value) and not (isinstance(value, dict) and value.get("enabled") is False)


def refuse_tensors(names: Collection[str], reader: str = "this format") -> None:
    if names:
        listed = ", ".join(sorted(names)[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)
        raise ValueError(f"{reader} has no use for the stored {listed}, and leaving that out may change the result")


class StoredTensors(Mapping[str, torch.Tensor]):
    """A module's tensors by their last name. It notes which of them a schema has looked at."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        self.unread = set(tensors)

    def __getitem__(self, leaf: str) -> torch.Tensor:
        self.unread.discard(leaf)
        return self._tensors[leaf]

    def __contains__(self, leaf: object) -> bool:
        return leaf in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
