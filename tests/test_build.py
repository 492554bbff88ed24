"""The choice of GPU architectures, and the check that keeps slow kernels out of a build."""

import runpy
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

CLEAN = """\
ptxas info    : Compiling entry function 'kernel_a' for 'sm_90a'
ptxas info    : Function properties for kernel_a
    64 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 168 registers, used 2 barriers
"""
SERIALIZED = "Potential Performance Loss: wgmma.mma_async instructions are serialized in the function 'kernel_a'"


def compile_with_report(folder, report, status=0):
    """Runs the check around a compiler that writes its object and prints `report`."""
    target = folder / "a kernel.o"
    compiler = ["sh", "-c", f'touch "$3"; printf %s "$1" >&2; exit {status}', "compiler", report, "-o", target]
    return subprocess.run(["sh", ROOT / "cmake/check_ptxas.sh", *compiler], capture_output=True, text=True), target


def test_clean_report_is_filed_and_only_warnings_are_shown(tmp_path):
    warning = "a.cu(3): warning: unused variable\n"
    result, target = compile_with_report(tmp_path, CLEAN + warning)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", warning)
    assert target.exists() and Path(f"{target}.ptxas").read_text() == CLEAN + warning


@pytest.mark.parametrize(
    "report",
    [
        CLEAN.replace("0 bytes spill stores", "40 bytes spill stores"),
        CLEAN.replace("0 bytes spill loads", "8 bytes spill loads"),
        f"ptxas info    : {SERIALIZED}\n{CLEAN}",
        *(f"ptxas info    : (C{note}) in the function 'kernel_a'\n{CLEAN}" for note in range(7510, 7515)),
    ],
    ids=["stores", "loads", "serialized", *map(str, range(7510, 7515))],
)
def test_slow_kernel_fails_the_build(tmp_path, report):
    result, target = compile_with_report(tmp_path, report + CLEAN.replace("kernel_a", "kernel_b"))
    assert result.returncode != 0 and not target.exists()
    assert "kernel_a" in result.stderr and "kernel_b" not in result.stderr


def test_compiler_failure_is_passed_on(tmp_path):
    result, target = compile_with_report(tmp_path, "a.cu(3): error: no\n", status=2)
    assert (result.returncode, result.stderr, target.exists()) == (2, "a.cu(3): error: no\n", False)


@pytest.fixture
def select_archs(monkeypatch):
    pytest.importorskip("setuptools")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    return runpy.run_path(str(ROOT / "setup.py"))["select_archs"]


@pytest.mark.parametrize(
    ("listed", "archs"),
    [
        ("", []),
        ("9.0", ["90a"]),
        ("8.9;8.6 7.5", ["75", "80"]),
        ("7.0 8.0 9.0a 10.3 12.1+PTX", ["80", "90a", "100f", "120f"]),
        ("Ampere;Hopper", ["80", "90a"]),
        ("13.0", ["120f"]),
    ],
)
def test_listed_architectures_beat_visible_gpus(select_archs, monkeypatch, listed, archs):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert select_archs({"cuda": "13.0", "gpus": ["11.0"]}, "nvcc") == archs


@pytest.mark.parametrize("listed", ["90", "volta", "7.0"])
def test_unusable_architectures_are_refused(select_archs, monkeypatch, listed):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    with pytest.raises(SystemExit, match=listed):
        select_archs({"cuda": "13.0", "gpus": []}, "nvcc")


def test_architectures_without_a_list(select_archs, tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho compute_75 compute_121\n")
    nvcc.chmod(0o755)
    assert select_archs({"cuda": "13.0", "gpus": ["8.6", "9.0"]}, nvcc) == ["80", "90a"]
    assert select_archs({"cuda": "13.0", "gpus": []}, nvcc) == ["75", "80", "90a", "100f", "120f"]
    assert select_archs({"cuda": "13.0", "gpus": []}, None) == []
    assert select_archs({"cuda": None, "gpus": []}, nvcc) == []
