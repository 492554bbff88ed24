"""The quantized layer in place of GPT-2's `Conv1D`, which holds its weight as [K, N]."""

from torch import nn
from transformers import pytorch_utils

from humming.model.layers import Replacement


class Conv1D(Replacement, pytorch_utils.Conv1D):  # type: ignore[misc]
    """PEFT tells from the class that it must transpose an adapter to merge it."""

    __repr__ = nn.Module.__repr__

    @property
    def nf(self) -> int:  # type: ignore[override]
        return self.out_features

    @property
    def nx(self) -> int:  # type: ignore[override]
        return self.in_features
