"""Quantized matrix multiplication for PyTorch."""

from humming.config import QuantConfig

__all__ = ["QuantConfig"]
