"""`Router`, and `MoE` with a router, a shared expert, a norm and a residual."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from humming import MoE, MoEConfig, Router
from tests.support.fused_reference import EPS, random_inputs, random_mlp, random_residual
from tests.support.moe_gradients import expected_gradients
from tests.support.moe_reference import (
    Estimate,
    assert_estimate,
    random_moe,
    random_routing,
)
from tests.support.reference import DTYPES, assert_weight, assert_within, families, skip_if_unsupported
from tests.support.routed_reference import (
    EXPERTS,
    HIDDEN,
    INTERMEDIATE,
    TOP_K,
    Case,
    as_router,
    expected_layer,
    with_parts,
)
from tests.support.router_reference import (
    Rule,
    assert_route,
    expected_weights,
    logits_of,
    normalized_by,
    random_rule,
)

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
DEEPSEEK = {"scoring": 1, "selection_bias": True, "groups": 3, "top_groups": 2, "scale": 2.5}


STACKED, SEPARATE = ("int4-g32", 2 * INTERMEDIATE), ("int8", 96)
KINDS = {
    "plain": {},
    "deepseek": {"shared": ("int4-g32", INTERMEDIATE), **DEEPSEEK},
    "stacked": {"shared": STACKED, "gate": True, "bias": True, "renormalize": False},
    "separate": {"shared": SEPARATE, "bias": True},
    "separate-gated": {"shared": SEPARATE, "gate": True},
}


@pytest.fixture(params=KINDS)
def case(request, device):
    return Case(device, **KINDS[request.param])


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.append(function.name())
        return function(*arguments, **keywords or {})


# ---- The norm and the residual, with the caller's routing ----


def check_fused_call(layer, tokens, top_k, kind="uniform"):
    """The residual has a stride of its own, and no alignment."""
    module, device = layer.module, layer.w2.values.device
    x, norm_weight = random_inputs(tokens, module.hidden_size, module.dtype, device, norm=True)
    routing = random_routing(tokens, module.num_experts, top_k, device, kind)
    buffer = random_residual(tokens, module.hidden_size + 3, module.dtype, device)
    residual = buffer[:, 1:-2]
    for norm, added in ((norm_weight, None), (None, residual.clone()), (norm_weight, residual)):
        inputs = x if norm is not None else layer.inputs(tokens)
        exact = None if added is None else Estimate.exact(added)
        expected = expected_layer(layer, inputs, *routing, norm, exact)
        for module.plan in {0, *families(device)}:
            y = module(inputs, *routing, norm_weight=norm, norm_eps=EPS, residual=added)
            assert_estimate(y, expected)
    before = buffer.clone()
    assert module(x, *routing, out=residual, norm_weight=norm_weight, norm_eps=EPS, residual=residual) is residual
    before[:, 1:-2] = y
    assert torch.equal(buffer, before)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name", ["int4-g32-zp", "nvfp4", "int4-g32-h32", "int8-aint8", "fp8-afp8-atensor", "fp8-block-afp8-ag128"]
)
def test_norm_and_residual(device, name, dtype):
    layer = random_moe(name, 7, 288, 160, dtype, device, bias=True)
    check_fused_call(layer, 1, 3)
    check_fused_call(layer, 70, 2, "mostly_absent")


@pytest.mark.parametrize(("name", "hidden", "tokens"), [("int4-g32", 256, 1), ("int8", 75, 9), ("int8-aint8", 136, 40)])
def test_small_cases(device, name, hidden, tokens):
    """scripts/sanitize.py runs these."""
    check_fused_call(random_moe(name, 5, hidden, 64, F16, device), tokens, 2)


def test_norm_with_act_order(device):
    check_fused_call(random_moe("int4-g32", 4, 96, 64, F16, device, act_order=True), 11, 2)


def test_tokens_without_experts_keep_their_residual(device):
    layer = random_moe("int4-g32", 4, 96, 64, F16, device)
    x, residual, (weights, ids) = layer.inputs(5), layer.inputs(5), random_routing(5, 4, 2, device)
    assert torch.equal(layer.module(x, weights, torch.full_like(ids, -1), residual=residual), residual)
    assert layer.module(x[:0], weights[:0], ids[:0], residual=residual[:0], norm_weight=x[0]).shape == (0, 96)


# ---- The whole layer ----


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("residual", [False, True])
def test_from_hidden_states(case, norm, residual):
    for tokens in (1, 40):
        x, keywords = case.inputs(tokens, norm, residual)
        y = case.module(x, **keywords)
        assert_estimate(y, case.expected(x, **keywords))
        assert torch.equal(case.module(x, **keywords), y)
    assert case.module(x[:0].view(3, 0, HIDDEN)).shape == (3, 0, HIDDEN)


def test_out_may_be_x_and_the_residual_after_a_norm(case):
    x, keywords = case.inputs(norm=True)
    expected = case.module(x, **keywords, residual=x)
    assert case.module(x, out=x, **keywords, residual=x) is x and torch.equal(x, expected)


@pytest.mark.parametrize("has_weight", [False, True])
def test_from_logits(device, has_weight):
    case = Case(device, **KINDS["stacked"])
    rule = replace(case.rule, weight=None, bias=None)
    module = case.module if has_weight else case.experts.module.with_router(as_router(rule), case.mlp.module)
    (x, keywords), logits = case.inputs(9, norm=True, residual=True), torch.randn(9, EXPERTS + 1, device=device)
    norm, residual = keywords["norm_weight"], Estimate.exact(keywords["residual"])
    expected = expected_layer(case.layer, x, *assert_route(rule, logits)[:2], norm, residual)
    assert_estimate(module(x, router_logits=logits, **keywords), expected)


def test_from_logits_a_separate_shared_expert_gets_the_normalized_input(device):
    case, seen = Case(device, **KINDS["separate"]), []
    case.mlp.module.register_forward_pre_hook(lambda module, inputs: seen.extend(inputs))
    (x, keywords), logits = case.inputs(norm=True), torch.randn(9, EXPERTS, device=device)
    y = case.module(x, router_logits=logits, **keywords)
    assert_route(replace(case.rule, **keywords), x, (*case.rule(seen[0])[:2], seen[0]))
    assert torch.equal(y, case.module(seen[0], router_logits=logits))


def test_the_present_call_stays(device):
    case = Case(device)
    x, _ = case.inputs()
    routing = case.module.router(x)
    assert torch.equal(case.module(x), case.module(x, *routing))
    assert torch.equal(case.module(x), case.experts.module(x, *routing))
    assert case.experts.module.router is None
    assert case.module.w13.weight.data_ptr() == case.experts.module.w13.weight.data_ptr()


@pytest.mark.parametrize("kind", ["plain", "deepseek", "stacked"])
def test_the_usual_call_is_two_operators(device, kind):
    case = Case(device, **KINDS[kind])
    x, keywords = case.inputs(norm=True, residual=True)
    with Operators() as seen:
        case.module(x, **keywords)
    assert seen.names == ["humming::route.no_grad", "humming::fused_moe.no_grad"]


STACKABLE = ["int3-g64-zp", "int8-tensor", "int4-g32-fzp", "nvfp4", "mxfp4", "fp8", "fp8-block-afp8-ag128"]
STACKABLE += ["int8-aint8", "int4-g32-h32", "int4-g32-scale2:channel", MoEConfig("int4-g32", "int8", "relu2_no_mul")]


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("config", STACKABLE, ids=lambda config: config if isinstance(config, str) else "ungated")
def test_a_shared_expert_of_the_same_format_is_stacked_without_a_change(device, config, slots):
    case = Case(device, config=config, shared=(config, slots * INTERMEDIATE), bias=True)
    module = case.module
    assert (module.shared_slots, module.shared_expert, module.num_experts) == (slots, None, EXPERTS)
    for layer in (module, pickle.loads(pickle.dumps(module))):
        for actual, weights in zip(layer.dequantize(), (case.layer.w13, case.layer.w2), strict=True):
            assert_weight(actual, weights.values)
    x, _ = case.inputs()
    assert_estimate(module(x), case.expected(x))


def test_other_shared_experts_run_by_themselves(device):
    def is_stacked(config="int4-g32", shared_config=None, size=INTERMEDIATE, change=None, **shared_options):
        moe = random_moe(config, 2, 128, INTERMEDIATE, F16, device).module
        shared = random_mlp(shared_config or config, 128, size, F16, device, **shared_options).module
        if change:
            change(shared)
        layer = moe.with_router(Router(None, 1), shared)
        assert layer.shared_expert is (None if layer.shared_slots else shared)
        return bool(layer.shared_slots)

    assert is_stacked()
    assert not is_stacked(shared_config="int4-g64")
    assert not is_stacked(shared_config=MoEConfig("int4-g32", activation="gelu"))
    assert not is_stacked(MoEConfig("int4-g32", weight_on_input=True), "int4-g32")
    assert not any(is_stacked(size=size) for size in (64, 192, 33 * INTERMEDIATE))
    assert not is_stacked("int4-g256", size=256)  # a group would be cut
    assert not is_stacked("int8-aint8-atensor")  # its scale would cover the experts' rows too
    assert not is_stacked(bias=True) and not is_stacked(act_order=True)
    assert is_stacked("int8-aint8-astatic")
    assert not is_stacked("int8-aint8-astatic", change=lambda shared: shared.w2.input_scale.mul_(1.7))


@pytest.mark.parametrize("name", ["mxfp4-amxfp4", "nvfp4-anvfp4", "int4-g32-aint8-ag32", "int4-g32"])
def test_a_shared_expert_is_not_cut_through_a_group(device, name):
    case = Case(device, config=name, shared=(name, 2 * 40), sizes=(4, 64, 40, 2))
    assert case.module.shared_expert is case.mlp.module
    x, _ = case.inputs()
    assert_estimate(case.module(x), case.expected(x))


def test_experts_with_uneven_groups_in_their_order_can_be_saved_with_a_shared_expert(device):
    """Their columns are not reordered, so their format code is that of the shared expert."""
    case = Case(device, shared=("int4-g32", INTERMEDIATE))
    g_idx = torch.tensor([0, 0, 2, 3, 4], dtype=torch.int32, device=device).repeat_interleave(32)
    experts = MoE.from_quantized(case.experts.module.state_dict() | {"w13.g_idx": g_idx}, "int4-g32", dtype=F16)
    assert experts.w13.layer_config.format_code == case.module.w13.layer_config.format_code
    layer = pickle.loads(pickle.dumps(experts.with_router(case.module.router, case.mlp.module)))
    assert layer.state_dict()["w13.g_idx"].equal(g_idx.expand(EXPERTS, -1))
    x, _ = case.inputs()
    assert layer(x).equal(experts(x, *layer.router(x), residual=case.mlp.module(x)))


def test_a_float_module_as_the_shared_expert(device):
    case = Case(device, shared=SEPARATE, gate=True)
    shared = torch.nn.Linear(HIDDEN, HIDDEN, device=device, dtype=F16).requires_grad_(False)
    case.module = case.experts.module.with_router(case.module.router, shared)
    x, keywords = case.inputs(norm=True, residual=True)
    assert_estimate(case.module(x, **keywords), case.expected(x, **keywords))
    with pytest.raises(ValueError, match=r"needs a humming\.MLP as the shared expert, got Linear"):
        case.module.batch_invariant = True


@given(
    shape=st.tuples(st.integers(2, 9), st.integers(1, 140), st.integers(1, 70), st.integers(1, 40)),
    slots=st.integers(0, 3),
    switches=st.tuples(*[st.booleans()] * 3),
    dtype=st.sampled_from([F16, BF16]),
)
def test_any_shape(device, shape, slots, switches, dtype):
    skip_if_unsupported(dtype, device)
    torch.manual_seed(0)
    (experts, hidden, size, tokens), (gate, norm, bias) = shape, switches
    layer = random_moe("int8", experts, hidden, size, dtype, device, bias=bias)
    mlp = random_mlp("int8", hidden, slots * size, dtype, device, seed=5) if slots else None
    rule = random_rule(experts, hidden, 2, dtype, device, shared_slots=slots, shared_gate=gate and slots > 0)
    module = layer.module.with_router(as_router(rule), mlp and mlp.module)
    x, rule.norm_weight = random_inputs(tokens, hidden, dtype, device, norm)
    weights, ids, normalized = assert_route(rule, x)
    reference = with_parts(layer, mlp) if slots else layer
    expected = expected_layer(reference, normalized if norm else x, weights, ids, residual=Estimate.exact(x))
    assert_estimate(module(x, norm_weight=rule.norm_weight, norm_eps=EPS, residual=x), expected)


# ---- Parallelism and batch invariance ----


def assert_parts_add_up(parts, expected, dtype):
    """Each part is within the bound of its own routes, and is rounded once more than the whole is."""
    rounding = sum(Estimate.exact(part).rounding(dtype) for part in parts)
    assert_within(sum(part.double() for part in parts), expected.value, len(parts) * expected.bound + rounding)


def test_shards_add_up(case):
    x, _ = case.inputs()
    assert_parts_add_up([case.module.shard(rank, 2)(x) for rank in range(2)], case.expected(x), F16)


@pytest.mark.parametrize("kind", ["plain", "deepseek", "separate"])
def test_ranks_with_an_expert_map_add_up(device, kind):
    case, parts = Case(device, **KINDS[kind]), []
    x, _ = case.inputs(30)
    for rank, expert_map in enumerate(([0, 1, 2, 3, 4, -1], [-1, -1, 3, 0, 1, 2])):  # 3 and 4 name no routed expert
        tensors = {name: tensor[3 * rank : 3 * rank + 3] for name, tensor in case.experts.tensors.items()}
        shared = case.mlp.module if case.mlp and rank else None
        layer = MoE.from_quantized(tensors, "int4-g32", dtype=F16).with_router(case.module.router, shared)
        parts.append(layer(x, expert_map=torch.tensor(expert_map, device=device)))
    assert_parts_add_up(parts, case.expected(x), F16)


def test_batch_invariance(case):
    case.module.batch_invariant = True
    assert case.module.shard(0, 2).batch_invariant
    assert case.module.shared_expert is None or case.module.shared_expert.batch_invariant
    x, keywords = case.inputs(150, norm=True)
    whole = case.module(x, **keywords, residual=x)
    for part in (slice(1), slice(149, 150), slice(20, 37)):
        assert torch.equal(case.module(x[part], **keywords, residual=x[part]), whole[part])


# ---- Saving, moving and casting ----


def test_copies_and_state_dicts(case):
    x, _ = case.inputs()
    expected = case.module(x)
    assert torch.equal(pickle.loads(pickle.dumps(case.module))(x), expected)
    other = copy.deepcopy(case.module)
    for tensor in (*other.parameters(), *other.buffers()):
        tensor.zero_()
    other.load_state_dict(case.module.state_dict())
    assert torch.equal(other(x), expected) and torch.equal(case.module(x), expected)
    assert torch.equal(other.cpu().to(x.device)(x), expected)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*router\.weight"):
        case.experts.module.load_state_dict(case.module.state_dict())


def test_casts_keep_the_biases_of_the_router(device):
    case = Case(device, **KINDS["deepseek"], bias=True)
    skip_if_unsupported(BF16, device)
    router = case.module.to(BF16).router
    assert (case.module.dtype, router.weight.dtype, case.module.shared_slots) == (BF16, BF16, 1)
    assert torch.equal(router.bias, case.rule.bias) and torch.equal(router.selection_bias, case.rule.selection_bias)
    assert case.module.to("meta")(torch.empty(3, HIDDEN, dtype=BF16, device="meta")).shape == (3, HIDDEN)


@pytest.mark.parametrize(("x_dtype", "weight_dtype"), [(F16, F32), (F32, F16), (F32, F32), (F16, BF16)])
def test_other_types_are_multiplied_in_float32(device, x_dtype, weight_dtype):
    rule = random_rule(EXPERTS, 96, 3, weight_dtype, device, bias=True, norm=True, **DEEPSEEK)
    x = torch.randn(50, 96, device=device).to(x_dtype)
    with torch.autocast(device, F16):
        assert_route(rule, x, as_router(rule)(x, norm_weight=rule.norm_weight, norm_eps=EPS))


def test_autocast(case):
    """Values that the layer's type holds give the same routing, so the results differ by their last rounding."""
    skip_if_unsupported(BF16, case.device)
    x, keywords = case.inputs(residual=True)
    expected = case.expected(x, **keywords)
    x, residual = x.float().requires_grad_(), keywords["residual"].float().requires_grad_()
    with torch.autocast(case.device, F16):
        y = case.module(x, residual=residual)
    assert y.dtype == F16
    assert_estimate(y, expected.rounded(F16))
    with torch.autocast(case.device, BF16):
        y = case.module(x, residual=residual, norm_weight=torch.ones(HIDDEN, device=case.device))
    grads = torch.autograd.grad(y, (x, residual), torch.full_like(y, 2**-40))  # float16 cannot hold this
    assert y.dtype == BF16 and grads[0].ne(0).any(1).all() and (grads[1] == 2**-40).all()


# ---- Gradients ----


def assert_near(actual, expected, dtype, roundings):
    """Sums cancel, so an element's error is measured against the largest of its tensor."""
    assert actual.dtype == dtype
    assert_within(actual, expected, (roundings * torch.finfo(dtype).eps / 2 * expected.abs().max()).expand_as(expected))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hidden", [None, 96])
@pytest.mark.parametrize(
    "options",
    [
        {"bias": True},
        {"norm": True, "renormalize": False, "shared_slots": 3, "shared_gate": True},
        {"norm": True, "bias": True, "shared_slots": 1, **DEEPSEEK},
    ],
    ids=["softmax", "gated", "deepseek"],
)
def test_gradients_of_the_router(device, options, hidden, dtype):
    """They are computed in float32 and rounded to their tensor's type. A norm adds one rounding before that."""
    rule = random_rule(EXPERTS, hidden, 3, dtype, device, **options)
    x = torch.randn(20, hidden or EXPERTS + rule.shared_gate, device=device).to(dtype)
    names = [name for name in ("weight", "bias", "norm_weight") if getattr(rule, name) is not None]
    leaves = [x.requires_grad_(), *(getattr(rule, name).requires_grad_() for name in names)]
    weights, ids, normalized = rule(x)
    outputs = [weights] + [normalized] * ("norm_weight" in names)
    grads = [torch.randn_like(each) for each in outputs]
    actual = torch.autograd.grad(outputs, leaves, grads, retain_graph=True)
    assert all(map(torch.equal, actual, torch.autograd.grad(outputs, leaves, grads)))

    wide = [each.detach().double().requires_grad_() for each in leaves]
    exact, operand = replace(rule, **dict(zip(names, wide[1:], strict=True))), wide[0]
    if "norm_weight" in names:
        operand = normalized_by(exact, operand)
        operand = operand + (normalized - operand).detach()  # rounding counts as the identity
    value = expected_weights(exact, logits_of(exact, operand), ids[:, :3].long()).value
    expected = torch.autograd.grad([value, operand][: len(grads)], wide, [each.double() for each in grads])
    for leaf, one, other in zip(leaves, actual, expected, strict=True):
        assert_near(one, other, leaf.dtype, 128 if leaf.dtype == F32 else 3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_of_the_norm_and_the_residual(device, dtype):
    """The gradient of the normalized x is checked, and then the norm's backward pass on that very tensor."""
    layer = random_moe("int4-g32", 4, 96, 64, dtype, device, bias=True)
    (x, norm_weight), (weights, ids) = random_inputs(11, 96, dtype, device, True), random_routing(11, 4, 2, device)
    residual, grad = random_residual(11, 96, dtype, device), torch.randn_like(x)
    leaves = [each.requires_grad_() for each in (x, norm_weight, weights, residual)]
    y = layer.module(x, weights, ids, norm_weight=norm_weight, norm_eps=EPS, residual=residual)
    actual = torch.autograd.grad(y, leaves, grad)

    wide = [each.detach().double().requires_grad_() for each in (x, norm_weight)]
    value = normalized_by(Rule(None, None, 1, norm_weight=wide[1]), wide[0])
    normalized = torch.nn.functional.rms_norm(x.float(), [96], norm_weight.float(), EPS).to(dtype)
    inner = torch.autograd.grad(layer.module(normalized, weights, ids), normalized, grad)[0]
    for one, other in zip((inner, actual[2]), expected_gradients(layer, grad, normalized, weights, ids), strict=True):
        assert_estimate(one, other)
    for one, other in zip(actual, torch.autograd.grad(value, wide, inner.double()), strict=False):
        assert_near(one, other, dtype, 2)
    assert torch.equal(actual[3], grad)
    for index in (1, 3):  # each one alone
        alone = [each.detach().requires_grad_(place == index) for place, each in enumerate(leaves)]
        y = layer.module(alone[0], alone[2], ids, norm_weight=alone[1], norm_eps=EPS, residual=alone[3])
        assert torch.equal(torch.autograd.grad(y, alone[index], grad)[0], actual[index])


def gradients(module, x, keywords, grad):
    leaves = [each.detach().requires_grad_() for each in (x, keywords["norm_weight"], keywords["residual"])]
    y = module(leaves[0], norm_weight=leaves[1], norm_eps=EPS, residual=leaves[2])
    return y, *torch.autograd.grad(y, [*leaves, module.router.weight], grad)


def test_gradients_of_the_layer(case):
    """Against float64 autograd through the decoded weights. No path through the layer has over 16 roundings."""
    (x, keywords), module = case.inputs(20, norm=True, residual=True), case.module
    grad = torch.randn_like(x)
    module.router.requires_grad_()
    _, *actual = gradients(module, x, keywords, grad)
    ids = module.router(x, norm_weight=keywords["norm_weight"], norm_eps=EPS)[1][:, :TOP_K].long()

    wide = [each.detach().double().requires_grad_() for each in (x, keywords["norm_weight"], keywords["residual"])]
    wide.append(case.rule.weight.double().requires_grad_())
    rule = replace(case.rule, norm_weight=wide[1], weight=wide[3], shared_slots=1)
    normalized = normalized_by(rule, wide[0])
    weights = expected_weights(rule, logits_of(rule, normalized), ids).value

    def expert(w13, w2, owners):
        def product(rows, part):
            bias = part.tensors["bias"][owners] if "bias" in part.tensors else 0
            return torch.einsum("rk,rnk->rn", rows, part.values[owners]) + bias

        gate, up = product(normalized, w13).chunk(2, 1)
        return product(torch.nn.functional.silu(gate) * up, w2)

    y = wide[2] + sum(weights[:, [slot]] * expert(*case.experts[2:], ids[:, slot]) for slot in range(TOP_K))
    if case.mlp:
        y = y + weights[:, -1:] * expert(case.mlp.w13.weights, case.mlp.w2.weights, ids[:, 0] * 0)
    for one, other in zip(actual, torch.autograd.grad(y, wide, grad.double()), strict=True):
        assert_near(one, other, F16, 16)


def test_no_step_depends_on_values():
    """So nothing is read on the host: meta tensors have no values, and still pass."""
    case = Case("cpu", **KINDS["stacked"])
    x, keywords = case.inputs(norm=True, residual=True)
    keywords = {name: each.to("meta") for name, each in keywords.items() if torch.is_tensor(each)}
    case.module.to("meta").router.requires_grad_()
    shapes = [each.shape for each in gradients(case.module, x.to("meta"), keywords, x.to("meta"))]
    assert shapes == [x.shape, x.shape, (HIDDEN,), x.shape, (EXPERTS + 1, HIDDEN)]


# ---- Graphs ----


def compiled(module, **options):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend="aot_eager", **options)


def test_both_passes_compile_as_one_graph(device):
    case = Case(device, **KINDS["stacked"])
    case.module.router.requires_grad_()
    x, keywords = case.inputs(norm=True, residual=True)
    expected = gradients(case.module, x, keywords, x)
    assert all(map(torch.equal, gradients(compiled(case.module), x, keywords, x), expected))


def test_the_call_with_logits_compiles_for_any_batch(device):
    case = Case(device, **KINDS["separate-gated"])
    (x, _), logits = case.inputs(), torch.randn(9, EXPERTS + 1, device=device)
    assert torch.equal(
        compiled(case.module, dynamic=True)(x, router_logits=logits), case.module(x, router_logits=logits)
    )


def test_opcheck(device):
    rule = random_rule(EXPERTS, 64, 2, F16, device, bias=True, norm=True, shared_slots=1, shared_gate=True)
    x = torch.randn(2, 3, 64, device=device).half().requires_grad_()
    torch.library.opcheck(torch.ops.humming.route.default, (x, *vars(rule).values()))
    torch.library.opcheck(torch.ops.humming.route.no_grad, (x.detach(), None, None, 2))


@pytest.mark.parametrize("tokens", [1, 50])
@pytest.mark.parametrize("kind", KINDS)
def test_both_passes_are_captured_and_replayed(gpu, kind, tokens):
    case, graph, stream = Case(gpu, **KINDS[kind]), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    case.module.router.requires_grad_()
    x, keywords = case.inputs(tokens, norm=True, residual=True)
    grad = torch.randn_like(x)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients(case.module, x, keywords, grad)
    with torch.cuda.graph(graph, stream=stream):  # a wait for the host would be an error
        actual = gradients(case.module, x, keywords, grad)
    for _ in range(3):
        x.copy_(case.inputs(tokens, norm=True)[0])
        graph.replay()
        assert_estimate(actual[0], case.expected(x, **keywords))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = gradients(case.module, x, keywords, grad)
    torch.cuda.synchronize()
    assert all(map(torch.equal, actual, expected))


# ---- Refusals ----


def test_bad_routers_are_named():
    weight = torch.zeros(8, 16)
    for arguments, keywords, error, message in [
        (([[1.0]], 2), {}, TypeError, "weight must be"),
        ((weight.int(), 2), {}, TypeError, "weight must"),
        ((weight[0], 2), {}, ValueError, r"weight must have shape \[experts, hidden\], got \[16\]"),
        ((weight, 2.0), {}, TypeError, "top_k must be of type int, got 2.0"),
        ((weight, 9), {}, ValueError, "at most the 8 experts to choose from, got 9"),
        ((weight, 2), {"scoring": "tanh"}, ValueError, "scoring must be one of softmax, sigmoid, got 'tanh'"),
        ((weight, 2), {"renormalize": "no"}, TypeError, "renormalize must be of type bool"),
        ((weight, 2), {"groups": 3}, ValueError, "groups must be from 1 to 32"),
        ((weight, 2), {"bias": weight[0]}, ValueError, r"bias must have shape \[8\]"),
        ((weight, 2), {"selection_bias": weight[:, 0], "shared_gate": True}, ValueError, r"must have shape \[7\]"),
        ((None, 2), {"bias": weight[0]}, ValueError, "its bias must be None"),
    ]:
        with pytest.raises(error, match=message):
            Router(*arguments, **keywords)


def test_bad_calls_are_named(device):
    case, separate = Case(device, **KINDS["deepseek"]), Case(device, **KINDS["separate-gated"]).module
    module, plain, (x, _) = case.module, case.experts.module, case.inputs()
    logits, routing = x[:, :EXPERTS], case.module.router(x)
    invariant = plain.with_router(Router(x[:EXPERTS].float(), 2))
    invariant.batch_invariant = True
    for call, error, message in [
        (lambda: plain(x), TypeError, "must be tensors, got Tensor, NoneType, NoneType; with a router"),
        (lambda: plain(x, *routing, router_logits=logits), ValueError, "must be None, since router_logits are given"),
        (lambda: module(x, *routing), ValueError, "must be None, since the layer has a shared expert"),
        (lambda: module(x, routing[0]), TypeError, "must be tensors"),
        (lambda: module(x, router_logits=x[:, :7]), ValueError, "each of the 6 experts of the layer, got 7"),
        (lambda: separate(x, router_logits=logits), ValueError, "and one for its shared gate, got 6"),
        (lambda: module(x, router_logits=logits[:3]), ValueError, r"leading dimensions of x, \[9\]"),
        (lambda: module(x, router_logits=[1]), TypeError, "router_logits must be a tensor"),
        (lambda: module(x, expert_map=routing[1][0]), ValueError, "each of the 2 experts of expert_map, got 6"),
        (lambda: module(x.to(torch.int8)), TypeError, "must have 16 or 32 bits, got torch.int8"),
        (lambda: module(x, residual=x[:1]), ValueError, r"residual must have shape \[9, 160\]"),
        (lambda: separate(x, residual=x[:1]), ValueError, r"residual must have shape \[9, 160\]"),
        (lambda: module(x, residual=1.0), TypeError, "residual must be None or a"),
        (lambda: module(x, norm_weight=x[0, 1:]), ValueError, r"norm_weight must have shape \[160\]"),
        (lambda: invariant.router(x, norm_weight=x[0, :1]), ValueError, r"norm_weight must have shape \[160\]"),
        (lambda: separate(x, router_logits=x[:, :7], norm_weight=x), ValueError, r"norm_weight must have shape \[160"),
        (lambda: plain(x, *routing, norm_weight=x[0], norm_eps=-1), ValueError, "norm_eps must be 0 or more"),
        (lambda: module(x, out=x), ValueError, "out must not overlap x"),
        (lambda: invariant(x), ValueError, "batch_invariant=True needs a router's weight of the type of x"),
        (lambda: plain.with_router(Router(None, 2))(x), ValueError, "no weight, so router_logits must be a tensor"),
        (lambda: plain.with_router(torch.nn.Linear(2, 2)), TypeError, "router must be a humming.Router"),
        (lambda: plain.with_router(Router(x[:6, :8], 2)), ValueError, "weight must have 160 columns, got 8"),
        (lambda: plain.with_router(separate.router), ValueError, "shared_gate=True needs a shared_expert"),
        (lambda: module.with_router(module.router), ValueError, "has a shared expert already"),
    ]:
        with pytest.raises(error, match=message):
            call()
