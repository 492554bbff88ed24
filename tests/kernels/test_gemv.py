"""One token under integer weights, which the GEMV kernel multiplies as int8 digits. On the CPU the same must hold."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from humming import Linear
from humming.planner import GPUS, Plan, legal_launches
from tests.kernels.test_plans import GEMV_FORMATS, run_forced, sample_by
from tests.support.reference import DTYPES, assert_product, random_layer, skip_if_unsupported, to_stream

GEMV = Plan(family="gemv")
GROUPS = ["int4", "int8-zp", "int4-g64", "int3-g256-zp", "int4-g128-fzp", "int2-g64-fzp", "int8-g32-fzp", "int5-fzp"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*GEMV_FORMATS, *GROUPS])
def test_one_hot_inputs_return_each_weight(device, name, dtype):
    skip_if_unsupported(dtype, device, name)
    layer, weight = random_layer(name, 72, 256, dtype, device)
    layer.plan = GEMV.code
    x = torch.eye(256, dtype=dtype, device=device)
    assert_product(torch.cat([layer(row) for row in x.split(1)]), x, weight, weight_roundings=1 + ("fzp" in name))


@pytest.mark.parametrize(("n", "k"), [(1, 40), (333, 2880), (130, 5000), (40000, 384), (2200, 14336)])
@pytest.mark.parametrize("name", ["int4-g128", "int2-g64", "int3-g32-zp", "int7-g64-fzp"])
def test_every_cut(gpu, name, n, k):
    layer, weight = random_layer(name, n, k, torch.float16, gpu, bias=True)
    x = torch.randn(1, k, device=gpu).half()
    for stages in (0, 2):
        launches = legal_launches(name, 1, n, k, dtype=torch.float16, plan=Plan(family="gemv", weight_stages=stages))
        assert launches
        for launch in sample_by(launches, lambda each: (each.plan.row_groups > 1, each.plan.k_groups), name):
            run_forced(layer, launch, x, weight)


def layer_that_ignores(columns, k, dtype, device, bits=4):
    """The weights of these columns are 0. The layer comes with its weight."""
    codes = torch.randint(2**bits, (80, k), generator=torch.Generator().manual_seed(k))
    codes[:, columns] = 2 ** (bits - 1)
    tensors = {"weight": to_stream(codes, bits), "weight_scale": torch.full((80, k // 128), 2.0**-bits, dtype=dtype)}
    layer = Linear.from_quantized(tensors, f"int{bits}-g128", dtype=dtype, device=device)
    layer.plan = GEMV.code
    return layer, (codes.to(device).double() - 2 ** (bits - 1)) / 2**bits


@settings(max_examples=25)
@given(
    columns=st.lists(st.integers(0, 383), min_size=1, max_size=90),
    height=st.floats(0, 1),
    bits=st.sampled_from([2, 4, 8]),
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_outliers_cost_their_neighbours_no_accuracy(device, dtype, columns, height, bits):
    """The outliers meet weights of 0, so the result is held to the bound of the small values alone."""
    skip_if_unsupported(dtype, device)
    layer, weight = layer_that_ignores(columns, 384, dtype, device, bits)
    x = (torch.randn(1, 384, device=device) / 64).to(dtype)
    x[:, columns] = 0
    with_outliers = x.clone()
    with_outliers[:, columns] = 2.0 ** (height * (15.9 if dtype == torch.float16 else 120))
    assert_product(layer(with_outliers), x, weight)


@pytest.mark.parametrize("exponent", [-120, -100, 100])
def test_the_whole_range_of_bfloat16(device, exponent):
    skip_if_unsupported(torch.bfloat16, device)
    layer, weight = layer_that_ignores([], 256, torch.bfloat16, device)
    x = (1 + torch.rand(1, 256, device=device)).bfloat16() * 2.0**exponent
    assert_product(layer(x), x, weight)


@pytest.mark.parametrize("values", [[math.nan], [math.inf], [-math.inf], [math.inf, -math.inf]])
@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_infinity_propagate_as_in_floating_point(device, dtype, values):
    skip_if_unsupported(dtype, device)
    layer, weight = layer_that_ignores([], 384, dtype, device)
    x = torch.randn(1, 384, device=device).to(dtype)
    x[0, [77, 300][: len(values)]] = torch.tensor(values).to(x)
    expected = (x.double() * weight).sum(1)
    assert expected.isnan().any() and not expected.isfinite().any()
    torch.testing.assert_close(layer(x)[0].double(), expected, equal_nan=True)


@pytest.mark.parametrize("gpu_name", GPUS)
def test_every_gpu_has_the_kernel_but_not_for_invariant_plans_or_two_tokens(gpu_name):
    def families(name, m, **request):
        return {each.plan.family for each in legal_launches(name, m, 4096, 4096, gpu=gpu_name, plan=Plan(**request))}

    assert all("gemv" in families(name, 1) for name in [*GEMV_FORMATS, *GROUPS])
    assert "gemv" not in families("int4-g128", 2) | families("int4-g128", 1, batch_invariant=True)
    assert "gemv" not in families("int4-g16", 1) | families("nvfp4", 1) | families("int4-g128-aint8", 1)


def test_the_planner_takes_it_where_dequantization_binds():
    assert legal_launches("int2-g64", 1, 28672, 4096, gpu="H200")[0].plan.family == "gemv"
