"""A residual add, the bias before it and the LayerNorm or RMSNorm after it: one kernel each way.

Reference: total = x + (branch + bias); norm(total).

Both start from the last rows, which the kernel before them has left in the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

FORWARD_TILE, BACKWARD_TILE = 2048, 4096  # values that a program holds at once
PROGRAMS_PER_SM = 2


@triton.jit
def _row(pointer, columns, C: tl.constexpr):
    return tl.load(pointer + columns, columns < C, 0.0).to(tl.float32)


@triton.jit
def _add_norm(
    xs, branches, branch_bias, gain, shift, totals, ys, stats, N, eps,
    CENTRE: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, inside = rows * C + columns, (rows < N) & (columns < C)
    x = tl.load(xs + at, inside, 0.0).to(tl.float32)
    if branches is not None:
        x += tl.load(branches + at, inside, 0.0).to(tl.float32)
        if branch_bias is not None:
            x += _row(branch_bias, columns, C)
        tl.store(totals + at, x, inside)
    if CENTRE:
        mean = tl.sum(x, 1, keep_dims=True) / C
        x = tl.where(inside, x - mean, 0.0)
        tl.store(stats + rows * 2, mean, rows < N)
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / C + eps)
    y = x * rstd * _row(gain, columns, C)
    if shift is not None:
        y += _row(shift, columns, C)
    tl.store(ys + at, y, inside)
    tl.store(stats + rows * 2 + 1, rstd, rows < N)


@triton.jit
def _add_norm_backward(
    totals, stats, gain, d_totals, dys, dxs, d_branches, d_gain, d_shift, d_bias, N,
    CENTRE: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)[None, :]
    g = _row(gain, columns, C)
    # A program takes many rows, so it can sum the vectors' gradients in registers.
    gain_sum = tl.zeros([1, BLOCK], tl.float32)
    shift_sum = tl.zeros([1, BLOCK], tl.float32)
    bias_sum = tl.zeros([1, BLOCK], tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, N, tl.num_programs(0) * ROWS, num_stages=3):
        rows = (N - 1) // ROWS * ROWS - first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        at, inside = rows * C + columns, (rows < N) & (columns < C)
        mean = tl.load(stats + rows * 2, rows < N, 0.0) if CENTRE else 0.0
        rstd = tl.load(stats + rows * 2 + 1, rows < N, 0.0)
        unit = (tl.load(totals + at, inside, 0.0).to(tl.float32) - mean) * rstd
        dy = tl.load(dys + at, inside, 0.0).to(tl.float32)
        dx = tl.zeros([ROWS, BLOCK], tl.float32)
        if d_totals is not None:  # from the residual stream
            dx = tl.load(d_totals + at, inside, 0.0).to(tl.float32)
        # The norm ignores a shift or a stretch of its input: take those directions out.
        d_unit = dy * g
        shift = tl.sum(d_unit, 1, keep_dims=True) / C if CENTRE else 0.0
        stretch = tl.sum(d_unit * unit, 1, keep_dims=True) / C
        dx += (d_unit - shift - unit * stretch) * rstd
        tl.store(dxs + at, dx, inside)
        if d_branches is not None:
            tl.store(d_branches + at, dx, inside)
        gain_sum += tl.sum(dy * unit, 0, keep_dims=True)
        shift_sum += tl.sum(dy, 0, keep_dims=True)
        bias_sum += tl.sum(dx, 0, keep_dims=True)
    if d_gain is not None:
        tl.atomic_add(d_gain + columns, gain_sum, columns < C, sem="relaxed")
    if d_shift is not None:
        tl.atomic_add(d_shift + columns, shift_sum, columns < C, sem="relaxed")
    if d_bias is not None:
        tl.atomic_add(d_bias + columns, bias_sum, columns < C, sem="relaxed")


def _tile(x: Tensor, values: int) -> tuple[int, dict[str, int]]:
    C = x.shape[-1]
    block = triton.next_power_of_2(C)
    warps = min(16, max(2, block // 256))
    rows = max(1, values // block)
    return x.numel() // C, {"C": C, "ROWS": rows, "BLOCK": block, "num_warps": warps}


def forward(
    x: Tensor,
    branch: Tensor | None,
    bias: Tensor | None,
    gain: Tensor,
    shift: Tensor | None,
    eps: float,
    centre: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """x + branch + bias, its norm in `dtype`, and each row's mean and 1 / standard deviation."""
    N, tile = _tile(x, FORWARD_TILE)
    total = x if branch is None else torch.empty_like(x)
    y = torch.empty_like(x, dtype=dtype)
    stats = x.new_empty(N, 2, dtype=torch.float32)
    grid = (triton.cdiv(N, tile["ROWS"]),)
    _add_norm[grid](x, branch, bias, gain, shift, total, y, stats, N, eps, centre, **tile)
    return total, y, stats


def backward(
    total: Tensor,
    stats: Tensor,
    gain: Tensor,
    d_total: Tensor | None,
    dy: Tensor,
    sums: list[Tensor | None],
    centre: bool,
    branch_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and the branch. The gain's, the shift's and the bias's go to `sums`."""
    N, tile = _tile(total, BACKWARD_TILE)
    dx = torch.empty_like(total)
    rounded = None if branch_dtype == dx.dtype else torch.empty_like(dx, dtype=branch_dtype)
    sms = torch.cuda.get_device_properties(dx.device).multi_processor_count if dx.is_cuda else 1
    grid = (min(sms * PROGRAMS_PER_SM, triton.cdiv(N, tile["ROWS"])),)
    _add_norm_backward[grid](total, stats, gain, d_total, dy, dx, rounded, *sums, N, centre, **tile)
    return dx, dx if rounded is None else rounded
