"""The module that auto-round builds for each quantized layer."""

from collections.abc import Mapping

import torch
from torch import Tensor

from humming.linear import Linear
from humming.vllm.errors import refusing
from humming.vllm.weights import BaseWeightSchema


class HummingLayer(torch.nn.Module):
    """Holds a checkpoint's tensors until `transform` makes a `Linear` of them. Padding stays invisible."""

    def __init__(
        self,
        shape_n: int,
        shape_k: int,
        weight_config: BaseWeightSchema,
        has_bias: bool = False,
        pad_n_to_multiple: int = 1,
        pad_k_to_multiple: int = 1,
        torch_dtype: torch.dtype = torch.float16,
    ) -> None:
        super().__init__()
        self.shape_n, self.shape_k, self.has_bias = shape_n, shape_k, has_bias
        self.weight_config, self.torch_dtype = weight_config, torch_dtype
        self.linear: Linear | None = None

    def load_from_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes the tensors under the checkpoint's names."""
        if self.has_bias != ("bias" in tensors):
            raise ValueError(f"has_bias is {self.has_bias}, but the tensors are {', '.join(tensors)}")
        self.linear = None
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.detach())

    def transform(self) -> None:
        """Packs the loaded tensors on their device, and drops them."""
        tensors = dict(self.named_buffers(recurse=False))
        schema, standard = self.weight_config.to_standard(tensors, [self.shape_n], [self.shape_k], self.torch_dtype)
        with refusing(schema):
            self.linear = Linear.from_quantized(standard, schema.quant_config(), self.shape_k, self.torch_dtype)
        for name in tensors:
            delattr(self, name)

    def forward(self, x: Tensor) -> Tensor:
        if self.linear is None:
            raise RuntimeError("the layer has no packed weight yet; call load_from_tensors and transform first")
        return self.linear(x)
