"""Which models `Decoder` computes exactly as transformers does. Whatever is not known here is declined."""

import re
from typing import Any

import torch
from torch import nn

from humming.dtypes import ACTIVATION_DTYPES
from humming.model.experts import Experts
from humming.model.layers import Linear
from humming.model.routing import RECORDING_HOOKS

# In the first of these, `layer_types` says which layers have a sliding window. In the others, all or none have one.
WINDOW_BY_LAYER = ("Ministral", "Qwen2", "Qwen2Moe", "Qwen3", "SmolLM3")
FAMILIES = ("Llama", "Mistral", "Mixtral", "Phi3", "Qwen3Moe", *WINDOW_BY_LAYER)

# What may stand at each place: a class, or the end of the name of one of the family's classes.
BLOCK = r"model\.layers\.\d+"
PARTS: dict[str, tuple[type | str, ...]] = {
    "": ("ForCausalLM",),
    "model": ("Model",),
    r"model\.embed_tokens": (nn.Embedding,),
    r"model\.rotary_emb": ("RotaryEmbedding",),
    r"model\.layers": (nn.ModuleList,),
    BLOCK: ("DecoderLayer",),
    rf"{BLOCK}\.self_attn": ("Attention",),
    rf"{BLOCK}\.mlp(\.shared_expert)?": ("MLP", "SparseMoeBlock"),
    rf"{BLOCK}\.mlp\.gate": ("TopKRouter",),
    rf"{BLOCK}\.mlp\.experts": (Experts,),  # transformers' own may wait for the GPU, which a graph cannot
    rf"{BLOCK}\.resid_(attn|mlp)_dropout": (nn.Dropout,),
    rf"model\.norm|{BLOCK}\.(input_layernorm|post_attention_layernorm|self_attn\.[qk]_norm)": ("RMSNorm",),
    rf"lm_head|{BLOCK}\.(self_attn\.(q|k|v|qkv|o)_proj|mlp\.(\w+\.)?\w+_(proj|gate))": (Linear, nn.Linear),
}
# `Decoder` calls these as they are, unless it knows them.
CALLED_PARTS = re.compile(rf"{BLOCK}\.mlp\.((shared_expert\.)?(act_fn|activation_fn)|experts\.moe(\.\w+)?)")
LIBRARIES = ("torch.", "transformers.", "humming.")
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class Unsuited(Exception):
    """Its text says why a model or a call must take transformers' own loop."""


def check_model(model: Any) -> None:
    kind = type(model)
    if family(model) not in FAMILIES or not kind.__module__.startswith("transformers.models."):
        raise Unsuited(f"{kind.__name__} is not a causal model of the families {', '.join(sorted(FAMILIES))}")
    for name, module in model.named_modules():
        check_part(model, name, module)
    if not getattr(model.config, "is_causal", True):
        raise Unsuited("its config has is_causal=False")
    weight = model.model.embed_tokens.weight
    if weight.dtype not in ACTIVATION_DTYPES or weight.device.type not in ("cpu", "cuda"):
        raise Unsuited(f"it has {weight.dtype} on {weight.device}, not a 16-bit type on the CPU or a CUDA GPU")
    places = {(each.dtype, each.device) for each in model.parameters()}
    places |= {(each.dtype, each.weight_scale.device) for each in model.modules() if isinstance(each, Linear)}
    if len(places) > 1:
        raise Unsuited(f"its weights differ: {', '.join(sorted(f'{dtype} on {device}' for dtype, device in places))}")
    if torch.is_autocast_enabled(weight.device.type):
        raise Unsuited("autocast is on")
    sliding_windows(model)


def family(model: Any) -> str:
    return type(model).__name__.removesuffix("ForCausalLM")


def check_part(model: Any, name: str, module: nn.Module) -> None:
    kind = type(module)
    what = name or "the model"
    accepted = next((kinds for pattern, kinds in PARTS.items() if re.fullmatch(pattern, name)), ())
    own_name = kind.__name__.removeprefix(family(model)) if kind.__module__ == type(model).__module__ else None
    if kind not in accepted and own_name not in accepted and not CALLED_PARTS.fullmatch(name):
        raise Unsuited(f"{what} is a {kind.__module__}.{kind.__name__}, which has no fused form there")
    if "forward" in vars(module) or not str(kind.forward.__module__).startswith(LIBRARIES):
        raise Unsuited(f"the forward of {what} has been replaced, as offloading does")
    # transformers leaves hooks behind once it has been asked for hidden states. They only record.
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if any(getattr(hook, "__module__", None) != RECORDING_HOOKS for hook in hooks):
        raise Unsuited(f"{what} has a hook")
    if module.training:
        raise Unsuited(f"{what} is in training mode")


def sliding_windows(model: Any) -> list[int | None]:
    """For each layer, how many tokens a token sees, with itself. None stands for all."""
    config = model.config
    window = getattr(config, "sliding_window", None)
    uniform = ["full_attention" if window is None else "sliding_attention"] * config.num_hidden_layers
    kinds = list(getattr(config, "layer_types", None) or uniform)
    # transformers' cache obeys these keys even in a family whose attention does not.
    if (
        not set(kinds) <= {"full_attention", "sliding_attention"}
        or (family(model) not in WINDOW_BY_LAYER and kinds != uniform)
        or (family(model) == "Llama" and window is not None)
        or getattr(config, "attention_chunk_size", None) is not None
    ):
        raise Unsuited(f"its config asks for a kind of attention that {family(model)} does not have")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def check_positions(model: Any, count: int) -> None:
    """Some rotary embeddings change their frequencies when a text passes the length that they were trained for."""
    rotary = model.model.rotary_emb
    if rotary.rope_type in FIXED_ROPE_TYPES:
        return
    if rotary.rope_type not in ("dynamic", "longrope"):
        raise Unsuited(f"its rope_type is {rotary.rope_type!r}")
    limit = rotary.original_max_seq_len
    if rotary.rope_type == "longrope":
        limit = model.config.rope_parameters["original_max_position_embeddings"]
    if count >= limit:
        raise Unsuited(f"the text may reach {count} tokens, and its {rotary.rope_type} rope changes at {limit}")
