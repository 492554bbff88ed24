"""`humming quantize`: rounds or converts a model, and saves it with all that belongs to it."""

import argparse
import glob
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from humming.checkpoint import Checkpoint
from humming.checkpoint.experts import holds_codes
from humming.checkpoint.files import as_path
from humming.checkpoint.leftovers import is_unused
from humming.cli.options import default_format, read_formats
from humming.cli.text import format_size
from humming.dtypes import activation_dtype
from humming.linear import Linear
from humming.model.build import choose_device, require_transformers
from humming.model.folder import CHAT_TEMPLATES, replacing
from humming.model.formats import EVERYTHING, Rules, find_layers, first_match
from humming.model.names import owner
from humming.model.pretrained import load_model, model_dtype, open_folder, plan_loading
from humming.model.save import Contents, NamedTensors, parse_size, write_model
from humming.moe import MoE

# Those of the tokenizer and of the processors for images, video and audio. An earlier model's leave the folder.
PROCESSOR_FILES = (
    *("*tokenizer*", "*vocab.*", "merges.txt", "*_tokens*.json", "*.model", "*.spm", "*.tiktoken", "tekken.json"),
    *("chat_template.*", CHAT_TEMPLATES, "*processor_config.json", "normalizer.json"),
)
LICENSE_FILES = ("LICENSE*", "NOTICE*")


def quantize(args: argparse.Namespace) -> None:
    rules = read_formats(args.quantize)
    out = as_path(args.out)
    shard_size = parse_size(args.max_shard_size)
    require_transformers()
    checkpoint = open_folder(args.model)
    if out.exists() and (not out.is_dir() or out.samefile(checkpoint.folder)):
        raise ValueError(f"OUT is {args.out!r}; expected a folder other than the model's own, or a name for a new one")
    device = choose_device(args.device)
    dtype = activation_dtype(args.dtype)
    if not rules and not checkpoint.quantization:
        rules = {EVERYTHING: default_format(checkpoint)}
    plan = plan_loading(checkpoint, model_dtype(checkpoint, dtype, device))

    model = load_model(checkpoint.folder, device, dtype, spare_head_and_towers(rules, plan.model) or None)
    if not any(isinstance(module, Linear | MoE) for module in model.modules()):
        raise ValueError(f"{checkpoint.folder}: no layer is quantized, so there is nothing to save")
    stale = [path.name for path in find_files(out, PROCESSOR_FILES)]
    with replacing(out, [*map(glob.escape, stale), "adapter_config.json"]) as folder:
        for path in find_files(checkpoint.folder, (*PROCESSOR_FILES, *LICENSE_FILES)):
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)
        contents = Contents(model, plan.sources.stored_names())
        write_model(folder, contents, shard_size, unloaded_tensors(checkpoint, plan.sources.unused, contents))
    before, after = (
        sum(path.stat().st_size for path in {*each.files.paths.values()}) for each in (checkpoint, Checkpoint(out))
    )
    print(f"{out}: {format_size(after)} of weights, from {format_size(before)}")


def find_files(folder: Path, patterns: Collection[str]) -> set[Path]:
    """Code is not among them, since the saved config names none."""
    paths = {path for pattern in patterns for path in folder.glob(pattern)}
    return {path for path in paths if path.name == CHAT_TEMPLATES or (path.is_file() and path.suffix != ".py")}


def spare_head_and_towers(rules: Rules, model: Any) -> Rules:
    """vLLM reads no quantized head, and towers round badly. So only a pattern of their own rounds them."""
    if not rules.get(EVERYTHING):
        return rules
    has_towers = model.config.get_text_config() is not model.config and not model.config.is_encoder_decoder
    text_layers = set((model.get_decoder() if has_towers else model).modules()) - {model.get_output_embeddings()}
    spared: Rules = {}
    for name, layer in find_layers(model).items():
        if layer not in text_layers and first_match([*spared, *rules], name) == EVERYTHING:
            spared[name] = None
    return spared | rules


def unloaded_tensors(checkpoint: Checkpoint, names: Collection[str], contents: Contents) -> NamedTensors:
    """What transformers does not load but an engine may, such as the layers for multi-token prediction."""
    coded = {module for module in map(owner, names) if checkpoint.quantization and holds_codes(checkpoint, module)}
    for module in sorted(coded - contents.formats.keys()):
        yield from contents.quantized(module, checkpoint.read_linear(module))
    for name in names:
        if owner(name) not in coded and not is_unused(name):
            if len(checkpoint.files.shape(name)) > 1:
                contents.formats.setdefault(owner(name), None)
            yield name, checkpoint.files.read(name)
