"""8-bit matmuls (--fp8=True): twice the arithmetic rate, for a pass to convert each operand.

Each tensor has one scale. Values use e4m3 (more precision), gradients e5m2 (more range). This
changes the mathematics, so it is opt-in; evaluation stays in bf16. The twins are head.py and
linear.py.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.kernels.loss import FP8_SCALE, softmax_loss
from engine.kernels.quantise import convert
from engine.linear import Linear, join, total_of
from engine.tune import fastest

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def quantise(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """x / scale, the same transposed, and the scale. FP8 matmuls read both operands by rows."""
    largest = torch.linalg.vector_norm(x, torch.inf).float().clamp(min=1e-20)
    scale = largest / torch.finfo(dtype).max
    plain, turned = x.new_empty(x.shape, dtype=dtype), x.new_empty(x.T.shape, dtype=dtype)
    convert(x, scale, plain, turned)
    return plain, turned, scale


def matmul(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, **options: Any) -> Tensor:
    """a @ b.T"""
    return torch._scaled_mm(a, b.T, a_scale, b_scale, **{"out_dtype": torch.bfloat16} | options)


def head_slices(
    slices: Iterable[tuple[Tensor, Tensor, Tensor]], W: Tensor, V: int, dW: Tensor | None
) -> list[Tensor]:
    """The loop of head.py. The loss kernel writes the gradient in 8 bits, at a fixed scale."""
    w, w_turned, w_scale = quantise(W, E4M3)
    scale, losses = W.new_full((), 1 / FP8_SCALE, dtype=torch.float32), []
    for xs, ys, dxs in slices:
        x, x_turned, x_scale = quantise(xs, E4M3)
        logits = matmul(x, x_scale, w, w_scale, use_fast_accum=True)
        grad = torch.empty_like(logits, dtype=E5M2)
        losses.append(softmax_loss(logits, ys, V, True, out=grad))
        del logits
        dxs.copy_(matmul(grad, scale, w_turned, w_scale))
        if dW is not None:
            turned = grad.new_empty(grad.T.shape)
            convert(grad.view(torch.uint8), None, None, turned.view(torch.uint8))
            part = matmul(turned, scale, x_turned, x_scale)
            dW.copy_(part) if len(losses) == 1 else dW.add_(part)
            del turned
    return losses


class Linear8(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, parts: int, kernels: bool
    ) -> Any:
        x8, x_turned, x_scale = quantise(x.flatten(0, -2), E4M3)
        w8, w_turned, w_scale = quantise(weight, E4M3)
        ctx.save_for_backward(x_turned, x_scale, w_turned, w_scale)
        ctx.weight, ctx.bias, ctx.shape = weight, bias, x.shape
        y = matmul(x8, x_scale, w8, w_scale, bias=bias, use_fast_accum=True)
        y = y.view(*x.shape[:-1], -1)
        return y.chunk(parts, -1) if parts > 1 else y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x_turned, x_scale, w_turned, w_scale = ctx.saved_tensors
        dy, dy_turned, scale = quantise(join(grads, total_of(ctx.bias), True), E5M2)
        ctx.weight.total += matmul(dy_turned, scale, x_turned, x_scale)
        return matmul(dy, scale, w_turned, w_scale).view(ctx.shape), None, None, None, None


def is_faster(tokens: int, inputs: int, outputs: int) -> bool:
    """Whether a layer of this shape gains more from FP8 than the conversions cost."""

    def trial(function: Any) -> Callable[[], Any]:
        new = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
        x, dy, weight = (
            new(tokens, inputs, requires_grad=True),
            new(tokens, outputs),
            new(outputs, inputs),
        )
        weight.total = torch.zeros_like(weight, dtype=torch.float32)  # type: ignore[attr-defined]
        return lambda: torch.autograd.grad(function.apply(x, weight, None, 1, True), x, dy)

    if tokens % 16 or inputs % 16 or outputs % 16:
        return False
    trials: dict[bool, Any] = {False: partial(trial, Linear), True: partial(trial, Linear8)}
    return fastest(f"fp8 {tokens} {inputs} {outputs}", trials)
