#!/usr/bin/env python3
"""Fit the constants of the planner's cost model to the timings of sweep.py. Needs scipy, and no GPU."""

import argparse
import csv
import gzip
import re
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

from humming import _planner
from humming.planner import GPUS, Plan, format_code

HEADER = Path(__file__).parents[2] / "csrc/planner/cost.h"
CONSTANT = re.compile(r"(?<=  float )(\w+) = ([\d.e-]+);")


def read_case(row: dict[str, str]) -> tuple[int, ...]:
    n, k, experts = [*map(int, row["shape"].split("x")), 0][:3]
    plan = Plan(family=row["family"], **{field.name: int(row.get(field.name, 0)) for field in fields(Plan)[1:]})
    plan = replace(plan, weight_stages=0, x_stages=0)  # These follow from the rest, as far as shared memory allows.
    return format_code(row["format"], torch.bfloat16, n, k), int(row["m"]), n, k, experts, plan.code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("h200*.csv.gz")))
    parser.add_argument("--gpu", default="H200", choices=GPUS)
    parser.add_argument("--only", default="", help="fit just the constants whose names match this regular expression")
    parser.add_argument("--steps", type=int, default=4000, help="of the random search")
    parser.add_argument("--write", action="store_true", help="put the result into csrc/planner/cost.h")
    args = parser.parse_args()

    # Plans are ranked only against those of the same file, since a layer takes another time in a chain than alone.
    timings = sorted(
        ((file, int(row["fast_accumulation"])), read_case(row), float(row["us"]))
        for file, path in enumerate(args.timings)
        for row in csv.DictReader(gzip.decompress(path.read_bytes()).decode().splitlines())
    )
    _, cases, us = zip(*timings, strict=True)
    cells = [(*source, *case[:-1]) for source, case, _ in timings]
    _, firsts, cell_of = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    names, values = zip(*CONSTANT.findall(HEADER.read_text()), strict=True)
    start, measured = np.log([float(value) for value in values]), np.log(us)

    def above_least(times: np.ndarray) -> np.ndarray:
        return times - np.minimum.reduceat(times, firsts)[cell_of]

    def cell_means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values * weights, firsts) / np.add.reduceat(weights, firsts)

    def estimated(constants: np.ndarray) -> np.ndarray:
        return np.log(_planner.estimates(cases, GPUS[args.gpu], np.exp(constants).tolist()))

    lost = above_least(measured)

    def residuals(constants: np.ndarray) -> np.ndarray:
        """Mostly the ranking within each cell, and there mostly the time lost to the plans that are rated best."""
        times, weights = estimated(constants), 0.25 + np.exp(-8 * lost)
        offsets = cell_means(times - measured, weights)
        ranking = weights * (times - measured - offsets[cell_of])
        choices = 10 * cell_means(lost, np.exp(-200 * above_least(times)))
        return np.concatenate([0.2 * (constants - start), offsets, ranking, choices])

    def loss(constants: np.ndarray) -> str:
        losses, files = cell_means(lost, 1.0 * (above_least(estimated(constants)) == 0)), np.array(cells)[firsts, 0]
        return ", ".join(f"{np.exp(losses[files == file].mean()):.3f}" for file in range(len(args.timings)))

    free = np.eye(len(names))[[bool(re.search(args.only, name)) for name in names]]
    shift = least_squares(
        lambda z: residuals(start + (z - 1) @ free), np.ones(len(free)), diff_step=0.01, loss="soft_l1"
    ).x
    fitted = start + (shift - 1) @ free

    # Choices flip in steps, so that gradients miss much. Random steps go on from there.
    random, least = np.random.default_rng(0), np.square(residuals(fitted)).sum()
    for _ in range(args.steps):
        trial = fitted + random.normal(0, 0.1, len(free)) * (random.random(len(free)) < 0.08) @ free
        if (cost := np.square(residuals(trial)).sum()) < least:
            fitted, least = trial, cost
    print(f"The planner's choice over the best time, in each file: {loss(start)} before, {loss(fitted)} after.")
    result = {name: f"{float(f'{value:.3g}'):g}" for name, value in zip(names, np.exp(fitted), strict=True)}
    print(result)
    if args.write:
        HEADER.write_text(CONSTANT.sub(lambda match: f"{match[1]} = {result[match[1]]};", HEADER.read_text()))


if __name__ == "__main__":
    main()
