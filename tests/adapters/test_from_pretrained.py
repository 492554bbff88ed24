"""Humming inside transformers: `enable`, `HummingConfig`, device maps and `Trainer`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import humming
from humming.schema import CheckpointError
from tests.support import writers
from tests.support.tiny import (
    TOKENS,
    assert_logits_match,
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

from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
FIXTURES = ("llama_gptq_w4_g128", "qwen3_moe_ct_w4a16_g128")


def logits(model, device):
    with torch.no_grad():
        return model(TOKENS.to(device)).logits


def with_layer_on(place, device):
    """A device map that puts the second of two layers somewhere else."""
    names = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
    return dict.fromkeys(names, 0 if device == "cuda" else device) | {"model.layers.1": place}


# ---- enable ----


@pytest.mark.parametrize(
    "scheme", ["gptq", "awq", "autoround", "ct-nvfp4", "fp8-block", "modelopt-fp8", "quark-fp8", "bitnet"]
)
def test_enable_takes_every_method(tmp_path, device, enabled, scheme):
    values = quantize_files(source := save_tiny(tmp_path / "source", attention_bias=True), tmp_path, scheme)
    model = from_pretrained(tmp_path, device_map=device)
    assert set(quantized_layers(model)) == set(values)
    assert_same(model, humming.load_model(tmp_path, device))
    plain = from_pretrained(tmp_path, device_map=device, quantization_config=humming.HummingConfig(activation=None))
    assert_logits_match(plain, source, values)


def test_without_enable_only_our_format_is_taken():
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING as methods

    assert [method for method, config in methods.items() if config is humming.HummingConfig] == ["humming"]


def test_enable_leaves_a_float_model_alone(tmp_path, enabled):
    humming.enable()  # a second call changes nothing
    model = from_pretrained(save_tiny(tmp_path))
    assert not quantized_layers(model) and not hasattr(model, "hf_quantizer")


@pytest.mark.parametrize(
    ("scheme", "file"), [("gptq", "quantize_config.json"), ("modelopt-fp8", "hf_quant_config.json")]
)
def test_enable_reads_a_side_file(tmp_path, enabled, scheme, file):
    quantize_files(source := save_tiny(tmp_path / "source"), tmp_path, scheme)
    expected = humming.load_model(tmp_path, "cpu")
    config = json.loads((tmp_path / "config.json").read_bytes())["quantization_config"]
    writers.write_json(tmp_path / file, {key: value for key, value in config.items() if key != "quant_method"})
    shutil.copy(source / "config.json", tmp_path)
    assert_same(from_pretrained(tmp_path), expected)


def test_enable_accepts_the_spellings_that_load_model_does(tmp_path, enabled):
    quantize_files(save_tiny(tmp_path / "source"), tmp_path, "gptq")
    expected = humming.load_model(tmp_path, "cpu")
    config = json.loads((tmp_path / "config.json").read_bytes())["quantization_config"] | {"quant_method": "GPTQ"}
    edit_config(tmp_path, model_type="Llama", hidden_act="SiLU", hidden_size=64.0, use_cache=None)
    edit_config(tmp_path, quantization_config=config)
    assert_same(from_pretrained(tmp_path), expected)


@pytest.mark.parametrize("task", ["", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"])
def test_any_auto_class(tmp_path, enabled, task):
    quantize_files(save_tiny(tmp_path / "source", "mixtral"), tmp_path, "awq")
    model, whole = getattr(transformers, f"AutoModel{task}").from_pretrained(tmp_path), from_pretrained(tmp_path)
    assert (len(quantized_layers(model)), len(expert_layers(model))) == (8, 2)
    assert model.base_model(TOKENS).last_hidden_state.equal(whole.model(TOKENS).last_hidden_state)
    model.save_pretrained(tmp_path / "saved")
    assert bits(humming.load_model(tmp_path / "saved", "cpu")) == bits(model)


@pytest.mark.parametrize("name", ["model.layers.0.mlp.smooth", "model.layers.2.input_layernorm.weight", "model.shift"])
def test_unused_tensor_stops_the_load(tmp_path, enabled, name):
    quantize_files(save_tiny(tmp_path / "source"), tmp_path, "gptq")
    file = tmp_path / "model.safetensors"
    writers.write_tensors(file, load_file(file) | {name: torch.ones(64)})
    edit_config(tmp_path, architectures=None)
    # A class without the head may leave out whole parts, but nothing within a part that it has.
    for load in (humming.load_model, from_pretrained, *[transformers.AutoModel.from_pretrained] * ("layers" in name)):
        with pytest.raises(CheckpointError, match=f"no use for the stored {name}"):
            load(tmp_path)


def test_tensor_that_transformers_declares_ignorable(tmp_path):
    quantize_files(save_tiny(tmp_path / "source"), tmp_path, "gptq")
    expected, file = humming.load_model(tmp_path, "cpu"), tmp_path / "model.safetensors"
    writers.write_tensors(file, load_file(file) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)})
    assert_same(humming.load_model(tmp_path, "cpu"), expected)


@pytest.mark.parametrize("key", ["num_labels", "num_hidden_layers", "num_local_experts"])
@pytest.mark.parametrize("method", ["gptq", "humming"])
def test_huge_count_is_refused(tmp_path, enabled, method, key):
    quantize_files(save_tiny(tmp_path / "source", "mixtral"), tmp_path, "gptq" if method == "gptq" else "awq")
    if method == "humming":
        humming.load_model(tmp_path, "cpu").save_pretrained(tmp_path)
    edit_config(tmp_path, **{key: 10**7})
    for load in (humming.load_model, from_pretrained):
        with pytest.raises(CheckpointError, match="10000000"):
            load(tmp_path)


# ---- HummingConfig ----


@pytest.mark.parametrize(
    "formats",
    ["int4-g32", "W8A8", humming.QuantConfig("int8"), "experts_int8", {"layers.0": None, "*": "nvfp4"}],
    ids=str,
)
def test_config_rounds_a_float_model(tmp_path, device, formats):
    source = save_tiny(tmp_path / "source", "granitemoe")
    model = from_pretrained(source, device_map=device, quantization_config=humming.HummingConfig(formats))
    assert expert_layers(model)
    assert_same(model, humming.load_model(source, device, quantize=formats))
    assert_reopens(model, tmp_path / "saved")


def test_config_can_be_used_twice(tmp_path):
    config = humming.HummingConfig("int4-g32")
    first, second = (from_pretrained(save_tiny(tmp_path), quantization_config=config) for _ in range(2))
    assert len(quantized_layers(second)) == 15
    assert_same(first, second)


def test_config_refuses_a_quantized_checkpoint(tmp_path, enabled):
    quantize_files(save_tiny(tmp_path / "source"), tmp_path, "gptq")
    with pytest.raises(ValueError, match="already quantized"):
        from_pretrained(tmp_path, quantization_config=humming.HummingConfig("int8"))


# ---- Device maps ----


def test_load_model_passes_keywords_on(tmp_path):
    model = humming.load_model(save_tiny(tmp_path), "cpu", quantize="int8", attn_implementation="eager", token=False)
    assert model.config._attn_implementation == "eager"
    with pytest.raises(TypeError, match="devise_map"):
        humming.load_model(tmp_path, devise_map="auto")
    with pytest.raises(ValueError, match="give only one"):
        humming.load_model(tmp_path, "cpu", device_map="auto")


def assert_offloads(folder, device, place, tmp_path, **options):
    """The model gives the same logits, holds the same tensors and saves the same as one that is not offloaded."""
    whole = humming.load_model(folder, device, **options)
    keywords = {"device_map": with_layer_on(place, device), "offload_folder": tmp_path / "offload"}
    request = {"quantization_config": humming.HummingConfig(options["quantize"])} if options else {}
    for model in (humming.load_model(folder, **options, **keywords), from_pretrained(folder, **request, **keywords)):
        for _ in range(3):
            assert logits(model, device).equal(logits(whole, device))
        packed = [each for name, each in model.model.layers[1].named_buffers() if name.endswith(".weight")]
        assert packed and {each.device.type for each in packed} == {"cpu"}
        assert len(list(tmp_path.glob("offload/*.weight.packed"))) == len(packed) * (place == "disk")
        model.save_pretrained(tmp_path / "saved")
        assert_same(humming.load_model(tmp_path / "saved", device), whole)


@pytest.mark.parametrize("name", FIXTURES)
def test_fixture_with_a_layer_on_disk(fixtures, tmp_path, device, enabled, name):
    folder = fixtures / "models" / name
    assert_same(from_pretrained(folder, device_map=device), humming.load_model(folder, device))
    assert_offloads(folder, device, "disk", tmp_path)


@pytest.mark.parametrize("name", FIXTURES)
def test_fixture_with_a_layer_on_the_cpu(fixtures, tmp_path, gpu, enabled, name):
    assert_offloads(fixtures / "models" / name, gpu, "cpu", tmp_path)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_rounding_with_a_layer_on_disk(tmp_path, device, kind):
    source = save_tiny(tmp_path / "source", kind, attention_bias=True, tie_word_embeddings=True)
    assert_offloads(source, device, "disk", tmp_path, quantize="int4-g32")


def test_float_experts_on_disk(tmp_path, device):
    assert_offloads(save_tiny(tmp_path / "source", "mixtral"), device, "disk", tmp_path, quantize={"self_attn": "int8"})


def test_weights_that_were_just_copied_in(tmp_path, gpu):
    """Weights of one size take turns in the same GPU memory, so a GEMM that read too early would see another."""
    source = save_tiny(tmp_path, hidden_size=1024, intermediate_size=4096)
    whole = humming.load_model(source, gpu, quantize="int4-g128")
    model = humming.load_model(source, quantize="int4-g128", device_map=with_layer_on("cpu", gpu))
    x = torch.randn(50, 1, 1024, device=gpu).half()
    actual, expected = (torch.stack([each.model.layers[1].mlp(row) for row in x]) for each in (model, whole))
    assert actual.equal(expected)


def test_automatic_device_map_counts_packed_bytes(tmp_path):
    """In 16 bits the layers take 3.2 MB. Packed they take 0.8 MB."""
    source = save_tiny(tmp_path / "source", intermediate_size=1024, num_hidden_layers=8)
    options = {"quantize": "int4-g64", "device_map": "auto", "offload_folder": tmp_path / "offload"}
    roomy = humming.load_model(source, max_memory={"cpu": "1500KB"}, **options)
    assert not list(tmp_path.glob("offload/*.packed"))
    tight = humming.load_model(source, max_memory={"cpu": "600KB"}, **options)
    assert set(tight.hf_device_map.values()) == {"cpu", "disk"}
    assert logits(tight, "cpu").equal(logits(roomy, "cpu"))


def test_disk_needs_a_folder(tmp_path):
    with pytest.raises(ValueError, match="offload_folder"):
        humming.load_model(save_tiny(tmp_path), quantize="int4", device_map=with_layer_on("disk", "cpu"))


# ---- Saving ----


def test_trainer_saves(tmp_path):
    model = from_pretrained(
        save_tiny(tmp_path / "source", "mixtral"), quantization_config=humming.HummingConfig("int8")
    )
    arguments = transformers.TrainingArguments(tmp_path / "run", use_cpu=True, report_to=[])
    transformers.Trainer(model, arguments).save_model(tmp_path / "saved")
    assert_same(humming.load_model(tmp_path / "saved", "cpu"), model)


def test_save_takes_the_keywords_of_trainer(tmp_path):
    model = humming.load_model(save_tiny(tmp_path / "source"), "cpu", quantize="int8")
    model.save_pretrained(tmp_path / "saved", is_main_process=False)
    assert not (tmp_path / "saved").exists()
    model.save_pretrained(tmp_path / "saved", state_dict=model.state_dict() | {"model.norm.weight": torch.ones(64)})
    assert humming.load_model(tmp_path / "saved", "cpu").model.norm.weight.eq(1).all()
    with pytest.raises(ValueError, match="state_dict lacks it"):
        model.save_pretrained(tmp_path / "saved", state_dict={})


@pytest.mark.parametrize("value", ["inf", "-inf", "nan"])
def test_config_with_a_number_that_json_lacks(tmp_path, value):
    edit_config(save_tiny(tmp_path / "source"), limits={"step": [0.0, float(value)]})
    model = humming.load_model(tmp_path / "source", "cpu", quantize="int8")
    opened = assert_reopens(model, tmp_path / "saved")
    for each in (opened, humming.load_model(tmp_path / "saved", "cpu")):
        assert str(each.config.limits["step"][1]) == value
