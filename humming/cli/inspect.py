"""`humming inspect`: what each layer of a model folder is, how it would run, and whether the model loads."""

import argparse
import importlib.util
import math
import re
import sys
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from humming import planner
from humming._functional import packing
from humming.checkpoint import Checkpoint, QuantizedWeight
from humming.checkpoint.experts import ExpertModules, find_experts, holds_codes, holds_quantized, read_projections
from humming.cli.text import align_columns, device_name, format_size
from humming.config import QuantConfig
from humming.dtypes import default_dtype
from humming.model.build import choose_device
from humming.model.pretrained import model_dtype, open_folder, plan_loading

DECODE_TOKENS, PREFILL_TOKENS = 1, 2048


class Layer(NamedTuple):
    """`size` is the stored bytes. A layer that cannot be read has no `weights`, and `runs` gives the cause."""

    name: str
    size: int
    runs: str
    shape: str = "?"
    format: str = "?"
    weights: int = 0


def list_layers(checkpoint: Checkpoint, device: torch.device) -> list[Layer]:
    """Every matrix, read and checked as loading would. A layer's experts count as one."""
    experts = find_experts(checkpoint)
    of_experts = {module for where in experts.values() for module in where.modules()}
    names = {*experts, *checkpoint.files.leaves.keys() - of_experts}
    in_order = sorted(names, key=lambda name: re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name))
    layers = (
        describe_layer(checkpoint, name, experts.get(name), device)
        for name in tqdm(in_order, desc="Reading", unit=" modules", leave=False, disable=None)
    )
    return [layer for layer in layers if layer]


def describe_layer(
    checkpoint: Checkpoint, name: str, experts: ExpertModules | None, device: torch.device
) -> Layer | None:
    modules = [module for module in (experts.modules() if experts else [name]) if module in checkpoint.files.leaves]
    size = 0
    dtype = default_dtype(device, checkpoint.dtype)
    try:
        stored = [item for module in checkpoint.files.read_modules(modules).values() for item in module.items()]
        size = sum(tensor.nbytes for _, tensor in stored)
        if experts and holds_quantized(checkpoint, experts):
            return describe_quantized(name, size, read_projections(checkpoint, experts, 0), device, dtype)
        if not experts and holds_codes(checkpoint, name) and checkpoint.quantization:
            return describe_quantized(name, size, [read_module(checkpoint, name)], device, dtype)
        matrices = [tensor for leaf, tensor in stored if tensor.dim() > 1 and leaf.endswith(("weight", "_proj"))]
        if not checkpoint.quantization and any(holds_codes(checkpoint, module) for module in modules):
            checkpoint.family(name)
    except ValueError as error:
        return Layer(name, size, "NO: " + " ".join(str(error).split()))
    if not matrices:
        return None
    shapes = Counter(tuple(matrix.shape) for matrix in matrices)
    shape = spell_shapes([(count, *sizes) if count > 1 else sizes for sizes, count in shapes.items()])
    kind = str(matrices[0].dtype).removeprefix("torch.")
    return Layer(name, size, "torch", shape, kind, sum(map(torch.numel, matrices)))


def read_module(checkpoint: Checkpoint, name: str) -> QuantizedWeight:
    """Without the model, only its name says that a module is an embedding."""
    is_embedding = re.search(r"(embed_tokens|embeddings?|embed_in|wte|wpe|shared)$", name)
    return checkpoint.read_linear(name, "Embedding" if is_embedding else "Linear")


def describe_quantized(
    name: str, size: int, weights: Sequence[QuantizedWeight], device: torch.device, dtype: torch.dtype
) -> Layer:
    shapes = [weight.shape for weight in weights]
    formats = [f"{weight.config}" + " act-order" * ("g_idx" in weight.tensors) for weight in weights]
    runs = [describe_run(weight, device, dtype) for weight in weights]
    return Layer(
        name,
        size,
        " + ".join(dict.fromkeys(runs)),
        spell_shapes(shapes),
        " + ".join(dict.fromkeys(formats)),
        sum(map(math.prod, shapes)),
    )


def spell_shapes(shapes: Sequence[Sequence[int]]) -> str:
    return " + ".join("x".join(map(str, shape)) for shape in shapes)


def describe_run(weight: QuantizedWeight, device: torch.device, dtype: torch.dtype) -> str:
    config = packing.select_activation(weight.tensors, weight.config, weight.shape_k, device, "auto")[1]
    config.check_dtype(dtype)
    config.check_columns(weight.shape_k)
    if len(weight.shape) == 3:
        how = "fused_moe"
    else:
        how = (
            kernel_families(config, weight.shape_n, weight.shape_k, device, dtype) if device.type == "cuda" else "gemm"
        )
    text = f"{how}, {config.activation or str(dtype).removeprefix('torch.')} activations"
    return text + f" instead of {weight.asked_activation}" * (weight.asked_activation != config.activation)


@cache
def kernel_families(config: QuantConfig, n: int, k: int, device: torch.device, dtype: torch.dtype) -> str:
    with torch.cuda.device(device):
        routes = [planner.explain(config, m, n, k, dtype=dtype) for m in (DECODE_TOKENS, PREFILL_TOKENS)]
    decode, prefill = ("bands" if route.band_rows else route.chosen.plan.family for route in routes)
    return f"{decode}" if decode == prefill else f"{decode} to decode and {prefill} to prefill"


def format_table(layers: Sequence[Layer], device: torch.device) -> str:
    weights = sum(layer.weights for layer in layers)
    size = sum(layer.size for layer in layers if layer.weights)
    rows = [("layer", "shape", "format", "bits/weight", "size", f"runs on {device_name(device)}")]
    for each in [*layers, Layer("total", size, "", f"{weights:,}", "", weights)]:
        bits = f"{8 * each.size / each.weights:.2f}" if each.weights else "?"
        rows.append((each.name, each.shape, each.format, bits, format_size(each.size), each.runs))
    return align_columns(rows, "<<<>><")


def inspect(args: argparse.Namespace) -> None:
    checkpoint = open_folder(args.path)
    device = choose_device(args.device)
    if checkpoint.quantization:
        checkpoint.family()
    layers = list_layers(checkpoint, device)
    print(format_table(layers, device))
    if importlib.util.find_spec("transformers"):
        plan_loading(checkpoint, model_dtype(checkpoint, None, device)).dry_run(device)
    elif failed := [layer.name for layer in layers if not layer.weights]:
        raise ValueError(f"{len(failed)} of {len(layers)} layers cannot run; the first is {failed[0]}")
    else:
        print("Only the layers were checked. Whether they make a whole model takes transformers.", file=sys.stderr)
