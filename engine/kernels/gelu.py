"""The MLP with GELU done inside its matmuls, while each tile is still in registers.

The MLP's middle is the widest activation, and a GELU of its own reads or writes it five times
a step. Plain twin: down(gelu(up(x))).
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

from engine.linear import add_product, join, total_of
from engine.tune import fastest

# Both GELUs as x * (1 + tanh(a x + b x^3 + c x^5)) / 2. The first is OpenAI's definition; the
# second is a fit to the exact curve, off by under 3e-5, far less than bf16's rounding.
CURVES = {
    "tanh": (0.7978845608, 0.0356774081, 0.0),
    "none": (0.7975078843, 0.0370056460, -0.0003515168),
}
Tile = tuple[int, int, int, int]  # rows, columns, warps, pipeline stages
TILES: list[Tile] = [(128, 128, 8, 3), (128, 128, 4, 2)]
_ON_GPU = tl.constexpr(os.environ.get("TRITON_INTERPRET") != "1")


@triton.jit
def _tanh(x):
    if _ON_GPU:  # one instruction
        return tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    else:
        return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _finish(
    x, out, turned, slopes, bias, m, n, N,
    BACKWARD: tl.constexpr, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """What follows the matmul, for the tile x at (m, n)."""
    columns = n + tl.arange(0, x.shape[1])
    if BACKWARD:  # the chain rule; `bias` is the bias's gradient
        y = x * slopes.load([m, n]).to(tl.float32)
        if bias is not None:
            tl.atomic_add(bias + columns, tl.sum(y, 0), columns < N, sem="relaxed")
    else:  # keep GELU's slope rather than its input: backward then only multiplies
        if bias is not None:
            x += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)[None, :]
        square = tl.minimum(x * x, 50.0)  # tanh is +-1 from here on
        gate = 0.5 + 0.5 * _tanh(x * (A + square * (B + square * C)))
        y = x * gate
        slope = gate + (y - y * gate) * (2 * A + square * (6 * B + square * (10 * C)))
        slopes.store([m, n], slope.to(slopes.dtype))
    y = y.to(out.dtype)
    out.store([m, n], y)
    if turned is not None:
        turned.store([n, m], y.T)


@triton.jit
def _gelu_matmul(
    xs, weights, out, turned, slopes, bias, scale, N, K,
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
    _finish(left, out, turned, slopes, bias, m, n, N, BACKWARD, A, B, C)
    _finish(right, out, turned, slopes, bias, m, n + BN // 2, N, BACKWARD, A, B, C)


def gelu_matmul(
    x: Tensor, weight: Tensor, slopes: Tensor, bias: Tensor | None, curve: str | None, tile: Tile,
    scale: Tensor | None = None, turned: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """gelu(x @ weight + bias), filling `slopes`; with no curve, x @ weight * slopes.

    For FP8, the product is multiplied by `scale`, and the result's transpose fills `turned`.
    """
    (BM, BN, warps, stages), BK, (M, N) = tile, 128 // x.itemsize, slopes.shape
    out, by_rows = torch.empty_like(slopes, dtype=x.dtype), weight.stride(0) == 1
    describe = TensorDescriptor.from_tensor  # tiles that overhang an edge are handled for us
    _gelu_matmul[triton.cdiv(N, BN), triton.cdiv(M, BM)](
        describe(x, [BM, BK]),
        describe(weight.T, [BN, BK]) if by_rows else describe(weight, [BK, BN]),
        describe(out, [BM, BN // 2]), None if turned is None else describe(turned, [BN // 2, BM]),
        describe(slopes, [BM, BN // 2]), bias, scale, N, x.shape[1],
        not curve, *CURVES[curve or "tanh"], BM, BN, BK, by_rows,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None,
        curve: str, tiles: tuple[Tile, Tile], x: Tensor,
    ) -> Tensor:  # fmt: skip
        rows = x.flatten(0, -2).contiguous()
        slopes = x.new_empty(len(rows), len(up))
        middle = gelu_matmul(rows, up.T, slopes, up_bias, curve, tiles[0])
        ctx.save_for_backward(rows, middle, slopes)
        ctx.fixed = up, up_bias, down, down_bias, tiles[1], x.shape
        return F.linear(middle.view(*x.shape[:-1], -1), down, down_bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, middle, slopes = ctx.saved_tensors
        up, up_bias, down, down_bias, tile, shape = ctx.fixed
        dy = join([grad.contiguous()], total_of(down_bias), kernels=True)
        add_product(total_of(down), dy.T, middle)
        d_middle = gelu_matmul(dy, down, slopes, total_of(up_bias), None, tile)
        add_product(total_of(up), d_middle.T, x)
        return *[None] * 6, (d_middle @ up).view(shape)


mlp = _MLP.apply


def best_tiles(tokens: int, C: int, width: int) -> tuple[Tile, Tile] | None:
    """The quickest tiles for forward and backward, or None if torch's own kernels win."""

    def trial(forward: Tile | None, backward: Tile | None) -> Callable[[], Any]:
        new = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
        x, up, down, slopes = new(tokens, C), new(width, C) / 32, new(C, width), new(tokens, width)

        def run() -> None:
            if forward:
                gelu_matmul(x, up.T, slopes, None, "tanh", forward)
            if backward:
                gelu_matmul(x, down, slopes, None, None, backward)
            if not (forward or backward):
                F.gelu(x @ up.T, approximate="tanh")
                torch.ops.aten.gelu_backward(x @ down, slopes, approximate="tanh")

        return run

    if C % 8 or width % 8:  # descriptors need rows that start on 16 bytes
        return None
    job = f"gelu {tokens} {C} {width}"
    forward = fastest(f"{job} forward", {t: partial(trial, t, None) for t in TILES})
    backward = fastest(f"{job} backward", {t: partial(trial, None, t) for t in TILES})
    ours: Any = forward, backward
    return fastest(job, {ours: partial(trial, *ours), None: partial(trial, None, None)})
