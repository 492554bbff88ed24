import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# The fixtures that properties use hold no state, so sharing them between examples is safe.
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))

collect_ignore = ["in_vllm"]  # test_vllm.py runs those in a process of their own

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)])
def gpu(request):
    """For what only a GPU has: graphs and streams."""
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
