"""Builds the native libraries with CMake and ninja. The rest of the package is described in pyproject.toml."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
OPERATORS = "libhumming"  # loaded by torch, not imported, so its name has no Python version

CPU_ONLY_HINT = 'To build for the CPU alone, set TORCH_CUDA_ARCH_LIST="".'
PYPI_TOOLKIT = "cuda-toolkit[nvcc,cudart,cccl]"  # has nvcc from CUDA 13 on

ARCH_NAMES = {"turing": "7.5", "ampere": "8.0", "ada": "8.9", "hopper": "9.0", "blackwell": "10.0;12.0"}
ARCH_OF_MAJOR = {7: "75", 8: "80", 9: "90a", 10: "100f", 11: "110f", 12: "120f"}

DESCRIBE_TORCH = """
import json, sys, torch
gpus = ["%d.%d" % torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
found = {"dir": torch.__path__[0], "version": torch.__version__, "cuda": torch.version.cuda, "gpus": gpus}
print(json.dumps({**found, "path": sys.path}))
"""


def find_torch() -> dict | None:
    """Describes a torch with the stable ABI that we target, if there is one.

    pip isolates a build through environment variables. Without them this interpreter sees the torch of the
    environment being installed into, which saves downloading gigabytes for a few headers.
    """
    if folder := os.environ.get("HUMMING_TORCH_DIR"):  # its headers and libraries serve any Python
        return {"dir": os.path.abspath(folder), "cuda": None, "gpus": [], "path": sys.path}
    unisolated = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for env in (unisolated, os.environ):
        result = subprocess.run([sys.executable, "-c", DESCRIBE_TORCH], env=env, capture_output=True, text=True)
        if result.returncode == 0:
            torch = json.loads(result.stdout.splitlines()[-1])
            if tuple(map(int, torch["version"].split(".")[:2])) >= (2, 10):
                return torch
    return None


def find_nvcc(package_folders: list[str]) -> str | None:
    in_home = [f"{os.environ[name]}/bin/nvcc" for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    from_pypi = [str(nvcc) for folder in package_folders for nvcc in Path(folder).glob("nvidia/cu*/bin/nvcc")]
    candidates = [os.environ.get("CUDACXX", ""), *in_home, "nvcc", *from_pypi, "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def nvcc_advice(torch_cuda: str | None) -> str:
    """torch pins NVIDIA's packages, so they must be of its CUDA version."""
    version = torch_cuda or "13.0"
    if int(version.split(".")[0]) < 13:
        return f"Install the CUDA toolkit {version}, and put its nvcc on PATH."
    install = shlex.join([sys.executable, "-m", "pip", "install", f"{PYPI_TOOLKIT}=={version}.*"])
    return f"Put the CUDA toolkit's on PATH, or get it with: {install}"


def parse_archs(text: str) -> list[str]:
    """Turns a list in the style of TORCH_CUDA_ARCH_LIST into the architectures whose code serves those GPUs."""
    spelled = re.sub(r"[a-z]{3,}", lambda name: ARCH_NAMES.get(name[0], name[0]), text.lower().replace("+ptx", ""))
    entries = re.findall(r"[^;,\s]+", spelled)
    majors = set()
    for entry in entries:
        match = re.fullmatch(r"(\d+)\.(\d)[af]?", entry)
        if not match:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; expected compute capabilities such as '8.0;9.0'")
        if (int(match[1]), int(match[2])) >= (7, 5):  # container images list older GPUs as a matter of course
            majors.add(min(int(match[1]), max(ARCH_OF_MAJOR)))
    if entries and not majors:
        raise SystemExit(f"Humming needs compute capability 7.5 or later, got {text!r}. {CPU_ONLY_HINT}")
    return [ARCH_OF_MAJOR[major] for major in sorted(majors)]


def select_archs(torch: dict, nvcc: str | None) -> list[str]:
    if "TORCH_CUDA_ARCH_LIST" in os.environ:
        return parse_archs(os.environ["TORCH_CUDA_ARCH_LIST"])
    if torch["cuda"] and torch["gpus"]:
        return parse_archs(";".join(torch["gpus"]))
    if torch["cuda"] and nvcc:  # an image is being built, for GPUs unknown
        knows_blackwell = "compute_121" in subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
        return parse_archs("7.5;8.0;9.0" + (";10.0;12.0" if knows_blackwell else ""))
    return []


class CMakeBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        if fullname.endswith(OPERATORS):
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def build_extensions(self) -> None:
        import pybind11

        if TORCH is None:
            raise SystemExit("Building Humming needs torch 2.10 or later. Install it first.")
        nvcc = find_nvcc(TORCH["path"])
        archs = select_archs(TORCH, nvcc)
        if archs and not nvcc:
            raise SystemExit(f"GPU kernels need nvcc. {nvcc_advice(TORCH['cuda'])}\n{CPU_ONLY_HINT}")
        print(f"Building Humming for the CPU and {'CUDA architectures ' + ', '.join(archs) if archs else 'no GPU'}")

        tools = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
        with suppress(ImportError):  # pip's CMake comes first, since the system's may be too old for C++20 in CUDA
            from cmake import CMAKE_BIN_DIR

            tools = CMAKE_BIN_DIR + os.pathsep + tools
        cmake, ninja = shutil.which("cmake", path=tools), shutil.which("ninja", path=tools)
        if not cmake or not ninja:
            raise SystemExit("Building Humming needs CMake and ninja: pip install cmake ninja")
        # Every path is given each time, because those of an isolated build do not outlive it.
        settings = {
            "CMAKE_MAKE_PROGRAM": ninja,
            "CMAKE_BUILD_TYPE": "RelWithDebInfo" if self.debug else "Release",
            "HUMMING_CUDA_ARCHS": ";".join(archs),
            "HUMMING_OUTPUT_DIR": Path(self.get_ext_fullpath(f"humming.{OPERATORS}")).resolve().parent,
            "HUMMING_TORCH_DIR": TORCH["dir"],
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        if archs:
            settings["CMAKE_CUDA_COMPILER"] = nvcc
            # NVIDIA's PyPI packages have lib/ where nvcc expects lib64/, and lack the name libcudart.so.
            toolkit = Path(nvcc).parents[1]
            if toolkit.parent.name == "nvidia" and (runtime := next(toolkit.glob("lib/libcudart.so.*"), None)):
                settings["CUDA_CUDART"] = runtime
                searched = [str(runtime.parent), os.environ.get("LIBRARY_PATH")]
                os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, searched))
        # -U: the options of an earlier build in this folder, such as HUMMING_CODECS, must not linger.
        definitions = ["-UHUMMING_*", *(f"-D{name}={value}" for name, value in settings.items())]
        definitions += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        subprocess.check_call([cmake, "-S", ROOT, "-B", self.build_temp, "-G", "Ninja", *definitions])
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        subprocess.check_call(
            [cmake, "--build", self.build_temp, "--parallel", jobs, "--target", "humming", "_planner"]
        )


if __name__ == "__main__":
    TORCH = find_torch()
    setup(
        ext_modules=[Extension(f"humming.{name}", sources=[]) for name in (OPERATORS, "_planner")],
        cmdclass={"build_ext": CMakeBuild},
        setup_requires=[] if TORCH else ["torch>=2.10"],
    )
