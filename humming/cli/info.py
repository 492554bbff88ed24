"""`humming info`: what is installed, and whether it computes the right numbers here."""

import argparse
import platform
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from humming import planner
from humming._functional import block_scaled, packing
from humming.cli.text import align_columns, device_name, format_size
from humming.config import QuantConfig
from humming.dtypes import default_dtype
from humming.linear import Linear
from humming.model.build import choose_device
from humming.moe import MoE
from humming.quantize import dequantize, quantize

DENSE_FORMATS = (
    "int4-g128",
    "int3-g64-zp",
    "nvfp4",
    "mxfp4",
    "fp8",
    "int8-aint8",
    "fp8-afp8",
    "mxfp8-afp8-ag32-apow2",
    "nvfp4-anvfp4",
    "mxfp4-amxfp4",
)
EXPERT_FORMAT = "int4-g128"
TOKENS = (1, 200)  # decoding and prefill run different kernels
ROWS, COLUMNS, EXPERTS = 128, 256, 4
# The longest chain, through experts, rounds to 16 bits eight times, by at most half an epsilon each.
MAX_ERROR_EPSILONS = 4

Product = Callable[[str, Tensor], tuple[Tensor, Tensor]]  # from a format and inputs to a result and its reference


class Check(NamedTuple):
    layer: str
    format: str
    passed: bool
    outcome: str


def installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def describe_installation() -> str:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    rows = [
        ("humming", f"{installed_version('humming-gemm')}, in {Path(__file__).parents[1]}"),
        ("built for", ", ".join(["the CPU", *planner.built_architectures()])),
        ("python", f"{platform.python_version()}, on {platform.platform()}"),
        (
            "torch",
            f"{torch.__version__}, " + (f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"),
        ),
        *((name, installed_version(name)) for name in ("transformers", "matplotlib", "vllm")),
        ("cpu", f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"),
    ]
    for index, gpu in enumerate(gpus):
        sizes = f"{gpu.multi_processor_count} SMs, {format_size(gpu.total_memory)}"
        rows.append((f"cuda:{index}", f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {sizes}"))
    return align_columns(rows if gpus else [*rows, ("cuda", "torch sees no GPU")], "<<")


def describe_block_scaled(device: torch.device) -> str:
    obstacle = block_scaled.obstacle(device)
    return f"not used: {obstacle}" if obstacle else "used: their small products agree with those of mma.sync"


def dense_product(name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    config = QuantConfig.parse(name)
    tensors = quantize(torch.randn(ROWS, COLUMNS), config, x.dtype)
    layer = Linear.from_quantized(tensors, config, COLUMNS, x.dtype, x.device)
    return layer(x), x.cpu().double() @ dequantize(tensors, config, ROWS, COLUMNS).double().T


def expert_product(name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    weights = (torch.randn(EXPERTS, 2 * ROWS, COLUMNS) / 16, torch.randn(EXPERTS, COLUMNS, ROWS) / 16)
    moe = MoE.from_float(weights[0].to(x), weights[1].to(x), name)
    shares, ids = torch.randn(len(x), EXPERTS).softmax(-1).topk(2)
    w13, w2 = (weight.cpu().double() for weight in moe.dequantize())
    gate, up = (x.cpu().double() @ w13.mT).chunk(2, -1)
    by_expert = torch.nn.functional.silu(gate) * up @ w2.mT
    expected = (by_expert[ids, torch.arange(len(x))[:, None]] * shares[..., None]).sum(1)
    return moe(x, shares.to(x.device), ids.to(x.device)), expected


def run_check(layer: str, product: Product, name: str, device: torch.device) -> Check:
    dtype = default_dtype(device)
    errors = []
    try:
        for tokens in TOKENS:
            # -1, 0 and 1 survive quantization, so quantized activations add no error of their own.
            result, expected = product(name, torch.randint(-1, 2, (tokens, COLUMNS)).to(device, dtype))
            errors.append((result.cpu() - expected).norm(dim=1) / expected.norm(dim=1))
    except (RuntimeError, ValueError) as error:
        return Check(layer, name, False, " ".join(str(error).split()))
    worst = torch.cat(errors).max().item()
    limit = MAX_ERROR_EPSILONS * torch.finfo(dtype).eps
    return Check(layer, name, worst <= limit, f"relative error {worst:.4f}, limit {limit:.4f}")


def self_test(device: torch.device) -> list[Check]:
    """Small products against float64 ones on the CPU. The error is that of the worst token."""
    dense = [name for name in DENSE_FORMATS if packing.can_run(QuantConfig.parse(name), device)]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        checks = [run_check("Linear", dense_product, name, device) for name in dense]
        return [*checks, run_check("MoE", expert_product, EXPERT_FORMAT, device)]


def format_checks(checks: Sequence[Check], device: torch.device) -> str:
    rows = [(each.layer, each.format, "ok" if each.passed else "FAILED", each.outcome) for each in checks]
    return f"self-test on {device_name(device)}\n{align_columns(rows, '<<<<')}"


def info(args: argparse.Namespace) -> None:
    device = choose_device(args.device)
    print(describe_installation(), end="\n\n", flush=True)
    if block_scaled.has_instructions(device):
        print(f"block-scaled kernels are {describe_block_scaled(device)}", end="\n\n", flush=True)
    checks = self_test(device)
    print(format_checks(checks, device))
    if failed := [check for check in checks if not check.passed]:
        raise RuntimeError(
            f"the self-test failed in {len(failed)} of {len(checks)} cases; the first: {failed[0].outcome}"
        )
