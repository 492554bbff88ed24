"""What a model's tensors are called in its files, so that it is saved under the same names."""

from dataclasses import dataclass

from humming.checkpoint.experts import PROJECTION_NAMES, ExpertModules


def owner(name: str) -> str:
    """The module of a tensor."""
    return name.rpartition(".")[0]


@dataclass(frozen=True)
class StoredNames:
    """`renamed` and `experts` are keyed by the model's names. A quantized module counts as having a `weight`.

    Each entry of `converted` has some of the model's tensors, and the stored ones that transformers made them from.
    """

    renamed: dict[str, str]
    experts: dict[str, ExpertModules]
    converted: tuple[tuple[tuple[str, ...], frozenset[str]], ...] = ()

    def tensor(self, name: str) -> str:
        return self.renamed.get(name, name)

    def module(self, name: str) -> str:
        stored = self.tensor(f"{name}.weight")
        return owner(stored) if stored.endswith(".weight") else name

    def expert_modules(self, name: str, count: int, gated: bool) -> ExpertModules:
        """A module for each projection of each expert: the files' own, or else the ones that vLLM looks for."""
        where = self.experts.get(name, ExpertModules(name))
        if where.count:
            return where
        return ExpertModules(where.prefix, count, PROJECTION_NAMES["block_sparse_moe" in where.prefix][not gated :])
