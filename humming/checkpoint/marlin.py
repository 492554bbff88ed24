"""Checkpoints in Marlin's own layout: symmetric int4 as `B` and `s`. A bias is in its natural order."""

from dataclasses import dataclass

import torch

from humming.checkpoint.base import (
    Json,
    QuantizedWeight,
    Tensors,
    WeightSchema,
    count_groups,
    group_size_option,
    option,
    take,
)
from humming.checkpoint.gptq import LAYOUT_KEYS, GptqSchema, default_layout, has_act_order
from humming.dtypes import ACTIVATION_DTYPES
from humming.standard.marlin import to_standard
from humming.standard.marlin_layout import TILE_K


@dataclass(frozen=True)
class MarlinSchema(WeightSchema):
    UNUSED_LEAVES = ("workspace",)

    group_size: int | None
    states_group_size: bool  # otherwise the tensors decide

    @staticmethod
    def is_named_by(config: Json) -> bool:
        """Whether a GPTQ config says that its tensors are in this layout."""
        return option(config, LAYOUT_KEYS, str, default_layout(config)).strip().lower() == "marlin"

    @classmethod
    def module_config(cls, config: Json, module: str, kind: str = "Linear") -> Json | None:
        return GptqSchema.module_config(config, module)

    @classmethod
    def from_config(cls, config: Json) -> "MarlinSchema":
        if (bits := option(config, "bits", int, 4)) != 4:
            raise ValueError(f"Marlin's layout with {bits} bits is not supported; accepted: 4")
        if not option(config, "sym", bool, True):
            raise ValueError("sym is false, but a checkpoint in Marlin's layout has no zero points")
        group_size = group_size_option(config, "group_size", -1)
        if group_size and has_act_order(config):
            raise ValueError("desc_act is true, but a checkpoint in Marlin's layout has no column order")
        return cls(group_size, config.get("group_size") is not None)

    def convert(self, tensors: Tensors) -> QuantizedWeight:
        words = take(tensors, "B", [torch.int32], [None, None])
        k, n = words.shape[0] * TILE_K, words.shape[1] // 2
        groups = count_groups(k, self.group_size) if self.states_group_size else None
        config, standard, _ = to_standard(words, take(tensors, "s", ACTIVATION_DTYPES, [groups, n]))
        if config.group_size and self.group_size not in (None, config.group_size):
            raise ValueError(f"group_size is {self.group_size}, which does not divide the {k} columns of B")
        return QuantizedWeight(config, standard, n, k)
