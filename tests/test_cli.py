"""The `humming` command."""

import re

import pytest
import torch
import writers
from safetensors.torch import load_file
from tiny import VOCABULARY, expert_layers, quantize_files, quantized_layers, save_tiny, transformers

import humming
from humming import cli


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


def test_quantize_command(chatty, tmp_path_factory, device, capsys):
    out = tmp_path_factory.mktemp("out") / "new" / "model"
    formats = ["--quantize", "int4-g32", "--quantize", "layers.1=none", "--quantize", "self_attn=int8"]
    assert cli.main(["quantize", str(chatty), str(out), "--device", device, "--max-shard-size", "40KB", *formats]) == 0
    assert re.fullmatch(r".*model: [\d.]+ KiB of weights, from [\d.]+ KiB\n", capsys.readouterr().out)
    rules = {"layers.1": None, "self_attn": "int8", "lm_head": None, "*": "int4-g32"}
    saved, direct = humming.load_model(out, device), humming.load_model(chatty, device, quantize=rules)
    assert len(quantized_layers(saved)) == 7
    torch.testing.assert_close(saved.state_dict(), direct.state_dict(), rtol=0, atol=0)
    assert cli.main(["generate", "w5", "--model", str(out), "--device", device, "--max-tokens", "2"]) == 0


def test_quantize_command_converts_a_checkpoint(tmp_path):
    quantize_files(save_tiny(tmp_path / "source", "mixtral"), tmp_path, "awq")
    assert cli.main(["quantize", str(tmp_path), str(tmp_path / "out"), "--device", "cpu"]) == 0
    saved, direct = (humming.load_model(folder, "cpu") for folder in (tmp_path / "out", tmp_path))
    assert len(expert_layers(saved)) == 2
    torch.testing.assert_close(saved.state_dict(), direct.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("out", "arguments", "message"),
    [
        (".", [], "other than the model's own"),
        ("config.json", [], "expected a folder"),
        ("out", ["--max-shard-size", "big"], "max_shard_size is 'big'"),
        ("out", ["--quantize", "int4", "--quantize", "int8"], "two formats"),
        ("out", ["--quantize", "experts=int4"], "'experts' matches no layer"),
        ("out", ["--quantize", "mlp=none"], "nothing to save"),
    ],
)
def test_quantize_reports_a_mistake_in_one_line(tmp_path, capsys, out, arguments, message):
    before = sorted(save_tiny(tmp_path).iterdir())
    capsys.readouterr()
    assert cli.main(["quantize", str(tmp_path), str(tmp_path / out), "--device", "cpu", *arguments]) == 1
    report = capsys.readouterr().err
    assert report.count("\n") == 1 and message in report
    assert sorted(tmp_path.iterdir()) == before


def inspected(folder, capsys, device="cpu"):
    capsys.readouterr()
    status = cli.main(["inspect", str(folder), "--device", device])
    rows = [re.split(r" {2,}", line) for line in capsys.readouterr().out.splitlines()]
    return status, {row[0]: row[1:] for row in rows}


def test_inspect_command(tmp_path, capsys, device):
    quantize_files(save_tiny(tmp_path / "source", "qwen3_moe"), tmp_path, "ct-mxfp4")
    status, rows = inspected(tmp_path, capsys, device)
    assert status == 0 and len(rows) == 2 * 6 + 4
    assert rows["lm_head"] == ["96x64", "float16", "16.00", "12.0 KiB", "torch"]
    *attention, runs = rows["model.layers.1.self_attn.q_proj"]
    assert attention == ["64x64", "mxfp4", "4.25", "2.1 KiB"]
    assert re.fullmatch(
        ("gemm" if device == "cpu" else ".*mma.*") + ", float16 activations instead of float4e2m1", runs
    )
    assert rows["model.layers.0.mlp.experts"][:4] == ["4x64x64 + 4x64x32", "mxfp4", "4.25", "12.8 KiB"]
    float_experts = inspected(tmp_path / "source", capsys)[1]["model.layers.0.mlp.experts"]
    assert float_experts == ["8x32x64 + 4x64x32", "float16", "16.00", "48.0 KiB", "torch"]


def test_inspect_names_the_layers_that_cannot_run(tmp_path, capsys):
    quantize_files(save_tiny(tmp_path / "source"), tmp_path, "gptq")
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[f"{writers.MODULE}.scales"][0, 0] = torch.nan
    writers.write_tensors(tmp_path / "model.safetensors", tensors)
    status, rows = inspected(tmp_path, capsys)
    assert status == 1
    assert re.fullmatch("NO: .*scales holds NaN or infinity", rows[writers.MODULE][-1])
    assert rows["model.layers.1.mlp.up_proj"][1] == "int4-g32-zp act-order"


@pytest.mark.parametrize("command", ["generate", "quantize", "inspect"])
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    assert f"examples:\n  humming {command} " in capsys.readouterr().out
