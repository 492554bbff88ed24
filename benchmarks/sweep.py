#!/usr/bin/env python3
"""Time the planner's best-rated plans against each other, by the scoreboard's method. fit.py takes the
CSV file."""

import argparse
import copy
import csv
import itertools
import math
from collections import Counter
from dataclasses import astuple, fields
from functools import partial
from statistics import geometric_mean

import torch
import workloads as w
from timing import COLD_BYTES, graph_us

import humming
from humming.planner import FAMILIES, Launch, Plan, legal_launches


def cold_layers(fmt: str, n: int, k: int) -> list[humming.Linear]:
    first = humming.Linear.from_float(torch.randn(n, k, dtype=torch.bfloat16, device="cuda") * 0.02, fmt)
    copies = math.ceil(COLD_BYTES / first.weight.nbytes)
    return [copy.deepcopy(first) for _ in range(copies)] * math.ceil(16 / copies)


def time_plan(layers: list[humming.Linear], x: torch.Tensor, plan: Plan, budget_ms: float) -> float:
    code = plan.code
    for layer in layers:
        layer.plan = code
    return graph_us([partial(layer, x) for layer in layers], budget_ms)


def varied(launches: list[Launch], count: int) -> list[Launch]:
    """The best-rated launches, with near-copies pushed back, so that a wrong model still meets the fastest."""
    seen: Counter[tuple] = Counter()

    def rating(launch: Launch) -> float:
        tile = launch.kernel, launch.plan.row_groups
        seen.update([tile, launch.kernel])
        return launch.estimate_us * 1.04 ** seen[tile] * 1.005 ** seen[launch.kernel]

    return sorted(launches, key=rating)[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--formats", nargs="+", default=["int4-g128"])
    parser.add_argument("--shapes", nargs="+", default=[f"{n}x{k}" for n, k in w.DENSE_SHAPES], help="NxK")
    parser.add_argument("--tokens", nargs="+", type=int, default=w.TOKENS)
    parser.add_argument("--family", choices=FAMILIES[1:])
    parser.add_argument("--top", type=int, default=20, help="plans to time in each cell")
    parser.add_argument("--budget", type=float, default=25, help="milliseconds of replays for each plan")
    args = parser.parse_args()

    losses = []
    with open(args.out, "w", newline="") as file:
        out = csv.writer(file, lineterminator="\n")
        out.writerow(["format", "shape", "m", *(field.name for field in fields(Plan)), "estimate_us", "us"])
        for fmt, shape in itertools.product(args.formats, args.shapes):
            n, k = map(int, shape.split("x"))
            layers = cold_layers(fmt, n, k)
            for m in args.tokens:
                x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
                launches = varied(legal_launches(fmt, m, n, k, plan=Plan(family=args.family)), args.top)
                times = [time_plan(layers, x, launch.plan, args.budget) for launch in launches]
                for launch, us in zip(launches, times, strict=True):
                    out.writerow([fmt, shape, m, *astuple(launch.plan), f"{launch.estimate_us:.2f}", f"{us:.2f}"])
                losses.append(times[0] / min(times))
                print(f"{fmt} {shape} M={m}: {times[0]:.1f} us, best {min(times):.1f} us; chosen: {launches[0].plan}")
    print(f"The planner's choice takes {geometric_mean(losses):.3f} times the best time.")


if __name__ == "__main__":
    main()
