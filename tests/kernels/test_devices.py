"""Other GPUs, parts of one, and bare machines. A mock of the CUDA runtime stands in for rare hardware."""

import ctypes
import os
import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import humming
from humming._device import gpu_profile
from tests.support.moe_reference import assert_moe, random_moe, random_routing
from tests.support.reference import assert_layer, assert_product, random_layer

ROOT = Path(__file__).resolve().parents[2]


def run_python(script, *arguments, folder=None, **variables):
    """In a process of its own, with this process's package. Exit status 77 skips the test."""
    paths = [str(Path(humming.__file__).parents[1]), str(ROOT), *filter(None, sys.path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | variables
    command = [sys.executable, "-B", "-c", script, *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=240)
    if result.returncode == 77:
        pytest.skip(result.stdout)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


# ---- With a mock of the runtime ----

HOPPER = (9, 0, 132, 228 * 1024, 1024)


def compile_with_mock(name, folder):
    mock = Path(__file__).with_name("mock_runtime")
    includes = [f"-I{mock}", f"-I{ROOT / 'csrc'}"]
    subprocess.run(["g++", "-std=c++20", *includes, mock / f"{name}.cpp", "-o", folder / name], check=True)
    return folder / name


@pytest.fixture(scope="module")
def mock_gpu(tmp_path_factory):
    program = compile_with_mock("main", tmp_path_factory.mktemp("mock"))

    def run(attributes, code, forced="", threads=32):
        command = [program, *map(str, (*attributes, code, threads))]
        return subprocess.check_output(command, env=os.environ | {"HUMMING_GPU_PROFILE": forced}, text=True)

    return run


def test_a_gpu_without_a_memory_clock_or_a_bus_width_runs(mock_gpu):
    assert mock_gpu((12, 1, 48, 102400, 1024), 120) == "120 48 102400 1024"


def test_an_unsupported_gpu_is_named(mock_gpu):
    assert re.search(r"compute capability 7\.0 \(7\.5 is the oldest", mock_gpu((7, 0, 80, 98304, 0), 0))


def test_each_stream_is_asked_once_for_the_size_of_its_clusters(tmp_path):
    answers = subprocess.check_output([compile_with_mock("clusters", tmp_path)], text=True)
    assert answers == "2 1,8 1,2 1,8 1,4 0,1 1,"


def test_a_failed_launch_is_an_error(mock_gpu):
    assert mock_gpu(HOPPER, 90, threads=2048) == "CUDA error while launching a kernel: too many resources"


@pytest.mark.parametrize(
    ("code", "forced", "profile"),
    [
        (75, "", "75 132 233472 1024"),
        (75, "40,64", "75 40 65536 0"),
        (75, "40", "75 40 233472 1024"),
        (80, "108,164", "80 108 167936 1024"),
        (90, "1", "90 1 233472 1024"),
    ],
)
def test_a_forced_profile(mock_gpu, code, forced, profile):
    assert mock_gpu(HOPPER, code, forced) == profile


@pytest.mark.parametrize(
    "forced", ["T4", "0", "-1", "4097", "40,", ",64", "40,63", "40,229", "40,64,1", "4x", "9" * 30]
)
def test_a_bad_profile_is_named(mock_gpu, forced):
    assert re.fullmatch(f"HUMMING_GPU_PROFILE must be .* 64 to 228 KiB .* got '{forced}'", mock_gpu(HOPPER, 90, forced))


# ---- Installation ----


def test_a_bare_machine_compiles_writes_and_fetches_nothing(device, tmp_path):
    """No program is on the path, and the home folder does not exist and cannot be made."""
    script = """
import os, sys, torch
def forbid(event, arguments):
    writes = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if writes or event.startswith(("socket.", "subprocess.", "os.system", "os.exec", "os.posix_spawn", "os.fork")):
        raise SystemExit(f"{event} {arguments}")
ones = torch.ones(2, 64, 64, dtype=torch.float16, device=sys.argv[1])
sys.addaudithook(forbid)
import humming
x, ids = ones[0, :1], ones.new_zeros(1, 1, dtype=torch.int32)
print(humming.Linear.from_float(ones[0], "int4")(x).unique().item())
print(humming.MoE.from_float(ones, ones, "int4", "relu2_no_mul")(x / 64, x[:, :1], ids).unique().item())
"""
    (home := tmp_path / "file").touch()
    variables = {"PATH": "", "HOME": str(home / "home"), "CUDA_HOME": str(home)}
    assert [round(float(y)) for y in run_python(script, device, folder=tmp_path, **variables).split()] == [64, 64]
    assert list(tmp_path.iterdir()) == [home]


def test_a_library_that_does_not_load_names_torch_and_the_cause(monkeypatch):
    def refuse(path):
        raise OSError(f"Could not load this library: {path}") from OSError("version `GLIBC_2.99' not found")

    monkeypatch.setattr(torch.ops, "load_library", refuse, raising=False)
    with pytest.raises(ImportError, match=f"torch {re.escape(torch.__version__)}: version `GLIBC_2.99' not found"):
        runpy.run_path(humming._ops.__file__)


def check_layers(device):
    layer, weight = random_layer("int4-g128", 520, 1024, torch.float16, device, bias=True)
    moe = random_moe("int4-g128", 4, 256, 128, torch.float16, device)
    for m in (1, 300):
        assert_layer(layer, torch.randn(m, 1024, device=device).half(), weight)
        assert_moe(moe, moe.inputs(m), *random_routing(m, 4, 2, device))


def test_a_driver_older_than_the_toolkit(gpu):
    driver = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    toolkit = shutil.which("nvcc") and re.search(r"release (\d+)\.(\d+)", subprocess.getoutput("nvcc --version"))
    if not toolkit or driver.value >= 1000 * int(toolkit[1]) + 10 * int(toolkit[2]):
        pytest.skip("needs a driver older than nvcc")
    check_layers(gpu)


# ---- Threads, devices and parts of one ----


def test_python_sees_the_code_that_runs(gpu):
    profile = gpu_profile(gpu)
    found = torch.cuda.get_device_properties(gpu)
    whole = [found.multi_processor_count, found.shared_memory_per_multiprocessor // 1024]
    forced = [int(number) for number in os.environ.get("HUMMING_GPU_PROFILE", "").split(",") if number]
    assert list(profile[1:]) == forced + whole[len(forced) :] and 75 <= profile.arch <= 10 * found.major + found.minor
    assert f"on sm_{profile.arch} with {profile.sm_count} SMs" in humming.explain("int4", 1, 64, 64).problem


def test_the_first_call_of_a_new_thread(device):
    """The thread has no CUDA context yet, and the result's memory is there already."""
    layer, weight = random_layer("int4-g128", 520, 1024, torch.float16, device)
    x = torch.randn(300, 1024, device=device).half()
    layer(x)
    with ThreadPoolExecutor(1) as thread:
        y = thread.submit(layer, x).result()
    assert_product(y, x, weight)


def test_a_second_gpu_while_the_first_is_current(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    script = """
import pytest, torch
from concurrent.futures import ThreadPoolExecutor
from tests.kernels.test_devices import check_layers, random_layer
check_layers("cuda:1")
ThreadPoolExecutor(1).submit(check_layers, "cuda:1").result()
assert torch.cuda.current_device() == 0 and not torch._C._cuda_hasPrimaryContext(0)
with pytest.raises(ValueError, match="cuda:1, got cuda:0"):
    random_layer("int4", 8, 64, torch.float16, "cuda:1")[0](torch.ones(1, 64, device="cuda:0").half())
"""
    run_python(script)


def green_streams(count, sms, split_flags=0):
    """Streams of a green context with about so many SMs, which must be at most a third of all."""
    try:
        from cuda.bindings import driver

        def checked(result):
            if result[0] != driver.CUresult.CUDA_SUCCESS:
                raise RuntimeError(result[0])
            return result[1]

        device = checked(driver.cuDeviceGet(torch.cuda.current_device()))
        whole = checked(driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
        (part,) = checked(driver.cuDevSmResourceSplitByCount(1, whole, split_flags, sms))
        description = checked(driver.cuDevResourceGenerateDesc([part], 1))
        flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = checked(driver.cuGreenCtxCreate(description, device, flags))
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        handles = [checked(driver.cuGreenCtxStreamCreate(context, flags, 0)) for _ in range(count)]
    except (ImportError, RuntimeError) as error:
        print(f"needs a green context, from cuda-bindings: {error!r}")
        sys.exit(77)
    assert part.sm.smCount <= whole.sm.smCount / 3
    return [torch.cuda.ExternalStream(int(handle)) for handle in handles]


def run_on_a_third_of_the_sms():
    """The planner still counts on all SMs, so blocks that waited for one another would hang."""
    layer, weight = random_layer("int4-g128", 4096, 4096, torch.float16, "cuda")
    inputs = [torch.randn(m, 4096, device="cuda").half() for m in (1, 4096)]
    moe = random_moe("int4-g128", 8, 512, 256, torch.float16, "cuda")
    calls = [(layer, x) for x in inputs] + [(moe.module, moe.inputs(700), *random_routing(700, 8, 2, "cuda"))]
    for x in inputs:
        assert_layer(layer, x, weight)
    assert_moe(moe, *calls[2][1:])
    expected = [function(*arguments) for function, *arguments in calls]
    changed = torch.zeros(len(calls), dtype=torch.bool, device="cuda")
    torch.cuda.synchronize()
    streams = green_streams(len(calls), torch.cuda.get_device_properties("cuda").multi_processor_count // 24 * 8)
    for _ in range(1000):
        for index, (function, *arguments) in enumerate(calls):
            with torch.cuda.stream(streams[index]):
                changed[index].logical_or_((function(*arguments) != expected[index]).any())
    for stream in streams:
        stream.synchronize()
    assert not changed.any()


def test_a_third_of_the_sms(gpu):
    run_python("from tests.kernels import test_devices; test_devices.run_on_a_third_of_the_sms()")


def run_on_two_sms():
    """On the whole GPU, this product is split among the CTAs of a larger cluster."""
    layer, weight = random_layer("int4-g128", 128, 16384, torch.float16, "cuda")
    x = torch.randn(16, 16384, device="cuda").half()
    assert_product(layer(x), x, weight)
    ignore_coscheduling = 1
    (stream,) = green_streams(1, 2, ignore_coscheduling)
    for layer.batch_invariant in (False, True):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            y = layer(x)
        stream.synchronize()
        assert_product(y, x, weight)


def test_too_few_sms_for_a_large_cluster(gpu):
    run_python("from tests.kernels import test_devices; test_devices.run_on_two_sms()")
