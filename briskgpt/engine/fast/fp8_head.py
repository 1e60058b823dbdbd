"""The head with --fp8=True: 8-bit matmuls, and a backward pass over a sample of the vocabulary.

The loss reads every logit. Its gradient lies mostly in the columns of the tokens that the batch
has as targets. So backward takes those, and a random part of the others, scaled up to stand for
them all: a sampled softmax, whose mean is the exact gradient.
Reference: through_logits in linear_cross_entropy.py.
"""

import torch
from torch import Tensor

from briskgpt.engine.cost import padded
from briskgpt.engine.fast.linear_cross_entropy import Chunks, Result
from briskgpt.engine.kernels.loss import FP8_SCALE, softmax_loss
from briskgpt.engine.kernels.quantise import E4M3, E5M2, matmul, quantise, transpose

FEWEST = 16384  # columns in a sample. It also has a third of the vocabulary
TARGET_WEIGHT = 64.0


def sample_columns(targets: Tensor, V: int, count: int) -> tuple[Tensor, Tensor]:
    """An order of the V tokens, whose first `count` are the sample, and how many each stands for.

    This is priority sampling, by Duffield, Lund and Thorup. It stays unbiased even if the targets
    alone would overfill the sample.
    """
    weights = torch.ones(V, device=targets.device)
    weights.index_add_(0, targets.clamp(min=0), (targets >= 0) * TARGET_WEIGHT)
    priorities, order = (weights / torch.rand_like(weights)).sort(descending=True)
    threshold = priorities[count] if count < V else 0.0
    return order, (threshold / weights[order[:count]]).clamp(min=1)


def head_in_fp8(
    pretrained: bool, chunks: Chunks, W: Tensor, V: int, _: bool, trained: bool, cap: float = 0
) -> Result:
    """The loss kernel writes the sample's gradient in 8 bits, at a fixed scale."""
    count = min(len(W), max(FEWEST, padded(V // 3)))
    order, worth = sample_columns(torch.cat([chunk[1] for chunk in chunks]), V, min(V, count))
    order = torch.cat([order, torch.arange(V, len(W), device=W.device)])  # the padding stays last
    worth = torch.cat([worth, worth.new_zeros(count - len(worth))])[:, None]
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(W), device=W.device))
    W = W[order]
    w8 = None if pretrained else quantise(W, E4M3)[0]
    w_t = quantise(W[:count] * worth.to(W.dtype), E4M3, plain=False)[1]
    scale = worth.new_full((), 1 / FP8_SCALE)
    losses, total = [], worth.new_zeros(count, W.shape[1])
    for x, targets, dx in chunks:
        x8, x_t = quantise(x, E4M3, plain=not pretrained)
        logits = matmul(x8, w8) if w8 else x @ W.T
        grad = logits.new_empty(len(x), count, dtype=E5M2)
        targets = places[targets].where(targets >= 0, -1)
        losses.append(softmax_loss(logits, targets, V, True, cap, grad))
        del logits
        dx.copy_(matmul((grad, scale), w_t, precise=True))
        if trained:
            total.addcmul_(matmul((transpose(grad), scale), x_t, precise=True), worth)
        del grad
    dW = total.new_zeros(W.shape).index_copy_(0, order[:count], total) if trained else None
    return losses, dW, None
