"""The router of a mixture of experts, as a module. csrc/moe/router.h states its rule."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from humming import standard
from humming._functional.fused import check_fused
from humming._functional.routing import SCORINGS, Rule, route
from humming.standard import WIDE_FLOATS


class Router(nn.Module):
    """Chooses each token's experts from the logits x weight^T + bias, and gives them weights.

    Args:
        weight: [E, H], or None for a router that is given logits. It is frozen until `requires_grad_()`.
        bias: [E]. It stays float32 when the module is cast, and so does `selection_bias`.
        scoring: "softmax" or "sigmoid", which turns logits into scores.
        renormalize: the chosen scores are divided by their sum.
        scale: multiplies them after that.
        selection_bias: [E]. It is added to the scores for the choice alone.
        groups, top_groups: the experts form equal groups, and only those of the best few can be chosen.
        shared_gate: there is one more logit, the last. Its sigmoid is the weight of a shared expert.
    """

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    selection_bias: Tensor | None

    def __init__(
        self,
        weight: Tensor | None,
        top_k: int,
        *,
        bias: Tensor | None = None,
        scoring: str = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        selection_bias: Tensor | None = None,
        groups: int = 1,
        top_groups: int = 1,
        shared_gate: bool = False,
    ) -> None:
        super().__init__()
        self.top_k, self.scoring, self.renormalize, self.scale = top_k, scoring, renormalize, scale
        self.groups, self.top_groups, self.shared_gate = groups, top_groups, shared_gate
        for name, tensor in (("weight", weight), ("bias", bias), ("selection_bias", selection_bias)):
            if tensor is not None:
                tensor = standard.check_tensor(name, tensor, WIDE_FLOATS).detach()
                tensor = tensor.contiguous() if name == "weight" else tensor.float()
            if name == "selection_bias":
                self.register_buffer(name, tensor)
            else:
                self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))
        self._check()

    def _check(self) -> None:
        """The operator checks the numbers, in a call without tokens. Without a weight, the first real call does."""
        for name, kinds in _SETTINGS.items():
            if type(value := getattr(self, name)) not in kinds:
                raise TypeError(f"{name} must be of type {kinds[0].__name__}, got {value!r}")
        if self.scoring not in SCORINGS:
            raise ValueError(f"scoring must be one of {', '.join(SCORINGS)}, got {self.scoring!r}")
        if self.weight is None:
            if self.bias is not None:
                raise ValueError("a router without a weight is given logits, so its bias must be None, got a tensor")
            return
        if self.weight.dim() != 2:
            raise ValueError(f"weight must have shape [experts, hidden], got {list(self.weight.shape)}")
        logits = len(self.weight)
        for name, size in (("bias", logits), ("selection_bias", logits - self.shared_gate)):
            if (vector := getattr(self, name)) is not None:
                standard.check_size(name, vector, [(size,)], f"a weight of {logits} rows")
        no_tokens = torch.empty(0, logits, dtype=torch.float32, device="cpu")
        route(no_tokens, None, None, self._rule(0)._replace(selection_bias=None))

    def _rule(self, shared_slots: int) -> Rule:
        return Rule(
            *(self.top_k, SCORINGS.index(self.scoring), self.renormalize, self.scale, self._buffers["selection_bias"]),
            *(self.groups, self.top_groups, shared_slots or int(self.shared_gate), self.shared_gate),
        )

    def forward(
        self,
        x: Tensor,
        *,
        from_logits: bool = False,
        shared_slots: int = 0,
        norm_weight: Tensor | None = None,
        norm_eps: float = 1e-6,
    ) -> tuple[Tensor, ...]:
        """From x [..., H] to float32 `topk_weights` and int32 `topk_ids`. After a norm, its result is a third.

        Args:
            from_logits: x has the logits, as it always has for a router without a weight.
            shared_slots: so many slots follow the top_k, with the ids E, E + 1 and so on. A gate makes it 1 or more.
        """
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor of hidden states or of logits, got {type(x).__name__}")
        weight, bias = (None, None) if from_logits else (self.weight, self.bias)
        if norm_weight is None:
            return route(x, weight, bias, self._rule(shared_slots))[:2]
        check_fused(x.dtype, None, norm_weight, norm_eps, None)
        return route(x, weight, bias, self._rule(shared_slots), norm_weight, norm_eps)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        """A selection bias in 16 bits would choose other experts."""

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if tensor.dim() == 2 or result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(convert, recurse)

    def extra_repr(self) -> str:
        shape = None if self.weight is None else " x ".join(map(str, self.weight.shape))
        return ", ".join([f"weight={shape}", *(f"{name}={getattr(self, name)}" for name in _SETTINGS)])


_SETTINGS: dict[str, tuple[type, ...]] = {
    "top_k": (int,),
    "scoring": (str,),
    "renormalize": (bool,),
    "scale": (float, int),
    "groups": (int,),
    "top_groups": (int,),
    "shared_gate": (bool,),
}
