"""`MLP`, the fused call of `Linear`, and the joining of layers. tests/kernels/test_fused.py covers the kernels."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from humming import MLP, Activation, Linear, MoE, MoEConfig, QuantConfig
from humming._join import join_linears, mlp_from_linears
from humming.planner import Plan
from tests.modules.test_activation import FUNCTIONS
from tests.support.fused_reference import EPS, IDENTITY, assert_mlp, dense_tensors, random_mlp, random_product
from tests.support.moe_reference import assert_estimate
from tests.support.reference import (
    DTYPES,
    INPUT_DTYPES,
    assert_output,
    assert_weight,
    bfloat16_if_any,
    configs,
    random_layer,
)

F16 = torch.float16
FORMATS = ["int4-g128", "int3-g32-zp", "nvfp4", "fp8-tensor", "fp8-block-afp8-ag128", "int8-aint8-astatic-azp"]
FORMATS += ["nvfp4-anvfp4", "mxfp4-amxfp4"]


def fused_arguments(product, m, outputs=None):
    x, norm_weight = product.inputs(m, norm=True)
    return x, {"norm_weight": norm_weight, "norm_eps": EPS, "residual": (outputs or product).residual(m)}


def check_call(module, layer, m=5, plan=0):
    x, keywords = fused_arguments(layer.w13, m, layer.w2)
    assert_mlp(module(x, **keywords), layer, x, keywords["norm_weight"], keywords["residual"], plan=plan)


def assert_same_state(first, second):
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert (tensor.dtype, tensor.shape) == (second[name].dtype, second[name].shape), name
        assert torch.equal(*(each.contiguous().view(torch.uint8).cpu() for each in (tensor, second[name]))), name


def random_linear(name, n, k, device, dtype=F16):
    product = random_product(name, n, k, dtype, device)
    return Linear.from_quantized(dense_tensors(product.weights), name, k, dtype), product


# ---- The call ----


@pytest.mark.parametrize("name", ["int4-g32", "int8-aint8-astatic-azp", "fp8-afp8-h16"])
def test_linear_with_a_norm_a_residual_or_both(device, name):
    layer, product = random_linear(name, 70, 96, device)
    (x, factors), addend = product.inputs(6, norm=True), product.residual(6)
    for norm_weight, residual in [(factors, None), (None, addend), (factors, addend)]:
        expected = product.expected(x, norm_weight, residual)
        batched = None if residual is None else residual.view(2, 3, 70).clone()
        y = layer(x.view(2, 3, 96), norm_weight=norm_weight, norm_eps=EPS, residual=batched)
        assert_estimate(y.view(6, 70), expected)
        out = torch.empty_like(y) if batched is None else batched
        assert layer(x.view(2, 3, 96), out, norm_weight=norm_weight, norm_eps=EPS, residual=batched) is out
        assert_estimate(out.view(6, 70), expected)


def test_the_default_epsilon_and_float32_parameters(device):
    layer, product = random_linear("int4-g32", 64, 96, device)
    x, norm_weight = product.inputs(3, norm=True)
    x = torch.randn_like(x) * 1e-3  # whose mean square is the default epsilon
    layer.bias.data = layer.bias.data.float()
    assert_estimate(layer(x, norm_weight=norm_weight.float()), product.expected(x, norm_weight, eps=1e-6))


def test_quantized_inputs(device):
    linear, product = random_linear("int8-aint8", 64, 96, device)
    x, residual = product.inputs(5)[0], product.residual(5)
    codes, scales = linear.quantize_input(x)
    assert_estimate(linear(codes, None, scales, residual=residual), product.expected(x, residual=residual))
    layer = random_mlp("int8-aint8", 96, 40, F16, device)
    assert_mlp(layer.module(codes, input_scale=scales), layer, x)


@settings(max_examples=30)
@given(
    config=configs() | configs(INPUT_DTYPES, [None, None, 16]),
    function=st.sampled_from(FUNCTIONS),
    sizes=st.tuples(st.integers(1, 150), st.integers(1, 150), st.integers(1, 9)),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_format_and_function(device, config, function, sizes, flags):
    hidden, intermediate = (size + -size % (config.hadamard_block_size or 1) for size in sizes[:2])
    bias, act_order, is_wide = flags
    act_order = act_order and bool(config.group_size) and not config.activation_group_size
    dtype = bfloat16_if_any(device) if is_wide else F16
    layer = random_mlp(MoEConfig(config, activation=function), hidden, intermediate, dtype, device, 0, bias, act_order)
    mlp = layer.module
    assert (mlp.hidden_size, mlp.intermediate_size, mlp.dtype, mlp.activation) == (
        hidden,
        intermediate,
        dtype,
        function,
    )
    for actual, product in zip(mlp.dequantize(), layer[1:], strict=True):
        assert_weight(actual, product.weights.values[0])
    check_call(mlp, layer, sizes[2])
    again = MLP.from_quantized(mlp.state_dict(), mlp.config, dtype=dtype)
    assert_same_state(again.state_dict(), mlp.state_dict())
    check_call(again, layer, sizes[2])


@pytest.mark.parametrize("m", [0, 1, 70])
@pytest.mark.parametrize("name", FORMATS)
def test_an_mlp_updates_its_input_in_place(device, name, m):
    layer = random_mlp(name, 256, 200, F16, device, bias=True)
    x, norm_weight = layer.w13.inputs(m, norm=True)
    y = x.clone()
    assert layer.module(y, norm_weight=norm_weight, norm_eps=EPS, residual=y, out=y) is y
    assert_mlp(y, layer, x, norm_weight, x)


def test_the_switches_and_the_plan_reach_both_products(device, monkeypatch):
    layer = random_mlp("fp8-afp8", 256, 128, F16, device)
    mlp, plans = layer.module, []
    operator = torch.ops.humming.fused_gemm.no_grad
    monkeypatch.setattr(
        "humming._functional.fused.fused_gemm_no_grad", lambda *given: plans.append(given[7]) or operator(*given)
    )
    forced = Plan(family="mma.sync")
    for name, value, plan in [
        ("batch_invariant", True, Plan(batch_invariant=True)),
        ("fast_accumulation", True, Plan(fast_accumulation=True)),
        ("plan", forced.code, forced),
    ]:
        setattr(mlp, name, value)
        check_call(mlp, layer, plan=plan.code)
        assert plans[-2:] == [plan.code] * 2 and f"{name}={value}" in repr(mlp)
        setattr(mlp, name, type(value)())
    mlp.batch_invariant = True
    with pytest.raises(ValueError, match="cannot both be set"):
        mlp.fast_accumulation = True
    mixed = random_mlp(MoEConfig("fp8-afp8", "int8-aint8-atensor"), 64, 64, F16, device).module
    for name in ("batch_invariant", "fast_accumulation"):
        with pytest.raises(ValueError, match=f"{name}=True with int8-aint8-atensor"):
            setattr(mixed, name, True)


def both_layers(device, name="int4-g32"):
    layer = random_mlp(name, 96, 64, F16, device, bias=True)
    return layer.w13, layer.w2, (random_linear(name, 96, 96, device)[0], layer.module)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_calls(device, backend):
    if (device, backend) == ("cpu", "inductor"):
        pytest.skip("its C++ takes too long to compile")
    first, second, (linear, mlp) = both_layers(device)

    def block(x, norm_weight, h):
        y = linear(x, norm_weight=norm_weight, norm_eps=EPS, residual=h)
        linear(y, residual=h, out=h)
        mlp(h, norm_weight=norm_weight, residual=h, out=h)
        return mlp(y, residual=h)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend=backend, dynamic=True)
    for m in (3, 5):
        (x, norm_weight), h = first.inputs(m, norm=True), second.residual(m)
        norm_weight, expected_h = norm_weight / 8, h.clone()
        expected = block(x, norm_weight, expected_h)
        assert expected.isfinite().all()
        assert torch.equal(compiled(x, norm_weight, h), expected) and torch.equal(h, expected_h)


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("name", ["int4-g32", "int8-aint8"])
def test_cuda_graphs(gpu, name, m):
    first, _, (linear, mlp) = both_layers(gpu, name)
    x, norm_weight = first.inputs(m, norm=True)
    norm_weight /= 8

    def block(h, between):
        for _ in range(8):
            y = linear(h, norm_weight=norm_weight)
            between()
            linear(y, residual=h, out=h)
            between()
            mlp(h, norm_weight=norm_weight, residual=h, out=h)
            between()
        return h

    expected, h, graph = block(x.clone(), torch.cuda.synchronize), x.clone(), torch.cuda.CUDAGraph()
    assert expected.isfinite().all()
    with torch.cuda.graph(graph):
        block(h, lambda: None)
    for _ in range(10):
        h.copy_(x)
        graph.replay()
        assert torch.equal(h, expected)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"norm_weight": [1.0]}, TypeError, "norm_weight must be None or a torch.float16 tensor, got list"),
        ({"residual": 1.0}, TypeError, "residual must be None or a torch.float16 tensor, got float"),
        ({"out": "x"}, TypeError, "out must be None or a torch.float16 tensor, got str"),
        ({"norm_eps": None}, TypeError, "norm_eps must be a number, got None"),
        ({"norm_eps": -1}, ValueError, "norm_eps must be 0 or more"),
        ({"x": None}, TypeError, "x must be a torch.float16 tensor"),
    ],
)
def test_a_call_refuses_by_name(keywords, error, message):
    first, second, modules = both_layers("cpu")
    x, usual = fused_arguments(first, 2, second)
    for module in modules:
        with pytest.raises(error, match=message):
            module(**{"x": x, **usual, **keywords})


# ---- Making, saving and moving ----


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_from_float_rounds_each_projection_as_a_linear_does(device, name, interleaved):
    """Gate and up are of different sizes, so that a scale which they shared would show."""
    weights = [(size * torch.randn(72, 72, device=device)).half() for size in (0.1, 3, 1)]
    biases = torch.randn(3, 72, device=device).half()
    static = {"input_scale": 0.1, "input_zero_point": 3} if "static" in name else {}
    w13, bias = (torch.stack(list(pair[:2]), int(interleaved)).flatten(0, 1) for pair in (weights, biases))
    pairs = {key: (value, value) for key, value in static.items()}
    mlp = MLP.from_float(
        w13, weights[2], name, "gelu", w13_bias=bias, w2_bias=biases[2], interleaved=interleaved, **pairs
    )
    layers = [Linear.from_float(weight, name, bias, **static) for weight, bias in zip(weights, biases, strict=True)]
    assert torch.equal(torch.cat(mlp.dequantize()), torch.cat([layer.dequantize() for layer in layers]))
    assert torch.equal(torch.cat([mlp.w13.bias, mlp.w2.bias]), biases.flatten())
    x = torch.randn(3, 72, device=device).half()
    assert torch.equal(mlp(x), mlp_from_linears(*layers, "gelu")(x))


def test_from_float_without_a_gate(device):
    up, down = torch.randn(40, 64, device=device), torch.randn(64, 40, device=device)
    mlp = MLP.from_float(up, down, MoEConfig("int4-g32", "int8", "relu2_no_mul"), dtype=F16)
    assert mlp.activation == Activation("relu2", gated=False) and mlp.w2.bias is None
    for actual, weight, name in zip(mlp.dequantize(), (up, down), ("int4-g32", "int8"), strict=True):
        assert torch.equal(actual, Linear.from_float(weight, name, dtype=F16).dequantize())


def test_interleaved_standard_tensors(device):
    layer = random_mlp("int4-g32", 64, 40, F16, device, bias=True)
    order = torch.arange(80, device=device).view(2, 40).T.flatten()
    tensors = {name: tensor[order] if name.startswith("w13") else tensor for name, tensor in layer.tensors.items()}
    check_call(MLP.from_quantized(tensors, "int4-g32", interleaved=True), layer)


def test_an_mlp_has_the_tensors_of_one_expert():
    mlp = random_mlp("nvfp4", 64, 48, F16, "cpu", bias=True).module
    moe = MoE.from_quantized({name: tensor[None] for name, tensor in mlp.state_dict().items()}, mlp.config)
    assert_same_state({name: tensor[0] for name, tensor in moe.state_dict().items()}, mlp.state_dict())


@pytest.mark.parametrize("name", [*FORMATS, "act-order"])
def test_loading_copying_and_pickling(device, name):
    name, act_order = ("int4-g32", True) if name == "act-order" else (name, False)
    old, new = (random_mlp(name, 128, 96, F16, device, seed, True, act_order) for seed in (0, 1))
    mlp, address = old.module, old.module.w13.weight.data_ptr()
    for other in (copy.deepcopy(mlp), pickle.loads(pickle.dumps(mlp))):
        check_call(other, old)
    mlp.load_state_dict(new.module.state_dict())
    assert mlp.w13.weight.data_ptr() == address
    check_call(mlp, new)
    empty = copy.deepcopy(mlp).to("meta")
    empty.load_state_dict(mlp.state_dict(), assign=True)
    check_call(empty, new)
    assert not any(parameter.requires_grad for parameter in empty.parameters())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("key", ["w13.weight", "w13.bias", "w2.weight", "w2.weight_scale", "w2.bias"])
def test_a_failed_load_changes_nothing(key, assign):
    mlp, other = (random_mlp("int4-g32", 64, 96, F16, "cpu", seed, bias=True).module for seed in (0, 1))
    before, state = copy.deepcopy(mlp.state_dict()), other.state_dict()
    for broken in (state | {key: state[key][2:]}, {name: tensor for name, tensor in state.items() if name != key}):
        with pytest.raises(RuntimeError, match=key.partition(".")[0]):
            mlp.load_state_dict(broken, assign=assign)
        assert_same_state(mlp.state_dict(), before)


@pytest.mark.parametrize("dtype", DTYPES)
def test_moving_and_casting(device, dtype):
    """Scales that are powers of two, and biases of few bits, are the same in both types."""
    layer = random_mlp("mxfp4", 64, 96, dtype, device, bias=True)
    other = F16 if dtype == torch.bfloat16 else torch.bfloat16
    mlp = MLP.from_quantized(layer.tensors, "mxfp4", dtype=dtype, device="cpu")
    biases = [bias.data.clone() for bias in mlp.parameters()]
    assert mlp.to(other).dtype == other and mlp.float().dtype == other
    mlp.to(dtype).to(device)
    for bias, original in zip(mlp.parameters(), biases, strict=True):
        assert torch.equal(bias.cpu(), original.to(other).to(dtype))
        bias.data.copy_(original)
    check_call(mlp, layer)


def test_construction_refuses_by_name():
    w13, w2 = torch.randn(64, 48), torch.randn(48, 32)
    state = MLP.from_float(w13, w2, "int4-g16").state_dict()
    for message, make in {
        r"\[2I, H\] and \[H, I\] for a gated activation, got \[32, 48\]": lambda: MLP.from_float(w13[:32], w2, "int4"),
        "for an ungated activation": lambda: MLP.from_float(w13, w2, "int4", "silu_no_mul"),
        "w13: interleaved=True needs": lambda: MLP.from_float(w13[:32], w2, "int4", "silu_no_mul", interleaved=True),
        "w13: bias must have shape": lambda: MLP.from_float(w13, w2, "int4", w13_bias=w13[0]),
        "w2: tensors lacks 'input_scale'": lambda: MLP.from_float(w13, w2, "int8-aint8-astatic", input_scale=(1, None)),
        "no router": lambda: MLP.from_float(w13, w2, MoEConfig("int4", weight_on_input=True)),
        "unknown key 'weight'": lambda: MLP.from_quantized(state | {"weight": w2}, "int4-g16"),
        r"w13: weight must have shape \[64, 5\]": lambda: MLP.from_quantized(state, "int3-g16"),
        r"must be \[rows, words\]": lambda: MLP.from_quantized({n: t[None] for n, t in state.items()}, "int4-g16"),
    }.items():
        with pytest.raises(ValueError, match=message):
            make()
    with pytest.raises(TypeError, match=r"see MLP\.from_float"):
        MLP(w13, w2)


# ---- Joining ----


def all_biases(layers):
    zeros = [layer.weight.new_zeros(layer.out_features, dtype=F16) for layer in layers]
    return torch.cat([zero if layer.bias is None else layer.bias for layer, zero in zip(layers, zeros, strict=True)])


def alike_layers(config, sizes, k, device, biases, act_order=False):
    """Layers that share their column order and static scales, and their float64 weights."""
    g_idx = torch.randperm(k) // config.group_size if act_order else None
    pairs = [
        random_layer(config, n, k, F16, device, seed, bias, g_idx)
        for seed, (n, bias) in enumerate(zip(sizes, biases, strict=True))
    ]
    for layer, _ in pairs:
        layer.input_scale, layer.input_zero_point = pairs[0][0].input_scale, pairs[0][0].input_zero_point
    return zip(*pairs, strict=True)


@given(
    config=configs() | configs(INPUT_DTYPES),
    sizes=st.lists(st.integers(1, 70) | st.sampled_from([3, 128]), min_size=3, max_size=3),
    biases=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    act_order=st.booleans(),
)
def test_joined_layers_keep_every_weight(device, config, sizes, biases, act_order):
    act_order = act_order and bool(config.group_size) and not config.activation_group_size
    layers, weights = alike_layers(config, sizes, 100, device, biases, act_order)
    joined = join_linears(layers)
    assert torch.equal(joined.dequantize(), torch.cat([layer.dequantize() for layer in layers]))
    assert (joined.bias is not None) == any(biases)
    assert joined.bias is None or torch.equal(joined.bias, all_biases(layers))
    x = torch.randn(3, 100, device=device).half()
    assert_output(joined(x), joined, x, torch.cat(weights))

    (gate, up), _ = alike_layers(config, sizes[:1] * 2, 100, device, biases[:2], act_order)
    down = random_layer(config, 100, sizes[0], F16, device, bias=biases[2])[0]
    both = random_layer(config, 2 * sizes[0], 100, F16, device, bias=biases[0])[0]
    for first, second in [(gate, up), (both, None), (gate, None)]:
        mlp = mlp_from_linears(first, second, down, IDENTITY if (first, second) == (gate, None) else "silu")
        parts = [layer for layer in (first, second) if layer is not None]
        assert torch.equal(mlp.dequantize()[0], torch.cat([layer.dequantize() for layer in parts]))
        assert torch.equal(mlp.dequantize()[1], down.dequantize())
        assert torch.equal(mlp.w13.bias, all_biases(parts)) if mlp.w13.bias is not None else not all_biases(parts).any()


def test_joining_keeps_whole_blocks_and_settings():
    layers, _ = alike_layers(QuantConfig.parse("fp8-block-afp8"), [256, 128, 70], 128, "cpu", [False] * 3)
    for layer in layers:
        layer.batch_invariant = layer.may_fall_back = True
    joined = join_linears(layers)
    assert joined.config == layers[0].config and joined.batch_invariant and joined.may_fall_back
    assert mlp_from_linears(layers[0], None, layers[1], "silu").batch_invariant


def test_layers_that_cannot_be_joined():
    def layer(name="int4-g32", n=64, k=64, dtype=F16, **keywords):
        return random_layer(name, n, k, dtype, "cpu", **keywords)[0]

    invariant = layer()
    invariant.batch_invariant = True
    for message, pair in {
        "different formats.*int4-g32, int4-g64": (layer(), layer("int4-g64")),
        "different in_features.*64, 96": (layer(), layer(k=96)),
        "different dtype": (layer(), layer(dtype=torch.bfloat16)),
        "different batch_invariant": (layer(), invariant),
        "different devices": (layer(), layer().to("meta")),
        "different column orders": (layer(), layer(g_idx=torch.randperm(64) // 32)),
        "column orders": tuple(layer(g_idx=torch.randperm(64) // 32) for _ in range(2)),
        "different static scales": tuple(layer("int8-aint8-astatic", seed=seed) for seed in (0, 1)),
    }.items():
        for join in (join_linears, lambda pair: mlp_from_linears(*pair, layer(), "silu")):
            with pytest.raises(ValueError, match=message):
                join(pair)
    with pytest.raises(ValueError, match="as many rows, got 64 and 32"):
        mlp_from_linears(layer(), layer(n=32), layer(), "silu")
    with pytest.raises(ValueError, match="up must be None"):
        mlp_from_linears(layer(), layer(), layer(), "silu_no_mul")
    with pytest.raises(TypeError, match=r"only humming\.Linear"):
        join_linears([layer(), torch.nn.Linear(64, 64)])
