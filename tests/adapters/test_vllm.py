"""The calls that vLLM makes, where they need no vLLM; and, in a process of their own, the tests that do."""

import json
import os
import re
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from humming import QuantConfig, dtypes
from humming.forward import humming_forward, may_process_input, may_quant_input
from humming.ops import process_input
from humming.planner import Plan
from humming.quantize import dequantize
from humming.schema import BaseInputSchema, BaseWeightSchema, HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_and_transform_humming_tensors, unpack
from humming.tune import get_heuristics_config
from humming.vllm import plugin
from tests.support import writers
from tests.support.moe_reference import gemm_routing
from tests.support.reference import input_values, quantize_inputs, random_tensors, rotated

RELU2 = "fmaxf(a, 0.f) * fmaxf(a, 0.f)"
N, K = 24, 96


def test_vllms_own_classes_drive_humming():
    """Importing vLLM changes torch and transformers for the whole process."""
    if not os.environ.get("HUMMING_VLLM"):
        pytest.skip("HUMMING_VLLM does not name a folder made by scripts/fetch-vllm")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["OMP_NUM_THREADS"] = "1"  # the layers are tiny, and other tests run beside these
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("in_vllm")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-4000:]


def prepare(name, device, experts=None):
    config = QuantConfig.parse(name)
    tensors = random_tensors(config, N, K, torch.float16, device)[0]
    if experts:
        tensors = {key: t if key == "input_scale" else torch.stack([t] * experts) for key, t in tensors.items()}
    inputs = HummingInputSchema(
        a_dtype=config.activation,
        input_scale_group_size=config.activation_group_size or 0,
        input_quant_mode="static_tensor" if config.activation_scale_type else None,
    )
    return prepare_and_transform_humming_tensors(
        tensors, N, K, HummingWeightSchema.describing(config), inputs, num_experts=experts, torch_dtype=torch.float16
    )


@given(
    name=st.sampled_from(["int4", "int4-h32", "int4-aint8", "int4-afp8-ag32-h16", "int4-aint8-astatic"]),
    rows=st.integers(1, 9),
    width=st.integers(1, 3),
    valid=st.none() | st.integers(0, 30),
    offset=st.integers(0, 4),
)
def test_scatter(device, name, rows, width, valid, offset):
    config, packed = prepare(name, device, experts=2)
    quant = config.layer.quant
    static = packed.get("input_scale")
    x = torch.randn(rows, K + 4, device=device).half()[:, offset : offset + K]
    index = torch.randperm(rows * width, device=device).int().view(rows, width)
    index[1::3, 0] = torch.tensor([-1, -7, 2**30], device=device).int()[: len(index[1::3])]
    count = None if valid is None else torch.tensor([valid], device=device)
    keys = dict(layout="scatter", scatter_idx=index, num_valid_tokens=count, token_scales=static)
    values, scales = may_quant_input(config, x, hadamard_block_size=quant.hadamard_block_size, **keys)
    expected = rotated(x, quant).half()
    if quant.activation:
        codes, expected_scales = quantize_inputs(x, quant, static)
        values, expected = input_values(values, quant, scales), input_values(codes, quant, expected_scales)
    source, slot = ((index >= 0) & (index < min(rows * width, 99 if valid is None else valid))).nonzero().T
    assert len(values) == rows * width and torch.equal(values[index[source, slot]], expected[source])


def test_process_input_needs_no_layer(device):
    x = torch.randn(3, 64, device=device).half()
    y = process_input(x, activation_type="binary_split", activation_impl=f"({RELU2})\n * b")[0]
    assert torch.equal(y, (x[:, :32].float().relu().square() * x[:, 32:]).half())


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("unary", "sinf(a)"),
        ("unary", f"({RELU2}) * b"),
        ("binary_split", RELU2),
        ("binary_split", f"({RELU2}) * b + (1.0f)"),
        ("unary", "__import__('os').abort()"),
    ],
)
def test_unknown_functions_are_refused_by_name(kind, text):
    with pytest.raises(ValueError, match=f"{kind} activation function .{re.escape(text)}. is not supported"):
        may_process_input(
            prepare("int4", "cpu")[0], torch.ones(1, K).half(), activation_type=kind, activation_impl=text
        )


def test_the_block_size_comes_from_the_table_that_vllm_sends_back(device):
    config, packed = prepare("int4-g32", device, experts=3)
    table = get_heuristics_config(config)
    blocks = [next(row[2]["block_shape"][0] for row in table if row[0] < m <= row[1]) for m in (1, 60, 61, 133)]
    assert blocks == [1, 32, 64, 160]
    table[1][2]["block_shape"][0] = 8
    assert get_heuristics_config(config) != table
    routing, owners = gemm_routing("indexed", [9, 0, 3], device, block_size=8)
    del routing["block_size"]
    x = torch.randn(len(owners), K, device=device).half()
    used = owners >= 0
    # Batch-invariant plans give both calls the same bits. Otherwise one of them may take the GEMV kernel.
    forward = partial(humming_forward, config, x, **packed, compute_config='{"use_batch_invariant": true}')
    y = forward(**routing, valid_shape_m=12, tuning_config=json.dumps(table))
    counts = torch.tensor([0, len(x), len(x), len(x)], device=device)  # all experts are alike
    assert torch.equal(y[used], forward(expert_layout=counts)[used])


def test_compute_config_is_read_as_json_and_is_a_constant_to_the_compiler():
    config, packed = prepare("int4", "cpu")
    plans = []

    def record_plan(graph, example_inputs):
        (call,) = graph.graph.find_nodes(op="call_function", target=torch.ops.humming.gemm.no_grad)
        plans.append(call.args[7])
        return graph

    torch.compiler.reset()
    compiled = torch.compile(humming_forward, fullgraph=True, backend=record_plan)
    for settings in (
        {"use_batch_invariant": True},
        {"use_batch_invariant": False, "other": {"use_batch_invariant": True}},
        {"use_f16_accum": True},
    ):
        text = json.dumps(settings, separators=(",", ":\n"))
        compiled(config, torch.ones(1, K).half(), **packed, compute_config=text)
    assert plans == [Plan(batch_invariant=True).code, 0, 0]


@pytest.mark.parametrize("bits", [3, 4])
@pytest.mark.parametrize(
    ("family", "leaf"), [(writers.gptq, "qzeros"), (writers.compressed_tensors, "weight_zero_point")]
)
def test_zero_points_that_the_config_denies_are_refused(family, leaf, bits):
    weight = writers.random_weight(bits, n=40)
    config, tensors = family(weight)
    keys = {"num_bits": bits, "group_size": 32, "sym": True}
    schema = BaseWeightSchema.from_config(config | keys)
    schema.get_tensors_attrs(40, 128, torch.float16)
    with pytest.raises(ValueError, match=f"{leaf} holds zero points"):
        schema.process_loaded_weight(tensors[leaf], leaf)
    weight.zeros.fill_(2 ** (bits - 1))
    assert schema.process_loaded_weight(family(weight)[1][leaf], leaf).tolist() == [0]


def test_bad_calls():
    (config, packed) = prepare("int4", "cpu", experts=2)
    x = torch.ones(1, K).half()
    for call, message in [
        (lambda: humming_forward(config, x, packed["weight"]), "weight_scale_2 must be"),
        (lambda: humming_forward(config, x, **packed), "tuning_config must be"),
        (lambda: may_process_input(config, x, hadamard_block_size=3), "hadamard_block_size must be.*got 3"),
        (lambda: may_process_input(config, x, layout="scatter"), "'scatter' without scatter_idx"),
        (lambda: may_process_input(config, x, activation_type="ternary"), "activation_type must be"),
        (lambda: process_input(x, quant_mode="dynamic_token"), "quant_mode must be 'none'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("weight", "keys", "is_compatible"),
    [
        ("int4-g128", {}, True),
        ("int4-g128", dict(a_dtype="bfloat16"), True),
        ("int4-g128", dict(a_dtype="float16"), False),
        ("int8", dict(a_dtype="int8", input_quant_mode="static_tensor"), True),
        ("int8", dict(a_dtype="float8e4m3"), False),
        ("int4", dict(a_dtype="int4"), False),
        ("int4", dict(a_dtype="int8", input_scale_group_size=16), False),
        ("int4", dict(a_dtype="int8", input_scale_group_size=32, input_quant_mode="dynamic_group_token"), False),
        ("mxfp4", dict(a_dtype="float4e2m1", input_scale_group_size=32), False),
        ("fp8", dict(a_dtype="float8e3m4"), False),
        ("nvfp4", dict(a_dtype="float8e4m3"), False),
    ],
)
def test_is_compatible_with(weight, keys, is_compatible):
    schema = HummingWeightSchema.describing(QuantConfig.parse(weight))
    assert HummingInputSchema(**keys).is_compatible_with(schema, torch.bfloat16) == is_compatible


def test_a_checkpoints_short_keys_describe_only_its_weights():
    config = {"quant_method": "humming", "dtype": "int8", "group_size": 128}
    assert BaseWeightSchema.from_config(config).b_dtype == dtypes.uint8 != dtypes.int8
    assert BaseInputSchema.from_config(config).to_humming_schema(torch.float16) == HummingInputSchema()
    assert HummingInputSchema.from_config(config) == HummingInputSchema(a_dtype="int8", input_scale_group_size=128)


@given(k=st.sampled_from([32, 72, 256]), spread=st.integers(0, 40), lowest=st.integers(0, 100), seed=st.integers(0, 9))
def test_mxfp4_under_fp8_packs_alike_whatever_its_values(device, k, spread, lowest, seed):
    config = QuantConfig.parse("mxfp4")
    random = torch.Generator().manual_seed(seed)
    codes = torch.randint(-(2**31), 2**31, (N, k // 8), dtype=torch.int32, generator=random)
    exponents = torch.randint(lowest, lowest + spread + 1, (N, -(-k // 32)), dtype=torch.uint8, generator=random)
    codes[0, :4], exponents[0, 0] = 0x08080808, 200  # the scale of a group of zeros does not count

    def pack(scales):
        tensors = {"weight": codes.to(device), "weight_scale": scales.to(device)}
        schemas = HummingWeightSchema.describing(config), HummingInputSchema(a_dtype="float8e4m3")
        return prepare_and_transform_humming_tensors(tensors, N, k, *schemas, torch_dtype=torch.bfloat16)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        prepared, packed = pack(exponents)
    usual, usual_packed = pack(torch.full_like(exponents, 127))
    assert (prepared.format_code, packed["weight"].shape) == (usual.format_code, usual_packed["weight"].shape)

    kept = unpack(prepared.layer, {"weight": packed["weight"], "weight_scale": packed["weight_scale_2"]})
    actual = dequantize(kept, config, N, k).double().cpu()
    weight = dequantize({"weight": codes, "weight_scale": exponents}, config, N, k).double()
    scales = (2.0 ** (exponents.double() - 127)).repeat_interleave(32, 1)[:, :k]
    largest = scales.where(weight != 0, 0).amax(1, keepdim=True)
    assert ((actual - weight).abs() <= 2**-13 * largest * (scales < 2**-11 * largest)).all()
    assert bool(caught) == bool((weight.where(scales < 2**-11 * largest, 0) != 0).any())


@pytest.mark.parametrize(
    ("version", "switch", "count"),
    [
        *(("0.35.0", switch, count) for switch, count in (("", 4), ("1", 4), ("0", 1))),
        ("0.35.2+cu130", "", 4),
        *((version, "1", 0) for version in ("0.34.1", "0.36.0", "0.350.0", "0.35.1rc1.dev7+g4cc0dd4", "dev")),
    ],
)
def test_the_plugin_follows_its_switch_and_steps_aside_for_other_versions(monkeypatch, caplog, version, switch, count):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    monkeypatch.setenv("HUMMING_VLLM_FUSED_MOE", switch)
    assert len(plugin.extensions()) == count
    assert [version in line for line in caplog.messages] == [True] * (count == 0)


def test_the_plugins_switch_is_checked(monkeypatch):
    monkeypatch.setenv("HUMMING_VLLM_FUSED_MOE", "off")
    with pytest.raises(ValueError, match="HUMMING_VLLM_FUSED_MOE must be 0 or 1, got 'off'"):
        plugin.extensions()
