"""Experts on the GEMV kernel, where each route has CTAs of its own. On the CPU the same must hold."""

import math

import pytest
import torch

from humming import MoEConfig
from humming.experts import repack_experts
from humming.moe import moe_gemm
from humming.planner import GPUS, Plan, legal_launches
from tests.kernels.test_moe import ACTIVATIONS, check
from tests.kernels.test_plans import EXPERT_GEMV_FORMATS, sample_by
from tests.support.moe_reference import FORMS, assert_moe, assert_moe_gemm, gemm_routing, random_moe, random_weights
from tests.support.reference import DTYPES, assert_product, skip_if_unsupported

GEMV = [Plan(family="gemv").code]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*EXPERT_GEMV_FORMATS, "int4", "int2-g64-fzp", "int4-g128-h32"])
def test_every_format_in_a_layer_and_in_every_form(device, name, dtype):
    layer = random_moe(name, 13, 288, 160, dtype, device, bias=True)
    for tokens in (1, 7):  # Only the second is sorted.
        check(layer, tokens, 3, plans=GEMV)
    for form in FORMS:
        keywords, owners = gemm_routing(form, [2, 0, 1, *[0] * 9, 5], device, block_size=4, top_k=2)
        assert_moe_gemm(layer.w2, keywords, owners, torch.randn(len(owners), device=device), plans=GEMV)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_every_activation(device, activation):
    config = MoEConfig("int4-g32", activation=activation, weight_on_input=not activation.gated)
    check(random_moe(config, 3, 128, 97, torch.float16, device, bias=True), 1, 2, plans=GEMV)


def test_column_orders_and_routes_without_an_expert(device):
    ids = torch.tensor([[5, -1, 2, 0, 9]], device=device)
    expert_map = torch.tensor([1, -1, -1, 2, -1, 0], dtype=torch.int32, device=device)
    for act_order in (False, True):
        layer = random_moe("int3-g32-zp", 3, 320, 192, torch.float16, device, act_order=act_order)
        assert_moe(layer, layer.inputs(1), torch.randn(ids.shape, device=device), ids, expert_map, GEMV)


@pytest.mark.parametrize(("n", "k"), [(7168, 256), (520, 5000)])
def test_every_cut(gpu, n, k):
    weights = random_weights("int4-g128", 5, n, k, torch.float16, gpu, bias=True)
    keywords, owners = gemm_routing("indexed", [1, 0, 2, 0, 1], gpu, block_size=1)
    launches = legal_launches("int4-g128", len(owners), n, k, dtype=torch.float16, experts=5, plan=Plan(family="gemv"))
    launches = sample_by(launches, lambda each: (each.plan.residency, each.plan.k_groups), "cuts")
    assert_moe_gemm(weights, keywords, owners, plans=[each.plan.code for each in launches])


@pytest.mark.parametrize("dtype", DTYPES)
def test_k_blocks_that_digits_cannot_hold_meet_their_own_expert(device, dtype):
    skip_if_unsupported(dtype, device)
    weights = random_weights("int4-g128", 3, 72, 256, dtype, device)
    config, packed = repack_experts(weights.tensors, "int4-g128", 256, dtype)
    x = torch.randn(3, 256, device=device)
    x[1:, :128] *= 2.0**-12
    x[1:, 5] = 2.0**8
    x[0, 200] = math.nan
    x, out = x.to(dtype), torch.empty(3, 72, dtype=dtype, device=device)
    moe_gemm(config, x, out, **packed, expert_offsets=torch.arange(4, device=device), plan=GEMV[0])
    assert out[0].isnan().all()
    for expert in (1, 2):
        assert_product(out[expert, None], x[expert, None], weights.values[expert])


@pytest.mark.parametrize("gpu_name", GPUS)
def test_the_planner_takes_it_for_one_token_but_not_for_a_batch(gpu_name):
    def family(routes, **request):
        return legal_launches("int2-g64", routes, 1536, 2048, gpu=gpu_name, experts=128, plan=Plan(**request))[
            0
        ].plan.family

    assert family(8) == "gemv"
    assert "gemv" not in (family(512), family(8, batch_invariant=True))
