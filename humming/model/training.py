"""PEFT passes over what is no parameter, so it leaves out quantized weights without a word. This says so."""

import warnings
from typing import Any

from humming.model.experts import Experts, projection_names
from humming.model.layers import Replacement


def train(model: Any, mode: bool = True) -> Any:
    """The `train` of a model with quantized layers. No earlier call of ours sees what PEFT has done to it."""
    if mode and (configs := getattr(model, "peft_config", None)):
        check_adapters(model, list(configs.values()))
    return type(model).train(model, mode)


def check_adapters(model: Any, configs: list[Any]) -> None:
    targets = {f".{target}" for config in configs for target in getattr(config, "target_parameters", None) or ()}
    if not targets and not any(getattr(config, "modules_to_save", None) for config in configs):
        return  # `Trainer` comes here for every step
    skipped = []
    for name, layer in model.named_modules():
        if isinstance(layer, Replacement | Experts) and ".modules_to_save." in name:
            raise ValueError(
                f"modules_to_save has {name.partition('.modules_to_save.')[0]}, but its weight is quantized and "
                "cannot be trained; give it the format None, or put it in target_modules"
            )
        if isinstance(layer, Experts):
            leaves = projection_names(vars(layer).get("replaced", layer))
            skipped += [f"{name}.{leaf}" for leaf in leaves if f".{name}.{leaf}".endswith(tuple(targets))]
    if skipped:
        warnings.warn(
            f"quantized experts take no adapters, so PEFT has left out {skipped[0]} and {len(skipped) - 1} more; "
            "gradients pass through them to the other layers' adapters",
            stacklevel=1,
        )
