"""A name that vLLM imports from here."""

from humming.quantize import quantize as quantize_weight

__all__ = ["quantize_weight"]
