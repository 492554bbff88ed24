"""Tests in which vLLM's own classes drive Humming. `scripts/fetch-vllm` fills the folder that HUMMING_VLLM names."""

import os
import sys

import pytest

if not os.environ.get("HUMMING_VLLM"):
    pytest.exit("HUMMING_VLLM does not name a folder made by scripts/fetch-vllm")
sys.path.append(os.environ["HUMMING_VLLM"])


def pytest_terminal_summary(terminalreporter):
    if (helpers := sys.modules.get("tests.adapters.in_vllm.helper_operators")) is not None:
        terminalreporter.write_line(f"routing kernels: {'vLLM' if helpers.HAS_ROUTING_KERNELS else 'plain torch'}")
