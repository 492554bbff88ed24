"""Checkpoint readers: a family's config gives a schema per module, which turns its tensors into standard ones."""

from humming._import_hook import lazy_names
from humming.schema.base import CheckpointError, QuantizedWeight
from humming.schema.checkpoint import Checkpoint, read_linear
from humming.schema.experts import QuantizedExperts, read_experts

__all__ = ["Checkpoint", "CheckpointError", "QuantizedExperts", "QuantizedWeight", "read_experts", "read_linear"]


__getattr__ = lazy_names(
    __name__,
    {
        "humming.vllm.weights": [
            f"{name}WeightSchema"
            for name in ("Base", "Humming", "AWQ", "Bitnet", "CompressedTensors", "GptOssMxfp4", "GPTQ", "Mxfp4")
        ],
        "humming.vllm.inputs": [f"{name}InputSchema" for name in ("Base", "Humming", "CompressedTensors", "Fp8")],
    },
)
