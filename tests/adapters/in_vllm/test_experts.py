"""vLLM's layers of experts, in its three forms and as the plugin's fused layer."""

import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe
from vllm.model_executor.layers.fused_moe.modular_kernel import ExpertTokensMetadata
from vllm.model_executor.layers.quantization.utils.humming.activation import _HUMMING_ACTIVATIONS

from humming import Activation, QuantConfig
from humming.experts import dequantize_experts
from humming.quantize import dequantize, quantize
from humming.schema import CheckpointError
from tests.adapters.in_vllm import engine
from tests.adapters.in_vllm.engine import DEVICE, moe_layer, run_moe, variable
from tests.adapters.in_vllm.sources import BF16, assert_fixture_weight, fixture, module, under, with_inputs
from tests.support.moe_reference import (
    Estimate,
    Weights,
    activate,
    assert_estimate,
    exact_inputs,
    multiply,
    random_routing,
    uncertain_inputs,
    with_bias,
)
from tests.support.reference import assert_weight

PREFIX = "model.layers.0.mlp.experts"
SILU = Activation()
FORMS = ("indexed", "grouped_contiguous", "grouped_masked")


def read_back(layer):
    """Both projections, with all gate rows first."""
    experts = layer.quant_method.moe_kernel.fused_experts
    projections = []
    for name in ("w13", "w2"):
        config = experts.humming_configs[name].layer
        values = dequantize_experts(config, *(getattr(layer, f"{name}_{key}") for key in ("weight", "weight_scale_2")))
        tensors = {"bias": getattr(layer, f"{name}_bias", None)}
        if config.quant.activation_scale_type == "static":
            tensors["input_scale"] = getattr(layer, f"{name}_input_scale" + "_2" * bool(config.quant.fp4_activation))
        tensors = {key: tensor.data for key, tensor in tensors.items() if tensor is not None}
        if config.gated or (name == "w13" and layer.activation == MoEActivation.SWIGLUOAI):
            halves = lambda rows: torch.cat([rows[:, ::2], rows[:, 1::2]], 1)  # noqa: E731
            values = values if config.gated else halves(values)
            tensors |= {"bias": halves(tensors["bias"])} if "bias" in tensors else {}
        projections.append(Weights(config.quant, config.dtype, tensors, values.double()))
    return projections


def expected(w13, w2, activation, x, weights, ids):
    """Unlike in `fused_moe`, both GEMMs' results are rounded to 16 bits before anything else is done to them."""
    routes = (ids.flatten() >= 0).nonzero().flatten()
    owners = ids.flatten()[routes].long()
    tokens = routes // ids.shape[1]
    up = with_bias(multiply(exact_inputs(x[tokens], w13), w13, owners), w13, owners).rounded(x.dtype)
    hidden = activate(activation, up)
    hidden = uncertain_inputs(hidden.rounded(x.dtype) if w2.config.activation else hidden, w2)
    terms = with_bias(multiply(hidden, w2, owners), w2, owners).rounded(x.dtype).times(weights.flatten()[routes])
    terms = terms._replace(slack=terms.slack + ids.shape[1] * 2.0**-24 * (terms.value.abs() + terms.bound))
    return Estimate(*(f.new_zeros(len(x), f.shape[1]).index_add_(0, tokens, f) for f in terms)).rounded(x.dtype)


def batch(layer, tokens=11):
    x = torch.randn(tokens, layer.hidden_size, device=DEVICE).to(layer.params_dtype)
    return x, *random_routing(tokens, layer.global_num_experts, layer.top_k, DEVICE)


def run_masked(layer, x, weights, ids):
    """vLLM uses this form only behind an all-to-all. The test lays the rows out as that would, among NaN."""
    quant = layer.quant_method.moe_kernel.fused_experts.quant_config
    count = layer.local_num_experts
    room = len(x) + 3
    with engine.engine(x.dtype):
        experts = fused_humming_moe.BatchedHummingGroupedExperts(layer.moe_config, quant, room, 1)
    chosen = (ids[None] == torch.arange(count, device=DEVICE)[:, None, None]).any(2)
    expert, token = chosen.nonzero().T
    place = chosen.cumsum(1) - 1
    rows = x.new_full((count, room, x.shape[1]), torch.nan).index_put_((expert, place[expert, token]), x[token])
    meta = ExpertTokensMetadata(chosen.sum(1).int(), None)
    shapes = experts.workspace_shapes(room, 0, 0, layer.top_k, count, count, meta, layer.activation)
    first, second, out = (x.new_full(shape, torch.nan) for shape in shapes)
    arguments = (weights, ids, layer.activation, count, None, None, None, first, second, meta, False)
    with engine.set_forward_context(None, engine.CONFIG):
        experts.apply(out, rows, layer.w13_weight, layer.w2_weight, *arguments)
    local = ids.long().clamp_min(0)
    y = torch.empty_like(x)
    terms = out[local, place[local, torch.arange(len(x), device=DEVICE)[:, None]]]
    engine.helper_operators.weighted_sum(terms, weights, ids >= 0, y)
    return y


def check(layer, activation=SILU, inputs=None, form=None):
    """Compares the output with float64, for the weights that the layer reports. Returns both."""
    x, weights, ids = inputs or batch(layer)
    local = ids if layer.expert_map is None else layer.expert_map[ids.long()].where(ids >= 0, -1)
    y = run_masked(layer, x, weights, local) if form == "grouped_masked" else run_moe(layer, x, weights, ids)
    estimate = expected(*read_back(layer), activation, x, weights, local)
    assert_estimate(y, estimate)
    return y, estimate


def checkpoint(name, count=4, hidden=128, intermediate=128, gated=True, write=module):
    stored = {}
    weights = {"gate": [], "up": [], "down": []}
    for expert in range(count):
        for seed, (projection, values) in enumerate(weights.items(), 3 * expert):
            shape = (hidden, intermediate) if projection == "down" else (intermediate, hidden)
            if name is None:
                weight = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 16
                config = None
                tensors = {"weight": weight.to(BF16)}
            else:
                config, tensors, weight = write(name, *shape, seed)
            if gated or projection != "gate":
                stored |= {f"{expert}.{projection}_proj.{leaf}": tensor for leaf, tensor in tensors.items()}
            values.append(weight)
    gate, up, down = (torch.stack(values).to(DEVICE) for values in weights.values())
    return SimpleNamespace(config=config, stored=stored, gate=gate, up=up, down=down, gated=gated)


def load(source, form=None, **options):
    count, hidden, intermediate = source.down.shape
    with variable("VLLM_HUMMING_MOE_GEMM_TYPE", form if form in FORMS[:2] else "auto"):
        return moe_layer(source.config, PREFIX, source.stored, count, hidden, intermediate, BF16, **options)


def assert_weights(layer, gate, up, down, compare=assert_weight):
    w13, w2 = read_back(layer)
    compare(w13.values.float(), up if gate is None else torch.cat([gate, up], 1))
    compare(w2.values.float(), down)


def runs(layer):
    return str(read_back(layer)[1].config)


# ---- Formats ----

FIXTURES = {
    ("autoround_ct_moe_attn4_mlp2", None): "int2-g64",
    ("awq_moe_w4_g128", None): "int4-zp",
    ("awq_moe_w4_g128", "humming"): "int4-zp",
    ("ct_moe_fp8_tensor_static", None): "fp8-tensor",
    ("ct_moe_fp8_tensor_static", "humming"): "fp8-tensor-afp8-astatic",
    ("ct_moe_nvfp4", None): "nvfp4",
    ("ct_moe_nvfp4", "humming"): "nvfp4",
    ("ct_moe_w8a8_int_dynamic", None): "int8",
    ("ct_moe_w8a8_int_dynamic", "humming"): "int8-aint8",
    ("fp8_moe_block", None): "fp8-block",
    ("fp8_moe_block", "humming"): "fp8-block",
    ("gptq_moe_w4_g128_sym", None): "int4",
    ("gptq_moe_w4_g128_sym", "humming"): "int4",
    ("modelopt_moe_nvfp4", None): "nvfp4",
    ("modelopt_moe_nvfp4", "humming"): "nvfp4",
}


def assert_rounded_again(actual, weight):
    """vLLM's own FP8 method gives gate and up the larger of their scales, by rounding to E4M3 a second time."""
    largest = weight.abs().amax((1, 2), keepdim=True)
    assert ((actual - weight).abs() <= (2**-4 + 2**-7) * weight.abs() + 2**-10 * largest / 448).all()


@pytest.mark.parametrize(("name", "flag"), FIXTURES)
def test_fixture(fixtures, name, flag):
    config, stored, weights = fixture(fixtures / name)
    weights = under(PREFIX, weights)
    gate, up, down = (
        torch.stack([weights[f"{e}.{kind}_proj"] for e in range(len(weights) // 3)]).to(DEVICE).double()
        for kind in ("gate", "up", "down")
    )
    layer = load(SimpleNamespace(config=config, stored=under(PREFIX, stored), down=down), flag=flag)
    assert runs(layer) == str(QuantConfig.parse(FIXTURES[name, flag]))
    is_rounded_again = (name, flag) == ("ct_moe_fp8_tensor_static", None)
    assert_weights(layer, gate, up, down, assert_rounded_again if is_rounded_again else assert_fixture_weight)
    check(layer)


def gpt_oss(fixtures, form=None, fused=False, **keys):
    config, stored, weights = fixture(fixtures / "gptoss_mxfp4")
    stored, weights = under(PREFIX, stored), under(PREFIX, weights)

    def fill(layer):  # as vLLM's gpt-oss model does
        for ours, theirs in (("w13", "gate_up_proj"), ("w2", "down_proj")):
            for name, leaf in (("weight", "blocks"), ("weight_scale", "scales"), ("bias", "bias")):
                tensor = stored[f"{theirs}_{leaf}"]
                tensor = tensor.flatten(2) if leaf == "blocks" else tensor
                layer.weight_loader(getattr(layer, f"{ours}_{name}"), tensor, f"{ours}_{name}", None, None)

    source = SimpleNamespace(config=config, stored=fill, down=weights["down_proj"])
    layer = load(
        source, form, flag="gpt_oss_mxfp4", fused=fused, layer=dict(activation="swigluoai", has_bias=True, **keys)
    )
    gate_up = weights["gate_up_proj"]
    assert_weights(layer, gate_up[:, ::2], gate_up[:, 1::2], weights["down_proj"], assert_fixture_weight)
    assert torch.equal(layer.w2_bias.cpu(), stored["down_proj_bias"].to(BF16))
    return layer


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("inputs", [None, {"dtype": "float8e4m3"}, {"dtype": "float8e4m3", "group_size": 128}])
def test_gpt_oss(fixtures, form, inputs):
    """With groups of 128, vLLM quantizes the first GEMM's input itself."""
    with variable("VLLM_HUMMING_INPUT_QUANT_CONFIG", inputs or {}):
        layer = gpt_oss(fixtures, form)
    assert runs(layer) == "mxfp4" + "-afp8" * bool(inputs) + "-ag128" * ("group_size" in (inputs or {}))
    check(layer, Activation.parse("swigluoai"), form=form)


@pytest.mark.parametrize("bits", range(2, 9))
def test_packed_integers_with_no_flag(bits):
    source = checkpoint(f"compressed_tensors:{bits},32,{'sym' if bits % 4 == 0 else 'asym'}", 2, 64, 96)
    layer = load(source, backend="auto")
    assert_weights(layer, source.gate, source.up, source.down)
    check(layer)


@pytest.mark.parametrize("flag", [None, "humming"])
def test_w4a8(flag):
    source = checkpoint("compressed_tensors:4,128,sym", 2, 256, 256)
    source.config = with_inputs(source.config, num_bits=8, type="float", strategy="token", dynamic=True)
    with variable("VLLM_STRICT_QUANT_SCHEME", "1"):
        layer = load(source, flag=flag)
    assert runs(layer) == "int4-g128-afp8"
    assert_weights(layer, source.gate, source.up, source.down)
    check(layer)


@pytest.mark.parametrize(
    ("name", "flag", "intermediate"),
    [
        *((name, None, 128) for name in ("ct-fp8-channel", "ct-mxfp8", "modelopt-mxfp8")),
        *((name, "humming", 128) for name in ("gptq:3,-1,asym", "ct-mxfp4", "quark-fp8", "humming:int4-g32-fzp")),
        *((name, "humming", 128) for name in ("ct-mxfp8", "modelopt-mxfp8", "autoround", "ct-int4-zp")),
        ("fp8-128", "humming", 192),
        ("awq:4,32,asym", "moe_wna16", 128),
        ("autoround:3,32,sym", None, 128),
    ],
)
def test_other_schemes(name, flag, intermediate):
    source = checkpoint(name, 2, 128, intermediate)
    layer = load(source, flag=flag)
    assert_weights(layer, source.gate, source.up, source.down)
    check(layer)


def test_mxfp4_with_gate_rows_first():
    source = checkpoint("quark-mxfp4", 2, 256, 256)
    source.config = {"quant_method": "mxfp4"}
    layer = load(source)
    assert_weights(layer, source.gate, source.up, source.down)
    check(layer)


def test_experts_int8():
    source = checkpoint(None)
    layer = load(source, flag="experts_int8")

    def assert_rounded(actual, weight):  # by vLLM: half a step, and its own 16-bit arithmetic
        assert ((actual - weight).abs() <= (0.5 / 127 + 3 * 2**-8) * weight.abs().amax(2, keepdim=True)).all()

    assert runs(layer) == "int8"
    assert_weights(layer, source.gate, source.up, source.down, assert_rounded)
    check(layer)


def rounded(weights, name):
    return torch.stack([dequantize(quantize(w, name, BF16), name, *w.shape) for w in weights]).double()


@pytest.mark.parametrize("form", FORMS)
def test_quantizing_on_load_with_a_rotation(form):
    source = checkpoint(None)
    online = {"dtype": "int4", "group_size": 64, "has_zero_point": True, "hadamard_block_size": -1}
    with variable("VLLM_HUMMING_ONLINE_QUANT_CONFIG", online):
        layer = load(source, form, flag="humming")
    assert_weights(layer, *(rounded(w.to(BF16), "int4-g64-zp-h32") for w in (source.gate, source.up, source.down)))
    check(layer, form=form)


def test_requantizing_on_load():
    source = checkpoint("gptq:8,32,sym", 2)
    with variable("VLLM_HUMMING_ONLINE_QUANT_CONFIG", {"dtype": "int3", "group_size": 64, "force_requant": True}):
        layer = load(source, flag="humming")
    assert_weights(layer, *(rounded(w.float(), "int3-g64") for w in (source.gate, source.up, source.down)))
    check(layer)


def test_inkling2_on_hopper():
    from vllm.models.inkling2.nvidia.ops import moe_sm90

    _, stored, weight = module("modelopt-nvfp4", 64, 128, 0)
    experts = [stored[name].to(DEVICE)[None] for name in ("weight", "weight_scale", "weight_scale_2")]
    weights = {"w13": experts, "w2": experts}
    shapes = ((64, 128), (64, 128))
    layer = moe_sm90.HummingExperts(weights, shapes, nvfp4=True)
    x = torch.randn(5, 128, device=DEVICE).to(BF16)
    ids = torch.zeros(5, 1, device=DEVICE, dtype=torch.int32)
    y = layer._gemm("w13", x, 5, moe_sm90.moe_align_block_size(ids, layer._block_m("w13", 5), 1), 1, 5)
    reference = Weights(QuantConfig.parse("nvfp4"), BF16, {}, weight[None].to(DEVICE))
    assert_estimate(y, multiply(Estimate.exact(x), reference, ids.flatten()).rounded(BF16))


# ---- Forms, functions and parallelism ----

ACTIVATIONS = ["int4-g32", "int4-g32-aint8", "fp8-afp8-astatic", "int8-aint8-ag32-h32"]


@pytest.fixture(scope="module", params=ACTIVATIONS)
def source(request):
    source = checkpoint(f"humming:{request.param}")
    source.config["allow_fallback"] = False
    source.name = request.param
    return source


@pytest.fixture
def any_scheme():
    """vLLM's list of expert formats is narrower than what it can run."""
    with mock.patch.object(fused_humming_moe.HummingExpertsBase, "_supports_quant_scheme", lambda *keys: True):
        yield


@pytest.mark.parametrize("form", FORMS)
def test_forms(source, form, any_scheme):
    """The larger batch takes the larger blocks. Ids of -1 stand for padding."""
    layer = load(source, form, flag="humming")
    assert runs(layer) == source.name
    for tokens in (1, 90):
        x, weights, ids = batch(layer, tokens)
        ids[3::7] = -1
        check(layer, inputs=(x, weights, ids), form=form)


def assert_ranks_combine(layers, whole, inputs):
    """With 16-bit activations, the ranks' exact results sum to the whole layer's."""
    outputs, estimates = zip(*(check(layer, inputs=inputs) for layer in layers), strict=True)
    if not read_back(whole)[1].config.activation or layers[0].use_ep:
        bound = sum(estimate.bound for estimate in estimates)
        y, estimate = check(whole, inputs=inputs)
        assert ((sum(output.double() for output in outputs) - y).abs() <= bound + estimate.bound).all()


@pytest.mark.parametrize("form", [None, "indexed"])
def test_expert_parallel_ranks_combine(source, form, any_scheme):
    """Above 264 routes, the indexed form passes a scatter index too."""
    layers = [load(source, form, flag="humming", rank=rank, ranks=2, expert_parallel=True) for rank in range(2)]
    for rank, layer in enumerate(layers):
        assert_weights(layer, *(w.chunk(2)[rank] for w in (source.gate, source.up, source.down)))
    for tokens in (1, 140):
        assert_ranks_combine(layers, load(source, flag="humming"), batch(layers[0], tokens))


@pytest.mark.parametrize("flag", [None, "humming"])
@pytest.mark.parametrize("name", ["gptq:4,32,sym", "awq:4,32,asym", "compressed_tensors:3,32,asym", "ct-int8"])
def test_tensor_parallel_ranks_combine(name, flag):
    source = checkpoint(name, 3, 64, 128)
    layers = [load(source, flag=flag, rank=rank, ranks=2) for rank in range(2)]
    for rank, layer in enumerate(layers):
        assert_weights(layer, *(w.chunk(2, 1)[rank] for w in (source.gate, source.up)), source.down.chunk(2, 2)[rank])
    assert_ranks_combine(layers, load(source, flag=flag), batch(layers[0]))


def test_a_cut_through_a_group_is_refused_on_load():
    with pytest.raises(CheckpointError, match=f"{PREFIX} as gptq int4-g64: tensor parallelism cuts a group"):
        load(checkpoint("gptq:4,64,sym", 2, 64, 192), flag="humming", ranks=2)


FUNCTIONS = [
    *((name, {}, Activation.parse(name)) for name in ("silu", "gelu", "gelu_tanh", "relu2", "swigluoai", "swiglustep")),
    *((f"{name}_no_mul", {}, Activation(name, gated=False)) for name in ("silu", "gelu", "gelu_tanh", "relu2")),
    ("silu", dict(swiglu_limit=0.5), Activation("clamped_silu", limit=0.5)),
    (
        "swigluoai_uninterleave",
        dict(swiglu_limit=1, swiglu_alpha=1.5, swiglu_beta=-1e-5),
        Activation("clamped_silu", limit=1, alpha=1.5, beta=-1e-5),
    ),
    ("situ", dict(activation_situ_beta=0.75), Activation("situ", alpha=0.75)),
    ("situ", dict(activation_situ_beta=2, activation_situ_linear_beta=0.5), Activation("situ", alpha=2, beta=0.5)),
]


def load_with(name, keys, activation, fused=False):
    source = checkpoint("humming:nvfp4", 2, 64, 32, activation.gated)
    names = {} if activation.gated else {"ckpt_names": ("up_proj", "down_proj", None)}
    return load(source, flag="humming", fused=fused, layer=dict(activation=name, **keys, **names))


@pytest.mark.parametrize(("name", "keys", "activation"), FUNCTIONS)
def test_activation_functions(name, keys, activation):
    assert {MoEActivation.from_str(case[0]) for case in FUNCTIONS} == _HUMMING_ACTIVATIONS.keys()
    with mock.patch.object(fused_humming_moe, "apply_moe_activation_supported", lambda activation: True):
        check(load_with(name, keys, activation), activation)


@pytest.mark.parametrize("form", FORMS[:2])
def test_batch_invariance(source, form, any_scheme):
    with variable("VLLM_BATCH_INVARIANT", "1"):
        layer = load(source, form, flag="humming")
    inputs = batch(layer, 257)
    y = run_moe(layer, *inputs).clone()
    for tokens in (slice(200, 201), slice(3, 7), slice(100, 164)):
        assert torch.equal(run_moe(layer, *(tensor[tokens] for tensor in inputs)), y[tokens])


@pytest.mark.parametrize("form", FORMS[:2])
def test_replays_in_a_graph_with_new_routing(gpu, source, form, any_scheme):
    if not engine.helper_operators.HAS_ROUTING_KERNELS:
        pytest.skip("the plain stand-ins for vLLM's routing kernels wait for the GPU")
    layer = load(source, form, flag="humming", rank=1, ranks=2, expert_parallel=True)
    inputs = batch(layer)
    graph = torch.cuda.CUDAGraph()
    run_moe(layer, *inputs)
    with torch.cuda.graph(graph):
        y = run_moe(layer, *inputs)
    for old, new in zip(inputs, batch(layer), strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(y.clone(), check(layer, inputs=inputs)[0])


# ---- The plugin ----


@pytest.fixture
def no_single_gemm():
    with mock.patch.object(fused_humming_moe.HummingExpertsBase, "humming_forward", None):
        yield


@pytest.mark.parametrize("parallel", [{}, dict(rank=1, ranks=2, expert_parallel=True)])
def test_plugin_runs_the_fused_layer(source, parallel, no_single_gemm, any_scheme):
    layer = load(source, flag="humming", fused=True, **parallel)
    assert_weights(layer, *(w[2:] if parallel else w for w in (source.gate, source.up, source.down)))
    x, weights, ids = batch(layer)
    ids[3::7] = -1
    check(layer, inputs=(x, weights, ids))


@pytest.mark.parametrize("name", ["awq:4,32,asym", "fp8-128", "modelopt-mxfp8"])
def test_plugin_with_vllms_own_methods(name, no_single_gemm):
    source = checkpoint(name, 2)
    layer = load(source, fused=True)
    assert_weights(layer, source.gate, source.up, source.down)
    check(layer)


@pytest.mark.parametrize(
    ("name", "expected"), [("fp8-128", "fp8-block-afp8-ag128"), ("ct-fp8-channel", "fp8-afp8"), ("ct-mxfp8", "mxfp8")]
)
def test_plugin_gives_fp8_experts_fp8_activations(name, expected, no_single_gemm):
    source = checkpoint(name, 2, 256, 256)
    layer = load(source, fused=True)
    assert_weights(layer, source.gate, source.up, source.down)
    assert runs(layer) == str(QuantConfig.parse(expected))
    check(layer)


def test_plugin_gives_fp8_experts_with_static_scales_a_scale_for_each_token(fixtures, no_single_gemm):
    config, stored, weights = fixture(fixtures / "ct_moe_fp8_tensor_static")
    down = torch.stack([weight for name, weight in under(PREFIX, weights).items() if "down" in name])
    layer = load(SimpleNamespace(config=config, stored=under(PREFIX, stored), down=down), fused=True)
    assert runs(layer) == str(QuantConfig.parse("fp8-tensor-afp8"))
    check(layer)


def test_fp8_experts_keep_16_bits_before_ada_and_without_the_fused_layer():
    source = checkpoint("fp8-128", 2)
    assert runs(load(source, "indexed", fused=True)) == "fp8-block"
    with mock.patch.object(engine.Hopper, "capability", engine.DeviceCapability(8, 0)):
        assert runs(load(source, fused=True)) == "fp8-block"


@pytest.mark.parametrize(
    ("inputs", "name"),
    [
        ({"dtype": "bfloat16"}, "fp8-block"),
        ({"dtype": "float8e4m3"}, "fp8-block-afp8"),
        ({"dtype": "float8e4m3", "group_size": 128}, "fp8-block-afp8-ag128"),
    ],
)
def test_plugin_with_fp8_experts_and_activations_from_the_environment(inputs, name, no_single_gemm):
    source = checkpoint("fp8-128", 2, 256, 256)
    with variable("VLLM_HUMMING_INPUT_QUANT_CONFIG", inputs):
        layer = load(source, fused=True)
    assert runs(layer) == name
    assert_weights(layer, source.gate, source.up, source.down)
    check(layer)


def test_plugin_with_other_functions(no_single_gemm):
    for name, keys, activation in FUNCTIONS[9:11]:
        check(load_with(name, keys, activation, fused=True), activation)


def test_plugin_fuses_the_layer_of_gpt_oss(fixtures, no_single_gemm):
    from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

    layer = gpt_oss(fixtures, fused=True, routed_experts_cls=GptOssRoutedExperts)
    assert isinstance(layer, GptOssRoutedExperts)
    check(layer, Activation.parse("swigluoai"))


def test_plugin_fuses_the_layer_of_the_transformers_back_end(no_single_gemm):
    package = ModuleType("vllm.model_executor.models.transformers")  # the real one needs the server's dependencies
    package.__path__ = [str(Path(engine.vllm.__path__[0], "model_executor/models/transformers"))]
    sys.modules[package.__name__] = package
    from vllm.model_executor.models.transformers.moe import TransformersRoutedExperts

    source = checkpoint("gptq:4,32,sym", 2)
    layer = load(source, fused=True, layer=dict(routed_experts_cls=TransformersRoutedExperts))
    assert isinstance(layer, TransformersRoutedExperts)
    assert_weights(layer, source.gate, source.up, source.down)
    check(layer)


def test_plugin_leaves_a_forced_form_of_gemm():
    layer = load(checkpoint("gptq:4,32,sym", 2), "grouped_contiguous", fused=True)
    with mock.patch("humming._ops.fused_moe_no_grad", None):
        check(layer)
