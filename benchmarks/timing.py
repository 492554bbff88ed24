"""One timing method for every contender: that of `humming bench`.

It is loaded by its path because in one peer's process the name `humming` belongs to that peer.
"""

import runpy
from pathlib import Path

_method = runpy.run_path(str(Path(__file__).resolve().parents[1] / "humming" / "cli" / "timing.py"))
COLD_BYTES, graph_us = _method["COLD_BYTES"], _method["graph_us"]
