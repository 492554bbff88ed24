"""compressed-tensors, as llm-compressor writes it: integer weights in the `pack-quantized` format."""

import reprlib
from dataclasses import dataclass

import torch

from humming.config import QuantConfig, ceil_div
from humming.schema.base import (
    Json,
    QuantizedWeight,
    Tensors,
    WeightSchema,
    bits_option,
    choice,
    count_groups,
    group_size_option,
    matches_start,
    option,
    take,
    take_group_index,
)
from humming.standard import WIDE_FLOATS
from humming.stream import pack_stream, unpack_stream

EXACT_NAME, PATTERN, CLASS, NO_MATCH = range(4)  # the closest match wins


def closeness(config: Json, key: str, module: str) -> int:
    """How closely the list `targets` or `ignore` names a linear module."""
    entries = option(config, key, list, [])
    if not all(isinstance(entry, str) for entry in entries):
        raise ValueError(f"{key} is {reprlib.repr(entries)}; expected a list of names")
    if module in entries:
        return EXACT_NAME
    if any(entry.startswith("re:") and matches_start(entry[3:], module) for entry in entries):
        return PATTERN
    return CLASS if "Linear" in entries else NO_MATCH


def block_structure(config: Json) -> tuple[int, int]:
    sizes = option(config, "block_structure", list)
    if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"block_structure is {reprlib.repr(sizes)}; expected two positive sizes")
    return sizes[0], sizes[1]


@dataclass(frozen=True)
class CompressedTensorsSchema(WeightSchema):
    bits: int
    group_size: int | None  # None: all of K
    group_size_n: int | None  # None: all of N
    symmetric: bool
    needs_group_index: bool
    activation: str | None = None

    codes_leaf = "weight_packed"

    @classmethod
    def module_config(cls, config: Json, module: str) -> Json | None:
        if config.get("transform_config"):
            raise ValueError("a transform_config (rotated weights) is not supported")
        choice(option(config, "sparsity_config", dict, {}), "format", ["dense"], "dense")
        named = option(config, "config_groups", dict)
        groups = [option(named, name, dict, {}) for name in named]
        group = min(groups, key=lambda group: closeness(group, "targets", module), default={})
        if closeness(config, "ignore", module) != NO_MATCH or closeness(group, "targets", module) == NO_MATCH:
            return None
        return {
            **option(group, "weights", dict),
            "format": group.get("format") or config.get("format"),
            "input_activations": group.get("input_activations"),
            "output_activations": group.get("output_activations"),
        }

    @classmethod
    def from_config(cls, config: Json) -> "CompressedTensorsSchema":
        choice(config, "format", ["pack-quantized"])
        choice(config, "type", ["int"], "int")
        usual = {None: "tensor", -1: "channel"}.get(option(config, "group_size", int, 0) or None, "group")
        strategy = choice(config, "strategy", ("tensor", "channel", "group", "block"), usual)
        rows, columns = None if strategy == "tensor" else 1, None
        if strategy == "group":
            columns = group_size_option(config, "group_size")
        elif strategy == "block":
            rows, columns = block_structure(config)

        activation = None
        if spec := option(config, "input_activations", dict, {}) or option(config, "output_activations", dict, {}):
            activation = f"{spec.get('type') or 'int'}{spec.get('num_bits') or 8}"
        return cls(
            bits=bits_option(config, "num_bits"),
            group_size=columns,
            group_size_n=rows,
            symmetric=option(config, "symmetric", bool, True),
            needs_group_index=str(config.get("actorder")).lower() in ("group", "dynamic", "true"),
            activation=activation,
        )

    def convert(self, tensors: Tensors) -> QuantizedWeight:
        n, k = take(tensors, "weight_shape", (torch.int64, torch.int32), [2]).tolist()
        words = take(tensors, "weight_packed", [torch.int32], *([n, count] for count in self._word_counts(k)))
        padded = self._is_padded(words.shape[1], k)
        table = [count_groups(n, self.group_size_n), count_groups(k, self.group_size)]
        shapes = [table, *([table[:1]] if table[1] == 1 else []), *([[]] if table == [1, 1] else [])]
        standard = {
            "weight": self._stream(words, k, padded),
            "weight_scale": take(tensors, "weight_scale", WIDE_FLOATS, *shapes).reshape(table),
        }
        # Some versions save the index without act-order too, still filled with its initial -1.
        if self.needs_group_index or ("weight_g_idx" in tensors and (tensors["weight_g_idx"] != -1).any()):
            standard |= take_group_index(tensors, "weight_g_idx", k, self.group_size)

        if not self.symmetric:
            leaf, rows = "weight_zero_point", table[0]
            if leaf in tensors and tensors[leaf].dtype == torch.int32:
                packed = take(tensors, leaf, [torch.int32], [self._word_counts(rows)[padded], table[1]])
                zeros = unpack_stream(self._stream(packed.t(), rows, padded), self.bits, rows)
            else:
                zeros = take(tensors, leaf, [torch.int8], *shapes).reshape(table).t().int() + (1 << (self.bits - 1))
                if zeros.min() < 0 or zeros.max() >= 1 << self.bits:
                    raise ValueError(f"{leaf} holds values that do not fit {self.bits} signed bits")
            table_row = torch.arange(n, device=zeros.device) // min(self.group_size_n or n, n)
            standard["zero_point"] = pack_stream(zeros[:, table_row], self.bits).t()
        return QuantizedWeight(self._quant_config(), standard, n, k)

    def _quant_config(self) -> QuantConfig:
        return QuantConfig(
            weight=f"int{self.bits}",
            group_size=self.group_size,
            group_size_n=None if self.group_size_n == 1 else self.group_size_n,
            scale_type="tensor" if self.group_size_n is None else None,
            zero_point=not self.symmetric,
        )

    def _word_counts(self, codes: int) -> tuple[int, int]:
        """Words in the two packings: a stream, and the older one that pads each word so that no code crosses."""
        return ceil_div(codes * self.bits, 32), ceil_div(codes, 32 // self.bits)

    def _is_padded(self, words: int, k: int) -> bool:
        as_stream, as_padded = self._word_counts(k)
        if as_stream == as_padded and 32 % self.bits and words > 1:
            raise ValueError(f"{k} codes of {self.bits} bits take {words} words in both packings, so which is unknown")
        return words != as_stream

    def _stream(self, words: torch.Tensor, count: int, padded: bool) -> torch.Tensor:
        if not padded:
            return words
        codes = unpack_stream(words.unsqueeze(-1), self.bits, 32 // self.bits)
        return pack_stream(codes.flatten(-2)[..., :count], self.bits)
