"""The loss curves of LoRA on a quantized model, and on the same weights decoded to 16 bits, as a Markdown table.

python benchmarks/lora_loss.py LICENSE

Both runs start from the same adapters and see the same windows of the text, over and over.
PEFT's preparation casts plain tensors to float32, so the decoded model computes in that type.
"""

import argparse
from pathlib import Path

import peft
import torch

import humming
from humming.cli.generate import DEFAULT_MODEL, load_tokenizer


def losses(model, windows, steps):
    torch.manual_seed(0)
    model = peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 3e-4)
    for step in range(steps):
        tokens = windows[step % len(windows), None].to(model.device)
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()
    model.unload()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a text file; runs of white space count as one space")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--format", default="int4-g64-zp")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--windows", type=int, default=6, help="from the start of the text")
    parser.add_argument("--length", type=int, default=24, help="the tokens of a window")
    args = parser.parse_args()

    model = humming.load_model(args.model, quantize=args.format)
    text = " ".join(args.text.read_text(errors="replace").split())
    tokens = load_tokenizer(model)(text, return_tensors="pt", verbose=False)["input_ids"][0]
    windows = tokens.unfold(0, args.length, args.length)[: args.windows]
    dtype = model.dtype
    quantized = list(losses(model, windows, args.steps))
    decoded = model.dequantize(dtype)

    print(f"| Step | `{args.format}` | Decoded to {str(dtype).removeprefix('torch.')} |\n|---|---|---|")
    largest = 0
    for step, (ours, theirs) in enumerate(zip(quantized, losses(decoded, windows, args.steps), strict=True), 1):
        print(f"| {step} | {ours:.3f} | {theirs:.3f} |", flush=True)
        largest = max(largest, abs(ours - theirs))
    print(f"\nThe largest difference is {largest:.3f}.")


if __name__ == "__main__":
    main()
