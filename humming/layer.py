"""Names that SGLang and auto-round import from here."""

from humming.vllm.autoround import HummingLayer as HummingLayer
from humming.vllm.inputs import HummingInputSchema as HummingInputSchema
from humming.vllm.sglang import HummingMethod as HummingMethod
