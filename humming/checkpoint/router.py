"""The router and the shared expert that stand beside a layer's experts in a model folder."""

import os
from typing import Any

import torch

from humming.checkpoint.base import Json, blame, choice, option, take
from humming.checkpoint.expert_functions import model_type, number
from humming.checkpoint.leftovers import is_unused, refuse_tensors
from humming.checkpoint.reader import open_for
from humming.standard import WIDE_FLOATS

# The names of a block's modules, and of a router's tensor. Loaded models of transformers have them too.
ROUTERS, SHARED_EXPERTS, SHARED_GATE = ("gate", "router"), ("shared_expert", "shared_experts"), "shared_expert_gate"
SELECTION_BIAS = "e_score_correction_bias"

# config.json does not describe a router in full, so only these types are read.
RENORMALIZED_SOFTMAX = ("gpt_oss", "mixtral", "qwen3_5_moe_text")
SOFTMAX = ("olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next")
GROUPED_SIGMOID = ("deepseek_v3", "deepseek_v32", "glm4_moe", "kimi_k2")


def router_rule(config: Json) -> dict[str, Any]:
    kind = model_type(config)
    known = (*RENORMALIZED_SOFTMAX, *SOFTMAX, *GROUPED_SIGMOID)
    if kind not in known:
        raise ValueError(
            f"the router of the model_type {kind!r} is known only to its model; accepted: {', '.join(sorted(known))}; "
            "use load_model, or make a humming.Router"
        )
    scoring = "sigmoid" if kind in GROUPED_SIGMOID else "softmax"
    rule: dict[str, Any] = {
        "top_k": option(config, "num_experts_per_tok", int),
        "scoring": choice(config, "scoring_func", [scoring], scoring),
        "renormalize": kind in RENORMALIZED_SOFTMAX or option(config, "norm_topk_prob", bool),
    }
    if kind in GROUPED_SIGMOID:
        choice(config, "topk_method", ["noaux_tc"], "noaux_tc")
        if not (scale := number(config.get("routed_scaling_factor"), "routed_scaling_factor", 0)):
            raise ValueError("the config has no routed_scaling_factor")
        rule |= {"scale": scale, "groups": option(config, "n_group", int)}
        rule["top_groups"] = option(config, "topk_group", int)
    return rule


def read_router(path: str | os.PathLike[str], prefix: str) -> tuple[dict[str, Any], str | None]:
    """For the experts `prefix`, the arguments of `Router`, and the name of the shared expert if there is one."""
    checkpoint, prefix = open_for(path, prefix)
    with blame(checkpoint.config_path, prefix):
        rule = router_rule(checkpoint.text_config)
    block = prefix.rpartition(".")[0] + "."
    files = checkpoint.files
    stored = [name.removeprefix(block) for name in files.paths if name.startswith(block) and not is_unused(name)]
    children = {name.partition(".")[0] for name in stored}
    router = next((name for name in ROUTERS if name in children), ROUTERS[0])
    shared = next((name for name in SHARED_EXPERTS if name in children), None)

    wanted = {"weight": f"{router}.weight"}
    if f"{router}.bias" in stored:
        wanted["bias"] = f"{router}.bias"
    if rule["scoring"] == "sigmoid":
        wanted["selection_bias"] = f"{router}.{SELECTION_BIAS}"
    if shared and SHARED_GATE in children:
        wanted["shared_gate"] = f"{SHARED_GATE}.weight"
    with blame(files.describe(block + router) or checkpoint.folder, block + router):
        read_elsewhere = (prefix.removeprefix(block), shared)
        others = [name for name in stored if name.partition(".")[0] not in read_elsewhere]
        refuse_tensors([name for name in others if name not in wanted.values()])
        tensors = {name: files.read(block + name) for name in others}
        rule |= {key: take(tensors, name, WIDE_FLOATS) for key, name in wanted.items() if key != "shared_gate"}
        if "shared_gate" in wanted:
            hidden = take(tensors, wanted["weight"], WIDE_FLOATS, [None, None]).shape[1]
            gate = take(tensors, wanted["shared_gate"], WIDE_FLOATS, [1, hidden])
            rule |= {"weight": torch.cat([rule["weight"], gate]), "shared_gate": True}
    return rule, shared and block + shared
