"""`humming quantize`: rounds or converts a model, and saves it."""

import argparse

from humming.checkpoint import Checkpoint
from humming.checkpoint.files import as_path
from humming.cli.options import default_format, read_formats
from humming.cli.text import format_size
from humming.dtypes import activation_dtype
from humming.linear import Linear
from humming.model.build import build_empty_model, choose_device, choose_dtype, find_folder, require_transformers
from humming.model.formats import EVERYTHING, first_match
from humming.model.load import head_name
from humming.model.pretrained import load_model
from humming.model.save import parse_size
from humming.moe import MoE

# What a saved model takes along from its source.
COPIED_FILES = ("tokenizer*", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template.*", "LICENSE*", "NOTICE*")


def quantize(args: argparse.Namespace) -> None:
    rules, out = read_formats(args.quantize), as_path(args.out)
    parse_size(args.max_shard_size)  # a mistake in it should not wait for the loading
    require_transformers()
    checkpoint = Checkpoint(find_folder(args.model))
    if out.exists() and (not out.is_dir() or out.samefile(checkpoint.folder)):
        raise ValueError(f"OUT is {args.out!r}; expected a folder other than the model's own, or a name for a new one")
    device = choose_device(args.device)
    dtype = choose_dtype(activation_dtype(args.dtype), checkpoint.dtype, device)
    if not rules and not checkpoint.quantization:
        rules = {EVERYTHING: default_format(checkpoint)}
    if EVERYTHING in rules:  # vLLM reads no quantized head, so only a pattern of its own rounds it
        head = head_name(build_empty_model(checkpoint, dtype))
        if head and first_match(rules, head) == EVERYTHING:
            rules = {head: None} | rules

    model = load_model(checkpoint.folder, device, dtype, rules or None)
    if not any(isinstance(module, Linear | MoE) for module in model.modules()):
        raise ValueError(f"{checkpoint.folder}: no layer is quantized, so there is nothing to save")
    copied = {path for pattern in COPIED_FILES for path in checkpoint.folder.glob(pattern) if path.is_file()}
    model.save_pretrained(out, max_shard_size=args.max_shard_size, extra_files=copied)
    before, after = (
        sum(path.stat().st_size for path in {*each.files.paths.values()}) for each in (checkpoint, Checkpoint(out))
    )
    print(f"{out}: {format_size(after)} of weights, from {format_size(before)}")
