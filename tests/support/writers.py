"""Writes checkpoints as the quantizers do, with Python integers and none of Humming's own packing code."""

import json
import re
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

from tests.support.reference import minifloat_values

MODULE = "model.layers.0.mlp.up_proj"
PLANES = {3: (2, 1), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1)}


def stream(codes, bits):
    number = sum(code << (i * bits) for i, code in enumerate(codes))
    return [number >> start & 0xFFFFFFFF for start in range(0, len(codes) * bits, 32)]


def padded(codes, bits):
    step = 32 // bits
    return [stream(codes[start : start + step], bits)[0] for start in range(0, len(codes), step)]


def planar(codes, bits):
    words = []
    for start in range(0, len(codes), 32):
        run = codes[start : start + 32]
        for width in PLANES[bits]:
            words += stream([code % 2**width for code in run], width)
            run = [code >> width for code in run]
    return words


def interleaved(codes, bits):
    return stream([codes[start + i] for start in range(0, len(codes), 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)], bits)


def pack_rows(packing, codes, bits):
    return torch.tensor([packing(row, bits) for row in codes.tolist()]).to(torch.int32)


@dataclass
class Weight:
    """Unsigned codes [N, K], zeros and scales [N, G], and the group of each column."""

    bits: int
    group_size: int
    symmetric: bool
    shuffled: bool
    codes: torch.Tensor
    zeros: torch.Tensor
    scales: torch.Tensor
    groups: torch.Tensor

    def values(self):
        return (self.codes - self.zeros[:, self.groups]) * self.scales.double()[:, self.groups]


def random_weight(bits=4, n=32, k=128, group_size=32, symmetric=False, shuffled=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    groups = torch.arange(k) // (k if group_size == -1 else group_size)
    table = (n, int(groups[-1]) + 1)
    zeros = torch.randint(2**bits, table, generator=generator)
    zeros[0], zeros[-1] = 0, 2**bits - 1  # the values that wrap
    return Weight(
        bits,
        group_size,
        symmetric,
        shuffled,
        codes=torch.randint(2**bits, (n, k), generator=generator),
        zeros=torch.full(table, 2 ** (bits - 1)) if symmetric else zeros,
        scales=((torch.rand(table, generator=generator) + 0.5) * 2.0 ** -(bits + 3)).half(),
        groups=groups[torch.randperm(k, generator=generator)] if shuffled else groups,
    )


def gptq(w, layout="gptq", writer="autogptq"):
    packing = planar if w.bits in (5, 6, 7) or (w.bits == 3 and layout == "gptq_p") else stream
    if layout != "gptq":
        qzeros = pack_rows(packing, w.zeros.t(), w.bits)
    elif writer.startswith("gptqmodel") and w.bits in (2, 4, 8):
        ones = stream([1] * (32 // w.bits), w.bits)[0]
        qzeros = (pack_rows(packing, w.zeros.t(), w.bits).long() - ones).int()
    else:
        qzeros = pack_rows(packing, (w.zeros.t() - 1) % 2**w.bits, w.bits)
    config = {"quant_method": "gptq", "bits": w.bits, "group_size": w.group_size, "sym": w.symmetric}
    config |= {"desc_act": w.shuffled, "checkpoint_format": layout, "meta": {"quantizer": [writer]}}
    qweight = pack_rows(packing, w.codes, w.bits).t()
    return config, {"qweight": qweight, "qzeros": qzeros, "scales": w.scales.t(), "g_idx": w.groups.int()}


def awq(w):
    config = {"quant_method": "awq", "bits": 4, "group_size": w.group_size, "zero_point": not w.symmetric}
    qweight, qzeros = (pack_rows(interleaved, codes.t(), 4) for codes in (w.codes, w.zeros))
    return config | {"version": "gemm"}, {"qweight": qweight, "qzeros": qzeros, "scales": w.scales.t()}


def compressed_tensors(w, packing=stream):
    weights = {"num_bits": w.bits, "type": "int", "symmetric": w.symmetric, "strategy": "channel"}
    if w.group_size != -1:
        weights |= {"strategy": "group", "group_size": w.group_size}
    tensors = {"weight_packed": pack_rows(packing, w.codes, w.bits), "weight_scale": w.scales}
    tensors["weight_shape"] = torch.tensor(w.codes.shape)
    if not w.symmetric:
        tensors["weight_zero_point"] = pack_rows(packing, w.zeros.t(), w.bits).t()
    if w.shuffled:
        weights["actorder"], tensors["weight_g_idx"] = "group", w.groups.int()
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}, tensors


def autoround(w, packing="auto_round"):
    config = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    config |= {"bits": w.bits, "group_size": w.group_size, "sym": w.symmetric}
    if packing.endswith("awq"):
        return config, awq(w)[1]
    zeros = (w.zeros - int(packing.endswith(("gptq", "auto")))) % 2**w.bits
    qweight, qzeros = pack_rows(stream, w.codes, w.bits).t(), pack_rows(stream, zeros.t(), w.bits)
    return config, {"qweight": qweight, "qzeros": qzeros, "scales": w.scales.t()}


# ---- Schemes with rows of codes. Each takes N, K and a seed, and gives a config, tensors and the float64 weight. ----


def random_rows(n, k, seed, kind, tile, scale_dtype=torch.float32):
    """Stored codes, a scale for each `tile` of [rows, columns] (None: all), and their product."""
    generator = torch.Generator().manual_seed(seed)
    if kind.startswith("int"):
        half = 2 ** (int(kind[3]) - 1)
        values = torch.randint(-half, half, (n, k), generator=generator)
        stored = values.to(torch.int8)
    else:
        table, bits = torch.tensor(minifloat_values(kind)), int(kind[5])
        codes = torch.randint(len(table), (n, k), generator=generator)
        codes[table[codes].isnan()] = 1
        values, stored = table[codes], pack_rows(stream, codes, bits).view(torch.uint8)[:, : k * bits // 8]
        if bits == 8:
            stored = stored.view(torch.float8_e5m2 if kind == "float8e5m2" else torch.float8_e4m3fn)

    row, column = (torch.arange(size) // (step or size) for size, step in zip((n, k), tile, strict=True))
    scale = torch.rand(int(row[-1]) + 1, int(column[-1]) + 1, generator=generator) * 3 + 1
    if scale_dtype != torch.float8_e4m3fn:
        scale /= 16 * values.abs().max()
    if scale_dtype in (torch.uint8, torch.float8_e8m0fnu):
        exponent = scale.log2().floor()
        scale, factor = (exponent + 127).to(torch.uint8).view(scale_dtype), exponent.double().exp2()
    else:
        scale = scale.bfloat16().to(scale_dtype)  # a precision that packing keeps in both 16-bit types
        factor = scale.float().double()
    return stored, scale, values * factor[row][:, column]


def compressed_rows(n, k, seed, layout, kind, strategy, tile, scale_dtype=torch.bfloat16, symmetric=True):
    codes, scale, values = random_rows(n, k, seed, kind, tile, scale_dtype)
    weights = {"type": "int" if "int" in kind else "float", "num_bits": int(re.search(r"\d", kind)[0])}
    weights |= {"strategy": strategy, "symmetric": symmetric}
    weights |= {"block_structure": tile} if strategy == "block" else {"group_size": tile[1]}
    tensors = {"weight_packed" if "pack" in layout else "weight": codes, "weight_scale": scale}
    if strategy == "tensor_group":
        tensors["weight_global_scale"], values = torch.tensor([96.0]), values / 96
    if not symmetric:
        tensors["weight_zero_point"] = zeros = codes[:, :: tile[1]].flip(0)
        values = values - (zeros * scale.double()).repeat_interleave(tile[1], 1)[:, :k]
    inputs = {"num_bits": 4 if kind == E2M1 else 8, "type": weights["type"], "dynamic": True, "strategy": "token"}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return (
        {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}},
        tensors,
        values,
    )


def fp8(n, k, seed, block, scale_dtype=torch.float32):
    codes, scale, values = random_rows(n, k, seed, "float8e4m3", block or (None, None), scale_dtype)
    scales = {"weight_scale_inv": scale} if block else {"weight_scale": scale.squeeze()}
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return config, {"weight": codes, **scales}, values


def modelopt(n, k, seed, algorithm, kind, tile, scale_dtype=torch.float32):
    codes, scale, values = random_rows(n, k, seed, kind, tile, scale_dtype)
    tensors = {"weight": codes, "weight_scale": scale if tile[1] else scale.squeeze()}
    if "NVFP4" in algorithm:
        tensors["weight_scale_2"], values = torch.tensor(3 / 256), values * 3 / 256
    if algorithm == "FP8":
        tensors["input_scale"] = torch.tensor((1 + seed % 5) / 64)
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_*"]}, tensors, values


def quark(n, k, seed, dtype, kind, scheme, tile, scale_dtype=torch.float32, symmetric=True):
    codes, scale, values = random_rows(n, k, seed, kind, tile, scale_dtype)
    weight = {"dtype": dtype, "qscheme": scheme, "symmetric": symmetric}
    weight |= {"block_size": tile} if scheme == "per_block" else {"group_size": tile[1]}
    tensors = {"weight": codes, "weight_scale": scale if tile[1] else scale.squeeze()}
    if not symmetric:
        tensors["weight_zero_point"], values = codes[:, 0].int(), values - values[:, :1]
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}, tensors, values


def bitnet(n, k, seed, linear_class):
    values = torch.randint(-1, 2, (n, k), generator=torch.Generator().manual_seed(seed))
    packed = sum((values[i * n // 4 : (i + 1) * n // 4] + 1) * 4**i for i in range(4))
    scale = 24 if linear_class == "bitlinear" else 3 / 64
    tensors = {"weight": packed.to(torch.uint8), "weight_scale": torch.tensor([scale], dtype=torch.bfloat16)}
    values = values.double() / scale if linear_class == "bitlinear" else values.double() * scale
    return {"quant_method": "bitnet", "linear_class": linear_class}, tensors, values


def gpt_oss_projection(count, n, k, seed):
    """Blocks, scales and the float64 weight [count, n, k]."""
    codes, scale, values = random_rows(count * n, k, seed, E2M1, (1, 32), E8M0)
    return codes.reshape(count, n, -1, 16), scale.view(count, n, -1), values.view(count, n, k)


def packed_words(n, k, seed, family, shuffled=False):
    weight = random_weight(n=n, k=k, shuffled=shuffled, seed=seed)
    weight.scales = weight.scales.bfloat16().half()
    return *family(weight), weight.values()


E2M1, E4M3, E8M0 = "float4e2m1", "float8e4m3", torch.uint8
TENSOR, CHANNEL = (None, None), (1, None)
SCHEMES = {
    "gptq": (packed_words, gptq, True),
    "awq": (packed_words, awq),
    "autoround": (packed_words, autoround),
    "ct-packed": (packed_words, compressed_tensors, True),
    "ct-int8": (compressed_rows, "int-quantized", "int8", "channel", CHANNEL),
    "ct-int4-zp": (compressed_rows, "int-quantized", "int4", "group", (1, 32), torch.float32, False),
    "ct-naive-int3": (compressed_rows, "naive-quantized", "int3", "group", (1, 64)),
    "ct-naive-fp8": (compressed_rows, "naive-quantized", E4M3, "tensor", TENSOR),
    "ct-fp8-channel": (compressed_rows, "float-quantized", E4M3, "channel", CHANNEL, torch.float32),
    "ct-fp8-block": (compressed_rows, "float-quantized", E4M3, "block", (16, 64)),
    "ct-nvfp4": (compressed_rows, "nvfp4-pack-quantized", E2M1, "tensor_group", (1, 16), torch.float8_e4m3fn),
    "ct-mxfp4": (compressed_rows, "mxfp4-pack-quantized", E2M1, "group", (1, 32), E8M0),
    "ct-mxfp6": (compressed_rows, "mxfp6-pack-quantized", "float6e2m3", "group", (1, 32), E8M0),
    "ct-mxfp8": (compressed_rows, "mxfp8-quantized", E4M3, "group", (1, 32), torch.float8_e8m0fnu),
    "fp8-tensor": (fp8, None),
    "fp8-block": (fp8, (32, 64)),
    "fp8-ue8m0": (fp8, (16, 32), torch.float8_e8m0fnu),
    "modelopt-fp8": (modelopt, "FP8", E4M3, TENSOR),
    "modelopt-fp8-channel": (modelopt, "FP8_PER_CHANNEL_PER_TOKEN", E4M3, CHANNEL),
    "modelopt-mxfp8": (modelopt, "MXFP8", E4M3, (1, 32), E8M0),
    "modelopt-nvfp4": (modelopt, "NVFP4", E2M1, (1, 16), torch.float8_e4m3fn),
    "modelopt-w4a16": (modelopt, "W4A16_NVFP4", E2M1, (1, 16), torch.float8_e4m3fn),
    "quark-fp8": (quark, "fp8_e4m3", E4M3, "per_tensor", TENSOR),
    "quark-e5m2": (quark, "fp8_e5m2", "float8e5m2", "per_channel", CHANNEL),
    "quark-fp8-block": (quark, "fp8_e4m3", E4M3, "per_block", (32, 32)),
    "quark-int8-zp": (quark, "int8", "int8", "per_channel", CHANNEL, torch.float32, False),
    "quark-mxfp4": (quark, "fp4", E2M1, "per_group", (1, 32), E8M0),
    "bitnet": (bitnet, "bitlinear"),
    "bitnet-auto": (bitnet, "autobitlinear"),
}


def scheme(name, n=40, k=96, seed=0):
    """By default the last block is partial in both directions."""
    write, *arguments = SCHEMES[name]
    return write(n, k, seed, *arguments)


def named(module, tensors):
    return {f"{module}.{leaf}": tensor for leaf, tensor in tensors.items()}


def write_json(path, content):
    path.write_text(json.dumps(content))


def write_tensors(path, tensors):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)


def write_layer(folder, config, tensors):
    write_json(folder / "config.json", {"dtype": "float16", "quantization_config": config})
    write_tensors(folder / "model.safetensors", named(MODULE, tensors))
    return folder
