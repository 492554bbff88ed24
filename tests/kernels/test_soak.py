"""100,000 calls of mixed sizes on four streams, eager and in graphs."""

import os
import random
from functools import partial
from pathlib import Path

import torch

from tests.support.moe_reference import assert_estimate, expected_moe, random_moe, random_routing
from tests.support.reference import assert_output, has_fp8, random_layer

STREAMS, CALLS = 4, 100_000


def checked_calls(device):
    """Each call with the bits of its first result, which are correct."""
    calls = []
    for name in ("int4-g128", "nvfp4", "int8-aint8", "fp8-block-afp8-ag128" if has_fp8(device) else "fp8-block"):
        layer, weight = random_layer(name, 1024, 2048, torch.float16, device, bias=True)
        moe = random_moe(name, 8, 512, 256, torch.float16, device)
        for m in (1, 7, 33, 200, 1100):
            x = torch.randn(m, 2048, device=device).half()
            assert_output(y := layer(x), layer, x, weight)
            calls.append((partial(layer, x), y))
        for m in (1, 16, 300):
            inputs = moe.inputs(m), *random_routing(m, 8, 2, device)
            assert_estimate(y := moe.module(*inputs), expected_moe(moe, *inputs))
            calls.append((partial(moe.module, *inputs), y))
    return calls


class Worker:
    """A stream that makes all the calls in an order of its own, and a graph that makes them in another."""

    def __init__(self, calls, seed, device):
        self.calls, graphed = (random.Random(2 * seed + each).sample(calls, len(calls)) for each in (0, 1))
        self.stream = torch.cuda.Stream()
        self.graph = torch.cuda.CUDAGraph()
        self.matches = torch.zeros((), dtype=torch.int64, device=device)
        with torch.cuda.graph(self.graph):
            self.run(graphed)

    def run(self, calls):
        """Compares at the end, so that kernels follow each other as closely as they can."""
        results = [(call(), first) for call, first in calls]
        self.matches += torch.stack([(y == first).all() for y, first in results]).sum()

    def queue(self):
        with torch.cuda.stream(self.stream):
            self.graph.replay()
            self.run(self.calls)


def host_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_results_and_memory_stay_the_same(gpu, record_property):
    calls = checked_calls(gpu)
    workers = [Worker(calls, seed, gpu) for seed in range(STREAMS)]

    def run(total):
        """Returns the calls made. A stream starts behind a delay, so that all of them have work at once."""
        rounds = -(-total // (2 * STREAMS * len(calls)))
        for _ in range(rounds):
            torch.cuda.synchronize()
            torch.cuda._sleep(4_000_000)
            for worker in workers:
                worker.stream.wait_stream(torch.cuda.current_stream())
            for worker in workers:
                worker.queue()
        torch.cuda.synchronize()
        return rounds * 2 * STREAMS * len(calls)

    warming = run(CALLS // 20)
    made = 0
    host_growth = []
    allocated = torch.cuda.memory_allocated()
    reserved = torch.cuda.memory_reserved()
    for _ in range(4):
        before = host_bytes()
        part = run(CALLS // 4)
        host_growth.append((host_bytes() - before) / part)
        made += part
    assert torch.cuda.memory_allocated() <= allocated and torch.cuda.memory_reserved() <= reserved
    assert sum(worker.matches.item() for worker in workers) == warming + made
    assert min(host_growth) < 16  # bytes a call. A leak shows in every part, and the smallest block has 32.
    record_property("calls of the soak test", made)
