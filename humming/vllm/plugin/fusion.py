"""A compiler pass that moves vLLM's norms, residuals and gates into Humming's operators.

Inductor would give each of them a kernel of its own, which also keeps the next product from starting early under PDL.
The pass runs after vLLM's own passes, on a graph without mutations or redundant reshapes.
"""

from functools import cache
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor.pattern_matcher import PatternExpr, fwd_only, fx_to_pattern
from torch.fx import Graph, Node
from vllm import envs
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode, get_current_vllm_config_or_none

from humming import _ops
from humming.activation import Activation
from humming.config import Format
from humming.vllm.plugin import operators

_SLOT = "post_grad_custom_post_pass"
_GATES = [Activation(name) for name in ("silu", "gelu", "gelu_tanh")]
_UNFUSED = {"norm_weight": None, "norm_eps": 0.0, "residual": None}
_DENSE = (_ops.gemm_no_grad, _ops.fused_gemm_no_grad)


def install(with_experts: bool = False) -> None:
    """Call this while a layer is built, because vLLM copies its compiler's settings once it has built the model."""
    config = get_current_vllm_config_or_none()
    if config and config.compilation_config.mode == CompilationMode.VLLM_COMPILE and not envs.VLLM_BATCH_INVARIANT:
        installed = config.compilation_config.inductor_compile_config.setdefault(_SLOT, FusionPass())
        if isinstance(installed, FusionPass):  # vLLM has one slot, and a pass of the user's keeps it.
            installed.with_experts |= with_experts


class FusionPass(InductorPass):
    """`with_experts` says that layers of experts are Humming's. The graph does not show whose they are."""

    with_experts = False

    def uuid(self) -> str:
        """Is part of the key of vLLM's compile cache."""
        sources = (Path(name).read_text() for name in (__file__, operators.__file__))
        return self.hash_source(*sources, str(self.with_experts))

    def __call__(self, graph: Graph) -> None:
        for gemm in graph.find_nodes(op="call_function", target=_ops.gemm_no_grad):
            _fuse_gate(gemm)
        if self.with_experts:
            for call in graph.find_nodes(op="call_function", target=auto_functionalized):
                _take_experts(call)
        graph.eliminate_dead_code()
        for norm in graph.find_nodes(op="call_function", target=torch.ops.vllm_ir.fused_add_rms_norm.default):
            _fuse_norm(norm)


def _arguments(call: Any) -> dict[str, Any]:
    """The arguments of an operator's call by name, with their defaults."""
    formals = call.target._schema.arguments
    given = dict(zip((formal.name for formal in formals), call.args, strict=False)) | call.kwargs
    return {formal.name: given.get(formal.name, formal.default_value) for formal in formals}


def _rewrite(call: Node, operator: Any, arguments: dict[str, Any]) -> None:
    """Makes a node call `operator`, with those of the arguments that it has."""
    call.meta.pop("eager_input_vals", None)  # It has the strides of the old arguments. Humming takes any strides.
    call.target, call.kwargs = operator, {}
    call.args = tuple(arguments.get(formal.name, formal.default_value) for formal in operator._schema.arguments)


def _results(call: Node) -> dict[int, Node]:
    """The results of a call that are in use, by their index."""
    return {user.args[1]: user for user in call.users if user.target is getitem and user.users}  # type: ignore[misc]


@cache
def _pattern(function: Activation, dtype: torch.dtype) -> PatternExpr:
    """The function as Inductor decomposes it, which differs between versions of torch."""
    examples = [torch.empty(2, 2, dtype=dtype, device="cpu") for _ in range(2)]
    return fx_to_pattern(fwd_only(lambda gate, up: function(gate, up), examples), argnames=["gate", "up"])


def _whole(gate: Any, up: Any, k: int) -> Node | None:
    """The tensor whose first k columns are `gate`, and whose other k columns are `up`."""
    if gate.target is not torch.ops.aten.slice.Tensor or up.target is not gate.target:
        return None
    first, second = _arguments(gate), _arguments(up)
    whole = first["self"]
    cuts = [(half["self"], half["dim"], half["start"] or 0, half["step"]) for half in (first, second)]
    widths = [node.meta["val"].shape[1:] for node in (gate, up, whole)]
    return whole if cuts == [(whole, 1, 0, 1), (whole, 1, k, 1)] and widths == [(k,), (k,), (2 * k,)] else None


def _fuse_gate(gemm: Node) -> None:
    """Turns `gemm(f(gate) * up)` into one call. The weights stay as they are, so LoRA and reloading are unaffected."""
    arguments = _arguments(gemm)
    x = arguments["x"]
    if len(x.users) > 1 or arguments["x_scale"] is not None or Format.decode(arguments["format"]).log2_hadamard:
        return
    for function in _GATES:
        match: Any = _pattern(function, x.meta["val"].dtype).match(x)
        if match and (whole := _whole(match.kwargs["gate"], match.kwargs["up"], arguments["k"])):
            return _rewrite(gemm, operators.gated_gemm, arguments | {"x": whole, "function": function.arguments[0]})


def _take_experts(call: Node) -> None:
    """Gives an operator that can be fused to a layer of experts, if it takes nothing but the hidden states."""
    given = call.kwargs
    if call.args[0] is not torch.ops.vllm.moe_forward.default or _results(call).keys() != {0}:
        return
    has_more = given["shared_experts_input"] or given["input_ids"] or given["hidden_dim_unpadded"]
    if given["router_logits"] is given["hidden_states"] and not has_more:
        arguments = _UNFUSED | {"x": given["hidden_states"], "layer_name": given["layer_name"]}
        _rewrite(_results(call)[0], operators.experts, arguments)


def _fuse_norm(norm: Node) -> None:
    """The operator before the norm adds the residual, and the one after it normalizes that sum."""
    given, results = _arguments(norm), _results(norm)
    before, residual, weight = given["x"], given["x_residual"], given["weight"]
    if 0 not in results or len(results[0].users) > 1 or len(before.users) > 1:
        return
    (after,) = results[0].users
    if before.target not in (*_DENSE, operators.gated_gemm, operators.experts) or residual > before:
        return
    if after.target not in (*_DENSE, operators.experts) or _arguments(after)["x"] is not results[0]:
        return
    if weight is None or given["variance_size"] is not None or _arguments(before).get("residual") is not None:
        return
    x, *others = (node.meta["val"] for node in (before, residual, weight))
    if any(other.dtype != x.dtype for other in others):  # Gemma's weights are float32.
        return

    _extend(before, residual=residual)
    _extend(after, x=before, norm_weight=weight, norm_eps=given["epsilon"])
    if 1 in results:
        results[1].replace_all_uses_with(before)


def _extend(call: Node, **more: Any) -> None:
    operator = _ops.fused_gemm_no_grad if call.target in _DENSE else call.target
    _rewrite(call, operator, _UNFUSED | _arguments(call) | more)
