"""gpt-oss's `mxfp4`: E2M1 codes in blocks of 32 under E8M0 scales, for all experts of a projection in one tensor."""

import torch

from humming.checkpoint.base import Json, Tensors, take
from humming.checkpoint.leftovers import refuse_tensors
from humming.checkpoint.row_major import E8M0_DTYPES, RowMajorSchema
from humming.config import QuantConfig
from humming.standard import WIDE_FLOATS

BLOCK_BYTES = 16
PROJECTIONS = {  # the stored tensor, and the rows of it
    "gate_proj": ("gate_up_proj", slice(0, None, 2)),
    "up_proj": ("gate_up_proj", slice(1, None, 2)),
    "down_proj": ("down_proj", slice(None)),
}
STORED_LEAVES = {f"{name}_{part}" for name, _ in PROJECTIONS.values() for part in ("blocks", "scales", "bias")}


class Mxfp4Schema(RowMajorSchema):
    @classmethod
    def from_config(cls, config: Json) -> "Mxfp4Schema":
        return cls(QuantConfig.parse("mxfp4"))

    @classmethod
    def split_experts(cls, tensors: Tensors, projection: str) -> list[Tensors]:
        refuse_tensors(tensors.keys() - STORED_LEAVES)
        name, rows = PROJECTIONS[projection]
        blocks = take(tensors, f"{name}_blocks", [torch.uint8], [None, None, None, BLOCK_BYTES])
        stacked = {
            "weight": blocks.flatten(2),
            "weight_scale": take(tensors, f"{name}_scales", E8M0_DTYPES, blocks.shape[:3]),
            "bias": take(tensors, f"{name}_bias", WIDE_FLOATS, blocks.shape[:2]),
        }
        return [{leaf: tensor[expert, rows] for leaf, tensor in stacked.items()} for expert in range(len(blocks))]
