"""grad W, the product that a backward pass needs. The kernels compute only x W^T, so torch multiplies here.

A weight is decoded one band of columns at a time. Each band gives whole columns of the result, so no sum is split.
Nothing here reads a tensor on the host, and nothing adds atomically.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from humming import _ops
from humming.config import Format, ceil_div
from humming.hadamard import rotate

BAND_WEIGHTS = 2**27  # So many weights are decoded at once, unless the narrowest band has more.
_MAX_GROUPS = 1023  # of torch's grouped product


def times_weight(grad: Tensor, weight: Tensor, weight_scale: Tensor, format: int, n: int, k: int) -> Tensor:
    """The gradient [..., k] of a GEMM's x, from that [..., n] of its output. Quantizing x counts as the identity."""
    if n * k <= BAND_WEIGHTS:
        return _rotated_back(grad @ _ops.dequantize(weight, weight_scale, format, n, k, False), format)
    result, places = _by_bands(lambda band: grad @ band[0], weight[None], weight_scale[None], format, n, k)
    return _rotated_back(result[..., :k] if places is None else result.index_select(-1, places[0]), format)


def times_experts(
    grad: Tensor, experts: Tensor, offsets: Tensor, weight: Tensor, weight_scale: Tensor, format: int, n: int, k: int
) -> Tensor:
    """The same for the rows [R, n] of a stack of experts, in the grouped contiguous form of `moe_gemm`.

    `offsets` is int32 and starts at 0. `experts` has each row's expert. Rows from `offsets[-1]` on may name any of
    them, and their results are arbitrary.
    """
    if _has_grouped_mm(grad, weight, n):
        product = partial(torch._grouped_mm, grad, offs=offsets[1:])
        result, places = _by_bands(product, weight, weight_scale, format, n, k)
        result = result[:, :k] if places is None else result.gather(1, places[experts])
    else:
        result = _by_blocks(grad, experts, offsets, weight, weight_scale, format, n, k)
    return _rotated_back(result, format)


def _has_grouped_mm(grad: Tensor, weight: Tensor, n: int) -> bool:
    """On other GPUs and in float16, torch reads the offsets on the host. It needs rows of whole 16 bytes."""
    if len(weight) > _MAX_GROUPS or _ops.narrowest_band(weight, n) > BAND_WEIGHTS or n % 8:
        return False
    if not grad.is_cuda:
        return grad.dtype == torch.bfloat16
    return grad.dtype == torch.bfloat16 and torch.cuda.get_device_capability(grad.device) in ((9, 0), (10, 0))


def _by_blocks(
    grad: Tensor, experts: Tensor, offsets: Tensor, weight: Tensor, weight_scale: Tensor, format: int, n: int, k: int
) -> Tensor:
    """Cuts each expert's rows into blocks of one size, for a batched product whose shape the routing does not change.

    A block is as long as the mean expert, so there are fewer than two blocks for each expert.
    """
    routes = len(grad)
    count = len(weight)
    device = grad.device
    size = ceil_div(routes, count)
    blocks = torch.arange(min(routes, (routes + count * (size - 1)) // size), device=device)
    lengths = (offsets.diff() + size - 1) // size
    ends = lengths.cumsum(0)
    shifts = (ends - lengths) * size - offsets[:-1]  # from an expert's rows to their places in the blocks
    owners = torch.searchsorted(ends, blocks, right=True).clamp_max(count - 1)
    sources = ((blocks * size - shifts[owners])[:, None] + torch.arange(size, device=device)).clamp_max(routes - 1)
    places = (torch.arange(routes, device=device) + shifts[experts]).clamp_max(len(blocks) * size - 1)

    def times_blocks(source: Tensor, owner: Tensor) -> Tensor:
        stack = weight.index_select(0, owner), weight_scale[owner]
        result, columns = _by_bands(partial(torch.bmm, grad[source]), *stack, format, n, k)
        return result[..., :k] if columns is None else result.gather(2, columns[:, None].expand(-1, size, -1))

    step = max(BAND_WEIGHTS // (n * k), 1)
    results = [times_blocks(*each) for each in zip(sources.split(step), owners.split(step), strict=True)]
    return torch.cat(results).flatten(0, 1)[places]


def _by_bands(
    product: Callable[[Tensor], Tensor], stack: Tensor, scales: Tensor, format: int, n: int, k: int
) -> tuple[Tensor, Tensor | None]:
    """Joins the `product` of each band [count, n, columns] of a stack of weights.

    The library chooses the order of the columns, and may pad them. The second result [count, k] has the place of each
    weight's columns, or is None if they are the first k.
    """
    results, sources = [], []
    for band in _ops.cut_into_bands(stack, n, BAND_WEIGHTS):
        values, columns = _ops.dequantize_band(stack, scales, format, n, k, *band)
        results.append(product(values))
        sources.append(columns)
        del values  # to make room for the next band
    result = torch.cat(results, -1) if len(results) > 1 else results[0]
    if not sources[0].numel():
        return result, None
    columns = torch.cat(sources, 1)
    return result, columns.masked_fill(columns < 0, k).argsort(1)[:, :k]


def _rotated_back(grad: Tensor, format: int) -> Tensor:
    log2_hadamard = Format.decode(format).log2_hadamard
    return rotate(grad, 2**log2_hadamard).to(grad.dtype) if log2_hadamard else grad
