"""The switch `Linear.fast_accumulation`. test_plans.py runs each of its kernels."""

import copy
import pickle

import pytest
import torch

from humming.planner import Plan, built_kernels, legal_launches
from tests.kernels.test_plans import FAST, FAST_FORMATS
from tests.support.moe_reference import random_moe
from tests.support.reference import arch_of, assert_output, random_layer


@pytest.mark.parametrize("name", [*FAST_FORMATS, "int4-afp8-astatic", "int4-g64-afp8-atensor", "fp8-tensor-afp8"])
def test_products_stay_within_the_bound_of_the_mode(device, name):
    layer, weight = random_layer(name, 136, 640, torch.float16, device, bias=True)
    layer.fast_accumulation = True
    for m in (1, 300):
        x = torch.randn(m, 640, device=device).half()
        assert_output(layer(x), layer, x, weight)


@pytest.mark.parametrize("name", FAST_FORMATS)
def test_only_the_switch_chooses_fast_kernels(name):
    def is_fast(plan):
        chosen = legal_launches(name, 4096, 4096, 4096, gpu="H200", plan=plan)[0]
        return "fast accumulation" in built_kernels()[chosen.kernel]

    assert is_fast(FAST)
    assert not is_fast(None)
    assert not is_fast(Plan(fast_accumulation=True, batch_invariant=True))


def test_the_switch_reaches_the_kernel_and_can_be_turned_off(gpu):
    if arch_of(gpu) != 90:
        pytest.skip("only Hopper has fast kernels")
    layer, _ = random_layer("int4-g128-afp8", 4096, 512, torch.float16, gpu)
    x = torch.randn(4096, 512, device=gpu).half()
    exact = layer(x)
    layer.fast_accumulation = True
    assert not torch.equal(layer(x), exact)
    layer.fast_accumulation = False
    assert torch.equal(layer(x), exact)


def test_copies_keep_the_switch():
    layer, _ = random_layer("fp8-afp8", 64, 128, torch.float16, "cpu")
    assert not layer.fast_accumulation
    layer.fast_accumulation = True
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert other.fast_accumulation
        assert "fast_accumulation=True" in repr(other)


@pytest.mark.parametrize(
    "name",
    ["int4-g128", "int8-aint8", "fp8-block-afp8", "fp8-afp8-ag128", "int4-g16-afp8", "int4-g32-fzp-afp8", "int3-afp8"],
)
def test_a_format_without_the_mode_is_refused(name):
    layer, _ = random_layer(name, 64, 128, torch.float16, "cpu")
    with pytest.raises(ValueError, match=f"fast_accumulation=True with {layer.config} is not supported"):
        layer.fast_accumulation = True
    assert not layer.fast_accumulation


def test_experts_refuse_the_mode():
    layer = random_moe("fp8-afp8", 2, 128, 64, torch.float16, "cpu").module
    with pytest.raises(ValueError, match="fast_accumulation must be False, since experts .* got True"):
        layer.fast_accumulation = True
    assert layer.fast_accumulation is False


@pytest.mark.parametrize("order", [1, -1])
def test_it_excludes_batch_invariance(order):
    first, second = ["fast_accumulation", "batch_invariant"][::order]
    layer, _ = random_layer("fp8-afp8", 64, 128, torch.float16, "cpu")
    setattr(layer, first, True)
    with pytest.raises(ValueError, match="cannot both be set"):
        setattr(layer, second, True)
    assert getattr(layer, first)
    assert not getattr(layer, second)
    with pytest.raises(TypeError, match="True or False, got 'yes'"):
        setattr(layer, first, "yes")
