"""The mixture of experts: the whole layer as a module, and a single expert product for engines."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from humming import _ops
from humming._autocast import narrowed
from humming._autograd import may_be_differentiated
from humming._functional.fused import check_fused
from humming._functional.routing import normalize
from humming._module import from_stored, invariant_plan, named_dtype, naming_checkpoint
from humming._projections import BaseProjection, MoEConfig, TwoProjections, naming
from humming.activation import Activation
from humming.config import MAX_EXPERTS, QuantConfig
from humming.dtypes import DataType
from humming.experts import (
    ExpertsConfig,
    dequantize_experts,
    quantize_experts,
    repack_experts,
    shard_columns,
    shard_rows,
    unpack_experts,
)
from humming.mlp import MLP
from humming.router import Router
from humming.standard import Tensors

_WITHOUT_ROUTER = {"router": None, "shared_expert": None, "shared_slots": 0}


class Projection(BaseProjection):
    """One projection of every expert. Its buffers are packed; its `state_dict()` has standard tensors."""

    _PACKED = (*BaseProjection._PACKED, "bias")
    layer_config: ExpertsConfig

    def _unpack(self) -> Tensors:
        return unpack_experts(self.layer_config, self._buffers)

    def _pack(
        self, tensors: Mapping[str, Any], config: QuantConfig, dtype: torch.dtype, device: torch.device
    ) -> tuple[ExpertsConfig, Tensors]:
        old = self.layer_config
        new, packed = repack_experts(tensors, config, old.shape_k, dtype, device, old.gated, fold=old.folded)
        if (new.num_experts, new.shape_n) != (old.num_experts, old.shape_n):
            expected = f"{old.num_experts} experts of {old.shape_n} rows"
            got = f"{new.num_experts} of {new.shape_n}"
            raise ValueError(f"weight must have {expected}, got {got}")
        return new, packed


class MoE(TwoProjections):
    """y = the sum over a token's experts of topk_weights * (w2 f(w13 x + bias13) + bias2), with frozen weights.

    Make one with `from_float`, `from_quantized` or `from_checkpoint`. `with_router` adds the rest of the layer.

    Attributes:
        w13, w2: the packed projections. Opaque; `state_dict()` and `dequantize()` read them.
        plan: 0 lets the planner choose the GPU kernels; another plan's code forces them.
        router, shared_expert: from `with_router`, or None.
        shared_slots: so many experts at the end of `w13` and `w2` are the shared expert, which then is no module.
    """

    _HAS_EXPERTS = True
    _quantize_projection = staticmethod(quantize_experts)
    _repack_projection = staticmethod(repack_experts)
    w13: Projection
    w2: Projection
    router: Router | None
    shared_expert: nn.Module | None
    shared_slots: int

    def __init__(
        self,
        w13: tuple[ExpertsConfig, Tensors],
        w2: tuple[ExpertsConfig, Tensors],
        activation: Activation | str = "silu",
        weight_on_input: bool = False,
    ) -> None:
        """Takes two results of `experts.repack_experts`."""
        super().__init__()
        if not all(isinstance(pair, tuple) and isinstance(pair[0], ExpertsConfig) for pair in (w13, w2)):
            raise TypeError("w13 and w2 must be results of repack_experts; see MoE.from_float")
        up, down = w13[0], w2[0]
        config = MoEConfig(up.quant, down.quant, activation, weight_on_input)
        gated = config.activation.gated
        w13_shape, w2_shape = ([each.num_experts, each.shape_n, each.shape_k] for each in (up, down))
        self._check_sizes(w13_shape, w2_shape, gated)
        if (up.gated, down.gated, up.dtype) != (gated, False, down.dtype):
            raise ValueError(f"w13 must have gated={gated} and w2 gated=False, with one dtype; got {up} and {down}")
        self.w13, self.w2 = Projection(*w13), Projection(*w2)
        self.activation, self.weight_on_input = config.activation, weight_on_input
        self.plan = self._invariant_plan = 0
        vars(self).update(_WITHOUT_ROUTER)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state if "shared_slots" in state else state | _WITHOUT_ROUTER)  # an older pickle

    @classmethod
    def _from_packed(cls, w13: Any, w2: Any, config: MoEConfig) -> "MoE":
        return cls(w13, w2, config.activation, config.weight_on_input)

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        prefix: str,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        activation: DataType | str | torch.dtype | None = "auto",
        *,
        router: bool = False,
    ) -> "MoE":
        """Loads the experts `prefix`, such as "model.layers.0.mlp.experts", from the model folder `path`.

        Their function is the one in config.json. With `router`, the layer gets the router and any shared expert that
        stand beside them. The other arguments are as in `Linear.from_checkpoint`.
        """
        from humming.checkpoint import read_experts  # only checkpoints need the readers and safetensors
        from humming.checkpoint.router import read_router

        if not isinstance(router, bool):
            raise TypeError(f"router must be True or False, got {router!r}")
        dtype = named_dtype(activation, dtype)
        stored = read_experts(path, prefix)
        config = MoEConfig(stored.w13.config, stored.w2.config, stored.activation, stored.weight_on_input)
        build = partial(cls.from_quantized, stored.tensors, config)
        layer = from_stored(build, stored.w2, path, prefix, dtype, device, activation)
        if not router:
            return layer
        arguments, shared_name = read_router(path, prefix)
        device = layer.w2.weight.device
        shared = MLP.from_checkpoint(path, shared_name, layer.dtype, device, activation) if shared_name else None
        rounded = arguments["weight"].to(layer.dtype)
        if arguments["weight"].dtype != torch.float32 or rounded.equal(arguments["weight"]):
            arguments["weight"] = rounded  # A weight that needs float32 keeps it.
        with naming_checkpoint(path, prefix):
            return layer.with_router(Router(**arguments).to(device), shared)

    def with_router(self, router: Router, shared_expert: nn.Module | None = None) -> "MoE":
        """A layer with these experts that routes by itself, and adds the output of `shared_expert` for every token.

        An `MLP` like the experts, or some times as wide, is copied to the end of a copy of them, and runs in their
        launches. Any other module is kept and called, and the two layers then share their packed tensors.
        """
        if not isinstance(router, Router) or not isinstance(shared_expert, nn.Module | None):
            given = f"{type(router).__name__} and {type(shared_expert).__name__}"
            raise TypeError(f"router must be a humming.Router, and shared_expert a module or None, got {given}")
        if self._has_shared_expert:
            raise ValueError("this layer has a shared expert already; call with_router on the routed experts alone")
        if router.shared_gate and shared_expert is None:
            raise ValueError("a router with shared_gate=True needs a shared_expert, got None")
        if router.weight is not None and router.weight.shape[1] != self.hidden_size:
            raise ValueError(f"the router's weight must have {self.hidden_size} columns, got {router.weight.shape[1]}")
        from humming._shared_expert import stack_shared_expert  # That module imports this one.

        stacked = None if shared_expert is None else stack_shared_expert(self, shared_expert)
        own: Any = [(part.layer_config, part._buffers) for part in (self.w13, self.w2)]
        w13, w2 = stacked or own
        layer = self._with(w13, w2, router, None if stacked else shared_expert, w2[0].num_experts - self.num_experts)
        layer.plan = self.plan
        return layer

    def _with(
        self,
        w13: tuple[ExpertsConfig, Tensors],
        w2: tuple[ExpertsConfig, Tensors],
        router: Router | None,
        shared_expert: nn.Module | None,
        shared_slots: int,
    ) -> "MoE":
        """A layer of other parts, with this one's settings."""
        layer = type(self)(w13, w2, self.activation, self.weight_on_input)
        layer.w13.may_fall_back, layer.w2.may_fall_back = self.w13.may_fall_back, self.w2.may_fall_back
        layer.router, layer.shared_expert, layer.shared_slots = router, shared_expert, shared_slots
        if self.batch_invariant:
            layer.batch_invariant = True
        return layer

    @property
    def config(self) -> MoEConfig:
        return MoEConfig(self.w13.config, self.w2.config, self.activation, self.weight_on_input)

    @property
    def num_experts(self) -> int:
        """The routed ones."""
        return self.w2.layer_config.num_experts - self.shared_slots

    @property
    def _has_shared_expert(self) -> bool:
        return bool(self.shared_slots) or self.shared_expert is not None

    @property
    def batch_invariant(self) -> bool:
        """If set, a token's output has the same bits alone and at any place in any batch."""
        return bool(self._invariant_plan)

    @batch_invariant.setter
    def batch_invariant(self, value: bool) -> None:
        plan = invariant_plan(value, self.w13.config, self.w2.config)
        shared: Any = self.shared_expert
        if hasattr(shared, "batch_invariant"):
            shared.batch_invariant = value
        elif value and shared is not None:
            raise ValueError(
                f"batch_invariant=True needs a humming.MLP as the shared expert, got {type(shared).__name__}"
            )
        self._invariant_plan = plan

    @property
    def fast_accumulation(self) -> bool:
        """Always False. It exists so that setting it, as on a `Linear`, is not silently ignored."""
        return False

    @fast_accumulation.setter
    def fast_accumulation(self, value: bool) -> None:
        if value is not False:
            raise ValueError(f"fast_accumulation must be False, since experts have no such kernels, got {value!r}")

    def forward(
        self,
        x: Tensor,
        topk_weights: Tensor | None = None,
        topk_ids: Tensor | None = None,
        expert_map: Tensor | None = None,
        out: Tensor | None = None,
        input_scale: Tensor | None = None,
        *,
        router_logits: Tensor | None = None,
        norm_weight: Tensor | None = None,
        norm_eps: float = 1e-6,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Computes residual + moe(rms_norm(x) * norm_weight), from [..., H] to [..., H]. `out` may be `residual`.

        Args:
            topk_weights, topk_ids: [..., top_k]. A slot whose id names no local expert adds nothing. Without them the
                layer's router chooses, from x or from `router_logits`.
            input_scale: the scales of an x that is already quantized.
        """
        if norm_weight is not None or residual is not None:
            check_fused(self.dtype, out, norm_weight, norm_eps, residual)
            if norm_weight is not None and norm_weight.dtype is torch.float32:  # as in a float32 model
                norm_weight = narrowed(norm_weight, self.dtype, out)
        if isinstance(expert_map, Tensor) and expert_map.dtype == torch.int64:
            expert_map = expert_map.clamp(-1, MAX_EXPERTS).int()

        if topk_weights is None and topk_ids is None and isinstance(x, Tensor) and self.router is not None:
            self._check_routing(x, router_logits, expert_map)
            x, norm_weight, topk_weights, topk_ids = self._route(x, router_logits, norm_weight, norm_eps)
            if self.shared_expert is not None:
                residual = self._add_shared_expert(x, topk_weights, residual)
            elif self.shared_slots and expert_map is not None:
                expert_map = self._map_with_shared_slots(expert_map)
        elif not (isinstance(x, Tensor) and isinstance(topk_weights, Tensor) and isinstance(topk_ids, Tensor)):
            given = ", ".join(type(value).__name__ for value in (x, topk_weights, topk_ids))
            raise TypeError(f"x, topk_weights and topk_ids must be tensors, got {given}; with a router, pass x alone")
        elif router_logits is not None or self._has_shared_expert:
            cause = "the layer has a shared expert" if router_logits is None else "router_logits are given"
            raise ValueError(f"topk_weights and topk_ids must be None, since {cause}")

        # Attributes would reach these dicts only after a failed lookup and a call of Module.__getattr__.
        modules: dict[str, Any] = self._modules
        w13, w2 = modules["w13"], modules["w2"]
        up, down, sizes = w13._buffers, w2._buffers, w2.layer_config
        arguments = (
            *(x, topk_weights, topk_ids, expert_map),
            *(up["weight"], up["weight_scale"], up["bias"], down["weight"], down["weight_scale"], down["bias"]),
            *(w13.layer_config.format_code, sizes.format_code, sizes.shape_n, sizes.shape_k),
            *self.activation.arguments,
            *(self.weight_on_input, self.plan | self._invariant_plan),
            up["input_scale"] if input_scale is None else input_scale,
            *(up["input_zero_point"], down["input_scale"], down["input_zero_point"]),
            *(norm_weight, norm_eps, residual),
        )
        if out is not None:
            _ops.fused_moe_out(out, *arguments)
            return out
        needs_grad = is_grad_enabled() and any(
            [
                getattr(tensor, "requires_grad", False)
                for tensor in (x, topk_weights, input_scale, norm_weight, residual)
            ]
        )
        return (_ops.fused_moe if needs_grad or may_be_differentiated() else _ops.fused_moe_no_grad)(*arguments)

    def _check_routing(self, x: Tensor, router_logits: Any, expert_map: Any) -> None:
        """An id that names no expert adds nothing, so a router for other experts would go unnoticed."""
        router: Any = self.router
        weight = router.weight
        if router_logits is not None:
            if not isinstance(router_logits, Tensor) or not router_logits.dim():
                raise TypeError(f"router_logits must be a tensor of shape [..., experts], got {router_logits!r}")
            if router_logits.shape[:-1] != x.shape[:-1]:
                shapes = f"{list(x.shape[:-1])}, got shape {list(router_logits.shape)}"
                raise ValueError(f"router_logits must have the leading dimensions of x, {shapes}")
        elif weight is None:
            raise ValueError("this layer's router has no weight, so router_logits must be a tensor, got None")
        elif self._invariant_plan and weight.dtype is not x.dtype:
            raise ValueError(
                f"batch_invariant=True needs a router's weight of the type of x, {x.dtype}, got {weight.dtype}"
            )
        logits = weight.shape[0] if router_logits is None else router_logits.shape[-1]
        experts = self.num_experts if expert_map is None else len(expert_map)
        if logits != experts + router.shared_gate:
            whose = "the layer" if expert_map is None else "expert_map"
            gate = ", and one for its shared gate" * router.shared_gate
            raise ValueError(
                f"the router needs a logit for each of the {experts} experts of {whose}{gate}, got {logits}"
            )

    def _route(self, x: Tensor, logits: Tensor | None, norm_weight: Tensor | None, eps: float) -> tuple[Any, ...]:
        """The experts' input, the weight of any norm that remains to be applied to it, and the router's choice."""
        router: Any = self.router
        if logits is None:
            weights, ids, *normalized = router(x, shared_slots=self.shared_slots, norm_weight=norm_weight, norm_eps=eps)
            return normalized[0] if normalized else x, None, weights, ids
        if self.shared_expert is not None:
            x = normalize(x, norm_weight, eps)
            norm_weight = None
        return x, norm_weight, *router(logits, from_logits=True, shared_slots=self.shared_slots)

    def _add_shared_expert(self, x: Tensor, topk_weights: Tensor, residual: Tensor | None) -> Tensor:
        """A shared gate is the last of `topk_weights`. The id of that slot names no expert."""
        router: Any = self.router
        shared: Any = self.shared_expert
        shape = [*x.shape[:-1], self.hidden_size]
        if residual is not None and list(residual.shape) != shape:  # torch would broadcast it
            raise ValueError(f"residual must have shape {shape}, got {list(residual.shape)}")
        if isinstance(shared, TwoProjections) and not router.shared_gate:
            return shared(x, residual=residual)
        y = shared(x)
        if router.shared_gate:
            y = y * topk_weights[..., -1:].to(y.dtype)
        return y if residual is None else residual + y

    def _map_with_shared_slots(self, expert_map: Tensor) -> Tensor:
        first = self.num_experts
        slots = torch.arange(first, first + self.shared_slots, dtype=expert_map.dtype, device=expert_map.device)
        return torch.cat([expert_map.masked_fill(expert_map >= first, -1), slots])

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """`w13`, with all gate rows first, and `w2` as float32, read back from the packed form."""
        w13, w2 = (
            dequantize_experts(part.layer_config, part.weight, part.weight_scale) for part in (self.w13, self.w2)
        )
        return w13, w2

    def shard(self, rank: int, ranks: int) -> "MoE":
        """Part `rank` of the intermediate size, cut `ranks` ways. The parts' outputs sum to this layer's.

        All parts have the router. A shared expert that is a module goes to part 0 whole.
        """
        size = self.intermediate_size
        if not (isinstance(rank, int) and isinstance(ranks, int) and 0 <= rank < ranks and size % ranks == 0):
            raise ValueError(f"ranks must divide the intermediate size {size}, and exceed rank; got {rank} of {ranks}")
        start, end = size // ranks * rank, size // ranks * (rank + 1)
        with naming("w2"):
            packed = {**self.w2._buffers, "bias": None} if rank else self.w2._buffers
            down = shard_columns(self.w2.layer_config, packed, start, end)
        up = shard_rows(self.w13.layer_config, self.w13._buffers, start, end)
        return self._with(up, down, self.router, None if rank else self.shared_expert, self.shared_slots)

    def extra_repr(self) -> str:
        text = f"num_experts={self.num_experts}, activation={self.activation}, dtype={self.dtype}"
        text += ", weight_on_input=True" * self.weight_on_input + ", batch_invariant=True" * self.batch_invariant
        text += f", shared_slots={self.shared_slots}" * bool(self.shared_slots)
        return text + f", plan={self.plan}" * bool(self.plan)


def moe_gemm(
    config: ExpertsConfig,
    x: Tensor,
    out: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    **routing: Any,
) -> Tensor:
    """Multiplies rows of `x` by their experts, from `repack_experts`, into `out`. Keywords go to the operator."""
    operands = (out, x, weight, weight_scale, bias, config.format_code, config.shape_n, config.shape_k)
    _ops.moe_gemm(*operands, x_scale=input_scale, x_zero_point=input_zero_point, **routing)
    return out
