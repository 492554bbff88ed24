"""Which stored tensors make each of a model's tensors, by transformers' own rules for renaming and converting."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from humming.checkpoint import Checkpoint, QuantizedWeight
from humming.checkpoint.base import blame
from humming.checkpoint.experts import ExpertModules, check_complete, find_experts, holds_codes, holds_quantized
from humming.checkpoint.files import join_name
from humming.checkpoint.stacks import gather_rows
from humming.hadamard import rotate
from humming.model.experts import is_experts, is_transposed, projection_names
from humming.model.names import StoredNames, owner
from humming.standard import dequantize


@dataclass(eq=False)
class Source:
    """Stored tensors that become one or more of the model's tensors together.

    `keys` has the pattern of `converter` that each stored name matched. A quantized module counts as one `weight`.
    `stacked` is set for float experts that are stored apart, in an architecture whose rules expect them joined.
    """

    name: str
    converter: Any = None
    keys: dict[str, str | None] = field(default_factory=dict)
    targets: list[str] = field(default_factory=list)
    stacked: ExpertModules | None = None


class Sources:
    """Reads only the files' headers until a tensor is asked for.

    Attributes:
        state: the model's tensors, on the meta device.
        of: the source of each of them that has one. A tied tensor shares that of its partner.
        experts: where each module of experts is stored. `quantized_experts` names those that hold codes.
        coded: for the `weight` of each other quantized module, the stored tensors that it is decoded from.
        unused: the stored tensors that make nothing, each with the name that the rules give it.
    """

    def __init__(self, checkpoint: Checkpoint, model: Any, conversions: Sequence[Any]) -> None:
        self.checkpoint, self.model, self.files = checkpoint, model, checkpoint.files
        self.state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self.renamings = [rule for rule in conversions if isinstance(rule, WeightRenaming)]
        self.converters = [rule for rule in conversions if isinstance(rule, WeightConverter)]
        self.of: dict[str, Source] = {}
        self.unused: dict[str, str] = {}
        self._origins: dict[str, str] = {}  # of tied tensors
        # Converters ask for the shapes of parameters, also once those are hidden. float32 keeps row numbers exact.
        self._float_model = copy.copy(model)
        self._float_model.get_parameter = lambda name, state=self.state: state[name].float()
        self._find_experts()
        self._find_coded()
        self._collect()
        self._follow_ties()

    def rename(self, key: str, convert: bool = True) -> tuple[str, str | None]:
        """As transformers does it: a name that the model has stays as it is, unless the rules lead to another."""
        prefix = self.model.base_model_prefix
        converters = self.converters if convert else []
        name, pattern = rename_source_key(key, self.renamings, converters, prefix, self.state)
        return (key, None) if name not in self.state and key in self.state else (name, pattern)

    def _find_experts(self) -> None:
        self.experts: dict[str, ExpertModules] = {}
        self.quantized_experts: set[str] = set()
        modules = {name: module for name, module in self.model.named_modules() if is_experts(module)}
        for prefix, where in find_experts(self.checkpoint).items() if modules else ():
            joined = self.rename(f"{prefix}.down_proj", convert=False)[0]
            apart = self.rename(f"{prefix}.0.{where.projections[-1]}.weight")[0]
            if (name := next((owner(each) for each in (joined, apart) if owner(each) in modules), None)) is None:
                continue
            if owner(apart) == name and where.count > len(next(modules[name].parameters())):
                continue  # the rules share these experts out among several modules
            # One kernel runs all of a layer's experts. So if some are stored as floats, the others are decoded.
            has_floats = any(not self.checkpoint.is_quantized(module) for module in where.modules())
            if self.checkpoint.quantization and holds_quantized(self.checkpoint, where) and not has_floats:
                self.quantized_experts.add(name)
            elif where.count and owner(apart) != name and f"{name}.down_proj" in self.state:
                self._stack_experts(name, modules[name], where)
            self.experts[name] = where

    def _stack_experts(self, name: str, module: Any, where: ExpertModules) -> None:
        check_complete(self.checkpoint, where, len(module.down_proj))
        for leaf in projection_names(module):
            experts = zip(*map(where.names, where.parts(leaf)), strict=True)
            keys = dict.fromkeys(f"{part}.weight" for expert in experts for part in expert)
            self.of[f"{name}.{leaf}"] = Source(f"{name}.{leaf}", None, keys, [f"{name}.{leaf}"], where)

    def _find_coded(self) -> None:
        of_experts = {module for name in self.quantized_experts for module in self.experts[name].modules()}
        self.expert_keys = {f"{module}.{leaf}" for module in of_experts for leaf in self.files.leaves.get(module, ())}
        self.coded: dict[str, list[str]] = {}
        for module, leaves in self.files.leaves.items() if self.checkpoint.quantization else ():
            if module not in of_experts and holds_codes(self.checkpoint, module):
                key = join_name(module, "weight")
                if (empty := self.state.get(self.rename(key)[0])) is not None and empty.is_floating_point():
                    names = (join_name(module, leaf) for leaf in leaves)  # the bias, for one, is the model's own tensor
                    self.coded[key] = [name for name in names if name == key or self.rename(name)[0] not in self.state]

    def _collect(self) -> None:
        taken = self.expert_keys.union(*self.coded.values(), *(source.keys for source in self.of.values()))
        by_pattern = {pattern: converter for converter in self.converters for pattern in converter.source_patterns}
        sources: dict[str, Source] = {}
        for key in sorted(self.files.paths.keys() - taken | self.coded.keys(), key=dot_natural_key):
            name, pattern = self.rename(key)
            source = sources.setdefault(name, Source(name, pattern and by_pattern[pattern]))
            if name not in self.state or name in self.of or (source.keys and not (pattern and source.converter)):
                self.unused |= dict.fromkeys(self.coded.get(key, [key]), name)
            else:
                source.keys[key] = pattern
        self.shapes: dict[str, list[int]] = {}
        for source in (*self.of.values(), *(source for source in sources.values() if source.keys)):
            if source.converter or source.stacked:
                made = self.convert(source, self._empty)
            else:
                (key,) = source.keys
                made = {source.name: self.state[source.name] if key in self.coded else self._empty(key)}
            source.targets = [name for name in made if name in self.state]
            self.unused |= {next(iter(source.keys)): name for name in made if name not in self.state}
            self.of |= dict.fromkeys(source.targets, source)
            self.shapes |= {name: list(made[name].shape) for name in source.targets}

    def _follow_ties(self) -> None:
        ties = self.model.all_tied_weights_keys
        groups = defaultdict(list)
        for name in sorted(self.state, key=lambda name: name in ties):
            groups[id(self.state.get(ties.get(name, name), self.state[name]))].append(name)
        self.tied = {name: names for names in groups.values() if len(names) > 1 for name in names}
        for name, names in self.tied.items():
            origin = next((each for each in names if each in self.shapes), None)
            if name not in self.of and origin:
                self.of[name], self._origins[name] = self.of[origin], origin

    def origin(self, name: str) -> str:
        """The tensor whose values `name` gets. That is itself, unless it is tied and not stored."""
        return self._origins.get(name, name)

    def stored_keys(self, source: Source) -> list[str]:
        return [name for key in source.keys for name in self.coded.get(key, [key])]

    def is_coded(self, source: Source) -> bool:
        return not self.coded.keys().isdisjoint(source.keys)

    def describe(self, source: Source) -> str:
        """The source's files, for messages."""
        return self.files.describe(*map(owner, source.keys))

    def stored_names(self) -> StoredNames:
        sources = dict.fromkeys(self.of.values())
        renamed = {each.name: next(iter(each.keys)) for each in sources if not (each.converter or each.stacked)}
        converted = tuple((tuple(each.targets), frozenset(each.keys)) for each in sources if each.converter)
        return StoredNames({name: key for name, key in renamed.items() if name != key}, self.experts, converted)

    # ---- Values ----

    def convert(self, source: Source, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The model's tensors that `source` makes, if `read` gives its stored ones."""
        if not (source.converter or source.stacked):
            return {source.name: read(next(iter(source.keys)))}
        tensors = {key: read(key) for key in source.keys}
        with blame(self.describe(source), next(iter(source.keys))):
            try:
                if source.stacked:
                    stack = torch.cat(list(tensors.values())).unflatten(0, (source.stacked.count, -1))
                    is_turned = is_transposed(self.model.get_submodule(owner(source.name)))
                    return {source.name: stack.mT.contiguous() if is_turned else stack}
                converter = copy.deepcopy(source.converter)
                for key, pattern in source.keys.items():
                    converter.add_tensor(source.name, key, pattern, tensors.pop(key))
                made = converter.convert(source.name, model=self._float_model, config=self.model.config)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, LookupError) as error:
                raise ValueError(f"transformers cannot make {source.name} from it: {error}") from error
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def _empty(self, key: str) -> Tensor:
        shape = self._read_codes(key).shape if key in self.coded else self.files.shape(key)
        return torch.empty(shape, device="meta")

    def read_all(self, source: Source, device: torch.device) -> dict[str, Tensor]:
        """Codes are decoded, and other tensors keep their stored type."""

        def read(key: str) -> Tensor:
            if key not in self.coded:
                return self.files.read(key).to(device)
            weight = self._read_codes(key)
            decoded = dequantize(weight.tensors, weight.config, weight.shape_n, weight.shape_k).to(device)
            return rotate(decoded, size) if (size := weight.config.hadamard_block_size) else decoded

        return self.convert(source, read)

    def _read_codes(self, key: str) -> QuantizedWeight:
        stored = {name.rpartition(".")[2]: self.files.read(name) for name in self.coded[key]}
        module = self.model.get_submodule(owner(self.rename(key)[0]))
        return self.checkpoint.convert(
            owner(key), stored, kind="Embedding" if isinstance(module, nn.Embedding) else "Linear"
        )

    def read_quantized(self, name: str) -> QuantizedWeight:
        """The codes of a linear layer's weight `name`. A converter may split, join and reorder rows."""
        source = self.of[name]
        with blame(self.describe(source), owner(next(iter(source.keys)))):
            if plain := [key for key in source.keys if key not in self.coded]:
                raise ValueError(f"transformers joins it with the float {plain[0]}; both must be quantized")
            weights = {key: self._read_codes(key) for key in source.keys}
            if not source.converter:
                return next(iter(weights.values()))
            # The converter is shown a matrix of row numbers, and then one of column numbers.
            n, k = next(iter(weights.values())).shape
            starts = {key: index * n for index, key in enumerate(weights)}
            rows, columns = (
                self.convert(source, read)[self.origin(name)]
                for read in (
                    lambda key: torch.arange(starts[key], starts[key] + n, dtype=torch.int32)[:, None].expand(n, k),
                    lambda key: torch.arange(k, dtype=torch.int32).expand(n, k),
                )
            )
            if columns.shape[1:] != (k,) or (columns != torch.arange(k)).any() or (rows != rows[:, :1]).any():
                raise ValueError("transformers rearranges its columns, which is not supported for a quantized weight")
            return gather_rows(weights, rows[:, 0].long())
