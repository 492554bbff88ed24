"""The checkpoint reader, and a name that auto-round imports from here."""

from humming._facade import lazy_names
from humming.checkpoint.autoround import PACKINGS as PACKINGS
from humming.checkpoint.autoround import AutoRoundSchema as AutoRoundSchema

__getattr__ = lazy_names(__name__, {"humming.vllm.weights": ["AutoRoundWeightSchema"]})
