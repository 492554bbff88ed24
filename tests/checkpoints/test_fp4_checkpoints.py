"""The 4-bit activations of checkpoints and saved models: what is read, and where it is used."""

import math

import pytest
import torch
from safetensors.torch import load_file

import humming
from humming import Linear, QuantConfig, transform
from humming._functional import packing
from humming.schema import read_experts, read_linear
from tests.support.reference import FP4_FORMATS, assert_layer, random_tensors
from tests.support.tiny import TOKENS, assert_same, save_tiny
from tests.support.writers import MODULE, scheme, write_layer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
STATIC = "nvfp4-anvfp4-astatic"


@pytest.mark.parametrize(
    ("name", "config", "leaf", "power"),
    [
        ("ct_nvfp4", STATIC, "input_global_scale", -1),
        ("modelopt_nvfp4", STATIC, "input_scale", 1),
        ("ct_mxfp4", "mxfp4-amxfp4", None, None),
    ],
)
def test_real_quantizers_files(fixtures, device, name, config, leaf, power):
    stored = load_file(fixtures / name / "model.safetensors")
    module = min(key for key in stored if key.endswith(".weight_scale")).removesuffix(".weight_scale")
    layer = Linear.from_checkpoint(fixtures / name, module, torch.float16, device, activation="config")
    assert str(layer.config) == config
    if leaf:
        assert layer.input_scale.item() == pytest.approx(stored[f"{module}.{leaf}"].item() ** power, rel=2.0**-23)
    assert_layer(layer, torch.randn(5, layer.in_features, device=device).half(), layer.dequantize())
    auto = Linear.from_checkpoint(fixtures / name, module, torch.float16, device)
    assert str(auto.config) == (config if packing.is_worthwhile(layer.config, torch.device(device)) else config[:5])


@pytest.mark.parametrize(("name", "power"), [("ct_moe_nvfp4", -1), ("modelopt_moe_nvfp4", 1)])
def test_experts_take_the_largest_range(fixtures, name, power):
    stored, prefix = load_file(fixtures / name / "model.safetensors"), "model.layers.0.mlp.experts"
    scales = [t.item() ** power for key, t in stored.items() if key.startswith(prefix) and "down_proj.input_" in key]
    w2 = read_experts(fixtures / name, prefix).w2
    assert str(w2.config) == STATIC and w2.tensors["input_scale"].item() == pytest.approx(max(scales), rel=2.0**-23)


@pytest.mark.parametrize("value", [None, 0.0, -1.0, math.inf, math.nan])
def test_without_a_usable_global_scale_each_token_has_its_own(tmp_path, value):
    config, tensors, _ = scheme("modelopt-nvfp4")
    tensors |= {} if value is None else {"input_scale": torch.tensor(value)}
    assert str(read_linear(write_layer(tmp_path, config, tensors), MODULE).config) == "nvfp4-anvfp4"


@pytest.mark.parametrize("config", FP4_FORMATS)
def test_auto_takes_them_only_where_they_are_faster(monkeypatch, config):
    tensors, _ = random_tensors(config, 8, 64, torch.float16, "cpu")
    assert str(Linear.from_quantized(tensors, config, activation="auto").config) == config[:5]
    assert str(Linear.from_quantized(tensors, config, activation="fp4").config) == config

    monkeypatch.setattr(packing, "is_worthwhile", packing.can_run)
    layer = Linear.from_quantized(tensors, config, activation="auto")
    for change in ({"g_idx": torch.arange(64) % 2}, {"weight_scale": torch.ones(tensors["weight_scale"].shape)}):
        chosen = transform.select_activation(tensors | change, layer.config, 64, torch.device("cpu"), "auto")[1]
        assert chosen == QuantConfig.parse(config[:5])
        with pytest.raises(ValueError, match="nearest supported is activation=None"):
            Linear.from_quantized(tensors | change, config)

    monkeypatch.undo()  # A layer that has them keeps them on any device.
    layer.bfloat16().load_state_dict(tensors)
    assert str(layer.config) == config


@pytest.mark.parametrize(
    ("kind", "config"), [("llama", STATIC), ("qwen3_moe", "nvfp4-anvfp4"), ("llama", "mxfp4-amxfp4")]
)
def test_a_saved_model_reopens_with_them(tmp_path, device, kind, config):
    model = humming.load_model(save_tiny(tmp_path / "source", kind), device, quantize=config.removesuffix("-astatic"))
    for layer in model.modules() if config == STATIC else ():
        if isinstance(layer, Linear):
            tensors = layer.state_dict() | {"input_scale": torch.tensor([0.002])}
            static = Linear.from_quantized(tensors, STATIC, dtype=layer.dtype)
            layer.layer_config, layer.input_scale = static.layer_config, static.input_scale
    model.save_pretrained(tmp_path / "saved")
    assert_same(humming.load_model(tmp_path / "saved", device, activation="config"), model, TOKENS)
    names = load_file(tmp_path / "saved" / "model.safetensors")
    assert any(name.endswith("input_scale_2") for name in names) == (config == STATIC)
