#!/usr/bin/env python3
"""Look for batch sizes that take longer than a larger one, on the layers of many models."""

import argparse

import workloads as w
from planner.sweep import dense_timer

from humming.planner import Plan

EDGES = [8, 16, 32, 64, 128, 256]  # of tiles
TOKENS = sorted([1, 2, 4, *EDGES, *(edge + 1 for edge in EDGES), 24, 48, 96, 160, 192, 320, 384, 512, 640, 768, 1024])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["int4-g128", "fp8-block-afp8-ag128"])
    parser.add_argument("--limit", type=float, default=1.1, help="the ratio of times that counts as a cliff")
    parser.add_argument("--budget", type=float, default=5, help="milliseconds of replays for each size")
    args = parser.parse_args()
    ratios = []
    for fmt in args.formats:
        for n, k in w.DENSE_SHAPES + w.OTHER_SHAPES:
            time = dense_timer(fmt, n, k, args.budget)
            times = [time(m, Plan()) for m in TOKENS]
            for i, m in enumerate(TOKENS[:-1]):
                us, larger = min(zip(times[i + 1 :], TOKENS[i + 1 :], strict=True))
                ratios.append(times[i] / us)
                if ratios[-1] > args.limit:
                    print(f"{fmt} {n}x{k}: M={m} takes {times[i]:.1f} us, but M={larger} {us:.1f} us", flush=True)
    cliffs = sum(ratio > args.limit for ratio in ratios)
    print(f"{cliffs} of {len(ratios)} sizes are cliffs; the worst takes {max(ratios):.2f} times a larger one's time.")


if __name__ == "__main__":
    main()
