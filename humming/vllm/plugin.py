"""Runs a whole layer of vLLM's experts as `fused_moe`, through vLLM's registry of pluggable layers."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import HummingExpertsBase
from vllm.model_executor.layers.quantization.utils.humming.activation import get_humming_activation

from humming import _ops
from humming._functional import packing
from humming.experts import repack_experts, unpack_experts
from humming.vllm.calls import PreparedLayer
from humming.vllm.expressions import recognise


@RoutedExperts.register_oot(name="RoutedExperts")
class FusedRoutedExperts(RoutedExperts):
    """vLLM creates, loads and packs the weights as usual. Layers that cannot be fused also run as usual."""

    fused_arguments: tuple[Any, ...] | None = None

    def _get_quant_method(self, *arguments: Any, **keywords: Any) -> Any:
        # A layer has no hook of its own after loading.
        method = super()._get_quant_method(*arguments, **keywords)
        process = method.process_weights_after_loading

        def process_and_fuse(layer: "FusedRoutedExperts") -> None:
            process(layer)
            layer.fuse()

        method.process_weights_after_loading = process_and_fuse
        return method

    def fuse(self) -> None:
        """Interleaves gate and up rows in place, if Humming runs these experts and no tokens travel between ranks."""
        experts = getattr(getattr(self.quant_method, "moe_kernel", None), "fused_experts", None)
        parallel = self.moe_config.moe_parallel_config
        if not isinstance(experts, HummingExpertsBase) or experts.is_batched():
            return
        if parallel.dp_size > 1 or parallel.use_all2all_kernels or self.moe_config.is_lora_enabled:
            return
        function, gating, *parameters = recognise(**get_humming_activation(self.activation, experts.activation_config))
        quant = experts.quant_config
        up = experts.humming_configs["w13"]
        down = experts.humming_configs["w2"]
        if gating == 1 and not up.layer.gated:
            old = replace(up.layer, quant=up.layer.expert(0).quant)  # no scale is shared between rows
            packed = {"weight": self.w13_weight.data, "weight_scale": quant.g1_alphas.data, "bias": quant.w1_bias}
            tensors = unpack_experts(old, packed) | {"input_scale": quant.w1_input_scale}
            new, repacked = repack_experts(tensors, old.quant, old.shape_k, old.dtype, gated=True, fold=old.folded)
            for name in repacked.keys() & packed.keys():
                packed[name].data.copy_(repacked[name])
            packing.wait_for_writes(self.w13_weight)
            up = experts.humming_configs["w13"] = PreparedLayer(new, up.input_quant_mode, up.invariant_plan)
        self.fused_arguments = (
            *(up.layer.format_code, down.layer.format_code, down.shape_n, down.shape_k),
            *(function, bool(gating), *parameters, self.apply_router_weight_on_input),
            up.invariant_plan if envs.VLLM_BATCH_INVARIANT else 0,
        )

    def forward_modular(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *others: Any, **keywords: Any) -> Any:
        if self.fused_arguments is None:
            return super().forward_modular(x, topk_weights, topk_ids, *others, **keywords)
        quant = self.quant_method.moe_kernel.fused_experts.quant_config
        return _ops.fused_moe_no_grad(
            *(x, topk_weights, topk_ids, self.expert_map),
            *(self.w13_weight, quant.g1_alphas, quant.w1_bias, self.w2_weight, quant.g2_alphas, quant.w2_bias),
            *self.fused_arguments,
            *(quant.w1_input_scale, None, quant.w2_input_scale),
        )
