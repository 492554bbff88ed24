"""Measures how loading grows with the number of tensors: python -m tests.support.many_tensors LAYERS...

The models are tiny, but have DeepSeek V3's architecture, its 256 experts in a layer, and its block FP8.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch

import humming
from tests.support import writers
from tests.support.tiny import TINY, transformers

SIZES = {"intermediate_size": 64, "moe_intermediate_size": 32, "num_key_value_heads": 2, "first_k_dense_replace": 0}
SIZES |= dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 32)


def write_model(folder, layers, experts=256):
    """Returns the number of tensors."""
    config = transformers.DeepseekV3Config(**TINY | SIZES | {"num_hidden_layers": layers}, n_routed_experts=experts)
    with torch.device("meta"):
        state = transformers.DeepseekV3ForCausalLM(config).state_dict()
    tensors = {name: torch.ones(each.shape).bfloat16() for name, each in state.items() if ".experts." not in name}
    for projection, shape in (("gate_proj", (32, 64)), ("up_proj", (32, 64)), ("down_proj", (64, 32))):
        quantization, stored, _ = writers.fp8(*shape, 0, (32, 32))
        for layer in range(layers):
            for expert in range(experts):
                tensors |= writers.named(f"model.layers.{layer}.mlp.experts.{expert}.{projection}", stored)
    writers.write_tensors(folder / "model.safetensors", tensors)
    writers.write_json(folder / "config.json", config.to_dict() | {"quantization_config": quantization})
    return len(tensors)


def measure(small, folder):
    """Seconds, and the MiB by which the peak of the process grows. The small model does the imports."""
    humming.load_model(small, "cpu")
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    humming.load_model(folder, "cpu")
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


if __name__ == "__main__":
    # A process would inherit the peak of its parent, so the files are written by others too.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for layers in map(int, sys.argv[1:]):
            with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as folder:
                pool.apply(write_model, (Path(small), 1, 16))
                count = pool.apply(write_model, (Path(folder), layers))
                seconds, growth = pool.apply(measure, (small, folder))
            print(f"{layers} layers, {count} tensors: {seconds:.1f} s, {growth:.0f} MiB", flush=True)
