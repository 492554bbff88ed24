#!/usr/bin/env python3
"""The error of exact and of fast accumulation against float64, as a Markdown table.

The reference multiplies the quantized activations by the dequantized weight, so the errors are the kernel's alone. They
include rounding the output, whose rms error has a column. So has that of quantizing the activations, for comparison.
A negative mean error says that the results are too close to zero.
"""

import argparse
import itertools

import torch
import workloads as w
from torch import Tensor

import humming

MEANS = (0, 1)  # of inputs and weights, in standard deviations


def rms_error(got: Tensor, want: Tensor) -> float:
    return ((got.double() - want).norm() / want.norm()).item()


def mean_error(got: Tensor, want: Tensor) -> float:
    return (((got.double() - want) * want.sign()).sum() / want.abs().sum()).item()


def errors(fmt: str, m: int, n: int, k: int, mean: float, dtype: torch.dtype) -> list[str]:
    x = (torch.randn(m, k) + mean).to(dtype)
    weight = ((torch.randn(n, k) + mean) * 0.02).to(dtype)
    layer = humming.Linear.from_float(weight, humming.QuantConfig(**w.FORMATS[fmt]))
    codes, scale = layer.quantize_input(x)
    dequantized = layer.dequantize().double().t()
    want = (codes.float().double() * scale.reshape(-1, 1)) @ dequantized
    columns = []
    for fast in (False, True):
        layer.fast_accumulation = fast
        got = layer(x)
        columns += [f"{rms_error(got, want):.3%}", f"{mean_error(got, want):+.3%}"]
    return [*columns, f"{rms_error(want.to(dtype), want):.3%}", f"{rms_error(want, x.double() @ dequantized):.3%}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", default=w.FAST_SCORED, choices=w.FAST_FORMATS)
    parser.add_argument("--k", nargs="+", type=int, default=[4096, 14336])
    parser.add_argument("--n", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16"])
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_default_device(args.device)
    print("| Format | K | Mean of operands | Exact: rms | mean | Fast: rms | mean | Output rounding | Activations |")
    print("|---" * 9 + "|")
    for fmt, k, mean in itertools.product(args.formats, args.k, MEANS):
        columns = errors(fmt, args.tokens, args.n, k, mean, getattr(torch, args.dtype))
        name = humming.QuantConfig(**w.FORMATS[fmt])
        print(f"| `{name}` | {k} | {mean} σ |", " | ".join(columns), "|", flush=True)


if __name__ == "__main__":
    main()
