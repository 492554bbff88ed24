"""The limits of docs/gpus.md. Tensors beyond them are broadcast from one element, so reading them would take hours."""

from dataclasses import replace

import pytest
import torch

import humming
from humming import Linear, MoE
from humming.moe import moe_gemm
from humming.transform import wait_for_writes
from tests.kernels.test_moe_gemm import needs_memory
from tests.kernels.test_moe_hard_cases import assert_repeated
from tests.support.moe_reference import assert_moe, random_moe, random_routing
from tests.support.reference import assert_layer, random_layer

ROWS, FEATURES, EXPERTS, INT8_COLUMNS = 2**30, 2**24, 4096, 130944


@pytest.fixture
def huge(device):
    return lambda *shape, dtype=torch.float16: torch.ones(1, dtype=dtype, device=device).expand(shape)


def test_rows(huge):
    with pytest.raises(ValueError, match=f"at most {ROWS} rows, got {ROWS + 1}"):
        Linear.from_float(huge(8, 64), "int4")(huge(ROWS + 1, 64))
    with pytest.raises(ValueError, match=f"1 to {ROWS} .*got {ROWS + 1}"):
        humming.explain("int4", ROWS + 1, 64, 64)


@pytest.mark.parametrize(("n", "k"), [(FEATURES + 8, 2**20), (2**20, FEATURES + 8)])
def test_features(huge, n, k):
    codes, scales = huge(n, k // 8, dtype=torch.int32), huge(n, 1)
    experts = {"w13.weight": codes[None], "w2.weight": huge(1, k, n // 16, dtype=torch.int32)}
    experts |= {"w13.weight_scale": scales[None], "w2.weight_scale": huge(1, k, 1)}
    for make in (
        lambda: Linear.from_float(huge(n, k), "int4"),
        lambda: Linear.from_quantized({"weight": codes, "weight_scale": scales}, "int4"),
        lambda: MoE.from_float(huge(1, n, k), huge(1, k, n // 2), "int4"),
        lambda: MoE.from_quantized(experts, "int4"),
    ):
        with pytest.raises(ValueError, match=f"from 1 to {FEATURES}, got {FEATURES + 8}"):
            make()


def test_columns_under_int8_activations(huge):
    n, k = 2**20, INT8_COLUMNS + 4
    tensors = {"weight": huge(n, k // 4, dtype=torch.int32), "weight_scale": huge(n, 1)}
    for make in (
        lambda: Linear.from_float(huge(n, k), "int8-aint8"),
        lambda: Linear.from_quantized(tensors, "int8-aint8"),
        lambda: MoE.from_float(huge(1, n, k), huge(1, k, n // 2), "int8-aint8"),
    ):
        with pytest.raises(ValueError, match=f"in_features={k} .* up to {INT8_COLUMNS} columns"):
            make()


def test_experts(huge):
    count = EXPERTS + 1
    size = 2**15
    tensors = {
        f"{name}.weight": huge(count, rows, size // 8, dtype=torch.int32)
        for name, rows in (("w13", 2 * size), ("w2", size))
    }
    for make in (
        lambda: MoE.from_float(huge(count, 2 * size, size), huge(count, size, size), "int4"),
        lambda: MoE.from_quantized(tensors, "int4"),
    ):
        with pytest.raises(ValueError, match=f"{EXPERTS}.*{count}"):
            make()


@pytest.mark.parametrize(("tokens", "top_k"), [(ROWS // 8 + 1, 8), (1, ROWS + 1)])
def test_routes(huge, tokens, top_k):
    moe = MoE.from_float(huge(2, 128, 64), huge(2, 64, 64), "int4")
    x = huge(tokens, 64)
    message = f"at most {ROWS}, got {tokens} rows and top_k = {top_k}"
    one = huge(1, dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        moe(x, huge(tokens, top_k), huge(tokens, top_k, dtype=torch.int32))
    routing = {"sorted_ids": one, "expert_ids": one, "num_tokens_padded": one, "block_size": 8, "top_k": top_k}
    with pytest.raises(ValueError, match=message):
        moe_gemm(moe.w2.layer_config, x, x.new_empty(1, 64), moe.w2.weight, moe.w2.weight_scale, **routing)


def test_the_most_experts_run(device):
    few = random_moe("int4", 3, 32, 32, torch.float16, device)
    index = torch.arange(EXPERTS, device=device) % 3
    w13, w2 = (
        (replace(part.layer_config, num_experts=EXPERTS), {key: tensor[index] for key, tensor in part.named_buffers()})
        for part in (few.module.w13, few.module.w2)
    )
    wait_for_writes(w2[1]["weight"])
    weights, ids = random_routing(100, EXPERTS, 2, device)
    ids[0] = EXPERTS - 1
    assert_repeated(few._replace(module=MoE(w13, w2)), few.inputs(100), weights, ids)


def test_a_token_may_have_more_slots_than_there_are_experts(device):
    layer = random_moe("int4", 3, 64, 64, torch.float16, device)
    assert_moe(layer, layer.inputs(2), *random_routing(2, 3, 300, device))


@pytest.mark.parametrize(("m", "n", "k"), [(2, FEATURES, 1), (2, 1, FEATURES), (2**24, 2, 2)])
def test_very_long_sides_run(gpu, m, n, k):
    """Only the first and last columns of x count, since the bound on a sum of all would admit anything."""
    needs_memory(8)
    layer, weight = random_layer("int4-g128", n, k, torch.float16, gpu)
    x = torch.randn(m, k, device=gpu).half()
    x[:, 2:-2] = 0
    assert_layer(layer, x, weight)
