#!/usr/bin/env python3
"""Time the planner's best-rated plans against each other, by the scoreboard's method. fit.py takes the file."""

import argparse
import copy
import csv
import gzip
import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import astuple, fields
from functools import cache, lru_cache, partial
from pathlib import Path
from statistics import fmean, geometric_mean
from time import sleep

import torch

import humming
from humming.config import LayerConfig
from humming.experts import quantize_experts
from humming.moe import moe_gemm
from humming.planner import FAMILIES, Launch, Plan, legal_launches

sys.path.append(str(Path(__file__).parents[1]))
import workloads as w  # noqa: E402
from timing import COLD_BYTES, graph_us  # noqa: E402

Timer = Callable[[int, int], float]  # from M and a plan's code to microseconds


def cold_layers(fmt: str, n: int, k: int) -> list[humming.Linear]:
    first = humming.Linear.from_float(torch.randn(n, k, dtype=torch.bfloat16, device="cuda") * 0.02, fmt)
    copies = math.ceil(COLD_BYTES / first.weight.nbytes)
    return [copy.deepcopy(first) for _ in range(copies)] * math.ceil(16 / copies)


def random_experts(fmt: str, count: int, n: int, k: int) -> tuple[LayerConfig, dict[str, torch.Tensor]]:
    config, packed = quantize_experts(torch.randn(1, n, k, dtype=torch.bfloat16, device="cuda") * 0.02, fmt)
    return config, {name: packed[name].repeat_interleave(count, 0) for name in ("weight", "weight_scale")}


def dense_timer(fmt: str, n: int, k: int, budget_ms: float) -> Timer:
    layers = cold_layers(fmt, n, k)
    inputs = cache(lambda m: torch.randn(m, k, dtype=torch.bfloat16, device="cuda"))

    def time(m: int, code: int) -> float:
        for layer in layers:
            layer.plan = code
        return graph_us([partial(layer, inputs(m)) for layer in layers], budget_ms)

    return time


def chain_timer(fmt: str, shapes: list[tuple[int, int]], index: int, budget_ms: float) -> Timer:
    """Layer `index` of a block, between the planner's choices for the other three.

    Its time is that of the planner's choice alone, plus what the plan adds to the block. That is the mean of two
    blocks: the four products alone, and with their norms, gate and residuals.
    """
    alone, blocks = dense_timer(fmt, *shapes[index], budget_ms), cold_blocks(fmt, tuple(shapes))
    inputs = cache(lambda m, k: torch.randn(m, k, dtype=torch.bfloat16, device="cuda"))
    norm_weight = inputs(1, shapes[0][1])[0]

    def products(m: int, codes: list[int], layers: list[humming.Linear]) -> None:
        for layer, code in zip(layers, codes, strict=True):
            fused_gemm(layer, inputs(m, layer.in_features), code)

    def fused(m: int, codes: list[int], layers: list[humming.Linear]) -> None:
        x = inputs(m, layers[0].in_features)
        q = fused_gemm(layers[0], x, codes[0], norm_weight)[:, : layers[1].in_features]
        x = fused_gemm(layers[1], q, codes[1], residual=x)
        fused_gemm(layers[3], fused_gemm(layers[2], x, codes[2], norm_weight, gated=True), codes[3], residual=x)

    @cache
    def block_us(m: int, code: int) -> float:
        codes = [code * (place == index) for place in range(4)]
        return fmean(
            graph_us([partial(run, m, codes, each) for each in blocks], budget_ms) for run in (products, fused)
        )

    default_us = cache(lambda m: alone(m, 0))
    # A plan can mend its neighbours by more than its own time, which the model has no way to express.
    return lambda m, code: max(default_us(m) + block_us(m, code) - block_us(m, 0), default_us(m) / 2)


@lru_cache(1)
def cold_blocks(fmt: str, shapes: tuple[tuple[int, int], ...]) -> list[list[humming.Linear]]:
    weights = (torch.randn(n, k, dtype=torch.bfloat16, device="cuda") / (2 * k**0.5) for n, k in shapes)
    first = [humming.Linear.from_float(weight, fmt) for weight in weights]
    copies = max(2, math.ceil(COLD_BYTES / sum(layer.weight.nbytes for layer in first)))
    return [copy.deepcopy(first) for _ in range(copies)] * math.ceil(6 / copies)


def fused_gemm(
    layer: humming.Linear,
    x: torch.Tensor,
    code: int,
    norm_weight: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    gated: bool = False,
) -> torch.Tensor:
    sizes = layer.layer_config.format_code, layer.out_features, layer.in_features
    fusion = norm_weight, 1e-6, residual, *humming.Activation("silu" if gated else "identity", gated=gated).arguments
    return torch.ops.humming.fused_gemm.no_grad(
        x, layer.weight, layer.weight_scale, None, *sizes, code, None, None, *fusion
    )


def expert_timer(fmt: str, n: int, k: int, count: int, budget_ms: float) -> Timer:
    """One projection, in the grouped contiguous form, under random routing."""
    config, packed = random_experts(fmt, count, n, k)

    @cache
    def inputs(m: int) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
        counts = [torch.randint(count, (m,)).bincount(minlength=count) for _ in range(max(2, min(16, 4096 // m)))]
        offsets = [torch.nn.functional.pad(each.cumsum(0), (1, 0)).cuda() for each in counts]
        x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
        return x, x.new_empty(m, n), offsets

    def time(m: int, code: int) -> float:
        x, out, routings = inputs(m)
        product = partial(moe_gemm, config, x, out, **packed, plan=code)
        return graph_us([partial(product, expert_offsets=offsets) for offsets in routings], budget_ms)

    return time


def varied(launches: list[Launch], count: int) -> list[Launch]:
    """The best-rated launches, with near-copies pushed back, so that a wrong model still meets the fastest."""
    seen: Counter[tuple] = Counter()

    def rating(launch: Launch) -> float:
        tile = launch.kernel, launch.plan.row_groups, launch.plan.stream_k > 1, launch.plan.residency > 1
        seen.update([tile, launch.kernel])
        return launch.estimate_us * 1.04 ** seen[tile] * 1.005 ** seen[launch.kernel]

    return sorted(launches, key=rating)[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="a .csv.gz file")
    parser.add_argument("--formats", nargs="+", default=["int4-g128"])
    parser.add_argument(
        "--shapes", nargs="+", default=[f"{n}x{k}" for n, k in w.DENSE_SHAPES], help="NxK, NxKxE for experts, or others"
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=w.TOKENS, help="for experts: routes")
    parser.add_argument("--chains", action="store_true", help="each four shapes are the layers of a block, timed in it")
    parser.add_argument("--family", choices=[name for name in FAMILIES[1:] if name != "bands"])
    parser.add_argument("--fast-accumulation", action="store_true")
    parser.add_argument("--top", type=int, default=20, help="plans to time in each cell")
    parser.add_argument("--budget", type=float, default=25, help="milliseconds of replays for each plan")
    args = parser.parse_args()

    if args.shapes == ["others"]:
        args.shapes = [f"{n}x{k}" for n, k in w.OTHER_SHAPES]

    request = Plan(family=args.family, fast_accumulation=args.fast_accumulation)
    losses = []
    with gzip.open(args.out, "wt", newline="") as file:
        out = csv.writer(file, lineterminator="\n")
        out.writerow(["format", "shape", "m", *(field.name for field in fields(Plan)), "estimate_us", "us"])
        for fmt, (index, shape) in itertools.product(args.formats, enumerate(args.shapes)):
            n, k, experts = [*map(int, shape.split("x")), 0][:3]
            if args.chains:
                block = [tuple(map(int, each.split("x"))) for each in args.shapes[index // 4 * 4 :][:4]]
                time = chain_timer(fmt, block, index % 4, args.budget)
            else:
                time = expert_timer(fmt, n, k, experts, args.budget) if experts else dense_timer(fmt, n, k, args.budget)
            if max(args.tokens) > 128:
                sleep(0.2)  # the last shape's largest products have lowered the clock
            for m in args.tokens:
                launches = varied(legal_launches(fmt, m, n, k, experts=experts, plan=request), args.top)
                times = [time(m, launch.plan.code) for launch in launches]
                for launch, us in zip(launches, times, strict=True):
                    family, *numbers = astuple(launch.plan)
                    out.writerow([fmt, shape, m, family, *map(int, numbers), f"{launch.estimate_us:.2f}", f"{us:.2f}"])
                losses.append(times[0] / min(times))
                print(f"{fmt} {shape} M={m}: {times[0]:.1f} us, best {min(times):.1f} us; chosen: {launches[0].plan}")
    print(f"The planner's choice takes {geometric_mean(losses):.3f} times the best time.")


if __name__ == "__main__":
    main()
