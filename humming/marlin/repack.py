"""Repacks GPTQ's and AWQ's weights into Marlin's layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from humming.marlin._ops import operator
from humming.standard import marlin_layout as layout
from humming.standard.marlin_layout import TILE_K

CHUNK_CODES = 1 << 23  # bounds the temporaries, which take 5 bytes a code


def _empty(b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int, *flags: Any) -> Tensor:
    return b_q_weight.new_empty(*b_q_weight.shape[:-2], size_k // TILE_K, size_n * num_bits // 2)


def _check(words: Tensor, k: int, n: int, bits: int, along_k: bool, stacked: bool = False) -> None:
    layout.check_bits(bits)
    layout.check_sizes(k, n)
    experts = [len(words) if words.dim() else 1] if stacked else []
    layout.check_words("b_q_weight", words, *experts, *((k * bits // 32, n) if along_k else (k, n * bits // 32)))


def _repack(words: Tensor, k: int, n: int, bits: int, read: Callable[[int, int], Tensor]) -> Tensor:
    """`read(first, end)` gives those rows of the codes [K, N]. A stack of experts counts as one tall matrix."""
    result = _empty(words, k, n, bits)
    tile_rows = result.flatten(0, -2)
    step = max(CHUNK_CODES // (TILE_K * n), 1)
    for first in range(0, len(tile_rows), step):
        end = min(first + step, len(tile_rows))
        tile_rows[first:end] = layout.pack_codes(read(first * TILE_K, end * TILE_K), bits)
    return result


def _from_gptq(words: Tensor, k: int, n: int, bits: int, perm: Tensor | None = None) -> Tensor:
    matrix = words.flatten(0, -2)
    per_word = 32 // bits

    def read(first: int, end: int) -> Tensor:
        rows = torch.arange(first, end, device=words.device) if perm is None else perm[first:end]
        codes = matrix.index_select(0, rows // per_word)
        codes >>= (rows % per_word * bits).int()[:, None]
        return codes.bitwise_and_((1 << bits) - 1).to(torch.uint8)

    return _repack(words, k, n, bits, read)


def _from_awq(words: Tensor, k: int, n: int, bits: int) -> Tensor:
    matrix = words.flatten(0, -2)
    return _repack(words, k, n, bits, lambda first, end: layout.unpack_interleaved(matrix[first:end], bits))


@operator(fake=_empty)
def gptq_marlin_repack(b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int) -> Tensor:
    """B from int32 [size_k * num_bits / 32, size_n], whose words run along K."""
    _check(b_q_weight, size_k, size_n, num_bits, along_k=True)
    return _from_gptq(b_q_weight, size_k, size_n, num_bits)


@operator(fake=lambda b_q_weight, perm, *sizes: _empty(b_q_weight, *sizes))
def gptq_marlin_repack_v1(
    b_q_weight: Tensor, perm: Tensor | None, size_k: int, size_n: int, num_bits: int, is_a_8bit: bool = False
) -> Tensor:
    """The repack of every `gptq_marlin_gemm`. Unless `perm` is empty, row k of B is the source's row `perm[k]`."""
    if torch.compiler.is_dynamo_compiling():  # checking perm needs its values
        return torch.ops.humming.gptq_marlin_repack_v1(b_q_weight, perm, size_k, size_n, num_bits, is_a_8bit)
    layout.check_bits(num_bits, is_a_8bit)
    _check(b_q_weight, size_k, size_n, num_bits, along_k=True)
    perm = layout.checked_perm(perm, size_k).to(b_q_weight.device) if perm is not None and perm.numel() else None
    return _from_gptq(b_q_weight, size_k, size_n, num_bits, perm)


@operator(fake=_empty)
def awq_marlin_repack(b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int, is_a_8bit: bool = False) -> Tensor:
    """B from int32 [size_k, size_n * num_bits / 32], whose words run along N and are interleaved."""
    layout.check_bits(num_bits, is_a_8bit)
    _check(b_q_weight, size_k, size_n, num_bits, along_k=False)
    return _from_awq(b_q_weight, size_k, size_n, num_bits)


@operator(fake=_empty)
def gptq_marlin_moe_repack(b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int) -> Tensor:
    """`gptq_marlin_repack` with a leading dimension of experts."""
    _check(b_q_weight, size_k, size_n, num_bits, along_k=True, stacked=True)
    return _from_gptq(b_q_weight, size_k, size_n, num_bits)


@operator(fake=_empty)
def awq_marlin_moe_repack(b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int) -> Tensor:
    """`awq_marlin_repack` with a leading dimension of experts."""
    _check(b_q_weight, size_k, size_n, num_bits, along_k=False, stacked=True)
    return _from_awq(b_q_weight, size_k, size_n, num_bits)
