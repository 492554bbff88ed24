"""Whole models. Only this folder knows transformers. Its names are lazy, since `import humming` needs `hook` alone."""

from typing import TYPE_CHECKING

from humming._facade import lazy_names

if TYPE_CHECKING:
    from humming.model.generation import generate
    from humming.model.pretrained import load_model
    from humming.model.quantizer import HummingConfig as HummingConfig
    from humming.model.registration import enable
    from humming.model.rounding import quantize_model

__all__ = ["enable", "generate", "load_model", "quantize_model"]

__getattr__ = lazy_names(
    __name__,
    {
        "humming.model.generation": ["generate"],
        "humming.model.pretrained": ["load_model"],
        "humming.model.quantizer": ["HummingConfig"],
        "humming.model.rounding": ["quantize_model"],
        "humming.model.registration": ["enable"],
    },
)
