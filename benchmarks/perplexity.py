"""A model's perplexity on a text, in 16 bits and in each format, as a Markdown table.

python benchmarks/perplexity.py alice29.txt int8 int4-g64-zp nvfp4
python benchmarks/perplexity.py alice29.txt int4-g64-zp --windows 4 --generate
"""

import argparse
import math
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import GenerationConfig

import humming
from humming.cli.generate import DEFAULT_MODEL, load_tokenizer
from humming.planner import Plan


def log_probabilities(model, windows):
    """For each window, of the token that follows each position but the last."""
    for window in windows:
        yield model(window[None, :-1].to(model.device), use_cache=False).logits[0].float().log_softmax(-1).cpu()


def generated_log_probabilities(model, windows):
    """The same from `humming.generate`, one token at a time. A logits processor forces the window's tokens."""
    model.generation_config = GenerationConfig()  # without penalties, or tokens that end the text
    for window in windows.to(model.device):
        seen = []

        def force(tokens, logits, window=window, seen=seen):
            seen.append(logits[0].log_softmax(-1))
            return torch.full_like(logits, -math.inf).index_fill_(1, window[tokens.shape[1], None], 0)

        with warnings.catch_warnings():
            warnings.filterwarnings("error", "generating with transformers' own loop")
            prompt = window[None, :1]
            tokens = humming.generate(
                model, prompt, attention_mask=torch.ones_like(prompt), logits_processor=[force], max_length=len(window)
            )
        assert tokens[0].equal(window)
        yield torch.stack(seen).cpu()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a text file; runs of white space count as one space")
    parser.add_argument("formats", nargs="*", help="for all layers but lm_head")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the first row is this model as it is stored")
    parser.add_argument("--windows", type=int, default=8, help="from the start of the text")
    parser.add_argument("--length", type=int, default=512, help="the tokens that each window predicts")
    parser.add_argument("--fast-accumulation", action="store_true", help="add each format's row with it in all layers")
    parser.add_argument("--generate", action="store_true", help="add each row as humming.generate computes it")
    args = parser.parse_args()

    plain = humming.load_model(args.model)
    text = " ".join(args.text.read_text(errors="replace").split())
    tokens = load_tokenizer(plain)(text, return_tensors="pt", verbose=False)["input_ids"][0]
    windows = tokens.unfold(0, args.length + 1, args.length)[: args.windows]
    exact = list(log_probabilities(plain, windows))

    def report(name, results, plain_perplexity=None):
        loss = divergence = 0
        for window, expected, actual in zip(windows, exact, results, strict=True):
            loss += F.nll_loss(actual, window[1:]) / len(windows)
            divergence += F.kl_div(actual, expected, reduction="batchmean", log_target=True) / len(windows)
        perplexity = math.exp(loss)
        change = f" ({perplexity / plain_perplexity - 1:+.2%})" if plain_perplexity else ""
        print(f"| {name} | {perplexity:.2f}{change} | {divergence:.4f} |", flush=True)
        return perplexity

    def report_model(name, model, results):
        perplexity = report(name, results)
        if args.generate:
            report(f"{name}, `humming.generate`", generated_log_probabilities(model, windows), perplexity)

    print("| Format | Perplexity | KL divergence |\n|---|---|---|")
    is_quantized = getattr(plain, "is_quantized", False)
    report_model("as stored" if is_quantized else str(plain.dtype).removeprefix("torch."), plain, exact)
    for name in args.formats:
        model = humming.load_model(args.model, quantize={"lm_head": None, "*": name})
        report_model(f"`{name}`", model, log_probabilities(model, windows))
        if args.fast_accumulation:
            for module in model.modules():
                if isinstance(module, humming.Linear):
                    module.fast_accumulation = True
                    module.plan = Plan(family="wgmma", tokens=256).code  # Small layers might get exact kernels.
            report(f"`{name}`, fast accumulation", log_probabilities(model, windows))


if __name__ == "__main__":
    main()
