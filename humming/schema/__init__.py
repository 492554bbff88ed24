"""Checkpoint readers: a family's config gives a schema per module, which turns its tensors into standard ones."""

from humming.schema.base import CheckpointError, QuantizedWeight
from humming.schema.checkpoint import Checkpoint, read_linear
from humming.schema.experts import QuantizedExperts, read_experts

__all__ = ["Checkpoint", "CheckpointError", "QuantizedExperts", "QuantizedWeight", "read_experts", "read_linear"]
