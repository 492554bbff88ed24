"""Writes checkpoints as the quantizers do, with Python integers and none of Humming's own packing code."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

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
