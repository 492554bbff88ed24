"""Judges and prints the engines' results."""

import re
import statistics

SPEEDS = ("decode_1", "decode_32", "prefill")
PEERS = ("stock", "original")
GAPS = ("expected_mean", "decode_gap_mean", "first_case_gap_mean")


def compare(result, first):
    """How far an engine's outputs are from those of the first engine with the same model."""
    same = [ours == theirs for ours, theirs in zip(result["greedy"], first["greedy"], strict=False)]
    fields = {"same_greedy": f"{sum(same)}/{len(same)}"}
    if "prompt_logprobs" in result and "prompt_logprobs" in first:  # a server gives none
        pairs = zip(result["prompt_logprobs"], first["prompt_logprobs"], strict=True)
        fields["first_case_gap_mean"] = statistics.fmean(abs(ours - theirs) for ours, theirs in pairs)
    return fields


def read_log(log):
    layers = set(re.findall(r" (?:attention|linear|moe) +\| +\d+ \| (\w+)", log)) - {"unquantized"}
    return {"layers": sorted(layers), "weights_gib": re.findall(r"Model loading took ([\d.]+) GiB", log)}


def verdict(result, log, tolerance):
    if "done" not in result:
        errors = [line for line in re.findall(r"\w+Error: .{,200}", log) if "torchcodec" not in line]
        return f"FAILED {errors[-1:]}"
    wide = [gap for gap in GAPS if not result.get(gap, 0) <= tolerance]  # NaN is too wide as well
    return f"FAILED {wide} above {tolerance}" if wide else "ok"


def summarize(jobs, results, logs, tolerance):
    """Prints a line for each engine, and then Humming's speed-ups. Returns whether every engine has passed."""
    firsts, passed = {}, []
    for job in jobs:
        result, log = results[job["name"]], logs[job["name"]]
        result |= read_log(log)
        if "greedy" in result:
            result |= compare(result, firsts.setdefault(job["model"], result))
        shown = {key: value for key, value in result.items() if not re.match("kernels|greedy|prompt_|done", key)}
        fields = (
            f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in shown.items()
        )
        print(job["name"], outcome := verdict(result, log, tolerance), *fields)
        passed += [job] * (outcome == "ok")

    timed = [job for job in passed if job["time"]]
    for job in timed:
        alike = [other for other in timed if (other["model"], other["mode"]) == (job["model"], job["mode"])]
        peers = [other for other in alike if other["backend"] in PEERS]
        if peers and job not in peers:
            ours, *theirs = (
                [statistics.median(results[each["name"]][key]) for key in SPEEDS] for each in [job, *peers]
            )
            ratios = (f"{speed / max(others):.2f}" for speed, *others in zip(ours, *theirs, strict=True))
            print(f"{job['name']} over {' and '.join(peer['backend'] for peer in peers)}:", " / ".join(ratios))
    return len(passed) == len(jobs)
