"""The `humming` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from humming.cli import bench, generate, info, inspect, quantize
from humming.cli.generate import DEFAULT_MODEL, DEFAULT_PROMPT

DTYPES = ("float16", "bfloat16")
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


def build_parser() -> argparse.ArgumentParser:
    def style(*commands: str) -> dict[str, Any]:
        lines = [f"  humming {command} {example}" for command in commands for example in EXAMPLES[command]]
        return {"epilog": "\n".join(["examples:", *lines]), "formatter_class": argparse.RawDescriptionHelpFormatter}

    summary = "Run language models on quantized kernels."
    parser = argparse.ArgumentParser(prog="humming", description=summary, **style(*EXAMPLES))
    parser.add_argument("--version", action="version", version=f"humming {info.installed_version('humming-gemm')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(run.__name__, help=summary, description=summary, **style(run.__name__))
        command.set_defaults(run=run)
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
        return command

    def add_loader(run: Callable[[argparse.Namespace], None], summary: str) -> Callable[..., Any]:
        add = add_command(run, summary).add_argument
        add("--dtype", choices=DTYPES, help="of activations (default: the model's)")
        formats = "for a float model: W4A16, int4-g64, nvfp4, none, ... (default: int4 in groups); repeat with patterns"
        add("--quantize", action="append", default=[], metavar="[PATTERN=]FORMAT", help=formats)
        return add

    source = "a folder, or a name on the Hugging Face Hub"
    add = add_loader(generate.generate, "stream text from a quantized checkpoint, or a float model quantized on load")
    add("prompt", nargs="?", default=DEFAULT_PROMPT, help="goes through the model's chat template, if it has one")
    add("--model", default=DEFAULT_MODEL, help=f"{source} (default: %(default)s)")
    add("--max-tokens", type=int, default=128, metavar="N", help="stop after N new tokens (default: %(default)s)")
    add("--temperature", type=float, default=0.0, metavar="T", help="above 0, sample instead of taking the likeliest")

    add = add_loader(quantize.quantize, "quantize a float model, or convert a quantized checkpoint, and save it")
    add("model", metavar="MODEL", help=source)
    add("out", metavar="OUT", help="the folder to write; a model that is there is replaced")
    add("--max-shard-size", default="5GB", metavar="SIZE", help="of each file of weights (default: %(default)s)")

    add = add_command(
        inspect.inspect, "list each layer's format, bits per weight and size, and how it runs here"
    ).add_argument
    add("path", metavar="PATH", help=source)

    add_command(info.info, "show versions, built architectures and GPUs, and run a self-test")

    command = add_command(bench.bench, "time a format against torch's 16-bit matmul")
    add = command.add_argument
    add_layers = command.add_mutually_exclusive_group().add_argument
    add("format", nargs="?", default="int4-g128", metavar="FORMAT", help="nvfp4, fp8-afp8, ... (default: %(default)s)")
    add_layers(
        "--shapes", nargs="+", default=["4096x4096"], metavar="NxK", help="outputs x inputs (default: 4096x4096)"
    )
    add_layers("--model", help=f"take the shapes of its dense layers: {source}; only config.json is read")
    add("--tokens", nargs="+", type=int, metavar="M", help="batch sizes (default: 1 to 4096; on the CPU, 1 to 16)")
    add("--dtype", choices=DTYPES, help="of inputs and outputs (default: bfloat16 where the device has it)")
    add("--plot", metavar="FILE", help="also draw the speed-ups, into a .png, .svg or .pdf file")
    return parser


def report(kind: str, text: object) -> None:
    print(f"humming: {kind}:", *str(text).split(), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """An error is one line. Under `python -X dev -m humming` it keeps its traceback."""
    args = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **keywords: report("warning", message)
            args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has left, as `head` does. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:  # a bad file or argument can fail deep inside another library, with any type of error
        if sys.flags.dev_mode:
            raise
        explains_itself = isinstance(error, ValueError | OSError | ImportError | RuntimeError)
        report("error", error if explains_itself else f"{type(error).__name__}: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
