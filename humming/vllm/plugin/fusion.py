"""A compiler pass that moves vLLM's norms, residuals and gates into Humming's operators.

Inductor would give each of them a kernel of its own, which also keeps the next product from starting early under PDL.
The pass runs before vLLM's own passes, on a graph without mutations.
Models of vLLM's transformers back end have a batch dimension between their products, so it looks through reshapes.
"""

from functools import cache
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor import config as inductor_config
from torch._inductor.pattern_matcher import PatternExpr, fwd_only, fx_to_pattern
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from vllm import envs
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode, get_current_vllm_config_or_none

from humming import _ops
from humming.activation import Activation
from humming.config import Format
from humming.vllm.plugin import operators

_GATES = [Activation(name) for name in ("silu", "gelu", "gelu_tanh")]
_UNFUSED = {"norm_weight": None, "norm_eps": 0.0, "residual": None}
_SOURCES = [Path(name).read_text() for name in (__file__, operators.__file__)]
_RESHAPE = torch.ops.aten.reshape.default
_DENSE = (_ops.gemm_no_grad, _ops.fused_gemm_no_grad)


def install(with_experts: bool = False) -> None:
    """Puts the pass into Inductor's own settings, and its name into the key of vLLM's compile cache.

    vLLM has a setting for such passes too. But its transformers back end copies that before it builds our layers.
    """
    config = get_current_vllm_config_or_none()
    if not config or config.compilation_config.mode != CompilationMode.VLLM_COMPILE or envs.VLLM_BATCH_INVARIANT:
        return
    installed = inductor_config.post_grad_custom_pre_pass or FusionPass()
    if isinstance(installed, FusionPass) and isinstance(config.additional_config, dict):  # A user's own pass stays.
        installed.with_experts |= with_experts
        inductor_config.post_grad_custom_pre_pass = installed
        config.additional_config["humming_fusion_pass"] = installed.uuid()


class FusionPass(InductorPass):
    """`with_experts` says that layers of experts are Humming's. The graph does not show whose they are."""

    with_experts = False

    def uuid(self) -> str:
        return self.hash_source(*_SOURCES, str(self.with_experts))

    def __call__(self, graph: Graph) -> None:
        for gemm in graph.find_nodes(op="call_function", target=_ops.gemm_no_grad):
            _fuse_gate(gemm)
        if self.with_experts:
            for call in graph.find_nodes(op="call_function", target=auto_functionalized):
                _take_experts(call)
        graph.eliminate_dead_code()
        for node in list(graph.nodes):
            if node.target is torch.ops.vllm_ir.fused_add_rms_norm.default:
                given, results = _arguments(node), _results(node)
                _fuse_norm(given, given["x"], given["x_residual"], results.get(1), results.get(0))
            elif node.target is torch.ops.vllm_ir.rms_norm.default:
                _fuse_norm_after_sum(node)
        graph.eliminate_dead_code()


# ---- Reading and changing nodes ----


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


def _keeps_rows(node: Any) -> bool:
    """Whether the node is a reshape that leaves the last dimension alone."""
    if node.target is not _RESHAPE:
        return False
    return statically_known_true(sym_eq(node.meta["val"].shape[-1:], node.args[0].meta["val"].shape[-1:]))


def _source(node: Any) -> Any:
    """The node that computes these rows."""
    return _source(node.args[0]) if _keeps_rows(node) else node


def _only_user(node: Node) -> Any:
    """The node that reads these rows, or None if several do."""
    if len(node.users) != 1:
        return None
    (user,) = node.users
    return _only_user(user) if _keeps_rows(user) else user


def _as_matrix(node: Node, reader: Node) -> Node:
    rows = node.meta["val"]
    if rows.dim() == 2:
        return node
    with node.graph.inserting_before(reader):
        matrix = node.graph.call_function(_RESHAPE, (node, [-1, rows.shape[-1]]))
    matrix.meta["val"] = rows.reshape(-1, rows.shape[-1])
    return matrix


# ---- Gates ----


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
    last = whole.meta["val"].dim() - 1
    cuts = [(half["self"], half["dim"], half["start"] or 0, half["step"]) for half in (first, second)]
    widths = [node.meta["val"].shape[-1] for node in (gate, up, whole)]
    return whole if cuts == [(whole, last, 0, 1), (whole, last, k, 1)] and widths == [k, k, 2 * k] else None


def _fuse_gate(gemm: Node) -> None:
    """Turns `gemm(f(gate) * up)` into one call. The weights stay as they are, so LoRA and reloading are unaffected."""
    arguments = _arguments(gemm)
    x = _source(arguments["x"])
    if _only_user(x) is not gemm or arguments["x_scale"] or Format.decode(arguments["format"]).log2_hadamard:
        return
    for function in _GATES:
        match: Any = _pattern(function, x.meta["val"].dtype).match(x)
        if match and (whole := _whole(match.kwargs["gate"], match.kwargs["up"], arguments["k"])):
            arguments |= {"x": _as_matrix(_source(whole), gemm), "function": function.arguments[0]}
            return _rewrite(gemm, operators.gated_gemm, arguments)


# ---- Norms and residuals ----


def _take_experts(call: Node) -> None:
    """Gives an operator that can be fused to a layer of experts, if it takes nothing but the hidden states."""
    given = call.kwargs
    if call.args[0] is not torch.ops.vllm.moe_forward.default or _results(call).keys() != {0}:
        return
    has_more = given["shared_experts_input"] or given["input_ids"] or given["hidden_dim_unpadded"]
    if given["router_logits"] is given["hidden_states"] and not has_more:
        arguments = _UNFUSED | {"x": given["hidden_states"], "layer_name": given["layer_name"]}
        _rewrite(_results(call)[0], operators.experts, arguments)


def _fuse_norm_after_sum(norm: Node) -> None:
    given = _arguments(norm)
    total = _source(given["x"])
    if total.target is torch.ops.aten.add.Tensor and not total.kwargs and len(total.all_input_nodes) == 2:
        residual, x = sorted(total.args, key=_source)
        _fuse_norm(given, x, residual, total, norm)


def _fuse_norm(norm: dict[str, Any], x: Node, residual: Node, total: Node | None, normalized: Node | None) -> None:
    """The operator that gives x adds the residual, and the one that reads `normalized` normalizes that `total`."""
    before = _source(x)
    after = normalized and _only_user(normalized)
    if before.target not in (*_DENSE, operators.gated_gemm, operators.experts) or _only_user(before) is None:
        return
    if not after or after.target not in (*_DENSE, operators.experts) or _source(after.args[0]) is not normalized:
        return
    if norm["weight"] is None or norm["variance_size"] is not None or not _source(residual) < before:
        return
    product, addend, weight = (node.meta["val"] for node in (x, residual, norm["weight"]))
    has_one_type = product.dtype == addend.dtype == weight.dtype  # Gemma's weights are float32.
    if not has_one_type or weight.dim() != 1 or not statically_known_true(sym_eq(product.shape, addend.shape)):
        return

    _extend(before, residual=_as_matrix(_source(residual), before))
    _extend(after, x=before, norm_weight=norm["weight"], norm_eps=norm["epsilon"])
    if total:
        total.replace_all_uses_with(x)


def _extend(call: Node, **more: Any) -> None:
    operator = _ops.fused_gemm_no_grad if call.target in _DENSE else call.target
    _rewrite(call, operator, _UNFUSED | _arguments(call) | more)
