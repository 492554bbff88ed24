"""Lets a GPU of SM120 use its block-scaled kernels, once they have agreed there with the mma.sync kernels.

They were written without such a GPU. The comparison waits for the GPU, so it runs when a weight first arrives there,
and never in a call, which a CUDA graph may be capturing.
"""

import os
import warnings
from itertools import product

import torch
from torch import Tensor

from humming import _device, _ops, dtypes
from humming.config import LayerConfig, QuantConfig

# One for each block-scaled codec.
FORMATS = ("fp8-g128-scale:float8e8m0-afp8", "mxfp8-afp8-ag32-apow2", "nvfp4-anvfp4", "mxfp4-amxfp4")
ROWS, COLUMNS = 128, 512
TOKENS = (16, 128)  # the narrowest and the widest tile
# Relative to a row's largest output. Half of it covers both routes' rounding to bfloat16, and the rest their sums, of
# which FP8 tensor cores may keep only 14 bits. An operand in a wrong place is off by far more.
MAX_ERROR = 2**-6


def prepare(config: QuantConfig, device: torch.device) -> None:
    """Call this before a weight of `config` runs on `device`."""
    if config.activation in (dtypes.float8e4m3, dtypes.float4e2m1):
        is_used(device)


def is_used(device: torch.device) -> bool:
    return has_instructions(device) and obstacle(device) is None


def has_instructions(device: torch.device) -> bool:
    return device.type == "cuda" and _device.gpu_profile(device).arch == 120


def obstacle(device: torch.device) -> str | None:
    """Why a GPU that `has_instructions` does not use them, or None if it does. The first call decides."""
    index = _device.gpu_index(device)
    if index not in _device.block_scaled_obstacles:
        _device.block_scaled_obstacles[index] = _decide(device)
        if _device.block_scaled_obstacles[index] is None:
            torch.ops.humming._prefer_block_scaled(index)
    return _device.block_scaled_obstacles[index]


def _decide(device: torch.device) -> str | None:
    from humming import planner  # Other GPUs need no planner module.

    if (switch := os.environ.get("HUMMING_BLOCK_SCALED") or "1") not in ("0", "1"):
        raise ValueError(f"HUMMING_BLOCK_SCALED must be 0 or 1, got {switch!r}")
    if switch == "0":
        return "HUMMING_BLOCK_SCALED is 0"
    if torch.cuda.get_device_capability(device)[0] != 12 or not {"120f", "120a"} & {*planner.built_architectures()}:
        return "this build has only PTX for this GPU, which lacks their instructions"
    if fault := find_fault(device):
        warnings.warn(
            f"Humming's block-scaled kernels failed their check on {device}: {fault}. The slower mma.sync kernels run "
            "instead. Please report this, with the output of `humming info`.",
            RuntimeWarning,
            stacklevel=2,
        )
    return fault


def find_fault(device: torch.device, family: str = "block-scaled") -> str | None:
    """Compares small products of `family` with those of mma.sync, and describes the first that differs or fails."""
    generator = torch.Generator().manual_seed(0)
    for name, dtype in product(FORMATS, dtypes.ACTIVATION_DTYPES):
        config = LayerConfig(QuantConfig.parse(name), dtype, ROWS, COLUMNS)
        weight = _random_weight(config, generator, device)
        for tokens in TOKENS:
            x = _random_tokens(tokens, generator).to(device, dtype)
            case = f"{name} in {dtype} with {tokens} tokens"
            try:
                result = _multiply(x, weight, config, family, tokens)
                expected = _multiply(x, weight, config, "mma.sync")
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError) as error:
                return f"{case} raised: {error}"
            bound = MAX_ERROR * expected[1:].abs().amax(0)
            agrees = ((result - expected).abs() <= bound) | (result.isnan() & expected.isnan())
            if not agrees.all():
                return f"{case} differs in {int((~agrees).sum())} of {agrees.numel()} outputs"
    return None


def _random_weight(config: LayerConfig, generator: torch.Generator, device: torch.device) -> tuple[Tensor, Tensor]:
    """Its scales differ from row to row and from group to group. In some of NVFP4's rows they are all subnormal."""

    def draw(end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=generator, dtype=torch.uint8, device="cpu")

    quant = config.quant
    assert quant.group_size is not None
    codes = draw(256, ROWS, COLUMNS * quant.weight.num_bits // 8)
    if quant.weight.num_bits == 8:
        codes &= 0xCF  # These are finite, and their sums fit float16.
    groups = COLUMNS // quant.group_size
    second = None
    if quant.scale_dtype == dtypes.float8e4m3:
        scales = 8 * draw(8, ROWS, 1) + draw(8, ROWS, groups)
        second = torch.ones(1, dtype=torch.float32, device=device)
    else:
        scales = 120 + draw(4, ROWS, 1) + draw(4, ROWS, groups)
    code = config.format_code
    packed = _ops.repack(codes.view(torch.int32).to(device), scales.to(device), None, second, None, code, ROWS, COLUMNS)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # With PDL, a GEMM reads weights early.
    return packed


def _random_tokens(tokens: int, generator: torch.Generator) -> Tensor:
    """Their groups have different sizes. The first has a NaN, which must reach its outputs and no others."""
    sizes = 2.0 ** torch.randint(-3, 1, (tokens, COLUMNS // 16, 1), generator=generator, device="cpu")
    x = (sizes * torch.randn(tokens, COLUMNS // 16, 16, generator=generator, device="cpu")).flatten(1)
    x[0, -1] = torch.nan
    return x


def _multiply(x: Tensor, weight: tuple[Tensor, Tensor], config: LayerConfig, family: str, tokens: int = 0) -> Tensor:
    from humming.planner import Plan

    plan = Plan(family=family, tokens=tokens, split=1)
    with torch.autocast(x.device.type, enabled=False):
        y = _ops.gemm_no_grad(x, *weight, None, config.format_code, ROWS, COLUMNS, plan.code, None, None)
    return y.cpu().float()
