"""vLLM's linear layers: create weights, load them, process them, and apply them."""

from unittest import mock

import pytest
import torch

import humming
from humming.hadamard import rotate
from humming.planner import Plan
from humming.quantize import dequantize, quantize
from humming.schema import CheckpointError
from tests.adapters.in_vllm import engine
from tests.adapters.in_vllm.engine import DEVICE, dense_layer, prepared, variable
from tests.adapters.in_vllm.sources import BF16, assert_fixture_weight, fixture, module, under, with_inputs
from tests.support.moe_reference import Estimate, Weights, assert_estimate, multiply
from tests.support.reference import assert_output, assert_weight, assert_within

PREFIX = "model.layers.0.mlp.up_proj"
FLAGS = (None, "humming")


def as_linear(layer):
    """The packed tensors of vLLM's layer, as a layer of ours that can read them back."""
    config = prepared(layer).layer
    packed = {"weight": layer.weight.data, "weight_scale": layer.weight_scale_2.data}
    if config.quant.activation_scale_type == "static":
        packed["input_scale"] = (layer.input_scale_2 if config.quant.fp4_activation else layer.input_scale).data
    if layer.bias is not None:
        packed["bias"] = layer.bias.data
    return humming.Linear(config, packed)


def check(layer, weight=None, x=None):
    """Compares the layer's output with float64. Without a `weight`, it is the one read back."""
    ours = as_linear(layer)
    weight = ours.dequantize().double() if weight is None else weight.to(DEVICE)
    assert_weight(ours.dequantize(), weight)
    x = torch.randn(2, 9, ours.in_features, device=DEVICE).to(ours.dtype) if x is None else x
    y = layer(x)
    assert_output(y, ours, x, weight)
    return y


def build(name, sizes=(128,), k=256, bias=False, config=None, dtype=BF16, **options):
    configs, modules, weights = zip(*(module(name, n, k, seed) for seed, n in enumerate(sizes)), strict=True)
    for seed, (stored, n) in enumerate(zip(modules, sizes, strict=True) if bias else []):
        stored["bias"] = torch.randn(n, generator=torch.Generator().manual_seed(seed)).to(dtype)
    config = config(configs[0]) if config else configs[0]
    return dense_layer(config, PREFIX, modules, sizes, k, dtype, **options), weights


# What runs with --linear-backend humming, and with --quantization humming. None: vLLM itself has no such route.
FIXTURES = {
    "autoround_w3_g64_asym": (None, "int3-g64-zp"),
    "autoround_w4_g128_asym": (None, "int4-g128-zp"),
    "awq_w4_g128": ("int4-g128-zp",) * 2,
    "awq_w4_g32": ("int4-g32-zp",) * 2,
    "bitnet_autobitlinear": (None, "int2-tensor"),
    "bitnet_bitlinear": (None, "int2-tensor"),
    "ct_2025_w3a16_g128_naive": (None, "int3-g128"),
    "ct_fp8_block": ("fp8-block-afp8-ag128", "fp8-block"),
    "ct_fp8_channel_dynamic": ("fp8-afp8",) * 2,
    "ct_fp8_tensor_static": ("fp8-tensor-afp8", "fp8-tensor-afp8-astatic"),
    "ct_mxfp4": ("mxfp4-afp8",) * 2,
    "ct_mxfp8": ("mxfp8",) * 2,
    "ct_nvfp4": ("nvfp4",) * 2,
    "ct_w2a16_g32_asym": ("int2-g32-zp",) * 2,
    "ct_w3a16_g128_sym": ("int3-g128",) * 2,
    "ct_w4a16_g128_asym": ("int4-g128-zp",) * 2,
    "ct_w4a16_g128_sym": ("int4-g128",) * 2,
    "ct_w4a8_fp8": (None, "int4-g128"),
    "ct_w4a8_int": ("int4-g128",) * 2,
    "ct_w8a16_channel_sym": ("int8",) * 2,
    "ct_w8a8_int_dynamic": ("int8", "int8-aint8"),
    "ct_w8a8_int_static": ("int8", "int8-aint8-astatic"),
    "fp8_block": ("fp8-block-afp8-ag128", "fp8-block"),
    "fp8_block_n192": ("fp8-block-afp8-ag128", "fp8-block"),
    "gptq_v2_w4_g128_asym": (None, "int4-g128-zp"),
    "gptq_w2_g32_sym": (None, "int2-g32"),
    "gptq_w3_g128_asym": (None, "int3-g128-zp"),
    "gptq_w4_g128_sym": ("int4-g128",) * 2,
    "gptq_w4_g32_asym": (None, "int4-g32-zp"),
    "gptq_w4_g32_asym_zero_wrap": (None, "int4-g32-zp"),
    "gptq_w8_channel_sym": ("int8",) * 2,
    "modelopt_fp8": ("fp8-tensor-afp8", "fp8-tensor-afp8-astatic"),
    "modelopt_mxfp8": ("mxfp8",) * 2,
    "modelopt_nvfp4": ("nvfp4",) * 2,
}
MIXED = [("gptq_dynamic", None), ("gptq_dynamic", "humming"), ("ct_mixed_fp8_attn_w4_mlp", None)]


def load_fixture(folder, dtype=BF16, **options):
    config, stored, expected = fixture(folder)
    for prefix, weight in expected.items():
        n, k = weight.shape
        yield dense_layer(config, prefix, [under(prefix, stored)], [n], k, dtype, **options), weight


@pytest.mark.parametrize(
    ("name", "flag", "runs"),
    [(name, flag, runs) for name, both in FIXTURES.items() for flag, runs in zip(FLAGS, both, strict=True) if runs]
    + [(*case, None) for case in MIXED],
)
def test_fixture(fixtures, name, flag, runs):
    for layer, weight in load_fixture(fixtures / name, torch.float16 if "gptq" in name else BF16, flag=flag):
        assert runs is None or as_linear(layer).config == humming.QuantConfig.parse(runs)
        assert_fixture_weight(as_linear(layer).dequantize(), weight)
        check(layer)


@pytest.mark.parametrize("name", ["ct_w3a16_g128_sym", "ct_mxfp4", "ct_nvfp4", "modelopt_mxfp8"])
def test_hopper_chooses_humming_with_no_flag(fixtures, name):
    for layer, weight in load_fixture(fixtures / name, backend="auto"):
        assert_fixture_weight(as_linear(layer).dequantize(), weight)


# Both routes, then only --quantization humming.
BOTH = [
    *(f"compressed_tensors:{bits},32,{'sym' if bits % 2 else 'asym'}" for bits in range(2, 9)),
    *("compressed_tensors:4,-1,asym", "gptq:4,64,sym", "gptq:8,-1,sym", "awq:4,32,asym", "autoround:3,32,sym"),
    *(
        "fp8-128",
        "ct-int8",
        "ct-fp8-channel",
        "ct-mxfp4",
        "ct-mxfp6",
        "ct-mxfp8",
        "modelopt-mxfp8",
    ),
]
FLAG_ONLY = [
    *("gptq:3,32,asym", "gptq:4,-1,asym", "gptq:5,32,asym", "awq:4,-1,asym", "ct-int4-zp", "ct-naive-fp8"),
    *("ct-fp8-block", "ct-nvfp4", "fp8-tensor", "fp8-ue8m0-128", "modelopt-fp8", "modelopt-nvfp4", "autoround"),
    *("modelopt-fp8-channel", "quark-e5m2", "quark-int8-zp", "quark-mxfp4", "bitnet"),
    *(f"humming:{name}" for name in ("int3-zp", "int4-g32-fzp", "int4-tensor", "nvfp4", "mxfp4-afp8", "fp8-block")),
    *("humming:int8-tensor-aint8-astatic", "humming:int4-g64-scale2:channel-h64"),
]
SCHEMES = [(name, None) for name in BOTH] + [(name, "humming") for name in BOTH + FLAG_ONLY]


@pytest.mark.parametrize(("name", "flag"), SCHEMES)
def test_column_shards_of_fused_modules(name, flag):
    """Each module keeps its own scales, even where it has only one."""
    sizes = (256, 256) if "128" in name or "block" in name else (128, 64, 64)
    x = torch.randn(5, 128, device=DEVICE).to(BF16)
    for rank in range(2):
        layer, weights = build(name, sizes, 128, bias=True, flag=flag, rank=rank, ranks=2)
        check(layer, torch.cat([weight.chunk(2)[rank] for weight in weights]), x)


@pytest.mark.parametrize(("name", "flag"), SCHEMES)
def test_row_shards_sum_to_the_whole(name, flag):
    x = torch.randn(5, 256, device=DEVICE).to(BF16)
    total = 0
    for rank, part in enumerate(x.chunk(2, 1)):
        layer, (weight,) = build(name, (64,), kind="row", flag=flag, rank=rank, ranks=2)
        total += check(layer, weight.chunk(2, 1)[rank], part).double()
    config = as_linear(layer).config
    if not config.activation and not config.hadamard_block_size:  # else each shard has rounded its own inputs
        weights = Weights(config, BF16, {}, weight[None].to(DEVICE))
        owners = x.new_zeros(5, dtype=torch.long)
        whole = multiply(Estimate.exact(x), weights, owners)
        rounding = 0  # of each rank's output
        for part, columns in zip(x.double().chunk(2, 1), weights.values[0].chunk(2, 1), strict=True):
            rounding = rounding + 2.0**-8 * ((part @ columns.T).abs() + whole.bound)
        assert_estimate(total, whole._replace(slack=whole.slack + rounding))


def test_row_shards_add_the_bias_once():
    zeros = torch.zeros(1, 128, device=DEVICE, dtype=BF16)
    layers = [build("gptq:4,64,sym", bias=True, kind="row", rank=rank, ranks=2)[0] for rank in range(2)]
    assert torch.equal(sum(layer(zeros) for layer in layers)[0], layers[0].bias)


@pytest.mark.parametrize("name", ["compressed_tensors:4,-1,asym", "fp8-tensor", "humming:nvfp4"])
def test_replicated(name):
    layer, (weight,) = build(name, kind="replicated", flag="humming", rank=1, ranks=2)
    check(layer, weight)


@pytest.mark.parametrize(("name", "n", "k"), [("ct-int8", 7, 36), ("ct-fp8-channel", 1, 20), ("gptq:4,32,sym", 8, 96)])
def test_no_shape_is_refused(name, n, k):
    layer, (weight,) = build(name, (n,), k)
    check(layer, weight)
    assert layer(torch.empty(0, k, device=DEVICE, dtype=BF16)).shape == (0, n)


@pytest.mark.parametrize(
    ("group_size", "inputs", "runs"),
    [
        (-1, dict(num_bits=8, type="int"), "int4-aint8"),
        (-1, dict(num_bits=4, type="int"), "int4-aint8"),
        (128, dict(num_bits=8, type="float"), "int4-g128"),
    ],
)
def test_packed_weights_with_quantized_activations(group_size, inputs, runs):
    """vLLM falls back from 4 bits, and prefers 16 bits under weights with groups."""
    inputs |= dict(strategy="token", dynamic=True, symmetric=True)
    layer, (weight,) = build(f"compressed_tensors:4,{group_size},sym", config=lambda c: with_inputs(c, **inputs))
    assert str(as_linear(layer).config) == runs
    check(layer, weight)


@pytest.mark.parametrize(("name", "runs"), [("int8-aint8-atensor", "int8-aint8"), ("int8-aint8-astatic-azp", "int8")])
def test_activations_that_vllm_has_no_form_for(name, runs):
    layer, (weight,) = build(f"humming:{name}", flag="humming")
    assert str(as_linear(layer).config) == runs
    check(layer, weight)


def test_fused_modules_share_their_largest_static_scale():
    layer, _ = build("modelopt-fp8", (64, 32, 32), flag="humming")
    assert layer.input_scale.tolist() == [3 / 64]


def test_a_gpu_without_fp8_falls_back():
    def can_run(config, device):
        return "float" not in str(config.activation)

    inputs = {"dtype": "float8e4m3", "allow_fallback": True}
    with (
        mock.patch("humming._functional.packing.can_run", can_run),
        variable("VLLM_HUMMING_INPUT_QUANT_CONFIG", inputs),
    ):
        layers = [build(name, flag="humming")[0] for name in ("gptq:4,64,sym", "ct-fp8-channel")]
    assert [str(as_linear(layer).config) for layer in layers] == ["int4-g64-aint8", "fp8"]


@pytest.mark.parametrize(
    ("capability", "inputs", "runs"),
    [
        ((8, 9), {}, "fp8-block-afp8-ag128"),
        ((8, 0), {}, "fp8-block"),
        ((9, 0), {"dtype": "bfloat16"}, "fp8-block"),
        ((9, 0), {"dtype": "float8e4m3"}, "fp8-block-afp8"),
        ((9, 0), {"dtype": "bfloat16", "ignore": ["mlp"]}, "fp8-block-afp8-ag128"),
        ((9, 0), {"dtype": "int8"}, "fp8-block-afp8"),  # vLLM's fallback
    ],
)
def test_the_plugins_activations_for_fp8(capability, inputs, runs):
    with (
        mock.patch.object(engine.Hopper, "capability", engine.DeviceCapability(*capability)),
        variable("VLLM_HUMMING_INPUT_QUANT_CONFIG", inputs),
    ):
        layer, (weight,) = build("fp8-128")
    assert str(as_linear(layer).config) == runs
    check(layer, weight)


def test_fp8_without_the_plugin_has_16_bit_activations():
    kernels = engine.vllm.model_executor.kernels.linear
    theirs = {engine.PlatformEnum.CUDA: [kernels.HummingFP8ScaledMMLinearKernel]}
    with mock.patch.dict(kernels._POSSIBLE_FP8_BLOCK_KERNELS, theirs):
        layer, (weight,) = build("fp8-128")
    assert str(as_linear(layer).config) == "fp8-block"
    check(layer, weight)


@pytest.mark.parametrize("flag", FLAGS)
def test_strict_mode_keeps_the_checkpoints_activations(flag):
    with variable("VLLM_STRICT_QUANT_SCHEME", "1"):
        layer, (weight,) = build("fp8-128", flag=flag)
    assert str(as_linear(layer).config) == "fp8-block-afp8-ag128"
    check(layer, weight)


@pytest.mark.parametrize(
    ("name", "inputs", "runs"),
    [
        ("gptq:4,64,sym", {"dtype": "float8e4m3"}, "int4-g64-afp8"),
        ("awq:4,32,asym", {"a_dtype": "int8", "group_size": 64}, "int4-g32-zp-aint8-ag64"),
        ("ct-mxfp4", {"dtype": "float8e4m3", "group_size": 32, "scale_dtype": "float8e8m0"}, "mxfp4-afp8-ag32-apow2"),
        ("humming:nvfp4", {"dtype": "float8e5m2"}, "nvfp4-afloat8e5m2"),
        ("humming:int8-aint8", {"dtype": "bfloat16"}, "int8"),
        ("ct-int8", {"dtype": "int4", "allow_fallback": True}, "int8-aint8"),
    ],
)
def test_activations_from_the_environment(name, inputs, runs):
    with variable("VLLM_HUMMING_INPUT_QUANT_CONFIG", inputs):
        layer, (weight,) = build(name, flag="humming")
    assert str(as_linear(layer).config) == runs
    check(layer, weight)


ONLINE = {
    "int4-g64-zp": {"dtype": "int4", "group_size": 64, "has_zero_point": True},
    "int5-zp": {"dtype": "uint5", "has_zero_point": True},
    "int3-g32-h32": {"dtype": "int3", "group_size": 32, "hadamard_block_size": -1},
    "fp8-tensor": {"dtype": "float8e4m3", "scale_type": "tensor"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3"},
    "mxfp4-h64": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0", "hadamard_block_size": 64},
}


def rounded(weight, name):
    return dequantize(quantize(weight.to(DEVICE), name, BF16), name, *weight.shape).double()


@pytest.mark.parametrize("name", ONLINE)
def test_quantizing_on_load(name):
    sizes = (128, 64, 64)
    modules = [{"weight": (torch.randn(n, 128) * size).to(BF16)} for size, n in enumerate(sizes, 1)]
    for rank in range(2):
        with variable("VLLM_HUMMING_ONLINE_QUANT_CONFIG", ONLINE[name]):
            layer = dense_layer(None, PREFIX, modules, sizes, 128, BF16, flag="humming", rank=rank, ranks=2)
        check(layer, torch.cat([rounded(stored["weight"], name).chunk(2)[rank] for stored in modules]))


def test_a_rotated_layer_computes_the_product_with_the_float_weight():
    weight = torch.randn(64, 256).to(BF16)
    x = torch.randn(8, 256, device=DEVICE).to(BF16)
    with variable("VLLM_HUMMING_ONLINE_QUANT_CONFIG", {"dtype": "int8", "hadamard_block_size": 128}):
        layer = dense_layer(None, PREFIX, [{"weight": weight}], [64], 256, BF16, flag="humming")
    # Rounding moves a weight by about 2^-7 of 4 deviations. Such errors add up as independent ones.
    expected = x.double() @ weight.to(x).double().T
    assert_within(layer(x), expected, 8 * 2.0**-5 * x.double().norm(dim=1, keepdim=True).expand_as(expected))


@pytest.mark.parametrize("source", ["gptq:8,32,sym", "humming:int8-tensor-h32"])
@pytest.mark.parametrize("name", ["int4-g64-zp", "mxfp4-h64"])
def test_requantizing_on_load(source, name):
    with variable("VLLM_HUMMING_ONLINE_QUANT_CONFIG", ONLINE[name] | {"force_requant": True}):
        layer, weights = build(source, (64, 32), bias=True, flag="humming")
    weight = torch.cat(weights).float().to(DEVICE)
    assert str(as_linear(layer).config) == name and layer.bias.abs().sum() > 0
    check(layer, rounded(rotate(weight, 32) if "h32" in source else weight, name))


@pytest.mark.parametrize(
    ("name", "flag"), [("gptq:4,64,sym", None), ("fp8-128", None), ("humming:int8-aint8-h32", "humming")]
)
def test_compiles_whole_and_is_batch_invariant(name, flag):
    with variable("VLLM_BATCH_INVARIANT", "1" if flag else "0"):
        layer, (weight,) = build(name, bias=True, flag=flag)
    plans = []

    def backend(graph, inputs):
        plans.extend(node.args[7] for node in graph.graph.nodes if "humming" in str(node.target))
        return graph

    vars(engine.vllm.utils.humming).pop("humming_forward", None)  # a model's first call resolves it while tracing
    torch._dynamo.reset()
    x = torch.randn(257, 256, device=DEVICE).to(BF16)
    torch._dynamo.mark_dynamic(x, 0)
    y = torch.compile(layer, fullgraph=True, backend=backend)(x)
    assert plans == [Plan(batch_invariant=bool(flag)).code] and torch.equal(y, check(layer, weight, x))
    assert not flag or torch.equal(layer(x[200:201]), y[200:201])


def test_replays_in_a_graph(gpu):
    layer, (weight,) = build("ct-fp8-channel", flag="humming")
    x = torch.zeros(4, 256, device=gpu, dtype=BF16)
    graph = torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_(), graph.replay()
    assert torch.equal(y, check(layer, weight, x))


@pytest.mark.parametrize(("name", "flag"), [("humming:nvfp4", "humming"), ("awq:4,32,asym", None)])
def test_the_checkpoints_scales_are_freed(name, flag):
    layer, _ = build(name, (64,), 2048, flag=flag)
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in layer.parameters()}
    assert sum(storages.values()) <= 1.02 * layer.weight.nbytes


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq:4,32,sym", {"desc_act": True}, "'gptq'.*act-order"),
        ("gptq:4,32,sym", {"group_size": 8}, "'gptq'.*group_size=8"),
        ("gptq:4,32,sym", {"quant_method": "hqq"}, "'hqq' is not supported"),
        ("autoround", {"extra_config": {"attn": {"bits": 8}}}, "extra_config gives attn"),
        ("humming:int4-g32", {"desc_act": True}, "'humming'.*act-order"),
        ("humming:int4-g32", {"hadamard_block_size": 512}, "int4-g32-h512.*in_features=256"),
        ("humming:int4-g32", {"format_version": 9}, "format_version is 9"),
    ],
)
def test_refusals_name_the_layer_and_the_scheme(name, change, message):
    with pytest.raises(CheckpointError, match=f"cannot load {PREFIX} as .*{message}"):
        build(name, config=lambda config: config | change, flag="humming")


def test_bad_tensors_and_activations_are_refused_on_load():
    config, stored, _ = module("ct-fp8-channel", 32, 64, 0)
    stored["weight_scale"][3] = torch.inf
    with pytest.raises(CheckpointError, match=f"{PREFIX} as fp8.*weight_scale must be finite"):
        dense_layer(config, PREFIX, [stored], [32], 64, BF16)
    for inputs, message in [
        ({"dtype": "float4e2m1", "group_size": 16}, "No compatible Humming input schema.*float4e2m1"),
        ({"dtype": "int8", "quant_mode": "static_tensor"}, f"{PREFIX} .*need the checkpoint's input_scale"),
    ]:
        with variable("VLLM_HUMMING_INPUT_QUANT_CONFIG", inputs), pytest.raises(ValueError, match=message):
            build("humming:int4-g32", flag="humming")


def test_every_name_that_vllm_lists_resolves():
    facade = engine.vllm.utils.humming
    assert len(facade._EXPORTS) > 30 and all(getattr(facade, name) is not None for name in facade._EXPORTS)
