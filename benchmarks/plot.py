#!/usr/bin/env python3
"""Draw the manual's plots from stored timings. Needs no GPU."""

import argparse
import io
import math
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import workloads as w
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from PIL import Image
from report import REFERENCE, Cell, Times, compare, read_times, score

from humming import QuantConfig

HERE = Path(__file__).resolve().parent
DENSE = [f"{n}x{k}" for n, k in w.DENSE_SHAPES]
LINES = {  # a contender's label, colour and marker
    "ours": ("Humming", "#d55e00", "o"),
    "ours-fast": ("Humming, fast accumulation", "#e69f00", "o"),
    "humming-jit": ("humming-kernels", "#0072b2", "s"),
    "marlin": ("Marlin", "#009e73", "^"),
    "machete": ("Machete", "#cc79a7", "v"),
    "cutlass": ("CUTLASS", "#555555", "D"),
    "deepgemm": ("DeepGEMM", "#56b4e9", "P"),
    "triton": ("Triton", "#7f3c8d", "*"),
    "cublas-fp8": ("torch FP8", "#b8a000", "X"),
}


def format_name(fmt: str) -> str:
    return str(QuantConfig(**w.FORMATS[fmt]))


def draw_lines(axes: Axes, title: str, lines: dict[str, list[float]]) -> None:
    for name, values in lines.items():
        (label, colour, marker), ours = LINES[name], name == "ours"
        style = {"linewidth": 2.5 if ours else 1.2, "markersize": 5 if ours else 4, "zorder": 3 if ours else 2}
        axes.plot(values, label=label, color=colour, marker=marker, **style)
    axes.set_xticks(range(len(w.TOKENS)), w.TOKENS)
    axes.tick_params(labelsize=8.5)
    axes.set_title(title, fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize=9)


def plot_dense(times: Times, gpu: str) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(f"The four linear layers of Llama 3.1 8B on an {gpu}; higher is faster")
    titles = {"int4": "int4 weights, groups of 128", "nvfp4": "NVFP4 weights", "fp8": "FP8 weights and activations"}
    panels = figure.subplots(1, len(titles), sharey=True)
    for axes, (fmt, title) in zip(panels, titles.items(), strict=True):
        lines = {
            name: [
                geometric_mean(times[REFERENCE, "int4", shape, m] / times[name, fmt, shape, m] for shape in DENSE)
                for m in w.TOKENS
            ]
            for name in LINES
            if (name, fmt, DENSE[0], 1) in times
        }
        axes.axhline(1, color="black", linestyle="--", linewidth=0.8)
        draw_lines(axes, title, lines)
        axes.set_xlabel("tokens (M)")
    panels[0].set(ylabel="speed-up over bfloat16 cuBLAS", ylim=(0, None))
    return figure


def plot_experts(times: Times, gpu: str) -> Figure:
    cases = [(model, fmt) for model, fmt in w.MOE_CASES if ("ours", fmt, model, 1) in times]
    rows = math.ceil(len(cases) / 3)
    figure = Figure(figsize=(10, 3 * rows), layout="constrained")
    figure.suptitle(f"A whole mixture-of-experts layer on an {gpu}; higher is faster")
    figure.supxlabel("tokens (M)", fontsize=10)
    figure.supylabel("% of the speed that memory and tensor cores allow", fontsize=10)
    for index, (model, fmt) in enumerate(cases):
        axes = figure.add_subplot(rows, 3, index + 1)
        lines = {
            name: [100 * w.floor_us(gpu, fmt, model, m) / times[name, fmt, model, m] for m in w.TOKENS]
            for name in LINES
            if (name, fmt, model, 1) in times
        }
        draw_lines(axes, f"{model}, {format_name(fmt)}", lines)
        axes.set_ylim(0, 100)
    return figure


def draw_cells(axes: Axes, title: str, cells: list[Cell], name_shapes: bool = False) -> None:
    speedups = {(c.shape, c.fmt, c.tokens): c.speedup for c in cells}
    rows = sorted(dict.fromkeys((c.shape, c.fmt) for c in cells), key=lambda row: row[0])
    table = np.array([[speedups.get((*row, m), np.nan) for m in w.TOKENS] for row in rows])
    axes.imshow(table, cmap="RdBu", norm=LogNorm(0.5, 2), aspect="auto")
    for (row, column), value in np.ndenumerate(table):
        style = {"color": "black" if 0.65 < value < 1.5 else "white", "weight": "bold" if value < 0.995 else "normal"}
        axes.text(column, row, f"{value:.2f}", ha="center", va="center", fontsize=8, **style)
    axes.set_xticks(range(len(w.TOKENS)), w.TOKENS)
    axes.set_yticks(range(len(rows)), [f"{shape}\n" * name_shapes + format_name(fmt) for shape, fmt in rows])
    axes.tick_params(length=0, labelsize=8)
    axes.set_title(title, fontsize=11)
    axes.spines[:].set_visible(False)


def plot_cells(cells: list[Cell], gpu: str) -> Figure:
    figure = Figure(figsize=(10, 11), layout="constrained")
    figure.suptitle(f"Speed-up over the fastest peer of each cell on an {gpu}; red and bold is a loss")
    figure.supxlabel("tokens (M)", fontsize=10)
    mosaic = [DENSE[:2], DENSE[2:], ["moe", "block"], ["moe", "."]]
    panels = figure.subplot_mosaic(mosaic, height_ratios=[1, 1, 0.2, 1.1])
    dense = [c for c in cells if c.group in ("dense-a16", "dense-a8")]
    for shape in DENSE:
        draw_cells(panels[shape], f"Dense, N x K = {shape}", [c for c in dense if c.shape == shape])
    draw_cells(panels["moe"], "Mixture of experts", [c for c in cells if c.group == "moe"], name_shapes=True)
    draw_cells(panels["block"], "A decoder block", [c for c in cells if c.group == "block"])
    return figure


def save(figure: Figure, path: Path) -> None:
    """With a palette, to keep the file small."""
    figure.savefig(drawn := io.BytesIO(), format="png", dpi=130)
    image = Image.open(drawn).convert("RGB").quantize(256, dither=Image.Dither.NONE)
    image.save(path, optimize=True)
    print(f"{path}: {path.stat().st_size // 1024} KiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", nargs="?", type=Path, default=HERE / "results/h200.csv", help="a whole run")
    parser.add_argument("--out", type=Path, default=HERE.parent / "docs/images")
    args = parser.parse_args()
    gpu, times = read_times([args.timings])
    args.out.mkdir(parents=True, exist_ok=True)
    save(plot_dense(times, gpu), args.out / "dense.png")
    save(plot_experts(times, gpu), args.out / "experts.png")
    save(plot_cells(score(compare(gpu, times, "ours"), compare(gpu, times, "ours-fast")), gpu), args.out / "cells.png")


if __name__ == "__main__":
    main()
