"""Saving whole models, and opening them again through load_model and transformers."""

import copy
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import humming
from humming.checkpoint.humming import describe_model, describe_module
from humming.model import save
from humming.schema import CheckpointError, QuantizedWeight
from tests.support import writers
from tests.support.reference import assert_weight, configs, random_layer
from tests.support.tiny import (
    MOE_KINDS,
    assert_reopens,
    assert_same,
    bits,
    edit_config,
    expert_layers,
    quantize_files,
    quantized_layers,
    save_tiny,
    transformers,
)

SAMPLE = Path(__file__).parents[1] / "samples" / "format_version_1"
MIXED = {"layers.0.*.o_proj": None, "o_proj": "int3-g32-fzp", "self_attn": "int4-g32-aint8-h32", "*": "nvfp4"}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", *MOE_KINDS])
def test_saved_model_reopens(tmp_path, device, kind):
    rules = "int4-g32-zp" if "gpt" in kind else MIXED
    model = humming.load_model(save_tiny(tmp_path / "source", kind), device, quantize=rules)
    model.generation_config.repetition_penalty = 1.25
    opened = assert_reopens(model, tmp_path / "saved", max_shard_size="20KB")
    assert len(list((tmp_path / "saved").glob("model-*-of-*.safetensors"))) > 1
    assert opened.generation_config.repetition_penalty == 1.25
    assert_reopens(opened, tmp_path / "saved")  # over the files that it came from
    assert sorted(os.listdir(tmp_path / "saved")) == ["config.json", "generation_config.json", "model.safetensors"]


@pytest.mark.parametrize("kind", MOE_KINDS)
def test_float_experts_are_saved_as_they_came(tmp_path, kind):
    model = humming.load_model(save_tiny(tmp_path / "source", kind), "cpu", quantize={"self_attn": "int8"})
    assert_reopens(model, tmp_path / "saved")
    source, saved = (load_file(tmp_path / name / "model.safetensors") for name in ("source", "saved"))
    assert {name for name in saved if "attn" not in name} == {name for name in source if "attn" not in name}


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [("llama", "gptq"), ("mixtral", "modelopt-fp8"), ("mixtral", "fp8-block"), ("qwen3_moe", "ct-mxfp8")],
)
def test_converted_checkpoint_reopens(tmp_path, kind, scheme):
    quantize_files(
        save_tiny(tmp_path / "source", kind, intermediate_size=48 if kind == "mixtral" else 96), tmp_path, scheme
    )
    assert_reopens(humming.load_model(tmp_path, "cpu"), tmp_path / "saved")


@given(configs(), st.integers(1, 40), st.integers(1, 200))
def test_any_layer_survives_its_file(tmp_path_factory, config, n, k):
    layer, weight = random_layer(config, n, k, torch.bfloat16, "cpu", bias=True)
    state = layer.state_dict()
    described = describe_model({writers.MODULE: describe_module(QuantizedWeight(layer.config, state, n, k))})
    folder = writers.write_layer(tmp_path_factory.mktemp("layer"), described, state)
    opened = humming.Linear.from_checkpoint(folder, writers.MODULE, torch.bfloat16)
    assert_weight(opened.dequantize(), weight)
    assert bits(opened) == bits(layer)


def test_stored_sample_still_opens(device):
    """The sample is never written again: it stands for the files that users have. A new version adds another."""
    expected = load_file(SAMPLE / "expected.safetensors")
    model = humming.load_model(SAMPLE, device, activation=None)
    logits = model(expected["input_ids"].to(device)).logits.float().cpu()
    # They are from transformers' float32 layers. A plain float16 run is off by 0.001 of a token's largest.
    assert ((logits - expected["logits"]).abs() <= 0.004 * expected["logits"].abs().amax(-1, keepdim=True)).all()
    model = transformers.AutoModelForCausalLM.from_pretrained(SAMPLE)
    assert {name.rpartition(".")[2]: str(layer.config) for name, layer in quantized_layers(model).items()} == {
        "q_proj": "nvfp4",
        "k_proj": "float8e4m3-b16x16-afp8",
        "v_proj": "int5-g16-fzp",
        "o_proj": "float8e4m3-tensor-afp8-astatic",
        "lm_head": "int8-aint8",
    }
    (moe,) = expert_layers(model).values()
    assert (str(moe.config.w13), str(moe.config.w2)) == ("int3-g16-zp", "mxfp4")


def test_rules_cover_the_fused_names_of_vllm(tmp_path):
    rules = {"layers.0.self_attn": "int8", "layers.0.mlp": "int3-g32", "layers.1.mlp": None, "*": "int4-g32"}
    humming.load_model(save_tiny(tmp_path, "qwen3_moe", num_hidden_layers=3), "cpu", quantize=rules).save_pretrained(
        tmp_path
    )
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["format_version"]) == ("humming", 1)

    def weight_type(prefix):
        matching = [rule for rule in config["dynamic"] if re.match(rule[2:], f"model.layers.{prefix}")]
        if any(rule[0] == "-" for rule in matching):
            return None
        return (config | (config["dynamic"][matching[0]] if matching else {}))["b_dtype"]

    assert [weight_type(f"{layer}.self_attn.qkv_proj") for layer in range(3)] == ["uint8", "uint4", "uint4"]
    assert [weight_type(f"{layer}.mlp.experts") for layer in range(3)] == ["uint3", None, "uint4"]
    assert "model.layers.2.mlp.experts.3.up_proj.weight_scale" in load_file(tmp_path / "model.safetensors")


def test_copies_of_a_model(tmp_path, device):
    model = humming.load_model(save_tiny(tmp_path, "mixtral"), device, quantize=MIXED)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(twin.to("cpu").to(device), model)
        twin.model.norm.weight.zero_()
        twin.save_pretrained(tmp_path / "twin")  # saves the copy, not the original
        assert not load_file(tmp_path / "twin" / "model.safetensors")["model.norm.weight"].any()


def test_load_state_dict_works_in_place(tmp_path, device):
    model, other, wider = (
        humming.load_model(save_tiny(tmp_path / name, "mixtral", initializer_range=spread), device, quantize=name)
        for name, spread in (("int4-g32", 0.02), ("int4-g32", 0.04), ("int5-g32", 0.02))
    )
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    assert bits(model) != bits(other)
    model.load_state_dict(other.state_dict())
    assert_same(model, other)
    assert addresses == [buffer.data_ptr() for buffer in model.buffers()]
    with pytest.raises(RuntimeError, match="While loading"):
        model.load_state_dict(wider.state_dict())


# ---- A save that does not finish ----


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def resaved(tmp_path):
    """A model, and a folder that holds another in shards, beside a file of the user's."""
    model = humming.load_model(save_tiny(tmp_path / "source"), "cpu", quantize="int4")
    (save_tiny(tmp_path / "out", "qwen3", shard="60KB") / "notes.txt").write_text("mine")
    writers.write_json(tmp_path / "out" / "quantize_config.json", {"bits": 3})
    return model, tmp_path / "out"


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_save_that_fails_at_any_step_changes_nothing(resaved, monkeypatch, error):
    model, folder = resaved
    before, left = snapshot(folder.parent), 0

    def failing(function):
        def call(*arguments, **keywords):
            nonlocal left
            result, left = function(*arguments, **keywords), left - 1
            if left == 0:
                raise error
            return result

        return call

    monkeypatch.setattr(save, "save_file", failing(save.save_file))
    monkeypatch.setattr(Path, "rename", failing(Path.rename))
    for steps in range(1, 100):
        left = steps
        try:
            model.save_pretrained(folder, max_shard_size="30KB")
            break
        except error:
            assert snapshot(folder.parent) == before
    assert 10 < steps < 99
    assert_same(humming.load_model(folder, "cpu"), model)
    assert (folder / "notes.txt").read_text() == "mine"
    assert not (folder / "quantize_config.json").exists()
    assert sorted(os.listdir(folder.parent)) == ["out", "source"]


def test_folder_is_untouched_while_writing(resaved, monkeypatch):
    """So it is safe from a kill too, after which nothing cleans up."""
    (model, folder), seen, save_file = resaved, [], save.save_file
    before = snapshot(folder)
    monkeypatch.setattr(save, "save_file", lambda *a, **k: (save_file(*a, **k), seen.append(snapshot(folder))))
    model.save_pretrained(folder, max_shard_size="30KB")
    assert len(seen) > 1 and all(each == before for each in seen)


def test_bad_save_arguments(resaved):
    model, folder = resaved
    with pytest.raises(NotADirectoryError, match="notes.txt is a file"):
        model.save_pretrained(folder / "notes.txt")
    with pytest.raises(ValueError, match="max_shard_size is 0"):
        model.save_pretrained(folder, max_shard_size=0)
    with pytest.raises(ValueError, match="only as safetensors"):
        model.save_pretrained(folder, safe_serialization=False)


# ---- from_pretrained ----


def test_from_pretrained_refuses_what_it_cannot_run(resaved):
    model, folder = resaved
    model.save_pretrained(folder)
    with pytest.raises(ValueError, match="dtype is torch.float32"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert len(quantized_layers(transformers.AutoModel.from_pretrained(folder))) == 14
    edit_config(folder, quantization_config={"quant_method": "humming", "format_version": 99})
    with pytest.raises(CheckpointError, match="config.json: format_version is 99"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    "imports", ["import humming; assert 'transformers' not in sys.modules", "import transformers.quantizers, humming"]
)
def test_importing_humming_is_enough(imports):
    check = "from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING as known; assert 'humming' in known"
    subprocess.run([sys.executable, "-c", f"import sys; {imports}; {check}"], check=True)
