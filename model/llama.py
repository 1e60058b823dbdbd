"""A Llama-style model: GPT-2 with the changes that have since become standard.

Rotary positions, RMSNorm, a gated MLP, grouped queries and no biases. Read gpt.py first; the
shapes are the same, and the weights have transformers' names.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.cache import Cache


@dataclass
class LlamaConfig:
    block_size: int = 1024
    vocab_size: int = 50257
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    dropout: float = 0.0
    n_kv_head: int = 0  # heads of keys and values, each shared by a group of queries; 0: n_head
    n_inner: int = 0  # the MLP's width; 0 gives about as many weights as GPT-2's MLP has
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    tied: bool = True

    def __post_init__(self) -> None:
        self.n_kv_head = self.n_kv_head or self.n_head
        self.n_inner = self.n_inner or 64 * math.ceil(8 / 3 * self.n_embd / 64)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (i, i + D/2) of channels by an angle that grows with the position.

    A dot product of two turned vectors then depends on their distance, not on their places.
    """
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        C, D = config.n_embd, config.n_embd // config.n_head
        self.head_size, self.group = D, config.n_head // config.n_kv_head
        self.q_proj = nn.Linear(C, C, bias=False)
        self.k_proj = nn.Linear(C, config.n_kv_head * D, bias=False)
        self.v_proj = nn.Linear(C, config.n_kv_head * D, bias=False)
        self.o_proj = nn.Linear(C, C, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Cache | None) -> Tensor:
        B, T, C = x.shape
        layers = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (layer(x).view(B, T, -1, self.head_size) for layer in layers)  # (B, T, H, D)
        q, k, v = (t.transpose(1, 2) for t in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        if cache is None:
            if self.group > 1:  # enable_gqa would fall to the slowest kernel on older cards
                k, v = (t.repeat_interleave(self.group, dim=1) for t in (k, v))
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:  # the cache holds n_kv_head heads only: that is what grouping saves
            y = cache.attend(self, q, k, v)
        return self.o_proj(y.transpose(1, 2).reshape(B, T, C))


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.n_embd, config.n_inner, bias=False)
        self.up_proj = nn.Linear(config.n_embd, config.n_inner, bias=False)
        self.down_proj = nn.Linear(config.n_inner, config.n_embd, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """SwiGLU: one projection decides how much of the other gets through."""
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.n_embd, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.n_embd, config.norm_eps)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), cos, sin, cache))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class Transformer(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_size, self.theta = config.n_embd // config.n_head, config.rope_theta
        self.embed_tokens = nn.Embedding(config.vocab_size, config.n_embd)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.norm = nn.RMSNorm(config.n_embd, config.norm_eps)

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        T, D = tokens.shape[1], self.head_size
        positions = torch.arange(T, device=tokens.device) if cache is None else cache.advance(T)
        # Made here, in fp32: a stored table would be rounded along with half-precision weights.
        speeds = self.theta ** (-torch.arange(0, D, 2, device=tokens.device) / D)
        angles = positions[:, None, None] * speeds  # (T, 1, D/2)
        cos, sin = angles.cos(), angles.sin()
        x = self.embed_tokens(tokens)
        for block in self.layers:
            x = block(x, cos, sin, cache)
        return self.norm(x)


class Llama(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Transformer(config)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        if config.tied:
            self.lm_head.weight = self.model.embed_tokens.weight

        for name, weight in self.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * config.n_layer))
            elif weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        """tokens (B, T) -> logits (B, T, V)."""
        return self.lm_head(self.model(tokens, cache))
