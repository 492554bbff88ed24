"""A name that vLLM imports from here. Nothing is tuned at run time."""

from humming.vllm.calls import get_heuristics_config as get_heuristics_config
