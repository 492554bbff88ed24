"""The cases that speed is measured on, and the physical floor of each."""

import json
import os
from dataclasses import dataclass
from typing import Any

Case = tuple[str, str]  # a format, and "NxK", one of CHAINS or a MoE model's name

# Ceilings. Reading: measured on an H100, and the same share of the datasheet rate for an H200.
# Arithmetic, by activation width: a little above the best rates seen on random data.
BYTES_PER_US = {"H100": 3.2e6, "H200": 4.58e6}
FLOPS_PER_US = {16: 850e6, 8: 1500e6}

TOKENS = [1, 16, 32, 64, 128, 256, 1024, 4096]
DENSE_SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # Llama 3.1 8B, (N, K)
BLOCK, BLOCK_FORMATS = "llama-block", ["int4", "fp8"]  # those four, with torch's kernels between
FUSED_BLOCK, FUSED_BLOCK_FORMATS = "llama-block-fused", ["int4", "int2", "fp8"]  # with fused norms, gate and residuals
PRODUCTS = "llama-products"  # outside the scoreboard: those four with nothing between, in any dense format
CHAINS = (BLOCK, FUSED_BLOCK, PRODUCTS)

# Layers of other models, which are never used to fit the planner.
OTHER_SHAPES = [
    *[(3072, 2048), (16384, 2048), (2048, 8192)],  # Llama 3.2 1B
    *[(4608, 3584), (3584, 18944)],  # Qwen2.5 7B
    *[(3072, 4096), (4096, 7168)],  # Llama 3.1 8B over two GPUs
    *[(12800, 5120), (5120, 6400)],  # Qwen3 32B over four
    *[(10240, 8192), (8192, 28672)],  # Llama 3.1 70B
    *[(1280, 8192), (8192, 1024), (7168, 8192)],  # the same over eight
]
# The scoreboard takes ten of them. Each shape costs the JIT peer a compilation.
TIMED_OTHER_SHAPES = [s for s in OTHER_SHAPES if s not in [(16384, 2048), (4096, 7168), (8192, 28672), (7168, 8192)]]

# Keyword arguments of humming.QuantConfig. Inputs and outputs are bfloat16.
FORMATS: dict[str, dict[str, Any]] = {
    "int4": dict(weight="int4", group_size=128),
    "int4_zp": dict(weight="int4", group_size=128, zero_point=True),
    "int2": dict(weight="int2", group_size=64),
    "int3": dict(weight="int3", group_size=128),
    "fp8_a16": dict(weight="float8e4m3"),
    "nvfp4": dict(weight="float4e2m1", group_size=16, scale_dtype="float8e4m3"),
    "mxfp4": dict(weight="float4e2m1", group_size=32, scale_dtype="float8e8m0"),
    "fp8": dict(weight="float8e4m3", activation="float8e4m3"),
    "fp8_block": dict(
        weight="float8e4m3",
        group_size=128,
        group_size_n=128,
        activation="float8e4m3",
        activation_group_size=128,
    ),
    "int8": dict(weight="int8", activation="int8"),
    "int4_a8": dict(weight="int4", group_size=128, activation="float8e4m3"),
    "mxfp4_a8": dict(weight="float4e2m1", group_size=32, scale_dtype="float8e8m0", activation="float8e4m3"),
}
MAIN_FORMATS = list(FORMATS)

# Formats that are compared with the JIT peer alone, on two shapes.
OTHER_FORMAT_SHAPES = [(6144, 4096), (28672, 4096)]
OTHER_A16_FORMATS: dict[str, dict[str, Any]] = {
    "int4_g32_zp": dict(weight="int4", group_size=32, zero_point=True),
    "int4_g64_zp": dict(weight="int4", group_size=64, zero_point=True),
    "int8_a16": dict(weight="int8", group_size=128),
    "mxfp8_a16": dict(weight="float8e4m3", group_size=32, scale_dtype="float8e8m0"),
    "int3_g32_zp": dict(weight="int3", group_size=32, zero_point=True),
    "int4_g32": dict(weight="int4", group_size=32),
    "int5_g64": dict(weight="int5", group_size=64),
    "int6_zp": dict(weight="int6", group_size=128, zero_point=True),
    "mxfp6_a16": dict(weight="float6e2m3", group_size=32, scale_dtype="float8e8m0"),
}
FORMATS |= {
    **OTHER_A16_FORMATS,
    "int4_g32_a8": dict(weight="int4", group_size=32, activation="float8e4m3"),
    "int4_g32_int8": dict(weight="int4", group_size=32, activation="int8"),
    **json.loads(os.environ.get("SCOREBOARD_FORMATS", "{}")),
}
DENSE_FORMATS = [name for name in FORMATS if name != "mxfp4_a8"]

FAST_SCORED = ["fp8", "int4_a8"]  # these count with fast accumulation, since their peers use it
FAST_FORMATS = [*FAST_SCORED, "int4_g32_a8"]  # these are timed with it


@dataclass(frozen=True)
class Experts:
    """One SiLU-gated MoE layer."""

    count: int
    top_k: int
    hidden: int
    intermediate: int


MOE_MODELS = {
    "qwen3-30b": Experts(128, 8, 2048, 768),
    "gpt-oss-20b": Experts(32, 4, 2880, 2880),
    "qwen3.5-35b": Experts(256, 8, 2048, 512),
    "deepseek-tp8": Experts(256, 8, 7168, 256),  # DeepSeek V3 and Kimi K2 are alike; one of eight tensor-parallel ranks
}
MOE_CASES = [
    ("qwen3-30b", "int4"),
    ("qwen3-30b", "int2"),
    ("qwen3-30b", "nvfp4"),
    ("qwen3-30b", "fp8_block"),
    ("gpt-oss-20b", "mxfp4"),
    ("gpt-oss-20b", "mxfp4_a8"),
    ("qwen3.5-35b", "int4"),
    ("qwen3.5-35b", "fp8_block"),
    ("deepseek-tp8", "int4"),
    ("deepseek-tp8", "fp8_block"),
]
# Outside the scoreboard: that model in int4, with three quarters of the routes going to a quarter of the experts.
SKEWED = "qwen3-30b-skewed"
# Likewise: that model from hidden states, with the router's product and its choice inside the time.
ROUTED = "qwen3-30b-routed"


def dense_cases(formats: list[str], shapes: list[tuple[int, int]]) -> list[Case]:
    return [(fmt, f"{n}x{k}") for fmt in formats for n, k in shapes]


# The report gives the means of each group.
DENSE_GROUPS = {
    "dense-a8": dense_cases(["fp8", "fp8_block", "int8", "int4_a8"], DENSE_SHAPES),
    "dense-a16": dense_cases([fmt for fmt in MAIN_FORMATS if "activation" not in FORMATS[fmt]], DENSE_SHAPES),
    "other-shapes-int4": dense_cases(["int4"], TIMED_OTHER_SHAPES),
    "other-shapes-fp8": dense_cases(["fp8"], TIMED_OTHER_SHAPES),
    "other-formats-a16": dense_cases(list(OTHER_A16_FORMATS), OTHER_FORMAT_SHAPES),
    "int4_g32_a8": dense_cases(["int4_g32_a8"], OTHER_FORMAT_SHAPES),
    "int4_g32_int8": dense_cases(["int4_g32_int8"], OTHER_FORMAT_SHAPES),
}
GROUPS = {
    **DENSE_GROUPS,
    "moe": [(fmt, model) for model, fmt in MOE_CASES],
    "block": [(fmt, BLOCK) for fmt in BLOCK_FORMATS],
    "fused-block": [(fmt, FUSED_BLOCK) for fmt in FUSED_BLOCK_FORMATS],
}


def group_of(fmt: str, shape: str) -> str:
    return next((name for name, cases in GROUPS.items() if (fmt, shape) in cases), "ungrouped")


def experts_of(shape: str) -> Experts | None:
    return MOE_MODELS.get("qwen3-30b" if shape in (SKEWED, ROUTED) else shape)


def weight_bits(fmt: str) -> int:
    return int(next(c for c in FORMATS[fmt]["weight"] if c.isdigit()))


def weight_bytes(fmt: str, n: int, k: int) -> float:
    """Weights, scales and zero points as a checkpoint stores them."""
    spec = FORMATS[fmt]
    groups = n * k / (spec.get("group_size", k) * spec.get("group_size_n", 1))
    per_group = (1 if "scale_dtype" in spec else 2) + (weight_bits(fmt) / 8 if spec.get("zero_point") else 0)
    return n * k * weight_bits(fmt) / 8 + groups * per_group


def has_case(fmt: str, shape: str) -> bool:
    if shape in (SKEWED, ROUTED):
        return fmt == "int4"
    if shape in MOE_MODELS:
        return (shape, fmt) in MOE_CASES
    return fmt in {BLOCK: BLOCK_FORMATS, FUSED_BLOCK: FUSED_BLOCK_FORMATS}.get(shape, DENSE_FORMATS)


def floor_us(gpu: str, fmt: str, shape: str, m: int) -> float:
    """The time that memory or the tensor cores allow, whichever is longer."""
    if shape in CHAINS:
        return sum(floor_us(gpu, fmt, f"{n}x{k}", m) for n, k in DENSE_SHAPES)
    if e := experts_of(shape):
        shares = [(1 / 4, 3 / 4), (3 / 4, 1 / 4)] if shape == SKEWED else [(1, 1)]  # of the experts, and of the routes
        touched = sum(e.count * some * (1 - (1 - e.top_k * routes / (e.count * some)) ** m) for some, routes in shares)
        moved = touched * weight_bytes(fmt, 3 * e.intermediate, e.hidden) + 4 * m * e.hidden
        flops = 6 * m * e.top_k * e.intermediate * e.hidden
        if shape == ROUTED:
            moved, flops = moved + 2 * e.count * e.hidden, flops + 2 * m * e.count * e.hidden
    else:
        n, k = map(int, shape.split("x"))
        moved, flops = weight_bytes(fmt, n, k) + 2 * m * (n + k), 2 * m * n * k
    reading = next(rate for name, rate in BYTES_PER_US.items() if name in gpu)
    return max(moved / reading, flops / FLOPS_PER_US[8 if "activation" in FORMATS[fmt] else 16])
