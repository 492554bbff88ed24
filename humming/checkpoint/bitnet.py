"""BitNet: weights of -1, 0 and 1 under one scale. A byte holds a code from each quarter of the rows."""

from dataclasses import dataclass

import torch

from humming import dtypes
from humming.checkpoint.base import (
    InputSchema,
    Json,
    QuantizedWeight,
    Tensors,
    WeightSchema,
    choice,
    option,
    take,
    take_factor,
)
from humming.config import QuantConfig
from humming.standard.stream import pack_stream


@dataclass(frozen=True)
class BitNetSchema(WeightSchema):
    scale_divides: bool

    @classmethod
    def check_model(cls, config: Json) -> None:
        super().check_model(config)
        choice(config, "quantization_mode", ["offline"], "offline")
        if option(config, "use_rms_norm", bool, False):
            raise ValueError("use_rms_norm (a norm inside each linear layer) is not supported")

    @classmethod
    def from_config(cls, config: Json) -> "BitNetSchema":
        return cls(choice(config, "linear_class", ("bitlinear", "autobitlinear"), "bitlinear") == "bitlinear")

    @classmethod
    def input_schema(cls, config: Json) -> InputSchema:
        return InputSchema(dtypes.int8)

    def convert(self, tensors: Tensors) -> QuantizedWeight:
        packed = take(tensors, "weight", [torch.uint8], [None, None])
        fields = torch.cat([packed >> shift & 3 for shift in (0, 2, 4, 6)])
        # A field stands for field - 1, and an int2 code for code - 2. Negating the scale saves a zero point.
        scale = -take_factor(tensors, "weight_scale", self.scale_divides)
        standard = {"weight": pack_stream(3 - fields, 2), "weight_scale": scale}
        return QuantizedWeight(QuantConfig("int2", scale_type="tensor"), standard, len(fields), fields.shape[1])
