#!/usr/bin/env python3
"""Runs the GPU tests on the kernels of older GPUs. Arguments that it does not know go to pytest; without any, it
also runs the dense kernels under compute-sanitizer.

It builds PTX alone for each, lets the driver compile that for the GPU at hand, and plans with the older GPU's SMs and
shared memory. It needs torch, nvcc, cmake, ninja, pybind11 and pytest-xdist, and leaves the installed library alone.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROFILES = {"T4": (75, 40, 64), "A100": (80, 108, 164), "L4": (89, 58, 100)}  # architecture, SMs, KiB of each
STARTED = time.monotonic()


def say(gpu: str, text: str) -> None:
    print(f"[{gpu} {time.monotonic() - STARTED:3.0f} s] {text.rstrip()}\n", end="", flush=True)


def run(gpu: str, command: list, folder: Path, environment: dict[str, str] | None = None) -> None:
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, cwd=folder, env=environment, **output) as process:
        for line in process.stdout:
            say(gpu, line)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def build(gpu: str, folder: Path, jobs: int, definitions: list[str]) -> None:
    """Leaves a whole package in `folder`."""
    import pybind11

    package = folder / "humming"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(ROOT / "humming", package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    shutil.copy(ROOT / "humming_guard.py", folder)
    settings = {
        "HUMMING_CUDA_ARCHS": f"{PROFILES[gpu][0]}-ptx",
        "HUMMING_OUTPUT_DIR": package,
        "HUMMING_TORCH_DIR": Path(find_spec("torch").origin).parent,
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    definitions = [*(f"{name}={value}" for name, value in settings.items()), *definitions]
    configure = ["cmake", "-S", ROOT, "-B", "cmake", "-G", "Ninja", "--log-level=WARNING"]
    run(gpu, [*configure, *(f"-D{each}" for each in definitions)], folder)
    run(gpu, ["ninja", "-C", "cmake", "--quiet", f"-j{jobs}", "humming", "_planner"], folder)
    say(gpu, "built")


def launch_once(names: list[str]) -> tuple[int, ...]:
    import torch

    import humming
    from humming._device import gpu_profile
    from humming.transform import can_run

    weight = torch.randn(64, 128, device="cuda", dtype=torch.float16)
    for name in names:
        if can_run(humming.QuantConfig.parse(name), weight.device):
            humming.Linear.from_float(weight, name)(weight).cpu()
    return gpu_profile()


def compile_for_this_gpu(gpu: str, jobs: int) -> None:
    """Fills the driver's cache side by side, so that no worker of pytest compiles, and checks what runs."""
    sys.path.append(str(ROOT))  # for the tests; `humming` must come from the working folder
    import humming
    from humming import _planner
    from tests.kernels.test_plans import FORMATS

    # The driver compiles a whole shard at once. FORMATS has a format for each exact codec of the packed layout.
    shards: dict[int, list[str]] = {}
    kernels = [row for row in _planner.kernels() if not row["layout"] and not row["fast"]]
    kernels = [row for row in kernels if row["family"] != "block-scaled"]
    for codec, shard in {row["codec"]: row["shard"] for row in kernels}.items():
        shards.setdefault(shard, []).append(FORMATS[codec])
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        (running,) = set(pool.map(launch_once, shards.values()))
    print(f"{running} from {humming.__path__[0]}")
    if running != PROFILES[gpu] or Path(humming.__path__[0]) != Path.cwd() / "humming":
        raise SystemExit(f"expected {PROFILES[gpu]} from {Path.cwd() / 'humming'}")


def run_tests(gpu: str, folder: Path, jobs: int, arguments: list[str]) -> None:
    environment = os.environ | {
        "HUMMING_GPU_PROFILE": "{1},{2}".format(*PROFILES[gpu]),
        "CUDA_CACHE_PATH": str(folder / "driver-cache"),
        "CUDA_CACHE_MAXSIZE": str(2**32 - 1),
        "CUDA_CACHE_DISABLE": "0",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
    }
    run(
        gpu,
        [sys.executable, ROOT / "scripts" / Path(__file__).name, "--compile", gpu, f"--jobs={jobs}"],
        folder,
        environment,
    )
    # From `folder`, so that no process imports the package in the source tree. Paths are relative to that tree.
    paths = [each for each in arguments if each.startswith("tests/")]
    selection = [ROOT / each for each in paths or ["tests"]] + [each for each in arguments if each not in paths]
    options = ["-q", "-m", "gpu", f"-n{jobs}", "--dist=worksteal", "--tb=short", "-p", "no:cacheprovider"]
    try:
        run(gpu, [sys.executable, "-m", "pytest", *options, *selection], folder, environment)
    finally:  # A failed test must not hide what the sanitizers find.
        if not arguments:
            run(gpu, [sys.executable, ROOT / "scripts" / "sanitize.py", "--dense"], folder, environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--gpu", action="append", choices=PROFILES, help="default: all of them, side by side")
    parser.add_argument("--scratch", type=Path, default=ROOT / "build" / "older-gpus", help="kept for the next run")
    parser.add_argument("--jobs", type=int, help="compilers, and then test workers, for each GPU")
    parser.add_argument("--build-only", action="store_true", help="needs no GPU")
    parser.add_argument("-D", action="append", default=[], metavar="NAME=VALUE", help="for CMake")
    parser.add_argument("--compile", help=argparse.SUPPRESS)
    args, for_pytest = parser.parse_known_args()
    if args.compile:
        return compile_for_this_gpu(args.compile, args.jobs)
    gpus = list(dict.fromkeys(args.gpu or PROFILES))
    jobs = args.jobs or max(1, round(len(os.sched_getaffinity(0)) / len(gpus)))

    def succeeds(gpu: str) -> bool:
        folder = args.scratch.resolve() / gpu
        try:
            build(gpu, folder, jobs, args.D)
            if not args.build_only:
                run_tests(gpu, folder, jobs, for_pytest)
        except subprocess.CalledProcessError:
            return False
        return True

    with ThreadPoolExecutor(len(gpus)) as pool:
        results = dict(zip(gpus, pool.map(succeeds, gpus), strict=True))
    for gpu, passed in results.items():
        say(gpu, "passed" if passed else "FAILED")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
