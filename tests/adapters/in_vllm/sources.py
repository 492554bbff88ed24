"""Checkpoints for the tests, and their weights in float64."""

import json

import torch
from safetensors.torch import load_file

import humming
from humming.checkpoint.humming import describe_module, stored_tensors
from humming.quantize import dequantize, quantize
from humming.schema import QuantizedWeight
from tests.support import writers

BF16 = torch.bfloat16


def fixture(folder):
    """Its quantization config, its stored tensors, and the weights that its quantizer meant."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    expected = {name.removesuffix(".weight"): w for name, w in load_file(folder / "expected.safetensors").items()}
    return config, load_file(folder / "model.safetensors"), expected


def under(prefix, tensors):
    return {name.removeprefix(f"{prefix}."): t for name, t in tensors.items() if name.startswith(f"{prefix}.")}


def assert_fixture_weight(actual, expected):
    """The quantizer rounded to 16 bits, and vLLM or packing may have rounded the scales."""
    expected = expected.to(actual.device).double()
    assert actual.shape == expected.shape
    assert ((actual - expected).abs() <= 2**-7 * expected.abs().amax(-1, keepdim=True)).all()


def module(name, n, k, seed):
    """A config, stored tensors and a weight. `name` is one of writers.py, a packed integer format, or a saved one."""
    family, _, rest = name.partition(":")
    if family == "humming":
        config = humming.QuantConfig.parse(rest)
        source = torch.randn(n, k, generator=torch.Generator().manual_seed(seed)) / 16 * (1 + seed % 3)
        tensors = quantize(source, config, BF16)
        weight = dequantize(tensors, config, n, k).double()
        if config.activation_scale_type == "static":
            tensors["input_scale"] = torch.tensor([1 / 32])
        if config.activation_zero_point:
            tensors["input_zero_point"] = torch.tensor([5], dtype=torch.int32)
        saved = QuantizedWeight(config, tensors, n, k)
        return {"quant_method": "humming", **describe_module(saved)}, stored_tensors(saved), weight
    if rest:
        bits, group_size, kind = rest.split(",")
        weight = writers.random_weight(int(bits), n, k, int(group_size), kind == "sym", seed=seed)
        weight.scales = weight.scales.bfloat16().half()
        config, tensors = getattr(writers, family)(weight, *["auto_round:auto_gptq"] * (family == "autoround"))
        return config, tensors, weight.values()
    if name in ("fp8-128", "fp8-ue8m0-128"):
        return writers.fp8(n, k, seed, [128, 128], torch.float8_e8m0fnu if "ue8m0" in name else torch.float32)
    config, tensors, weight = writers.scheme(name, n, k, seed)
    if name.startswith("ct-mx"):  # as llm-compressor writes them
        inputs = dict(
            num_bits=4 if name == "ct-mxfp4" else 8, type="float", strategy="group", group_size=32, dynamic=True
        )
        config = with_inputs(config, **inputs, scale_dtype="torch.uint8")
        config["config_groups"]["group_0"]["weights"]["scale_dtype"] = "torch.uint8"
        tensors["weight_scale"] = tensors["weight_scale"].view(torch.uint8)
    if family.startswith("modelopt"):
        config["config_groups"] = {"all": {"targets": ["Linear"], "weights": {}, "input_activations": {}}}
    return config, tensors, weight


def with_inputs(config, **inputs):
    """A compressed-tensors config with these activations."""
    (group,) = config["config_groups"].values()
    return config | {"config_groups": {"group_0": group | {"input_activations": inputs or None}}}
