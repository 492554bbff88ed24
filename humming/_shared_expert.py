"""Makes more experts of a shared expert, so that it runs in the launches of the routed ones.

An MLP is the sum of its parts along the intermediate size. Each part of the experts' size is therefore one more expert,
which every token chooses. No weight or scale changes its value.
"""

from dataclasses import replace

import torch
from torch import nn

from humming._functional import packing
from humming.config import MAX_EXPERTS
from humming.experts import ExpertsConfig
from humming.mlp import MLP
from humming.moe import MoE, Projection
from humming.standard import INPUT_KEYS, Tensors

MAX_SHARED_SLOTS = 32  # kMaxRouterSlots

Packed = tuple[ExpertsConfig, Tensors]


def stack_shared_expert(moe: MoE, shared: nn.Module) -> tuple[Packed, Packed] | None:
    """`w13` and `w2` with the parts of `shared` after the experts, or None if one product cannot serve both."""
    if not isinstance(shared, MLP) or not _is_alike(moe, shared):
        return None
    tensors = {name: each if name.endswith(INPUT_KEYS) else each[None] for name, each in shared.state_dict().items()}
    whole = MoE.from_quantized(tensors, shared.config, dtype=shared.dtype)
    count = shared.intermediate_size // moe.intermediate_size
    parts = [whole.shard(rank, count) for rank in range(count)]
    w13 = _stacked(moe.w13, [part.w13 for part in parts])
    w2 = _stacked(moe.w2, [part.w2 for part in parts])
    return (w13, w2) if w13 and w2 else None


def _is_alike(moe: MoE, shared: MLP) -> bool:
    count, rest = divmod(shared.intermediate_size, moe.intermediate_size)
    device, config = moe.w2.weight.device, moe.config
    return (
        (shared.config, shared.dtype, shared.hidden_size) == (config, moe.dtype, moe.hidden_size)
        and shared.w2.weight.device == device
        and device.type != "meta"
        and not rest
        and count <= min(MAX_SHARED_SLOTS, MAX_EXPERTS - moe.num_experts)
        and (count == 1 or moe.intermediate_size % (config.w13.group_size_n or 1) == 0)  # no block may be cut
        and (count == 1 or moe.intermediate_size % (config.w2.group_size or 1) == 0)  # and no group
        and "tensor" not in (config.w13.activation_scale_type, config.w2.activation_scale_type)
        and not (shared.plan or shared.fast_accumulation or any(each.requires_grad for each in shared.parameters()))
    )


def _stacked(experts: Projection, parts: list[Projection]) -> Packed | None:
    config, first = experts.layer_config, parts[0]
    if config.expert_repeats:  # The experts have a g_idx, whose groups the parts do not share.
        return None
    if any(part.layer_config.format_code != config.format_code for part in parts):
        return None
    if first.bias is not None and experts.bias is None:
        return None
    packed = {name: tensor for name, tensor in experts._buffers.items() if tensor is not None}
    for name, tensor in packed.items():
        added = [part._buffers[name] for part in parts]
        if name not in INPUT_KEYS:  # only a bias can be missing
            packed[name] = torch.cat(
                [tensor, *(torch.zeros_like(tensor[:1]) if each is None else each for each in added)]
            )
        elif not torch.equal(first._packed(name), tensor):
            return None
    packing.wait_for_writes(packed["weight"])
    return replace(config, num_experts=config.num_experts + len(parts)), packed
