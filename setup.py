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
NEWEST_CUDA = (13, 0)
ORIN = (8, 7)  # It does not load the code for 8.0.
# The best architecture comes first, and each has the oldest CUDA that knows it. An "f" stands for a whole family.
ARCHS_OF_MAJOR = {
    7: {"75": (10, 0)},
    8: {"80": (11, 0)},
    9: {"90a": (12, 0)},
    10: {"100f": (12, 9), "100": (12, 8)},
    11: {"110f": (13, 0)},
    12: {"120f": (12, 9), "120a": (12, 8)},
}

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


def nvcc_version(nvcc: str | None) -> tuple[int, int]:
    """Without an nvcc, this is the version that the build will ask for."""
    if nvcc is None:
        return NEWEST_CUDA
    report = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    if not (match := re.search(r"release (\d+)\.(\d+)", report)):
        raise SystemExit(f"{nvcc} --version names no release, got {report!r}. Set CUDACXX to a working nvcc.")
    return int(match[1]), int(match[2])


def arch_for(capability: tuple[int, int], cuda: tuple[int, int]) -> str:
    """The architecture whose code serves a GPU, among those that this version of CUDA knows."""
    if capability == ORIN:
        return "87"
    choices = ARCHS_OF_MAJOR[min(capability[0], max(ARCHS_OF_MAJOR))]
    for arch, least_cuda in choices.items():
        if cuda >= least_cuda:
            return arch
    gpu, needed, found = (".".join(map(str, each)) for each in (capability, min(choices.values()), cuda))
    raise SystemExit(f"Compute capability {gpu} needs CUDA {needed} or later, but nvcc is of {found}. {CPU_ONLY_HINT}")


def parse_archs(text: str, cuda: tuple[int, int] = NEWEST_CUDA) -> list[str]:
    """Turns a list in the style of TORCH_CUDA_ARCH_LIST into the architectures whose code serves those GPUs."""
    spelled = re.sub(r"[a-z]{3,}", lambda name: ARCH_NAMES.get(name[0], name[0]), text.lower().replace("+ptx", ""))
    entries = re.findall(r"[^;,\s]+", spelled)
    capabilities = []
    for entry in entries:
        match = re.fullmatch(r"(\d+)\.(\d)[af]?", entry)
        if not match:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; expected compute capabilities such as '8.0;9.0'")
        if (capability := (int(match[1]), int(match[2]))) >= (7, 5):  # container images often list older GPUs too
            capabilities.append(capability)
    if entries and not capabilities:
        raise SystemExit(f"Humming needs compute capability 7.5 or later, got {text!r}. {CPU_ONLY_HINT}")
    archs = {arch_for(capability, cuda) for capability in capabilities}
    return sorted(archs, key=lambda arch: int(arch.rstrip("af")))


def select_archs(torch: dict, nvcc: str | None) -> list[str]:
    if "TORCH_CUDA_ARCH_LIST" in os.environ:
        listed = os.environ["TORCH_CUDA_ARCH_LIST"]
    elif torch["cuda"] and torch["gpus"]:
        listed = ";".join(torch["gpus"])
    elif torch["cuda"] and nvcc:  # an image is being built, for GPUs unknown
        listed = "7.5;8.0;9.0" + (";10.0;12.0" if nvcc_version(nvcc) >= (12, 8) else "")
    else:
        listed = ""
    return parse_archs(listed, nvcc_version(nvcc)) if listed else []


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
