"""AWQ's GEMM layout: codes and zero points, both packed along N in an interleaved order."""

from dataclasses import dataclass

import torch

from humming.checkpoint.base import (
    Json,
    QuantizedWeight,
    Tensors,
    WeightSchema,
    check_integer_codes,
    choice,
    count_groups,
    group_size_option,
    option,
    take,
    take_group_index,
)
from humming.checkpoint.contradictions import compare_aliases, uses_zero_points
from humming.config import QuantConfig
from humming.standard import WIDE_FLOATS
from humming.standard.stream import pack_stream, unpack_stream

BITS = 4
AUTO_ROUND_BITS = (4, 5, 6, 7)
LAYOUT_KEYS = ("version", "format", "checkpoint_format")


def unpack_interleaved(words: torch.Tensor, bits: int = BITS) -> torch.Tensor:
    """Codes in their natural order, from a stream in which every eight are the columns 0, 2, 4, 6, 1, 3, 5, 7."""
    codes = unpack_stream(words, bits, words.shape[-1] * 32 // bits)
    return codes.unflatten(-1, (-1, 2, 4)).transpose(-1, -2).flatten(-3)


@dataclass(frozen=True)
class AwqSchema(WeightSchema):
    """`modules_to_not_convert` is not read: its substrings also hit modules that were converted."""

    group_size: int | None
    zero_point: bool
    bits: int = BITS  # only AutoRound writes other widths

    @classmethod
    def from_config(cls, config: Json) -> "AwqSchema":
        choice(config, LAYOUT_KEYS, ["gemm"], "gemm")
        compare_aliases(config, *LAYOUT_KEYS)
        check_integer_codes(config)
        if str(config.get("backend")).strip().lower().replace("_", "-") == "llm-awq":
            raise ValueError("the backend 'llm-awq' has a layout of its own, which is not supported")
        if (bits := option(config, ("bits", "w_bit"), int, BITS)) != BITS:
            raise ValueError(f"AWQ with {bits} bits is not supported; accepted: {BITS}")
        group_size = group_size_option(config, ("group_size", "q_group_size"), 128)
        return cls(group_size, option(config, "zero_point", bool, True))

    def convert(self, tensors: Tensors) -> QuantizedWeight:
        codes = take(tensors, "qweight", [torch.int32], [None, None])
        k, words = codes.shape
        bits, midpoint = self.bits, 1 << (self.bits - 1)
        if words * 32 % (8 * bits):
            raise ValueError(
                f"qweight has shape {[k, words]}; its rows do not hold whole runs of eight {bits}-bit codes"
            )
        n = words * 32 // bits
        groups = count_groups(k, self.group_size)
        standard = {
            "weight_scale": take(tensors, "scales", WIDE_FLOATS, [groups, n]).t(),
            "weight": pack_stream(unpack_interleaved(codes, bits).t(), bits),
            **take_group_index(tensors, "g_idx", k, self.group_size, is_stated=False),
        }
        if self.zero_point or "qzeros" in tensors:
            zeros = unpack_interleaved(take(tensors, "qzeros", [torch.int32], [groups, words]), bits)
            if self.zero_point or uses_zero_points("qzeros", zeros.int() - midpoint, (-1, -midpoint)):
                standard["zero_point"] = pack_stream(zeros, bits).t()
        config = QuantConfig(weight=f"int{bits}", group_size=self.group_size, zero_point="zero_point" in standard)
        return QuantizedWeight(config, standard, n, k)
