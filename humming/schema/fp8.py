"""The `fp8` method of transformers and vLLM: E4M3 weights, with a scale for each block or one in all."""

import torch

from humming.config import QuantConfig
from humming.schema.base import Json, Tensors, block_option, choice
from humming.schema.row_major import RowMajorSchema


class Fp8Schema(RowMajorSchema):
    @classmethod
    def from_config(cls, config: Json) -> "Fp8Schema":
        choice(config, "fmt", ["e4m3"], "e4m3")
        if config.get("weight_block_size") is None:
            return cls(QuantConfig("float8e4m3", scale_type="tensor"))
        return cls(QuantConfig("float8e4m3", **block_option(config, "weight_block_size")))

    def take_scales(self, tensors: Tensors, n: int, k: int, leaf: str = "weight_scale") -> torch.Tensor:
        """Despite its name, `weight_scale_inv` multiplies too. It is the usual one with blocks."""
        if "weight_scale_inv" in tensors or (self.config.group_size and leaf not in tensors):
            leaf = "weight_scale_inv"
        return super().take_scales(tensors, n, k, leaf)
