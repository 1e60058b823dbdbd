"""Kernels for sampling one token. Each does so little that launching it is most of its cost, so
a block's dozen steps become five. Reference: the model's own layers, and Cache.attend.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MAX_ROWS = 16  # with more samples than this, torch's matmuls are the better ones
KEYS, KEY_WARPS = 256, 8


class Norm(NamedTuple):
    gain: Tensor
    shift: Tensor | None
    eps: float
    centre: bool = True  # LayerNorm; without it, RMSNorm


class Rope(NamedTuple):
    """What happens to the new query and key: any RMSNorm, then a rotation. Each angle is (D/2,)."""

    cos: Tensor
    sin: Tensor
    q_norm: Norm | None = None
    k_norm: Norm | None = None


def _tile(M: int, K: int) -> tuple[int, int, int]:
    """The outputs that a program makes, the columns in a chunk, and its warps.

    As few warps as can hold the weights in registers: more would crowd out the next kernel.
    """
    if M == 1:
        return (2, 256, 1) if K <= 1024 else (2, 1024, 4)
    if K <= 2048:
        return (16, 256, 4) if K <= 768 else (32, 256, 8)
    return 8, 1024, 4 if K <= 3072 else 8


def _overlaps(x: Tensor) -> bool:
    """Programmatic dependent launch: from capability 9.0 a kernel starts before the last ends."""
    return x.is_cuda and torch.cuda.get_device_capability(x.device) >= (9, 0)


@triton.jit
def _chunks(pointer, rows, count, K: tl.constexpr, BK: tl.constexpr):
    """Some rows of a (count, K) matrix, as a tuple of BK columns each."""
    chunks = ()
    for start in tl.static_range(0, K, BK):
        k = start + tl.arange(0, BK)[None, :]
        inside = (rows[:, None] < count) & (k < K)
        chunks += (tl.load(pointer + rows[:, None] * K + k, inside, 0.0),)
    return chunks


@triton.jit
def _moments(x, eps, CENTRE: tl.constexpr, K: tl.constexpr, BK: tl.constexpr):
    """Each row's mean, and one over its standard deviation."""
    total, squares = tl.zeros(x[0].shape, tl.float32), tl.zeros(x[0].shape, tl.float32)
    mean = tl.zeros([1, 1], tl.float32)
    if CENTRE:
        for i in tl.static_range(len(x)):
            total += x[i]
        mean = tl.sum(total, 1, keep_dims=True) / K
    for i in tl.static_range(len(x)):
        off = tl.where(i * BK + tl.arange(0, BK)[None, :] < K, x[i] - mean, 0.0)
        squares += off * off
    return mean, tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / K + eps)


@triton.jit
def _decode_linear(
    xs, weights, bias, gain, shift, residual, out, M, eps,
    N: tl.constexpr, K: tl.constexpr, CENTRE: tl.constexpr, ACTIVATION: tl.constexpr,
    OVERLAP: tl.constexpr, ROWS: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    SPLIT: tl.constexpr,
):  # fmt: skip
    if OVERLAP:
        gdc_launch_dependents()
    rows, outputs = tl.arange(0, ROWS), tl.program_id(0) * BN + tl.arange(0, BN)
    at, inside = rows[:, None] * N + outputs[None, :], (rows[:, None] < M) & (outputs[None, :] < N)
    # The time goes in waits for memory, so there are only two. The weights do not depend on the
    # kernel before this one: they all come while it finishes.
    w = _chunks(weights, outputs, N, K, BK)
    gains = None if gain is None else _chunks(gain, tl.arange(0, 1), 1, K, BK)
    shifts = None if shift is None else _chunks(shift, tl.arange(0, 1), 1, K, BK)
    offset = 0.0 if bias is None else tl.load(bias + outputs, outputs < N, 0.0)[None, :]
    if OVERLAP:
        gdc_wait()
    x = _chunks(xs, rows, M, K, BK)
    stream = 0.0 if residual is None else tl.load(residual + at, inside, 0.0)

    if gain is not None:  # every program works out the norm for itself
        mean, rstd = _moments(x, eps, CENTRE, K, BK)
    # One row is too little for the tensor cores. With more, each warp sums some of the columns.
    y = tl.zeros([BN, BK] if ROWS == 1 else [SPLIT, ROWS, BN], tl.float32)
    for i in tl.static_range(len(x)):
        left = x[i].to(tl.float32) if gain is None else (x[i] - mean) * rstd * gains[i]
        if shift is not None:
            left += shifts[i]
        if ROWS == 1:
            y += left * w[i]
        else:
            parts = left.to(w[i].dtype).reshape(ROWS, SPLIT, BK // SPLIT).permute(1, 0, 2)
            y = tl.dot(parts, w[i].reshape(BN, SPLIT, BK // SPLIT).permute(1, 2, 0), y)
    y = (tl.sum(y, 1)[None, :] if ROWS == 1 else tl.sum(y, 0)) + offset
    if ACTIVATION == "tanh":
        y *= tl.sigmoid(1.5957691216 * (y + 0.044715 * y * y * y))
    if ACTIVATION == "none":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067812)
    if ACTIVATION == "swiglu":
        gate, up = y.reshape(ROWS, BN // 2, 2).split()
        pairs = tl.program_id(0) * (BN // 2) + tl.arange(0, BN // 2)[None, :]
        wanted = (rows[:, None] < M) & (pairs < N // 2)
        tl.store(out + rows[:, None] * (N // 2) + pairs, gate * tl.sigmoid(gate) * up, wanted)
    else:
        tl.store(out + at, y + stream, inside)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Norm | None = None,
    activation: str = "",
    residual: Tensor | None = None,
) -> Tensor:
    """residual + activation(linear(norm(x))), for a few rows.

    `activation` is F.gelu's `approximate`, "" for none, or "swiglu" for outputs that alternate
    between gate and up.
    """
    N, K = weight.shape
    M = x.numel() // K
    out = x.new_empty(*x.shape[:-1], N // 2 if activation == "swiglu" else N)
    BN, BK, warps = _tile(M, K)
    gain, shift, eps, centre = norm or (None, None, 0.0, False)
    residual = None if residual is None else residual.expand_as(out).contiguous()
    _decode_linear[(triton.cdiv(N, BN),)](
        x.contiguous(), weight, bias, gain, shift, residual, out, M, eps,
        N, K, centre, activation, _overlaps(x), 1 if M == 1 else MAX_ROWS, BN, BK, warps,
        num_warps=warps, launch_pdl=_overlaps(x),
    )  # fmt: skip
    return out


@triton.jit
def _past(keys, values, start, length, D: tl.constexpr, KEYS: tl.constexpr):
    t = start + tl.arange(0, KEYS)[:, None]
    at = t * D + tl.arange(0, D)[None, :]
    return tl.load(keys + at, t < length, 0.0), tl.load(values + at, t < length, 0.0)


@triton.jit
def _head(pointer, cos, sin, gain, eps, D: tl.constexpr):
    """One query or key, after any norm and rotation."""
    d = tl.arange(0, D)
    x = tl.load(pointer + d).to(tl.float32)
    if cos is not None:
        other = (d + D // 2) % D
        partner = tl.load(pointer + other).to(tl.float32)
        if gain is not None:
            rstd = tl.rsqrt(tl.sum(x * x, 0) / D + eps)
            x *= rstd * tl.load(gain + d)
            partner *= rstd * tl.load(gain + other)
        partner = tl.where(d < D // 2, -partner, partner)
        x = x * tl.load(cos + d % (D // 2)) + partner * tl.load(sin + d % (D // 2))
    return x


@triton.jit
def _decode_attention(
    Q, K, V, keys, values, position, out, cos, sin, q_gain, k_gain, eps, sq, sk, sv, scale, size,
    GROUP: tl.constexpr, D: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if OVERLAP:
        gdc_launch_dependents()
    h, b, H, d = tl.program_id(0), tl.program_id(1), tl.num_programs(0), tl.arange(0, D)
    head = ((b * H + h) // GROUP).to(tl.int64) * size * D
    keys, values, length = keys + head, values + head, tl.load(position).to(tl.int32)
    # These and `position` were written before this token's first block began: no need to wait.
    past_k, past_v = _past(keys, values, 0, length, D, KEYS)
    if OVERLAP:
        gdc_wait()
    q = _head(Q + b * sq[0] + h * sq[1], cos, sin, q_gain, eps, D) * scale
    k = _head(K + b * sk[0] + h // GROUP * sk[1], cos, sin, k_gain, eps, D)
    v = tl.load(V + b * sv[0] + h // GROUP * sv[1] + d)
    tl.store(keys + length * D + d, k)
    tl.store(values + length * D + d, v)
    # A running softmax, as in attention.py, that starts from the new token itself.
    top, total, y = tl.sum(q * k, 0), 1.0, v.to(tl.float32)
    for start in range(0, length, KEYS):
        ahead_k, ahead_v = _past(keys, values, start + KEYS, length, D, KEYS)
        seen = start + tl.arange(0, KEYS) < length
        scores = tl.where(seen, tl.sum(past_k * q[None, :], 1), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        p, shrink = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * shrink + tl.sum(p, 0)
        y = y * shrink + tl.sum(p[:, None] * past_v, 0)
        top, past_k, past_v = new_top, ahead_k, ahead_v
    tl.store(out + (b * H + h) * D + d, y / total)


def attend(
    q: Tensor, k: Tensor, v: Tensor, memory: Tensor, position: Tensor, rope: Rope | None = None
) -> Tensor:
    """Write k and v (B, H, 1, D) into `memory` at `position`, and attend up to there."""
    B, H, _, D = q.shape
    out = q.new_empty(q.shape)
    keys = min(KEYS, KEYS * 64 // D, triton.next_power_of_2(memory.shape[3]))
    cos, sin, q_norm, k_norm = rope or (None, None, None, None)
    gains = (q_norm.gain, k_norm.gain, q_norm.eps) if q_norm and k_norm else (None, None, 0.0)
    _decode_attention[H, B](
        q, k, v, *memory, position, out, cos, sin, *gains,
        *(t.stride()[:2] for t in (q, k, v)), D**-0.5,
        memory.shape[3], H // k.shape[1], D, keys, _overlaps(q),
        num_warps=KEY_WARPS, launch_pdl=_overlaps(q),
    )  # fmt: skip
    return out
