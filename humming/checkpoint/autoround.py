"""AutoRound's own export: GPTQ's or AWQ's tensors, under a config with rules per module."""

from humming.checkpoint.awq import AUTO_ROUND_BITS, AwqSchema
from humming.checkpoint.base import (
    InputSchema,
    Json,
    WeightSchema,
    bits_option,
    check_integer_codes,
    choice,
    group_size_option,
    option,
    without_nulls,
)
from humming.checkpoint.gptq import GptqSchema
from humming.checkpoint.patterns import dynamic_overrides, matches
from humming.dtypes import DataType

PACKINGS = {  # each name, and the layout that it stands for
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


class AutoRoundSchema(GptqSchema):
    """`block_name_to_quantize` is not read: the tensors show which modules are quantized."""

    @classmethod
    def module_config(cls, config: Json, module: str, kind: str = "Linear") -> Json | None:
        rules = option(config, "extra_config", dict, {})
        rule = module if module in rules else next((key for key in rules if matches(key, module, anywhere=True)), "")
        if (overrides := dynamic_overrides(config, module)) is None:
            return None
        config = {**config, **without_nulls(overrides), **without_nulls(option(rules, rule, dict, {}))}
        return None if option(config, "bits", int) >= 16 else config

    @classmethod
    def from_config(cls, config: Json) -> WeightSchema:
        check_integer_codes(config)
        layout = PACKINGS[choice(config, "packing_format", list(PACKINGS))]
        bits = bits_option(config, "bits")
        group_size = group_size_option(config, "group_size")
        symmetric = option(config, "sym", bool, True)
        if layout == "awq":
            if bits not in AUTO_ROUND_BITS:
                raise ValueError(f"AWQ with {bits} bits is not supported; accepted: {AUTO_ROUND_BITS}")
            return AwqSchema(group_size, not symmetric, bits)
        return cls(bits, group_size, symmetric, zeros_less_one=layout == "gptq")

    @classmethod
    def input_schema(cls, config: Json) -> InputSchema:
        """Static scales are stored in a form of AutoRound's own, so such activations stay 16-bit."""
        bits = option(config, "act_bits", int, 16)
        is_integer = "int" in option(config, "act_data_type", str, "int").lower()
        is_dynamic = option(config, "act_dynamic", bool, True)
        if bits >= 16 or not is_integer or not is_dynamic:
            return InputSchema(has_other_scales=bits < 16)
        size = option(config, "act_group_size", int, -1)
        symmetric = option(config, "act_sym", bool, True)
        return InputSchema(
            DataType(bits), "tensor" if size == 0 else None, size if size > 0 else None, zero_point=not symmetric
        )
