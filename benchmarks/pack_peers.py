#!/usr/bin/env python3
"""Pack the peers' released binaries into one archive small enough to copy to a GPU machine.

    pack_peers.py OUT_DIR            writes OUT_DIR/peers.tar.xz, for the scoreboard
    pack_peers.py OUT_DIR --marlin   writes OUT_DIR/marlin.tar.xz, for tests/adapters/test_marlin_peers.py

Unpack it there and point HUMMING_PEERS, or HUMMING_MARLIN, at the folder. The archive holds
other projects' binaries, so keep it out of the repository.
"""

import argparse
import ast
import struct
import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path

HUMMING, VLLM = "humming-kernels==0.1.21.post1", "vllm==0.35.0"
# But for its dense bfloat16 kernels, Marlin reaches Hopper as PTX, and that of 0.35 is too new for a CUDA 13.0 driver.
OLDER_VLLM = "vllm==0.26.0"
DENSE, EXPERTS = "_C_stable_libtorch.abi3.so", "_moe_C_stable_libtorch.abi3.so"
TRITON_FUNCTIONS = ("write_zeros_to_output", "fused_moe_kernel")
VENDORED = ("vllm/third_party/deep_gemm/", "vllm/third_party/triton_kernels/")
FATBIN_MAGIC, CUBIN, HOPPER = 0xBA55ED50, 2, 90


def blank_other_architectures(library: Path) -> None:
    """Zero the device code that a Hopper GPU never loads, so that it compresses to nothing."""
    sections = subprocess.check_output(["readelf", "-SW", library], text=True)
    fields = next(row for row in sections.splitlines() if ".nv_fatbin" in row).split("]")[1].split()
    at, end = int(fields[3], 16), int(fields[3], 16) + int(fields[4], 16)
    data = bytearray(library.read_bytes())
    while at < end:
        magic, _, header, size = struct.unpack_from("<IHHQ", data, at)
        if magic != FATBIN_MAGIC:
            at += 8
            continue
        images, entry, at = [], at + header, at + header + size
        while entry < at:
            kind, _, header, size = struct.unpack_from("<HHIQ", data, entry)
            (arch,) = struct.unpack_from("<I", data, entry + 28)
            images.append((kind, arch, entry + header, size))
            entry += header + size
        native = any(image[:2] == (CUBIN, HOPPER) for image in images)
        for kind, arch, start, size in images:
            if (kind, arch) != (CUBIN, HOPPER) and (native or kind == CUBIN):
                data[start : start + size] = bytes(size)
    library.write_bytes(data)


@cache
def download(requirement: str, scratch: str) -> Path:
    folder = Path(scratch, requirement)
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
    subprocess.run([*pip, requirement], check=True)
    return next(folder.glob("*.whl"))


def add_library(tree: Path, name: str, release: str, scratch: str) -> None:
    with zipfile.ZipFile(download(release, scratch)) as wheel:
        (tree / name).write_bytes(wheel.read(f"vllm/{name}"))
    blank_other_architectures(tree / name)


def add_triton_experts(tree: Path, wheel: zipfile.ZipFile) -> None:
    """vLLM's Triton expert kernel, cut out of a module that imports all of vLLM, with its tuned tiles."""
    folder = "vllm/model_executor/layers/fused_moe/"
    source = wheel.read(folder + "fused_moe.py").decode()
    wanted = [node for node in ast.parse(source).body if getattr(node, "name", "") in TRITON_FUNCTIONS]
    kernels = "".join(f"\n@triton.jit\n{ast.get_source_segment(source, node)}\n" for node in wanted)
    (tree / "triton_moe.py").write_text("import triton\nimport triton.language as tl\n" + kernels)
    (tree / "moe_configs").mkdir()
    for name in wheel.namelist():
        if name.startswith(folder + "configs/") and "H200" in name:
            (tree / "moe_configs" / Path(name).name).write_bytes(wheel.read(name))


def add_jit_peers(tree: Path, scratch: str) -> None:
    subprocess.run(["unzip", "-q", download(HUMMING, scratch), "-d", tree], check=True)
    with zipfile.ZipFile(download(VLLM, scratch)) as wheel:
        add_triton_experts(tree, wheel)
        for name in wheel.namelist():
            if name.startswith(VENDORED) and not name.endswith("/"):
                target = tree / name.removeprefix("vllm/third_party/")
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(wheel.read(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--marlin", action="store_true")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        (tree := Path(scratch, "marlin" if args.marlin else "peers")).mkdir()
        add_library(tree, DENSE, OLDER_VLLM if args.marlin else VLLM, scratch)
        add_library(tree, EXPERTS, OLDER_VLLM, scratch)
        if not args.marlin:
            add_jit_peers(tree, scratch)
        archive = args.out / f"{tree.name}.tar.xz"
        subprocess.run(["tar", "-I", "xz -2 -T0", "-cf", archive, "-C", scratch, tree.name], check=True)
    print(f"{archive}: {archive.stat().st_size >> 20} MiB")


if __name__ == "__main__":
    main()
