"""The plugin's compiler pass, on the part of a decoder between two attentions. Inductor compiles it, as in vLLM."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor_config

from humming import Activation
from tests.adapters.in_vllm import engine, test_router
from tests.adapters.in_vllm import test_dense as dense
from tests.adapters.in_vllm import test_experts as experts
from tests.adapters.in_vllm.engine import CONFIG, DEVICE, variable
from tests.adapters.in_vllm.sources import BF16
from tests.support.fused_reference import EPS, expected_fused
from tests.support.moe_reference import Estimate, Weights, activate, assert_estimate, multiply, uncertain_inputs
from tests.support.reference import assert_within

# isort: split
from vllm import ir
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.compilation.passes.inductor_pass import CallableInductorPass, pass_context
from vllm.compilation.passes.ir.lowering_pass import VllmIRLoweringPass
from vllm.compilation.passes.utility.post_cleanup import PostCleanupPass
from vllm.config import CompilationMode
from vllm.config.utils import Range
from vllm.model_executor.layers.activation import SiluAndMul

from humming.vllm.plugin import fusion, router

WIDTH = 128
NORM, PLAIN_NORM = "vllm_ir.fused_add_rms_norm.default", "vllm_ir.rms_norm.default"
GEMM, FUSED = "humming.gemm.no_grad", "humming.fused_gemm.no_grad"
GATED, EXPERTS = "humming_vllm.gated_gemm.default", "humming_vllm.experts.default"


@pytest.fixture(autouse=True)
def compiling():
    with (
        mock.patch.object(CONFIG.compilation_config, "mode", CompilationMode.VLLM_COMPILE),
        mock.patch.object(CONFIG, "additional_config", {}),
        inductor_config.patch(post_grad_custom_pre_pass=None),
    ):
        yield


def compiled(function, *inputs):
    """The function's results, and the operators of Humming and the norms that are left in its graph."""
    calls = []

    def passes(graph):
        calls.extend(name for node in graph.nodes if (name := str(node.target)).startswith(("humming", "vllm_ir")))
        for each in (VllmIRLoweringPass(CONFIG), PostCleanupPass(CONFIG)):
            each(graph)

    options = {"enable_auto_functionalized_v2": False, "fx_graph_cache": False}
    options["post_grad_custom_post_pass"] = CallableInductorPass(passes)
    torch._dynamo.reset()
    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, tensor.dim() - 2)
    with pass_context(Range(1, 8192)), engine.set_forward_context(None, CONFIG), torch.inference_mode():
        return torch.compile(function, fullgraph=True, options=options)(*inputs), calls


def product(name, sizes, k):
    """A layer of vLLM, and what the reference needs to know of it."""
    layer, values = dense.build(name, sizes, k)
    return layer, Weights(dense.as_linear(layer).config, BF16, {}, torch.cat(values)[None].to(DEVICE))


def random(*shape):
    return torch.randn(shape, device=DEVICE).to(BF16)


def expected_down(weights, gate_up, function, residual):
    hidden = activate(function, Estimate.exact(gate_up.double()))
    inputs = uncertain_inputs(hidden, replace(weights, dtype=torch.float32) if weights.config.activation else weights)
    owners = torch.zeros(len(gate_up), dtype=torch.long, device=DEVICE)
    return multiply(inputs, weights, owners).plus(residual.double()).rounded(BF16)


def in_one_call(x, residual, weight):
    return ir.ops.fused_add_rms_norm(x, residual, weight, EPS)


def as_in_transformers(x, residual, weight):
    total = residual + x
    return ir.ops.rms_norm(total, weight, EPS), total


@pytest.mark.parametrize(
    ("name", "function", "rows", "add_and_normalize"),
    [
        ("gptq:4,32,sym", "silu", [5], in_one_call),
        ("gptq:4,32,sym", "silu", [1, 5], as_in_transformers),
        ("fp8-128", "silu", [1, 300], as_in_transformers),
        ("ct-fp8-channel", "gelu_tanh", [2], as_in_transformers),
        ("modelopt-nvfp4", "gelu", [33], in_one_call),
    ],
)
def test_a_dense_block_becomes_four_calls(name, function, rows, add_and_normalize):
    shapes = [([WIDTH], WIDTH), ([256, 256], WIDTH), ([WIDTH], 256), ([3 * WIDTH], WIDTH)]
    (o, gate_up, down, qkv), weights = zip(*(product(name, *shape) for shape in shapes), strict=True)
    function, norms = Activation(function), [random(WIDTH), random(WIDTH)]
    gate = SiluAndMul.forward_native if function == Activation() else lambda x: function(x[..., :256], x[..., 256:])

    def block(x, residual):
        x, first = add_and_normalize(o(x), residual, norms[0])
        both = gate_up(x)
        x, second = add_and_normalize(down(gate(both)), first, norms[1])
        return first, both, second, qkv(x)

    inputs = random(*rows, WIDTH), random(*rows, WIDTH)
    results, calls = compiled(block, *inputs)
    assert all(list(each.shape[:-1]) == rows for each in results)
    x, residual, first, both, second, y = (each.flatten(0, -2) for each in (*inputs, *results))
    assert calls == [FUSED, FUSED, GATED, FUSED]
    assert_estimate(first, expected_fused(weights[0], x, residual=residual))
    assert_estimate(both, expected_fused(weights[1], first, norm_weight=norms[0]))
    assert_estimate(second, expected_down(weights[2], both, function, first))
    assert_estimate(y, expected_fused(weights[3], second, norm_weight=norms[1]))


def test_what_only_looks_alike_is_left_alone():
    layer, wide = (product("gptq:4,32,sym", [n], WIDTH)[0] for n in (WIDTH, 2 * WIDTH))
    weight = random(WIDTH)
    wide_weight = weight.float()

    def normalized(x, residual, weight=weight, **keywords):
        return ir.ops.fused_add_rms_norm(x, residual, weight, EPS, *keywords.values())[0]

    def cases(x, residual):
        both, used_product, used_norm = wide(x), layer(x + 1), normalized(layer(x + 2), residual)
        used_gate = F.silu(both[:, :WIDTH]) * both[:, WIDTH:]
        return (
            *(layer(used_gate), used_gate),
            layer(F.silu((swapped := wide(x + 3))[:, WIDTH:]) * swapped[:, :WIDTH]),
            layer(F.silu(wide(x + 4)[:, :WIDTH]) * wide(x + 5)[:, WIDTH:]),
            *(layer(normalized(used_product, residual)), used_product),
            *(layer(used_norm), used_norm),
            layer(normalized(layer(x + 6), residual, wide_weight)),
            layer(normalized(layer(x + 7), residual, None)),
            layer(normalized(layer(x + 8), residual, variance_size=64)),
            layer(normalized(layer(x + 9), residual * 2)),  # The residual is computed after the product.
            layer(normalized(x, residual)),
            layer(as_in_transformers(layer(x + 10), weight, weight)[0]),  # The addend is broadcast.
            layer(ir.ops.rms_norm(torch.add(residual, layer(x + 11), alpha=2), weight, EPS)),
            layer(ir.ops.rms_norm((twice := layer(x + 12)) + twice, weight, EPS)),
            layer(ir.ops.rms_norm((residual + layer(x + 13)).view(-1, 2, 64), weight[:64], EPS).flatten(1)),
        )

    _, calls = compiled(cases, random(3, WIDTH), random(3, WIDTH))
    assert set(calls) == {GEMM, NORM, PLAIN_NORM} and (calls.count(NORM), calls.count(PLAIN_NORM)) == (7, 4)


@pytest.mark.parametrize(("tokens", "has_rule"), [(3, True), (65, True), (3, False)])
def test_a_block_with_experts_becomes_three_calls(tokens, has_rule):
    hidden = test_router.HIDDEN
    (o, o_weights), (qkv, qkv_weights) = (product("gptq:4,32,sym", [hidden], hidden) for _ in range(2))
    runner = test_router.build({})
    norms, layer = [random(hidden), random(hidden)], runner.routed_experts

    def block(x, residual):
        x, first = ir.ops.fused_add_rms_norm(o(x), residual, norms[0], EPS)
        x = x.view(-1, hidden)
        x, second = ir.ops.fused_add_rms_norm(runner(x, x), first, norms[1], EPS)
        return first, second, qkv(x)

    x, residual = random(tokens, hidden), random(tokens, hidden)
    if not has_rule:  # vLLM's own router then runs, and the test stands in for its kernel.
        runner.router.capture_fn = mock.Mock()
        runner.router._compute_routing = lambda x, logits, *_, **__: logits.float().softmax(1).topk(test_router.TOP_K)
    assert (router.rule_of(runner.router) is not None) == has_rule
    with mock.patch.object(layer, "forward_fused", wraps=layer.forward_fused) as forward:
        (first, second, y), calls = compiled(block, x, residual)
    assert calls == [FUSED, EXPERTS, FUSED]

    normalized, *routing = forward.call_args.args[:3]
    exact = F.rms_norm(first.double(), [hidden], norms[0].double(), EPS)
    assert_estimate(first, expected_fused(o_weights, x, residual=residual))
    assert_within(normalized, exact, 2 * 2.0**-8 * exact.abs())  # torch may round before the weight, and after it.
    if has_rule and tokens > 64:
        test_router.assert_routing(test_router.Rule(None, None, 2), runner.gate(normalized)[0], routing)
    elif has_rule:
        test_router.assert_routing(test_router.Rule(runner.gate.weight.data, None, 2), normalized, routing)
    routed = experts.expected(*experts.read_back(layer), Activation(), normalized, *routing)
    assert_estimate(second, routed.plus(first.double()).rounded(BF16))
    assert_estimate(y, expected_fused(qkv_weights, second, norm_weight=norms[1]))


def test_the_pass_and_its_experts_change_the_key_of_the_compile_cache():
    keys = [compute_env_and_config_hashes(CONFIG)[1]]
    for build in (lambda: dense.build("gptq:4,32,sym"), lambda: test_router.build({})):
        build()
        keys.append(compute_env_and_config_hashes(CONFIG)[1])
    assert len(set(keys)) == 3


@pytest.mark.parametrize("name", ["awq:4,32,asym", "ct-int8", "ct-mxfp4", "modelopt-mxfp8"])
def test_each_kind_of_layer_asks_for_the_pass(name):
    dense.build(name)
    installed = inductor_config.post_grad_custom_pre_pass
    assert isinstance(installed, fusion.FusionPass) and not installed.with_experts


@pytest.mark.parametrize(
    ("mode", "name", "value"),
    [
        (CompilationMode.NONE, "HUMMING_VLLM_FUSION_PASS", "1"),
        (CompilationMode.VLLM_COMPILE, "HUMMING_VLLM_FUSION_PASS", "0"),
        (CompilationMode.VLLM_COMPILE, "VLLM_BATCH_INVARIANT", "1"),
    ],
)
def test_the_pass_stays_out(mode, name, value):
    CONFIG.compilation_config.mode = mode
    with variable(name, value):
        dense.build("gptq:4,32,sym")
    assert inductor_config.post_grad_custom_pre_pass is None and not CONFIG.additional_config


def test_a_users_pass_stays():
    inductor_config.post_grad_custom_pre_pass = theirs = CallableInductorPass(print, "theirs")
    test_router.build({})
    assert inductor_config.post_grad_custom_pre_pass is theirs and not CONFIG.additional_config
