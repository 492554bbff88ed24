"""Chooses the experts of a fused layer with the operator `route`, where that can follow vLLM's rule."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from humming import _ops
from humming._functional.routing import SCORINGS, Rule

_MAX_TOKENS_TO_MULTIPLY = 64  # above this, vLLM's product is faster for large routers
_MAX_UNPADDED_TOKENS = 2  # vLLM captures a graph for each size up to this
_MAX_EXPERTS, _MAX_SLOTS = 1024, 32  # as in csrc/moe/router.h


def take_over(runner: Any) -> None:
    """Changes this one object. If the class were registered, vLLM's LoRA would no longer find its other subclasses."""
    keeps_its_tokens = runner.moe_config.pcp_size == 1 and not runner.moe_config.is_sequence_parallel
    if type(runner) is MoERunner and keeps_its_tokens and runner.shared_expert_gate is None:
        runner.__class__ = FusedRunner


def rule_of(router: Any) -> Rule | None:
    """None if the router does anything else. vLLM and its models attach such things after loading, too."""
    if type(router) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return None
    settings = vars(router) | router._parameters | router._buffers
    extras = ("eplb_state", "capture_fn", "_routing_replay_out", "bias_vl", "_hash_indices_table")
    if any(settings.get(name) is not None for name in extras) or settings.get("num_fused_shared_experts"):
        return None
    groups, top_groups = settings.get("num_expert_group", 1), settings.get("topk_group", 1)
    experts, top_k = router.global_num_experts, router.top_k
    if router.scoring_func not in SCORINGS or experts > _MAX_EXPERTS or max(top_k, groups) > _MAX_SLOTS:
        return None
    if not 1 <= top_groups <= groups < experts or experts % groups or top_k > experts // groups * top_groups:
        return None
    return Rule(
        *(top_k, SCORINGS.index(router.scoring_func), bool(router.renormalize)),
        *(settings.get("routed_scaling_factor", 1.0), settings.get("e_score_correction_bias"), groups, top_groups),
    )


class FusedRunner(MoERunner):
    """vLLM's runner for a fused layer, whose tokens all stay on this rank."""

    def _forward_impl(self, x: Tensor, logits: Tensor, shared_input: Tensor | None, input_ids: Any = None) -> Any:
        if (rule := rule_of(self.router)) is None:
            return super()._forward_impl(x, logits, shared_input, input_ids)
        shared = self.shared_experts
        is_overlapped = shared is not None and shared.maybe_forward_async(shared_input)
        self._maybe_apply_shared_experts(shared_input, SharedExpertsOrder.NO_OVERLAP)
        y = self.routed_experts.forward_modular(*self._route(x, logits, rule))
        if is_overlapped:
            shared.wait()
        return y if shared is None else (shared.output, y)

    def forward_fused(self, x: Tensor, rule: Rule, norm_weight: Tensor | None, eps: float, residual: Any) -> Tensor:
        """Includes the norm and the residual. The layer must hold its gate, and have no shared expert."""
        return self.routed_experts.forward_fused(*self._route(x, None, rule, norm_weight, eps), residual)

    def _route(
        self, x: Tensor, logits: Tensor | None, rule: Rule, norm_weight: Tensor | None = None, eps: float = 0.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the experts' input, and their weights and ids."""
        if self._can_multiply(x):
            topk_weights, topk_ids, normalized = _ops.route_no_grad(x, self.gate.weight, None, *rule, norm_weight, eps)
            x = x if norm_weight is None else normalized
        else:
            x = x if norm_weight is None else F.rms_norm(x, norm_weight.shape, norm_weight, eps)
            logits = logits if self.gate is None else self.gate(x)[0]
            topk_weights, topk_ids, _ = _ops.route_no_grad(logits, None, None, *rule)
        # The rows that pad a batch to the size of a graph would otherwise read experts that no token needs.
        if len(x) > _MAX_UNPADDED_TOKENS and (is_padding := get_moe_padding_mask(len(x))) is not None:
            topk_ids.masked_fill_(is_padding[:, None], -1)
        return x, topk_weights, topk_ids

    def _can_multiply(self, x: Tensor) -> bool:
        """The two products round differently, so batch invariance needs vLLM's at every size."""
        gate = self.gate
        if len(x) > _MAX_TOKENS_TO_MULTIPLY or envs.VLLM_BATCH_INVARIANT:
            return False
        is_plain = type(gate) in (GateLinear, ReplicatedLinear) and type(gate.quant_method) is UnquantizedLinearMethod
        return is_plain and gate.bias is None and gate.weight.dtype == x.dtype
