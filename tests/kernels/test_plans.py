"""The planner, and every kernel and plan that it can choose."""

import random
import re
from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import humming
from humming.planner import GPUS, Plan, built_kernels, legal_launches
from tests.support.moe_reference import (
    FORMS,
    assert_moe,
    assert_moe_gemm,
    gemm_routing,
    random_moe,
    random_routing,
    random_weights,
)
from tests.support.reference import (
    DTYPES,
    INPUT_DTYPES,
    assert_output,
    assert_product,
    configs,
    random_layer,
    skip_if_unsupported,
)

# Between them, these formats use every codec.
FORMATS = [
    *("int4-g128", "int4-g32", "int4-g128-zp", "int3-g128", "int2-g64", "fp8", "nvfp4", "mxfp4"),
    *(f"int{bits}-g16-zp" for bits in range(1, 9)),
    *(f"float{bits}e2m{bits - 3}-g16" for bits in range(3, 9)),
    *("fp8-afp8", "int8-aint8", "int4-g128-afp8", "int4-g128-aint8", "mxfp4-afp8", "mxfp4-afp8-ag32"),
    *(f"int{bits}-g16-zp-aint8" for bits in range(1, 9)),
]

# These use every codec that has a GEMV kernel.
GEMV_FORMATS = [*FORMATS[:5], *(f"int{bits}-g32-zp" for bits in range(1, 9))]
EXPERT_GEMV_FORMATS = GEMV_FORMATS[:-4]
FAST_FORMATS = ["fp8-afp8", "mxfp4-afp8", "int4-g128-afp8", "int4-g32-zp-afp8"]
FAST = Plan(fast_accumulation=True)


def sample_by(launches, key, seed):
    """One launch, drawn at random, for each value of `key`."""
    launches = random.Random(seed).sample(launches, len(launches))
    return list({key(launch): launch for launch in launches}.values())


def run_forced(layer, launch, x, weight, band=2):
    """The output lies between guard bands, which must keep their NaN."""
    layer.plan = launch.plan.code
    layer.fast_accumulation = launch.plan.fast_accumulation
    buffer = x.new_full((len(x) + 2, layer.out_features + 2 * band), torch.nan)
    y = layer(x, out=buffer[1:-1, band:-band])
    try:
        assert_output(y, layer, x, weight)
        assert buffer.isnan().sum() == buffer.numel() - y.numel(), "wrote outside the output"
    except AssertionError as error:
        raise AssertionError(f"{launch.plan} at M={len(x)}: {error}") from None


def test_formats_reach_every_built_kernel():
    reached = {
        launch.kernel
        for name in FORMATS
        for gpu, experts in product(["H200", "B200"], [0, 3])
        for launch in legal_launches(name, 768, 200, 384, gpu=gpu, experts=experts)
    }
    reached |= {
        launch.kernel for name in FAST_FORMATS for launch in legal_launches(name, 768, 200, 384, gpu="H200", plan=FAST)
    }
    reached |= {
        launch.kernel
        for name in GEMV_FORMATS
        for experts in (0, 3)
        for launch in legal_launches(name, 1, 200, 384, gpu="H200", experts=experts)
    }
    assert reached == {
        index for index, name in enumerate(built_kernels()) if not re.search("Marlin|block-scaled", name)
    }


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "plan"), [*product(FORMATS, [None]), *product(FAST_FORMATS, [FAST])])
def test_every_kernel_returns_the_weight_for_one_hot_inputs(gpu, name, plan, dtype):
    skip_if_unsupported(dtype, gpu, name)
    layer, weight = random_layer(name, 200, 384, dtype, gpu)
    x = torch.eye(384, dtype=dtype, device=gpu).repeat(2, 1)
    launches = legal_launches(name, 768, 200, 384, dtype=dtype, plan=plan)
    for launch in sample_by(launches, lambda launch: launch.kernel, name):
        run_forced(layer, launch, x, weight)


# The generic codecs have a main loop for each size of group and kind of operand.
LOOP_FORMATS = [f"int4-g{group}-zp{rest}" for group in (32, 64, 256) for rest in ("", "-afp8", "-aint8-ag64")]
LOOP_FORMATS += ["int8", "int6-g64", "fp8-g32", "fp8-g32-afp8", "float6e2m3-g64-afp8-ag32", "int2-g128-afp8"]
LOOP_FORMATS += ["int4-g128", "nvfp4", "fp8-block-afp8-ag128", "int8-aint8", "int4-g128-aint8", "int4-g128-afp8"]


@pytest.mark.parametrize(("name", "plan"), [*product(LOOP_FORMATS, [None]), *product(FAST_FORMATS, [FAST])])
def test_every_main_loop_at_every_width(gpu, name, plan):
    skip_if_unsupported(torch.float16, gpu, name)
    layer, weight = random_layer(name, 192, 640, torch.float16, gpu, bias=True)
    for tokens in {launch.plan.tokens for launch in legal_launches(name, 1800, 192, 640, dtype=torch.float16)}:
        x = torch.randn(2 * tokens - 5, 640, device=gpu).half()
        launches = legal_launches(
            name, len(x), 192, 640, dtype=torch.float16, plan=replace(plan or Plan(), tokens=tokens)
        )
        for launch in sample_by(launches, lambda launch: launch.kernel, tokens):
            run_forced(layer, launch, x, weight, band=8)


@pytest.mark.parametrize(("m", "n", "k", "band"), [(700, 640, 4096, 8), (1100, 4608, 2560, 8), (531, 7000, 3000, 3)])
@pytest.mark.parametrize("name", ["int4-g128", "int5-g32-zp", "int8-aint8", "fp8-block-afp8-ag128", "int4-g32-afp8"])
def test_stream_k_is_right_and_repeats(gpu, name, m, n, k, band):
    skip_if_unsupported(torch.float16, gpu, name)
    launches = [each for each in legal_launches(name, m, n, k, dtype=torch.float16) if each.plan.stream_k > 1]
    if not launches:
        pytest.skip("this GPU has no stream-K")
    layer, weight = random_layer(name, n, k, torch.float16, gpu, bias=True)
    x = torch.randn(m, k, device=gpu).half()
    streams = [torch.cuda.Stream() for _ in range(3)]
    for launch in sample_by(launches, lambda each: (each.kernel, each.plan.stream_k > 2, each.plan.multicast), name):
        run_forced(layer, launch, x, weight, band)
        expected = layer(x)
        torch.cuda.synchronize()
        outputs = []
        for stream in streams * 2:  # Side by side, the parts of a tile end in any order.
            with torch.cuda.stream(stream):
                outputs.append(layer(x))
        torch.cuda.synchronize()
        assert all(torch.equal(y, expected) for y in outputs), launch.plan


BYTE_FORMATS = ["fp8-afp8", "fp8-block-afp8-ag128", "int8-aint8", "int4-g128-afp8-ag128", "mxfp4-afp8-astatic"]
BYTE_FORMATS += ["int4-g128-aint8", "int8-g64-zp-aint8-ag32", "int3-g32-fzp-afp8"]
CORNERS = [
    pytest.param(1, 64, 128, id="one-step"),
    pytest.param(3, 130, 192, id="half-step"),
    pytest.param(13, 333, 2880, id="ragged"),
    pytest.param(70, 520, 1000, id="staged"),
    pytest.param(257, 192, 5248, id="rings-wrap"),
    pytest.param(1100, 9000, 256, id="many-tiles-a-block"),
]


@pytest.mark.parametrize(("m", "n", "k"), CORNERS)
@pytest.mark.parametrize(
    "name", ["int4-g128", "int3-g128", "int4-g128-zp", "fp8", "nvfp4", "mxfp4", "int7-g32-zp", *BYTE_FORMATS]
)
def test_plans_at_the_corners_of_the_pipeline(gpu, name, m, n, k):
    skip_if_unsupported(torch.float16, gpu, name)
    layer, weight = random_layer(name, n, k, torch.float16, gpu, bias=True)
    x = torch.randn(m, k, device=gpu).half()

    def kind(launch):
        plan = launch.plan
        return launch.kernel, plan.k_groups > 1, plan.split > 1, plan.multicast, plan.stream_k > 1

    for launch in sample_by(legal_launches(name, m, n, k, dtype=torch.float16), kind, f"{name} {m}"):
        run_forced(layer, launch, x, weight)


@pytest.mark.parametrize(("m", "n", "k"), [(5, 64, 128), (257, 448, 2880), (2100, 8384, 256)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["fp8-afp8", "fp8-afp8-ag128", "fp8-block-afp8", "fp8-block-afp8-ag128"])
def test_upright_tiles_store_aligned_outputs_through_a_tensor_map(gpu, name, dtype, m, n, k):
    skip_if_unsupported(dtype, gpu, name)
    if not (launches := legal_launches(name, m, n, k, dtype=dtype, plan=Plan(family="upright"))):
        pytest.skip("this GPU has no wgmma")
    layer, weight = random_layer(name, n, k, dtype, gpu, bias=True)
    x = torch.randn(m, k, device=gpu).to(dtype)
    for launch in sample_by(launches, lambda each: (each.kernel, each.plan.split > 1, each.plan.multicast), name):
        run_forced(layer, launch, x, weight, band=8)


def test_upright_tiles_need_one_scale_for_64_rows():
    upright = Plan(family="upright")
    assert legal_launches("fp8-block-afp8", 256, 256, 256, gpu="H200", plan=upright)
    assert not legal_launches("fp8-g128-afp8", 256, 256, 256, gpu="H200", plan=upright)


def expert_plans(name, n, k, dtype):
    launches = legal_launches(name, 1000, n, k, dtype=dtype, experts=4)
    return [launch.plan for launch in sample_by(launches, lambda launch: launch.kernel, name)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*FORMATS, "fp8-block-afp8-ag128", "int4-g128-afp8-ag128"])
def test_every_expert_kernel_at_every_width(gpu, name, dtype):
    skip_if_unsupported(dtype, gpu, name)
    counts = [1, 0, 9, 20, *range(31, 161, 16), 333]
    weights = random_weights(name, len(counts), 200, 456, dtype, gpu, bias=True)
    keywords, owners = gemm_routing(random.Random(f"{name} {dtype}").choice(FORMS), counts, gpu, 160)
    plans = [plan.code for plan in expert_plans(name, 200, 456, dtype)]
    assert_moe_gemm(weights, keywords, owners, torch.randn(len(owners), device=gpu), plans=plans)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*FORMATS, "fp8-block-afp8-ag128", "int4-g128-afp8-ag128"])
def test_experts_whose_rows_lie_together_load_and_store_by_tma(gpu, name, dtype):
    """Rows are whole boxes here. No expert's last box may reach into the next one's rows, or into unused ones."""
    skip_if_unsupported(dtype, gpu, name)
    counts = [1, 0, 15, 16, 33, 95, 96, 97, 129, 144, 160, 333]
    layer = random_moe(name, len(counts), 192, 128, dtype, gpu, bias=True)
    plans = [replace(plan, weight_stages=0, x_stages=0).code for plan in expert_plans(name, 192, 128, dtype)]
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    ids = ids[torch.randperm(len(ids))].view(-1, 3).to(gpu)
    assert_moe(layer, layer.inputs(len(ids)), torch.randn(ids.shape, device=gpu), ids, plans=plans)
    for form in ("contiguous", "masked"):
        keywords, owners = gemm_routing(form, counts, gpu)
        assert_moe_gemm(layer.w2, keywords, owners, torch.randn(len(owners), device=gpu), plans=plans)


def test_a_plan_can_be_meant_for_one_projection(gpu):
    """Only w13 has a GEMV kernel here."""
    layer = random_moe(humming.MoEConfig("int4-g128", "fp8"), 4, 128, 128, torch.float16, gpu)
    arguments = layer.inputs(1), *random_routing(1, 4, 2, gpu)
    assert_moe(layer, *arguments, plans=[Plan(family="gemv", projection=1).code])
    for projection, message in [(0, "no legal plan"), (2, "no legal plan"), (3, "projection must be .* got 3")]:
        layer.module.plan = Plan(family="gemv", projection=projection).code
        with pytest.raises(ValueError, match=message):
            layer.module(*arguments)


@pytest.mark.parametrize("name", ["int4-g128", "int8-aint8", "fp8-block-afp8-ag128"])
def test_every_cut_of_a_layer_whose_blocks_take_many_tiles(gpu, name):
    skip_if_unsupported(torch.float16, gpu, name)
    layer = random_moe(name, 64, 1024, 256, torch.float16, gpu)
    launches = legal_launches(name, 4096, 512, 1024, dtype=torch.float16, experts=64)
    plans = {replace(launch.plan, weight_stages=0, x_stages=0).code for launch in launches}
    assert_moe(layer, layer.inputs(1024), *random_routing(1024, 64, 4, gpu, "skewed"), plans=plans)


@pytest.mark.parametrize("stages", [2, 3, 5])
def test_forced_ring_depths(gpu, stages):
    layer, weight = random_layer("int4-g128", 256, 2048, torch.float16, gpu)
    x = torch.randn(130, 2048, device=gpu).half()
    request = Plan(weight_stages=stages, x_stages=stages, split=1, k_groups=1)
    launches = legal_launches("int4-g128", 130, 256, 2048, dtype=torch.float16, plan=request)
    assert launches
    for launch in sample_by(launches, lambda launch: launch.kernel, stages):
        run_forced(layer, launch, x, weight)


def test_a_chain_of_overlapping_launches_sees_each_predecessor(gpu):
    """Each kernel starts before the one that writes its input has ended, and outputs reuse freed memory."""
    layers = [humming.Linear.from_float(torch.randn(1024, 1024, device=gpu).half() / 32, "int4-g128") for _ in range(4)]

    def chain(x, between):
        for layer in layers * 8:
            x = layer(x)
            between()
        return x

    for m in (1, 40, 300):
        x = torch.randn(m, 1024, device=gpu).half()
        expected = chain(x, torch.cuda.synchronize)
        assert expected.isfinite().all() and expected.any()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = chain(x, lambda: None)
        for _ in range(20):
            graph.replay()
            assert torch.equal(y, expected)


def test_an_illegal_plan_is_refused_and_the_gpu_stays_usable(gpu):
    layer, weight = random_layer("int4-g128", 64, 128, torch.float16, gpu)
    x = torch.randn(4, 128, device=gpu).half()
    for plan, message in [(Plan(tokens=24).code, "tokens=24"), (Plan(split=2).code, "split=2"), (-1, "got -1")]:
        layer.plan = plan
        with pytest.raises(ValueError, match=message):
            layer(x)
    layer.plan = 0
    assert_product(layer(x), x, weight)


@given(
    config=configs() | configs(INPUT_DTYPES),
    experts=st.sampled_from([0, 0, 1, 128]),
    m=st.integers(1, 300) | st.integers(1, 2**20),
    n=st.integers(1, 300) | st.integers(1, 2**17),
    k=st.integers(1, 300) | st.integers(1, 2**16),
)
@pytest.mark.parametrize("name", GPUS)
def test_every_gpu_has_a_plan_and_all_of_them_fit(name, config, experts, m, n, k):
    gpu = GPUS[name]
    assume(gpu.arch >= 89 or "float" not in str(config.activation))
    launches = legal_launches(config, m, n, k, gpu=name, experts=experts)
    assert launches
    for launch in launches:
        assert launch.plan.residency * (launch.shared_bytes + 1024 * (gpu.arch >= 80)) <= 1024 * gpu.shared_kib
        assert launch.threads <= 1024 and launch.estimate_us > 0
        assert launch.plan.family in ("mma.sync", "gemv") or gpu.arch == 90


def test_forcing_a_legal_plan_gives_that_plan():
    for launch in random.Random(0).sample(legal_launches("int4-g128", 100, 4096, 4096, gpu="H200"), 50):
        assert legal_launches("int4-g128", 100, 4096, 4096, gpu="H200", plan=launch.plan) == [launch]


def test_explain_names_the_choice_and_its_reason():
    decode, prefill = (humming.explain("int4-g128", m, 4096, 4096, gpu="h200") for m in (1, 4096))
    assert decode.chosen.plan.tokens <= 16 and decode.chosen.blocks >= 96
    assert prefill.chosen.plan.family == "wgmma" and prefill.chosen.plan.tokens >= 128
    assert all(other.estimate_us >= prefill.chosen.estimate_us for other in prefill.alternatives)
    assert str(prefill.chosen.plan) in str(prefill) and "why:" in str(prefill)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (("int4", 0, 64, 64), {}, "m must be .* got 0"),
        (("int4", 1, 2**25, 64), {}, "got 33554432"),
        (("fp8-afp8", 1, 64, 64), {"gpu": "A100"}, "FP8 activations need compute capability 8.9"),
        (("int4", 1, 64, 64), {"gpu": "V100"}, "one of T4.*'V100'"),
        (("int4", 1, 64, 64), {"gpu": "T4", "dtype": torch.bfloat16}, "bfloat16 needs compute capability 8.0"),
    ],
)
def test_explain_refuses_by_name(arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        humming.explain(*arguments, **keywords)
