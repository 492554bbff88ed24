"""Decoder blocks: a contender's layers with torch's own kernels between them. tanh stands for attention."""

import torch
from contenders import Layer
from torch import Tensor

QUERY_WIDTH = 4096  # in both models


def attend(qkv: Layer, out: Layer, x: Tensor) -> Tensor:
    return x + out(qkv(torch.rms_norm(x, x.shape[1:]))[:, :QUERY_WIDTH].tanh())


def dense_block(layers: list[Layer], x: Tensor) -> Tensor:
    qkv, out, gate_up, down = layers
    x = attend(qkv, out, x)
    gate, up = gate_up(torch.rms_norm(x, x.shape[1:])).chunk(2, -1)
    return x + down(gate * up)


def expert_block(layers: list[Layer], router: Tensor, noise: Tensor, top_k: int, x: Tensor) -> Tensor:
    qkv, out, experts = layers
    x = attend(qkv, out, x)
    normed = torch.rms_norm(x, x.shape[1:])
    top = torch.addmm(noise[: len(x)], normed, router.t()).topk(top_k)
    return x + experts(normed, top.values.softmax(-1, torch.float32), top.indices.int())
