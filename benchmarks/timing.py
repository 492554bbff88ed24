"""One timing method for every contender."""

import itertools
import statistics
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
