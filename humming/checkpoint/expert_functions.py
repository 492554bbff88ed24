"""What a layer's experts compute besides their products, as far as config.json says it.

Architectures give one key different meanings, so a key is applied only under a model_type that is listed here.
"""

import re
import reprlib

from humming.activation import Activation
from humming.checkpoint.base import Json, option

ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "mlp_hidden_act")
# These clamp the gate before the SiLU. With each stand its defaults for `Activation`.
CLAMPED: dict[str, dict[str, float]] = {
    "gpt_oss": {"limit": 7, "alpha": 1.702, "beta": 1},
    "minimax_m3": {"limit": 7, "alpha": 1.702, "beta": 1},
    "openai_privacy_filter": {"limit": 7, "alpha": 1.702, "beta": 1},
    "deepseek_v4": {"limit": 10},
    "glm5_next": {"limit": 10},
    "hy_v4": {"limit": 10},
}
# These clamp after the SiLU, with a limit for each layer.
CAPPED = {"bailing": "expert_swiglu_limit_list", "step3p": "swiglu_limits"}
# These have a function that the keys above do not describe.
OTHERS = ("ergo", "inkling", "muse_spark")
# A key with such a name changes the function. Those of shared experts belong to other modules.
FUNCTION_KEY = re.compile(r"(?!.*share).*(swiglu|situ_|(mlp|moe|expert).*(clamp|softcap)|activation_(limit|clamp)).*")


def model_type(config: Json) -> str:
    return option(config, "model_type", str, "").strip().lower()


def is_ungated(config: Json) -> bool:
    return model_type(config).startswith("nemotron")


def weighs_input(config: Json) -> bool:
    """Whether the router's weight multiplies an expert's input, and not its output."""
    return model_type(config).startswith("llama4")


def expert_activation(config: Json, prefix: str) -> Activation:
    """The function between the projections of the experts `prefix`."""
    kind = model_type(config)
    if kind.startswith(OTHERS):
        raise ValueError(f"the experts of the model_type {kind} are read only with the whole model; use load_model")
    if defaults := next((values for name, values in CLAMPED.items() if kind.startswith(name)), None):
        applied = {f"swiglu_{name}": name for name in defaults if name != "beta"}
        refuse_function_keys(config, *applied)
        stated = {name: number(config.get(key), key, defaults[name]) for key, name in applied.items()}
        return Activation("clamped_silu", gated=True, **defaults | stated)
    key = next((key for name, key in CAPPED.items() if kind.startswith(name)), "")
    refuse_function_keys(config, key)
    if is_ungated(config):
        return Activation(Activation.parse(option(config, "mlp_hidden_act", str, "relu2")).function, gated=False)
    activation = Activation.parse(option(config, ACTIVATION_KEYS, str, "silu"))
    if not (limit := layer_limit(config, key, prefix)):
        return activation
    if activation != Activation("silu"):
        raise ValueError(f"{key} is supported only with silu, not with {activation.function}")
    return Activation("capped_silu", limit=limit)


def refuse_function_keys(config: Json, *applied: str) -> None:
    for key, value in config.items():
        if key not in applied and FUNCTION_KEY.fullmatch(key) and (any(value) if isinstance(value, list) else value):
            raise ValueError(
                f"a {key} is supported only with a model_type that is known to have it, "
                f"not with {model_type(config)!r}; it is {reprlib.repr(value)}"
            )


def layer_limit(config: Json, key: str, prefix: str) -> float:
    """The entry for the layer of `prefix`, where 0 means no limit."""
    if not any(limits := option(config, key, list, [])):
        return 0
    if not (layer := re.search(r"layers\.([0-9]{1,9})\.", prefix)) or int(layer[1]) >= len(limits):
        raise ValueError(f"{key} has {len(limits)} entries, and none of them is for this layer")
    return number(limits[int(layer[1])], key, 0)


def number(value: object, key: str, default: float) -> float:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | float)):
        raise ValueError(f"{key} is {reprlib.repr(value)}; expected a number")
    return default if value is None else value
