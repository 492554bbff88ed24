"""8-bit and rotated activations: quantizing them, and multiplying by them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import (
    DTYPES,
    FP8_WEIGHTS,
    INPUT_DTYPES,
    INTEGERS,
    assert_layer,
    assert_weight,
    configs,
    random_layer,
)

from humming import transform

ROTATIONS = (None, None, None, 2, 8, 32, 128, 512)


def check_layer(config, m, n, k, dtype, device, **keys):
    layer, weight = random_layer(config, n, k, dtype, device, bias=True, **keys)
    assert_weight(layer.dequantize(), weight)
    on_cpu = {name: tensor.cpu() for name, tensor in layer.state_dict().items()}
    layer_config, packed = transform.repack(on_cpu, config, n, k, dtype, keys.get("fold", True))
    assert layer_config == layer.layer_config
    assert all(torch.equal(tensor, getattr(layer, name).cpu()) for name, tensor in packed.items())
    assert_layer(layer, torch.randn(m, k, device=device).to(dtype), weight)
    return layer


@pytest.mark.parametrize("activation", INPUT_DTYPES)
def test_every_weight_type(device, activation):
    for weight in INTEGERS if activation == "int8" else FP8_WEIGHTS:
        for scales in ("", "-g128", "-g32-zp" if weight in INTEGERS else "-g32"):
            check_layer(f"{weight}{scales}-a{activation}", 3, 67, 203, torch.float16, device)


@settings(max_examples=100)
@given(
    configs([None, *INPUT_DTYPES], ROTATIONS),
    st.integers(0, 40),
    st.integers(1, 200),
    st.integers(1, 600),
    st.booleans(),
)
def test_any_format_and_shape(device, config, m, n, k, bfloat16):
    torch.manual_seed(0)
    k += -k % (config.hadamard_block_size or 1)
    check_layer(config, m, n, k, torch.bfloat16 if bfloat16 else torch.float16, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize("name", ["mxfp4-afp8", "mxfp4-afp8-ag32-apow2", "mxfp4-scale2:channel-afp8-ag128"])
def test_mxfp4_folded_or_not(device, name, fold, dtype):
    assert check_layer(name, 29, 130, 300, dtype, device, fold=fold).layer_config.folded == fold


@pytest.mark.parametrize("name", ["int4-g32-afp8", "int4-g128-zp-aint8-astatic-azp", "int3-g64-fzp-afp8-atensor-h16"])
@pytest.mark.parametrize("even", [True, False])
def test_act_order(device, name, even):
    g_idx = torch.randperm(384) // 128 if even else torch.randint(5, (384,))
    assert check_layer(name, 5, 70, 384, torch.float16, device, g_idx=g_idx, groups=5).layer_config.reordered
