"""Between transformers' modules of experts and `humming.MoE`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from humming._autocast import call_with_casts, is_autocast
from humming.activation import Activation
from humming.checkpoint.base import Json, option
from humming.checkpoint.expert_functions import ACTIVATION_KEYS, expert_activation, model_type, refuse_function_keys
from humming.config import QuantConfig
from humming.experts import gate_rows_first
from humming.moe import MoE, MoEConfig

LLAMA4 = "Llama4TextExperts"  # older than transformers' common interface for experts
PLAIN_FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu2", "identity")
ACCELERATE_ATTRIBUTES = ("forward", "_old_forward", "_hf_hook")


class Experts(nn.Module):
    """Takes the place of transformers' experts, whose arguments come in another order.

    Attributes:
        replaced: the module of transformers without its parameters, for `dequantize`. It is no submodule.
    """

    replaced: nn.Module

    def __init__(self, moe: MoE) -> None:
        super().__init__()
        self.moe = moe

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """Only a `RoutedBlock` passes a residual, which has the layer's type."""
        moe, dtype = self.moe, hidden_states.dtype
        if dtype is moe.dtype or residual is not None or is_autocast(hidden_states):
            return moe(hidden_states, top_k_weights, top_k_index, residual=residual).to(dtype)
        tensors, dtypes = [hidden_states, top_k_weights], [moe.dtype, top_k_weights.dtype]
        return call_with_casts(lambda x, weights: moe(x, weights, top_k_index), tensors, dtypes, dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """PEFT loads without `strict`, so it would drop the adapters of experts without a word."""
        if keys := [key for key in state_dict if key.startswith(prefix) and ".lora_" in key]:
            raise ValueError(
                f"the adapter has {keys[0]}, but quantized experts take no adapters; call model.dequantize() first, "
                "or give the experts the format None"
            )
        super()._load_from_state_dict(state_dict, prefix, *others)


class Llama4Experts(Experts):
    """Llama 4 passes a copy of all tokens for each expert, times the router's weights, which are mostly zero."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        count = self.moe.num_experts
        rows = hidden_states.reshape(-1, self.moe.hidden_size)
        experts = torch.arange(count, device=rows.device).repeat_interleave(len(rows) // count)
        ids = torch.where(rows.ne(0).any(1), experts, -1)[:, None]  # a row of zeros gives zeros, so it is skipped
        return super().forward(rows, ids, torch.ones_like(ids, dtype=torch.float32))


def wrap_experts(module: nn.Module, moe: MoE) -> Experts:
    experts = (Llama4Experts if type(module).__name__ == LLAMA4 else Experts)(moe)
    vars(experts)["replaced"] = without_parameters(module)
    return experts.train(module.training)


def without_parameters(module: nn.Module) -> nn.Module:
    """A shallow copy of transformers' experts that has neither their tensors nor their hooks."""
    empty = object.__new__(type(module))
    nn.Module.__init__(empty)
    dropped = {*vars(empty), *parameter_names(module), *ACCELERATE_ATTRIBUTES}
    vars(empty).update({name: value for name, value in vars(module).items() if name not in dropped})
    empty._parameters.update({name: None for name, value in module._parameters.items() if value is None})
    empty._modules.update(module._modules)
    for name, buffer in module._buffers.items():
        empty.register_buffer(name, buffer, persistent=False)  # `find_activation` has refused any other
    return empty


def is_experts(module: nn.Module) -> bool:
    """Whether a module holds the matrices of many routed experts itself, in a form that is supported or not."""
    matrices = {name for name, each in module.named_parameters(recurse=False) if each.dim() > 1}
    kind = type(module).__name__
    return ("down_proj" in matrices or (bool(matrices) and "Expert" in kind)) and "Shared" not in kind


def projection_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def parameter_names(module: nn.Module) -> set[str]:
    return {name + ending for name in projection_names(module) for ending in ("", "_bias")}


def is_transposed(module: nn.Module) -> bool:
    return getattr(module, "is_transposed", type(module).__name__ == LLAMA4)


def find_activation(module: Any, config: Json) -> Activation:
    """The experts' activation, or an error if the module computes anything that `MoE` does not.

    Each architecture writes its own function, so that is compared with ours on a grid of inputs.
    """
    has_interface = hasattr(module, "_apply_gate") and not getattr(module, "has_post_expert_norm", False)
    if (has_interface or type(module).__name__ == LLAMA4) and module.state_dict().keys() <= parameter_names(module):
        if model_type(config) == "gpt_oss":  # older releases of transformers ignore its two keys
            return expert_activation(config, "")
        magnitudes = torch.logspace(-4, 12, 65, base=2, device="cpu")
        a, b = torch.cartesian_prod(*[torch.cat([magnitudes, -magnitudes])] * 2).split(1, 1)
        theirs = apply_theirs(module, a, b)
        for activation in candidates(module):
            ours = activation(a, b if activation.gated else None)
            # Both sides are float32, and 1 + tanh(u) loses the digits of small results.
            if ((ours - theirs).abs() <= 2**-18 * (theirs.abs() + (a * b).abs())).all():
                if activation.limit is None and not hasattr(module, "limit") and activation.function != "situ":
                    refuse_function_keys(config)
                return activation
        Activation.parse(option(config, ACTIVATION_KEYS, str, "silu"))  # names the usual cause
    raise ValueError(
        f"{type(module).__name__} cannot be quantized; accepted: experts behind transformers' common interface that "
        "compute two products with a function of humming.Activation between them"
    )


def candidates(module: Any) -> Iterator[Activation]:
    """The clamped functions come first. A plain one differs from them only beyond their limits."""
    values = {name: value for each in module.modules() for name, value in vars(each).items()}
    limit = values.get("limit", values.get("swiglu_limit"))
    alpha = values.get("alpha", values.get("swiglu_alpha"))
    caps = [each.softcap for each in module.modules() if hasattr(each, "softcap")]
    options: list[tuple[str, dict[str, Any]]] = [
        ("clamped_silu", {"limit": limit}),
        ("clamped_silu", {"limit": limit, "alpha": alpha, "beta": 1}),
        ("capped_silu", {"limit": limit}),
        ("situ", dict(zip(("alpha", "beta"), caps, strict=False))),
        *((function, {"gated": getattr(module, "has_gate", True)}) for function in PLAIN_FUNCTIONS),
    ]
    for function, parameters in options:
        with suppress(TypeError, ValueError):  # the module lacks these parameters
            yield Activation(function, **parameters)


def apply_theirs(module: Any, a: Tensor, b: Tensor) -> Tensor:
    if not getattr(module, "has_gate", True):
        return module.act_fn(a)
    return module._apply_gate(torch.cat([a, b], 1)) if hasattr(module, "_apply_gate") else module.act_fn(a) * b


def float_projections(module: nn.Module, read: Callable[[str], Tensor]) -> list[tuple[Tensor, Tensor | None]]:
    """The weight [E, N, K] and bias of `w13`, with all gate rows first, and of `w2`. `read` gives a parameter."""
    projections = []
    for leaf in projection_names(module):
        weight = read(leaf).mT if is_transposed(module) else read(leaf)
        bias = read(f"{leaf}_bias") if getattr(module, "has_bias", False) else None
        if leaf == "gate_up_proj" and not getattr(module, "is_concatenated", True):
            weight = gate_rows_first(weight, 1)
            bias = None if bias is None else gate_rows_first(bias, 1)
        projections.append((weight, bias))
    return projections


def round_experts(
    module: nn.Module,
    read: Callable[[str], Tensor],
    formats: tuple[QuantConfig, ...],
    activation: Activation,
    dtype: torch.dtype,
) -> Experts:
    (w13, bias13), (w2, bias2) = float_projections(module, read)
    config = MoEConfig(formats[0], formats[1], activation)
    return wrap_experts(module, MoE.from_float(w13, w2, config, w13_bias=bias13, w2_bias=bias2, dtype=dtype))
