"""Names that vLLM imports from here."""

from humming._facade import lazy_names
from humming.checkpoint.modelopt import ModelOptSchema as ModelOptSchema

__getattr__ = lazy_names(
    __name__,
    {
        "humming.vllm.weights": ["ModeloptMxfp8WeightSchema", "ModeloptNvfp4WeightSchema"],
        "humming.vllm.inputs": ["ModeloptNvfp4InputSchema"],
    },
)
