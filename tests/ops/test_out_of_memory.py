"""A failed allocation is a `torch.OutOfMemoryError`, which callers catch to try a smaller batch."""

import pytest
import torch

from humming import Linear, MoE, marlin
from tests.support.marlin_reference import random_weight
from tests.support.reference import assert_layer

ops = torch.ops.humming
K, F16 = 128, torch.float16


def rows(count, device, columns=K, dtype=F16):
    """Any number of rows in the memory of one."""
    return torch.zeros(1, columns, dtype=dtype, device=device).expand(count, columns)


def assert_out_of_memory(call, device):
    with pytest.raises(torch.OutOfMemoryError, match="^CUDA out of memory" if device == "cuda" else "out of memory"):
        call()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_output_larger_than_any_memory(device, mode):
    """The output has 2^47 bytes, which is more than a process can even address."""
    n, m = 2**16, 2**30
    layer, weight = (
        Linear.from_float(torch.ones(n, K, device=device).half(), "int4"),
        random_weight("int4", n, K, F16, device),
    )
    x, packed = rows(m, device), (layer.weight, layer.weight_scale, None, layer.layer_config.format_code, n, K)
    torch.compiler.reset()
    calls = [
        lambda: layer(x),
        lambda: layer(x.detach().requires_grad_()),
        lambda: ops.gemm(x, *packed),
        lambda: ops.gemm.no_grad(x, *packed, 0),
        lambda: torch.compile(layer, fullgraph=True, backend="aot_eager")(x),
        lambda: marlin.marlin_gemm(x, None, *weight.tensors, None, weight.b_q_type, m, n, K),
    ]
    with mode():
        for call in calls:
            assert_out_of_memory(call, device)
    assert_layer(layer, torch.randn(2, K, device=device).half(), layer.dequantize())


def test_workspace_larger_than_the_free_memory(gpu):
    """The output is the caller's, and the experts' intermediate activations would take 2^39 bytes."""
    tokens, top_k, inner = 2**20, 8, 2**15
    weights = torch.randn(2, 2 * inner, K, device=gpu).half(), torch.randn(2, K, inner, device=gpu).half()
    moe, x = (
        MoE.from_float(*(weight / 64 for weight in weights), "int4-g128"),
        torch.randn(tokens, K, device=gpu).half(),
    )
    routing = torch.rand(tokens, top_k, device=gpu), torch.randint(2, (tokens, top_k), device=gpu)
    expected = moe(x[:4], *(part[:4] for part in routing))
    assert_out_of_memory(lambda: moe(x, *routing, out=torch.empty_like(x)), gpu)
    assert torch.equal(moe(x[:4], *(part[:4] for part in routing)), expected)


def test_other_errors_keep_their_type(device):
    layer = Linear.from_float(torch.ones(8, K, device=device).half(), "int4")
    with pytest.raises(RuntimeError, match="meta") as caught:
        layer(rows(1, "meta"))
    assert type(caught.value) is RuntimeError
