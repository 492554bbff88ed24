"""Lets transformers' blocks of experts use Humming's router, where it computes what their own does.

A block keeps its modules and tensors, and only gains a subclass. It runs its own code whenever that could be observed:
in training mode, and if its router or its experts have a hook or an adapter.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from humming._autocast import is_autocast
from humming._functional.routing import SCORINGS, Rule, route
from humming.checkpoint.router import ROUTERS, SELECTION_BIAS, SHARED_EXPERTS, SHARED_GATE
from humming.model.experts import Experts, without_parameters
from humming.model.placement import Placement
from humming.router import Router

RECORDING_HOOKS = "transformers.utils.output_capturing"
PROBE_TOKENS = 32


@dataclass(frozen=True)
class Routing:
    """What a block computes, apart from the numbers that its router holds.

    Attributes:
        router, shared_expert: names of the block's modules.
        renormalizes: holds for a router that has no attribute for it.
        returns_weights: the block returns the router's weights after its output.
    """

    router: str
    router_class: type[nn.Module]
    shared_expert: str | None
    scoring: int = 0
    renormalizes: bool = True
    returns_weights: bool = False

    def rule(self, router: Any) -> Rule:
        """It is read for each call, so that a changed `top_k` takes effect."""
        has_groups = getattr(router, "num_group", None) is not None and getattr(router, "topk_method", "") != "greedy"
        return Rule(
            router.top_k,
            self.scoring,
            bool(getattr(router, "norm_topk_prob", self.renormalizes)),
            getattr(router, "routed_scaling_factor", 1.0),
            tensor_of(router, SELECTION_BIAS),
            *((router.num_group, router.topk_group) if has_groups else (1, 1)),
        )

    def choose(self, router: Any, x: Tensor) -> tuple[Tensor, ...]:
        """accelerate's hook brings the tensors of an offloaded router, as it would for its own call."""
        hook = getattr(router, "_hf_hook", None)
        if hook is not None:
            (x,), _ = hook.pre_forward(router, x)
        choice = route(x, router.weight, tensor_of(router, "bias"), self.rule(router))[:2]
        return choice if hook is None else hook.post_forward(router, choice)

    def run(self, block: Any, x: Tensor) -> Any:
        modules = block._modules
        topk_weights, topk_ids = self.choose(modules[self.router], x)
        shared = modules[self.shared_expert](x) if self.shared_expert else None
        if modules.get(SHARED_GATE) is not None:
            shared = modules[SHARED_GATE](x).sigmoid() * shared
        y = modules["experts"](x, topk_ids, topk_weights, shared)
        return (y, topk_weights.flatten(0, -2)) if self.returns_weights else y


def tensor_of(module: nn.Module, name: str) -> Tensor | None:
    return module._parameters[name] if name in module._parameters else module._buffers.get(name)


class RoutedBlock(nn.Module):
    """Comes before transformers' class among the bases of a block."""

    routing: Routing

    def forward(self, hidden_states: Tensor, *others: Any, **keywords: Any) -> Any:
        if others or keywords or not self.may_route(hidden_states):
            return super().forward(hidden_states, *others, **keywords)
        return self.routing.run(self, hidden_states)

    def may_route(self, x: Tensor) -> bool:
        router: Any = self._modules[self.routing.router]
        experts: Any = self._modules["experts"]
        return (
            not self.training
            and is_untouched(router, self.routing.router_class)
            and is_untouched(experts, Experts)
            and x.dtype is experts.moe.dtype
            and not is_autocast(x)
        )

    def as_router(self) -> Router:
        """The block's present router, with the shared expert's gate as one more row."""
        router: Any = self._modules[self.routing.router]
        gate: Any = self._modules.get(SHARED_GATE)
        weight = router.weight if gate is None else torch.cat([router.weight, gate.weight])
        rule: dict[str, Any] = self.routing.rule(router)._asdict()
        rule.update(scoring=SCORINGS[self.routing.scoring], shared_gate=gate is not None)
        del rule["shared_slots"]
        return Router(weight, bias=tensor_of(router, "bias"), **rule)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The subclass has no name by which a pickle could find it."""
        return new_block, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def routed_class(kind: type) -> type:
    return type(kind.__name__, (RoutedBlock, kind), {"__module__": kind.__module__})


def new_block(kind: type) -> Any:
    return object.__new__(routed_class(kind))


def is_untouched(module: Any, kind: type[nn.Module]) -> bool:
    """Whether the module computes what its class does, and nothing looks at its inputs or its results."""
    if type(module) is not kind or module.training or module._backward_hooks or module._backward_pre_hooks:
        return False
    if "forward" in module.__dict__ and not has_own_forward(module):
        return False
    return not any(
        [is_listening(hook) for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())]
    )


def has_own_forward(module: Any) -> bool:
    """It may be inside the wrapper with which accelerate moves tensors."""
    forward = module.forward
    if type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook":
        forward = getattr(forward, "__wrapped__", None)
    return getattr(forward, "__func__", None) is type(module).forward


def is_listening(hook: Any) -> bool:
    """transformers leaves hooks behind once it has been asked for any extra output. They record only on request."""
    if isinstance(getattr(hook, "__self__", None), Placement):
        return False
    if getattr(hook, "__module__", None) != RECORDING_HOOKS or torch.compiler.is_compiling():
        return True
    from transformers.utils import output_capturing

    collector = getattr(output_capturing, "_active_collector", None)
    return collector is None or "router_logits" in (collector.get() or ())


# ---- Finding the blocks ----


def set_class(block: Any, kind: Any) -> None:
    """accelerate keeps the bound `forward` of a module that it has placed."""
    for name in ("forward", "_old_forward"):
        if getattr(vars(block).get(name), "__func__", None) is type(block).forward:
            vars(block)[name] = MethodType(kind.forward, block)
    block.__class__ = kind


def route_blocks(model: Any) -> None:
    for block in model.modules():
        is_candidate = type(block._modules.get("experts")) is Experts and not isinstance(block, RoutedBlock)
        if is_candidate and (routing := find_routing(block)):
            set_class(block, routed_class(block.__class__))
            vars(block)["routing"] = routing


def restore_blocks(model: nn.Module) -> None:
    for block in model.modules():
        if isinstance(block, RoutedBlock):
            set_class(block, type(block).__bases__[1])
            del block.routing


def find_routing(block: Any) -> Routing | None:
    """Each architecture writes its own router and block. So a copy of them is compared with each of our rules."""
    children = dict(block.named_children())
    name, shared = (next((name for name in names if name in children), None) for names in (ROUTERS, SHARED_EXPERTS))
    if name is None or children.keys() - {"experts", name, shared, shared and SHARED_GATE} or hasattr(block, "routing"):
        return None
    router, moe = children[name], children["experts"].moe
    tensors = dict(itertools.chain(router.named_parameters(), router.named_buffers()))
    if tensors.keys() - {"bias", SELECTION_BIAS} != {"weight"} or block._parameters or block._buffers:
        return None
    if tensors["weight"].shape != (moe.num_experts, moe.hidden_size):
        return None
    try:
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            return probe(block, Routing(name, type(router), shared), tensors)
    except Exception:  # The block needs more than its input, or its rule is beyond the operator's limits.
        return None


class StandIn(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        vars(self)["forward"] = function


def probe(block: Any, routing: Routing, tensors: dict[str, Tensor]) -> Routing | None:
    """Runs in float32 on random tensors, with cheap functions in place of the experts. It reads no real weight."""
    normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    count, hidden = tensors["weight"].shape
    x, factors = normal(2, PROBE_TOKENS // 2, hidden), normal(count)

    def experts(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, residual: Any = None) -> Tensor:
        y = hidden_states.sin() * (top_k_weights * factors[top_k_index]).sum(-1, keepdim=True)
        return y if residual is None else y + residual

    copy = without_parameters(block)
    router = without_parameters(block._modules[routing.router])
    sizes = {"weight": 2 / hidden**0.5, "bias": 1, SELECTION_BIAS: 0.1}
    router._buffers = {name: normal(tensor.shape) * sizes[name] for name, tensor in tensors.items()}
    functions: dict[str, Callable[..., Tensor]] = {
        "experts": experts,
        SHARED_GATE: lambda x: x[..., :1],
        **dict.fromkeys(SHARED_EXPERTS, torch.cos),
    }
    for name, _ in block.named_children():
        copy._modules[name] = router if name == routing.router else StandIn(functions[name])
    copy.training = router.training = False
    theirs = copy(x.clone())

    for scoring, renormalizes in itertools.product(range(len(SCORINGS)), (True, False)):
        candidate = replace(routing, scoring=scoring, renormalizes=renormalizes, returns_weights=type(theirs) is tuple)
        ours = candidate.run(copy, x)
        pairs = zip(ours, theirs, strict=True) if candidate.returns_weights else [(ours, theirs)]
        if all(a.shape == b.shape and (a - b).abs().max() <= 2**-16 * b.abs().max() for a, b in pairs):
            return candidate
    return None
