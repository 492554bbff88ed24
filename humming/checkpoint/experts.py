"""A layer's experts in a model folder: a module for each projection of each expert, or gpt-oss's one for all."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from humming.activation import Activation
from humming.checkpoint.base import Json, QuantizedWeight, blame, option
from humming.checkpoint.reader import Checkpoint, open_for
from humming.checkpoint.stacks import join, stack
from humming.standard import WIDE_FLOATS

PROJECTION_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))  # each is gate, up, down
FUSED_PROJECTIONS = ("gate_up_proj", "down_proj")
ACTIVATION_KEYS = ("hidden_act", "hidden_activation")
EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
EXPERT_MODULE = re.compile(r"(.+)\.([0-9]{1,9})\.(gate_proj|up_proj|down_proj|w[123])")


@dataclass(frozen=True)
class ExpertModules:
    """Where a layer's experts are stored. `count` is 0 if the module `prefix` itself holds them all."""

    prefix: str
    count: int = 0
    projections: tuple[str, str, str] = PROJECTION_NAMES[0]

    def names(self, projection: str) -> list[str]:
        return [f"{self.prefix}.{expert}.{projection}" for expert in range(self.count)]

    def parts(self, fused: str) -> tuple[str, ...]:
        """The stored projections that make up one of `FUSED_PROJECTIONS`."""
        return self.projections[2:] if fused == "down_proj" else self.projections[:2]

    def modules(self) -> list[str]:
        return [name for projection in self.projections for name in self.names(projection)] or [self.prefix]


@dataclass(frozen=True)
class QuantizedExperts:
    """Standard tensors with a leading dimension of experts. `w13` has all gate rows first."""

    w13: QuantizedWeight
    w2: QuantizedWeight
    activation: Activation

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
        projections = next(names for names in PROJECTION_NAMES if matches[0][3] in names)
        found[prefix] = ExpertModules(prefix, len({match[2] for match in matches}), projections)
    return found


def holds_quantized(checkpoint: Checkpoint, where: ExpertModules) -> bool:
    """The first expert decides. If the others differ, reading them fails."""
    files = checkpoint.files
    if where.count:
        return checkpoint.is_quantized(next((name for name in where.modules() if name in files.leaves), ""))
    return (
        "down_proj" not in files.leaves[where.prefix]
        or files.read(f"{where.prefix}.down_proj").dtype not in WIDE_FLOATS
    )


def expert_activation(config: Json) -> Activation:
    """The function between the projections, from a model's config.json."""
    if option(config, "model_type", str, "").lower() == "gpt_oss":
        limit, alpha = number(config, "swiglu_limit", 7), number(config, "swiglu_alpha", 1.702)
        return Activation("clamped_silu", limit=limit, alpha=alpha, beta=1)
    if config.get("swiglu_limit"):  # architectures differ in what they clamp
        raise ValueError("a swiglu_limit is supported only with the model_type gpt_oss")
    return Activation.parse(option(config, ACTIVATION_KEYS, str, "silu"))


def number(config: Json, key: str, default: float) -> float:
    value = config.get(key)
    return value if type(value) is int else option(config, key, float, default)


def check_complete(checkpoint: Checkpoint, where: ExpertModules, stated: int) -> None:
    """`stated` is the number of experts that the config gives, or 0."""
    files = checkpoint.files.describe(*where.modules()) or checkpoint.folder
    with blame(files, where.prefix):
        if missing := [name for name in where.modules() if name not in checkpoint.files.leaves]:
            raise ValueError(f"the module {missing[0]} is missing")
        if where.count and stated not in (0, where.count):
            raise ValueError(f"it has {where.count} experts; config.json states {stated}")


def read_projections(checkpoint: Checkpoint, where: ExpertModules) -> tuple[QuantizedWeight, QuantizedWeight]:
    """`w13` and `w2`."""
    with blame(checkpoint.config_path, where.prefix):
        stated = option(checkpoint.text_config, EXPERT_COUNT_KEYS, int, 0)
    check_complete(checkpoint, where, stated)
    files = checkpoint.files.describe(*where.modules())

    def read(projection: str) -> QuantizedWeight:
        if where.count:
            stored = checkpoint.files.read_modules(where.names(projection))
            return stack({name: checkpoint.convert(name, tensors) for name, tensors in stored.items()})
        tensors = checkpoint.files.read_modules([where.prefix])[where.prefix]
        experts = checkpoint.family(where.prefix).split_experts(tensors, projection)
        names = replace(where, count=len(experts)).names(projection)
        return stack({name: checkpoint.convert(name, each, files) for name, each in zip(names, experts, strict=True)})

    with blame(files, where.prefix):
        gate, up, w2 = map(read, where.projections)
        w13 = join({where.projections[0]: gate, where.projections[1]: up})
        count, intermediate, hidden = gate.shape
        if w2.shape != [count, hidden, intermediate]:
            raise ValueError(
                f"{where.projections[2]} has shape {w2.shape}, but {where.projections[0]} has {gate.shape}"
            )
        if stated not in (0, count):
            raise ValueError(f"it has {count} experts; config.json states {stated}")
    return w13, w2


def read_experts(path: str | os.PathLike[str], prefix: str) -> QuantizedExperts:
    """The experts `prefix`, such as "model.layers.0.mlp.experts", in the folder `path`."""
    checkpoint, prefix = open_for(path, prefix)
    if prefix not in (found := find_experts(checkpoint)):
        raise checkpoint.unknown_module(prefix, found, "experts")
    with blame(checkpoint.config_path, prefix):
        activation = expert_activation(checkpoint.text_config)
    return QuantizedExperts(*read_projections(checkpoint, found[prefix]), activation)
