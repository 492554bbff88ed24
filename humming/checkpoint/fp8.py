"""The `fp8` method of transformers and vLLM: E4M3 weights, with a scale for each block or one in all."""

import re
from dataclasses import replace
from typing import Any

import torch

from humming import dtypes
from humming.checkpoint.base import InputSchema, Json, Tensors, block_option, choice, option, take
from humming.checkpoint.leftovers import refuse_tensors
from humming.checkpoint.row_major import E8M0_DTYPES, RowMajorSchema
from humming.config import QuantConfig
from humming.standard import WIDE_FLOATS

E4M3_NAMES = ("e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn")
SCALE_LEAVES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")  # all of them multiply
ROUTED_EXPERT = re.compile(r"(^|\.)experts\.[0-9]+\.")
EXPERT_FORMATS = {"fp8": None, "fp4": "mxfp4", "mxfp4": "mxfp4", "mxfp8": "mxfp8"}
FUSED_LEAVES = ("gate_up_proj", "gate_up_proj_scale_inv", "down_proj", "down_proj_scale_inv")


class Fp8Schema(RowMajorSchema):
    """Routed experts may have another format than the rest. Only their flat configs have the key `expert_format`."""

    @classmethod
    def prepare(cls, config: Json, model_config: Json) -> Json:
        return {**config, "expert_dtype": config.get("expert_dtype") or model_config.get("expert_dtype")}

    @classmethod
    def module_config(cls, config: Json, module: str, kind: str = "Linear") -> Json | None:
        if not ROUTED_EXPERT.search(module):
            return config
        keys = ("routed_experts_quant_method", "store_dtype", "expert_dtype")
        key = next((key for key in keys if config.get(key) is not None), keys[0])
        return {**config, "expert_format": EXPERT_FORMATS[choice(config, key, list(EXPERT_FORMATS), "fp8")]}

    @classmethod
    def from_config(cls, config: Json) -> "Fp8Schema":
        choice(config, "fmt", E4M3_NAMES, "e4m3")
        if name := option(config, "expert_format", str, ""):
            quant = QuantConfig.parse(name)
            quant = replace(quant, group_size=option(config, "routed_experts_group_size", int, quant.group_size))
            quant = replace(quant, scale_dtype=None)  # the powers of two may be stored as floats
            return cls(quant, scale_format=str(config.get("routed_experts_scale_dtype")))
        tiles = block_of(config) or {"scale_type": "tensor"}
        return cls(QuantConfig("float8e4m3", **tiles), scale_format=str(config.get("scale_fmt")))

    @classmethod
    def input_schema(cls, config: Json) -> InputSchema:
        if choice(config, "activation_scheme", ("dynamic", "static"), "dynamic") == "static":
            return InputSchema(dtypes.float8e4m3, "static")
        power_of_two = option(config, "scale_fmt", str, "").strip().lower() == "ue8m0"
        return InputSchema(dtypes.float8e4m3, None, block_of(config).get("group_size"), power_of_two)

    @classmethod
    def split_experts(cls, tensors: Tensors, projection: str) -> list[Tensors]:
        """transformers stores [E, N, K], and Qwen3-VL [E, K, N]. The shapes of both projections tell them apart."""
        refuse_tensors(tensors.keys() - set(FUSED_LEAVES))
        count, rows, _ = take(tensors, "down_proj", [torch.float8_e4m3fn], [None] * 3).shape
        is_transposed = take(tensors, "gate_up_proj", [torch.float8_e4m3fn], [count, None, None]).shape[2] != rows
        leaves = FUSED_LEAVES[2:] if projection == "down_proj" else FUSED_LEAVES[:2]
        stacks = [
            take(tensors, leaf, (torch.float8_e4m3fn, *WIDE_FLOATS, *E8M0_DTYPES), [count, None, None])
            for leaf in leaves
        ]
        stacks = [each.mT if is_transposed else each for each in stacks]
        if projection != "down_proj":  # one scale may cover both halves
            stacks = [each.chunk(2, 1)[0 if projection == "gate_proj" else -1] for each in stacks]
        return [{"weight": codes, "weight_scale_inv": scales} for codes, scales in zip(*stacks, strict=True)]

    def take_codes(self, tensors: Tensors, leaf: str = "weight") -> tuple[torch.Tensor, int, int]:
        if self.config.weight == dtypes.float4e2m1:
            pairs = take(tensors, leaf, (torch.int8, torch.uint8, torch.float4_e2m1fn_x2), [None, None])
            tensors = {leaf: pairs.view(torch.uint8)}
        return super().take_codes(tensors, leaf)

    def take_scales(self, tensors: Tensors, n: int, k: int, leaf: str = "weight_scale") -> torch.Tensor:
        usual = "weight_scale_inv" if self.config.group_size else leaf
        return super().take_scales(tensors, n, k, next((name for name in SCALE_LEAVES if name in tensors), usual))


def block_of(config: Json) -> dict[str, Any]:
    return {} if config.get("weight_block_size") is None else block_option(config, "weight_block_size")
