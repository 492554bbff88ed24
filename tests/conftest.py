import os
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import humming
from tests.support.reference import arch_of, skip_if_unsupported

# The fixtures that properties use hold no state, so sharing them between examples is safe.
# On older GPUs most examples of some properties need a type that is missing.
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow, HealthCheck.filter_too_much],
)
settings.load_profile("quick")

if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))

collect_ignore = ["adapters/in_vllm"]  # test_vllm.py runs those in a process of their own

CUDA = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
)

# The library's two refusals, and the architecture from which they would be a fault.
REFUSALS = {
    "bfloat16": (80, r"bfloat16 needs compute capability 8\.0"),
    "FP8": (89, r"(activation='float8e.m.' needs|FP8 activations need) compute capability 8\.9"),
}


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skips a GPU test that needs a number type which this GPU lacks, and gives its memory back."""
    if not item.get_closest_marker("gpu"):
        return (yield)
    try:
        return (yield)
    except ValueError as error:
        for name, (arch, message) in REFUSALS.items():
            if re.search(message, str(error)) and arch_of("cuda") < arch:
                pytest.skip(f"this GPU has no {name}")
        raise
    finally:
        if torch.cuda.memory_reserved() > 2**30:  # other workers share the GPU
            torch.cuda.empty_cache()


def pytest_terminal_summary(terminalreporter):
    """Adds up what tests have counted with `record_property`, in any worker."""
    totals = Counter()
    for report in terminalreporter.getreports("passed"):
        for name, count in report.user_properties:
            totals[name] += count
    for name, count in totals.items():
        terminalreporter.write_line(f"{name}: {count}")


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    skip_if_unsupported(request.node.callspec.params.get("dtype"), request.param)
    return request.param


@pytest.fixture(params=[CUDA])
def gpu(request):
    """For what only a GPU has: graphs and streams."""
    skip_if_unsupported(request.node.callspec.params.get("dtype"), request.param)
    return request.param


@pytest.fixture(scope="session")
def fixtures():
    """The folder of checkpoints written by real quantizers."""
    folder = os.environ.get("HUMMING_FIXTURES")
    if not folder:
        pytest.skip("HUMMING_FIXTURES does not name a folder of checkpoints")
    return Path(folder)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def restored_transformers(monkeypatch):
    """Undoes `humming.enable()` after the test."""
    from transformers import GenerationConfig, PreTrainedConfig
    from transformers.quantizers import auto

    monkeypatch.setattr(PreTrainedConfig, "get_config_dict", vars(PreTrainedConfig)["get_config_dict"])
    for kind in (PreTrainedConfig, GenerationConfig):
        monkeypatch.setattr(kind, "_dict_from_json_file", vars(kind)["_dict_from_json_file"])
    monkeypatch.setattr(auto, "AUTO_QUANTIZATION_CONFIG_MAPPING", dict(auto.AUTO_QUANTIZATION_CONFIG_MAPPING))


@pytest.fixture
def enabled(restored_transformers):
    humming.enable()


def pytest_collection_modifyitems(items):
    """The emulator's three long tests go first, so that one worker compiles them while the other runs the rest."""
    items.sort(key=lambda item: not item.name.startswith("test_kernels_compute_the_product"))
