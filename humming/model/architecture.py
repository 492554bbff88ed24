"""From a config.json that may hold anything to transformers' config and model class."""

import copy
import dataclasses
import itertools
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from humming.checkpoint import Checkpoint
from humming.checkpoint.base import Json, blame, option
from humming.checkpoint.expert_functions import ACTIVATION_KEYS
from humming.checkpoint.experts import EXPERT_COUNT_KEYS
from humming.config import MAX_EXPERTS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# With these keys a config can make transformers fetch and run code, or bring in a quantizer of its own.
DROPPED_KEYS = re.compile(r"auto_map|_?(attn|experts)_implementation.*|(quantization|compression)_config")
# transformers makes a list entry or a module for each unit of such a count, before it reads any tensor.
COUNT_KEYS = re.compile(
    r"(.*_)?(layers?|labels|depths?|blocks|stages|heads|experts|codebooks|quantizers|groups|repeats|adapters|levels)"
    r"|(num|n)_.*(layers?|blocks)_.*|first_k_dense_replace|attention_types"
)
MAX_COUNT = 1 << 17
MAX_BUFFER_BYTES = 4 << 30  # of tables that the config alone sizes, so that no file bounds them
MODULES_PER_TENSOR, SPARE_MODULES = 16, 8192
# In the order of preference. An architecture may be in several, and then the first is its most complete class.
GENERATING_TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MULTIMODAL_LM", "CAUSAL_LM")


def check_counts(value: object, key: str = "") -> None:
    """Refuses counts that would fill the memory, at any depth of a config."""
    if isinstance(value, dict):
        for name, item in value.items():
            if not DROPPED_KEYS.fullmatch(str(name)):
                check_counts(item, str(name))
    elif isinstance(value, list):
        for item in value:
            check_counts(item, key)
    elif isinstance(value, int | float):
        limit = MAX_EXPERTS if key in EXPERT_COUNT_KEYS else MAX_COUNT
        if value > limit and COUNT_KEYS.fullmatch(key[-100:]):
            raise ValueError(f"{key} is {value}; at most {limit} are accepted")


def drop_keys(config: Json) -> dict[str, Any]:
    return {
        key: drop_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not DROPPED_KEYS.fullmatch(key)
    }


def normalize_config(config: Json, config_class: Any) -> dict[str, Any]:
    """transformers refuses what the readers accept: 12.0 for 12, "SiLU", and a null where it has no meaning."""
    check_counts(config)
    declared = {field.name: set(re.findall(r"\w+", str(field.type))) for field in dataclasses.fields(config_class)}
    normalized = {}
    for key, value in drop_keys(config).items():
        types = declared.get(config_class.attribute_map.get(key, key), {"Any"})
        if isinstance(value, float) and value.is_integer() and "float" not in types:
            value = int(value)
        if isinstance(value, str) and key in ACTIVATION_KEYS:
            value = value.strip().lower()
        if value is not None or types & {"None", "Optional", "Any"}:
            normalized[key] = value
    return normalized


def named_class(config: Json) -> Any:
    """The class of transformers that the config's `architectures` names, or None."""
    import transformers

    for name in option(config, "architectures", list, []):
        found = getattr(transformers, name, None) if isinstance(name, str) and name[:1].isupper() else None
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) and found.config_class:
            return found
    return None


def find_model_type(config: Json) -> str:
    """Some models, such as Kimi K2, are a known architecture under a model_type of their own."""
    from transformers import CONFIG_MAPPING

    if (kind := option(config, "model_type", str).strip().lower()) in CONFIG_MAPPING:
        return kind
    if (found := named_class(config)) is None:
        raise ValueError(f"model_type {kind!r} is not one of transformers' own, and neither are its architectures")
    return found.config_class.model_type


def find_model_class(config: "PreTrainedConfig", needs_head: bool = True) -> Any:
    """The class that the model was saved from. If that is unknown or lacks a needed head, the class that generates."""
    from transformers.models.auto import modeling_auto

    named = named_class({"architectures": config.architectures})
    if named and named.config_class is not type(config):
        named = None
    if named and not (needs_head and named is modeling_auto.MODEL_MAPPING.get(type(config), None)):
        return named
    for task in GENERATING_TASKS:
        found = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING").get(type(config), None)
        if found is not None:
            return found
    if named is None:
        raise ValueError(f"model_type {config.model_type!r} does not generate, and its architectures names no class")
    return named


@contextmanager
def building(checkpoint: Checkpoint) -> Iterator[None]:
    with blame(checkpoint.config_path):
        try:
            yield
        except Exception as error:  # a bad value fails wherever it is first used, with any type of error
            raise ValueError(f"transformers cannot build a model from it: {type(error).__name__}: {error}") from error


def read_config(checkpoint: Checkpoint, **keywords: Any) -> Any:
    """The config, with those of `keywords` that are its attributes, and the other keywords."""
    from transformers import CONFIG_MAPPING

    with blame(checkpoint.config_path):
        if not checkpoint.config:
            raise ValueError("the file is missing or empty")
        kind = find_model_type(checkpoint.config)
        if (stated := checkpoint.config["model_type"].strip().lower()) not in (kind, "kimi_k2"):
            checkpoint.warn(f"transformers has no model_type {stated!r}; it is read as {kind!r}, by its architectures")
        layers = next(filter(None, map(checkpoint.text_config.get, ("num_hidden_layers", "n_layer"))), 1)
        if isinstance(layers, int | float) and not 0 < layers <= len(checkpoint.files.paths):
            raise ValueError(f"it states {layers} layers, but the model has {len(checkpoint.files.paths)} tensors")
        normalized = normalize_config(checkpoint.config, CONFIG_MAPPING[kind]) | {"model_type": kind}
    with building(checkpoint):
        return CONFIG_MAPPING[kind].from_dict(normalized, return_unused_kwargs=True, **keywords)


def build_empty_model(
    checkpoint: Checkpoint, dtype: torch.dtype, config: "PreTrainedConfig | None" = None
) -> "PreTrainedModel":
    """The model on the meta device, where it takes no memory."""
    config = copy.deepcopy(config) if config else read_config(checkpoint)[0]
    with blame(checkpoint.config_path):
        model_class = find_model_class(config, needs_head=checkpoint.quantization.get("quant_method") != "humming")
    limit = MODULES_PER_TENSOR * len(checkpoint.files.paths) + SPARE_MODULES
    with building(checkpoint), limited_modules(limit), torch.device("meta"):
        model = model_class._from_config(config, dtype=dtype)
    check_buffers(checkpoint, model)
    return model


@contextmanager
def limited_modules(limit: int) -> Iterator[None]:
    """Stops a constructor that makes far more modules than the files could fill, whichever key asks for them."""
    thread = threading.get_ident()
    made = itertools.count()

    def count(*_: object) -> None:
        if threading.get_ident() == thread and next(made) > limit:
            raise ValueError(f"it asks for more than {limit} modules and parameters, which its files cannot fill")

    with register_module_module_registration_hook(count), register_module_parameter_registration_hook(count):
        yield


def check_buffers(checkpoint: Checkpoint, model: "PreTrainedModel") -> None:
    stored = model.state_dict().keys()
    size = sum(buffer.nbytes for name, buffer in model.named_buffers() if name not in stored)
    with blame(checkpoint.config_path):
        if size > MAX_BUFFER_BYTES:
            raise ValueError(f"its sizes imply {size} bytes of tables; at most {MAX_BUFFER_BYTES} are accepted")
