"""Installing in the place of humming-kernels, with pip, in a throwaway environment. That package is a mock here."""

import os
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

import humming
import humming_guard

THEIRS = {"humming/__init__.py": "", "humming/config/__init__.py": ""}
PLUGIN = (
    "from importlib.metadata import entry_points\n"
    "for point in entry_points(group='vllm.general_plugins', name='humming'): point.load()()"
)


def write_wheel(folder, name, files):
    info = f"{name}-0.1.dist-info"
    files = {
        **{path.replace("INFO", info): content for path, content in files.items()},
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name.replace('_', '-')}\nVersion: 0.1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(path := folder / f"{name}-0.1-py3-none-any.whl", "w") as wheel:
        for member, content in files.items():
            wheel.writestr(member, content)
        wheel.writestr(f"{info}/RECORD", "".join(f"{member},,\n" for member in files))
    return path


def our_files():
    """What a build would pack, with the entry point as pyproject.toml states it."""
    package = Path(humming.__file__).parent
    paths = [Path(humming_guard.__file__), *package.rglob("*.py"), *package.glob("*.so")]
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    entry = project.split('[project.entry-points."vllm.general_plugins"]\n')[1].splitlines()[0].replace('"', "")
    files = {str(path.relative_to(package.parent)): path.read_bytes() for path in paths}
    return files | {"INFO/entry_points.txt": f"[vllm.general_plugins]\n{entry}\n"}


def test_every_mixed_installation_names_the_command_that_repairs_it(tmp_path):
    pip = pytest.importorskip("pip")
    ours, theirs = write_wheel(tmp_path, "humming_gemm", our_files()), write_wheel(tmp_path, "humming_kernels", THEIRS)
    venv.create(tmp_path / "my env")
    python = tmp_path / "my env/bin/python"
    (packages,) = tmp_path.glob("my env/lib/*/site-packages")
    # pip refuses to remove anything from these, since they are outside the environment.
    borrowed = [*(str(Path(module.__file__).parents[1]) for module in (pip, torch)), sysconfig.get_path("purelib")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"PIP_NO_INDEX": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_COMPILE": "0"}

    def run(*command, check=True):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert (result.returncode == 0) == check, result.stderr
        return result.stderr

    def repair(statement):
        error = run(python, "-c", statement, check=False)
        assert "ImportError" in error and "humming-kernels" in error
        run("sh", "-c", error.splitlines()[-1])
        assert (packages / "humming/__init__.py").stat().st_size and not (packages / "humming/config").exists()

    run(python, "-m", "pip", "install", theirs)
    run(python, "-m", "pip", "install", "--ignore-installed", ours)
    repair("import humming")
    run(python, "-m", "pip", "install", theirs)  # as reinstalling vLLM does
    repair(PLUGIN)
    run(python, "-m", "pip", "install", theirs)
    run(python, "-m", "pip", "uninstall", "-y", "humming-kernels")
    repair(PLUGIN)
    run(python, "-c", f"{PLUGIN}\nimport humming.tune\nassert humming.__file__.startswith({str(packages)!r})")
