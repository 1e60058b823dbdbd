"""Clip, AdamW, round to bf16 and clear the gradient, in one pass. Twin: FlatAdamW.step."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.optim import EPS
from engine.settings import Settings

BLOCK = 1024  # flat.ALIGN is a multiple of this, so no block straddles two weights or the end


@triton.jit
def _adamw(
    weights, grads, means, squares, rounded, scalars, decayed_blocks,
    beta1, beta2, decay, eps, BLOCK: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    i = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    lr, shrink = tl.load(scalars), tl.load(scalars + 1)
    fix1, fix2 = tl.load(scalars + 2), tl.load(scalars + 3)

    grad = tl.load(grads + i) / shrink
    mean = beta1 * tl.load(means + i) + (1 - beta1) * grad
    square = beta2 * tl.load(squares + i) + (1 - beta2) * grad * grad
    weight = tl.load(weights + i) * (1 - tl.where(block < decayed_blocks, lr * decay, 0.0))
    weight -= lr / fix1 * mean / (tl.sqrt(square / fix2) + eps)

    tl.store(weights + i, weight)
    tl.store(rounded + i, weight)
    tl.store(means + i, mean)
    tl.store(squares + i, square)
    tl.store(grads + i, 0.0)


def adamw_step(
    weights: Tensor, grads: Tensor, means: Tensor, squares: Tensor, rounded: Tensor,
    steps: Tensor, lr: Tensor, shrink: Tensor, decayed: int, s: Settings,
) -> None:  # fmt: skip
    # The averages start at zero; dividing by 1 - beta^steps takes that bias out.
    fixes = [1 - torch.full_like(steps, beta) ** steps for beta in (s.beta1, s.beta2)]
    scalars = torch.stack([lr, shrink, *fixes])
    _adamw[(len(weights) // BLOCK,)](
        weights, grads, means, squares, rounded, scalars, decayed // BLOCK,
        s.beta1, s.beta2, s.weight_decay, EPS, BLOCK,
    )  # fmt: skip
