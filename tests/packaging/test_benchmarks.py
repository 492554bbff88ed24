"""The parts of benchmarks/ that need no GPU: the cases, the check of results, and the report."""

import importlib
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import humming

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def report(tmp_path, rows, gpu="NVIDIA H200"):
    lines = ["gpu,contender,format,shape,tokens,us", *(",".join(map(str, (gpu, *row))) for row in rows)]
    (tmp_path / "run.csv").write_text("\n".join(lines))
    text = subprocess.check_output([sys.executable, BENCHMARKS / "report.py", tmp_path / "run.csv"], text=True)
    return [" ".join(line.split()) for line in text.splitlines()]


def starting(lines, *starts):
    return [line for line in lines if line.startswith(starts)]


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCHMARKS.glob("*.py")))
def test_every_script_finds_what_it_imports(load, name):
    """It is run by its path, because benchmarks/engine has modules of the same names."""
    assert runpy.run_path(str(BENCHMARKS / f"{name}.py"))["__doc__"]


def test_every_format_is_a_config_of_the_stated_size(load):
    w = load("workloads")
    for name, keys in w.FORMATS.items():
        assert humming.QuantConfig(**keys).weight.num_bits == w.weight_bits(name)


def test_groups_do_not_overlap(load):
    cases = [case for group in load("workloads").GROUPS.values() for case in group]
    assert len(cases) == len(set(cases))


def test_report_counts_each_format_in_its_mode(tmp_path):
    """The name of this GPU has no baseline."""
    rows = [
        (name, fmt, "6144x4096", m, us)
        for m in (1, 64, 1024)
        for fmt, times in {
            "fp8": {"ours": 16, "ours-fast": 2, "cutlass": 8, "cublas-fp8": 9},
            "int8": {"ours": 4, "cutlass": 4, "cublas-bf16": 1},
            "int4_g32_a8": {"ours": 5, "ours-fast": 2, "humming-jit": 4},
        }.items()
        for name, us in times.items()
    ]
    lines = report(tmp_path, rows, "Another H200")
    assert [" ".join(line.split()[:9]) for line in starting(lines, "dense-a8", "int4_g32_a8 e", "int4_g32_a8 f")] == [
        "dense-a8 fast 6/128 2.00 / 2.00 / 2.00 1.00",
        "dense-a8 exact 6/128 0.71 / 0.71 / 0.71 0.50",
        "int4_g32_a8 exact 3/16 0.80 / 0.80 / 0.80 0.80",
        "int4_g32_a8 fast 3/16 2.00 / 2.00 / 2.00 2.00",
    ]
    assert [line.split()[1] for line in starting(lines, "weakest")] == ["0.80"] * 3 + ["1.00"] * 2


def test_report_completes_a_run_from_the_baseline_and_names_what_is_missing(load, tmp_path):
    stored = load("report").read_rows(BENCHMARKS / "baselines/h200.csv")
    cell = {"contender": "humming-jit", "format": "int4_zp", "shape": "4096x4096", "tokens": "1"}
    (jit_us,) = (float(row["us"]) for row in stored if cell.items() <= row.items())
    slow_peers = [(name, "int4_zp", "4096x4096", 1, 99) for name in ("marlin", "machete")]
    unknown_shape = [(name, "int4_zp", "64x128", 1, 1) for name in ("ours", "marlin")]
    lines = report(tmp_path, [("ours", "int4_zp", "4096x4096", 1, jit_us / 3), *slow_peers, *unknown_shape])
    assert starting(lines, "int4_zp") == ["int4_zp 4096x4096 3.00", "int4_zp 64x128 1.00"]
    assert lines[-1].endswith(": humming-jit int4_zp 64x128, machete int4_zp 64x128")


@pytest.mark.parametrize("fmt", ["int4_g32_zp", "mxfp4", "fp8_block", "int4_a8"])
def test_copies_of_a_layer_are_equal_and_share_no_memory(load, fmt):
    ours, x = load("contenders").Ours(), torch.randn(2, 256).bfloat16()
    first = ours.dense(fmt, 128, 256)
    second = ours.another(first, fmt, 128, 256)
    assert first.weight.data_ptr() != second.weight.data_ptr()
    assert torch.equal(first(x), second(x))


@pytest.mark.parametrize(("fmt", "error"), [("fp8", 0.02), ("int4_a8", 0.06)])
def test_check_of_fast_accumulation_refuses_more_than_its_error(load, fmt, error):
    contenders, check = load("contenders"), load("measure").check
    layer = contenders.Ours().dense(fmt, 128, 1024)
    call = partial(layer, torch.randn(4, 1024).bfloat16())
    check(contenders.OursFast(), fmt, call)
    layer.register_forward_hook(lambda module, inputs, output: output * (1 + error))
    with pytest.raises(ValueError, match="wrong result at 4 tokens"):
        check(contenders.OursFast(), fmt, call)


def test_generate_times_both_loops(load, capsys):
    load("generate").main(["--tiny", "--prompt", "5", "--tokens", "4", "--device", "cpu", "--profile"])
    lines = capsys.readouterr().out.splitlines()
    rates = [float(line[26:].split()[0]) for line in starting(lines, "model.generate", "humming.generate")]
    assert len(rates) == 3 and min(rates) > 0
    assert float(lines[4].split()[0]) > 0  # the time of the step's longest kernel


@pytest.fixture
def small_llama(load, monkeypatch):
    monkeypatch.setattr(load("workloads"), "DENSE_SHAPES", [(768, 512), (512, 512), (2048, 512), (512, 1024)])
    monkeypatch.setattr(load("workloads"), "TOKENS", [1, 5])
    monkeypatch.setattr(load("blocks"), "QUERY_WIDTH", 512)
    monkeypatch.delenv("HUMMING_PEERS", raising=False)
    return load("contenders").CONTENDERS, load("measure")


@pytest.mark.parametrize(("name", "fmt"), [("ours", "int4"), ("ours", "int2"), ("ours", "fp8"), ("ours-fast", "fp8")])
def test_the_fused_block_needs_no_peer_and_is_checked(small_llama, name, fmt):
    contenders, measure = small_llama
    ours = contenders[name]()
    calls = dict(measure.build_calls(ours, fmt, "llama-block-fused"))[5]
    measure.check(ours, fmt, calls[0])
    layers = calls[0].args[0]
    assert all(layer.fast_accumulation == (name == "ours-fast") for layer in layers)
    layers[1].register_forward_pre_hook(lambda module, inputs: inputs[0] / 4)
    with pytest.raises(ValueError, match="wrong result at 5 tokens"):
        measure.check(ours, fmt, calls[0])


def test_chains_exist_only_in_a_contenders_formats(small_llama):
    contenders, measure = small_llama
    for shape in ("llama-block", "llama-block-fused", "llama-products"):
        assert not dict(measure.build_calls(contenders["ours-fast"](), "int4", shape))
        calls = dict(measure.build_calls(contenders["ours"](), "int4", shape))
        assert [calls[m][0]().shape for m in calls] == [(1, 512), (5, 512)]


@pytest.fixture
def small_experts(load, monkeypatch):
    w = load("workloads")
    for name in w.MOE_MODELS:
        monkeypatch.setitem(w.MOE_MODELS, name, w.Experts(6, 2, 256, 128))
    monkeypatch.setattr(w, "TOKENS", [1, 5])
    return load("contenders"), load("measure")


def test_the_routed_layer_is_checked_and_reported(small_experts, tmp_path):
    contenders, measure = small_experts
    ours, case = contenders.Ours(), ("int4", "qwen3-30b-routed")
    assert not dict(measure.build_calls(contenders.OursFast(), *case))
    call = dict(measure.build_calls(ours, *case))[5][0]
    measure.check(ours, "int4", call)
    call.func.router.renormalize = False
    with pytest.raises(ValueError, match="wrong result at 5 tokens"):
        measure.check(ours, "int4", call)
    call.func.router.selection_bias = torch.arange(6.0)
    with pytest.raises(ValueError, match="wrong experts at 5 tokens"):
        measure.check(ours, "int4", call)
    assert report(tmp_path, [("ours", *case, 1, 15)])[-1] == "int4 qwen3-30b-routed M=1: 15.0 us, 29% of the limit"


@pytest.mark.parametrize("fmt", ["int4", "int2", "nvfp4", "fp8_block", "mxfp4", "mxfp4_a8"])
def test_the_indexed_sequence_is_checked(small_experts, monkeypatch, fmt):
    """Plain torch stands in for vLLM's two kernels."""
    contenders, measure = small_experts

    def align(ids, count, block):
        routes = [(ids.flatten() == expert).nonzero().flatten() for expert in range(count)]
        routes = [torch.nn.functional.pad(each, (0, -len(each) % block), value=ids.numel()) for each in routes]
        blocks = torch.arange(count).repeat_interleave(torch.tensor([len(each) // block for each in routes]))
        return torch.cat(routes).int(), blocks.int(), torch.tensor([len(blocks) * block]).int()

    monkeypatch.setenv("HUMMING_PEERS", "absent")
    monkeypatch.setattr(torch.ops, "load_library", lambda path: None)
    monkeypatch.setattr(contenders, "align", align)
    monkeypatch.setattr(contenders, "moe_ops", SimpleNamespace(moe_sum=lambda terms, out: out.copy_(terms.sum(1))))
    ours = contenders.OursInVllm()
    call = dict(measure.build_calls(ours, fmt, "qwen3-30b"))[5][0]
    measure.check(ours, fmt, call)
    contenders.moe_ops.moe_sum = lambda terms, out: out.copy_(terms[:, 0])
    with pytest.raises(ValueError, match="wrong result at 5 tokens"):
        measure.check(ours, fmt, call)


def test_lora_benchmark_runs_and_judges(load, capsys):
    pytest.importorskip("peft")
    lora = load("lora")
    lora.main(["--tiny", "--tokens", "8", "--layers", "1", "--steps", "1"])
    assert capsys.readouterr().out.count("int4-g128") == len(lora.MODELS)
    plain = lora.Result(10, 8 * lora.GIB, 2 * lora.GIB, 11 * lora.GIB)
    keeps_its_weights = lora.Result(11, 2 * lora.GIB, 10 * lora.GIB, 12 * lora.GIB)
    assert lora.verdict(keeps_its_weights, plain, 1.15) == (
        "time 1.100 of at most 1.15: met; 8.00 GiB beyond weights and activations, of at most 1: MISSED"
    )
