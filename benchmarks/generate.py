#!/usr/bin/env python3
"""Decode tokens per second of a random model of Llama 3.1 8B's shape, with `model.generate` and `humming.generate`.

The head stays in 16 bits. Each rate is that of the second call, from its first new token to its last.
"""

import argparse
import copy
import time
import warnings

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig

import humming
from humming.dtypes import default_dtype
from humming.model.decoder import Decoder

SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
LLAMA_8B, TINY = (32, (4096, 14336, 32, 8, 128256)), (2, (128, 256, 4, 2, 256))


def build(layers, sizes, format_name, device):
    """One block is rounded, and each layer gets its own copy."""
    config = LlamaConfig(**dict(zip(SIZES, sizes, strict=True)), num_hidden_layers=1, max_position_embeddings=131072)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=default_dtype(device, torch.bfloat16))
    humming.quantize_model(model.eval().requires_grad_(False), {"lm_head": None, "*": format_name})
    for index in range(1, layers):
        block = copy.deepcopy(model.model.layers[0], {id(model.config): model.config})
        block.self_attn.layer_idx = index
        model.model.layers.append(block)
    model.config.num_hidden_layers = layers
    model.generation_config = GenerationConfig()  # no token ends the text
    return model


class Clock:
    """A streamer. It gets the prompt, and then each new token."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def measure(name, generate, model, prompt, count, **settings):
    waits = []
    for tokens in (3, count):
        clock = Clock()
        mask = torch.ones_like(prompt)
        generate(model, prompt, attention_mask=mask, max_new_tokens=tokens, streamer=clock, **settings)
        start, _, first, *rest = clock.times
        waits.append(first - start)
    rate = len(prompt) * len(rest) / (rest[-1] - first)
    memory = f"; {torch.cuda.memory_allocated() / 2**20:.0f} MiB allocated" if prompt.is_cuda else ""
    print(f"{name:26}{rate:7.1f} tokens/s; first token after {waits[1]:.3f} s, at first {waits[0]:.3f} s{memory}")


def profile(model, prompt, count):
    positions = torch.arange(prompt.shape[1]).expand_as(prompt)
    decoder = Decoder(model, torch.ones_like(prompt, dtype=torch.bool), positions, prompt.shape[1] + count)
    tokens = decoder.prefill(prompt).argmax(-1)
    decoder.step(tokens).cpu()  # captures the graph
    with torch.profiler.profile() as profiler:
        decoder.step(tokens).cpu()
    key = "self_device_time_total" if prompt.is_cuda else "self_cpu_time_total"
    print(f"{'µs':>9}{'calls':>7}  one step")
    for event in sorted(profiler.key_averages(), key=lambda event: -getattr(event, key))[:30]:
        print(f"{getattr(event, key):9.1f}{event.count:7}  {event.key[:150]}")


@torch.no_grad()
def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="int4-g128")
    parser.add_argument("--prompt", type=int, default=128, help="its length")
    parser.add_argument("--tokens", type=int, default=256, help="new ones, at least 3")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try the script")
    parser.add_argument("--no-eager", action="store_true", help="leave out model.generate")
    parser.add_argument("--profile", action="store_true", help="also list the kernels of one step")
    args = parser.parse_args(arguments)
    if args.tokens < 3:
        parser.error(f"--tokens is {args.tokens}; expected 3 or more")

    torch.manual_seed(0)
    device = torch.device(args.device)
    model = build(*(TINY if args.tiny else LLAMA_8B), args.format, device)
    prompt = torch.randint(model.config.vocab_size, (args.batch, args.prompt), device=device)
    if not args.no_eager:
        measure("model.generate", type(model).generate, model, prompt, args.tokens)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "generating with transformers' own loop")
        measure("humming.generate", humming.generate, model, prompt, args.tokens)
        measure("humming.generate, sampled", humming.generate, model, prompt, args.tokens, do_sample=True, top_p=0.9)
    if args.profile:
        profile(model, prompt, args.tokens)


if __name__ == "__main__":
    main()
