"""A name that vLLM imports from here. The operators themselves are `torch.ops.humming`."""

from humming.vllm.calls import process_input as process_input
