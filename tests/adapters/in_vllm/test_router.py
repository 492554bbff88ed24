"""The plugin's router, inside vLLM's runner of a whole layer of experts."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.adapters.in_vllm import engine
from tests.adapters.in_vllm import test_experts as experts
from tests.adapters.in_vllm.engine import CONFIG, DEVICE, variable
from tests.adapters.in_vllm.sources import BF16
from tests.support.moe_reference import random_routing
from tests.support.router_reference import Rule, assert_route

# isort: split
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

COUNT, HIDDEN, TOP_K = 8, 64, 2
SOURCE = experts.checkpoint("gptq:4,32,sym", COUNT, HIDDEN, 32)
BIAS = torch.linspace(0.1, -0.1, COUNT, device=DEVICE)
GROUPS = dict(use_grouped_topk=True, num_expert_group=4, topk_group=2)
DEEPSEEK = dict(GROUPS, scoring_func="sigmoid", e_score_correction_bias=BIAS, routed_scaling_factor=2.5)
RULES = [  # vLLM's arguments, and ours
    ({}, {}),
    (dict(renormalize=False, scoring_func="sigmoid"), dict(renormalize=False, scoring=1)),
    (dict(e_score_correction_bias=BIAS, routed_scaling_factor=2.0), dict(selection_bias=BIAS, scale=2.0)),
    (dict(e_score_correction_bias=torch.nn.Parameter(BIAS, False)), dict(selection_bias=BIAS)),
    (GROUPS, dict(groups=4, top_groups=2)),
    (DEEPSEEK, dict(groups=4, top_groups=2, scoring=1, selection_bias=BIAS, scale=2.5)),
]


def build(gate=None, shared=False, **keys):
    """`gate` has the arguments of a gate that the runner holds. Without one, the model gives logits."""
    with engine.engine(BF16), variable("VLLM_DISABLE_SHARED_EXPERTS_STREAM", int(DEVICE.type == "cpu")):
        if gate is not None:
            keys["gate"] = GateLinear(HIDDEN, COUNT, **gate)
            for parameter in keys["gate"].parameters():
                parameter.data.normal_(std=0.25)
        if shared:
            keys["shared_experts"] = torch.nn.Tanh()
        layer = engine.create_moe(SOURCE.config, experts.PREFIX, COUNT, HIDDEN, 32, BF16, layer=keys)
        engine.load_moe(layer, SOURCE.stored)
        engine.finish(layer)
    return CONFIG.compilation_config.static_forward_context[experts.PREFIX]


def inputs(tokens):
    return torch.randn(tokens, HIDDEN, device=DEVICE).to(BF16), torch.randn(tokens, COUNT, device=DEVICE)


def call(runner, x, logits, is_padding=None):
    with engine.set_forward_context(None, CONFIG, is_padding=is_padding), torch.inference_mode():
        return runner(x, logits)


def run(runner, x, logits, is_padding=None):
    """Checks the output for the routing that the experts were given, and returns that routing."""
    layer = runner.routed_experts
    with mock.patch.object(layer, "forward_modular", wraps=layer.forward_modular) as forward:
        y = call(runner, x, logits, is_padding)
    routing = forward.call_args.args[1:] or [forward.call_args.kwargs[name] for name in ("topk_weights", "topk_ids")]
    routed, _ = experts.check(layer, inputs=(x, *routing))
    assert torch.equal(y, routed if runner.shared_experts is None else routed + x.tanh())
    return routing


def assert_routing(rule, source, routing):
    assert_route(rule, source, (*routing, source.new_empty(0)))


@pytest.mark.parametrize(("keys", "rule"), RULES)
def test_routing_from_logits_is_vllms(keys, rule):
    """vLLM's formula in torch covers all these rules."""
    runner, rule, (x, logits) = build(**keys), Rule(None, None, TOP_K, **rule), inputs(33)
    weights, ids = run(runner, x, logits)
    assert_routing(rule, logits, (weights, ids))
    settings = (rule.renormalize, rule.groups, rule.top_groups, runner.router.scoring_func, rule.scale)
    with variable("VLLM_USE_FUSED_MOE_GROUPED_TOPK", "0"), variable("VLLM_BATCH_INVARIANT", "1"):  # which sorts
        theirs = grouped_topk.__wrapped__(x, logits.double(), TOP_K, *settings, rule.selection_bias)
    assert_routing(rule, logits, theirs)


@pytest.mark.parametrize(("keys", "rule"), [RULES[0], RULES[-1]])
@pytest.mark.parametrize("shared", [False, True])
def test_few_tokens_are_routed_from_hidden_states(keys, rule, shared):
    runner = build({}, shared, **keys)
    for tokens in (1, 64):
        x, _ = inputs(tokens)
        assert_routing(Rule(runner.gate.weight.data, None, TOP_K, **rule), x, run(runner, x, x))


@pytest.mark.parametrize(
    ("gate", "tokens", "invariant"),
    [({}, 65, 0), ({}, 3, 1), (dict(bias=True), 3, 0), (dict(params_dtype=torch.half, out_dtype=torch.float32), 3, 0)],
)
def test_vllms_gate_multiplies_otherwise(gate, tokens, invariant):
    runner, (x, _) = build(gate), inputs(tokens)
    logits, _ = runner.gate(x)
    with (
        variable("VLLM_BATCH_INVARIANT", str(invariant)),
        mock.patch.object(linear, "linear_batch_invariant", F.linear),
    ):
        assert_routing(Rule(None, None, TOP_K), logits, run(runner, x, x))


def test_padding_goes_to_no_expert():
    runner, (x, _) = build({}), inputs(8)
    _, ids = run(runner, x, x)
    x[5:] = torch.nan
    _, padded = run(runner, x, x, torch.arange(16, device=DEVICE) >= 5)
    assert torch.equal(padded[:5], ids[:5]) and (padded[5:] == -1).all()


def test_replays_in_a_graph_with_new_tokens_and_padding(gpu):
    runner, (x, _) = build({}, shared=True), inputs(8)
    is_padding = torch.ones(8, dtype=torch.bool, device=DEVICE)
    call(runner, x, x, is_padding)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = call(runner, x, x, is_padding)
    x.normal_()
    is_padding[:5] = False
    graph.replay()
    assert torch.equal(y.clone(), call(runner, x, x, is_padding))


class OtherRunner(MoERunner):
    pass


@pytest.mark.parametrize(
    ("keys", "later"),
    [
        (dict(custom_routing_function=print), {}),
        (dict(scoring_func="sqrtsoftplus", e_score_correction_bias=BIAS), {}),
        (dict(hash_indices_table=torch.zeros(9, TOP_K, dtype=torch.int32, device=DEVICE)), {}),
        (dict(GROUPS, num_expert_group=3), {}),
        (dict(GROUPS, num_expert_group=COUNT), {}),
        (dict(runner_cls=OtherRunner), {}),
        *(({}, {name: mock.Mock()}) for name in ("eplb_state", "capture_fn", "_routing_replay_out", "bias_vl")),
    ],
)
def test_vllm_keeps_any_other_routing(keys, later):
    runner, (x, _) = build({}, **keys), inputs(3)
    vars(runner.router).update(later)
    weights, ids = random_routing(3, COUNT, TOP_K, DEVICE)
    with mock.patch.object(runner.router, "select_experts", return_value=(weights, ids)):
        assert run(runner, x, x)[1] is ids


def test_a_layer_that_is_not_fused_keeps_vllms_runner():
    with variable("VLLM_HUMMING_MOE_GEMM_TYPE", "indexed"):
        assert type(build({})) is MoERunner
