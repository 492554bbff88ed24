"""Experts in checkpoints: against the real tools' files, and files that tests/support/writers.py writes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import humming
from humming.schema import CheckpointError, read_experts
from tests.support import writers
from tests.support.moe_reference import assert_moe, expected_moe, random_routing, read_back
from tests.support.reference import DTYPES, assert_weight, assert_within, skip_if_unsupported

EXPERTS = "model.layers.0.mlp.experts"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
FIXTURES = """
    autoround_ct_moe_attn4_mlp2 awq_moe_w4_g128 ct_moe_fp8_tensor_static ct_moe_nvfp4 ct_moe_w8a8_int_dynamic
    fp8_moe_block gptq_moe_w4_g128_sym modelopt_moe_nvfp4
"""


def assert_like_tool(actual, expected):
    """The tool rounded its own decoding to 16 bits."""
    assert_within(actual.cpu(), expected.double(), 2**-7 * expected.abs().amax(-1, keepdim=True).expand_as(expected))


@pytest.mark.parametrize("name", FIXTURES.split())
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["auto", None])
def test_fixture_decodes_and_multiplies(fixtures, name, dtype, activation, device):
    skip_if_unsupported(dtype, device)
    expected = load_file(fixtures / name / "expected.safetensors")
    moe = humming.MoE.from_checkpoint(fixtures / name, EXPERTS, dtype, device, activation)
    gate, up, down = (
        torch.stack([expected[f"{EXPERTS}.{expert}.{projection}.weight"] for expert in range(moe.num_experts)])
        for projection in PROJECTIONS
    )
    w13, w2 = (weight.cpu().double() for weight in moe.dequantize())
    assert_like_tool(w13, torch.cat([gate, up], 1))
    assert_like_tool(w2, down)

    x = torch.randn(5, moe.hidden_size).to(device, dtype)
    assert_moe(read_back(moe), x, *random_routing(5, moe.num_experts, 2, device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_gpt_oss_fixture(fixtures, dtype, device):
    skip_if_unsupported(dtype, device)
    folder = fixtures / "gptoss_mxfp4"
    expected, io = load_file(folder / "expected.safetensors"), load_file(folder / "moe_io.safetensors")
    moe = humming.MoE.from_checkpoint(folder, EXPERTS, dtype, device)
    (w13, w2), interleaved = moe.dequantize(), expected[f"{EXPERTS}.gate_up_proj.weight"]
    assert_like_tool(w13, torch.cat([interleaved[:, 0::2], interleaved[:, 1::2]], 1))
    assert_like_tool(w2, expected[f"{EXPERTS}.down_proj.weight"])
    inputs = io["x"].to(device, dtype), io["topk_weights"].to(device), io["topk_ids"].to(device)
    assert_within(moe(*inputs), io["y"].to(device), expected_moe(read_back(moe), *inputs).bound)


def test_static_scale_is_the_largest(fixtures):
    folder = fixtures / "ct_moe_fp8_tensor_static"
    stored, state = load_file(folder / "model.safetensors"), humming.MoE.from_checkpoint(folder, EXPERTS).state_dict()
    for part, names in (("w13", PROJECTIONS[:2]), ("w2", PROJECTIONS[2:])):
        ends = tuple(f"{name}.input_scale" for name in names)
        scales = [scale.item() for name, scale in stored.items() if name.startswith(EXPERTS) and name.endswith(ends)]
        assert state[f"{part}.input_scale"].item() == max(scales)


def make_experts(write, count=3, hidden=64, intermediate=32, names=PROJECTIONS):
    """`write(n, k, expert, projection)` gives a config, tensors and values. Returns the same, with w13 and w2."""
    tensors, values = {}, []
    for index, name in enumerate(names):
        shape = (hidden, intermediate) if index == 2 else (intermediate, hidden)
        written = [write(*shape, expert, index) for expert in range(count)]
        for expert, (_, stored, _) in enumerate(written):
            tensors |= writers.named(f"{EXPERTS}.{expert}.{name}", stored)
        values.append(torch.stack([each[2] for each in written]))
    return written[0][0], tensors, (torch.cat(values[:2], 1), values[2])


def in_scheme(name):
    return lambda n, k, expert, projection: writers.scheme(name, n, k, 3 * expert + projection)


def write_folder(folder, config, tensors, **keys):
    writers.write_json(folder / "config.json", {"dtype": "float16", "quantization_config": config, **keys})
    writers.write_tensors(folder / "model.safetensors", tensors)
    return folder


def assert_reads(folder, config, tensors, values):
    moe = humming.MoE.from_checkpoint(write_folder(folder, config, tensors), EXPERTS)
    for actual, expected in zip(moe.dequantize(), values, strict=True):
        assert_weight(actual, expected)
    return moe


@settings(max_examples=50)
@given(
    st.sampled_from([name for name in writers.SCHEMES if name not in ("gptq", "ct-packed")]),  # those are shuffled
    st.sampled_from([1, 3, 11]),
    st.sampled_from([32, 96]),
    st.sampled_from([PROJECTIONS, ("w1", "w3", "w2")]),
)
def test_any_scheme(tmp_path_factory, name, count, intermediate, names):
    assert_reads(tmp_path_factory.mktemp("experts"), *make_experts(in_scheme(name), count, 64, intermediate, names))


def test_gate_and_up_keep_their_own_global_scales(tmp_path):
    def write(n, k, expert, projection):
        config, tensors, values = writers.scheme("modelopt-nvfp4", n, k, expert)
        factor = 2.0 ** -(expert + projection)
        return config, tensors | {"weight_scale_2": tensors["weight_scale_2"] * factor}, values * factor

    assert_reads(tmp_path, *make_experts(write))


def gptq_expert(n, k, seed, order_seed=None, symmetric=False):
    weight = writers.random_weight(3, n, k, symmetric=symmetric, seed=seed)
    if order_seed is not None:
        weight.groups = weight.groups[torch.randperm(k, generator=torch.Generator().manual_seed(order_seed))]
    weight.scales = weight.scales.bfloat16().half()
    config, tensors = writers.gptq(weight)
    return config | {"sym": True, "desc_act": True}, tensors, weight.values()


def test_experts_with_and_without_an_order_or_zero_points(tmp_path):
    def write(n, k, expert, projection):
        return gptq_expert(n, k, 3 * expert + projection, expert or None, symmetric=(expert, projection) != (1, 1))

    moe = assert_reads(tmp_path, *make_experts(write, intermediate=96))
    assert (moe.config.w13.zero_point, moe.config.w2.zero_point) == (True, False)


def test_static_zero_points_merge_into_one_range(tmp_path):
    def write(n, k, expert, projection):
        config, tensors, values = writers.scheme("ct-int8", n, k)
        config["config_groups"]["group_0"]["input_activations"] = {"strategy": "tensor", "symmetric": False}
        zero = torch.tensor([(-128, 127)[expert]], dtype=torch.int8)  # ranges of 0 to 255 / 4, and of -255 / 2 to 0
        return config, tensors | {"input_scale": torch.tensor([(1 + expert) / 4]), "input_zero_point": zero}, values

    tensors = read_experts(write_folder(tmp_path, *make_experts(write, count=2)[:2]), EXPERTS).w13.tensors
    assert (tensors["input_scale"].item(), tensors["input_zero_point"].item()) == (0.75, 42)


def without(tensors, part):
    return {name: tensor for name, tensor in tensors.items() if part not in name}


def test_damaged_experts(tmp_path):
    config, tensors, _ = make_experts(in_scheme("ct-int8"))
    narrow = make_experts(in_scheme("ct-int8"), intermediate=16)[1]
    spoiled = tensors[f"{EXPERTS}.2.up_proj.weight_scale"] * torch.nan
    for damaged, cause in [
        (without(tensors, ".1."), "the module .*1.gate_proj is missing"),
        (without(tensors, ".2."), "it has 2 experts; config.json states 3"),
        (without(tensors, "gate_proj"), "the module .*0.gate_proj is missing"),
        (without(tensors, "2.down_proj.weight_scale"), "2.down_proj: the tensor weight_scale is missing"),
        (tensors | {f"{EXPERTS}.2.up_proj.weight_scale": spoiled}, "2.up_proj: weight_scale holds NaN"),
        (tensors | {f"{EXPERTS}.1.up_proj.weight": torch.ones(32, 64)}, "1.up_proj: is not quantized"),
        (tensors | {f"{EXPERTS}.1.up_proj.bias": torch.ones(32)}, "1.up_proj is .* and a bias, but"),
        (tensors | without(narrow, "experts.0."), r"1.gate_proj is .*\[16, 64\], but .*\[32, 64\]"),
        (tensors | without(narrow, "down_proj"), r"down_proj has shape \[3, 64, 32\], but gate_proj has \[3, 16, 64\]"),
    ]:
        with pytest.raises(CheckpointError, match=f"model.safetensors: {EXPERTS}.*{cause}"):
            read_experts(write_folder(tmp_path, config, damaged, num_experts=3), EXPERTS)
    with pytest.raises(CheckpointError, match=f"has no experts 'model.layers.0.mlp'; the nearest is '{EXPERTS}'"):
        read_experts(tmp_path, "model.layers.0.mlp")


def test_gate_and_up_in_different_orders(tmp_path):
    config, tensors, _ = make_experts(lambda n, k, expert, projection: gptq_expert(n, k, 0, projection))
    with pytest.raises(CheckpointError, match="gate_proj and up_proj have different g_idx"):
        read_experts(write_folder(tmp_path, config, tensors), EXPERTS)


def test_damaged_gpt_oss_experts(tmp_path):
    stored = {}
    for name, n in (("gate_up_proj", 64), ("down_proj", 32)):
        stored[f"{name}_blocks"], stored[f"{name}_scales"], _ = writers.gpt_oss_projection(2, n, 32, 0)
        stored[f"{name}_bias"] = torch.zeros(2, n)
    for method, damaged, cause in [
        *(("mxfp4", without(stored, leaf), f"{leaf} is missing") for leaf in stored),
        *(("mxfp4", stored | {leaf: stored[leaf][..., None]}, f"{leaf} has shape") for leaf in stored),
        ("mxfp4", stored | {"down_proj_scales": stored["down_proj_scales"] | 255}, "0.down_proj: .* must be finite"),
        ("gptq", stored, "one module holds all experts"),
    ]:
        with pytest.raises(CheckpointError, match=f"model.safetensors: {EXPERTS}.*{cause}"):
            read_experts(write_folder(tmp_path, {"quant_method": method}, writers.named(EXPERTS, damaged)), EXPERTS)
