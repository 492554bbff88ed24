"""Before any weight is read: the folder, the device, the 16-bit type, and a transformers model without weights."""

import dataclasses
import importlib.util
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from humming.checkpoint import Checkpoint
from humming.checkpoint.base import blame, option
from humming.checkpoint.expert_functions import ACTIVATION_KEYS
from humming.checkpoint.experts import EXPERT_COUNT_KEYS
from humming.checkpoint.files import as_path, read_json
from humming.config import MAX_EXPERTS
from humming.dtypes import ACTIVATION_DTYPES, default_dtype

if TYPE_CHECKING:
    from transformers import PreTrainedModel

HUB_FILES = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt"]  # no code and no pickles
# With these keys a config can make transformers fetch and run code, or bring in a quantizer of its own.
DROPPED_KEYS = re.compile(r"auto_map|_?(attn|experts)_implementation.*|(quantization|compression)_config")
MAX_BUFFER_BYTES = 4 << 30  # of tables that the config alone sizes, so that no file bounds them


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("loading a whole model needs transformers: pip install 'transformers>=5.17'")


def find_folder(path: str | os.PathLike[str]) -> Path:
    """`path` if it is a folder, else the local copy of the hub's model of that name."""
    if (folder := as_path(path)).is_dir():
        return folder
    if folder.exists() or not isinstance(path, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path):
        raise FileNotFoundError(f"path {str(path)!r} is neither a model's folder nor a name such as 'owner/model'")

    require_transformers()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(path, allow_patterns=HUB_FILES, ignore_patterns=["*/*", "consolidated*"]))
    except Exception as error:  # the hub's errors and its HTTP library's have no common base
        raise FileNotFoundError(f"path {path!r} is not a folder, and the hub did not provide it: {error}") from error


def choose_device(device: torch.device | str | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    count = torch.cuda.device_count()
    accepted = ["cpu", *(["cuda"] if count else []), *(f"cuda:{index}" for index in range(count))]
    if str(device) not in accepted:
        raise ValueError(f"device is {str(device)!r}; accepted on this machine: {', '.join(accepted)}")
    return torch.device(device)


def choose_dtype(dtype: torch.dtype | None, stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    accepted = [each for each in ACTIVATION_DTYPES if default_dtype(device, each) == each]
    if dtype is not None and dtype not in accepted:
        raise ValueError(f"dtype is {dtype!r}; accepted on {device}: {', '.join(map(str, accepted))}")
    return default_dtype(device, dtype, stored)


def drop_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: drop_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not DROPPED_KEYS.fullmatch(key)
    }


def tidy_config(config: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """transformers refuses what the readers accept: 12.0 for 12, "SiLU", and a null where it has no meaning."""
    declared = {field.name: set(re.findall(r"\w+", str(field.type))) for field in dataclasses.fields(config_class)}
    tidy = {}
    for key, value in drop_keys(config).items():
        types = declared.get(config_class.attribute_map.get(key, key), {"Any"})
        if isinstance(value, float) and value.is_integer() and "float" not in types:
            value = int(value)
        if isinstance(value, str) and key in ACTIVATION_KEYS:
            value = value.strip().lower()
        if value is not None or types & {"None", "Optional", "Any"}:
            tidy[key] = value
    return tidy


def build_empty_model(checkpoint: Checkpoint, dtype: torch.dtype) -> "PreTrainedModel":
    """The model on the meta device, where it takes no memory."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

    with blame(checkpoint.config_path):
        if not checkpoint.config:
            raise ValueError("the file is missing or empty")
        kind = option(checkpoint.config, "model_type", str).lower()
        if kind not in CONFIG_MAPPING or CONFIG_MAPPING[kind] not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"model_type {kind!r} is not one of transformers' own causal language models")
        layers = option(checkpoint.text_config, ("num_hidden_layers", "n_layer", "num_layers"), int, 1)
        if not 0 < layers <= len(checkpoint.files.paths):
            raise ValueError(f"it states {layers} layers, but the model has {len(checkpoint.files.paths)} tensors")
        for key in EXPERT_COUNT_KEYS:
            if isinstance(count := checkpoint.text_config.get(key), int) and count > MAX_EXPERTS:
                raise ValueError(f"{key} is {count}; at most {MAX_EXPERTS} are accepted")
        try:
            config = CONFIG_MAPPING[kind].from_dict(
                tidy_config(checkpoint.config, CONFIG_MAPPING[kind]) | {"model_type": kind}
            )
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        except Exception as error:  # a bad value fails wherever it is first used, with any type of error
            raise ValueError(f"transformers cannot build a model from it: {type(error).__name__}: {error}") from error
        if (size := sum(buffer.nbytes for buffer in model.buffers())) > MAX_BUFFER_BYTES:
            raise ValueError(f"its sizes imply {size} bytes of tables; at most {MAX_BUFFER_BYTES} are accepted")

    widen_sensitive_tensors(model, dtype)
    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
    generation_path = checkpoint.folder / "generation_config.json"
    with blame(generation_path):
        if settings := read_json(generation_path):
            model.generation_config = GenerationConfig.from_dict(settings)
    return model


def widen_sensitive_tensors(model: "PreTrainedModel", dtype: torch.dtype) -> None:
    """As in `from_pretrained`, some tensors stay in float32: a router's bias, or under float16 some norms."""
    patterns = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        patterns += model._keep_in_fp32_modules or ()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns):
            tensor.data = tensor.data.float()
