"""What was written against version 0.1.0 still runs, and what was stored with it still opens."""

import json
import pickle
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import humming
from humming import Linear, MoE
from humming.cli import build_parser
from tests.support.interface import describe_commands, describe_parameters, operator_schemas

SAMPLES = Path(__file__).parents[1] / "samples" / "version_0_1_0"
INTERFACE = json.loads((SAMPLES / "interface.json").read_text())
RECORDS = torch.load(SAMPLES / "records.pt", weights_only=True)


def accepts_every_call(old, new):
    """Whether parameters keep their names, places and defaults, and whether all added ones are optional."""
    by_place = [each[0] for each in old if "POSITIONAL" in each[1]]
    if by_place != [each[0] for each in new if "POSITIONAL" in each[1]][: len(by_place)]:
        return False
    added = {name: (kind, default) for name, kind, default in new}
    for name, kind, default in old:
        new_kind, new_default = added.pop(name, (None, None))
        keeps_kind = new_kind == kind or (new_kind == "POSITIONAL_OR_KEYWORD" and not kind.startswith("VAR"))
        if not keeps_kind or default not in (None, new_default):
            return False
    return all(default is not None or kind.startswith("VAR") for kind, default in added.values())


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, c=2, *, d=3, **others: None, True),
        (lambda a=0, b=1: None, True),
        (lambda a, c=2, b=1: None, False),
        (lambda a, b=2: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, b=1, *, c: None, False),
        (lambda a, /, b=1: None, False),
        (lambda a: None, False),
    ],
)
def test_the_comparison_of_signatures(function, is_compatible):
    assert accepts_every_call(describe_parameters(lambda a, b=1: None), describe_parameters(function)) == is_compatible


def test_every_public_name_accepts_every_call():
    new = {name: describe_parameters(pkgutil.resolve_name(name)) for name in INTERFACE["names"]}
    changed = {
        name: new[name] for name, old in INTERFACE["names"].items() if old and not accepts_every_call(old, new[name])
    }
    assert not changed


def test_every_module_imports():
    for path in INTERFACE["modules"]:
        assert import_module(path) is sys.modules[path]


def test_one_import_gives_the_modules_and_operators():
    modules = (
        "activation config dtypes experts forward hadamard linear marlin module moe quantize standard stream transform"
    )
    script = (
        f"import humming, torch; torch.ops.humming.marlin_gemm; [getattr(humming, name) for name in {modules.split()}]"
    )
    subprocess.check_call([sys.executable, "-c", script], cwd=Path(humming.__file__).parents[1])


def test_every_operator_keeps_its_schema():
    current = list(map(torch._C.parse_schema, operator_schemas()))
    for text in INTERFACE["operators"]:
        old = torch._C.parse_schema(text)
        assert any(new.is_backward_compatible_with(old) for new in current), text


@pytest.mark.parametrize("command", INTERFACE["commands"])
def test_every_command_keeps_its_options(command):
    old_options = INTERFACE["commands"][command]
    new_options = describe_commands(build_parser())[command]
    for flag, old in old_options.items():
        new = new_options[flag]
        assert new["nargs"] == old["nargs"], flag
        assert not new["choices"] or (old["choices"] and set(old["choices"]) <= set(new["choices"])), flag
    for flag, new in new_options.items():
        assert not new["required"] or old_options[flag]["required"], flag


@pytest.mark.parametrize("name", INTERFACE["pickled"])
def test_every_name_in_a_pickled_model_resolves(name):
    if "transformers" in name:
        pytest.importorskip("transformers")
    assert callable(pkgutil.resolve_name(name))


def assert_within_last_place(actual, expected, places=1):
    """Another instruction set adds in another order, which can move a rounded result by a unit in the last place."""
    unit = torch.finfo(expected.dtype).eps * expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=places * unit)


def assert_same_layer(layer, record):
    weights = layer.dequantize() if isinstance(layer, MoE) else [layer.dequantize()]
    torch.testing.assert_close(list(weights), record["weights"], rtol=0, atol=0)
    assert layer.state_dict().keys() == record["state_dict"].keys()
    assert_within_last_place(layer(*record["arguments"]), record["output"])


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads((SAMPLES / "layers.pickle").read_bytes())


@pytest.fixture(scope="module")
def saved():
    return torch.load(SAMPLES / "layers.pt", weights_only=False)


@pytest.mark.parametrize("name", RECORDS)
def test_pickled_layers_open(pickled, saved, name):
    for layer in (pickled[name], saved[name]):
        assert layer.batch_invariant == (name == "int8")
        assert_same_layer(layer, RECORDS[name])
        assert_same_layer(pickle.loads(pickle.dumps(layer)), RECORDS[name])


@pytest.mark.parametrize("name", RECORDS)
def test_state_dicts_open(pickled, name):
    record = RECORDS[name]
    kind = MoE if name.startswith("moe") else Linear
    layer = kind.from_quantized(record["state_dict"], pickled[name].config, dtype=record["output"].dtype)
    assert_same_layer(layer, record)
    for tensor in layer.buffers():
        tensor.zero_()
    layer.load_state_dict(record["state_dict"])
    assert_same_layer(layer, record)


@pytest.mark.parametrize("loader", ["humming", "transformers"])
def test_saved_model_opens(loader):
    transformers = pytest.importorskip("transformers")
    if loader == "humming":
        model = humming.load_model(SAMPLES / "mixtral", "cpu")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(SAMPLES / "mixtral")
    formats = [type(each).__name__ for each in model.modules() if isinstance(each, Linear | MoE)]
    assert sorted(formats) == ["Linear"] * 4 + ["MoE"]
    expected = load_file(SAMPLES / "logits.safetensors")
    # Attention, the experts and the head follow one another, and each may move the last place.
    assert_within_last_place(model(expected["tokens"]).logits, expected["logits"], places=3)
