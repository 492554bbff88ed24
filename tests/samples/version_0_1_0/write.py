"""Wrote the other files of this folder, with the `humming` of commit 6d52c2f on PYTHONPATH.

They are never written again, because they stand for what users have. A later release gets a folder of its own.
"""

import ast
import enum
import inspect
import json
import pickle
import pkgutil
import re
import runpy
import tempfile
from importlib import import_module
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import humming
import humming.cli

FOLDER = Path(__file__).parent
describe = runpy.run_path(str(FOLDER.parents[1] / "support" / "interface.py"))

# Other modules must only stay importable. The files of `humming.model` are private, except for what pickles name.
PUBLIC_MODULES = (
    "activation config dtypes experts forward hadamard linear marlin model module moe ops planner quantize schema "
    "standard stream transform tune utils.weight"
)
LAZY_NAMES = {
    "humming.cli": "main",
    "humming.forward": "humming_forward may_process_input may_quant_input",
    "humming.quantize": "dequantize pack_stream unpack_stream",
    "humming.schema": (
        "AWQWeightSchema BaseInputSchema BaseWeightSchema BitnetWeightSchema CompressedTensorsInputSchema "
        "CompressedTensorsWeightSchema Fp8InputSchema GPTQWeightSchema GptOssMxfp4WeightSchema HummingInputSchema "
        "HummingWeightSchema Mxfp4WeightSchema"
    ),
    "humming.schema.fp8": "Fp8Schema Fp8WeightSchema",
    "humming.schema.modelopt": (
        "ModelOptSchema ModeloptMxfp8WeightSchema ModeloptNvfp4InputSchema ModeloptNvfp4WeightSchema"
    ),
    "humming.transform": "prepare_and_transform_humming_tensors",
}
LINEAR_FORMATS = (
    "int4-g32-zp int3-g16-fzp int8 nvfp4 mxfp4-afp8 float8e4m3-b4x32-afp8-ag32 int8-aint8-astatic-azp int4-g32-h32"
)
MOE_FORMATS = "int4-g16-zp nvfp4 fp8-afp8"
ROWS, COLUMNS, HIDDEN, EXPERTS, TOKENS = 8, 64, 32, 2, 3


def own_names(module):
    """`__all__`, or else what the file defines."""
    if hasattr(module, "__all__"):
        return module.__all__
    names = []
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.Assign):
            names += [each.id for target in node.targets for each in ast.walk(target) if isinstance(each, ast.Name)]
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
    return [name for name in names if not name.startswith("_")]


def public_names():
    """Maps "module:name" and "module:Class.member" to parameters."""
    modules = ["humming", *(f"humming.{name}" for name in PUBLIC_MODULES.split())]
    names = [f"{module}:{name}" for module in modules for name in own_names(import_module(module))]
    names += [f"{module}:{name}" for module, text in LAZY_NAMES.items() for name in text.split()]
    for name in list(names):
        if inspect.isclass(value := pkgutil.resolve_name(name)):
            owners = [owner for owner in value.__mro__ if owner.__module__.startswith("humming")]
            members = {member for owner in owners for member in vars(owner) if not member.startswith("_")}
            names += [f"{name}.{member}" for member in members]
    values = {name: pkgutil.resolve_name(name) for name in sorted(names)}
    # The signature of an enum or of a type alias is Python's, and changes with its version.
    is_ours = {
        name: str(getattr(value, "__module__", "")).startswith("humming") and not isinstance(value, enum.EnumMeta)
        for name, value in values.items()
    }
    return {name: describe["describe_parameters"](value) if is_ours[name] else None for name, value in values.items()}


def make_layers():
    """Maps a name to a layer and the arguments of a call."""
    layers = {}
    for index, name in enumerate(LINEAR_FORMATS.split()):
        dtype = (torch.float16, torch.bfloat16)[index % 2]
        static = {"input_scale": 0.03, "input_zero_point": 5} if "astatic" in name else {}
        layer = humming.Linear.from_float(torch.randn(ROWS, COLUMNS), name, torch.randn(ROWS), dtype, **static)
        layers[name] = layer, [torch.randn(TOKENS, COLUMNS, dtype=dtype)]
    layer, arguments = layers["int4-g32-zp"]
    shuffled = layer.state_dict() | {"g_idx": torch.randperm(COLUMNS) // 32}
    layers["act-order"] = humming.Linear.from_quantized(shuffled, layer.config), arguments
    layers["int8"][0].batch_invariant = True
    for name, activation in zip(MOE_FORMATS.split(), ("silu", "gelu", "silu"), strict=True):
        w13 = torch.randn(EXPERTS, 2 * 16, HIDDEN, dtype=torch.float16) / 4
        w2 = torch.randn(EXPERTS, HIDDEN, 16, dtype=torch.float16) / 4
        layer = humming.MoE.from_float(w13, w2, name, activation, w2_bias=torch.randn(EXPERTS, HIDDEN))
        routing = [torch.rand(TOKENS, 2), torch.rand(TOKENS, EXPERTS).argsort()]
        layers[f"moe-{name}"] = layer, [torch.randn(TOKENS, HIDDEN, dtype=torch.float16), *routing]
    return layers


def make_model():
    sizes = {"vocab_size": 32, "hidden_size": HIDDEN, "intermediate_size": 16, "head_dim": 16, "num_hidden_layers": 1}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2, "num_experts_per_tok": 2}
    config = transformers.MixtralConfig(**sizes, **counts, initializer_range=0.2)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)
        return humming.load_model(folder, "cpu", quantize={"experts": "int4-g16-zp", "lm_head": None, "*": "int8"})


def pickled_names(value):
    """Whole models hold classes of one version of transformers, so only their names from Humming are kept."""
    found = re.findall(rb"c(humming[\w.]*)\n(\w+)\n", pickle.dumps(value, protocol=2))
    return {f"{module.decode()}:{name.decode()}" for module, name in found}


def main():
    torch.manual_seed(0)
    layers = make_layers()
    model = make_model()
    model.save_pretrained(FOLDER / "mixtral")
    tokens = torch.randint(32, (1, 6))
    save_file({"tokens": tokens, "logits": model(tokens).logits}, FOLDER / "logits.safetensors")

    modules = {name: layer for name, (layer, _) in layers.items()}
    records = {
        name: {
            "state_dict": layer.state_dict(),
            "weights": [weight.clone() for weight in layer.dequantize()] if "moe" in name else [layer.dequantize()],
            "arguments": arguments,
            "output": layer(*arguments),
        }
        for name, (layer, arguments) in layers.items()
    }
    torch.save(records, FOLDER / "records.pt")
    torch.save(modules, FOLDER / "layers.pt")
    (FOLDER / "layers.pickle").write_bytes(pickle.dumps(modules))

    paths = [each.name for each in pkgutil.walk_packages(humming.__path__, "humming.")]
    reopened = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "mixtral")
    interface = {
        # The plugin imports vLLM.
        "modules": [path for path in paths if not re.search(r"\._|\.model\.|libhumming|plugin", path)],
        "pickled": sorted(pickled_names(model) | pickled_names(reopened) | pickled_names(modules)),
        "operators": describe["operator_schemas"](),
        "commands": describe["describe_commands"](humming.cli.build_parser()),
        "names": public_names(),
    }
    (FOLDER / "interface.json").write_text(json.dumps(interface) + "\n")


if __name__ == "__main__":
    main()
