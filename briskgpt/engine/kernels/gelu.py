"""A matmul with GELU as its epilogue: applied while each tile is still in registers.

The MLP's hidden layer is the widest activation, and a GELU of its own reads or writes it five
times a step. Only GELU's input is kept for backward, which recomputes its output on the way.
Reference: reference_gelu_matmul.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from briskgpt.engine.kernels.tune import bind_context, can_overlap, fastest

# Both GELUs as x * (1 + tanh(a x + b x^3 + c x^5)) / 2. The first is OpenAI's definition; the
# second is a fit to the exact curve, off by under 3e-5, far less than bf16's rounding.
CURVES = {
    "tanh": (0.7978845608, 0.0356774081, 0.0),
    "none": (0.7975078843, 0.0370056460, -0.0003515168),
}
Tile = tuple[int, int, int, int]  # rows, columns, warps, pipeline stages
Config = Tile | str  # or "torch", or "overlap" (overlap.py)
TILES: list[Tile] = [(128, 128, 8, 3), (128, 128, 4, 2)]
_ON_GPU = tl.constexpr(os.environ.get("TRITON_INTERPRET") != "1")


@triton.jit
def tanh(x):
    if _ON_GPU:  # one instruction
        return tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    else:
        return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def gelu_and_slope(x, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):
    square = tl.minimum(x * x, 50.0)  # tanh is +-1 from here on
    gate = 0.5 + 0.5 * tanh(x * (A + square * (B + square * C)))
    y = x * gate
    return y, gate + (y - y * gate) * (2 * A + square * (6 * B + square * (10 * C)))


@triton.jit
def _epilogue(
    x, out, out_t, hidden_t, saved, bias, m, n, N,
    BACKWARD: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """What follows the matmul, for the tile x at (m, n)."""
    columns = n + tl.arange(0, x.shape[1])
    if BACKWARD:  # the chain rule; `bias` is the bias's gradient
        hidden, slope = gelu_and_slope(saved.load([m, n]).to(tl.float32), A, B, C)
        y = x * slope
        hidden += 0 * x  # or Triton works it out twice, in two layouts
        if hidden_t is None:
            saved.store([m, n], hidden.to(saved.dtype))
        else:
            hidden_t.store([n, m], hidden.to(hidden_t.dtype).T)
        if bias is not None:
            tl.atomic_add(bias + columns, tl.sum(y, 0), columns < N, sem="relaxed")
    else:
        if bias is not None:
            x += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)[None, :]
        saved.store([m, n], x.to(saved.dtype))
        y, _ = gelu_and_slope(x, A, B, C)
    y = y.to(out.dtype)
    out.store([m, n], y)
    if out_t is not None:
        out_t.store([n, m], y.T)


@triton.jit
def _gelu_matmul(
    xs, weights, out, out_t, hidden_t, saved, bias, scale, N, K,
    BACKWARD: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BY_ROWS: tl.constexpr,
):  # fmt: skip
    m, n = tl.program_id(1) * BM, tl.program_id(0) * BN
    x = tl.zeros([BM, BN], tl.float32)
    for k in range(0, K, BK):
        x = tl.dot(xs.load([m, k]), weights.load([n, k]).T if BY_ROWS else weights.load([k, n]), x)
    if scale is not None:
        x *= tl.load(scale)
    # By halves, which needs half the registers and half the shared memory.
    left, right = x.reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
    _epilogue(left, out, out_t, hidden_t, saved, bias, m, n, N, BACKWARD, A, B, C)
    _epilogue(right, out, out_t, hidden_t, saved, bias, m, n + BN // 2, N, BACKWARD, A, B, C)


def reference_gelu_matmul(
    x: Tensor, weight: Tensor, saved: Tensor, bias: Tensor | None, curve: str, backward: bool
) -> Tensor:
    """Forward: gelu(x @ weight + bias), with GELU's input left in `saved`.

    Backward: x @ weight * gelu'(saved), whose column sums are added to `bias`. `saved` then becomes
    gelu(saved), which the second layer's gradient needs.
    """
    if not backward:
        if bias is None:
            torch.mm(x, weight, out=saved)
        else:
            torch.addmm(bias.to(x.dtype), x, weight, out=saved)
        return F.gelu(saved, approximate=curve)
    out = x @ weight
    torch.ops.aten.gelu_backward(out, saved, approximate=curve, grad_input=out)
    torch.ops.aten.gelu_(saved, approximate=curve)
    if bias is not None:
        bias += out.sum(0, dtype=torch.float32)
    return out


def gelu_matmul(
    x: Tensor, weight: Tensor, saved: Tensor, bias: Tensor | None, curve: str, backward: bool,
    config: Config, scale: Tensor | None = None, transposed: tuple[Tensor, ...] = (),
) -> Tensor:  # fmt: skip
    """The same in one kernel. For FP8 the product is multiplied by `scale`. Backward then leaves
    `saved` as it is, and fills `transposed` with the transposes of the result and of gelu(saved).
    """
    if config == "torch":
        return reference_gelu_matmul(x, weight, saved, bias, curve, backward)
    out = torch.empty_like(saved, dtype=(transposed[0] if transposed else x).dtype)
    if isinstance(config, str):
        from briskgpt.engine.kernels import epilogues, overlap

        epilogue = epilogues.gelu_backward if backward else epilogues.gelu_forward
        overlap.matmul(x, weight, epilogue, out, saved, bias, *CURVES[curve])
        return out
    BM, BN, warps, stages = config
    BK = 128 // x.itemsize
    M, N = saved.shape
    bind_context(x.device)
    by_rows = weight.stride(0) == 1
    describe = TensorDescriptor.from_tensor  # tiles that overhang an edge are handled for us
    _gelu_matmul[triton.cdiv(N, BN), triton.cdiv(M, BM)](
        describe(x, [BM, BK]),
        describe(weight.T, [BN, BK]) if by_rows else describe(weight, [BK, BN]),
        describe(out, [BM, BN // 2]),
        *([describe(each, [BN // 2, BM]) for each in transposed] or [None, None]),
        describe(saved, [BM, BN // 2]), bias, scale, N, x.shape[1],
        backward, *CURVES[curve], BM, BN, BK, by_rows,
        num_warps=warps, num_stages=stages, maxnreg=min(255, 1024 // warps),  # two to an SM
    )  # fmt: skip
    return out


def best_configs(
    tokens: int, width: int, C: int, dtype: torch.dtype, overlap: bool
) -> tuple[Config, Config]:
    """The quickest forward and the quickest backward, for an MLP of this shape."""

    def trial(backward: bool, config: Config) -> Callable[[], Any]:
        new = partial(torch.randn, device="cuda", dtype=dtype)
        weight = new(C, width) / 32 if backward else (new(width, C) / 32).T
        bias = new(width).float()
        operands = new(tokens, C), weight, new(tokens, width), bias
        return partial(gelu_matmul, *operands, "tanh", backward, config)

    configs: list[Config] = ["torch"]
    if C % 8 == width % 8 == 0:  # descriptors need rows that start on 16 bytes
        configs = ["torch", "overlap"] if overlap and can_overlap(dtype) else [*TILES, "torch"]
    job = f"gelu {tokens} {C} {width} {dtype}"
    forward = fastest(f"{job} forward", {c: partial(trial, False, c) for c in configs})
    backward = fastest(f"{job} backward", {c: partial(trial, True, c) for c in configs})
    return forward, backward
