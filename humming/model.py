"""Whole models: a transformers model is built without weights, then filled one layer at a time."""

import importlib.util
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from humming.config import QuantConfig
from humming.dtypes import ACTIVATION_DTYPES, default_dtype
from humming.linear import Linear
from humming.schema import Checkpoint, CheckpointError
from humming.schema.base import blame, option, take
from humming.schema.files import as_path, read_json
from humming.standard import WIDE_FLOATS

if TYPE_CHECKING:
    from transformers import PreTrainedModel

HUB_FILES = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt"]  # no code and no pickles
# With these keys a config can make transformers fetch and run code, or bring in a quantizer of its own.
DROPPED_KEYS = re.compile(r"auto_map|_?(attn|experts)_implementation.*|(quantization|compression)_config")
EXPERTS = re.compile("expert|moe$", re.IGNORECASE)  # in a module's name or class
# An embedding rounds badly: as SmolLM2's head, int4 changes the likeliest token at a fifth of all positions.
TIED_HEAD_FORMAT = QuantConfig("int8")


def load_model(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    quantize: QuantConfig | str | None = None,
) -> "PreTrainedModel":
    """A causal language model of transformers, ready for inference, whose quantized layers are `humming.Linear`s.

    `path` is a folder or a name on the Hugging Face Hub. It holds a quantized checkpoint, or a float model that
    `quantize` (a config, or a name such as "int4-g64") rounds while loading. `device` defaults to the GPU if there is
    one, and `dtype` to the model's 16-bit type, or float16 on a GPU without bfloat16.

    `quantize` covers every linear layer. An `lm_head` tied to the embedding, which stays 16-bit, gets an int8 copy.
    """
    quantize = None if quantize is None else QuantConfig.parse(quantize)
    device = choose_device(device)
    checkpoint = Checkpoint(find_folder(path))
    dtype = choose_dtype(dtype, checkpoint.dtype, device)
    if checkpoint.quantization:
        checkpoint.family()  # refuses an unsupported method before any work
        if quantize is not None:
            raise ValueError(f"{checkpoint.folder} is already quantized, so quantize must be None")

    model = build_empty_model(checkpoint, dtype)
    with torch.no_grad():
        WeightLoader(checkpoint, model, device, dtype, quantize).fill()
    return model.eval().requires_grad_(False)


def find_folder(path: str | os.PathLike[str]) -> Path:
    """`path` if it is a folder, else the local copy of the hub's model of that name."""
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("loading a whole model needs transformers: pip install 'transformers>=5.17'")
    if (folder := as_path(path)).is_dir():
        return folder
    if folder.exists() or not isinstance(path, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path):
        raise FileNotFoundError(f"path {str(path)!r} is neither a model's folder nor a name such as 'owner/model'")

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
        try:
            config = CONFIG_MAPPING[kind].from_dict({**drop_keys(checkpoint.config), "model_type": kind})
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        except Exception as error:  # a bad value fails wherever it is first used, with any type of error
            raise ValueError(f"transformers cannot build a model from it: {error}") from error
        if any(EXPERTS.search(f"{name} {type(module).__name__}") for name, module in model.named_modules()):
            raise ValueError(f"{kind} is a mixture-of-experts model; only dense models are supported")

    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
    generation_path = checkpoint.folder / "generation_config.json"
    with blame(generation_path):
        if settings := read_json(generation_path):
            model.generation_config = GenerationConfig.from_dict(settings)
    return model


def stored_names(checkpoint: Checkpoint, model: "PreTrainedModel") -> dict[str, str]:
    """The file's name for each of the model's tensors. A quantized module counts as having a `weight`."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    state = model.state_dict()
    names = [*checkpoint.files.paths, *(f"{module}.weight" for module in checkpoint.files.leaves)]
    renamed = {rename_source_key(name, renamings, [], model.base_model_prefix, state)[0]: name for name in names}
    return renamed | {name: name for name in names if name in state}


def owner(name: str) -> str:
    """The module of a tensor."""
    return name.rpartition(".")[0]


def as_rows(module: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """A linear layer's weight as [N, K]. GPT-2's Conv1D holds [K, N]."""
    return weight if isinstance(module, nn.Linear) else weight.t()


class WeightLoader:
    """Fills an empty model. At most one layer's stored tensors are in memory at a time."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: "PreTrainedModel",
        device: torch.device,
        dtype: torch.dtype,
        quantize: QuantConfig | None,
    ) -> None:
        self.checkpoint, self.model, self.device, self.dtype, self.quantize = checkpoint, model, device, dtype, quantize
        self.stored = stored_names(checkpoint, model)

    def fill(self) -> None:
        from tqdm.auto import tqdm

        # Each entry is one tensor under all of its names: tied weights have several.
        aliases: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            aliases[id(tensor)].append(name)

        layers: dict[str, Linear] = {}
        tensors: dict[str, torch.Tensor] = {}
        for names in tqdm(aliases.values(), desc="Loading", unit="tensor", leave=False, disable=None):
            layers |= {owner(name): self._read_layer(owner(name)) for name in names if self._is_stored_quantized(name)}
            for name, tensor in self._read_shared([name for name in names if owner(name) not in layers]).items():
                if self.quantize is not None and self._is_linear_weight(name):
                    layers[owner(name)] = self._round_layer(owner(name), tensor, self.quantize, tied=len(names) > 1)
                else:
                    tensors[name] = tensor

        self._compute_buffers()
        self.model.load_state_dict(tensors, strict=False, assign=True)
        for module, layer in layers.items():
            self.model.set_submodule(module, layer)
        if isinstance(self.model.get_output_embeddings(), Linear):
            # Or else transformers' `tie_weights` would put the embedding in place of the packed weight.
            self.model.config.tie_word_embeddings = self.model.config.get_text_config().tie_word_embeddings = False
            self.model.all_tied_weights_keys = {}
        self.model.to(self.device)

    def _is_linear_weight(self, name: str) -> bool:
        from transformers.pytorch_utils import Conv1D

        return name.endswith(".weight") and isinstance(self.model.get_submodule(owner(name)), nn.Linear | Conv1D)

    def _is_stored_quantized(self, name: str) -> bool:
        if not (self.checkpoint.quantization and name in self.stored and self._is_linear_weight(name)):
            return False
        return self.checkpoint.is_quantized(owner(self.stored[name]))

    def _read_layer(self, name: str) -> Linear:
        module, source = self.model.get_submodule(name), owner(self.stored[f"{name}.weight"])
        n, k = as_rows(module, module.get_parameter("weight")).shape
        with blame(self.checkpoint.files.describe(source), source):
            weight = self.checkpoint.read_linear(source)
            if (weight.shape_n, weight.shape_k) != (n, k):
                raise ValueError(f"its shape is {[weight.shape_n, weight.shape_k]}; config.json implies {[n, k]}")
            if module.bias is not None and "bias" not in weight.tensors:
                raise ValueError("the tensor bias is missing")
            return Linear.from_quantized(weight.tensors, weight.config, k, dtype=self.dtype, device=self.device)

    def _round_layer(self, name: str, weight: torch.Tensor, config: QuantConfig, tied: bool) -> Linear:
        module = self.model.get_submodule(name)
        if tied and module is self.model.get_output_embeddings():
            config = TIED_HEAD_FORMAT
        bias = None if module.bias is None else self._read(f"{name}.bias")
        with blame(self.checkpoint.folder, name):
            return Linear.from_float(as_rows(module, weight), config, bias)

    def _read_shared(self, names: list[str]) -> dict[str, torch.Tensor]:
        """One tensor for all of `names`, unless the file holds different values for them."""
        present = [name for name in names if self.stored.get(name) in self.checkpoint.files.paths]
        values = {name: self._read(name) for name in present or names[:1]}
        if not values:
            return {}
        first = next(iter(values.values()))
        own = {name: value for name, value in values.items() if value is not first and not value.equal(first)}
        return dict.fromkeys(names, first) | own

    def _read(self, name: str) -> torch.Tensor:
        """The model's tensor `name`, with the type and shape of its empty stand-in, on the device."""
        files, source = self.checkpoint.files, self.stored.get(name, name)
        module, _, leaf = name.rpartition(".")
        if source not in files.paths:
            found = ", ".join(files.leaves.get(owner(source), ["no tensors"]))
            raise CheckpointError(f"{self.checkpoint.folder}: the tensor {source} is missing; its module has {found}")
        empty = getattr(self.model.get_submodule(module), leaf)
        with blame(files.paths[source]):
            dtypes = WIDE_FLOATS if empty.is_floating_point() else [empty.dtype]
            tensor = take({source: files.read(source)}, source, dtypes, empty.shape)
        tensor = tensor.to(self.device, empty.dtype, copy=True)  # a copy, so that the model outlives its files
        return nn.Parameter(tensor, requires_grad=False) if isinstance(empty, nn.Parameter) else tensor

    def _compute_buffers(self) -> None:
        """Compute what no file holds, such as rotary frequencies. Parameters are still empty, so it costs nothing."""
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        self.model.initialize_weights()
