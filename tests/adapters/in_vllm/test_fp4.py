"""4-bit activations under vLLM, and beside the quantizer of compressed-tensors."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import humming
from humming import Activation, QuantConfig
from humming._functional import packing
from humming.forward import humming_forward
from humming.schema import read_experts, read_linear
from tests.adapters.in_vllm import engine
from tests.adapters.in_vllm import test_dense as dense
from tests.adapters.in_vllm import test_experts as experts
from tests.adapters.in_vllm.engine import DEVICE, variable
from tests.adapters.in_vllm.sources import BF16, fixture, module, under
from tests.support.moe_reference import Estimate, Weights, assert_estimate, multiply
from tests.support.reference import FP4_FORMATS, assert_output, fp4_rows, fp4_values, quantize_fp4

# isort: split
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp, generate_gparam

STATIC = "nvfp4-anvfp4-astatic"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture
def major(request, monkeypatch):
    """vLLM believes in a GPU of that major version. Humming takes 4-bit activations for faster if it is 12."""
    monkeypatch.setattr(engine.Hopper, "capability", engine.DeviceCapability(request.param, 0))
    monkeypatch.setattr(packing, "is_worthwhile", lambda config, device: request.param == 12)


# ---- The quantizer ----


@pytest.mark.parametrize("config", FP4_FORMATS)
def test_codes_and_scales_are_those_of_compressed_tensors(config):
    """It works in float32 here. Its divisions differ from ours in the last place, which matters only at a tie."""
    config, m, k = QuantConfig.parse(config), 48, 1024
    is_nvfp4, size = config.fp4_activation == "nvfp4", config.group_size
    x = (torch.randn(m, k) * torch.exp2(6 * torch.rand(m, k // 8) - 5).repeat_interleave(8, 1)).to(BF16)
    x[:, 64:96] = 0
    wide, arguments = x.float(), preset_name_to_scheme(config.fp4_activation.upper(), []).input_activations
    peaks = wide.abs().amax(1) if not config.activation_scale_type else torch.full((m,), 4.7)
    global_scales = [generate_gparam(-peak, peak) if is_nvfp4 else None for peak in peaks]
    steps, values = [], []
    with torch.compiler.set_stance("force_eager"):
        for row, global_scale in zip(wide.split(1), global_scales, strict=True):
            step, zero = compute_dynamic_scales_and_zp(row, arguments, None, global_scale)
            steps.append(step.float())
            values.append(quantize(row, step, zero, arguments, global_scale=global_scale))
    steps, values = torch.cat(steps), torch.cat(values)
    factors = torch.stack(global_scales).double() if is_nvfp4 else 1

    static = 1 / global_scales[0] if config.activation_scale_type else None
    layer = humming.Linear.from_float(x.to(DEVICE), config, input_scale=static)
    rows = layer.quantize_input(x.to(DEVICE))[0].cpu()
    codes = torch.stack([rows[:, : k // 2] % 16, rows[:, : k // 2] // 16], 2).flatten(1).long()
    our_values = torch.cat([E2M1, -E2M1])[codes]
    our_steps = rows[:, k // 2 :].contiguous().view(torch.float8_e4m3fn if is_nvfp4 else torch.float8_e8m0fnu).float()

    def is_near(numbers, ties):
        return torch.isclose(numbers, ties.double(), rtol=2.0**-21, atol=0) & is_nvfp4

    wanted_steps = wide.double().abs().unflatten(1, (-1, size)).amax(2) * factors / 6
    is_zero = wanted_steps == 0  # It stores a scale that is not 0 for such a group.
    assert ((our_steps == steps) | is_zero | is_near(wanted_steps, (our_steps + steps) / 2)).all()
    agree = ((our_steps == steps) | is_zero).repeat_interleave(size, 1)
    wanted_values = wide.double() * factors / steps.repeat_interleave(size, 1)
    assert ((our_values == values) | ~agree | is_near(wanted_values, (our_values + values) / 2)).all()
    assert (our_values == values).float().mean() > 0.99


# ---- Dense layers ----


@pytest.mark.parametrize("flag", dense.FLAGS)
@pytest.mark.parametrize(
    ("name", "major", "runs"),
    [
        ("ct_nvfp4", 12, STATIC),
        ("modelopt_nvfp4", 12, STATIC),
        ("ct_mxfp4", 12, "mxfp4-amxfp4"),
        ("ct_nvfp4", 10, "nvfp4"),
    ],
    indirect=["major"],
)
def test_checkpoints_get_them_on_sm120(fixtures, name, major, runs, flag):
    prefixes = fixture(fixtures / name)[2]
    for prefix, (layer, _) in zip(prefixes, dense.load_fixture(fixtures / name, flag=flag), strict=True):
        ours = dense.as_linear(layer)
        assert str(ours.config) == runs
        if runs == STATIC:
            stored = read_linear(fixtures / name, prefix).tensors["input_scale"]
            torch.testing.assert_close(ours.input_scale.cpu(), stored, rtol=2.0**-22, atol=0)
        dense.check(layer)


@pytest.mark.parametrize("major", [10, 12], indirect=True)
def test_nvfp4_with_a_rotation(fixtures, major):
    config, stored, weights = fixture(fixtures / "ct_nvfp4")
    step = {"targets": ["Linear"], "location": "input", "inverse": False}
    config["transform_config"] = {"config_groups": {"v": {"type": "hadamard", "head_dim": 16, "apply": [step]}}}
    prefix, weight = next(iter(weights.items()))
    layer = engine.dense_layer(config, prefix, [under(prefix, stored)], [len(weight)], weight.shape[1], BF16)
    plain = dense.as_linear(layer)
    rotating = humming.Linear.from_quantized(plain.state_dict(), STATIC + "-h16", dtype=BF16)
    x = torch.randn(7, weight.shape[1], device=DEVICE).to(BF16)
    assert_output(layer(x), rotating, x, plain.dequantize())


@pytest.mark.parametrize("config", FP4_FORMATS)
def test_a_saved_model_under_a_strict_scheme(config):
    with variable("VLLM_STRICT_QUANT_SCHEME", "1"):
        layer, weights = dense.build(f"humming:{config}", (64, 64), bias=True, flag="humming")
    assert str(dense.as_linear(layer).config).replace("-scale2:channel", "").endswith(config[5:])
    x = torch.randn(9, 256, device=DEVICE).to(BF16)
    y = dense.check(layer, torch.cat(weights), x)
    torch._dynamo.reset()
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), y)


@pytest.mark.parametrize(("config", "size"), [("nvfp4-anvfp4", 16), ("mxfp4-amxfp4", 32)])
def test_the_variable_asks_for_them(config, size):
    with variable("VLLM_HUMMING_INPUT_QUANT_CONFIG", {"dtype": "float4e2m1", "group_size": size}):
        layer, (weight,) = dense.build(f"humming:{config[:5]}", flag="humming")
    assert str(dense.as_linear(layer).config) == config
    dense.check(layer, weight)


# ---- Experts ----


@pytest.mark.parametrize(("form", "fused"), [*((form, False) for form in experts.FORMS), (None, True)])
@pytest.mark.parametrize("config", FP4_FORMATS)
@pytest.mark.parametrize("major", [12], indirect=True)
def test_experts(config, form, fused, major):
    source = experts.checkpoint(f"humming:{config}", 3, 128, 96)
    layer = experts.load(source, form, flag="humming", fused=fused)
    assert experts.runs(layer) == config and (getattr(layer, "fused_arguments", None) is not None) == fused
    experts.check(layer, form=form)


@pytest.mark.parametrize("name", ["ct_moe_nvfp4", "modelopt_moe_nvfp4"])
@pytest.mark.parametrize("major", [12], indirect=True)
def test_experts_share_their_largest_global_scale(fixtures, name, major):
    config, stored, _ = fixture(fixtures / name)
    read = read_experts(fixtures / name, experts.PREFIX)
    source = SimpleNamespace(config=config, stored=under(experts.PREFIX, stored), down=torch.empty(read.w2.shape))
    layer = experts.load(source, flag="humming")
    for ours, theirs in zip(experts.read_back(layer), (read.w13, read.w2), strict=True):
        assert torch.equal(ours.tensors["input_scale"].cpu(), theirs.tensors["input_scale"])
    experts.check(layer)


def test_mxfp4_experts_have_no_fallback(fixtures):
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4

    with mock.patch.object(mxfp4, "_resolve_activation_key", return_value=mxfp4.kMxfp4Dynamic):
        layer = experts.gpt_oss(fixtures)
    assert experts.runs(layer) == "mxfp4-amxfp4"
    experts.check(layer, Activation.parse("swigluoai"))


@pytest.mark.parametrize("k", [64, 256])
def test_inkling2_gives_its_own_codes(k):
    """This is the last call of its `bmm`, whose other steps are Triton kernels."""
    from vllm.models.inkling2.nvidia.ops import moe_humming

    _, stored, weight = module("modelopt-nvfp4", 64, k, 0)
    tensors = [stored[name].to(DEVICE)[None] for name in ("weight", "weight_scale", "weight_scale_2")]
    layer = moe_humming.HummingNVFP4Experts({"w13": tensors, "w2": tensors}, ((64, k), (64, k)))
    config, ids = QuantConfig.parse("nvfp4-anvfp4"), torch.zeros(5, 1, device=DEVICE, dtype=torch.int32)
    codes, scale_bytes, row_scale = quantize_fp4(torch.randn(5, k, device=DEVICE), config)
    routing = moe_humming.moe_align_block_size(ids, layer._block_m("w13", 5), 1)

    def multiply_codes(input_scale):
        return humming_forward(
            layer.configs["w13"],
            fp4_rows(codes, scale_bytes, config)[:, : k // 2].contiguous(),
            **{name: layer.tensors["w13"][name] for name in ("weight", "weight_scale_2")},
            **dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), routing, strict=False)),
            input_scale=input_scale,
            input_scale_2=row_scale,
            valid_shape_m=5,
            tuning_config=layer.tuning_strs["w13"],
        )

    x = Estimate.exact(fp4_values(codes, scale_bytes, row_scale, config))
    expected = multiply(x, Weights(config, BF16, {}, weight[None].to(DEVICE)), ids.flatten())
    assert_estimate(multiply_codes(scale_bytes.view(torch.int32)), expected.rounded(BF16))
    with pytest.raises(ValueError, match="must have the shapes"):
        multiply_codes(scale_bytes[:, 1:])
