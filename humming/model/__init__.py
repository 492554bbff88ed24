"""Whole models. Only this folder knows transformers. Its names are lazy, since `import humming` needs `hook` alone."""

from typing import TYPE_CHECKING

from humming._facade import lazy_names

if TYPE_CHECKING:
    from humming.model.pretrained import load_model

__all__ = ["load_model"]

__getattr__ = lazy_names(__name__, {"humming.model.pretrained": ["load_model"]})
