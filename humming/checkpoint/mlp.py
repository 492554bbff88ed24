"""A feed-forward layer in a model folder: its projections, and the function that config.json puts between them."""

import os
import re
import reprlib

import torch

from humming.activation import Activation
from humming.checkpoint import expert_functions
from humming.checkpoint.base import Json, QuantizedWeight, blame, option
from humming.checkpoint.experts import FUSED_PROJECTIONS, PROJECTION_NAMES, QuantizedExperts
from humming.checkpoint.reader import Checkpoint, open_for
from humming.checkpoint.stacks import gather_rows, join, stack, unstack

# These architectures give their dense layers, shared experts and routed experts different functions.
OWN_FUNCTIONS = (*expert_functions.CLAMPED, *expert_functions.CAPPED, *expert_functions.OTHERS)
# Besides those that change the function of experts.
FUNCTION_KEY = re.compile(r".*(swiglu|mlp_multiplier|activation_sparsity).*")
# The config of the language model does not describe these parts of a model.
OTHER_TOWER = re.compile(r"vision|visual|audio|speech|image|projector")


def mlp_activation(config: Json, prefix: str) -> Activation:
    kind = expert_functions.model_type(config)
    if kind.startswith(OWN_FUNCTIONS) or OTHER_TOWER.search(prefix):
        raise ValueError(
            f"the function of this layer of the model_type {kind} is known only to its model; use load_model"
        )
    for key, value in config.items():
        if FUNCTION_KEY.fullmatch(key) and (any(value) if isinstance(value, list) else value):
            raise ValueError(f"a {key} is not supported in an MLP; it is {reprlib.repr(value)}; use load_model")
    if kind == "gemma" and option(config, "hidden_act", str, "gelu") == "gelu":  # its first releases misname it
        return Activation("gelu_tanh")
    return expert_functions.expert_activation(config, prefix)


def find_projections(checkpoint: Checkpoint, prefix: str, gated: bool) -> list[str]:
    """The modules of the layer, with the down projection last."""
    stored = checkpoint.files.leaves
    spellings = [*PROJECTION_NAMES, FUSED_PROJECTIONS] if gated else [names[1:] for names in PROJECTION_NAMES]
    candidates = [[f"{prefix}.{name}" for name in names] for names in spellings]
    modules = max(candidates, key=lambda names: sum(name in stored for name in names) / len(names))
    if not any(name in stored for name in modules):
        last = {names[-1] for names in spellings}
        known = [name.rpartition(".")[0] for name in stored if name.rpartition(".")[2] in last]
        raise checkpoint.unknown_module(prefix, known, "MLP")
    with blame(checkpoint.files.describe(*modules), prefix):
        if missing := [name for name in modules if name not in stored]:
            raise ValueError(f"the module {missing[0]} is missing")
    checkpoint.refuse_others(prefix, modules)
    return modules


def join_gate_and_up(parts: dict[str, QuantizedWeight], gated: bool) -> QuantizedWeight:
    """`w13`, in which no block of scales spans gate and up rows."""
    first, *others = parts.values()
    if others:
        return unstack(join({name: stack({name: part}) for name, part in parts.items()}))[0]
    if gated and first.shape_n // 2 % (first.config.group_size_n or 1):
        with torch.device("cpu"):
            return gather_rows(parts, torch.arange(first.shape_n))
    return first


def read_mlp(path: str | os.PathLike[str], prefix: str) -> QuantizedExperts:
    """The layer `prefix`, such as "model.layers.0.mlp", in the folder `path`. Tensors have no dimension of experts."""
    checkpoint, prefix = open_for(path, prefix)
    with blame(checkpoint.config_path, prefix):
        activation = mlp_activation(checkpoint.text_config, prefix)
    *first, last = find_projections(checkpoint, prefix, activation.gated)
    parts = {name: checkpoint.read_linear(name) for name in first}
    w2 = checkpoint.read_linear(last)
    with blame(checkpoint.files.describe(*first, last), prefix):
        w13 = join_gate_and_up(parts, activation.gated)
        if w13.shape != [w2.shape_k << activation.gated, w2.shape_n]:
            raise ValueError(f"{last} has shape {w2.shape}, but {first[0]} has {parts[first[0]].shape}")
    return QuantizedExperts(w13, w2, activation)
