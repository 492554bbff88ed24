#!/usr/bin/env python3
"""Runs every kind of kernel under compute-sanitizer, in parallel processes. Fails if it reports anything.

Only GPUs without clusters add up a split in a second kernel. older_gpus.py sanitizes that one, through this script.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TOOLS = {"racecheck": [], "synccheck": ["--num-cuda-barriers=128"], "memcheck": []}  # the slowest first
KINDS, HARD_CASES = "tests/kernels/test_kernel_kinds.py", "tests/kernels/test_moe_hard_cases.py"
BANDS = "tests/kernels/test_band_route.py"
CLEAN = r"ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards displayed \(0 errors, 0 warnings\)"


class Part(NamedTuple):
    file: str
    keywords: str
    sms: str = ""  # that the planner counts on. With few, a persistent block takes several tiles even of a small case.


PARTS = [
    Part(KINDS, "dense_halves", "3"),
    Part(KINDS, "dense_bytes", "3"),
    Part(KINDS, "dense_stream_k", "3"),
    Part(KINDS, "not dense and not marlin", "3"),
    Part(KINDS, "marlin"),
    Part(BANDS, "every_function or come_quantized"),
    Part("tests/kernels/test_router.py", "small_cases"),
    Part("tests/modules/test_routed_moe.py", "small_cases"),
]
FOR_MEMCHECK = [Part(HARD_CASES, "real_models and 2560", sms) for sms in ("", "1", "78")]


def is_clean(program: str, tool: str, part: Part, seconds: int) -> bool:
    sms = os.environ.get("HUMMING_GPU_PROFILE") or part.sms
    environment = os.environ | {"HUMMING_GPU_PROFILE": sms, "OMP_NUM_THREADS": "1"}
    if tool == "memcheck":  # within a cached block, no access is out of bounds
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    command = ["timeout", "--kill-after=5", str(seconds), program, "--tool", tool, *TOOLS[tool], "--error-exitcode=1"]
    command += ["--print-limit=5", "--launch-timeout=0"]
    # Under racecheck, this filter makes cuBLAS's product for a band crash, even in a program without Humming.
    if (tool, part.file) != ("racecheck", BANDS):
        command += ["--kernel-name", "kns=humming"]
    command += [sys.executable, "-m", "pytest", "-qx", "--tb=short", "-m", "gpu", "-k", part.keywords, ROOT / part.file]
    start = time.monotonic()
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    result = subprocess.run(command, env=environment, **output)
    passed = re.search(r"\d+ passed", result.stdout)
    clean = bool(result.returncode == 0 and passed and re.search(CLEAN, result.stdout))
    verdict = f"clean, {passed[0]}" if clean else f"FAILED with status {result.returncode}"
    report = "" if clean else f"{result.stdout[:2500]}\n...\n{result.stdout[2500:][-1500:]}\n"
    title = f"{tool}, {part.keywords}, profile {sms or 'unchanged'}"
    print(f"{report}{title}: {verdict}, {time.monotonic() - start:.0f} s\n", end="", flush=True)
    return clean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="default: all")
    parser.add_argument("--timeout", type=int, default=600, help="seconds after which a process counts as hung")
    parser.add_argument("--dense", action="store_true", help="only dense products with 16-bit activations")
    args = parser.parse_args()
    folders = [os.environ.get("PATH", os.defpath), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    if not (program := shutil.which("compute-sanitizer", path=os.pathsep.join(folders))):
        sys.exit("compute-sanitizer, which comes with the CUDA toolkit, is not on PATH or under CUDA_HOME")
    jobs = [(tool, part) for tool in args.tool or TOOLS for part in PARTS + FOR_MEMCHECK * (tool == "memcheck")]
    jobs = [(tool, part) for tool, part in jobs if part == PARTS[0] or not args.dense]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda job: is_clean(program, *job, args.timeout), jobs))
    print(f"{sum(results)} of {len(results)} runs are clean")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
