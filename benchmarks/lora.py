"""The time and peak memory of a LoRA step through PEFT, on a few decoder layers with random weights.

python benchmarks/lora.py [--models llama-8b qwen3-30b] [--checkpointing] [--profile]

A step is the forward pass under autocast, the backward pass and AdamW. Adapters of rank 16 sit on every linear layer.
Experts have none, and in bfloat16 they run on torch's grouped product. bitsandbytes' NF4 is timed if it is installed.
It leaves experts in bfloat16. `Activations` are what is allocated after the forward pass, besides the weights.
"""

import argparse
import gc
import importlib.util
import statistics
import time
from typing import NamedTuple

import peft
import torch
import transformers

import humming

GIB = 2**30
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
HEADS = {"num_attention_heads": 32, "head_dim": 128}
# The model type, its sizes, the layers that get adapters, and the target for the ratio to bfloat16's time.
MODELS = {
    "llama-8b": (
        "llama",
        HEADS | {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8},
        [*ATTENTION, "gate_proj", "up_proj", "down_proj"],
        1.15,
    ),
    "qwen3-30b": (
        "qwen3_moe",
        HEADS
        | {"hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4, "norm_topk_prob": True}
        | {"num_experts": 128, "num_experts_per_tok": 8},
        ATTENTION,
        1.3,
    ),
}
TINY = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64, "num_experts": 8}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}


class Result(NamedTuple):
    milliseconds: float
    weights: int
    activations: int
    peak: int


def build(name, args, device):
    kind, sizes = MODELS[name][:2]
    sizes = {key: TINY.get(key, value) if args.tiny else value for key, value in sizes.items()}
    config = transformers.AutoConfig.for_model(kind, **sizes, num_hidden_layers=args.layers, vocab_size=128)
    options = {"experts_implementation": "grouped_mm"} if "num_experts" in sizes else {}
    torch.manual_seed(0)
    with device:
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16, **options)


def to_nf4(model):
    import bitsandbytes

    for name, layer in list(model.named_modules()):
        if type(layer) is torch.nn.Linear:
            sizes = layer.in_features, layer.out_features
            new = bitsandbytes.nn.Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4", device="meta")
            new.weight = bitsandbytes.nn.Params4bit(
                layer.weight.data, requires_grad=False, quant_type="nf4", module=new
            )
            model.set_submodule(name, new.to(layer.weight.device))
    model.is_loaded_in_4bit = True  # PEFT then takes its wrapper for bitsandbytes
    return model


class Training:
    """A model with adapters, its input and its optimizer."""

    def __init__(self, model, targets, args, device):
        self.weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        if args.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        shape = 1, args.tokens, model.config.hidden_size
        self.x = torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
        self.model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets)).train()
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 1e-5, fused=True)
        for _ in range(3):
            self.milliseconds()

    def forward(self):
        with torch.autocast(self.x.device.type, torch.bfloat16):
            return (self.model(inputs_embeds=self.x, use_cache=False).last_hidden_state * self.x.detach()).mean()

    def finish(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.x.grad = None
        if self.x.is_cuda:
            torch.cuda.synchronize()

    def milliseconds(self):
        start = time.perf_counter()
        self.finish(self.forward())
        return 1e3 * (time.perf_counter() - start)

    def memory(self, others):
        """The bytes of the weights, of the activations and at the peak. `others` were allocated before this model."""
        gc.collect()
        if self.x.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        loss = self.forward()
        held = torch.cuda.memory_allocated() - others if self.x.is_cuda else self.weights
        self.finish(loss)
        peak = torch.cuda.max_memory_allocated() - others if self.x.is_cuda else self.weights
        if not loss.isfinite():
            raise ValueError(f"the loss is {loss.item()}")
        return self.weights, held - self.weights, peak

    def print_profile(self, rows):
        with torch.profiler.profile() as profile:
            self.milliseconds()
        order = "self_device_time_total" if self.x.is_cuda else "self_cpu_time_total"
        print(profile.key_averages().table(sort_by=order, row_limit=rows, max_name_column_width=60))


def measure(name, contenders, args, device):
    """Each contender's result. They take turns step by step, because the speed of a host drifts."""
    trainings, sizes = {}, {}
    for contender, convert in contenders.items():
        gc.collect()
        others = torch.cuda.memory_allocated() if device.type == "cuda" else 0
        try:
            training = Training(convert(build(name, args, device)), MODELS[name][2], args, device)
        except Exception as error:
            if convert is not to_nf4:
                raise
            print(f"{name:10} {contender:17} FAILED: {error!r}")
            continue
        trainings[contender], sizes[contender] = training, training.memory(others)
    turns = [{contender: each.milliseconds() for contender, each in trainings.items()} for _ in range(args.steps)]
    for training in trainings.values() if args.profile else []:
        training.print_profile(args.profile)
    return {key: Result(statistics.median(turn[key] for turn in turns), *sizes[key]) for key in trainings}


def describe(result, plain, has_memory):
    text = f"{result.milliseconds:8.2f} ms  {result.milliseconds / plain.milliseconds:5.2f} x bfloat16"
    if has_memory:
        sizes = {"weights": result.weights, "activations": result.activations, "peak": result.peak}
        text += "".join(f"  {name} {size / GIB:5.2f} GiB" for name, size in sizes.items())
    return text


def verdict(result, plain, target):
    """Whatever a quantized model keeps beyond bfloat16's activations does not count as activations."""
    ratio = result.milliseconds / plain.milliseconds
    more = (result.peak - result.weights - min(result.activations, plain.activations)) / GIB
    return (
        f"time {ratio:.3f} of at most {target}: {'met' if ratio <= target else 'MISSED'}; "
        f"{more:.2f} GiB beyond weights and activations, of at most 1: {'met' if more <= 1 else 'MISSED'}"
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--format", default="int4-g128")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=40, help="timed, after three that are not")
    parser.add_argument("--checkpointing", action="store_true", help="compute each layer again in the backward pass")
    parser.add_argument("--profile", type=int, nargs="?", const=20, metavar="ROWS", help="print torch's profile too")
    parser.add_argument("--tiny", action="store_true", help="shrink the layers, to try this script without a GPU")
    args = parser.parse_args(argv)
    if not (torch.cuda.is_available() or args.tiny):
        parser.error("there is no GPU; pass --tiny")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    is_gpu = device.type == "cuda"

    contenders = {
        "bfloat16": lambda model: model,
        args.format: lambda model: humming.quantize_model(model, args.format),
    }
    if importlib.util.find_spec("bitsandbytes"):
        contenders["bitsandbytes NF4"] = to_nf4
    print(f"{torch.cuda.get_device_name() if is_gpu else 'CPU'}, {args.layers} layers, {args.tokens} tokens")
    for name in args.models:
        results = measure(name, contenders, args, device)
        for contender, result in results.items():
            print(f"{name:10} {contender:17}{describe(result, results['bfloat16'], is_gpu)}", flush=True)
        if is_gpu and not args.tiny:
            print(f"{name:10} {verdict(results[args.format], results['bfloat16'], MODELS[name][3])}")


if __name__ == "__main__":
    main()
