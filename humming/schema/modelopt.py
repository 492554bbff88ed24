"""NVIDIA's ModelOpt: `quant_algo` names the format, and every scale multiplies."""

from dataclasses import replace

import torch

from humming.config import QuantConfig
from humming.schema.base import Json, Tensors, choice, option, take_factor, without_nulls
from humming.schema.row_major import RowMajorSchema

FORMATS = {
    "FP8": "fp8-tensor",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8-channel",
    "MXFP8": "mxfp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}


class ModelOptSchema(RowMajorSchema):
    @classmethod
    def module_config(cls, config: Json, module: str) -> Json | None:
        config = {**option(config, "quantization", dict, {}), **config}  # hf_quant_config.json nests its keys
        if choice(config, "quant_algo", [*FORMATS, "MIXED_PRECISION"]) != "MIXED_PRECISION":
            return config
        return without_nulls(option(option(config, "quantized_layers", dict), module, dict, {})) or None

    @classmethod
    def from_config(cls, config: Json) -> "ModelOptSchema":
        quant = QuantConfig.parse(FORMATS[choice(config, "quant_algo", list(FORMATS))])
        if quant.group_size:
            quant = replace(quant, group_size=option(config, "group_size", int, quant.group_size))
        return cls(quant)

    def take_more(self, tensors: Tensors, n: int, k: int) -> dict[str, torch.Tensor]:
        if "pre_quant_scale" in tensors:
            raise ValueError("a pre_quant_scale (a factor on each input) is not supported")
        return {"weight_scale_2": take_factor(tensors, "weight_scale_2")} if self.config.scale_2_type else {}
