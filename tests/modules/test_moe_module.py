"""The MoE module: making, calling, moving, saving and loading it, and its errors."""

import copy
import math
import pickle

import pytest
import torch

import humming
from humming import Activation, Linear, MoE, MoEConfig, experts
from humming.quantize import dequantize, quantize
from tests.support.moe_reference import (
    assert_estimate,
    assert_moe,
    expected_moe,
    from_stream,
    random_moe,
    random_routing,
    random_weights,
    read_back,
)
from tests.support.reference import assert_weight, skip_if_unsupported, to_stream

E, H, INNER = 4, 128, 96
NAMES = ["int4-g32", "int3-g32-zp", "int8-tensor", "int5-b32x32-fzp", "nvfp4", "fp8-block", "int4-scale2:channel"]
NAMES += ["mxfp4-afp8", "int8-aint8-astatic-azp"]


def make(device, name="int4-g32", seed=0, **options):
    return random_moe(name, E, H, INNER, torch.float16, device, seed, bias=True, **options)


def inputs(layer, tokens=16):
    x = layer.inputs(tokens)
    return x, *random_routing(tokens, E, 2, x.device)


def floats(device, count=E):
    return (torch.randn(count, *shape, device=device).half() / 8 for shape in ((2 * INNER, H), (H, INNER)))


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(actual[name].double(), tensor.double()), name


def assert_same_layer(actual, expected):
    assert actual.config == expected.config
    assert_same_tensors(dict(actual.named_buffers()), dict(expected.named_buffers()))


def in_turn(rows):
    return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


@pytest.fixture
def small_chunks(monkeypatch):
    """Three experts of w13 at a time, so that the last chunk is shorter."""
    monkeypatch.setattr(experts, "_CHUNK_WEIGHTS", 3 * 2 * INNER * H)


# ---- Making one ----


@pytest.mark.parametrize("name", [*NAMES[:-1], "int1-g32", "int4-g32-h32"])
def test_from_float_rounds_each_projection_as_linear_does(device, small_chunks, name):
    skip_if_unsupported(torch.float16, device, name)
    (w13, w2), bias = floats(device, 7), torch.randn(7, 2 * INNER)
    w13[:, INNER:] *= 3
    moe = MoE.from_float(w13, w2, name, w13_bias=bias)
    assert (moe.num_experts, moe.hidden_size, moe.intermediate_size, moe.dtype) == (7, H, INNER, torch.float16)
    read13, read2 = moe.dequantize()
    for source, actual in ((w13[:, :INNER], read13[:, :INNER]), (w13[:, INNER:], read13[:, INNER:]), (w2, read2)):
        expected = torch.stack([Linear.from_float(weight, name).dequantize() for weight in source])
        # A GPU's sums depend on the size of the call, so the search may break a rare tie the other way.
        assert (actual != expected).float().mean() <= (0.01 if device == "cuda" else 0)
    assert torch.equal(moe.state_dict()["w13.bias"], bias.half().to(device))
    same = MoE.from_float(in_turn(w13), w2, name, w13_bias=in_turn(bias), interleaved=True)
    assert_same_layer(same, moe)


@pytest.mark.parametrize("name", ["int3-g32-zp", "nvfp4", "mxfp4", "int8-tensor"])
def test_interleaved_rows(device, name):
    layer = make(device, name)
    tensors = layer.tensors
    for key, tensor in layer.w13.tensors.items():
        if key == "zero_point":
            zeros = in_turn(from_stream(tensor.mT.flatten(0, 1), 3, 2 * INNER))
            tensors["w13." + key] = to_stream(zeros, 3).unflatten(0, (E, -1)).mT
        elif tensor.shape[1] == 2 * INNER:
            tensors["w13." + key] = in_turn(tensor)
    assert_same_layer(MoE.from_quantized(tensors, name, interleaved=True), layer.module)


def test_blocks_over_interleaved_rows_become_groups(device):
    whole = random_weights("fp8-block", E, 2 * INNER, H, torch.float16, device)
    tensors = make(device, "fp8-block").tensors | {f"w13.{key}": value for key, value in whole.tensors.items()}
    moe = MoE.from_quantized(tensors, "fp8-block", interleaved=True)
    assert_weight(in_turn(moe.dequantize()[0]), whole.values)
    assert (str(moe.config.w13), str(moe.config.w2)) == ("float8e4m3-g128", "fp8-block")
    assert_same_layer(MoE.from_quantized(moe.state_dict(), moe.config), moe)


@pytest.mark.parametrize("shape", [(E,), (E, 1), (E, 2), (E, 2, 1), (E, 2 * INNER)])
def test_second_scales_per_expert_per_half_and_per_row(device, shape):
    tensors = make(device, "nvfp4").tensors
    plain = MoE.from_quantized(tensors | {"w13.weight_scale_2": torch.ones(E)}, "nvfp4").dequantize()[0]
    second = torch.tensor([0.001, 0.0021, 0.0007])[torch.arange(math.prod(shape)) % 3].view(shape).to(device)
    moe = MoE.from_quantized(tensors | {"w13.weight_scale_2": second}, "nvfp4")
    by_row = second.view(E, -1).repeat_interleave(2 * INNER * E // second.numel(), 1)
    assert_weight(moe.dequantize()[0], plain.double() * by_row.double()[:, :, None])


@pytest.mark.parametrize("chunk", [slice(0, 3), slice(6, 7)])
def test_what_one_expert_needs_is_chosen_for_all(device, small_chunks, chunk):
    w13, w2 = floats(device, 7)
    w13[chunk] *= 2**-12  # float16 scales would be subnormal
    moe = MoE.from_float(w13, w2, "int4-g32")
    assert moe.w13.layer_config.scale_dtype == humming.dtypes.float32
    assert ((moe.dequantize()[0] - w13).norm(dim=(1, 2)) < 0.12 * w13.float().norm(dim=(1, 2))).all()

    layer = random_moe("mxfp4-afp8", 7, H, INNER, torch.float16, device)
    assert layer.module.w13.layer_config.folded
    layer.w13.tensors["weight_scale"][chunk, 5, 0] -= 20
    layer.w13.values[chunk, 5, :32] *= 2**-20
    moe = MoE.from_quantized(layer.tensors, "mxfp4-afp8", dtype=torch.float16)
    assert not moe.w13.layer_config.folded and moe.w2.layer_config.folded
    assert_weight(moe.dequantize()[0], layer.w13.values)
    assert_moe(layer._replace(module=moe), layer.inputs(30), *random_routing(30, 7, 2, device))


def test_one_group_index_for_all_experts(device):
    layer = make(device)
    assert_same_layer(
        MoE.from_quantized(layer.tensors | {"w2.g_idx": torch.arange(INNER) // 32}, "int4-g32"), layer.module
    )
    g_idx = torch.arange(INNER).repeat(E, 1) // 32
    g_idx[1] = g_idx[1].flip(0)  # the others stay in order
    tensors = layer.w2.tensors | {"g_idx": g_idx}
    actual = MoE.from_quantized(layer.tensors | {"w2.g_idx": g_idx}, "int4-g32").dequantize()[1]
    for expert in range(E):
        expected = dequantize({name: tensor[expert] for name, tensor in tensors.items()}, "int4-g32", H, INNER)
        assert_weight(actual[expert], expected.double())


def test_activation_types_are_chosen_as_for_linear(device, monkeypatch):
    tensors, config = make(device, "int8-aint8-astatic").tensors, "int8-aint8-astatic"
    assert str(MoE.from_quantized(tensors, config, activation="auto").config.w2) == config
    plain = MoE.from_quantized(tensors, config, activation=None)
    assert str(plain.config.w13) == "int8" and "w2.input_scale" not in plain.state_dict()
    assert str(MoE.from_quantized(plain.state_dict(), "int8", activation="int8").config.w13) == "int8-aint8"

    layer = make("cpu", "fp8-afp8")
    auto = MoE.from_quantized(layer.tensors, "fp8-afp8", activation="auto")
    monkeypatch.setattr("humming._functional.packing.can_run", lambda config, device: config.activation is None)
    assert auto.to(device).config == MoEConfig("fp8")
    assert_moe(read_back(auto), *(tensor.to(device) for tensor in inputs(layer)))
    with pytest.raises(ValueError, match="needs compute capability 8.9"):
        layer.module.to(device)


def test_parts_of_a_weight_get_their_own_scales():
    weight = torch.randn(3, 8, 32) * torch.tensor([1, 10, 100.0])[:, None, None]
    for name in ("nvfp4", "int8-tensor"):
        stacked, apart = quantize(weight.flatten(0, 1), name, parts=3), [quantize(part, name) for part in weight]
        assert_same_tensors(stacked, {key: torch.cat([part[key] for part in apart]) for key in stacked})
    with pytest.raises(ValueError, match="parts must divide the 8 rows of weight, got 3"):
        quantize(weight[0], "nvfp4", parts=3)


# ---- Calling it ----


def test_any_strides_leading_dimensions_and_types(device):
    layer = make(device)
    x, weights, ids = inputs(layer, 12)
    weights = weights.half().float()
    expected = expected_moe(layer, x, weights, ids)
    wider = torch.cat([x, x], 1)[:, :H]
    unaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for view in (wider, unaligned, x.T.contiguous().T):
        assert_estimate(layer.module(view, weights.half(), ids.long()), expected)
    strided = [torch.stack([tensor, tensor], -1)[..., 0] for tensor in (weights.double(), ids)]
    assert_estimate(layer.module(x, *strided), expected)
    y = layer.module(*(tensor.view(3, 4, -1) for tensor in (x, weights, ids)))
    assert y.shape == (3, 4, H)
    assert_estimate(y.view(12, H), expected)


def test_out_receives_the_result_and_nothing_else_is_written(device):
    layer = make(device)
    arguments = inputs(layer)
    band, expected = torch.full((20, H + 7), 77.0, device=device).half(), expected_moe(layer, *arguments)
    for out in (band[2:-2, 3:-4], torch.empty(H, 16, device=device).half().T):
        assert layer.module(*arguments, out=out) is out
        assert_estimate(out, expected)
        out.fill_(77)
    assert (band == 77).all()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_once_for_any_number_of_tokens(device, backend):
    layer = make(device, MoEConfig("int4-g32", "int8-aint8-astatic", "swigluoai"))
    torch.compiler.reset()
    compiled = torch.compile(layer.module, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (1, 7, 300):  # torch always gives a size of 1 its own graph
        arguments = inputs(layer, tokens)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 300 else "default"):
            assert_estimate(compiled(*arguments), expected_moe(layer, *arguments))


def test_compiles_with_out_and_a_map(device):
    layer = make(device)
    arguments = (*inputs(layer), torch.tensor([2, -1, 0, 1], device=device))
    torch.compiler.reset()
    out = torch.zeros_like(arguments[0])
    torch.compile(layer.module, fullgraph=True, backend="aot_eager")(*arguments, out=out)
    assert_estimate(out, expected_moe(layer, *arguments))


def operator_arguments(layer):
    w13, w2 = layer.module.w13, layer.module.w2
    packed = (w13.weight, w13.weight_scale, w13.bias, w2.weight, w2.weight_scale, w2.bias)
    return [*inputs(layer), None, *packed, w13.layer_config.format_code, w2.layer_config.format_code, H, INNER]


def test_the_operators_agree_with_their_fake_kernels(device):
    layer = make(device)
    arguments = operator_arguments(layer)
    assert_estimate(torch.ops.humming.fused_moe(*arguments), expected_moe(layer, *arguments[:3]))
    torch.library.opcheck(torch.ops.humming.fused_moe.default, arguments)
    torch.library.opcheck(torch.ops.humming.fused_moe_out.default, [torch.empty_like(arguments[0]), *arguments])


@pytest.mark.parametrize("which", [0, 1])
def test_out_never_drops_a_gradient(device, which):
    layer = make(device)
    arguments = inputs(layer)
    arguments[which].requires_grad_()
    y = layer.module(*arguments)
    with pytest.raises(RuntimeError, match="fused_moe_out records no gradient"):
        layer.module(*arguments, out=torch.empty_like(y))
    with torch.no_grad():
        assert torch.equal(layer.module(*arguments, out=torch.empty_like(y)), y)


@pytest.mark.parametrize("tokens", [0, 1, 16, 300])
@pytest.mark.parametrize("name", ["int4-g32", "int8-aint8-atensor"])
def test_a_graph_sees_new_inputs_routing_and_weights(gpu, name, tokens):
    moe, graph = make(gpu, name).module, torch.cuda.CUDAGraph()
    arguments = inputs(make(gpu, name), tokens)
    with torch.cuda.graph(graph):
        y = moe(*arguments)
    for seed, kind in enumerate(("uniform", "one_expert", "mostly_absent")):
        source = make(gpu, name, seed)
        moe.load_state_dict(source.module.state_dict())
        for tensor, new in zip(
            arguments, (source.inputs(tokens), *random_routing(tokens, E, 2, gpu, kind)), strict=True
        ):
            tensor.copy_(new)
        graph.replay()
        assert torch.equal(y, source.module(*arguments))
        assert_estimate(y, expected_moe(source, *arguments))


# ---- Moving, saving and loading ----


@pytest.mark.parametrize("name", NAMES)
def test_state_dict_has_the_standard_tensors(device, small_chunks, name):
    layer = make(device, name)
    state, source = layer.module.state_dict(), layer.tensors
    if "tensor" in name:
        source |= {key: source[key].flatten(1) for key in ("w13.weight_scale", "w2.weight_scale")}
    assert {key: value.shape for key, value in state.items()} == {key: value.shape for key, value in source.items()}
    if name != "nvfp4":  # whose negative scales come back as magnitudes
        assert_same_tensors(state, source)
    assert layer.module.config == MoEConfig(name)
    assert_same_layer(MoE.from_quantized(state, layer.module.config), layer.module)


@pytest.mark.parametrize(("name", "act_order"), [*((name, False) for name in NAMES), ("int4-g32-zp", "uneven")])
def test_copies_and_moves_keep_every_bit(device, name, act_order):
    moe = make(device, MoEConfig(name, None, "swigluoai", True), act_order=act_order).module
    for same in (copy.deepcopy(moe), pickle.loads(pickle.dumps(moe)), copy.deepcopy(moe).cpu().float().to(device)):
        assert same.w13.weight.data_ptr() != moe.w13.weight.data_ptr()
        assert_same_layer(same, moe)


@pytest.mark.parametrize(
    ("name", "act_order"), [("nvfp4", False), ("int8-aint8-astatic-azp", False), ("int4-g32", True)]
)
def test_loading_in_place(device, name, act_order):
    moe, source = (make(device, name, seed, act_order=act_order) for seed in (0, 1))
    addresses = [tensor.data_ptr() for tensor in moe.module.buffers()]
    moe.module.load_state_dict({key: value.cpu() for key, value in source.module.state_dict().items()})
    assert [tensor.data_ptr() for tensor in moe.module.buffers()] == addresses
    assert_moe(source._replace(module=moe.module), *inputs(source))


def test_loading_what_does_not_fit_is_an_error(device):
    moe = make(device).module
    state, other = moe.state_dict(), make(device, act_order=True)
    for wrong, message in [
        (other.module.state_dict(), "pass assign=True"),
        ({key: value[:2] for key, value in state.items()}, "must have 4 experts of 192 rows, got 2 of 192"),
        ({key: value for key, value in state.items() if key != "w2.bias"}, "the layer has weight, weight_scale, bias"),
        ({}, 'Missing key.*"w13.weight"'),
    ]:
        with pytest.raises(RuntimeError, match=message):
            moe.load_state_dict(wrong)
        assert_same_tensors(moe.state_dict(), state)
    moe.load_state_dict(other.module.state_dict(), assign=True)
    assert_same_layer(moe, other.module)


def test_casting_repacks(device):
    skip_if_unsupported(torch.bfloat16, device)
    layer = make(device, "nvfp4")
    cast = read_back(layer.module.bfloat16())
    assert cast.module.dtype == cast.module.w13.bias.dtype == torch.bfloat16
    assert_weight(cast.module.dequantize()[0], layer.w13.values)
    assert_moe(cast, *inputs(cast))
    assert "num_experts=4" in repr(cast.module) and "192 x 128, bias=True, format=nvfp4" in repr(cast.module)


# ---- Errors ----


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"function": "tanh"}, "function must be one of identity, silu.* got 'tanh'"),
        ({"limit": 10}, "silu takes no limit, got limit=10; these do: clamped_silu, capped_silu"),
        ({"function": "clamped_silu"}, "limit of clamped_silu must be a number, got None"),
        ({"function": "capped_silu", "limit": math.nan}, "must be positive and finite in float32, got nan"),
        ({"function": "situ", "alpha": 1, "beta": -1}, "beta of situ must be positive"),
        ({"function": "situ", "alpha": 1, "gated": False}, "situ is always gated"),
        ({"gated": "no"}, "gated must be True or False"),
    ],
)
def test_an_unsupported_activation_is_refused(keys, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Activation(**keys)


def test_activations_have_names():
    assert Activation.parse(" GELU_pytorch_tanh") == Activation("gelu_tanh") != Activation.parse("gelu_tanh_no_mul")
    assert repr(Activation.parse("swigluoai")) == "Activation('clamped_silu', limit=7.0, alpha=1.702, beta=1.0)"
    with pytest.raises(ValueError, match="activation must be an Activation or one of .*silu.* got 'mish'"):
        MoE.from_float(*floats("cpu"), "int4", "mish")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w2": torch.zeros(E, H, 95)}, r"\[E, 2I, H\] and \[E, H, I\] .* got \[4, 192, 128\] and \[4, 128, 95\]"),
        ({"activation": "relu2_no_mul"}, r"\[E, I, H\] and \[E, H, I\] for an ungated"),
        ({"w13": torch.zeros(0, 2, 1), "w2": torch.zeros(0, 1, 1)}, "w13: .* 1 to 4096 experts"),
        ({"w13": torch.zeros(4097, 2, 1), "w2": torch.zeros(4097, 1, 1)}, "w13: .* 1 to 4096 experts"),
        (
            {"w2": torch.zeros(E, H, INNER).index_fill(0, torch.tensor(2), math.nan)},
            "w2: expert 2: weight must be finite",
        ),
        ({"w2_bias": torch.zeros(H)}, r"w2: bias must have shape \[4, 128\].* got \[128\]"),
        ({"config": "int8-aint8-astatic"}, "w13: .*lacks 'input_scale'"),
        ({"input_scale": 0.1}, "input_scale must be a pair"),
        ({"w13": None}, "w13 must be a tensor, got NoneType"),
    ],
)
def test_bad_floats_are_named(change, message):
    arguments = dict(zip(("w13", "w2"), floats("cpu"), strict=True)) | {"config": "int4-g32"}
    with pytest.raises((TypeError, ValueError), match=message):
        MoE.from_float(**arguments | change)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("w13.weight", lambda t: t[:, 1:], "w13: weight must have as many gate rows as up rows, got 191"),
        ("w13.weight", lambda t: t[:, :, 1:], r"w13: expert 0: weight must have shape \[192, 16\]"),
        ("w2.weight", lambda t: t[1:], "for the same experts"),
        ("w2.weight_scale", lambda t: t[:, :, 1:], r"w2: weight_scale .* \[4, 128, 3\] \(int4-g32-zp on 128 x 96\)"),
        ("w2.weight_scale", lambda t: None, "w2: tensors lacks 'weight_scale'"),
        ("w2.zero_point", lambda t: None, "lacks 'zero_point'"),
        ("w13.zero_point", lambda t: t[1:], r"w13: zero_point must have shape \[4, 24, 4\]"),
        (
            "w13.weight_scale",
            lambda t: t.index_put_(tuple(torch.tensor([3, 100, 2])), t.new_tensor(math.inf)),
            r"w13: expert 3: weight_scale must be finite .* at \[100, 2\]",
        ),
        ("w2.weight_scale_2", lambda t: torch.ones(E, 2), r"weight_scale_2 must have shape \[4\] or .* got \[4, 2\]"),
        ("w2.g_idx", lambda t: torch.arange(E * INNER).view(E, -1) // 127, "w2: g_idx must be from 0 to 2.* got 3"),
        ("w2.g_idx", lambda t: torch.zeros(E, 5).int(), r"g_idx must have shape \[4, 96\]"),
        ("w2.scales", lambda t: torch.ones(1), "w2: tensors has the unknown key 'scales'"),
        ("w1.weight", lambda t: torch.ones(1), "unknown key 'w1.weight'"),
    ],
)
def test_bad_standard_tensors_are_named(key, change, message):
    tensors = make("cpu", "int4-g32-zp").tensors
    with pytest.raises((TypeError, ValueError), match=message):
        MoE.from_quantized(tensors | {key: change(tensors.get(key))}, "int4-g32-zp")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda t: t.float(), "x must have dtype float16, got float32"),
        ("x", lambda t: t[:, 1:], r"x must have shape \[..., 128\], got \[16, 127\]"),
        ("x", lambda t: None, "must be tensors, got NoneType"),
        ("topk_ids", lambda t: t[1:], r"topk_ids must have shape .* \[16\], got \[15, 2\]"),
        ("topk_ids", lambda t: t[0, 0], r"topk_ids must have shape .* got \[\]"),
        ("topk_ids", lambda t: t[:, :0], "top_k must be at least 1"),
        ("topk_ids", lambda t: t.float(), "topk_ids must have dtype int32 or int64, got float32"),
        ("topk_weights", lambda t: t[:, :1], r"topk_weights must have shape \[16, 2\], got \[16, 1\]"),
        ("topk_weights", lambda t: t.int(), "topk_weights must have dtype float32, .* got int32"),
        ("expert_map", lambda t: t[:0], r"expert_map must be a vector of 1 to .* got shape \[0\]"),
        ("expert_map", lambda t: t.float(), "expert_map must have dtype int32, got float32"),
        ("out", lambda t: t[1:], r"out must have shape \[16, 128\], got \[15, 128\]"),
        ("out", lambda t: t[0, 0], r"out must have rows and columns, got shape \[\]"),
        ("out", lambda t: t.float(), "out must have dtype float16, got float32"),
        ("out", lambda t: t[:1].expand(16, -1), "out must not overlap itself"),
    ],
)
def test_bad_arguments_are_named(device, name, change, message):
    layer = make(device)
    arguments = dict(zip(("x", "topk_weights", "topk_ids"), inputs(layer), strict=True))
    arguments |= {"expert_map": torch.arange(E, device=device).int(), "out": torch.empty_like(arguments["x"])}
    with pytest.raises((TypeError, ValueError), match=message):
        layer.module(**arguments | {name: change(arguments[name])})


@pytest.mark.parametrize(
    ("at", "change", "message"),
    [
        (7, lambda t: t[1:], r"w2 must have shape \[4, 2, 1, 1152\], got \[3, 2, 1, 1152\]"),
        (8, lambda t: t[:, :-4], r"w2_scale must have shape \[4, 512\]"),
        (4, lambda t: t.flip(0).transpose(0, 1).contiguous().transpose(0, 1), "w13 must be contiguous"),
        (11, lambda code: code | 128, "must have the same 16-bit type"),
        (13, lambda size: 2 * size, r"w13 must have shape \[4, 6, 1, 1152\]"),
        (13, lambda size: 2**62, "intermediate from 1 to 8388608"),
        (14, lambda _: 8, "function must be from 0 to 7, got 8"),
        (14, lambda _: 5, "limit of function 5 must be positive"),
    ],
)
def test_bad_arguments_of_the_operator_are_named(device, at, change, message):
    arguments = [*operator_arguments(make(device)), 1]
    arguments[at] = change(arguments[at])
    with pytest.raises(ValueError, match=message):
        torch.ops.humming.fused_moe(*arguments)


def test_overlaps_missing_scales_and_bad_shards_are_errors(device):
    layer = make(device, MoEConfig("int4-g32", "int8-aint8-astatic"))
    x, *routing = inputs(layer)
    with pytest.raises(ValueError, match="out must not overlap x"):
        layer.module(x, *routing, out=x)
    with pytest.raises(ValueError, match=r"w2_input_scale must be a tensor of shape \[1\], got None"):
        torch.ops.humming.fused_moe(*operator_arguments(layer))
    with pytest.raises(ValueError, match="ranks must divide the intermediate size 96.* got 0 of 5"):
        layer.module.shard(0, 5)


def test_mixed_devices_are_an_error(gpu):
    layer = make(gpu)
    arguments = inputs(layer)
    for at, name in enumerate(("x", "topk_weights", "topk_ids")):
        with pytest.raises(ValueError, match=f"{name} must be on the device of w13"):
            layer.module(*(tensor.cpu() if index == at else tensor for index, tensor in enumerate(arguments)))
