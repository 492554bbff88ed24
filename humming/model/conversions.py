"""Tells transformers' loader which stored tensors are ours, in terms of its own renamings and converters."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming

from humming.model.plan import Plan

SKIPPED = "humming_skipped"  # the name to which our tensors are renamed, and which the model is told to ignore
COMPUTED = ":humming_computed"  # ends the name of a stored tensor that stands for a call of ours


class Renaming(WeightRenaming):
    """Looks our tensors up in a table, and leaves the others to the model's renamings."""

    def __init__(self, table: dict[str, str], others: Sequence[Any]) -> None:
        super().__init__(SKIPPED, SKIPPED)
        self.table, self.others = table, others

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        if source_key in self.table:
            return self.table[source_key], None
        for renaming in self.others:
            source_key = renaming.rename_source_key(source_key)[0]
        return source_key, None


class Computation(WeightConverter):
    """Makes plain tensors that transformers cannot read. It then places and ties them like any others."""

    def __init__(self, compute: Callable[[str], dict[str, Tensor]]) -> None:
        super().__init__(COMPUTED, COMPUTED, [compute])  # type: ignore[list-item]

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return source_key.removesuffix(COMPUTED), COMPUTED if source_key.endswith(COMPUTED) else None

    def convert(self, layer_name: str, *_: Any, **__: Any) -> dict[str, Tensor]:
        """The base class would turn an error into a line of its report."""
        return self.operations[0](layer_name)  # type: ignore[operator]


def make_conversions(plan: Plan, device_of: Callable[[str], Any]) -> list[Any]:
    sources = plan.sources
    table = dict.fromkeys(sources.expert_keys, SKIPPED)
    computed = {}
    for source, names in plan.own_sources().items():
        keys = sources.stored_keys(source)
        table |= dict.fromkeys(keys, SKIPPED)
        if names:  # transformers would load a stored tensor that has one of the model's names, whatever its new name
            table[max(keys, key=lambda key: key in sources.state)] = names[0] + COMPUTED
            computed[names[0]] = names

    def compute(first: str) -> dict[str, Tensor]:
        return {name: plan.read_plain(name, device_of(name)) for name in computed[first]}

    return [Renaming(table, sources.renamings), Computation(compute), *sources.converters]
