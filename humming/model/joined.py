"""Joins layers of a model into one product, without changing the model or holding a weight twice.

The layers stay in the model, but drop their packed weights. A layer gets its weight back as soon as anything asks for
it, as a call, `state_dict()`, a move and a copy all do.
"""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from humming._join import join_linears, mlp_from_linears
from humming._module import PackedModule
from humming.linear import Linear
from humming.mlp import MLP
from humming.moe import MoE
from humming.router import Router
from humming.standard import INPUT_KEYS


def joined_linear(layers: Sequence[Any]) -> Linear | None:
    """One layer with the outputs of all `layers`, or None if they cannot be joined."""
    return join(layers, [], lambda: join_linears(layers))


def joined_mlp(gate_and_up: Sequence[Any], down: Any) -> MLP | None:
    """Likewise for a feed-forward layer with SiLU. One layer may hold both the gate's rows and the up rows."""
    gate = gate_and_up[0]
    up = gate_and_up[1] if len(gate_and_up) > 1 else None
    return join(gate_and_up, [down], lambda: mlp_from_linears(gate, up, down, "silu"))


def joined_moe(moe: MoE, router: Router, shared_expert: nn.Module | None) -> MoE:
    """As `with_router`. If that copies the experts, `moe` gives up its own memory for its part of the copy.

    The copy is kept with `shared_expert`, which then is a result of `joined_mlp`, and is reused while both are.
    """
    layer = vars(shared_expert).get("joined") if shared_expert else None
    if layer and all(a.weight.data_ptr() == b.weight.data_ptr() for a, b in ((layer.w13, moe.w13), (layer.w2, moe.w2))):
        layer.router, layer.plan = router, moe.plan
        return layer
    with torch.inference_mode(False):
        layer = moe.with_router(router, shared_expert)
        if layer.shared_slots:
            vars(shared_expert)["joined"] = layer
            for own, stacked in ((moe.w13, layer.w13), (moe.w2, layer.w2)):
                names = [name for name, _ in own.named_buffers() if name not in INPUT_KEYS]
                own._buffers.update({name: stacked._packed(name)[: moe.num_experts] for name in names})
    return layer


def join(layers: Sequence[Any], shared: Sequence[Any], make: Callable[[], nn.Module]) -> Any:
    """`make` copies the weights of `layers`, and shares those of `shared`. Its result is reused while it is true."""
    if not all(isinstance(layer, Linear) and not layer.plan for layer in (*layers, *shared)):
        return None
    state = [settings(layer) for layer in (*layers, *shared)] + [id(layer._packed("weight")) for layer in shared]
    earlier = [getattr(layer._buffers, "joined", None) for layer in layers]
    if earlier[0] is not None and all(each is earlier[0] for each in earlier) and earlier[0].state == state:
        return earlier[0].module
    with torch.inference_mode(False):
        try:
            joined = Joined(make(), state)
        except ValueError:
            return None
        start = 0
        for layer in layers:
            layer._buffers = BuffersOfJoined(layer, joined, start)
            layer._buffers.buffers["weight"] = None  # last, so that an interruption loses nothing
            start += layer.out_features
    return joined.module


def settings(layer: Linear) -> list[Any]:
    """What a join copies, and a user can change without asking for the weight."""
    tensors = (layer.bias, layer.input_scale, layer.input_zero_point)
    values = [None if each is None else each.detach().float().cpu().numpy().tobytes() for each in tensors]
    return [id(layer), layer.batch_invariant, layer.fast_accumulation, *values]


@dataclass
class Joined:
    module: Any
    state: list[Any]

    def codes(self) -> Tensor:
        """The standard `weight` of the layers, one below the other."""
        rows: PackedModule = self.module.w13 if isinstance(self.module, MLP) else self.module
        return rows._unpack()["weight"]


class BuffersOfJoined(MutableMapping[str, Tensor | None]):
    """Stands in for a layer's buffers, through which every use of its packed weight goes."""

    def __init__(self, layer: Linear, joined: Joined, start: int) -> None:
        # A join may repeat scales. The layer's own wait on the CPU, so that it comes back with the same bits.
        self.scales = {name: tensor.cpu() for name, tensor in layer._unpack().items() if name != "weight"}
        self.layer, self.joined, self.start = layer, joined, start
        self.buffers = layer._buffers

    @torch.compiler.disable
    def restore(self) -> None:
        if self.buffers["weight"] is None:
            with torch.inference_mode(False):
                codes = self.joined.codes()[self.start : self.start + self.layer.out_features]
                tensors = {name: tensor.to(codes.device) for name, tensor in self.scales.items()} | {"weight": codes}
                _, packed = self.layer._pack(tensors, self.layer.config, self.layer.dtype, codes.device)
            self.buffers["weight"] = packed["weight"]
        self.layer._buffers = self.buffers

    def __getitem__(self, name: str) -> Tensor | None:
        if name == "weight":
            self.restore()
        return self.buffers[name]

    def __setitem__(self, name: str, value: Tensor | None) -> None:
        self.restore()
        self.buffers[name] = value

    def __delitem__(self, name: str) -> None:
        self.restore()
        del self.buffers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.buffers)

    def __len__(self) -> int:
        return len(self.buffers)
