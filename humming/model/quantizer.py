"""Makes transformers' `from_pretrained` open `quant_method: "humming"`. Importing this file registers it.

transformers loads the plain tensors. Quantized layers are hidden from it, and read afterwards as `load_model` does.
"""

import re
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from humming.dtypes import ACTIVATION_DTYPES

METHOD = "humming"


class HummingConfig(QuantizationConfigMixin):
    """Carries the keys, which the readers take from the folder itself."""

    def __init__(self, /, **keys: Any) -> None:
        vars(self).update(keys, quant_method=METHOD)


class HummingQuantizer(HfQuantizer):
    requires_calibration = True  # so it opens only what is saved; `load_model` is the way to quantize
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in ACTIVATION_DTYPES:
            raise ValueError(f"dtype is {dtype}; a Humming model accepts torch.float16 and torch.bfloat16")
        self.dtype = dtype
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **arguments: Any) -> None:
        from humming.checkpoint import Checkpoint
        from humming.model.load import WeightLoader, head_name

        if not arguments.get("checkpoint_files"):
            raise ValueError("a Humming model is opened from a folder or a hub name, not from a state_dict")
        checkpoint = Checkpoint(Path(arguments["checkpoint_files"][0]).parent)
        checkpoint.family()
        loader = WeightLoader(checkpoint, model, torch.device("cpu"), self.dtype)
        layers = [name for name in (*loader.linears, *loader.experts) if loader.is_stored_quantized(name)]
        for module in map(model.get_submodule, layers):
            for leaf, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, leaf)
                setattr(module, leaf, parameter.data)  # no longer a parameter, but still a shape
        if head_name(model) in layers:
            loader.untie_head()
        # A saved model of a causal class also opens as its base model, whose names lack the prefix.
        stored = rf"^({model.base_model_prefix}\.)?({'|'.join(map(re.escape, layers))})\."
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), stored}
        self.pending = loader, layers

    def _process_model_after_weight_loading(self, model: Any, **arguments: Any) -> None:
        loader, layers = vars(self).pop("pending")
        loader.device, *others = {parameter.device for parameter in model.parameters()}
        if others or loader.device.type not in ("cpu", "cuda"):
            raise ValueError(f"device_map is {getattr(model, 'hf_device_map', None)}; a Humming model takes one device")
        loader.install({name: loader.read_layer(name).eval() for name in layers})


if METHOD not in auto.AUTO_QUANTIZER_MAPPING:
    auto.register_quantization_config(METHOD)(HummingConfig)
    auto.register_quantizer(METHOD)(HummingQuantizer)
