"""Checkpoint readers: a family's config gives a schema per module, which turns its tensors into standard ones."""

from humming.checkpoint.base import CheckpointError, QuantizedWeight
from humming.checkpoint.experts import QuantizedExperts, read_experts
from humming.checkpoint.reader import Checkpoint, read_linear

__all__ = ["Checkpoint", "CheckpointError", "QuantizedExperts", "QuantizedWeight", "read_experts", "read_linear"]
