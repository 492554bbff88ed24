"""The regexes in a config. They come from a user's file, so their time and their memory are bounded."""

import re
import reprlib
from functools import lru_cache
from typing import Any

import regex

from humming.checkpoint.base import Json, option

MATCH_SECONDS = 1.0
MAX_LENGTH = 1 << 22  # one pattern may list every module of a model
MAX_ADDED_SIZE = 1000  # more than any module's name can match

# An escape, a set, a counted repeat, or any other character.
_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?|\{([0-9]+)(?:,[0-9]*)?\}|.", re.DOTALL)
# Comments, verbose mode, nested sets and recursion would hide a pattern's size from `unrolled_size`.
_UNMEASURED = re.compile(r"\(\?(#|[a-zA-Z0-9-]{0,20}[xV]|[a-zA-Z0-9-]{20}|[R&]|[+-]?[0-9]|P[>&])|\[:[^\]]{1,40}:\]")


def unrolled_size(pattern: str) -> int:
    """About how many nodes `regex` compiles a pattern to: it copies what is repeated once for each required match."""
    limit = 2 * len(pattern) + MAX_ADDED_SIZE
    size = last = 0  # of all so far, and of the item that a repeat would copy
    starts: list[int] = []
    for token in _TOKEN.finditer(pattern):
        if token[1] or token[0] == "+":
            copies = int(token[1].lstrip("0")[:9] or 0) if token[1] else 1
            size, last = size + last * copies, last * (copies + 1)
        elif token[0] == "(":
            starts.append(size)
        else:
            size += 1
            last = size - starts.pop() if token[0] == ")" and starts else 1
        if size > limit:
            raise ValueError(f"its repeat counts ask for more than {MAX_ADDED_SIZE} characters")
    return size


@lru_cache(maxsize=1 << 16)  # a config may list every module as a pattern, which is more than regex's own cache holds
def _compile_small(pattern: str) -> Any:
    """None for a pattern that is much larger than its text. Many of those must not stay in memory."""
    if len(pattern) > MAX_LENGTH:
        raise ValueError(f"it has more than {MAX_LENGTH} characters")
    if _UNMEASURED.search(pattern):
        raise ValueError("comments, verbose mode, POSIX classes and recursion are not supported")
    return regex.compile(pattern, cache_pattern=False) if unrolled_size(pattern) <= 2 * len(pattern) else None


def matches(pattern: str, module: str, anywhere: bool = False) -> bool:
    """Whether a regex matches at the start of a module's name, or anywhere in it. It need not reach the end."""
    try:
        compiled = _compile_small(pattern) or regex.compile(pattern, cache_pattern=False)
        return (compiled.search if anywhere else compiled.match)(module, timeout=MATCH_SECONDS) is not None
    except (regex.error, ValueError, OverflowError, TimeoutError, RecursionError) as error:
        raise ValueError(f"the config's pattern {reprlib.repr(pattern)} cannot be matched: {error}") from error


def dynamic_overrides(config: Json, module: str) -> dict[str, Any] | None:
    """The overrides that GPTQModel's and vLLM's `dynamic` rules give a module; None if they leave it out."""
    rules = option(config, "dynamic", dict, {})
    if any(rule.startswith("-:") and matches(rule[2:], module) for rule in rules):
        return None
    matching = (rule for rule in rules if not rule.startswith("-:") and matches(rule.removeprefix("+:"), module))
    return next((option(rules, rule, dict, {}) for rule in matching), {})
