"""Each contender as builders, which return None for a format that it does not have.

dense(fmt, n, k) gives f(x); moe(fmt, experts) gives f(x, topk_weights, topk_ids). Both take and
return bfloat16, so quantizing activations, routing and the top-k sum are all inside the time.
vLLM's kernels get random bits in their own layouts: they are timed here, not checked. Ours is.

For the fused block, mlp(fmt, hidden, intermediate) gives a contender's own fused layer. Without one,
a dense layer may offer `quantized(codes, scales)`, which takes FP8 with a scale for each token, and
`gated(x)`, which applies SiLU's gate as it quantizes.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from workloads import FAST_FORMATS, FORMATS, TOKENS, Experts, weight_bits

Layer = Callable[..., torch.Tensor]
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
ops, moe_ops = torch.ops._C, torch.ops._moe_C


def peers() -> Path:
    return Path(os.environ["HUMMING_PEERS"])


def load_vllm() -> None:
    for name in ("_C", "_moe_C"):
        torch.ops.load_library(peers() / f"{name}_stable_libtorch.abi3.so")


def normal(*shape: int, dtype: torch.dtype = BF16, std: float = 1.0) -> torch.Tensor:
    return (torch.randn(shape, dtype=BF16) * std).to(dtype)


def scales(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return (torch.rand(shape) * 0.004 + 0.004).to(dtype)


def words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32)


def octets(low: int, high: int, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8).view(dtype)


def vllm_type_id(fmt: str) -> int:
    exponent, mantissa, signed, bias, finite, nan = {
        "int4": (0, 4, 0, 8, 0, 1),
        "int4_zp": (0, 4, 0, 0, 0, 1),
        "fp8_a16": (4, 3, 1, 0, 1, 2),
        "nvfp4": (2, 1, 1, 0, 1, 0),
        "mxfp4": (2, 1, 1, 0, 1, 0),
    }[fmt]
    return exponent | mantissa << 8 | signed << 16 | bias << 17 | finite << 49 | nan << 50


def quantize_tokens(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    q, scale = torch.empty_like(x, dtype=dtype), torch.empty(len(x), 1)
    op = ops.dynamic_per_token_scaled_fp8_quant if dtype == FP8 else ops.dynamic_scaled_int8_quant
    op(q, x, scale, None)
    return q, scale


def quantize_groups(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    m, k = x.shape
    q, scale = torch.empty_like(x, dtype=FP8), torch.empty(k // 128, -(-m // 4) * 4).t()[:m]
    ops.per_token_group_fp8_quant(x, q, scale, 128, 1e-10, -448.0, 448.0, False, True, True)
    return q, scale


def align(ids: torch.Tensor, count: int, block: int) -> tuple[torch.Tensor, ...]:
    room = min(ids.numel() + count * (block - 1), ids.numel() * block)
    out = [torch.empty(size, dtype=torch.int32) for size in (room, -(-room // block), 1)]
    moe_ops.moe_align_block_size(ids, count, block, *out, None)
    return tuple(out)


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class Contender:
    def dense(self, fmt: str, n: int, k: int) -> Layer | None:
        return None

    def moe(self, fmt: str, e: Experts) -> Layer | None:
        return None

    def routed_moe(self, fmt: str, e: Experts, routers: list[torch.Tensor]) -> list[Layer]:
        """For each router's weight, f(x) on the same experts."""
        return []

    def mlp(self, fmt: str, hidden: int, intermediate: int) -> Layer | None:
        return None

    def another(self, layer: Layer, fmt: str, n: int, k: int) -> Layer | None:
        """A dense layer like `layer`, with a weight at another address."""
        return self.dense(fmt, n, k)

    def expected(self, layer: Layer, *inputs: torch.Tensor) -> torch.Tensor | None:
        return None

    def tolerance(self, fmt: str, k: int) -> float:
        """The largest relative rms error that a token's result may have, against `expected`."""
        return 0.1 if "activation" in FORMATS[fmt] else 0.015


class Ours(Contender):
    def __init__(self) -> None:
        import humming

        self.lib = humming

    def dense(self, fmt: str, n: int, k: int) -> Layer:
        config = self.lib.QuantConfig(**FORMATS[fmt])
        return self.lib.Linear.from_float(normal(n, k, std=0.02), config)

    def moe(self, fmt: str, e: Experts) -> Layer:
        w13 = normal(e.count, 2 * e.intermediate, e.hidden, std=0.02)
        w2 = normal(e.count, e.hidden, e.intermediate, std=0.02)
        return self.lib.MoE.from_float(w13, w2, self.lib.QuantConfig(**FORMATS[fmt]))

    def routed_moe(self, fmt: str, e: Experts, routers: list[torch.Tensor]) -> list[Layer]:
        moe = self.moe(fmt, e)
        return [moe.with_router(self.lib.Router(weight, e.top_k)) for weight in routers] if moe else []

    def mlp(self, fmt: str, hidden: int, intermediate: int) -> Layer | None:
        w13, w2 = normal(2 * intermediate, hidden, std=0.02), normal(hidden, intermediate, std=0.02)
        return self.lib.MLP.from_float(w13, w2, self.lib.QuantConfig(**FORMATS[fmt]))

    def another(self, layer: Any, fmt: str, n: int, k: int) -> Layer | None:
        return self.lib.Linear(layer.layer_config, {name: tensor.clone() for name, tensor in layer.named_buffers()})

    def expected(self, layer: Any, *inputs: torch.Tensor) -> torch.Tensor:
        x, *routing = inputs
        if router := getattr(layer, "router", None):
            # Near a tie either expert is right. So the ids are the router's, if their logits are the highest.
            logits, ids = x.double() @ router.weight.double().t(), router(x)[1].long()
            chosen = logits.gather(1, ids)
            if not torch.allclose(chosen, logits.topk(router.top_k).values, rtol=0, atol=1e-3):
                raise ValueError(f"wrong experts at {len(x)} tokens")
            routing = [chosen.softmax(-1).float(), ids]
        if not routing:
            return x.float() @ layer.dequantize().t()
        (weights, ids), out = routing, torch.zeros(x.shape)
        for expert, (w13, w2) in enumerate(zip(*layer.dequantize(), strict=True)):
            token, slot = torch.where(ids == expert)
            gate, up = (x[token].float() @ w13.t()).chunk(2, -1)
            out[token] += weights[token, slot, None] * (gate * gate.sigmoid() * up @ w2.t())
        return out


class OursFast(Ours):
    """With fast accumulation. The reference takes the quantized activations, so only the mode's error counts."""

    def accumulate_fast(self, layer: Any) -> Layer:
        layer.fast_accumulation = True
        return layer

    def dense(self, fmt: str, n: int, k: int) -> Layer | None:
        return self.accumulate_fast(super().dense(fmt, n, k)) if fmt in FAST_FORMATS else None

    def moe(self, fmt: str, e: Experts) -> None:
        return None

    def mlp(self, fmt: str, hidden: int, intermediate: int) -> Layer | None:
        return self.accumulate_fast(super().mlp(fmt, hidden, intermediate)) if fmt in FAST_FORMATS else None

    def another(self, layer: Layer, fmt: str, n: int, k: int) -> Layer:
        return self.accumulate_fast(super().another(layer, fmt, n, k))

    def expected(self, layer: Any, *inputs: torch.Tensor) -> torch.Tensor:
        codes, scale = layer.quantize_input(*inputs)
        return super().expected(layer, codes.float() * scale.reshape(-1, 1))

    def tolerance(self, fmt: str, k: int) -> float:
        output = 2**-8  # rounding to bfloat16
        sums = k / 32 * 2**-14  # each MMA adds 32 columns, and cuts the sum to 14 bits
        weights = 2**-4 / 3**0.5 if weight_bits(fmt) == 4 else 0  # rounding to e4m3 errs evenly, by at most 2^-4
        return output + sums + weights


class OursInVllm(Ours):
    """The same weights, called as vLLM calls them. Sorting and the top-k sum are the JIT peer's: vLLM's own kernels."""

    SILU = (  # vLLM's text
        '(__fdividef(a, 1.f + [](float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : '
        '"f"(x * 1.4426950408889634f)); return y; }(-a))) * b'
    )

    another = Contender.another  # its layers are closures
    mlp = Contender.mlp  # vLLM runs its own kernels between the products
    routed_moe = Contender.routed_moe

    def prepare(self, fmt: str, n: int, k: int, count: int | None = None) -> tuple:
        from humming.schema import HummingInputSchema, HummingWeightSchema
        from humming.transform import prepare_and_transform_humming_tensors

        quant = self.lib.QuantConfig(**FORMATS[fmt])
        weights = HummingWeightSchema.describing(quant)
        inputs = HummingInputSchema(a_dtype=quant.activation, input_scale_group_size=quant.activation_group_size or 0)
        rounded = weights.quant_tensor(normal((count or 1) * n, k, std=0.02), weights, BF16)
        if count:  # one tall matrix is rounded sooner than many small ones
            rounded = {
                name: t.expand(count) if len(t) == 1 else t.unflatten(0, (count, -1)) for name, t in rounded.items()
            }
        config, tensors = prepare_and_transform_humming_tensors(
            rounded, n, k, weights, inputs, num_experts=count, torch_dtype=BF16
        )
        return config, {name: tensors[name] for name in ("weight", "weight_scale_2")}

    def dense(self, fmt: str, n: int, k: int) -> Layer:
        from humming.forward import humming_forward

        config, tensors = self.prepare(fmt, n, k)
        compute = json.dumps({"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": "dense"})

        def layer(x: torch.Tensor) -> torch.Tensor:
            return humming_forward(config, inputs=x, **tensors, hadamard_block_size=0, compute_config=compute)

        weight, tables = tensors.values()
        layer.dequantize = self.lib.Linear(config.layer, {"weight": weight, "weight_scale": tables}).dequantize
        return layer

    def moe(self, fmt: str, e: Experts) -> Layer:
        from humming.experts import dequantize_experts
        from humming.forward import humming_forward, may_process_input
        from humming.tune import get_heuristics_config

        torch.ops.load_library(peers() / "_moe_C_stable_libtorch.abi3.so")
        w13 = self.prepare(fmt, 2 * e.intermediate, e.hidden, e.count)
        w2 = self.prepare(fmt, e.hidden, e.intermediate, e.count)
        table = get_heuristics_config(w13[0], gemm_type="indexed")
        silu = dict(activation_type="binary_split", activation_impl=self.SILU)
        configs = dict(compute_config=json.dumps({"gemm_type": "indexed"}), tuning_config=json.dumps(table))

        def layer(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            out, rows = torch.empty_like(x), ids.numel()
            block = next(row[2]["block_shape"][0] for row in table if row[0] < rows <= row[1])
            routes = dict(
                zip(("sorted_ids", "expert_ids", "num_tokens_padded"), align(ids, e.count, block), strict=True)
            )
            for (config, tensors), top_k, function in ((w13, e.top_k, {}), (w2, 1, silu)):
                x, group, token = may_process_input(config, x, **function)
                scale = token if group is None else group
                x = humming_forward(
                    config, x, **tensors, input_scale=scale, **routes, top_k=top_k, valid_shape_m=rows, **configs
                )
            moe_ops.moe_sum(x.view(len(out), e.top_k, -1), out)  # unweighted, as for the peer
            return out

        layer.dequantize = lambda: [dequantize_experts(c.layer, *tensors.values()) for c, tensors in (w13, w2)]
        return layer

    def expected(self, layer: Any, *inputs: torch.Tensor) -> torch.Tensor:
        x, *routing = inputs
        return super().expected(layer, x, *([torch.ones_like(routing[0]), routing[1]] if routing else []))


class Cublas(Contender):
    """Unquantized bfloat16, filed under int4 as the reference line."""

    def dense(self, fmt: str, n: int, k: int) -> Layer | None:
        if fmt != "int4":
            return None
        w = normal(n, k, std=0.02)
        return lambda x: torch.nn.functional.linear(x, w)

    def moe(self, fmt: str, e: Experts) -> Layer | None:
        if fmt != "int4":
            return None
        w13 = normal(e.count, 2 * e.intermediate, e.hidden, std=0.02).transpose(1, 2)
        w2 = normal(e.count, e.hidden, e.intermediate, std=0.02).transpose(1, 2)
        every = torch.arange(e.count, dtype=torch.int32)

        def layer(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            experts, routes = ids.flatten().sort()
            ends = torch.searchsorted(experts, every, right=True, out_int32=True)
            gate, up = torch._grouped_mm(x[routes // e.top_k], w13, ends).chunk(2, -1)
            terms = torch._grouped_mm(torch.nn.functional.silu(gate) * up, w2, ends)
            terms = torch.empty_like(terms).index_copy_(0, routes, terms).view(*ids.shape, -1)
            return (weights[:, None].to(BF16) @ terms)[:, 0]

        return layer


class Marlin(Contender):
    def __init__(self) -> None:
        load_vllm()

    def operands(self, fmt: str, n: int, k: int, *lead: int) -> tuple[torch.Tensor | None, ...]:
        groups = k // FORMATS[fmt].get("group_size", k)
        scale, tensor_scale = scales(*lead, groups, n), None
        if fmt == "nvfp4":
            scale = octets(0xA0, 0xB0, *lead, groups, n, dtype=FP8)
            tensor_scale = torch.full(lead or (1,), 2.0**105)
        elif fmt == "mxfp4":
            scale = octets(118, 121, *lead, groups, n, dtype=torch.float8_e8m0fnu)
        elif fmt == "fp8_a16":
            scale *= 2.0**115
        zeros = words(*lead, groups, n // 8) if fmt == "int4_zp" else None
        locks = torch.zeros(1024, dtype=torch.int32)
        codes = words(*lead, k // 16, n * weight_bits(fmt) // 2)
        if fmt == "fp8_a16":
            codes &= ~0x01010101  # no NaN
        return codes, None, scale, tensor_scale, zeros, locks

    def gemm(self, *arguments: Any) -> torch.Tensor:
        return ops.marlin_gemm(*arguments)

    def expert_gemm(self, x: torch.Tensor, operands: tuple, *routing_and_sizes: Any) -> torch.Tensor:
        w, bias, scale, tensor_scale, zeros, locks = operands
        older_order = w, bias, scale, None, tensor_scale, zeros, None, None, locks
        return moe_ops.moe_wna16_marlin_gemm(
            x, None, *older_order, *routing_and_sizes, True, False, True, False, -1, -1, -1
        )

    def dense(self, fmt: str, n: int, k: int) -> Layer | None:
        if fmt not in ("int4", "int4_zp", "fp8_a16", "nvfp4", "mxfp4"):
            return None
        w, kind = self.operands(fmt, n, k), vllm_type_id(fmt)

        def layer(x: torch.Tensor) -> torch.Tensor:
            return self.gemm(x, None, *w, kind, len(x), n, k, False, True, False)

        layer.operands, layer.kind = w, kind
        return layer

    def moe(self, fmt: str, e: Experts) -> Layer | None:
        if fmt not in ("int4", "nvfp4", "mxfp4"):
            return None
        hidden, inner = round_up(e.hidden, 256), round_up(e.intermediate, 128)  # as vLLM pads
        w13, w2 = self.operands(fmt, 2 * inner, hidden, e.count), self.operands(fmt, hidden, inner, e.count)
        kind = vllm_type_id(fmt)

        def layer(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            m, rows = len(x), ids.numel()
            if hidden != e.hidden:
                x = torch.nn.functional.pad(x, (0, hidden - e.hidden))
            block = next((b for b in (8, 16, 32, 48) if rows / e.count / b < 0.9), 64)
            route = (*align(ids, e.count, block), weights, block)
            up = self.expert_gemm(x, w13, *route, e.top_k, False, kind, m, 2 * inner, hidden)
            act, out = up.new_empty(rows, inner), torch.empty_like(x)
            ops.silu_and_mul(act, up)
            down = self.expert_gemm(act, w2, *route, 1, True, kind, rows, hidden, inner)
            moe_ops.moe_sum(down.view(m, e.top_k, hidden), out)
            return out

        return layer


class OursAsMarlin(Marlin):
    """The same tensors and calls, through humming.marlin. Dense results are checked."""

    def __init__(self) -> None:
        super().__init__()
        import humming

        self.lib = humming

    def gemm(self, *arguments: Any) -> torch.Tensor:
        return self.lib.marlin.marlin_gemm(*arguments)

    def expert_gemm(self, x: torch.Tensor, operands: tuple, *routing_and_sizes: Any) -> torch.Tensor:
        return self.lib.marlin.moe_wna16_marlin_gemm(x, None, *operands, *routing_and_sizes, False, True, False)

    def expected(self, layer: Any, *inputs: torch.Tensor) -> torch.Tensor | None:
        if len(inputs) > 1:
            return None
        w, _, scale, tensor_scale, zeros, _ = layer.operands
        native = self.lib.Linear.from_marlin(w, scale, layer.kind, b_zeros=zeros, global_scale=tensor_scale, dtype=BF16)
        return inputs[0].float() @ native.dequantize().t()


class Machete(Contender):
    def __init__(self) -> None:
        load_vllm()

    def dense(self, fmt: str, n: int, k: int) -> Layer | None:
        if fmt not in ("int4", "int4_zp"):
            return None
        kind, scale = vllm_type_id(fmt), scales(k // 128, n)
        w = ops.machete_prepack_B(words(n, k // 8).t(), BF16, kind, BF16)
        zeros = -8 * scale if fmt == "int4_zp" else None
        return lambda x: ops.machete_mm(x, w, kind, None, scale, zeros, 128, None, None, None)


class Cutlass(Contender):
    def __init__(self) -> None:
        load_vllm()

    def dense(self, fmt: str, n: int, k: int) -> Layer | None:
        channel = scales(n, 1, dtype=torch.float32)
        if fmt == "int4_a8":
            w = ops.cutlass_encode_and_reorder_int4b(words(n, k // 8).t())
            group = ops.cutlass_pack_scale_fp8((torch.rand(k // 128, n) * 28 + 28).to(FP8))

            def w4a8(x: torch.Tensor) -> torch.Tensor:
                q, token = quantize_tokens(x, FP8)
                return ops.cutlass_w4a8_mm(q, w, group, 128, channel, token, None, None)

            return w4a8
        if fmt not in ("fp8", "int8", "fp8_block"):
            return None
        w = normal(n, k, dtype=torch.int8 if fmt == "int8" else FP8, std=30).t()
        w_scale = scales(n // 128, k // 128, dtype=torch.float32).t() if fmt == "fp8_block" else channel

        def quantized(q: torch.Tensor, x_scale: torch.Tensor) -> torch.Tensor:
            out = q.new_empty(len(q), n, dtype=BF16)
            ops.cutlass_scaled_mm(out, q, w, x_scale, w_scale, None)
            return out

        def w8a8(x: torch.Tensor) -> torch.Tensor:
            if fmt == "fp8_block" and len(x) % 4:
                x = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % 4))
            return quantized(*(quantize_groups(x) if fmt == "fp8_block" else quantize_tokens(x, w.dtype)))

        if fmt == "fp8":
            w8a8.quantized = quantized
        return w8a8


class CublasFp8(Contender):
    def __init__(self) -> None:
        load_vllm()

    def dense(self, fmt: str, n: int, k: int) -> Layer | None:
        if fmt != "fp8":
            return None
        w, channel = normal(n, k, dtype=FP8, std=30).t(), scales(1, n, dtype=torch.float32)

        def quantized(q: torch.Tensor, token: torch.Tensor) -> torch.Tensor:
            return torch._scaled_mm(q, w, token, channel, out_dtype=BF16, use_fast_accum=True)

        def layer(x: torch.Tensor) -> torch.Tensor:
            return quantized(*quantize_tokens(x, FP8))

        layer.quantized = quantized
        return layer


class DeepGemm(Contender):
    def __init__(self) -> None:
        load_vllm()
        sys.path.insert(0, str(peers()))
        import deep_gemm

        self.lib = deep_gemm

    def dense(self, fmt: str, n: int, k: int) -> Layer | None:
        if fmt != "fp8_block":
            return None
        w = normal(n, k, dtype=FP8, std=30), scales(n // 128, k // 128, dtype=torch.float32)

        def layer(x: torch.Tensor) -> torch.Tensor:
            out = x.new_empty(len(x), n)
            self.lib.fp8_gemm_nt(quantize_groups(x), w, out)
            return out

        return layer


class HummingJit(Contender):
    """The humming-kernels package. It shares our import name, so it needs its own process."""

    SILU = MappingProxyType(dict(activation_type="binary_split", activation_impl="__fdividef(a, 1.f + __expf(-a)) * b"))

    def __init__(self) -> None:
        load_vllm()
        sys.path.insert(0, str(peers()))

    def build(self, fmt: str, n: int, k: int, count: int, sizes: list[int]) -> tuple:
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        spec = FORMATS[fmt]
        weight = {key: spec[key] for key in ("group_size", "group_size_n", "scale_dtype") if key in spec}
        weight |= {"dtype": spec["weight"], "has_zero_point": spec.get("zero_point", False)}
        if fmt == "nvfp4":
            weight["scale_2_type"] = "tensor"
        inputs = {}
        if "activation" in spec:
            inputs = {"dtype": spec["activation"], "group_size": spec.get("activation_group_size", 0)}
        with torch.device("cpu"):
            layer = HummingLayer(n, k, weight, inputs, 256, 128, count or None, torch_dtype=BF16).cuda()
            with torch.device("cuda"):
                source = normal(*((count,) if count else ()), n, k, std=0.02)
            layer.load_from_unquantized(source)
            layer.transform()
            table = get_heuristics_config(layer.humming_config, gemm_type="indexed" if count else "dense")
        # Its own default table, less the rows that would be compiled and never run.
        table = [row for row in table if any(row[0] < m <= row[1] for m in sizes)]
        return layer, table, json.dumps(table)

    def dense(self, fmt: str, n: int, k: int) -> Layer:
        from humming.forward import may_process_input

        gemm, _, tuning = self.build(fmt, n, k, 0, TOKENS)

        def layer(x: torch.Tensor) -> torch.Tensor:
            return gemm(x, tuning_config=tuning)

        def quantized(q: torch.Tensor, token: torch.Tensor) -> torch.Tensor:
            return gemm(q, None, token, tuning_config=tuning)

        def gated(x: torch.Tensor) -> torch.Tensor:
            q, group, token = may_process_input(gemm.humming_config, x, **self.SILU)
            return quantized(q, token if group is None else group)

        if fmt == "fp8":
            layer.quantized, layer.gated = quantized, gated
        return layer

    def moe(self, fmt: str, e: Experts) -> Layer:
        from humming.forward import may_process_input

        sizes = [m * e.top_k for m in TOKENS]
        w13 = self.build(fmt, 2 * e.intermediate, e.hidden, e.count, sizes)
        w2 = self.build(fmt, e.hidden, e.intermediate, e.count, sizes)
        compute = json.dumps({"gemm_type": "indexed"})

        def layer(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            out, rows, routes = torch.empty_like(x), ids.numel(), {}
            for (gemm, table, tuning), top_k, extra in ((w13, e.top_k, {}), (w2, 1, self.SILU)):
                block = next(row[2]["block_shape"][0] for row in table if row[0] < rows <= row[1])
                if block not in routes:
                    routes[block] = align(ids, e.count, block)
                x, group, token = may_process_input(gemm.humming_config, x, **extra)
                scale = token if group is None else group
                x = gemm(x, None, scale, None, *routes[block], None, top_k, rows, compute, tuning)
            moe_ops.moe_sum(x.view(len(out), e.top_k, -1), out)  # unweighted: favours the peer
            return out

        return layer


class Triton(Contender):
    """vLLM's expert kernels written in Triton: its own for block FP8, with its tuned tiles, and OpenAI's for MXFP4."""

    def __init__(self) -> None:
        load_vllm()
        sys.path.insert(0, str(peers()))

    def moe(self, fmt: str, e: Experts) -> Layer | None:
        return self.block_fp8(e) if fmt == "fp8_block" else self.mxfp4(e) if fmt == "mxfp4" else None

    def block_fp8(self, e: Experts) -> Layer | None:
        import triton
        import triton.language as tl
        from triton.tools.tensor_descriptor import TensorDescriptor
        from triton_moe import fused_moe_kernel

        stem = f"E={e.count},N={e.intermediate},device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128]"
        if not (path := peers() / "moe_configs" / f"{stem}.json").exists():
            return None
        tuned = {int(m): tile for m, tile in json.loads(path.read_text()).items() if m.isdigit()}
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8))
        w13, w2 = (
            (normal(e.count, n, k, dtype=FP8, std=30), scales(e.count, n // 128, k // 128, dtype=torch.float32) / 10)
            for n, k in ((2 * e.intermediate, e.hidden), (e.hidden, e.intermediate))
        )

        def product(x, x_scale, weight, tile, routes, route_weights, top_k):
            (w, w_scale), (rows, cols) = weight, (tile["BLOCK_SIZE_M"], tile["BLOCK_SIZE_N"])
            count, (_, n, k), depth = len(x) * top_k, w.shape, min(tile["BLOCK_SIZE_K"], 128)
            padded = count * rows if routes[0] is None else len(routes[0])
            out = torch.empty(count, n, dtype=BF16)
            fused_moe_kernel[(triton.cdiv(padded, rows) * triton.cdiv(n, cols),)](
                x, w, TensorDescriptor.from_tensor(w, [1, cols, depth]), out, None, x_scale, w_scale, route_weights,
                *routes, None, n, k, padded, count, *x.stride(), w.stride(0), w.stride(2), w.stride(1), *out.stride(),
                *x_scale.stride(), w_scale.stride(0), w_scale.stride(2), w_scale.stride(1), 0, 0, 128, 128,
                naive_block_assignment=routes[0] is None, BLOCK_SIZE_M=rows, BLOCK_SIZE_N=cols, BLOCK_SIZE_K=depth,
                GROUP_SIZE_M=tile["GROUP_SIZE_M"], SPLIT_K=1, MUL_ROUTED_WEIGHT=route_weights is not None, top_k=top_k,
                compute_type=tl.bfloat16, use_fp8_w8a8=True, use_int8_w8a8=False, use_int8_w8a16=False,
                per_channel_quant=False, per_out_ch_quant=False, HAS_BIAS=False, SWAP_AB=rows < 64 <= cols,
                USE_TMA_B=True, num_warps=tile["num_warps"], num_stages=tile["num_stages"],
            )  # fmt: skip
            return out

        everything = torch.full((1,), 2**30, dtype=torch.int32)

        def layer(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            tile, count = tuned[min(tuned, key=lambda m: abs(m - len(x)))], ids.numel()
            is_sparse = 4 * count <= e.count
            routes = (None, ids.view(-1), everything) if is_sparse else align(ids, e.count, tile["BLOCK_SIZE_M"])
            up = product(*quantize_groups(x), w13, tile, routes, None, e.top_k)
            act, scale = torch.empty(count, e.intermediate, dtype=FP8), torch.empty(count, e.intermediate // 128)
            ops.silu_and_mul_per_block_quant(act, up, scale, 128, None, False)
            out = torch.empty_like(x)
            moe_ops.moe_sum(product(act, scale, w2, tile, routes, weights, 1).view(len(x), e.top_k, -1), out)
            return out

        return layer

    def mxfp4(self, e: Experts) -> Layer:
        from triton_kernels import matmul_ogs as ogs
        from triton_kernels.routing import routing
        from triton_kernels.swiglu import swiglu_fn
        from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
        from triton_kernels.tensor_details import layout

        ogs.update_opt_flags_constraints({"split_k": 1})
        hidden, inner = round_up(e.hidden, 128), round_up(e.intermediate, 128)

        def operands(n: int, k: int) -> tuple:
            codes = octets(0, 256, e.count, n, k // 2, dtype=torch.uint8).transpose(1, 2)
            scale = octets(118, 121, e.count, n, k // 32, dtype=torch.uint8).transpose(1, 2)
            kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
            codes = convert_layout(wrap_torch_tensor(codes, dtype=FP4), kind, **options)
            kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
            return codes, ogs.PrecisionConfig(weight_scale=convert_layout(wrap_torch_tensor(scale), kind, **options))

        (w13, p13), (w2, p2), prepared = operands(2 * inner, hidden), operands(hidden, inner), {}
        swiglu = ogs.FusedActivation(ogs.FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (1.702, 7.0), 2)

        def layer(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            # It routes from logits, so its top-k is inside the time; padding x is not.
            if id(ids) not in prepared:
                logits = torch.full((len(x), e.count), -9.0).scatter_(1, ids.long(), weights).to(BF16)
                prepared[id(ids)] = ids, logits, torch.nn.functional.pad(x, (0, hidden - e.hidden))
            _, logits, x = prepared[id(ids)]
            routes, gather, scatter = routing(logits, e.top_k)
            up = ogs.matmul_ogs(x, w13, None, routes, gather_indx=gather, precision_config=p13, fused_activation=swiglu)
            return ogs.matmul_ogs(
                up, w2, None, routes, scatter_indx=scatter, precision_config=p2, gammas=routes.gate_scal
            )

        return layer


CONTENDERS: dict[str, type[Contender]] = {
    "ours": Ours,
    "ours-fast": OursFast,
    "ours-vllm": OursInVllm,
    "ours-marlin": OursAsMarlin,
    "humming-jit": HummingJit,
    "marlin": Marlin,
    "machete": Machete,
    "cutlass": Cutlass,
    "deepgemm": DeepGemm,
    "triton": Triton,
    "cublas-fp8": CublasFp8,
    "cublas-bf16": Cublas,
}
