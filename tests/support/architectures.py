"""A tiny random model of any architecture of transformers, made by shrinking its default config."""

import dataclasses
import re

import torch
from transformers.models.auto import modeling_auto

from tests.support.tiny import VOCABULARY, transformers

LAYERS = 2
# The first pattern that matches a whole key gives its value. Every token takes every expert and sees every token, so
# that rounding cannot change a choice.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?|ngram_vocab_size.*": VOCABULARY,
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth|.*_num_hidden_layers": LAYERS,
    r"(num_|n_|moe_num_)(local_|routed_)?experts|num_experts_per_tok(en)?|top_k_experts|moe_(top_?)?k": 4,
    r"n_groups?|topk_group|mamba_n_groups|num_expert_group|first_k_dense_replace|(n|num)_shared_experts": 1,
    r"(.*_)?(num|n)_(.*_)?heads?(_kv)?|(en|de)coder_attention_heads|num_query_groups": 2,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 16,
    r"(.*_)?head_(dim|size)|d_kv|d_head|kv_channels|.*_lora_rank|dim_head": 32,
    r"(.*_)?(intermediate|ffn_hidden)_size(_.*)?|(.*_)?(ffn|ff|mlp)_dim|d_ff|dff|n_inner|d_inner": 64,
    r"(.*_)?hidden_(size|dim)|d_model|n_embd|(.*_)?emb(ed|edding)?_(dim|size)": 64,
    r"(projection|proj|output)_dim|lru_width": 64,
    r"(ssm_|mamba_)?(d_state|state_size)|(mamba_)?chunk_size": 16,
    r"(.*_)?(max_position_embeddings|n_positions)": 256,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
OWN_KV = {"kv_source_layers": [0, 1]}
SMALL_VQ = {"base_channels": 32, "latent_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1}
COMPASS = {
    "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}}
}
INDEXER = {"indexer_kv_heads": 1, "indexer_budget": 64, "indexer_compress_ratio": 4, "indexer_n_heads": 2}
INDEXER |= {"indexer_head_dim": 32}


def within(part, options):
    return {f"{part}.{key}": value for key, value in options.items()}


# What the patterns get wrong. Keys with a dot belong to a part of the config.
CORRECTIONS = {
    **{kind: {"head_dim": 32} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{kind: {"adapter_config.vision_feature_layer": [1, 0]} for kind in ("molmo2", "molmo3")},
    **{kind: {"num_codebooks": 1} for kind in ("musicgen", "musicgen_melody")},
    **{
        kind: {"vocabulary_map": {"<image>": 90, "<|extra_200|>": 91}} | within("vq_config", SMALL_VQ)
        for kind in ("chameleon", "emu3")
    },
    "apertus1p5": {"audio_config.codebook_dim": 64, "image_token_offset": 64, "audio_token_offset": 80}
    | {"vision_config.codebook_size": 16, "audio_config.codebook_size": 16}
    | within("vision_config", SMALL_VQ),
    "bailing_hybrid": {"expert_swiglu_limit_list": [0, 0.25]},
    "blt": {
        "encoder_hash_byte_group_vocab": 64,
        "encoder_config.hidden_size_global": 64,
        "decoder_config.hidden_size_global": 64,
    },
    "cohere_compass": within("text_config", COMPASS),
    "cohere_compass_text": COMPASS,
    "cosmos3_edge": {
        "text_config.rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v4": {"swiglu_limit": 0.25},
    "dots3_note": {"vision_config.adapter_in_dim": 64, "audio_config.adapter_input_size": 64}
    | {"vision_config.adapter_out_dim": 64, "audio_config.adapter_out_dim": 64},
    "falcon_h1": {"mamba_d_ssm": 128},
    "florence2": within("vision_config", {"embed_dim": [32] * 4, "depths": [1] * 4}),
    "gemma3": {"mm_tokens_per_image": 49},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/1",
        "spatial_target_layers": [0, 0, 1, 1],
    },
    "hunyuan_vl": {"text_config.head_dim": 32},
    "inkling_mm_model": within("vision_config", {"patch_size": 4, "num_hidden_layers": 2}),
    "janus": within("vq_config", SMALL_VQ),
    "kolibri1_1": OWN_KV
    | {
        "index_layers": [0],
        "index_num_heads": 1,
        "layer_types": ["indexed_attention", "sliding_attention"],
        "mlp_only_layers": [0],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4": within("vision_config", {"projector_input_dim": 64, "projector_output_dim": 64}),
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mistral_large4": within("text_config", OWN_KV),
    "muse_spark": {"audio_config.hidden_sizes": [32] * 2},
    "nemotron_h_omni": {"vision_config.video_temporal_patch_size": 2},
    "qwen4_exp": within("text_config", INDEXER),
    "qwen4_exp_text": INDEXER,
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "step3p7": {"text_config.sliding_window": 64, "text_config.swiglu_limits": [0.0, 0.25]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 128,
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
    },
    "zaya": {"num_experts_per_tok": 1},
}
# These do not run on tokens alone, or XLNet in 16 bits, so only their weights are compared.
NOT_RUN = {
    *("blip", "blip-2", "florence2", "gemma4_unified_assistant", "idefics", "instructblip"),
    *("instructblipvideo", "kosmos-2", "pi0", "pi05", "pix2struct", "pp_formulanet", "udop", "xlnet"),
}
if transformers.__version__.startswith("5.17."):
    NOT_RUN.add("deepseek_v4")  # that release cannot run it in 16 bits
FAIL_IN_FLOAT16 = ("deepseek_v4",)  # in transformers itself
NOT_BUILT = {
    **dict.fromkeys(("fast_vlm", "gemma3n", "perception_lm"), "its vision tower needs timm"),
    "gemma4_assistant": "transformers refuses its own default config",
    "vision-encoder-decoder": "it only joins two other architectures",
}


def tiny_options(config, corrections):
    """The arguments for `type(config)` that make it small."""
    options = {}
    fields = {field.name: field for field in dataclasses.fields(config)}
    for key in fields.keys() - {"architectures", "id2label", "label2id"}:
        value = vars(config).get(config.attribute_map.get(key, key))
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        is_required = re.search("expert|moe|key_value_heads", key) and "int" in str(fields[key].type)
        if isinstance(value, transformers.PreTrainedConfig):
            inner = {name.partition(".")[2]: each for name, each in corrections.items() if name.startswith(f"{key}.")}
            options[key] = tiny_options(value, inner) | {"model_type": value.model_type}
        elif size and (is_required if value is None else type(value) is int and value > 0):
            options[key] = size
        elif re.fullmatch(r".*_token_(id|index)", key) and type(value) is int and value >= VOCABULARY:
            options[key] = VOCABULARY - 1 - sorted(name for name in fields if "_token_" in name).index(key)
        elif re.fullmatch(r".*_token_id", key) and isinstance(value, list):
            options[key] = VOCABULARY - 1
    layers = vars(config).get(config.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    for key in fields:
        if isinstance(value := vars(config).get(key), list | tuple) and len(value) == layers and layers > LAYERS:
            options[key] = [value[0], next((each for each in reversed(value) if each != value[0]), value[0])]
    if "qk_rope_head_dim" in options and "head_dim" in options:
        options["head_dim"] = options["qk_rope_head_dim"]
    if "mamba_d_head" in fields:
        options |= MAMBA
    rope = vars(config).get("rope_parameters")
    if isinstance(rope, dict) and "rope_type" in rope and re.search("vl|omni|ocr|4v|qwen3_5|image", config.model_type):
        pairs = int(options.get("head_dim", 32) * rope.get("partial_rotary_factor", 1)) // 2
        options["rope_parameters"] = rope | {"mrope_section": [pairs // 4, pairs // 4, pairs // 2]}
    return options | {name: value for name, value in corrections.items() if "." not in name}


CLASS_NAMES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def tiny_model(kind):
    dtype = torch.bfloat16 if kind in FAIL_IN_FLOAT16 else torch.float16
    torch.manual_seed(0)
    architecture = getattr(transformers, CLASS_NAMES[kind])
    config_class = architecture.config_class
    config = config_class(**tiny_options(config_class(), CORRECTIONS.get(kind, {})))
    model = architecture._from_config(config, dtype=dtype).eval().requires_grad_(False)
    for parameter in model.parameters():  # biases start at 0 and norms at 1, which would hide their loss
        if parameter.is_floating_point():
            parameter += torch.randn_like(parameter) * 0.05
    return model
