"""Times `dequantize`, and the route that multiplies decoded bands with torch. It needs a GPU.

python benchmarks/bands.py [--tokens 4096] [--bandwidth 4.8]
"""

import argparse
from functools import partial
from statistics import mean

import torch
from torch import Tensor

import humming
from humming import _ops
from humming.cli.timing import graph_us
from humming.planner import Plan

DECODED_FORMATS = (
    *("int4-g128", "int4-g32-zp", "int3-g128", "int8-g128", "nvfp4", "mxfp4", "fp8"),
    *("fp8-block-afp8-ag128", "int4-g128-afp8", "int8-aint8"),
)
DECODED_SHAPE = (14336, 4096)
LAYERS = {"qkv": (6144, 4096), "o": (4096, 4096), "gate, up": (28672, 4096), "down": (4096, 14336)}  # of Llama 3.1 8B
# A format, its 16-bit type, and the base-2 logarithm of a band's bytes. With 0 the planner chooses that.
ROUTES = (
    *(("int4-g128", torch.bfloat16, log2_bytes) for log2_bytes in (0, 25, 26, 28)),
    *(("int4-g128", torch.float16, log2_bytes) for log2_bytes in (0, 25, 26)),
    *((name, torch.bfloat16, 0) for name in ("nvfp4", "fp8", "fp8-afp8", "fp8-block-afp8-ag128", "int4-g128-afp8")),
    *(("int8-aint8", torch.bfloat16, log2_bytes) for log2_bytes in (0, 26, 28)),
)
CALLS = 4  # in a graph


def time_dequantize(name: str, weight: Tensor, bandwidth: float) -> None:
    layer = humming.Linear.from_float(weight, name)
    description = layer.weight_scale, layer.layer_config.format_code, *weight.shape
    us = graph_us([partial(_ops.dequantize, layer.weight.clone(), *description, False) for _ in range(CALLS)])
    rate = (layer.weight.nbytes + layer.weight_scale.nbytes + weight.nbytes) / us / 1e6
    print(f"{name:24} {us:7.1f} us {rate:6.2f} TB/s {rate / bandwidth:6.0%}", flush=True)


def time_route(layer: humming.Linear, x: Tensor, weight: Tensor) -> list[float]:
    """The times of the layer, and of cuBLAS on the bfloat16 weight. They take turns, so as to meet the same clocks."""
    calls = partial(layer, x.to(layer.layer_config.dtype)), partial(torch.nn.functional.linear, x, weight)
    rounds = [[graph_us([call] * CALLS, budget_ms=10) for call in calls] for _ in range(2)]
    return [mean(times) for times in zip(*rounds, strict=True)]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument(
        "--bandwidth", type=float, default=4.8, help="of the GPU's memory in TB/s; an H200's by default"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    print(f"{torch.cuda.get_device_name()}\n\ndequantize to bfloat16, {DECODED_SHAPE[0]} x {DECODED_SHAPE[1]}")
    for name in DECODED_FORMATS:
        time_dequantize(name, random(*DECODED_SHAPE) / 64, args.bandwidth)

    print(f"\nbands over cuBLAS in bfloat16, {args.tokens} tokens")
    print(f"{'':44}" + "".join(f"{name:>10}" for name in [*LAYERS, "all"]))
    operands = [(random(args.tokens, k), random(n, k) / 64) for n, k in LAYERS.values()]
    made, layers = None, []
    for name, dtype, log2_bytes in ROUTES:
        if made != (name, dtype):
            made, layers = (name, dtype), [humming.Linear.from_float(weight.to(dtype), name) for _, weight in operands]
        torch.cuda.empty_cache()  # of the graphs' pools
        times = []
        for layer, (x, weight) in zip(layers, operands, strict=True):
            layer.plan = Plan(family="bands", log2_band_bytes=log2_bytes).code
            times.append(time_route(layer, x, weight))
        times.append([sum(column) for column in zip(*times, strict=True)])
        size = f"{2 ** (log2_bytes - 20)} MiB" if log2_bytes else "default"
        label = f"{name}, {str(dtype).removeprefix('torch.')}, {size}"
        print(f"{label:44}" + "".join(f"{ours / theirs:10.2f}" for ours, theirs in times), flush=True)


if __name__ == "__main__":
    main()
