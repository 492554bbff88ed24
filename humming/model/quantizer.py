"""Humming as a quantizer of transformers. Importing this file registers it for `quant_method: "humming"`.

transformers builds the model, and loads and places its plain tensors. Quantized layers are hidden from it, and then
made one at a time. It imports this file while it is half imported itself, so the rest of this folder comes later.
"""

import copy
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from humming._module import named_dtype
from humming.dtypes import ACTIVATION_DTYPES, default_dtype
from humming.model.formats import Formats, Rules, parse_formats

if TYPE_CHECKING:
    from humming.checkpoint import Checkpoint

METHOD = "humming"


class HummingConfig(QuantizationConfigMixin):
    """A `quantization_config` for transformers' `from_pretrained`.

    Args:
        formats: rounds a float model while it loads. It takes what `load_model` takes as `quantize`.
        activation: for a quantized checkpoint, as in `load_model`.
    """

    formats: Rules = {}
    activation: Any = "auto"
    stored: dict[str, Any] | None = None  # a checkpoint's own keys, which the readers take from its folder

    def __init__(self, formats: Formats | None = None, *, activation: Any = "auto") -> None:
        self.quant_method = METHOD  # type: ignore[assignment]
        self.formats = parse_formats(formats)
        self.activation = activation

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        config = cls(config_dict.get("formats") if config_dict.get("quant_method") == METHOD else None)
        config.stored = None if config.formats else config_dict
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        formats = {pattern: config and str(config) for pattern, config in self.formats.items()}
        return copy.deepcopy(self.stored) or {"quant_method": METHOD, "formats": formats or None}

    def get_loading_attributes(self) -> dict[str, Any]:
        return {"formats": self.formats, "activation": self.activation}


class HummingQuantizer(HfQuantizer):
    is_trainable = is_compileable = True
    is_qat_trainable = True  # without adapters, `Trainer` still evaluates, saves, and trains the plain tensors
    quantization_config: Any

    def __init__(self, quantization_config: HummingConfig, **arguments: Any) -> None:
        # All that transformers itself reads is plain, and is cast as in a float model.
        super().__init__(quantization_config, pre_quantized=False)
        # `load_model` has opened the folder, and may name a device. That takes no accelerate, unlike a device map.
        self.checkpoint, self.device = vars(quantization_config).pop("opened", (None, None))
        self.device_map: Any = None

    def validate_environment(self, device_map: Any = None, **arguments: Any) -> None:
        """transformers calls this a second time, once it has turned "auto" into a dict."""
        self.device_map = device_map
        for device in device_map.values() if isinstance(device_map, dict) else ():
            if device != "disk" and torch.device(device).type not in ("cpu", "cuda"):
                raise ValueError(f"device_map names {device}; Humming accepts CUDA GPUs, 'cpu' and 'disk'")

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """transformers passes the config's type as if the user had asked for it."""
        if dtype not in (*ACTIVATION_DTYPES, torch.float32):
            raise ValueError(f"dtype is {dtype}; a Humming model accepts torch.float16 and torch.bfloat16")
        self.asked_dtype = dtype
        self.dtype = named_dtype(self.quantization_config.activation, None) or dtype
        is_ours = self.checkpoint or (self.quantization_config.stored or {}).get("quant_method") == METHOD
        if not (self.dtype == torch.float32 and is_ours):  # `quantize_model` keeps a model's float32
            for device in self._devices():
                self.dtype = default_dtype(device, self.dtype)
        return self.dtype

    def _devices(self) -> list[torch.device]:
        if isinstance(self.device_map, str):
            names = ["cpu", *range(torch.cuda.device_count())]
        else:
            names = ["cpu", *(self.device_map or {}).values()]
        return [torch.device(name) for name in names if name != "disk"]

    def _process_model_before_weight_loading(self, model: Any, **arguments: Any) -> None:
        checkpoint = self.checkpoint or open_files(arguments.get("checkpoint_files"))
        if self.asked_dtype == torch.float32 and checkpoint.dtype:
            raise ValueError("dtype is torch.float32; a Humming model accepts torch.float16 and torch.bfloat16")
        if self.dtype != self.asked_dtype:
            warnings.warn(f"{checkpoint.folder}: runs on Humming in {self.dtype}, not {self.asked_dtype}", stacklevel=2)
        self.pending = checkpoint, model

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """This is the first hook that knows the renamings, and the last before the device map is sized."""
        if "pending" not in vars(self):
            return weight_conversions
        from transformers.integrations.accelerate import get_device

        from humming.model.architecture import named_class
        from humming.model.conversions import SKIPPED, make_conversions
        from humming.model.install import untie
        from humming.model.placement import PLACEHOLDER, leave_placeholder
        from humming.model.plan import Plan

        checkpoint, model = vars(self).pop("pending")
        config = self.quantization_config
        saved = named_class(checkpoint.config)
        is_saved_class = bool(self.checkpoint) or (isinstance(model, saved) if saved else model.can_generate())
        plan = Plan(
            checkpoint, model, weight_conversions, self.dtype, config.formats, config.activation, is_saved_class
        )
        conversions = make_conversions(plan, lambda name: get_device(self.device_map, name, valid_torch_device=True))
        untie(model, plan.layers)
        for module in set(plan.layers.values()):
            leave_placeholder(module)
        self.loading = plan, weight_conversions, model._keys_to_ignore_on_load_missing
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), PLACEHOLDER}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), SKIPPED}
        return conversions

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        from humming.model.placement import PLACEHOLDER

        module, _, leaf = param_name.rpartition(".")
        return self.loading[0].packed_bytes(module) if leaf == PLACEHOLDER else param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **arguments: Any) -> Any:
        from transformers.integrations.accelerate import get_device
        from transformers.utils.logging import tqdm

        from humming.model.audit import check_values
        from humming.model.install import install
        from humming.model.placement import PLACEHOLDER, Placement

        plan, conversions, model._keys_to_ignore_on_load_missing = vars(self).pop("loading")
        model._weight_conversions = [rule for rule in conversions if rule.was_used()]
        self.checkpoint = None
        if self.device:
            model.to(self.device)
        for name, tensor in model.state_dict().items():
            if name in plan.sources.shapes:
                check_values(plan.sources, name, tensor)

        layers = {}
        for name, module in tqdm(plan.layers.items(), desc="Packing layers", leave=False):
            placement = Placement.of(module, name, get_device(self.device_map, f"{name}.{PLACEHOLDER}") == "disk")
            layers[name] = plan.build(name, placement.device)
            placement.apply(layers[name], name)
        install(model, layers, plan.sources.stored_names())
        if not layers:
            model.is_quantized = False
            del model.hf_quantizer, model.quantization_method, model.config.quantization_config
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, Any]]:
        if not getattr(model, "_hf_peft_config_loaded", False):
            raise TypeError("a Humming model has a save_pretrained of its own; call it on the model, not on its class")
        return None, {}


def open_files(files: list[str] | None) -> "Checkpoint":
    from humming.checkpoint import Checkpoint

    if not files:
        raise ValueError("a Humming model is opened from a folder or a hub name, not from a state_dict")
    checkpoint = Checkpoint(Path(files[0]).parent)
    if not files[0].endswith(".safetensors"):
        raise ValueError(f"{files[0]}: Humming reads only safetensors; pickled weights (.bin, .pt) are never read")
    checkpoint.files.use(Path(file) for file in files if file.endswith(".safetensors"))
    return checkpoint


if METHOD not in auto.AUTO_QUANTIZER_MAPPING:
    auto.register_quantization_config(METHOD)(HummingConfig)
    auto.register_quantizer(METHOD)(HummingQuantizer)
    auto.LOADING_ATTRIBUTES_CONFIG_TYPES = (*auto.LOADING_ATTRIBUTES_CONFIG_TYPES, HummingConfig)  # type: ignore[assignment]
