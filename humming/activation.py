"""The function between the two projections of an MLP or an expert. csrc/quant/activation.h computes it."""

from dataclasses import KW_ONLY, dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

# In the order of ActivationKind. Each function's parameters have their defaults, or None if they are required.
_FUNCTIONS: dict[str, dict[str, float | None]] = {
    "identity": {},
    "silu": {},
    "gelu": {},
    "gelu_tanh": {},
    "relu2": {},
    "clamped_silu": {"limit": None, "alpha": 1.0, "beta": 0.0},
    "capped_silu": {"limit": None},
    "situ": {"alpha": None, "beta": 0.0},
}
_PARAMETERS = ("limit", "alpha", "beta")
_FLOAT32 = torch.finfo(torch.float32)


@dataclass(frozen=True, repr=False)
class Activation:
    """A function of the gate a and, if gated, the up projection b. With s the logistic function:

        identity      a * b
        silu          a s(a) * b
        gelu          a Phi(a) * b, and gelu_tanh with the tanh approximation
        relu2         max(a, 0)^2 * b
        clamped_silu  u s(alpha u) * (clamp(b, -limit, limit) + beta), where u = min(a, limit)
        capped_silu   min(a s(a), limit) * clamp(b, -limit, limit)
        situ          alpha tanh(a / alpha) s(a) * beta tanh(b / beta), or * b if beta is 0

    The last three are always gated. `arguments` is what the operators take.
    """

    function: str = "silu"
    _: KW_ONLY
    gated: bool = True
    limit: float | None = None
    alpha: float | None = None
    beta: float | None = None
    arguments: tuple[int, bool, float, float, float] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.function, str) or self.function not in _FUNCTIONS:
            raise ValueError(f"function must be one of {', '.join(_FUNCTIONS)}, got {self.function!r}")
        if not isinstance(self.gated, bool):
            raise TypeError(f"gated must be True or False, got {self.gated!r}")
        if _FUNCTIONS[self.function] and not self.gated:
            raise ValueError(f"{self.function} is always gated, got gated=False")
        values = {name: self._parameter(name) for name in _PARAMETERS}
        kind = list(_FUNCTIONS).index(self.function)
        vars(self).update(values, arguments=(kind, self.gated, *(value or 0.0 for value in values.values())))

    def _parameter(self, name: str) -> float | None:
        value = getattr(self, name)
        defaults = _FUNCTIONS[self.function]
        if name not in defaults:
            if value is not None:
                others = ", ".join(function for function, taken in _FUNCTIONS.items() if name in taken)
                raise ValueError(f"{self.function} takes no {name}, got {name}={value!r}; these do: {others}")
            return None
        value = defaults[name] if value is None else value
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise TypeError(f"{name} of {self.function} must be a number, got {value!r}")
        is_offset = name == "beta" and (self.function == "clamped_silu" or value == 0)
        lowest = -_FLOAT32.max if is_offset else _FLOAT32.tiny
        if not lowest <= value <= _FLOAT32.max:
            wanted = "finite" if is_offset else "positive and finite"
            raise ValueError(f"{name} of {self.function} must be {wanted} in float32, got {value!r}")
        return float(value)

    @staticmethod
    def parse(name: "str | Activation") -> "Activation":
        """Reads the name that transformers or vLLM gives a function. An Activation is returned unchanged."""
        if isinstance(name, Activation):
            return name
        if not isinstance(name, str):
            raise TypeError(f"activation must be an Activation or a name such as 'silu', got {name!r}")
        if (known := _NAMED.get(name.strip().lower())) is None:
            raise ValueError(f"activation must be an Activation or one of {', '.join(_NAMED)}, got {name!r}")
        return known

    @staticmethod
    def from_arguments(
        function: int = 0, gated: bool = False, limit: float = 0, alpha: float = 0, beta: float = 0
    ) -> "Activation":
        """The inverse of `arguments`. The defaults are the operators'."""
        name = list(_FUNCTIONS)[function]
        values = dict(zip(_PARAMETERS, (limit, alpha, beta), strict=True))
        return Activation(name, gated=gated, **{key: values[key] for key in _FUNCTIONS[name]})

    def __call__(self, a: Tensor, b: Tensor | None = None) -> Tensor:
        """The function in plain torch, which autograd can follow. It computes in the tensors' own type."""
        if self.gated == (b is None):
            raise TypeError(f"{self} takes {'a gate and an up tensor' if self.gated else 'one tensor'}")
        _, _, limit, alpha, beta = self.arguments
        match self.function:
            case "silu":
                a = F.silu(a)
            case "gelu":
                a = F.gelu(a)
            case "gelu_tanh":
                a = F.gelu(a, approximate="tanh")
            case "relu2":
                a = F.relu(a).square()
            case "clamped_silu":
                a = a.clamp_max(limit)
                a = a * torch.sigmoid(alpha * a)
            case "capped_silu":
                a = F.silu(a).clamp_max(limit)
            case "situ":
                a = alpha * torch.tanh(a / alpha) * torch.sigmoid(a)
        if b is None:
            return a
        if limit:
            b = b.clamp(-limit, limit) + beta
        elif beta:
            b = beta * torch.tanh(b / beta)
        return a * b

    def __repr__(self) -> str:
        given = "".join(f", {name}={getattr(self, name)}" for name in _FUNCTIONS[self.function])
        return f"Activation({self.function!r}{'' if self.gated else ', gated=False'}{given})"


_PLAIN = [function for function, parameters in _FUNCTIONS.items() if not parameters]
_NAMED = {
    **{function: Activation(function) for function in _PLAIN},
    **{f"{function}_no_mul": Activation(function, gated=False) for function in _PLAIN},
    "swish": Activation("silu"),
    "gelu_new": Activation("gelu_tanh"),
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
    "swigluoai": Activation("clamped_silu", limit=7, alpha=1.702, beta=1),
    "swiglustep": Activation("capped_silu", limit=7),
}
