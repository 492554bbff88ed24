"""The same tensors go to vLLM's own Marlin kernels and to ours. `benchmarks/pack_peers.py --marlin` packs those.

They are from a release that still has act-order. The driver takes a minute or two to compile their PTX.
"""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from humming import marlin
from tests.support.marlin_reference import BF16, F16, FORMATS, columns_for, random_experts, random_weight, with_dtypes
from tests.support.reference import assert_within

pytestmark = pytest.mark.skipif(
    not os.environ.get("HUMMING_MARLIN"), reason="HUMMING_MARLIN does not name the unpacked archive of pack_peers.py"
)
NEVER_REFUSED = ("int4-g128", "int4-g128-zp", "nvfp4")  # so a faulty call here fails, and does not skip everything


@pytest.fixture
def workspace(gpu):
    for name in ("_C", "_moe_C"):
        torch.ops.load_library(Path(os.environ["HUMMING_MARLIN"], f"{name}_stable_libtorch.abi3.so"))
    return marlin.marlin_make_workspace_new(torch.device(gpu), 4)


def theirs(name, operator, *arguments):
    try:
        return operator(*arguments)
    except RuntimeError as error:
        if name in NEVER_REFUSED or "CUDA error" in str(error):
            raise
        pytest.skip(f"Marlin refuses {name}: {str(error).strip()[:300]}")


def assert_agree(ours, marlins, a, values, bias, factor=1):
    """Both are within rounding of the float64 product.

    Marlin may round a weight twice, and its sum up to five times: once itself, and for the channel's scale, the bias,
    the route's weight and the product with that. The bound on the weights' errors is that of `assert_product`.
    """
    u = torch.finfo(a.dtype).eps / 2
    a = a.double()
    bias = 0 if bias is None else bias.double()
    product = a @ values.T
    error = 2 * u * values.abs() + (2.0**-15 * values.abs().amax(1, keepdim=True) if ours.dtype == F16 else 0)
    bound = 8 * F.linear(a.square(), error.square()).sqrt() + a.shape[1] * 2.0**-26 * F.linear(a.abs(), values.abs())
    bound = (bound + 5 * u * (product.abs() + abs(bias) + bound)) * abs(factor) + 2.0**-24
    for who, y in (("Marlin", marlins), ("Humming", ours)):
        try:
            assert_within(y, (product + bias) * factor, bound)
        except AssertionError as failure:
            raise AssertionError(f"{who}: {failure}") from None


def aligned(owners, experts, block):
    """vLLM's index tensors, for routes that all have an expert."""
    lists = [(owners == expert).nonzero().flatten() for expert in range(experts)]
    padded = [F.pad(routes, (0, -len(routes) % block), value=len(owners)) for routes in lists]
    blocks = torch.cat([routes.new_full((len(routes) // block,), expert) for expert, routes in enumerate(padded)])
    return torch.cat(padded).int(), blocks.int(), blocks.new_tensor([len(blocks) * block]).int()


def their_experts(name, weight, a, workspace, indexes, weights, block, top_k, multiplies):
    b, bias, scales, global_scale, zeros = weight.tensors
    return theirs(
        name,
        torch.ops._moe_C.moe_wna16_marlin_gemm,
        *(a, None, b, bias, scales, None, global_scale, zeros, weight.g_idx, weight.perm, workspace, *indexes, weights),
        *(block, top_k, multiplies, weight.b_q_type, len(a), *weight.sizes),
        *(weight.is_k_full, False, True, weight.is_zp_float, -1, -1, -1),
    )


def compare_experts(name, dtype, workspace, bias, multiplies):
    device = workspace.device
    count = 3
    top_k = 2
    weight = random_experts(name, count, 256, 512, dtype, device, bias)
    for m, block in ((5, 8), (70, 64)):
        a = torch.randn(m, 512, device=device).to(dtype)
        weights = torch.rand(m, top_k, device=device) + 0.125
        owners = torch.rand(m, count, device=device).topk(top_k).indices.flatten()
        indexes = aligned(owners, count, block)
        rest = *indexes, weights, block, top_k, multiplies, weight.b_q_type, m, 256, 512, False, True
        marlins = their_experts(name, weight, a, workspace, indexes, weights, block, top_k, multiplies)
        ours = marlin.moe_wna16_marlin_gemm(a, None, *weight.tensors, workspace, *rest, weight.is_zp_float)
        for expert in range(count):
            mine = (owners == expert).nonzero().flatten()
            plain = weight.values[expert], weight.bias[expert] if bias else None
            factor = weights.view(-1, 1)[mine].double() if multiplies else 1
            assert_agree(ours[mine], marlins[mine], a[mine // top_k], *plain, factor)
    assert not workspace.any()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("k", "n"), [(128, 64), (192, 384), (4096, 4096)])
def test_repacks_agree_bit_for_bit(workspace, bits, k, n):
    words = torch.randint(-(2**31), 2**31, (k * n * bits // 32,), device=workspace.device).int()
    gptq = words.view(-1, n)
    awq = words.view(k, -1)
    sizes = (k, n, bits)
    perm = torch.randperm(k, device=words.device).int()
    real = torch.ops._C
    assert torch.equal(marlin.awq_marlin_repack(awq, *sizes), real.awq_marlin_repack(awq, *sizes, False))
    assert torch.equal(marlin.gptq_marlin_repack(gptq, *sizes), real.gptq_marlin_repack(gptq, perm[:0], *sizes, False))
    ordered = gptq, perm, *sizes, False
    assert torch.equal(marlin.gptq_marlin_repack_v1(*ordered), real.gptq_marlin_repack(*ordered))


def compare_dense(name, weight, a, workspace):
    b, bias, scales, global_scale, zeros = weight.tensors
    arguments = (
        *(a, None, b, bias, scales, None, global_scale, zeros, weight.g_idx, weight.perm, workspace, weight.b_q_type),
        *(len(a), *weight.sizes, weight.is_k_full, False, True, weight.is_zp_float),
    )
    marlins = theirs(name, torch.ops._C.marlin_gemm, *arguments)
    ours = marlin.gptq_marlin_gemm_v4(*arguments)
    assert torch.equal(ours, weight(a))
    assert_agree(ours, marlins, a, weight.values, weight.bias)
    assert not workspace.any()


@pytest.mark.parametrize(("name", "dtype"), with_dtypes(FORMATS))
def test_dense_products_agree(workspace, name, dtype):
    for m, n, k, bias in ((1, 256, 512, False), (19, 384, columns_for(name, 320), True), (300, 512, 1024, True)):
        weight = random_weight(name, n, k, dtype, workspace.device, m, bias)
        compare_dense(name, weight, torch.randn(m, k, device=workspace.device).to(dtype), workspace)


@pytest.mark.parametrize(("name", "dtype"), with_dtypes(FORMATS))
def test_expert_products_agree(workspace, name, dtype):
    compare_experts(name, dtype, workspace, bias=True, multiplies=False)
    compare_experts(name, dtype, workspace, bias=False, multiplies=True)


@pytest.mark.parametrize("name", ["int4-g128", "fp8", "mxfp4"])
def test_the_bias_comes_before_the_routes_weight(workspace, name):
    compare_experts(name, BF16, workspace, bias=True, multiplies=True)


def follows_g_idx(gemm, workspace):
    """Every weight is 1 and each scale its group's number, so one-hot rows show the group of each row of a shard."""
    k = 512
    n = 256
    device = workspace.device
    perm = torch.arange(k, device=device).int()
    a = torch.eye(k, dtype=BF16, device=device)
    b = torch.full((k // 16, 2 * n), 0x99999999 - 2**32, dtype=torch.int32, device=device)
    scales = torch.arange(k // 16, device=device).to(BF16)[:, None].repeat(1, n)
    g_idx = perm // 16
    rest = workspace, marlin.scalar_types.uint4b8, k, n, k, False, False, True, False
    return (gemm(a, None, b, None, scales, None, None, None, g_idx, perm, *rest) == g_idx[:, None]).all()


@pytest.mark.parametrize(("order", "run"), [("full", 1), ("shard", 128), ("shard", 1)])
@pytest.mark.parametrize(("name", "dtype"), with_dtypes(["int4-g32", "int4-g128", "int8-g64"]))
def test_act_order_agrees(workspace, name, dtype, order, run):
    assert follows_g_idx(marlin.gptq_marlin_gemm_v4, workspace)
    if (order, run) == ("shard", 1) and not follows_g_idx(torch.ops._C.marlin_gemm, workspace):
        pytest.skip("this release of Marlin gives the last 16 of every 32 rows of a shard other rows' scales")
    weight = random_weight(name, 256, 512, dtype, workspace.device, order=order, run=run)
    compare_dense(f"{name} in act-order", weight, torch.randn(21, 512, device=workspace.device).to(dtype), workspace)
