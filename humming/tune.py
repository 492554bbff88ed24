"""A name that vLLM imports from here. Nothing is tuned at run time."""

from humming.vllm.calls import get_heuristics_config

__all__ = ["get_heuristics_config"]
