"""`load_model`: transformers' `from_pretrained`, with a class, a config and files that have been checked."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from humming._module import named_dtype
from humming.checkpoint import Checkpoint
from humming.checkpoint.base import blame
from humming.checkpoint.files import TensorFiles, read_json
from humming.model.architecture import build_empty_model, read_config
from humming.model.build import HUB_OPTIONS, choose_device, choose_dtype, find_folder, require_transformers
from humming.model.formats import Formats

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from humming.model.plan import Plan

# `load_model` has its own arguments for these, or never does what they ask for.
REFUSED_KEYWORDS = (
    "config",
    "gguf_file",
    "quantization_config",
    "state_dict",
    "torch_dtype",
    "trust_remote_code",
    "variant",
)


def load_model(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    quantize: Formats | None = None,
    activation: str | None = "auto",
    **keywords: Any,
) -> "PreTrainedModel":
    """A model of transformers, ready for inference, that runs on `humming.Linear` and `humming.MoE`.

    Args:
        path: a folder or a name on the Hugging Face Hub, with a quantized checkpoint or a float model.
        device: defaults to the GPU if there is one, unless a `device_map` is given.
        dtype: defaults to the model's 16-bit type, or float16 on a GPU without bfloat16.
        quantize: rounds a float model while loading. A format, such as "int4-g64", covers every linear layer and all
            experts; an `lm_head` tied to the embedding gets an int8 copy. A dict gives a format, or None, for each
            name pattern, and the first match wins: {"experts": "int2-g64", "self_attn": "int4-g128"}.
        activation: for a quantized checkpoint, as in `Linear.from_checkpoint`.
        keywords: go to `from_pretrained`, such as `device_map`, `offload_folder`, `revision`, `token` and
            `attn_implementation`.
    """
    require_transformers()
    from humming.model.plan import check_request
    from humming.model.quantizer import HummingConfig

    if refused := [name for name in REFUSED_KEYWORDS if keywords.pop(name, None)]:
        raise TypeError(f"load_model does not take {refused[0]}; call humming.enable() and from_pretrained instead")
    if (is_mapped := keywords.get("device_map") is not None) and device is not None:
        raise ValueError(f"device is {str(device)!r} and device_map is {keywords['device_map']!r}; give only one")
    request: Any = HummingConfig(quantize, activation=activation)
    device = choose_device(device)
    checkpoint = open_folder(path, **{name: keywords.pop(name) for name in HUB_OPTIONS if name in keywords})
    dtype = model_dtype(checkpoint, named_dtype(activation, dtype), device)
    check_request(checkpoint, request.formats, activation)
    request.opened = checkpoint, None if is_mapped else device

    config, keywords = read_config(checkpoint, **keywords)
    model_class = type(build_empty_model(checkpoint, dtype, config))  # refuses a config that would fill the memory
    keywords.setdefault("generation_config", read_generation_config(checkpoint, model_class))
    keywords.setdefault("use_kernels", False)  # those would be code from the hub
    tensors = {name: StoredTensor(checkpoint.files, name) for name in checkpoint.files.paths}
    with progress_in_terminal():
        result = model_class.from_pretrained(
            None, config=config, state_dict=tensors, dtype=dtype, quantization_config=request, **keywords
        )
    model = result[0] if isinstance(result, tuple) else result  # with `output_loading_info`
    model.requires_grad_(False).name_or_path = model.config.name_or_path = str(checkpoint.folder)
    return result


def plan_loading(checkpoint: Checkpoint, dtype: torch.dtype) -> "Plan":
    """What `load_model` would do with a folder. It raises what that would raise before it reads a weight."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    from humming.model.plan import Plan

    model = build_empty_model(checkpoint, dtype)
    read_generation_config(checkpoint, type(model))
    return Plan(checkpoint, model, get_model_conversion_mapping(model), dtype, {})


def read_generation_config(checkpoint: Checkpoint, model_class: Any) -> Any:
    from transformers import GenerationConfig

    config_class = getattr(model_class, "generation_config_class", GenerationConfig)
    with blame(path := checkpoint.folder / "generation_config.json"):
        try:
            return config_class.from_dict(settings) if (settings := read_json(path)) else None
        except (TypeError, AttributeError) as error:
            raise ValueError(f"transformers cannot read it: {error}") from error


def open_folder(path: str | os.PathLike[str], **hub_options: Any) -> Checkpoint:
    """As in transformers, a shard's tensors count even if the index leaves them out."""
    checkpoint = Checkpoint(find_folder(path, **hub_options))
    checkpoint.files.use(checkpoint.files.paths.values())
    return checkpoint


def model_dtype(checkpoint: Checkpoint, dtype: torch.dtype | None, device: torch.device) -> torch.dtype:
    """A model that `quantize_model` has rounded in float32 comes back in float32."""
    is_ours = checkpoint.quantization.get("quant_method") == "humming"
    if dtype is None and is_ours and checkpoint.config.get("dtype") == "float32":
        return torch.float32
    return choose_dtype(dtype, checkpoint.dtype, device)


@dataclass(frozen=True)
class StoredTensor:
    """transformers reads a tensor by indexing it. Our readers accept more layouts of files, and map none of them."""

    files: TensorFiles
    name: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.files.read(self.name)[index]


@contextmanager
def progress_in_terminal() -> Iterator[None]:
    """transformers would draw its progress bars into a log file too."""
    from transformers.utils import logging

    if hides := logging.is_progress_bar_enabled() and not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if hides:
            logging.enable_progress_bar()
