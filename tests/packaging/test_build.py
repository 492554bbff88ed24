"""The choice of architectures and of nvcc, the check that keeps slow kernels out of a build, and packaging."""

import os
import runpy
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import distributions
from pathlib import Path
from zipfile import ZipFile

import pytest

ROOT = Path(__file__).parents[2]

CLEAN = """\
ptxas info    : Compiling entry function 'kernel_a' for 'sm_90a'
ptxas info    : Function properties for kernel_a
    64 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 168 registers, used 2 barriers
"""
SERIALIZED = "Potential Performance Loss: wgmma.mma_async instructions are serialized in the function 'kernel_a'"


def compile_with_report(folder, report, status=0, severity="error"):
    """Runs the check around a compiler that writes its object and prints `report`."""
    target = folder / "a kernel.o"
    compiler = ["sh", "-c", f'touch "$3"; printf %s "$1" >&2; exit {status}', "compiler", report, "-o", target]
    command = ["sh", ROOT / "cmake/check_ptxas.sh", severity, *compiler]
    return subprocess.run(command, capture_output=True, text=True), target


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
@pytest.mark.parametrize(("severity", "status"), [("error", 1), ("warning", 0)])
def test_slow_kernel_is_named_and_fails_only_a_strict_build(tmp_path, report, severity, status):
    result, target = compile_with_report(tmp_path, report + CLEAN.replace("kernel_a", "kernel_b"), severity=severity)
    assert (result.returncode, target.exists()) == (status, status == 0)
    assert result.stderr.startswith(severity) and "kernel_a" in result.stderr and "kernel_b" not in result.stderr


@pytest.mark.parametrize("severity", ["error", "warning"])
def test_compiler_failure_is_passed_on(tmp_path, severity):
    result, target = compile_with_report(tmp_path, "a.cu(3): error: no\n", status=2, severity=severity)
    assert (result.returncode, result.stderr, target.exists()) == (2, "a.cu(3): error: no\n", False)


@pytest.fixture
def setup(monkeypatch):
    pytest.importorskip("setuptools", minversion="77")
    for name in ("TORCH_CUDA_ARCH_LIST", "CUDACXX", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    return runpy.run_path(str(ROOT / "setup.py"))


@pytest.fixture
def select_archs(setup):
    return setup["select_archs"]


@pytest.mark.parametrize(
    ("listed", "archs"),
    [
        ("", []),
        ("9.0", ["90a"]),
        ("8.9;8.6 7.5", ["75", "80"]),
        ("7.0 8.0 9.0a 10.3 12.1+PTX", ["80", "90a", "100f", "120f"]),
        ("Ampere;Hopper", ["80", "90a"]),
        ("13.0", ["120f"]),
        ("8.7", ["87"]),
        ("8.9 8.7 8.0", ["80", "87"]),
    ],
)
def test_listed_architectures_beat_visible_gpus(select_archs, monkeypatch, listed, archs):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert select_archs({"cuda": "13.0", "gpus": ["11.0"]}, None) == archs


@pytest.mark.parametrize("listed", ["90", "volta", "7.0"])
def test_unusable_architectures_are_refused(select_archs, monkeypatch, listed):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    with pytest.raises(SystemExit, match=listed):
        select_archs({"cuda": "13.0", "gpus": []}, None)


def mock_nvcc(folder, release):
    nvcc = folder / "nvcc"
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.93'\n")
    nvcc.chmod(0o755)
    return nvcc


@pytest.mark.parametrize(
    ("release", "gpus", "archs"),
    [
        ("12.6", ["8.7"], ["87"]),
        ("12.6", [], ["75", "80", "90a"]),
        ("12.8", ["10.0"], ["100"]),
        ("12.8", ["12.0", "12.1"], ["120a"]),
        ("12.8", [], ["75", "80", "90a", "100", "120a"]),
        ("12.9", ["10.3", "12.1"], ["100f", "120f"]),
        ("13.0", ["11.0"], ["110f"]),
    ],
)
def test_only_architectures_that_nvcc_knows_are_chosen(select_archs, monkeypatch, tmp_path, release, gpus, archs):
    nvcc = mock_nvcc(tmp_path, release)
    assert select_archs({"cuda": release, "gpus": gpus}, nvcc) == archs
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", " ".join(gpus))
    assert select_archs({"cuda": None, "gpus": []}, nvcc) == (archs if gpus else [])


@pytest.mark.parametrize(
    ("release", "gpu", "message"),
    [
        ("12.6", "12.0", "12.0 needs CUDA 12.8 or later, but nvcc is of 12.6"),
        ("12.9", "11.0", "11.0 needs CUDA 13.0 or later, but nvcc is of 12.9"),
        ("unknown", "9.0", "names no release"),
    ],
)
def test_an_nvcc_that_is_too_old_is_refused(select_archs, tmp_path, release, gpu, message):
    with pytest.raises(SystemExit, match=message):
        select_archs({"cuda": "13.0", "gpus": [gpu]}, mock_nvcc(tmp_path, release))


def test_each_architecture_is_compiled_as_it_is_named(setup, tmp_path):
    """Only the code with a suffix may have its instructions, and the wheel's check tells it from the plain code."""
    nvcc = shutil.which("nvcc")
    if not (nvcc and shutil.which("cmake") and setup["nvcc_version"](nvcc) >= (12, 9)):
        pytest.skip("needs CMake and nvcc 12.9 or later on PATH")
    if not list(distributions(name="nvidia-cuda-cuobjdump")):
        pytest.skip("needs cuobjdump: pip install nvidia-cuda-cuobjdump")
    (tmp_path / "a.cu").write_text("__global__ void kernel() {}")
    (tmp_path / "CMakeLists.txt").write_text(
        f"""cmake_minimum_required(VERSION 3.25)
        project(a LANGUAGES CXX)
        include("{ROOT}/cmake/cuda.cmake")
        add_library(a STATIC a.cu)
        humming_cuda_target(a 87 120f)"""
    )
    subprocess.run(["cmake", "-B", "build", f"-DCMAKE_CUDA_COMPILER={nvcc}"], cwd=tmp_path, check=True)
    commands = subprocess.check_output(["cmake", "--build", "build", "--verbose"], cwd=tmp_path, text=True)
    assert "-gencode=arch=compute_120,code=compute_120" in commands
    machine_code = runpy.run_path(str(ROOT / "scripts/check_wheel.py"))["machine_code"]
    assert machine_code(tmp_path / "build/liba.a") == {"87", "120f"}


def test_architectures_without_a_list(select_archs, tmp_path):
    nvcc = mock_nvcc(tmp_path, "13.0")
    assert select_archs({"cuda": "13.0", "gpus": ["8.6", "9.0"]}, nvcc) == ["80", "90a"]
    assert select_archs({"cuda": "13.0", "gpus": []}, nvcc) == ["75", "80", "90a", "100f", "120f"]
    assert select_archs({"cuda": "13.0", "gpus": []}, None) == []
    assert select_archs({"cuda": None, "gpus": []}, nvcc) == []


def test_nvcc_from_pypi_is_found_unless_one_is_on_the_path(setup, tmp_path, monkeypatch):
    folders = [tmp_path / "packages/nvidia/cu13/bin", tmp_path / "toolkit/bin"]
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "nvcc").touch(0o755)
    for path, chosen in [(tmp_path, folders[0]), (folders[1], folders[1])]:
        monkeypatch.setenv("PATH", str(path))
        assert setup["find_nvcc"]([str(tmp_path), str(tmp_path / "packages")]) == str(chosen / "nvcc")


def test_advice_on_nvcc_follows_torch(setup):
    assert setup["nvcc_advice"]("13.2").endswith("-m pip install 'cuda-toolkit[nvcc,cudart,cccl]==13.2.*'")
    assert "toolkit 12.8" in setup["nvcc_advice"]("12.8") and "pip" not in setup["nvcc_advice"]("12.8")


def test_sdist_has_every_tracked_file(setup, tmp_path):
    listing = subprocess.run("git ls-files -z", shell=True, cwd=ROOT, capture_output=True, text=True).stdout
    tracked = {name for name in listing.split("\0") if (ROOT / name).is_file() and not name.startswith(".")}
    if not tracked:
        pytest.skip("needs a git checkout")
    # In a copy, because setuptools also packs whatever an earlier build listed in the egg-info folder.
    for name in tracked:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "humming/libhumming.so").touch()
    build = [sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')"]
    subprocess.run(build, cwd=tmp_path, env={**os.environ, "HUMMING_TORCH_DIR": "unused"}, check=True)
    with tarfile.open(*tmp_path.glob("dist/*.tar.gz")) as sdist:
        packed = {member.name.partition("/")[2] for member in sdist if member.isfile()}
    assert {name for name in packed if ".egg-info/" not in name} - {"PKG-INFO", "setup.cfg"} == tracked


def test_wheel_check_names_each_fault(tmp_path):
    find_faults = runpy.run_path(str(ROOT / "scripts/check_wheel.py"))["find_faults"]

    def library(name, *options):
        command = ["c++", "-shared", "-o", name, f"-Wl,-soname,{name},--no-as-needed", *options, "-xc++", os.devnull]
        subprocess.check_call(command, cwd=tmp_path)
        return (tmp_path / name).read_bytes()

    def faults(members):
        with ZipFile(tmp_path / "a.whl", "w") as wheel:
            for name, content in members.items():
                if content is not None:
                    wheel.writestr(name, content)
        return list(find_faults(tmp_path / "a.whl", []))

    good = dict.fromkeys(["humming/libhumming.so", "humming/_planner.cpython.so"], library("libcudart.so.13"))
    good |= {"humming/py.typed": "", "a.dist-info/licenses/LICENSE": ""}
    assert faults(good) == []
    assert faults(good | {"humming/py.typed": None}) == ["lacks humming/py.typed"]
    linked = library("linked.so", "libcudart.so.13")
    assert faults(good | {"humming/libhumming.so": linked}) == ["needs libcudart.so.13 for libhumming.so"]
    (too_large,) = faults(good | {"padding": bytes(100_000_000)})
    assert "at most 100000000" in too_large
