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
from collections.abc import Callable, Iterator
from dataclasses import astuple, fields, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from statistics import fmean, geometric_mean
from time import sleep

import torch

import humming
from humming.planner import FAMILIES, Launch, Plan, legal_launches

sys.path.append(str(Path(__file__).parents[1]))
import workloads as w  # noqa: E402
from timing import COLD_BYTES, graph_us  # noqa: E402

Timer = Callable[[int, Plan], float]  # from M and a plan to microseconds

# The scoreboard's expert layers, and some that are unlike them.
LAYERS = w.MOE_MODELS | {
    "mixtral-tp2": w.Experts(8, 2, 4096, 7168),
    "deepseek-v2-lite": w.Experts(64, 6, 2048, 1408),
}


def cold_layers(fmt: str, n: int, k: int) -> list[humming.Linear]:
    first = humming.Linear.from_float(torch.randn(n, k, dtype=torch.bfloat16, device="cuda") * 0.02, fmt)
    copies = math.ceil(COLD_BYTES / first.weight.nbytes)
    return [copy.deepcopy(first) for _ in range(copies)] * math.ceil(16 / copies)


def dense_timer(fmt: str, n: int, k: int, budget_ms: float) -> Timer:
    layers = cold_layers(fmt, n, k)
    inputs = cache(lambda m: torch.randn(m, k, dtype=torch.bfloat16, device="cuda"))

    def time(m: int, plan: Plan) -> float:
        for layer in layers:
            layer.plan = plan.code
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

    default_us = cache(lambda m: alone(m, Plan()))
    # A plan can mend its neighbours by more than its own time, which the model has no way to express.
    return lambda m, plan: max(default_us(m) + block_us(m, plan.code) - block_us(m, 0), default_us(m) / 2)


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


@lru_cache(1)
def expert_layer(fmt: str, e: w.Experts) -> humming.MoE:
    shapes = (e.count, 2 * e.intermediate, e.hidden), (e.count, e.hidden, e.intermediate)
    return humming.MoE.from_float(*(torch.randn(s, dtype=torch.bfloat16, device="cuda") * 0.02 for s in shapes), fmt)


def expert_timer(fmt: str, e: w.Experts, projection: int, budget_ms: float) -> Timer:
    """Projection 1 or 2 of an expert layer, beside the planner's choice for the other. M counts routes.

    Its time is its weights' share of the layer's, plus what the plan adds to the layer. The routing is random.
    """
    layer = expert_layer(fmt, e)

    @cache
    def calls(m: int) -> list[partial]:
        x = torch.randn(m // e.top_k, e.hidden, dtype=torch.bfloat16, device="cuda")
        tops = [torch.randn(len(x), e.count, device="cuda").topk(e.top_k) for _ in range(max(2, min(16, 2048 // m)))]
        return [partial(layer, x, top.values.softmax(-1), top.indices.int()) for top in tops]

    @cache
    def layer_us(m: int, plan: Plan) -> float:
        layer.plan = plan.code
        return graph_us(calls(m), budget_ms)

    def time(m: int, plan: Plan) -> float:
        share = layer_us(m, Plan()) * (3 - projection) / 3
        forced = replace(plan, projection=projection, weight_stages=0, x_stages=0)
        return max(share + layer_us(m, forced) - layer_us(m, Plan()), share / 2)

    return time


def timers(args: argparse.Namespace) -> Iterator[tuple[str, str, Timer, int]]:
    """Each format and shape as the file spells them, their timer, and the M of one token."""
    for fmt, (index, shape) in itertools.product(args.formats, enumerate(args.shapes)):
        if e := LAYERS.get(shape):
            yield fmt, f"{2 * e.intermediate}x{e.hidden}x{e.count}", expert_timer(fmt, e, 1, args.budget), e.top_k
            yield fmt, f"{e.hidden}x{e.intermediate}x{e.count}", expert_timer(fmt, e, 2, args.budget), e.top_k
        elif args.chains:
            block = [tuple(map(int, each.split("x"))) for each in args.shapes[index // 4 * 4 :][:4]]
            yield fmt, shape, chain_timer(fmt, block, index % 4, args.budget), 1
        else:
            yield fmt, shape, dense_timer(fmt, *map(int, shape.split("x")), args.budget), 1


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
        "--shapes",
        nargs="+",
        default=[f"{n}x{k}" for n, k in w.DENSE_SHAPES],
        help="NxK, an MoE model's name, or others",
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=w.TOKENS)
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
        for fmt, shape, time, rows in timers(args):
            n, k, experts = [*map(int, shape.split("x")), 0][:3]
            torch.cuda.empty_cache()  # of the graphs' pools
            if max(args.tokens) > 128:
                sleep(0.2)  # the last shape's largest products have lowered the clock
            for m in (tokens * rows for tokens in args.tokens):
                launches = varied(legal_launches(fmt, m, n, k, experts=experts, plan=request), args.top)
                times = [time(m, launch.plan) for launch in launches]
                for launch, us in zip(launches, times, strict=True):
                    family, *numbers = astuple(launch.plan)
                    out.writerow([fmt, shape, m, family, *map(int, numbers), f"{launch.estimate_us:.2f}", f"{us:.2f}"])
                losses.append(times[0] / min(times))
                print(f"{fmt} {shape} M={m}: {times[0]:.1f} us, best {min(times):.1f} us; chosen: {launches[0].plan}")
    print(f"The planner's choice takes {geometric_mean(losses):.3f} times the best time.")


if __name__ == "__main__":
    main()
