"""Cross-entropy and its gradient in one kernel. Reference: F.cross_entropy.

A program takes one row of logits. It reads the row for the softmax's denominator, then again,
now from the cache, to write the gradient over it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from briskgpt.engine.kernels.gelu import tanh

FP8_SCALE = 2.0**15  # lifts probabilities as small as 1e-9 into e5m2's range
LEAST = tl.constexpr(2.0**-10)
LANES, WARPS = 1024, 32


@triton.jit
def _cross_entropy(
    logits, targets, losses, out,
    V: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr, WRITTEN: tl.constexpr,
    LANES: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits, out = logits + row * WIDTH, out + row * WRITTEN
    target = tl.load(targets + row).to(tl.int32)
    target_logit = _capped(tl.load(logits + tl.maximum(target, 0)).to(tl.float32), CAP)

    # Each lane keeps a running maximum and sum of its own, so lanes talk only once, at the end.
    tile = tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :]
    top, total = tl.full([LANES], -1e30, tl.float32), tl.zeros([LANES], tl.float32)
    for start in tl.static_range(0, WIDTH, LANES * 8):
        x = _read(logits, start, tile, V, WIDTH, LANES, CAP, "evict_last")
        new_top = tl.maximum(top, tl.max(x, 1))
        total = total * tl.exp2(top - new_top) + tl.sum(tl.exp2(x - new_top[:, None]), 1)
        top = new_top
    highest = tl.max(top, 0)
    log_sum = highest + tl.log2(tl.sum(total * tl.exp2(top - highest), 0))
    loss = log_sum * 0.6931471805599453 - target_logit
    tl.store(losses + row, tl.where(target >= 0, loss, 0.0))

    scale = tl.where(target >= 0, SCALE, 0.0)
    if SCALE > 1:  # see row_factors
        scale /= tl.maximum(1 - tl.exp(-loss), LEAST)
    for start in tl.static_range(0, WRITTEN, LANES * 8):
        x = _read(logits, start, tile, V, WRITTEN, LANES, CAP, "evict_first")
        grad = tl.exp2(x - log_sum)
        grad = tl.where(start + tile == target, grad - 1, grad)
        if CAP > 0:  # its slope. The padding's, at -inf, must not make a NaN
            share = tl.maximum(x * (0.6931471805599453 / CAP), -1.0)
            grad *= 1 - share * share
        tl.store(out + start + tile, grad * scale, start + tile < WRITTEN)


@triton.jit
def _capped(x, CAP: tl.constexpr):
    return CAP * tanh(x * (1 / CAP)) if CAP > 0 else x


@triton.jit
def _read(
    logits, start: tl.constexpr, tile,
    V: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr, CAP: tl.constexpr,
    POLICY: tl.constexpr,
):  # fmt: skip
    """Logits times log2(e), since the hardware's exponential is 2^x. Padding reads as -inf."""
    x = tl.load(logits + start + tile, start + tile < WIDTH, eviction_policy=POLICY)
    x = _capped(x.to(tl.float32), CAP) * 1.4426950408889634
    if start + LANES * 8 > V:
        x = tl.where(start + tile < V, x, -float("inf"))
    return x


def row_factors(losses: Tensor) -> Tensor:
    """What each row of an FP8 gradient has been divided by, (N, 1): 1 - its target's probability.

    So the target's entry is -1. Else e5m2 would round every unlikely target's the same way, to -1.
    """
    return (1 - (-losses).exp()).clamp(min=LEAST.value)[:, None]


def softmax_loss(
    logits: Tensor, targets: Tensor, V: int, backward: bool, cap: float = 0, out: Any = None
) -> Tensor:
    """Each row's loss. The gradient replaces the logits, or its first columns fill `out` in FP8.

    With a `cap`, the loss is that of cap * tanh(logits / cap).
    """
    N, width = logits.shape
    losses = logits.new_empty(N, dtype=torch.float32)
    lanes = min(LANES, triton.next_power_of_2(triton.cdiv(width, 8)))
    out, scale = (logits, 1.0) if out is None else (out, FP8_SCALE)
    _cross_entropy[(N,)](
        logits, targets.contiguous(), losses, out,
        V, width, scale, backward * out.shape[1], lanes, cap,
        num_warps=max(1, min(WARPS, lanes // 32)),
    )  # fmt: skip
    return losses
