"""Checks a wheel's size and contents, and that it has code for the GPUs in TORCH_CUDA_ARCH_LIST."""

import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import files
from pathlib import Path
from zipfile import ZipFile

MAX_BYTES = 100_000_000
CONTENTS = ("humming/libhumming.so", "humming/_planner.*.so", "humming/py.typed", "*.dist-info/licenses/LICENSE")
ALLOWED_LIBRARIES = re.compile(r"(libtorch|libtorch_cpu|libstdc\+\+|libgcc_s|lib(c|m|dl|rt|pthread)|ld-linux.*)\.so.*")


def needed_libraries(library: Path) -> list[str]:
    headers = subprocess.check_output(["objdump", "--private-headers", library], text=True)
    return re.findall(r"NEEDED +(\S+)", headers)


def machine_code(library: Path) -> set[str]:
    """The architectures with their suffixes, which `--list-elf` would leave out for a family."""
    tool = next(path for path in files("nvidia-cuda-cuobjdump") or () if path.name == "cuobjdump").locate()
    listing = subprocess.run([tool, library], capture_output=True, text=True).stdout
    return set(re.findall(r"Fatbin elf code:\s+=+\s+arch = sm_(\w+)", listing))


def find_faults(wheel: Path, archs: list[str]) -> Iterator[str]:
    if (size := wheel.stat().st_size) > MAX_BYTES:
        yield f"has {size} bytes; at most {MAX_BYTES} are allowed"
    with tempfile.TemporaryDirectory() as name, ZipFile(wheel) as archive:
        archive.extractall(folder := Path(name))
        yield from (f"lacks {pattern}" for pattern in CONTENTS if not any(folder.glob(pattern)))
        libraries = list(folder.rglob("*.so"))
        for library in libraries:
            for needed in needed_libraries(library):
                if not ALLOWED_LIBRARIES.fullmatch(needed):
                    yield f"needs {needed} for {library.name}"
        wanted = set(archs) | ({"89"} if "80" in archs else set())  # Ada's FP8 kernels
        if wanted and (missing := wanted.difference(*map(machine_code, libraries))):
            yield f"has no machine code for {', '.join(f'sm_{arch}' for arch in sorted(missing))}"


if __name__ == "__main__":
    (wheel,) = map(Path, sys.argv[1:])
    setup = runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))
    cuda = setup["nvcc_version"](setup["find_nvcc"](sys.path))
    archs = setup["parse_archs"](os.environ["TORCH_CUDA_ARCH_LIST"], cuda)
    if faults := list(find_faults(wheel, archs)):
        sys.exit("\n".join(f"{wheel.name} {fault}" for fault in faults))
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB, for {', '.join(['the CPU', *archs])}")
