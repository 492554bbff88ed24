"""Every plan of every GPU names a kernel that is built, and fits that GPU."""

import itertools
import os
import re
import shutil
import subprocess
import sysconfig
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import humming
from humming import _planner
from humming._functional import block_scaled
from humming.planner import GPUS, Gpu, Plan, built_architectures, built_kernels, legal_launches
from tests.kernels.test_plans import BYTE_FORMATS, FAST, FAST_FORMATS, FORMATS, GEMV_FORMATS


class Limits(NamedTuple):
    """From the technical specifications in NVIDIA's CUDA programming guide."""

    block_kib: int
    sm_kib: int
    warps: int


LIMITS = {
    75: Limits(64, 64, 32),
    80: Limits(163, 164, 64),
    86: Limits(99, 100, 48),
    89: Limits(99, 100, 48),
    90: Limits(227, 228, 64),
    100: Limits(227, 228, 64),
    120: Limits(99, 100, 48),
    121: Limits(99, 100, 48),
}
CAPABILITIES = {"T4": 75, "A100": 80, "A10": 86, "L4": 89, "RTX 4090": 89, "H20": 90, "H100": 90, "B200": 100}
CAPABILITIES |= {"RTX 5090": 120, "GB10": 121}
OWN_FAMILIES = {9: ("wgmma", "upright"), 12: ("block-scaled",)}
PROFILES = GPUS | {"GB10": Gpu(120, 48, 100)}

WIDEST_SLOTS = ["int8-g16-fzp", "int8-g16-fzp-scale:float32-aint8-ag32", "float8e5m2-g16-scale:float32-afp8-ag32"]
MARLIN = [f"int{bits}{group}{zp}" for bits in (4, 8) for group in ("", "-g32", "-g64", "-g128") for zp in ("", "-zp")]
WEIGHTS = [
    *(
        (name, "packed")
        for name in dict.fromkeys([*FORMATS, *FAST_FORMATS, *BYTE_FORMATS, *GEMV_FORMATS, *WIDEST_SLOTS])
    ),
    *((name, "packed") for name in block_scaled.FORMATS),
    *((name, "marlin") for name in [*MARLIN, "fp8", "nvfp4", "mxfp4"]),
    *((name, "marlin-uneven") for name in ("int4-g128", "int8-g128")),
]
SHAPES = [(4096, 4096), (64, 128), (28672, 1024), (2880, 2880), (512, 14336), (151936, 896), (192, 256)]


class Use(NamedTuple):
    kernel: int
    dtype: torch.dtype
    family: str
    threads: int
    shared_bytes: int
    residency: int
    cluster: int


@cache
def uses(gpu):
    """What the legal launches ask of a GPU, each with one case that leads to it. Formats take the shapes in turn."""
    capability = CAPABILITIES[gpu]
    found = {}
    shapes = itertools.cycle(SHAPES)
    dtypes = itertools.cycle([torch.float16, torch.bfloat16 if capability >= 80 else torch.float16])
    for name, layout in WEIGHTS:
        config = humming.QuantConfig.parse(name)
        only_bfloat16 = (name, layout) == ("mxfp4", "marlin")
        if ("float8" in str(config.activation) and capability < 89) or (only_bfloat16 and capability < 80):
            continue
        free = Plan()
        invariant = Plan(batch_invariant=True)
        cases = [(m, 0, request) for m in (1, 64, 4096) for request in (free, invariant)]
        cases += [(8, 128, free), (4096, 8, free), (300, 32, invariant)] * (layout != "marlin-uneven")
        cases += [(m, 0, Plan(family="mma.sync")) for m in (1, 4096) if capability >= 120 and config.activation]
        cases += [(4096, 0, FAST)] * (name in FAST_FORMATS)
        for m, experts, request in cases:
            (n, k) = next(shapes)
            dtype = torch.bfloat16 if only_bfloat16 else next(dtypes)
            keywords = {"dtype": dtype, "experts": experts, "layout": layout, "plan": request}
            launches = legal_launches(config, m, n, k, gpu=PROFILES[gpu], **keywords)
            case = f"{name}, {m} x {n} x {k}, {keywords}"
            assert launches, f"no plan for {case}"
            for each in launches:
                plan = each.plan
                sizes = each.threads, each.shared_bytes, plan.residency, plan.split * plan.multicast
                assert 0 < each.blocks < 2**31, case
                found.setdefault(Use(each.kernel, dtype, plan.family, *sizes), case)
    return found


@pytest.mark.parametrize("gpu", CAPABILITIES)
def test_every_plan_fits_shared_memory_and_warps(gpu):
    limits = LIMITS[CAPABILITIES[gpu]]
    names = built_kernels()
    reserved = 1024 * (limits.sm_kib - limits.block_kib)
    unit = 128 if reserved else 256  # of allocation
    for use, case in uses(gpu).items():
        assert use.shared_bytes <= 1024 * limits.block_kib, case
        assert use.residency * -(-(use.shared_bytes + reserved) // unit) * unit <= 1024 * limits.sm_kib, case
        assert use.threads % 32 == 0 and use.threads <= 1024 and use.residency * use.threads <= 32 * limits.warps, case
        assert use.cluster <= 8, case
        assert names[use.kernel].startswith(use.family), case
        assert use.family in ("mma.sync", "gemv", *OWN_FAMILIES.get(CAPABILITIES[gpu] // 10, ())), case


def test_the_sweep_reaches_every_kernel():
    assert {use.kernel for gpu in ("H100", "RTX 5090") for use in uses(gpu)} == set(range(len(built_kernels())))


# ---- The library's machine code ----


def find_cuobjdump():
    """In a CUDA toolkit, or from `pip install nvidia-cuda-cuobjdump`."""
    folders = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    folders += Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin")
    return shutil.which("cuobjdump", path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))


@cache
def run_cuobjdump(*arguments):
    tool, library = find_cuobjdump(), Path(humming.__file__).with_name("libhumming.so")
    return subprocess.run([tool, *arguments, library], capture_output=True, text=True, check=True).stdout


def read_machine_code():
    """{(codec, tile): {(architecture, is for bfloat16): (registers, bytes of stack, of static shared memory)}}"""
    report = run_cuobjdump("-res-usage")
    kernels = defaultdict(dict)
    function = r"InstanceILi(\d+)ELi(\d+)EL\w*?FloatTypeE(\d)E\S*\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)"
    for arch, functions in itertools.zip_longest(*[iter(re.split(r"arch = sm_(\d+)", report)[1:])] * 2):
        for codec, tile, dtype, *sizes in (map(int, each) for each in re.findall(function, functions)):
            kernels[codec, tile][int(arch), bool(dtype)] = sizes
    return kernels


@pytest.fixture(scope="module")
def machine_code():
    """By index into `built_kernels()`, for the codecs that HUMMING_CODECS names, or for all."""
    if not [arch for arch in built_architectures() if not arch.endswith("ptx")]:
        pytest.skip("this build has no machine code for GPUs")
    if not find_cuobjdump():
        pytest.skip("needs cuobjdump: pip install nvidia-cuda-cuobjdump")
    kernels = read_machine_code()
    codecs = [row["codec"] for row in _planner.kernels()]
    chosen = set(map(int, re.findall(r"\d+", os.environ.get("HUMMING_CODECS", "")))) or set(codecs)
    if not {"120f", "120a"} & {*built_architectures()}:
        chosen -= {row["codec"] for row in _planner.kernels() if row["family"] == "block-scaled"}
    indices = [index for index, codec in enumerate(codecs) if codec in chosen]
    assert [codec for codec, _ in sorted(kernels)] == [codecs[index] for index in indices]
    return {index: kernels[key] for index, key in zip(indices, sorted(kernels), strict=True)}


@pytest.mark.parametrize("gpu", CAPABILITIES)
def test_every_plan_has_machine_code_whose_registers_fit(machine_code, gpu):
    """Machine code also spares the driver compiling PTX, which one older than the toolkit refuses to do."""
    capability = CAPABILITIES[gpu]
    names = built_kernels()
    if capability // 10 not in [int(re.match(r"\d+", arch)[0]) // 10 for arch in built_architectures()]:
        pytest.skip(f"this build is not for {gpu}")
    for use, case in uses(gpu).items():
        if use.kernel not in machine_code:
            continue
        # A GPU runs the newest code of its family. Under 8-bit activations one kernel serves both 16-bit types.
        is_bfloat16 = use.dtype == torch.bfloat16 and not re.search(r"(e4m3|int8|byte) codec", names[use.kernel])
        runnable = [(arch, is_bfloat16) for arch in range(capability // 10 * 10, capability + 1)]
        found = [machine_code[use.kernel][key] for key in runnable if key in machine_code[use.kernel]]
        assert found, case
        registers, _, static_shared = found[-1]
        assert registers > 16, f"an empty kernel for {case}"
        assert static_shared <= 1024 * (capability >= 90), case  # there the report counts what the driver reserves
        # Each of an SM's four schedulers has 512 registers for each lane, and hands them out in eights.
        assert use.residency * use.threads // 32 <= 4 * (512 // (-(-registers // 8) * 8)), case


def test_narrow_tiles_of_8_bit_activations_have_no_local_memory(machine_code):
    """If they have any, the compiler keeps their accumulator there, and reports no spill. That is ten times slower."""
    names, rows = built_kernels(), _planner.kernels()
    stacks = {
        names[kernel]: max(stack for _, stack, _ in versions.values())
        for kernel, versions in machine_code.items()
        if re.search(r"(e4m3|int8|byte) codec", names[kernel])
        if rows[kernel]["family"] != "upright" and rows[kernel]["tokens"] <= 128
    }
    if not stacks:
        pytest.skip("this build has no such kernels")
    assert not [name for name, stack in stacks.items() if stack]


def main_loops(sass):
    """The opcodes of each innermost loop that has MMAs."""
    code = [(int(at, 16), *rest) for at, *rest in re.findall(r"/\*(\w+)\*/ +(?:@\S+ )?([A-Z][\w.]*)(.*);", sass)]
    mmas = [at for at, opcode, _ in code if "MMA" in opcode]
    jumps = [(int(operands.split()[-1], 16), at) for at, opcode, operands in code if opcode.startswith("BRA")]
    # A barrier's retries lie behind the last EXIT, and jump back into the loops.
    end = max(at for at, opcode, _ in code if opcode == "EXIT")
    loops = [(first, last) for first, last in jumps if last < end and any(first <= at <= last for at in mmas)]
    innermost = [a for a in loops if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    return [[opcode for at, opcode, _ in code if first <= at <= last] for first, last in innermost]


def test_persistent_kernels_keep_their_main_loops_in_uniform_registers(machine_code):
    """One divergent branch in the epilogue can make ptxas compute each wgmma's descriptor in every lane."""
    if "90a" not in built_architectures():
        pytest.skip("this build is not for Hopper")
    rows, keys = _planner.kernels(), dict(zip(machine_code, sorted(read_machine_code()), strict=True))
    wide = [kernel for kernel in keys if rows[kernel]["family"] in OWN_FAMILIES[9] and rows[kernel]["tokens"] > 64]
    codec_of_tile = {keys[kernel][1]: keys[kernel][0] for kernel in wide}  # One codec of each tile saves time.
    report = run_cuobjdump("-res-usage")
    names = [re.search(rf"Function (\S+InstanceILi{c}ELi{tile}E\S+):", report)[1] for tile, c in codec_of_tile.items()]
    functions = run_cuobjdump("-sass", "-arch", "sm_90a", "-fun", ",".join(names)).split("Function : ")[1:]
    assert len(functions) == len(names)
    for sass in functions:
        loops = main_loops(sass)
        assert loops and not any("R2UR" in loop for loop in loops), sass.split()[0]


BLOCK_SCALED_MMAS = {
    "e4m3": "QMMA.SF.16832.F32.E4M3.E4M3.E8",
    "NVFP4": "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X",
    "MXFP4": "OMMA.SF.16864.F32.E2M1.E2M1.E8",
}
MMA_CYCLES = 16  # In each of them, a warp scheduler can issue one instruction.


def test_block_scaled_kernels_have_their_mma_and_no_local_memory(machine_code):
    rows = _planner.kernels()
    built = {kernel: versions for kernel, versions in machine_code.items() if rows[kernel]["family"] == "block-scaled"}
    if not built:
        pytest.skip("this build has no such kernels")
    for versions in built.values():
        assert {(arch, stack) for (arch, _), (_, stack, _) in versions.items()} == {(120, 0)}

    codecs = "|".join({str(rows[kernel]["codec"]) for kernel in built})
    names = re.findall(rf"Function (\S+InstanceILi(?:{codecs})E\S+):", run_cuobjdump("-res-usage"))
    functions = run_cuobjdump("-sass", "-fun", ",".join(names)).split("Function : ")[1:]
    assert len(functions) == sum(map(len, built.values()))

    def place(sass):
        return tuple(map(int, re.search(r"InstanceILi(\d+)ELi(\d+)E", sass).groups()))

    row_at = {key: rows[kernel] for key, kernel in zip(sorted({*map(place, functions)}), built, strict=True)}
    for sass in functions:
        row, (loop,) = row_at[place(sass)], main_loops(sass)
        mmas = [opcode for opcode in loop if "MMA" in opcode]
        assert set(mmas) == {BLOCK_SCALED_MMAS[row["kind"]]}, row
        if row["tokens"] == 128 and not row["grouped"]:
            assert len(mmas) == 16 * row["bits"], row  # 2 MMA tiles, 16 times 8 tokens, and the fragments of a k-block
            assert len(loop) <= len(mmas) * MMA_CYCLES * 0.6, row
