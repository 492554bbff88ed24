"""Before any weight is read: the folder, the device and the 16-bit type."""

import importlib.util
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from humming.checkpoint.files import as_path
from humming.dtypes import ACTIVATION_DTYPES, default_dtype

# Weights, configs and tokenizers, but no code and no pickles. Of subfolders, only the chat templates are wanted.
HUB_SUFFIXES = ("json", "safetensors", "model", "txt", "tiktoken", "spm")
HUB_FILES = [*(f"*.{suffix}" for suffix in HUB_SUFFIXES), "*.jinja", "LICENSE*", "NOTICE*"]
OTHER_HUB_FILES = [*(f"*/*.{suffix}" for suffix in HUB_SUFFIXES), "consolidated*"]
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("loading a whole model needs transformers: pip install 'transformers>=5.17'")


def find_folder(path: str | os.PathLike[str], subfolder: str = "", **hub_options: Any) -> Path:
    """`path` if it is a folder, else the local copy of the hub's model of that name."""
    if (folder := as_path(path)).is_dir():
        return folder / subfolder
    if folder.exists() or not isinstance(path, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path):
        raise FileNotFoundError(f"path {str(path)!r} is neither a model's folder nor a name such as 'owner/model'")

    require_transformers()
    from huggingface_hub import snapshot_download

    wanted, others = ([str(PurePosixPath(subfolder, name)) for name in names] for names in (HUB_FILES, OTHER_HUB_FILES))
    try:
        return Path(snapshot_download(path, allow_patterns=wanted, ignore_patterns=others, **hub_options), subfolder)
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
