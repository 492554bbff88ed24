"""Tiny random models of transformers, and transformers' own layers as the reference for their logits."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file

import humming
from tests.support import writers

transformers = pytest.importorskip("transformers")

VOCABULARY = 96
TINY = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY |= {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 64}
GATED = {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32}
# Every token takes every expert, so that rounding cannot change a choice. gpt-oss's limit is low enough to bite.
ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 4}
MOE_KINDS = {
    "qwen3_moe": ROUTED | {"moe_intermediate_size": 32},
    "mixtral": ROUTED,
    "gpt_oss": ROUTED | {"swiglu_limit": 0.5, "swiglu_alpha": 1.25},
    "granitemoe": ROUTED | {"tie_word_embeddings": True},
}
TOKENS = torch.randint(VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(0))


def save_tiny(folder, kind="llama", shard="1GB", **options):
    torch.manual_seed(0)
    sizes = TINY | ({} if kind == "gpt2" else GATED) | MOE_KINDS.get(kind, {})
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for parameter in model.parameters():  # biases start at 0 and norms at 1, which would hide their loss
        parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder, max_shard_size=shard)
    return folder


def edit_config(folder, **changes):
    writers.write_json(folder / "config.json", json.loads((folder / "config.json").read_bytes()) | changes)


def quantized_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, humming.Linear)}


def expert_layers(model):
    return {name.removesuffix(".moe"): each for name, each in model.named_modules() if isinstance(each, humming.MoE)}


def float_twin(folder, weights, dtype, device):
    """transformers' own model of `folder` in float32, holding `weights`; and a copy with 16-bit parameters."""
    exact = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    exact.requires_grad_(False).to(device)
    for module in exact.modules():
        if type(module).__name__ == "GptOssExperts":  # older releases of transformers ignore these two settings
            module.limit, module.alpha = exact.config.swiglu_limit, exact.config.swiglu_alpha
    for name, weight in weights.items():
        if weight.dim() == 3:
            exact.get_parameter(name).copy_(weight)
            continue
        module = exact.get_submodule(name)
        weight = (weight if isinstance(module, torch.nn.Linear) else weight.t()).to(module.weight)
        module.weight = torch.nn.Parameter(weight, requires_grad=False)  # a new one, as a head's may be the embedding
    plain = copy.deepcopy(exact)
    for parameter in plain.parameters():
        parameter.data = parameter.data.to(dtype)
    return exact, plain


def assert_logits_match(model, folder, weights, tokens=TOKENS):
    """No formula bounds rounding through a network, so the unit is the error of torch's own 16-bit layers.

    Ours round as often, but not to the same values; the largest of such errors varies by well under a factor of 3.
    """
    exact, plain = float_twin(folder, weights, model.dtype, model.device)
    expected, rounded, actual = (each(tokens.to(model.device)).logits.float() for each in (exact, plain, model))
    torch.testing.assert_close(actual, expected, rtol=0, atol=3 * (rounded - expected).abs().max().item())


def dequantized(model):
    """Each quantized weight. Experts are arranged as transformers holds them."""
    weights = {name: layer.dequantize() for name, layer in quantized_layers(model).items()}
    for name, moe in expert_layers(model).items():
        w13, w2 = moe.dequantize()
        if model.config.model_type == "gpt_oss":
            w13, w2 = torch.stack(w13.chunk(2, 1), 2).flatten(1, 2).mT, w2.mT
        weights |= {f"{name}.gate_up_proj": w13, f"{name}.down_proj": w2}
    return weights


def quantize_files(source, folder, scheme, routers=False, encoding="utf-8-sig"):
    """Copy a tiny model with random quantized projections in place of its own. Returns their values."""
    tensors, values = load_file(source / "model.safetensors"), {}
    chosen = re.compile(rf"(.*(_proj|\.w[123]{'|.gate' * routers}))\.weight")
    for seed, name in enumerate(match[1] for match in map(chosen.fullmatch, list(tensors)) if match):
        n, k = tensors.pop(f"{name}.weight").shape
        config, stored, values[name] = writers.scheme(scheme, n, k, seed)
        tensors |= writers.named(name, stored)
    writers.write_tensors(folder / "model.safetensors", tensors)
    content = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(content), encoding=encoding)
    return values


def bits(model):
    return {
        name: (each.dtype, each.shape, each.flatten().view(torch.uint8).cpu().numpy().tobytes())
        for name, each in model.state_dict().items()
    }


def assert_same(model, original, tokens=TOKENS):
    assert repr(model) == repr(original)
    assert bits(model) == bits(original)
    with torch.no_grad():
        actual, expected = (each(tokens.to(original.device), use_cache=False).logits for each in (model, original))
    assert actual.equal(expected)


def assert_reopens(model, folder, tokens=TOKENS, **options):
    model.save_pretrained(folder, **options)
    assert_same(humming.load_model(folder, model.device.type), model, tokens)
    opened, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same(opened.to(model.device), model, tokens)
    return opened
