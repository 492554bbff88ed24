"""Tiny checkpoints with the traits of published ones. Each folder holds its expected result."""

import json
import os
import warnings
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import humming
from humming import cli
from tests.support.tiny import assert_reopens, transformers

FIELD = os.environ.get("HUMMING_FIELD")
FOLDERS = sorted(path.parent for path in Path(FIELD).glob("*/expected.safetensors")) if FIELD else []
# The files of these contradict their configs.
WARNINGS = {"fp8_uncalibrated_expert": "input_scale is missing", "gptq_sym_zeros_stored_as_8": "qzeros"}
QUANTIZED_ACTIVATIONS = 0.2  # the folders' own limit for a run that may round activations to 8 bits

pytestmark = pytest.mark.skipif(not FIELD, reason="HUMMING_FIELD does not name a folder of checkpoints")


def read_notes(folder):
    with safe_open(folder / "expected.safetensors", framework="pt") as file:
        return file.metadata()


def relative_error(actual, expected):
    return ((actual.float().cpu() - expected).norm() / expected.norm()).item()


def each(is_model):
    return pytest.mark.parametrize(
        "folder", [path for path in FOLDERS if ("prefix" in read_notes(path)) != is_model], ids=lambda path: path.name
    )


def test_the_folders_are_there():
    assert len(FOLDERS) >= 20


@each(is_model=False)
def test_experts(folder, device):
    notes, expected = read_notes(folder), load_file(folder / "expected.safetensors")
    for activation, limit in (("auto", QUANTIZED_ACTIVATIONS), (None, float(notes["tolerance"]))):
        moe = humming.MoE.from_checkpoint(folder, notes["prefix"], device=device, activation=activation)
        y = moe(
            expected["x"].to(device, moe.dtype), expected["topk_weights"].to(device), expected["topk_ids"].to(device)
        )
        assert relative_error(y, expected["y"]) <= limit


@each(is_model=True)
@pytest.mark.filterwarnings("ignore:.*(input_scale|qzeros)")
def test_model(folder, device, enabled, tmp_path):
    if not knows_architecture(folder):
        pytest.skip(f"transformers {transformers.__version__} lacks this architecture")
    expected = load_file(folder / "expected.safetensors")
    tokens = expected["input_ids"].to(device)
    for activation, limit in ((None, float(read_notes(folder)["tolerance"])), ("auto", QUANTIZED_ACTIVATIONS)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = humming.load_model(folder, device, activation=activation)
        logits = model(tokens, use_cache=False).logits
        assert relative_error(logits, expected["logits"]) <= limit
    ours = [str(each.message) for each in caught if str(folder) in str(each.message)]
    assert [WARNINGS.get(folder.name, "no warning") in text for text in ours] == [True] * (folder.name in WARNINGS)

    is_multimodal = type(model.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    with torch.no_grad():
        assert auto.from_pretrained(folder).to(device)(tokens, use_cache=False).logits.equal(logits)
    assert_reopens(model, tmp_path, tokens=tokens)
    assert cli.main(["inspect", str(folder), "--device", device]) == 0


def knows_architecture(folder):
    """An older release may lack the class, or a type of layer that its config names."""
    config = json.loads((folder / "config.json").read_bytes())
    known = transformers.configuration_utils.ALLOWED_LAYER_TYPES
    return hasattr(transformers, config["architectures"][0]) and set(config.get("layer_types") or ()) <= set(known)
