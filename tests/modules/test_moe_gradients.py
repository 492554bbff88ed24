"""The gradients of `MoE` are those of autograd through its decoded weights."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from humming import Activation, MoEConfig
from tests.modules.test_bands import decoded  # noqa: F401
from tests.support.moe_gradients import expected_gradients
from tests.support.moe_reference import ROUTINGS, assert_estimate, random_moe, random_routing

F16, BF16 = torch.float16, torch.bfloat16
# bfloat16 takes torch's grouped product on the CPU and on Hopper, and float16 the batched one.
both_types = pytest.mark.parametrize("dtype", [F16, BF16])
FUNCTIONS = [
    *(f"{name}{ending}" for name in ("identity", "silu", "gelu", "gelu_tanh", "relu2") for ending in ("", "_no_mul")),
    Activation("clamped_silu", limit=1.5, alpha=1.702, beta=1),
    Activation("capped_silu", limit=1.5),
    Activation("situ", alpha=2),
    Activation("situ", alpha=2, beta=3),
]


def gradients(module, grad, x, topk_weights, *routing):
    leaves = x.detach().requires_grad_(), topk_weights.detach().requires_grad_()
    return torch.autograd.grad(module(*leaves, *routing), leaves, grad)


def problem(layer, tokens=11, top_k=2, kind="uniform", ids=None):
    x = layer.inputs(tokens)
    return torch.randn_like(x), x, *random_routing(tokens, ids or layer.module.num_experts, top_k, x.device, kind)


def assert_gradients(layer, *arguments, smooth=False):
    """An element's bound must allow for bad luck. Without kinks, the whole is within the sum of eight roundings."""
    for value, expected in zip(gradients(layer.module, *arguments), expected_gradients(layer, *arguments), strict=True):
        assert_estimate(value, expected)
        if smooth:
            assert (value - expected.value).norm() <= 8 * torch.finfo(layer.w2.dtype).eps / 2 * expected.value.norm()


@both_types
@pytest.mark.parametrize("function", FUNCTIONS, ids=str)
def test_each_function_with_biases_and_a_map(device, function, dtype):
    layer = random_moe(MoEConfig("int4-g32", activation=function), 3, 96, 64, dtype, device, bias=True)
    expert_map = torch.tensor([2, -1, 0, 9, 1, 0], device=device)
    assert_gradients(layer, *problem(layer, top_k=3, ids=7), expert_map, smooth=not layer.config.activation.limit)


@both_types
@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_the_router_weight_on_either_side(device, bias, on_input, dtype):
    layer = random_moe(MoEConfig("int4-g32", weight_on_input=on_input), 4, 96, 64, dtype, device, bias=bias)
    grad, x, topk_weights, topk_ids = problem(layer)
    topk_weights[0] = 0
    assert_gradients(layer, grad, x, topk_weights.to(dtype), topk_ids.long(), smooth=True)


@both_types
@pytest.mark.parametrize("name", ["int3-g32-zp", "nvfp4", "int8-aint8", "mxfp4-afp8", "int4-g32-h32", "nvfp4-anvfp4"])
def test_formats_and_quantized_activations(device, name, dtype):
    layer = random_moe(name, 3, 160, 64, dtype, device, act_order="uneven" * name.endswith("zp"))
    assert_gradients(layer, *problem(layer), smooth=not layer.config.w2.activation)


@settings(max_examples=15)
@given(
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 140), st.integers(1, 70)),
    routing=st.tuples(st.integers(4, 40), st.integers(1, 4), st.sampled_from(ROUTINGS[:-1])),
    dtype=st.sampled_from([F16, BF16]),
    aligned=st.booleans(),
)
def test_any_shape_and_routing(device, sizes, routing, dtype, aligned):
    torch.manual_seed(0)
    experts, hidden, intermediate = sizes[0], *(size + -size % 8 * aligned for size in sizes[1:])
    layer = random_moe("int8", experts, hidden, intermediate, dtype, device)
    assert_gradients(layer, *problem(layer, *routing))


@both_types
@pytest.mark.parametrize("experts", [2, 5])
def test_a_bounded_band_is_decoded_and_none_is_kept(device, decoded, experts, dtype):  # noqa: F811
    layer = random_moe("int4-g32", experts, 320, 64, dtype, device, act_order=True)
    arguments, saved = problem(layer), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        layer.module(arguments[1].requires_grad_(), *arguments[2:])
    assert {tensor.data_ptr() for tensor in saved} <= {t.data_ptr() for t in (*arguments, *layer.module.buffers())}
    assert_gradients(layer, *arguments, smooth=True)
    assert len(decoded) >= 4 and max(decoded) <= 320 * 128  # one k-block of the taller matrix


@both_types
def test_absent_routes_leave_no_trace(device, dtype):
    layer = random_moe("int4-g32", 4, 96, 64, dtype, device, bias=True)
    grad, x, topk_weights, topk_ids = problem(layer, 20, 2, "mostly_absent")
    idle = (topk_ids < 0).all(1)
    x[idle], grad[idle], topk_weights[topk_ids < 0] = torch.nan, torch.nan, torch.nan
    assert_gradients(layer, grad, x, topk_weights, topk_ids)
    for tokens in (0, 20):
        arguments = (each[:tokens] for each in (grad, x, topk_weights, torch.full_like(topk_ids, -1)))
        assert not any(each.any() for each in gradients(layer.module, *arguments))


@both_types
def test_the_bits_repeat_for_any_layout_and_under_the_compiler(device, dtype):
    layer = random_moe("int4-g32", 4, 96, 64, dtype, device)
    arguments = problem(layer, 300, 4, "skewed")
    expected = gradients(layer.module, *arguments)
    torch.compiler.reset()
    compiled = torch.compile(layer.module, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, gradients(compiled, *arguments), expected))
    strided = (each.T.contiguous().T.unflatten(0, (3, 100)) for each in arguments)
    assert all(map(torch.equal, (each.flatten(0, 1) for each in gradients(layer.module, *strided)), expected))
    for index in (1, 2):
        leaves = [each.detach().requires_grad_(place == index) for place, each in enumerate(arguments)]
        assert torch.equal(
            torch.autograd.grad(layer.module(*leaves[1:]), leaves[index], leaves[0])[0], expected[index - 1]
        )


@both_types
def test_no_step_depends_on_values(dtype):
    """So nothing is read on the host: meta tensors have no values, and still pass."""
    layer = random_moe("int4-g32", 4, 96, 64, dtype, "cpu", bias=True, act_order=True)
    arguments = [each.to("meta") for each in (*problem(layer), torch.tensor([2, -1, 0, 1]))]
    assert [each.shape for each in gradients(layer.module.to("meta"), *arguments)] == [(11, 96), (11, 2)]


@both_types
def test_the_backward_pass_is_captured_and_replayed_with_new_routing(gpu, dtype):
    layer = random_moe("int4-g32", 8, 256, 128, dtype, gpu, bias=True)
    arguments, graph, stream = problem(layer, 50), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients(layer.module, *arguments)
    with torch.cuda.graph(graph, stream=stream):  # a wait for the host would be an error
        actual = gradients(layer.module, *arguments)
    for old, new in zip(arguments, problem(layer, 50, kind="skewed"), strict=True):
        old.copy_(new)
    graph.replay()
    for value, expected in zip(actual, expected_gradients(layer, *arguments), strict=True):
        assert_estimate(value, expected)


def test_other_gradients_are_refused(device):
    layer = random_moe("int8-aint8", 2, 64, 32, F16, device, bias=True)
    _, x, topk_weights, topk_ids = problem(layer)
    topk_weights.requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient of its gradient"):
        torch.autograd.grad(layer.module(x, topk_weights, topk_ids).sum(), topk_weights, create_graph=True)
    codes, scales = x.to(torch.int8), torch.ones(len(x), 1, device=device)
    with pytest.raises(RuntimeError, match="no gradient with an x of torch.int8"):
        layer.module(codes, topk_weights, topk_ids, input_scale=scales).sum().backward()
    layer.module.w2.bias.requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient for w2_bias"):
        layer.module(x, topk_weights, topk_ids).sum().backward()
