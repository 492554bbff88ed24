"""A model folder: finds its quantization config, picks the family, and reads one module at a time."""

import difflib
import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from humming.checkpoint.autoround import AutoRoundSchema
from humming.checkpoint.awq import AwqSchema
from humming.checkpoint.base import (
    CheckpointError,
    InputSchema,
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
from humming.checkpoint.contradictions import differ, reporting_to, warn
from humming.checkpoint.files import TensorFiles, as_path, read_json
from humming.checkpoint.fp8 import Fp8Schema
from humming.checkpoint.gptq import GptqSchema
from humming.checkpoint.humming import HummingSchema
from humming.checkpoint.leftovers import OUTPUT_LEAVES, StoredTensors, is_unused, refuse_tensors, refuse_unapplied_keys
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
QUANTIZATION_KEYS = ("quantization_config", "compression_config")  # in config.json
# Older tools write the config only to a file of their own, whose name then stands for the method.
SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": None,
}
# The keys that decide how tensors are decoded, so that a side file must not contradict config.json in them.
DECODING_KEYS = (
    *("quant_method", "quant_algo", "checkpoint_format", "format", "packing_format"),
    *("bits", "group_size", "sym", "zero_point", "desc_act"),
)
SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")


class Checkpoint:
    """`config` is the folder's config.json, `quantization` its quantization config (empty for a plain model)."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = as_path(path)
        if not self.folder.is_dir():
            raise FileNotFoundError(f"path {str(path)!r} is not a folder; expected a model's folder")
        self._warned: set[str] = set()
        self.config_path = self.folder / "config.json"
        self.config = read_json(self.config_path)
        with blame(self.config_path):
            self.text_config: Json = {**self.config, **without_nulls(option(self.config, "text_config", dict, {}))}
            self.quantization, self._quantization_path = self._find_quantization()
        self.dtype = activation_dtype(self.text_config.get("dtype") or self.text_config.get("torch_dtype"))
        self.files = TensorFiles(self.folder)

    def _find_quantization(self) -> tuple[Json, Path]:
        main = stated_quantization(self.config, self.text_config)
        for name, method in SIDE_FILES.items():
            if side := without_nulls(read_json(self.folder / name)):
                stated = option(side, "quantization", dict, {}) | side  # hf_quant_config.json nests its keys
                for key in (key for key in DECODING_KEYS if differ(main.get(key), stated.get(key))):
                    self.warn(f"{key} is {main[key]!r} in config.json and {stated[key]!r} in {name}; the first is used")
                # The side file fills gaps: libraries that save a model again drop keys that they do not know.
                return {"quant_method": method, **side, **main}, self.config_path if main else self.folder / name
        return main, self.config_path

    def warn(self, text: str, module: str = "") -> None:
        """Warns once for each text, and names only the first module. A flaw is usually in all of them."""
        if text not in self._warned:
            self._warned.add(text)
            where = f"{module} (other modules like it are not reported): " if module else ""
            warnings.warn(f"{self.folder}: {where}{text}", stacklevel=2)

    def family(self, *where: str) -> type[WeightSchema]:
        """The reader for this folder's method, or an error that names what is not supported."""
        with blame(self._quantization_path, *where):
            return self._family

    @cached_property
    def _family(self) -> type[WeightSchema]:
        if not self.quantization:
            raise ValueError("there is no quantization_config, here or in a side file")
        family = FAMILIES[choice(self.quantization, "quant_method", list(FAMILIES))]
        if family is GptqSchema and MarlinSchema.is_named_by(self.quantization):
            family = MarlinSchema
        family.check_model(self.quantization)
        return family

    @cached_property
    def _prepared(self) -> Json:
        return self._family.prepare(self.quantization, self.text_config)

    @cached_property
    def _skip_lists(self) -> dict[str, str]:
        """The key that lists each module which the config leaves out by its exact name."""
        config = {**option(self.quantization, "quantization", dict, {}), **self.quantization}
        lists = {key: config[key] for key in SKIP_LISTS if isinstance(config.get(key), list)}
        return {name: key for key, names in lists.items() for name in names if isinstance(name, str)}

    @cached_property
    def _nested_tensors(self) -> dict[str, list[str]]:
        """For each stored module, the tensors of modules within it, such as "lora_A.weight"."""
        nested: dict[str, list[str]] = defaultdict(list)
        for module, leaves in self.files.leaves.items():
            parent = module
            while parent := parent.rpartition(".")[0]:
                if parent in self.files.leaves:
                    nested[parent] += [f"{module[len(parent) + 1 :]}.{leaf}" for leaf in leaves]
        return nested

    def is_quantized(self, module: str) -> bool:
        """Tensors decide, because skip lists often leave out routers, embeddings and `lm_head`."""
        name = f"{module}.weight"
        return name not in self.files.paths or self.files.dtype(name) not in WIDE_FLOATS

    def read_linear(self, module: str, kind: str = "Linear") -> QuantizedWeight:
        """A quantized module's standard tensors. `kind` is its class, by which a config may give it a format."""
        if not module or module not in self.files.leaves:
            raise self.unknown_module(module, self.files.leaves)
        return self.convert(module, self.files.read_modules([module])[module], kind=kind)

    def unknown_module(self, module: str, known: Iterable[str], kind: str = "module") -> CheckpointError:
        nearest = difflib.get_close_matches(module, known, n=1, cutoff=0)
        hint = f"the nearest is {nearest[0]!r}" if nearest else "it has none at all"
        return CheckpointError(f"{self.folder}: has no {kind} {module!r}; {hint}")

    def refuse_others(self, prefix: str, modules: Collection[str]) -> None:
        """Raises if the layer `prefix` has tensors that matter, beside those of its `modules`."""
        others = [name for name in self.files.leaves.keys() - modules if f"{name}.".startswith(f"{prefix}.")]
        names = (f"{module}.{leaf}" for module in others for leaf in self.files.leaves[module])
        with blame(self.files.describe(*others), prefix):
            refuse_tensors([name for name in names if not is_unused(name)])

    def convert(self, module: str, stored: Tensors, files: str = "", kind: str = "Linear") -> QuantizedWeight:
        """Checked standard tensors from a module's stored ones. `files` holds those, if the index does not say."""
        files = files or self.files.describe(module)
        if "weight" in stored and stored["weight"].dtype in WIDE_FLOATS:
            raise CheckpointError(f"{files}: {module}: is not quantized; from_float takes a float weight")
        family = self.family(module)
        with reporting_to(partial(self.warn, module=module)):
            with blame(self._quantization_path, module):
                config = family.module_config(self._prepared, module, kind)
                if config is None:
                    raise ValueError("the config leaves this module unquantized, but it has no float weight")
                if key := self._skip_lists.get(module):
                    warn(f"the config's {key} lists this module, but it is stored quantized; it is read as stored")
                refuse_unapplied_keys(config, family.APPLIED_KEYS)
                schema = family.from_config(config)
                inputs = family.input_schema(config)
            with blame(files, module):
                tracked = StoredTensors(stored)
                weight = inputs.apply(schema.convert(tracked), tracked)
                if "bias" in stored:
                    weight.tensors["bias"] = take(tracked, "bias", WIDE_FLOATS, [weight.shape_n])
                quant, tensors = normalize(weight.tensors, weight.config, weight.shape_n, weight.shape_k)
                unread = tracked.unread - {*schema.UNUSED_LEAVES, *rounding_leaves(module, config, inputs, stored)}
                if kind == "Linear":  # an embedding may have a norm of its own
                    unread.update(self._nested_tensors.get(module, ()))
                refuse_tensors([name for name in unread if not is_unused(f"{module}.{name}")])
        return replace(weight, config=quant, tensors=tensors, dtype=self.dtype)


def stated_quantization(*configs: Json) -> dict[str, Any]:
    """The quantization config of the first of a model's configs that has one. It is empty if none has."""
    found = (option(config, QUANTIZATION_KEYS, dict, {}) for config in configs)
    return without_nulls(next(filter(None, found), {}))


def rounding_leaves(module: str, config: Json, inputs: InputSchema, stored: Tensors) -> list[str]:
    """The stored tensors that only say how to round a module's input or output."""
    leaves = inputs.unused_leaves(stored)
    if config.get("output_activations"):
        if not is_unused(f"{module}.output_scale"):  # the outputs of k_proj and v_proj are the KV cache
            warn("the config asks to round this module's outputs; they keep 16 bits")
        leaves += OUTPUT_LEAVES
    return leaves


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
