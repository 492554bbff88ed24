"""What vLLM does with the tensors that it gets back, and how they are made to survive offloading and reloading.

vLLM keeps its parameter objects. It copies a tensor into the storage of the parameter with that name if it fits, and
keeps all of that storage. A large parameter that gets no tensor takes one of the new names, and a small one is hidden.
"""

import sys
from collections.abc import Iterable, Mapping

from torch import Tensor

from humming.standard import Tensors

# The standard second scale, where `weight_scale_2` is taken by the packed tables of an earlier load.
SECOND_SCALE = "second_scale"
# A direct reload puts a checkpoint's tensor into the same parameter again, which may have taken our name by then.
_OTHER_NAMES = {
    "qweight": "weight",
    "weight_packed": "weight",
    "weight_scale_inv": "weight_scale",
}
# The values of these go into the packed tensors.
_PACKED_AWAY = (
    *("scales", "qzeros", "weight_scale_inv", "weight_zero_point", "weight_global_scale"),
    *("weight_scale", "zero_point", SECOND_SCALE),
)


def find(tensors: Mapping[str, Tensor], name: str) -> Tensor | None:
    if name == "weight_scale_2" and SECOND_SCALE in tensors:
        return tensors[SECOND_SCALE]
    return tensors.get(name, tensors.get(_OTHER_NAMES.get(name, name)))


def keep_for_reloading(standard: Tensors, tensors: Mapping[str, Tensor], names: Iterable[str]) -> Tensors:
    """Adds those of the checkpoint's `names` that a direct reload would not otherwise show us again."""
    if not any(hasattr(tensor, "_ckpt") for tensor in tensors.values()):  # vLLM's record for direct reloading
        return standard
    names = [name for name in names if name in tensors]
    result = {name: tensors[name].detach() for name in names if name in _PACKED_AWAY} | standard
    if "weight_scale_2" in standard and "weight_scale_2" not in names:
        # Under its own name it would shrink the parameter of the tables, which would then move to another address.
        result[SECOND_SCALE] = result.pop("weight_scale_2")
    return result


def as_parameters(packed: Tensors, replaced: Iterable[str]) -> Tensors:
    """The packed tensors under the names that vLLM passes to a call, and placeholders that free the `replaced` ones."""
    result = dict(packed)
    tables = result["weight_scale_2"] = result.pop("weight_scale")
    # Packed weights can outgrow the checkpoint's host memory. vLLM offloads them again only if this mark is cleared.
    result["weight"]._vllm_is_uva_offloaded = False  # type: ignore[attr-defined]
    # The real tensors come last, because vLLM may have registered one parameter under two of the names.
    return {name: _placeholder(tables) for name in replaced if name in _PACKED_AWAY} | result


def _placeholder(like: Tensor) -> Tensor:
    """vLLM copies neither an empty tensor nor one with gaps into the old storage, which is therefore freed.

    Prefetch offloading cannot pin the first kind, and expert load balancing cannot move the second.
    """
    offloading = sys.modules.get("vllm.model_executor.offloader.base")
    if offloading and type(offloading.get_offloader()).__name__ == "PrefetchOffloader":
        return like.new_zeros(3)[::2]
    return like.new_empty(0)
