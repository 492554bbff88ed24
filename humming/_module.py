"""What the modules that own packed tensors share. Whatever leaves the process holds standard tensors."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from humming import dtypes, standard
from humming._functional import block_scaled, packing
from humming.config import LayerConfig, QuantConfig
from humming.standard import Tensors

TAKEN = "<taken>"  # in a state dict, in place of the tensors of a module that its parent has loaded
_PEFT_PREFIX = "base_model.model."

AnyLayer = TypeVar("AnyLayer")


def named_dtype(activation: object, dtype: torch.dtype | None) -> torch.dtype | None:
    """The layer's 16-bit type, which `activation` may name too."""
    named = dtypes.activation_dtype(activation)
    if named and dtype not in (None, named):
        raise ValueError(
            f"activation={activation!r} with dtype={dtype} is not supported: 16-bit activations have the layer's "
            "type. The nearest supported is activation=None."
        )
    return named or dtype


def stored_dtype(device: torch.device, *weights: Mapping[str, Any]) -> torch.dtype:
    """The 16-bit type for a layer that is given only the standard tensors of its `weights`."""
    hints = (tensors.get(name) for name in ("bias", "zero_point", "weight_scale") for tensors in weights)
    return dtypes.default_dtype(device, *(getattr(hint, "dtype", None) for hint in hints))


def static_tensors(input_scale: Tensor | float | None, input_zero_point: Tensor | int | None) -> Tensors:
    """The standard tensors of static activations, from the arguments of a `from_float`."""
    tensors = {}
    if input_scale is not None:
        tensors["input_scale"] = torch.as_tensor(input_scale, dtype=torch.float32)
    if input_zero_point is not None:
        tensors["input_zero_point"] = torch.as_tensor(input_zero_point)
    return tensors


def from_stored(
    from_quantized: Callable[..., AnyLayer],
    stored: Any,
    path: str | os.PathLike[str],
    prefix: str,
    dtype: torch.dtype | None,
    device: torch.device | str | int | None,
    activation: object,
) -> AnyLayer:
    """The end of each `from_checkpoint`. The layer's type defaults to that of `stored`, one of its weights."""
    device = torch.get_default_device() if device is None else torch.device(device)
    dtype = dtype or dtypes.default_dtype(device, stored.dtype, stored.tensors["weight_scale"].dtype)
    with naming_checkpoint(path, prefix):
        return from_quantized(dtype=dtype, device=device, activation=activation)


@contextmanager
def naming_checkpoint(path: str | os.PathLike[str], prefix: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}, module {prefix}: {error}") from error


def invariant_plan(batch_invariant: bool, *configs: QuantConfig) -> int:
    """What the `batch_invariant` switch of a layer with these formats adds to its plan's code."""
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant must be True or False, got {batch_invariant!r}")
    if not batch_invariant:
        return 0
    for config in configs:
        if config.activation_scale_type == "tensor":
            raise ValueError(
                f"batch_invariant=True with {config} is not supported: its activation scale depends on the whole "
                "batch. The nearest supported is activation_scale_type='token'."
            )
    from humming.planner import Plan  # a call that forces nothing needs no planner module

    return Plan(batch_invariant=True).code


def fast_plan(fast_accumulation: bool, layer_config: LayerConfig) -> int:
    """What the `fast_accumulation` switch of a layer in this format adds to its plan's code."""
    if not isinstance(fast_accumulation, bool):
        raise TypeError(f"fast_accumulation must be True or False, got {fast_accumulation!r}")
    if not fast_accumulation:
        return 0
    from humming.planner import Plan, _planner

    if not _planner.has_fast_codec(layer_config.format_code):
        raise ValueError(
            f"fast_accumulation=True with {layer_config.quant} is not supported. It needs float8e4m3 activations "
            "without group scales. The weights must be float8e4m3 without group scales, int4 whose groups are a "
            "multiple of 32 and whose zero points are integers, or MXFP4 whose scales can be folded."
        )
    return Plan(fast_accumulation=True).code


class PlanSwitches:
    """The settings that `Linear` and `MLP` pass to the planner. A subclass names its products."""

    plan: int
    _invariant_plan: int
    _fast_plan = 0  # An older pickle of a layer lacks it.

    @property
    def _products(self) -> tuple[LayerConfig, ...]:
        raise NotImplementedError

    @property
    def batch_invariant(self) -> bool:
        """If set, a token's output has the same bits alone and at any place in any batch."""
        return bool(self._invariant_plan)

    @batch_invariant.setter
    def batch_invariant(self, value: bool) -> None:
        self._set_switches(invariant_plan(value, *(product.quant for product in self._products)), self._fast_plan)

    @property
    def fast_accumulation(self) -> bool:
        """If set, Hopper multiplies large batches of FP8 activations faster and less exactly."""
        return bool(self._fast_plan)

    @fast_accumulation.setter
    def fast_accumulation(self, value: bool) -> None:
        plan = 0
        for product in self._products:
            plan |= fast_plan(value, product)
        self._set_switches(self._invariant_plan, plan)

    def _set_switches(self, invariant: int, fast: int) -> None:
        if invariant and fast:
            raise ValueError(
                "batch_invariant and fast_accumulation cannot both be set: only large batches are accumulated fast"
            )
        self._invariant_plan = invariant
        self._fast_plan = fast

    def _switches_repr(self) -> str:
        text = ", batch_invariant=True" * self.batch_invariant + ", fast_accumulation=True" * self.fast_accumulation
        return text + f", plan={self.plan}" * bool(self.plan)


class Layer(nn.Module):
    """A module whose `load_state_dict` changes nothing if it raises."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if strict and isinstance(state_dict, Mapping):
            self._check_keys(state_dict)  # torch would do that only after loading the other keys
        return super().load_state_dict(state_dict, strict, assign)

    def _check_keys(self, given: Collection[str]) -> None:
        required: list[str] = []
        optional: set[str] = set()
        for name, module in self.named_modules():
            prefix = f"{name}." if name else ""
            required += [prefix + key for key, _ in module.named_parameters(recurse=False)]
            optional.update(prefix + key for key, _ in module.named_buffers(recurse=False))
            if isinstance(module, PackedModule):
                keys = [prefix + key for key in standard.KEYS if key not in module._parameters]
                optional.update(keys)  # packing says which of them a format needs
                if not any(key in given for key in keys):
                    required += [prefix + key for key in module._unpack()]
        problems = {
            "Missing": [key for key in required if key not in given],
            "Unexpected": [key for key in given if key not in optional and key not in required],
        }
        if lines := [f"{kind} key(s) in state_dict: {_quoted(keys)}." for kind, keys in problems.items() if keys]:
            raise RuntimeError("\n\t".join([f"Error(s) in loading state_dict for {type(self).__name__}:", *lines]))


def _quoted(keys: list[str]) -> str:
    return ", ".join(f'"{key}"' for key in keys)


class PackedModule(Layer):
    """Keeps packed tensors as buffers, and moves, casts, saves and loads them. A subclass says how to pack."""

    _PACKED: tuple[str, ...] = ("weight", "weight_scale", *standard.INPUT_KEYS)
    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    input_zero_point: Tensor | None

    def __init__(self, layer_config: LayerConfig, packed: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.layer_config = layer_config
        self.may_fall_back = False
        for name in self._PACKED:
            self.register_buffer(name, packed.get(name), persistent=False)

    @property
    def config(self) -> QuantConfig:
        return self.layer_config.quant

    @property
    def dtype(self) -> torch.dtype:
        return self.layer_config.dtype

    def _packed(self, name: str) -> Tensor:
        """Inside a model, the attribute `weight` stands for the float weight, so methods ask for the buffer here."""
        return cast(Tensor, self._buffers[name])

    def _unpack(self) -> Tensors:
        raise NotImplementedError

    def _pack(
        self, tensors: Mapping[str, Any], config: QuantConfig, dtype: torch.dtype, device: torch.device
    ) -> tuple[LayerConfig, Tensors]:
        raise NotImplementedError

    def _repack(
        self, tensors: Mapping[str, Tensor | None], dtype: torch.dtype, device: torch.device, runs_on: torch.device
    ) -> tuple[LayerConfig, Tensors]:
        falls_back = self.may_fall_back and not self.config.fp4_activation  # Every device can run those.
        activation = "auto" if falls_back else "config"
        k = self.layer_config.shape_k
        return self._pack(*packing.select_activation(tensors, self.config, k, runs_on, activation), dtype, device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedModule":
        """Repacks for the other 16-bit type, or to fall back. Casts to any further type keep the layer's own."""
        target = fn(self._packed("weight").new_empty(0, dtype=self.dtype))
        dtype = target.dtype if target.dtype in dtypes.ACTIVATION_DTYPES else self.dtype
        if self._packed("weight").is_meta or not self.may_fall_back:
            packing.check_device(self.config, target.device)
        if self._packed("weight").is_meta:
            self.layer_config = replace(self.layer_config, dtype=dtype)
        elif dtype != self.dtype or not packing.can_run(self.config, target.device):
            tensors = {**self._unpack(), **self._parameters}
            self.layer_config, packed = self._repack(tensors, dtype, self._packed("weight").device, target.device)
            self._buffers.update({name: packed.get(name) for name in self._PACKED})

        def convert(tensor: Tensor) -> Tensor:
            wanted = dtype if tensor.is_floating_point() and tensor is not self.input_scale else tensor.dtype
            result = fn(tensor)
            return result if result.dtype == wanted else tensor.to(result.device, wanted)

        super()._apply(convert, recurse)
        block_scaled.prepare(self.config, self._packed("weight").device)
        packing.wait_for_writes(self._packed("weight"))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # PEFT takes a whole model's state to pick the adapters from it. A GPU may have no room for that second copy.
        device = "cpu" if prefix.startswith(_PEFT_PREFIX) and self._packed("weight").is_cuda else None
        destination.update({prefix + name: tensor.to(device) for name, tensor in self._unpack().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        others = dict(state_dict)
        if others.pop(prefix + TAKEN, None) is None:
            try:
                self._stage_state(others, prefix, local_metadata, missing_keys)()
            except (TypeError, ValueError) as error:
                error_msgs.append(f"While loading {prefix}weight: {error}")
                return
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _stage_state(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], missing_keys: list[str]
    ) -> Callable[[], None]:
        """Takes this module's standard tensors out of `state`, and stages them. Parameters stay there for torch."""
        names = [name for name in standard.KEYS if name not in self._parameters]
        tensors = {name: state.pop(prefix + name) for name in names if prefix + name in state}
        if not tensors:
            missing_keys.extend(prefix + name for name in self._unpack())
            return lambda: None
        if self.layer_config.reordered and "g_idx" not in tensors:
            raise ValueError("the layer has act-order, but these tensors have no g_idx; make one with from_quantized")
        tensors |= {name: state.get(prefix + name) for name, _ in self.named_parameters(recurse=False)}
        return self._stage(tensors, metadata.get("assign_to_params_buffers", False))

    def _stage(self, tensors: dict[str, Any], assign: bool) -> Callable[[], None]:
        """Checks and packs a new weight, and changes nothing. The result puts it in place, and cannot be refused.

        Unless assigning, it is written into the present buffers, so that a captured graph sees it.
        """
        weight = standard.check_tensor("weight", tensors.get("weight"), [torch.int32])
        if not assign and self._packed("weight").is_meta:
            raise ValueError("the layer is on the meta device, so it has no memory to load into; pass assign=True")
        device = weight.device if assign else self._packed("weight").device
        new, packed = self._repack(tensors, self.dtype, device, device)
        if not assign:
            # Packed scales have one type whatever the source's was, except for groups under 8-bit activations.
            keeps_type = new.quant.activation and new.quant.group_size
            same_kernel = replace(new, scale_dtype=(new if keeps_type else self.layer_config).scale_dtype).format_code
            if same_kernel != self.layer_config.format_code or packed["weight"].shape != self._packed("weight").shape:
                raise ValueError(
                    f"these tensors need {new}, but the layer has {self.layer_config}; "
                    "pass assign=True, or make a new layer with from_quantized"
                )
        names = [name for name in self._PACKED if name in packed]
        present = [name for name in self._PACKED if self._buffers[name] is not None]
        loses_bias = "bias" in present and "bias" not in names
        if loses_bias or (not assign and names != present):
            raise ValueError(f"these tensors give {', '.join(names)}, but the layer has {', '.join(present)}")

        def put_in_place() -> None:
            if assign:
                self._buffers.update({name: packed.get(name) for name in self._PACKED})
            else:
                for name in names:
                    self._packed(name).copy_(packed[name])
                packing.wait_for_writes(self._packed("weight"))
            self.layer_config = new

        return put_in_place

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        if self._packed("weight").is_meta:
            return state
        tensors = self._unpack()
        if tensors["weight_scale"].element_size() == 1:  # plain pickle cannot read torch's float8 types back
            tensors["weight_scale"] = tensors["weight_scale"].view(torch.uint8)
        return {**state, "_buffers": {**self._buffers, **dict.fromkeys(self._PACKED)}, "standard_tensors": tensors}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tensors = state.pop("standard_tensors", None)
        super().__setstate__(state)
        if tensors is not None:
            self._stage(tensors, assign=True)()
