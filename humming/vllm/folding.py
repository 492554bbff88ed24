"""Makes every MXFP4 weight foldable, so that its packed shape and format code do not depend on its values.

Engines move experts between layers, reload weights under captured graphs, and cache graphs that hold the format code.
"""

import warnings

import torch
from torch import Tensor

from humming import _ops, dtypes
from humming.config import MXFP4_GROUP
from humming.standard import Tensors
from humming.standard.stream import pack_stream, unpack_stream

_SIGN = 8
_VANISHING_SHIFT = 5  # 6 / 2^5 rounds to zero


def make_foldable(tensors: Tensors, k: int) -> Tensors:
    """Rounds each group whose scale is under 2^-11 of its row's largest to that scale.

    No weight moves by more than 2^-13 of the largest scale. The tensors are those of one weight, or of a stack.
    """
    warnings.warn(
        f"Some MXFP4 groups have scales under 2^-{_ops.FOLD_RANGE} of their row's largest. For FP8 activations, their "
        f"weights are rounded by at most 2^-{_ops.FOLD_RANGE + 2} of that scale. 16-bit activations keep them exact.",
        stacklevel=1,
    )
    codes = tensors["weight"].clone()
    scales = tensors["weight_scale"].view(torch.uint8).clone()
    for words, exponents in zip(codes.view(-1, *codes.shape[-2:]), scales.view(-1, *scales.shape[-2:]), strict=True):
        _raise_small_scales(words, exponents, k)
    return tensors | {"weight": codes, "weight_scale": scales}


def _raise_small_scales(words: Tensor, exponents: Tensor, k: int) -> None:
    codes = unpack_stream(words, 4, k).int()
    group = torch.arange(k, device=words.device) // MXFP4_GROUP
    columns = exponents[:, group].int()
    largest = columns.masked_fill(codes % _SIGN == 0, 0).amax(1, keepdim=True)
    least = (largest - _ops.FOLD_RANGE).clamp_min(0)

    values = torch.tensor(dtypes.float4e2m1.magnitudes(), dtype=torch.float32, device=words.device)
    shifted = values / 2 ** torch.arange(_VANISHING_SHIFT + 1, device=words.device)[:, None]
    nearest = (shifted[..., None] - values).abs().argmin(2).int()  # by shift and magnitude
    magnitudes = nearest[(least - columns).clamp(0, _VANISHING_SHIFT), codes % _SIGN]
    words.copy_(pack_stream(codes & _SIGN | magnitudes, 4))
    exponents.copy_(torch.maximum(exponents, least))
