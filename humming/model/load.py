"""Fills a model that has no weights from its files."""

import re
from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn
from tqdm.auto import tqdm

from humming.checkpoint import Checkpoint, CheckpointError, QuantizedExperts
from humming.checkpoint.base import blame, take
from humming.checkpoint.experts import FUSED_PROJECTIONS, check_complete, holds_quantized, read_projections
from humming.config import QuantConfig
from humming.linear import Linear
from humming.model.experts import Experts, check_experts, float_projections, is_experts
from humming.model.formats import Rules, assign_formats
from humming.model.names import StoredNames, owner
from humming.model.save import save_model
from humming.moe import MoE, MoEConfig
from humming.standard import WIDE_FLOATS, dequantize

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Routers are small, and a small error in one sends a token to another expert.
ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")


def is_linear(name: str, module: nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return isinstance(module, nn.Linear | Conv1D) and not ROUTER.search(name)


def as_rows(module: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """A linear layer's weight as [N, K]. GPT-2's Conv1D holds [K, N]."""
    return weight if isinstance(module, nn.Linear) else weight.t()


def head_name(model: "PreTrainedModel") -> str | None:
    head = model.get_output_embeddings()
    return next((name for name, module in model.named_modules() if module is head), None)


class WeightLoader:
    """At most one layer's stored tensors are in memory at a time."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: "PreTrainedModel",
        device: torch.device,
        dtype: torch.dtype,
        activation: str | None = "auto",
    ) -> None:
        self.checkpoint, self.model, self.device, self.dtype = checkpoint, model, device, dtype
        self.activation = activation
        self.names = StoredNames.find(checkpoint, model)
        self.linears = {name: module for name, module in model.named_modules() if is_linear(name, module)}
        self.experts = {name: module for name, module in model.named_modules() if is_experts(module)}

    def fill(self, rules: Rules) -> None:
        # Each entry is one tensor under all of its names: tied weights have several.
        state, aliases = self.model.state_dict(keep_vars=True), defaultdict(list)
        for name, tensor in state.items():
            aliases[id(tensor)].append(name)
        head = head_name(self.model)
        tied = head is not None and len(aliases[id(state[f"{head}.weight"])]) > 1
        formats = assign_formats(rules, self._quantizable(state), head if tied else None)

        layers: dict[str, nn.Module] = {}
        tensors: dict[str, torch.Tensor] = {}
        total = sum(state[names[0]].numel() for names in aliases.values())
        with tqdm(total=total, desc="Loading", unit=" weights", unit_scale=True, leave=False, disable=None) as progress:
            for names in aliases.values():
                for module in map(owner, names):
                    if module not in layers and self.is_stored_quantized(module):
                        layers[module] = self.read_layer(module)
                    elif module not in layers and any(f"{module}.{leaf}" in formats for leaf in FUSED_PROJECTIONS):
                        layers[module] = self._round_experts(module, formats)
                for name, tensor in self._read_shared([name for name in names if owner(name) not in layers]).items():
                    if name.endswith(".weight") and owner(name) in formats:
                        layers[owner(name)] = self._round_linear(owner(name), tensor, formats[owner(name)])
                    else:
                        tensors[name] = tensor
                progress.update(state[names[0]].numel())

        self._compute_buffers()
        self.model.load_state_dict(tensors, strict=False, assign=True)
        self.install(layers)
        self.model.to(self.device)

    def install(self, layers: dict[str, nn.Module]) -> None:
        for name, layer in layers.items():
            self.model.set_submodule(name, layer)
        if isinstance(self.model.get_output_embeddings(), Linear):
            self.untie_head()
        if layers:
            self.model.save_pretrained = partial(save_model, self.model, self.names)  # type: ignore[method-assign]

    def untie_head(self) -> None:
        """Or else transformers' `tie_weights` would put the embedding in place of a packed head."""
        self.model.config.tie_word_embeddings = self.model.config.get_text_config().tie_word_embeddings = False
        self.model.all_tied_weights_keys = {}

    def _quantizable(self, state: dict[str, torch.Tensor]) -> list[str]:
        """The names that a format can be given to. Experts have two."""
        names = []
        for name in state:
            if owner(name) in self.linears and name.endswith(".weight"):
                names.append(owner(name))
            elif owner(name) in self.experts:
                names += [f"{owner(name)}.{projection}" for projection in FUSED_PROJECTIONS]
        return list(dict.fromkeys(names))

    # ---- Layers that the files hold quantized ----

    def is_stored_quantized(self, module: str) -> bool:
        if not self.checkpoint.quantization:
            return False
        if module in self.experts:
            return module in self.names.experts and holds_quantized(self.checkpoint, self.names.experts[module])
        return module in self.linears and self._holds_codes(self.names.module(module))

    def _holds_codes(self, source: str) -> bool:
        return source in self.checkpoint.files.leaves and self.checkpoint.is_quantized(source)

    def read_layer(self, name: str) -> nn.Module:
        return self._read_experts(name) if name in self.experts else self._read_linear(name)

    def _read_linear(self, name: str) -> Linear:
        module, source = self.linears[name], self.names.module(name)
        with blame(self.checkpoint.files.describe(source), source):
            weight = self.checkpoint.read_linear(source)
            weight.check_against(as_rows(module, module.weight).shape, module.bias is not None)
            return Linear.from_quantized(
                weight.tensors, weight.config, weight.shape_k, self.dtype, self.device, self.activation
            )

    def _read_experts(self, name: str) -> Experts:
        module, where = self.experts[name], self.names.experts[name]
        with blame(self.checkpoint.config_path, name):
            activation = check_experts(module, self.checkpoint.text_config)
        stored = QuantizedExperts(*read_projections(self.checkpoint, where), activation)
        with blame(self.checkpoint.files.describe(*where.modules()), where.prefix):
            expected = float_projections(module, partial(getattr, module))
            for weight, (empty, bias) in zip((stored.w13, stored.w2), expected, strict=True):
                weight.check_against(empty.shape, bias is not None)
            config = MoEConfig(stored.w13.config, stored.w2.config, activation)
            return Experts(
                MoE.from_quantized(
                    stored.tensors, config, dtype=self.dtype, device=self.device, activation=self.activation
                )
            )

    # ---- Layers that are rounded here ----

    def _round_linear(self, name: str, weight: torch.Tensor, config: QuantConfig) -> Linear:
        module = self.linears[name]
        bias = None if module.bias is None else self._read(f"{name}.bias")
        with blame(self.checkpoint.folder, name):
            return Linear.from_float(as_rows(module, weight), config, bias, self.dtype)

    def _round_experts(self, name: str, formats: dict[str, QuantConfig]) -> Experts:
        module = self.experts[name]
        first, second = (formats.get(f"{name}.{projection}") for projection in FUSED_PROJECTIONS)
        if first is None or second is None:
            raise ValueError(
                f"quantize: {name} needs a format for both {' and '.join(FUSED_PROJECTIONS)}, or for neither"
            )
        with blame(self.checkpoint.config_path, name):
            activation = check_experts(module, self.checkpoint.text_config)
        (w13, bias13), (w2, bias2) = float_projections(module, lambda leaf: self._read(f"{name}.{leaf}"))
        with blame(self.checkpoint.folder, name):
            return Experts(
                MoE.from_float(
                    w13, w2, MoEConfig(first, second, activation), w13_bias=bias13, w2_bias=bias2, dtype=self.dtype
                )
            )

    # ---- Plain tensors ----

    def _read_shared(self, names: list[str]) -> dict[str, torch.Tensor]:
        """One tensor for all of `names`, unless the file holds different values for them."""
        present = [name for name in names if self.names.tensor(name) in self.checkpoint.files.paths]
        values = {name: self._read(name) for name in present or names[:1]}
        if not values:
            return {}
        first = next(iter(values.values()))
        own = {name: value for name, value in values.items() if value is not first and not value.equal(first)}
        return dict.fromkeys(names, first) | own

    def _read(self, name: str) -> torch.Tensor:
        """The model's tensor `name`, with the type and shape of its empty stand-in, on the device."""
        module, _, leaf = name.rpartition(".")
        empty, source = getattr(self.model.get_submodule(module), leaf), self.names.tensor(name)
        if module in self.names.experts and self.names.experts[module].count and leaf in FUSED_PROJECTIONS:
            tensor = self._stack_experts(module, leaf, empty)
        elif (
            self.checkpoint.quantization
            and leaf == "weight"
            and ROUTER.search(module)
            and self._holds_codes(owner(source))
        ):
            tensor = self._decode_router(owner(source), empty)
        else:
            tensor = self._take(source, empty).to(self.device, empty.dtype, copy=True)  # the model outlives its files
        return nn.Parameter(tensor, requires_grad=False) if isinstance(empty, nn.Parameter) else tensor

    def _take(self, source: str, empty: torch.Tensor) -> torch.Tensor:
        files = self.checkpoint.files
        if source not in files.paths:
            found = ", ".join(files.leaves.get(owner(source), ["no tensors"]))
            where = files.describe(owner(source)) or self.checkpoint.folder
            raise CheckpointError(f"{where}: the tensor {source} is missing; its module has {found}")
        with blame(files.paths[source]):
            dtypes = WIDE_FLOATS if empty.is_floating_point() else [empty.dtype]
            return take({source: files.read(source)}, source, dtypes, empty.shape)

    def _stack_experts(self, module: str, leaf: str, empty: torch.Tensor) -> torch.Tensor:
        where = self.names.experts[module]
        check_complete(self.checkpoint, where, len(empty))
        projections = where.parts(leaf)
        part = empty[0].chunk(len(projections))[0]
        sources = [f"{name}.weight" for expert in zip(*map(where.names, projections), strict=True) for name in expert]
        return torch.cat([self._take(source, part).to(self.device, empty.dtype) for source in sources]).view(
            empty.shape
        )

    def _decode_router(self, source: str, empty: torch.Tensor) -> torch.Tensor:
        with blame(self.checkpoint.files.describe(source), source):
            weight = self.checkpoint.read_linear(source)
            weight.check_against(empty.shape, has_bias=False)
            return dequantize(weight.tensors, weight.config, weight.shape_n, weight.shape_k).to(
                self.device, empty.dtype
            )

    def _compute_buffers(self) -> None:
        """Compute what no file holds, such as rotary frequencies. Parameters are still empty, so it costs nothing."""
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        self.model.initialize_weights()
