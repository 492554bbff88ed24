"""The checkpoint readers, against files that the real tools wrote and files that tests/support/writers.py writes."""

import itertools
import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import humming
from humming.schema import Checkpoint, CheckpointError, read_linear
from humming.standard import dequantize
from tests.support import writers
from tests.support.reference import DTYPES, assert_layer, assert_product, assert_weight, skip_if_unsupported
from tests.support.writers import (
    MODULE,
    SCHEMES,
    autoround,
    awq,
    compressed_tensors,
    gptq,
    named,
    random_weight,
    scheme,
    write_json,
    write_layer,
    write_tensors,
)

# A checkpoint that stores its experts as ordinary modules is read like a dense one.
FIXTURES = """
    autoround_attn4_mlp2 autoround_ct_moe_attn4_mlp2 autoround_w3_g64_asym autoround_w4_g128_asym awq_moe_w4_g128
    awq_w4_g128 awq_w4_g32 bitnet_autobitlinear bitnet_bitlinear ct_2025_w3a16_g128_naive ct_2025_w3a16_g128_padded
    ct_2025_w4a16_g128_actorder_group ct_fp8_block ct_fp8_channel_dynamic ct_fp8_tensor_static ct_mixed_fp8_attn_w4_mlp
    ct_moe_fp8_tensor_static ct_moe_nvfp4 ct_moe_w8a8_int_dynamic ct_mxfp4 ct_mxfp8 ct_nvfp4 ct_w2a16_g32_asym
    ct_w3a16_g128_sym ct_w4a16_g128_asym ct_w4a16_g128_sym ct_w4a8_fp8 ct_w4a8_int ct_w8a16_channel_sym
    ct_w8a8_int_dynamic ct_w8a8_int_static fp8_block fp8_block_n192 fp8_moe_block gptq_dynamic gptq_moe_w4_g128_sym
    gptq_v2_w4_g128_asym gptq_w2_g32_sym gptq_w3_g128_asym gptq_w4_g128_sym gptq_w4_g128_sym_descact gptq_w4_g32_asym
    gptq_w4_g32_asym_zero_wrap gptq_w8_channel_sym modelopt_fp8 modelopt_moe_nvfp4 modelopt_mxfp8 modelopt_nvfp4
"""

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # none of these files contradicts itself


def read_values(folder):
    read = read_linear(folder, MODULE)
    return dequantize(read.tensors, read.config, read.shape_n, read.shape_k)


def assert_reads(folder, weight):
    """A code of 9 signed bits times an fp16 scale fits float32, so the decoding must be exact."""
    torch.testing.assert_close(read_values(folder).double(), weight.values(), rtol=0, atol=0)
    return read_linear(folder, MODULE)


def assert_refused(folder, file, cause):
    with pytest.raises(CheckpointError, match=f"{re.escape(file)}: .*{re.escape(MODULE)}.*{cause}"):
        read_linear(folder, MODULE)


def expected_weights(folder):
    weights = load_file(folder / "expected.safetensors")
    return {name.removesuffix(".weight"): weight for name, weight in weights.items()}


@pytest.mark.parametrize("name", FIXTURES.split())
@pytest.mark.parametrize("dtype", DTYPES)
def test_fixture_decodes_and_multiplies(fixtures, name, dtype, device):
    skip_if_unsupported(dtype, device)
    expected, stored = expected_weights(fixtures / name), load_file(fixtures / name / "model.safetensors")
    assert expected
    for module, weight in expected.items():
        layer = humming.Linear.from_checkpoint(fixtures / name, module, dtype, device, activation=None)
        values = layer.dequantize().double()
        # The tool rounded its own decoding to 16 bits.
        assert ((values.cpu() - weight).abs() <= 2**-7 * weight.abs().amax(1, keepdim=True)).all()
        x = torch.randn(3, layer.in_features, generator=torch.Generator().manual_seed(0)).to(device, dtype)
        bias = stored.get(f"{module}.bias")
        assert_product(layer(x), x, values, None if bias is None else bias.to(device, dtype))


@pytest.mark.parametrize("name", SCHEMES)
def test_scheme_decodes_and_multiplies(tmp_path, name, device):
    config, tensors, values = scheme(name)
    bias, x = torch.randn(len(values)).half(), torch.randn(3, values.shape[1]).half().to(device)
    write_layer(tmp_path, config, tensors | {"bias": bias, "k_scale": torch.tensor(7.0)})
    layer = humming.Linear.from_checkpoint(tmp_path, MODULE, device=device, activation=None)
    assert_weight(layer.dequantize().cpu(), values)
    assert_product(layer(x), x, values.to(device), bias.to(device))


@settings(max_examples=60)
@given(st.sampled_from(list(SCHEMES)), st.integers(1, 9), st.integers(1, 6), st.integers(0, 99))
def test_any_shape_of_any_scheme(tmp_path_factory, name, rows, columns, seed):
    config, tensors, values = scheme(name, 8 * rows, 32 * columns, seed)
    assert_weight(read_values(write_layer(tmp_path_factory.mktemp("layer"), config, tensors)), values)


@pytest.mark.parametrize(("name", "k"), [("ct-int8", 33), ("ct-naive-int3", 67), ("ct-nvfp4", 18), ("bitnet", 7)])
def test_rows_that_end_inside_a_word(tmp_path, name, k):
    config, tensors, values = scheme(name, 4, k)
    assert_weight(humming.Linear.from_checkpoint(write_layer(tmp_path, config, tensors), MODULE).dequantize(), values)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("layout", ["gptq", "gptq_v2", "gptq_p"])
@pytest.mark.parametrize("writer", ["autogptq", "gptqmodel:7.7.0"])
def test_gptq_layouts(tmp_path, bits, layout, writer):
    weight = random_weight(bits)
    assert_reads(write_layer(tmp_path, *gptq(weight, layout, writer)), weight)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("packing", [writers.stream, writers.padded])
def test_compressed_tensors_packings(tmp_path, bits, packing):
    weight = random_weight(bits, n=21)
    assert_reads(write_layer(tmp_path, *compressed_tensors(weight, packing)), weight)


@settings(max_examples=60)
@given(st.sampled_from([gptq, awq, compressed_tensors]), st.data())
def test_any_weight_survives_its_file(tmp_path_factory, family, data):
    weight = random_weight(
        bits=4 if family is awq else data.draw(st.integers(1, 8)),
        n=32 * data.draw(st.integers(1, 2)),
        k=32 * data.draw(st.integers(1, 7)),
        group_size=data.draw(st.sampled_from([-1, 16, 32, 64, 128])),
        symmetric=data.draw(st.booleans()),
        shuffled=family is not awq and data.draw(st.booleans()),
        seed=data.draw(st.integers(0, 99)),
    )
    read = assert_reads(write_layer(tmp_path_factory.mktemp("layer"), *family(weight)), weight)
    assert read.config.zero_point != weight.symmetric
    assert ("g_idx" in read.tensors) == bool((weight.groups.diff() < 0).any())


def test_gptq_without_a_group_index(tmp_path):
    weight = random_weight(3)
    config, tensors = gptq(weight)
    del tensors["g_idx"]
    assert_reads(write_layer(tmp_path, config, tensors), weight)
    assert_refused(write_layer(tmp_path, config | {"desc_act": True}, tensors), "safetensors", "g_idx is missing")


def test_gptq_dynamic_rules(tmp_path):
    weight = random_weight(8, group_size=64)
    config, tensors = gptq(weight)
    rules = {"up_proj": {"bits": 2}, r"+:model\..*mlp": {"bits": 8, "group_size": 64, "sym": None}, ".*": {"bits": 3}}
    config |= {"bits": 4, "group_size": 128}
    assert_reads(write_layer(tmp_path, config | {"dynamic": rules}, tensors), weight)
    write_layer(tmp_path, config | {"dynamic": rules | {"-:.*up_proj": {}}}, tensors)
    assert_refused(tmp_path, "config.json", "leaves this module unquantized")


def test_awq_skip_list_does_not_hide_a_quantized_module(tmp_path):
    weight = random_weight()
    config, tensors = awq(weight)
    assert_reads(write_layer(tmp_path, config | {"modules_to_not_convert": ["mlp.up"]}, tensors), weight)


@pytest.mark.parametrize(
    ("loser", "winner"), [("Linear", "re:.*up_"), ("re:.*up_", MODULE), ("re:up_proj", "Linear"), ("model", "Linear")]
)
def test_compressed_tensors_closest_target_wins(tmp_path, loser, winner):
    weight = random_weight()
    config, tensors = compressed_tensors(weight)
    group = config["config_groups"]["group_0"] | {"targets": [winner], "format": "pack-quantized"}
    config["config_groups"] = {"a": {"targets": [loser], "weights": {"num_bits": 8}}, "b": group}
    assert_reads(write_layer(tmp_path, config | {"format": "mixed-precision"}, tensors), weight)
    write_layer(tmp_path, config | {"ignore": ["re:.*mlp"]}, tensors)
    assert_refused(tmp_path, "config.json", "leaves this module unquantized")


@pytest.mark.parametrize("strategy", ["tensor", "block"])
def test_compressed_tensors_scales_shared_by_rows(tmp_path, strategy):
    rows, group_size = (40, -1) if strategy == "tensor" else (16, 32)
    weight = random_weight(n=40, group_size=group_size)
    first_of_tile = torch.arange(40) // rows * rows
    weight.scales, weight.zeros = weight.scales[first_of_tile], weight.zeros.flip(0)[first_of_tile]
    config, tensors = compressed_tensors(weight)
    config["config_groups"]["group_0"]["weights"] |= {"strategy": strategy, "block_structure": [16, 32]}
    tensors["weight_scale"] = weight.scales[::rows].squeeze()
    tensors["weight_zero_point"] = (weight.zeros[::rows] - 8).to(torch.int8).squeeze()
    assert_reads(write_layer(tmp_path, config, tensors), weight)


def test_compressed_tensors_packing_is_not_guessed(tmp_path):
    write_layer(tmp_path, *compressed_tensors(random_weight(5, k=48, group_size=16)))
    assert_refused(tmp_path, "model.safetensors", "both packings")


def test_compressed_tensors_groups_have_their_own_formats(tmp_path):
    (config, tensors, values), other = scheme("ct-nvfp4"), scheme("ct-fp8-block")[0]
    config["config_groups"] = {
        target: each["config_groups"]["group_0"] | {"targets": [target], "format": each["format"]}
        for target, each in (("Linear", other), ("re:.*mlp", config))
    }
    assert_weight(read_values(write_layer(tmp_path, config | {"format": "mixed-precision"}, tensors)), values)


@pytest.mark.parametrize(
    ("packing", "bits"),
    [
        *itertools.product(["auto_round:auto_awq", "auto_round:awq", "auto_round:gptq", "auto"], [4]),
        *itertools.product(["auto_round", "auto_round:auto_gptq", "auto_round:gptqmodel"], [2, 3, 4, 8]),
    ],
)
def test_autoround_packings(tmp_path, packing, bits):
    weight = random_weight(bits)
    assert_reads(write_layer(tmp_path, *autoround(weight, packing)), weight)


def test_autoround_extra_config(tmp_path):
    weight = random_weight(8, group_size=64)
    config, tensors = autoround(weight)
    config |= {"bits": 2, "group_size": 128}
    right, wrong = {"bits": 8, "group_size": 64, "sym": None}, {"bits": 4}
    for rules in ({"self_attn": wrong, r"\d\.mlp": right, "up_proj": wrong}, {"mlp": wrong, MODULE: right}):
        assert_reads(write_layer(tmp_path, config | {"extra_config": rules}, tensors), weight)
    write_layer(tmp_path, config | {"extra_config": {"mlp": {"bits": 16, "data_type": "float"}}}, tensors)
    assert_refused(tmp_path, "config.json", "leaves this module unquantized")


def test_compressed_tensors_class_targets(tmp_path):
    weight = random_weight()
    config, tensors = compressed_tensors(weight)
    groups = config["config_groups"]
    groups["a"], groups["group_0"] = groups["group_0"] | {"targets": ["Embedding"]}, {"targets": ["Linear"]}
    read = Checkpoint(write_layer(tmp_path, config, tensors)).read_linear(MODULE, kind="Embedding")
    assert_weight(dequantize(read.tensors, read.config, *read.shape), weight.values())
    assert_refused(tmp_path, "config.json", "has no weights")


@pytest.mark.parametrize("leaf", ["weight_scale_inv", "weight_scale", "scale", "qscale_weight"])
@pytest.mark.parametrize("fmt", ["e4m3", "float8_e4m3fn"])
def test_fp8_spellings(tmp_path, leaf, fmt):
    config, tensors, values = scheme("fp8-block")
    tensors[leaf] = tensors.pop("weight_scale_inv")
    assert_weight(read_values(write_layer(tmp_path, config | {"fmt": fmt}, tensors)), values)


@pytest.mark.parametrize(
    ("in_model", "in_method", "kind", "scale_dtype"),
    [
        ({"expert_dtype": "fp4"}, {}, writers.E2M1, torch.float8_e8m0fnu),
        ({}, {"expert_dtype": "fp4"}, writers.E2M1, torch.float32),
        ({}, {"routed_experts_quant_method": "mxfp4"}, writers.E2M1, torch.uint8),
        ({}, {"store_dtype": "mxfp4"}, writers.E2M1, torch.uint8),
        ({"expert_dtype": "fp8"}, {"routed_experts_quant_method": "mxfp8"}, writers.E4M3, torch.uint8),
    ],
)
def test_fp8_routed_experts_in_another_format(tmp_path, in_model, in_method, kind, scale_dtype):
    config, dense, dense_values = scheme("fp8-block")
    codes, scale, values = writers.random_rows(8, 64, 0, kind, (1, 32), scale_dtype)
    routed = {"weight": codes.view(torch.int8) if kind == writers.E2M1 else codes, "scale": scale}
    modules = {"mlp.experts.0.w1": (routed, values), "mlp.shared_experts.0.w1": (dense, dense_values)}
    write_json(tmp_path / "config.json", in_model | {"quantization_config": config | in_method})
    stored = {name: t for module, (tensors, _) in modules.items() for name, t in named(module, tensors).items()}
    write_tensors(tmp_path / "model.safetensors", stored)
    for module, (_, expected) in modules.items():
        assert_weight(humming.Linear.from_checkpoint(tmp_path, module).dequantize(), expected)


def test_modelopt_side_file_with_an_algorithm_per_module(tmp_path):
    _, tensors, values = scheme("modelopt-nvfp4")
    write_layer(tmp_path, None, tensors)
    layers = {"lm_head": {"quant_algo": "FP8"}, MODULE: {"quant_algo": "NVFP4", "group_size": 16}}
    by_parent = {"model.layers.0.mlp.up": layers["lm_head"], "model.layers.0.mlp": layers[MODULE]}
    mixed = [{"quant_algo": "MIXED_PRECISION", "quantized_layers": each} for each in (layers, by_parent)]
    for content in (layers[MODULE], *mixed):
        write_json(tmp_path / "hf_quant_config.json", {"quantization": content})
        assert_weight(read_values(tmp_path), values)


def test_quark_overrides(tmp_path):
    (config, tensors, values), other = scheme("quark-mxfp4"), scheme("quark-fp8")[0]
    right, wrong = config["global_quant_config"], other["global_quant_config"]
    by_name = {"layer_quant_config": {"up_proj": wrong, "*.up_proj": right, "*": wrong}}
    for overrides in (by_name, {"layer_type_quant_config": {"Linear": right}}):
        assert_weight(read_values(write_layer(tmp_path, other | overrides, tensors)), values)


def activation_options(config):
    return str(config).removeprefix(str(config.without_activation())).lstrip("-")


FIXTURE_ACTIVATIONS = {
    "aint8": "bitnet_autobitlinear bitnet_bitlinear ct_moe_w8a8_int_dynamic ct_w4a8_int ct_w8a8_int_dynamic",
    "aint8-astatic": "ct_w8a8_int_static",
    "afp8": "ct_fp8_channel_dynamic ct_w4a8_fp8",
    "afp8-astatic": "ct_fp8_tensor_static ct_moe_fp8_tensor_static modelopt_fp8",
    "afp8-ag128": "ct_fp8_block fp8_block fp8_block_n192 fp8_moe_block",
    "afp8-ag32-apow2": "ct_mxfp8 modelopt_mxfp8",
}


@pytest.mark.parametrize("name", FIXTURES.split())
def test_fixture_activations(fixtures, name, device):
    stored = load_file(fixtures / name / "model.safetensors")
    options = next((options for options, names in FIXTURE_ACTIVATIONS.items() if name in names.split()), "")
    for module in expected_weights(fixtures / name):
        layer = humming.Linear.from_checkpoint(fixtures / name, module)
        is_mixed_fp8 = name == "ct_mixed_fp8_attn_w4_mlp" and "self_attn" in module
        assert activation_options(layer.config) == ("afp8" if is_mixed_fp8 else options)
        if "static" in options:
            assert layer.state_dict()["input_scale"].item() == stored[f"{module}.input_scale"].item()
        if layer.config.activation:
            x = torch.randn(3, layer.in_features).to(device, torch.float16)
            assert_layer(layer.to(device, torch.float16), x, layer.dequantize())


def test_named_activation_overrides_the_checkpoint(tmp_path):
    write_layer(tmp_path, *scheme("ct-fp8-block")[:2])
    layer = humming.Linear.from_checkpoint(tmp_path, MODULE, activation="bfloat16")
    assert (layer.dtype, layer.config.activation) == (torch.bfloat16, None)
    with pytest.raises(ValueError, match=r"activation='int8'.* not supported"):
        humming.Linear.from_checkpoint(tmp_path, MODULE, activation="int8")


def ct_inputs(**keys):
    config = scheme("ct-int8")[0]
    return {"config_groups": {"a": config["config_groups"]["group_0"] | {"input_activations": keys}}}


def quark_inputs(name, **keys):
    return {"global_quant_config": scheme(name)[0]["global_quant_config"] | {"input_tensors": keys}}


@pytest.mark.parametrize(
    ("name", "change", "options"),
    [
        ("ct-int8", ct_inputs(dynamic=True, strategy="tensor"), "aint8-atensor"),
        ("ct-int8", ct_inputs(dynamic=True, strategy="group", group_size=32), "aint8-ag32"),
        ("ct-int8", ct_inputs(strategy="tensor", symmetric=False), "aint8-astatic-azp"),
        ("ct-int8", ct_inputs(dynamic=True, strategy="token", symmetric=False), ""),
        ("ct-int8", ct_inputs(dynamic=False, strategy="group", group_size=32), ""),
        ("ct-int8", ct_inputs(dynamic=True, strategy="token", num_bits=4), ""),
        ("ct-int8", ct_inputs(dynamic=True, strategy="token", type="float"), ""),
        ("fp8-tensor", {}, "afp8"),
        ("fp8-tensor", {"activation_scheme": "static"}, "afp8-astatic"),
        ("fp8-ue8m0", {"scale_fmt": "ue8m0"}, "afp8-ag32-apow2"),
        ("modelopt-fp8-channel", {}, "afp8"),
        ("autoround", {"act_bits": 8, "act_data_type": "int"}, "aint8"),
        ("autoround", {"act_bits": 8, "act_dynamic": False}, ""),
        ("quark-fp8", quark_inputs("quark-fp8", dtype="fp8_e4m3", qscheme="per_tensor"), "afp8-astatic"),
        ("quark-fp8", quark_inputs("quark-fp8", dtype="fp8_e4m3", qscheme="per_channel", is_dynamic=True), "afp8"),
        (
            "quark-mxfp4",
            quark_inputs("quark-mxfp4", dtype="fp4", qscheme="per_group", group_size=32, is_dynamic=True),
            "amxfp4",
        ),
    ],
)
def test_activation_schemes(tmp_path, name, change, options):
    config, tensors, _ = scheme(name)
    static = {"input_scale": torch.tensor(0.25), "input_zero_point": torch.tensor([-3 * ("azp" in options)]).char()}
    read = read_linear(
        write_layer(tmp_path, config | change, tensors | (static if "static" in options else {})), MODULE
    )
    assert activation_options(read.config) == options
    found = [read.tensors[leaf].item() for leaf in static if leaf in read.tensors]
    assert found == [0.25] * ("static" in options) + [-3] * ("azp" in options)


def test_humming_config_as_vllm_spells_it(tmp_path):
    weight = random_weight(3, group_size=64)
    tensors = {"weight": writers.pack_rows(writers.stream, weight.codes, 3), "weight_scale": weight.scales}
    tensors["zero_point"] = writers.pack_rows(writers.stream, weight.zeros.t(), 3).t()
    config = {"quant_method": "humming", "dtype": "int3", "group_size": 64, "has_zero_point": True}
    read = assert_reads(write_layer(tmp_path, config | {"input_dtype": "int8"}, tensors), weight)
    assert str(read.config) == "int3-g64-zp-aint8"
    for change, file, cause in [
        ({"format_version": 2}, "config.json", "format_version is 2; this release of Humming reads 1 to 1"),
        ({"dtype": "int3ish"}, "config.json", "b_dtype: 'int3ish' is not a type"),
        ({"hadamard_block_size": -1}, "config.json", "hadamard_block_size=-1"),
        ({"group_size": 32}, "model.safetensors", "weight_scale must have shape"),
        ({"shape_k": 2**40}, "model.safetensors", "weight has shape"),
        ({"scale_2_type": "tensor"}, "model.safetensors", "weight_scale_2 is missing"),
        ({"is_fp_zero_point": True}, "model.safetensors", "zero_point has type"),
    ]:
        assert_refused(write_layer(tmp_path, config | change, tensors), file, cause)


def as_people_save_it(value):
    if not isinstance(value, dict):
        return value
    names = {key: value[key].upper() for key in value if isinstance(value[key], str)}
    extras = {} if "group_0" in value else dict.fromkeys(["dynamic", "ignore", "format"]) | {"comment": ["é"]}
    return extras | {key: as_people_save_it(item) for key, item in value.items()} | names


@pytest.mark.parametrize(
    "name", ["gptq", "awq", "autoround", "ct-packed", "fp8-block", "modelopt-fp8", "quark-mxfp4", "bitnet"]
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_spelling_does_not_matter(tmp_path, name, encoding):
    config, tensors, values = scheme(name)
    path = write_layer(tmp_path, config, tensors) / "config.json"
    text = json.dumps(as_people_save_it(json.loads(path.read_text())), indent=2, ensure_ascii=False)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert_weight(read_values(tmp_path), values)
    assert read_linear(tmp_path, MODULE).dtype == torch.float16


def test_config_in_other_places(tmp_path):
    weight = random_weight()
    config, tensors = gptq(weight, "gptq_v2")
    main = write_layer(tmp_path, config, tensors) / "config.json"
    write_json(main, {"text_config": {"quantization_config": config, "torch_dtype": "bfloat16"}})
    assert assert_reads(tmp_path, weight).dtype == torch.bfloat16

    write_json(tmp_path / "quantize_config.json", config | {"quant_method": None})
    write_json(main, {"quantization_config": config | {"checkpoint_format": None}})
    assert_reads(tmp_path, weight)
    main.unlink()
    assert assert_reads(tmp_path, weight).dtype is None


def test_old_awq_side_file(tmp_path):
    weight = random_weight()
    write_layer(tmp_path, None, awq(weight)[1])
    write_json(tmp_path / "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"})
    (tmp_path / "model.safetensors").rename(tmp_path / "awq-4bit.safetensors")
    assert_reads(tmp_path, weight)


@pytest.fixture
def sharded(tmp_path):
    """One shard per tensor, each a link out of the folder, as in the hub's cache."""
    folder = tmp_path / "snapshot"
    folder.mkdir()
    config, tensors = gptq(random_weight())
    write_json(folder / "config.json", {"quantization_config": config})
    for leaf, tensor in tensors.items():
        write_tensors(tmp_path / leaf, named(MODULE, {leaf: tensor}))
        (folder / f"{leaf}.safetensors").symlink_to(f"../{leaf}")
    index = {"weight_map": named(MODULE, {leaf: f"{leaf}.safetensors" for leaf in tensors})}
    write_json(folder / "model.safetensors.index.json", index)
    return folder


def test_shards(sharded):
    assert_reads(sharded, random_weight())
    (sharded / "scales.safetensors").unlink()
    assert_refused(sharded, "scales.safetensors", "missing")
    (sharded / "scales.safetensors").symlink_to("../qzeros")
    assert_refused(sharded, "scales.safetensors", "incomplete")


@pytest.mark.parametrize("shard", ["../scales", "{outside}", "sub/../../scales", 7])
def test_index_stays_inside_its_folder(sharded, shard):
    shard = str(sharded.parent / "scales") if shard == "{outside}" else shard
    write_json(sharded / "model.safetensors.index.json", {"weight_map": {f"{MODULE}.scales": shard}})
    assert_refused(sharded, "index.json", "inside the model's folder")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 20, -1])
def test_truncated_file(tmp_path, name, kept):
    path = write_layer(tmp_path, *gptq(random_weight())) / name
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=f"{name}: .*(not valid JSON|damaged).*{MODULE}"):
        read_linear(tmp_path, MODULE)


def test_truncation_is_located(tmp_path):
    path = write_layer(tmp_path, *gptq(random_weight())) / "model.safetensors"
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=f"it has {size - 1} of {size} bytes, and ends in {MODULE}.scales"):
        Checkpoint(tmp_path)


def with_nan(tensor):
    """In a one-byte float, a code of all ones is NaN."""
    spoiled = tensor.clone(memory_format=torch.contiguous_format)
    spoiled.view(-1).view(torch.uint8)[-tensor.element_size() :] = 0xFF
    return spoiled


@pytest.mark.parametrize("name", SCHEMES)
def test_every_damaged_tensor_is_named(tmp_path, name):
    config, tensors, _ = scheme(name, k=128)
    for leaf, tensor in tensors.items():
        rest = {key: other for key, other in tensors.items() if key != leaf}
        if leaf != "input_scale":  # without it, scales are found at run time
            assert_refused(write_layer(tmp_path, config, rest), "model.safetensors", f"{leaf} is missing")
        damage = {"has type": tensor.float().double(), "has shape": tensor[None, None, None]}
        if tensor.is_floating_point() or "scale" in leaf:
            damage["(holds NaN|must .*finite)"] = with_nan(tensor)
        if leaf == "weight_global_scale" or (name, leaf) == ("bitnet", "weight_scale"):
            damage["is 0, but the weight is divided"] = tensor * 0
        if name in ("ct-int4-zp", "ct-naive-int3") and tensor.dtype == torch.int8:
            damage["holds values that do not fit"] = tensor + 8
        if leaf.endswith("g_idx"):
            damage["names groups 1 to 4"] = tensor + 1
        for cause, damaged in damage.items():
            write_layer(tmp_path, config, rest | {leaf: damaged})
            assert_refused(tmp_path, "model.safetensors", f"{leaf} {cause}")


def quark_weight(**keys):
    return {"global_quant_config": {"weight": keys}}


@pytest.mark.parametrize(
    ("name", "change", "file", "cause"),
    [
        ("gptq", {"bits": 8}, "model.safetensors", "qweight has shape"),
        ("gptq", {"group_size": 64}, "model.safetensors", "scales has shape"),
        ("gptq", {"group_size": 10**30}, "model.safetensors", "scales has shape"),
        ("gptq", {"group_size": 0}, "config.json", "group_size is 0"),
        ("gptq", {"bits": 10**9}, "config.json", "accepted: 1 to 8"),
        ("gptq", {"bits": None}, "config.json", "has no bits"),
        ("gptq", {"sym": "false"}, "config.json", "sym is 'false'"),
        ("gptq", {"checkpoint_format": "bitblas"}, "config.json", "'bitblas' is not supported"),
        ("gptq", {"pack_dtype": "int16"}, "config.json", "'int16' is not supported"),
        ("gptq", {"quant_method": "hqq"}, "config.json", "'hqq' is not supported"),
        ("gptq", {"dynamic": {"+:(": {}}}, "config.json", "cannot be matched"),
        ("gptq", {"dynamic": {r"(.|.|..)+(.|.)+\1\2\d\d": {}}}, "config.json", "cannot be matched"),
        ("awq", {"version": "gemv"}, "config.json", "'gemv' is not supported"),
        ("awq", {"bits": 3}, "config.json", "3 bits"),
        ("ct-packed", {"transform_config": {"a": 1}}, "config.json", "transform_config"),
        ("ct-packed", {"sparsity_config": {"format": "sparse-bitmask"}}, "config.json", "sparse-bitmask"),
        ("ct-int8", {"format": "marlin-24"}, "config.json", "'marlin-24' is not supported"),
        ("ct-int8", {"format": "mxfp4-pack-quantized"}, "config.json", "num_bits is 8"),
        ("ct-mxfp4", {"format": "float-quantized"}, "config.json", "floats of 4 bits"),
        ("autoround", {"data_type": "mx_fp"}, "config.json", "'mx_fp' is not supported"),
        ("autoround", {"packing_format": None}, "config.json", "has no packing_format"),
        ("autoround", {"rotation_config": {"a": 1}}, "config.json", "rotation_config"),
        ("fp8-block", {"weight_block_size": [128, 128]}, "model.safetensors", "weight_scale_inv has shape"),
        ("fp8-block", {"weight_block_size": None}, "model.safetensors", "weight_scale_inv has shape"),
        ("fp8-block", {"weight_block_size": [32]}, "config.json", "two positive sizes"),
        ("fp8-block", {"weight_block_size": [10**30, 64]}, "config.json", "group_size_n=1000"),
        ("fp8-block", {"quant_method": "mxfp4"}, "model.safetensors", "weight has type"),
        ("fp8-block", {"activation_scheme": "hourly"}, "config.json", "'hourly' is not supported"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "config.json", "'NVFP4_AWQ' is not supported"),
        ("modelopt-nvfp4", {"group_size": 32}, "model.safetensors", "weight_scale has shape"),
        ("modelopt-nvfp4", {"group_size": 0}, "config.json", "group_size=0"),
        ("bitnet", {"use_rms_norm": True}, "config.json", "use_rms_norm"),
        ("bitnet", {"quantization_mode": "online"}, "config.json", "'online' is not supported"),
        ("quark-fp8", {"algo_config": [{"name": "rotation"}]}, "config.json", "'rotation'"),
        ("quark-fp8", {"export": {"weight_format": "fake_quantized"}}, "config.json", "'fake_quantized' is not"),
        ("quark-fp8", {"global_quant_config": {"bias": {"dtype": "int8"}}}, "config.json", "quantized bias"),
        ("quark-fp8", quark_weight(dtype="uint4"), "config.json", "'uint4' is not supported"),
        ("quark-fp8", quark_weight(dtype="int8", qscheme="per_group"), "config.json", "'per_group' is not supported"),
        ("quark-fp8", quark_weight(dtype="int8", qscheme="per_channel", ch_axis=1), "config.json", "ch_axis 1"),
    ],
)
def test_bad_config(tmp_path, name, change, file, cause):
    config, tensors, _ = scheme(name, k=128)
    assert_refused(write_layer(tmp_path, config | change, tensors), file, cause)


@pytest.mark.parametrize("shape", [[2**40, 128], [32, 2**40], [32, -128], [0, 0]])
def test_absurd_weight_shape(tmp_path, shape):
    config, tensors = compressed_tensors(random_weight())
    write_layer(tmp_path, config, tensors | {"weight_shape": torch.tensor(shape)})
    assert_refused(tmp_path, "model.safetensors", "weight_packed has shape")


def test_wrong_path_or_module(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        read_linear(tmp_path / "absent", MODULE)
    with pytest.raises(TypeError, match="path is None"):
        read_linear(None, MODULE)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(CheckpointError, match="pickled"):
        read_linear(tmp_path, MODULE)
    write_layer(tmp_path, gptq(random_weight())[0], {"weight": torch.ones(4, 4).half()})
    assert_refused(tmp_path, "model.safetensors", "is not quantized")
    with pytest.raises(CheckpointError, match=f"no module 'layers.0.mlp.up_proj'; the nearest is '{MODULE}'"):
        read_linear(tmp_path, "layers.0.mlp.up_proj")
