"""Gives a backward pass the arguments of its operator by name, since some operators have too many to count."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor


class Arguments:
    """Keeps the arguments of an operator's call for its backward pass, by name."""

    def __init__(self, operator: Any, unused: Sequence[str] = ()) -> None:
        """Those that are `unused` are not kept, so they may be freed or overwritten."""
        self.defaults = {formal.name: formal.default_value for formal in operator._schema.arguments}
        self.unused = dict.fromkeys(unused)

    def save(self, ctx: Any, inputs: Sequence[Any], **outputs: Tensor) -> None:
        given = dict(zip(self.defaults, inputs, strict=False))  # the dispatcher leaves out trailing defaults
        named = self.defaults | given | self.unused | outputs
        ctx.tensor_names = [name for name, value in named.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*(named.pop(name) for name in ctx.tensor_names))
        ctx.constants = named

    def load(self, ctx: Any) -> tuple[SimpleNamespace, list[str]]:
        """What was saved, and the names of the arguments that need a gradient."""
        call = SimpleNamespace(**ctx.constants, **dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True)))
        return call, [name for name, is_needed in zip(self.defaults, ctx.needs_input_grad, strict=False) if is_needed]

    def in_order(self, ctx: Any, grads: dict[str, Tensor]) -> tuple[Tensor | None, ...]:
        places = zip(self.defaults, ctx.needs_input_grad, strict=False)
        return tuple(grads.get(name) if is_needed else None for name, is_needed in places)
