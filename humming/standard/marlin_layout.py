"""Marlin's layout in plain torch, in both directions. docs/marlin.md has it as formulas."""

import torch
from torch import Tensor

from humming.config import MAX_FEATURES

TILE_K, TILE_N = 16, 64

# A code [k, n] has k = 16r + 8u + 2t + v and n = 64b + 16i + 8h + g. Marlin's fields have those digits in this order:
_DIGITS = "rutvbihg"
_ORDERS = {4: "rbgtivhu", 8: "rbgtihvu"}


def check_bits(num_bits: int, is_a_8bit: bool = False) -> None:
    if num_bits not in (4, 8):
        raise ValueError(f"num_bits must be 4 or 8, got {num_bits!r}")
    if is_a_8bit:
        raise ValueError("is_a_8bit=True, Marlin's layout for 8-bit activations, is not supported")


def check_sizes(size_k: int, size_n: int) -> None:
    if not all(0 < size <= MAX_FEATURES and size % TILE_N == 0 for size in (size_k, size_n)):
        raise ValueError(
            f"size_n and size_k must be multiples of {TILE_N}, from {TILE_N} to {MAX_FEATURES}, "
            f"got {size_n} and {size_k}"
        )


def check_words(name: str, words: Tensor, *shape: int) -> None:
    if not isinstance(words, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(words).__name__}")
    if words.dtype != torch.int32 or words.shape != shape:
        raise ValueError(f"{name} must be torch.int32 {list(shape)}, got {words.dtype} {list(words.shape)}")


def checked_perm(perm: Tensor, size_k: int) -> Tensor:
    """Returns `perm` as int64 if it is a permutation. The check waits for the device."""
    if perm.dtype not in (torch.int32, torch.int64) or perm.shape != (size_k,):
        raise ValueError(f"perm must be empty or torch.int32 [{size_k}], got {perm.dtype} {list(perm.shape)}")
    missing = ~torch.isin(torch.arange(size_k, device=perm.device), perm)
    if missing.any():
        raise ValueError(f"perm must hold each of 0 to {size_k - 1} once, but lacks {int(missing.nonzero()[0])}")
    return perm.long()


def to_fields(words: Tensor, bits: int) -> Tensor:
    """The fields of int32 words as uint8, along the last dimension."""
    data = words.unsqueeze(-1).view(torch.uint8).flatten(-2)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def to_words(fields: Tensor, bits: int) -> Tensor:
    return (fields if bits == 8 else fields[..., 0::2] | fields[..., 1::2] << 4).contiguous().view(torch.int32)


def _reorder(codes: Tensor, k: int, n: int, source: str, target: str) -> Tensor:
    sizes = dict(zip(_DIGITS, (k // TILE_K, 2, 4, 2, n // TILE_N, 4, 2, 8), strict=True))
    return codes.reshape([sizes[digit] for digit in source]).permute([source.index(digit) for digit in target])


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Marlin's B from uint8 codes [K, N]."""
    k, n = codes.shape
    return to_words(_reorder(codes, k, n, _DIGITS, _ORDERS[bits]).reshape(k // TILE_K, -1), bits)


def unpack_codes(words: Tensor, bits: int) -> Tensor:
    k, n = words.shape[0] * TILE_K, words.shape[1] * 2 // bits
    return _reorder(to_fields(words, bits), k, n, _ORDERS[bits], _DIGITS).reshape(k, n)


def _transpose_runs(values: Tensor, rows: int, columns: int, width: int = 1) -> Tensor:
    """Reads each run along the last dimension as a matrix whose entries have `width` values, and transposes it."""
    run = rows * columns * width
    if values.dim() == 0 or values.shape[-1] % run:
        raise ValueError(f"Marlin's layout needs a multiple of {run} output channels, got shape {list(values.shape)}")
    runs = values.unflatten(-1, (values.shape[-1] // run, rows, columns, width))
    return runs.transpose(-2, -3).flatten(-4).contiguous()


# Each of these three is its own inverse.


def group_order(values: Tensor) -> Tensor:
    return _transpose_runs(values, 8, 8)


def channel_order(values: Tensor) -> Tensor:
    return _transpose_runs(values, 4, 4, 2)


def byte_order(values: Tensor) -> Tensor:
    """The further permutation of one-byte scales, after `group_order`."""
    return _transpose_runs(values, 2, 2)


def pack_interleaved(fields: Tensor, bits: int) -> Tensor:
    """Words that hold their even fields first, as AWQ's and Marlin's zero points do."""
    return to_words(_transpose_runs(fields, 16 // bits, 2), bits)


def unpack_interleaved(words: Tensor, bits: int) -> Tensor:
    return _transpose_runs(to_fields(words, bits), 2, 16 // bits)


def log2_excess(dtype: torch.dtype | None, bits: int) -> int:
    """Callers multiply FP8's scales (8 bits) and NVFP4's global scale (4 bits) by 2^this."""
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"these scales depend on the activations' type, float16 or bfloat16, got {dtype}")
    return (15 if dtype == torch.float16 else 127) - (7 if bits == 8 else 8)
