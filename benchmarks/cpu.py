"""Times the CPU back end against torch's float32 matmul of the same shape: python benchmarks/cpu.py

The two take turns on normally distributed inputs, and each is credited with its fastest run. Caches are warm.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch

import humming


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["int4-g128"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256])
    parser.add_argument("-n", type=int, default=4096)
    parser.add_argument("-k", type=int, default=4096)
    parser.add_argument("--runs", type=int, default=20)
    args = parser.parse_args()

    torch.manual_seed(0)
    weight = torch.randn(args.n, args.k)
    capability, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    print(f"N = {args.n}, K = {args.k}, {capability}, {threads} threads, torch {torch.__version__}")
    print(f"{'format':<16}{'M':>6}{'humming ms':>12}{'float32 ms':>12}{'ratio':>8}")
    for name in args.formats:
        layer = humming.Linear.from_float(weight.bfloat16(), humming.QuantConfig.parse(name))
        for m in args.tokens:
            x = torch.randn(m, args.k)
            calls = partial(layer, x.bfloat16()), partial(torch.matmul, x, weight.T)
            runs = [[seconds(call) for call in calls] for _ in range(args.runs)]
            ours, theirs = map(min, zip(*runs, strict=True))
            print(f"{name:<16}{m:>6}{ours * 1e3:>12.2f}{theirs * 1e3:>12.2f}{ours / theirs:>8.2f}")


if __name__ == "__main__":
    main()
