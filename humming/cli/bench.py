"""`humming bench`: a format against torch's 16-bit matmul, on random weights."""

import argparse
import importlib.util
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from humming._functional import packing
from humming.checkpoint.base import blame, option
from humming.checkpoint.files import as_path, read_json
from humming.cli.text import align_columns, device_name
from humming.cli.timing import COLD_BYTES, cpu_us, graph_us
from humming.config import QuantConfig, check_shape
from humming.dtypes import activation_dtype
from humming.linear import Linear
from humming.model.architecture import find_model_class, find_model_type, limited_modules, normalize_config
from humming.model.build import choose_device, choose_dtype, require_transformers
from humming.model.layers import as_rows, is_linear

DEFAULT_TOKENS = {"cuda": (1, 16, 64, 256, 1024, 4096), "cpu": (1, 4, 16)}
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MAX_ELEMENTS = 2**32  # of a weight, an input or an output
MAX_LAYERS, MAX_MODULES = 1024, 1 << 18
MIN_CALLS, MAX_COPIES = 16, 4096  # in one graph

Layer = Callable[[Tensor], Tensor]


class Shape(NamedTuple):
    n: int
    k: int
    names: str = ""

    def __str__(self) -> str:
        return f"{self.n}x{self.k} {self.names}".strip()


class Timing(NamedTuple):
    shape: Shape
    tokens: int
    torch_us: float
    humming_us: float

    @property
    def speedup(self) -> float:
        return self.torch_us / self.humming_us


def parse_shape(text: str) -> Shape:
    if not (match := re.fullmatch(r"([0-9]{1,12}) *[x×] *([0-9]{1,12})", text.strip().lower())):
        raise ValueError(f"the shape is {text!r}; expected outputs x inputs, as in 4096x14336")
    return Shape(int(match[1]), int(match[2]))


def find_config(model: str) -> Path:
    """Of a hub's model, this downloads no weights."""
    if (path := as_path(model)).exists():
        return path / "config.json" if path.is_dir() else path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the hub's errors and its HTTP library's have no common base
        raise FileNotFoundError(
            f"--model {model!r} is neither a model's folder nor a name on the hub: {error}"
        ) from error


def model_shapes(model: str) -> list[Shape]:
    """The different shapes of a model's linear layers, other than routers and experts."""
    require_transformers()
    from transformers import CONFIG_MAPPING

    config = read_json(path := find_config(model))
    with blame(path):
        if not config:
            raise ValueError("the file is missing or empty")
        try:
            kind = find_model_type(config)
        except ValueError as error:
            raise ValueError(f"{error}; give --shapes instead") from None
        for part in (config, option(config, "text_config", dict, {})):
            if (layers := option(part, ("num_hidden_layers", "n_layer", "num_layers"), int, 1)) > MAX_LAYERS:
                raise ValueError(f"it states {layers} layers; at most {MAX_LAYERS} are accepted")
        try:
            parsed = CONFIG_MAPPING[kind].from_dict(
                normalize_config(config, CONFIG_MAPPING[kind]) | {"model_type": kind}
            )
            with limited_modules(MAX_MODULES), torch.device("meta"):
                empty = find_model_class(parsed)._from_config(parsed)
        except Exception as error:  # a bad value fails wherever it is first used, with any type of error
            raise ValueError(f"transformers cannot build a language model from it: {error}") from error
    names = defaultdict(list)
    for name, module in empty.named_modules():
        if is_linear(name, module):
            names[as_rows(module, module.weight).shape].append(name.rpartition(".")[2])
    return [Shape(n, k, ", ".join(dict.fromkeys(leaves))) for (n, k), leaves in names.items()]


def rotation(size: int, copy: Callable[[], Layer], device: torch.device) -> list[Layer]:
    """Layers to call in turn. On a GPU, enough copies of `size` bytes that none is still in L2 at its next call."""
    if device.type == "cpu":
        return [copy()]
    layers = [copy() for _ in range(min(math.ceil(COLD_BYTES / size), MAX_COPIES))]
    torch.cuda.synchronize(device)  # kernels fetch packed weights without waiting for earlier work
    return layers * math.ceil(MIN_CALLS / len(layers))


def make_contenders(config: QuantConfig, weight: Tensor) -> tuple[list[Layer], list[Layer]]:
    static = config.activation_scale_type == "static"
    scale = 1 / 32 if static else None
    zero_point = 0 if config.activation_zero_point else None
    layer = Linear.from_float(weight, config, input_scale=scale, input_zero_point=zero_point)

    def copy_layer() -> Layer:
        return Linear(layer.layer_config, {name: buffer.clone() for name, buffer in layer.named_buffers()})

    return (
        rotation(weight.nbytes, lambda: partial(torch.nn.functional.linear, weight=weight.clone()), weight.device),
        rotation(layer.weight.nbytes, copy_layer, weight.device),
    )


def time_us(layers: Sequence[Layer], x: Tensor) -> float:
    if x.is_cpu:
        return cpu_us(partial(layers[0], x))
    with torch.cuda.device(x.device):
        return graph_us([partial(layer, x) for layer in layers])


@torch.no_grad()
def measure(
    config: QuantConfig, shapes: Sequence[Shape], tokens: Sequence[int], device: torch.device, dtype: torch.dtype
) -> list[Timing]:
    tokens = sorted(set(tokens))
    if tokens[0] < 1:
        raise ValueError(f"--tokens has {tokens[0]}; expected 1 or more")
    packing.check_device(config, device)
    config.check_dtype(dtype)
    for n, k, _ in shapes:
        check_shape(n, k)
        config.check_columns(k)
        if (size := max(n * k, tokens[-1] * max(n, k))) > MAX_ELEMENTS:
            raise ValueError(
                f"{n}x{k} at {tokens[-1]} tokens needs a tensor of {size} elements; at most 2^32 are accepted"
            )

    timings = []
    normal = partial(torch.randn, device=device, dtype=dtype)
    with tqdm(total=len(shapes) * len(tokens), desc="Timing", unit=" cases", leave=False, disable=None) as progress:
        for shape in shapes:
            plain, quantized = make_contenders(config, normal(shape.n, shape.k).mul_(0.02))
            for m in tokens:
                x = normal(m, shape.k)
                timings.append(Timing(shape, m, time_us(plain, x), time_us(quantized, x)))
                torch.cuda.empty_cache()  # each graph leaves a pool of its own
                progress.update()
            del plain, quantized
    return timings


def format_timings(timings: Sequence[Timing]) -> str:
    rows = [("layer", "tokens", "torch us", "humming us", "speed-up")]
    for each in timings:
        rows.append(
            (f"{each.shape}", f"{each.tokens}", f"{each.torch_us:.1f}", f"{each.humming_us:.1f}", f"{each.speedup:.2f}")
        )
    return align_columns(rows, "<>>>>")


def check_plot_path(name: str) -> Path:
    """So that a mistake does not wait for the timing."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in PLOT_SUFFIXES or path.is_dir() or not path.parent.is_dir():
        raise ValueError(
            f"--plot is {name!r}; expected a file in an existing folder, ending in {', '.join(PLOT_SUFFIXES)}"
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install matplotlib")
    return path


def plot_timings(timings: Sequence[Timing], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="tokens", ylabel="speed-up over torch", xscale="log")
    for shape in dict.fromkeys(each.shape for each in timings):
        line = [each for each in timings if each.shape == shape]
        axes.plot([each.tokens for each in line], [each.speedup for each in line], marker="o", label=f"{shape}")
    tokens = sorted({each.tokens for each in timings})
    axes.set_xticks(tokens, [f"{m}" for m in tokens])
    axes.minorticks_off()
    axes.axhline(1, color="gray", linestyle="--", linewidth=1)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)


def bench(args: argparse.Namespace) -> None:
    config = QuantConfig.parse(args.format)
    device = choose_device(args.device)
    dtype = choose_dtype(activation_dtype(args.dtype), None, device)
    plot = None if args.plot is None else check_plot_path(args.plot)
    shapes = list(map(parse_shape, args.shapes)) if args.model is None else model_shapes(args.model)
    timings = measure(config, shapes, args.tokens or DEFAULT_TOKENS[device.type], device, dtype)
    title = f"{config} against torch's {str(dtype).removeprefix('torch.')} matmul on {device_name(device)}"
    print(title, format_timings(timings), sep="\n")
    if plot:
        plot_timings(timings, title, plot)
