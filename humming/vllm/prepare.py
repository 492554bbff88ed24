"""Packs the weights that vLLM has loaded."""

from collections.abc import Mapping

import torch
from torch import Tensor

from humming import dtypes
from humming._functional import packing
from humming.config import LayerConfig, has_folded_form
from humming.experts import repack_experts
from humming.planner import Plan
from humming.standard import Tensors
from humming.vllm.calls import PreparedLayer
from humming.vllm.enums import InputQuantizationMode
from humming.vllm.errors import refusing
from humming.vllm.folding import make_foldable
from humming.vllm.inputs import BaseInputSchema, HummingInputSchema
from humming.vllm.parameters import as_parameters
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
    schema, standard = weight_schema.to_standard(*arguments)
    inputs, static = (input_schema or HummingInputSchema()).convert_humming(*arguments)
    with refusing(f"{schema} with {inputs.a_dtype or '16-bit'} activations"):
        config = inputs.applied_to(schema.quant_config(), dtype)
        standard |= dict(zip(["input_scale"], static.values(), strict=False))  # vLLM has two names for it
        fold = has_folded_form(config) and not config.group_size_n

        def pack(tensors: Tensors) -> tuple[LayerConfig, Tensors]:
            if num_experts:
                return repack_experts(tensors, config, shape_k, dtype, device, fold=fold)
            tensors = tensors | {"weight": tensors["weight"].to(device)}
            return packing.repack(tensors, config, shape_n, shape_k, dtype, fold)

        layer, packed = pack(standard)
        if fold and not layer.folded:
            layer, packed = pack(make_foldable(standard, shape_k))

    packed |= {name: packed.pop("input_scale") for name in static}
    mode = inputs.input_quant_mode or InputQuantizationMode.Disabled
    prepared = PreparedLayer(layer, mode, Plan(batch_invariant=True).code)
    return prepared, as_parameters(packed, [*tensors, *standard])
