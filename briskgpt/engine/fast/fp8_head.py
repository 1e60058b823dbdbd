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
from briskgpt.engine.kernels.loss import FP8_SCALE, row_factors, softmax_loss
from briskgpt.engine.kernels.quantise import E4M3, E5M2, Operand, matmul, quantise, transpose

FEWEST = 16384  # columns in a sample. It also has a third of the vocabulary
TARGET_WEIGHT = 64.0


def sample_columns(weights: Tensor, draws: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """An order of the columns, whose first `count` are the sample, and how many each stands for.

    This is priority sampling, by Duffield, Lund and Thorup, from uniform `draws`. It is unbiased
    even if the targets alone would overfill the sample. Columns of no weight stay last.
    """
    priorities, order = (weights / draws.clamp(min=1e-9)).sort(descending=True, stable=True)
    threshold = priorities[count] if count < len(weights) else 0.0
    return order, (threshold / weights[order[:count]].clamp(min=1)).clamp(min=1)[:, None]


def head_in_fp8(
    pretrained: bool, chunks: Chunks, W: Tensor, V: int, _: bool, trained: bool, cap: float = 0
) -> Result:
    count, columns = min(len(W), max(FEWEST, padded(V // 3))), torch.arange(len(W), device=W.device)
    every = torch.cat([targets for _, targets, _ in chunks])
    weights = (columns < V).float().index_add_(0, every.clamp(min=0), (every >= 0) * TARGET_WEIGHT)
    draws, scale = torch.rand_like(weights), weights.new_full((), 1 / FP8_SCALE)
    losses, factors, dW = [], [], weights.new_zeros(W.shape) if trained else None
    for i, (x, targets, dx) in enumerate(chunks):
        # The chunks take turns at the other columns, so that a step reaches most of them.
        order, worth = sample_columns(weights, (draws + i / len(chunks)) % 1, count)
        places = torch.empty_like(order).scatter_(0, order, columns)
        targets, rows = places[targets].where(targets >= 0, -1), W[order]
        logits = x @ rows.T if pretrained else matmul(quantise(x, E4M3)[0], quantise(rows, E4M3)[0])
        grad = logits.new_empty(len(x), count, dtype=E5M2)
        losses.append(softmax_loss(logits, targets, V, True, cap, grad))
        factors.append(row_factors(losses[-1]))
        del logits
        dx.copy_(matmul((grad, scale), _transposed(rows[:count], worth), precise=True))
        if dW is not None:
            part = matmul((transpose(grad), scale), _transposed(x, factors[-1]), precise=True)
            dW.index_add_(0, order[:count], part.mul_(worth))
        del grad
    return losses, dW, torch.cat(factors)


def _transposed(matrix: Tensor, factors: Tensor) -> Operand:
    return quantise(matrix * factors.to(matrix.dtype), E4M3, plain=False)[1]
