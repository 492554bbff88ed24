"""A tiny model of each architecture either matches its float twin in transformers, or is refused by name.

HUMMING_ARCHITECTURES=all runs every causal and image-text type, and a list of model types runs those.
"""

import json
import os
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import humming
from humming import cli
from humming.model.experts import is_transposed, projection_names
from humming.schema import CheckpointError
from tests.support import writers
from tests.support.architectures import CLASS_NAMES, NOT_BUILT, NOT_RUN, tiny_model
from tests.support.tiny import bits, expert_layers, quantized_layers, transformers

USUAL = "deepseek_v32 deepseek_v4 glm_moe_dsa kimi_k25 llama4 mamba nemotron_h phimoe qwen3_vl_moe"
CHOSEN = os.environ.get("HUMMING_ARCHITECTURES", USUAL)
KINDS = sorted(CLASS_NAMES) if CHOSEN == "all" else CHOSEN.split()
TOKENS = torch.randint(3, 64, (2, 12), generator=torch.Generator().manual_seed(0))

# Their experts compute something that `MoE` does not. The patterns leave those in 16 bits.
OTHER_EXPERTS = {"dbrx": "experts", "ergo": "experts", "jetmoe": "*put_linear", "muse_spark": "experts"}
# RWKV changes these weights when it is first called.
RESCALED = ("attention.output", "feed_forward.value")

pytestmark = pytest.mark.filterwarnings("ignore:.*decoded to 16 bits")


@pytest.fixture(params=KINDS)
def kind(request):
    if request.param not in CLASS_NAMES or request.param in NOT_BUILT:
        pytest.skip(NOT_BUILT.get(request.param, f"transformers {transformers.__version__} lacks this architecture"))
    return request.param


@pytest.fixture
def source(kind, tmp_path):
    tiny_model(kind).save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def logits(model):
    tokens = TOKENS.to(model.device)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)  # a diffusion model draws its own noise
    with torch.no_grad():
        return model(input_ids=tokens, use_cache=False, **more).logits.float()


def float_weights(model, twin):
    """Each quantized weight of `model`, as `twin` arranges it."""
    weights = {f"{name}.weight": layer.weight.float() for name, layer in quantized_layers(model).items()}
    for name, moe in expert_layers(model).items():
        module, (w13, w2) = twin.get_submodule(name), moe.dequantize()
        if not getattr(module, "is_concatenated", True):
            w13 = torch.stack(w13.chunk(2, 1), 2).flatten(1, 2)
        for leaf, weight in zip(projection_names(module), (w13, w2), strict=True):
            weights[f"{name}.{leaf}"] = weight.mT if is_transposed(module) else weight
    return weights


def assert_matches_twin(kind, model, folder, steps, run=logits):
    """Each weight is within `steps` of int8 of the twin's. The unit for logits is the error of torch's 16-bit run."""
    exact, plain = (
        type(model).from_pretrained(folder, dtype=dtype, experts_implementation="eager").to(model.device)
        for dtype in (torch.float32, model.config.dtype)
    )
    weights, state = float_weights(model, exact), model.state_dict()
    assert weights
    for name, tensor in plain.state_dict().items():
        if name in weights:
            atol = (steps / 127 + 2**-10) * tensor.abs().max().item()
            torch.testing.assert_close(
                weights[name], tensor.float(), rtol=0, atol=atol, msg=partial("{}: {}".format, name)
            )
        elif name in state:
            torch.testing.assert_close(
                state[name],
                tensor,
                rtol=0,
                atol=0,
                check_dtype=not name.endswith("bias"),
                msg=partial("{}: {}".format, name),
            )
    for twin in (exact, plain):
        for name, weight in weights.items():
            module, _, leaf = name.rpartition(".")
            new = torch.nn.Parameter(weight.to(twin.get_parameter(name).dtype).contiguous())
            setattr(twin.get_submodule(module), leaf, new)
    if kind not in NOT_RUN:
        expected = run(exact)
        torch.testing.assert_close(run(model), expected, rtol=0, atol=3 * (run(plain) - expected).abs().max().item())
    return plain


def assert_dequantizes(kind, model, twin):
    """The float model is the twin, once both compute their experts alike."""
    assert model.dequantize() is model and not quantized_layers(model) and not expert_layers(model)
    state = model.state_dict()
    assert not any("quantiz" in key for key in vars(model.config).keys() - vars(twin.config).keys())
    for name, tensor in twin.state_dict().items():
        assert state[name].to(tensor.dtype).equal(tensor), name
    model.set_experts_implementation("eager")
    assert kind in NOT_RUN or logits(model).equal(logits(twin.requires_grad_(False)))


def assert_saves(kind, model, folder):
    model.save_pretrained(folder)
    opened = humming.load_model(folder, model.device.type)
    assert type(opened) is type(model) and bits(opened) == bits(model)
    assert kind in NOT_RUN or logits(opened).equal(logits(model))


def test_rounding(kind, source, device, tmp_path):
    formats = {"*": "int8"}
    if kind in OTHER_EXPERTS:
        with pytest.raises(CheckpointError, match=r"Expert\w* cannot be quantized"):
            humming.load_model(source, device, quantize=formats)
        formats = {OTHER_EXPERTS[kind]: None} | formats
    if kind == "rwkv":
        with pytest.raises(RuntimeError, match="would change the weight of a quantized layer"):
            logits(humming.load_model(source, device, quantize=formats))
        formats = dict.fromkeys(RESCALED) | formats
    model = humming.load_model(source, device, quantize=formats)
    twin = assert_matches_twin(kind, model, source, steps=16)  # the best scale may clip the largest weight of a row
    assert_saves(kind, model, tmp_path / "saved")
    assert_dequantizes(kind, model, twin)


@pytest.mark.parametrize("kind", ["gemma3", "llava", "qwen2_5_vl", "qwen3_vl_moe"])
def test_vision_tower(kind, source, device):
    model = humming.load_model(source, device, quantize="int8")
    assert any("vis" in name for name in quantized_layers(model))
    config, more = model.config.vision_config, {}
    if kind.startswith("qwen"):
        pixels = torch.randn(16, 3 * config.temporal_patch_size * config.patch_size**2)
        more = {"image_grid_thw": torch.tensor([[1, 4, 4]], device=device)}
    else:
        pixels = torch.randn(1, 3, config.image_size, config.image_size)

    def features(each):
        with torch.no_grad():
            return each.get_image_features(pixels.half().to(device, each.dtype), **more).pooler_output[0].float()

    assert_matches_twin(kind, model, source, steps=16, run=features)


def write_int8(source, folder):
    """Quantizes every stored matrix, routers and embeddings too. `source` then holds exactly their decoded values."""
    tensors, stored = load_file(source / "model.safetensors"), {}
    config = json.loads((source / "config.json").read_bytes())
    for name, tensor in tensors.items():
        stored[name] = tensor
        is_conv1d = ".c_" in name and config["model_type"] in ("gpt2", "gpt-sw3", "openai-gpt")
        is_rescaled = config["model_type"] == "rwkv" and name.removesuffix(".weight").endswith(RESCALED)
        is_matrix = name.endswith(".weight") and tensor.dim() == 2 and tensor.is_floating_point()
        if is_matrix and not (is_conv1d or is_rescaled):
            scale = (tensor.float().abs().amax(1, keepdim=True).clamp_min(2**-6) / 127).log2().ceil().exp2()
            stored |= {name: (tensor / scale).round().to(torch.int8), f"{name}_scale": scale}
            tensors[name] = (stored[name] * scale).to(tensor.dtype)
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    groups = {"group_0": {"targets": ["Linear", "Embedding"], "weights": weights}}
    quantization = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    folder.mkdir()
    writers.write_json(folder / "config.json", config | {"quantization_config": quantization})
    writers.write_tensors(folder / "model.safetensors", stored)
    writers.write_tensors(source / "model.safetensors", tensors)
    return folder


def test_checkpoint(kind, source, device, tmp_path):
    folder = write_int8(source, tmp_path / "int8")
    assert cli.main(["inspect", str(folder), "--device", device]) == 0
    model = humming.load_model(folder, device)
    assert_matches_twin(kind, model, source, steps=0)
    assert_saves(kind, model, tmp_path / "saved")
