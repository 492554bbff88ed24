"""`load_state_dict` with a part missing or spoiled: the layer is right, unchanged, or refuses to run."""

import copy

import pytest
import torch

from humming import Linear
from humming.quantize import quantize
from tests.support.moe_reference import random_moe, random_routing

K = 64


def make(kind, device, seed):
    """A layer with every part that its format can have, and arguments for it."""
    torch.manual_seed(seed)
    x = torch.randn(3, K, device=device).half()
    if kind.startswith("moe"):
        name, act_order = ("int4-g32-zp", True) if kind == "moe" else ("int8-aint8-astatic-azp", False)
        moe = random_moe(name, 2, K, K, torch.float16, device, seed, bias=True, act_order=act_order)
        return moe.module, (x, *random_routing(3, 2, 2, x.device))
    name = "int4-g32-zp-scale2:channel-aint8-astatic-azp"
    tensors = quantize(torch.randn(16, K).half(), name) | {"bias": torch.randn(16).half()}
    tensors |= {
        "input_scale": torch.rand(1) / 8,
        "input_zero_point": torch.tensor([seed]),
        "g_idx": torch.arange(K) % 2,
    }
    return Linear.from_quantized(tensors, name, device=device), (x,)


KINDS = ["linear", "moe", "moe-static"]


def incomplete_states(state):
    """Without each tensor, and without each projection."""
    for dropped in [*state, *("w13.", "w2.") * ("w2.weight" in state)]:
        yield {key: tensor for key, tensor in state.items() if not key.startswith(dropped)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_on_meta_runs_only_when_it_is_whole(device, kind):
    source, arguments = make(kind, device, 0)
    for state in incomplete_states(source.state_dict()):
        layer = copy.deepcopy(source).to("meta")
        with pytest.raises(RuntimeError, match=r"While loading|meta"):
            layer.load_state_dict(state, strict=False, assign=True)
            layer(*arguments)
        with pytest.raises(RuntimeError, match="meta"):
            layer(*arguments, out=torch.empty_like(source(*arguments)))
        layer.load_state_dict(source.state_dict(), assign=True)
        assert torch.equal(layer(*arguments), source(*arguments))


def test_a_layer_on_meta_needs_assign():
    source, _ = make("linear", "cpu", 0)
    with pytest.raises(RuntimeError, match=r"meta device.*pass assign=True"):
        copy.deepcopy(source).to("meta").load_state_dict(source.state_dict())


def spoiled_states(state):
    for key, tensor in state.items():
        yield state | {key: torch.cat([tensor, tensor], -1)}
        if tensor.is_floating_point():
            yield state | {key: torch.full_like(tensor, torch.nan)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("assign", [False, True])
def test_a_refused_load_changes_nothing(device, kind, assign):
    (layer, arguments), state = make(kind, device, 0), make(kind, device, 1)[0].state_dict()
    before, expected = copy.deepcopy(layer.state_dict()), layer(*arguments)
    for wrong in [*incomplete_states(state), state | {"w2.lora": torch.ones(1)}, *spoiled_states(state)]:
        with pytest.raises(RuntimeError, match=r"While loading|key\(s\) in state_dict"):
            layer.load_state_dict(wrong, assign=assign)
    for wrong in spoiled_states(state):
        with pytest.raises(RuntimeError, match=r"While loading 0\."):
            torch.nn.Sequential(layer).load_state_dict({f"0.{key}": t for key, t in wrong.items()}, False, assign)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(layer(*arguments), expected)


def test_one_projection_loads_alone(device):
    layer, source = (make("moe-static", device, seed)[0] for seed in (0, 1))
    before, state = layer.state_dict(), {k: t for k, t in source.state_dict().items() if k.startswith("w2.")}
    report = layer.load_state_dict(state, strict=False)
    assert (set(report.missing_keys), report.unexpected_keys) == (before.keys() - state.keys(), [])
    torch.testing.assert_close(layer.state_dict(), before | state, rtol=0, atol=0)
