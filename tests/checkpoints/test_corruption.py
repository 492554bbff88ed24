"""One thing spoiled in a config, a checkpoint or a call: the result is correct, or the error is clear."""

import copy
import json
import math
import random
import re
from dataclasses import fields
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from humming import Linear, QuantConfig
from humming.experts import repack_experts
from humming.moe import moe_gemm
from humming.schema import CheckpointError
from tests.support import writers
from tests.support.moe_reference import (
    assert_estimate,
    expected_moe,
    gemm_problem,
    gemm_routing,
    random_moe,
    random_routing,
    random_weights,
)
from tests.support.reference import (
    INPUT_DTYPES,
    assert_layer,
    assert_output,
    assert_weight,
    choose_config,
    needs_bfloat16,
    random_layer,
    random_tensors,
)

JUNK = [-1, -(2**63), 2**31, 10**30, 0.5, math.nan, math.inf, "", "junk", "\0", "4", [], [[]], [-1, "a"], {"a": None}]


def outcome(run, check, names, errors=(ValueError, TypeError)):
    """Whether `run` was accepted. Its error must be one of ours, which has one of the `names`."""
    try:
        result = run()
    except errors as error:
        assert re.search(names, str(error)), f"the error does not mention {names}"
        return False
    check(result)
    return True


# ---- Configs ----


def check_config(config):
    k = max(64, config.hadamard_block_size or 0)
    dtype = torch.bfloat16 if needs_bfloat16(config.weight) else torch.float16
    assert QuantConfig.parse(str(config)) == config
    layer, weight = random_layer(config, 5, k, dtype, "cpu")
    assert_layer(layer, torch.randn(2, k).to(dtype), weight)


@pytest.mark.parametrize("key", [field.name for field in fields(QuantConfig)])
def test_any_value_for_a_key_of_a_config(key):
    rng, accepted = random.Random(key), set()
    for value in [*JUNK, None, True, False, 0, 1, 32, 48, "tensor", "static", "int8", "bfloat16", torch.int8] * 2:
        keys = vars(choose_config(rng.choice, [None, *INPUT_DTYPES])) | {key: value}
        # A key may also contradict another, of its own half of the config.
        names = key if value in JUNK else "activation" if "activation" in key else "weight|size|scale|zero_point"
        accepted.add(outcome(partial(QuantConfig, **keys), check_config, names))
    assert accepted == {True, False}


def test_any_slip_in_a_name():
    rng, accepted = random.Random(0), set()
    for _ in range(400):
        name = str(choose_config(rng.choice, [None, *INPUT_DTYPES], [None, 32]))
        at = rng.randrange(len(name))
        name = name[:at] + rng.choice(["", "", *"-:x019 é", name[at] * 2]) + name[at + 1 :]
        accepted.add(outcome(partial(QuantConfig.parse, name), check_config, "not a type|format|not supported"))
    assert accepted == {True, False}


# ---- Tensors ----


def spoiled(tensor):
    """Each has the same values in another form, or is not what was asked for."""
    same_bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    variants = {
        "strided": same_bits.repeat_interleave(2, -1)[..., ::2].view(tensor.dtype),
        "column-major": same_bits.transpose(0, -1).contiguous().transpose(0, -1).view(tensor.dtype),
        "unaligned": torch.cat([same_bits.flatten()[:1], same_bits.flatten()])[1:].view_as(tensor).view(tensor.dtype),
        "empty": tensor[..., :0],
        "wider": torch.cat([same_bits] * 3, -1).view(tensor.dtype),
        "more dimensions": tensor[..., None, None].expand(*tensor.shape, 2, 2),
        "complex": tensor.to(torch.complex64),
        "bool": tensor.float().bool(),
        "64 bits": tensor.double() if tensor.is_floating_point() else tensor.long(),
        "sparse": tensor.float().to_sparse(),
        "on the CPU": tensor.cpu(),
    }
    if tensor.shape[-1] > 2:
        variants["narrower"] = tensor[..., 1:]
    return variants


@pytest.mark.parametrize("name", ["int3-g32-zp", "nvfp4", "int4-g32-fzp-scale2:channel-aint8-astatic-azp"])
def test_any_spoiled_standard_tensor(device, name):
    tensors, weight = random_tensors(name, 40, 96, torch.float16, device)
    tensors["bias"], x = torch.randn(40, device=device).half(), torch.randn(3, 96, device=device).half()
    clean, accepted = Linear.from_quantized(tensors, name, 96, torch.float16), set()
    for key, tensor in tensors.items():
        for value in [*spoiled(tensor).values(), tensor.float().tolist(), "junk"]:
            pack = partial(Linear.from_quantized, tensors | {key: value}, name, 96, torch.float16, device)
            accepted.add(outcome(pack, lambda layer: assert_output(layer(x), clean, x, weight), key))
    assert accepted == {True, False}


# ---- Checkpoints ----


def leaves(tree, path=()):
    children = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from leaves(child, (*path, key))


def with_leaf(tree, path, value):
    branch = tree = copy.deepcopy(tree)
    for key in path[:-1]:
        branch = branch[key]
    branch[path[-1]] = value
    return tree


def reads(folder, values, story):
    try:
        return outcome(
            lambda: Linear.from_checkpoint(folder, writers.MODULE, activation=None),
            lambda layer: assert_weight(layer.dequantize(), values),
            rf"config\.json|model\.safetensors|{re.escape(writers.MODULE)}",
            (CheckpointError, ValueError),
        )
    except Exception as error:
        raise AssertionError(f"{story}: {error!r}") from error


@pytest.mark.parametrize("name", writers.SCHEMES)
def test_any_junk_in_a_checkpoints_config(tmp_path, name):
    config, tensors, values = writers.scheme(name, k=128)
    rng, content = (
        random.Random(name),
        json.loads((writers.write_layer(tmp_path, config, tensors) / "config.json").read_text()),
    )
    accepted = {reads(tmp_path, values, "clean")}
    for path in leaves(content):
        for value in rng.sample(JUNK, 3):
            writers.write_json(tmp_path / "config.json", with_leaf(content, path, value))
            accepted.add(reads(tmp_path, values, f"{path} = {value!r}"))
    assert accepted == {True, False}


@pytest.mark.parametrize("name", writers.SCHEMES)
def test_any_wrong_byte_in_a_checkpoints_header(tmp_path, name):
    """The tensors' own bytes have no checksum: any value there is a weight."""
    config, tensors, values = writers.scheme(name, k=128)
    file = writers.write_layer(tmp_path, config, tensors) / "model.safetensors"
    rng, clean, accepted = random.Random(name), file.read_bytes(), {reads(tmp_path, values, "clean")}
    for _ in range(25):
        at, byte = rng.randrange(8 + int.from_bytes(clean[:8], "little")), rng.choice(b'\0\xff 0189-"],FIU')
        file.unlink()  # tensors of the last round may still map it
        file.write_bytes(clean[:at] + bytes([byte]) + clean[at + 1 :])
        accepted.add(reads(tmp_path, values, f"byte {at} = {byte}"))
    assert accepted == {True, False}


# ---- Operators ----


def operator_call(function):
    """The operator that `function` ends in, and its arguments by name."""
    calls = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments, keywords=None):
            if operator.namespace == "humming":
                schema = operator._schema.arguments
                defaults = {each.name: each.default_value for each in schema}
                calls.append((operator, defaults | dict(zip(defaults, arguments, strict=False)) | (keywords or {})))
            return operator(*arguments, **keywords or {})

    with Spy():
        function()
    return calls[-1]


def dense_call(name, device):
    layer, weight = random_layer(name, 72, 160, torch.float16, device, bias=True, g_idx=torch.randperm(160) // 32)
    x = torch.randn(5, 160, device=device).half()
    return lambda: layer(x, x.new_empty(5, 72)), lambda out: assert_output(out, layer, x, weight)


def expert_call(name, device):
    weights = random_weights(name, 3, 72, 160, torch.float16, device, bias=True, act_order=True)
    config, packed = repack_experts(weights.tensors, name, 160, torch.float16)
    keywords, owners = gemm_routing("contiguous", [5, 0, 20], device)
    keywords["route_weights"] = torch.randn(len(owners), device=device)
    x, _, expected = gemm_problem(weights, owners, 1, keywords["route_weights"])
    out = x.new_empty(len(x), 72)
    return lambda: moe_gemm(config, x, out, **packed, **keywords), lambda out: assert_estimate(
        out[owners >= 0], expected
    )


def fused_call(name, device):
    layer = random_moe(name, 3, 96, 64, torch.float16, device, bias=True, act_order=True)
    inputs = layer.inputs(5), *random_routing(5, 3, 3, device)
    expected = expected_moe(layer, *inputs)
    return lambda: layer.module(*inputs, out=torch.empty_like(inputs[0])), lambda out: assert_estimate(out, expected)


CALLS = pytest.mark.parametrize("make", [dense_call, expert_call, fused_call])
FORMATS = pytest.mark.parametrize("name", ["int4-g32-zp", "int4-g32-aint8-astatic-azp"])


@CALLS
@FORMATS
def test_any_spoiled_argument_of_an_operator(device, name, make):
    function, check = make(name, device)
    (operator, arguments), accepted = operator_call(function), set()
    for key, clean in arguments.items():
        if isinstance(clean, torch.Tensor):
            variants = spoiled(clean) | {"without storage": clean.clone()}
            variants["without storage"].untyped_storage().resize_(0)
            del variants["sparse"]  # torch refuses those itself
        elif type(clean) is int:
            variants = {value: value for value in (-1, -(2**63), 2**31 + 2**62, 2**63 - 1)}
        else:
            wrong = arguments["x"][1:] if key == "residual" else arguments["x"]  # All of x would be a residual.
            variants = {"a tensor": wrong} if clean is None else {}
        for what, value in variants.items():
            changed = arguments | {"out": torch.full_like(arguments["out"], math.nan), key: value}
            # The argument that disagrees may be another one.
            names = rf"\b({'|'.join(arguments)}|format|top_k)\b.* (must|needs) .*got|one of three routings"
            try:
                accepted.add(outcome(partial(operator, **changed), lambda _, out=changed["out"]: check(out), names))
            except Exception as error:
                raise AssertionError(f"{key}, {what}: {error!r}") from error
    assert accepted == {True, False}


@CALLS
@FORMATS
def test_garbage_in_packed_tensors_and_formats_stays_in_bounds(device, name, make):
    """Neither can be checked against anything, so the numbers are arbitrary. Column orders are garbage too."""
    function, check = make(name, device)
    operator, arguments = operator_call(function)
    changes = [{key: value ^ 1 << bit} for key, value in arguments.items() if "format" in key for bit in range(63)]
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.dtype == torch.int32:
            changes += [{key: torch.randint_like(value, -most, most)} for most in (200, 2**31)]
    rows, columns = arguments["out"].shape
    for change in changes:
        band = torch.full((rows + 2, columns + 16), 77.0, dtype=torch.float16, device=device)
        out = band[1:-1, 8:-8]
        outcome(
            partial(operator, **arguments | change | {"out": out}),
            lambda _, out=out: out.fill_(77),
            "must|need|expected",
        )
        assert (band == 77).all(), list(change)
    operator(**arguments)
    check(arguments["out"])
