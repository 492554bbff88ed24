"""AutoRound's own export: GPTQ's or AWQ's tensors, under a config with rules per module."""

from humming.schema.awq import AwqSchema
from humming.schema.base import (
    Json,
    WeightSchema,
    bits_option,
    choice,
    group_size_option,
    matches,
    option,
    without_nulls,
)
from humming.schema.gptq import GptqSchema

PACKINGS = ("auto_round", "auto_round:auto_gptq", "auto_round:auto_awq")


class AutoRoundSchema(GptqSchema):
    """`block_name_to_quantize` is not read: the tensors show which modules are quantized."""

    @classmethod
    def module_config(cls, config: Json, module: str) -> Json | None:
        rules = option(config, "extra_config", dict, {})
        rule = module if module in rules else next((key for key in rules if matches(key, module, anywhere=True)), "")
        config = {**config, **without_nulls(option(rules, rule, dict, {}))}
        return None if option(config, "bits", int) >= 16 else config

    @classmethod
    def from_config(cls, config: Json) -> WeightSchema:
        choice(config, "data_type", ["int"], "int")
        packing = choice(config, "packing_format", PACKINGS)
        bits, group_size = bits_option(config, "bits"), group_size_option(config, "group_size")
        symmetric = option(config, "sym", bool, True)
        if packing == "auto_round:auto_awq":
            return AwqSchema.from_config({"bits": bits, "group_size": group_size or -1, "zero_point": not symmetric})
        return cls(bits, group_size, symmetric, zeros_less_one=packing == "auto_round:auto_gptq")
