"""Whole models: load_model and `humming generate`. The references are transformers' own loader and layers."""

import copy
import importlib.util
import json
import os
import re

import pytest
import torch
import writers
from safetensors.torch import load_file

import humming
from humming import cli
from humming.model import choose_dtype, find_folder
from humming.schema import Checkpoint, CheckpointError

transformers = pytest.importorskip("transformers")

VOCABULARY = 96
TINY = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY |= {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 64}
GATED = {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32}
TOKENS = torch.randint(VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(0))


def save_tiny(folder, kind="llama", shard="1GB", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY | ({} if kind == "gpt2" else GATED) | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for parameter in model.parameters():  # biases start at 0 and norms at 1, which would hide their loss
        parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder, max_shard_size=shard)
    return folder


def edit_config(folder, **changes):
    writers.write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | changes)


def quantized_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, humming.Linear)}


def float_twin(folder, weights, dtype, device):
    """transformers' own model of `folder` in float32, holding `weights`; and a copy with 16-bit parameters."""
    exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    exact.to(device)
    for name, weight in weights.items():
        module = exact.get_submodule(name)
        weight = (weight if isinstance(module, torch.nn.Linear) else weight.t()).to(module.weight)
        module.weight = torch.nn.Parameter(weight, requires_grad=False)  # a new one, as a head's may be the embedding
    plain = copy.deepcopy(exact)
    for parameter in plain.parameters():
        parameter.data = parameter.data.to(dtype)
    return exact, plain


def assert_logits_match(model, folder, weights, tokens=TOKENS):
    """No formula bounds rounding through a network, so the unit is the error of torch's own 16-bit layers.

    Ours round as often, but not to the same values; the largest of such errors varies by well under a factor of 3.
    """
    exact, plain = float_twin(folder, weights, model.dtype, model.device)
    expected, rounded, actual = (each(tokens.to(model.device)).logits.float() for each in (exact, plain, model))
    torch.testing.assert_close(actual, expected, rtol=0, atol=3 * (rounded - expected).abs().max().item())


def dequantized(model):
    return {name: layer.dequantize() for name, layer in quantized_layers(model).items()}


# A plain 16-bit run of this model is off by about this share of a token's largest logit.
@pytest.mark.parametrize(("dtype", "plain_error"), [(torch.float16, 0.001), (torch.bfloat16, 0.013)], ids=str)
def test_gptq_model_gives_its_stored_logits(fixtures, device, dtype, plain_error):
    if dtype == torch.bfloat16 and choose_dtype(None, dtype, torch.device(device)) != dtype:
        pytest.skip("this GPU has no bfloat16")
    folder = fixtures / "models" / "llama_gptq_w4_g128"
    expected = load_file(folder / "expected.safetensors")
    model = humming.load_model(folder, device, dtype)
    assert len(quantized_layers(model)) == 2 * 7
    error = model(expected["input_ids"].to(device)).logits.float().cpu() - expected["logits"]
    assert (error.abs() / expected["logits"].abs().amax(-1, keepdim=True)).max() <= 2 * plain_error


def test_trained_model_at_int4(device):
    try:
        folder = find_folder(os.environ.get("HUMMING_TEST_MODEL", cli.DEFAULT_MODEL))
    except FileNotFoundError as error:
        pytest.skip(f"no trained model; set HUMMING_TEST_MODEL to a copy of {cli.DEFAULT_MODEL}: {error}")
    model = humming.load_model(folder, device, quantize=cli.default_format(Checkpoint(folder)))
    assert not any(isinstance(module, torch.nn.Linear) for module in model.modules())

    tokenizer = cli.load_tokenizer(model)
    prompt = cli.encode(tokenizer, "What is the capital of France?").to(device)
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False)
    assert "Paris" in tokenizer.decode(tokens[0, prompt.shape[1] :])
    assert_logits_match(model, folder, dequantized(model), tokens)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "shard": "40KB"}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("gemma2", {}),  # scales its embedding by a buffer that no file holds
        ("gpt_neox", {}),  # its files use older names
        ("gpt2", {}),  # its linear layers are transposed
    ],
)
def test_quantizing_while_loading(tmp_path, device, kind, options):
    model = humming.load_model(save_tiny(tmp_path, kind, **options), device, quantize="int8-g32")
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tied = original.config.tie_word_embeddings
    linear = torch.nn.Linear, transformers.pytorch_utils.Conv1D
    sources = {name: module for name, module in original.named_modules() if isinstance(module, linear)}
    model.tie_weights()  # must leave the packed head alone
    assert set(quantized_layers(model)) == set(sources)
    assert str(model.get_output_embeddings().config) == ("int8" if tied else "int8-g32")
    assert model.get_input_embeddings().weight.cpu().equal(original.get_input_embeddings().weight)
    assert not model.training

    weights = dequantized(model)
    for name, weight in weights.items():
        source = sources[name].weight if isinstance(sources[name], torch.nn.Linear) else sources[name].weight.t()
        assert (weight.cpu() - source).abs().max() < source.abs().max() / 16  # the right weight, not just any
    assert_logits_match(model, tmp_path, weights)


def quantize_files(source, folder, scheme):
    """Copy a tiny model with random quantized projections in place of its own. Returns their values."""
    tensors, values = load_file(source / "model.safetensors"), {}
    for seed, name in enumerate(name.removesuffix(".weight") for name in list(tensors) if "_proj.weight" in name):
        n, k = tensors.pop(f"{name}.weight").shape
        config, stored, values[name] = writers.scheme(scheme, n, k, seed)
        tensors |= writers.named(name, stored)
    writers.write_tensors(folder / "model.safetensors", tensors)
    content = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return values


@pytest.mark.parametrize("scheme", ["gptq", "awq", "ct-packed", "fp8-block", "modelopt-nvfp4", "bitnet"])
def test_quantized_checkpoint(tmp_path, device, scheme):
    source = save_tiny(tmp_path / "source", attention_bias=True)
    values = quantize_files(source, tmp_path, scheme)
    writers.write_json(tmp_path / "generation_config.json", {"eos_token_id": [2, 7], "repetition_penalty": 1.5})
    model = humming.load_model(tmp_path, device)
    assert set(quantized_layers(model)) == set(values)
    assert model.dtype == torch.float16
    assert (model.generation_config.eos_token_id, model.generation_config.repetition_penalty) == ([2, 7], 1.5)
    assert_logits_match(model, source, values)


def test_stored_head_that_differs_is_not_tied(tmp_path):
    edit_config(save_tiny(tmp_path), tie_word_embeddings=True)
    model = humming.load_model(tmp_path, "cpu")
    assert model.lm_head.weight.equal(load_file(tmp_path / "model.safetensors")["lm_head.weight"])
    assert not model.lm_head.weight.equal(model.get_input_embeddings().weight)


def test_tied_weight_stored_under_the_name_of_the_head(tmp_path):
    tensors = load_file(save_tiny(tmp_path, tie_word_embeddings=True) / "model.safetensors")
    weight = tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight").clone()
    writers.write_tensors(tmp_path / "model.safetensors", tensors)
    plain, quantized = (humming.load_model(tmp_path, "cpu", quantize=name) for name in (None, "int4"))
    assert plain.lm_head.weight is plain.get_input_embeddings().weight
    assert quantized.get_input_embeddings().weight.equal(weight)
    assert quantized.lm_head.dequantize().equal(humming.Linear.from_float(weight, "int8").dequantize())


def test_reported_memory_counts_a_tied_head_as_a_cost(tmp_path):
    """The embedding takes 2 MiB and the other layers 0.1. The int8 head, padded to K = 128, adds 2.2."""
    save_tiny(tmp_path, vocab_size=2**14, tie_word_embeddings=True)
    report = cli.describe_memory(humming.load_model(tmp_path, "cpu", quantize="int4"), Checkpoint(tmp_path))
    assert re.search(r"take 4 MiB instead of 2 MiB in 16 bits \(\d+% more\)", report)


def test_float_weights_that_are_meant_to_be_rounded_are_refused(tmp_path):
    edit_config(save_tiny(tmp_path), quantization_config={"quant_method": "bitnet", "quantization_mode": "online"})
    with pytest.raises(CheckpointError, match="quantization_mode 'online' is not supported"):
        humming.load_model(tmp_path, "cpu")


def test_config_cannot_bring_in_code(tmp_path):
    (save_tiny(tmp_path) / "custom.py").write_text("raise SystemExit('this file must not run')")
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "custom.Model"}, attn_implementation="no_such_attention")
    assert type(humming.load_model(tmp_path, "cpu")) is transformers.LlamaForCausalLM


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 2**24}, r"model.safetensors: .*gate_proj: its shape is \[96, 64\]; config.json implies"),
        ({"vocab_size": 2**40}, r"model.safetensors: model.embed_tokens.weight has shape \[96, 64\]"),
        ({"num_hidden_layers": 3}, "model.layers.2.self_attn.q_proj.weight is missing"),
        ({"num_hidden_layers": 10**9}, "config.json: it states 1000000000 layers"),
        ({"attention_bias": True}, "model.safetensors: .*q_proj: the tensor bias is missing"),
        ({"hidden_size": "wide"}, "config.json: transformers cannot build"),
        ({"model_type": "custom"}, "config.json: model_type 'custom'"),
        ({"model_type": "mixtral"}, "config.json: mixtral is a mixture-of-experts model"),
        ({"quantization_config": {"quant_method": "hqq"}}, "config.json: quant_method 'hqq' is not supported"),
        ({"quantization_config": None}, "q_proj.weight is missing; its module has .*qweight"),
    ],
)
def test_config_that_contradicts_the_files(tmp_path, change, message):
    quantize_files(save_tiny(tmp_path / "source"), tmp_path, "gptq")
    content = json.loads((tmp_path / "config.json").read_bytes())
    writers.write_json(tmp_path / "config.json", content | change)
    with pytest.raises(CheckpointError, match=message):
        humming.load_model(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"device": "cuda:99"}, ValueError, "device is 'cuda:99'; accepted on this machine: cpu"),
        ({"dtype": torch.float32}, ValueError, "dtype is torch.float32; accepted .*float16"),
        ({"quantize": 4}, TypeError, "must be a QuantConfig or a name"),
        ({"quantize": "int4"}, ValueError, "already quantized"),
    ],
)
def test_bad_arguments(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        humming.load_model(writers.write_layer(tmp_path, *writers.gptq(writers.random_weight())), **arguments)


def test_turing_defaults_to_float16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert choose_dtype(None, torch.bfloat16, torch.device("cuda")) == torch.float16
    assert choose_dtype(None, torch.bfloat16, torch.device("cpu")) == torch.bfloat16
    with pytest.raises(ValueError, match=r"accepted on cuda: torch\.float16"):
        choose_dtype(torch.bfloat16, None, torch.device("cuda"))


def test_without_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="needs transformers: pip install"):
        humming.load_model(tmp_path, "cpu")


@pytest.fixture
def chatty(tmp_path):
    """A tiny model that never stops by itself, whose tokens are the words w0, w1, ..."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    return save_tiny(tmp_path, eos_token_id=None)


@pytest.mark.parametrize(("template", "prompt"), [(None, [5, 6]), ("w9 {{ messages[0].content }} w8", [9, 5, 6, 8])])
def test_generate_command(chatty, device, capsys, template, prompt):
    if template:
        (chatty / "chat_template.jinja").write_text(template)
    command = ["generate", "w5 w6", "--model", str(chatty), "--device", str(device), "--max-tokens", "7"]
    assert cli.main([*command, "--quantize", "int4-g32"]) == 0
    text, report = capsys.readouterr()

    model = humming.load_model(chatty, device, quantize="int4-g32")
    expected = model.generate(torch.tensor([prompt], device=device), max_new_tokens=7)[0, len(prompt) :]
    assert text.split() == [f"w{token}" for token in expected.tolist()]
    assert re.search(rf"7 tokens on {device}.* tokens/s\n15 quantized layers; .*% saved", report)


@pytest.mark.parametrize(
    ("arguments", "removed", "message"),
    [
        ([], "tokenizer.json", "has no tokenizer"),
        ([], "model.safetensors", "no .safetensors file"),
        ([], "config.json", "config.json: the file is missing"),
        (["--model", "/no/such/folder"], None, "neither a model's folder"),
        (["--quantize", "int99"], None, "int99"),
        (["--quantize", "q4_k_m"], None, "'q4_k_m' is not a type or a format; names look like int4-g128"),
        (["--model", ""], None, "path is ''"),
        (["--device", "abacus"], None, "device is 'abacus'"),
        (["--max-tokens", "0"], None, "--max-tokens is 0"),
        (["--temperature", "nan"], None, "--temperature is nan"),
        ([""], None, "the prompt has 0 tokens"),
        (["w1 " * 64], None, "the prompt has 64 tokens; this model accepts 1 to 63"),
    ],
)
def test_generate_reports_a_mistake_in_one_line(chatty, capsys, arguments, removed, message):
    if removed:
        (chatty / removed).unlink()
    capsys.readouterr()
    assert cli.main(["generate", "--model", str(chatty), "--device", "cpu", *arguments]) == 1
    text, report = capsys.readouterr()
    assert (text, report.count("\n")) == ("", 1)
    assert report.startswith("humming: error: ")
    assert message in report
