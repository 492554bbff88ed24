import dataclasses
import pickle
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from humming import QuantConfig, dtypes
from humming.config import Format, LayerConfig
from tests.support.reference import configs, minifloat_values

NVFP4 = dict(weight="fp4", group_size=16, scale_dtype="float8e4m3")
MXFP4 = dict(weight="fp4", group_size=32, scale_dtype="float8e8m0")


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("int4", dict(weight="int4")),
        ("uint4-channel", dict(weight=dtypes.int4, scale_type="channel")),
        ("int4-g128", dict(weight="int4", group_size=128, group_size_n=1)),
        (" INT4-G32-ZP\n", dict(weight="int4", group_size=32, zero_point=True)),
        ("int3-fzp-g64", dict(weight="int3", group_size=64, float_zero_point=True)),
        ("int8-tensor", dict(weight=torch.int8, scale_type="tensor")),
        ("nvfp4", dict(weight="float4e2m1", group_size=16, scale_dtype="float8e4m3")),
        ("nvfp4-scale2:channel", dict(weight="fp4", group_size=16, scale_dtype="float8e4m3", scale_2_type="channel")),
        ("mxfp4", dict(weight="float4e2m1", group_size=32, scale_dtype="float8e8m0")),
        ("mxfp6", dict(weight="float6e2m3", group_size=32, scale_dtype="float8e8m0")),
        ("mxfp8", dict(weight="float8e4m3", group_size=32, scale_dtype=torch.float8_e8m0fnu)),
        ("fp8", dict(weight=torch.float8_e4m3fn)),
        ("fp8-block", dict(weight="float8e4m3", group_size=128, group_size_n=128)),
        ("fp8-b64x32-scale:fp32", dict(weight="fp8", group_size=32, group_size_n=64, scale_dtype=torch.float32)),
        ("int8-aint8-atoken", dict(weight="int8", activation=torch.int8)),
        ("fp8-afp8-atensor", dict(weight="fp8", activation="float8e4m3", activation_scale_type="tensor")),
        ("int4-afloat8e5m2-ag32", dict(weight="int4", activation=torch.float8_e5m2, activation_group_size=32)),
        ("nvfp4-anvfp4", NVFP4 | dict(activation="float4e2m1")),
        (
            "nvfp4-anvfp4-astatic-h16",
            NVFP4 | dict(activation="nvfp4", activation_scale_type="static", hadamard_block_size=16),
        ),
        ("mxfp4-amxfp4", MXFP4 | dict(activation="fp4", activation_group_size=32, activation_power_of_two=True)),
        ("fp4-afp8-apow2", dict(weight="fp4", activation="fp8", activation_power_of_two=True)),
        ("int4-h64", dict(weight="int4", hadamard_block_size=64)),
    ],
)
def test_a_name_means_its_keys(name, keys):
    assert QuantConfig.parse(name) == QuantConfig(**keys)
    assert hash(QuantConfig.parse(name)) == hash(QuantConfig(**keys))


@pytest.mark.parametrize(
    ("usual", "ours"),
    {
        "W4A16": "int4-g128",
        "W4A16_ASYM": "int4-g128-zp",
        "w4a16-g64-h32": "int4-g64-h32",
        "W2A16G32": "int2-g32",
        "W8A16": "int8-g128",
        "W8A16-channel": "int8",
        "W8A8": "int8-aint8",
        "W4A8": "int4-g128-aint8",
        "W4AFP8": "int4-g128-afp8",
        "FP8_DYNAMIC": "fp8-afp8",
        "FP8-dynamic": "fp8-afp8",
        "FP8_BLOCK": "fp8-b128x128-afp8-ag128",
        "NVFP4A16": "nvfp4",
        "MXFP4A16": "mxfp4",
    }.items(),
)
def test_other_tools_names(usual, ours):
    assert QuantConfig.parse(usual) == QuantConfig.parse(ours)


@pytest.mark.parametrize("name", ["int4", "int4-g32-zp", "nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8", "fp8-block"])
def test_common_formats_print_their_short_name(name):
    assert str(QuantConfig.parse(name)) == name


@given(configs())
def test_names_copies_and_pickles_round_trip(config):
    assert QuantConfig.parse(str(config)) == dataclasses.replace(config) == pickle.loads(pickle.dumps(config)) == config


def test_a_wish_is_met_or_gives_16_bits():
    config = QuantConfig.parse("nvfp4-afloat8e5m2-atensor-h16")
    assert str(config.prefer_activation("fp8", activation_group_size=32)) == "nvfp4-afp8-ag32-h16"
    assert str(config.prefer_activation("fp4", activation_group_size=16)) == "nvfp4-anvfp4-h16"
    for result in (config.prefer_activation("fp4", activation_group_size=32), config.prefer_activation(None)):
        assert result == config.without_activation() == QuantConfig.parse("nvfp4-h16")


@pytest.mark.parametrize(
    ("name", "k", "nearest"),
    [
        ("int4-h64", 96, "hadamard_block_size=32"),
        ("int4-aint8", 2**17 - 127, "activation=None"),
        ("int4-g32-aint8-ag32", 128, "activation_group_size=None"),
        ("nvfp4-anvfp4", 128, "activation=None"),
    ],
)
def test_columns_that_activations_cannot_have(name, k, nearest):
    with pytest.raises(ValueError, match=f"nearest supported is {nearest}"):
        LayerConfig(QuantConfig.parse(name), torch.float16, 8, k, reordered=True)


def test_config_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        QuantConfig("int4").group_size = 100


@pytest.mark.parametrize(
    ("keys", "nearest"),
    [
        (dict(weight="int9"), "weight='int8'"),
        (dict(weight="int0"), "weight='int1'"),
        (dict(weight="float4e0m3"), "weight='int4'"),
        (dict(weight="float2e1m0"), "weight='int2'"),
        (dict(weight="float8e8m0"), "weight='float8e7m0'"),
        (dict(weight="float6e2m2"), "weight='float6e2m3'"),
        (dict(weight="float16"), "weight='float8e4m3'"),
        (dict(weight="nvfp4"), "QuantConfig.parse('nvfp4')"),
        (dict(weight="int4", group_size=100), "group_size=96"),
        (dict(weight="int4", group_size=1), "group_size=16"),
        (dict(weight="int4", group_size=-1), "group_size=None"),
        (dict(weight="int4", group_size=2**40), "group_size=262128"),
        (dict(weight="int4", group_size=16, group_size_n=2**14), "group_size_n=16383"),
        (dict(weight="int4", group_size_n=128), "group_size=128"),
        (dict(weight="float4e2m1", zero_point=True), "zero_point=False, or weight='int4'"),
        (dict(weight="float8e4m3", float_zero_point=True), "float_zero_point=False"),
        (dict(weight="int4", scale_dtype="float8e5m2"), "scale_dtype='float8e4m3'"),
        (dict(weight="int4", group_size=32, scale_type="tensor"), "scale_type='group'"),
        (dict(weight="int4", scale_2_type="group"), "'channel'"),
        (dict(weight="int5", activation="fp8"), "activation='int8'"),
        (dict(weight="int4", activation="int4"), "activation='int8'"),
        (dict(weight="fp4", activation="fp4"), "activation=None"),
        (NVFP4 | dict(activation="mxfp4"), "activation='nvfp4'"),
        (NVFP4 | dict(activation="fp4", activation_group_size=32), "activation_group_size=None"),
        (NVFP4 | dict(activation="fp4", activation_scale_type="tensor"), "activation_scale_type=None"),
        (NVFP4 | dict(activation="fp4", activation_power_of_two=True), "activation_power_of_two=False"),
        (MXFP4 | dict(activation="fp4", activation_scale_type="static"), "activation_scale_type=None"),
        (dict(weight="fp8", activation="int8"), "activation='float8e4m3'"),
        (dict(weight="float8e3m4", activation="fp8"), "activation=None"),
        (dict(weight="float7e5m1", activation="float8e5m2"), "activation=None"),
        (dict(weight="int4", activation="bfloat16"), "activation=None"),
        (dict(weight="int4", activation="int8", activation_group_size=16), "activation_group_size=32"),
        (dict(weight="int4", activation_group_size=32), "activation_group_size=None, or an 8-bit activation"),
        (dict(weight="int4", activation="int8", activation_scale_type="row"), "activation_scale_type='token'"),
        (dict(weight="int4", activation="int8", activation_zero_point=True), "activation_zero_point=False"),
        (dict(weight="int4", hadamard_block_size=1024), "hadamard_block_size=512"),
        (dict(weight="int4", hadamard_block_size=0), "hadamard_block_size=None"),
    ],
)
def test_a_refusal_names_the_nearest_supported(keys, nearest):
    with pytest.raises(ValueError, match=f"nearest supported is {re.escape(nearest)}"):
        QuantConfig(**keys)


@pytest.mark.parametrize(
    ("key", "value"), [("weight", 4), ("group_size", "128"), ("group_size", 128.0), ("zero_point", "no")]
)
def test_a_value_of_the_wrong_type_is_named(key, value):
    with pytest.raises(TypeError, match=f"{key}.*{value}"):
        QuantConfig(**{"weight": "int4", key: value})


@pytest.mark.parametrize(
    ("name", "message"),
    [("", "not a type"), ("nf4", "'nf4' is not a type"), ("int4-x", "unknown option 'x'"), ("nvfp4-g32", "twice")],
)
def test_bad_names(name, message):
    with pytest.raises(ValueError, match=message):
        QuantConfig.parse(name)


@given(st.from_regex(r"(int|float|fp|mx)[0-9em]{0,5}(-(g|b|zp|scale2?:)[0-9xa-z]{0,6}){0,3}", fullmatch=True))
def test_any_text_parses_or_raises_value_error(name):
    try:
        config = QuantConfig.parse(name)
    except ValueError as error:
        assert "supported" in str(error) or "'" in str(error)
    else:
        assert QuantConfig.parse(str(config)) == config


@pytest.mark.parametrize("weight_type", [dtypes.float8e4m3, dtypes.float8e5m2], ids=str)
def test_fp8_values_are_torchs(weight_type):
    values = torch.arange(256, dtype=torch.uint8).view(dtypes.TORCH_DTYPES[weight_type]).float()
    assert weight_type.magnitudes() == values[:128][values[:128].isfinite()].tolist()
    assert torch.equal(torch.tensor(minifloat_values(weight_type)).nan_to_num(0), values.nan_to_num(0, 0, 0))


def test_format_code_has_the_documented_fields():
    config = QuantConfig("int3", 64, 5, float_zero_point=True, scale_dtype="float32", scale_2_type="channel")
    code = LayerConfig(config, torch.bfloat16, 8, 128, reordered=True).format_code
    assert code == 3 | 1 << 7 | 2 << 8 | 2 << 11 | 2 << 13 | 1 << 15 | 4 << 16 | 5 << 30
    assert Format.decode(code) == (3, 0, 1, 2, 2, 2, 1, 4, 5, 0, 0, 0, 0, 0, 0)
    static = LayerConfig(QuantConfig.parse("int8-aint8-astatic-azp-h8"), torch.float16, 8, 128)
    assert static.format_code >> 44 == 1 | 2 << 2 | 1 << 6 | 3 << 7
    folded = LayerConfig(QuantConfig.parse("mxfp4-afp8-ag64-apow2"), torch.float16, 8, 128, folded=True)
    assert folded.format_code >> 44 == 2 | 4 << 2 | 1 << 5 | 1 << 11


@pytest.mark.parametrize("activation", range(16))
def test_the_activation_type_has_its_high_bits_at_56(activation):
    fields = Format.decode(0)._replace(bits=4, activation=activation, activation_scale=7, folded=1)
    code = 4 | (activation & 3) << 44 | 7 << 46 | 1 << 55 | (activation >> 2) << 56
    assert fields.encode() == code
    assert Format.decode(code) == fields


@pytest.mark.parametrize(
    ("name", "dtype", "n", "message"),
    [
        ("float8e6m1", torch.float16, 8, "nearest supported is dtype=torch.bfloat16"),
        ("int4", torch.float32, 8, "dtype must be .* got torch.float32"),
        ("int4", torch.float16, 0, "out_features .* got 0"),
        ("int4", torch.float16, 2**24 + 1, "out_features .* to 16777216"),
    ],
)
def test_layer_config_refusals(name, dtype, n, message):
    with pytest.raises(ValueError, match=message):
        LayerConfig(QuantConfig.parse(name), dtype, n, 128)
