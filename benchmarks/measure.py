"""Builds, checks and times one contender's cases, in a process of run.py."""

import math
import sys
from collections.abc import Iterator
from functools import partial
from time import sleep

import torch
import workloads as w
from blocks import build_fused_block, dense_block, expected_fused_block, fused_block, products, vllm_block
from contenders import Contender, normal
from timing import COLD_BYTES, graph_us

ROUTINGS = 16
Calls = dict[int, list[partial]]  # by the number of tokens


def router_logits(m: int, e: w.Experts, skewed: bool) -> torch.Tensor:
    logits = torch.randn(m, e.count)
    if skewed:  # each token keeps the best of a popular quarter in three quarters of its slots
        popular, others = torch.randperm(e.count).tensor_split([e.count // 4])
        for experts, slots in ((popular, e.top_k * 3 // 4), (others, e.top_k // 4)):
            logits.scatter_add_(1, experts[logits[:, experts].topk(slots).indices], torch.full((m, slots), 32.0))
    return logits


def build_chain(contender: Contender, fmt: str, shape: str) -> partial | None:
    if shape == w.FUSED_BLOCK:
        return build_fused_block(contender, fmt)
    layers = [contender.dense(fmt, n, k) for n, k in w.DENSE_SHAPES]
    return partial(dense_block if shape == w.BLOCK else products, layers) if layers[0] else None


def build_calls(contender: Contender, fmt: str, shape: str) -> Iterator[tuple[int, list[partial]]]:
    """For each number of tokens, the calls of one graph. There are none if the contender lacks the format."""
    if (e := w.experts_of(shape)) and shape == w.ROUTED:
        # Each call has its own router, as each layer of a model has, so that its weight is not in the cache.
        layers = contender.routed_moe(fmt, e, [normal(e.count, e.hidden, std=0.02) for _ in range(ROUTINGS)])
        for m in w.TOKENS if layers else []:
            x = normal(m, e.hidden)
            yield m, [partial(layer, x) for layer in layers]
    elif e:
        layer = contender.moe(fmt, e)
        for m in w.TOKENS if layer else []:
            tops = [router_logits(m, e, shape == w.SKEWED).topk(e.top_k) for _ in range(ROUTINGS)]
            x = normal(m, e.hidden)
            yield m, [partial(layer, x, t.values.softmax(-1), t.indices.int()) for t in tops]
    elif shape in w.CHAINS:
        blocks = [build_chain(contender, fmt, shape) for _ in range(3)]
        for m in w.TOKENS if blocks[0] else []:
            x = normal(m, w.DENSE_SHAPES[0][1])
            yield m, [partial(block.func, *block.args, x) for block in blocks]
    else:
        n, k = map(int, shape.split("x"))
        if first := contender.dense(fmt, n, k):
            copies = math.ceil(COLD_BYTES / w.weight_bytes(fmt, n, k))
            layers = [first, *(contender.another(first, fmt, n, k) for _ in range(copies - 1))]
            layers *= math.ceil(16 / copies)
            for m in w.TOKENS:
                x = normal(m, k)
                yield m, [partial(layer, x) for layer in layers]


def check(contender: Contender, fmt: str, call: partial) -> None:
    got = call().float()
    if not got.isfinite().all():
        raise ValueError(f"the result at {len(got)} tokens is not finite")
    if call.func in (dense_block, products, vllm_block):
        return
    if call.func is fused_block:  # Its reference quantizes no activations, whatever the contender's does.
        want, limit = expected_fused_block(*call.args), Contender().tolerance(fmt, got.shape[1])
    else:
        want, limit = contender.expected(call.func, *call.args), contender.tolerance(fmt, call.args[0].shape[1])
    if want is not None and not (error := ((got - want).norm(dim=1) / want.norm(dim=1)).max().item()) < limit:
        raise ValueError(f"wrong result at {len(got)} tokens: relative error {error:.4f}, limit {limit:.4f}")


class Stopwatch:
    def __init__(self, name: str, contender: Contender) -> None:
        self.name, self.contender = name, contender
        self.prepared: dict[w.Case, Calls] = {}

    def prepare(self, fmt: str, shape: str) -> None:
        """Builds a case and calls it, so that a peer compiles it. If this fails, `time` starts again and says why."""
        calls_by_tokens = dict(build_calls(self.contender, fmt, shape))
        for calls in calls_by_tokens.values():
            calls[0]()
        self.prepared[fmt, shape] = calls_by_tokens
        torch.cuda.synchronize()

    def rows(self, fmt: str, shape: str) -> Iterator[tuple]:
        prepared = self.prepared.pop((fmt, shape), {})
        for m, calls in prepared.items() or build_calls(self.contender, fmt, shape):
            check(self.contender, fmt, calls[0])
            yield torch.cuda.get_device_name(), self.name, fmt, shape, m, round(graph_us(calls), 2)

    def time(self, fmt: str, shape: str) -> list[tuple]:
        """The rows of a case, up to its first failure."""
        rows = []
        try:
            for row in self.rows(fmt, shape):
                rows.append(row)
        except Exception as error:
            print(f"FAILED {self.name} {fmt} {shape}: {error!r}"[:400], file=sys.stderr, flush=True)
        torch.cuda.synchronize()  # after a kernel's fault this raises, and run.py starts a new process
        torch.cuda.empty_cache()
        sleep(0.3)  # The largest products have lowered the clock, which would slow the next case's first cells.
        return rows
