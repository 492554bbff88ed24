"""Recognises the activation functions that vLLM sends as CUDA source. The text is compared, never run."""

import re
import reprlib
from functools import lru_cache

from humming.activation import Activation

Function = tuple[int, int, float, float, float]  # the operators' function, gating, limit, alpha and beta
NO_FUNCTION: Function = (0, 0, 0.0, 0.0, 0.0)

_GATINGS = ("unary", "binary_split", "binary_interleaved")
_NUMBER = r"\(([-+]?[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?)f\)"

# Without whitespace. A # stands for a number in brackets.
_EXP = '[](floatx){floaty;asm("ex2.approx.ftz.f32%0,%1;":"=f"(y):"f"(x*1.4426950408889634f));returny;}'
_PLAIN = {
    f"__fdividef(a,1.f+{_EXP}(-a))": "silu",
    "0.5f*a*(1.f+erff(a*0.7071067811865476f))": "gelu",
    "[](floata){constfloatcubic=0.044715f*a*a*a;constfloatinner=0.7978845608028654f*(a+cubic);"
    "return0.5f*a*(1.f+tanhf(inner));}(a)": "gelu_tanh",
    "fmaxf(a,0.f)*fmaxf(a,0.f)": "relu2",
}
_SITU = (
    "[](floata,floatb){constfloatgate=#*tanhf(a/#);"
    f"constfloatactivated_gate=__fdividef(gate,1.f+{_EXP}(-a));constfloatup=UP;returnactivated_gate*up;}}(a,b)"
)
# The function, and the parameter that each number is.
_GATED: dict[str, tuple[str, tuple[str, ...]]] = {
    **{f"({text})*b": (function, ()) for text, function in _PLAIN.items()},
    "[](floata,floatb){constfloatgate=fminf(a,#);constfloatup=fmaxf(fminf(b,#),-#);"
    f"constfloatactivated_gate=__fdividef(gate,1.f+{_EXP}(-#*gate));returnactivated_gate*(up+#);}}(a,b)": (
        "clamped_silu",
        ("limit", "limit", "limit", "alpha", "beta"),
    ),
    f"[](floata,floatb){{constfloatactivated_gate=__fdividef(a,1.f+{_EXP}(-a));"
    "constfloatgate=fminf(activated_gate,7.f);constfloatup=fmaxf(fminf(b,7.f),-7.f);returngate*up;}(a,b)": (
        "capped_silu",
        (),
    ),
    _SITU.replace("UP", "b"): ("situ", ("alpha", "alpha")),
    _SITU.replace("UP", "#*tanhf(b/#)"): ("situ", ("alpha", "alpha", "beta", "beta")),
}


@lru_cache(maxsize=256)
def recognise(activation_type: str | None, activation_impl: str | None) -> Function:
    if activation_type in (None, "none") and activation_impl is None:
        return NO_FUNCTION
    if activation_type not in _GATINGS or not isinstance(activation_impl, str):
        given = f"{activation_type!r} with {reprlib.repr(activation_impl)}"
        raise ValueError(f"activation_type must be one of {_GATINGS}, with an activation_impl, got {given}")

    text = "".join(activation_impl.split())
    gating = _GATINGS.index(activation_type)
    numbers = [float(number) for number in re.findall(_NUMBER, text)]
    pattern = re.sub(_NUMBER, "#", text)
    function, names = _GATED.get(pattern, ("", ())) if gating else (_PLAIN.get(pattern, ""), ())
    parameters = dict(zip(names, numbers, strict=False))
    if not function or "#" in text or [parameters[name] for name in names] != numbers:
        raise ValueError(
            f"the {activation_type} activation function {activation_impl[:400]!r} is not supported: Humming compiles "
            "nothing, and knows only the expressions of vLLM 0.35"
        )
    if function == "capped_silu":
        parameters = {"limit": 7.0}
    kind, _, limit, alpha, beta = Activation(function, gated=bool(gating), **parameters).arguments
    return kind, gating, limit, alpha, beta
