"""The `humming` command."""

import argparse
import itertools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from humming import diagnosis, speed
from humming.config import QuantConfig
from humming.dtypes import activation_dtype
from humming.linear import Linear
from humming.model import load_model
from humming.model.build import build_empty_model, choose_device, choose_dtype, find_folder, require_transformers
from humming.model.formats import EVERYTHING, Rules, first_match, parse_formats
from humming.model.load import head_name
from humming.model.save import parse_size
from humming.moe import MoE
from humming.schema import Checkpoint
from humming.schema.files import as_path
from humming.summary import device_name, format_size, format_table, list_layers

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "Explain in a few sentences why the sky is blue."
DTYPES = ("float16", "bfloat16")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
# What a saved model takes along from its source.
COPIED_FILES = ("tokenizer*", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template.*", "LICENSE*", "NOTICE*")
EXAMPLES = {
    "generate": [
        '"What is the capital of France?"',
        '--quantize nvfp4 --max-tokens 64 "Write a haiku about rain."',
        '--model ./my-gptq-model "Hello"',
    ],
    "quantize": [
        f"{DEFAULT_MODEL} ./smol-int4",
        "./my-moe ./my-moe-mixed --quantize experts=int3-g64-zp --quantize int8",
    ],
    "inspect": ["./my-gptq-model"],
    "info": ["--device cpu"],
    "bench": [
        "nvfp4 --shapes 4096x4096 28672x4096 --tokens 1 32 1024",
        f"int4-g64 --model {DEFAULT_MODEL} --plot speed.png",
    ],
}


def default_format(checkpoint: Checkpoint) -> QuantConfig:
    """int4 with zero points, in the largest usual group that divides the model's widths."""
    widths = [checkpoint.text_config.get(key) for key in ("hidden_size", "intermediate_size", "moe_intermediate_size")]
    fitting = (size for size in (128, 64) if all(width % size == 0 for width in widths if isinstance(width, int)))
    return QuantConfig(weight="int4", group_size=next(fitting, 32), zero_point=True)


def read_formats(options: Sequence[str]) -> Rules:
    """Each option is FORMAT, or PATTERN=FORMAT where FORMAT may be "none". A bare format takes what patterns leave."""
    rules: Rules = {}
    for option in sorted(options, key=lambda option: "=" not in option):
        pattern, _, name = option.rpartition("=")
        added = parse_formats({pattern: None if name.strip().lower() == "none" else name} if pattern else name)
        if repeated := added.keys() & rules.keys():
            raise ValueError(f"--quantize gives {min(repeated)!r} two formats; give each pattern one")
        rules |= added
    return rules


def load_tokenizer(model: Any) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model.name_or_path, config=model.config, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise ValueError(f"{model.name_or_path}: the tokenizer cannot be loaded: {error}") from error


def encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt")["input_ids"]
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def describe_memory(model: Any, checkpoint: Checkpoint) -> str:
    """The comparison is with the model as transformers builds it, in which a tied head takes no memory."""
    used, plain = (
        sum(tensor.nbytes for tensor in itertools.chain(each.parameters(), each.buffers())) / 2**20
        for each in (model, build_empty_model(checkpoint, model.dtype))
    )
    layers = sum(isinstance(module, Linear | MoE) for module in model.modules())
    change = f"{1 - used / plain:.0%} saved" if used <= plain else f"{used / plain - 1:.0%} more"
    return f"{layers} quantized layers; weights take {used:.0f} MiB instead of {plain:.0f} MiB in 16 bits ({change})"


def stream_text(model: Any, tokenizer: Any, prompt: torch.Tensor, max_tokens: int, temperature: float) -> list[float]:
    """Print the continuation as it grows. Returns the time of the start and of each new token."""
    from transformers import TextStreamer

    times = []

    class TimedStreamer(TextStreamer):
        def put(self, value: torch.Tensor) -> None:  # called with the prompt, then with each token
            times.append(time.perf_counter())
            super().put(value)

    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        streamer=TimedStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        max_new_tokens=max_tokens,
        do_sample=temperature > 0,
        temperature=temperature or 1.0,
    )
    return times


def generate(args: argparse.Namespace) -> None:
    if args.max_tokens < 1:
        raise ValueError(f"--max-tokens is {args.max_tokens}; expected 1 or more")
    if not (args.temperature == 0 or 0.01 <= args.temperature <= 100):
        raise ValueError(f"--temperature is {args.temperature}; accepted: 0, or 0.01 to 100")
    rules = read_formats(args.quantize)
    require_transformers()
    checkpoint = Checkpoint(find_folder(args.model))
    if not any((checkpoint.folder / name).is_file() for name in TOKENIZER_FILES):
        raise ValueError(f"{checkpoint.folder}: has no tokenizer; expected one of {', '.join(TOKENIZER_FILES)}")
    if not rules and not checkpoint.quantization:
        rules = {EVERYTHING: default_format(checkpoint)}

    from transformers.utils import logging

    logging.set_verbosity_error()  # its hints on generation settings would land in the middle of the text
    model = load_model(checkpoint.folder, args.device, activation_dtype(args.dtype), rules or None)
    tokenizer = load_tokenizer(model)
    prompt = encode(tokenizer, args.prompt)
    length, context = prompt.shape[1], getattr(model.config.get_text_config(), "max_position_embeddings", sys.maxsize)
    if not 0 < length < context:
        raise ValueError(f"the prompt has {length} tokens; this model accepts 1 to {context - 1}")

    max_tokens = min(args.max_tokens, context - length)
    start, first, *rest = stream_text(model, tokenizer, prompt.to(model.device), max_tokens, args.temperature)
    speed = f", then {len(rest) / (rest[-1] - first):.1f} tokens/s" if rest else ""
    print(f"\n{1 + len(rest)} tokens on {model.device}: the first after {first - start:.2f} s{speed}", file=sys.stderr)
    print(describe_memory(model, checkpoint), file=sys.stderr)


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


def inspect(args: argparse.Namespace) -> None:
    checkpoint, device = Checkpoint(find_folder(args.path)), choose_device(args.device)
    if checkpoint.quantization:
        checkpoint.family()
    layers = list_layers(checkpoint, device)
    print(format_table(layers, device))
    if failed := [layer.name for layer in layers if not layer.weights]:
        raise ValueError(f"{len(failed)} of {len(layers)} layers cannot run; the first is {failed[0]}")


def info(args: argparse.Namespace) -> None:
    device = choose_device(args.device)
    print(diagnosis.describe_installation(), end="\n\n", flush=True)
    checks = diagnosis.self_test(device)
    print(diagnosis.format_checks(checks, device))
    if failed := [check for check in checks if not check.passed]:
        raise RuntimeError(
            f"the self-test failed in {len(failed)} of {len(checks)} cases; the first: {failed[0].outcome}"
        )


def bench(args: argparse.Namespace) -> None:
    config, device = QuantConfig.parse(args.format), choose_device(args.device)
    dtype = choose_dtype(activation_dtype(args.dtype), None, device)
    plot = None if args.plot is None else speed.check_plot_path(args.plot)
    shapes = list(map(speed.parse_shape, args.shapes)) if args.model is None else speed.model_shapes(args.model)
    timings = speed.measure(config, shapes, args.tokens or speed.DEFAULT_TOKENS[device.type], device, dtype)
    title = f"{config} against torch's {str(dtype).removeprefix('torch.')} matmul on {device_name(device)}"
    print(title, speed.format_timings(timings), sep="\n")
    if plot:
        speed.plot_timings(timings, title, plot)


def build_parser() -> argparse.ArgumentParser:
    def style(*commands: str) -> dict[str, Any]:
        lines = [f"  humming {command} {example}" for command in commands for example in EXAMPLES[command]]
        return {"epilog": "\n".join(["examples:", *lines]), "formatter_class": argparse.RawDescriptionHelpFormatter}

    summary = "Run language models on quantized kernels."
    parser = argparse.ArgumentParser(prog="humming", description=summary, **style(*EXAMPLES))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(run.__name__, help=summary, description=summary, **style(run.__name__))
        command.set_defaults(run=run)
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
        return command

    def add_loader(run: Callable[[argparse.Namespace], None], summary: str) -> Callable[..., Any]:
        add = add_command(run, summary).add_argument
        add("--dtype", choices=DTYPES, help="of activations (default: the model's)")
        formats = "for a float model: int4-g64, int8, nvfp4, ... (default: int4 in groups); repeat it with patterns"
        add("--quantize", action="append", default=[], metavar="[PATTERN=]FORMAT", help=formats)
        return add

    source = "a folder, or a name on the Hugging Face Hub"
    add = add_loader(generate, "stream text from a quantized checkpoint, or a float model quantized on load")
    add("prompt", nargs="?", default=DEFAULT_PROMPT, help="goes through the model's chat template, if it has one")
    add("--model", default=DEFAULT_MODEL, help=f"{source} (default: %(default)s)")
    add("--max-tokens", type=int, default=128, metavar="N", help="stop after N new tokens (default: %(default)s)")
    add("--temperature", type=float, default=0.0, metavar="T", help="above 0, sample instead of taking the likeliest")

    add = add_loader(quantize, "quantize a float model, or convert a quantized checkpoint, and save it")
    add("model", metavar="MODEL", help=source)
    add("out", metavar="OUT", help="the folder to write; a model that is there is replaced")
    add("--max-shard-size", default="5GB", metavar="SIZE", help="of each file of weights (default: %(default)s)")

    add = add_command(inspect, "list each layer's format, bits per weight and size, and how it runs here").add_argument
    add("path", metavar="PATH", help=source)

    add_command(info, "show versions, built architectures and GPUs, and run a self-test")

    command = add_command(bench, "time a format against torch's 16-bit matmul")
    add, add_layers = command.add_argument, command.add_mutually_exclusive_group().add_argument
    add("format", nargs="?", default="int4-g128", metavar="FORMAT", help="nvfp4, fp8-afp8, ... (default: %(default)s)")
    add_layers(
        "--shapes", nargs="+", default=["4096x4096"], metavar="NxK", help="outputs x inputs (default: 4096x4096)"
    )
    add_layers("--model", help=f"take the shapes of its dense layers: {source}; only config.json is read")
    add("--tokens", nargs="+", type=int, metavar="M", help="batch sizes (default: 1 to 4096; on the CPU, 1 to 16)")
    add("--dtype", choices=DTYPES, help="of inputs and outputs (default: bfloat16 where the device has it)")
    add("--plot", metavar="FILE", help="also draw the speed-ups, into a .png, .svg or .pdf file")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        args.run(args)
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        print("humming: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
