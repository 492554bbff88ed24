"""Refuses a `humming/` folder that is shared with the distribution humming-kernels, which vLLM depends on.

This file lies outside that folder, so it still runs after pip has overwritten or deleted ours.
"""

import json
import os
import shlex
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path


def check_folder(folder: str) -> None:
    if any(Path(folder).parent.glob("humming_kernels-*.dist-info")):
        raise ImportError(f"humming-kernels is installed in {folder}, which humming-gemm needs too. {_repair()}")


def register_with_vllm() -> None:
    """vLLM calls this as it starts. An error in `import humming` alone would only make it choose other kernels."""
    spec = find_spec("humming")
    if spec is None or spec.origin is None:
        raise ImportError(f"Removing humming-kernels has deleted files of humming-gemm. {_repair()}")
    check_folder(os.path.dirname(spec.origin))
    call_after = import_module("humming.model.hook").call_after
    for module, extend in import_module("humming.vllm.plugin").extensions().items():
        call_after(module, extend)


def _repair() -> str:
    here = Path(__file__).parent
    source = str(here) if (here / "setup.py").exists() else "HUMMING_SOURCE_FOLDER"
    for record in here.glob("humming_gemm-*.dist-info/direct_url.json"):
        origin = json.loads(record.read_text())
        source = f"{origin['vcs_info']['vcs']}+{origin['url']}" if "vcs_info" in origin else origin["url"]
    pip = f"{shlex.quote(sys.executable)} -m pip"
    return (
        f"To repair it, run:\n  {pip} uninstall -y humming-kernels humming-gemm && {pip} install {shlex.quote(source)}"
    )
