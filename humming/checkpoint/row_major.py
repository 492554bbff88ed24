"""The layout that most families share: rows of codes along K, beside a table of scales [N / rows, K / columns]."""

import re
from dataclasses import dataclass, field, replace

import torch

from humming import dtypes
from humming.checkpoint.base import QuantizedWeight, Tensors, WeightSchema, count_groups, take
from humming.checkpoint.contradictions import uses_zero_points
from humming.config import QuantConfig
from humming.standard import WIDE_FLOATS, check_finite, scale_dtype_of, scale_values
from humming.standard.stream import pack_stream

E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
STORED_SCALES = {
    dtypes.float8e4m3: (torch.float8_e4m3fn,),
    dtypes.float8e8m0: E8M0_DTYPES,
    None: WIDE_FLOATS + E8M0_DTYPES,  # the format leaves it open, so the tensor decides
}


def pack_signed(leaf: str, values: torch.Tensor, bits: int) -> torch.Tensor:
    half = 1 << (bits - 1)
    if int(values.min()) < -half or int(values.max()) >= half:
        raise ValueError(f"{leaf} holds values that do not fit {bits} signed bits")
    return pack_stream(values.to(torch.uint8) + half, bits)


def _holds_values(tensor: torch.Tensor) -> bool:
    return bool((tensor.float() if tensor.is_floating_point() else tensor).any())


@dataclass(frozen=True)
class RowMajorSchema(WeightSchema):
    """A family states the format, and overrides the steps in which its tensors differ.

    `scale_format` is the config's own name for the type of the scales, if it gives one.
    """

    config: QuantConfig
    scale_format: str = field(default="", kw_only=True)

    def convert(self, tensors: Tensors) -> QuantizedWeight:
        weight, n, k = self.take_codes(tensors)
        scale = self.take_scales(tensors, n, k)
        config = replace(self.config, scale_dtype=scale_dtype_of(scale)) if scale.element_size() == 1 else self.config
        standard = {"weight": weight, "weight_scale": scale, **self.take_more(tensors, n, k)}
        return QuantizedWeight(config, standard | self._take_zero_point(tensors, n, k), n, k)

    def take_codes(self, tensors: Tensors, leaf: str = "weight") -> tuple[torch.Tensor, int, int]:
        """The standard `weight`, N and K. Integers take a byte each; floats are a stream of bytes."""
        weight_type = self.config.weight
        if not weight_type.is_floating_point_type:
            values = take(tensors, leaf, [torch.int8], [None, None])
            return pack_signed(leaf, values, weight_type.num_bits), values.shape[0], values.shape[1]
        data = take(tensors, leaf, [dtypes.TORCH_DTYPES.get(weight_type, torch.uint8)], [None, None])
        k, rest = divmod(data.shape[1] * 8, weight_type.num_bits)
        if rest:
            raise ValueError(f"{leaf} has shape {list(data.shape)}; its rows do not hold whole {weight_type} codes")
        return pack_stream(data.view(torch.uint8), 8), len(data), k

    def take_scales(self, tensors: Tensors, n: int, k: int, leaf: str = "weight_scale") -> torch.Tensor:
        scale = self.take_table(tensors, leaf, STORED_SCALES[self.config.scale_dtype], n, k)
        if scale.dtype == torch.uint8 and re.search("e[3-5]m[2-4]", self.scale_format.lower()):
            raise ValueError(f"{leaf} holds bytes that the config calls {self.scale_format[:40]}; accepted: e8m0")
        if scale.dtype in E8M0_DTYPES:
            scale = scale.view(torch.uint8)
        check_finite(leaf, scale_values(scale))
        return scale

    def take_more(self, tensors: Tensors, n: int, k: int) -> dict[str, torch.Tensor]:
        """Any further standard tensors."""
        return {}

    def table_shape(self, n: int, k: int) -> tuple[int, int]:
        return count_groups(n, self._tile_rows(n)), count_groups(k, self.config.group_size)

    def take_table(
        self, tensors: Tensors, leaf: str, accepted: tuple[torch.dtype, ...], n: int, k: int
    ) -> torch.Tensor:
        """A value for each tile. Files may leave out the last dimensions if their size is 1."""
        table = self.table_shape(n, k)
        shapes = [table[:kept] for kept in (2, 1, 0) if set(table[kept:]) <= {1}]
        return take(tensors, leaf, accepted, *shapes).reshape(table)

    def take_zero_points(self, tensors: Tensors, leaf: str, n: int, k: int) -> torch.Tensor:
        """A signed zero point for each scale."""
        return self.take_table(tensors, leaf, (torch.int8, torch.int32), n, k)

    def _take_zero_point(self, tensors: Tensors, n: int, k: int) -> dict[str, torch.Tensor]:
        """The standard `zero_point`, or nothing. Symmetric files may store a table of zeros."""
        leaf, is_stated = "weight_zero_point", self.config.zero_point
        if not is_stated and (leaf not in tensors or not _holds_values(tensors[leaf])):
            return {}
        if self.config.weight.is_floating_point_type:
            raise ValueError(f"{leaf} is not 0, but only integer weights have zero points")
        table = self.take_zero_points(tensors, leaf, n, k)
        if not is_stated and not uses_zero_points(leaf, table):
            return {}
        return {"zero_point": self.pack_zero_points(leaf, table, n)}

    def pack_zero_points(self, leaf: str, table: torch.Tensor, n: int) -> torch.Tensor:
        """The standard `zero_point`, which has a value for every row, from a table of signed ones."""
        by_row = table[torch.arange(n, device=table.device) // self._tile_rows(n)]
        return pack_signed(leaf, by_row.t(), self.config.weight.num_bits).t()

    def _tile_rows(self, n: int) -> int:
        return n if self.config.scale_type == "tensor" else self.config.group_size_n or 1
