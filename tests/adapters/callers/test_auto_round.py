"""auto-round's own packers write a layer, and its own module runs it on Humming."""

from types import SimpleNamespace

import pytest
import torch

from humming.layer import HummingLayer
from humming.schema import CheckpointError
from humming.schema.autoround import AutoRoundWeightSchema
from tests.adapters.callers.released import released
from tests.support.reference import assert_output, assert_weight

MODULES = {
    "runner": "auto_round_extension.humming.qlinear_humming",
    "plain": "auto_round_extension.torch.qlinear_torch",
    "gptq": "auto_round_extension.torch.qlinear_torch_zp",
    "awq": "auto_round.export.export_to_awq.utils",
    "streams": "auto_round.utils.bit_packing",
}
N, K = 96, 160


@pytest.fixture(scope="module")
def auto_round():
    with released(["auto_round", "auto_round_extension"], MODULES.values()) as load:
        pytest.importorskip("transformers.pytorch_utils")
        load("auto_round.utils").get_packing_device = lambda device: "cpu"
        yield SimpleNamespace(**{name: load(path) for name, path in MODULES.items()})


class CpuAsGpu(str):
    type = "cuda"


class OnGpu(torch.Tensor):
    """auto-round refuses a layer whose codes are on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = CpuAsGpu("cpu")


def write(auto_round, packing, bits, group_size, symmetric, bias):
    """Returns the stored tensors and the weight. Scales have few bits, so that every 16-bit type holds them."""
    size = K if group_size == -1 else group_size
    groups = -(-K // size)
    scales = torch.randint(8, 16, (N, groups)) / 2 ** (bits + 4)
    zeros = 2 ** (bits - 1) if symmetric else torch.randint(0, 2**bits, (N, groups))
    offsets = zeros if symmetric else zeros.repeat_interleave(size, 1)[:, :K]
    source = torch.nn.Linear(K, N, bias=bias).requires_grad_(False)
    source.weight.data = (torch.randint(0, 2**bits, (N, K)) - offsets) * scales.repeat_interleave(size, 1)[:, :K]
    if packing == "awq":
        zeros = zeros if symmetric else zeros.T
        packed = auto_round.awq.WQLinear_GEMM.from_linear(source, bits, group_size, scales=scales.T, zeros=zeros)
    else:
        packed = getattr(auto_round, packing).QuantLinear(bits, group_size, K, N, bias)
        packed.device = "cpu"
        packed.pack(source, scales, zeros)
    names = ["qweight", "qzeros", "scales"] + ["bias"] * bias
    return {name: getattr(packed, name) for name in names}, source.weight.double()


@pytest.mark.parametrize(
    ("packing", "bits", "symmetric"),
    [
        *(("plain", bits, symmetric) for bits in range(2, 9) for symmetric in (True, False)),
        *(("gptq", bits, True) for bits in range(2, 9)),  # auto-round gives us no other
        *(("awq", bits, symmetric) for bits in range(4, 8) for symmetric in (True, False)),
    ],
)
def test_its_layers_run(auto_round, device, packing, bits, symmetric):
    kind = getattr(
        auto_round.runner, {"plain": "QuantLinear", "gptq": "QuantLinearGPTQ", "awq": "QuantLinearAWQ"}[packing]
    )
    for group_size, bias, dtype in ((32, True, torch.float16), (-1, False, torch.bfloat16)):
        stored, weight = write(auto_round, packing, bits, group_size, symmetric, bias)
        layer = kind(bits, group_size, K, N, bias, sym=symmetric, weight_dtype=dtype).to(device)
        layer.load_state_dict(stored)
        if device == "cpu":
            layer.qweight = layer.qweight.as_subclass(OnGpu)
        x = torch.randn(2, 5, K, device=device).to(dtype)
        y = layer(x)
        ours = layer.humming_layer.linear
        assert_weight(ours.dequantize(), weight.to(device))
        assert torch.equal(ours.bias.cpu(), stored["bias"]) if bias else ours.bias is None
        assert_output(y, ours, x, weight.to(device))
        assert not list(layer.humming_layer.buffers(recurse=False))


def test_bad_uses_are_refused():
    keys = dict(bits=4, group_size=32, sym=True, data_type="int", packing_format="auto_round", act_bits=16)
    layer = HummingLayer(shape_n=N, shape_k=K, weight_config=AutoRoundWeightSchema(**keys))
    tensors = {"qweight": torch.zeros(K // 8, 64, dtype=torch.int32), "scales": torch.ones(K // 32, 64)}
    with pytest.raises(RuntimeError, match="call load_from_tensors and transform first"):
        layer(torch.ones(1, K).half())
    with pytest.raises(CheckpointError, match="qweight is missing"):
        layer.transform()
    with pytest.raises(ValueError, match="has_bias is False, but the tensors are qweight, scales, bias"):
        layer.load_from_tensors(tensors | {"bias": torch.ones(N)})
    layer.load_from_tensors(tensors)
    with pytest.raises(CheckpointError, match=r"qweight has 64 rows; modules of \[96\]"):
        layer.transform()
    with pytest.raises(ValueError, match="AWQ with 3 bits"):
        AutoRoundWeightSchema(**keys | dict(bits=3, packing_format="auto_round:auto_awq"))
