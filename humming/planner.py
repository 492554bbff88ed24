"""Asks the planner which GPU kernel a product would run on. It is a pure function, so no GPU is needed."""

from dataclasses import asdict, dataclass, fields, replace
from importlib import import_module

import torch

from humming import _device
from humming._device import Gpu, gpu_profile
from humming.config import MAX_EXPERTS, LayerConfig, QuantConfig, has_folded_form

_planner = import_module("humming._planner")

FAMILIES = tuple(name or None for name in _planner.families)
LAYOUTS = ("packed", "marlin", "marlin-uneven")  # in the order of the enum in csrc/quant/format.h
MAX_TOKENS = 2**30

GPUS = {
    "T4": Gpu(75, 40, 64),
    "A100": Gpu(80, 108, 164),
    "A10": Gpu(80, 72, 100),
    "L4": Gpu(89, 58, 100),
    "RTX 4090": Gpu(89, 128, 100),
    "H20": Gpu(90, 78, 228),
    "H100": Gpu(90, 132, 228),
    "H200": Gpu(90, 132, 228),
    "B200": Gpu(100, 148, 228),
    "RTX 5090": Gpu(120, 170, 100),
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a product is cut up. `layer.plan = Plan(...).code` forces the fields that are given.

    Attributes:
        family: "mma.sync"; "wgmma", which is RS wgmma; "upright", which is SS wgmma for FP8 weights; "gemv", for
            one token and integer weights; "bands", which decodes bands of the weight for torch's matmul; or
            "block-scaled", which is SM120's mma.sync with scales.
        tokens: the tile's size along M.
        row_groups: the tile's size along N, in blocks of 64 rows. A "gemv" CTA takes at most so many at a time.
        k_groups: the consumers of a CTA that share out K, which is sliced-K.
        split: the CTAs that share out K, which is split-K.
        multicast: the CTAs of a cluster that load their activations together.
        residency: the CTAs that fit on an SM at once, which is the occupancy.
        weight_stages, x_stages: the stages of the two pipelines in shared memory.
        batch_invariant: allows only plans under which a token's output has the same bits in any batch.
        stream_k: the parts into which stream-K cuts the tiles of the last wave. With 1 it cuts none.
        fast_accumulation: allows the kernels of `Linear.fast_accumulation`, unless the plan is batch-invariant.
        log2_band_bytes: where bands run, a band takes at most 2 to this power of bytes, and so do its float32 sums.
        projection: in an `MoE`, 1 forces this plan on w13 alone, and 2 on w2 alone.
    """

    family: str | None = None
    tokens: int = 0
    row_groups: int = 0
    k_groups: int = 0
    split: int = 0
    multicast: int = 0
    residency: int = 0
    weight_stages: int = 0
    x_stages: int = 0
    batch_invariant: bool = False
    stream_k: int = 0
    fast_accumulation: bool = False
    log2_band_bytes: int = 0
    projection: int = 0

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise ValueError(f"family must be one of {FAMILIES}, got {self.family!r}")
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            if not isinstance(value, int) or not 0 <= value < 2**16:
                raise ValueError(f"{field.name} must be a small integer, or 0 to leave it open, got {value!r}")

    @property
    def code(self) -> int:
        """The operators' `plan` argument. Its meaning may change with any release, so do not store it."""
        return _planner.plan_code(**{**asdict(self), "family": FAMILIES.index(self.family)})

    def __str__(self) -> str:
        if self.family == "bands":
            return "bands"
        extras = {
            "k groups": self.k_groups,
            "split": self.split,
            "multicast": self.multicast,
            "stream-K": self.stream_k,
        }
        parts = [f"{self.family} {64 * self.row_groups} rows x {self.tokens} tokens"]
        parts += [f"{name} {value}" for name, value in extras.items() if value > 1]
        return ", ".join([*parts, f"{self.residency} per SM", f"stages {self.weight_stages}+{self.x_stages}"])


@dataclass(frozen=True)
class Launch:
    """A legal plan with what follows from it. `kernel` indexes `built_kernels()`; times are the model's estimates."""

    plan: Plan
    kernel: int
    blocks: int
    threads: int
    shared_bytes: int
    estimate_us: float
    costs_us: dict[str, float]


@dataclass(frozen=True)
class Explanation:
    """The launch that the planner chooses, and the best of each other tile. Print it.

    If `band_rows` is not 0, torch multiplies decoded bands of so many rows, and `chosen` is only the best kernel.
    """

    problem: str
    chosen: Launch
    alternatives: tuple[Launch, ...]
    band_rows: int = 0

    def __str__(self) -> str:
        chosen = self.chosen
        if self.band_rows:
            return "\n".join(
                [
                    self.problem,
                    f"runs: bands of {self.band_rows} rows, decoded and multiplied by torch",
                    "why: for so many tokens, torch has faster tensor core instructions than mma.sync on this GPU",
                    f"best kernel: {chosen.plan}",
                ]
            )
        return "\n".join(
            [
                self.problem,
                f"runs: {chosen.plan}",
                f"kernel: {built_kernels()[chosen.kernel]}",
                f"grid: {chosen.blocks} CTAs of {chosen.threads} threads, {chosen.shared_bytes // 1024} KiB each",
                f"why: its estimate of {chosen.estimate_us:.1f} us is the lowest",
                *(f"  {us:8.1f} us  {name}" for name, us in chosen.costs_us.items()),
                "next best:",
                *(f"  {other.estimate_us:8.1f} us  {other.plan}" for other in self.alternatives),
            ]
        )

    __repr__ = __str__


def built_kernels() -> list[str]:
    """Every GEMM kernel of a CUDA build. Those for 16-bit activations exist for both types."""
    layouts = ("", ", Marlin's layout", ", Marlin's layout with uneven groups")
    return [
        f"{row['family']}, {row['tokens']} tokens{' of an expert' * row['grouped']}, {row['bits']}-bit {row['kind']}"
        f" codec with a scale every {row['group']} columns{layouts[row['layout']]}"
        f"{', fast accumulation' * row['fast']}"
        for row in _planner.kernels()
    ]


def built_architectures() -> list[str]:
    """The GPU architectures that this build has kernels for, such as "80" and "90a"."""
    return _planner.architectures.split()


def _find_gpu(gpu: str | Gpu | None) -> Gpu:
    if isinstance(gpu, Gpu):
        if gpu.arch < 75 or not 1 <= gpu.sm_count <= 4096 or not 64 <= gpu.shared_kib <= 1024:
            raise ValueError(f"gpu must have arch 75 or later, 1 to 4096 SMs and 64 to 1024 KiB, got {gpu}")
        return gpu
    if gpu is None and torch.cuda.is_available():
        return gpu_profile()
    name = "H200" if gpu is None else str(gpu).upper()
    if name not in GPUS:
        raise ValueError(f"gpu must be None, a Gpu or one of {', '.join(GPUS)}, got {gpu!r}")
    return GPUS[name]


def format_code(config: QuantConfig | str, dtype: torch.dtype, n: int, k: int) -> int:
    """Of a typical weight: one that is folded if its format allows it."""
    config = QuantConfig.parse(config)
    return replace(LayerConfig(config, dtype, n, k), folded=has_folded_form(config)).format_code


def _default_dtype(gpu: Gpu) -> torch.dtype:
    return torch.bfloat16 if gpu.arch >= 80 else torch.float16


def legal_launches(
    config: QuantConfig | str,
    m: int,
    n: int,
    k: int,
    *,
    dtype: torch.dtype | None = None,
    gpu: str | Gpu | None = None,
    experts: int = 0,
    plan: Plan | None = None,
    layout: str = "packed",
) -> list[Launch]:
    """Every launch of a kernel that agrees with `plan`, the planner's choice first. Bands are not among them.

    `layout` is "marlin" for the calls of `humming.marlin`, or "marlin-uneven" for their act-order shards. The other
    arguments are `explain`'s.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {LAYOUTS}, got {layout!r}")
    if not isinstance(m, int) or not 1 <= m <= MAX_TOKENS:
        raise ValueError(f"m must be an integer from 1 to {MAX_TOKENS} (no kernel runs for 0), got {m!r}")
    is_current = gpu is None and torch.cuda.is_available()
    block_scaled = not (is_current and _device.block_scaled_obstacles.get(_device.gpu_index()))
    gpu = _find_gpu(gpu)
    if not isinstance(experts, int) or not 0 <= experts <= MAX_EXPERTS:
        raise ValueError(f"experts must be an integer from 0 to {MAX_EXPERTS}, got {experts!r}")
    code = format_code(config, dtype or _default_dtype(gpu), n, k)
    found = _planner.launches(code, m, n, k, experts, gpu, (plan or Plan()).code, LAYOUTS.index(layout), block_scaled)
    switches = {"fast_accumulation": bool(plan and plan.fast_accumulation)}
    return [Launch(Plan(**{**keys, **switches, "family": FAMILIES[keys["family"]]}), **rest) for keys, rest in found]


def explain(
    config: QuantConfig | str,
    m: int,
    n: int,
    k: int,
    *,
    dtype: torch.dtype | None = None,
    gpu: str | Gpu | None = None,
    experts: int = 0,
) -> Explanation:
    """Says what would run for [m, k] activations and an [n, k] weight, and why.

    Args:
        dtype: of the activations; by default bfloat16 where the GPU has it.
        gpu: a name in `GPUS`, or a `Gpu`; by default the current GPU, or an H200 if there is none.
        experts: for one projection of a mixture, whose m routes are spread over so many weights.
    """
    chosen, *others = legal_launches(config, m, n, k, dtype=dtype, gpu=gpu, experts=experts)
    best_by_tile: dict[tuple[int, int], Launch] = {}
    for launch in [chosen, *others]:
        best_by_tile.setdefault((launch.kernel, launch.plan.row_groups), launch)
    gpu = _find_gpu(gpu)
    problem = f"{QuantConfig.parse(config)}, M={m}, N={n}, K={k}, on sm_{gpu.arch} with {gpu.sm_count} SMs"
    bands = _planner.bands(format_code(config, dtype or _default_dtype(gpu), n, k), m, n, k, experts, gpu, 0)
    return Explanation(problem, chosen, tuple(best_by_tile.values())[1:4], bands[0] if bands else 0)
