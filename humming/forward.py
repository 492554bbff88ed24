"""The dense call as a function, and the calls that vLLM imports from here."""

from humming._facade import lazy_names
from humming._functional.dense import linear as linear

__getattr__ = lazy_names(__name__, {"humming.vllm.calls": ["humming_forward", "may_process_input", "may_quant_input"]})
