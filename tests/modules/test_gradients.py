"""However torch differentiates a call, the derivative is right or there is an error. It is never dropped."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from humming import marlin
from tests.support.marlin_reference import random_experts, random_weight
from tests.support.moe_reference import gemm_routing, random_moe, random_routing
from tests.support.reference import assert_product, random_layer

ops = torch.ops.humming
M, K, F16 = 4, 128, torch.float16

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, x, strict=False):
    with torch.no_grad():
        return torch.export.export(Call(function), (x,), strict=strict).module()


# Each gives a function that computes the same, and hides from the call that x will require a gradient.
TRANSFORMS = {
    "plain": lambda function, x: function,
    "vmap": lambda function, x: lambda x: torch.vmap(function)(x[None])[0],
    "functionalize": lambda function, x: func.functionalize(function),
    "export": exported,
    "strict export": lambda function, x: exported(function, x, strict=True),
    "make_fx": lambda function, x: make_fx(function)(x),
    "jit.trace": lambda function, x: torch.jit.trace(Call(function), (x,), check_trace=False),
}


def dual(function, x):
    with forward_ad.dual_level(), torch.no_grad():
        function(forward_ad.make_dual(x, x))


def total(function):
    return lambda x: function(x).float().sum()


UNSUPPORTED = {
    "dual": dual,
    "jvp": lambda function, x: func.jvp(function, (x,), (x,)),
    "grad": lambda function, x: func.grad(total(function))(x),
    "grad of vmap": lambda function, x: func.grad(total(torch.vmap(function)))(x[None]),
}
# Torch itself raises the last three.
REFUSAL = "no (forward-mode )?gradient|doesn't work on out=|alias annotations|must override the setup_context"


def into_out(function):
    def call(x):
        out = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        function(out, x)
        return out

    return call


def dense_calls(device):
    layer, weight = random_layer("int4-g32", K, K, F16, device)
    arguments = layer.weight, layer.weight_scale, None, layer.layer_config.format_code, K, K
    calls = {
        "Linear": layer,
        "gemm": lambda x: ops.gemm(x, *arguments),
        "Linear out=": into_out(lambda out, x: layer(x, out)),
        "gemm_out": into_out(lambda out, x: ops.gemm_out(out, x, *arguments)),
    }
    return calls, weight


def other_calls(device):
    quantizer = random_layer("int8-aint8", K, K, F16, device)[0]
    moe, routing = random_moe("int4-g32", 2, K, 32, F16, device).module, random_routing(M, 2, 2, device)
    dense, experts = random_weight("int4", K, K, F16, device), random_experts("int4", 1, K, K, F16, device)
    blocks, code = gemm_routing("indexed", [M], device, 8, 1)[0], quantizer.layer_config.format_code
    weight = (*dense.tensors, None, dense.b_q_type, M, K, K)
    fixed = torch.randn(M, K, device=device).half()

    def scales_out(x):
        codes, scales = x.new_empty(M, K, dtype=torch.int8), x.new_empty(M, 1, dtype=torch.float32)
        ops.quantize_activations_out(codes, scales, x, code)
        return scales

    return {
        "quantize_input": lambda x: quantizer.quantize_input(x)[1],
        "quantize_activations_out": scales_out,
        "MoE": lambda x: moe(x, *routing),
        "MoE router": lambda x: moe(fixed, x[:, :2].float(), routing[1]),
        "MoE out=": into_out(lambda out, x: moe(x, *routing, out=out)),
        "marlin_gemm": lambda x: marlin.marlin_gemm(x, None, *weight),
        "marlin_gemm c": into_out(lambda out, x: marlin.marlin_gemm(x, out, *weight)),
        "marlin operator": lambda x: ops.marlin_gemm(x, None, *weight),
        "marlin experts": lambda x: marlin.moe_wna16_marlin_gemm(*experts.expert_arguments(x, None, blocks)),
    }


def inputs(device):
    return torch.randn(M, K, device=device).half()


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_gradient_of_a_dense_call_is_right(device, transform):
    calls, weight = dense_calls(device)
    for name in ("Linear", "gemm"):
        x, grad = inputs(device), inputs(device)
        y = TRANSFORMS[transform](calls[name], x)(x.requires_grad_())
        (y + 0 * x).backward(grad)  # beside another path, a dropped gradient would go unnoticed
        assert_product(y.detach(), x.detach(), weight)
        assert_product(x.grad, grad, weight.T)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_eager_shortcut_equals_the_operator(device, autocast):
    calls, x, grad = dense_calls(device)[0], inputs(device).requires_grad_(), inputs(device)
    with torch.autocast(device, F16, enabled=autocast):
        quick, general = calls["Linear"](x), calls["gemm"](x)
    assert quick.grad_fn.name() == "EagerGemmBackward" and torch.equal(quick, general)
    assert torch.equal(*(torch.autograd.grad(y, x, grad)[0] for y in (quick, general)))


@pytest.mark.parametrize(
    "record",
    [
        lambda function, x: make_fx(function)(x),
        lambda function, x: make_fx(function, pre_dispatch=True)(x),
        lambda function, x: torch.export.export(Call(function), (x,)).module(),
        TRANSFORMS["jit.trace"],
    ],
    ids=["make_fx", "make_fx before dispatch", "export", "jit.trace"],
)
def test_a_graph_that_is_recorded_in_training_keeps_its_gradient(device, record):
    (calls, weight), x, grad = dense_calls(device), inputs(device).requires_grad_(), inputs(device)
    y = record(Call(calls["Linear"]), x)(x)
    (y + 0 * x).backward(grad)
    assert_product(x.grad, grad, weight.T)


@pytest.mark.parametrize("transform", [name for name in TRANSFORMS if name != "plain"])
def test_gradient_of_experts_is_that_of_the_plain_call(device, transform):
    calls = other_calls(device)
    for name in ("MoE", "MoE router"):
        x, grad = inputs(device), inputs(device)
        y = TRANSFORMS[transform](calls[name], x)(x.requires_grad_())
        (y + 0 * x).backward(grad)
        assert x.grad.any() and torch.equal(x.grad, torch.autograd.grad(calls[name](x), x, grad)[0])


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_any_other_gradient_is_refused(device, transform):
    calls = dense_calls(device)[0] | other_calls(device)
    del calls["Linear"], calls["gemm"], calls["MoE"], calls["MoE router"]
    for name, call in calls.items():
        x = inputs(device)
        with pytest.raises(RuntimeError, match=REFUSAL):
            y = TRANSFORMS[transform](call, x)(x.requires_grad_())
            (y.sum() + x.sum()).backward()
            pytest.fail(f"{name} dropped its gradient")


@pytest.mark.parametrize("mode", UNSUPPORTED)
def test_forward_mode_and_functional_gradients_are_refused(device, mode):
    for name, call in (dense_calls(device)[0] | other_calls(device)).items():
        with pytest.raises(RuntimeError, match=REFUSAL):
            UNSUPPORTED[mode](lambda x, call=call: call(x).sum() + x, inputs(device))
            pytest.fail(f"{name} dropped its gradient")


def test_a_tangent_elsewhere_does_not_stop_a_call(device):
    (calls, weight), x = dense_calls(device), inputs(device)
    for call in calls.values():
        _, tangent = func.jvp(lambda scale, call=call: scale * calls["Linear"](x), (x[0, 0],), (x.new_ones(()),))
        assert_product(tangent, x, weight)
        with forward_ad.dual_level():
            assert_product(call(x), x, weight)


def test_a_compiled_call_without_a_gradient_takes_the_quick_overload(device):
    layer, targets = dense_calls(device)[0]["Linear"], []

    def backend(graph, examples):
        targets.extend(node.target for node in graph.graph.nodes if node.op == "call_function")
        return graph

    torch.compiler.reset()
    torch.compile(layer, fullgraph=True, backend=backend)(inputs(device))
    assert targets == [ops.gemm.no_grad]
