"""SGLang's calls. They are vLLM's, but take SGLang's module and find the tensors there."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from humming import dtypes
from humming._functional import packing
from humming.dtypes import DataType
from humming.vllm.calls import PreparedLayer, get_heuristics_config, humming_forward, may_process_input
from humming.vllm.enums import GemmType, InputQuantizationMode
from humming.vllm.errors import refusing
from humming.vllm.inputs import BaseInputSchema, HummingInputSchema
from humming.vllm.prepare import prepare_and_transform_humming_tensors
from humming.vllm.weights import BaseWeightSchema


class LayerMeta:
    """A dense weight, or one projection of experts, with the attributes that SGLang reads."""

    prepared: PreparedLayer | None = None
    adds_bias = True

    def __init__(self, prefix: str, arguments: dict[str, Any]) -> None:
        self.prefix, self.arguments = prefix, arguments
        inputs, dtype = arguments["input_schema"], arguments["torch_dtype"]
        self.quant = inputs.applied_to(arguments["weight_schema"].to_humming_schema(dtype).quant_config(), dtype)
        self.c_dtype = DataType.from_torch_dtype(dtype)
        self.a_dtype = self.quant.activation or self.c_dtype
        self.as_dtype = dtypes.float8e8m0 if self.quant.activation_power_of_two else dtypes.float32
        self.input_scale_group_size = self.quant.activation_group_size or 0
        self.input_quant_mode: InputQuantizationMode = inputs.input_quant_mode
        self.input_scale_name = f"{prefix}input_scale"
        self.input_scale_2_name = f"{prefix}input_scale_2"

    def check_device(self, device: torch.device) -> None:
        packing.check_device(self.quant, device)

    def config(self) -> PreparedLayer:
        if self.prepared is None:
            raise RuntimeError(f"{self.prefix}weight is not packed yet; call transform_humming_layer first")
        return self.prepared


class HummingMethod:
    """`sublayer_name` is "w13" or "w2" for experts, and then starts the names of the layer's parameters."""

    @classmethod
    def prepare_layer_meta(
        cls,
        layer: Any,
        shape_n: int,
        shape_k: int,
        weight_schema: BaseWeightSchema,
        input_schema: BaseInputSchema | None = None,
        pad_n_to_multiple: int = 1,
        pad_k_to_multiple: int = 1,
        has_bias: bool = False,
        torch_dtype: torch.dtype = torch.bfloat16,
        tensors: Mapping[str, Tensor] | None = None,
        num_experts: int | None = None,
        sublayer_name: str = "",
    ) -> LayerMeta:
        """Sets `layer.humming_metas[sublayer_name]`. Activations that cannot run become 16-bit, with a warning."""
        inputs = (input_schema or HummingInputSchema()).to_humming_schema(torch_dtype)
        if not inputs.is_compatible_with(weight_schema, torch_dtype):
            message = f"Humming runs {weight_schema} with {torch_dtype} activations in place of {inputs.a_dtype}"
            warnings.warn(message, stacklevel=1)
            inputs = HummingInputSchema()
        if has_bias and tensors is not None and tensors.get("bias") is None:
            with refusing(weight_schema):
                raise ValueError(f"the layer has a bias, but its tensors are {', '.join(tensors)}")
        arguments = dict(shape_n=shape_n, shape_k=shape_k, num_experts=num_experts, torch_dtype=torch_dtype)
        arguments |= dict(weight_schema=weight_schema, input_schema=inputs)  # type: ignore[dict-item]
        meta = LayerMeta(sublayer_name and f"{sublayer_name}_", arguments)
        # SGLang never passes the bias, and so cannot withhold it where the model or the first rank adds it.
        group = getattr(layer, "tp_group", None) if hasattr(layer, "input_is_parallel") else None
        meta.adds_bias = not getattr(layer, "skip_bias_add", False) and not getattr(group, "rank_in_group", 0)
        layer.humming_metas = getattr(layer, "humming_metas", {}) | {sublayer_name: meta}
        return meta

    @classmethod
    def transform_humming_layer(cls, layer: Any, sublayer_name: str = "") -> None:
        """Replaces the layer's standard tensors with packed ones."""
        meta = layer.humming_metas[sublayer_name]
        if meta.prepared is not None:
            raise RuntimeError(f"{meta.prefix}weight is packed already; call prepare_layer_meta for new tensors")
        names = [name for name, _ in layer.named_parameters(recurse=False) if name.startswith(meta.prefix)]
        tensors = {name.removeprefix(meta.prefix): getattr(layer, name).data for name in names}
        meta.prepared, packed = prepare_and_transform_humming_tensors(tensors, **meta.arguments)
        for name in names:
            delattr(layer, name)
        for name, tensor in packed.items():
            if tensor.numel():
                layer.register_parameter(meta.prefix + name, torch.nn.Parameter(tensor, requires_grad=False))

    @classmethod
    def get_default_tuning_configs(
        cls,
        layer: Any,
        use_f16_accum: bool = False,
        gemm_type: GemmType | str = GemmType.DENSE,
        sublayer_name: str = "",
    ) -> list[list[Any]]:
        return get_heuristics_config(layer.humming_metas[sublayer_name].config(), use_f16_accum, gemm_type=gemm_type)

    @classmethod
    def may_process_input(
        cls, layer: Any, inputs: Tensor, *, m_major_scale: bool = False, sublayer_name: str = "", **keywords: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The scales have one shape whatever `m_major_scale` says, and `forward_layer` takes any strides."""
        return may_process_input(layer.humming_metas[sublayer_name].config(), inputs, **keywords)

    @classmethod
    def forward_layer(
        cls, layer: Any, inputs: Tensor, *, input_scale: Tensor | None = None, sublayer_name: str = "", **keywords: Any
    ) -> Tensor:
        """`humming_forward`, with the layer's weight, bias and static input scale."""
        meta = layer.humming_metas[sublayer_name]
        if meta.input_quant_mode == InputQuantizationMode.StaticTensorDynamicGroup:
            keywords["input_scale_2"] = getattr(layer, meta.input_scale_2_name)
        elif input_scale is None and meta.input_quant_mode.has_tensor_scale:
            input_scale = getattr(layer, meta.input_scale_name)
        return humming_forward(
            meta.config(),
            inputs,
            getattr(layer, meta.prefix + "weight"),
            bias=getattr(layer, meta.prefix + "bias", None) if meta.adds_bias else None,
            weight_scale_2=getattr(layer, meta.prefix + "weight_scale_2"),
            input_scale=input_scale,
            **keywords,
        )
