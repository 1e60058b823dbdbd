"""The head and plain cross-entropy as one operation: the logits never exist whole, or in fp32.

A chunk of them is made, turned into its own gradient in place, and used up.
Reference: F.cross_entropy(F.linear(x, weight), targets).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from briskgpt.engine.cost import chunk_size, padded
from briskgpt.engine.fast.linear import bypasses_autograd, product
from briskgpt.engine.fast.streams import ahead
from briskgpt.engine.kernels.tune import can_overlap, fastest

Chunks = list[tuple[Tensor, ...]]  # inputs, targets, and room for the gradient
# The losses; the weight's gradient; and what the inputs' gradient is still to be multiplied by.
Result = tuple[list[Tensor], Tensor | None, Any]


def _into(out: Tensor, function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """On Apple's GPUs, out= may write nothing into a slice. Only CUDA gains enough to use it."""
    return function(*operands, out=out) if out.is_cuda else out.copy_(function(*operands))


def scaled(grad: Tensor, scale: Tensor) -> Tensor:
    """grad * scale in grad's dtype. A scale with no dimensions would be rounded to it first."""
    return torch.mul(
        grad, scale if scale.dim() else scale.view([1] * grad.dim()), out=torch.empty_like(grad)
    )


def centred(
    weight: Tensor, dtype: torch.dtype, centre: bool = True
) -> tuple[Tensor, Tensor | None]:
    """The head's matrix less its mean row, and that row.

    GPT-2's logits lie near -100, where bf16 moves in halves. Without the mean row they lie near 0
    and keep their precision, and that row's share can be added back in fp32.
    It is padded with rows of zeros, since tensor cores are slow on an odd size such as 50,257.
    """
    weight = weight.detach()
    if dtype == torch.float32:
        return weight, None
    V, C = weight.shape
    matrix = weight.new_empty(padded(V), C, dtype=dtype)
    matrix[V:] = 0
    if not centre:
        matrix[:V] = weight
        return matrix, None
    mean = weight[:: 1 + V // 4096].mean(0, dtype=torch.float32)  # any row near it serves as well
    _into(matrix[:V], torch.sub, weight, mean)
    return matrix, mean


def softmax_loss(logits: Tensor, targets: Tensor, V: int, backward: bool) -> Tensor:
    """Each row's loss. For `backward`, the logits become its gradient: softmax - one-hot."""
    logits[:, V:] = -torch.inf  # padding gets no probability, so it cannot change the loss
    index = targets.clamp(min=0)[:, None]
    # An unlikely target's probability may round to zero. The likeliest token's cannot.
    highest = logits.argmax(-1, keepdim=True) if logits.dtype == torch.float16 else index
    gap = logits.gather(1, highest).float() - logits.gather(1, index).float()
    probs = torch.softmax(logits, -1, out=logits)
    losses = gap - probs.gather(1, highest).float().clamp(min=1e-37).log()
    # A sure target's probability rounds to 1, but the sum of the others keeps its precision.
    others = probs.scatter_(1, index, 0).sum(1, keepdim=True)
    losses = losses.where(others > 0.5, -torch.log1p(-others.float()))
    if backward:
        probs.scatter_(1, index, -others)
    return losses[:, 0] * (targets >= 0)


def through_logits(
    kernel: bool, chunks: Chunks, W: Tensor, V: int, backward: bool, trained: bool, **cap: float
) -> Result:
    """Only the kernel takes a `cap`."""
    loss_of: Any = softmax_loss
    if kernel:
        from briskgpt.engine.kernels.loss import softmax_loss as loss_of
    losses, counts, dW = [], [], None
    for x, targets, dx in chunks:
        logits = x @ W.T
        losses.append(loss_of(logits, targets, V, backward, **cap))
        counts.append((targets >= 0)[:, None])
        if backward:
            _into(dx, torch.mm, logits, W)
        if trained:  # the kernel zeroes the rows that do not count; without it, x's are cheaper
            dW = product(logits.T, x if kernel else x * counts[-1], dW)
        del logits
    return losses, dW, torch.cat(counts)


def best_method(
    x: Tensor, weight: Tensor, kernels: tuple[str, ...], fp8: bool, pretrained: bool, cap: float
) -> Any:
    """Of the ways to train this head that are allowed, the one that measures fastest."""
    methods: dict[str, Any] = {"logits": partial(through_logits, "loss" in kernels)}
    if not torch.is_grad_enabled() or x.shape[1] % 16:
        return methods["logits"]
    if "overlap" in kernels and can_overlap(x.dtype) and not cap:
        methods["overlap"] = partial(single_pass, fused_exp)
    if fp8 and len(x) % 16 == 0:
        from briskgpt.engine.fast.fp8_head import head_in_fp8

        methods["fp8 backward" if pretrained else "fp8"] = partial(head_in_fp8, pretrained)

    def trial(name: str) -> Callable[[], Any]:
        targets = torch.zeros(len(x), dtype=torch.long, device=x.device)
        return partial(LinearCrossEntropy.apply, x, weight, targets, methods[name], True, cap)

    job = f"head {x.shape} {weight.shape} {weight.requires_grad} {cap}"
    return methods[fastest(job, {name: partial(trial, name) for name in methods})]


def head_gradient(weight: Tensor, dW: Tensor | None, scale: Tensor) -> Tensor | None:
    """dW * scale for autograd, or None if it is in weight.grad, for a tied embedding to add to."""
    if dW is None:
        return None
    if not bypasses_autograd(weight):
        return dW[: len(weight)] * scale
    if weight.grad is None:
        weight.grad = dW[: len(weight)] * scale
    else:
        weight.grad.addcmul_(dW[: len(weight)], scale)
    return None


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        targets: Tensor,
        method: Any,
        backward: bool,
        cap: float = 0,
    ) -> Tensor:
        """The summed loss of x (N, C). Gradients are made here, while the logits are at hand."""
        # Centring needs no term of its own: softmax ignores a shift, and its gradient sums to 0.
        # But a soft cap would see it.
        W, V = ahead(centred, weight, x.dtype, not cap)[0], len(weight)
        method = partial(method, cap=cap) if cap else method
        dx = torch.empty_like(x) if backward else x
        size = chunk_size(len(x), V, x.is_cuda)
        chunks = list(zip(x.split(size), targets.split(size), dx.split(size), strict=True))
        losses, dW, factors = method(chunks, W, V, backward, backward and weight.requires_grad)
        ctx.save_for_backward(dx, dW, factors, x, targets)
        ctx.weight, ctx.cap = weight, cap
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:
        dx, dW, factors, x, targets = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative: the same in differentiable steps
            x, weight = x.float(), ctx.weight
            logits = x @ weight.T
            hit = torch.arange(len(weight), device=x.device) == targets[:, None]
            share = (logits / ctx.cap).tanh() if ctx.cap else 0
            d_logits = (ctx.cap * share if ctx.cap else logits).softmax(-1) - hit.float()
            d_logits = d_logits * (1 - share**2) * (targets >= 0)[:, None] * scale
            return d_logits @ weight, d_logits.T @ x, None, None, None, None
        dx = scaled(dx, scale if factors is None else scale * factors)
        return dx, head_gradient(ctx.weight, dW, scale), None, None, None, None


# On Hopper GPUs, the same with no pass over the logits. Reference: through_logits.
#
# Softmax subtracts a row's highest logit, which is not known until the row is whole. But any
# number near enough will do, and the target's logit is known beforehand. So the matmul's epilogue
# can write exp(logit - target's logit). Dividing by their sum is left to the narrow matrices on
# either side, where it costs little.
#
# bf16 spans 2^-126 to 2^127. With the target at 2^-90 and a cap of 2^100, a token may be e^131
# times as likely as the target, whose probability even fp32 rounds to zero. More counts as that.

TARGET_EXPONENT = -90.0
MAX_EXPONENT = 100.0


def reference_exp(x: Tensor, W: Tensor, V: int, offsets: Tensor, out: Tensor) -> Tensor:
    """Fill `out` with 2^(logits in base 2 - offsets), and return its rows' sums."""
    exponents = (x @ W.T).float() / math.log(2) - offsets[:, None]
    out.copy_(exponents.clamp(max=MAX_EXPONENT).exp2())
    out[:, V:] = 0
    return out.sum(1, dtype=torch.float32)


def fused_exp(x: Tensor, W: Tensor, V: int, offsets: Tensor, out: Tensor) -> Tensor:
    from briskgpt.engine.kernels import epilogues, overlap

    width = overlap.BN.value
    sums = offsets.new_empty(math.ceil(len(W) / width), len(x))
    overlap.matmul(x, W.T, epilogues.exponentials, out, sums, offsets, MAX_EXPONENT)
    out[:, V:] = 0  # padding gets no probability, so the last tile is summed again
    sums[-1] = out[:, (len(sums) - 1) * width :].sum(1, dtype=torch.float32)
    return sums.sum(0)


def single_pass(
    exp: Callable[..., Tensor], chunks: Chunks, W: Tensor, V: int, backward: bool, trained: bool
) -> Result:
    losses, factors, dW, room = [], [], None, None
    for x, targets, dx in chunks:
        room = x.new_empty(len(x), len(W)) if room is None else room
        index, counts = targets.clamp(min=0)[:, None], (targets >= 0)[:, None]
        target_logits = (x * W[index[:, 0]]).sum(1, dtype=torch.float32)
        powers = room[: len(x)]
        sums = exp(x, W, V, target_logits / math.log(2) - TARGET_EXPONENT, powers)[:, None]
        at_target = powers.gather(1, index)
        losses.append(((sums.log() - at_target.float().log()) * counts)[:, 0])
        factors.append(counts / sums)
        powers.scatter_(1, index, (at_target - sums).to(powers.dtype))  # (softmax - one-hot) * sums
        torch.mm(powers, W, out=dx)
        if trained:
            dW = product(powers.T, torch.mul(x, factors[-1], out=torch.empty_like(x)), dW)
    return losses, dW, torch.cat(factors)
