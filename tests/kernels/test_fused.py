"""The operator `fused_gemm`: an RMS norm before the product, and an activation function or a residual after it."""

import random
from itertools import product as combinations

import pytest
import torch

from humming import Activation
from humming.planner import Plan, legal_launches
from tests.kernels.test_plans import FAST, FAST_FORMATS, FORMATS, sample_by
from tests.modules.test_activation import FUNCTIONS
from tests.support.fused_reference import IDENTITY, random_product
from tests.support.fuzz import Guarded
from tests.support.moe_reference import Estimate, assert_estimate
from tests.support.reference import DTYPES, bfloat16_if_any, families

F16, SILU = torch.float16, Activation("silu")
MAIN_FORMATS = ["int4-g128", "nvfp4", "fp8-afp8", "int8-aint8", "fp8-block-afp8-ag128"]
ops = torch.ops.humming


def kind_of(launch):
    plan = launch.plan
    return launch.kernel, plan.k_groups > 1, plan.split > 1, plan.multicast, plan.stream_k > 1


def forced_plans(product, m, request=None, key=kind_of, keep=lambda plan: True):
    """A legal plan for each value of `key`."""
    launches = legal_launches(product.quant, m, *product.shape, dtype=product.weights.dtype, plan=request)
    launches = [launch for launch in launches if keep(launch.plan)]
    return [launch.plan for launch in sample_by(launches, key, f"{product.quant} {m}")]


def check(product, m, plans=(0,), norms=(True, False), band=8):
    """Runs each plan with and without a norm, and reports all that fail.

    A product without a function adds a residual, which is its output. That lies between guard bands of NaN.
    """
    fast = any(getattr(plan, "fast_accumulation", False) for plan in plans)
    failures = []
    for norm in norms:
        x, norm_weight = product.inputs(m, norm)
        residual = product.residual(m) if product.activation == IDENTITY else None
        expected = product.expected(x, norm_weight, residual, fast=fast)
        expected = Estimate.exact(expected.value)._replace(slack=expected.bound)
        for plan in plans:
            buffer = x.new_full((m + 2, product.outputs + 2 * band), torch.nan)
            y = buffer[1:-1, band:-band]
            try:
                in_place = None if residual is None else y.copy_(residual)
                product(x, norm_weight, in_place, getattr(plan, "code", plan), out=y)
                assert_estimate(y, expected)
                assert buffer.isnan().sum() == buffer.numel() - y.numel(), "wrote outside the output"
            except (AssertionError, ValueError) as error:
                failures.append(f"{plan}, {norm=}: {error}")
    title = f"{len(failures)} of {len(plans) * len(norms)} calls fail: M={m}, {product.shape}, {product.activation}"
    assert not failures, "\n".join([title, *failures[:8]])


def both_products(name, n, k, dtype, device, **keywords):
    """One with a residual and one with a gate, of about n rows each."""
    return (
        random_product(name, n, k, dtype, device, **keywords),
        random_product(name, (n + 1) // 2, k, dtype, device, SILU, **keywords),
    )


def usual_plans(device):
    return sorted({0, *families(device)})


# ---- The planner's own plans, on every device ----


@pytest.mark.parametrize("activation", FUNCTIONS, ids=repr)
def test_every_function(device, activation):
    for name, dtype in [("int4-g128", F16), ("int8-aint8", bfloat16_if_any(device))]:
        product = random_product(name, 67, 256, dtype, device, activation)
        for m in (1, 3, 150 if device == "cuda" else 10):
            check(product, m, usual_plans(device), norms=[m != 3])


@pytest.mark.parametrize(
    ("name", "act_order"),
    [
        *((f"int4-g32{rest}", False) for rest in ("-h32", "-aint8-h128", "-afp8-ag32-h16", "-afp8-atensor")),
        *((f"int4-g32{rest}", True) for rest in ("", "-h16", "-zp-aint8", "-afp8-h64", "-aint8-astatic-azp")),
        *((name, False) for name in ("int3-g32-fzp", "fp8-afloat8e5m2-apow2", "fp8-afp8-astatic", "mxfp4-afp8-ag32")),
        ("int4-g32", "uneven"),
    ],
)
def test_a_norm_before_every_kind_of_input(device, name, act_order):
    for product in both_products(name, 71, 384, F16, device, act_order=act_order):
        for m in (1, 4, 9, 130) if device == "cuda" else (1, 9):
            check(product, m, usual_plans(device), norms=[True])


@pytest.mark.parametrize("k", [1, 77, 1000, 16384 + 264, 16384 + 3])
@pytest.mark.parametrize("name", ["int4-g128", "int8-aint8", "fp8-afp8-ag128"])
def test_ragged_and_long_rows(device, name, k):
    for product in both_products(name, 67 if device == "cuda" else 5, k, F16, device):
        for m in (1, 4, 20) if device == "cuda" else (2,):
            check(product, m, usual_plans(device), norms=[True])


@pytest.mark.parametrize("name", ["int4-g128", "fp8-afp8"])
def test_unaligned_and_strided_tensors(device, name):
    rng = random.Random(name)

    def strided(tensor):
        guarded = Guarded(rng, *tensor.shape, F16, device)
        guarded.tensor.copy_(tensor)
        return guarded

    for product, m in combinations(both_products(name, 128, 256, F16, device), (1, 3, 70)):
        x, norm_weight = product.inputs(m, True)
        residual = product.residual(m) if product.activation == IDENTITY else None
        expected = product.expected(x, norm_weight, residual)
        for plan in usual_plans(device) * 6:
            out = strided(product.residual(m) if residual is None else residual)
            addend = None if residual is None else rng.choice([out, strided(residual)]).tensor
            product(strided(x).tensor, strided(norm_weight[None]).tensor[0], addend, plan, out=out.tensor)
            assert_estimate(out.tensor, expected)
            out.assert_nothing_written_but(slice(None))


@pytest.mark.parametrize("m", [2, 12])
def test_residuals_that_repeat_or_have_no_single_stride(device, m):
    product = random_product("int4-g128", 128, 128, F16, device)
    (x, _), residual = product.inputs(2 * m), product.residual(2 * m)
    for view in (residual[0], residual[:1, :1], residual.view(m, 2, 128).transpose(0, 1), residual[:2, None]):
        view = view.expand(2, m, 128)
        assert_estimate(
            product(x.view(2, m, 128), None, view).flatten(0, 1), product.expected(x, None, view.flatten(0, 1))
        )
    out = residual.view(m, 2, 128).transpose(0, 1)
    expected = product.expected(x, None, out.flatten(0, 1))
    assert_estimate(product(x.view(2, m, 128), None, out, out=out).flatten(0, 1), expected)
    assert_estimate(product(x[0], None, residual[0])[None], product.expected(x[:1], None, residual[:1]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["int4-g128", "fp8", "int8-aint8"])
def test_rows_of_any_size(device, name, dtype):
    """Neither the squares of these rows, nor their products with the norm's weight, fit float16."""
    product = random_product(name, 64, 128, dtype, device, SILU)
    x, norm_weight = torch.randn(4, 128, device=device).clamp(-3, 3), 2 * product.inputs(1, True)[1]
    sizes = [2e4, 1e-6] if dtype == F16 else [1e15, 1e-15]
    x[3, 5] = 2000  # an outlier
    x = (x * x.new_tensor([*sizes, 1, 1])[:, None]).to(dtype)
    for rows, plan in combinations([*x.split(1), x, x.repeat(5, 1)], usual_plans(device)):
        assert_estimate(product(rows, norm_weight, plan=plan, eps=0), product.expected(rows, norm_weight, eps=0))


@pytest.mark.parametrize("name", ["int4-g128", "fp8", "int8-aint8", "fp8-afp8"])
def test_zeros_nan_and_infinity_stay_in_their_rows(device, name):
    for product, m in combinations(both_products(name, 70, 256, F16, device), (1, 4, 21)):
        x, norm_weight = product.inputs(m, True)
        residual = product.residual(m) if product.activation == IDENTITY else None
        x[m // 2] = 0
        expected = product.expected(x, norm_weight, residual)
        for plan in usual_plans(device):
            assert_estimate(product(x, norm_weight, residual, plan), expected)
            for value, factors in combinations((torch.nan, -torch.inf), (norm_weight, None)):
                spoiled = x.clone()
                spoiled[0, 200] = value
                y = product(spoiled, factors, residual, plan)
                assert not y[0].isfinite().any() if factors is not None else not y[0].isfinite().all()
                assert torch.equal(y[1:], product(x, factors, residual, plan)[1:])
            if residual is not None:
                spoiled = residual.clone()
                spoiled[-1, 3] = torch.nan
                assert torch.equal(product(x, norm_weight, spoiled, plan).isnan(), spoiled.isnan())


@pytest.mark.parametrize("name", ["int4-g128", "nvfp4-h16", "int8-aint8", "fp8-block-afp8-ag128"])
def test_batch_invariance(device, name):
    plan = Plan(batch_invariant=True).code
    m, k = (300, 2048) if device == "cuda" else (20, 256)
    for product in both_products(name, 320, k, F16, device):
        x, norm_weight = product.inputs(m, True)
        residual = product.residual(m) if product.activation == IDENTITY else None
        whole = product(x, norm_weight, residual, plan)
        assert_estimate(whole, product.expected(x, norm_weight, residual))
        for size in (1, 2, 3, 4, 5, 8, 9, 17, 70, 257):
            part = product(x[-size:], norm_weight, None if residual is None else residual[-size:], plan)
            assert torch.equal(part, whole[-size:]), f"the last {size} tokens, with {product.activation}"


@pytest.mark.parametrize("name", ["int4-g128", "int8-aint8-atensor"])
def test_empty_batches(device, name):
    for product, lead in combinations(both_products(name, 70, 128, F16, device), [(0,), (3, 0)]):
        x, norm_weight = torch.empty(*lead, 128, dtype=F16, device=device), product.inputs(1, True)[1]
        residual = x.new_empty(*lead, 70) if product.activation == IDENTITY else None
        y = product(x, norm_weight, residual)
        assert y.shape == (*lead, product.outputs) and y.dtype == F16
        product(x, norm_weight, residual, out=y if residual is None else residual)


def test_without_anything_to_fuse_it_is_gemm(device):
    product = random_product("int4-g128", 70, 256, F16, device)
    for m in (1, 40):
        arguments = product.arguments(product.inputs(m)[0])
        assert torch.equal(ops.fused_gemm(*arguments[:13]), ops.gemm(*arguments[:10]))


def test_the_operators_follow_their_schemas(device):
    product, gated = both_products("int8-aint8", 64, 64, F16, device)
    (x, norm_weight), residual = product.inputs(3, True), product.residual(3)
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    for arguments in (product.arguments(x, norm_weight, residual), gated.arguments(x, norm_weight)):
        for operator in (ops.fused_gemm.default, ops.fused_gemm.no_grad):
            torch.library.opcheck(operator, arguments, test_utils=checks)
        torch.library.opcheck(ops.fused_gemm_out, (ops.fused_gemm(*arguments), *arguments), test_utils=checks)


def test_refusals(device):
    product, gated = both_products("int8-aint8", 64, 64, F16, device)
    (x, norm_weight), wide = product.inputs(4, True), product.residual(5)
    residual, (codes, scales) = wide[:4], ops.quantize_activations(x, product.format_code)
    odd = random_product("int8", 63, 64, F16, device)._replace(activation=SILU)
    before = [tensor.clone() for tensor in (x, wide)]
    refusals = [
        (r"norm_weight must have shape \[64\]", lambda: product(x, norm_weight[1:])),
        (r"norm_weight must have shape \[64\]", lambda: product(x, norm_weight[None])),
        ("norm_weight must .*float16", lambda: product(x, norm_weight.float())),
        *(("norm_eps must be", lambda eps=eps: product(x, norm_weight, eps=eps)) for eps in (-1, torch.nan, 1e39)),
        ("the norm comes before the quantizer", lambda: product(codes, norm_weight, x_scale=scales)),
        (r"residual must have shape \[4, 64\]", lambda: product(x, None, wide)),
        (r"residual must have shape \[4, 64\]", lambda: product(x, None, wide[0])),
        ("residual must .*float16", lambda: product(x, None, residual.float())),
        ("residual cannot be added after", lambda: gated(x, None, gated.residual(4))),
        ("residual cannot be added after", lambda: product._replace(activation=FUNCTIONS[3])(x, None, residual)),
        ("needs an even n, got 63", lambda: odd(x)),
        (r"out must have shape \[4, 32\]", lambda: gated(x, out=residual)),
        ("overlap.* residual", lambda: product(x, None, residual, out=wide[1:])),
        ("overlap.* x", lambda: product(x, None, x, out=x)),
        ("overlap.* norm_weight", lambda: product(x, wide[0], out=residual)),
        ("overlap itself", lambda: product(x, None, wide[:1].expand(4, 64), out=wide[:1].expand(4, 64))),
        ("function", lambda: ops.fused_gemm(*product.arguments(x)[:13], 99)),
    ]
    if device == "cuda":
        refusals.append(("norm_weight must be on", lambda: product(x, norm_weight.cpu())))
        refusals.append(("residual must be on", lambda: product(x, None, residual.cpu())))
    for message, call in refusals:
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
    assert all(map(torch.equal, (x, wide), before))


# ---- Forced plans ----


@pytest.mark.parametrize("name", FORMATS)
def test_every_kernel(gpu, name):
    """300 tokens have a last tile that overlaps. Five blocks of rows leave a cluster of two with a surplus CTA."""
    dtype = random.Random(name).choice([F16, bfloat16_if_any(gpu)])
    for product in both_products(name, 301, 384, dtype, gpu):
        for m in (2, 300):
            check(product, m, forced_plans(product, m, key=lambda each: (each.kernel, each.plan.multicast)), [True])


@pytest.mark.parametrize("name", FAST_FORMATS)
def test_fast_accumulation(gpu, name):
    for product in both_products(name, 320, 640, F16, gpu):
        check(product, 515, forced_plans(product, 515, FAST), [True])


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 64, 128), (3, 131, 192), (7, 256, 1024), (13, 333, 2880), (70, 520, 1000), (257, 192, 5248), (601, 9000, 256)],
)
@pytest.mark.parametrize("name", MAIN_FORMATS)
def test_plans_at_the_corners_of_the_pipeline(gpu, name, m, n, k):
    for product in both_products(name, n, k, F16, gpu):
        check(product, m, forced_plans(product, m), [True, False] if m < 10 else [True], band=3 if n % 2 else 8)


@pytest.mark.parametrize(("m", "n", "k", "band"), [(700, 640, 4096, 8), (531, 7001, 2048, 3)])
@pytest.mark.parametrize("name", ["int4-g128", "int8-aint8", "fp8-block-afp8-ag128", "int4-g32-afp8"])
def test_stream_k(gpu, name, m, n, k, band):
    for product in both_products(name, n, k, F16, gpu):
        if not (plans := forced_plans(product, m, keep=lambda plan: plan.stream_k > 1)):
            pytest.skip("this GPU has no stream-K")
        check(product, m, plans * 2, [False], band)


@pytest.mark.parametrize("activation", FUNCTIONS[3::3], ids=repr)
@pytest.mark.parametrize("name", ["int4-g128", "fp8-afp8"])
def test_other_functions_under_every_kind_of_plan(gpu, name, activation):
    product = random_product(name, 192, 1024, bfloat16_if_any(gpu), gpu, activation)
    for m in (2, 260):
        check(product, m, forced_plans(product, m), [False])


@pytest.mark.parametrize("rest", ["-g128", "-g128-zp", "-g64", "-g32-zp", "-g16-fzp", ""])
@pytest.mark.parametrize("bits", range(1, 9))
def test_integer_weights_at_very_few_tokens(gpu, bits, rest):
    name = f"int{bits}{rest}"
    rng = random.Random(name)
    for m in (1, 2, 3, 4):
        n, k = rng.choice([(64, 128), (131, 1000), (333, 2880), (1024, 4096), (9001, 512), (130, 17024)])
        dtype, activation = rng.choice([F16, bfloat16_if_any(gpu)]), rng.choice([IDENTITY, SILU])
        product = random_product(name, n, k, dtype, gpu, activation, bias=rng.random() < 0.5)
        plans = forced_plans(product, m, keep=lambda plan: plan.tokens <= 8)
        check(product, m, [0, *plans], band=rng.choice([3, 8]))


@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 14336)])
@pytest.mark.parametrize("name", ["int4-g128", "int2-g64", "fp8-afp8"])
def test_layers_of_a_real_model(gpu, name, n, k):
    for product in both_products(name, n, k, bfloat16_if_any(gpu), gpu, bias=False):
        for m in (1, 4, 32):
            check(product, m, norms=[k == 4096])
