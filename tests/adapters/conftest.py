import pytest

import humming


@pytest.fixture
def enabled(monkeypatch):
    """Calls `humming.enable()`, and undoes it afterwards."""
    from transformers import PreTrainedConfig
    from transformers.quantizers import auto

    monkeypatch.setattr(PreTrainedConfig, "get_config_dict", vars(PreTrainedConfig)["get_config_dict"])
    monkeypatch.setattr(auto, "AUTO_QUANTIZATION_CONFIG_MAPPING", dict(auto.AUTO_QUANTIZATION_CONFIG_MAPPING))
    humming.enable()
