"""A model folder: finds its quantization config, picks the family, and reads one module at a time."""

import difflib
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from humming.checkpoint.autoround import AutoRoundSchema
from humming.checkpoint.awq import AwqSchema
from humming.checkpoint.base import (
    CheckpointError,
    Json,
    QuantizedWeight,
    Tensors,
    WeightSchema,
    blame,
    choice,
    option,
    take,
    without_nulls,
)
from humming.checkpoint.bitnet import BitNetSchema
from humming.checkpoint.compressed_tensors import CompressedTensorsSchema
from humming.checkpoint.files import TensorFiles, as_path, read_json
from humming.checkpoint.fp8 import Fp8Schema
from humming.checkpoint.gptq import GptqSchema
from humming.checkpoint.humming import HummingSchema
from humming.checkpoint.marlin import MarlinSchema
from humming.checkpoint.modelopt import ModelOptSchema
from humming.checkpoint.mxfp4 import Mxfp4Schema
from humming.checkpoint.quark import QuarkSchema
from humming.dtypes import activation_dtype
from humming.standard import WIDE_FLOATS, normalize

FAMILIES: dict[str, type[WeightSchema]] = {
    "gptq": GptqSchema,
    "awq": AwqSchema,
    "marlin": MarlinSchema,
    "auto-round": AutoRoundSchema,
    "compressed-tensors": CompressedTensorsSchema,
    "fp8": Fp8Schema,
    "modelopt": ModelOptSchema,
    "bitnet": BitNetSchema,
    "quark": QuarkSchema,
    "mxfp4": Mxfp4Schema,
    "humming": HummingSchema,
}
# Older tools write the config only to a file of their own, whose name then stands for the method.
SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": None,
}


class Checkpoint:
    """`config` is the folder's config.json, `quantization` its quantization config (empty for a plain model)."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = as_path(path)
        if not self.folder.is_dir():
            raise FileNotFoundError(f"path {str(path)!r} is not a folder; expected a model's folder")
        self.config_path = self.folder / "config.json"
        self.config = read_json(self.config_path)
        with blame(self.config_path):
            self.text_config: Json = {**self.config, **without_nulls(option(self.config, "text_config", dict, {}))}
            self.quantization, self._quantization_path = self._find_quantization()
        self.dtype = activation_dtype(self.text_config.get("dtype") or self.text_config.get("torch_dtype"))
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
        """The reader for this folder's method, or an error that names what is not supported."""
        with blame(self._quantization_path, *where):
            if not self.quantization:
                raise ValueError("there is no quantization_config, here or in a side file")
            family = FAMILIES[choice(self.quantization, "quant_method", list(FAMILIES))]
            if family is GptqSchema and MarlinSchema.is_named_by(self.quantization):
                family = MarlinSchema
            family.check_model(self.quantization)
        return family

    def is_quantized(self, module: str) -> bool:
        """Tensors decide, because skip lists often leave out routers, embeddings and `lm_head`."""
        name = f"{module}.weight"
        return name not in self.files.paths or self.files.read(name).dtype not in WIDE_FLOATS

    def read_linear(self, module: str) -> QuantizedWeight:
        """A quantized module's standard tensors."""
        if not module or module not in self.files.leaves:
            raise self.unknown_module(module, self.files.leaves)
        return self.convert(module, self.files.read_modules([module])[module])

    def unknown_module(self, module: str, known: Iterable[str], kind: str = "module") -> CheckpointError:
        nearest = difflib.get_close_matches(module, known, n=1, cutoff=0)
        hint = f"the nearest is {nearest[0]!r}" if nearest else "it has none at all"
        return CheckpointError(f"{self.folder}: has no {kind} {module!r}; {hint}")

    def convert(self, module: str, stored: Tensors, files: str = "") -> QuantizedWeight:
        """Checked standard tensors from a module's stored ones. `files` holds those, if the index does not say."""
        files = files or self.files.describe(module)
        if "weight" in stored and stored["weight"].dtype in WIDE_FLOATS:
            raise CheckpointError(f"{files}: {module}: is not quantized; from_float takes a float weight")
        family = self.family(module)
        with blame(self._quantization_path, module):
            config = family.module_config(self.quantization, module)
            if config is None:
                raise ValueError("the config leaves this module unquantized, but it has no float weight")
            schema, inputs = family.from_config(config), family.input_schema(config)
        with blame(files, module):
            weight = inputs.apply(schema.convert(stored), stored)
            if "bias" in stored:
                weight.tensors["bias"] = take(stored, "bias", WIDE_FLOATS, [weight.shape_n])
            quant, tensors = normalize(weight.tensors, weight.config, weight.shape_n, weight.shape_k)
        return replace(weight, config=quant, tensors=tensors, dtype=self.dtype)


def open_for(path: str | os.PathLike[str], prefix: str) -> tuple[Checkpoint, str]:
    """The folder `path`, and the module's name that a user gave as `prefix`. Errors name both."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix is {prefix!r}; expected a module's name, such as 'model.layers.0.mlp.up_proj'")
    try:
        return Checkpoint(path), prefix.removesuffix(".")
    except CheckpointError as error:
        raise CheckpointError(f"{error}; so {prefix} cannot be read") from error


def read_linear(path: str | os.PathLike[str], prefix: str) -> QuantizedWeight:
    """The standard tensors of the module `prefix`, such as "model.layers.0.mlp.up_proj", in the folder `path`."""
    checkpoint, module = open_for(path, prefix)
    return checkpoint.read_linear(module)
