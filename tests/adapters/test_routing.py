"""Loaded models and `MoE.from_checkpoint` route as transformers does, and its own code runs where that could show."""

import copy
import pickle

import pytest
import torch

import humming
from humming.model import decoder
from humming.model.placement import Placement
from humming.model.routing import RoutedBlock, find_routing
from tests.adapters.test_from_pretrained import with_layer_on
from tests.modules.test_routed_moe import Operators
from tests.support.tiny import TOKENS, assert_reopens, assert_same, bits, edit_config, save_tiny, transformers

SPARSE = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
DEEPSEEK = SPARSE | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
DEEPSEEK |= {"n_shared_experts": 2, "routed_scaling_factor": 2.5, "norm_topk_prob": True, "num_key_value_heads": 2}
DEEPSEEK |= {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
KINDS = {
    "qwen3_moe": SPARSE | {"num_local_experts": 16, "norm_topk_prob": True},
    "qwen2_moe": SPARSE | {"num_experts": 12, "shared_expert_intermediate_size": 64, "norm_topk_prob": False},
    "deepseek_v3": DEEPSEEK,
    "gpt_oss": {"num_local_experts": 16, "num_experts_per_tok": 4},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
}
PREFIX = "model.layers.1.mlp"


def load(folder, kind, device="cpu", formats="int8", **changes):
    """Routers get logits of a few units, and biases that change their choice."""
    model = humming.load_model(save_tiny(folder, kind, **KINDS[kind] | changes), device, quantize=formats)
    for block in (layer.mlp for layer in model.model.layers):
        for name, tensor in router_of(block).state_dict().items():
            tensor.copy_(torch.randn(tensor.shape).half() * (1 if name == "bias" else 0.2))
    return model


def router_of(block):
    return block.router if hasattr(block, "router") else block.gate


def first(result):
    return result[0] if isinstance(result, tuple) else result


def calls_of(function, *arguments, **keywords):
    with torch.no_grad(), Operators() as seen:
        function(*arguments, **keywords)
    return seen.names


def count_routes(model, **keywords):
    return calls_of(model, TOKENS.to(model.device), **keywords).count("humming::route.no_grad")


def by_expert(weights, ids, count):
    return torch.zeros(len(ids), count, device=ids.device).scatter(1, ids.long(), weights.float())


def their_routing(router, x):
    """transformers' router in float32, and the tokens for which a little noise on x does not change its choice."""
    router, count = copy.deepcopy(router).float(), len(router.weight)
    inputs = [x.float() + size * torch.randn_like(x.float()) for size in [0] + [1e-4] * 4]
    with torch.no_grad():
        noisy = [by_expert(*router(each)[1:], count) for each in inputs]
    is_clear = torch.stack([(each != 0).eq(noisy[0] != 0).all(1) for each in noisy]).all(0)
    assert is_clear.float().mean() > 0.95
    return noisy[0], is_clear


def assert_routes_alike(router, x, weights, ids):
    """A logit sums 64 products in float32, which moves a weight by far less than 2^-14 of itself."""
    expected, is_clear = their_routing(router, x)
    actual = by_expert(weights, ids, len(router.weight))
    torch.testing.assert_close(actual[is_clear], expected[is_clear], rtol=2**-14, atol=0)


def their_output(block, x):
    """transformers' own block, with its router in float32 so that it makes no choice from rounded logits."""
    block, wide = copy.deepcopy(block).train(), copy.deepcopy(router_of(block)).float()
    router_of(block).forward = lambda x: wide(x.float())
    with torch.no_grad():
        return first(block(x[None]))[0]


def assert_outputs_alike(block, x, y):
    """Both sides have the same weights, and round at most eight times on any path, though at other places."""
    is_clear, expected = their_routing(router_of(block), x)[1], their_output(block, x)
    atol = 8 * torch.finfo(x.dtype).eps / 2 * expected.abs().max().item()
    torch.testing.assert_close(y[is_clear], expected[is_clear], rtol=0, atol=atol)


def hidden_states(device):
    return torch.randn(400, 64).to(device, torch.float16)


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_model_picks_the_experts_that_transformers_picks(tmp_path, device, kind):
    model, x, seen = load(tmp_path, kind, device), hidden_states(device), []
    block = model.get_submodule(PREFIX)
    assert count_routes(model) == 2
    handle = block.experts.moe.register_forward_pre_hook(lambda module, inputs: seen.extend(inputs[1:]))
    with torch.no_grad():
        y = first(block(x[None]))[0]
    handle.remove()
    assert_routes_alike(router_of(block), x, *(each[0] for each in seen))
    assert_outputs_alike(block, x, y)


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss"])
def test_saving_copying_and_dequantizing(tmp_path, kind):
    model = load(tmp_path / "source", kind)
    assert count_routes(assert_reopens(model, tmp_path / "saved")) == 2
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(other, model)
        assert count_routes(other) == 2
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    assert type(model.dequantize().get_submodule(PREFIX)) is type(plain.get_submodule(PREFIX))
    assert vars(model.get_submodule(PREFIX)).keys() <= vars(plain.get_submodule(PREFIX)).keys()
    humming.quantize_model(model, "int8")
    assert count_routes(model) == 2


def test_their_router_runs_while_anything_could_observe_it(tmp_path, device):
    model, seen = load(tmp_path, "qwen3_moe", device), []
    block, tokens = model.get_submodule(PREFIX), TOKENS.to(device)
    for register in (block.gate.register_forward_hook, block.experts.register_forward_pre_hook):
        with register(lambda *arguments: seen.append(arguments)):
            assert count_routes(model) == 1
    assert len(seen) == 2 and seen[0][2][2].dtype == torch.int64

    logits = model(tokens, output_router_logits=True).router_logits
    assert [each.shape for each in logits] == [(tokens.numel(), 16)] * 2
    assert count_routes(model, output_router_logits=True) == 0
    assert count_routes(model, output_hidden_states=True) == count_routes(model) == 2
    assert count_routes(model.train()) == 0 and count_routes(model.eval()) == 2
    with torch.autocast(device, torch.float16):
        assert count_routes(model) == 0
    torch.nn.utils.parametrize.register_parametrization(block.gate, "weight", torch.nn.Tanh())
    assert count_routes(model) == 1


@pytest.mark.parametrize("kind", ["qwen2_moe", "deepseek_v3"])
def test_an_offloaded_block_gives_the_same_bits(tmp_path, device, kind):
    folder = save_tiny(tmp_path / "source", kind, **KINDS[kind])
    whole = humming.load_model(folder, device, quantize="int8")
    options = {"device_map": with_layer_on("disk", device), "offload_folder": tmp_path / "offload"}
    model, tokens = humming.load_model(folder, quantize="int8", **options), TOKENS.to(device)
    assert count_routes(model) == 2 and model.get_submodule(PREFIX).gate.weight.is_meta
    assert torch.equal(model(tokens).logits, whole(tokens).logits)
    placement, experts = Placement(torch.device(device)), whole.get_submodule(PREFIX).experts  # as on a second GPU
    experts.register_forward_pre_hook(placement.before_call, with_kwargs=True)
    experts.register_forward_hook(placement.after_call)
    assert count_routes(whole) == 2


def test_changes_to_a_router_take_effect(tmp_path):
    block, x = load(tmp_path, "qwen3_moe").get_submodule(PREFIX), hidden_states("cpu")
    block.gate.top_k, block.gate.norm_topk_prob = 5, False
    block.gate.weight = torch.nn.Parameter(block.gate.weight.flip(0))
    y = block(x[None])[0]
    assert_outputs_alike(block, x, y.detach())
    assert torch.autograd.grad(y.float().square().sum(), block.gate.weight)[0].ne(0).all()


def test_adapters_on_the_router_and_the_shared_expert_count(tmp_path):
    peft = pytest.importorskip("peft")
    model, x = load(tmp_path, "qwen2_moe"), hidden_states("cpu")
    block, options = model.get_submodule(PREFIX), {"init_lora_weights": False, "r": 4}
    before = block(x[None])[0]
    targets = {"target_modules": ["shared_expert.up_proj"], "target_parameters": ["0.mlp.gate.weight"]}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**targets, **options)).eval()
    assert count_routes(adapted) == 1
    after = block(x[None])[0].detach()
    assert not torch.equal(after, before)
    assert_outputs_alike(block, x, after)


@pytest.mark.parametrize("kind", ["qwen2_moe", "deepseek_v3"])
def test_a_block_compiles_as_one_graph(tmp_path, device, kind):
    model, x = load(tmp_path, kind, device), hidden_states(device)[None]
    torch.compiler.reset()
    block = model.get_submodule(PREFIX)
    with torch.no_grad():
        assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


def test_a_block_that_computes_anything_else_is_left_alone(tmp_path):
    block = load(tmp_path, "deepseek_v3").get_submodule(PREFIX)
    kind, router_kind = type(block).__bases__[1], type(block.gate)
    del block.routing

    def is_matched(block_change=lambda y: y, router_change=lambda x: x):
        block.__class__ = type("Block", (kind,), {"forward": lambda self, x: block_change(kind.forward(self, x))})
        forward = {"forward": lambda self, x: router_kind.forward(self, router_change(x))}
        block.gate.__class__ = type("Router", (router_kind,), forward)
        return find_routing(block) is not None

    state = torch.get_rng_state()
    assert is_matched() and torch.equal(torch.get_rng_state(), state)
    assert not is_matched(block_change=lambda y: y * 1.001)
    assert not is_matched(block_change=lambda y: (y, y))
    assert not is_matched(router_change=lambda x: x * 1.001)
    block.gate.top_k = 40
    assert not is_matched()
    block.gate.top_k = 3
    block.norm = torch.nn.Identity()
    assert not is_matched()


# ---- The fused decoder ----


@pytest.mark.parametrize(
    ("kind", "formats", "slots"),
    [
        ("qwen3_moe", "int4-g32", 0),
        ("mixtral", "int4-g32", 0),
        ("qwen2_moe", "int4-g32", 2),
        ("qwen2_moe", {"*shared_expert.*": "int8", "*": "int4-g32"}, 0),
        ("qwen2_moe", {"*shared_expert.*": None, "*": "int4-g32"}, 0),
    ],
)
def test_the_decoder_runs_the_whole_layer(tmp_path, device, kind, formats, slots):
    model, x = load(tmp_path, kind, device, formats), hidden_states(device)
    before, layer = bits(model), model.model.layers[1]
    fused = decoder.Block(layer, None, 1).mlp
    assert isinstance(layer.mlp, RoutedBlock) and fused.shared_slots == slots
    assert fused.w13.weight.data_ptr() == layer.mlp.experts.moe.w13.weight.data_ptr()
    assert (decoder.Block(layer, None, 1).mlp is fused) == bool(slots)
    if fused.shared_expert is None:
        norm = decoder.norm_arguments(layer.post_attention_layernorm)
        assert calls_of(fused, x, **norm, residual=x) == ["humming::route.no_grad", "humming::fused_moe.no_grad"]
    with torch.no_grad():
        assert_outputs_alike(layer.mlp, x, fused(x))
    assert bits(model) == before


def test_the_decoder_sees_new_weights(tmp_path, device):
    model, x = load(tmp_path, "qwen2_moe", device, "int4-g32"), hidden_states(device)
    layer = model.model.layers[1]
    for part in ("experts", "shared_expert", "shared_expert_gate", "gate"):
        decoder.Block(layer, None, 1)
        layer.mlp.get_submodule(part).load_state_dict(model.model.layers[0].mlp.get_submodule(part).state_dict())
        with torch.no_grad():
            y = decoder.Block(layer, None, 1).mlp(x)
        assert_outputs_alike(layer.mlp, x, y)


# ---- from_checkpoint ----


@pytest.mark.parametrize("kind", KINDS)
def test_from_checkpoint_brings_the_router_and_the_shared_expert(tmp_path, device, kind):
    model, x = load(tmp_path / "source", kind, device, "int4-g32"), hidden_states(device)
    model.save_pretrained(tmp_path / "saved")
    prefix = PREFIX.replace("mlp", "block_sparse_moe") if kind == "mixtral" else PREFIX
    layer = humming.MoE.from_checkpoint(tmp_path / "saved", f"{prefix}.experts", device=device, router=True)
    assert layer.shared_slots == {"qwen2_moe": 2, "deepseek_v3": 2}.get(kind, 0)
    block, top_k = model.get_submodule(PREFIX), layer.router.top_k
    assert_routes_alike(router_of(block), x, *(each[:, :top_k] for each in layer.router(x)))
    assert_outputs_alike(block, x, layer(x))


def test_from_checkpoint_refuses_a_router_that_it_does_not_know(tmp_path):
    folder = tmp_path / "saved"
    load(tmp_path / "source", "deepseek_v3").save_pretrained(folder)
    for changes, message in [
        ({"n_group": 3}, "groups must be from 1 to 32, and divide the 16 experts"),
        ({"n_group": None}, "the config has no n_group"),
        ({"scoring_func": "softmax"}, "scoring_func 'softmax' is not supported"),
        ({"model_type": "qwen3_moe"}, "no use for the stored gate.e_score_correction_bias"),
        ({"model_type": "phimoe"}, "the router of the model_type 'phimoe' is known only to its model"),
    ]:
        edit_config(folder, **changes)
        with pytest.raises(ValueError, match=message):
            humming.MoE.from_checkpoint(folder, f"{PREFIX}.experts", router=True)
