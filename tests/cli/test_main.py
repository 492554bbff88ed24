"""What all commands share: the version, formats given as text, and how a run ends."""

import os
import subprocess
import sys
import warnings
from importlib import metadata

import pytest

from humming import QuantConfig, cli
from humming.cli import info
from humming.cli.options import read_formats


def test_version(capsys):
    with pytest.raises(SystemExit) as stopped:
        cli.main(["--version"])
    assert (stopped.value.code, capsys.readouterr().out) == (0, f"humming {metadata.version('humming-gemm')}\n")


def test_formats_as_people_type_them():
    assert read_formats([" None"]) == {"*": None}
    rules = read_formats(["none", "mlp=W4A16", "self_attn=FP8_DYNAMIC"])
    assert list(rules.items()) == [
        ("mlp", QuantConfig("int4", 128)),
        ("self_attn", QuantConfig("float8e4m3", activation="float8e4m3")),
        ("*", None),
    ]


@pytest.mark.parametrize(
    ("error", "line"),
    [(KeyError("vocab"), "KeyError: 'vocab'"), (MemoryError(), "MemoryError:"), (ValueError("a\n  b"), "a b")],
)
def test_any_error_is_one_line_and_so_is_a_warning(monkeypatch, capsys, error, line):
    def fail():
        warnings.warn("an odd\nfile", stacklevel=1)
        raise error

    monkeypatch.setattr(info, "describe_installation", fail)
    assert cli.main(["info", "--device", "cpu"]) == 1
    assert capsys.readouterr().err == f"humming: warning: an odd file\nhumming: error: {line}\n"


def test_a_closed_pipe_ends_the_run_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "humming", "info", "--device", "cpu"]
    with os.fdopen(writer, "w") as pipe:
        run = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (141, "")
