"""Into Marlin's layout and out of it: repacks, helpers, the original Layer, `Linear.from_marlin` and checkpoints."""

import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import humming
from humming import marlin
from humming.schema import CheckpointError
from tests.cli.test_cli import inspected
from tests.support import writers
from tests.support.marlin_reference import (
    BF16,
    F16,
    FORMATS,
    TYPE_IDS,
    awq_words,
    channel_order,
    columns_for,
    gptq_words,
    group_order,
    interleaved,
    place_codes,
    random_weight,
    with_dtypes,
)
from tests.support.reference import assert_product, assert_weight, to_stream
from tests.support.tiny import assert_logits_match, quantized_layers, save_tiny

ops = torch.ops.humming
SIZES = dict(bits=st.sampled_from([4, 8]), k=st.sampled_from([64, 192, 256]), n=st.sampled_from([64, 128, 320]))


@given(**SIZES, chunk=st.sampled_from([1, 5 * 16 * 64, 2**23]), calls=st.sampled_from([marlin, ops]))
def test_repacks(device, monkeypatch, bits, k, n, chunk, calls):
    monkeypatch.setattr(marlin.repack, "CHUNK_CODES", chunk)
    codes = torch.randint(2**bits, (3, k, n), device=device)
    perm = torch.randperm(k, device=device).int()
    gptq, awq, expected = (torch.stack([f(q, bits) for q in codes]) for f in (gptq_words, awq_words, place_codes))
    assert torch.equal(calls.gptq_marlin_moe_repack(gptq, k, n, bits), expected)
    assert torch.equal(calls.awq_marlin_moe_repack(awq, k, n, bits), expected)
    assert torch.equal(calls.gptq_marlin_repack(gptq[1].T.contiguous().T, k, n, bits), expected[1])
    assert torch.equal(calls.awq_marlin_repack(awq[1].T.contiguous().T, k, n, bits), expected[1])
    assert torch.equal(calls.gptq_marlin_repack_v1(gptq[2], perm[:0], k, n, bits), expected[2])
    assert torch.equal(calls.gptq_marlin_repack_v1(gptq[0], perm, k, n, bits), place_codes(codes[0, perm], bits))


@given(**SIZES, groups=st.sampled_from([1, 2]), calls=st.sampled_from([marlin, ops]))
def test_helpers(device, bits, k, n, groups, calls):
    column = torch.arange(n, device=device)
    s = torch.randn(3, groups, n, device=device).half()
    expected = s[..., (group_order if groups > 1 else channel_order)(column)]
    for size in [k // 2] if groups > 1 else [-1, k, 2 * k]:
        assert torch.equal(calls.marlin_permute_scales(s[0], k, n, size), expected[0])
        assert torch.equal(calls.marlin_moe_permute_scales(s, k, n, size), expected)
    assert torch.equal(calls.marlin_permute_bias(s[:, 0]), s[:, 0, channel_order(column)])

    z = torch.randint(2**bits, (groups, n), device=device)
    expected = to_stream(z[:, group_order(interleaved(column, bits))], bits)
    packed = awq_words(z, bits)
    assert torch.equal(calls.marlin_zero_points(z.int(), groups, n, bits), expected)
    assert torch.equal(calls.awq_to_marlin_zero_points(packed, groups, n, bits), expected)
    assert torch.equal(calls.moe_awq_to_marlin_zero_points(packed.expand(2, -1, -1), groups, n, bits)[1], expected)


def test_repacks_and_helpers_compile(device):
    codes = torch.randint(16, (128, 64), device=device)
    perm = torch.randperm(128, device=device).int()
    gptq = gptq_words(codes, 4)
    awq = awq_words(codes, 4)
    s = torch.randn(4, 64, device=device).half()
    torch.library.opcheck(ops.gptq_marlin_repack_v1.default, (gptq, perm, 128, 64, 4))
    torch.library.opcheck(ops.awq_marlin_moe_repack.default, (awq[None], 128, 64, 4))

    def prepare(calls):
        return (
            calls.gptq_marlin_repack_v1(gptq, perm, 128, 64, 4),
            calls.awq_marlin_repack(awq, 128, 64, 4),
            calls.marlin_permute_scales(s, 128, 64, 32),
            calls.awq_to_marlin_zero_points(awq[:4], 4, 64, 4),
        )

    compiled = torch.compile(lambda: (prepare(marlin), prepare(ops)), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(), (prepare(marlin),) * 2, rtol=0, atol=0)


WORDS = torch.zeros(16, 64, dtype=torch.int32)
ORDER = torch.arange(128)
ONES = torch.ones(2, 64).half()


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("gptq_marlin_repack", (WORDS, 128, 64, 3), "num_bits must be 4 or 8, got 3"),
        ("gptq_marlin_repack", (WORDS, 128, 128, 4), r"must be torch.int32 \[16, 128\], got torch.int32 \[16, 64\]"),
        ("gptq_marlin_repack", (WORDS.long(), 128, 64, 4), "got torch.int64"),
        ("gptq_marlin_repack", (WORDS[:2], 16, 64, 4), "multiples of 64.*got 64 and 16"),
        ("gptq_marlin_moe_repack", (WORDS, 128, 64, 4), r"got torch.int32 \[16, 64\]"),
        ("awq_marlin_repack", (WORDS, 128, 64, 4), r"\[128, 8\]"),
        ("awq_marlin_repack", (WORDS, 128, 64, 4, True), "is_a_8bit"),
        ("gptq_marlin_repack_v1", (WORDS, None, 128, 64, 4, True), "is_a_8bit"),
        ("gptq_marlin_repack_v1", (WORDS, ORDER[:64], 128, 64, 4), r"perm must be empty or torch.int32 \[128\]"),
        ("gptq_marlin_repack_v1", (WORDS, ORDER + 1, 128, 64, 4), "each of 0 to 127 once, but lacks 0"),
        ("gptq_marlin_repack_v1", (WORDS, ORDER.clamp_max(100), 128, 64, 4), "lacks 101"),
        ("marlin_permute_scales", (ONES, 64, 128, 32), r"s must have shape \[groups, 128\], got \[2, 64\]"),
        ("marlin_permute_scales", (ONES, 64, 64, 32, True), "is_a_8bit"),
        ("marlin_permute_bias", (ONES[0, :48],), "a multiple of 32 output channels"),
        ("marlin_zero_points", (ONES, 2, 64, 4), "zp must be integers"),
        ("fp8_fused_exponent_bias_into_scales", (ONES.float(),), "float16 or bfloat16, got torch.float32"),
        ("nvfp4_marlin_process_scales", (-ONES,), "from 0 to 448, got -1"),
        ("nvfp4_marlin_process_scales", (ONES, 512), "scale_factor must .* got 512"),
        ("Layer", (128, 256, 64), "groupsize must be -1 or 128, got 64"),
        ("Layer", (128, 128), "got 128 and 128"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(marlin, function)(*arguments)


# ---- The original package ----


@pytest.mark.parametrize(("k", "groupsize"), [(256, -1), (384, 128), (128, 128)])
def test_the_original_layer(device, k, groupsize):
    groups = max(k // groupsize, 1)
    column = torch.arange(256, device=device)
    codes = torch.randint(16, (k, 256), device=device)
    scales = (torch.rand(256, groups, device=device) + 1).half() / 64
    scales[3] = 0
    codes[:, 3] = 8
    weight = (codes.T - 8) * scales.double().repeat_interleave(k // groups, 1)
    linear = torch.nn.Linear(k, 256, bias=False, dtype=F16, device=device)
    linear.weight.data = (weight * (1 + (codes.T % 15 == 0))).half()  # the extremes are clamped back
    packed = marlin.Layer(k, 256, groupsize)
    layer = marlin.Layer(k, 256, groupsize).to(device)
    packed.pack(linear, scales)
    assert list(packed.state_dict()) == ["B", "s"] and (layer.k, layer.n, layer.groupsize) == (k, 256, k // groups)
    layer.load_state_dict(packed.state_dict())
    assert torch.equal(layer.B, place_codes(codes, 4))
    assert torch.equal(layer.s, scales.T[:, (group_order if groups > 1 else channel_order)(column)])

    a = torch.randn(2, 3, k, device=device).half()
    assert_product(layer(a), a, weight)
    c = a.new_empty(3, 256)
    assert marlin.mul(a[0], layer.B, c, layer.s, layer.workspace, 64, 256, 100, 8) is None
    assert_product(c, a[0], weight)
    marlin.mul(a[0, :0], layer.B, c[:0], layer.s, layer.workspace)
    assert layer(a[:0]).shape == (0, 3, 256) and layer.workspace.tolist() == [0] * 32
    with pytest.raises(RuntimeError, match="workspace must have at least 32 entries, got 31"):
        marlin.mul(a[0], layer.B, c, layer.s, layer.workspace[1:])
    with pytest.raises(ValueError, match="scales must have shape"):
        layer.pack(linear, scales[:128])
    with pytest.raises(ValueError, match="linear.weight must be torch.float16"):
        layer.pack(linear.float(), scales)


def test_replace_linear():
    inner = torch.nn.ModuleDict({"up": torch.nn.Linear(128, 256, bias=False), "head": torch.nn.Linear(256, 10)})
    model = torch.nn.Sequential(inner, torch.nn.Linear(256, 512))
    with pytest.warns(UserWarning, match="^m.1 loses its bias"):
        marlin.replace_linear(model, lambda name: name != "m.0.head", 128, "m")
    assert [type(each) for each in (*inner.values(), model[1])] == [marlin.Layer, torch.nn.Linear, marlin.Layer]
    assert model[1].B.shape == (16, 1024) and model[1].s.shape == (2, 512)


# ---- Converting ----


def from_marlin(weight, **changes):
    left_out = ("values", "bias", "is_zp_float", "is_k_full")
    return humming.Linear.from_marlin(**{key: t for key, t in vars(weight).items() if key not in left_out} | changes)


@pytest.mark.parametrize(("name", "dtype"), with_dtypes(FORMATS))
def test_from_marlin(device, name, dtype):
    weight = random_weight(name, 128, columns_for(name, 192), dtype, device, bias=True)
    layer = from_marlin(weight)
    assert_weight(layer.dequantize(), weight.values)
    assert torch.equal(layer.bias, weight.bias) and layer.dtype == dtype
    assert layer.config.group_size == humming.QuantConfig.parse(name).group_size
    assert "fp4" not in name or layer.config == humming.QuantConfig.parse(name)


@pytest.mark.parametrize(
    ("name", "order"), [("int4-g32-zp", "full"), ("int4-g32", "shard"), ("int8", "full"), ("nvfp4", "full")]
)
def test_from_marlin_in_act_order(device, name, order):
    weight = random_weight(name, 64, 192, F16, device, order=order)
    assert_weight(from_marlin(weight, dtype=F16).dequantize(), weight.values)


def test_from_marlin_runs_mxfp4_under_float16(device):
    weight = random_weight("mxfp4", 64, 128, BF16, device)
    a = torch.randn(3, 128, device=device).half()
    weight.check(from_marlin(weight, dtype=F16)(a), a)


def test_nvfp4_bytes_that_e4m3_lacks_mean_the_same_in_both_paths():
    weight = random_weight("nvfp4", 64, 64, BF16, "cpu")
    a = torch.eye(64, dtype=BF16)
    weight.b_scales.view(torch.uint8).random_(100, 128)
    assert_product(weight(a), a, from_marlin(weight, dtype=BF16).dequantize())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("nvfp4", {}, "dtype must name the activations' type"),
        ("nvfp4", {"global_scale": None}, "global_scale must be given"),
        ("int4", {"b_q_type": 4}, "b_q_type must be one of"),
        ("int4", {"b_q_type": TYPE_IDS["int8"]}, r"b_q_weight must be torch.int32 \[8, 256\]"),
        ("int4-zp", {"b_zeros": None}, "b_zeros must be given"),
        ("int4", {"b_scales": torch.ones(3, 64).half()}, "got 3 rows"),
        ("int4", {"b_scales": torch.ones(200, 64).half()}, "got 200 rows"),
        ("int4", {"b_scales": torch.full((1, 64), torch.nan).half()}, "must be finite"),
        ("int4", {"perm": ORDER}, "got only perm"),
        ("int4-g64", {"perm": ORDER, "g_idx": ORDER}, "g_idx must be from 0 to 1"),
    ],
)
def test_from_marlin_refuses_by_name(name, changes, message):
    with pytest.raises(ValueError, match=message):
        from_marlin(random_weight(name, 64, 128, F16, "cpu"), **changes)


def stored(weight):
    tensors = {"B": weight.b_q_weight, "s": weight.b_scales, "workspace": torch.zeros(16, dtype=torch.int32)}
    return tensors | ({} if weight.bias is None else {"bias": weight.bias})


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("int4-g128", {"quant_method": "marlin", "group_size": 128}),
        ("int4-g128", {"quant_method": "Marlin"}),
        ("int4", {"quant_method": "gptq", "bits": 4, "group_size": -1, "is_marlin_format": True, "desc_act": True}),
        ("int4-g128", {"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": "marlin"}),
        ("int4", {"quant_method": "gptq", "bits": 4, "group_size": 256, "format": "MARLIN"}),
    ],
)
def test_a_checkpoint_in_marlins_layout(tmp_path, name, config):
    weight = random_weight(name, 64, 256, F16, "cpu", bias=True)
    layer = humming.Linear.from_checkpoint(writers.write_layer(tmp_path, config, stored(weight)), writers.MODULE)
    assert_weight(layer.dequantize(), weight.values)
    assert torch.equal(layer.bias, weight.bias)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 8}, "config.json.*8 bits"),
        ({"sym": False}, "config.json.*no zero points"),
        ({"desc_act": True}, "config.json.*no column order"),
        ({"group_size": 64}, r"model.safetensors.*s has shape \[2, 64\]"),
        ({"group_size": 192}, "model.safetensors.*does not divide"),
    ],
)
def test_a_checkpoint_that_contradicts_its_config(tmp_path, changes, message):
    config = {"quant_method": "marlin", "group_size": 128} | changes
    writers.write_layer(tmp_path, config, stored(random_weight("int4-g128", 64, 256, F16, "cpu")))
    with pytest.raises(CheckpointError, match=message):
        humming.Linear.from_checkpoint(tmp_path, writers.MODULE)


def test_a_whole_model(device, tmp_path, capsys):
    sizes = dict(hidden_size=128, intermediate_size=256, num_attention_heads=2, num_key_value_heads=1, head_dim=64)
    source = save_tiny(tmp_path / "float", **sizes)
    folder = tmp_path / "marlin"
    values = {}
    tensors = load_file(source / "model.safetensors")
    for seed, name in enumerate(re.findall(r"(\S+_proj)\.weight", " ".join(tensors))):
        weight = random_weight("int4-g128", *tensors.pop(f"{name}.weight").shape, F16, "cpu", seed)
        tensors = tensors | writers.named(name, stored(weight))
        values[name] = weight.values
    folder.mkdir()
    writers.write_tensors(folder / "model.safetensors", tensors)
    writers.write_json(folder / "config.json", json.loads((source / "config.json").read_text()))
    writers.write_json(folder / "quantize_config.json", {"bits": 4, "group_size": 128, "is_marlin_format": True})
    model = humming.load_model(folder, device=device)
    assert values and quantized_layers(model).keys() == values.keys()
    assert_logits_match(model, source, values)
    status, rows = inspected(folder, capsys, device)
    assert status == 0
    for name, weight in values.items():  # a single group is a channel
        assert rows[name][1] == ("int4" if weight.shape[1] == 128 else "int4-g128")
