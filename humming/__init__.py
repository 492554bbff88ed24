"""Quantized matrix multiplication for PyTorch."""

from typing import TYPE_CHECKING

import humming_guard

# Before anything else: another distribution's files in this folder could stand in for ours.
humming_guard.check_folder(__path__[0])

from humming import dtypes, forward, marlin, transform  # noqa: F401 (these are attributes after `import humming`)
from humming._facade import lazy_names
from humming.activation import Activation
from humming.config import QuantConfig
from humming.linear import Linear
from humming.mlp import MLP
from humming.model.hook import import_after
from humming.moe import MoE, MoEConfig
from humming.router import Router

if TYPE_CHECKING:
    from humming.model import HummingConfig as HummingConfig
    from humming.model import enable, generate, load_model, quantize_model
    from humming.planner import explain

# HummingConfig is left out, because `import *` would then need transformers.
__all__ = [
    "MLP",
    "Activation",
    "Linear",
    "MoE",
    "MoEConfig",
    "QuantConfig",
    "Router",
    "dtypes",
    "enable",
    "explain",
    "generate",
    "load_model",
    "quantize_model",
]

# Imported on first use: a layer's call needs neither transformers nor the planner's extension module.
__getattr__ = lazy_names(
    __name__,
    {
        "humming.planner": ["explain"],
        "humming.model": ["HummingConfig", "enable", "generate", "load_model", "quantize_model"],
    },
)

import_after("transformers.quantizers.auto", "humming.model.quantizer")
