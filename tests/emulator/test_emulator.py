"""Runs the CUDA kernels' source on the host, under AddressSanitizer. tests/emulator/machine.h says how."""

import itertools
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from humming import _planner
from humming.planner import FAMILIES

EMULATOR = Path(__file__).parent
SOURCE = Path(__file__).parents[2] / "csrc"
KERNELS = _planner.kernels()
ONLY_ON_HOPPER = ["family=2.*multicast=2", "family=3.*multicast=2", "family=3.*split=2"]
ONLY_ON_HOPPER += ["stream_k=2", "stream_k=3", "stream_k=[23].*fast_accumulation"]
SEED = os.environ.get("HUMMING_EMULATOR_SEED", "0")

COMPILER = [*filter(shutil.which, ["ccache"]), "g++", "-std=c++20", "-fno-strict-aliasing", f"-I{EMULATOR}"]
# AddressSanitizer does not know the fibers' stacks. Local arrays are bounds-checked by the other sanitizer.
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "--param=asan-stack=0"]

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def compile_object(file, folder, *flags, source=SOURCE):
    result = folder / f"{file.stem}.o"
    subprocess.run([*COMPILER, f"-I{source}", *flags, "-c", file, "-o", result], check=True)
    return result


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Gives a function that builds the driver with the kernels of one architecture."""
    common = tmp_path_factory.mktemp("emulator")
    files = [
        EMULATOR / "driver.cpp",
        EMULATOR / "experts.cpp",
        EMULATOR / "router.cpp",
        EMULATOR / "fragments.cpp",
        SOURCE / "quant/format.cpp",
        *SOURCE.glob("planner/*.cpp"),
    ]
    with ThreadPoolExecutor(2) as pool:
        machine = pool.submit(compile_object, EMULATOR / "machine.cpp", common, "-O3", "-fcf-protection=none")
        objects = [*pool.map(lambda file: compile_object(file, common, "-O1"), files), machine.result()]

    def build(folder, arch, codecs, source=SOURCE, optimization="-O1"):
        flags = [optimization, *SANITIZERS, f"-DEMULATED_ARCH={arch}", f"-DEMULATED_CODECS={codecs}"]
        kernels = compile_object(EMULATOR / "kernels.cpp", folder, *flags, source=source)
        subprocess.run(["g++", *SANITIZERS, kernels, *objects, "-o", folder / "driver"], check=True)
        return folder / "driver"

    return build


def run(driver, suite, table=None):
    # The leak check fails wherever tracing processes is forbidden, and kernels allocate nothing.
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run(
        [driver, suite, SEED], input=table, capture_output=True, text=True, timeout=600, env=environment
    )


def passed_cases(driver, suite, table=None):
    result = run(driver, suite, table)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("arch", [75, 89, 90])
def test_kernels_compute_the_product(build, tmp_path, arch):
    driver = build(tmp_path, arch, KERNELS[-1]["codec"] + 1)
    families = "12" if arch == 90 else "1"
    with ThreadPoolExecutor(2) as pool:
        formats, plans, experts = pool.map(lambda suite: passed_cases(driver, suite), ["formats", "plans", "experts"])

    def can_run(kernel):
        needs_bfloat16 = kernel["kind"] == "MXFP4" and kernel["layout"]
        needs_fp8 = kernel["kind"].endswith("e4m3")
        is_for_arch = kernel["family"] in ("mma.sync", "gemv", *("wgmma", "upright") * (arch == 90))
        return is_for_arch and arch >= (89 if needs_fp8 else 80 if needs_bfloat16 else 75)

    expected = {(str(kernel["codec"]), str(FAMILIES.index(kernel["family"]))) for kernel in filter(can_run, KERNELS)}
    assert set(re.findall(r"codec (\d+): .*family=(\d)", formats)) == expected
    assert ("bfloat16" in formats) == (arch > 75)
    for family in families:
        for feature in ["k_groups=2", "k_groups=3", "split=2", "split=3", "row_groups=2"]:
            assert re.search(f"family={family}.*{feature}", plans)
        for feature in ["form=0", "form=1", "form=2", "fused", "mapped", "reordered", "w13 alone", "Marlin"]:
            assert re.search(f"{feature}.*family={family}", experts)
    for feature in ["form=0", "form=1", "form=2", "fused"]:
        assert re.search(f"{feature}.*family=4", experts)
    assert "router" in experts
    for family, fusion in itertools.product(families + "34"[arch < 90 :], ["norm", "in place", " gated"]):
        assert re.search(f"{fusion}.*family={family}", plans)
    for feature in ["reordered", "bias", "m=1 ", "x at 1", "Marlin", *ONLY_ON_HOPPER * (arch == 90)]:
        assert re.search(feature, plans)


@pytest.fixture(scope="module")
def sm120_driver(build, tmp_path_factory):
    return build(tmp_path_factory.mktemp("sm120"), 120, 0)


def test_block_scaled_kernels_compute_the_product(sm120_driver):
    with ThreadPoolExecutor(2) as pool:
        dense, experts = pool.map(lambda suite: passed_cases(sm120_driver, suite), ["block-scaled", "experts"])
    kernels = [kernel for kernel in KERNELS if kernel["family"] == "block-scaled"]
    for kernel in kernels:
        cases = experts if kernel["grouped"] else dense
        assert re.search(f"codec {kernel['codec']}: .*tokens={kernel['tokens']},", cases), kernel
    for codec in {kernel["codec"] for kernel in kernels}:
        for feature in ["bfloat16", "k_groups=2", "split=3", "row_groups=4", "m=1 ", "norm", "in place", " gated"]:
            assert re.search(f"codec {codec}: .*{feature}", dense), (codec, feature)
        for feature in ["form=0", "form=1", "form=2", "fused"]:
            assert re.search(f"codec {codec}: .*{feature}", experts), (codec, feature)


def cute_includes():
    """CuTe's headers, and those of the CUDA toolkit, which they need."""
    package, nvcc = find_spec("cutlass_library"), shutil.which("nvcc")
    if not package or not nvcc:
        pytest.skip("needs nvcc, and CuTe's headers: pip install --no-deps nvidia-cutlass")
    report = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True).stderr
    toolkit = re.findall(r'(?:"-I|"-isystem" ")([^"]+)"', report)
    return [f"-isystem{folder}" for folder in [Path(package.origin).parent / "source/include", *toolkit]]


def test_block_scaled_stand_ins_have_the_fragments_of_cute(sm120_driver, tmp_path):
    command = ["g++", "-std=c++17", *cute_includes(), EMULATOR / "cute_table.cpp", "-o", tmp_path / "table"]
    subprocess.run(command, check=True)
    table = subprocess.check_output([tmp_path / "table"], text=True)
    assert passed_cases(sm120_driver, "fragments", table) == "mxfp4: 128 sums\nmxfp8: 128 sums\nnvfp4: 128 sums\n"

    # The check must notice a table that differs, here in which row a lane's scales belong to.
    swapped = re.sub(r"SFA ([01]) ", lambda match: f"SFA {1 - int(match[1])} ", table)
    assert "wrong result" in run(sm120_driver, "fragments", swapped).stderr


PLANTED_FAULTS = {
    "swizzle": (
        80,
        "gemm/loaders/activations.cuh",
        "(offset_ ^ token_ % 8 / (8 / kVectors) * 16)",
        "offset_",
        "wrong result",
    ),
    "row past the end": (
        80,
        "gemm/loaders/packed_weights.cuh",
        "odd < p.weight.n",
        "odd <= p.weight.n",
        "heap-buffer-overflow",
    ),
    "no wait for copies": (80, "gemm/sm75/gemm_mma.cuh", "ptx::cp_async_wait<", "// ", "in flight|wrong result"),
    "no CTA barrier": (75, "gemm/sm75/gemm_mma.cuh", "__syncthreads();", "", "wrong result"),
    "late wgmma wait": (
        90,
        "gemm/sm90/mainloop_rs.cuh",
        "ptx::wgmma_wait<",
        "ptx::wgmma_wait<1 + ",
        "in flight|wrong result",
    ),
    "no release": (90, "gemm/loaders/tma_activations.cuh", "ptx::arrive(empty_barrier)", "", "deadlock"),
}


@pytest.mark.parametrize("fault", PLANTED_FAULTS)
def test_planted_fault_is_caught(build, tmp_path, fault):
    arch, file, right, wrong, message = PLANTED_FAULTS[fault]
    source = shutil.copytree(SOURCE, tmp_path / "csrc")
    text = (source / file).read_text()
    assert right in text
    (source / file).write_text(text.replace(right, wrong))

    # The run ends at the first fault, so optimizing would cost more time than it saves.
    result = run(build(tmp_path, arch, 1, source, "-O0"), "plans")
    assert result.returncode != 0
    assert re.search(message, result.stderr), result.stderr
