"""What `MoE` and `MLP` share. Both have two packed projections, named w13 and w2."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from humming._module import TAKEN, Layer, PackedModule
from humming.standard import Tensors


def static_tensors(index: int, input_scale: Sequence[Any], input_zero_point: Sequence[Any]) -> Tensors:
    tensors = {}
    for name, pair, dtype in (
        ("input_scale", input_scale, torch.float32),
        ("input_zero_point", input_zero_point, None),
    ):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{name} must be a pair, for the inputs of w13 and of w2, got {pair!r}")
        if pair[index] is not None:
            tensors[name] = torch.as_tensor(pair[index], dtype=dtype)
    return tensors


@contextmanager
def naming(projection: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"{projection}: {error}") from None


def split_projections(tensors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Sorts keys such as "w13.weight" by their projection."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a dict with keys such as 'w13.weight', got {type(tensors).__name__}")
    parts: dict[str, dict[str, Any]] = {"w13": {}, "w2": {}}
    for key, tensor in tensors.items():
        projection, _, name = str(key).partition(".")
        if projection not in parts:
            raise ValueError(f"tensors has the unknown key {key!r}; keys start with 'w13.' or 'w2.'")
        parts[projection][name] = tensor
    return parts


class TwoProjections(Layer):
    w2: PackedModule

    @property
    def dtype(self) -> torch.dtype:
        return self.w2.dtype

    @property
    def hidden_size(self) -> int:
        return self.w2.layer_config.shape_n

    @property
    def intermediate_size(self) -> int:
        return self.w2.layer_config.shape_k

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads both projections or neither. Torch visits them afterwards, and loads their parameters."""
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        staged = []
        for name in ("w13", "w2"):
            projection: Any = self._modules[name]
            try:
                staged.append(projection._stage_state(state_dict, f"{prefix}{name}.", local_metadata, missing_keys))
            except (TypeError, ValueError) as error:
                error_msgs.append(f"While loading {prefix}{name}.weight: {error}")
            state_dict[f"{prefix}{name}.{TAKEN}"] = True
        if len(staged) == 2:
            for put_in_place in staged:
                put_in_place()
            return
        for name, bias in self.named_parameters():
            state_dict[prefix + name] = bias
