#!/usr/bin/env python3
"""Decode tokens per second of a model's stack of layers with random int4 weights, under a CUDA graph.

Attention itself, embeddings and the head are left out.
"""

import argparse
import sys
from functools import partial

import workloads as w
from run import pool

BATCHES = (1, 32)


def tokens_per_second(name: str, model: str) -> list[float]:
    import torch
    from blocks import dense_block, expert_block
    from contenders import CONTENDERS, normal
    from timing import graph_us

    torch.manual_seed(0)
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    contender, (count, shapes), experts = CONTENDERS[name](), w.STACKS[model], w.experts_of(model)
    width, blocks = shapes[0][1], []
    for _ in range(count):
        layers = [contender.dense("int4", n, k) for n, k in shapes]
        if experts:  # the noise decides, so that every contender meets the same spread of routes
            router, noise = normal(experts.count, width, std=1e-4), normal(max(BATCHES), experts.count)
            layers.append(contender.moe("int4", experts))
        if None in layers:
            return []
        blocks.append(
            partial(expert_block, layers, router, noise, experts.top_k) if experts else partial(dense_block, layers)
        )

    def stack(x: torch.Tensor) -> torch.Tensor:
        for block in blocks:
            x = block(x)
        return x

    return [1e6 * m / graph_us([partial(stack, normal(m, width))], 100) for m in BATCHES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", default=["ours", "cublas-bf16"])
    parser.add_argument("--models", nargs="+", default=list(w.STACKS), choices=w.STACKS)
    args = parser.parse_args()
    print(f"{'tokens per second at batch':28}", *(f"{m:7}" for m in BATCHES))
    for model in args.models:
        for name in args.contenders:
            with pool(1) as worker:
                job = worker.submit(tokens_per_second, name, model)
                if error := job.exception():
                    print(f"FAILED {name} {model}: {error!r}"[:600], file=sys.stderr, flush=True)
                elif rates := job.result():
                    print(f"{model:14}{name:14}", *(f"{rate:7.0f}" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
