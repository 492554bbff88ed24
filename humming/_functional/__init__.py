"""Packing and the dense call, as functions of a config and tensors."""
