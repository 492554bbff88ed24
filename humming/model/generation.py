"""`generate`: transformers prepares the settings, logits processors and stopping criteria, and `Decoder` runs."""

import threading
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from humming.model.decoder import Decoder
from humming.model.suitability import Unsuited, check_model, check_positions

# transformers hides these from a custom loop, or the caller expects them to be filled or used.
DECLINED_KEYWORDS = ("assistant_model", "cache", "custom_generate", "past_key_values", "synced_gpus", "tokenizer")
# Of what transformers hands to the loop, these need no action. The cache is an empty one of its own.
IDLE_INPUTS = ("cache", "logits_to_keep", "past_key_values", "use_cache")
PLAIN_CACHES = (None, "dynamic", "static")
# Calls take turns, because a join changes the layers, and a capture tolerates no other.
TURN = threading.RLock()


def generate(model: Any, inputs: Tensor | None = None, **keywords: Any) -> Any:
    """`model.generate(inputs, **keywords)` on fused layers. On a GPU, each token is one replay of a CUDA graph.

    If the model or the call does not suit that, a warning says why, and `model.generate` runs as it is.
    """
    if not callable(getattr(model, "generate", None)):
        raise TypeError(f"model must be a model of transformers that generates text, got {type(model).__name__}")
    run = model.generate if inputs is None else partial(model.generate, inputs)
    try:
        with TURN:
            check_model(model)
            return run(**for_own_loop(keywords))
    except Unsuited as reason:
        warnings.warn(f"generating with transformers' own loop, which is slower, because {reason}", stacklevel=2)
    return run(**keywords)


def for_own_loop(keywords: dict[str, Any]) -> dict[str, Any]:
    from transformers import StoppingCriteriaList, StopStringCriteria

    keywords = dict(keywords)
    if keywords.get("stop_strings") and keywords.get("tokenizer") is not None and not keywords.get("token_healing"):
        strings = StopStringCriteria(keywords.pop("tokenizer"), keywords["stop_strings"])
        criteria = StoppingCriteriaList([*(keywords.get("stopping_criteria") or ()), strings])
        keywords |= {"stop_strings": None, "stopping_criteria": criteria}
    for name in DECLINED_KEYWORDS:
        if keywords.get(name) is not None and keywords[name] is not False:
            raise Unsuited(f"the call has the argument {name}")
    check_cache(keywords.get("cache_implementation"))  # "paged" would never reach the loop
    loop = partial(decode, keywords.pop("streamer", None))
    return keywords | {"custom_generate": loop}


def check_cache(implementation: str | None) -> None:
    if implementation not in PLAIN_CACHES:
        raise Unsuited(f"cache_implementation is {implementation!r}")


def make_decoder(model: Any, prompt: Tensor, config: Any, inputs: dict[str, Any]) -> Decoder:
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise Unsuited(f"the call asks for {mode.replace('_', ' ')}")
    for name in ("return_dict_in_generate", "prefill_chunk_size", "guidance_scale"):
        if getattr(config, name, None):
            raise Unsuited(f"{name} is set")
    check_cache(config.cache_implementation)
    mask, positions = inputs.pop("attention_mask", None), inputs.pop("position_ids")
    if others := [name for name, value in inputs.items() if value is not None and name not in IDLE_INPUTS]:
        raise Unsuited(f"the call has the argument {others[0]}")
    is_real = torch.ones_like(prompt, dtype=torch.bool) if mask is None else mask.bool()
    if not prompt.numel() or is_real.shape != prompt.shape or positions.shape[1:] != prompt.shape[1:]:
        raise Unsuited(f"the prompt is {list(prompt.shape)}: it is empty, or its mask or positions have another shape")
    max_length = max(config.max_length, prompt.shape[1] + 1)
    check_positions(model, int(positions.max()) + 1 + max_length - prompt.shape[1])
    return Decoder(model, is_real, positions.expand_as(prompt), max_length)


def decode(
    streamer: Any,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Tensor:
    """Greedy search and sampling. transformers goes by the names of the arguments."""
    decoder = make_decoder(model, input_ids, generation_config, model_kwargs)
    device = input_ids.device
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    finished = torch.zeros(len(input_ids), dtype=torch.bool, device=device)
    if streamer is not None:
        streamer.put(input_ids.cpu())

    logits = decoder.prefill(input_ids)
    while True:
        scores = logits_processor(input_ids, logits.to(device, torch.float32))
        tokens = scores.softmax(-1).multinomial(1)[:, 0] if generation_config.do_sample else scores.argmax(-1)
        if pads:
            tokens = torch.where(finished, generation_config._pad_token_tensor, tokens)
        input_ids = torch.cat([input_ids, tokens[:, None]], 1)
        finished = finished | stopping_criteria(input_ids, None)

        # A GPU starts the next step before the CPU looks at this one, so that it never waits for Python.
        host_tokens, host_finished = (each.to("cpu", non_blocking=True) for each in (tokens, finished))
        is_last = input_ids.shape[1] >= decoder.max_length
        if input_ids.is_cuda:
            copied = torch.cuda.current_stream(device).record_event()
            if not is_last:
                logits = decoder.step(tokens)
            copied.synchronize()
        if streamer is not None:
            streamer.put(host_tokens)
        if is_last or host_finished.all():
            break
        if not input_ids.is_cuda:
            logits = decoder.step(tokens)

    if streamer is not None:
        streamer.end()
    return input_ids
