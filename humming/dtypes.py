"""Number types of weights, scales and activations."""

import math
import re
from dataclasses import dataclass

import torch

from humming import _device


@dataclass(frozen=True, repr=False)
class DataType:
    """An integer, or a float of sign, exponent and mantissa with bias 2^(exponent_bits - 1) - 1."""

    num_bits: int
    is_floating_point_type: bool = False
    exponent_bits: int = 0
    mantissa_bits: int = 0
    is_unsigned: bool = False

    @staticmethod
    def from_str(name: str) -> "DataType":
        """Reads "int4", "float6e2m3", "bfloat16" and so on."""
        text = name.strip().lower()
        if text in _NAMED:
            return _NAMED[text]
        if match := re.fullmatch(r"u?int([0-9]{1,2})", text):
            return DataType(int(match[1]), is_unsigned=text[0] == "u")
        if match := re.fullmatch(r"(?:float|fp)([0-9]{1,2})_?e([0-9])m([0-9]{1,2})", text):
            return DataType(int(match[1]), True, int(match[2]), int(match[3]))
        raise ValueError(f"{name!r} is not a type; names look like 'int4', 'float4e2m1', 'float8e4m3' or 'bfloat16'")

    @staticmethod
    def from_torch_dtype(dtype: torch.dtype) -> "DataType":
        for data_type, torch_dtype in TORCH_DTYPES.items():
            if torch_dtype == dtype:
                return data_type
        raise ValueError(f"{dtype} has no DataType; these have one: {', '.join(map(str, TORCH_DTYPES.values()))}")

    @staticmethod
    def from_any(value: "DataType | str | torch.dtype") -> "DataType":
        if isinstance(value, DataType):
            return value
        if isinstance(value, str):
            return DataType.from_str(value)
        if isinstance(value, torch.dtype):
            return DataType.from_torch_dtype(value)
        raise TypeError(f"{value!r} is not a type; give a name such as 'int4', a DataType or a torch.dtype")

    @property
    def min_normal(self) -> float:
        """The smallest float above the subnormals."""
        return math.ldexp(1, 2 - 2 ** (self.exponent_bits - 1))

    def magnitudes(self) -> list[float]:
        """The finite values of a signed minifloat's codes 0, 1, 2, ..."""
        steps = 2**self.mantissa_bits
        not_finite = {float8e4m3: 1, float8e5m2: 4}.get(self, 0)
        fields = (divmod(code, steps) for code in range(2 ** (self.num_bits - 1) - not_finite))
        return [
            self.min_normal * (math.ldexp(steps + mantissa, exponent - 1) if exponent else mantissa) / steps
            for exponent, mantissa in fields
        ]

    def __repr__(self) -> str:
        if self in (float16, bfloat16, float32):
            return str(TORCH_DTYPES[self]).removeprefix("torch.")
        if self.is_floating_point_type:
            return f"float{self.num_bits}e{self.exponent_bits}m{self.mantissa_bits}"
        return f"{'u' * self.is_unsigned}int{self.num_bits}"


int1, int2, int3, int4, int5, int6, int7, int8 = (DataType(bits) for bits in range(1, 9))
# vLLM's names for weights, whose codes are stored unsigned. As a weight's type, uint4 is int4.
uint1, uint2, uint3, uint4, uint5, uint6, uint7, uint8 = (DataType(bits, is_unsigned=True) for bits in range(1, 9))
float4e0m3 = DataType(4, True, 0, 3)  # vLLM names it; no format has it
float4e2m1 = DataType(4, True, 2, 1)
float6e2m3 = DataType(6, True, 2, 3)
float6e3m2 = DataType(6, True, 3, 2)
float8e3m4 = DataType(8, True, 3, 4)
float8e4m3 = DataType(8, True, 4, 3)
float8e5m2 = DataType(8, True, 5, 2)
float8e8m0 = DataType(8, True, 8, 0)  # unsigned: byte e is 2^(e - 127)
float16 = DataType(16, True, 5, 10)
bfloat16 = DataType(16, True, 8, 7)
float32 = DataType(32, True, 8, 23)

TORCH_DTYPES = {
    int8: torch.int8,
    float8e4m3: torch.float8_e4m3fn,
    float8e5m2: torch.float8_e5m2,
    float8e8m0: torch.float8_e8m0fnu,
    float16: torch.float16,
    bfloat16: torch.bfloat16,
    float32: torch.float32,
}
torch_dtype_map = TORCH_DTYPES  # SGLang's name
ACTIVATION_DTYPES = (torch.float16, torch.bfloat16)

_NAMED = {
    **{str(torch_dtype).removeprefix("torch."): data_type for data_type, torch_dtype in TORCH_DTYPES.items()},
    "fp4": float4e2m1,
    "fp6": float6e2m3,
    "fp8": float8e4m3,
    "fp16": float16,
    "bf16": bfloat16,
    "fp32": float32,
}


def activation_dtype(name: object) -> torch.dtype | None:
    """The 16-bit type that `name` spells, such as "float16" or "torch.bfloat16"; None for anything else."""
    data_type = _NAMED.get(str(name).strip().lower().removeprefix("torch."))
    return TORCH_DTYPES[data_type] if data_type and data_type.num_bits == 16 else None


def default_dtype(device: torch.device, *hints: torch.dtype | None) -> torch.dtype:
    """The first 16-bit type among the hints, else bfloat16. A GPU without bfloat16 always gets float16."""
    if device.type == "cuda" and _device.gpu_profile(device).arch < 80:
        return torch.float16
    return next((hint for hint in hints if hint is not None and hint in ACTIVATION_DTYPES), torch.bfloat16)
