"""With `batch_invariant` set, a token's output has the same bits alone and at any place in any batch."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch

from humming.planner import Plan, legal_launches
from tests.kernels import test_plans
from tests.support.moe_reference import assert_moe, random_moe, random_routing
from tests.support.reference import DTYPES, assert_output, random_layer

FORMATS = [
    *(
        "int4-g128",
        "int3-g64-zp",
        "int2-g32-fzp",
        "int8",
        "int4-g128-h64",
        "fp8",
        "fp8-block",
        "nvfp4",
        "mxfp4",
        "mxfp6",
    ),
    *("int8-aint8", "int4-g128-zp-aint8-ag64", "int8-aint8-astatic-azp", "int4-g128-afp8", "fp8-afp8"),
    *("fp8-block-afp8-ag128", "mxfp4-afp8", "nvfp4-afp8", "mxfp8-afp8-ag32-apow2", "fp8-tensor-afp8-astatic-h32"),
]
TOKENS = 257


def assert_invariant(run, *inputs):
    """Every token alone, and in batches of 4, 64 and 257 that each put it in another place."""
    whole = run(*inputs)
    for size in (1, 4, 64, TOKENS):
        order = torch.randperm(TOKENS, device=whole.device)[: TOKENS if size > 4 else 16]
        for tokens in order.split(size):
            part = run(*(tensor[tokens] for tensor in inputs))
            assert torch.equal(part.view(torch.int16), whole[tokens].view(torch.int16)), f"among {size} tokens"
    return whole


def shape(device):
    """On a GPU, K is long enough for the planner to want to split it in small batches."""
    return (200, 4096) if device == "cuda" else (72, 384)


@pytest.mark.parametrize("name", FORMATS)
def test_dense(device, name):
    n, k = shape(device)
    layer, weight = random_layer(name, n, k, torch.float16, device, bias=True)
    layer.batch_invariant = True
    x = torch.randn(TOKENS, k, device=device).half()
    assert_output(assert_invariant(layer, x), layer, x, weight)


@pytest.mark.parametrize("name", FORMATS)
def test_experts(device, name):
    """A GPU sorts the routes of every batch but a single token."""
    hidden, intermediate, experts = (1024, 512, 8) if device == "cuda" else (128, 64, 4)
    layer = random_moe(name, experts, hidden, intermediate, torch.float16, device, bias=True)
    layer.module.batch_invariant = True
    inputs = layer.inputs(TOKENS), *random_routing(TOKENS, experts, 3, device, "skewed")
    assert_invariant(layer.module, *inputs)
    assert_moe(layer, *(tensor[:5] for tensor in inputs), plans=[0])


EVERY_CODEC = list(dict.fromkeys([*test_plans.FORMATS, *FORMATS]))


def tiles(name, m, n, k, dtype, experts=0):
    """The codes of some batch-invariant plans, which between them have every kernel and width of a block."""
    launches = legal_launches(name, m, n, k, dtype=dtype, experts=experts, plan=Plan(batch_invariant=True))
    chosen = test_plans.sample_by(launches, lambda each: (each.kernel, each.plan.row_groups, each.plan.multicast), m)
    assert chosen
    return [replace(launch.plan, weight_stages=0, x_stages=0).code for launch in chosen]


def assert_same_bits(y, expected, plan):
    assert torch.equal(y.view(torch.int16), expected.view(torch.int16)), f"{len(y)} tokens under plan {plan}"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", EVERY_CODEC)
def test_dense_under_every_tile(gpu, name, dtype):
    n, k = shape(gpu)
    layer, weight = random_layer(name, n, k, dtype, gpu, bias=True)
    layer.batch_invariant = True
    x = torch.randn(TOKENS, k, device=gpu).to(dtype)
    whole = layer(x)
    assert_output(whole, layer, x, weight)
    for m in (3, 130):
        for layer.plan in tiles(name, m, n, k, dtype):
            assert_same_bits(layer(x[-m:]), whole[-m:], layer.plan)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", EVERY_CODEC)
def test_experts_under_every_tile(gpu, name, dtype):
    experts, size = 3, 384
    layer = random_moe(name, experts, size, size, dtype, gpu, bias=True)
    layer.module.batch_invariant = True
    inputs = layer.inputs(TOKENS), *random_routing(TOKENS, experts, 2, gpu, "skewed")
    whole = layer.module(*inputs)
    assert whole.isfinite().all() and whole.any()
    for m in (1, 130):
        for layer.module.plan in tiles(name, 2 * m, size, size, dtype, experts):
            assert_same_bits(layer.module(*(tensor[-m:] for tensor in inputs)), whole[-m:], layer.module.plan)


@pytest.mark.parametrize("name", ["int4-g128", "nvfp4", "int8-aint8-atensor", "fp8-block-afp8-ag128"])
def test_the_default_mode_repeats_bit_for_bit(device, name):
    """Whichever block of a split finishes first, and whatever order the routes are sorted into."""
    n, k = shape(device)
    layer = random_layer(name, n, k, torch.float16, device)[0]
    moe = random_moe(name, 4, 256, 128, torch.float16, device)
    for m in (1, 40, TOKENS):
        calls = [
            partial(layer, torch.randn(m, k, device=device).half()),
            partial(moe.module, moe.inputs(m), *random_routing(m, 4, 3, device)),
        ]
        for call in calls:
            first, *others = (call() for _ in range(50 if device == "cuda" else 3))
            assert first.isfinite().all() and (torch.stack(others) == first).all()


def layers(name):
    return random_layer(name, 8, 64, torch.float16, "cpu")[0], random_moe(name, 2, 64, 64, torch.float16, "cpu").module


def test_the_switch_reaches_the_operator_beside_a_forced_plan():
    plans = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments, keywords=None):
            if operator.namespace == "humming":
                names = [argument.name for argument in operator._schema.arguments]
                plans.append(dict(zip(names, arguments, strict=False))["plan"])
            return operator(*arguments, **keywords or {})

    x = torch.ones(1, 64).half()
    for layer, inputs in zip(layers("int4"), [(x,), (x, *random_routing(1, 2, 1, "cpu"))], strict=True):
        assert layer.batch_invariant is False
        layer.batch_invariant = True
        layer.plan = Plan(tokens=16).code
        layer = copy.deepcopy(layer)
        assert layer.batch_invariant is True and "batch_invariant=True" in repr(layer)
        with Spy():
            layer(*inputs)
            layer.batch_invariant = False
            layer(*inputs)
    assert plans == [Plan(tokens=16, batch_invariant=True).code, Plan(tokens=16).code] * 2


def test_a_shard_keeps_the_switch():
    moe = layers("int4")[1]
    moe.batch_invariant = True
    assert moe.shard(0, 2).batch_invariant


def test_refusals():
    for layer in layers("int4-aint8-atensor"):
        with pytest.raises(ValueError, match="int4-aint8-atensor.*depends on the whole batch"):
            layer.batch_invariant = True
        with pytest.raises(TypeError, match="True or False, got 'no'"):
            layer.batch_invariant = "no"
        assert not layer.batch_invariant
