"""A model folder: finds its quantization config, picks the family, and reads one module at a time."""

import difflib
import os
from dataclasses import replace
from pathlib import Path

import torch

from humming.schema.awq import AwqSchema
from humming.schema.base import (
    CheckpointError,
    Json,
    QuantizedWeight,
    WeightSchema,
    blame,
    choice,
    option,
    take,
)
from humming.schema.compressed_tensors import CompressedTensorsSchema
from humming.schema.files import TensorFiles, read_json
from humming.schema.gptq import GptqSchema
from humming.standard import WIDE_FLOATS

FAMILIES: dict[str, type[WeightSchema]] = {
    "gptq": GptqSchema,
    "awq": AwqSchema,
    "compressed-tensors": CompressedTensorsSchema,
}
# Older tools write the config only to a file of their own, whose name then stands for the method.
SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": None,
}
MODEL_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def without_nulls(config: Json) -> Json:
    return {key: value for key, value in config.items() if value is not None}


class Checkpoint:
    """`config` is the folder's config.json, `quantization` its quantization config (empty for a plain model)."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = Path(path).expanduser()
        if not self.folder.is_dir():
            raise FileNotFoundError(f"path {str(path)!r} is not a folder; expected a model's folder")
        self.config_path = self.folder / "config.json"
        self.config = read_json(self.config_path)
        with blame(self.config_path):
            self.text_config: Json = {**self.config, **without_nulls(option(self.config, "text_config", dict, {}))}
            self.quantization, self._quantization_path = self._find_quantization()
        dtype = self.text_config.get("dtype") or self.text_config.get("torch_dtype")
        self.dtype = MODEL_DTYPES.get(str(dtype).lower().removeprefix("torch."))
        self.files = TensorFiles(self.folder)

    def _find_quantization(self) -> tuple[Json, Path]:
        keys = ("quantization_config", "compression_config")
        main = without_nulls(option(self.config, keys, dict, {}) or option(self.text_config, keys, dict, {}))
        for name, method in SIDE_FILES.items():
            if side := without_nulls(read_json(self.folder / name)):
                # The side file fills gaps: libraries that save a model again drop keys that they do not know.
                return {"quant_method": method, **side, **main}, self.config_path if main else self.folder / name
        return main, self.config_path

    def family(self, *where: str) -> type[WeightSchema]:
        """The reader for this folder's method, or an error that names the method."""
        with blame(self._quantization_path, *where):
            if not self.quantization:
                raise ValueError("there is no quantization_config, here or in a side file")
            return FAMILIES[choice(self.quantization, "quant_method", list(FAMILIES))]

    def is_quantized(self, module: str) -> bool:
        """Tensors decide, because skip lists often leave out routers, embeddings and `lm_head`."""
        leaves = self.files.leaves[module]
        if any(family.codes_leaf in leaves for family in FAMILIES.values()):
            return True
        return "weight" not in leaves or self.files.read(f"{module}.weight").dtype not in WIDE_FLOATS

    def read_linear(self, module: str, activation: str | None = "auto") -> QuantizedWeight:
        """A quantized module's standard tensors. `activation=None` overrides quantized activations with 16-bit ones."""
        if activation not in ("auto", None):
            raise ValueError(f"activation is {activation!r}; accepted: 'auto', or None for 16-bit activations")
        if not module or module not in self.files.leaves:
            nearest = difflib.get_close_matches(module, self.files.leaves, n=1, cutoff=0)
            raise CheckpointError(f"{self.folder}: has no module {module!r}; the nearest is {''.join(nearest)!r}")
        files = self.files.describe(module)
        if not self.is_quantized(module):
            raise CheckpointError(f"{files}: {module}: is not quantized; Linear.from_float takes a float weight")

        family = self.family(module)
        with blame(self._quantization_path, module):
            config = family.module_config(self.quantization, module)
            if config is None:
                raise ValueError("the config leaves this module unquantized, but it has no float weight")
            schema = family.from_config(config)
            if schema.activation and activation == "auto":
                raise ValueError(
                    f"{schema.activation} activations are not supported;"
                    " Linear.from_checkpoint(..., activation=None) runs these weights with 16-bit ones"
                )
        with blame(files, module):
            stored = self.files.read_module(module)
            weight = schema.convert(stored)
            if "bias" in stored:
                weight.tensors["bias"] = take(stored, "bias", WIDE_FLOATS, [weight.shape_n]).clone()
        return replace(weight, dtype=self.dtype)


def read_linear(path: str | os.PathLike[str], prefix: str, activation: str | None = "auto") -> QuantizedWeight:
    """The standard tensors of the module `prefix`, such as "model.layers.0.mlp.up_proj", in the folder `path`."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix is {prefix!r}; expected a module's name, such as 'model.layers.0.mlp.up_proj'")
    return Checkpoint(path).read_linear(prefix.removesuffix("."), activation)
