"""`humming generate`: streams text from a model."""

import argparse
import itertools
import sys
import time
from typing import Any

import torch

from humming.checkpoint import Checkpoint
from humming.cli.options import default_format, read_formats
from humming.dtypes import activation_dtype
from humming.linear import Linear
from humming.model.architecture import build_empty_model
from humming.model.build import find_folder, require_transformers
from humming.model.formats import EVERYTHING
from humming.model.generation import generate as generate_tokens
from humming.model.pretrained import load_model
from humming.moe import MoE

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "Explain in a few sentences why the sky is blue."
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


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

    generate_tokens(
        model,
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
    if not model.can_generate():
        raise ValueError(f"{checkpoint.folder}: holds a {type(model).__name__}, which does not generate text")
    tokenizer = load_tokenizer(model)
    prompt = encode(tokenizer, args.prompt)
    length = prompt.shape[1]
    context = getattr(model.config.get_text_config(), "max_position_embeddings", sys.maxsize)
    if not 0 < length < context:
        raise ValueError(f"the prompt has {length} tokens; this model accepts 1 to {context - 1}")

    memory = describe_memory(model, checkpoint)  # later, this would separate the joined layers again
    max_tokens = min(args.max_tokens, context - length)
    start, first, *rest = stream_text(model, tokenizer, prompt.to(model.device), max_tokens, args.temperature)
    speed = f", then {len(rest) / (rest[-1] - first):.1f} tokens/s" if rest else ""
    print(f"\n{1 + len(rest)} tokens on {model.device}: the first after {first - start:.2f} s{speed}", file=sys.stderr)
    print(memory, file=sys.stderr)
