"""Linear with 8-bit and rotated activations: making it, falling back, gradients, compilation and state."""

import copy
import pickle

import pytest
import torch

from humming import Linear, QuantConfig, _device, transform
from tests.support.reference import (
    assert_layer,
    assert_output,
    assert_product,
    assert_within,
    random_layer,
    random_tensors,
    rotated,
    skip_if_unsupported,
)

N, K = 72, 256
STATIC = "int8-aint8-astatic-azp"
NAMES = [STATIC, "fp8-block-afp8-ag128", "mxfp4-afp8", "int4-g32-zp-h32", "nvfp4-anvfp4-astatic", "mxfp4-amxfp4"]


def make_layer(device, name, seed=0, **keys):
    return random_layer(name, N, K, torch.float16, device, seed, bias=True, **keys)


def inputs(device, *batch):
    return torch.randn(*batch, K, device=device).half()


def relative_error(layer, weight, x):
    exact = x.double() @ weight.double().T
    return ((layer(x) - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(("name", "steps"), [("int8-h64", 1), ("int8-aint8", 2), ("int8-g32-aint8-ag32-h256", 2)])
def test_from_float_approximates_the_float_product(device, name, steps):
    """Each int8 operand has steps of at most 4.5 / 127 deviations, and so an error of that over the root of 12."""
    weight = torch.randn(N, K, device=device).half()
    assert relative_error(Linear.from_float(weight, name), weight, inputs(device, 9)) < steps**0.5 * 4.5 / 127 / 12**0.5


def test_a_rotation_tames_outliers(device):
    weight, x = torch.randn(N, K, device=device).half(), inputs(device, 9)
    x[:, 3] = 200
    plain, turned = (Linear.from_float(weight, name) for name in ("int8-aint8", "int8-aint8-h256"))
    assert relative_error(turned, weight, x) < relative_error(plain, weight, x) / 2


def test_from_float_takes_static_scales(device):
    layer = Linear.from_float(torch.randn(N, K, device=device).half(), STATIC, input_scale=0.03125, input_zero_point=-5)
    assert (layer.input_scale.tolist(), layer.input_zero_point.tolist()) == ([0.03125], [-5])
    assert_layer(layer, inputs(device, 3), layer.dequantize())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (STATIC, dict(input_scale=None), "lacks 'input_scale'"),
        (STATIC, dict(input_zero_point=None), "lacks 'input_zero_point'"),
        (STATIC, dict(input_scale=torch.ones(2)), r"input_scale must have shape \[1\]"),
        (STATIC, dict(input_scale=torch.ones(1).int()), "input_scale must be torch.float16 or"),
        (STATIC, dict(input_scale=torch.zeros(1)), "input_scale must be from .* got 0"),
        (STATIC, dict(input_scale=torch.tensor(torch.nan)), "input_scale must be from .* got nan"),
        (STATIC, dict(input_zero_point=torch.tensor([128])), "from -128 to 127, got 128"),
        ("int8-aint8", dict(input_scale=torch.ones(1)), "'input_scale', which int8-aint8 does not use"),
        ("int4-g32-aint8-ag32", dict(g_idx=torch.arange(K) % 8), "nearest supported is activation_group_size=None"),
    ],
)
def test_bad_tensors_are_named(name, change, message):
    tensors, _ = random_tensors(name, N, K, torch.float16, "cpu")
    with pytest.raises((TypeError, ValueError), match=message):
        Linear.from_quantized(tensors | change, name)


# ---- Choosing the activations ----


@pytest.mark.parametrize(
    ("name", "activation", "runs"),
    [
        ("int4-g32-aint8-astatic-azp", "auto", "int4-g32-aint8-astatic-azp"),
        ("int4-g32-aint8-astatic-azp", torch.int8, "int4-g32-aint8-astatic-azp"),
        ("int4-g32-aint8-astatic-azp", "float8e4m3", "int4-g32-afp8"),
        ("int4-g32-aint8-astatic-h16", None, "int4-g32-h16"),
        ("fp8-afp8-astatic", "float16", "fp8"),
        ("int8", "int8", "int8-aint8"),
    ],
)
def test_the_user_overrides_the_source(name, activation, runs):
    tensors, weight = random_tensors(name, N, K, torch.float16, "cpu")
    layer = Linear.from_quantized(tensors, name, activation=activation)
    assert f"format={runs}," in repr(layer)
    assert_layer(layer, inputs("cpu", 3), weight)


@pytest.mark.parametrize("activation", ["mxfp4", "int8", "fp9"])
def test_a_named_type_that_cannot_be_used_is_an_error(activation):
    with pytest.raises(ValueError, match=f"activation.*{activation}"):
        Linear.from_quantized(random_tensors("nvfp4", N, K, torch.float16, "cpu")[0], "nvfp4", activation=activation)


@pytest.mark.parametrize(
    ("name", "k", "g_idx", "runs"),
    [
        ("int4-g32-aint8-ag32", K, torch.arange(K) % 8, "int4-g32"),
        ("int4-g32-aint8-ag32", K, torch.arange(K) // 32, "int4-g32-aint8-ag32"),
        ("int4-g32-aint8", K, torch.arange(K) % 8, "int4-g32-aint8"),
        ("int8-aint8", 2**17, None, "int8"),
    ],
)
def test_auto_falls_back_where_the_columns_demand_it(name, k, g_idx, runs):
    tensors, _ = random_tensors(name, 2, k, torch.float16, "cpu", g_idx=g_idx)
    assert str(Linear.from_quantized(tensors, name, activation="auto").config) == runs


@pytest.mark.parametrize("arch", [75, 80, 89, 90, 120])
def test_fp8_needs_compute_capability_8_9(monkeypatch, arch):
    monkeypatch.setattr(_device, "gpu_profile", lambda device: _device.Gpu(arch, 1, 64))
    for name, runs in (("int8-aint8", True), ("int4-afloat8e5m2", arch >= 89)):
        config = transform.select_activation({}, QuantConfig.parse(name), K, torch.device("cuda"), "auto")[1]
        assert bool(config.activation) == runs


def test_moving_to_a_device_without_fp8(monkeypatch):
    tensors, weight = random_tensors("fp8-afp8-astatic", N, K, torch.float16, "cpu")
    auto, named = (Linear.from_quantized(tensors, "fp8-afp8-astatic", activation=how) for how in ("auto", "config"))
    saved = pickle.dumps(auto)
    monkeypatch.setattr("humming._functional.packing.can_run", lambda config, device: config.activation is None)
    with pytest.raises(ValueError, match="needs compute capability 8.9"):
        named.to("cpu")
    with pytest.raises(ValueError, match="needs compute capability 8.9"):
        Linear.from_quantized(tensors, "fp8-afp8-astatic")
    auto.to("cpu").load_state_dict(tensors)
    for layer in (auto, pickle.loads(saved)):
        assert str(layer.config) == "fp8" and layer.input_scale is None
        assert_layer(layer, inputs("cpu", 3), weight)


# ---- Gradients, compilation and graphs ----


@pytest.mark.parametrize("name", [STATIC, "int4-g128-afp8-ag32", "nvfp4-anvfp4", "mxfp4-amxfp4"])
def test_the_gradient_passes_straight_through_the_rounding(device, name):
    (layer, weight), x, grad = make_layer(device, name), inputs(device, 5), torch.randn(5, N, device=device).half()
    layer(x.requires_grad_()).backward(grad)
    assert_product(x.grad, grad, weight.T)


@pytest.mark.parametrize("name", ["int4-g32-h32", "int8-aint8-h128"])
def test_the_gradient_is_rotated_back(device, name):
    (layer, weight), x = make_layer(device, name), inputs(device, N)
    layer(x.requires_grad_()).backward(torch.eye(N, device=device).half())
    # The weight is rounded to fp16, a block's errors are added with factors of 1 / root(size), and that is rounded.
    expected, size = rotated(weight, layer.config).double(), layer.config.hadamard_block_size
    spread = weight.abs().view(N, -1, size).sum(-1).repeat_interleave(size, 1) / size**0.5
    assert_within(x.grad, expected, 2.0**-11 * (spread + expected.abs()) + 2.0**-25 * (1 + size**0.5))


def test_quantized_activations_have_no_gradient(device):
    layer, x = make_layer(device, "fp8-afp8")[0], inputs(device, 2)
    codes, scales = layer.quantize_input(x)
    for y in (
        layer(codes.clone().requires_grad_(), input_scale=scales),
        layer(codes, input_scale=scales.clone().requires_grad_()),
        layer.quantize_input(x.requires_grad_())[1],
    ):
        with pytest.raises(RuntimeError, match="have no gradient"):
            y.sum().backward()


@pytest.mark.parametrize("name", NAMES)
def test_compiles_without_a_break(device, name):
    layer, weight = make_layer(device, name)

    def both(x):
        codes, scales = layer.quantize_input(x)
        return layer(x), layer(codes, input_scale=scales)

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (1, 7, 300):
        x = inputs(device, m)
        for y in compiled(x):
            assert_output(y, layer, x, weight)


@pytest.mark.parametrize("name", [*NAMES, "fp8-afp8-atensor"])
@pytest.mark.parametrize("m", [1, 300])
def test_a_graph_sees_new_inputs_weights_and_static_scales(gpu, name, m):
    layer, x = make_layer(gpu, name)[0], inputs(gpu, m)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    for seed in (0, 1):
        source, weight = make_layer(gpu, name, seed)
        layer.load_state_dict(source.state_dict())
        x.normal_(std=1 / (1 + seed))
        graph.replay()
        assert_output(y, source, x, weight)


# ---- Moving, casting and state ----


@pytest.mark.parametrize("name", [*NAMES[:3], "mxfp4-amxfp4"])
def test_moves_casts_copies_and_pickles(device, name):
    skip_if_unsupported(torch.bfloat16, device, name)
    layer, weight = make_layer("cpu", name)
    state = layer.state_dict()
    layer.to(device, torch.bfloat16).float()
    for clone in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert clone.layer_config == layer.layer_config
        for key in state.keys() - {"bias"}:
            assert torch.equal(clone.state_dict()[key].cpu(), state[key])
        assert_layer(clone, inputs(device, 3).bfloat16(), weight.to(device))


@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_loads_in_place(device, name, fold):
    layer, (source, weight) = make_layer(device, name, fold=fold)[0], make_layer(device, name, seed=1)
    addresses, before = [tensor.data_ptr() for tensor in layer.buffers()], layer.layer_config
    layer.load_state_dict(source.state_dict())
    assert addresses == [tensor.data_ptr() for tensor in layer.buffers()] and layer.layer_config == before
    x = inputs(device, 3)
    assert_output(layer(x), source, x, weight)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mxfp4-afp8", lambda scale: scale - 20 * (torch.arange(8) == 0).byte()),
        ("int4-g32-aint8", torch.Tensor.bfloat16),
    ],
)
def test_scales_that_need_another_kernel_load_only_by_assignment(name, change):
    layer, _ = make_layer("cpu", name)
    state = layer.state_dict()
    state["weight_scale"] = change(state["weight_scale"])
    with pytest.raises(RuntimeError, match="these tensors need LayerConfig"):
        layer.load_state_dict(state)
    layer.load_state_dict(state, assign=True)
    assert torch.equal(layer.state_dict()["weight_scale"], state["weight_scale"])
