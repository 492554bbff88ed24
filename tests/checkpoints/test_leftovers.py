"""Nothing in a checkpoint is dropped in silence: it is applied, known to be harmless, reported, or refused."""

import json
import re
import subprocess
import sys
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import humming
from humming.checkpoint.patterns import matches
from humming.schema import Checkpoint, CheckpointError, read_linear
from tests.checkpoints.test_schema import assert_reads, assert_refused, ct_inputs, read_values
from tests.support import writers
from tests.support.reference import assert_layer, assert_weight
from tests.support.writers import MODULE, awq, compressed_tensors, gptq, random_weight, scheme, write_layer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FAMILIES = ["gptq", "awq", "autoround", "ct-packed", "ct-nvfp4", "fp8-block", "modelopt-nvfp4", "quark-fp8", "bitnet"]


def own_format():
    layer = humming.Linear.from_float(torch.randn(40, 96).half(), "int4-g32")
    return {"quant_method": "humming", "b_dtype": "uint4", "group_size": 32}, layer.state_dict(), layer.dequantize()


def any_scheme(name):
    return own_format() if name == "humming" else scheme(name)


def warns(cause):
    return pytest.warns(UserWarning, match=f"{re.escape(MODULE)}.*{cause}")


def weights_of(config):
    return config["config_groups"]["group_0"]["weights"]


# ---- Tensors ----


@pytest.mark.parametrize("name", [*FAMILIES, "humming"])
def test_unread_tensor_is_refused_by_name(tmp_path, name):
    config, tensors, _ = any_scheme(name)
    leaves = ["pre_quant_scale", "input_scale", "output_scale", "smooth", "lora_A.weight", "input_quantizer._scale"]
    for leaf in leaves:
        write_layer(tmp_path, config, tensors | {leaf: torch.rand(96)})
        assert_refused(tmp_path, "model.safetensors", f"no use for the stored {leaf},")


@pytest.mark.parametrize(
    ("name", "leaf", "cause"),
    [
        ("fp8-block", "weight_scale", "no use for"),
        ("fp8-block", "weight_global_scale", "no use for"),
        ("modelopt-fp8", "weight_scale_2", "no use for"),
        ("modelopt-nvfp4", "weight_global_scale", "no use for"),
        ("ct-nvfp4", "weight_scale_2", "no use for"),
        ("quark-mxfp4", "weight_scale_2", "no use for"),
        ("gptq", "weight_scale", "no use for"),
        ("bitnet", "weight_zero_point", "no use for"),
        ("ct-fp8-channel", "weight_zero_point", "only integer weights"),
        ("modelopt-fp8", "weight_zero_point", "only integer weights"),
    ],
)
def test_tensor_of_another_format_is_refused(tmp_path, name, leaf, cause):
    config, tensors, _ = scheme(name)
    with pytest.raises(CheckpointError, match=cause) as caught:
        read_linear(write_layer(tmp_path, config, tensors | {leaf: torch.tensor([2.0])}), MODULE)
    assert leaf in str(caught.value)


def test_unread_tensor_of_fused_experts_is_refused(tmp_path, fixtures):
    source, prefix = fixtures / "gptoss_mxfp4", "model.layers.0.mlp.experts"
    (tmp_path / "config.json").write_bytes((source / "config.json").read_bytes())
    extra = {f"{prefix}.down_proj_global_scale": torch.ones(1)}
    writers.write_tensors(tmp_path / "model.safetensors", load_file(source / "model.safetensors") | extra)
    with pytest.raises(CheckpointError, match="no use for the stored down_proj_global_scale"):
        humming.MoE.from_checkpoint(tmp_path, prefix)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("ct-fp8-channel", {"weight_zero_point": torch.zeros(40, 1).to(torch.float8_e4m3fn)}),
        ("ct-int8", {"weight_zero_point": torch.zeros(40, 1).char(), "weight_g_idx": torch.full([96], -1)}),
        ("ct-nvfp4", {"weight_shape": torch.tensor([40, 96]), "input_global_scale": torch.ones(1)}),
        ("modelopt-nvfp4", {"input_scale": torch.ones(()), "weight_quantizer._amax": torch.ones(40)}),
        ("modelopt-fp8", {"input_zero_point": torch.zeros(1), "v_scale": torch.ones(4)}),
        ("awq", {"g_idx": torch.arange(96) // 32}),
    ],
)
def test_harmless_tensors_change_nothing(tmp_path, name, extra):
    config, tensors, values = scheme(name)
    assert_weight(read_values(write_layer(tmp_path, config, tensors | extra)), values)


def test_stored_shape_must_agree(tmp_path):
    config, tensors, _ = scheme("ct-nvfp4")
    write_layer(tmp_path, config, tensors | {"weight_shape": torch.tensor([40, 90])})
    assert_refused(tmp_path, "model.safetensors", r"weight_shape holds \[40, 90\]")


# ---- Keys ----


@pytest.mark.parametrize("name", [*FAMILIES, "humming"])
def test_key_that_changes_the_arithmetic_is_refused_by_name(tmp_path, name):
    config, tensors, values = any_scheme(name)
    keys = {"spinquant_config": {"r4": True}, "adapter": {"rank": 8}, "online_hadamard": True, "super_bits": 6}
    for key, value in keys.items():
        assert_refused(write_layer(tmp_path, config | {key: value}, tensors), "config.json", f"{key} is")
    switched_off = dict(zip(keys, [{"enabled": False}, None, "none", 0], strict=True))
    descriptions = {"transformers_version": "5.0", "damp_percent": 0.1, "dataset": "c4", "absolute_path": "/a"}
    assert_weight(read_values(write_layer(tmp_path, config | switched_off | descriptions, tensors)), values)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gptq", {"dynamic": {"+:.*mlp": {"adapter": {"rank": 8}}}}, "adapter is"),
        ("gptq", {"data_type": "nf4"}, "'nf4' is not supported"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"version": None, "checkpoint_format": "gemv"}, "'gemv' is not supported"),
        ("autoround", {"extra_config": {"mlp": {"rotation_config": {"block_size": 32}}}}, "rotation_config is"),
        ("autoround", {"dynamic": {"-:.*mlp": {}}}, "leaves this module unquantized"),
        ("ct-packed", {"moe_sparsity_config": {"method": "novice"}}, "moe_sparsity_config is"),
        ("modelopt-fp8", {"quantization": {"rotate": True}}, "rotate is"),
        ("quark-fp8", {"algo_config": [{"name": "svdquant"}]}, "svdquant"),
    ],
)
def test_key_of_one_family_is_refused(tmp_path, name, change, cause):
    config, tensors, _ = scheme(name)
    assert_refused(write_layer(tmp_path, config | change, tensors), "config.json", cause)


@pytest.mark.parametrize(
    ("change", "file", "cause"),
    [
        ({"sub_block_structure": [1, 16]}, "config.json", "sub_block_structure is"),
        ({"type": "codebook"}, "config.json", "'codebook' is not supported"),
        ({"scale_dtype": "torch.float8_e4m3fn"}, "model.safetensors", "bytes that the config calls"),
    ],
)
def test_key_of_a_weight_is_refused(tmp_path, change, file, cause):
    config, tensors, _ = scheme("ct-mxfp4")
    weights_of(config).update(change)
    assert_refused(write_layer(tmp_path, config, tensors), file, cause)


@pytest.mark.parametrize("location", ["weight_output", "input", "output", "k_cache", "q_attn"])
def test_only_fused_transforms_are_read(tmp_path, location):
    config, tensors, values = scheme("ct-packed")
    steps = [{"targets": ["Linear"], "location": each} for each in ("weight_input", location)]
    write_layer(tmp_path, config | {"transform_config": {"config_groups": {"R": {"apply": steps}}}}, tensors)
    if location == "weight_output":
        assert_weight(read_values(tmp_path), values)
    else:
        assert_refused(tmp_path, "config.json", f"transform_config.*'{location}'")


# ---- Contradictions ----


@pytest.mark.parametrize("symmetric", [None, True])
@pytest.mark.parametrize("name", ["ct-packed", "ct-int4-zp", "quark-int8-zp", "gptq", "autoround", "awq"])
def test_zero_points_that_the_config_denies_are_used(tmp_path, name, symmetric):
    config, tensors, values = scheme(name)
    if name.startswith("ct"):
        weights_of(config)["symmetric"] = symmetric
    elif name.startswith("quark"):
        config["global_quant_config"]["weight"]["symmetric"] = symmetric
    else:
        config |= {"sym": symmetric, "zero_point": False}
    with warns("holds zero points; they are used"):
        assert_weight(read_values(write_layer(tmp_path, config, tensors)), values)


def test_fixture_without_its_symmetric_key(tmp_path, fixtures):
    source = fixtures / "ct_w4a16_g128_asym"
    config = json.loads((source / "config.json").read_text())
    del weights_of(config["quantization_config"])["symmetric"]
    writers.write_json(tmp_path / "config.json", config)
    (tmp_path / "model.safetensors").symlink_to(source / "model.safetensors")
    checkpoint, expected = Checkpoint(tmp_path), load_file(source / "expected.safetensors")
    with pytest.warns(UserWarning, match="holds zero points") as caught:
        for name, weight in [*expected.items()] * 2:
            read = checkpoint.read_linear(name.removesuffix(".weight"))
            values = humming.Linear.from_quantized(read.tensors, read.config).dequantize()
            assert ((values - weight).abs() <= 2**-7 * weight.abs().amax(1, keepdim=True)).all()
    assert len(caught) == 1


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("written", "stated"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_symmetric_gptq_under_the_other_version(tmp_path, bits, written, stated):
    weight = random_weight(bits, symmetric=True)
    config, tensors = gptq(weight, written)
    with warns("the midpoint is used"):
        read = assert_reads(write_layer(tmp_path, config | {"checkpoint_format": stated}, tensors), weight)
    assert not read.config.zero_point


@pytest.mark.parametrize("family", [gptq, awq])
def test_symmetric_zero_points_that_were_never_filled(tmp_path, family):
    weight = random_weight(symmetric=True)
    config, tensors = family(weight)
    with warns("the midpoint is used"):
        assert_reads(write_layer(tmp_path, config, tensors | {"qzeros": tensors["qzeros"] * 0}), weight)


@pytest.mark.parametrize("family", [gptq, compressed_tensors])
def test_order_that_the_config_denies_is_used(tmp_path, family):
    weight = random_weight(shuffled=True)
    config, tensors = family(random_weight())[0], family(weight)[1]
    with warns("reorders the groups; it is used"):
        assert_reads(write_layer(tmp_path, config, tensors), weight)


def test_group_index_that_was_never_filled(tmp_path):
    weight = random_weight()
    config, tensors = gptq(weight)
    tensors["g_idx"] *= 0
    assert_reads(write_layer(tmp_path, config, tensors), weight)
    assert_refused(write_layer(tmp_path, config | {"desc_act": True}, tensors), "safetensors", "names groups 0 to 0")


def test_own_format_with_tensors_that_its_config_denies(tmp_path):
    config, tensors, values = own_format()
    with warns("weight_scale_2, but one is stored; it is used"):
        write_layer(tmp_path, config, tensors | {"weight_scale_2": torch.tensor([2.0])})
        assert_weight(read_values(tmp_path), values * 2)
    assert_refused(write_layer(tmp_path, config | {"desc_act": True}, tensors), "safetensors", "g_idx is missing")


@pytest.mark.parametrize("stored", [{}, {"input_scale": torch.zeros(())}])
def test_uncalibrated_input_gets_dynamic_scales(tmp_path, stored, device):
    config, tensors, values = scheme("ct-int8")
    write_layer(tmp_path, config | ct_inputs(strategy="tensor"), tensors | stored)
    with warns("input_scale is (missing|0); scales are found at run time"):
        layer = humming.Linear.from_checkpoint(tmp_path, MODULE, device=device)
    assert str(layer.config) == "int8-aint8"
    assert_layer(layer, torch.randn(3, 96, device=device).half(), values.to(device))


def test_input_zero_point_that_the_config_denies_is_used(tmp_path):
    config, tensors, _ = scheme("ct-int8")
    static = {"input_scale": torch.tensor(0.25), "input_zero_point": torch.tensor([-3]).char()}
    with warns("input_zero_point is not 0"):
        read = read_linear(write_layer(tmp_path, config | ct_inputs(strategy="tensor"), tensors | static), MODULE)
    assert read.tensors["input_zero_point"].tolist() == [-3]


def test_rounding_that_is_left_out_is_reported(tmp_path):
    config, tensors, values = scheme("ct-int8")
    with warns("the stored input_scale is not used"):
        assert_weight(read_values(write_layer(tmp_path, config, tensors | {"input_scale": torch.ones(1)})), values)
    config["config_groups"]["group_0"]["output_activations"] = {"num_bits": 8}
    with warns("outputs; they keep 16 bits"):
        assert_weight(read_values(write_layer(tmp_path, config, tensors | {"output_scale": torch.ones(1)})), values)


def test_config_that_contradicts_itself(tmp_path):
    weight = random_weight()
    config, tensors = gptq(weight)
    with warns("checkpoint_format is 'gptq', but format is 'gptq_v2'"):
        assert_reads(write_layer(tmp_path, config | {"format": "gptq_v2"}, tensors), weight)
    with warns("modules_to_not_convert lists this module"):
        assert_reads(write_layer(tmp_path, config | {"modules_to_not_convert": [MODULE]}, tensors), weight)
    writers.write_json(tmp_path / "quantize_config.json", config | {"checkpoint_format": "gptq_v2"})
    with pytest.warns(UserWarning, match="'gptq' in config.json and 'gptq_v2' in quantize_config.json"):
        assert_reads(write_layer(tmp_path, config, tensors), weight)


# ---- Patterns ----

HUGE_PATTERNS = [
    "a{4000000000}",
    "a{999999999,}",
    "((a{1000}){1000}){1000}",
    "(([)]a{99}){99}[(]){99}{99}{99}",
    "(" * 40 + "a" + ")+" * 40,
    "(?x)a{1 000 000 000}",
    "((a{900})(?#)){900}(?#(){900}",
    "(([[:alpha:])]a{900}){900}[[:alpha:](]){900}",
    "(?R)",
]
UNDER_A_CAP = """
import json, resource, sys
from humming.checkpoint.patterns import matches

in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27, resource.RLIM_INFINITY))
for pattern in json.loads(sys.argv[1]):
    try:
        matches(pattern, "model.layers.0")
    except ValueError as error:
        print(error)
"""


def test_huge_repeats_are_refused_under_a_memory_cap():
    command = [sys.executable, "-c", UNDER_A_CAP, json.dumps(HUGE_PATTERNS)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout.splitlines()
    assert len(lines) == len(HUGE_PATTERNS)
    assert all(re.search("repeat counts|not supported", line) for line in lines)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gptq", "dynamic", {"-:a{9999}": {}}),
        ("autoround", "extra_config", {"a{9999}": {}}),
        ("ct-int8", "ignore", ["re:a{9999}"]),
    ],
)
def test_every_family_bounds_its_patterns(tmp_path, name, key, value):
    config, tensors, _ = scheme(name)
    assert_refused(write_layer(tmp_path, config | {key: value}, tensors), "config.json", "repeat counts")


ATOMS = st.sampled_from(
    ["model", r"\.", r"\w", ".", "[a-z.]", r"[^\]0]", r"\d", "(layers|mlp)", r"(?:\.\w+)", "(?i:M)"]
)


@given(st.lists(st.tuples(ATOMS, st.sampled_from(["", "*", "+", "?", "{2}", "{1,3}", "{0,99999}"])), max_size=5))
def test_ordinary_patterns_match_as_in_python(parts):
    pattern = "".join(atom + repeat for atom, repeat in parts)
    assert matches(pattern, MODULE) == bool(re.match(pattern, MODULE))
    assert matches(pattern, MODULE, anywhere=True) == bool(re.search(pattern, MODULE))


def test_a_long_list_of_targets_is_read_once(tmp_path):
    config, tensors, _ = scheme("ct-int8")
    config["config_groups"]["group_0"]["targets"] += [f"model.other.{index}" for index in range(300_000)]
    checkpoint = Checkpoint(write_layer(tmp_path, config, tensors))

    def seconds():
        start = time.process_time()
        checkpoint.convert(MODULE, tensors)
        return time.process_time() - start

    first = seconds()
    assert min(seconds() for _ in range(5)) < first / 5
