"""NVIDIA's ModelOpt: `quant_algo` names the format, and every scale multiplies."""

from dataclasses import replace

import torch

from humming import dtypes
from humming.checkpoint.base import InputSchema, Json, Tensors, choice, option, take_factor, without_nulls
from humming.checkpoint.row_major import RowMajorSchema
from humming.config import QuantConfig

FORMATS = {
    "FP8": ("fp8-tensor", InputSchema(dtypes.float8e4m3, "static")),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8-channel", InputSchema(dtypes.float8e4m3)),
    "MXFP8": ("mxfp8", InputSchema(dtypes.float8e4m3, group_size=32, power_of_two=True)),
    "NVFP4": ("nvfp4", InputSchema(dtypes.float4e2m1, group_size=16, global_scale="input_scale")),
    "W4A16_NVFP4": ("nvfp4", InputSchema()),
}


class ModelOptSchema(RowMajorSchema):
    @classmethod
    def check_model(cls, config: Json) -> None:
        super().check_model(config)
        super().check_model(option(config, "quantization", dict, {}))

    @classmethod
    def module_config(cls, config: Json, module: str, kind: str = "Linear") -> Json | None:
        config = {**option(config, "quantization", dict, {}), **config}  # hf_quant_config.json nests its keys
        if choice(config, "quant_algo", [*FORMATS, "MIXED_PRECISION"]) != "MIXED_PRECISION":
            return config
        layers = option(config, "quantized_layers", dict)
        while module and module not in layers:  # one entry may stand for all of a layer's experts
            module = module.rpartition(".")[0]
        return without_nulls(option(layers, module, dict, {})) or None

    @classmethod
    def from_config(cls, config: Json) -> "ModelOptSchema":
        quant = QuantConfig.parse(FORMATS[choice(config, "quant_algo", list(FORMATS))][0])
        if quant.group_size:
            quant = replace(quant, group_size=option(config, "group_size", int, quant.group_size))
        return cls(quant)

    @classmethod
    def input_schema(cls, config: Json) -> InputSchema:
        inputs = FORMATS[choice(config, "quant_algo", list(FORMATS))][1]
        return replace(inputs, global_scale=None) if config.get("dynamic") is True else inputs

    def take_more(self, tensors: Tensors, n: int, k: int) -> dict[str, torch.Tensor]:
        return {"weight_scale_2": take_factor(tensors, "weight_scale_2")} if self.config.scale_2_type else {}
