"""Makes `from_pretrained` give every method that Humming reads to Humming."""

import os
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from humming.checkpoint.base import blame, choice, without_nulls
from humming.checkpoint.files import read_json
from humming.checkpoint.reader import FAMILIES, SIDE_FILES, stated_quantization
from humming.model.architecture import check_counts, find_model_type, normalize_config
from humming.model.build import HUB_OPTIONS, require_transformers


def enable() -> None:
    """From now on, transformers' `from_pretrained` runs every checkpoint that Humming can read on Humming."""
    require_transformers()
    from transformers import GenerationConfig, PreTrainedConfig
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    from humming.model.quantizer import HummingConfig

    AUTO_QUANTIZATION_CONFIG_MAPPING.update(dict.fromkeys(FAMILIES, HummingConfig))
    original = PreTrainedConfig.get_config_dict.__func__  # type: ignore[attr-defined]
    if getattr(original, "finds_side_files", False):
        return

    @wraps(original)
    def get_config_dict(cls: Any, pretrained_model_name_or_path: Any, **keywords: Any) -> Any:
        options = {name: keywords[name] for name in HUB_OPTIONS if name in keywords}
        config, unused = original(cls, pretrained_model_name_or_path, **keywords)
        if config and not os.path.isfile(pretrained_model_name_or_path) and not keywords.get("gguf_file"):
            with blame(pretrained_model_name_or_path):
                config = complete_config(config, str(pretrained_model_name_or_path), options)
        return config, unused

    for kind in (PreTrainedConfig, GenerationConfig):  # their own reader refuses a byte-order mark
        kind._dict_from_json_file = staticmethod(lambda file: read_json(Path(file)))  # type: ignore[method-assign, assignment]
    vars(get_config_dict)["finds_side_files"] = True
    PreTrainedConfig.get_config_dict = classmethod(get_config_dict)  # type: ignore[method-assign, assignment]


def complete_config(config: dict[str, Any], path: str, hub_options: dict[str, Any]) -> dict[str, Any]:
    """transformers picks a quantizer only by an exact `quant_method` in config.json.

    It has no hook for other spellings, or for the files that older tools write instead.
    A config that is not for Humming stays as it is.
    """
    from transformers import CONFIG_MAPPING
    from transformers.utils import cached_file

    found = stated_quantization(*(part for part in (config, config.get("text_config")) if isinstance(part, dict)))
    for name, method in SIDE_FILES.items():
        quietly: dict[str, Any] = {
            f"_raise_exceptions_for_{cause}": False for cause in ("missing_entries", "connection_errors")
        }
        if (file := cached_file(path, name, **hub_options, **quietly)) and (side := read_json(Path(file))):
            found = {"quant_method": method, **without_nulls(side), **found}
            break
    try:
        method = choice(found, "quant_method", list(FAMILIES))
    except ValueError:
        return config
    check_counts(config)
    with suppress(ValueError):  # the model may bring its own code
        kind = find_model_type(config)
        own_code = {key: config[key] for key in config.keys() & {"auto_map"}}
        config = normalize_config(config, CONFIG_MAPPING[kind]) | own_code | {"model_type": kind}
    return config | {"quantization_config": found | {"quant_method": method}}
