"""Models of real shapes, whose random weights are made on the GPU and go through vLLM's ordinary loaders.

Unlike `load_format="dummy"`, every back end gets the same weights, and they are large enough to spread the routes.
"""

import json

COMMON = dict(hidden_act="silu", max_position_embeddings=4096, rms_norm_eps=1e-6, dtype="bfloat16")
COMMON |= dict(tie_word_embeddings=False, bos_token_id=1, eos_token_id=2, head_dim=128)
SHAPES = {
    "llama8b": dict(
        architectures=["LlamaForCausalLM"], model_type="llama", num_hidden_layers=32, vocab_size=128256,
        hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8,
    ),
    "qwen30b": dict(
        architectures=["Qwen3MoeForCausalLM"], model_type="qwen3_moe", num_hidden_layers=48, vocab_size=151936,
        hidden_size=2048, intermediate_size=6144, num_attention_heads=32, num_key_value_heads=4,
        moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
    ),
    # Four layers with the sizes of Qwen1.5-MoE-A2.7B. vLLM runs its shared expert on a second stream.
    "shared": dict(
        architectures=["Qwen3MoeForCausalLM"], model_type="qwen3_moe", num_hidden_layers=4, vocab_size=4096,
        hidden_size=2048, intermediate_size=5632, num_attention_heads=16, num_key_value_heads=16,
        moe_intermediate_size=1408, shared_expert_intermediate_size=5632, num_experts=60, num_experts_per_tok=4,
    ),
}  # fmt: skip
INT4 = dict(type="int", num_bits=4, symmetric=True, strategy="group", group_size=128)
FORMATS = {
    "int4": dict(
        quant_method="compressed-tensors", format="pack-quantized", quantization_status="compressed",
        config_groups={"group_0": dict(targets=["Linear"], weights=INT4)}, ignore=["lm_head", "re:.*gate$"],
    ),
    "fp8": dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128]),
}  # fmt: skip


def write_config(name, folder):
    """`name` is SHAPE-FORMAT, or SHAPE-FORMAT-LAYERS."""
    shape, scheme, *layers = name.split("-")
    config = COMMON | SHAPES[shape] | {"quantization_config": dict(FORMATS[scheme])}
    config["num_hidden_layers"] = int(*layers or [config["num_hidden_layers"]])
    if scheme == "fp8":
        gates = [f"model.layers.{index}.mlp.gate" for index in range(config["num_hidden_layers"])]
        config["quantization_config"]["modules_to_not_convert"] = ["lm_head", *gates]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def random_weights(config, seed=0, device="cuda"):
    import torch

    random = dict(generator=torch.Generator(device).manual_seed(seed), device=device)
    # vLLM changes the default type while it loads, but not while it reloads.
    floats = random | dict(dtype=torch.float32)
    hidden, kind = config["hidden_size"], config["model_type"]

    def ones(size):
        return torch.ones(size, dtype=torch.bfloat16, device=device)

    def normal(*shape, std):
        return torch.randn(shape, dtype=torch.bfloat16, **random).mul_(std)

    def linear(names, n, k, gain=1.0):
        count, std = len(names), gain / k**0.5
        if config["quantization_config"]["quant_method"] == "fp8":
            tensors = {
                "weight": torch.randn(count, n, k, **floats).mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn),
                "weight_scale_inv": (torch.rand(count, n // 128, k // 128, **floats) + 0.5) * std / 64,
            }
        else:
            low, high = torch.randint(1, 16, (2, count, n, k // 2), dtype=torch.uint8, **random)  # -7 to 7
            tensors = {
                "weight_packed": (low | high << 4).view(torch.int32),
                "weight_scale": ((torch.rand(count, n, k // 128, **floats) + 0.5) * std / 4.5).bfloat16(),
                "weight_shape": torch.tensor([[n, k]] * count, device=device),
            }
        for suffix, stack in tensors.items():
            yield from zip((f"{name}.{suffix}" for name in names), stack, strict=True)

    def mlp(prefixes, width):
        yield from linear([f"{prefix}.gate_proj" for prefix in prefixes], width, hidden)
        yield from linear([f"{prefix}.up_proj" for prefix in prefixes], width, hidden)
        yield from linear([f"{prefix}.down_proj" for prefix in prefixes], hidden, width, 0.5)

    yield "model.embed_tokens.weight", normal(config["vocab_size"], hidden, std=1)
    yield "lm_head.weight", normal(config["vocab_size"], hidden, std=hidden**-0.5)
    yield "model.norm.weight", ones(hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield f"{layer}.input_layernorm.weight", ones(hidden)
        yield f"{layer}.post_attention_layernorm.weight", ones(hidden)
        for letter in "qkv":
            n = 128 * config["num_attention_heads" if letter == "q" else "num_key_value_heads"]
            yield from linear([f"{layer}.self_attn.{letter}_proj"], n, hidden)
            if kind == "qwen3_moe" and letter != "v":
                yield f"{layer}.self_attn.{letter}_norm.weight", ones(128)
        yield from linear([f"{layer}.self_attn.o_proj"], hidden, 128 * config["num_attention_heads"], 0.25)
        if kind == "llama":
            yield from mlp([f"{layer}.mlp"], config["intermediate_size"])
            continue
        experts = config["num_experts"]
        yield f"{layer}.mlp.gate.weight", normal(experts, hidden, std=hidden**-0.5)
        yield from mlp([f"{layer}.mlp.experts.{e}" for e in range(experts)], config["moe_intermediate_size"])
        if "shared_expert_intermediate_size" in config:
            yield f"{layer}.mlp.shared_expert_gate.weight", normal(1, hidden, std=hidden**-0.5)
            yield from mlp([f"{layer}.mlp.shared_expert"], config["shared_expert_intermediate_size"])
