"""Plain torch in place of vLLM's own GPU kernels. On a GPU its routing kernels are the real ones, if they load."""

import os
from pathlib import Path

import torch

_libraries = {name: torch.library.Library(name, "FRAGMENT") for name in ("_C", "_moe_C")}


def define(namespace, name, arguments, function, result="()"):
    _libraries[namespace].define(f"{name}({arguments}) -> {result}")
    _libraries[namespace].impl(name, function, "CompositeExplicitAutograd")


def local_experts(ids, expert_map, absent):
    ids = ids.flatten().long()
    local = ids if expert_map is None else expert_map[ids.clamp_min(0)].long()
    return torch.where((ids < 0) | (local < 0), absent, local)


def align(ids, experts, block, sorted_ids, block_experts, used, expert_map, scatter_idx=None):
    owners = local_experts(ids, expert_map, -1)
    at = 0
    sorted_ids.fill_(ids.numel()), block_experts.fill_(-1)
    for expert in range(experts):
        routes = (owners == expert).nonzero().flatten()
        end = at + -(-len(routes) // block) * block
        sorted_ids[at : at + len(routes)], block_experts[at // block : end // block], at = routes, expert, end
    used.fill_(at)
    if scatter_idx is not None:
        scatter_idx[:, 0] = torch.arange(len(owners), device=ids.device).where(owners >= 0, -1)


def prepare_scatter(ids, _, expert_map, experts, local, offsets, places, *scratch):
    owners, order = local_experts(ids, expert_map, local).sort(stable=True)
    offsets.copy_(torch.searchsorted(owners, torch.arange(local + 1, device=ids.device)))
    places.copy_(order.argsort().view_as(places))


def permute(x, ids, _, expert_map, experts, local, top_k, permuted, offsets, places, sources, *scratch):
    prepare_scatter(ids, None, expert_map, experts, local, offsets, places)
    sources.copy_(places.flatten().argsort())
    permuted.view(torch.uint8).copy_(x.view(torch.uint8)[sources // top_k])


def weighted_sum(terms, weights, is_used, out):
    out.copy_((terms.float() * weights[..., None]).where(is_used.view(*weights.shape, 1), 0).sum(1))


def unpermute(rows, weights, places, offsets, top_k, out):
    places = places.view_as(weights)
    weighted_sum(rows.view(-1, out.shape[1])[places], weights, places < offsets[-1], out)


def mul_sum(inputs, topk_weights, outputs, topk_ids, expert_map, num_valid_tokens):
    weighted_sum(inputs, topk_weights, local_experts(topk_ids, expert_map, -1) >= 0, outputs)


def quantize_groups(x, codes, scales, size, least, low, high, *flags):
    groups = x.float().unflatten(-1, (-1, size))
    scales.copy_(groups.abs().amax(-1).clamp_min(least) / high)
    codes.copy_((groups * (1 / scales[..., None])).clamp(low, high).flatten(-2))


def quantize_static(codes, x, scale, *group_shape):
    codes.copy_((x.float() / scale).clamp(-448, 448))


def load_routing_kernels():
    library = Path(os.environ["HUMMING_VLLM"], "vllm", "_moe_C_stable_libtorch.abi3.so")
    if not torch.cuda.is_available() or os.environ.get("HUMMING_VLLM_PLAIN_ROUTING"):
        return False
    try:
        torch.ops.load_library(library)
    except OSError:
        return False
    return True


def tensors(names):
    return ", ".join(name if " " in name else f"Tensor {name}" for name in names.split(","))


HAS_ROUTING_KERNELS = load_routing_kernels()
if not HAS_ROUTING_KERNELS:
    sizes = "Tensor? expert_map,int experts,int local"
    for name, arguments, function in [
        ("moe_align_block_size", "ids,int experts,int block,a,b,c,Tensor? expert_map,Tensor? scatter=None", align),
        ("moe_prepare_scatter", f"ids,routes,{sizes},offsets,places,a,b,c,d", prepare_scatter),
        ("moe_permute_with_scratch", f"x,ids,routes,{sizes},int top_k,out,offsets,places,sources,a,b,c,d", permute),
        ("moe_unpermute", "rows,weights,places,offsets,int top_k,out", unpermute),
    ]:
        define("_moe_C", name, tensors(arguments), function)
    define("_moe_C", "moe_permute_unpermute_supported", "", lambda: True, "bool")
    define("_moe_C", "moe_permute_sort_workspace_size", "int rows, int experts", lambda rows, experts: 1, "int")

flags = "float least,float low,float high,bool a,bool b,bool c"
define("_C", "per_token_group_fp8_quant", tensors(f"x,codes,scales,int size,{flags}"), quantize_groups)
define("_C", "static_scaled_fp8_quant", tensors("codes,x,scale,int[]? group_shape=None"), quantize_static)
define("_C", "cutlass_scaled_mm_supports_fp4", "int capability", lambda capability: False, "bool")
define("_C", "cutlass_scaled_mm_supports_fp8", "int capability", lambda capability: True, "bool")
