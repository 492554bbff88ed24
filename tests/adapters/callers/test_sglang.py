"""SGLang's own layers, loaders, quantization methods and expert runner drive Humming. Plain torch does the routing."""

import json
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import humming
from humming._functional import packing
from humming.experts import dequantize_experts
from humming.quantize import dequantize, quantize
from humming.schema import CheckpointError
from tests.adapters.callers.released import released
from tests.adapters.in_vllm.sources import BF16, module, with_inputs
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
from tests.support.reference import (
    FP4_FORMATS,
    assert_output,
    assert_weight,
    missing_type,
    quantize_inputs,
    skip_if_unsupported,
)

LAYERS = """
    linear parameter utils utils.common quantization.base_config quantization.humming quantization.humming_utils moe
    moe.utils moe.moe_runner moe.moe_runner.base moe.moe_runner.runner moe.moe_runner.humming moe.fused_moe_triton.layer
"""
REAL = ["sglang.srt.environ", *(f"sglang.srt.layers.{name}" for name in LAYERS.split())]
PREFIX = "model.layers.0.mlp"
FP8 = {"dtype": "float8e4m3"}
STATIC_SCALES = ("input_scale", "input_scale_2")


# ---- Stand-ins for SGLang's kernels ----


def align(topk_ids, block_size, num_experts, ignore_invalid_expert):
    ids = topk_ids.flatten()
    routes = [(ids == expert).nonzero().flatten() for expert in range(num_experts)]
    routes = [F.pad(each, (0, -len(each) % block_size), value=len(ids)) for each in routes]
    owners = [expert for expert, each in enumerate(routes) for _ in range(len(each) // block_size)]
    return torch.cat(routes).int(), ids.new_tensor(owners), ids.new_tensor([len(owners) * block_size])


def permute(inputs, topk_ids, num_experts):
    owners, order = topk_ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(owners, torch.arange(num_experts + 1).to(owners), out_int32=True)
    return inputs[order // topk_ids.shape[1]], order.argsort(), offsets


def mul_sum(inputs, topk_weights, outputs, **others):
    outputs.copy_((inputs.float() * topk_weights[..., None]).sum(1))


def unpermute(outputs, inputs, topk_weights, src2dst, **others):
    mul_sum(inputs[src2dst].unflatten(0, topk_weights.shape), topk_weights, outputs)


def silu_and_mul(inputs, outputs):
    gate, up = inputs.float().chunk(2, -1)
    outputs.copy_(F.silu(gate) * up)


@pytest.fixture(scope="module")
def sglang():
    with released(["sglang", "sgl_kernel"], REAL) as load:
        parallel = SimpleNamespace()
        stand_ins = {
            "sgl_kernel": dict(silu_and_mul=silu_and_mul),
            "sglang.kernels.ops.moe.ep_moe_kernels": dict(moe_permute=permute, moe_unpermute=unpermute),
            "sglang.kernels.ops.moe.moe_fused_mul_sum": dict(moe_fused_mul_sum=mul_sum),
            "sglang.kernels.kernel_api_logging": dict(wrap_method_with_debug_kernel_once=lambda *a, **k: None),
            "sglang.srt.layers.moe.fused_moe_triton": dict(moe_align_block_size=align),
            "sglang.srt.layers.moe.kt_ep_wrapper": dict(create_kt_config_from_server_args=lambda *a: None),
            "sglang.srt.layers.moe.token_dispatcher.standard": dict(StandardCombineInput=SimpleNamespace),
            "sglang.srt.eplb.expert_location": dict(get_global_expert_location_metadata=lambda: None),
            "sglang.srt.distributed": dict(divide=lambda a, b: a // b),
            "sglang.srt.distributed.utils": dict(get_group_rank_size=lambda g: (g.rank_in_group, g.world_size)),
            "sglang.srt.distributed.device_communicators.pynccl_allocator": dict(
                use_symmetric_memory=lambda *a, **k: nullcontext()
            ),
            "sglang.srt.runtime_context": dict(get_parallel=lambda: parallel),
        }
        for name, values in stand_ins.items():
            vars(load(name)).update(values)
        utils = load("sglang.srt.layers.moe.utils")
        flags = SimpleNamespace(runner_backend=utils.MoeRunnerBackend.HUMMING, a2a_backend=utils.MoeA2ABackend.NONE)
        for owner in (utils, load("sglang.srt.layers.moe"), load("sglang.srt.layers.moe.moe_runner.runner")):
            owner.get_moe_runner_backend = lambda: flags.runner_backend
            owner.get_moe_a2a_backend = lambda: flags.a2a_backend
        layers = {name.replace(".", "_"): load(f"sglang.srt.layers.{name}") for name in LAYERS.split()}
        layers["moe_moe_runner_humming"].logger = mock.Mock()
        layers["moe_fused_moe_triton_layer"].create_moe_dispatcher = lambda *a, **k: None
        yield SimpleNamespace(parallel=parallel, **layers)


@contextmanager
def building(sglang, device, rank=0, ranks=1):
    group = SimpleNamespace(rank_in_group=rank, world_size=ranks)
    vars(sglang.parallel).update(tp_group=group, moe_tp_size=ranks, moe_tp_rank=rank)
    vars(sglang.parallel).update(moe_ep_size=1, moe_ep_rank=0, ep_join_rank_offset=0)
    with torch.device(device):
        yield


def variable(name, value):
    return mock.patch.dict(
        "os.environ", {f"SGLANG_HUMMING_{name}": value if isinstance(value, str) else json.dumps(value)}
    )


# ---- Dense layers ----


def dense(sglang, device, config, modules, sizes, k, kind="column", keys=None, **parallel):
    keys = dict(bias="bias" in modules[0], params_dtype=BF16, prefix=PREFIX, **keys or {})
    keys["quant_config"] = sglang.quantization_humming.HummingConfig.from_config(config)
    with building(sglang, device, **parallel):
        if kind == "row":
            layer = sglang.linear.RowParallelLinear(k, *sizes, reduce_results=False, **keys)
        else:
            layer = sglang.linear.MergedColumnParallelLinear(k, list(sizes), **keys)
    for shard, stored in enumerate(modules):
        for name, tensor in stored.items():
            if name != "g_idx":  # SGLang's models skip a tensor that has no parameter
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor, *[shard][: kind != "row"])
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def as_linear(layer, bias=None):
    packed = {"weight": layer.weight.data, "weight_scale": layer.weight_scale_2.data}
    for name in STATIC_SCALES:
        packed |= {} if getattr(layer, name, None) is None else {"input_scale": getattr(layer, name).data}
    packed |= {} if bias is None else {"bias": bias.to(layer.weight.device)}
    return humming.Linear(layer.humming_metas[""].prepared.layer, packed)


def check_dense(layer, weight, bias=None):
    ours, weight = as_linear(layer, bias), weight.to(layer.weight.device)
    assert_weight(ours.dequantize(), weight)
    x = torch.randn(2, 5, ours.in_features, device=weight.device).to(BF16)
    assert_output(layer(x)[0], ours, x, weight)
    return str(ours.config)


def write(name, sizes, k):
    configs, modules, weights = zip(*(module(name, n, k, seed) for seed, n in enumerate(sizes)), strict=True)
    for stored, n in zip(modules, sizes, strict=True):
        stored["bias"] = torch.randn(n).to(BF16)
    return configs[0], modules, weights


DENSE = {
    "gptq:4,32,sym": "int4-g32",
    "gptq:3,32,asym": "int3-g32-zp",
    "gptq:4,-1,asym": "int4-zp",
    "awq:4,32,asym": "int4-g32-zp",
    "compressed_tensors:5,32,asym": "int5-g32-zp",
    "autoround:3,32,sym": "int3-g32",
    "ct-fp8-channel": "fp8-afp8",
    "ct-mxfp4": "mxfp4",
    "fp8-128": "fp8-block-afp8-ag128",
    "fp8-tensor": "fp8-tensor-afp8",
    "modelopt-nvfp4": "nvfp4",
    "humming:int8-tensor-aint8-astatic": "int8-tensor-aint8-astatic",
    "humming:int4-g32-fzp-h32": "int4-g32-fzp-h32",
}


def as_it_runs(name, device):
    """Before Ada, FP8 activations become 16-bit ones."""
    config = humming.QuantConfig.parse(name)
    return config.without_activation() if missing_type(None, device, config) else config


@pytest.mark.filterwarnings("ignore:Humming runs")
@pytest.mark.parametrize("name", DENSE)
def test_dense_shards(sglang, device, name):
    for rank in range(2):
        config, modules, weights = write(name, (256, 256), 128)
        layer = dense(sglang, device, config, modules, (256, 256), 128, rank=rank, ranks=2)
        bias = torch.cat([stored["bias"].chunk(2)[rank] for stored in modules])
        check_dense(layer, torch.cat([weight.chunk(2)[rank] for weight in weights]), bias)

        config, modules, (weight,) = write(name, (64,), 256)
        layer = dense(sglang, device, config, modules, (64,), 256, "row", rank=rank, ranks=2)
        runs = check_dense(layer, weight.chunk(2, 1)[rank], None if rank else modules[0]["bias"])
        assert runs == str(as_it_runs(DENSE[name], device))


def test_a_bias_that_the_model_adds_is_left_out(sglang, device):
    config, modules, (weight,) = write("awq:4,32,asym", (64,), 64)
    layer = dense(sglang, device, config, modules, (64,), 64, keys=dict(skip_bias_add=True))
    check_dense(layer, weight)
    assert torch.equal(layer.bias.cpu(), modules[0]["bias"])


def test_activations_that_cannot_run_become_16_bit_with_a_warning(sglang, device):
    config, modules, (weight,) = write("compressed_tensors:4,32,sym", (64,), 64)
    config = with_inputs(config, num_bits=4, type="int", strategy="token", dynamic=True)
    with pytest.warns(UserWarning, match="int4-g32 with torch.bfloat16 activations in place of int4"):
        layer = dense(sglang, device, config, modules, (64,), 64)
    assert check_dense(layer, weight, modules[0]["bias"]) == "int4-g32"


def test_quantizing_on_load_with_activations_from_the_environment(sglang, device):
    modules = [{"weight": torch.randn(64, 128, device=device).to(BF16)} for _ in range(2)]
    with variable("ONLINE_QUANT_CONFIG", {"dtype": "int4", "group_size": 64}), variable("INPUT_QUANT_CONFIG", FP8):
        layer = dense(sglang, device, {}, modules, (64, 64), 128)
    weights = [dequantize(quantize(stored["weight"], "int4-g64", BF16), "int4-g64", 64, 128) for stored in modules]
    assert check_dense(layer, torch.cat(weights).double()) == str(as_it_runs("int4-g64-afp8", device))


def test_refusals_name_the_layer(sglang):
    config, modules, _ = write("gptq:4,32,sym", (64,), 64)
    with pytest.raises(CheckpointError, match=f"cannot load {PREFIX} as .*act-order"):
        dense(sglang, "cpu", config | {"desc_act": True}, modules, (64,), 64)
    layer = dense(sglang, "cpu", config, modules, (64,), 64)
    with pytest.raises(RuntimeError, match="packed already"):
        sglang.quantization_humming.HummingMethod.transform_humming_layer(layer)


# ---- Experts ----

COUNT, HIDDEN, INTERMEDIATE = 3, 128, 256
SHARDS = {"w1": (INTERMEDIATE, HIDDEN), "w3": (INTERMEDIATE, HIDDEN), "w2": (HIDDEN, INTERMEDIATE)}


def create_experts(sglang, device, config, bias=False, **parallel):
    keys = dict(top_k=2, params_dtype=BF16, prefix=PREFIX, with_bias=bias)
    keys["quant_config"] = sglang.quantization_humming.HummingConfig.from_config(config)
    with building(sglang, device, **parallel):
        return sglang.moe_fused_moe_triton_layer.FusedMoE(COUNT, HIDDEN, INTERMEDIATE, layer_id=0, **keys)


def experts(sglang, device, source, bias=False, rank=0, ranks=1):
    """Returns the loaded layer, and the weights of this rank. `source` is like `module`, without its name."""
    layer = create_experts(sglang, device, source(*SHARDS["w1"], 0)[0], bias, rank=rank, ranks=ranks)
    weights = {shard: [] for shard in SHARDS}
    for expert in range(COUNT):
        for seed, (shard, shape) in enumerate(SHARDS.items(), 3 * expert):
            _, stored, weight = source(*shape, seed)
            weights[shard].append(weight.chunk(ranks, int(shard == "w2"))[rank].to(device))
            for leaf in stored.keys() - {"g_idx"}:
                name = f"{'w2' if shard == 'w2' else 'w13'}_{leaf}"
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, stored[leaf], name, shard_id=shard, expert_id=expert)
    for name in ("w13_bias", "w2_bias") if bias else ():  # SGLang's loader has no case for these
        getattr(layer, name).data.normal_()
    gate, up, down = map(torch.stack, weights.values())
    return layer, {"w13": torch.cat([gate, up], 1), "w2": down}


def named(name):
    return lambda n, k, seed: module(name, n, k, seed)


def process(layer, weights, run=None):
    """Returns the references of both projections, once the packed weights have been compared with them."""
    biases = {name: getattr(layer, f"{name}_bias").data.clone() for name in weights if layer.with_bias}
    (run or layer.quant_method.process_weights_after_loading)(layer)
    result = []
    for name, values in weights.items():
        config = layer.humming_metas[name].prepared.layer
        packed = (getattr(layer, f"{name}_{key}") for key in ("weight", "weight_scale_2"))
        assert_weight(dequantize_experts(config, *packed), values)
        static = STATIC_SCALES[bool(config.quant.fp4_activation)]
        tensors = {"bias": biases.get(name), "input_scale": getattr(layer, f"{name}_{static}", None)}
        tensors = {key: tensor.data for key, tensor in tensors.items() if tensor is not None}
        result.append(Weights(config.quant, BF16, tensors, values))
    return result


def routes(w13, w2, x, owners):
    """SGLang rounds the result of each GEMM and of the activation function."""
    up = with_bias(multiply(exact_inputs(x, w13), w13, owners), w13, owners).rounded(BF16)
    hidden = uncertain_inputs(activate(humming.Activation(), up).rounded(BF16), w2)
    return with_bias(multiply(hidden, w2, owners), w2, owners).rounded(BF16)


def check_experts(layer, w13, w2):
    device = layer.w13_weight.device
    for tokens in (1, 40):  # the second takes the larger blocks
        x = torch.randn(tokens, HIDDEN, device=device).to(BF16)
        weights, ids = random_routing(tokens, COUNT, 2, device)
        routing = SimpleNamespace(topk_weights=weights, topk_ids=ids.int())
        y = layer.quant_method.apply(layer, SimpleNamespace(hidden_states=x, topk_output=routing)).hidden_states
        terms = routes(w13, w2, x.repeat_interleave(2, 0), ids.flatten().long()).times(weights.flatten())
        terms = terms._replace(slack=terms.slack + 2 * 2.0**-24 * (terms.value.abs() + terms.bound))
        assert_estimate(y, Estimate(*(field.unflatten(0, (-1, 2)).sum(1) for field in terms)).rounded(BF16))


@pytest.mark.filterwarnings("ignore:Humming runs")
@pytest.mark.parametrize(("form", "rank", "ranks"), [("indexed", 0, 1), ("grouped", 1, 2)])
@pytest.mark.parametrize("name", [name for name in DENSE if name != "gptq:4,-1,asym"])
def test_experts(sglang, device, name, form, rank, ranks):
    layer, weights = experts(sglang, device, named(name), bias=ranks == 1, rank=rank, ranks=ranks)
    w13, w2 = process(layer, weights)
    assert w2.config.activation == as_it_runs(DENSE[name], device).activation
    with variable("MOE_GEMM_TYPE", form):
        check_experts(layer, w13, w2)


@pytest.mark.parametrize("config", FP4_FORMATS)
def test_4_bit_activations_where_they_are_faster(sglang, device, config, monkeypatch):
    monkeypatch.setattr(packing, "is_worthwhile", packing.can_run)
    stated, modules, (weight,) = write(f"humming:{config}", (64,), 128)
    assert check_dense(dense(sglang, device, stated, modules, (64,), 128), weight, modules[0]["bias"]) == config
    layer, weights = experts(sglang, device, named(f"humming:{config}"))
    w13, w2 = process(layer, weights)
    assert str(w2.config) == config
    check_experts(layer, w13, w2)


def test_gate_and_up_share_their_largest_static_scale(sglang):
    def source(n, k, seed):
        config, stored, weight = module("humming:int8-aint8-astatic", n, k, seed)
        return config, stored | {"input_scale": torch.tensor([1 / 8 if seed == 3 else 1 / 32])}, weight

    w13, w2 = process(*experts(sglang, "cpu", source))
    assert (w13.tensors["input_scale"].item(), w2.tensors["input_scale"].item()) == (1 / 8, 1 / 32)


def test_sglangs_own_schema_for_w4afp8(sglang, device):
    def source(n, k, seed):
        codes, scales = torch.randint(-8, 8, (n, k)), (torch.rand(n, k // 128) / 64).to(BF16)
        pairs = (codes[:, ::2] & 15 | codes[:, 1::2] << 4).to(torch.int8)
        weight = codes * scales.double().repeat_interleave(128, 1)
        return {"quant_method": "w4afp8"}, {"weight": pairs, "weight_scale_inv": scales}, weight

    settings = SimpleNamespace(
        moe_activation_scheme="dynamic", weight_block_size=None, ignored_layers=[], group_size=128
    )
    with mock.patch("sglang.srt.layers.quantization.w4afp8.W4AFp8Config", mock.Mock(from_config=lambda _: settings)):
        layer, weights = experts(sglang, device, source)
    w13, w2 = process(layer, weights)
    assert str(w2.config) == str(as_it_runs("int4-g128-afp8", device))
    check_experts(layer, w13, w2)


def test_the_runner_backend_for_deepseeks_mxfp4(sglang, device):
    """With `--moe-runner-backend humming`, SGLang's FP8 method loads the experts, as signed bytes and E8M0."""

    def source(n, k, seed):
        return {"quant_method": "mxfp4"}, *module("quark-mxfp4", n, k, seed)[1:]

    layer, weights = experts(sglang, device, source)
    for name, parameter in layer.named_parameters():
        parameter.data = parameter.data.view(torch.float8_e8m0fnu if "scale" in name else torch.int8)
    prepare = sglang.quantization_humming_utils.prepare_humming_moe_layer
    with variable("INPUT_QUANT_CONFIG", FP8):
        w13, w2 = process(layer, weights, lambda layer: prepare(layer, {"quant_method": "mxfp4"}))
    assert str(w2.config) == str(as_it_runs("mxfp4-afp8", device))
    check_experts(layer, w13, w2)


def test_fp8_rows_as_deepep_sends_them(sglang, device):
    skip_if_unsupported(BF16, device, DENSE["fp8-128"])
    layer, weights = experts(sglang, device, named("fp8-128"), ranks=2)
    with mock.patch.object(sglang.quantization_humming_utils, "configure_humming_deepep_dispatch", lambda layer: True):
        w13, w2 = process(layer, weights)
    layer._humming_uses_deepep_fp8_dispatch = True
    counts, room = torch.tensor([5, 0, 2], dtype=torch.int32, device=device), 6
    x = torch.randn(COUNT * room, HIDDEN, device=device).to(BF16)
    codes, scales = quantize_inputs(x, w13.config, None)
    topk_weights, ids = random_routing(4, COUNT, 2, device)
    sent = SimpleNamespace(hidden_states=codes.view(COUNT, room, -1), hidden_states_scale=scales.view(COUNT, room, -1))
    vars(sent).update(topk_ids=ids, topk_weights=topk_weights, masked_m=counts, expected_m=3)

    runner = sglang.moe_moe_runner_humming
    info, config = runner.HummingMoeQuantInfo(layer=layer), layer.moe_runner_config
    core = runner.HummingRunnerCore(config)
    y = core.run(runner.pre_permute_deepep_ll_to_humming(sent, info, config, {}), info, {}).hidden_states
    owners, rows = (torch.arange(room, device=device) < counts[:, None]).nonzero().T
    assert_estimate(y[owners, rows], routes(w13, w2, x.view(COUNT, room, -1)[owners, rows], owners))
