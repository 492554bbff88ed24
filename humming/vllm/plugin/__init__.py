"""What Humming adds to vLLM through its registries. vLLM's own calls of Humming work without any of it."""

import logging
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module

_KNOWN_VERSIONS = r"0\.35\.\d+(\.post\d+)?(\+.*)?"  # releases only: a development build is named after the last one
# vLLM looks a layer up by its exact class. These subclasses change only the loading of weights.
_EXPERT_LAYERS = {
    "vllm.model_executor.layers.fused_moe.routed_experts": "RoutedExperts",
    "vllm.model_executor.models.gpt_oss": "GptOssRoutedExperts",
    "vllm.model_executor.models.transformers.moe": "TransformersRoutedExperts",
}

logger = logging.getLogger("vllm.humming")  # vLLM shows only the loggers under its own


def extensions() -> dict[str, Callable[[], None]]:
    """What to call after each of vLLM's modules. vLLM loads plugins in every process, and few of those need layers."""
    fuses_experts = _is_on("HUMMING_VLLM_FUSED_MOE")
    version = getattr(sys.modules.get("vllm"), "__version__", "unknown")
    if not re.fullmatch(_KNOWN_VERSIONS, version):
        logger.warning(
            "Humming's plugin is for vLLM 0.35, not %s, so its fused experts and FP8 activations stay off.",
            version,
        )
        return {}
    result: dict[str, Callable[[], None]] = {"vllm.model_executor.kernels.linear": _add_dense_kernels}
    if fuses_experts:
        result |= {module: partial(_add_fused_layer, module, name) for module, name in _EXPERT_LAYERS.items()}
    return result


def install_fusion(with_experts: bool = False) -> None:
    """Humming's layers call this while vLLM builds them."""
    if _is_on("HUMMING_VLLM_FUSION_PASS"):
        import_module("humming.vllm.plugin.fusion").install(with_experts)


def _is_on(variable: str) -> bool:
    switch = os.environ.get(variable) or "1"
    if switch not in ("0", "1"):
        raise ValueError(f"{variable} must be 0 or 1, got {switch!r}")
    return switch == "1"


def _add_dense_kernels() -> None:
    import_module("humming.vllm.plugin.dense").register()


def _add_fused_layer(module: str, name: str) -> None:
    import_module("humming.vllm.plugin.experts").register(getattr(sys.modules[module], name))
