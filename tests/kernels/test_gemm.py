"""Every format and shape against float64, element by element, in each kernel family of the device."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.reference import (
    DTYPES,
    INTEGERS,
    MINIFLOATS,
    SCALE_DTYPES,
    assert_layer,
    assert_product,
    assert_weight,
    bfloat16_if_any,
    configs,
    needs_bfloat16,
    random_layer,
)

SCALE_KINDS = ["", "-tensor", "-g16", "-g32", "-g48", "-g64", "-g128", "-g256", "-b48x128", "-g32-scale2:tensor"]
SCALE_KINDS += ["-scale2:channel", *(f"{size}-scale:{name}" for size in ("", "-g32") for name in SCALE_DTYPES)]


def check_format(name, dtype, device):
    """N and K are ragged, so the last block and group are partial. The identity returns each weight by itself."""
    n, k = 70, 328
    layer, weight = random_layer(name, n, k, dtype, device, bias=True)
    assert_weight(layer.dequantize(), weight)
    assert_layer(layer, torch.randn(3, k, device=device).to(dtype), weight)
    layer.bias = None
    assert_layer(layer, torch.eye(k, device=device, dtype=dtype), weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", ["", "-zp", "-g16", "-g32-zp", "-g64", "-g64-fzp", "-g128", "-g128-zp"])
@pytest.mark.parametrize("weight_type", INTEGERS)
def test_every_integer_width(device, dtype, weight_type, options):
    check_format(weight_type + options, dtype, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weight_type", MINIFLOATS)
def test_every_minifloat(device, dtype, weight_type):
    if dtype == torch.float16 and needs_bfloat16(weight_type):
        with pytest.raises(ValueError, match="nearest supported is dtype=torch.bfloat16"):
            random_layer(weight_type, 8, 32, dtype, device)
        return
    for options in ("", "-g128", "-g32-scale:float8e8m0", "-g16-scale:float8e4m3"):
        check_format(weight_type + options, dtype, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scales", SCALE_KINDS)
def test_every_scale_kind(device, dtype, scales):
    for weight_type in ("int4", "int3-zp", "int8-fzp", "float4e2m1", "float8e4m3"):
        check_format(weight_type + scales, dtype, device)


@pytest.mark.parametrize("name", ["int4-g128", "int3-g32-zp", "nvfp4", "fp8"])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (3, 17), (64, 128), (65, 129), (199, 760), (520, 1128)])
def test_awkward_shapes(device, name, n, k):
    dtype = torch.float16 if n % 2 else bfloat16_if_any(device)
    layer, weight = random_layer(name, n, k, dtype, device, bias=True)
    for m in (0, 1, 7, 16, 33, 129, 300):
        assert_layer(layer, torch.randn(m, k, device=device).to(dtype), weight)


@pytest.mark.parametrize("dtype", DTYPES)
@given(
    config=configs(),
    shape=st.tuples(st.integers(0, 70), st.integers(1, 200), st.integers(1, 600)),
    bias=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_any_format_and_shape(device, dtype, config, shape, bias, seed):
    m, n, k = shape
    layer, weight = random_layer(config, n, k, dtype, device, seed, bias)
    assert_weight(layer.dequantize(), weight)
    assert_layer(layer, torch.randn(m, k, device=device).to(dtype), weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", ["one_code", "one_scale"])
def test_the_bound_notices_a_fault(dtype, fault):
    """One code that is off by one needs the identity. Random inputs show a scale that is off by a quarter."""
    layer, weight = random_layer("int4-g128", 64, 1024, dtype, "cpu")
    x = (torch.eye(1024) if fault == "one_code" else torch.randn(16, 1024)).to(dtype)
    assert_product(layer(x), x, weight)
    group = weight[5].view(8, 128)[weight[5].abs().argmax() // 128]
    if fault == "one_code":
        group[77] += group.abs().max() / 8
    else:
        group *= 1.25
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_product(layer(x), x, weight)
