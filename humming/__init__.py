"""Quantized matrix multiplication for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from humming import dtypes
from humming._import_hook import import_after
from humming.activation import Activation
from humming.config import QuantConfig
from humming.linear import Linear
from humming.moe import MoE, MoEConfig

if TYPE_CHECKING:
    from humming.model import load_model
    from humming.planner import explain

__all__ = ["Activation", "Linear", "MoE", "MoEConfig", "QuantConfig", "dtypes", "explain", "load_model"]

# Imported on first use: a layer's call needs neither transformers nor the planner's extension module.
_LAZY = {"explain": "humming.planner", "load_model": "humming.model"}

import_after("transformers.quantizers.auto", "humming._transformers")


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'humming' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
