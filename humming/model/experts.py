"""Between transformers' modules of experts and `humming.MoE`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from humming.activation import Activation
from humming.checkpoint.base import Json, option
from humming.checkpoint.expert_functions import ACTIVATION_KEYS, expert_activation
from humming.checkpoint.experts import FUSED_PROJECTIONS
from humming.moe import MoE

PLAIN_GATE, GPT_OSS_GATE = "_default_apply_gate", "GptOssExperts._apply_gate"


class Experts(nn.Module):
    """Takes the place of transformers' experts, whose arguments come in another order."""

    def __init__(self, moe: MoE) -> None:
        super().__init__()
        self.moe = moe

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.moe(hidden_states, top_k_weights, top_k_index)


def is_experts(module: nn.Module) -> bool:
    """Whether a module holds the matrices of many experts itself, in a form that is supported or not."""
    matrices = {name for name, each in module.named_parameters(recurse=False) if each.dim() > 1}
    return "down_proj" in matrices or (bool(matrices) and "Expert" in type(module).__name__)


def check_experts(module: nn.Module, config: Json) -> Activation:
    """The experts' activation, or an error if the module computes anything that `MoE` does not."""
    from transformers.activations import ACT2FN

    activation = expert_activation(config, "")
    gate = getattr(getattr(module, "_apply_gate", None), "__qualname__", None)
    name = option(config, ACTIVATION_KEYS, str, "silu").strip().lower()
    is_plain = gate == PLAIN_GATE and name in ACT2FN and type(getattr(module, "act_fn", None)) is type(ACT2FN[name])
    if not (is_plain or gate == GPT_OSS_GATE) or not module.has_gate or getattr(module, "has_post_expert_norm", False):
        raise ValueError(
            f"{type(module).__name__} cannot be quantized; accepted: gpt-oss's experts, and those that compute "
            "down(hidden_act(gate) * up) through transformers' interface for experts"
        )
    return activation


def float_projections(module: nn.Module, read: Callable[[str], Tensor]) -> list[tuple[Tensor, Tensor | None]]:
    """The weight [E, N, K] and bias of `w13`, with all gate rows first, and of `w2`. `read` gives a parameter."""
    projections = []
    for leaf in FUSED_PROJECTIONS:
        weight = read(leaf).mT if module.is_transposed else read(leaf)
        bias = read(f"{leaf}_bias") if module.has_bias else None
        if leaf == "gate_up_proj" and not module.is_concatenated:
            weight, bias = gate_rows_first(weight), None if bias is None else gate_rows_first(bias)
        projections.append((weight, bias))
    return projections


def gate_rows_first(interleaved: Tensor) -> Tensor:
    return torch.cat([interleaved[:, 0::2], interleaved[:, 1::2]], 1)
