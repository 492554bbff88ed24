"""When SM120's block-scaled kernels are planned, and the check that a GPU must pass before it uses them."""

import warnings

import pytest
import torch

import humming
from humming import _device, _planner, planner
from humming._functional import block_scaled
from humming.cli.info import describe_block_scaled
from humming.planner import GPUS, Plan, built_kernels, legal_launches
from tests.support.reference import DTYPES, assert_output, random_layer, skip_if_unsupported

FORMATS = [*block_scaled.FORMATS, "fp8-afp8", "fp8-block-afp8-ag128", "nvfp4-anvfp4-astatic"]
FORCED = Plan(family="block-scaled")
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


def families(name, **keywords):
    return {launch.plan.family for launch in legal_launches(name, 200, 256, 512, **keywords)}


@pytest.mark.parametrize("experts", [0, 8])
@pytest.mark.parametrize("name", FORMATS)
def test_only_sm120_plans_them(name, experts):
    for plan in (None, Plan(batch_invariant=True), Plan(fast_accumulation=True)):
        assert families(name, gpu="RTX 5090", experts=experts, plan=plan) == {"block-scaled"}
    assert families(name, gpu="RTX 5090", experts=experts, plan=Plan(family="mma.sync")) == {"mma.sync"}
    for gpu in ("RTX 4090", "H200", "B200"):
        assert "block-scaled" not in families(name, gpu=gpu, experts=experts)
        assert not families(name, gpu=gpu, experts=experts, plan=FORCED)


@pytest.mark.parametrize(
    "name", ["nvfp4", "mxfp4-afp8-ag32-apow2", "mxfp8-afp8-ag32", "fp8-g32-afp8-ag32-apow2", "fp8-afloat8e5m2"]
)
def test_other_codes_and_scales_keep_mma_sync(name):
    assert families(name, gpu="RTX 5090") == {"mma.sync"}
    assert not families(name, gpu="RTX 5090", plan=FORCED)


def test_the_check_has_a_format_for_each_codec():
    kernels = _planner.kernels()
    chosen = [
        kernels[legal_launches(name, tokens, 128, 512, gpu="RTX 5090", plan=Plan(tokens=tokens, split=1))[0].kernel]
        for name in block_scaled.FORMATS
        for tokens in block_scaled.TOKENS
    ]
    assert {row["codec"] for row in chosen} == {row["codec"] for row in kernels if row["family"] == "block-scaled"}


def test_the_check_passes_kernels_that_are_right(device):
    """Hopper's wgmma kernels, and the CPU, stand in for the block-scaled ones."""
    if device == "cuda" and _device.gpu_profile().arch != 90:
        pytest.skip("needs a second family with the same tiles")
    assert block_scaled.find_fault(torch.device(device), "wgmma") is None


@pytest.fixture
def sm120(monkeypatch):
    """A pretended SM120, whose check runs on the CPU. Gives the list of the GPUs that were told to use the kernels."""
    told = []
    find_fault = block_scaled.find_fault
    monkeypatch.delenv("HUMMING_BLOCK_SCALED", raising=False)
    monkeypatch.setattr(_device, "_profile", lambda index: GPUS["RTX 5090"])
    monkeypatch.setattr(_device, "block_scaled_obstacles", {})
    monkeypatch.setattr(planner, "built_architectures", lambda: ["90a", "120f"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 1))
    monkeypatch.setattr(torch.ops.humming, "_prefer_block_scaled", told.append)
    monkeypatch.setattr(block_scaled, "find_fault", lambda device: find_fault(CPU))
    return told


def planned_here(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        return families("nvfp4-anvfp4")


def test_a_gpu_that_passes_uses_them(sm120, monkeypatch):
    state = torch.get_rng_state()
    with warnings.catch_warnings(), torch.device("meta"), torch.autocast("cpu"):
        warnings.simplefilter("error")
        block_scaled.prepare(humming.QuantConfig.parse("int4-g128"), CUDA)
        assert sm120 == []
        for _ in range(2):
            block_scaled.prepare(humming.QuantConfig.parse("fp8-afp8"), CUDA)
    assert sm120 == [0] and torch.equal(state, torch.get_rng_state())
    assert planned_here(monkeypatch) == {"block-scaled"}
    assert describe_block_scaled(CUDA).startswith("used")


def one_wrong_output(y):
    y[-1, 5] += y[1:, 5].abs().max() / 20
    return y


def refuse(y):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (one_wrong_output, "differs in 1 of"),
        (lambda y: y.nan_to_num(), "differs in 128 of"),
        (lambda y: y.index_fill(0, torch.tensor([1]), torch.nan), "differs in 128 of"),
        (refuse, "raised: no kernel image"),
    ],
)
@pytest.mark.parametrize("name", block_scaled.FORMATS)
def test_a_gpu_that_fails_warns_once_and_keeps_mma_sync(sm120, monkeypatch, name, fault, message):
    multiply = block_scaled._multiply

    def faulty(x, weight, config, family, *tokens):
        y = multiply(x, weight, config, family, *tokens)
        return fault(y) if family == "block-scaled" and config.quant == humming.QuantConfig.parse(name) else y

    monkeypatch.setattr(block_scaled, "_multiply", faulty)
    with pytest.warns(RuntimeWarning, match=f"failed their check on cuda:0: {name} .*{message}") as caught:
        assert not block_scaled.is_used(CUDA)
        assert not block_scaled.is_used(CUDA)
    assert len(caught) == 1 and sm120 == []
    assert planned_here(monkeypatch) == {"mma.sync"}
    assert describe_block_scaled(CUDA).startswith(f"not used: {name}")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reason", ["HUMMING_BLOCK_SCALED is 0", "only PTX"])
def test_the_check_does_not_run_where_they_are_ruled_out(sm120, monkeypatch, reason):
    monkeypatch.setattr(block_scaled, "find_fault", lambda device: pytest.fail("the check ran"))
    monkeypatch.setenv("HUMMING_BLOCK_SCALED", "off")
    with pytest.raises(ValueError, match="HUMMING_BLOCK_SCALED must be 0 or 1, got 'off'"):
        block_scaled.is_used(CUDA)
    monkeypatch.setenv("HUMMING_BLOCK_SCALED", "1" if reason == "only PTX" else "0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (13, 0))
    assert reason in block_scaled.obstacle(CUDA) and sm120 == []


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_they_run_on_sm120_and_are_refused_elsewhere(gpu, name, dtype):
    skip_if_unsupported(dtype, gpu, name)
    layer, weight = random_layer(name, 200, 456, dtype, gpu, bias=True)
    x = torch.randn(300, 456, device=gpu).to(dtype)
    if not block_scaled.has_instructions(x.device):
        layer.plan = FORCED.code
        with pytest.raises(ValueError, match="no legal plan"):
            layer(x)
        return
    assert block_scaled.obstacle(x.device) is None
    for launch in {each.kernel: each for each in legal_launches(name, 300, 200, 456, dtype=dtype)}.values():
        assert built_kernels()[launch.kernel].startswith("block-scaled")
        layer.plan = launch.plan.code
        assert_output(layer(x), layer, x, weight)
