"""The random choices of the fuzz tests, and the buffers of NaN that their tensors lie in."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache, partial

import torch

from humming import QuantConfig
from humming.planner import Plan, built_kernels, legal_launches
from tests.kernels.test_plans import BYTE_FORMATS, FAST, FORMATS
from tests.support.reference import (
    INPUT_DTYPES,
    bfloat16_if_any,
    choose_config,
    missing_type,
)

GUARD = 256  # elements before and after a tensor
MOST_SMALL_BYTES = 2**20  # torch serves allocations up to this size from a pool of their own


@cache
def own_stream():
    return torch.cuda.Stream(priority=-1)  # streams come from pools, and no other test uses this one


def free_blocks(stream):
    """The sizes of allocations that together take all the memory that torch has cached for a stream, largest first."""
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        for block in segment["blocks"] if segment["stream"] == stream.cuda_stream else []:
            if block["state"] == "inactive":
                most = MOST_SMALL_BYTES if segment["segment_type"] == "small" else block["size"]
                sizes += [min(most, left) for left in range(block["size"], 0, -most)]
    return sorted(sizes, reverse=True)


def with_poisoned_scratch(call, device):
    """torch keeps memory apart by stream. All that is free in this one gets bytes of 255, which are NaN in any type."""
    if device == "cpu":
        return call()
    poisoned = partial(torch.full, fill_value=255, dtype=torch.uint8, device=device)
    own_stream().wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(own_stream()):
            blocks = [poisoned((size,)) for size in [MOST_SMALL_BYTES] * 6 + [2**27]]
            # What lives on, such as cuBLAS's workspace, leaves gaps. torch would hand those out first.
            blocks += [poisoned((size,)) for size in free_blocks(own_stream())]
            del blocks
            return call()
    finally:
        torch.cuda.current_stream().wait_stream(own_stream())


class Guarded:
    """A matrix with random strides, in a buffer whose bits are all ones."""

    def __init__(self, rng, rows, columns, dtype, device):
        aligned = -(-columns // 16) * 16 + 16 * rng.randrange(3)
        offset, strides = rng.choice(
            [
                *[(0, (columns, 1))] * 3,
                *[(0, (aligned, 1))] * 3,
                (rng.randrange(16), (columns + rng.randrange(9), 1)),
                (1, (aligned, 1)),
                (0, (1, rows + rng.randrange(3))),
                (0, (2 * columns, 2)),
            ]
        )
        size = 2 * GUARD + offset + rows * strides[0] + columns * strides[1]
        self.buffer = torch.full((size,), -1, dtype=torch.int8 if dtype.itemsize == 1 else torch.int16, device=device)
        self.bits = self.buffer.as_strided((rows, columns), strides, GUARD + offset)
        self.tensor = self.bits.view(dtype)

    def assert_nothing_written_but(self, rows):
        self.bits[rows] = -1
        assert (self.buffer == -1).all(), "wrote outside the output"


class Draw(random.Random):
    """The choices of one seed. `story` has those that a failure should show."""

    def begin(self, device):
        self.device = device
        self.story = {}
        self.counts = Counter()
        self.dtype = self.choice([torch.float16, bfloat16_if_any(device)])
        self.layer_seed = self.randrange(2**16)
        torch.manual_seed(self.layer_seed)
        return self

    def chance(self, probability):
        return self.random() < probability

    def size(self, most):
        """Of any order of magnitude, and often at the edge of a tile. The CPU gets small ones."""
        most = most if self.device == "cuda" else min(most, 300)
        size = round(most ** self.random() if self.chance(0.5) else 1 + (most - 1) * self.random() ** 2)
        unit = self.choice([1, 1, 8, 64, 128])
        return max(1, -(-size // unit) * unit + self.choice([0, 0, 0, 0, 1, -1]))

    def columns(self, most, config):
        k = self.size(most)
        return k + -k % (config.hadamard_block_size or 1)

    def config(self):
        while True:
            if self.chance(0.5):
                config = QuantConfig.parse(self.choice(FORMATS[:8] + BYTE_FORMATS if self.chance(0.6) else FORMATS))
            else:
                config = choose_config(self.choice, [None] * 3 + list(INPUT_DTYPES), [None] * 9 + [2, 16, 128])
            if not missing_type(self.dtype, self.device, config):
                return config

    def act_order(self, *configs):
        has_input_groups = any(each.activation_group_size or each.fp4_activation for each in configs)
        return self.chance(0.15) and all(each.group_size for each in configs) and not has_input_groups

    def plan(self, config, m, n, k, experts=0):
        """Mostly a legal plan, with every kernel as likely as any other; else the planner's own choice."""
        if self.chance(0.15):
            return Plan(batch_invariant=self.chance(0.5) and config.activation_scale_type != "tensor")
        cuts = {"k_groups": self.choice([1, 1, 1, 2, 3, 4]), "split": self.choice([1, 1, 1, 1, 2, 3, 4, 5, 7, 8])}
        stages = self.choice([0, 0, 2, 3])
        requests = [Plan(residency=self.choice([1, 1, 2, 3]), weight_stages=stages, x_stages=stages, **cuts)]
        gpu = None if self.device == "cuda" else "H200"
        for request in requests * (not experts) + [Plan(k_groups=1, split=1, residency=0 if experts else 1)]:
            found = legal_launches(config, max(m, 1), n, k, dtype=self.dtype, gpu=gpu, experts=experts, plan=request)
            if found:
                break
        kernel = self.choice(sorted({launch.kernel for launch in found}))
        plan = self.choice([launch.plan for launch in found if launch.kernel == kernel])
        return replace(plan, weight_stages=request.weight_stages, x_stages=request.x_stages)

    def fast_plan(self, config, m, n, k):
        """A legal plan under fast accumulation, with a kernel of that mode if the GPU has one for this product."""
        gpu = None if self.device == "cuda" else "H200"
        found = legal_launches(config, m, n, k, dtype=self.dtype, gpu=gpu, plan=FAST)
        names = built_kernels()
        fast = [launch for launch in found if "fast accumulation" in names[launch.kernel]]
        return replace(self.choice(fast or found).plan, weight_stages=0, x_stages=0)

    def call(self, function, x, rows, n, plan):
        """Runs `function(x, out, plan)` on a copy of x, and returns the Guarded output."""
        source, out = Guarded(self, *x.shape, x.dtype, x.device), Guarded(self, rows, n, self.dtype, x.device)
        source.bits.copy_(x.view(source.bits.dtype))
        self.story.update(x=(x.dtype, *x.shape), strides=(source.bits.stride(), out.bits.stride()), plan=repr(plan))
        try:
            with_poisoned_scratch(partial(function, source.tensor, out.tensor, plan.code), self.device)
            if plan.family and self.device == "cuda":
                self.counts[f"random cases forced on the family {plan.family}"] += 1
                self.counts["random cases forced on stream-K"] += plan.stream_k > 1
                self.counts["random cases with fast accumulation"] += plan.fast_accumulation
        except ValueError as error:
            # Plans are listed for a typical weight. This one, or the other projection, may need more room.
            if not plan.family or "no legal plan agrees" not in str(error):
                raise
            with_poisoned_scratch(partial(function, source.tensor, out.tensor, 0), self.device)
        self.counts[f"random cases on {self.device}"] += 1
        return out


class Fp4Draw(Draw):
    def config(self):
        return choose_config(self.choice, ["fp4"], [None] * 4 + [2, 16, 128])


class AnyDraw(Draw):
    def config(self):
        return (Fp4Draw if self.chance(0.2) else Draw).config(self)
