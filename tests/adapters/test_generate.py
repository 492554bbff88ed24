"""`humming.generate` against transformers' own logits and loop."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import humming
from humming.model import decoder
from tests.support.tiny import (
    TOKENS,
    assert_reopens,
    assert_same,
    bits,
    dequantized,
    float_twin,
    quantize_files,
    quantized_layers,
    save_tiny,
    transformers,
)

DECLINED = "generating with transformers' own loop"
pytestmark = pytest.mark.filterwarnings(f"error:{DECLINED}")

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None, "pad_token_id": 0}
ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [4.0] * 4, "partial_rotary_factor": 0.5}
PHI3 = {"head_dim": 16, "original_max_position_embeddings": 32, "rope_parameters": LONGROPE}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
# A model's type, the changes to its config, and its formats.
CASES = {
    "llama": ("llama", {"rope_parameters": LLAMA3 | SCALED}, "int4-g32-zp"),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, "nvfp4"),
    "gelu": ("llama", {"hidden_act": "gelu", "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "int8"),
    "mixed": ("llama", {}, {"k_proj": "int8", "layers.0.mlp.up_proj": None, "o_proj": None, "*_proj": "int4-g32"}),
    "float": ("llama", {"num_key_value_heads": 4}, None),
    "mistral": ("mistral", {"sliding_window": 5}, "int4-g32"),
    "ministral": ("ministral", ALTERNATING, "int4-g32"),
    "qwen2": ("qwen2", ALTERNATING | {"use_sliding_window": True}, "fp8"),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "yarn"} | SCALED}, "int3-g32"),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}, "int4-g32"),
    "phi3": ("phi3", PHI3, "int4-g32"),
    "mixtral": ("mixtral", {}, "int4-g32"),
    "qwen2_moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 32}, "int4-g32"),
    "qwen3_moe": ("qwen3_moe", {}, "int4-g32"),
}


def load(folder, device, case="llama", **changes):
    kind, options, formats = CASES[case]
    return humming.load_model(
        save_tiny(folder, kind, **copy.deepcopy(GROUPED | options | changes)), device, quantize=formats
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), attention_bias=True, **GROUPED)


@pytest.fixture
def model(folder, device):
    return humming.load_model(folder, device, quantize="int4-g32-zp")


class Force:
    """Records the logits of each step, and makes `tokens` the text."""

    def __init__(self, tokens):
        self.tokens, self.logits = tokens, []

    def __call__(self, text, logits):
        self.logits.append(logits)
        return torch.full_like(logits, -torch.inf).scatter(1, self.tokens[:, text.shape[1], None], 0)


def forced_logits(model, tokens=TOKENS, length=8, padding=(0, 0), generate=humming.generate):
    tokens = tokens.to(model.device)
    force, mask = Force(tokens), (torch.arange(length) >= torch.tensor(padding)[:, None]).long().to(model.device)
    text = generate(
        model, tokens[:, :length], attention_mask=mask, logits_processor=[force], max_length=tokens.shape[1]
    )
    assert text.equal(tokens)
    return torch.stack(force.logits, 1)


def assert_logits_match(model, twins, tokens=TOKENS, length=8, padding=(0, 0)):
    """The reference is a float32 forward pass over each text, without padding. The unit is as in tests/support."""
    actual = forced_logits(model, tokens, length, padding)
    texts = [text[None, pad:-1].to(model.device) for text, pad in zip(tokens, padding, strict=True)]
    exact, plain = ([twin(text, use_cache=False).logits[0].float() for text in texts] for twin in twins)
    unit = (torch.cat(plain) - torch.cat(exact)).abs().max().item()
    expected = torch.stack([logits[length - tokens.shape[1] :] for logits in exact])
    torch.testing.assert_close(actual, expected, rtol=0, atol=3 * unit)


def twins_of(model, folder):
    return float_twin(folder, dequantized(model), model.dtype, model.device)


@pytest.mark.parametrize("case", CASES)
def test_logits_of_each_family(tmp_path, device, case):
    model = load(tmp_path, device, case)
    twins, before = twins_of(model, tmp_path), bits(model)
    assert_logits_match(model, twins, padding=(3, 0))
    assert_logits_match(model, twins, TOKENS[:1], 7, [0])
    assert bits(model) == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_any_lengths_and_padding_while_the_cache_grows(folder, device, dtype, monkeypatch):
    monkeypatch.setattr(decoder, "GROWTH", 2)
    model = humming.load_model(folder, device, dtype, "int4-g32")
    twins = twins_of(model, folder)

    @settings(max_examples=10)
    @given(st.data(), st.integers(1, 20), st.integers(1, 30), st.integers(1, 3))
    def check(data, length, count, batch):
        padding = data.draw(st.lists(st.integers(0, length - 1), min_size=batch, max_size=batch))
        tokens = torch.randint(96, (batch, length + count), generator=torch.Generator().manual_seed(length))
        assert_logits_match(model, twins, tokens, length, padding)

    check()
    assert_logits_match(model, twins, TOKENS.repeat(1, 2), 2, (1, 0))  # outgrows 16 slots, and then 32


def character_tokenizer():
    from tokenizers import Tokenizer, decoders, models

    tokenizer = Tokenizer(models.BPE({chr(32 + i): i for i in range(96)}, []))
    tokenizer.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 1},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2},
        {"do_sample": True, "eos_token_id": list(range(40, 70)), "min_new_tokens": 2},
        {"do_sample": True, "stop_strings": list("ABCDEFGHIJKLMNOPQRSTUVWXYZ")},
        {"cache_implementation": "static"},
    ],
    ids=str,
)
def test_tokens_are_those_of_transformers(model, options):
    """Both loops get the same logits, which depend on the text alone. Else rounding could change a close choice."""
    table = torch.randn(96, 96, device=model.device)
    model.generation_config.update(**{"max_new_tokens": 12} | options)
    keywords = {"input_ids": TOKENS[:, :4].to(model.device), "disable_compile": True}
    if "stop_strings" in options:
        keywords |= {"stop_strings": options["stop_strings"], "tokenizer": character_tokenizer()}

    class First(transformers.LogitsProcessorList):
        def __call__(self, text, logits):
            return super().__call__(text, table[text.sum(1) % 96])

    prepare = model._get_logits_processor
    model._get_logits_processor = lambda **arguments: First(prepare(**arguments))
    results = []
    for generate in (type(model).generate, humming.generate):
        torch.manual_seed(1)
        results.append((generate(model, streamer=(streamer := Streamer()), **keywords).tolist(), streamer))
    assert results[0] == results[1]
    if options.keys() & {"eos_token_id", "stop_strings"}:
        assert len(results[0][0][0]) < 4 + 12


def test_a_prompt_on_the_cpu(folder, gpu):
    model = humming.load_model(folder, gpu, quantize="int4-g32")
    expected = humming.generate(model, TOKENS.to(model.device), max_new_tokens=5)
    assert humming.generate(model, TOKENS, max_new_tokens=5).equal(expected.cpu())


def test_threads_share_a_model(model):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(forced_logits, [model] * 3))
    assert [each.equal(forced_logits(model)) for each in results] == [True] * 3


def test_steps_are_replays_of_one_graph(folder, gpu, monkeypatch):
    model, calls = humming.load_model(folder, gpu, quantize="int4-g32"), []
    advance = decoder.Decoder.advance
    monkeypatch.setattr(decoder.Decoder, "advance", lambda self: calls.append(1) or advance(self))
    replayed = forced_logits(model)
    assert len(calls) == 2  # one real step, and the capture
    monkeypatch.setattr(decoder.Decoder, "advance_and_capture", advance)
    assert forced_logits(model).equal(replayed)


def test_layers_are_joined_once_and_no_weight_is_held_twice(model):
    weights = {name: weakref.ref(layer._packed("weight")) for name, layer in quantized_layers(model).items()}
    forced_logits(model)
    kept = {name.rpartition(".")[2] for name, weight in weights.items() if weight() is not None}
    assert kept == {"o_proj", "down_proj", "lm_head"}

    layer = model.model.layers[0]
    joined = [weakref.ref(each._buffers.joined.module) for each in (layer.self_attn.q_proj, layer.mlp.up_proj)]
    forced_logits(model)
    assert [each() is not None for each in joined] == [True, True]
    model(TOKENS.to(model.device))
    gc.collect()
    assert [each() for each in joined] == [None, None]


def test_the_model_stays_what_it_was(model, tmp_path):
    original, logits = copy.deepcopy(model), forced_logits(model)
    for use in (
        lambda: model,
        lambda: assert_reopens(model, tmp_path),
        lambda: copy.deepcopy(model),
        lambda: pickle.loads(pickle.dumps(model)),
        lambda: model.to("cpu").to(original.device),
    ):
        with torch.inference_mode():
            assert forced_logits(model).equal(logits)
        assert_same(use(), original)
    forced_logits(model)
    x = torch.ones(1, 2, 64, dtype=model.dtype, device=model.device, requires_grad=True)
    assert torch.equal(*(torch.autograd.grad(each(inputs_embeds=x).logits.sum(), x)[0] for each in (model, original)))


@pytest.mark.parametrize("scheme", ["gptq", "awq"])
def test_a_checkpoint_comes_back_with_the_same_bits(tmp_path, device, scheme):
    quantize_files(save_tiny(tmp_path / "source", **GROUPED), tmp_path, scheme)
    model = humming.load_model(tmp_path, device)
    original = copy.deepcopy(model)
    assert_logits_match(model, twins_of(model, tmp_path / "source"))
    assert_same(model, original)


@pytest.mark.parametrize("formats", ["int8-aint8", "fp8-afp8", "mxfp4", "int4-g32-h32"])
def test_other_formats_come_back_and_stay_as_close_to_the_float_model(folder, device, formats):
    """The unit is the error of the same layers in transformers' own loop."""
    model = humming.load_model(folder, device, quantize=formats)
    exact = float_twin(folder, {}, model.dtype, model.device)[0](TOKENS[:, :-1].to(model.device)).logits[:, 7:]
    before, unit = bits(model), (forced_logits(model, generate=type(model).generate) - exact).abs().max().item()
    torch.testing.assert_close(forced_logits(model), exact, rtol=0, atol=2 * unit)
    assert bits(model) == before


def load_other_weights(model):
    model.load_state_dict({name: each.flip(0) for name, each in model.state_dict().items()})


def swap(module, first, second):
    module._modules[first], module._modules[second] = module._modules[second], module._modules[first]


@pytest.mark.parametrize(
    "change",
    [
        load_other_weights,
        lambda model: model.model.layers[0].self_attn.v_proj.bias.data.add_(1),
        lambda model: swap(model.model.layers[0].mlp, "gate_proj", "up_proj"),
        lambda model: setattr(
            model.model.layers[0].mlp, "down_proj", copy.deepcopy(model.model.layers[1].mlp.down_proj)
        ),
    ],
    ids=["weights", "bias", "order", "down"],
)
def test_a_change_after_joining_counts(model, change):
    never_joined, before = copy.deepcopy(model), forced_logits(model)
    change(model), change(never_joined)
    assert (after := forced_logits(model)).equal(forced_logits(never_joined))
    assert not after.equal(before)


def assert_declined(model, reason, **keywords):
    keywords = {"input_ids": TOKENS[:1].to(model.device), "max_new_tokens": 10} | keywords
    expected = model.generate(**copy.deepcopy(keywords))
    with pytest.warns(UserWarning, match=f"{DECLINED}.*{reason}"):
        actual = humming.generate(model, **keywords)
    assert type(actual) is type(expected)
    assert getattr(actual, "sequences", actual).equal(getattr(expected, "sequences", expected))


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"return_dict_in_generate": True}, "return_dict_in_generate"),
        ({"past_key_values": transformers.DynamicCache()}, "past_key_values"),
        ({"input_ids": None, "inputs_embeds": torch.ones(1, 3, 64, dtype=torch.float16)}, "inputs_embeds"),
    ],
)
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_call_that_does_not_suit(folder, keywords, reason):
    assert_declined(humming.load_model(folder, "cpu", quantize="int4-g32"), reason, **keywords)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.model.norm.register_forward_hook(lambda _, args, y: -y), "model.norm has a hook"),
        (lambda model: setattr(model.model.norm, "forward", torch.neg), "forward of model.norm"),
        (lambda model: setattr(model, "lm_head", Doubled(64, 96).half().eval()), "lm_head is a .*Doubled"),
        (lambda model: model.model.layers[1].add_module("extra", torch.nn.Tanh()), "layers.1.extra"),
        (lambda model: model.train(), "training mode"),
        (lambda model: model.float(), "float32"),
        (lambda model: setattr(model.config, "sliding_window", 4), "kind of attention"),
        (lambda model: setattr(model.config, "is_causal", False), "is_causal"),
    ],
)
def test_a_changed_model_does_not_suit(folder, change, reason):
    model = humming.load_model(folder, "cpu", quantize="int4-g32")
    forced_logits(model)
    change(model)
    assert_declined(model, reason)


def test_other_models_do_not_suit(tmp_path):
    granite = save_tiny(tmp_path / "granite", "granite", residual_multiplier=0.5)  # has exactly Llama's modules
    assert_declined(humming.load_model(granite, "cpu", quantize="int8"), "GraniteForCausalLM")
    assert_declined(load(tmp_path / "phi3", "cpu", "phi3"), "longrope rope changes at 32")
    assert_declined(load(tmp_path / "dynamic", "cpu", "gelu", max_position_embeddings=30), "dynamic rope changes at 30")
    assert_declined(humming.load_model(save_tiny(tmp_path / "moe", "mixtral"), "cpu"), "MixtralExperts")
    with pytest.raises(TypeError, match="generates text, got Linear"):
        humming.generate(torch.nn.Linear(2, 2))


def test_asking_for_hidden_states_does_not_spoil_a_model(model):
    before = forced_logits(model)
    model(TOKENS.to(model.device), output_hidden_states=True)
    assert forced_logits(model).equal(before)
