"""benchmarks/engine without a GPU. A mock of vLLM says which `humming` it found, and how it was loaded."""

import json
import os
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import humming

FOLDER = Path(__file__).parents[2] / "benchmarks" / "engine"
MOCK_VLLM = """
import importlib.util, os
origin = importlib.util.find_spec("humming").origin
raise RuntimeError(f"plugins={os.environ.get('VLLM_PLUGINS')!r} {'/'.join(origin.split('/')[-2:])}")
"""


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return import_module


def run(tmp_path, *arguments):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(humming.__file__).parents[1])])}
    variables["VLLM_CACHE_ROOT"] = str(tmp_path / "cache")
    variables.pop("VLLM_PLUGINS", None)
    command = [sys.executable, FOLDER / "run.py", tmp_path / "out", *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)


def test_each_back_end_finds_its_own_package_and_failures_are_reported(tmp_path):
    (tmp_path / "vllm.py").write_text(MOCK_VLLM)
    (tmp_path / "peer/humming").mkdir(parents=True)
    (tmp_path / "peer/humming/__init__.py").touch()
    result = run(tmp_path, "--original", tmp_path / "peer", "--time", "shared-int4:stock,original,flags:eager")
    found = ["plugins='' hidden/humming.py", "plugins='' humming/__init__.py", "plugins=None humming/__init__.py"]
    assert result.returncode == 1
    assert [
        text in line and "FAILED" in line for text, line in zip(found, result.stdout.splitlines(), strict=True)
    ] == [True] * 3
    assert (tmp_path / "out/logs.txt").read_text().count("Traceback") == 3


def test_an_engine_that_is_not_ready_is_ended_before_the_timing_begins(load, tmp_path):
    (tmp_path / "vllm.py").write_text("import time; time.sleep(100)")
    reserve = 3 * load("run").SECONDS_TO_TIME
    started = time.monotonic()
    result = run(tmp_path, "--limit", str(reserve + 1), "--time", "shared-int4:stock,flags,unfused:eager")
    assert time.monotonic() - started < reserve
    assert result.returncode == 1 and result.stdout.count("FAILED ['TimeoutError: the engine was ended") == 3


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("shared-int4:flags", "MODEL:BACKEND:MODE"),
        ("a:fast:eager", "back ends are"),
        ("a:original:eager", "--original"),
    ],
)
def test_bad_cases_are_refused(tmp_path, case, message):
    result = run(tmp_path, "--check", case)
    assert result.returncode == 2 and message in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("gap", "passes"), [(0.2, True), (0.3, False), (float("nan"), False)])
def test_summary(load, capsys, gap, passes):
    speeds = {"stock": (100, 400, 50), "original": (80, 500, 40), "flags": (150, 600, 45)}
    jobs = [dict(name=name, backend=name, model="m", mode="eager", time=True) for name in speeds]
    results = {
        name: dict(done=True, greedy=[[1]], prompt_logprobs=[-3.0, -2.0 + 2 * gap if name == "flags" else -2.0])
        | {key: [1, speed, 999] for key, speed in zip(("decode_1", "decode_32", "prefill"), row, strict=True)}
        for name, row in speeds.items()
    }
    assert load("summary").summarize(jobs, results, dict.fromkeys(speeds, ""), 0.25) == passes
    last = capsys.readouterr().out.splitlines()[-1]
    assert last == "flags over stock and original: 1.50 / 1.20 / 0.90" if passes else last.startswith("flags FAILED")


@pytest.mark.parametrize("scheme", ["int4", "fp8"])
def test_random_weights_are_a_checkpoint_that_depends_only_on_the_seed(load, monkeypatch, tmp_path, scheme):
    models = load("models")
    small = dict(vocab_size=8, hidden_size=128, intermediate_size=256, num_attention_heads=1, num_key_value_heads=1)
    monkeypatch.setitem(models.SHAPES, "small", models.SHAPES["llama8b"] | small)
    models.write_config(f"small-{scheme}-1", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())

    def weight(seed, default):
        torch.set_default_dtype(default)
        try:
            tensors = {name: tensor.clone() for name, tensor in models.random_weights(config, seed, "cpu")}
        finally:
            torch.set_default_dtype(torch.float32)
        save_file(tensors, tmp_path / "model.safetensors")
        return humming.Linear.from_checkpoint(tmp_path, "model.layers.0.mlp.up_proj").dequantize()

    first = weight(0, torch.float32)
    assert first.shape == (256, 128) and 0.5 < first.std() * 128**0.5 < 1.5
    assert torch.equal(first, weight(0, torch.bfloat16)) and not torch.equal(first, weight(1, torch.float32))
