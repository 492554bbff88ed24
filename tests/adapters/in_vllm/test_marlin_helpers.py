"""Tensors that vLLM's own Python prepares for Marlin, through `humming.marlin`."""

from inspect import signature

import pytest
import torch
from vllm import _custom_ops
from vllm.model_executor.layers.quantization.utils import (
    marlin_utils,
    marlin_utils_fp4,
    marlin_utils_fp8,
    marlin_utils_test,
)
from vllm.scalar_type import scalar_types

from humming import Linear, marlin
from tests.adapters.in_vllm.engine import DEVICE

N, K = 192, 256
DTYPES = [torch.float16, torch.bfloat16]
MODULES = (_custom_ops, marlin_utils, marlin_utils_fp4, marlin_utils_fp8)
THEIRS = {name: getattr(module, name) for module in MODULES for name in marlin.__all__ if hasattr(module, name)}


@pytest.fixture(autouse=True)
def repack_in_python(monkeypatch):
    """vLLM's reference for its repack kernel stands in for that kernel."""

    def repack(b_q_weight, size_k, size_n, num_bits):
        shifts = torch.arange(0, 32, num_bits, device=DEVICE)[:, None]
        codes = (b_q_weight[:, None] >> shifts & 2**num_bits - 1).view(size_k, size_n)
        result = marlin_utils_test.marlin_weights(
            codes, size_k, size_n, num_bits, marlin_utils_test.get_weight_perm(num_bits)
        )
        assert torch.equal(result, marlin.gptq_marlin_repack(b_q_weight, size_k, size_n, num_bits))
        return result

    torch.manual_seed(0)
    monkeypatch.setattr(_custom_ops, "gptq_marlin_repack", repack)


def prepared(name, group_size, dtype):
    """The weight [K, N] that vLLM means, then B, the scales, the global scale and the zero points."""
    weight = torch.randn(K, N, device=DEVICE).to(dtype)
    kind = getattr(scalar_types, name)
    if name in ("uint4b8", "uint8b128"):
        return *marlin_utils_test.marlin_quantize(weight, kind, group_size), None, None
    if name in ("uint4", "uint8"):
        *tensors, zeros = marlin_utils_test.awq_marlin_quantize(weight, kind, group_size)
        return *tensors, None, zeros
    weight = weight.T.contiguous()
    if name == "float8_e4m3fn":
        return *marlin_utils_fp8.marlin_quant_fp8_torch(weight, group_size), None, None
    if group_size == 16:
        return *marlin_utils_fp4.rand_marlin_weight_nvfp4_like(weight, 16), None
    return *marlin_utils_fp4.rand_marlin_weight_mxfp4_like(weight, 32), None, None


def assert_rows(y, weight, bias):
    """For one-hot inputs. vLLM rounds its weight at most twice; we round ours once, and the output once."""
    u = torch.finfo(y.dtype).eps / 2
    weight = weight.double()
    bias = bias.double()
    assert ((y - (weight + bias)).abs() <= 4.1 * u * weight.abs() + u * bias.abs() + 2.0**-22).all()


CASES = [
    *(
        (name, size, dtype)
        for name in ("uint4b8", "uint8b128", "uint4", "uint8", "float8_e4m3fn")
        for size in (-1, 32, 64, 128)
        for dtype in DTYPES
    ),
    *(("float4_e2m1f", 16, dtype) for dtype in DTYPES),
    ("float4_e2m1f", 32, torch.bfloat16),
]


@pytest.mark.parametrize(("name", "group_size", "dtype"), CASES)
def test_prepared_tensors(name, group_size, dtype):
    kind = getattr(scalar_types, name)
    a = torch.eye(K, dtype=dtype, device=DEVICE)
    assert kind.id == getattr(marlin.scalar_types, name)
    experts = [prepared(name, group_size, dtype) for _ in range(2)]
    biases = torch.stack([torch.randn(N, device=DEVICE).to(dtype) * each[0].std() for each in experts])
    b_biases = marlin_utils.marlin_permute_bias(biases)
    workspace = marlin_utils.marlin_make_workspace_new(DEVICE)
    weight, b, scales, global_scale, zeros = experts[0]
    y = marlin.marlin_gemm(a, None, b, b_biases[0], scales, global_scale, zeros, workspace, kind, K, N, K)
    assert_rows(y, weight, biases[0])
    layer = Linear.from_marlin(b, scales, kind, b_zeros=zeros, b_bias=b_biases[0], global_scale=global_scale)
    assert_rows(layer(a), weight, biases[0])

    weights, b, *rest = (None if part[0] is None else join(part) for part in zip(*experts, strict=True))
    routes = torch.arange(2 * K, device=DEVICE).view(K, 2).T.flatten().int()
    routing = routes, routes[::64] % 2, routes.new_tensor([2 * K]), torch.ones(K, 2, device=DEVICE), 64, 2, True
    y = marlin.moe_wna16_marlin_gemm(
        a, None, b, b_biases, *rest, workspace, *routing, kind, K, N, K, False, True, False
    )
    assert_rows(y.view(K, 2, N).transpose(0, 1), weights, biases[:, None])
    assert not workspace.any()


def join(tensors):
    if tensors[0].element_size() > 1:
        return torch.stack(tensors)
    return torch.stack([t.view(torch.uint8) for t in tensors]).view(tensors[0].dtype)


def test_signatures_start_with_vllms():
    assert set(marlin.__all__) - THEIRS.keys() == {
        *("Layer", "mul", "replace_linear", "gptq_marlin_repack_v1"),
        *(f"gptq_marlin_gemm_v{order}" for order in range(1, 5)),
    }
    for name in THEIRS.keys() - {"scalar_types"}:
        ours, theirs = (
            [(each.name, each.default) for each in signature(function).parameters.values()]
            for function in (getattr(marlin, name), THEIRS[name])
        )
        assert ours in (theirs, [*theirs, ("is_a_8bit", False)]), name


def assert_same(name, *arguments):
    ours = getattr(marlin, name)(*arguments)
    theirs = THEIRS[name](*arguments)
    if isinstance(theirs, tuple):
        assert ours[1:] == theirs[1:]
        ours = ours[0]
        theirs = theirs[0]
    assert (ours.dtype, ours.shape, ours.device) == (theirs.dtype, theirs.shape, theirs.device), name
    assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)), name


@pytest.mark.parametrize("dtype", DTYPES)
def test_helpers_give_vllms_bits(dtype):
    scales = torch.exp2(torch.rand(3, 4, N, device=DEVICE) * 14 - 10).to(dtype)
    for group_size, groups in ((-1, 1), (K, 1), (64, 4)):
        assert_same("marlin_permute_scales", scales[0, :groups], K, N, group_size)
        assert_same("marlin_moe_permute_scales", scales[:, :groups], K, N, group_size)
    assert_same("marlin_permute_bias", scales[0])
    assert_same("fp8_fused_exponent_bias_into_scales", scales[0])
    assert_same("mxfp4_marlin_process_scales", scales[0].log2().round().exp2())
    assert_same("nvfp4_marlin_process_global_scale", scales[0, 0].float(), dtype)
    for options in ((), (4.0,), (None, dtype)):
        assert_same("nvfp4_marlin_process_scales", scales[0].to(torch.float8_e4m3fn).to(dtype), *options)
    for bits in (4, 8):
        words = torch.randint(-(2**31), 2**31, (3, 4, N * bits // 32), device=DEVICE).int()
        assert_same("marlin_zero_points", torch.randint(2**bits, (4, N), device=DEVICE), 4, N, bits)
        assert_same("awq_to_marlin_zero_points", words[0], 4, N, bits)
        assert_same("moe_awq_to_marlin_zero_points", words, 4, N, bits)
