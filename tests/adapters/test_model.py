"""Whole models: load_model. The references are transformers' own loader and layers."""

import importlib.util
import json
import os
import re
import weakref

import pytest
import torch
from safetensors.torch import load_file

import humming
from humming.cli import generate
from humming.cli.options import default_format
from humming.model.build import choose_dtype, find_folder
from humming.planner import GPUS
from humming.schema import Checkpoint, CheckpointError
from tests.support import many_tensors, writers
from tests.support.tiny import (
    MOE_KINDS,
    TOKENS,
    assert_logits_match,
    assert_reopens,
    dequantized,
    edit_config,
    expert_layers,
    quantize_files,
    quantized_layers,
    save_tiny,
    transformers,
)


# A plain 16-bit run of this model is off by about this share of a token's largest logit.
@pytest.mark.parametrize(("dtype", "plain_error"), [(torch.float16, 0.001), (torch.bfloat16, 0.013)], ids=str)
def test_gptq_model_gives_its_stored_logits(fixtures, device, dtype, plain_error):
    folder = fixtures / "models" / "llama_gptq_w4_g128"
    expected = load_file(folder / "expected.safetensors")
    model = humming.load_model(folder, device, dtype)
    assert len(quantized_layers(model)) == 2 * 7
    error = model(expected["input_ids"].to(device)).logits.float().cpu() - expected["logits"]
    assert (error.abs() / expected["logits"].abs().amax(-1, keepdim=True)).max() <= 2 * plain_error


def test_trained_model_at_int4(device):
    try:
        folder = find_folder(os.environ.get("HUMMING_TEST_MODEL", generate.DEFAULT_MODEL))
    except FileNotFoundError as error:
        pytest.skip(f"no trained model; set HUMMING_TEST_MODEL to a copy of {generate.DEFAULT_MODEL}: {error}")
    model = humming.load_model(folder, device, quantize=default_format(Checkpoint(folder)))
    assert not any(type(module) is torch.nn.Linear for module in model.modules())

    tokenizer = generate.load_tokenizer(model)
    prompt = generate.encode(tokenizer, "What is the capital of France?").to(device)
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False)
    assert "Paris" in tokenizer.decode(tokens[0, prompt.shape[1] :])
    assert_logits_match(model, folder, dequantized(model), tokens)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "shard": "40KB"}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("gemma2", {}),  # scales its embedding by a buffer that no file holds
        ("gpt_neox", {}),  # its files use older names
        ("gpt2", {}),  # its linear layers are transposed
    ],
)
def test_quantizing_while_loading(tmp_path, device, kind, options):
    model = humming.load_model(save_tiny(tmp_path, kind, **options), device, quantize="int8-g32")
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tied = original.config.tie_word_embeddings
    linear = torch.nn.Linear, transformers.pytorch_utils.Conv1D
    sources = {name: module for name, module in original.named_modules() if isinstance(module, linear)}
    model.tie_weights()  # must leave the packed head alone
    assert set(quantized_layers(model)) == set(sources)
    assert str(model.get_output_embeddings().config) == ("int8" if tied else "int8-g32")
    assert model.get_input_embeddings().weight.cpu().equal(original.get_input_embeddings().weight)
    assert not model.training

    weights = dequantized(model)
    for name, weight in weights.items():
        source = sources[name].weight if isinstance(sources[name], torch.nn.Linear) else sources[name].weight.t()
        assert (weight.cpu() - source).abs().max() < source.abs().max() / 16  # the right weight, not just any
    assert_logits_match(model, tmp_path, weights)


@pytest.mark.parametrize("scheme", ["gptq", "awq", "ct-packed", "fp8-block", "modelopt-nvfp4", "bitnet"])
def test_quantized_checkpoint(tmp_path, device, scheme):
    source = save_tiny(tmp_path / "source", attention_bias=True)
    values = quantize_files(source, tmp_path, scheme)
    writers.write_json(tmp_path / "generation_config.json", {"eos_token_id": [2, 7], "repetition_penalty": 1.5})
    model = humming.load_model(tmp_path, device, activation=None)
    assert set(quantized_layers(model)) == set(values)
    assert model.dtype == torch.float16
    assert (model.generation_config.eos_token_id, model.generation_config.repetition_penalty) == ([2, 7], 1.5)
    assert_logits_match(model, source, values)


def test_stored_head_that_differs_is_not_tied(tmp_path):
    edit_config(save_tiny(tmp_path), tie_word_embeddings=True)
    model = humming.load_model(tmp_path, "cpu")
    assert model.lm_head.weight.equal(load_file(tmp_path / "model.safetensors")["lm_head.weight"])
    assert not model.lm_head.weight.equal(model.get_input_embeddings().weight)


def test_tied_weight_stored_under_the_name_of_the_head(tmp_path):
    tensors = load_file(save_tiny(tmp_path, tie_word_embeddings=True) / "model.safetensors")
    weight = tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight").clone()
    writers.write_tensors(tmp_path / "model.safetensors", tensors)
    plain, quantized = (humming.load_model(tmp_path, "cpu", quantize=name) for name in (None, "int4"))
    assert plain.lm_head.weight is plain.get_input_embeddings().weight
    assert quantized.get_input_embeddings().weight.equal(weight)
    assert quantized.lm_head.dequantize().equal(humming.Linear.from_float(weight, "int8").dequantize())


def test_reported_memory_counts_a_tied_head_as_a_cost(tmp_path):
    """The embedding takes 2 MiB and the other layers 0.1. The int8 head, padded to K = 128, adds 2.2."""
    save_tiny(tmp_path, vocab_size=2**14, tie_word_embeddings=True)
    report = generate.describe_memory(humming.load_model(tmp_path, "cpu", quantize="int4"), Checkpoint(tmp_path))
    assert re.search(r"take 4 MiB instead of 2 MiB in 16 bits \(\d+% more\)", report)


def test_float_weights_that_are_meant_to_be_rounded_are_refused(tmp_path):
    edit_config(save_tiny(tmp_path), quantization_config={"quant_method": "bitnet", "quantization_mode": "online"})
    with pytest.raises(CheckpointError, match="quantization_mode 'online' is not supported"):
        humming.load_model(tmp_path, "cpu")


def test_config_spelling_does_not_matter(tmp_path):
    expected = humming.load_model(save_tiny(tmp_path, "mixtral"), "cpu", quantize="int8")(TOKENS).logits
    edit_config(tmp_path, model_type="Mixtral", hidden_act=" SiLU", hidden_size=64.0, use_cache=None, comment=["é"])
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert humming.load_model(tmp_path, "cpu", quantize="int8")(TOKENS).logits.equal(expected)


def test_config_cannot_bring_in_code(tmp_path):
    (save_tiny(tmp_path) / "custom.py").write_text("raise SystemExit('this file must not run')")
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "custom.Model"}, attn_implementation="no_such_attention")
    assert type(humming.load_model(tmp_path, "cpu")) is transformers.LlamaForCausalLM


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 2**24}, r"model.safetensors: .*gate_proj: its shape is \[96, 64\]; config.json implies"),
        ({"vocab_size": 2**40}, r"model.safetensors: model.embed_tokens.weight has shape \[96, 64\]"),
        ({"num_hidden_layers": 3}, "model.layers.2.self_attn.q_proj.weight is missing"),
        ({"num_hidden_layers": 10**9}, "config.json: it states 1000000000 layers"),
        ({"attention_bias": True}, "model.safetensors: .*q_proj: the tensor bias is missing"),
        ({"hidden_size": "wide"}, "config.json: transformers cannot build"),
        ({"model_type": "custom", "architectures": ["CustomModel"]}, "config.json: model_type 'custom'"),
        ({"num_local_experts": 10**9}, "config.json: num_local_experts is 1000000000"),
        ({"model_type": "gpt_neo", "attention_types": [[["local"], 10**9]]}, "attention_types is 1000000000"),
        ({"vision_config": {"num_labels": 10**9}}, "config.json: num_labels is 1000000000"),
        ({"head_dim": 2**32}, r"config.json: its sizes imply \d+ bytes"),
        ({"quantization_config": {"quant_method": "hqq"}}, "config.json: quant_method 'hqq' is not supported"),
        ({"quantization_config": None}, "q_proj.weight is missing; its module has .*qweight"),
    ],
)
def test_config_that_contradicts_the_files(tmp_path, change, message):
    quantize_files(save_tiny(tmp_path / "source"), tmp_path, "gptq")
    content = json.loads((tmp_path / "config.json").read_bytes())
    writers.write_json(tmp_path / "config.json", content | change)
    with pytest.raises(CheckpointError, match=message):
        humming.load_model(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"device": "cuda:99"}, ValueError, "device is 'cuda:99'; accepted on this machine: cpu"),
        ({"dtype": torch.float32}, ValueError, "dtype is torch.float32; accepted .*float16"),
        ({"quantize": 4}, TypeError, "must be a QuantConfig or a name"),
        ({"quantize": {}}, ValueError, "expected name patterns as keys"),
        ({"quantize": "int4"}, ValueError, "already quantized"),
    ],
)
def test_bad_arguments(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        humming.load_model(writers.write_layer(tmp_path, *writers.gptq(writers.random_weight())), **arguments)


def test_turing_defaults_to_float16(monkeypatch):
    monkeypatch.setattr(humming._device, "gpu_profile", lambda device: GPUS["T4"])
    assert choose_dtype(None, torch.bfloat16, torch.device("cuda")) == torch.float16
    assert choose_dtype(None, torch.bfloat16, torch.device("cpu")) == torch.bfloat16
    with pytest.raises(ValueError, match=r"accepted on cuda: torch\.float16"):
        choose_dtype(torch.bfloat16, None, torch.device("cuda"))


def test_without_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="needs transformers: pip install"):
        humming.load_model(tmp_path, "cpu")


def test_activations_follow_the_checkpoint(tmp_path):
    quantize_files(save_tiny(tmp_path / "source", "qwen3_moe"), tmp_path, "modelopt-fp8")
    for activation, expected in (("auto", "fp8-afp8-astatic"), (None, "fp8"), ("float8e5m2", "fp8-afloat8e5m2")):
        model = humming.load_model(tmp_path, "cpu", activation=activation)
        layer = model.model.layers[0]
        configs = layer.self_attn.q_proj.config, layer.mlp.experts.moe.config.w13, layer.mlp.experts.moe.config.w2
        assert set(configs) == {humming.QuantConfig.parse(f"{expected}-tensor")}
        assert model(TOKENS).logits.isfinite().all()
    with pytest.raises(ValueError, match="activation is 'int8', but .* is not quantized"):
        humming.load_model(tmp_path / "source", "cpu", quantize="int4", activation="int8")


def test_float_weights_do_not_pile_up(tmp_path, monkeypatch):
    sources, from_float = [], humming.Linear.from_float

    def watched(weight, *arguments):
        assert sum(source() is not None for source in sources) <= 1
        sources.append(weakref.ref(weight))
        return from_float(weight, *arguments)

    monkeypatch.setattr(humming.Linear, "from_float", watched)
    humming.load_model(save_tiny(tmp_path), "cpu", quantize="int4")
    assert len(sources) == 15


# ---- Mixtures of experts ----


# The errors of transformers' own 16-bit layers on this model's exactly decoded weights.
@pytest.mark.parametrize(("dtype", "plain_error"), [(torch.float16, 0.0027), (torch.bfloat16, 0.013)], ids=str)
def test_moe_model_gives_its_stored_logits(fixtures, device, dtype, plain_error):
    folder = fixtures / "models" / "qwen3_moe_ct_w4a16_g128"
    expected = load_file(folder / "expected.safetensors")
    model = humming.load_model(folder, device, dtype)
    assert len(expert_layers(model)) == model.config.num_hidden_layers
    error = model(expected["input_ids"].to(device)).logits.float().cpu() - expected["logits"]
    # Where two experts nearly tie, rounding may pick the other one.
    clear = expected["router_margin"].amin(0) > 2 * plain_error
    assert clear.float().mean() > 0.5
    assert (error.abs() / expected["logits"].abs().amax(-1, keepdim=True))[clear].max() <= 2 * plain_error


@pytest.mark.parametrize("kind", MOE_KINDS)
def test_quantizing_experts_while_loading(tmp_path, device, kind):
    model = humming.load_model(save_tiny(tmp_path, kind), device, quantize="int8-g32")
    assert len(expert_layers(model)) == 2
    assert len(quantized_layers(model)) == 2 * 4 + 1
    original, weights = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), dequantized(model)
    for name, weight in weights.items():
        source = original.get(name, original.get(f"{name}.weight"))
        assert (weight.cpu() - source).abs().max() < source.abs().max() / 64
    assert_logits_match(model, tmp_path, weights)


@pytest.mark.parametrize("kind", MOE_KINDS)
def test_float_experts_load_as_in_transformers(tmp_path, kind):
    actual = humming.load_model(save_tiny(tmp_path, kind), "cpu").state_dict()
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "scheme"), [("qwen3_moe", "modelopt-nvfp4"), ("mixtral", "ct-int4-zp"), ("mixtral", "fp8-block")]
)
def test_quantized_experts(tmp_path, device, kind, scheme):
    values = quantize_files(save_tiny(tmp_path / "source", kind), tmp_path, scheme, routers=True)
    twin = save_tiny(tmp_path / "twin", kind)
    exact = {f"{name}.weight": weight.float() for name, weight in values.items()}
    writers.write_tensors(twin / "model.safetensors", load_file(twin / "model.safetensors") | exact)
    model = humming.load_model(tmp_path, device, activation=None)
    assert len(expert_layers(model)) == 2
    assert_logits_match(model, twin, {})


def quantize_experts(tmp_path, scheme, **options):
    """A checkpoint in `tmp_path`. Returns its float twin, and the tensors of both."""
    twin = save_tiny(tmp_path / "twin", "qwen3_moe", **options)
    values = {f"{name}.weight": weight.float() for name, weight in quantize_files(twin, tmp_path, scheme).items()}
    writers.write_tensors(twin / "model.safetensors", load_file(twin / "model.safetensors") | values)
    return twin, load_file(tmp_path / "model.safetensors"), values


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("width", [32, 64, 96, 48])
def test_fp8_experts_in_one_tensor(tmp_path, device, width, is_transposed):
    twin, tensors, _ = quantize_experts(tmp_path, "fp8-block", moe_intermediate_size=width)
    for prefix in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        for leaf, suffix in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
            gate, up, down = (
                torch.stack([tensors.pop(f"{prefix}.{expert}.{name}_proj.{leaf}") for expert in range(4)])
                for name in ("gate", "up", "down")
            )
            for name, stack in (("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down)):
                tensors[f"{prefix}.{name}{suffix}"] = stack.mT if is_transposed else stack
    writers.write_tensors(tmp_path / "model.safetensors", tensors)
    if width == 48:
        with pytest.raises(CheckpointError, match="a block of 32 rows would span gate and up"):
            humming.load_model(tmp_path, device)
    else:
        model = humming.load_model(tmp_path, device, activation=None)
        assert len(expert_layers(model)) == 2
        assert_logits_match(model, twin, {})
        assert_reopens(model, tmp_path / "saved")


def test_experts_of_which_one_is_stored_as_floats(tmp_path, device):
    twin, tensors, values = quantize_experts(tmp_path, "awq")
    tensors = {name: tensor for name, tensor in tensors.items() if "layers.0.mlp.experts.2." not in name}
    tensors |= {name: weight.half() for name, weight in values.items() if "layers.0.mlp.experts.2." in name}
    writers.write_tensors(tmp_path / "model.safetensors", tensors)
    with pytest.warns(UserWarning, match="layers.0.mlp.experts .* decoded to 16 bits"):
        model = humming.load_model(tmp_path, device)
    assert list(expert_layers(model)) == ["model.layers.1.mlp.experts"]
    assert_logits_match(model, twin, {})
    assert_reopens(model, tmp_path / "saved")


def test_gpt_oss_checkpoint(tmp_path, device):
    source = save_tiny(tmp_path / "source", "gpt_oss")
    tensors, values = load_file(source / "model.safetensors"), {}
    for seed, name in enumerate([name for name in tensors if name.endswith("_proj")]):
        count, k, n = tensors.pop(name).shape
        blocks, scales, weight = writers.gpt_oss_projection(count, n, k, seed)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = weight.mT
    writers.write_tensors(tmp_path / "model.safetensors", tensors)
    (tmp_path / "config.json").write_bytes((source / "config.json").read_bytes())
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    model = humming.load_model(tmp_path, device)
    assert (len(expert_layers(model)), len(quantized_layers(model))) == (2, 0)
    assert_logits_match(model, source, values)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_local_experts": 5}, r"model.safetensors: .*gate.weight has shape \[4, 64\]"),
        (
            {"intermediate_size": 2**20},
            r"model.safetensors: .*experts: its shape is \[4, 192, 64\]; config.json implies",
        ),
        ({"hidden_act": "tanh"}, "config.json: .*experts: activation must be .* got 'tanh'"),
        ({"swiglu_limit": 7.0}, "config.json: .*experts: a swiglu_limit is supported only"),
    ],
)
def test_config_that_contradicts_the_experts(tmp_path, change, message):
    quantize_files(save_tiny(tmp_path / "source", "mixtral"), tmp_path, "awq")
    edit_config(tmp_path, **change)
    with pytest.raises(CheckpointError, match=message):
        humming.load_model(tmp_path, "cpu")


def test_experts_of_another_kind_are_refused(tmp_path):
    save_tiny(tmp_path, "jetmoe", kv_channels=32, num_local_experts=2)
    with pytest.raises(CheckpointError, match="JetMoeParallelExperts cannot be quantized"):
        humming.load_model(tmp_path, "cpu", quantize="int4")
    model = humming.load_model(tmp_path, "cpu", quantize={"*put_linear": None, "*": "int8"})
    assert_logits_match(model, tmp_path, dequantized(model))


def test_load_time_is_linear(tmp_path):
    """Eight times the tensors take about eight times as long, and over thirty times if loading is quadratic."""
    seconds = {}
    for layers in (1, 8):
        (folder := tmp_path / str(layers)).mkdir()
        many_tensors.write_model(folder, layers, experts=128)
        seconds[layers] = many_tensors.measure(tmp_path / "1", folder)[0]
    assert seconds[8] < 16 * seconds[1]


# ---- A format per name pattern ----


def test_format_per_pattern(tmp_path, device):
    rules = {"layers.0.*.o_proj": None, "experts.down_proj": "int5-g32", "experts": "int3-g32-zp", "*_proj": "nvfp4"}
    model = humming.load_model(save_tiny(tmp_path, "qwen3_moe"), device, quantize=rules)
    layers = quantized_layers(model)
    assert len(layers) == 7 and "model.layers.0.self_attn.o_proj" not in layers
    assert {str(layer.config) for layer in layers.values()} == {"nvfp4"}
    assert {(str(moe.config.w13), str(moe.config.w2)) for moe in expert_layers(model).values()} == {
        ("int3-g32-zp", "int5-g32")
    }
    assert_logits_match(model, tmp_path, dequantized(model))


def test_experts_int8(tmp_path):
    model = humming.load_model(save_tiny(tmp_path, "mixtral"), "cpu", quantize="experts_int8")
    assert not quantized_layers(model)
    assert [str(moe.config.w13) for moe in expert_layers(model).values()] == ["int8", "int8"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"expert": "int4"}, "'expert' matches no layer; this model's names look like model.layers.0"),
        ({"*": "int8", "experts": "int4"}, "'experts' matches only layers that earlier ones took"),
        ({"gate_up_proj": "int4"}, "needs a format for both gate_up_proj and down_proj"),
    ],
)
def test_bad_patterns(tmp_path, rules, message):
    with pytest.raises(ValueError, match=message):
        humming.load_model(save_tiny(tmp_path, "mixtral"), "cpu", quantize=rules)
