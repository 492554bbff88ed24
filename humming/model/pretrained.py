"""Whole models: a transformers model is built without weights, then filled one layer at a time."""

import os
from typing import TYPE_CHECKING

import torch

from humming._module import named_dtype
from humming.checkpoint import Checkpoint
from humming.model.build import build_empty_model, choose_device, choose_dtype, find_folder, require_transformers
from humming.model.formats import Formats, parse_formats
from humming.model.load import WeightLoader

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load_model(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    quantize: Formats | None = None,
    activation: str | None = "auto",
) -> "PreTrainedModel":
    """A causal language model of transformers, ready for inference, that runs on `humming.Linear` and `humming.MoE`.

    Args:
        path: a folder or a name on the Hugging Face Hub, with a quantized checkpoint or a float model.
        device: defaults to the GPU if there is one.
        dtype: defaults to the model's 16-bit type, or float16 on a GPU without bfloat16.
        quantize: rounds a float model while loading. A format, such as "int4-g64", covers every linear layer and all
            experts; an `lm_head` tied to the embedding gets an int8 copy. A dict gives a format, or None, for each
            name pattern, and the first match wins: {"experts": "int2-g64", "self_attn": "int4-g128"}.
        activation: for a quantized checkpoint, as in `Linear.from_checkpoint`.
    """
    require_transformers()
    rules, device = parse_formats(quantize), choose_device(device)
    checkpoint = Checkpoint(find_folder(path))
    dtype = choose_dtype(named_dtype(activation, dtype), checkpoint.dtype, device)
    if checkpoint.quantization:
        checkpoint.family()  # refuses an unsupported method before any work
        if quantize is not None:
            raise ValueError(f"{checkpoint.folder} is already quantized, so quantize must be None")
    elif activation != "auto":
        raise ValueError(
            f"activation is {activation!r}, but {checkpoint.folder} is not quantized; name activations in the format, "
            "as in quantize='int4-g128-aint8'"
        )

    model = build_empty_model(checkpoint, dtype)
    with torch.no_grad():
        WeightLoader(checkpoint, model, device, dtype, activation).fill(rules)
    return model.eval().requires_grad_(False)
