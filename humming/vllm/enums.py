"""The terms in which vLLM states a format and a call. `humming.config` imports this, so it has no dependencies."""

from enum import Enum


class GemmType(Enum):
    DENSE = "dense"
    INDEXED = "indexed"
    GROUPED_CONTIGUOUS = "grouped_contiguous"
    GROUPED_MASKED = "grouped_masked"


class MmaType(Enum):
    MMA = "mma"
    WGMMA = "wgmma"


class WeightScaleType(Enum):
    GROUP = "group"
    BLOCK = "block"
    CHANNEL = "channel"
    TENSOR = "tensor"


class WeightScale2Type(Enum):
    NONE = "none"
    CHANNEL = "channel"
    TENSOR = "tensor"


class InputQuantizationMode(str, Enum):
    """The last two, which have a second scale, are for NVFP4 activations."""

    Disabled = "none"
    StaticTensor = "static_tensor"
    DynamicToken = "dynamic_token"
    DynamicGroup = "dynamic_group"
    StaticTensorDynamicGroup = "static_tensor_dynamic_group"
    DynamicGroupToken = "dynamic_group_token"

    def __init__(self, value: str) -> None:
        self.should_quantize = value != "none"
        self.has_tensor_scale = value.startswith("static")
        self.has_group_scale = "group" in value
        self.has_secondary_scale = self.has_group_scale and value != "dynamic_group"
