"""vLLM's own layers, built, loaded and run as its model loader would, on a platform that says it is a Hopper GPU.

Ranks run one after another in this process, and the tests do the collectives' sums.
"""

import json
import os
import sys
from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # before Triton is hidden from vLLM

import humming_guard

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
os.environ.update(VLLM_LOGGING_LEVEL="ERROR", VLLM_PLUGINS="", VLLM_NO_USAGE_STATS="1")
sys.modules.update({name: mock.MagicMock() for name in ("xgrammar", "llguidance")})  # for structured output

import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class Hopper(Platform):
    _enum = PlatformEnum.UNSPECIFIED  # until the imports are done, which would look for compiled modules
    device_name = device_type = DEVICE.type
    dispatch_key = DEVICE.type.upper()
    capability = DeviceCapability(9, 0)

    @classmethod
    def get_device_capability(cls, device_id=0):
        return cls.capability

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132

    @classmethod
    def import_kernels(cls):
        pass


vllm.platforms.current_platform = Hopper()
humming_guard.register_with_vllm()  # as in an engine, before any layer is imported
with mock.patch("importlib.util.find_spec", return_value=None):  # no Triton kernel runs here
    import vllm.triton_utils

import vllm.utils.humming
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.config.quantization import resolve_quantization_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor import custom_op
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.v1.worker.workspace import init_workspace_manager

from tests.adapters.in_vllm import helper_operators

get_quantization_config("humming")  # imports every method
CONFIG = VllmConfig()
Hopper._enum = PlatformEnum.CUDA
fused_humming_moe.moe_fused_mul_sum = helper_operators.mul_sum
if DEVICE.type == "cpu":
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.empty_cache = lambda: None
init_workspace_manager(DEVICE)

FUSED_MODULES = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def quantization(config, flag=None):
    """vLLM's config object for a checkpoint's `quantization_config` and `--quantization flag`."""
    config = deepcopy(config or {})
    if not config and flag != "humming":
        method = get_quantization_config(flag)
        online = issubclass(method, OnlineQuantizationConfig) and resolve_quantization_config(flag, None)
        return method(args=online) if online else method()
    name = flag or config["quant_method"]
    for override in () if flag else ("auto_gptq", "auto_awq", "inc", "modelopt", "modelopt_fp4", "modelopt_mxfp8"):
        name = get_quantization_config(override).override_quantization_method(config, None) or name
    result = get_quantization_config(name).from_config(config)
    result.packed_modules_mapping = FUSED_MODULES
    return result


@contextmanager
def engine(dtype, rank=0, ranks=1, backend="humming", expert_parallel=False, flag=None):
    """`backend` is the value of both --linear-backend and --moe-backend."""
    alone = SimpleNamespace(rank_in_group=0, world_size=1)
    group = SimpleNamespace(rank_in_group=rank, world_size=ranks, device=DEVICE)
    CONFIG.kernel_config.linear_backend = CONFIG.kernel_config.moe_backend = backend
    CONFIG.parallel_config.enable_expert_parallel = expert_parallel
    CONFIG.compilation_config.static_forward_context.clear()
    text = SimpleNamespace(model_type="llama")
    model = mock.Mock(dtype=dtype, quantization=flag, hf_config=text, hf_text_config=text)
    default = torch.get_default_dtype()
    with (
        mock.patch.multiple(parallel_state, _TP=group, _EP=group, _DP=alone, _PCP=alone),
        set_current_vllm_config(CONFIG),
        mock.patch.object(CONFIG, "model_config", model),
        torch.device(DEVICE),
    ):
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(default)


def finish(*layers):
    model = torch.nn.ModuleList(layers)
    process_weights_after_loading(model, CONFIG.model_config, DEVICE)
    return model


def create_dense(config, prefix, sizes, k, dtype, bias=False, kind="column", flag=None):
    """`sizes` has the rows of each fused module."""
    keys = dict(bias=bias, quant_config=quantization(config, flag), prefix=prefix)
    keys |= dict(params_dtype=dtype, return_bias=False)
    if kind == "row":
        layer = linear.RowParallelLinear(k, *sizes, **keys)
        layer.reduce_results = False
        return layer
    if kind == "replicated":
        return linear.ReplicatedLinear(k, *sizes, **keys)
    if len(sizes) == 1:
        return linear.ColumnParallelLinear(k, *sizes, **keys)
    if len(sizes) == 2:
        return linear.MergedColumnParallelLinear(k, list(sizes), **keys)
    return linear.QKVParallelLinear(k, 32, sizes[0] // 32, sizes[1] // 32, **keys)


def load_dense(layer, modules):
    """`modules` has the stored tensors of each fused module."""
    for shard, stored in zip([[None], [0, 1], "qkv"][len(modules) - 1], modules, strict=True):
        for name, tensor in stored.items():
            if name not in ("g_idx", "k_scale", "v_scale"):  # vLLM's models drop the first, and rename the others
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor, *[shard][: shard is not None])


def dense_layer(config, prefix, modules, sizes, k, dtype, kind="column", flag=None, **options):
    with engine(dtype, flag=flag, **options):
        layer = create_dense(config, prefix, sizes, k, dtype, "bias" in modules[0], kind, flag)
        load_dense(layer, modules)
        return finish(layer)[0]


def create_moe(config, prefix, count, hidden, intermediate, dtype, flag=None, layer=None, fused=True):
    """`layer` has further arguments of vLLM's layer. If it is not `fused`, the plugin's classes are hidden."""
    keys = dict(params_dtype=dtype, quant_config=quantization(config, flag), prefix=prefix, **layer or {})
    with mock.patch.dict(custom_op.op_registry_oot, clear=not fused):
        return FusedMoEFactory(count, 2, hidden, intermediate, **keys).routed_experts


def load_moe(experts, stored):
    """`stored` has tensors by their names under the prefix, or is a function that loads them."""
    if callable(stored):
        stored(experts)
    else:
        list(experts.load_weights((name, tensor) for name, tensor in stored.items() if "g_idx" not in name))


def moe_layer(
    config, prefix, stored, count, hidden, intermediate, dtype, flag=None, layer=None, fused=False, **options
):
    with engine(dtype, flag=flag, **options):
        experts = create_moe(config, prefix, count, hidden, intermediate, dtype, flag, layer, fused)
        load_moe(experts, stored)
        return finish(experts)[0]


def run_moe(experts, x, topk_weights, topk_ids):
    with set_forward_context(None, CONFIG), torch.inference_mode():
        return experts.forward_modular(x, topk_weights, topk_ids)


def prepared(layer):
    """What Humming gave vLLM for a dense layer, wherever the layer's method keeps it."""
    owners = [layer.quant_method, getattr(layer, "scheme", None)]
    owners += [value for owner in owners if owner for value in vars(owner).values()]
    owners += [value for owner in owners if hasattr(owner, "__dict__") for value in vars(owner).values()]
    return next(owner.layer_config for owner in owners if hasattr(owner, "layer_config") and hasattr(owner, "locks"))


def variable(name, value):
    return mock.patch.dict(os.environ, {name: value if isinstance(value, str) else json.dumps(value)})
