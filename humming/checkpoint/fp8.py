"""The `fp8` method of transformers and vLLM: E4M3 weights, with a scale for each block or one in all."""

import torch

from humming import dtypes
from humming.checkpoint.base import InputSchema, Json, Tensors, block_option, choice, option
from humming.checkpoint.row_major import RowMajorSchema
from humming.config import QuantConfig


class Fp8Schema(RowMajorSchema):
    @classmethod
    def from_config(cls, config: Json) -> "Fp8Schema":
        choice(config, "fmt", ["e4m3"], "e4m3")
        if config.get("weight_block_size") is None:
            return cls(QuantConfig("float8e4m3", scale_type="tensor"))
        return cls(QuantConfig("float8e4m3", **block_option(config, "weight_block_size")))

    @classmethod
    def input_schema(cls, config: Json) -> InputSchema:
        if choice(config, "activation_scheme", ("dynamic", "static"), "dynamic") == "static":
            return InputSchema(dtypes.float8e4m3, "static")
        power_of_two = option(config, "scale_fmt", str, "").strip().lower() == "ue8m0"
        return InputSchema(dtypes.float8e4m3, None, cls.from_config(config).config.group_size, power_of_two)

    def take_scales(self, tensors: Tensors, n: int, k: int, leaf: str = "weight_scale") -> torch.Tensor:
        """Despite its name, `weight_scale_inv` multiplies too. It is the usual one with blocks."""
        if "weight_scale_inv" in tensors or (self.config.group_size and leaf not in tensors):
            leaf = "weight_scale_inv"
        return super().take_scales(tensors, n, k, leaf)
