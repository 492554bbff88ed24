"""Packs the weights that vLLM has loaded."""

from collections.abc import Mapping

import torch
from torch import Tensor

from humming import dtypes
from humming._functional import packing
from humming.experts import repack_experts
from humming.planner import Plan
from humming.standard import Tensors
from humming.vllm.calls import PreparedLayer
from humming.vllm.enums import InputQuantizationMode
from humming.vllm.errors import refusing
from humming.vllm.inputs import BaseInputSchema, HummingInputSchema
from humming.vllm.weights import BaseWeightSchema


def prepare_and_transform_humming_tensors(
    tensors: Mapping[str, Tensor],
    shape_n: int,
    shape_k: int,
    weight_schema: BaseWeightSchema,
    input_schema: BaseInputSchema | None = None,
    pad_n_to_multiple: int = 1,
    pad_k_to_multiple: int = 1,
    has_bias: bool = False,
    num_experts: int | None = None,
    torch_dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> tuple[PreparedLayer, Tensors]:
    """Packs one weight, or `num_experts` of them. Padding stays invisible, and the tensors say if there is a bias."""
    device = torch.device(device or next(iter(tensors.values())).device)
    dtype = torch_dtype or dtypes.default_dtype(device)
    arguments = tensors, [shape_n], [shape_k], dtype, num_experts
    schema, standard = weight_schema.convert_humming(*arguments)
    inputs, static = (input_schema or HummingInputSchema()).convert_humming(*arguments)
    with refusing(f"{schema} with {inputs.a_dtype or '16-bit'} activations"):
        config = inputs.applied_to(schema.quant_config(), dtype)
        if num_experts:
            experts, packed = repack_experts(standard | static, config, shape_k, dtype, device)
        else:
            standard["weight"] = standard["weight"].to(device)
            layer, packed = packing.repack(standard | static, config, shape_n, shape_k, dtype)

    # vLLM writes a tensor into the storage of the parameter that has its name, and keeps all of that storage. The
    # checkpoint's scales and zero points are inside `weight` now, so empty tensors take their names and free them.
    packed["weight_scale_2"] = tables = packed["weight_scale"]
    packed |= {name: tables.new_empty(0) for name in standard.keys() & {"weight_scale", "zero_point"}}
    mode = inputs.input_quant_mode or InputQuantizationMode.Disabled
    return PreparedLayer(experts if num_experts else layer, mode, Plan(batch_invariant=True).code), packed
