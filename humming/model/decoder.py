"""The forward pass of a Llama-like model on fused layers and a static cache. On a GPU, a step is one CUDA graph.

A *slot* is a token's place in the cache. It differs from the token's position if the prompt is padded.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from humming.linear import Linear
from humming.model.joined import joined_linear, joined_mlp, joined_moe
from humming.model.routing import RoutedBlock
from humming.model.suitability import sliding_windows

# Attention reads the whole cache, and a longer cache needs a new graph. So it grows by a quarter, or this many slots.
GROWTH = 512
ALIGNMENT = 16  # in slots, for cuBLAS's fast kernels
# cuDNN's attention is left out, because it builds a kernel for each new length.
PROMPT_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def normalize(x: Tensor, norm: Any) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)


def norm_arguments(norm: Any) -> dict[str, Any]:
    return {"norm_weight": norm.weight, "norm_eps": norm.variance_epsilon}


def project(layer: nn.Module, x: Tensor, norm: nn.Module) -> Tensor:
    return layer(x, **norm_arguments(norm)) if isinstance(layer, Linear) else layer(normalize(x, norm))


def children(module: nn.Module, *names: str) -> list[nn.Module]:
    return [getattr(module, name) for name in names if hasattr(module, name)]


def fused_mlp(mlp: Any) -> nn.Module | None:
    functions = [type(each).__name__ for each in children(mlp, "act_fn", "activation_fn")]
    if functions not in (["SiLU"], ["SiLUActivation"]):
        return None
    return joined_mlp(children(mlp, "gate_proj", "up_proj", "gate_up_proj"), mlp.down_proj)


def fused_experts(block: Any) -> nn.Module | None:
    moe, name = block.experts.moe, block.routing.shared_expert
    if name is None:
        return joined_moe(moe, block.as_router(), None)
    if moe.batch_invariant:  # The shared expert has switches of its own.
        return None
    shared = getattr(block, name)
    return joined_moe(moe, block.as_router(), fused_mlp(shared) or shared)


def float32_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b, out_dtype=torch.float32) if a.is_cuda else torch.bmm(a.float(), b.float())


@functools.cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)


class Block:
    """A decoder layer and its cache, [2, batch, key heads, slots, head size]. What cannot be joined runs in parts."""

    def __init__(self, layer: Any, window: int | None, batch: int) -> None:
        self.layer, self.attention, self.window = layer, layer.self_attn, window
        config = self.attention.config
        self.heads, self.key_heads = config.num_attention_heads, config.num_key_value_heads
        self.cache = layer.input_layernorm.weight.new_zeros(2, batch, self.key_heads, 0, self.attention.head_dim)

        self.qkv = children(self.attention, "q_proj", "k_proj", "v_proj", "qkv_proj")
        if len(self.qkv) > 1 and (joined := joined_linear(self.qkv)):
            self.qkv = [joined]
        self.mlp = fused_experts(layer.mlp) if isinstance(layer.mlp, RoutedBlock) else fused_mlp(layer.mlp)

    def __call__(self, x: Tensor, slots: Tensor, rotation: Tensor, mask: Tensor | None) -> Tensor:
        """`x` is [batch, tokens, hidden size]: the whole prompt, or one later token."""
        parts = [project(layer, x, self.layer.input_layernorm) for layer in self.qkv]
        qkv = (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).unflatten(-1, (-1, self.attention.head_dim))
        q, k, v = qkv.split([self.heads, self.key_heads, self.key_heads], 2)
        if hasattr(self.attention, "q_norm"):
            q.copy_(normalize(q, self.attention.q_norm))
            k.copy_(normalize(k, self.attention.k_norm))
        if getattr(self.attention, "use_rope", True):
            cos, sin = rotation
            rotated = qkv[:, :, : self.heads + self.key_heads, : cos.shape[-1]]
            swapped = rotated.roll(cos.shape[-1] // 2, -1)
            rotated.mul_(cos).addcmul_(swapped, sin)
        self.cache.index_copy_(3, slots, qkv[:, :, self.heads :].unflatten(2, (2, -1)).permute(2, 0, 3, 1, 4))
        attended = self.attend_to_cache(q, mask) if x.shape[1] == 1 else self.attend_to_prompt(q, k, v, mask)

        output, norm = self.attention.o_proj, self.layer.post_attention_layernorm
        x = output(attended, residual=x) if isinstance(output, Linear) else x + output(attended)
        if self.mlp is None:
            return x + self.layer.mlp(normalize(x, norm))
        return self.mlp(x, **norm_arguments(norm), residual=x)

    def attend_to_prompt(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (each.transpose(1, 2).repeat_interleave(self.heads // each.shape[2], 1) for each in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=self.attention.scaling)
        return attended.transpose(1, 2).flatten(2)

    def attend_to_cache(self, q: Tensor, mask: Any) -> Tensor:
        """The query heads that share a key head are the rows of one product, so the cache is read once."""
        keys, values = self.cache.flatten(1, 2)
        scores = float32_product(q.reshape(len(keys), -1, q.shape[-1]), keys.mT)
        scores = torch.add(mask, scores.unflatten(0, (len(q), -1)), alpha=self.attention.scaling)
        return torch.bmm(scores.softmax(-1).to(q.dtype).flatten(0, 1), values).view(len(q), 1, -1)


class Decoder:
    """Continues one batch of prompts, for a model that has passed `check_model`.

    Args:
        is_real: [batch, prompt's length], False for padding.
        positions: of the prompt's tokens, in that shape.
        max_length: the most tokens, with the prompt's.
    """

    def __init__(self, model: Any, is_real: Tensor, positions: Tensor, max_length: int) -> None:
        self.body, self.head, self.max_length = model.model, model.lm_head, max_length
        self.device = self.body.embed_tokens.weight.device
        layers = zip(self.body.layers, sliding_windows(model), strict=False)
        self.blocks = [Block(layer, window, len(is_real)) for layer, window in layers]
        self.is_real, self.positions = is_real.to(self.device), positions.to(self.device)
        self.length = is_real.shape[1]
        self.grow()
        # The graph's inputs.
        self.tokens = torch.zeros(len(is_real), 1, dtype=torch.long, device=self.device)
        self.slot = torch.full((1,), self.length, device=self.device)

    def grow(self) -> None:
        self.graph: torch.cuda.CUDAGraph | None = None
        size = min(self.length + max(GROWTH, self.length // 4), self.max_length)
        size += -size % ALIGNMENT
        for block in self.blocks:
            block.cache = F.pad(block.cache, (0, 0, 0, size - block.cache.shape[3]))
        self.slots = torch.arange(size, device=self.device)
        added = size - self.is_real.shape[1]
        self.is_real = F.pad(self.is_real, (0, added), value=True)
        # Slots that only align the cache repeat the last position, because some rotary embeddings read the largest.
        steps = (self.slots[:added] + 1).clamp(max=self.max_length - self.positions.shape[1])
        self.positions = torch.cat([self.positions, self.positions[:, -1:] + steps], 1)
        cos, sin = self.body.rotary_emb(self.body.embed_tokens.weight, self.positions)
        sin[..., : sin.shape[-1] // 2].neg_()
        self.rotations = torch.stack([cos, sin]).unsqueeze(3)

    def mask(self, slots: Tensor, window: int | None) -> Tensor | None:
        """For one token, a term to add to its scores. For a prompt, which slots each token sees, or None if causal."""
        count = len(slots)
        if count > 1 and count <= (window or count) and self.is_real.all():
            return None
        keys = self.slots if count == 1 else slots
        sees = (keys <= slots[:, None]) & self.is_real[:, None, None, : len(keys)]
        if window is not None:
            sees &= keys > slots[:, None] - window
        if count == 1:
            return torch.full_like(sees, torch.finfo(torch.float32).min, dtype=torch.float32).masked_fill_(sees, 0)
        return sees | ~sees.any(-1, keepdim=True)  # padding that sees nothing could get NaN

    def logits(self, tokens: Tensor, slots: Tensor) -> Tensor:
        x = self.body.embed_tokens(tokens)
        rotation = self.rotations.index_select(2, slots)
        masks = {window: self.mask(slots, window) for window in {block.window for block in self.blocks}}
        for block in self.blocks:
            x = block(x, slots, rotation, masks[block.window])
        return project(self.head, x[:, -1].contiguous(), self.body.norm)

    def prefill(self, prompt: Tensor) -> Tensor:
        """The logits [batch, vocabulary] of the token after the prompt."""
        with sdpa_kernel(PROMPT_BACKENDS):
            return self.logits(prompt.to(self.device), self.slots[: self.length])

    def step(self, tokens: Tensor) -> Tensor:
        """The logits after one more token for each prompt. The next step may overwrite them."""
        if self.length == len(self.slots):
            self.grow()
        self.length += 1
        self.tokens.copy_(tokens[:, None])
        if self.device.type != "cuda":
            return self.advance()
        with torch.cuda.device(self.device):
            if self.graph is None:
                return self.advance_and_capture()
            self.graph.replay()
            return self.graph_logits

    def advance(self) -> Tensor:
        logits = self.logits(self.tokens, self.slot)
        self.slot += 1
        return logits

    def advance_and_capture(self) -> Tensor:
        """A real step loads the kernels first. The capture itself runs nothing."""
        stream = capture_stream(self.device)
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            logits = self.advance()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self.graph_logits = self.advance()
        self.graph = graph
        return logits
