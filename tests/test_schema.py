"""The checkpoint readers, against files that the real tools wrote and files that tests/writers.py writes."""

import json
import re

import pytest
import torch
import writers
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_product
from safetensors.torch import load_file
from writers import MODULE, awq, compressed_tensors, gptq, named, random_weight, write_json, write_layer, write_tensors

import humming
from humming.quantize import dequantize
from humming.schema import CheckpointError, read_linear

FAMILIES = [gptq, awq, compressed_tensors]
READABLE_FIXTURES = """
    autoround_ct_moe_attn4_mlp2 awq_moe_w4_g128 awq_w4_g128 awq_w4_g32 ct_2025_w3a16_g128_padded
    ct_2025_w4a16_g128_actorder_group ct_w2a16_g32_asym ct_w3a16_g128_sym ct_w4a16_g128_asym ct_w4a16_g128_sym
    ct_w8a16_channel_sym gptq_dynamic gptq_moe_w4_g128_sym gptq_v2_w4_g128_asym gptq_w2_g32_sym gptq_w3_g128_asym
    gptq_w4_g128_sym gptq_w4_g128_sym_descact gptq_w4_g32_asym gptq_w4_g32_asym_zero_wrap gptq_w8_channel_sym
"""
REFUSED_FIXTURES = {
    "autoround_w4_g128_asym": "auto-round",
    "bitnet_bitlinear": "bitnet",
    "ct_2025_w3a16_g128_naive": "naive-quantized",
    "ct_fp8_block": "float-quantized",
    "ct_mxfp4": "mxfp4-pack-quantized",
    "ct_nvfp4": "nvfp4-pack-quantized",
    "ct_w8a8_int_dynamic": "int-quantized",
    "fp8_block": "fp8",
    "modelopt_nvfp4": "modelopt",
}


def assert_reads(folder, weight, module=MODULE, **options):
    """A code of 9 signed bits times an fp16 scale fits float32, so the decoding must be exact."""
    read = read_linear(folder, module, **options)
    values = dequantize(read.tensors, read.config, read.shape_n, read.shape_k)
    torch.testing.assert_close(values.double(), weight.values(), rtol=0, atol=0)
    return read


def assert_refused(folder, file, cause):
    with pytest.raises(CheckpointError, match=f"{re.escape(file)}: .*{re.escape(MODULE)}.*{cause}"):
        read_linear(folder, MODULE)


def expected_weights(folder):
    weights = load_file(folder / "expected.safetensors")
    return {name.removesuffix(".weight"): weight for name, weight in weights.items()}


@pytest.mark.parametrize("name", READABLE_FIXTURES.split())
def test_fixture_decodes_and_multiplies(fixtures, name, device):
    expected, stored = expected_weights(fixtures / name), load_file(fixtures / name / "model.safetensors")
    assert expected
    for module, weight in expected.items():
        layer = humming.Linear.from_checkpoint(fixtures / name, module, dtype=torch.float16, device=device)
        values = layer.dequantize().double()
        # The tool rounded its own decoding to 16 bits.
        assert ((values.cpu() - weight).abs() <= 2**-7 * weight.abs().amax(1, keepdim=True)).all()
        x = torch.randn(3, layer.in_features, generator=torch.Generator().manual_seed(0)).half().to(device)
        bias = stored.get(f"{module}.bias")
        assert_product(layer(x), x, values, None if bias is None else bias.to(device))


@pytest.mark.parametrize(("name", "scheme"), REFUSED_FIXTURES.items())
def test_fixture_of_another_scheme_is_refused_by_name(fixtures, name, scheme):
    module = next(iter(expected_weights(fixtures / name)))
    with pytest.raises(CheckpointError, match=f"config.json: {module}: .*'{scheme}' is not supported"):
        read_linear(fixtures / name, module)


def test_fixture_with_mixed_groups_is_read_per_module(fixtures):
    folder = fixtures / "ct_mixed_fp8_attn_w4_mlp"
    assert read_linear(folder, "model.layers.0.mlp.up_proj").config == humming.QuantConfig("int4", group_size=64)
    with pytest.raises(CheckpointError, match="float-quantized"):
        read_linear(folder, "model.layers.0.self_attn.k_proj")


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
@given(st.sampled_from(FAMILIES), st.data())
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


def test_quantized_activations_need_an_override(tmp_path):
    weight = random_weight()
    config, tensors = compressed_tensors(weight)
    config["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8, "type": "float"}
    assert_refused(write_layer(tmp_path, config, tensors), "config.json", "float8 activations")
    assert_reads(tmp_path, weight, activation=None)
    assert humming.Linear.from_checkpoint(tmp_path, MODULE, device="cpu", activation=None).in_features == 128


def as_people_save_it(value):
    if not isinstance(value, dict):
        return value
    names = {key: value[key].upper() for key in value if isinstance(value[key], str)}
    extras = {} if "group_0" in value else dict.fromkeys(["dynamic", "ignore", "format"]) | {"comment": ["é"]}
    return extras | {key: as_people_save_it(item) for key, item in value.items()} | names


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_spelling_does_not_matter(tmp_path, family, encoding):
    weight = random_weight()
    path = write_layer(tmp_path, *family(weight)) / "config.json"
    text = json.dumps(as_people_save_it(json.loads(path.read_text())), indent=2, ensure_ascii=False)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert assert_reads(tmp_path, weight).dtype == torch.float16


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
    with pytest.raises(CheckpointError, match=f"{name}: .*(not valid JSON|damaged)"):
        read_linear(tmp_path, MODULE)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_damaged_tensor_is_named(tmp_path, family):
    config, tensors = family(random_weight(shuffled=family is not awq))
    for leaf, tensor in tensors.items():
        rest = {name: other for name, other in tensors.items() if name != leaf}
        assert_refused(write_layer(tmp_path, config, rest), "model.safetensors", f"{leaf} is missing")
        damage = {"has type": tensor.double(), "has shape": tensor[None]}
        if tensor.is_floating_point():
            damage["holds NaN"] = tensor.index_fill(0, torch.tensor(1), torch.nan)
        if leaf.endswith("g_idx"):
            damage["names groups 1 to 4"] = tensor + 1
        for cause, damaged in damage.items():
            write_layer(tmp_path, config, rest | {leaf: damaged})
            assert_refused(tmp_path, "model.safetensors", f"{leaf} {cause}")


@pytest.mark.parametrize(
    ("family", "change", "file", "cause"),
    [
        (gptq, {"bits": 8}, "model.safetensors", "qweight has shape"),
        (gptq, {"group_size": 64}, "model.safetensors", "scales has shape"),
        (gptq, {"group_size": 10**30}, "model.safetensors", "scales has shape"),
        (gptq, {"group_size": 0}, "config.json", "group_size is 0"),
        (gptq, {"bits": 10**9}, "config.json", "accepted: 1 to 8"),
        (gptq, {"bits": None}, "config.json", "has no bits"),
        (gptq, {"sym": "false"}, "config.json", "sym is 'false'"),
        (gptq, {"checkpoint_format": "marlin"}, "config.json", "'marlin' is not supported"),
        (gptq, {"pack_dtype": "int16"}, "config.json", "'int16' is not supported"),
        (gptq, {"quant_method": "hqq"}, "config.json", "'hqq' is not supported"),
        (gptq, {"dynamic": {"+:(": {}}}, "config.json", "cannot be matched"),
        (gptq, {"dynamic": {r"(.|.|..)+(.|.)+\1\2\d\d": {}}}, "config.json", "cannot be matched"),
        (awq, {"version": "gemv"}, "config.json", "'gemv' is not supported"),
        (awq, {"bits": 3}, "config.json", "3 bits"),
        (compressed_tensors, {"transform_config": {"a": 1}}, "config.json", "transform_config"),
        (compressed_tensors, {"sparsity_config": {"format": "sparse-bitmask"}}, "config.json", "sparse-bitmask"),
    ],
)
def test_bad_config(tmp_path, family, change, file, cause):
    config, tensors = family(random_weight())
    assert_refused(write_layer(tmp_path, config | change, tensors), file, cause)


@pytest.mark.parametrize("shape", [[2**40, 128], [32, 2**40], [32, -128], [0, 0]])
def test_absurd_weight_shape(tmp_path, shape):
    config, tensors = compressed_tensors(random_weight())
    write_layer(tmp_path, config, tensors | {"weight_shape": torch.tensor(shape)})
    assert_refused(tmp_path, "model.safetensors", "weight_packed has shape")


def test_wrong_path_or_module(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        read_linear(tmp_path / "absent", MODULE)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(CheckpointError, match="pickled"):
        read_linear(tmp_path, MODULE)
    write_layer(tmp_path, gptq(random_weight())[0], {"weight": torch.ones(4, 4).half()})
    assert_refused(tmp_path, "model.safetensors", "is not quantized")
    with pytest.raises(CheckpointError, match=f"no module 'layers.0.mlp.up_proj'; the nearest is '{MODULE}'"):
        read_linear(tmp_path, "layers.0.mlp.up_proj")
