"""The `humming` command."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import humming
from humming import cli, planner
from humming.cli import bench, info
from tests.support import writers
from tests.support.tiny import VOCABULARY, expert_layers, quantize_files, quantized_layers, save_tiny, transformers


def save_tokenizer(folder):
    """Its tokens are the words w0, w1, ..."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


@pytest.fixture
def chatty(tmp_path):
    """A tiny model that never stops by itself."""
    save_tokenizer(tmp_path)
    return save_tiny(tmp_path, eos_token_id=None)


@pytest.mark.parametrize(("template", "prompt"), [(None, [5, 6]), ("w9 {{ messages[0].content }} w8", [9, 5, 6, 8])])
def test_generate_command(chatty, device, capsys, template, prompt):
    if template:
        (chatty / "chat_template.jinja").write_text(template)
    command = ["generate", "w5 w6", "--model", str(chatty), "--device", str(device), "--max-tokens", "7"]
    assert cli.main([*command, "--quantize", "int4-g32"]) == 0
    text, report = capsys.readouterr()

    model = humming.load_model(chatty, device, quantize="int4-g32")
    expected = humming.generate(model, torch.tensor([prompt], device=device), max_new_tokens=7)[0, len(prompt) :]
    assert text.split() == [f"w{token}" for token in expected.tolist()]
    assert re.search(rf"7 tokens on {device}.* tokens/s\n15 quantized layers; .*% saved", report)
    assert "warning" not in report


@pytest.mark.filterwarnings("default")
def test_generate_says_when_it_takes_the_loop_of_transformers(tmp_path, capsys):
    save_tokenizer(save_tiny(tmp_path, "gpt2", eos_token_id=None))
    assert cli.main(["generate", "w5", "--model", str(tmp_path), "--max-tokens", "3", "--temperature", "0.5"]) == 0
    text, report = capsys.readouterr()
    assert len(text.split()) == 3
    assert re.search("humming: warning: generating with transformers' own loop.* GPT2LMHeadModel is not", report)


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


def printed_rows(capsys):
    return [re.split(r" {2,}", line) for line in capsys.readouterr().out.splitlines()]


def inspected(folder, capsys, device="cpu"):
    capsys.readouterr()
    status = cli.main(["inspect", str(folder), "--device", device])
    return status, {row[0]: row[1:] for row in printed_rows(capsys)}


def test_inspect_command(tmp_path, capsys, device):
    quantize_files(save_tiny(tmp_path / "source", "qwen3_moe"), tmp_path, "ct-mxfp4")
    status, rows = inspected(tmp_path, capsys, device)
    assert status == 0 and len(rows) == 2 * 6 + 4
    assert rows["lm_head"] == ["96x64", "float16", "16.00", "12.0 KiB", "torch"]
    *attention, runs = rows["model.layers.1.self_attn.q_proj"]
    assert attention == ["64x64", "mxfp4-amxfp4", "4.25", "2.1 KiB"]
    assert re.fullmatch(
        ("gemm" if device == "cpu" else ".*mma.*") + ", float16 activations instead of float4e2m1", runs
    )
    assert rows["model.layers.0.mlp.experts"][:4] == ["4x64x64 + 4x64x32", "mxfp4-amxfp4", "4.25", "12.8 KiB"]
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


def test_info_command(device, capsys):
    assert cli.main(["info", "--device", device]) == 0
    rows = printed_rows(capsys)
    facts = {row[0]: row[-1] for row in rows}
    assert facts["torch"].startswith(torch.__version__) and facts["transformers"] == transformers.__version__
    assert facts["humming"].endswith(f", in {Path(humming.__file__).parent}")
    assert facts["built for"].split(", ") == ["the CPU", *planner.built_architectures()]
    if device == "cuda":
        assert facts["cuda:0"].startswith(torch.cuda.get_device_name(0))
    assert {row[2] for row in rows if row[0] in ("Linear", "MoE")} == {"ok"} and "MoE" in facts


def refuse(y):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize("layer", ["Linear", "MoE"])
@pytest.mark.parametrize(
    "fault",
    [lambda y: y * 1.05, lambda y: y.index_fill(0, torch.tensor([len(y) - 1]), torch.nan), refuse],
    ids=["scale", "nan", "error"],
)
def test_self_test_finds_a_fault(monkeypatch, capsys, layer, fault):
    forward = getattr(humming, layer).forward
    monkeypatch.setattr(getattr(humming, layer), "forward", lambda *arguments: fault(forward(*arguments)))
    monkeypatch.setattr(info, "DENSE_FORMATS", ["int4-g128"])
    assert cli.main(["info", "--device", "cpu"]) == 1
    assert [row[0] for row in printed_rows(capsys) if "FAILED" in row] == [layer]


@pytest.mark.parametrize("name", ["int4-g64", "int8-aint8-astatic-azp"])
def test_bench_command(device, capsys, tmp_path, name):
    side = 2048 if device == "cuda" else 64  # a GPU makes thousands of copies of a small layer
    shapes = [f"{side}x{2 * side}", f"{side + 8}x{side}"]
    options = ["--shapes", *shapes, "--tokens", "5", "1", "--plot", str(tmp_path / "speed.svg")]
    assert cli.main(["bench", name, "--device", device, "--dtype", "float16", *options]) == 0
    (title,), _, *rows = printed_rows(capsys)
    assert title.startswith(f"{name} against torch's float16 matmul on ")
    assert [row[:2] for row in rows] == [[shape, tokens] for shape in shapes for tokens in ("1", "5")]
    for theirs, ours, speedup in (map(float, row[2:]) for row in rows):
        assert (theirs - 0.05) / (ours + 0.05) - 0.005 <= speedup <= (theirs + 0.05) / (ours - 0.05) + 0.005
    assert all(shape in (tmp_path / "speed.svg").read_text() for shape in shapes)


def test_bench_times_the_same_product_twice(device):
    weight, x = torch.randn(2048, 1024, device=device).half(), torch.eye(3, 1024, device=device).half()
    plain, quantized = bench.make_contenders(humming.QuantConfig("int8"), weight)
    assert torch.equal(plain[-1](x), weight.T[:3])
    assert torch.equal(quantized[-1](x), humming.Linear.from_float(weight, "int8")(x))
    if device == "cuda":
        distinct = {layer.weight.data_ptr(): layer.weight.nbytes for layer in quantized}
        assert sum(distinct.values()) > torch.cuda.get_device_properties().L2_cache_size


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        (
            "llama",
            ["64x64 q_proj, o_proj", "32x64 k_proj, v_proj", "96x64 gate_proj, up_proj, lm_head", "64x96 down_proj"],
        ),
        ("mixtral", ["64x64 q_proj, o_proj", "32x64 k_proj, v_proj", "96x64 lm_head"]),
        ("gpt2", ["192x64 c_attn", "64x64 c_proj", "256x64 c_fc", "64x256 c_proj", "96x64 lm_head"]),
    ],
)
def test_bench_needs_only_the_config_of_a_model(tmp_path, capsys, kind, layers):
    (save_tiny(tmp_path, kind) / "model.safetensors").unlink()
    assert cli.main(["bench", "--model", str(tmp_path), "--device", "cpu", "--tokens", "1"]) == 0
    assert [row[0] for row in printed_rows(capsys)[2:]] == layers


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["in4"], None, "'in4' is not a type or a format; names look like int4-g128"),
        (["int4-g100"], None, "nearest supported is group_size=96"),
        (["--shapes", "4096"], None, "expected outputs x inputs"),
        (["--shapes", "64x64", "0x64"], None, "got 0"),
        (["--shapes", "1000000x1000000"], None, "at most 2^32"),
        (["--tokens", "10000000"], None, "at most 2^32"),
        (["--tokens", "1", "0"], None, "--tokens has 0"),
        (["--plot", "speed.txt"], None, "ending in .png"),
        (["--plot", "missing/speed.png"], None, "an existing folder"),
        (["--model", "./no/such/folder"], None, "neither a model's folder"),
        (["--model", "."], None, "config.json: the file is missing"),
        (["--model", "."], {"model_type": "abacus"}, "give --shapes instead"),
        (["--model", "config.json"], {"model_type": "llama", "num_hidden_layers": 10**9}, "at most 1024"),
        (["--model", "."], {"model_type": "llama", "num_labels": 10**12}, "num_labels is"),
        (["--model", "."], {"model_type": "llama", "hidden_size": "wide"}, "cannot build"),
    ],
)
def test_bench_reports_a_mistake_in_one_line(tmp_path, monkeypatch, capsys, arguments, config, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(bench, "make_contenders")  # every mistake is found before any work
    if config:
        writers.write_json(tmp_path / "config.json", config)
    assert cli.main(["bench", *arguments, "--device", "cpu"]) == 1
    text, report = capsys.readouterr()
    assert (text, report.count("\n")) == ("", 1) and message in report


@pytest.mark.parametrize(
    ("extra", "arguments"),
    [
        ("matplotlib", ["bench", "--plot", "speed.png"]),
        ("transformers", ["bench", "--model", "."]),
        ("transformers", ["generate"]),
        ("transformers", ["quantize", ".", "out"]),
    ],
)
def test_a_missing_extra_is_one_line(monkeypatch, capsys, extra, arguments):
    monkeypatch.setitem(sys.modules, extra, None)
    assert cli.main(arguments) == 1
    assert re.fullmatch(rf"humming: error: .*pip install '?{extra}.*\n", capsys.readouterr().err)


def test_import_is_light():
    """In CPU time, which other work on the machine hardly changes."""
    script = """
import json, sys, time, torch
start = time.thread_time()
import humming
seconds = time.thread_time() - start
import humming.cli
heavy = [name for name in ("transformers", "matplotlib") if name in sys.modules]
contexts = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
print(json.dumps([seconds, heavy, contexts]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(humming.__file__).parents[1])
    seconds, heavy, contexts = json.loads(output)
    assert seconds < 0.2 and (heavy, contexts) == ([], [])


@pytest.mark.parametrize("command", ["generate", "quantize", "inspect", "info", "bench"])
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    assert f"examples:\n  humming {command} " in capsys.readouterr().out
