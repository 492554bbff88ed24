"""`quantize_model` on modules that are already in memory."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import humming
from tests.support.tiny import (
    TOKENS,
    VOCABULARY,
    assert_same,
    bits,
    expert_layers,
    quantized_layers,
    save_tiny,
    transformers,
)

WIDTH = 64


class DiffusionBlock(nn.Module):
    """Like a diffusion transformer, it has modulation, layers in lists, and a cast to `weight.dtype`."""

    def __init__(self):
        super().__init__()
        self.patch = nn.Conv2d(4, WIDTH, 2, 2)
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 2 * WIDTH))
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.to_out = nn.ModuleList([nn.Linear(WIDTH, 100), nn.Linear(100, 16, bias=False)])

    def forward(self, image, time):
        x = self.patch(image).flatten(2).mT
        shift, scale = self.modulation(time.to(self.modulation[1].weight.dtype))[:, None].chunk(2, -1)
        x = F.layer_norm(x, [WIDTH]) * (1 + scale) + shift
        x = x + self.attention(x, x, x)[0]
        return self.to_out[1](F.gelu(self.to_out[0](x)))


def diffusion():
    return DiffusionBlock(), {"image": torch.randn(2, 4, 8, 8), "time": torch.randn(2, WIDTH)}, 3


def encoder():
    """In evaluation mode, torch's fused path multiplies by the layers' weights itself."""
    return nn.TransformerEncoderLayer(WIDTH, 2, 96, batch_first=True), {"src": torch.randn(2, 5, WIDTH)}, 2


def t5():
    config = transformers.T5Config(vocab_size=VOCABULARY, d_model=WIDTH, d_kv=32, d_ff=96, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config), {"input_ids": TOKENS, "decoder_input_ids": TOKENS}, 17


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 96}
    sizes = {f"{part}_{key}": value for part in ("encoder", "decoder") for key, value in sizes.items()}
    ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(vocab_size=VOCABULARY, d_model=WIDTH, max_source_positions=8, **sizes, **ids)
    inputs = {"input_features": torch.randn(2, 80, 16), "decoder_input_ids": TOKENS}
    return transformers.WhisperForConditionalGeneration(config), inputs, 17


def run(model, inputs):
    like = next(model.parameters())
    inputs = {name: x.to(like if x.is_floating_point() else like.device) for name, x in inputs.items()}
    with torch.no_grad():
        output = model(**inputs)
    return getattr(output, "logits", output).float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("make", [diffusion, encoder, t5, whisper])
def test_any_module_matches_its_float_twin(tmp_path, device, make, dtype):
    """The unit is the error of torch's own 16-bit layers, as in `assert_logits_match`."""
    model, inputs, count = make()
    twin = copy.deepcopy(model.eval().to(device, dtype)).float()
    assert humming.quantize_model(model, "int8-g32") is model
    assert len(layers := quantized_layers(model)) == count
    for name, layer in layers.items():
        source = twin.get_submodule(name)
        torch.testing.assert_close(
            layer.dequantize(), source.weight, rtol=0, atol=source.weight.abs().max().item() / 127
        )
        source.weight = nn.Parameter(layer.dequantize())
    expected = run(twin, inputs)
    unit = (run(twin.bfloat16(), inputs) - expected).abs().max().item()
    torch.testing.assert_close(run(model, inputs), expected, rtol=0, atol=3 * unit)

    if isinstance(model, transformers.PreTrainedModel):
        model.save_pretrained(tmp_path)
        for opened in (humming.load_model(tmp_path, device), type(model).from_pretrained(tmp_path).to(device)):
            assert bits(opened) == bits(model)
            assert run(opened, inputs).equal(run(model, inputs))


@pytest.mark.parametrize(
    ("kind", "name", "is_recorded"),
    [
        ("gpt2", "nvfp4", True),
        ("gpt2", "int4-g32-scale:bfloat16", True),
        ("gpt_oss", "mxfp4", True),
        ("gpt2", "int8-g32", False),
        ("gpt_oss", "int4-g32-fzp-scale:float32", False),
    ],
)
def test_a_float32_model_reopens_in_the_type_of_its_layers(tmp_path, device, kind, name, is_recorded):
    """Its layers are float16, as they are if it is rounded on a GPU without bfloat16. Older folders do not say so."""
    model = transformers.AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "source", kind)).to(device)
    humming.quantize_model(model.half(), name).float().save_pretrained(folder := tmp_path / "saved")
    if not is_recorded:
        config = json.loads((folder / "config.json").read_text())
        del config["quantization_config"]["layer_dtype"]
        (folder / "config.json").write_text(json.dumps(config))
    for opened in (humming.load_model(folder, device), type(model).from_pretrained(folder).to(device)):
        assert bits(opened) == bits(model)
        layers = quantized_layers(opened) | expert_layers(opened)
        assert {layer.dtype for layer in layers.values()} == {torch.float16} and opened.dtype == torch.float32


def test_a_layer_dtype_that_is_no_16_bit_type_is_refused(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "source", "gpt2"))
    humming.quantize_model(model.float(), "int8").save_pretrained(folder := tmp_path / "saved")
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text.replace('"layer_dtype": "bfloat16"', '"layer_dtype": "int8"'))
    with pytest.raises(ValueError, match="layer_dtype 'int8' is not supported"):
        humming.load_model(folder, "cpu")


@pytest.mark.parametrize("kind", ["gpt2", "granitemoe", "gpt_oss", "mixtral"])
def test_same_as_rounding_while_loading(tmp_path, device, kind):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "source", kind)).to(device)
    expected = humming.load_model(tmp_path / "source", device, quantize="int4-g32")
    assert_same(humming.quantize_model(model, "int4-g32"), expected)
    model.save_pretrained(tmp_path / "saved")
    assert_same(humming.load_model(tmp_path / "saved", device), expected)


def test_subclass_with_its_own_forward_stays():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Named(nn.Linear):
        pass

    model = nn.Sequential(Doubled(32, 32), Named(32, 32))
    with pytest.raises(ValueError, match="the pattern '0' matches no layer"):
        humming.quantize_model(model, {"0": "int8"})
    assert list(quantized_layers(humming.quantize_model(model, "int8"))) == ["1"]


def test_shared_layers_and_hooks_are_kept():
    layer, seen = nn.Linear(32, 32), []
    layer.register_forward_hook(lambda module, inputs, output: seen.append(module))
    model = humming.quantize_model(nn.Sequential(layer, layer), "int8")
    model(torch.randn(2, 32))
    assert isinstance(model[0], humming.Linear) and seen == [model[0], model[0]]


def test_weight_reads_as_floats_and_cannot_be_changed():
    (layer,) = humming.quantize_model(nn.Sequential(nn.Linear(48, 32)).half(), "int4")
    assert (layer.weight.dtype, layer.weight.shape) == (torch.float16, (32, 48))
    assert (layer.weight + 0).equal(layer.dequantize().half())
    for change in (
        lambda: layer.weight.zero_(),
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight.__setitem__(0, 0),
    ):
        with pytest.raises(RuntimeError, match="frozen"):
            change()


def test_an_error_changes_nothing():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).requires_grad_(False)
    model[1].weight[0, 0] = torch.nan
    with pytest.raises(ValueError, match="^1: .*got nan"):
        humming.quantize_model(model, "int8")
    assert not quantized_layers(model)


@pytest.mark.parametrize(
    ("module", "formats", "error", "message"),
    [
        ("model", "int8", TypeError, "must be a torch.nn.Module"),
        (nn.Sequential(nn.Linear(32, 32)), None, TypeError, "formats is None"),
        (nn.Linear(32, 32), "int8", ValueError, "use Linear.from_float"),
        (nn.Sequential(nn.ReLU()), "int8", ValueError, "has none that can be rounded"),
        (nn.Sequential(nn.Linear(32, 32, device="meta")), "int8", ValueError, "meta"),
    ],
)
def test_bad_arguments(module, formats, error, message):
    with pytest.raises(error, match=message):
        humming.quantize_model(module, formats)
