"""The public names of the checkpoint readers, and the schema classes that vLLM imports from here."""

from humming._facade import lazy_names
from humming.checkpoint import Checkpoint, CheckpointError, QuantizedExperts, QuantizedWeight, read_experts, read_linear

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
