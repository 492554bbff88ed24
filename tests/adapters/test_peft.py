"""LoRA through PEFT: training, saving and loading adapters, and merging them into the dequantized model."""

import copy
import pickle
from functools import partial

import pytest
import torch

import humming
from tests.support.reference import skip_if_unsupported
from tests.support.tiny import (
    TOKENS,
    VOCABULARY,
    assert_logits_match,
    assert_reopens,
    dequantized,
    expert_layers,
    float_twin,
    quantize_files,
    quantized_layers,
    save_tiny,
    transformers,
)

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(pin_memory|fan_in_fan_out|rank_pattern|alpha_pattern|save_embedding_layers|gradient_checkpointing)"
)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def checkpoint(tmp_path, kind, scheme="gptq", **options):
    (folder := tmp_path / "quantized").mkdir()
    quantize_files(save_tiny(tmp_path / "source", kind, **options), folder, scheme, encoding="utf-8")
    return folder


def with_lora(model, targets="all-linear", **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **options))


def run(model):
    tokens = TOKENS.to(model.device)
    return model(input_ids=tokens, labels=tokens, use_cache=False)


@pytest.mark.filterwarnings("ignore:quantized experts take no adapters")
@pytest.mark.parametrize("kind, scheme, reentrant", [("llama", "gptq", True), ("qwen3_moe", "awq", False)])
def test_the_usual_script(tmp_path, device, kind, scheme, reentrant):
    """The checkpoint is float16, and training is in bfloat16."""
    skip_if_unsupported(torch.bfloat16, device)
    folder = checkpoint(tmp_path, kind, scheme, attention_bias=True)

    def load():
        return peft.prepare_model_for_kbit_training(humming.load_model(folder, device))

    model = with_lora(load())
    before, weights = run(model).loss.item(), [*dequantized(model.get_base_model()).values()]
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=8,
        learning_rate=0.02,
        bf16=True,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        use_cpu=device == "cpu",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in TOKENS])
    trainer.train()
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()

    assert run(model).loss < 0.95 * before
    learned = {name: each.any() for name, each in model.named_parameters() if "lora_B" in name}
    assert len(learned) >= len(quantized_layers(model)) and all(learned.values())
    assert all(map(torch.equal, weights, dequantized(model.get_base_model()).values()))
    reloaded = peft.PeftModel.from_pretrained(load(), tmp_path / "run" / "checkpoint-8")
    assert run(reloaded).logits.equal(run(model).logits)


def test_llama_4_takes_all_linear_without_its_router(device):
    """PEFT would wrap the router, a linear layer that returns a tuple. That fails in the float model too."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "intermediate_size_mlp": 64, "head_dim": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    base = transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(vocab_size=VOCABULARY, **sizes, **counts))
    model = with_lora(humming.quantize_model(base.to(device), "int8"), exclude_modules=["router"])
    run(model).loss.backward()
    learned = [each.grad.any() for name, each in model.named_parameters() if "lora_B" in name]
    assert len(learned) == 4 + 3 and all(learned)  # attention and the shared expert


@pytest.mark.parametrize("kind, dora", [("llama", True), ("mixtral", False), ("gpt_oss", False)])
@pytest.mark.parametrize("autocast", [False, True])
def test_adapters_get_the_gradients_of_the_float_model(tmp_path, device, kind, dora, autocast):
    """The loss is so small that unscaled gradients would vanish in the layers' float16.

    As for logits, the unit is the error of torch's own 16-bit layers.
    """
    skip_if_unsupported(torch.bfloat16, device)
    model = humming.load_model(save_tiny(tmp_path, kind), device, quantize="int4-g32")
    exact = float_twin(tmp_path, dequantized(model), model.dtype, device)[0]

    def gradients(base, autocast):
        adapted = with_lora(base, ATTENTION, init_lora_weights=False, use_dora=dora)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = run(adapted).loss
        grads = torch.autograd.grad(loss * 2**-30, [each for each in adapted.parameters() if each.requires_grad])
        return torch.cat([grad.flatten() for grad in grads]) * 2**30

    rounded, expected = gradients(copy.deepcopy(exact), True), gradients(exact, False)
    actual = gradients(peft.prepare_model_for_kbit_training(model), autocast)
    torch.testing.assert_close(actual, expected, rtol=0, atol=3 * (rounded - expected).abs().max().item())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_merging_needs_the_float_model_which_can_be_rounded_again(tmp_path, device, kind):
    base = humming.load_model(save_tiny(tmp_path / "source", kind), device, quantize="int8-g32")
    targets = ["c_attn", "c_proj"] if kind == "gpt2" else ATTENTION
    model = with_lora(base, targets, init_lora_weights=False)
    logits, weights = run(model).logits, dequantized(base)
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match=r"call model\.dequantize\(\) first"):
            model.merge_and_unload(safe_merge=safe_merge)
    assert run(model).logits.equal(logits)

    for name in [name for name in weights if name.endswith(".base_layer")]:
        adapter = base.get_submodule(name := name.removesuffix(".base_layer"))
        delta = adapter.lora_B.default.weight @ adapter.lora_A.default.weight  # alpha and r are equal
        weights[name] = weights.pop(f"{name}.base_layer") + delta.detach()
    assert_logits_match(base, tmp_path / "source", weights)
    model.dequantize()
    merged = model.merge_and_unload().eval()
    assert_logits_match(merged, tmp_path / "source", weights)

    merged.save_pretrained(tmp_path / "merged")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(device)
    opened.requires_grad_(False)  # as `merged` is; torch may otherwise choose other kernels
    assert not quantized_layers(opened) and run(opened).logits.equal(run(merged).logits)
    humming.quantize_model(merged, "int8-g32")
    assert len(quantized_layers(merged)) + 2 * len(expert_layers(merged)) == len(weights)
    assert_reopens(merged, tmp_path / "rounded")


def test_unloading_gives_the_quantized_model_back(tmp_path, device):
    base = humming.load_model(checkpoint(tmp_path, "llama", attention_bias=True), device)
    logits = run(base).logits
    model = with_lora(base, init_lora_weights=False)
    assert not run(model).logits.equal(logits)
    assert run(model.unload()).logits.equal(logits)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss"])
def test_a_copy_of_a_rounded_model_dequantizes_in_its_own_type(tmp_path, device, kind):
    original = transformers.AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path, kind)).to(device)
    model = humming.quantize_model(copy.deepcopy(original), "int8-h32")
    calls = []
    model.lm_head.register_forward_hook(partial(record, calls))
    for each, dtype in ((pickle.loads(pickle.dumps(model)).half(), torch.float16), (model, torch.float32)):
        for parameter in each.parameters():  # as PEFT prepares a model
            parameter.data = parameter.data.to(dtype)
        state = each.dequantize().state_dict()
        assert repr(each) == repr(original) and run(each).logits.dtype == dtype
        for name, tensor in original.state_dict().items():  # a step of int8, and the rotation's sum of 32 such errors
            torch.testing.assert_close(state[name], tensor.to(dtype), rtol=0, atol=tensor.abs().max().item() / 16)
    assert len(calls) == 1


def record(calls, *arguments):
    calls.append(None)


def test_what_cannot_be_dequantized_is_refused_and_stays(tmp_path):
    model = humming.load_model(save_tiny(tmp_path, "mixtral"), "cpu", quantize="int8")
    with pytest.raises(ValueError, match="dtype is torch.int8; accepted"):
        model.dequantize(torch.int8)
    model.model.layers[1].mlp.experts.moe.w2.bias = torch.ones(4, 64, dtype=torch.float16)
    with pytest.raises(ValueError, match="layers.1.mlp.experts has biases"):
        model.dequantize()
    assert len(quantized_layers(model)) == 9 and model.is_quantized


def test_an_offloaded_model_trains_but_is_not_dequantized(tmp_path, gpu):
    devices = {"model.embed_tokens": 0, "model.layers.0": 0, "model.layers.1": "cpu", "model.norm": 0}
    devices |= {"model.rotary_emb": 0, "lm_head": 0}
    folder = save_tiny(tmp_path, "mixtral")
    grads = []
    for place in ({"device": gpu}, {"device_map": devices}):
        model = humming.load_model(folder, quantize="int8", **place)
        weight = model.model.embed_tokens.weight.requires_grad_()
        grads += torch.autograd.grad(run(model).loss, weight)
    torch.testing.assert_close(*grads)
    with pytest.raises(ValueError, match="model.layers.1.* is offloaded"):
        model.dequantize()


def test_saving_an_adapter_leaves_no_copy_of_the_weights_on_the_gpu(tmp_path, gpu):
    model = with_lora(humming.load_model(save_tiny(tmp_path, "mixtral"), gpu, quantize="int8"), ATTENTION)
    logits, state = run(model).logits, model.state_dict()
    assert {each.device.type for each in state.values() if each.dtype == torch.int32} == {"cpu"}
    model.load_state_dict(state)
    assert run(model).logits.equal(logits)


def test_what_peft_leaves_out_is_reported(tmp_path):
    folder = save_tiny(tmp_path / "source", "qwen3_moe")
    load = partial(humming.load_model, folder, "cpu", quantize="int8")
    on_experts = {"target_parameters": ["experts.down_proj"]}
    with pytest.warns(UserWarning) as caught:
        with_lora(load(), ATTENTION, **on_experts).train()
    assert any("left out model.layers.0.mlp.experts.down_proj and 1 more" in str(each.message) for each in caught)
    with pytest.raises(ValueError, match="modules_to_save has lm_head, but its weight is quantized"):
        with_lora(load(), ATTENTION, modules_to_save=["lm_head"]).train()
    with_lora(load(quantize={"lm_head": None, "*": "int8"}), ATTENTION, modules_to_save=["lm_head"]).train()

    with_lora(load().dequantize(), ATTENTION, **on_experts).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="quantized experts take no adapters"), pytest.warns(RuntimeWarning):
        peft.PeftModel.from_pretrained(load(), tmp_path / "adapter")
