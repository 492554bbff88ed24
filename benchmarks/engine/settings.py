"""The back ends and modes that a case can name."""

from typing import NamedTuple


class Backend(NamedTuple):
    package: str | None  # what provides `humming`: "ours", "original" for humming-kernels, or nothing
    arguments: dict = {}  # of vLLM's engine
    variables: dict = {}
    reloads: bool = False  # starts with other weights, captures its graphs, and then reloads


FLAGS = dict(linear_backend="humming", moe_backend="humming")
OFFLOAD = dict(cpu_offload_gb=0.5)
PREFETCH = dict(offload_group_size=2, offload_num_in_group=1)
BACKENDS = {
    "stock": Backend(None),
    "marlin": Backend(None, dict(linear_backend="marlin", moe_backend="marlin")),
    "original": Backend("original", FLAGS),
    "noflag": Backend("ours"),
    "flags": Backend("ours", FLAGS),
    "unfused": Backend("ours", FLAGS, {"HUMMING_VLLM_FUSED_MOE": "0"}),
    "nopass": Backend("ours", FLAGS, {"HUMMING_VLLM_FUSION_PASS": "0"}),
    "a8": Backend("ours", FLAGS, {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3"}'}),
    "a8g128": Backend("ours", FLAGS, {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3", "group_size": 128}'}),
    "a16": Backend("ours", FLAGS, {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "bfloat16"}'}),
    "quant": Backend("ours", dict(quantization="humming")),
    "offload": Backend("ours", FLAGS | OFFLOAD),
    "prefetch": Backend("ours", FLAGS | PREFETCH),
    "stockoffload": Backend(None, OFFLOAD),
    "stockprefetch": Backend(None, PREFETCH),
    "direct": Backend("ours", FLAGS, {"VLLM_RELOAD_MODE": "direct"}, reloads=True),
    "layerwise": Backend("ours", FLAGS, {"VLLM_RELOAD_MODE": "layerwise"}, reloads=True),
}
MODES = {
    "compile": {},
    "graphs": dict(compilation_config=dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY")),
    "eager": dict(enforce_eager=True),
}
