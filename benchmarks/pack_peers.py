#!/usr/bin/env python3
"""Pack the peers' released binaries into one archive small enough to copy to a GPU machine.

    pack_peers.py OUT_DIR     writes OUT_DIR/peers.tar.xz

Unpack it there and point HUMMING_PEERS at the folder. The archive holds other projects'
binaries, so keep it out of the repository.
"""

import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HUMMING, VLLM = "humming-kernels==0.1.21.post1", "vllm==0.35.0"
VLLM_LIBRARIES = {
    "_C_stable_libtorch.abi3.so": VLLM,
    # Marlin's MoE kernels reach Hopper as PTX, and that of 0.35 is too new for a CUDA 13.0 driver.
    "_moe_C_stable_libtorch.abi3.so": "vllm==0.26.0",
}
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


def download(requirement: str, scratch: str) -> Path:
    folder = Path(scratch, requirement)
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
    subprocess.run([*pip, requirement], check=True)
    return next(folder.glob("*.whl"))


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "peers")
        subprocess.run(["unzip", "-q", download(HUMMING, scratch), "-d", tree], check=True)
        for name, release in VLLM_LIBRARIES.items():
            with zipfile.ZipFile(download(release, scratch)) as wheel:
                (tree / name).write_bytes(wheel.read(f"vllm/{name}"))
            blank_other_architectures(tree / name)
        with zipfile.ZipFile(download(VLLM, scratch)) as wheel:
            for name in wheel.namelist():
                if name.startswith("vllm/third_party/deep_gemm/") and not name.endswith("/"):
                    target = tree / name.removeprefix("vllm/third_party/")
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.write_bytes(wheel.read(name))
        archive = out / "peers.tar.xz"
        subprocess.run(["tar", "-I", "xz -2 -T0", "-cf", archive, "-C", scratch, "peers"], check=True)
    print(f"{archive}: {archive.stat().st_size >> 20} MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
