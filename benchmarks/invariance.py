#!/usr/bin/env python3
"""Time in batch-invariant mode over time in the default mode, on the scoreboard's int4, fp8 and MoE cases."""

import copy
import math
from collections import defaultdict
from functools import partial
from statistics import geometric_mean

import torch
import workloads as w
from contenders import Ours, normal
from report import BANDS
from timing import COLD_BYTES, graph_us

ROUTINGS = 8
BUDGET_MS = 10


def ratio(layers: list, calls: list[partial]) -> float:
    """Each mode is timed twice, in the order ABBA, so that a drifting clock favours neither."""
    times = {False: 0.0, True: 0.0}
    for invariant in (False, True, True, False):
        for layer in layers:
            layer.batch_invariant = invariant
        times[invariant] += graph_us(calls, BUDGET_MS)
    return times[True] / times[False]


def dense_ratios(fmt: str, n: int, k: int) -> list[float]:
    first = Ours().dense(fmt, n, k)
    layers = [first, *(copy.deepcopy(first) for _ in range(math.ceil(COLD_BYTES / w.weight_bytes(fmt, n, k)) - 1))]
    turns = layers * math.ceil(16 / len(layers))
    return [ratio(layers, [partial(layer, x) for layer in turns]) for x in (normal(m, k) for m in w.TOKENS)]


def moe_ratios(fmt: str, e: w.Experts) -> list[float]:
    layer, ratios = Ours().moe(fmt, e), []
    for m in w.TOKENS:
        x, tops = normal(m, e.hidden), [torch.randn(m, e.count).topk(e.top_k) for _ in range(ROUTINGS)]
        ratios.append(ratio([layer], [partial(layer, x, top.values.softmax(-1), top.indices.int()) for top in tops]))
    return ratios


def main() -> None:
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    cases = [
        (fmt, fmt, f"{n}x{k}", partial(dense_ratios, fmt, n, k)) for fmt in ("int4", "fp8") for n, k in w.DENSE_SHAPES
    ]
    cases += [("moe", fmt, model, partial(moe_ratios, fmt, w.MOE_MODELS[model])) for model, fmt in w.MOE_CASES]
    groups = defaultdict(list)
    print(torch.cuda.get_device_name())
    print(f"{'invariant / default at':27}", *(f"{m:5}" for m in w.TOKENS))
    for group, fmt, shape, measure in cases:
        ratios = measure()
        print(f"{fmt:11}{shape:16}", *(f"{each:5.2f}" for each in ratios), flush=True)
        groups[group] += zip(w.TOKENS, ratios, strict=True)
        torch.cuda.empty_cache()
    print(f"\n{'geometric mean (worst)':23}", *(f"{band:>12}" for band in BANDS))
    for group, cells in groups.items():
        bands = [[each for m, each in cells if m in tokens] for tokens in BANDS.values()]
        print(f"{group:23}", *(f"{geometric_mean(band):5.2f} ({max(band):.2f})" for band in bands))


if __name__ == "__main__":
    main()
