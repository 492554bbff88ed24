"""Streams of codes: code i fills bits i * b to i * b + b - 1 of a run of int32 words, lowest bit first."""

import torch

from humming.config import ceil_div

# Eight codes, one in each byte of an int64, close up into `bits` bytes in three rounds. In each, the upper half of
# every lane of 2, 4 and then 8 bytes moves down against the lower half.
_HALF_LANE_BYTES = (1, 2, 4)


def _low_bits(count: int, lane_bytes: int) -> int:
    """The lowest `count` bits of every lane of an int64."""
    return sum(((1 << count) - 1) << shift for shift in range(0, 64, 8 * lane_bytes))


def _padded(values: torch.Tensor, length: int, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous copy, filled up with zeros along the last dimension."""
    result = values.new_zeros((*values.shape[:-1], length), dtype=dtype)
    result[..., : values.shape[-1]] = values
    return result


def _check_bits(bits: int) -> None:
    if bits not in range(1, 9):
        raise ValueError(f"bits must be from 1 to 8, got {bits!r}")


def pack_stream(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """The low `bits` bits of integer codes [..., count] as int32 [..., ceil(count * bits / 32)]."""
    _check_bits(bits)
    count = codes.shape[-1]
    data = _padded(codes, ceil_div(count, 32) * 32, torch.uint8)
    if bits < 8:
        lanes = data.view(torch.int64)
        for half in _HALF_LANE_BYTES:
            mask = _low_bits(half * bits, 2 * half)
            lanes = lanes & mask | (lanes >> 8 * half & mask) << half * bits
        data = lanes.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits].contiguous().flatten(-2)
    return data.view(torch.int32)[..., : ceil_div(count * bits, 32)].contiguous()


def unpack_stream(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` unsigned codes of int32 streams [..., words], as int32 [..., count]."""
    _check_bits(bits)
    needed = ceil_div(count * bits, 32)
    if words.dtype != torch.int32 or words.shape[-1] < needed:
        raise ValueError(
            f"words must be int32 [..., {needed}] for {count} {bits}-bit codes, got {words.dtype} {list(words.shape)}"
        )
    data = _padded(words[..., :needed], ceil_div(count, 32) * bits, torch.int32).view(torch.uint8)
    if bits < 8:
        lanes = _padded(data.unflatten(-1, (-1, bits)), 8, torch.uint8).flatten(-2).view(torch.int64)
        for half in reversed(_HALF_LANE_BYTES):
            mask = _low_bits(half * bits, 2 * half)
            lanes = lanes & mask | (lanes >> half * bits & mask) << 8 * half
        data = lanes.view(torch.uint8)
    return data[..., :count].int()
