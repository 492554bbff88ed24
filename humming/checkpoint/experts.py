"""A layer's experts in a model folder: a module for each projection of each expert, or one module for all."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from humming.activation import Activation
from humming.checkpoint.base import QuantizedWeight, blame, option
from humming.checkpoint.expert_functions import expert_activation, is_ungated, weighs_input
from humming.checkpoint.files import join_name
from humming.checkpoint.reader import Checkpoint, open_for
from humming.checkpoint.stacks import join, stack
from humming.standard import PLAIN_FLOATS, WIDE_FLOATS

# Each is gate, up, down. Experts without a gate have the last two.
PROJECTION_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("fc1", "fc3", "fc2"))
FUSED_PROJECTIONS = ("gate_up_proj", "down_proj")
EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
CODE_LEAVES = {"B", "qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv"}
EXPERT_MODULE = re.compile(r"(.+)\.([0-9]{1,9})\.(gate_proj|up_proj|down_proj|w[123]|fc[123])")


@dataclass(frozen=True)
class ExpertModules:
    """Where a layer's experts are stored. `count` is 0 if the module `prefix` itself holds them all."""

    prefix: str
    count: int = 0
    projections: tuple[str, ...] = PROJECTION_NAMES[0]

    def names(self, projection: str) -> list[str]:
        return [f"{self.prefix}.{expert}.{projection}" for expert in range(self.count)]

    def parts(self, fused: str) -> tuple[str, ...]:
        """The stored projections that make up "down_proj", or the projection before it."""
        return self.projections[-1:] if fused == "down_proj" else self.projections[:-1]

    def modules(self) -> list[str]:
        return [name for projection in self.projections for name in self.names(projection)] or [self.prefix]


@dataclass(frozen=True)
class QuantizedExperts:
    """Standard tensors with a leading dimension of experts. `w13` has all gate rows first."""

    w13: QuantizedWeight
    w2: QuantizedWeight
    activation: Activation
    weight_on_input: bool = False

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Named as in `MoE.state_dict()`."""
        parts = {"w13": self.w13, "w2": self.w2}
        return {f"{name}.{leaf}": tensor for name, part in parts.items() for leaf, tensor in part.tensors.items()}


def find_experts(checkpoint: Checkpoint) -> dict[str, ExpertModules]:
    """Every layer of experts, by its prefix."""
    numbered: dict[str, list[re.Match[str]]] = defaultdict(list)
    found = {}
    for module, leaves in checkpoint.files.leaves.items():
        if (match := EXPERT_MODULE.fullmatch(module)) and match[1].endswith("experts"):
            numbered[match[1]].append(match)
        elif any(leaf.startswith(FUSED_PROJECTIONS) for leaf in leaves):
            found[module] = ExpertModules(module)
    for prefix, matches in numbered.items():
        projections: tuple[str, ...] = next(names for names in PROJECTION_NAMES if matches[0][3] in names)
        if is_ungated(checkpoint.text_config) and all(match[3] != projections[0] for match in matches):
            projections = projections[1:]
        found[prefix] = ExpertModules(prefix, len({match[2] for match in matches}), projections)
    return found


def holds_codes(checkpoint: Checkpoint, module: str) -> bool:
    """Whether a stored module is a quantized matrix, and not a float one or something else altogether."""
    leaves = checkpoint.files.leaves.get(module, ())
    if "weight" in leaves:
        return checkpoint.files.dtype(join_name(module, "weight")) not in PLAIN_FLOATS
    return not CODE_LEAVES.isdisjoint(leaves)


def holds_quantized(checkpoint: Checkpoint, where: ExpertModules) -> bool:
    """One quantized expert is enough. If the others differ, reading them fails."""
    files = checkpoint.files
    if where.count:
        return any(holds_codes(checkpoint, module) for module in where.modules())
    if "down_proj" in files.leaves[where.prefix]:
        return files.dtype(join_name(where.prefix, "down_proj")) not in WIDE_FLOATS
    return "down_proj_blocks" in files.leaves[where.prefix] or "gate_up_proj_blocks" in files.leaves[where.prefix]


def check_complete(checkpoint: Checkpoint, where: ExpertModules, stated: int) -> None:
    """`stated` is the number of experts that the model has, or 0."""
    files = checkpoint.files.describe(*where.modules()) or checkpoint.folder
    with blame(files, where.prefix):
        if missing := [name for name in where.modules() if name not in checkpoint.files.leaves]:
            raise ValueError(f"the module {missing[0]} is missing")
        if where.count and stated not in (0, where.count):
            raise ValueError(f"it has {where.count} experts; config.json states {stated}")


def read_projections(
    checkpoint: Checkpoint, where: ExpertModules, stated: int | None = None
) -> tuple[QuantizedWeight, QuantizedWeight]:
    """`w13` and `w2`. The number of experts must be `stated`, which defaults to the config's."""
    if stated is None:
        with blame(checkpoint.config_path, where.prefix):
            stated = option(checkpoint.text_config, EXPERT_COUNT_KEYS, int, 0)
    check_complete(checkpoint, where, stated)
    files = checkpoint.files.describe(*where.modules())

    def read(projection: str) -> QuantizedWeight:
        if where.count:
            return stack({name: checkpoint.read_linear(name) for name in where.names(projection)})
        tensors = checkpoint.files.read_modules([where.prefix])[where.prefix]
        experts = checkpoint.family(where.prefix).split_experts(tensors, projection)
        names = replace(where, count=len(experts)).names(projection)
        return stack({name: checkpoint.convert(name, each, files) for name, each in zip(names, experts, strict=True)})

    with blame(files, where.prefix):
        first = {name: read(name) for name in where.projections[:-1]}
        w13 = join(first) if len(first) > 1 else first[where.projections[0]]
        w2 = read(where.projections[-1])
        shape = first[where.projections[0]].shape
        count, intermediate, hidden = shape
        if w2.shape != [count, hidden, intermediate]:
            raise ValueError(f"{where.projections[-1]} has shape {w2.shape}, but {where.projections[0]} has {shape}")
        if not where.count and intermediate % (rows := first[where.projections[0]].config.group_size_n or 1):
            raise ValueError(f"a block of {rows} rows would span gate and up, which have {intermediate} rows each")
        if stated not in (0, count):
            raise ValueError(f"it has {count} experts; config.json states {stated}")
    return w13, w2


def read_experts(path: str | os.PathLike[str], prefix: str) -> QuantizedExperts:
    """The experts `prefix`, such as "model.layers.0.mlp.experts", in the folder `path`."""
    checkpoint, prefix = open_for(path, prefix)
    if prefix not in (found := find_experts(checkpoint)):
        raise checkpoint.unknown_module(prefix, found, "experts")
    where, config = found[prefix], checkpoint.text_config
    with blame(checkpoint.config_path, prefix):
        activation = expert_activation(config, prefix)
    projections = read_projections(checkpoint, where)
    checkpoint.refuse_others(prefix, where.modules())
    return QuantizedExperts(*projections, activation, weighs_input(config))
