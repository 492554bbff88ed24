"""One engine, in a process of its own. `run.py` starts it, and reads its result.json."""

import fcntl
import json
import math
import os
import random
import shutil
import socket
import statistics
import subprocess
import sys
import time
import timeit
import urllib.request
from collections import defaultdict
from functools import partial
from pathlib import Path

import models
from settings import BACKENDS, MODES

BATCHES, PROMPT, PREFILL = (1, 32), 128, (4, 2048)
STEPS, WINDOWS, FEW_STEPS = 32, 5, 8


def prompts(count, length, vocabulary):
    draw = random.Random(count * length).randrange
    return [[draw(3, vocabulary) for _ in range(length)] for _ in range(count)]


def requests(rows, tokens, **options):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)
    return [{"prompt_token_ids": row} for row in rows], sampling


def generate(llm, rows, tokens, **options):
    return llm.generate(*requests(rows, tokens, **options), use_tqdm=False)


def check(llm, folder, vocabulary):
    """Log-probabilities: against the checkpoint's expected logits, and of decoding against prefill."""
    import torch
    from safetensors.torch import load_file

    result, rows = {}, prompts(4, 64, vocabulary)
    if (folder / "expected.safetensors").exists():
        expected = load_file(folder / "expected.safetensors")
        rows = expected["input_ids"].tolist()
        outputs = generate(llm, [row[: n + 1] for row in rows for n in range(len(row))], 1, logprobs=vocabulary)
        got = torch.tensor([[o.outputs[0].logprobs[0][t].logprob for t in range(vocabulary)] for o in outputs])
        wanted = expected["logits"].log_softmax(-1).flatten(0, 1)
        result["expected_max"] = (got - wanted).abs().max().item()
        result["expected_mean"] = (got - wanted).abs().mean().item()
        result["expected_top1"] = f"{(got.argmax(1) == wanted.argmax(1)).sum()}/{len(got)}"

    def values(positions):
        return [entry.logprob for position in positions for entry in position.values()]

    def score(rows):
        outputs = generate(llm, rows, 1, prompt_logprobs=0)
        return [values(o.prompt_logprobs[1:]) for o in outputs]

    result["prompt_logprobs"] = sum(score(rows), [])
    starts = [row[:n] for row in rows for n in range(4, 13)]  # batches of 1, and of sizes that vLLM pads
    decoded = [
        o.outputs[0] for part in (starts[:1], starts[1:4], starts[4:]) for o in generate(llm, part, 16, logprobs=0)
    ]
    result["greedy"] = [list(o.token_ids) for o in decoded]
    again = score([start + tokens for start, tokens in zip(starts, result["greedy"], strict=True)])
    gaps = [
        abs(a - b)
        for o, row in zip(decoded, again, strict=True)
        for a, b in zip(values(o.logprobs), row[-16:], strict=True)
    ]
    return result | {"decode_gap_max": max(gaps), "decode_gap_mean": statistics.fmean(gaps)}


def step(llm, count):
    start = time.perf_counter()
    for _ in range(count):
        llm.llm_engine.step()
    return time.perf_counter() - start


def profile(action, steps):
    """Launches and microseconds of each kernel in one step. Where kernels overlap, the earlier one has the time."""
    import torch

    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        action()
        torch.cuda.synchronize()
    events = profiler.profiler.kineto_results.events()
    kernels = [e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA]
    table, busy_until = defaultdict(lambda: [0.0, 0.0]), 0
    for start, end, name in sorted((e.start_ns(), e.end_ns(), e.name()[:200]) for e in kernels):
        table[name][0] += 1 / steps
        table[name][1] += max(end - max(start, busy_until), 0) / 1000 / steps
        busy_until = max(busy_until, end)
    return dict(sorted(table.items(), key=lambda item: -item[1][1]))


def measure(llm, vocabulary):
    """Tokens per second by the wall clock, in each of several windows, and then the kernels of a step."""
    result = {}
    for batch in BATCHES:
        inputs, sampling = requests(prompts(batch, PROMPT, vocabulary), WINDOWS * STEPS + 3 * FEW_STEPS)
        llm.enqueue(inputs, sampling, use_tqdm=False)
        step(llm, FEW_STEPS)
        result[f"decode_{batch}"] = sorted(round(batch * STEPS / step(llm, STEPS)) for _ in range(WINDOWS))
        result[f"kernels_{batch}"] = profile(partial(step, llm, FEW_STEPS), FEW_STEPS)
        llm.wait_for_completion(use_tqdm=False)
    prefill = partial(generate, llm, prompts(*PREFILL, vocabulary), 1)
    prefill()  # allocates its memory
    result["prefill"] = sorted(round(math.prod(PREFILL) / t) for t in timeit.repeat(prefill, number=1, repeat=WINDOWS))
    return result | {"kernels_prefill": profile(prefill, 1)}


def meet(work, name):
    """Waits until every engine has come as far, so that none starts or ends while another is timed."""
    (work / name).touch()
    while not (work.parent / name).exists():
        time.sleep(0.2)


def model_folder(job):
    """It lies in the cache, whose keys include its path. vLLM would take expected.safetensors for weights."""
    source, folder = Path(job["model"]), Path(os.environ["VLLM_CACHE_ROOT"], "model")
    if source.is_dir():
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("expected.*"), dirs_exist_ok=True)
    else:
        models.write_config(job["model"], folder)
    return folder, json.loads((folder / "config.json").read_text())


def run_engine(job):
    started, work = time.time(), Path(job["work"])
    from vllm import LLM
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    def save(**more):
        import torch  # after vLLM, which sets variables for it

        result.update(more)
        (work / "result.json").write_text(json.dumps(result))
        torch.cuda.empty_cache()  # the other engines need the memory

    result, backend = {}, BACKENDS[job["backend"]]
    folder, config = model_folder(job)
    options = dict(max_model_len=256, max_num_seqs=64, kv_cache_memory_bytes=1 << 28, max_logprobs=-1)
    if not Path(job["model"]).is_dir():

        @register_model_loader("random")
        class RandomLoader(DefaultModelLoader):
            def get_all_weights(self, *_):
                return models.random_weights(config, seed=int(backend.reloads))

        options |= dict(load_format="random")
    if job["time"]:
        options |= dict(max_model_len=2304, max_num_batched_tokens=8192, kv_cache_memory_bytes=3 << 29)
    options |= dict(skip_tokenizer_init=True, enable_prefix_caching=False, gpu_memory_utilization=0.02)
    imported, vocabulary = time.time(), config["vocab_size"]
    llm = LLM(str(folder), **options, **backend.arguments, **MODES[job["mode"]])
    save(import_s=round(imported - started, 1), start_s=round(time.time() - imported, 1))
    if backend.reloads:
        llm.collective_rpc("reload_weights", kwargs=dict(weights_iterator=models.random_weights(config)))
    save(**check(llm, Path(job["model"]), vocabulary))
    if job["time"]:
        generate(llm, prompts(*PREFILL, vocabulary), 2)
        save(ready_s=round(time.time() - started, 1))
        meet(work, "ready")
        with open(work.parent / "ready") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            save(**measure(llm, vocabulary), done=True)
        meet(work, "timed")
    save(done=True)
    os._exit(0)  # vLLM takes seconds to shut down


def run_server(job):
    started = time.time()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in BACKENDS[job["backend"]].arguments.items()]
    flags += ["--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init", "--max-num-seqs=64"]
    flags += ["--gpu-memory-utilization=0.02", f"--kv-cache-memory-bytes={1 << 28}"]
    server = subprocess.Popen(
        [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model_folder(job)[0], *flags]
    )
    from safetensors.numpy import load_file

    prompt = load_file(Path(job["model"], "expected.safetensors"))["input_ids"][0, :4].tolist()
    body = dict(prompt=prompt, max_tokens=16, temperature=0, ignore_eos=True, return_token_ids=True)
    url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    local = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # not through the environment's proxy
    while server.poll() is None:
        try:
            reply = json.load(local.open(urllib.request.Request(url, json.dumps(body).encode(), headers)))
        except urllib.error.HTTPError as error:
            sys.exit(f"{error}: {error.read()}")
        except OSError:
            time.sleep(0.5)
        else:
            result = dict(start_s=round(time.time() - started, 1), greedy=[reply["choices"][0]["token_ids"]], done=True)
            Path(job["work"], "result.json").write_text(json.dumps(result))
            print(reply)
            server.terminate()
            server.wait(20)


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    (run_server if job["mode"] == "serve" else run_engine)(job)
