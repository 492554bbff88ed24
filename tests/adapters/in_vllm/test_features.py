"""What vLLM does to weights besides loading them once: reloading, offloading, moving experts, and MLA's use of them."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.adapters.in_vllm import engine
from tests.adapters.in_vllm import test_dense as dense
from tests.adapters.in_vllm import test_experts as experts
from tests.adapters.in_vllm.engine import CONFIG, DEVICE, finish, variable
from tests.adapters.in_vllm.sources import BF16, module, with_inputs
from tests.support.reference import assert_within

# isort: split
from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype, split_kv_b_proj
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.model_loader.reload import direct, layerwise
from vllm.model_executor.offloader import base as offloading
from vllm.model_executor.offloader import prefetch, uva

FP8 = {"dtype": "float8e4m3"}


@cache
def write(name, n, k, seed, version):
    """`module`, as if vLLM had not changed torch's defaults. Each version has other values in all its tensors."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    with torch.device("cpu"):
        config, tensors, weight = module(name, n, k, seed + 6 * version)
        if name == "ct-nvfp4":
            config = with_inputs(
                config, num_bits=4, type="float", strategy="tensor_group", group_size=16, dynamic="local"
            )
            tensors |= {
                "input_global_scale": torch.full((1,), 512.0 + 100 * version),
                "weight_global_scale": tensors["weight_global_scale"] / 2**version,
            }
        if name == "modelopt-nvfp4":
            tensors |= {
                "input_scale": torch.tensor(0.002 + version / 999),
                "weight_scale_2": tensors["weight_scale_2"] * 2**version,
            }
    torch.set_default_dtype(dtype)
    return config, tensors, weight * 2**version if "nvfp4" in name else weight


@dataclass
class Dense:
    """A kind of layer, which loads other weights for each seed. K makes a scale per row small in vLLM's eyes."""

    name: str
    flag: str | None = None
    n, k = 64, 2048

    def source(self, seed):
        return write(self.name, self.n, self.k, 0, version=seed)

    def create(self):
        config = self.source(0)[0]
        return engine.create_dense(config, dense.PREFIX, [self.n], self.k, BF16, flag=self.flag)

    def load(self, layer, seed):
        engine.load_dense(layer, [self.source(seed)[1]])

    def inputs(self, layer):
        return [torch.randn(3, self.k, device=DEVICE).to(BF16)]

    def run(self, layer, *inputs):
        return layer(*inputs)

    def check(self, layer, seed, inputs):
        return dense.check(layer, self.source(seed)[2], *inputs)

    def format_codes(self, layer):
        return engine.prepared(layer).format_code

    def __str__(self):
        return f"{type(self).__name__}-{self.name}-{self.flag}"


@dataclass
class Experts(Dense):
    fused: bool = True
    hidden: int = 128

    def source(self, seed):
        return experts.checkpoint(self.name, 2, self.hidden, 128, write=partial(write, version=seed))

    def create(self):
        CONFIG.compilation_config.static_forward_context.clear()
        config = self.source(0).config
        return engine.create_moe(config, experts.PREFIX, 2, self.hidden, 128, BF16, self.flag, fused=self.fused)

    def load(self, layer, seed):
        engine.load_moe(layer, self.source(seed).stored)

    def inputs(self, layer):
        return experts.batch(layer, 3)

    def run(self, layer, *inputs):
        return engine.run_moe(layer, *inputs)

    def check(self, layer, seed, inputs):
        source = self.source(seed)
        experts.assert_weights(layer, source.gate, source.up, source.down)
        return experts.check(layer, inputs=inputs)[0]

    def format_codes(self, layer):
        return [config.format_code for config in layer.humming_configs.values()]

    def __str__(self):
        return super().__str__() + "-unfused" * (not self.fused)


INTEGERS = ("gptq:4,32,sym", "awq:4,32,asym", "compressed_tensors:3,32,asym", "ct-int8")
FLOATS = ("fp8-128", "ct-fp8-channel", "ct-nvfp4", "modelopt-nvfp4", "modelopt-mxfp8")
RELOADED = [
    *(Dense(name) for name in (*INTEGERS, *FLOATS, "gptq:8,-1,sym", "fp8-tensor", "ct-mxfp4")),
    *(Experts(name) for name in (*INTEGERS, *FLOATS)),
    Experts("gptq:8,-1,sym", hidden=640),
    *(Experts(name, fused=False) for name in ("awq:4,32,asym", "ct-nvfp4")),
]
OFFLOADED = [
    *(Dense(name) for name in ("gptq:4,32,sym", "awq:4,32,asym", "fp8-128", "ct-int8", "ct-nvfp4")),
    *(Experts(name) for name in ("awq:4,32,asym", "fp8-128", "modelopt-nvfp4")),
    Dense("awq:4,32,asym", "humming"),
    Experts("gptq:4,32,sym", "humming", fused=False),
]


def packed_addresses(layer):
    names = [prefix + name for prefix in ("", "w13_", "w2_") for name in ("weight", "weight_scale_2")]
    return {
        name: (tensor.data_ptr(), tensor.shape) for name in names if (tensor := getattr(layer, name, None)) is not None
    }


def capture(kind, layer, inputs):
    """A function that replays the layer's call as it was captured, if there is a GPU for that."""
    if DEVICE.type == "cpu" or not (getattr(kind, "fused", True) or engine.helper_operators.HAS_ROUTING_KERNELS):
        return lambda: kind.run(layer, *inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kind.run(layer, *inputs)
    return lambda: graph.replay() or y


@pytest.mark.parametrize("kind", RELOADED, ids=str)
@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_reloading_keeps_what_a_graph_has_captured(kind, mode):
    with variable("VLLM_RELOAD_MODE", mode), engine.engine(BF16):
        layer = kind.create()
        layerwise.record_metadata_for_reloading(layer)
        kind.load(layer, 0)
        model = finish(layer)
    inputs = kind.inputs(layer)
    kind.check(layer, 0, inputs)
    replay, captured = capture(kind, layer, inputs), (packed_addresses(layer), kind.format_codes(layer))
    for seed in (1, 2) if mode == "direct" else (1,):
        with variable("VLLM_RELOAD_MODE", mode), engine.engine(BF16):
            (direct.begin_direct_reload if mode == "direct" else layerwise.initialize_layerwise_reload)(model)
            kind.load(layer, seed)
            if mode == "direct":
                direct.finish_direct_reload(model, CONFIG.model_config, DEVICE)
            else:
                layerwise.finalize_layerwise_reload(model, CONFIG.model_config)
        assert (packed_addresses(layer), kind.format_codes(layer)) == captured
        assert torch.equal(replay().clone(), kind.check(layer, seed, inputs))


@pytest.mark.parametrize("kind", [Dense("ct-nvfp4"), Dense("modelopt-nvfp4")], ids=str)
@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_reloading_with_4_bit_activations(kind, mode):
    with variable("VLLM_STRICT_QUANT_SCHEME", "1"):
        test_reloading_keeps_what_a_graph_has_captured(kind, mode)


# ---- Offloading ----


def storages(layer):
    return {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in layer.parameters()}


class OnGpu:
    """A parameter that says it is on a GPU, since vLLM offloads no other."""

    device = torch.device("cuda")

    def __init__(self, parameter):
        vars(self)["parameter"] = parameter

    def __getattr__(self, name):
        return getattr(self.parameter, name)

    def __setattr__(self, name, value):
        setattr(self.parameter, name, value)


def on_gpu(layer):
    return SimpleNamespace(
        parameters=lambda: map(OnGpu, layer.parameters()),
        named_parameters=lambda: [(name, OnGpu(parameter)) for name, parameter in layer.named_parameters()],
    )


@pytest.mark.parametrize("kind", OFFLOADED, ids=str)
def test_cpu_offloading_leaves_only_the_row_tables_on_the_gpu(kind):
    """A copy that the test remembers stands for a view of pinned memory, which needs vLLM's compiled library."""
    host = []

    def view(tensor):
        host.append(tensor.to(DEVICE, copy=True))
        return host[-1]

    context = loading.device_loading_context
    with (
        engine.engine(BF16, flag=kind.flag),
        mock.patch.multiple(uva, get_accelerator_view_from_cpu_tensor=view, is_uva_available=lambda: True),
        mock.patch.object(uva, "should_pin_memory", lambda: False),
        mock.patch.multiple(
            loading,
            get_accelerator_view_from_cpu_tensor=view,
            is_pin_memory_available=lambda: False,
            device_loading_context=lambda layer, device: context(on_gpu(layer), OnGpu.device),
        ),
    ):
        layer = kind.create()
        uva.UVAOffloader(2**30).wrap_modules([on_gpu(layer)])
        kind.load(layer, 0)
        finish(layer)
    offloaded = {tensor.data_ptr() for tensor in host}
    resident = sum(size for address, size in storages(layer).items() if address not in offloaded)
    tables = sum(getattr(layer, name).nbytes for name in packed_addresses(layer) if name.endswith("_2"))
    assert resident <= tables + 8  # vLLM derives two scalars for NVFP4
    kind.check(layer, 0, kind.inputs(layer))


@pytest.fixture
def prefetching():
    """Without a GPU there are no streams, and every tensor that a GPU could pin counts as pinned."""

    def empty_strided(*arguments, pin_memory=False, **keywords):
        return torch.empty_strided(*arguments, **keywords)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(prefetch, "should_pin_memory", lambda: True))
        if DEVICE.type == "cpu":
            cuda = mock.MagicMock(is_current_stream_capturing=lambda: False)
            without_gpu = mock.Mock(cuda=cuda, empty_strided=empty_strided, ops=torch.ops)
            stack.enter_context(mock.patch.object(prefetch, "torch", without_gpu))
            stack.enter_context(mock.patch.object(torch.Tensor, "is_pinned", lambda tensor: tensor.numel() > 0))
        offloading.set_offloader(prefetch.PrefetchOffloader(group_size=3, num_in_group=2, prefetch_step=1))
        stack.callback(offloading.set_offloader, None)
        yield offloading.get_offloader()


class Block(torch.nn.Module):
    """Checks its layer at the moment when vLLM has fetched that layer's weights."""

    def __init__(self, kind, seed):
        super().__init__()
        self.kind, self.seed, self.layer = kind, seed, kind.create()

    def forward(self, *inputs):
        return self.kind.check(self.layer, self.seed, inputs)


@pytest.mark.parametrize("kind", OFFLOADED, ids=str)
def test_prefetched_layers_share_a_buffer(kind, prefetching):
    with engine.engine(BF16, flag=kind.flag):
        blocks = prefetching.wrap_modules(Block(kind, seed) for seed in range(3))
        for block in blocks:
            kind.load(block.layer, block.seed)
        finish(*blocks)
    prefetching.post_init()
    resident, first, second = (block.layer for block in blocks)
    for name, place in packed_addresses(first).items():
        assert name.endswith("_2") or place == packed_addresses(second)[name] != packed_addresses(resident)[name]
    for block in blocks + blocks[:2]:
        block(*kind.inputs(block.layer))


@pytest.mark.parametrize("kind", [Dense("awq:4,32,asym"), Dense("ct-nvfp4")], ids=str)
def test_a_layer_that_is_not_prefetched_frees_the_checkpoints_scales(kind, prefetching):
    with engine.engine(BF16):
        layer = kind.create()
        kind.load(layer, 0)
        finish(layer)
    assert sum(storages(layer).values()) <= 1.02 * layer.weight.nbytes


# ---- Packing does not depend on values ----


def mxfp4_experts(spread):
    """A group of the first expert has a scale that is `spread` powers of two lower than it was."""
    source = experts.checkpoint("quark-mxfp4", 2, 256, 256)
    source.config = {"quant_method": "mxfp4"}
    for name, weight in (("gate", source.gate), ("down", source.down)):
        source.stored[f"0.{name}_proj.weight_scale"].view(torch.uint8)[3, 1] -= spread
        weight[0, 3, 32:64] /= 2**spread
    return source


@pytest.mark.parametrize("fused", [False, True])
def test_load_balancing_moves_experts_between_layers(fused):
    """vLLM moves the rows of `get_expert_weights`, through buffers that are shaped like the first layer's."""
    sources = mxfp4_experts(0), mxfp4_experts(40)
    with variable("VLLM_HUMMING_INPUT_QUANT_CONFIG", FP8), pytest.warns(UserWarning, match="MXFP4 groups"):
        first, second = (experts.load(source, fused=fused) for source in sources)
    assert experts.runs(first) == "mxfp4-afp8"
    for target, moved in zip(first.get_expert_weights(), second.get_expert_weights(), strict=True):
        assert (target.shape, target.dtype) == (moved.shape, moved.dtype)
        target.data.copy_(moved.flip(0))

    def assert_nearly(actual, weight):
        assert_within(actual, weight, 2.0**-12 * weight.abs().amax(2, keepdim=True).expand_as(weight))

    experts.assert_weights(
        first, *(w.flip(0) for w in (sources[1].gate, sources[1].up, sources[1].down)), assert_nearly
    )
    experts.check(first)


# ---- MLA ----


@pytest.mark.parametrize("name", ["fp8-128", "fp8-tensor", "ct-fp8-channel", "modelopt-fp8", "gptq:4,32,sym"])
@pytest.mark.parametrize("capability", [(9, 0), (8, 0)])
def test_mla_gets_the_weights_of_kv_b_proj(name, capability):
    with mock.patch.object(engine.Hopper, "capability", engine.DeviceCapability(*capability)):
        layer, (weight,) = dense.build(name, (256,), 128)
    keys, values = split_kv_b_proj(layer, BF16, kv_lora_rank=128, num_heads=2, qk_nope_head_dim=96, v_head_dim=32)
    weight = weight.to(DEVICE)
    # A scale, a weight and the output are each rounded to bfloat16 at most once.
    assert_within(torch.cat([keys, values], 2).flatten(1).T, weight, 3.01 * 2.0**-8 * weight.abs())
    assert _get_kv_b_proj_input_dtype(layer, use_fp8_prefill=False) == BF16
