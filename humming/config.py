"""Describes formats: `QuantConfig` for users, `LayerConfig` for packed weights, and `Format` for the operators."""

import re
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from humming import dtypes
from humming.dtypes import ACTIVATION_DTYPES, DataType
from humming.vllm.enums import (  # noqa: F401 (vLLM imports its enums from here)
    GemmType,
    InputQuantizationMode,
    MmaType,
    WeightScale2Type,
    WeightScaleType,
)

MAX_FEATURES = 2**24
MAX_EXPERTS = 4096
MXFP4_GROUP = 32
GROUP_UNIT = 16  # the columns of one MMA
MAX_GROUP_SIZE_N = 2**14 - 1
MAX_GROUP_SIZE = GROUP_UNIT * (2**14 - 1)
MAX_INT8_COLUMNS = 2**17 - 128  # so that the int32 accumulator cannot overflow
ACTIVATION_GROUP_SIZES = (32, 64, 128)
HADAMARD_BLOCK_SIZES = tuple(2**power for power in range(1, 10))

# In the order of the enums in csrc/quant/format.h.
SCALE_DTYPES = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float8e4m3, dtypes.float8e8m0)
SCALE_2_TYPES = (None, "tensor", "channel")
ACTIVATIONS = (None, dtypes.int8, dtypes.float8e4m3, dtypes.float8e5m2, dtypes.float4e2m1, dtypes.float4e2m1)
NVFP4_ACTIVATION, MXFP4_ACTIVATION = 4, 5  # indices into that
ACTIVATION_SCALES = (None, "tensor", "static", *ACTIVATION_GROUP_SIZES)

_FP4_FORMATS = {(16, dtypes.float8e4m3): "nvfp4", (MXFP4_GROUP, dtypes.float8e8m0): "mxfp4"}  # by their scales
_PRESETS = {
    "nvfp4": "float4e2m1-g16-scale:float8e4m3",
    "mxfp4": "float4e2m1-g32-scale:float8e8m0",
    "mxfp6": "float6e2m3-g32-scale:float8e8m0",
    "mxfp8": "float8e4m3-g32-scale:float8e8m0",
    "fp8-block": "float8e4m3-b128x128",
    "fp8": "float8e4m3",
}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def implied_scale_type(group_size: int | None, group_size_n: int | None) -> str:
    """The scale type that follows from the group sizes. A size that is absent may be None or 0."""
    return "block" if (group_size_n or 1) > 1 else "group" if group_size else "channel"


@dataclass(frozen=True, init=False)
class QuantConfig:
    """The format of a weight, W = (code - zero) * scale * second scale, and of the activations that it multiplies.

    Args:
        weight: "int1" to "int8", or a signed minifloat of 3 to 8 bits such as "float4e2m1".
        group_size: columns that share a scale, a multiple of 16. None: one scale per output channel.
        group_size_n: rows that share a group's scale (block scales).
        zero_point: integer weights have a zero point for each row and group.
        scale_dtype: "float16", "bfloat16", "float32", "float8e8m0", or "float8e4m3", which adds a second scale
            per tensor. None: group scales have the layer's 16-bit type, and others are float32.
        scale_type: "tensor" for one scale per weight. "channel", "group" and "block" follow from the sizes.
        scale_2_type: a second, float32 scale per "tensor" or per "channel".
        float_zero_point: zero points have the layer's 16-bit type. Implies `zero_point`.
        activation: "int8", "float8e4m3" or "float8e5m2". None: activations keep their 16-bit type. NVFP4 and MXFP4
            weights also take "float4e2m1", or their own name, for activations with the same kind of group scales.
            NVFP4's second scale is then per token, or "static".
        activation_group_size: 32, 64 or 128 columns of a token share a scale. None: one scale per token.
        activation_scale_type: "tensor" for one scale per call, or "static" for the stored `input_scale`.
            "token" and "group" follow from the size.
        activation_power_of_two: dynamic scales are rounded up to powers of two.
        activation_zero_point: static int8 activations have the stored `input_zero_point`.
        hadamard_block_size: the weight is stored rotated in blocks of 2 to 512 columns, and activations are rotated
            to match before they are quantized.
    """

    weight: DataType
    group_size: int | None
    group_size_n: int | None
    zero_point: bool
    scale_dtype: DataType | None
    scale_type: str | None
    scale_2_type: str | None
    float_zero_point: bool
    activation: DataType | None
    activation_group_size: int | None
    activation_scale_type: str | None
    activation_power_of_two: bool
    activation_zero_point: bool
    hadamard_block_size: int | None

    def __init__(
        self,
        weight: DataType | str | torch.dtype,
        group_size: int | None = None,
        group_size_n: int | None = None,
        zero_point: bool = False,
        scale_dtype: DataType | str | torch.dtype | None = None,
        scale_type: str | None = None,
        scale_2_type: str | None = None,
        float_zero_point: bool = False,
        *,
        activation: DataType | str | torch.dtype | None = None,
        activation_group_size: int | None = None,
        activation_scale_type: str | None = None,
        activation_power_of_two: bool = False,
        activation_zero_point: bool = False,
        hadamard_block_size: int | None = None,
    ) -> None:
        weight = _weight_type(weight)
        _check_size("group_size", group_size, GROUP_UNIT, MAX_GROUP_SIZE)
        _check_size("group_size_n", group_size_n, 1, MAX_GROUP_SIZE_N)
        if group_size_n == 1:
            group_size_n = None
        if group_size_n and not group_size:
            raise _unsupported(f"group_size_n={group_size_n} alone", "a block needs a width", "group_size=128 with it")

        for name, flag in (("zero_point", zero_point), ("float_zero_point", float_zero_point)):
            if _read_flag(name, flag) and weight.is_floating_point_type:
                nearest = f"{name}=False, or weight='int{weight.num_bits}'"
                raise _unsupported(f"{name}=True with weight='{weight}'", "only integers have zero points", nearest)

        implied = implied_scale_type(group_size, group_size_n)
        if scale_type not in (None, implied, None if group_size else "tensor"):
            reason = f"with group_size={group_size} and group_size_n={group_size_n} it is {implied!r}"
            nearest = f"scale_type={implied!r}, or 'tensor' without group sizes"
            raise _unsupported(f"scale_type={scale_type!r}", reason, nearest)
        if scale_2_type not in SCALE_2_TYPES:
            raise _unsupported(f"scale_2_type={scale_2_type!r}", f"it is one of {SCALE_2_TYPES}", "'channel'")
        scale_dtype = None if scale_dtype is None else _scale_dtype(scale_dtype)
        is_fp4 = _is_fp4(activation)
        if is_fp4:
            fp4 = _FP4_FORMATS.get((group_size or 0, scale_dtype or weight)) if weight == dtypes.float4e2m1 else None
            _check_fp4(activation, fp4, activation_group_size, group_size, activation_scale_type)
            activation_group_size = None  # The weight's format implies these two.
            activation_power_of_two = _read_flag("activation_power_of_two", activation_power_of_two) and fp4 == "nvfp4"
        _check_choice("activation_group_size", activation_group_size, ACTIVATION_GROUP_SIZES)
        _check_choice("hadamard_block_size", hadamard_block_size, HADAMARD_BLOCK_SIZES)

        # Equal formats get equal fields, so that configs compare and hash by meaning.
        vars(self).update(
            weight=weight,
            group_size=group_size,
            group_size_n=group_size_n,
            zero_point=zero_point or float_zero_point,
            scale_dtype=scale_dtype,
            scale_type="tensor" if scale_type == "tensor" else None,
            scale_2_type=scale_2_type or ("tensor" if scale_dtype == dtypes.float8e4m3 else None),
            float_zero_point=float_zero_point,
            activation=dtypes.float4e2m1 if is_fp4 else _activation_type(activation, weight),
            activation_group_size=activation_group_size,
            activation_scale_type=_activation_scale_type(activation_scale_type, activation_group_size),
            activation_power_of_two=_read_flag("activation_power_of_two", activation_power_of_two),
            activation_zero_point=_read_flag("activation_zero_point", activation_zero_point),
            hadamard_block_size=hadamard_block_size,
        )
        self._check_activation_keys()

    def _check_activation_keys(self) -> None:
        for name, default in _NO_ACTIVATION.items():
            if not self.activation and getattr(self, name):
                nearest = f"{name}={default}, or an 8-bit activation with it"
                raise _unsupported(f"{name}={getattr(self, name)!r} alone", "16-bit activations have no scale", nearest)
        is_static = self.activation_scale_type == "static"
        if self.activation_power_of_two and (is_static or self.fp4_activation):
            reason = "a static scale is used as it is given" if is_static else "NVFP4 has float8e4m3 scales"
            raise _unsupported("activation_power_of_two=True", reason, "activation_power_of_two=False")
        if self.activation_zero_point and not (is_static and self.activation == dtypes.int8):
            nearest = "activation_zero_point=False, or activation='int8' with activation_scale_type='static'"
            raise _unsupported("activation_zero_point=True", "only static int8 activations have one", nearest)

    @property
    def fp4_activation(self) -> str | None:
        """The format of 4-bit activations, which is "nvfp4" or "mxfp4". None for any others."""
        if self.activation != dtypes.float4e2m1:
            return None
        return "nvfp4" if self.scale_dtype == dtypes.float8e4m3 else "mxfp4"

    def without_activation(self) -> "QuantConfig":
        """The same weight format with 16-bit activations. A rotation stays, since it is part of the weight."""
        return replace(self, **_NO_ACTIVATION)

    def prefer_activation(self, activation: DataType | str | torch.dtype | None, **keys: Any) -> "QuantConfig":
        """This weight format with the `activation` and the other `activation_*` keys that a checkpoint asks for.

        If those are not supported, as int4 is not, the result has 16-bit activations.
        """
        try:
            return replace(self.without_activation(), activation=activation, **keys)  # type: ignore[arg-type]
        except ValueError:
            return self.without_activation()

    @staticmethod
    def parse(name: "str | QuantConfig") -> "QuantConfig":
        """Reads a name such as "int4-g128-zp" or "nvfp4", as `str` writes it. A config is returned unchanged."""
        if isinstance(name, QuantConfig):
            return name
        if not isinstance(name, str):
            raise TypeError(f"config must be a QuantConfig or a name such as 'int4-g128', got {name!r}")
        head, *options = _spell_out(name.strip().lower()).split("-")
        weight, *preset_options = _PRESETS.get(head, head).split("-")
        try:
            weight_type = DataType.from_str(weight)
        except ValueError:
            examples = ", ".join(
                ["int4-g128", "int3-g64-zp", "int8", "float6e3m2-g32", *_PRESETS, "W4A16", "FP8_DYNAMIC"]
            )
            raise ValueError(f"{name!r} is not a type or a format; names look like {examples}") from None
        keys: dict[str, Any] = {}
        for option in preset_options + options:
            added = _parse_option(option, name)
            if repeated := added.keys() & keys.keys():
                raise ValueError(f"format {name!r} sets {min(repeated)} twice; give each option once")
            keys |= added
        return QuantConfig(weight_type, **keys)

    def __str__(self) -> str:
        parts = [str(self.weight)]
        if self.group_size:
            parts.append(f"b{self.group_size_n}x{self.group_size}" if self.group_size_n else f"g{self.group_size}")
        if self.scale_type:
            parts.append(self.scale_type)
        if self.zero_point:
            parts.append("fzp" if self.float_zero_point else "zp")
        if self.scale_dtype:
            parts.append(f"scale:{self.scale_dtype}")
        if self.scale_2_type and (self.scale_2_type, self.scale_dtype) != ("tensor", dtypes.float8e4m3):
            parts.append(f"scale2:{self.scale_2_type}")
        name = "-".join(parts)
        parts = [next((preset for preset, spelled in _PRESETS.items() if spelled == name), name)]
        if self.activation:
            parts.append(
                "afp8" if self.activation == dtypes.float8e4m3 else f"a{self.fp4_activation or self.activation}"
            )
        if self.activation_group_size:
            parts.append(f"ag{self.activation_group_size}")
        if self.activation_scale_type:
            parts.append(f"a{self.activation_scale_type}")
        parts += ["apow2"] * self.activation_power_of_two + ["azp"] * self.activation_zero_point
        if self.hadamard_block_size:
            parts.append(f"h{self.hadamard_block_size}")
        return "-".join(parts)

    def check_dtype(self, dtype: torch.dtype) -> None:
        """Raises unless layers of this format can take activations of `dtype`."""
        if dtype not in ACTIVATION_DTYPES:
            raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, got {dtype!r}")
        if dtype == torch.float16 and self.weight.exponent_bits >= 5 and self.weight != dtypes.float8e5m2:
            given = f"weight='{self.weight}' with dtype={dtype}"
            raise _unsupported(given, "its values overflow float16", "dtype=torch.bfloat16, or weight='float8e5m2'")

    def check_columns(self, k: int, reordered: bool = False) -> None:
        """Raises unless activations of this format can have `k` columns, which act-order may reorder."""
        if k % (block := self.hadamard_block_size or 1):
            given = f"hadamard_block_size={block} with in_features={k}"
            nearest = k & -k if k % 2 == 0 else None
            raise _unsupported(given, "blocks must fill a row", f"hadamard_block_size={nearest}")
        if self.activation == dtypes.int8 and k > MAX_INT8_COLUMNS:
            reason = f"an int32 accumulator holds up to {MAX_INT8_COLUMNS} columns"
            raise _unsupported(f"activation='int8' with in_features={k}", reason, "activation=None")
        if reordered and self.activation_group_size:
            given = f"activation_group_size={self.activation_group_size} with act-order"
            raise _unsupported(given, "reordering scatters a group's columns", "activation_group_size=None")
        if reordered and self.fp4_activation:
            given = f"activation='{self.fp4_activation}' with act-order"
            raise _unsupported(given, "reordering scatters a group's columns", "activation=None")


_NO_ACTIVATION: dict[str, Any] = {
    "activation": None,
    "activation_group_size": None,
    "activation_scale_type": None,
    "activation_power_of_two": False,
    "activation_zero_point": False,
}


def _unsupported(given: str, reason: str, nearest: str) -> ValueError:
    return ValueError(f"{given} is not supported: {reason}. The nearest supported is {nearest}.")


def _read_type(argument: str, value: DataType | str | torch.dtype) -> DataType:
    try:
        return DataType.from_any(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{argument}: {error}") from None


def _weight_type(value: DataType | str | torch.dtype) -> DataType:
    if isinstance(value, str) and value.lower() in _PRESETS.keys() - {"fp8"}:
        raise _unsupported(f"weight={value!r}", "that names a whole format", f"QuantConfig.parse({value!r})")
    given = replace(_read_type("weight", value), is_unsigned=False)
    bits = min(max(given.num_bits, 1), 8)
    if given.exponent_bits == 0 or bits < 3:
        nearest = DataType(bits)
    elif given.num_bits > 8:
        nearest = dtypes.float8e4m3
    else:
        exponent_bits = min(given.exponent_bits, bits - 1)
        nearest = DataType(bits, True, exponent_bits, bits - 1 - exponent_bits)
    if given != nearest:
        reason = "weights are int1 to int8, or floats of 3 to 8 bits with a sign and at least one exponent bit"
        raise _unsupported(f"weight='{given}'", reason, f"weight='{nearest}'")
    return given


def _scale_dtype(value: DataType | str | torch.dtype) -> DataType:
    given = _read_type("scale_dtype", value)
    if given not in SCALE_DTYPES:
        nearest = dtypes.float8e4m3 if given.num_bits <= 8 else dtypes.float32
        raise _unsupported(f"scale_dtype='{given}'", f"scales are one of {SCALE_DTYPES}", f"scale_dtype='{nearest}'")
    return given


def _nearest_activation(weight: DataType, wanted: DataType) -> DataType | None:
    """The 8-bit type that is most like `wanted`, among those whose tensor cores hold every value of `weight`."""
    fp8 = dtypes.float8e5m2 if wanted.exponent_bits >= 5 else dtypes.float8e4m3
    if not weight.is_floating_point_type:
        return fp8 if wanted.is_floating_point_type and weight.num_bits <= 4 else dtypes.int8
    return fp8 if (weight.exponent_bits <= 4 and weight.mantissa_bits <= 3) or weight == dtypes.float8e5m2 else None


def _is_fp4(activation: DataType | str | torch.dtype | None) -> bool:
    if activation is None:
        return False
    return activation in _FP4_FORMATS.values() or _read_type("activation", activation) == dtypes.float4e2m1


def _check_fp4(
    activation: object, of_weight: str | None, size: int | None, weight_size: int | None, scale_type: str | None
) -> None:
    """Checks the keys of 4-bit activations. `of_weight` is "nvfp4" or "mxfp4", if the weight is either."""
    _check_integer("activation_group_size", size)
    if not of_weight or (activation in _FP4_FORMATS.values() and activation != of_weight):
        reason = "NVFP4 activations need NVFP4 weights, and MXFP4 activations MXFP4 weights"
        raise _unsupported(f"activation='{activation}' with these weights", reason, f"activation={of_weight!r}")
    if size not in (None, weight_size):
        reason = f"{of_weight} has groups of {weight_size}"
        raise _unsupported(f"activation_group_size={size}", reason, "activation_group_size=None")
    accepted = (None, "token", "static") if of_weight == "nvfp4" else (None,)
    if scale_type not in accepted:
        reason = f"with {of_weight} activations it is {' or '.join(map(repr, accepted))}"
        raise _unsupported(f"activation_scale_type={scale_type!r}", reason, "activation_scale_type=None")


def _activation_type(value: DataType | str | torch.dtype | None, weight: DataType) -> DataType | None:
    if value is None:
        return None
    given = _read_type("activation", value)
    nearest = _nearest_activation(weight, given) if given.num_bits <= 8 else None
    if given != nearest:
        reason = (
            "activations are None (16 bits); int8, with integer weights; or float8e4m3 or float8e5m2, with int1 to "
            "int4, float8e5m2, or floats of at most 4 exponent and 3 mantissa bits; or float4e2m1, with NVFP4 or MXFP4"
        )
        raise _unsupported(
            f"activation='{given}' with weight='{weight}'", reason, f"activation={nearest and str(nearest)!r}"
        )
    return given


def _activation_scale_type(given: str | None, group_size: int | None) -> str | None:
    accepted = ("group",) if group_size else ("token", "tensor", "static")
    if given is not None and given not in accepted:
        reason = f"with activation_group_size={group_size} it is {' or '.join(map(repr, accepted))}"
        raise _unsupported(f"activation_scale_type={given!r}", reason, f"activation_scale_type={accepted[0]!r}")
    return None if given == accepted[0] else given


def _read_flag(name: str, flag: bool) -> bool:
    if not isinstance(flag, bool):
        raise TypeError(f"{name} must be True or False, got {flag!r}")
    return flag


def _check_integer(name: str, size: int | None) -> None:
    if size is not None and (not isinstance(size, int) or isinstance(size, bool)):
        raise TypeError(f"{name} must be an integer or None, got {size!r}")


def _check_choice(name: str, size: int | None, choices: tuple[int, ...]) -> None:
    _check_integer(name, size)
    if size is not None and size not in choices:
        nearest = min(choices, key=lambda choice: abs(choice - size)) if size > 1 else None
        raise _unsupported(f"{name}={size}", f"it is None or one of {choices}", f"{name}={nearest}")


def _check_size(name: str, size: int | None, unit: int, limit: int) -> None:
    _check_integer(name, size)
    if size is None:
        return
    nearest = min(max((size + unit // 2) // unit * unit, unit), limit) if size > 0 else None
    if size != nearest:
        accepted = f"a multiple of {unit}" if unit > 1 else "from 1"
        raise _unsupported(f"{name}={size}", f"it is None or {accepted} up to {limit}", f"{name}={nearest}")


def _spell_out(name: str) -> str:
    """Our name for one of llm-compressor's or AutoRound's, such as "w4a16". Options may follow those too."""
    name = re.sub(r"^fp8[-_]dynamic\b", "fp8-afp8", name)
    name = re.sub(r"^fp8_block\b", "fp8-block-afp8-ag128", name)
    name = re.sub(r"^(nvfp4|mxfp[468])a16\b", r"\1", name)
    if not (match := re.fullmatch(r"w([1-8])a(4|8|16|fp8)((?:[-_g].*)?)", name)):
        return name
    bits, activation, rest = match.groups()
    options = ["zp" if option == "asym" else option for option in re.split("[-_]", rest) if option not in ("", "sym")]
    has_scale_type = any(option.startswith(("g", "b", "channel", "tensor")) for option in options)
    if not has_scale_type and (bits, activation) != ("8", "8"):
        options.append("g128")
    if activation != "16":
        options.append("afp8" if activation == "fp8" else f"aint{activation}")
    return "-".join([f"int{bits}", *options])


def _parse_option(option: str, name: str) -> dict[str, Any]:
    if match := re.fullmatch(r"g([0-9]{1,9})", option):
        return {"group_size": int(match[1])}
    if match := re.fullmatch(r"b([0-9]{1,9})x([0-9]{1,9})", "b128x128" if option == "block" else option):
        return {"group_size_n": int(match[1]), "group_size": int(match[2])}
    if option in ("tensor", "channel"):
        return {"scale_type": option}
    if option in ("zp", "fzp"):
        return {"zero_point": True, "float_zero_point": option == "fzp"}
    if match := re.fullmatch(r"scale(2?):(.+)", option):
        return {"scale_2_type" if match[1] else "scale_dtype": match[2]}
    if re.fullmatch(r"a(int|fp|float)[0-9].*|a(nv|mx)fp4", option):
        return {"activation": option[1:]}
    if match := re.fullmatch(r"(ag|h)([0-9]{1,9})", option):
        return {"hadamard_block_size" if match[1] == "h" else "activation_group_size": int(match[2])}
    if option in ("atoken", "atensor", "astatic"):
        return {"activation_scale_type": option[1:]}
    if option in ("apow2", "azp"):
        return {"activation_zero_point" if option == "azp" else "activation_power_of_two": True}
    raise ValueError(
        f"format {name!r} has the unknown option {option!r}; options look like g128, b128x128, block, channel, tensor, "
        "zp, fzp, scale:float32 and scale2:channel; for activations afp8, aint8, anvfp4, amxfp4, ag128, atensor, "
        "astatic, apow2, azp and h128"
    )


def has_folded_form(config: QuantConfig) -> bool:
    wanted = (dtypes.float4e2m1, MXFP4_GROUP, dtypes.float8e8m0, dtypes.float8e4m3)
    return (config.weight, config.group_size, config.scale_dtype, config.activation) == wanted


def check_shape(n: int, k: int) -> None:
    for name, size in (("out_features", n), ("in_features", k)):
        if not isinstance(size, int) or not 1 <= size <= MAX_FEATURES:
            raise ValueError(f"{name} must be an integer from 1 to {MAX_FEATURES}, got {size!r}")


class Format(NamedTuple):
    """The fields of the operators' `format` integer, from bit 0 up, as csrc/quant/format.h reads them."""

    bits: int
    exponent_bits: int
    dtype: int  # an index into ACTIVATION_DTYPES
    scale_dtype: int  # an index into SCALE_DTYPES
    zero_point: int  # none, integer or float
    scale_2_type: int  # an index into SCALE_2_TYPES
    reordered: int
    group_units: int  # group size / GROUP_UNIT, or 0 for all of K
    group_size_n: int  # or 0 for all of N
    activation: int  # an index into ACTIVATIONS; its two low bits are here, and its two high bits follow `folded`
    activation_scale: int  # an index into ACTIVATION_SCALES
    activation_power_of_two: int
    activation_zero_point: int
    log2_hadamard: int
    folded: int

    def input_width(self, k: int) -> int:
        """The length of a quantized row. One of 4-bit codes has its scale bytes too, as in csrc/quant/fp4.h."""
        if self.activation < NVFP4_ACTIVATION:
            return k
        padded = ceil_div(k, 128) * 128
        return padded // 2 + ceil_div(padded // (self.group_units * GROUP_UNIT), 16) * 16

    def encode(self) -> int:
        code, low_bits = divmod(self.activation, 4)
        for value, width in zip(reversed(self._replace(activation=low_bits)), reversed(_FIELD_WIDTHS), strict=True):
            code = code << width | value
        return code

    @staticmethod
    @cache  # Training decodes a layer's format in every step.
    def decode(code: int) -> "Format":
        values = {}
        for name, width in _FIELD_WIDTHS._asdict().items():
            code, values[name] = divmod(code, 1 << width)
        values["activation"] += code % 4 * 4
        return Format(**values)


_FIELD_WIDTHS = Format(4, 3, 1, 3, 2, 2, 1, 14, 14, 2, 3, 1, 1, 4, 1)


@dataclass(frozen=True)
class LayerConfig:
    """All that is needed to read a packed weight: its format, its shape, and what packing chose from the data.

    Attributes:
        quant: the format, with the zero points and second scale that the tensors had.
        dtype: the type of activations, bias and output.
        scale_dtype: the type of the standard `weight_scale`. None takes it from `quant`, or else from `dtype`.
        reordered: columns are packed in another order than the source's.
        packed_group_size: with a `g_idx`, the columns of a packed group.
        group_repeats: with a `g_idx`, how many packed groups each source group fills.
        folded: MXFP4's scales are multiplied into e4m3 weights, which needs e4m3 activations.
        format_code: the operators' `format` argument.
    """

    quant: QuantConfig
    dtype: torch.dtype
    shape_n: int
    shape_k: int
    scale_dtype: DataType | None = None
    reordered: bool = False
    packed_group_size: int | None = None
    group_repeats: tuple[int, ...] = field(default=(), repr=False)
    folded: bool = False
    format_code: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        quant = self.quant
        quant.check_dtype(self.dtype)
        check_shape(self.shape_n, self.shape_k)
        quant.check_columns(self.shape_k, self.reordered or bool(quant.fp4_activation and self.packed_group_size))
        scale_dtype = self.scale_dtype or quant.scale_dtype or DataType.from_torch_dtype(self.dtype)
        if quant.fp4_activation and scale_dtype != quant.scale_dtype:
            reason = f"4-bit activations need the weight's scales in {quant.scale_dtype}"
            raise _unsupported(f"{quant} with a weight_scale of {scale_dtype}", reason, "activation=None")
        fields = Format(
            bits=quant.weight.num_bits,
            exponent_bits=quant.weight.exponent_bits,
            dtype=ACTIVATION_DTYPES.index(self.dtype),
            scale_dtype=SCALE_DTYPES.index(scale_dtype),
            zero_point=quant.zero_point + quant.float_zero_point,
            scale_2_type=SCALE_2_TYPES.index(quant.scale_2_type),
            reordered=self.reordered,
            group_units=(self.packed_group_size or quant.group_size or 0) // GROUP_UNIT,
            group_size_n=0 if quant.scale_type == "tensor" else quant.group_size_n or 1,
            activation=MXFP4_ACTIVATION if quant.fp4_activation == "mxfp4" else ACTIVATIONS.index(quant.activation),
            activation_scale=ACTIVATION_SCALES.index(quant.activation_group_size or quant.activation_scale_type),
            activation_power_of_two=quant.activation_power_of_two,
            activation_zero_point=quant.activation_zero_point,
            log2_hadamard=(quant.hadamard_block_size or 1).bit_length() - 1,
            folded=self.folded,
        )
        vars(self).update(scale_dtype=scale_dtype, format_code=fields.encode())
