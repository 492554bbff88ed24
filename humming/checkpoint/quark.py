"""AMD's Quark: FP8, int8 and FP4 weights, whose scales multiply."""

from fnmatch import fnmatchcase

from humming.checkpoint.base import InputSchema, Json, block_option, choice, option
from humming.checkpoint.row_major import RowMajorSchema
from humming.config import QuantConfig
from humming.dtypes import DataType

WEIGHT_TYPES = {"fp8_e4m3": "float8e4m3", "fp8_e5m2": "float8e5m2", "int8": "int8", "fp4": "float4e2m1"}
UNAPPLIED_ALGORITHMS = dict.fromkeys(("rotation", "quarot", "spinquant"), "rotated weights") | {
    "svdquant": "a low-rank correction"
}


class QuarkSchema(RowMajorSchema):
    @classmethod
    def check_model(cls, config: Json) -> None:
        super().check_model(config)
        choice(option(config, "export", dict, {}), "weight_format", ["real_quantized"], "real_quantized")
        steps = config.get("algo_config")
        for step in steps if isinstance(steps, list) else [steps]:
            if isinstance(step, dict) and (name := str(step.get("name")).lower()) in UNAPPLIED_ALGORITHMS:
                raise ValueError(f"the algo_config {name!r} ({UNAPPLIED_ALGORITHMS[name]}) is not supported")

    @classmethod
    def module_config(cls, config: Json, module: str, kind: str = "Linear") -> Json | None:
        by_name = option(config, "layer_quant_config", dict, {})
        pattern = module if module in by_name else next((glob for glob in by_name if fnmatchcase(module, glob)), "")
        layer = (
            option(by_name, pattern, dict, {})
            or option(option(config, "layer_type_quant_config", dict, {}), kind, dict, {})
            or option(config, "global_quant_config", dict)
        )
        if layer.get("bias"):
            raise ValueError("a quantized bias is not supported")
        weight = option(layer, "weight", dict, {})
        activations = {"input_tensors": layer.get("input_tensors"), "output_activations": layer.get("output_tensors")}
        return {**weight, **activations} if weight else None

    @classmethod
    def from_config(cls, config: Json) -> "QuarkSchema":
        weight = WEIGHT_TYPES[choice(config, "dtype", list(WEIGHT_TYPES))]
        # Integers in groups are stored transposed, which a square weight's shape would not show.
        tiles = () if weight == "int8" else ("per_group", "per_block")
        scheme = choice(config, "qscheme", ("per_tensor", "per_channel", *tiles))
        axes = {"per_channel": (0, -2), "per_group": (1, -1)}.get(scheme)
        if axes and (axis := option(config, "ch_axis", int, axes[0])) not in axes:
            raise ValueError(f"ch_axis {axis} is not supported with {scheme}; accepted: {axes[0]}, {axes[1]}")
        if scheme == "per_group":
            quant = QuantConfig(weight, option(config, "group_size", int))
        elif scheme == "per_block":
            quant = QuantConfig(weight, **block_option(config, "block_size"))
        else:
            asymmetric = weight == "int8" and not option(config, "symmetric", bool, True)
            quant = QuantConfig(weight, scale_type=scheme.removeprefix("per_"), zero_point=asymmetric)
        return cls(quant, scale_format=str(config.get("scale_format")))

    @classmethod
    def input_schema(cls, config: Json) -> InputSchema:
        inputs = config.get("input_tensors")  # a list stands for several stages
        if not isinstance(inputs, dict) or (name := WEIGHT_TYPES.get(str(inputs.get("dtype")).lower())) is None:
            return InputSchema(has_other_scales=bool(inputs))
        scheme = choice(inputs, "qscheme", ("per_tensor", "per_channel", "per_group"))
        dynamic = option(inputs, "is_dynamic", bool, False)
        if not dynamic and scheme != "per_tensor":
            return InputSchema(has_other_scales=True)
        return InputSchema(
            DataType.from_str(name),
            "static" if not dynamic else "tensor" if scheme == "per_tensor" else None,
            option(inputs, "group_size", int) if scheme == "per_group" else None,
            power_of_two=dynamic and str(inputs.get("scale_format")).lower() == "e8m0",
            zero_point=name == "int8" and not option(inputs, "symmetric", bool, True),
        )
