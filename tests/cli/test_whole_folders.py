"""`humming quantize` keeps all that belongs to a model, and `humming inspect` agrees with `load_model`."""

import os

import pytest
import torch
from safetensors.torch import load_file

import humming
from humming import cli
from humming.schema import CheckpointError
from tests.support import writers
from tests.support.architectures import tiny_model
from tests.support.tiny import edit_config, quantize_files, quantized_layers, save_tiny


def quantize(source, out, *arguments):
    assert cli.main(["quantize", str(source), str(out), "--device", "cpu", *arguments]) == 0
    return load_file(out / "model.safetensors")


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    writers.write_tensors(folder / "model.safetensors", {name: x for name, x in tensors.items() if x is not None})


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "gemma3", "llava"])
def test_quantize_keeps_the_vision_tower_and_its_processor(tmp_path, kind):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny_model(kind).save_pretrained(source)
    files = [
        "preprocessor_config.json",
        "processor_config.json",
        "video_preprocessor_config.json",
        "chat_template.json",
    ]
    for name in files:
        writers.write_json(source / name, {"file": name})
    saved, original = quantize(source, out, "--quantize", "int8"), load_file(source / "model.safetensors")
    tower = {name: tensor for name, tensor in original.items() if "vis" in name or "projector" in name}
    assert tower and original.keys() <= saved.keys()
    torch.testing.assert_close({name: saved[name] for name in tower}, tower, rtol=0, atol=0)
    assert [(out / name).read_bytes() for name in files] == [(source / name).read_bytes() for name in files]
    assert len(quantized_layers(humming.load_model(out, "cpu"))) == 2 * 7


@pytest.mark.filterwarnings("ignore:.*multi-token prediction")
@pytest.mark.parametrize("scheme", [None, "fp8-block"])
@pytest.mark.parametrize(("kind", "prefix"), [("deepseek_v3", "model.layers.2"), ("qwen3_next", "mtp.layers.0")])
def test_quantize_keeps_layers_for_multi_token_prediction(tmp_path, kind, prefix, scheme):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny_model(kind).save_pretrained(source)
    layer = {name: x for name, x in load_file(source / "model.safetensors").items() if ".layers.1." in name}
    layer = {name.replace("model.layers.1", prefix): x for name, x in layer.items()}
    edit_tensors(source, layer)
    edit_config(source, num_nextn_predict_layers=1)
    values = quantize_files(source, source, scheme) if scheme else {}
    saved = quantize(source, out)
    for name, tensor in layer.items():
        if (module := name.removesuffix(".weight")) in values:
            weight = humming.Linear.from_checkpoint(out, module).dequantize()
            assert weight.equal(humming.Linear.from_checkpoint(source, module).dequantize())
        else:
            assert saved[name].equal(tensor)
    assert quantized_layers(humming.load_model(out, "cpu"))


def test_quantize_removes_the_files_of_an_earlier_model(tmp_path):
    source, out = save_tiny(tmp_path / "source"), save_tiny(tmp_path / "out", "qwen3", shard="60KB")
    (source / "tokenizer.json").write_text("new")
    (out / "additional_chat_templates").mkdir()
    stale = "chat_template.jinja additional_chat_templates/tools.jinja tokenizer.json tokenizer.model vocab.json"
    for name in [*stale.split(), "special_tokens_map.json", "preprocessor_config.json", "notes.txt"]:
        (out / name).write_text("old")
    quantize(source, out)
    assert set(os.listdir(out)) == {*os.listdir(source), "notes.txt"}
    assert (out / "tokenizer.json").read_text() == "new"


@pytest.mark.parametrize(
    ("tensors", "config", "loads"),
    [
        ({}, {}, True),
        ({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}, {}, True),
        ({"model.layers.0.self_attn.k_scale": torch.ones(())}, {}, True),
        ({"model.layers.0.mlp.smooth": torch.ones(64)}, {}, False),
        ({"model.norm.weight": None}, {}, False),
        ({"model.norm.weight": torch.ones(65)}, {}, False),
        ({"model.norm.weight": torch.full([64], torch.nan)}, {}, False),
        ({"model.norm.weight": torch.full([64], 1e6)}, {}, False),  # infinity in the model's float16
        ({"model.layers.0.block_sparse_moe.experts.3.w2.scales": None}, {}, False),
        ({}, {"num_hidden_layers": 1}, False),
        ({}, {"intermediate_size": 64}, False),
        ({}, {"hidden_act": "tanh"}, False),
        ({}, {"model_type": "custom", "architectures": None}, False),
    ],
)
def test_inspect_agrees_with_load_model(tmp_path, capsys, recwarn, tensors, config, loads):
    quantize_files(save_tiny(tmp_path / "source", "mixtral"), tmp_path, "awq")
    edit_tensors(tmp_path, tensors)
    edit_config(tmp_path, **config)
    assert cli.main(["inspect", str(tmp_path), "--device", "cpu"]) == (0 if loads else 1)
    report = capsys.readouterr().err
    if loads:
        humming.load_model(tmp_path, "cpu")
    else:
        with pytest.raises(CheckpointError) as caught:
            humming.load_model(tmp_path, "cpu")
        assert " ".join(str(caught.value).split()) in report
