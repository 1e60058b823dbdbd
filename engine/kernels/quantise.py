"""Write a matrix in FP8, in both layouts, in one read. Reference: (x / scale).to(fp8).

The scale depends on the largest value, and finding that would be a second read. So a large matrix
takes its scale from a sample of its rows, with room to spare. If a value turns out not to fit, all
are written again, so nothing is ever clipped. The matrix may also be SwiGLU's result or gradient
(swiglu.py), which then never exists in bf16.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE, WARPS = 64, 4
LARGE = 2**22  # elements, from which a matrix is sampled
STRIDE = 15  # between sampled tiles of rows: odd, so that they lie anywhere in a sequence
SPARE = {torch.float8_e4m3fn: 4.0, torch.float8_e5m2: 16.0}


@triton.jit
def _tile(first_row, M, N: tl.constexpr, TILE: tl.constexpr):
    rows = first_row.to(tl.int64) + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    return rows, columns, (rows < M) & (columns < N)


@triton.jit
def _values(source, d_hidden, rows, columns, inside, N: tl.constexpr, GATED: tl.constexpr):
    if GATED:
        W: tl.constexpr = N if d_hidden is None else N // 2
        gate = tl.load(source + rows * 2 * W + columns % W, inside, 0.0).to(tl.float32)
        up = tl.load(source + rows * 2 * W + columns % W + W, inside, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        if d_hidden is None:
            x = silu * up
        else:
            slope = tl.where(columns < W, up * (sigmoid + silu * (1 - sigmoid)), silu)
            x = slope * tl.load(d_hidden + rows * W + columns % W, inside, 0.0)
        # Without this rounding, the kernel that Triton 3.6 builds writes wrong transposed bytes.
        x = x.to(tl.bfloat16).to(tl.float32)
    else:
        x = tl.load(source + rows * N + columns, inside, 0.0).to(tl.float32)
    return x


@triton.jit
def _quantise(
    source, d_hidden, plain, transposed, found, M, stride, spare, highest,
    N: tl.constexpr, GATED: tl.constexpr, TILE: tl.constexpr, PASS: tl.constexpr,
):  # fmt: skip
    """`found` gets the scale, the sample's largest value, and any that did not fit."""
    rows, columns, inside = _tile(tl.program_id(1) * stride * TILE, M, N, TILE)
    if PASS == "sample":
        x = _values(source, d_hidden, rows, columns, inside, N, GATED)
        tl.atomic_max(found + 1, tl.max(tl.abs(x)), sem="relaxed")
    else:
        limit = tl.load(found + 2) if PASS == "again" else tl.load(found + 1) * spare + 1e-20
        if limit > 0:
            x = _values(source, d_hidden, rows, columns, inside, N, GATED)
            x *= highest / limit
            if PASS == "write":
                largest = tl.max(tl.abs(x)) / highest
                if largest > 1.001:
                    tl.atomic_max(found + 2, largest * limit, sem="relaxed")
            y = x.to(plain.dtype.element_ty)
            tl.store(plain + rows * N + columns, y, inside)
            tl.store(transposed + columns.to(tl.int64) * M + rows, y, inside)
            if tl.program_id(0) + tl.program_id(1) == 0:
                tl.store(found, limit / highest)


def quantise(
    x: Tensor, dtype: torch.dtype, gated: bool = False, d_hidden: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """x / scale, the same transposed, and the scale. FP8 matmuls read both operands by rows.

    If `gated`, it is of swiglu.forward(x) or, given `d_hidden`, of swiglu.backward(x, d_hidden).
    x is in bf16: from fp32, the kernel that Triton 3.6 builds writes wrong bytes.
    """
    M, N = len(x), x.shape[1] // (2 if gated and d_hidden is None else 1)
    plain, transposed = x.new_empty(M, N, dtype=dtype), x.new_empty(N, M, dtype=dtype)
    found = x.new_zeros(3, dtype=torch.float32)
    sampled = M * N >= LARGE
    tensors = x.contiguous(), d_hidden, plain, transposed, found
    constants = SPARE[dtype] if sampled else 1.0, torch.finfo(dtype).max, N, gated, TILE

    def launch(name: str, stride: int = 1) -> None:
        grid = triton.cdiv(N, TILE), triton.cdiv(M, TILE * stride)
        _quantise[grid](*tensors, M, stride, *constants, name, num_warps=WARPS)

    launch("sample", STRIDE if sampled else 1)
    launch("write")
    if sampled:
        launch("again")
    return plain, transposed, found[0]


@triton.jit
def _transpose(source, transposed, M, N: tl.constexpr, TILE: tl.constexpr):
    rows, columns, inside = _tile(tl.program_id(1) * TILE, M, N, TILE)
    x = tl.load(source + rows * N + columns, inside)
    tl.store(transposed + columns.to(tl.int64) * M + rows, x, inside)


def transpose(x: Tensor) -> Tensor:
    """x.T.contiguous(), of a contiguous matrix in FP8."""
    M, N = x.shape
    out = x.new_empty(N, M)
    grid = triton.cdiv(N, 128), triton.cdiv(M, 128)
    _transpose[grid](x.view(torch.uint8), out.view(torch.uint8), M, N, 128, num_warps=8)
    return out
