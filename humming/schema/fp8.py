"""Names that vLLM imports from here."""

from humming._facade import lazy_names
from humming.checkpoint.fp8 import Fp8Schema as Fp8Schema

__getattr__ = lazy_names(__name__, {"humming.vllm.weights": ["Fp8WeightSchema"]})
