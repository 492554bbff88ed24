"""What a model's tensors are called in its files. transformers renames some, and fuses the experts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from humming.checkpoint import Checkpoint, CheckpointError
from humming.checkpoint.experts import PROJECTION_NAMES, ExpertModules, find_experts

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def owner(name: str) -> str:
    """The module of a tensor."""
    return name.rpartition(".")[0]


@dataclass(frozen=True)
class StoredNames:
    """Both are keyed by the model's names. A quantized module counts as having a `weight`."""

    renamed: dict[str, str]
    experts: dict[str, ExpertModules]

    @staticmethod
    def find(checkpoint: Checkpoint, model: "PreTrainedModel") -> "StoredNames":
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        state, files = model.state_dict(), checkpoint.files

        def rename(name: str) -> str:
            return name if name in state else rename_source_key(name, renamings, [], model.base_model_prefix, state)[0]

        experts = {owner(rename(f"{prefix}.down_proj")): where for prefix, where in find_experts(checkpoint).items()}
        names = {*files.paths, *(f"{module}.weight" for module in files.leaves)}
        found = {rename(name): name for name in sorted(names)}
        for name in state.keys() & found.keys():
            if rename_source_key(name, [], converters)[1]:  # transposed or permuted, under the same name
                where = files.describe(owner(found[name]))
                raise CheckpointError(f"{where}: {found[name]}: transformers rearranges it, which is not supported")
        return StoredNames({name: found[name] for name in state if name in found and name not in names}, experts)

    def tensor(self, name: str) -> str:
        return self.renamed.get(name, name)

    def module(self, name: str) -> str:
        return owner(self.tensor(f"{name}.weight"))

    def expert_modules(self, name: str, count: int) -> ExpertModules:
        """A module for each projection of each expert: the files' own, or else the ones that vLLM looks for."""
        where = self.experts.get(name, ExpertModules(name))
        if where.count:
            return where
        return ExpertModules(where.prefix, count, PROJECTION_NAMES["block_sparse_moe" in where.prefix])
