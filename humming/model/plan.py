"""Which of a model's layers run on Humming, and how each is made from the files."""

import re
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from humming import linear
from humming.checkpoint import Checkpoint, QuantizedExperts
from humming.checkpoint.base import blame, choice
from humming.checkpoint.experts import read_projections
from humming.dtypes import ACTIVATION_DTYPES, default_dtype
from humming.model.architecture import check_buffers
from humming.model.audit import audit, check_values
from humming.model.experts import (
    find_activation,
    float_projections,
    is_experts,
    projection_names,
    round_experts,
    wrap_experts,
)
from humming.model.formats import Rules, assign_formats, find_layers
from humming.model.layers import ROUTER, ScaledActivation, as_rows, replace_linear, round_linear
from humming.model.names import owner
from humming.model.sources import Source, Sources
from humming.moe import MoE, MoEConfig


class Plan:
    """Making one checks the files' headers against a model on the meta device. No weight is read until it is needed.

    Attributes:
        layers: the float modules that quantized layers will replace.
        formats: for those that are rounded here. The others are stored quantized.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        conversions: Sequence[Any],
        dtype: torch.dtype,
        rules: Rules,
        activation: Any = "auto",
        is_saved_class: bool = True,
    ) -> None:
        check_request(checkpoint, rules, activation)
        check_buffers(checkpoint, model)
        self.checkpoint, self.model, self.dtype, self.activation = checkpoint, model, dtype, activation
        self._float32 = [re.compile(pattern.replace("*", ".*")) for pattern in model._get_dtype_plan(dtype)]
        self._scale_activations()
        self.sources = sources = Sources(checkpoint, model, conversions)
        audit(sources, is_saved_class)

        stored = {name: module for name, module in find_layers(model).items() if self._is_stored(name, module)}
        tied_heads = {name for name in stored if self._is_tied_to_embedding(f"{name}.weight")}
        float32 = {name for name in stored if self._is_float32(f"{name}.weight")}
        self.formats = assign_formats({} if checkpoint.quantization else rules, stored, tied_heads, float32)
        self.layers = {name: module for name, module in stored.items() if name in self.formats or self._is_coded(name)}
        self._activations = {}
        for name, module in self.layers.items():
            if is_experts(module):
                with blame(checkpoint.config_path, name):
                    self._activations[name] = find_activation(module, checkpoint.text_config)
        self._warn_of_decoding()

    def _scale_activations(self) -> None:
        for module, leaves in self.checkpoint.files.leaves.items() if self.checkpoint.quantization else ():
            if leaves == ["scales"] and len(shape := self.checkpoint.files.shape(f"{module}.scales")) == 1:
                prefix = self.model.base_model_prefix
                modules = dict(self.model.named_modules())
                names = (module, f"{prefix}.{module}", module.removeprefix(f"{prefix}."))
                if name := next((name for name in names if name in modules), None):
                    widths = {getattr(each, "in_features", None) for each in modules[owner(name)].children()}
                    if shape[0] in widths and re.search("act|gelu|relu|silu", name.rpartition(".")[2]):
                        self.model.set_submodule(name, ScaledActivation(modules[name], shape[0], self.dtype))

    def _is_stored(self, name: str, module: nn.Module) -> bool:
        """A new head is not."""
        leaves = (leaf for leaf, _ in module.named_parameters(recurse=False))
        return name in self.sources.quantized_experts or all(f"{name}.{leaf}" in self.sources.of for leaf in leaves)

    def _is_coded(self, name: str) -> bool:
        source = self.sources.of.get(f"{name}.weight")
        return name in self.sources.quantized_experts or (source is not None and self.sources.is_coded(source))

    def _is_tied_to_embedding(self, name: str) -> bool:
        partners = (self.model.get_submodule(owner(each)) for each in self.sources.tied.get(name, ()))
        return any(isinstance(module, nn.Embedding) for module in partners)

    def _is_float32(self, name: str) -> bool:
        return any(pattern.search(name) for pattern in self._float32)

    def _warn_of_decoding(self) -> None:
        for name, source in self.sources.of.items():
            if owner(name) not in self.layers and self.sources.is_coded(source):
                module = self.model.get_submodule(owner(name))
                if not isinstance(module, nn.Embedding) and not ROUTER.search(name):
                    cause = "is not stored as one quantized layer" if is_experts(module) else "is no plain linear layer"
                    text = f"{type(module).__name__} {cause}, so its weights are decoded to 16 bits"
                    self.checkpoint.warn(text, owner(name))
        if self.checkpoint.quantization and not (self.sources.coded or self.sources.quantized_experts):
            self.checkpoint.warn("it has a quantization config, but none of the model's tensors is quantized")

    def dry_run(self, device: torch.device) -> None:
        """Reads everything, one tensor or layer at a time, and keeps nothing. It raises what loading would."""
        for name in self.sources.shapes:
            if owner(name) not in self.layers:
                self.read_plain(name, torch.device("cpu"))
        for name in self.layers:
            self.build(name, device)

    # ---- What is left to transformers ----

    def own_sources(self) -> dict[Source, list[str]]:
        """The sources that transformers cannot read, each with the plain tensors that are made from it all the same."""
        sources, ties = self.sources, self.model.all_tied_weights_keys
        own: dict[Source, list[str]] = {
            source: []
            for name, source in sources.of.items()
            if owner(name) in self.layers or source.stacked or sources.is_coded(source)
        }
        for name, source in sources.of.items():
            will_be_tied = (
                name in ties and sources.of.get(ties[name]) is source and owner(ties[name]) not in self.layers
            )
            if source in own and owner(name) not in self.layers and not will_be_tied:
                own[source].append(name)
        return own

    def read_plain(self, name: str, device: torch.device) -> Tensor:
        """One of the model's tensors, in the type that transformers would give it."""
        sources, empty = self.sources, self.sources.state[name]
        source = sources.of[name]
        tensor = sources.read_all(source, device)[sources.origin(name)]
        if tensor.shape != empty.shape:  # only codes have a shape that the header does not give
            with blame(sources.describe(source), owner(name)):
                raise ValueError(f"its shape is {list(tensor.shape)}; config.json implies {list(empty.shape)}")
        tensor = tensor.to(torch.float32 if empty.is_floating_point() and self._is_float32(name) else empty.dtype)
        check_values(sources, name, tensor)
        return tensor

    # ---- Quantized layers ----

    def packed_bytes(self, name: str) -> float:
        """An estimate for sizing a device map, from the stored bytes or from the format."""
        if formats := self.formats.get(name):
            bits = max(each.weight.num_bits + 32 / (each.group_size or 128) for each in formats)
            return sum(each.numel() for each in self._tensors_of(name).values()) * bits / 8
        sources, files = self.sources, self.checkpoint.files
        if name in sources.quantized_experts:
            modules = sources.experts[name].modules()
            keys = [f"{each}.{leaf}" for each in modules for leaf in files.leaves.get(each, ())]
            shares = 1
        else:
            keys = sources.stored_keys(source := sources.of[f"{name}.weight"])
            shares = len(source.targets)
        return sum(torch.Size(files.shape(key)).numel() * files.dtype(key).itemsize for key in keys) / shares

    def _tensors_of(self, name: str) -> dict[str, Tensor]:
        leaves = ("weight", *projection_names(self.layers[name]))
        return {leaf: self.sources.state[f"{name}.{leaf}"] for leaf in leaves if f"{name}.{leaf}" in self.sources.state}

    def build(self, name: str, device: torch.device) -> nn.Module:
        """Only this layer's stored tensors are in memory meanwhile."""
        module: Any = self.layers[name]
        dtype = self.dtype if self.dtype in ACTIVATION_DTYPES else default_dtype(device, self._saved_layer_dtype)

        def read(leaf: str) -> Tensor:
            return self.read_plain(f"{name}.{leaf}", device)

        if name in self.sources.quantized_experts:
            return wrap_experts(module, self._read_experts(name, dtype, device))
        if name in self._activations:
            with blame(self.checkpoint.folder, name):
                return round_experts(module, read, self.formats[name], self._activations[name], dtype)
        bias = None if module.bias is None else read("bias")
        if name not in self.formats:
            return self._read_linear(name, bias, dtype, device)
        with blame(self.checkpoint.folder, name):
            return round_linear(module, read("weight"), bias, self.formats[name][0], dtype)

    @cached_property
    def _saved_layer_dtype(self) -> torch.dtype | None:
        """The 16-bit type of a float32 model's layers. In the other one, their scales and biases would be rounded."""
        config, files = self.checkpoint.quantization, self.checkpoint.files
        if "layer_dtype" in config:
            with blame(self.checkpoint.config_path):
                return getattr(torch, choice(config, "layer_dtype", ("float16", "bfloat16")))
        # Older folders have no such key, but these tensors have the layers' type unless the format names another.
        keys = [key for leaf in (".zero_point", ".weight_scale") for key in files.paths if key.endswith(leaf)]
        return next((dtype for dtype in map(files.dtype, keys) if dtype in ACTIVATION_DTYPES), None)

    def _read_linear(self, name: str, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> nn.Module:
        module: Any = self.layers[name]
        source = self.sources.of[f"{name}.weight"]
        weight = self.sources.read_quantized(f"{name}.weight")
        stored = owner(next(iter(source.keys)))
        if "bias" in weight.tensors and weight.tensors["bias"].any():  # GPTQ's writers add biases of zero
            self.checkpoint.warn("config.json gives this layer no bias, but one is stored; it is used", stored)
        with blame(self.sources.describe(source), stored):
            weight.check_against(as_rows(module, module.weight).shape, has_bias=False)
            tensors = {"bias": bias, **weight.tensors}
            layer = linear.Linear.from_quantized(tensors, weight.config, weight.shape_k, dtype, device, self.activation)
        return replace_linear(module, layer)

    def _read_experts(self, name: str, dtype: torch.dtype, device: torch.device) -> MoE:
        module, where, activation = self.layers[name], self.sources.experts[name], self._activations[name]
        expected = float_projections(module, partial(getattr, module))
        stored = QuantizedExperts(*read_projections(self.checkpoint, where, len(expected[0][0])), activation)
        with blame(self.checkpoint.files.describe(*where.modules()), where.prefix):
            for weight, (empty, bias) in zip((stored.w13, stored.w2), expected, strict=True):
                weight.check_against(empty.shape, bias is not None)
                if bias is None and "bias" in weight.tensors and weight.tensors["bias"].any():
                    self.checkpoint.warn("config.json gives these experts no bias, but one is stored; it is used", name)
            config = MoEConfig(stored.w13.config, stored.w2.config, activation)
            return MoE.from_quantized(stored.tensors, config, dtype=dtype, device=device, activation=self.activation)


def check_request(checkpoint: Checkpoint, rules: Rules, activation: Any) -> None:
    if checkpoint.quantization:
        checkpoint.family()  # refuses an unsupported method before any work
        if any(rules.values()):
            raise ValueError(f"{checkpoint.folder} is already quantized, so quantize must be None")
    elif activation != "auto":
        raise ValueError(
            f"activation is {activation!r}, but {checkpoint.folder} is not quantized; name activations in the format, "
            "as in quantize='int4-g128-aint8'"
        )
