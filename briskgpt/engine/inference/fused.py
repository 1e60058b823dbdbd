"""One token through GPT-2 or Llama in five launches a block, not a dozen or forty.

The reference is the model's own forward pass. This replaces it only for shipped code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from briskgpt.engine.kernels.decode import MAX_ROWS, Norm, Rope, attend, linear
from briskgpt.engine.swap import Swap
from briskgpt.model import gpt, llama
from briskgpt.model.parts import blocks_of


def fused_logits(model: Any, samples: int) -> Callable[[Tensor, Any], Tensor] | None:
    """(tokens (B, 1), a static cache) -> logits (B, V), if the kernels suit this model."""
    family = {gpt.GPT: gpt, llama.Llama: llama}.get(type(model))
    if samples > MAX_ROWS:
        return None
    if family is None:
        return partial(_as_written, model)
    with torch.device("meta"):  # a block may have had a layer replaced, as by LoRA
        layout = repr(family.Block(model.config))
    if any(repr(block) != layout for block in blocks_of(model)):
        return None
    if family is gpt:
        return partial(_gpt, model)
    if model.config.head_dim.bit_count() > 1:
        return None
    return partial(_llama, model, [_stacked(block) for block in model.model.layers])


def _norm(layer: Any) -> Norm:
    centre = isinstance(layer, nn.LayerNorm)
    return Norm(layer.weight, layer.bias if centre else None, layer.eps, centre)


def _linear(layer: Any, x: Tensor, *args: Any, **options: Any) -> Tensor:
    return linear(x, layer.weight, layer.bias, *args, **options)


def _as_written(model: Any, tokens: Tensor, cache: Any) -> Tensor:
    """Any other model gets only the kernel for its linear layers."""
    with Swap({F.linear: linear}):
        return model(tokens, cache)[:, 0]


def _gpt(model: Any, tokens: Tensor, cache: Any) -> Tensor:
    B, body, head = len(tokens), model.transformer, model.lm_head
    x = body.wte(tokens) + body.wpe(cache.advance(1))  # (B, 1, C)
    for block in body.h:
        attention, mlp = block.attn, block.mlp
        qkv = _linear(attention.c_attn, x, _norm(block.ln_1))
        y = cache.attend(attention, *qkv.view(B, 3, attention.n_head, 1, -1).unbind(1))
        x = _linear(attention.c_proj, y.reshape(B, 1, -1), residual=x)
        hidden = _linear(mlp.c_fc, x, _norm(block.ln_2), mlp.gelu.approximate)
        x = _linear(mlp.c_proj, hidden, residual=x)
    if B == 1 and type(body.ln_f) is nn.LayerNorm and not head.exact:
        return linear(x[0], head.weight, None, _norm(body.ln_f))[:, : head.out_features]
    return model.head(body.ln_f(x)[:, 0])


def _stacked(block: Any) -> tuple[list[Any], list[Any]]:
    """A weight and a bias for q, k and v one after another, and for gate and up interleaved."""

    def joined(layers: list[Any], join: Callable[[list[Tensor]], Tensor]) -> list[Any]:
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        return [join(weights), None if biases[0] is None else join(biases)]

    attention, mlp = block.self_attn, block.mlp
    qkv = joined([attention.q_proj, attention.k_proj, attention.v_proj], torch.cat)
    return qkv, joined([mlp.gate_proj, mlp.up_proj], lambda two: torch.stack(two, 1).flatten(0, 1))


def _llama(model: Any, stacks: list[Any], tokens: Tensor, cache: Any) -> Tensor:
    B, body, config = len(tokens), model.model, model.config
    angles = cache.advance(1) * llama.inverse_frequencies(config, tokens.device)  # (D/2,)
    cos, sin = angles.cos(), angles.sin()
    x = body.embed_tokens(tokens)  # (B, 1, C)
    for block, (qkv, (gate_up, bias)) in zip(body.layers, stacks, strict=True):
        attention = block.self_attn
        heads = linear(x, qkv[0], qkv[1], _norm(block.input_layernorm))
        counts = [config.n_head, config.n_kv_head, config.n_kv_head]
        q, k, v = heads.view(B, -1, 1, config.head_dim).split(counts, 1)
        norms = (attention.q_norm, attention.k_norm) if attention.qk_norm else ()
        rope = Rope(cos, sin, *map(_norm, norms))
        y = attend(q, k, v, cache.memory(attention, k), cache.position, rope)
        x = _linear(attention.o_proj, y.view(B, 1, -1), residual=x)
        hidden = linear(x, gate_up, bias, _norm(block.post_attention_layernorm), "swiglu")
        x = _linear(block.mlp.down_proj, hidden, residual=x)
    return model.head(body.norm(x)[:, 0])
