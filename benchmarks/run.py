#!/usr/bin/env python3
"""Time contenders on the scoreboard's cases, each in processes of its own, into one CSV file."""

import argparse
import csv
import multiprocessing
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import workloads as w
from report import read_rows

# Peers that compile on first use prepare this many cases side by side. Nothing else runs while a case is timed.
PROCESSES = {"humming-jit": 16, "marlin": 3, "deepgemm": 4, "triton": 4}

# In a new process, only torch is imported already.
multiprocessing.set_forkserver_preload(["torch"])
pool = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("forkserver"))


@cache
def stopwatch(name: str, tokens: tuple[int, ...]) -> Any:
    import torch
    from contenders import CONTENDERS
    from measure import Stopwatch

    w.TOKENS[:] = tokens  # the JIT peer compiles for these
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    return Stopwatch(name, CONTENDERS[name]())


def prepare_case(name: str, tokens: tuple[int, ...], case: w.Case) -> None:
    stopwatch(name, tokens).prepare(*case)


def time_case(name: str, tokens: tuple[int, ...], case: w.Case) -> list[tuple]:
    return stopwatch(name, tokens).time(*case)


def time_cases(name: str, tokens: tuple[int, ...], cases: list[w.Case]) -> Iterator[tuple]:
    count = PROCESSES.get(name, 1)
    with ExitStack() as stack:
        workers = [stack.enter_context(pool(1)) for _ in range(count)]
        for start in range(0, len(cases), count):
            turn = list(enumerate(cases[start : start + count]))
            if count > 1:
                wait([workers[i].submit(prepare_case, name, tokens, case) for i, case in turn])
            for i, case in turn:
                try:
                    yield from workers[i].submit(time_case, name, tokens, case).result()
                except Exception as error:
                    print(f"FAILED {name} {' '.join(case)}: {error!r}"[:400], file=sys.stderr, flush=True)
                    if isinstance(error, BrokenProcessPool) or "CUDA error" in str(error):
                        workers[i].shutdown()
                        workers[i] = stack.enter_context(pool(1))


def select_cases(groups: list[str] | None, formats: list[str] | None, shapes: list[str] | None) -> list[w.Case]:
    if groups:
        names = [name for group in groups for name in (w.DENSE_GROUPS if group == "dense" else [group])]
        cases = dict.fromkeys(case for name in names for case in w.GROUPS[name])
        return [(fmt, shape) for fmt, shape in cases if fmt in (formats or [fmt]) and shape in (shapes or [shape])]
    shapes = shapes or [*(f"{n}x{k}" for n, k in w.DENSE_SHAPES), w.BLOCK, w.FUSED_BLOCK, *w.MOE_MODELS]
    return [(fmt, shape) for fmt in formats or w.MAIN_FORMATS for shape in shapes if w.has_case(fmt, shape)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--contenders", nargs="+", default=["ours", "ours-fast"])
    parser.add_argument("--groups", nargs="+", choices=["dense", *w.GROUPS], help="dense: those of single layers")
    parser.add_argument("--formats", nargs="+", choices=w.FORMATS, help="default: the groups', or the main formats")
    parser.add_argument(
        "--shapes",
        nargs="+",
        help=f"NxK, {', '.join(w.CHAINS)}, a MoE model, {w.SKEWED} or {w.ROUTED}; "
        "default: the groups', or Llama's layers and blocks and the MoE models",
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=list(w.TOKENS))
    parser.add_argument("--skip", nargs="+", type=Path, default=[], help="timings whose cases are not timed again")
    args = parser.parse_args()
    cases = select_cases(args.groups, args.formats, args.shapes)
    known = {(r["contender"], r["format"], r["shape"], int(r["tokens"])) for path in args.skip for r in read_rows(path)}

    with open(args.out, "w", newline="", buffering=1) as file:
        out = csv.writer(file, lineterminator="\n")
        out.writerow(["gpu", "contender", "format", "shape", "tokens", "us"])
        for name in args.contenders:
            wanted = [case for case in cases if any((name, *case, m) not in known for m in args.tokens)]
            start, count = time.monotonic(), 0
            for row in time_cases(name, tuple(args.tokens), wanted):
                out.writerow(row)
                count += 1
            print(f"{name}: {count} timings in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
