"""Causal flash attention, forward and backward. Reference: engine.attention.formula.

The formula writes a T x T matrix of scores to memory and reads it back. Here a program holds a
tile of queries, walks over the keys a tile at a time, and never stores a score. Softmax needs a
row's maximum and sum, which are not known until the end; so it keeps running ones, and rescales
what it has gathered whenever the maximum rises. Backward computes the scores again, from the
one number per row that forward kept. (The method is FlashAttention-2's.)

With packed examples, `starts` and `ends` give the bounds of each position's own example, and the
walks skip the tiles that lie outside them.

With grouped-query attention, GROUP heads of queries read one head of keys and values.

Exponentials are in base 2, which the hardware has, so scores carry a factor log2(e).
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Positions that a program owns, positions that it walks over at a time, pipeline stages, and
# registers a thread (168 lets three programs share a multiprocessor, on any GPU).
FORWARD, QUERIES, KEYS = (64, 64, 3, None), (64, 64, 2, None), (64, 64, 2, 168)
SMALL = 32, 32, 2, None  # for fp32 and for wide heads, whose tiles take more shared memory
# With grouped heads a tile of keys has a long walk, and the GPU would idle while the last ones end.
# So this many sequences start their longest walks together. More would not fit in the cache.
TOGETHER = 8
LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def _own_head(H: tl.constexpr):
    """This program's sequence and head, of H."""
    together = tl.num_programs(0) // H
    return tl.program_id(2) * together + tl.program_id(0) // H, tl.program_id(0) % H


@triton.jit
def _tile(tensor, strides, head, at, D: tl.constexpr):
    """Pointers to positions `at` of one sequence's head, in a (B, H, T, D) tensor."""
    tensor += head[0].to(tl.int64) * strides[0] + head[1] * strides[1]
    return tensor + (at[:, None] * strides[2] + tl.arange(0, D)[None, :])


@triton.jit
def _load(tensor, strides, head, at, end, D: tl.constexpr):
    """Positions from `end` on read as zero. It is None if no tile reaches past the last one."""
    pointers = _tile(tensor, strides, head, at, D)
    return tl.load(pointers) if end is None else tl.load(pointers, at[:, None] < end, 0.0)


@triton.jit
def _per_row(tensor, head, H, OWN: tl.constexpr):
    """A head, in a tensor with one number for each row, padded to whole tiles."""
    return tensor + (head[0] * H + head[1]) * tl.num_programs(1) * OWN


@triton.jit
def _bounds(tensor, head, at, T):
    """A sequence's `starts` or `ends`, at positions `at`."""
    return tl.load(tensor + head[0] * T + tl.minimum(at, T - 1))


@triton.jit
def _attention_forward(
    Q, K, V, Y, log_sums, starts, sq, sk, sv, sy, T, end, scale,
    H: tl.constexpr, D: tl.constexpr, GROUP: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * OWN  # the longest walks start first
    rows = first + tl.arange(0, OWN)
    h = _own_head(H)
    kv = h[0], h[1] // GROUP
    q = _load(Q, sq, h, rows, end, D)
    earliest = 0
    if starts is not None:
        own_start = _bounds(starts, h, rows, T)
        earliest = _bounds(starts, h, first, T) // STEP * STEP
    top = tl.full([OWN], -1e30, tl.float32)  # each row's highest score so far
    total = tl.zeros([OWN], tl.float32)  # its sum of 2^(score - top)
    y = tl.zeros([OWN, D], tl.float32)  # its values, weighted by the same
    # First the keys that are all in the past, then those on the diagonal, which need a mask.
    for diagonal in tl.static_range(2):
        for start in range(first if diagonal else earliest, first + OWN * diagonal, STEP):
            columns = start + tl.arange(0, STEP)
            scores = tl.dot(q, _load(K, sk, kv, columns, end, D).T)
            if diagonal:
                scores = tl.where(rows[:, None] >= columns[None, :], scores, -float("inf"))
            if starts is not None:
                scores = tl.where(own_start[:, None] <= columns[None, :], scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * (scale * LOG2E))
            p = tl.exp2(scores * (scale * LOG2E) - new_top[:, None])
            shrink = tl.exp2(top - new_top)
            total = total * shrink + tl.sum(p, 1)
            y = tl.dot(p.to(q.dtype), _load(V, sv, kv, columns, end, D), y * shrink[:, None])
            top = new_top
    tl.store(_tile(Y, sy, h, rows, D), y / total[:, None], rows[:, None] < T)
    tl.store(_per_row(log_sums, h, H, OWN) + rows, top + tl.log2(total))


@triton.jit
def _attention_queries(
    Q, K, V, Y, dY, dQ, log_sums, means, starts, sq, sk, sv, sy, sd, sg, T, end, scale,
    H: tl.constexpr, D: tl.constexpr, GROUP: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The queries' gradient, by the same walk as forward."""
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * OWN
    rows = first + tl.arange(0, OWN)
    h = _own_head(H)
    kv = h[0], h[1] // GROUP
    q, dy = _load(Q, sq, h, rows, end, D), _load(dY, sd, h, rows, end, D)
    log_sum = tl.load(_per_row(log_sums, h, H, OWN) + rows)
    # Softmax's gradient is p * (dp - mean), where mean = sum(p * dp), which equals sum(y * dy).
    mean = tl.sum(_load(Y, sy, h, rows, end, D).to(tl.float32) * dy.to(tl.float32), 1)
    tl.store(_per_row(means, h, H, OWN) + rows, mean)
    earliest = 0
    if starts is not None:
        own_start = _bounds(starts, h, rows, T)
        earliest = _bounds(starts, h, first, T) // STEP * STEP
    dq = tl.zeros([OWN, D], tl.float32)
    for diagonal in tl.static_range(2):
        for start in range(first if diagonal else earliest, first + OWN * diagonal, STEP):
            columns = start + tl.arange(0, STEP)
            k, v = _load(K, sk, kv, columns, end, D), _load(V, sv, kv, columns, end, D)
            p = tl.exp2(tl.dot(q, k.T) * (scale * LOG2E) - log_sum[:, None])
            if diagonal:
                p = tl.where(rows[:, None] >= columns[None, :], p, 0.0)
            if starts is not None:
                p = tl.where(own_start[:, None] <= columns[None, :], p, 0.0)
            d_scores = p * (tl.dot(dy, v.T) - mean[:, None])
            dq = tl.dot(d_scores.to(q.dtype), k, dq)
    tl.store(_tile(dQ, sg, h, rows, D), dq * scale, rows[:, None] < T)


@triton.jit
def _attention_keys(
    Q, K, V, dY, dK, dV, log_sums, means, ends, sq, sk, sv, sd, sg, T, end, scale,
    H: tl.constexpr, D: tl.constexpr, GROUP: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The keys' and values' gradients: own a tile of keys, and walk over the later queries."""
    first = tl.program_id(1) * OWN
    columns = first + tl.arange(0, OWN)
    kv = _own_head(H // GROUP)
    k, v = _load(K, sk, kv, columns, end, D), _load(V, sv, kv, columns, end, D)
    dk, dv = tl.zeros([OWN, D], tl.float32), tl.zeros([OWN, D], tl.float32)
    latest = T
    if ends is not None:
        own_end = _bounds(ends, kv, columns, T)
        latest = _bounds(ends, kv, first + OWN - 1, T)
    for later in tl.static_range(2):
        # The group's heads take turns in one loop. A loop around it would run out of registers.
        start, stop = first + OWN * later, latest if later else tl.minimum(first + OWN, T)
        for turn in range(tl.cdiv(stop - start, STEP) * GROUP):
            h = kv[0], kv[1] * GROUP + turn % GROUP
            rows = start + turn // GROUP * STEP + tl.arange(0, STEP)
            q, dy = _load(Q, sq, h, rows, end, D), _load(dY, sd, h, rows, end, D)
            log_sum = tl.load(_per_row(log_sums, h, H, OWN) + rows)
            mean = tl.load(_per_row(means, h, H, OWN) + rows)
            p = tl.exp2(tl.dot(k, q.T) * (scale * LOG2E) - log_sum[None, :])  # (keys, queries)
            if not later:
                p = tl.where(rows[None, :] >= columns[:, None], p, 0.0)
            if ends is not None:
                p = tl.where(rows[None, :] < own_end[:, None], p, 0.0)
            p = p.to(k.dtype)  # now, to free registers
            dv = tl.dot(p, dy, dv)
            d_scores = p * (tl.dot(v, dy.T) - mean[None, :]).to(k.dtype)
            dk = tl.dot(d_scores, q, dk)
    tl.store(_tile(dK, sg, kv, columns, D), dk * scale, columns[:, None] < T)
    tl.store(_tile(dV, sg, kv, columns, D), dv, columns[:, None] < T)


def _launch(kernel: Any, tile: tuple[Any, ...], tensors: list[Any], strided: list[Tensor]) -> None:
    """One program for each tile of each head of its result, which is the last of `strided`."""
    B, H, T, D = strided[-1].shape
    group = tensors[0].shape[1] // tensors[1].shape[1]
    own, step, stages, registers = tile if D * tensors[0].itemsize <= 128 else SMALL
    together = math.gcd(B, TOGETHER) if group > 1 else 1
    kernel[together * H, triton.cdiv(T, own), B // together](
        *tensors, *(t.stride()[:3] for t in strided), T, T if T % own else None, D**-0.5,
        tensors[0].shape[1], D, group, own, step, num_warps=4, num_stages=stages, maxnreg=registers,
    )  # fmt: skip


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, starts: Any, ends: Any) -> Tensor:
        B, H, T, D = q.shape
        # Laid out as (B, T, H, D), so that joining the heads copies nothing.
        y = q.new_empty_strided(q.shape, (T * H * D, D, H * D, 1))
        log_sums = q.new_empty(B, H, triton.cdiv(T, FORWARD[0]) * FORWARD[0], dtype=torch.float32)
        _launch(_attention_forward, FORWARD, [q, k, v, y, log_sums, starts], [q, k, v, y])
        ctx.save_for_backward(q, k, v, y, log_sums, starts, ends)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        q, k, v, y, log_sums, starts, ends = ctx.saved_tensors
        B, H, T, D = q.shape
        dy = dy if dy.stride(-1) == 1 else dy.contiguous()
        heads = [H, k.shape[1], k.shape[1]]
        if q.stride(2) == sum(heads) * D:  # side by side, as the layer that made them wants them
            dq, dk, dv = q.new_empty(B, T, sum(heads), D).transpose(1, 2).split(heads, 1)
        else:
            dq, dk, dv = map(torch.empty_like, (q, k, k))
        means = torch.empty_like(log_sums)
        queries = [q, k, v, y, dy, dq]
        _launch(_attention_queries, QUERIES, [*queries, log_sums, means, starts], queries)
        keys = [q, k, v, dy, dk]  # dv has dk's strides
        _launch(_attention_keys, KEYS, [*keys, dv, log_sums, means, ends], keys)
        return dq, dk, dv, None, None


def supports(q: Tensor, k: Tensor, v: Tensor, grouped: bool = False) -> bool:
    if q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or q.shape[-1] not in (16, 32, 64, 128):
        return False
    group = q.shape[1] // k.shape[1] if grouped else 1
    return q.shape == (len(k), k.shape[1] * group, *k.shape[2:])


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None = None, ends: Tensor | None = None
) -> Tensor:
    """Causal attention of q, k and v, each (B, H, T, D). The bounds are int32, (B, T)."""
    q, k, v = (t if t.stride(-1) == 1 else t.contiguous() for t in (q, k, v))
    return _FlashAttention.apply(q, k, v, starts, ends)
