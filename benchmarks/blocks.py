"""Decoder blocks: a contender's layers, and what runs between them. tanh stands for attention."""

from functools import partial
from typing import Any

import torch
import workloads as w
from contenders import FP8, Contender, Layer, load_vllm, normal, ops
from torch import Tensor

QUERY_WIDTH = 4096
NORM_EPS = 1e-5


# ---- With torch's own kernels ----


def dense_block(layers: list[Layer], x: Tensor) -> Tensor:
    qkv, out, gate_up, down = layers
    x = x + out(qkv(torch.rms_norm(x, x.shape[1:]))[:, :QUERY_WIDTH].tanh())
    gate, up = gate_up(torch.rms_norm(x, x.shape[1:])).chunk(2, -1)
    return x + down(gate * up)


# ---- With nothing between the products ----


def products(layers: list[Layer], x: Tensor) -> Tensor:
    """Each layer reads the first columns of the output before it."""
    for layer, (_, k) in zip(layers, w.DENSE_SHAPES, strict=True):
        x = layer(x[:, :k])
    return x


# ---- With fused kernels ----


def build_fused_block(contender: Contender, fmt: str) -> partial | None:
    """Llama's block as a function of x: in the contender's own fused layers if it has any, or else as in vLLM."""
    norms = [1 + normal(w.DENSE_SHAPES[0][1], std=0.1) for _ in range(2)]
    if mlp := contender.mlp(fmt, *w.DENSE_SHAPES[-1]):
        return partial(fused_block, [*(contender.dense(fmt, n, k) for n, k in w.DENSE_SHAPES[:2]), mlp], norms)
    layers = [contender.dense(fmt, n, k) for n, k in w.DENSE_SHAPES]
    if not layers[0]:
        return None
    load_vllm()
    return partial(vllm_block, layers, norms, normal(max(w.TOKENS), len(norms[0])))


def fused_block(layers: list[Layer], norms: list[Tensor], x: Tensor) -> Tensor:
    qkv, out, mlp = layers
    x = out(qkv(x, norm_weight=norms[0], norm_eps=NORM_EPS)[:, :QUERY_WIDTH].tanh(), residual=x)
    return mlp(x, norm_weight=norms[1], norm_eps=NORM_EPS, residual=x)


def expected_fused_block(layers: list[Any], norms: list[Tensor], x: Tensor) -> Tensor:
    qkv, out, w13, w2 = layers[0].dequantize(), layers[1].dequantize(), *layers[2].dequantize()
    x = x.float()
    x = x + (torch.rms_norm(x, x.shape[1:], norms[0].float(), NORM_EPS) @ qkv[:QUERY_WIDTH].t()).tanh() @ out.t()
    gate, up = (torch.rms_norm(x, x.shape[1:], norms[1].float(), NORM_EPS) @ w13.t()).chunk(2, -1)
    return x + gate * gate.sigmoid() * up @ w2.t()


def vllm_block(layers: list[Layer], norms: list[Tensor], residual: Tensor, x: Tensor) -> Tensor:
    """x is the previous block's last product, which the first norm adds to the residual. Both change in place."""
    qkv, out, gate_up, down = layers
    residual = residual[: len(x)]
    x = out(after_norm(qkv, x, residual, norms[0])[:, :QUERY_WIDTH].tanh())
    return after_gate(down, after_norm(gate_up, x, residual, norms[1]))


def after_norm(layer: Any, x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    if not hasattr(layer, "quantized"):
        ops.fused_add_rms_norm(x, residual, weight, NORM_EPS)
        return layer(x)
    codes, scales = torch.empty_like(x, dtype=FP8), torch.empty(len(x), 1)
    ops.rms_norm_dynamic_per_token_quant(codes, x, weight, scales, NORM_EPS, None, residual)
    return layer.quantized(codes, scales)


def after_gate(layer: Any, x: Tensor) -> Tensor:
    """In vLLM's dense models, no gate quantizes with a scale for each token. The layer does that by itself."""
    if hasattr(layer, "gated"):
        return layer.gated(x)
    hidden = x.new_empty(len(x), x.shape[1] // 2)
    ops.silu_and_mul(hidden, x)
    return layer(hidden)
