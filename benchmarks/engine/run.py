"""Starts real vLLM engines side by side, checks their outputs, and times them one at a time.

A case is MODEL:BACKEND:MODE, and each field may list several with commas.
  MODEL    a name from models.py, such as llama8b-int4, or a checkpoint's folder with expected.safetensors
  BACKEND  a name from settings.py. `a+b` runs b after a, with the compile cache that a has left
  MODE     compile (vLLM's default), graphs (CUDA graphs without torch.compile), eager, or serve (`vllm serve`)
"""

import argparse
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from settings import BACKENDS, MODES
from summary import summarize

OFFLINE = dict(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
OFFLINE |= dict(NCCL_SOCKET_IFNAME="lo", VLLM_USE_FLASHINFER_SAMPLER="0", PYTHONUNBUFFERED="1", OMP_NUM_THREADS="1")
SECONDS_TO_TIME = 7  # for each engine


def parse_case(case, timed, original):
    """The chains of jobs that a case stands for. The jobs of a chain run one after another."""
    if case.count(":") != 2:
        raise ValueError(f"a case is MODEL:BACKEND:MODE, got {case!r}")
    for model, backends, mode in itertools.product(*(field.split(",") for field in case.split(":"))):
        steps, is_folder = backends.split("+"), Path(model).is_dir()
        if not set(steps) <= BACKENDS.keys() or mode not in (*MODES, "serve"):
            raise ValueError(f"{case}: back ends are {', '.join(BACKENDS)}, and modes {', '.join(MODES)} and serve")
        if timed and (len(steps) > 1 or mode == "serve"):
            raise ValueError(f"{case}: --time takes neither `+` nor the mode serve")
        if mode == "serve" and not is_folder:
            raise ValueError(f"{case}: the mode serve needs a checkpoint's folder")
        if is_folder and any(BACKENDS[step].reloads for step in steps):
            raise ValueError(f"{case}: reloading needs a model from models.py")
        if "original" in steps and not (original and (original / "humming").is_dir()):
            raise ValueError(f"{case}: --original must name a folder that holds humming-kernels, got {original}")
        names = [f"{Path(model).name}:{'+'.join(steps[: index + 1])}:{mode}" for index in range(len(steps))]
        common = dict(model=model, mode=mode, time=timed)
        yield [dict(common, name=name, backend=step) for name, step in zip(names, steps, strict=True)]


def environment(job, cache, packages):
    backend = BACKENDS[job["backend"]]
    result = os.environ | OFFLINE | backend.variables
    result |= {"VLLM_CACHE_ROOT": cache, "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(job["mode"] == "serve"))}
    if backend.package != "ours":  # another `humming` hides the installed one, whose plugin must then stay off
        path = [str(packages[backend.package]), *filter(None, [os.environ.get("PYTHONPATH")])]
        result |= {"PYTHONPATH": os.pathsep.join(path), "VLLM_PLUGINS": ""}
    return result


def launch(chain, packages, ready_by, deadline):
    """An engine that is not ready in time is ended, since its compilers would disturb the timings of the others."""
    try:
        for job in chain:
            with open(Path(job["work"], "log"), "w") as log:
                command = [sys.executable, Path(__file__).with_name("job.py"), json.dumps(job)]
                variables = environment(job, chain[0]["work"], packages)
                process = subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)
            ready = Path(job["work"], "ready")
            while process.poll() is None and time.time() < (deadline if ready.exists() else ready_by):
                time.sleep(0.2)
            if process.poll() is None:
                with open(log.name, "a") as log:
                    print("TimeoutError: the engine was ended; raise --limit", file=log)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    finally:
        for name in ("ready", "timed"):
            Path(chain[0]["work"], name).touch()


def run(chains, work, original, deadline):
    """Returns each job's result and log, by its name."""
    # What vLLM has cached about a model's class saves each engine a subprocess.
    known = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm"), "modelinfos").expanduser().resolve()
    known.mkdir(parents=True, exist_ok=True)
    (work / "hidden").mkdir()
    (work / "hidden/humming.py").write_text('raise ImportError("this engine runs without Humming")\n')
    packages = {None: work / "hidden", "original": original and original.resolve()}
    for number, chain in enumerate(chains):
        for step, job in enumerate(chain):
            (folder := work / f"{number}-{step}").mkdir()
            (folder / "modelinfos").symlink_to(known)
            job["work"] = str(folder)

    ready_by = deadline - SECONDS_TO_TIME * sum(chain[0]["time"] for chain in chains)
    with ThreadPoolExecutor(len(chains)) as pool:
        launched = [pool.submit(launch, chain, packages, ready_by, deadline) for chain in chains]
        for name in ("ready", "timed"):
            while len(list(work.glob(f"*-0/{name}"))) < len(chains):
                time.sleep(0.2)
            (work / name).touch()
        for future in launched:
            future.result()

    results, logs = {}, {}
    for job in itertools.chain(*chains):
        path = Path(job["work"], "result.json")
        results[job["name"]] = json.loads(path.read_text()) if path.exists() else {}
        logs[job["name"]] = Path(job["work"], "log").read_text(errors="replace")
    return results, logs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for results.json and logs.txt")
    parser.add_argument("--check", nargs="+", default=[], metavar="CASE")
    parser.add_argument("--time", nargs="+", default=[], metavar="CASE", help="these are checked as well")
    parser.add_argument("--original", type=Path, help="a folder from `pip install --target` that holds humming-kernels")
    parser.add_argument("--limit", type=float, default=600, help="seconds, after which whatever still runs is ended")
    parser.add_argument("--tolerance", type=float, default=0.25, help="for the mean gap between log-probabilities")
    args = parser.parse_args()
    cases = [(case, False) for case in args.check] + [(case, True) for case in args.time]
    try:
        chains = [chain for case, timed in cases for chain in parse_case(case, timed, args.original)]
    except ValueError as error:
        parser.error(str(error))
    jobs = list(itertools.chain(*chains))
    if not jobs or len({job["name"] for job in jobs}) < len(jobs):
        parser.error("give at least one case with --check or --time, and each case only once")

    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        results, logs = run(chains, Path(work), args.original, time.time() + args.limit)
    (args.out / "logs.txt").write_text("".join(f"===== {name}\n{log[-300_000:]}\n" for name, log in logs.items()))
    passed = summarize(jobs, results, logs, args.tolerance)
    (args.out / "results.json").write_text(json.dumps(results))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
