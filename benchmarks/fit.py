#!/usr/bin/env python3
"""Fit the constants of the planner's cost model to the timings of sweep.py. Needs scipy, and no GPU."""

import argparse
import csv
import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

from humming import _planner
from humming.planner import GPUS, Plan, format_code

HEADER = Path(__file__).parents[1] / "csrc/gemm/cost.h"
CONSTANT = re.compile(r"(?<=  float )(\w+) = ([\d.e-]+);")


def read_case(row: dict[str, str]) -> tuple[int, ...]:
    n, k, experts = [*map(int, row["shape"].split("x")), 0][:3]
    plan = Plan(family=row["family"], **{field.name: int(row[field.name]) for field in fields(Plan)[1:-1]})
    return format_code(row["format"], torch.bfloat16, n, k), int(row["m"]), n, k, experts, plan.code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", nargs="+", type=Path)
    parser.add_argument("--gpu", default="H200", choices=GPUS)
    parser.add_argument("--only", default="", help="fit just the constants whose names match this regular expression")
    parser.add_argument("--steps", type=int, default=4000, help="of the random search")
    parser.add_argument("--write", action="store_true", help="put the result into csrc/gemm/cost.h")
    args = parser.parse_args()

    rows = [row for path in args.timings for row in csv.DictReader(path.read_text().splitlines())]
    cases, measured = [read_case(row) for row in rows], np.log([float(row["us"]) for row in rows])
    by_product: dict[tuple[int, ...], list[int]] = {}
    for index, case in enumerate(cases):
        by_product.setdefault(case[:-1], []).append(index)
    cells = [np.array(indices) for indices in by_product.values()]
    names, values = zip(*CONSTANT.findall(HEADER.read_text()), strict=True)
    start = np.log([float(value) for value in values])

    def estimated(constants: np.ndarray) -> np.ndarray:
        return np.log(_planner.estimates(cases, GPUS[args.gpu], np.exp(constants).tolist()))

    def residuals(constants: np.ndarray) -> np.ndarray:
        """Mostly the ranking within each cell, and there mostly the time lost to the plans that are rated best."""
        times, parts = estimated(constants), [0.06 * (constants - start)]
        errors = times - measured
        for cell in cells:
            lost, rating = measured[cell] - measured[cell].min(), times[cell]
            weights, chances = 0.25 + np.exp(-8 * lost), np.exp(-200 * (rating - rating.min()))
            offset = np.average(errors[cell], weights=weights)
            parts += [weights * (errors[cell] - offset), np.array([offset, 16 * chances @ lost / chances.sum()])]
        return np.concatenate(parts)

    def loss(constants: np.ndarray) -> float:
        times = estimated(constants)
        return np.exp(np.mean([measured[cell[times[cell].argmin()]] - measured[cell].min() for cell in cells]))

    free = np.eye(len(names))[[bool(re.search(args.only, name)) for name in names]]
    shift = least_squares(
        lambda z: residuals(start + (z - 1) @ free), np.ones(len(free)), diff_step=0.01, loss="soft_l1"
    ).x
    fitted = start + (shift - 1) @ free

    # Choices flip in steps, so that gradients miss much. Random steps go on from there.
    random, least = np.random.default_rng(0), np.log1p(residuals(fitted) ** 2).sum()
    for _ in range(args.steps):
        trial = fitted + random.normal(0, 0.2, len(free)) * (random.random(len(free)) < 0.08) @ free
        if (cost := np.log1p(residuals(trial) ** 2).sum()) < least:
            fitted, least = trial, cost
    print(f"The planner's choice over the best time: {loss(start):.3f} before, {loss(fitted):.3f} after.")
    result = {name: f"{float(f'{value:.3g}'):g}" for name, value in zip(names, np.exp(fitted), strict=True)}
    print(result)
    if args.write:
        HEADER.write_text(CONSTANT.sub(lambda match: f"{match[1]} = {result[match[1]]};", HEADER.read_text()))


if __name__ == "__main__":
    main()
