"""Runs a whole layer of vLLM's experts as `fused_moe`, through vLLM's registry of pluggable layers."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.utils import get_live_param

from humming import _ops
from humming._functional import packing
from humming.experts import repack_experts, unpack_experts
from humming.vllm.calls import PreparedLayer
from humming.vllm.expressions import recognise
from humming.vllm.plugin import install_fusion


def register(layer: type[PluggableLayer]) -> None:
    """Has vLLM build a fused subclass in place of `layer`, unless another plugin has replaced that class."""
    if layer.__name__ not in op_registry_oot:
        fused = type(f"Fused{layer.__name__}", (FusedExperts, layer), {"__module__": __name__})
        globals()[fused.__name__] = layer.register_oot(fused, name=layer.__name__)  # pickle looks for it here


class FusedExperts(PluggableLayer):
    """vLLM creates, loads and packs the weights as usual. Layers that cannot be fused also run as usual."""

    fused_arguments: tuple[Any, ...] | None = None

    def _get_quant_method(self, *arguments: Any, **keywords: Any) -> Any:
        # This module is imported in the middle of those that these two need.
        from humming.vllm.plugin import fp8_experts, router

        method = super()._get_quant_method(*arguments, **keywords)
        if not self.may_fuse():
            return method
        fp8_experts.take_over(method)
        if self.moe_config.moe_backend == "humming":
            install_fusion(with_experts=True)
        process = method.process_weights_after_loading
        runners = get_current_vllm_config().compilation_config.static_forward_context

        def process_and_fuse(layer: FusedExperts) -> None:
            process(layer)
            kernel = getattr(layer.quant_method, "moe_kernel", None)
            if hasattr(getattr(kernel, "fused_experts", None), "humming_configs"):
                layer.fuse()
                if getattr(runner := runners.get(layer.layer_name), "routed_experts", None) is layer:
                    router.take_over(runner)

        method.process_weights_after_loading = process_and_fuse  # a layer has no hook of its own after loading
        return method

    def may_fuse(self) -> bool:
        """Whether no tokens travel between ranks, there is no LoRA, and no form of GEMM was asked for."""
        parallel = self.moe_config.moe_parallel_config
        if parallel.dp_size > 1 or parallel.use_all2all_kernels or self.moe_config.is_lora_enabled:
            return False
        return (envs.VLLM_HUMMING_MOE_GEMM_TYPE or "auto").lower() == "auto"

    def fuse(self) -> None:
        """Interleaves gate and up rows in place. vLLM packs them apart again at each reload."""
        # This module is imported in the middle of those that this one needs.
        from vllm.model_executor.layers.quantization.utils.humming.activation import get_humming_activation

        experts = self.quant_method.moe_kernel.fused_experts
        function, gating, *parameters = recognise(**get_humming_activation(self.activation, experts.activation_config))
        up, down = self.humming_configs["w13"], self.humming_configs["w2"]
        if gating == 1 and not up.layer.gated:
            old = replace(up.layer, quant=up.layer.expert(0).quant)  # no scale is shared between rows
            packed = dict(zip(("weight", "weight_scale", "bias"), self._tensors("w13"), strict=True))
            packed = {name: tensor.data for name, tensor in packed.items() if tensor is not None}
            tensors = unpack_experts(old, packed) | {"input_scale": self._static_scale("w13")}
            new, repacked = repack_experts(tensors, old.quant, old.shape_k, old.dtype, gated=True, fold=old.folded)
            for name, tensor in packed.items():
                tensor.copy_(repacked[name])
            packing.wait_for_writes(self.w13_weight)
            up = PreparedLayer(new, up.input_quant_mode, up.invariant_plan)
            self.humming_configs["w13"] = experts.humming_configs["w13"] = up
        self.fused_arguments = (
            *(up.layer.format_code, down.layer.format_code, down.shape_n, down.shape_k),
            *(function, bool(gating), *parameters, self.apply_router_weight_on_input),
            up.invariant_plan if envs.VLLM_BATCH_INVARIANT else 0,
        )

    def _tensors(self, name: str) -> list[Any]:
        """A projection's packed tensors and bias. Offloading and reloading replace them, so none is kept."""
        return [get_live_param(self, f"{name}_{key}") for key in ("weight", "weight_scale_2", "bias")]

    def _static_scale(self, name: str) -> Any:
        leaf = self.input_schemas[name].static_tensor_scale_name
        return leaf and get_live_param(self, f"{name}_{leaf}")

    def forward_modular(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *others: Any, **keywords: Any) -> Any:
        if self.fused_arguments is None:
            return super().forward_modular(x, topk_weights, topk_ids, *others, **keywords)
        return self.forward_fused(x, topk_weights, topk_ids)

    def forward_fused(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, residual: Tensor | None = None) -> Any:
        return _ops.fused_moe_no_grad(
            *(x, topk_weights, topk_ids, self.expert_map, *self._tensors("w13"), *self._tensors("w2")),
            *self.fused_arguments or (),
            *(self._static_scale("w13"), None, self._static_scale("w2")),
            residual=residual,
        )
