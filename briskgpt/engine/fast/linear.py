"""Linear layers and embeddings whose weight gradients are made in fp32, in place where possible.

Autocast would write each gradient in bf16, read it back to make it fp32, and read that again to
add it to .grad. Here the matmul does all three. Reference: F.linear and F.embedding.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from briskgpt.engine.fast.stacked import LARGE, Stacked
from briskgpt.engine.fast.streams import ahead, together

_accumulating = False


@contextmanager
def accumulating() -> Iterator[None]:
    """Around a backward pass that fills .grad, as one by torch.autograd.grad does not."""
    global _accumulating
    _accumulating = True
    try:
        yield
    finally:
        _accumulating = False


def bypasses_autograd(weight: Tensor) -> bool:
    """Whether we may write weight.grad ourselves: no hook is waiting to see the gradient."""
    hooked = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return _accumulating and weight.is_leaf and weight.dtype == torch.float32 and not hooked


def first_order_only() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("A kernel of the fast engine has no second derivative")


@cache
def _has_fp32_output(dtype: torch.dtype) -> bool:
    """Whether this GPU's half-precision matmuls can write fp32."""
    needed = (8, 0) if dtype == torch.bfloat16 else (7, 0)
    return torch.version.hip is None and torch.cuda.get_device_capability() >= needed


def product(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """a @ b in fp32, added to `total` in place if there is one."""
    if a.dtype == torch.float32:
        return a @ b if total is None else total.addmm_(a, b)
    if not (a.is_cuda and _has_fp32_output(a.dtype)):
        return (a @ b).float() if total is None else total.add_(a @ b)
    if total is None:
        return torch.mm(a, b, out_dtype=torch.float32)
    return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


def weight_gradient(weight: Tensor, dy: Tensor, x: Tensor | None) -> Tensor | None:
    """dy.T @ x for autograd, or None if it has gone straight into weight.grad or is not needed."""
    if x is None:
        return None
    if isinstance(weight, Stacked) and weight.stack.adapters:
        weight.stack.adapters.backward(x, dy)
        return None
    if bypasses_autograd(weight) and weight.grad is not None:
        product(dy.T, x, weight.grad)
        return None
    return product(dy.T, x)


def bias_gradient(dy: Tensor, wanted: bool) -> Tensor | None:
    """The sums of dy's columns. A GPU's matmul adds them up sooner than its `sum` does."""
    if wanted and dy.is_cuda and dy.dtype != torch.float32 and _has_fp32_output(dy.dtype):
        return product(dy.new_ones(8, len(dy)), dy)[0]
    return dy.sum(0, dtype=torch.float32) if wanted else None


def join(parts: Sequence[Tensor]) -> Tensor:
    """Gradients (N, C) side by side as one matrix. Our attention kernel writes them so already."""
    first = parts[0]
    *starts, width = accumulate((part.shape[1] for part in parts), initial=0)
    joined = all(
        part.stride() == (width, 1) and part.data_ptr() == first.data_ptr() + start * part.itemsize
        for start, part in zip(starts, parts, strict=True)
    )
    return first.as_strided((len(first), width), (width, 1)) if joined else torch.cat([*parts], 1)


def like(tensor: Tensor | None, x: Tensor) -> Any:
    if isinstance(tensor, Stacked):
        return tensor.stack.rounded(x.dtype)
    return None if tensor is None else ahead(Tensor.to, tensor, x.dtype)


def worth_keeping(weight: Tensor, rounded: Tensor) -> Tensor | None:
    """For backward. LoRA is for models that barely fit, and they have no room for a second copy."""
    adapted = isinstance(weight, Stacked) and weight.stack.adapters
    return None if adapted and weight.numel() >= LARGE else rounded


class Linear(torch.autograd.Function):
    """F.linear of x (N, C) in x's dtype, split into `sizes` if there are any."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sizes: Any) -> Any:
        # Rounded at each use, so that no copy can go stale. A frozen weight does not need x.
        rounded = like(weight, x)
        ctx.save_for_backward(x if weight.requires_grad else None, worth_keeping(weight, rounded))
        ctx.weight = weight
        y = F.linear(x, rounded, like(bias, x))
        return y.split(sizes, -1) if sizes else y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x, rounded = ctx.saved_tensors
        if torch.is_grad_enabled() and not isinstance(ctx.weight, Stacked):  # a second derivative
            dy = torch.cat(grads, 1)
            d_bias = dy.sum(0) if ctx.needs_input_grad[2] else None
            return dy @ like(ctx.weight, dy), None if x is None else dy.T @ x, d_bias, None
        first_order_only()
        dy = join(grads)
        rounded = like(ctx.weight, dy) if rounded is None else rounded
        gradients = together(
            lambda: dy @ rounded if ctx.needs_input_grad[0] else None,
            lambda: weight_gradient(ctx.weight, dy, x),
            lambda: bias_gradient(dy, ctx.needs_input_grad[2]),
        )
        return *gradients, None


class Embedding(torch.autograd.Function):
    """weight[ids] in `dtype`. Its gradient touches only the rows that were used."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight = weight
        return F.embedding(ids, weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (ids,), weight = ctx.saved_tensors, ctx.weight
        in_place = bypasses_autograd(weight) and weight.grad is not None
        total = weight.grad if in_place else torch.zeros_like(weight)
        total.index_add_(0, ids.flatten(), grad.reshape(ids.numel(), -1).to(total.dtype))
        return None, None if in_place else total, None
