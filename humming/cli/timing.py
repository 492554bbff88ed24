"""The timing method of `humming bench` and of the scoreboard, which runs this file by path: import only torch."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

COLD_BYTES = 200 << 20  # rotate through this much weight, so that none of it is found in L2


def graph_us(calls: Sequence[Callable[[], object]], budget_ms: float = 25) -> float:
    """Median time of one call, replayed back to back in a CUDA graph as an engine runs it."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for call in calls:
            call()
        stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()

        def replay_ms(times: int) -> list[float]:
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(times + 1)]
            graph.replay()  # keeps the GPU busy while the timed replays are queued
            marks[0].record()
            for mark in marks[1:]:
                graph.replay()
                mark.record()
            stream.synchronize()
            return [a.elapsed_time(b) for a, b in itertools.pairwise(marks)]

        times = max(3, min(40, int(budget_ms / replay_ms(1)[0])))
        return statistics.median(replay_ms(times)) * 1e3 / len(calls)


def cpu_us(call: Callable[[], object], budget_ms: float = 100) -> float:
    """Median time of one call on the CPU, with warm caches."""

    def once_ms() -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e3

    times = max(3, min(40, int(budget_ms / once_ms())))
    return statistics.median(once_ms() for _ in range(times)) * 1e3
