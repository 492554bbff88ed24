"""Products of weights in Marlin's layout, through every signature."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from humming import marlin
from tests.support.marlin_reference import (
    BF16,
    F16,
    FORMATS,
    TYPE_IDS,
    assert_one_hot,
    columns_for,
    random_experts,
    random_weight,
    route_weights,
    with_dtypes,
)
from tests.support.moe_reference import gemm_routing

ops = torch.ops.humming


def inputs(m, k, dtype, device):
    return torch.randn(m, k, device=device).to(dtype)


def experts_case(name, dtype, device, counts=(5, 0, 19), top_k=2, block_size=8, n=128):
    weight = random_experts(name, len(counts), n, columns_for(name, 192), dtype, device, bias=True)
    routing, owners = gemm_routing("indexed", counts, device, block_size, top_k)
    a = inputs(len(owners) // top_k, weight.sizes[1], dtype, device)
    return weight, a, a.new_full((len(owners), n), torch.nan), routing, owners


@pytest.mark.parametrize(("name", "dtype"), with_dtypes(FORMATS))
def test_every_format(device, name, dtype):
    k = columns_for(name, 192)
    weight = random_weight(name, 192, k, dtype, device)
    assert_one_hot(weight(torch.eye(k, dtype=dtype, device=device)), weight)
    weight = random_weight(name, 64, k, dtype, device, seed=1, bias=True)
    for m in (1, 21):
        a = inputs(m, k, dtype, device)
        weight.check(weight(a), a)


@pytest.mark.parametrize(("name", "dtype"), with_dtypes(FORMATS))
def test_every_format_of_experts(device, name, dtype):
    weight, a, out, routing, owners = experts_case(name, dtype, device)
    for weights in (None, route_weights(len(owners), device).view(-1, 2)):
        y = marlin.moe_wna16_marlin_gemm(*weight.expert_arguments(a, out.fill_(torch.nan), routing, weights))
        assert y is out
        weight.check_experts(y, a, owners, weights)


@pytest.mark.parametrize("block_size", [8, 16, 32, 48, 64])
def test_every_block_size_of_experts(device, block_size):
    weight, a, out, routing, owners = experts_case("int4-g64", F16, device, (70, 1, 0, 48), 3, block_size, n=64)
    y = marlin.moe_wna16_marlin_gemm(*weight.expert_arguments(a, None, routing))
    weight.check_experts(y.where(owners[:, None] >= 0, out), a, owners)


@given(
    name=st.sampled_from(FORMATS),
    dtype=st.sampled_from([F16, BF16]),
    m=st.integers(0, 210),
    blocks=st.tuples(st.integers(1, 4), st.integers(1, 9)),
    order=st.sampled_from([None, "full"]),
    bias=st.booleans(),
)
def test_any_shape(device, name, dtype, m, blocks, order, bias):
    dtype = BF16 if name == "mxfp4" else dtype
    k = 64 * blocks[1]
    k = columns_for(name, k) if "-g" in name else k
    weight = random_weight(name, 64 * blocks[0], k, dtype, device, m, bias, order)
    a = inputs(m, k, dtype, device)
    weight.check(weight(a), a)


@pytest.mark.parametrize("order", ["full", "shard"])
@pytest.mark.parametrize(("name", "dtype"), with_dtypes(["int4-g32", "int8-g64", "int4"]))
def test_act_order(device, name, dtype, order):
    weight = random_weight(name, 128, 320, dtype, device, order=order)
    assert_one_hot(weight(torch.eye(320, dtype=dtype, device=device)), weight)
    weight = random_weight(name, 64, 64, dtype, device, bias=True, order=order)
    a = inputs(5, 64, dtype, device)
    weight.check(weight(a), a)


@pytest.mark.parametrize("group", [-1, 12, 2**31 - 1])
def test_a_group_that_does_not_exist_gives_nan(device, group):
    weight = random_weight("int4-g32", 64, 128, F16, device, order="shard")
    weight.g_idx[77] = group
    assert weight(inputs(3, 128, F16, device)).isnan().all()


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_global_scale_of_the_activations_type(device, dtype):
    weight = random_weight("nvfp4", 64, 128, dtype, device)
    a = inputs(4, 128, dtype, device)
    narrow = weight.global_scale.to(dtype)
    weight = replace(weight, global_scale=narrow[0], values=weight.values * (narrow.double() / weight.global_scale))
    weight.check(weight(a), a)


@pytest.mark.parametrize("calls", [marlin, ops], ids=["python", "operators"])
@pytest.mark.parametrize("name", ["int4-g64", "int8-g32-zp"])
def test_every_order_of_arguments_agrees(device, calls, name):
    weight = random_weight(name, 64, 192, F16, device)
    a = inputs(3, 192, F16, device)
    expected = weight(a)
    (b, _, s, _, zeros) = weight.tensors
    weight.check(expected, a)
    empty = b.new_empty(0)
    workspace = calls.marlin_make_workspace_new(a.device, 4)
    z = empty if zeros is None else zeros
    has_zp = zeros is not None
    bits = int(name[3])
    kind = SimpleNamespace(id=weight.b_q_type) if calls is marlin else weight.b_q_type
    tail = empty, empty, workspace, kind, 3, 64, 192
    for y in [
        calls.marlin_gemm(a, None, b, empty, s, empty, z, *tail[2:]),
        calls.gptq_marlin_gemm_v1(a, b, s, z, *tail, True, has_zp, True),
        calls.gptq_marlin_gemm_v1(a, b, s, z, None, None, workspace, bits, 3, 64, 192, False, has_zp, False),
        calls.gptq_marlin_gemm_v2(a, None, b, s, None, z, *tail),
        calls.gptq_marlin_gemm_v3(a, torch.empty_like(expected), b, None, s, None, z, *tail),
        calls.gptq_marlin_gemm_v4(a, None, b, None, s, None, None, z, *tail, use_fp32_reduce=True),
    ]:
        assert torch.equal(y, expected)
    assert workspace.dtype == torch.int32 and len(workspace) >= 4 and not workspace.any()


def test_act_order_in_every_order_of_arguments(device):
    weight = random_weight("int4-g32", 64, 128, F16, device, order="shard")
    a = inputs(3, 128, F16, device)
    b = weight.b_q_weight
    s = weight.b_scales
    tail = (weight.g_idx, weight.perm, None, weight.b_q_type, 3, 64, 128)
    weight.check(marlin.gptq_marlin_gemm_v1(a, b, s, None, *tail, False, False, True), a)
    weight.check(marlin.gptq_marlin_gemm_v2(a, None, b, s, None, None, *tail, False), a)
    weight.check(marlin.gptq_marlin_gemm_v4(a, None, b, None, s, None, None, None, *tail, False), a)


def test_the_type_ids_are_vllms():
    assert {value for name, value in vars(marlin.scalar_types).items() if name[0] != "_"} == set(TYPE_IDS.values())


def displaced(tensor, stride):
    """The same values, one element past an aligned address."""
    if tensor is None:
        return None
    raw = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    buffer = raw.new_zeros(stride * raw.numel() + 1)
    return buffer[1::stride].view(raw.shape).copy_(raw).view(tensor.dtype)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("name", "order"), [("int4-g32-zp", "full"), ("int8-g64", "shard"), ("nvfp4", None)])
def test_strided_and_misaligned_tensors(device, name, order, stride):
    weight = random_weight(name, 64, 192, F16, device, bias=True, order=order)
    a = inputs(5, 192, F16, device)
    small = ("b_bias", "b_scales", "global_scale", "b_zeros", "g_idx", "perm")
    moved = replace(weight, **{field: displaced(getattr(weight, field), stride) for field in small})
    c = displaced(a.new_zeros(5, 64), stride)
    assert moved(displaced(a, stride), c) is c and torch.equal(c, weight(a))


def test_changes_in_place_are_seen(device):
    first, second = (random_weight("int4-g64-zp", 128, 192, F16, device, seed, bias=True) for seed in (0, 1))
    a = inputs(4, 192, F16, device)
    first.check(first(a), a)
    for old, new in zip(first.tensors, second.tensors, strict=True):
        if old is not None:
            old.data.copy_(new)
    second.check(first(a), a)


# ---- With the rest of torch ----


@pytest.mark.parametrize("name", ["int4-g64-zp", "mxfp4"])
def test_opcheck(device, name):
    weight = random_weight(name, 64, 128, BF16, device, bias=True, order="full")
    a = inputs(3, 128, BF16, device)
    torch.library.opcheck(ops.marlin_linear.default, weight.arguments(a))
    torch.library.opcheck(ops.marlin_linear_out.default, (a.new_zeros(3, 64), *weight.arguments(a)))
    weight, a, out, routing, _ = experts_case(name, BF16, device)
    *indexes, block_size, top_k = routing.values()
    arguments = out.zero_(), a, *weight.passed, *indexes, None, block_size, top_k, weight.b_q_type, *weight.sizes
    torch.library.opcheck(ops.marlin_experts.default, arguments)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("calls", [marlin, ops], ids=["python", "operators"])
def test_compiles_without_a_break(device, calls, mode):
    dense = random_weight("mxfp4", 192, 128, BF16, device, bias=True)
    experts, a, out, routing, _ = experts_case("int4-g64", BF16, device)

    def model(x, c, a, out):
        y = calls.marlin_gemm(x, None, *dense.tensors, None, dense.b_q_type, x.shape[0], 192, 128)
        z = calls.gptq_marlin_gemm_v3(x, c, *dense.tensors, None, None, None, dense.b_q_type, x.shape[0], 192, 128)
        return y + z, calls.moe_wna16_marlin_gemm(*experts.expert_arguments(a, out, routing))

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with mode():
        for m in (3, 5, 9):  # the second makes M dynamic, and the third must not compile again
            x = inputs(m, 128, BF16, device)
            ours, theirs = ([x, x.new_zeros(m, 192), a, torch.zeros_like(out)] for _ in range(2))
            with torch.compiler.set_stance("fail_on_recompile" if m == 9 else "default"):
                torch.testing.assert_close((compiled(*ours), ours), (model(*theirs), theirs), rtol=0, atol=0)


def test_a_gradient_is_refused_only_when_it_is_asked_for(device):
    weight = random_weight("int4-g32", 64, 128, F16, device)
    a = inputs(3, 128, F16, device).requires_grad_()
    experts, rows, out, routing, owners = experts_case("int4", F16, device)
    weights = route_weights(len(owners), device).requires_grad_()
    c = a.new_empty(3, 64)
    results = [weight(a), weight(a, c), ops.marlin_gemm(a, None, *weight.tensors, None, weight.b_q_type, 3, 64, 128)]
    for y in results:
        weight.check(y, a)
    marlin.moe_wna16_marlin_gemm(*experts.expert_arguments(rows, out, routing, weights))
    experts.check_experts(out.detach(), rows, owners, weights.detach())
    for y in (results[0], c, results[2], out):
        with pytest.raises(RuntimeError, match="no gradient"):
            y.sum().backward()


def test_autograd_notices_an_overwritten_output(device):
    weight = random_weight("int4", 64, 64, F16, device)
    a = inputs(2, 64, F16, device)
    c = weight(a)
    loss = (c * a.clone().requires_grad_()).sum()
    weight(a, c)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


# ---- Errors ----


def set_to(**values):
    return lambda arguments: values


def edited(name, edit):
    return lambda arguments: {name: edit(arguments[name])}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("int4", set_to(size_m=4), r"\[size_m, size_k\] = \[4, 256\], got \[3, 256\]"),
        ("int4", set_to(size_k=128), r"\[3, 128\], got \[3, 256\]"),
        ("int4", set_to(size_n=64), r"b_q_weight must have shape \[16, 128\], got \[16, 256\]"),
        ("int4", set_to(size_n=96), "multiples of 64.*got 96 and 256"),
        ("int4", set_to(size_n=2**40), "multiples of 64.*got 1099511627776"),
        ("int4", set_to(b_q_type=5), "b_q_type must be one of uint4b8.*got 5"),
        ("int4", set_to(b_q_type=TYPE_IDS["int8"]), r"b_q_weight must have shape \[16, 512\]"),
        ("int4", set_to(b_q_type=TYPE_IDS["int4-zp"]), "b_zeros must be given for b_q_type uint4,"),
        ("int4-zp", set_to(b_q_type=TYPE_IDS["int4"]), "b_zeros must be None or empty for b_q_type uint4b8"),
        ("int8-zp", set_to(b_q_type=TYPE_IDS["float8e4m3"]), "b_zeros must be None or empty"),
        ("int4-zp", set_to(is_zp_float=True), "float zero points need groups"),
        ("int4-g32-zp", set_to(is_zp_float=True), "b_zeros must have dtype bfloat16, got int32"),
        ("int4-g32-zp", set_to(is_k_full=False), "is_k_full=False needs b_q_type uint4b8 or uint8b128, got uint4"),
        ("int4-g32-fzp", set_to(is_k_full=False), "is_k_full=False needs"),
        ("fp8-g32", set_to(is_k_full=False), "is_k_full=False needs"),
        ("int4-g32-zp", edited("b_zeros", lambda t: t[:4]), r"b_zeros must have shape \[8, 16\]"),
        ("int4-g32", edited("b_scales", lambda t: t.repeat(2, 1)), "each 32, 64 or 128 .* got 16 rows"),
        ("int4-g32", edited("b_scales", lambda t: t[:3]), "got 3 rows"),
        ("int4-g32", edited("b_scales", lambda t: t[:0]), r"b_scales must have shape \[groups, 128\]"),
        ("int4", edited("b_scales", lambda t: t[0]), r"b_scales must have shape \[groups, 128\]"),
        ("int4", edited("b_scales", lambda t: t.half()), "b_scales must have dtype bfloat16, got float16"),
        ("int4", edited("b_bias", lambda t: t[:64]), r"b_bias must have shape \[128\]"),
        ("int4", edited("a", lambda t: t.float()), "a must have dtype float16 or bfloat16, got float32"),
        ("int4", edited("b_q_weight", lambda t: t.T.contiguous().T), "b_q_weight must be contiguous"),
        ("int4", edited("b_q_weight", lambda t: displaced(t, 1)), "b_q_weight must be aligned to 16 bytes"),
        ("int4", edited("c", lambda t: t[:2]), r"out must have shape \[3, 128\]"),
        ("int4", lambda t: {"c": t["a"][:, :128]}, "out must not overlap a,"),
        ("int4", lambda t: {"c": t["b_q_weight"].view(BF16)[:3, :128]}, "out must not overlap b_q_weight"),
        ("int4", lambda t: {"global_scale": t["a"].new_ones(1)}, "global_scale must be None or empty"),
        ("int4", lambda t: {"a_scales": t["a"].new_ones(3)}, "a_scales must be None or empty"),
        ("int4", set_to(perm=None), "both g_idx and perm, got only g_idx"),
        ("int4", edited("perm", lambda t: t[:64]), r"perm must have shape \[256\]"),
        ("int4", edited("g_idx", lambda t: t.long()), "g_idx must have dtype int32"),
        ("nvfp4", set_to(global_scale=None), "global_scale must be given for NVFP4"),
        ("nvfp4", edited("global_scale", lambda t: t.repeat(2)), "global_scale must have one value"),
        ("nvfp4", edited("b_scales", lambda t: t[:4]), r"each 16 \(NVFP4\) or 32 \(MXFP4\)"),
        ("mxfp4", edited("b_scales", lambda t: t.view(torch.float8_e4m3fn)), "b_scales must have dtype uint8"),
        ("mxfp4", edited("a", lambda t: t.half()), "Linear.from_marlin"),
    ],
)
def test_bad_arguments_are_named(device, name, change, message):
    weight = random_weight(name, 128, 256, BF16, device, bias=True, order="full")
    a = inputs(3, 256, BF16, device)
    good = {key: value for key, value in vars(weight).items() if key not in ("values", "bias")}
    good |= dict(a=a, c=a.new_empty(3, 128), a_scales=None, workspace=None, size_m=3, size_n=128, size_k=256)
    with pytest.raises(ValueError, match=message):
        marlin.gptq_marlin_gemm_v4(**good | change(good))
    weight.check(marlin.gptq_marlin_gemm_v4(**good), a)


@pytest.mark.parametrize(
    ("at", "edit", "message"),
    [
        (1, lambda t: t[:-1], "out must have 28 rows of 128"),
        (2, lambda t: t[:2], r"b_q_weight must have shape \[3, 12, 256\]"),
        (3, lambda t: t[0], r"b_bias must have shape \[3, 128\]"),
        (4, lambda t: t[0], r"b_scales must have shape \[experts, groups, 128\]"),
        (5, lambda t: t[:1], "global_scale must have one value per expert, 3 in all"),
        (8, lambda t: t.long(), "sorted_token_ids must have dtype int32"),
        (9, lambda t: t[:1], "expert_ids must be a vector of"),
        (11, lambda t: t[:5], "topk_weights must have 28 values"),
        (12, lambda _: 0, "block_size must be from 1"),
        (13, lambda _: 0, "top_k must be at least 1"),
        (16, lambda _: 3, "size_m"),
        (17, lambda _: 2**40, "b_scales must have shape"),
    ],
)
def test_bad_arguments_of_experts_are_named(device, at, edit, message):
    weight, a, out, routing, owners = experts_case("nvfp4", F16, device)
    arguments = list(weight.expert_arguments(a, out, routing, route_weights(len(owners), device)))
    arguments[at] = edit(arguments[at])
    with pytest.raises(ValueError, match=message):
        marlin.moe_wna16_marlin_gemm(*arguments)
    assert out.isnan().all()


def test_a_type_that_is_no_id_is_refused():
    with pytest.raises(TypeError, match="b_q_type must be a ScalarType or its id.*'int4'"):
        replace(random_weight("int4", 64, 64, F16, "cpu"), b_q_type="int4")(inputs(1, 64, F16, "cpu"))
