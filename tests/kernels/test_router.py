"""The operator `route` against its rule in float64."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.moe_reference import assert_estimate
from tests.support.reference import DTYPES, skip_if_unsupported
from tests.support.router_reference import (
    Rule,
    assert_route,
    expected_ids,
    expected_weights,
    logits_of,
    random_rule,
)

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
DEEPSEEK = {"scoring": 1, "selection_bias": True, "groups": 8, "top_groups": 4, "scale": 2.5}
# Experts, hidden size, top_k, and the rest of the rule.
MODELS = {
    "qwen3": (128, 2048, 8, {}),
    "mixtral": (8, 4096, 2, {}),
    "gpt-oss": (32, 2880, 4, {"bias": True}),
    "qwen2": (60, 2048, 4, {"renormalize": False, "shared_slots": 4, "shared_gate": True}),
    "qwen3-next": (512, 2048, 10, {"shared_slots": 1, "shared_gate": True}),
    "deepseek-v2": (160, 5120, 6, {"renormalize": False, "groups": 8, "top_groups": 3, "scale": 16.0}),
    "deepseek-v3": (256, 7168, 8, DEEPSEEK | {"shared_slots": 1}),
    "kimi-k2": (384, 7168, 8, {"scoring": 1, "selection_bias": True, "scale": 2.827}),
}


def normal(tokens, columns, dtype, device):
    return torch.randn(tokens, columns).to(device, dtype)


def assert_same(first, second):
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_real_routers(device, model, norm, dtype):
    """A token's routing has the same bits on repetition, alone, and at any place in any batch."""
    experts, hidden, top_k, others = MODELS[model]
    rule = random_rule(experts, hidden, top_k, dtype, device, norm=norm, **others)
    tokens = 19 if device == "cpu" else 2100
    x = normal(tokens, hidden, dtype, device)
    whole = assert_route(rule, x)
    assert_same(rule(x), whole)
    parts = [(0, 1), (tokens - 1, tokens), (3, 5), (2, 11)] + [(7, 24), (1, 66), (30, 330)] * (device != "cpu")
    for start, end in parts:
        assert_same(rule(x[start:end]), (each[start:end] for each in whole))


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize("model", MODELS)
def test_real_rules_from_logits(device, model, dtype):
    experts, _, top_k, others = MODELS[model]
    rule = random_rule(experts, None, top_k, dtype, device, **others)
    logits = 3 * normal(300, experts + rule.shared_gate, dtype, device)
    whole = assert_route(rule, logits)
    assert_same(rule(logits[77:78]), (each[77:78] for each in whole))
    if rule.selection_bias is None:
        assert torch.equal(whole[1][:, :top_k].cpu(), expected_ids(rule, logits))


@pytest.mark.parametrize(
    ("tokens", "experts", "hidden", "top_k", "others"),
    [
        (1, 128, 512, 8, {"norm": True}),
        (3, 2, 1, 2, {"bias": True}),
        (9, 33, 203, 5, {"norm": True, "shared_slots": 2, "shared_gate": True}),
        (70, 64, 264, 8, DEEPSEEK),
        (5, 1024, 72, 32, {"shared_slots": 32, "shared_gate": True, "groups": 32, "top_groups": 1}),
        (37, 1000, None, 7, {"selection_bias": True, "groups": 5, "top_groups": 2}),
        (1, 7, None, 7, {"scoring": 1, "renormalize": False}),
    ],
)
def test_small_cases(device, tokens, experts, hidden, top_k, others):
    """scripts/sanitize.py runs these."""
    rule = random_rule(experts, hidden, top_k, F16, device, **others)
    assert_route(rule, normal(tokens, hidden or experts, F16, device))


@st.composite
def rules(draw):
    groups = draw(st.sampled_from([1, 1, 2, 3, 8, 32]))
    size = draw(st.integers(2, 20) | st.integers(2, 1024 // groups))
    top_groups, slots = draw(st.integers(1, groups)), draw(st.sampled_from([0, 0, 1, 3, 32]))
    switches = {name: draw(st.booleans()) for name in ("bias", "selection_bias", "norm", "renormalize")}
    return switches | {
        "experts": groups * size,
        "top_k": draw(st.integers(1, min(32, size * top_groups))),
        "scoring": draw(st.integers(0, 1)),
        "scale": draw(st.sampled_from([1.0, 2.5, -0.3])),
        "groups": groups,
        "top_groups": top_groups,
        "shared_slots": slots,
        "shared_gate": bool(slots) and draw(st.booleans()),
    }


def misaligned(tensor, offset, padding=0):
    """An equal tensor that starts `offset` elements into a buffer of NaN, with `padding` more between its rows."""
    rows = tensor.view(-1, tensor.shape[-1])
    buffer = tensor.new_full((offset + len(rows) * (rows.shape[1] + padding),), math.nan)
    return buffer[offset:].view(len(rows), -1)[:, : rows.shape[1]].copy_(rows).view(tensor.shape)


@settings(max_examples=120)
@given(
    keywords=rules(),
    hidden=st.none() | st.integers(1, 300) | st.sampled_from([64, 512, 1032, 2051]),
    tokens=st.integers(1, 20) | st.integers(1, 300),
    dtype=st.sampled_from([F16, BF16]),
    layout=st.tuples(st.integers(0, 8), st.integers(0, 9)),
)
def test_any_rule_shape_and_alignment(device, keywords, hidden, tokens, dtype, layout):
    skip_if_unsupported(dtype, device)
    torch.manual_seed(0)
    rule = random_rule(hidden=hidden, dtype=dtype, device=device, **keywords)
    x = normal(tokens, hidden or keywords["experts"] + rule.shared_gate, dtype, device)
    expected = assert_route(rule, x)
    moved = {name: misaligned(value, layout[0]) for name, value in vars(rule).items() if torch.is_tensor(value)}
    assert_same(replace(rule, **moved)(misaligned(x, *layout)), expected)


def test_any_strides_and_leading_dimensions(device):
    rule = random_rule(12, 40, 3, F16, device, bias=True, selection_bias=True, norm=True)
    rule.bias, rule.selection_bias = rule.bias.half().float(), rule.selection_bias.half().float()
    x = normal(6, 40, F16, device)
    expected = assert_route(rule, x)
    other = replace(rule, weight=rule.weight.T.contiguous().T, bias=rule.bias.half())
    other.selection_bias = rule.selection_bias.double()
    assert_same(other(x.T.contiguous().T.unflatten(0, (2, 3))), (each.unflatten(0, (2, 3)) for each in expected))
    assert_same(rule(x[4]), (each[4] for each in expected))
    assert_same(rule(x[4].expand(5, -1)), (each[4].expand(5, -1) for each in expected))
    assert [each.shape for each in rule(x[:0].expand(2, -1, -1))] == [(2, 0, 3), (2, 0, 3), (2, 0, 40)]


# ---- Ties, and numbers that are not finite ----

GROUPINGS = [(8, 1, 1, 3), (128, 1, 1, 8), (256, 8, 4, 8), (64, 32, 3, 6), (1024, 4, 2, 32)]
groupings = pytest.mark.parametrize(("experts", "groups", "top_groups", "top_k"), GROUPINGS)


def drawn_from(values, *shape):
    """The last values are the rarest, so that some tokens and groups lack them."""
    return torch.tensor(values)[(torch.rand(shape) ** (shape[-1] / 8) * len(values)).long()]


@groupings
@pytest.mark.parametrize("scoring", [0, 1])
def test_the_lower_index_wins_a_tie(device, scoring, experts, groups, top_groups, top_k):
    rule = Rule(None, None, top_k, scoring, groups=groups, top_groups=top_groups)
    zeros = torch.zeros(40, experts)
    for logits, selection_bias in [
        (zeros * torch.randn(40, experts), None),  # the two zeros
        (drawn_from([-1.0, 0.25, 40, 50], 40, experts), None),  # the last two have the same sigmoid in float32
        (drawn_from([0.25, 1, 2.5], 40, experts), zeros[0]),
        (zeros, drawn_from([-1.0, -0.75, 0.25, 0.5], experts)),
    ]:
        rule.selection_bias = selection_bias
        expected = expected_ids(rule, logits)
        rule.selection_bias = None if selection_bias is None else selection_bias.to(device)
        assert torch.equal(assert_route(rule, logits.to(device))[1].cpu(), expected)


def test_equal_rows_of_the_weight_tie(device):
    rule = random_rule(3, 520, 32, F16, device)
    x = normal(40, 520, F16, device)
    best = (x.double() @ rule.weight.double().T).argmax(1, keepdim=True)
    rule.weight = rule.weight.repeat(50, 1)
    assert torch.equal(rule(x)[1].long(), best + 3 * torch.arange(32, device=device))


def test_logits_are_not_rounded_to_16_bits(device):
    weight = torch.tensor([[256, 2**-6], [256, 2**-5], [-60000, 0]], dtype=F16, device=device)
    x = torch.tensor([[1, 1], [-8, 1]], dtype=F16, device=device)
    assert Rule(weight, None, 2)(x)[1].tolist() == [[1, 0], [2, 1]]


@groupings
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("scoring", [0, 1])
def test_nan_and_infinities(device, scoring, biased, experts, groups, top_groups, top_k):
    """The ids stay valid, and the weights are NaN where those of the formula are."""
    logits = drawn_from([0.25, 1, 2.5], 60, experts)
    for rows, value in ((slice(0, 20), math.nan), (slice(10, 35), math.inf), (slice(30, 50), -math.inf)):
        logits[rows].scatter_(1, torch.randint(experts, (len(logits[rows]), 2)), value)
    logits[50], logits[51], logits[52], logits[53, 1:] = -math.nan, math.inf, -math.inf, -math.inf
    rule = Rule(None, None, top_k, scoring, selection_bias=torch.zeros(experts) if biased else None)
    rule.groups, rule.top_groups = groups, top_groups
    ids = expected_ids(rule, logits)
    expected = expected_weights(rule, logits_of(rule, logits.double()), ids.long())
    rule.selection_bias = rule.selection_bias.to(device) if biased else None
    weights, actual, _ = (each.cpu() for each in rule(logits.to(device)))
    assert torch.equal(actual, ids)
    finite = ~expected.value.isnan()
    assert torch.equal(~weights.isnan(), finite) and not finite[:10].all(1).any()
    assert_estimate(weights[finite], type(expected)(*(field[finite] for field in expected)))


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_token_that_is_not_finite_spoils_only_itself(device, value, norm):
    rule = random_rule(40, 200, 4, F16, device, norm=norm)
    x = normal(21, 200, F16, device)
    clean = rule(x)
    x[5, 199] = value
    weights, ids, _ = rule(x)
    others = torch.arange(21, device=device) != 5
    assert_same((weights[others], ids[others]), (each[others] for each in clean[:2]))
    assert weights[5].isnan().all() and len(set(ids[5].tolist()) & set(range(40))) == 4


def test_scores_that_underflow_give_weights_of_zero(device):
    weights, ids, _ = Rule(None, None, 2, scoring=1)(torch.tensor([[-400.0, -200, -300]], device=device))
    assert (weights.tolist(), ids.tolist()) == ([[0, 0]], [[1, 2]])


# ---- Refusals ----


def halves(*shape):
    return torch.zeros(shape, dtype=F16)


REFUSALS = [
    ({"x": halves()}, r"x must have shape \[\.\.\., hidden\], got \[\]"),
    ({"x": torch.zeros(3, 16)}, "with a weight, x must have dtype float16 or bfloat16, got float32"),
    ({"x": halves(3, 8).double(), "weight": None}, "must have dtype float32, float16 or bfloat16, got float64"),
    ({"x": halves(3, 15)}, r"weight must have shape \[logits, 15\].*got \[8, 16\]"),
    ({"x": halves(3, 0), "weight": halves(8, 0)}, "hidden size must be from 1 to .*, got 0"),
    ({"x": halves(3, 0), "weight": None}, "2 to 1024 experts, got 0"),
    ({"weight": halves(16)}, r"weight must have shape \[logits, 16\].*got \[16\]"),
    ({"weight": torch.zeros(8, 16)}, "weight must have dtype float16, got float32$"),
    ({"weight": halves(1025, 16)}, "2 to 1024 experts, got 1025"),
    ({"weight": halves(2, 16), "shared_gate": True, "shared_slots": 1}, "got 2 logits, one of which"),
    ({"weight": None, "bias": halves(16)}, "bias must be None"),
    ({"weight": None, "norm_weight": halves(16)}, "norm_weight must be None"),
    ({"bias": halves(7)}, r"bias must have shape \[8\], got \[7\]"),
    ({"bias": halves(8).int()}, "bias must have dtype float32, .* got int32"),
    ({"selection_bias": halves(8), "shared_gate": True, "shared_slots": 1}, r"selection_bias must have shape \[7\]"),
    ({"top_k": 0}, "top_k must be from 1 to 32.*got 0"),
    ({"top_k": 9}, "at most the 8 experts to choose from, got 9"),
    ({"top_k": 33, "weight": halves(64, 16)}, "top_k must be from 1 to 32.*got 33"),
    ({"top_k": 2**32 + 2}, "top_k must be from 1 to 32"),
    ({"top_k": 3, "groups": 4}, "at most the 2 experts to choose from, got 3"),
    ({"scoring": 2}, "scoring must be 0 for softmax or 1 for sigmoid, got 2"),
    ({"scale": math.nan}, "scale must be finite"),
    ({"scale": 1e39}, "scale must be finite"),
    *(({"groups": groups}, f"divide the 8 experts into parts of at least 2, got {groups}") for groups in (0, 3, 8)),
    ({"groups": 64, "weight": halves(128, 16)}, "groups must be from 1 to 32"),
    *(({"groups": 2, "top_groups": count}, f"top_groups must be from 1 to groups, 2, got {count}") for count in (0, 3)),
    *(({"shared_slots": slots}, f"shared_slots must be from 0 to 32, got {slots}") for slots in (-1, 33)),
    ({"shared_gate": True}, "shared_slots must be from 1 to 32 with a shared_gate, got 0"),
    ({"norm_weight": halves(15)}, r"norm_weight must have shape \[16\]"),
    ({"norm_weight": halves(16), "norm_eps": -1.0}, "norm_eps must be 0 or more"),
]


def test_bad_arguments_are_named(device):
    for changes, message in REFUSALS:
        arguments = {"x": halves(3, 16), "weight": halves(8, 16), "bias": None, "top_k": 2} | changes
        arguments = {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}
        with pytest.raises(ValueError, match=message):
            torch.ops.humming.route(**arguments)
    with pytest.raises(ValueError, match="must be at most .*, got 1099511627776 rows of 2 slots"):
        torch.ops.humming.route(halves(8).to(device).expand(2**40, 8), None, None, 2)


def test_mixed_devices_are_refused(gpu):
    rule = random_rule(8, 16, 2, F16, gpu, bias=True, selection_bias=True, norm=True)
    for name in ("weight", "bias", "selection_bias", "norm_weight"):
        with pytest.raises(ValueError, match=f"{name} must be on the device of x"):
            replace(rule, **{name: getattr(rule, name).cpu()})(normal(3, 16, F16, gpu))
