"""What the kernels may use of a GPU. That is less than it has if it runs an older architecture's code."""

from functools import cache
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    """What the planner knows about a GPU: the architecture of the code that it runs, its SMs, and their memory."""

    arch: int
    sm_count: int
    shared_kib: int


# For each GPU whose block-scaled kernels have been checked: why it does not use them, or None if it does.
block_scaled_obstacles: dict[int, str | None] = {}


def gpu_index(device: torch.device | str = "cuda") -> int:
    index = torch.device(device).index
    return torch.cuda.current_device() if index is None else index


def gpu_profile(device: torch.device | str = "cuda") -> Gpu:
    """Raises if the library has kernels, but none for this GPU."""
    return _profile(gpu_index(device))


@cache
def _profile(index: int) -> Gpu:
    found = torch.cuda.get_device_properties(index)
    running = Gpu(*torch.ops.humming._gpu_profile(index))
    if running.arch:
        return running
    arch = 10 * found.major + found.minor  # a build for the CPU alone can still say what a full one would do
    arch = arch if arch in (75, 89) else 10 * found.major
    return Gpu(arch, found.multi_processor_count, found.shared_memory_per_multiprocessor // 1024)
