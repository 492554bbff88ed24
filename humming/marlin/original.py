"""The interface of the original `marlin` package: symmetric int4 under float16, per channel or in groups of 128."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from humming.marlin.calls import multiply
from humming.marlin.helpers import marlin_permute_scales
from humming.standard import check_finite
from humming.standard import marlin_layout as layout
from humming.standard.marlin import scalar_types


def _gemm(a: Tensor, b: Tensor, c: Tensor | None, s: Tensor, n: int) -> Tensor:
    m, k = a.shape
    return multiply(a, c, b, None, s, None, None, None, None, scalar_types.uint4b8, m, n, k)


def mul(
    A: Tensor,
    B: Tensor,
    C: Tensor,
    s: Tensor,
    workspace: Tensor,
    thread_k: int = -1,
    thread_n: int = -1,
    sms: int = -1,
    max_par: int = 16,
) -> None:
    """Writes A [M, K] times the weight into C [M, N]. The workspace stays as it is, and the rest only tune Marlin."""
    if A.dim() != 2 or C.dim() != 2:
        raise ValueError(f"A and C must have shapes [M, K] and [M, N], got {list(A.shape)} and {list(C.shape)}")
    n = C.shape[1]
    if workspace.numel() < n // 128 * max_par:
        raise RuntimeError(f"workspace must have at least {n // 128 * max_par} entries, got {workspace.numel()}")
    _gemm(A, B, C, s, n)


class Layer(nn.Module):
    """A linear layer without a bias, whose saved buffers `B` and `s` are in Marlin's layout. `pack` fills them."""

    B: Tensor
    s: Tensor
    workspace: Tensor

    def __init__(self, infeatures: int, outfeatures: int, groupsize: int = -1) -> None:
        super().__init__()
        if groupsize not in (-1, 128):
            raise ValueError(f"groupsize must be -1 or 128, got {groupsize}")
        if infeatures % 128 or outfeatures % 256:
            raise ValueError(
                f"infeatures must be a multiple of 128 and outfeatures of 256, got {infeatures} and {outfeatures}"
            )
        layout.check_sizes(infeatures, outfeatures)
        self.k = infeatures
        self.n = outfeatures
        self.groupsize = infeatures if groupsize == -1 else groupsize
        self.register_buffer("B", torch.zeros(self.k // layout.TILE_K, 2 * self.n, dtype=torch.int32))
        self.register_buffer("s", torch.zeros(self.k // self.groupsize, self.n, dtype=torch.float16))
        self.register_buffer("workspace", torch.zeros(self.n // 128 * 16, dtype=torch.int32), persistent=False)

    def forward(self, A: Tensor) -> Tensor:
        if A.shape[-1:] != (self.k,):
            raise ValueError(f"A must have shape [..., {self.k}], got {list(A.shape)}")
        return _gemm(A.reshape(-1, self.k), self.B, None, self.s, self.n).view(*A.shape[:-1], self.n)

    @torch.no_grad()
    def pack(self, linear: nn.Linear, scales: Tensor) -> None:
        """Rounds the float16 weight of `linear` to multiples of `scales` [N, groups]."""
        weight = linear.weight
        groups = self.k // self.groupsize
        if weight.dtype != torch.float16 or weight.shape != (self.n, self.k):
            raise ValueError(
                f"linear.weight must be torch.float16 [{self.n}, {self.k}], got {weight.dtype} {list(weight.shape)}"
            )
        if scales.shape != (self.n, groups) and not (groups == 1 and scales.shape in ((self.n,), (1, self.n))):
            raise ValueError(f"scales must have shape [{self.n}, {groups}], got {list(scales.shape)}")
        scales = scales.reshape(self.n, groups).to(weight.device)
        check_finite("linear.weight", weight)
        check_finite("scales", scales.half())
        steps = (weight.unflatten(1, (groups, -1)) / scales[..., None]).nan_to_num(0)  # a group of zeros has scale 0
        self.B.copy_(layout.pack_codes((steps.round().clamp(-8, 7) + 8).to(torch.uint8).flatten(1).t(), 4))
        self.s.copy_(marlin_permute_scales(scales.t(), self.k, self.n, self.groupsize))


def replace_linear(
    module: nn.Module, name_filter: Callable[[str], bool] = lambda name: True, groupsize: int = -1, name: str = ""
) -> None:
    """Puts an empty `Layer` in place of each `nn.Linear` whose dotted name passes the filter."""
    for leaf, child in list(module._modules.items()):  # unlike named_children, it lists a shared module each time
        path = f"{name}.{leaf}" if name else leaf
        if isinstance(child, nn.Linear) and name_filter(path):
            if child.bias is not None:
                warnings.warn(f"{path} loses its bias: Marlin's Layer has none", stacklevel=2)
            setattr(module, leaf, Layer(child.in_features, child.out_features, groupsize))
        elif child is not None:
            replace_linear(child, name_filter, groupsize, path)
