#!/usr/bin/env python3
"""Time contenders on the scoreboard's cases, each in a process of its own, into one CSV file."""

import argparse
import csv
import math
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import workloads as w

Case = tuple[str, str]  # a format, and "NxK", the block or a MoE model's name
ROUTINGS = 16

# Each job gets a fresh process, in which only torch is imported already.
multiprocessing.set_forkserver_preload(["torch"])
pool = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("forkserver"), max_tasks_per_child=1)


def time_cases(name: str, cases: list[Case], tokens: list[int], warm_only: bool) -> list[tuple]:
    import torch
    from blocks import dense_block
    from contenders import CONTENDERS, normal
    from timing import COLD_BYTES, graph_us

    w.TOKENS[:] = tokens  # the JIT peer compiles for these
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    contender, rows = CONTENDERS[name](), []

    def check(fmt: str, call: partial) -> None:
        got = call().float()
        want = contender.expected(call.func, *call.args) if call.func is not dense_block else None
        error = 0 if want is None else ((got - want).norm(dim=1) / want.norm(dim=1)).max().item()
        if not (got.isfinite().all() and error < (0.1 if "activation" in w.FORMATS[fmt] else 0.015)):
            raise ValueError(f"wrong result at {len(got)} tokens: relative error {error}")

    def router_logits(m: int, e: w.Experts, skewed: bool) -> torch.Tensor:
        logits = torch.randn(m, e.count)
        if skewed:  # each token keeps the best of a popular quarter in three quarters of its slots
            popular, others = torch.randperm(e.count).tensor_split([e.count // 4])
            for experts, slots in ((popular, e.top_k * 3 // 4), (others, e.top_k // 4)):
                logits.scatter_add_(1, experts[logits[:, experts].topk(slots).indices], torch.full((m, slots), 32.0))
        return logits

    def calls_by_tokens(fmt: str, shape: str):
        if e := w.experts_of(shape):
            layer = contender.moe(fmt, e)
            for m in w.TOKENS if layer else []:
                tops = [router_logits(m, e, shape == w.SKEWED).topk(e.top_k) for _ in range(ROUTINGS)]
                x = normal(m, e.hidden)
                yield m, [partial(layer, x, t.values.softmax(-1), t.indices.int()) for t in tops]
        elif shape == w.BLOCK:
            blocks = [[contender.dense(fmt, n, k) for n, k in w.DENSE_SHAPES] for _ in range(3)]
            for m in w.TOKENS if blocks[0][0] else []:
                x = normal(m, w.DENSE_SHAPES[0][1])
                yield m, [partial(dense_block, layers, x) for layers in blocks]
        else:
            n, k = map(int, shape.split("x"))
            if first := contender.dense(fmt, n, k):
                copies = 1 if warm_only else math.ceil(COLD_BYTES / w.weight_bytes(fmt, n, k))
                layers = [first, *(contender.dense(fmt, n, k) for _ in range(copies - 1))]
                layers *= math.ceil(16 / copies)
                for m in w.TOKENS:
                    x = normal(m, k)
                    yield m, [partial(layer, x) for layer in layers]

    for fmt, shape in cases:
        try:
            for m, calls in calls_by_tokens(fmt, shape):
                check(fmt, calls[0])
                if not warm_only:
                    rows.append((torch.cuda.get_device_name(), name, fmt, shape, m, round(graph_us(calls), 2)))
        except Exception as error:
            print(f"FAILED {name} {fmt} {shape}: {error!r}"[:400], file=sys.stderr, flush=True)
        torch.cuda.empty_cache()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--contenders", nargs="+", default=["ours"])
    parser.add_argument("--formats", nargs="+", default=list(w.FORMATS))
    parser.add_argument(
        "--shapes", nargs="+", help=f"NxK, {w.BLOCK}, a MoE model or {w.SKEWED}; default: all but the last"
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=list(w.TOKENS))
    args = parser.parse_args()
    shapes = args.shapes or [*(f"{n}x{k}" for n, k in w.DENSE_SHAPES), w.BLOCK, *w.MOE_MODELS]
    cases = [(fmt, shape) for fmt in args.formats for shape in shapes if w.has_case(fmt, shape)]

    # Peers that compile on first use fill their disk caches side by side, before any timing.
    shares = {"humming-jit": 6, "marlin": 3, "deepgemm": 2}
    with pool(sum(shares.values())) as workers:
        for name in shares.keys() & set(args.contenders):
            for i in range(shares[name]):
                workers.submit(time_cases, name, cases[i :: shares[name]], args.tokens, True)

    with open(args.out, "w", newline="", buffering=1) as file:
        out = csv.writer(file, lineterminator="\n")
        out.writerow(["gpu", "contender", "format", "shape", "tokens", "us"])
        for name in args.contenders:
            with pool(1) as worker:
                job = worker.submit(time_cases, name, cases, args.tokens, False)
                if error := job.exception():
                    print(f"FAILED {name}: {error!r}"[:600], file=sys.stderr, flush=True)
                else:
                    out.writerows(job.result())
                    print(f"{name}: {len(job.result())} timings", flush=True)


if __name__ == "__main__":
    main()
