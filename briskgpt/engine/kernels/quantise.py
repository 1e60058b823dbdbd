"""Write a matrix in FP8, in both layouts, in one read. Reference: (x / scale).to(fp8).

The scale depends on the largest value, and finding that would be a second read. So a large matrix
takes its scale from a sample of its rows, with room to spare. If a value turns out not to fit, all
are written again, so nothing is ever clipped. The matrix may also be SwiGLU's result or gradient
(swiglu.py), which then never exists in bf16.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE, WARPS = 64, 4
LARGE = 2**22  # elements, from which a matrix is sampled
STRIDE = 15  # between sampled tiles of rows: odd, so that they lie anywhere in a sequence
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SPARE = {E4M3: 4.0, E5M2: 16.0}
Operand = tuple[Tensor, Tensor]  # a matrix in FP8, and the scale that it is to be multiplied by


@triton.jit
def _tile(first_row, M, N: tl.constexpr, TILE: tl.constexpr):
    rows = (first_row + tl.arange(0, TILE)[:, None]).to(tl.int64)
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    return rows, columns, (rows < M) & (columns < N)


@triton.jit
def _rounded(x):
    """Without this, the kernel that Triton 3.6 builds writes wrong transposed bytes."""
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def _values(source, d_hidden, rows, columns, inside, W: tl.constexpr, GATED: tl.constexpr):
    """A tile of the matrix or, for SwiGLU's gradient, one of each half."""
    if GATED:
        gate = tl.load(source + rows * 2 * W + columns, inside, 0.0).to(tl.float32)
        up = tl.load(source + rows * 2 * W + columns + W, inside, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        if d_hidden is None:
            tiles = (_rounded(silu * up),)
        else:
            d = tl.load(d_hidden + rows * W + columns, inside, 0.0).to(tl.float32)
            tiles = _rounded(d * up * (sigmoid + silu * (1 - sigmoid))), _rounded(d * silu)
    else:
        tiles = (tl.load(source + rows * W + columns, inside, 0.0).to(tl.float32),)
    return tiles


@triton.jit
def _quantise(
    source, d_hidden, plain, transposed, sums, found, M, stride, spare, highest,
    W: tl.constexpr, GATED: tl.constexpr, TILE: tl.constexpr, PASS: tl.constexpr,
):  # fmt: skip
    """`found` gets the scale, the sample's largest value, and any that did not fit."""
    limit = tl.load(found + 2) if PASS == "again" else tl.load(found + 1) * spare + 1e-20
    end, step = M if limit > 0 else 0, stride * TILE
    for first in tl.range(tl.program_id(1) * step, end, tl.num_programs(1) * step, num_stages=1):
        rows, columns, inside = _tile(first, M, W, TILE)
        tiles = _values(source, d_hidden, rows, columns, inside, W, GATED)
        largest = tl.max(tl.maximum(tl.abs(tiles[0]), tl.abs(tiles[len(tiles) - 1])))
        if PASS == "sample":
            tl.atomic_max(found + 1, largest, sem="relaxed")
        else:
            for half in tl.static_range(len(tiles)):
                y = (tiles[half] * (highest / limit)).to(transposed.dtype.element_ty)
                if plain is not None:
                    tl.store(plain + (rows * len(tiles) + half) * W + columns, y, inside)
                tl.store(transposed + (half * W + columns).to(tl.int64) * M + rows, y, inside)
            if PASS == "write" and sums is not None:
                part = tl.sum(tiles[0], 0, keep_dims=True)
                tl.atomic_add(sums + columns, part, columns < W, sem="relaxed")
            if PASS == "write" and largest > 1.001 * limit:
                tl.atomic_max(found + 2, largest, sem="relaxed")
            if tl.program_id(0) + first == 0:
                tl.store(found, limit / highest)


def quantise(
    x: Tensor,
    dtype: torch.dtype,
    plain: bool = True,
    sums: Tensor | None = None,
    gated: bool = False,
    d_hidden: Tensor | None = None,
) -> tuple[Any, Operand]:
    """x in FP8, if `plain`, and its transpose. FP8 matmuls read both operands by rows.

    Its columns' sums are added to `sums`.
    If `gated`, it is of swiglu.forward(x) or, given `d_hidden`, of swiglu.backward(x, d_hidden).
    x is in bf16: from fp32, the kernel that Triton 3.6 builds writes wrong bytes.
    """
    M, W = len(x), x.shape[1] // (2 if gated else 1)
    N = W if d_hidden is None else 2 * W
    out = x.new_empty(M, N, dtype=dtype) if plain else None
    transposed = x.new_empty(N, M, dtype=dtype)
    found = x.new_zeros(3, dtype=torch.float32)
    sampled = M * N >= LARGE
    tensors = x.contiguous(), d_hidden, out, transposed, sums, found
    constants = SPARE[dtype] if sampled else 1.0, torch.finfo(dtype).max, W, gated, TILE

    def launch(name: str, stride: int = 1, down: int = 2**16 - 1) -> None:
        grid = triton.cdiv(W, TILE), min(down, triton.cdiv(M, TILE * stride))
        _quantise[grid](*tensors, M, stride, *constants, name, num_warps=WARPS)

    launch("sample", STRIDE if sampled else 1)
    launch("write")
    if sampled:
        launch("again", down=32)  # few programs, since most times they have nothing to do
    return (out, found[0]), (transposed, found[0])


def matmul(a: Operand, b: Operand, bias: Tensor | None = None, precise: bool = False) -> Tensor:
    """a @ b.T + bias in bf16. A sum of very many terms needs `precise`, which gives fp32."""
    dtype = torch.float32 if precise else torch.bfloat16
    return torch._scaled_mm(a[0], b[0].T, a[1], b[1], bias, None, dtype, not precise)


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
