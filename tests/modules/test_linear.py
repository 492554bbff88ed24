"""The module among torch's machinery: gradients, compilation, graphs, casts and state."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import humming
from humming import Linear, _ops, transform
from humming.planner import GPUS
from tests.support.reference import (
    DTYPES,
    assert_layer,
    assert_product,
    assert_weight,
    random_layer,
    skip_if_unsupported,
)

N, K = 72, 256
VARIANTS = {
    "int4-g32-zp": {},
    "int1-g64-fzp": {},
    "nvfp4": {},
    "mxfp4": {},
    "fp8-tensor": {},
    "int3-g64-zp": dict(g_idx=torch.arange(K, device="cpu") ** 2 % 7, groups=9),
}


def make_layer(device, name="int4-g32-zp", seed=0, dtype=torch.float16):
    return random_layer(name, N, K, dtype, device, seed, bias=True, **VARIANTS[name])


def inputs(device, *batch):
    return torch.randn(*batch, K, device=device).half()


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_from_float_keeps_device_and_16_bit_type(device, source):
    dtype = torch.float16 if source == torch.float16 else torch.bfloat16
    skip_if_unsupported(dtype, device)
    plain = torch.nn.Linear(K, N, device=device, dtype=source)
    layer = Linear.from_float(plain.weight, humming.QuantConfig("int8", group_size=32), plain.bias)
    assert (layer.dtype, layer.weight.device, layer.in_features, layer.out_features) == (
        dtype,
        plain.weight.device,
        K,
        N,
    )
    assert (layer.dequantize() - plain.weight).abs().max() <= plain.weight.abs().max() / 100
    assert torch.equal(layer.bias, plain.bias.to(dtype)) and layer.bias.data_ptr() != plain.bias.data_ptr()
    assert_layer(layer, inputs(device, 3).to(dtype), layer.dequantize())


def test_a_gpu_without_bfloat16_defaults_to_float16(monkeypatch):
    monkeypatch.setattr(humming._device, "gpu_profile", lambda device: GPUS["T4"])
    assert humming.dtypes.default_dtype(torch.device("cuda"), torch.bfloat16) == torch.float16
    assert humming.dtypes.default_dtype(torch.device("cpu"), torch.float32) == torch.bfloat16


def test_repr():
    assert repr(make_layer("cpu", "int3-g64-zp")[0]) == (
        "Linear(in_features=256, out_features=72, bias=True, format=int3-g64-zp, dtype=torch.float16, act_order=True)"
    )


def test_from_checkpoint_refuses_two_16_bit_types(tmp_path):
    with pytest.raises(ValueError, match=r"activation='float16'.* nearest supported is activation=None"):
        Linear.from_checkpoint(tmp_path, "layer", torch.bfloat16, activation="float16")


def test_import_and_first_call_stay_light():
    script = """
import sys, torch, humming
layer = humming.Linear.from_float(torch.randn(8, 32).half(), "int4")
layer(torch.ones(1, 32).half())
print([name for name in ("transformers", "humming._planner", "torch._dynamo", "sympy") if name in sys.modules])
print(torch.cuda.is_initialized())
"""
    folder = Path(humming.__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["[]", "False"]


def test_a_call_is_one_visible_operator(device):
    layer, x, seen = make_layer(device)[0], inputs(device, 2, 3), []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Recorder():
        layer(x)
    assert seen == [torch.ops.humming.gemm.no_grad]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x)
    assert "humming::gemm" in [event.name for event in profile.events()]


def test_out(device):
    (layer, weight), x = make_layer(device), inputs(device, 5)
    out = torch.full((5, N), torch.nan, device=device).half()
    assert layer(x, out=out) is out and out._version > 0
    assert_product(out, x, weight, layer.bias)
    with torch.inference_mode():
        assert torch.equal(layer(x, out=torch.empty_like(out)), out)
    for wrong in (out[:4], out.float(), out.tolist(), *([out.cpu()] if out.is_cuda else [])):
        with pytest.raises((TypeError, ValueError, RuntimeError), match=r"\bout\b"):
            layer(x, out=wrong)


def test_bad_inputs_are_named(device):
    layer, x = make_layer(device)[0], inputs(device, 2)
    wrong = [(x.float(), "x must .*float16.*float32"), (x[:, 1:], "x must .*256.*255"), ([1.0], "x must .*got list")]
    for value, message in wrong + [(x.cpu(), "cpu")] * x.is_cuda:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            layer(value)


# ---- Gradients ----


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["int4-g32-zp", "nvfp4", "int3-g64-zp"])
def test_gradients(device, dtype, name):
    layer, weight = make_layer(device, name, dtype=dtype)
    layer.bias.requires_grad_()
    x, grad = inputs(device, 2, 4).to(dtype).requires_grad_(), torch.randn(2, 4, N, device=device).to(dtype)
    layer(x).backward(grad)
    assert_product(x.grad, grad, weight.T)
    assert_product(layer.bias.grad, grad.new_ones(8), grad.view(8, N).T)


def test_a_gradient_is_recorded_exactly_when_needed(device):
    layer, x = make_layer(device)[0], inputs(device, 2)
    assert not layer(x).requires_grad
    layer.requires_grad_()
    assert layer(x).requires_grad
    with pytest.raises(RuntimeError, match="out= records no gradient"):
        layer(x, out=x.new_empty(2, N))
    with torch.no_grad():
        assert not layer(x).requires_grad


# ---- torch.compile and CUDA graphs ----


@pytest.mark.parametrize(
    ("name", "backend"), [("int4-g32-zp", "aot_eager"), ("fp8-tensor", "aot_eager"), ("int3-g64-zp", "inductor")]
)
def test_compiles_once_for_any_number_of_tokens(device, name, backend):
    layer, weight = make_layer(device, name)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for m in (1, 7, 300):  # torch always gives a size of 1 its own graph
        x = inputs(device, m)
        with torch.compiler.set_stance("fail_on_recompile" if m == 300 else "default"):
            assert_product(compiled(x), x, weight, layer.bias)


def test_compiled_gradient_and_out(device):
    (layer, weight), x, grad = make_layer(device), inputs(device, 5), torch.randn(5, N, device=device).half()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    out = torch.zeros_like(grad)
    compiled(x, out=out)
    assert_product(out, x, weight, layer.bias)
    compiled(x.requires_grad_()).backward(grad)
    assert_product(x.grad, grad, weight.T)


@pytest.mark.parametrize("name", VARIANTS)
def test_fake_kernels_agree_with_the_real_ones(device, name):
    layer, x = make_layer(device, name)[0], inputs(device, 2, 3)
    packed, rest = (layer.weight, layer.weight_scale), (layer.layer_config.format_code, N, K)
    standard = [tensor if tensor.numel() else None for tensor in _ops.unpack(*packed, *rest)]
    for op, arguments in [
        (_ops.repack, standard),
        (_ops.unpack, packed),
        (_ops.dequantize, packed),
        (_ops.gemm, (x, *packed, layer.bias)),
        (_ops.gemm_out, (x.new_zeros(2, 3, N), x, *packed, None)),
    ]:
        results = torch.library.opcheck(op, (*arguments, *rest), test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["int4-g32-zp", "int3-g64-zp"])
@pytest.mark.parametrize("m", [0, 1, 300])
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_sees_new_inputs_and_new_weights(gpu, name, m):
    layer, x = make_layer(gpu, name)[0], inputs(gpu, m)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    for seed in (0, 1):
        source, weight = make_layer(gpu, name, seed)
        layer.load_state_dict(source.state_dict())
        x.normal_()
        graph.replay()
        assert_product(y, x, weight, source.bias)


# ---- Moving, casting and state ----


@pytest.mark.parametrize("name", VARIANTS)
def test_moves_copies_and_pickles(device, name):
    (layer, weight), x = make_layer("cpu", name), inputs(device, 3)
    layer.to(device)
    assert_layer(layer, x, weight.to(device))
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    for clone in (copy.deepcopy(layer), torch.load(file, weights_only=False)):
        assert clone.layer_config == layer.layer_config and clone.weight.data_ptr() != layer.weight.data_ptr()
        assert torch.equal(clone(x), layer(x))
    assert_layer(layer.cpu(), x.cpu(), weight)


@pytest.mark.parametrize("name", ["int4-g32-zp", "nvfp4", "mxfp4", "fp8-tensor", "int3-g64-zp"])
def test_casts(device, name):
    layer, weight = make_layer(device, name, dtype=torch.bfloat16)  # whose scales float16 holds exactly
    model = torch.nn.Sequential(layer)
    for cast, dtype in [
        (model.half, torch.float16),
        (model.float, torch.float16),
        (lambda: model.to(torch.bfloat16), torch.bfloat16),
        (lambda: model.to(device, torch.float64), torch.bfloat16),
    ]:
        cast()
        assert layer.dtype == layer.bias.dtype == dtype
        assert_weight(layer.dequantize(), weight)
        assert_layer(layer, inputs(device, 3).to(dtype), weight)


def test_a_refused_cast_changes_nothing():
    layer, weight = random_layer("float8e6m1", N, K, torch.bfloat16, "cpu", bias=True)
    with pytest.raises(ValueError, match="overflow float16"):
        layer.half()
    assert_layer(layer, inputs("cpu", 3).bfloat16(), weight)


@pytest.mark.parametrize("name", VARIANTS)
def test_state_dict_holds_standard_tensors_and_loads_in_place(device, name):
    (source, weight), layer = make_layer("cpu", name, seed=1), make_layer(device, name)[0]
    state = source.state_dict()
    assert_weight(humming.quantize.dequantize(state, name, N, K), weight)
    addresses = [tensor.data_ptr() for tensor in (*layer.buffers(), layer.bias)]
    torch.nn.Sequential(layer).load_state_dict({f"0.{key}": tensor for key, tensor in state.items()})
    assert addresses == [tensor.data_ptr() for tensor in (*layer.buffers(), layer.bias)]
    x = inputs(device, 3)
    assert_product(layer(x), x, weight.to(device), source.bias.to(device), weight_roundings=2)
    assert torch.equal(Linear.from_quantized(state, name, device=device)(x), layer(x))


def test_loading_into_an_empty_layer(device):
    source, weight = make_layer(device, "int3-g64-zp")
    empty = copy.deepcopy(source).to("meta")
    assert empty(torch.empty(3, K, device="meta").half()).shape == (3, N)
    assigned, allocated = copy.deepcopy(empty), empty.to_empty(device=device)
    assigned.load_state_dict(source.state_dict(), assign=True)
    allocated.load_state_dict(source.state_dict())
    for layer in (assigned, allocated):
        assert_layer(layer, inputs(device, 3), weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(g_idx=torch.arange(K) % 8), "these tensors need LayerConfig"),
        (dict(weight_scale_2=torch.ones(1)), "these tensors need LayerConfig"),
        (dict(zero_point=None), "lacks 'zero_point'"),
        (dict(weight_scale=torch.ones(N, 4)), "weight_scale must have shape"),
        (dict(bias=torch.ones(3)), "bias must have shape"),
        (dict(bias=None), 'Missing key.*"bias"'),
        (dict(lora=torch.ones(1)), 'Unexpected key.*"lora"'),
        (dict(weight=None, weight_scale=None, zero_point=None, bias=None), "Missing key.*weight_scale"),
    ],
)
def test_a_refused_load_changes_nothing(device, change, message):
    layer = make_layer(device)[0]
    before = copy.deepcopy(layer.state_dict())
    state = make_layer(device, seed=1)[0].state_dict() | change
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({key: tensor for key, tensor in state.items() if tensor is not None})
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_the_functions_need_no_module(device):
    (layer, weight), x = make_layer(device), inputs(device, 3)
    config, packed = transform.repack(layer.state_dict(), "int4-g32-zp", N, K, torch.float16)
    assert_product(humming.forward.linear(config, x, **packed), x, weight, layer.bias)
