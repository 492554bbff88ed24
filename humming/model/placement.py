"""Where a quantized layer runs, and where its weights wait between calls.

accelerate offloads parameters by their names in `state_dict()`, where ours are not packed. So it places an empty
placeholder, and the layer that replaces the placeholder moves its own weights.
"""

import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from humming._functional.packing import wait_for_writes
from humming._module import PackedModule
from humming.model.layers import Replacement

PLACEHOLDER = "packed_placeholder"
LARGE_TENSORS = ("weight", "weight_scale")


def leave_placeholder(module: Any) -> None:
    """Hides a float module's parameters from transformers. Their shapes stay, for code that initializes weights."""
    for leaf, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, leaf)
        setattr(module, leaf, parameter.data)
    module.register_parameter(PLACEHOLDER, nn.Parameter(torch.empty(1, dtype=torch.uint8, device="meta"), False))
    module._is_hf_initialized = True


def device_hook(module: nn.Module) -> Any:
    """The hook with which accelerate gives a module its device, or None."""
    hook = getattr(module, "_hf_hook", None)
    return next(reversed(getattr(hook, "hooks", [hook])))


def is_offloaded(layer: nn.Module) -> bool:
    """Whether a quantized layer's weights are copied to a GPU for each call."""
    owners = (getattr(hook, "__self__", None) for hook in layer._forward_pre_hooks.values())
    return any(isinstance(owner, Placement) and owner.offloaded for owner in owners)


@dataclass
class Placement:
    """A layer runs on `device`. If it is `offloaded`, its weights wait on the CPU, or in files in `folder`."""

    device: torch.device
    moves_inputs: bool = False
    offloaded: bool = False
    folder: Path | None = None
    _waiting: list[tuple[PackedModule, str, Tensor]] = field(default_factory=list)

    @staticmethod
    def of(module: nn.Module, name: str, on_disk: bool) -> "Placement":
        """Reads the place that transformers and accelerate have given to a placeholder."""
        if (hook := device_hook(module)) is None:
            return Placement(module.get_parameter(PLACEHOLDER).device)
        folder = hook.weights_map.dataset.save_folder if on_disk else None
        if on_disk and folder is None:
            raise ValueError(f"device_map puts {name} on the disk, so its packed weight needs an offload_folder")
        return Placement(torch.device(hook.execution_device), True, hook.offload, folder and Path(folder))

    def apply(self, layer: nn.Module, name: str) -> None:
        """`layer` is on `device`, so that its activations are ones that can run there."""
        for part_name, part in layer.named_modules(prefix=name) if self.offloaded else ():
            if isinstance(part, PackedModule):
                for leaf in LARGE_TENSORS:
                    tensor = part._packed(leaf).cpu()
                    part._buffers[leaf] = (
                        map_to_file(tensor, self.folder / f"{part_name}.{leaf}") if self.folder else tensor
                    )
        if isinstance(layer, Replacement) and self.offloaded:
            layer.runs_on = self.device
        if self.moves_inputs and self.device.type != "cpu":
            layer.register_forward_pre_hook(self.before_call, with_kwargs=True)
            layer.register_forward_hook(self.after_call, always_call=True)

    @torch.compiler.disable
    def before_call(self, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        for part in layer.modules() if self.offloaded else ():
            if isinstance(part, PackedModule):
                for leaf in LARGE_TENSORS:
                    self._waiting.append((part, leaf, part._packed(leaf)))
                    part._buffers[leaf] = part._packed(leaf).to(self.device)
                wait_for_writes(part._packed("weight"))
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), (args, kwargs))

    @torch.compiler.disable
    def after_call(self, layer: nn.Module, args: Any, output: Any) -> None:
        while self._waiting:
            part, leaf, tensor = self._waiting.pop()
            part._buffers[leaf] = tensor


def map_to_file(tensor: Tensor, path: Path) -> Tensor:
    """A tensor that is mapped from a file, so that the system keeps it in memory only while there is room."""
    if not tensor.numel():
        return tensor
    written = path.with_name(f".{uuid.uuid4().hex}")  # another model may still have the old file mapped
    try:
        tensor.reshape(-1).view(torch.uint8).numpy().tofile(written)
        mapped = torch.from_file(str(written), shared=False, size=tensor.numel(), dtype=tensor.dtype, device="cpu")
        written.replace(f"{path}.packed")
    finally:
        written.unlink(missing_ok=True)
    return mapped.view(tensor.shape)
