"""Feed-forward layers in checkpoints."""

import pytest
import torch

from humming import MLP, Activation, Linear
from humming.schema import CheckpointError
from tests.checkpoints.test_schema_experts import write_folder
from tests.support import writers
from tests.support.reference import assert_weight

PREFIX = "model.layers.0.mlp"
USUAL = ("gate_proj", "up_proj", "down_proj")


def write_mlp(folder, scheme="awq", names=USUAL, rows=40, extra=None, **keys):
    """Returns the float64 w13 and w2. A single projection before the last has `rows` for each of gate and up."""
    shapes = [(2 * rows if "gate_up" in name else rows, 96) for name in names[:-1]] + [(96, 40)]
    written = [writers.scheme(scheme, *shape, seed) for seed, shape in enumerate(shapes)]
    tensors = dict(extra or {})
    for name, (_, stored, _) in zip(names, written, strict=True):
        tensors |= writers.named(f"{PREFIX}.{name}", stored)
    write_folder(folder, written[0][0], tensors, **keys)
    return torch.cat([each[2] for each in written[:-1]]), written[-1][2]


def test_a_model_written_by_a_real_quantizer(fixtures, device):
    folder = fixtures / "models" / "llama_gptq_w4_g128"
    mlp = MLP.from_checkpoint(folder, PREFIX, device=device)
    gate, up, down = (Linear.from_checkpoint(folder, f"{PREFIX}.{name}", device=device).dequantize() for name in USUAL)
    w13, w2 = mlp.dequantize()
    assert torch.equal(w13, torch.cat([gate, up])) and torch.equal(w2, down)
    assert mlp.activation == Activation("silu")


@pytest.mark.parametrize("names", [USUAL, ("w1", "w3", "w2"), ("gate_up_proj", "down_proj")])
@pytest.mark.parametrize("scheme", ["awq", "fp8-block", "fp8-tensor", "modelopt-fp8", "ct-int4-zp"])
def test_every_spelling(tmp_path, scheme, names):
    """In gate_up_proj, a block of scales spans gate and up rows."""
    weights = write_mlp(tmp_path, scheme, names)
    for actual, weight in zip(MLP.from_checkpoint(tmp_path, PREFIX).dequantize(), weights, strict=True):
        assert_weight(actual, weight)


@pytest.mark.parametrize(
    ("keys", "names", "function"),
    [
        ({"hidden_activation": "gelu_pytorch_tanh"}, USUAL, "gelu_tanh"),
        ({"hidden_act": "gelu"}, USUAL, "gelu"),
        ({"model_type": "gemma", "hidden_act": "gelu"}, USUAL, "gelu_tanh"),
        ({"model_type": "nemotron", "hidden_act": "relu2"}, USUAL[1:], "relu2_no_mul"),
    ],
)
def test_the_function_comes_from_the_config(tmp_path, keys, names, function):
    write_mlp(tmp_path, names=names, **keys)
    assert MLP.from_checkpoint(tmp_path, PREFIX).activation == Activation.parse(function)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"names": USUAL[1:]}, "gate_proj is missing"),
        ({"model_type": "nemotron"}, "no use for the stored .*gate_proj"),
        ({"extra": {f"{PREFIX}.ffn_sub_norm.weight": torch.ones(40)}}, "no use for the stored .*ffn_sub_norm"),
        ({"rows": 48}, r"down_proj has shape \[96, 40\]"),
        ({"scheme": "gptq", "rows": 32, "names": ("w1", "w3", "w2")}, "different g_idx"),
        ({"hidden_act": "xielu"}, "got 'xielu'"),
        ({"mlp_multipliers": [0.5, 2]}, "mlp_multipliers is not supported"),
        ({"swiglu_limit_shared": 7}, "swiglu_limit_shared is not supported"),
        ({"model_type": "deepseek_v4"}, "use load_model"),
    ],
)
def test_what_would_change_the_result_is_refused(tmp_path, keys, message):
    write_mlp(tmp_path, **keys)
    with pytest.raises(CheckpointError, match=message):
        MLP.from_checkpoint(tmp_path, PREFIX)


def test_a_wrong_prefix(tmp_path):
    write_mlp(tmp_path)
    with pytest.raises(CheckpointError, match=f"has no MLP 'model.layers.1.mlp'; the nearest is '{PREFIX}'"):
        MLP.from_checkpoint(tmp_path, "model.layers.1.mlp")
    with pytest.raises(CheckpointError, match="use load_model"):
        MLP.from_checkpoint(tmp_path, "vision_tower.layers.0.mlp")
