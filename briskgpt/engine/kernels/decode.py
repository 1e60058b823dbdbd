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
KEY_WARPS, DEPTH = 8, 8  # attention's warps, and the keys that a lane of it takes at a time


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


def _tile(M: int, N: int, K: int) -> tuple[int, int, int]:
    """The outputs that a program makes, the columns in a chunk, and its warps.

    As few warps as can hold the weights in registers: more would crowd out the next kernel.
    """
    if M == 1 and N > 1024 and K <= 768:
        return 4, 256, 1
    if M == 1:
        return (2, 256, 1) if K <= 1024 else (2, 1024, 4)
    if K <= 2048:
        return (16, 256, 4) if K <= 768 else (32, 256, 8)
    return 8, 1024, 4 if K <= 3072 else 8


def overlaps(x: Tensor) -> bool:
    """Programmatic dependent launch: from capability 9.0 a kernel starts before the last ends."""
    return x.is_cuda and torch.cuda.get_device_capability(x.device) >= (9, 0)


@triton.jit
def _chunks(pointer, rows, count, K: tl.constexpr, BK: tl.constexpr, EVICT: tl.constexpr):
    """Some rows of a (count, K) matrix, as a tuple of BK columns each."""
    chunks = ()
    for start in tl.static_range(0, K, BK):
        k = start + tl.arange(0, BK)[None, :]
        inside = (rows[:, None] < count) & (k < K)
        chunks += (tl.load(pointer + rows[:, None] * K + k, inside, 0.0, eviction_policy=EVICT),)
    return chunks


@triton.jit
def _dots(a, b):
    """The dot product of each row of a with b's, or with b's only one."""
    total = a[0].to(tl.float32) * b[0]
    for i in tl.static_range(1, len(a)):
        total += a[i].to(tl.float32) * b[i]
    return tl.sum(total, 1)


@triton.jit
def _moments(x, eps, CENTRE: tl.constexpr, K: tl.constexpr):
    """Each row's mean, and one over its standard deviation. Neither sum waits for the other."""
    mean = 0.0
    if CENTRE:
        total = x[0].to(tl.float32)
        for i in tl.static_range(1, len(x)):
            total += x[i]
        mean = tl.sum(total, 1)[:, None] / K
    return mean, tl.rsqrt(tl.maximum(_dots(x, x)[:, None] / K - mean * mean, 0.0) + eps)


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
    # kernel before this one: they all come while it finishes. They leave the cache to the keys.
    w = _chunks(weights, outputs, N, K, BK, "evict_first")
    gains = None if gain is None else _chunks(gain, tl.arange(0, 1), 1, K, BK, "")
    shifts = None if shift is None else _chunks(shift, tl.arange(0, 1), 1, K, BK, "")
    offset = 0.0 if bias is None else tl.load(bias + outputs, outputs < N, 0.0)[None, :]
    if ROWS == 1 and gain is not None:  # meanwhile, fold the norm's gain and shift into them
        if shift is not None:
            offset += _dots(w, shifts)[None, :]
        per_mean = _dots(w, gains)[None, :] if CENTRE else 0.0
        folded = ()
        for i in tl.static_range(len(w)):
            folded += (w[i].to(tl.float32) * gains[i],)
    if OVERLAP:
        # Once. The assembler would move the work above to after the wait, but not past a loop.
        for _ in tl.range(tl.num_programs(1), loop_unroll_factor=1):
            gdc_wait()
    x = _chunks(xs, rows, M, K, BK, "")
    stream = 0.0 if residual is None else tl.load(residual + at, inside, 0.0)

    if gain is not None:  # every program works out the norm for itself
        mean, rstd = _moments(x, eps, CENTRE, K)
    if ROWS > 1:  # enough for the tensor cores: each warp sums some of the columns
        y = tl.zeros([SPLIT, ROWS, BN], tl.float32)
        for i in tl.static_range(len(x)):
            left = x[i].to(tl.float32) if gain is None else (x[i] - mean) * rstd * gains[i]
            if shift is not None:
                left += shifts[i]
            parts = left.to(w[i].dtype).reshape(ROWS, SPLIT, BK // SPLIT).permute(1, 0, 2)
            y = tl.dot(parts, w[i].reshape(BN, SPLIT, BK // SPLIT).permute(1, 2, 0), y)
        y = tl.sum(y, 0)
    elif gain is None:
        y = _dots(x, w)[None, :]
    else:
        y = (_dots(x, folded)[None, :] - mean * per_mean) * rstd
    y += offset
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
    bias: Tensor | None = None,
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
    BN, BK, warps = _tile(M, N, K)
    gain, shift, eps, centre = norm or (None, None, 0.0, False)
    residual = None if residual is None else residual.expand_as(out).contiguous()
    _decode_linear[(triton.cdiv(N, BN),)](
        x.contiguous(), weight, bias, gain, shift, residual, out, M, eps,
        N, K, centre, activation, overlaps(x), 1 if M == 1 else MAX_ROWS, BN, BK, warps,
        num_warps=warps, launch_pdl=overlaps(x),
    )  # fmt: skip
    return out


@triton.jit
def _past(memory, start, length, d, D: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr):
    """Channels d of some keys or values, as DEPTH tiles of one for each lane."""
    tiles = ()
    for i in tl.static_range(DEPTH):
        t = start + i * LANES + tl.arange(0, LANES)[:, None]
        tiles += (tl.load(memory + t * D + d, t < length, 0.0),)
    return tiles


@triton.jit
def _head(pointer, d, cos, sin, gain, eps, D: tl.constexpr):
    """One query or key, after any norm and rotation."""
    x = tl.load(pointer + d).to(tl.float32)
    if cos is not None:
        other = (d + D // 2) % D
        partner = tl.load(pointer + other).to(tl.float32)
        if gain is not None:
            rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
            x *= rstd * tl.load(gain + d)
            partner *= rstd * tl.load(gain + other)
        partner = tl.where(d < D // 2, -partner, partner)
        x = x * tl.load(cos + d % (D // 2)) + partner * tl.load(sin + d % (D // 2))
    return x


@triton.jit
def _decode_attention(
    Q, K, V, keys, values, position, out, cos, sin, q_gain, k_gain, eps, sq, sk, sv, scale, size,
    GROUP: tl.constexpr, D: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr,
    PART: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if OVERLAP:
        gdc_launch_dependents()
    h, b, H = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    # Every lane reads q, k and v for itself, which is quicker than having them passed around.
    lanes, d = tl.arange(0, LANES)[:, None], tl.arange(0, D)[None, :].broadcast_to(LANES, D)
    own = tl.program_id(2) * PART + tl.arange(0, PART)[None, :].broadcast_to(LANES, PART)
    head = ((b * H + h) // GROUP).to(tl.int64) * size * D
    keys, values, length = keys + head, values + head, tl.load(position).to(tl.int32)
    # These and `position` were written before this token's first block began: no need to wait.
    past_k = _past(keys, 0, length, d, D, LANES, DEPTH)
    past_v = _past(values, 0, length, own, D, LANES, DEPTH)
    if OVERLAP:
        gdc_wait()
    q = _head(Q + b * sq[0] + h * sq[1], d, cos, sin, q_gain, eps, D) * scale
    k = _head(K + b * sk[0] + h // GROUP * sk[1], d, cos, sin, k_gain, eps, D)
    v = tl.load(V + b * sv[0] + h // GROUP * sv[1] + own)
    # Each lane has a running softmax, as in attention.py, that starts with its share of this token.
    total = tl.full([LANES, 1], 1 / LANES, tl.float32)
    top, y = tl.sum(q * k, 1, keep_dims=True), total * v
    for start in range(0, length, LANES * DEPTH):
        ahead_k = _past(keys, start + LANES * DEPTH, length, d, D, LANES, DEPTH)
        ahead_v = _past(values, start + LANES * DEPTH, length, own, D, LANES, DEPTH)
        scores, new_top = (), top
        for i in tl.static_range(DEPTH):
            score = tl.sum(past_k[i] * q, 1, keep_dims=True)
            scores += (tl.where(start + i * LANES + lanes < length, score, -float("inf")),)
            new_top = tl.maximum(new_top, scores[i])
        shrink = tl.exp2(top - new_top)
        top, total, y = new_top, total * shrink, y * shrink
        for i in tl.static_range(DEPTH):
            p = tl.exp2(scores[i] - top)
            total, y = total + p, y + p * past_v[i]
        past_k, past_v = ahead_k, ahead_v
    shrink = tl.exp2(top - tl.max(top, 0, keep_dims=True))
    y = tl.sum(y * shrink, 0, keep_dims=True) / tl.sum(total * shrink, 0, keep_dims=True)
    tl.store(out + (b * H + h + lanes) * D + own, y, lanes == 0)
    tl.store(keys + (length + lanes) * D + d, k, lanes == 0)
    tl.store(values + (length + lanes) * D + own, v, lanes == 0)


def attend(
    q: Tensor, k: Tensor, v: Tensor, memory: Tensor, position: Tensor, rope: Rope | None = None
) -> Tensor:
    """Write k and v (B, H, 1, D) into `memory` at `position`, and attend up to there."""
    B, H, _, D = q.shape
    out = q.new_empty(q.shape)
    # With few heads most of the GPU would be idle, so programs share out a head's values.
    part = min(D, 16) if B * H * D <= 2048 else D
    lanes = max(1, KEY_WARPS * 256 // D)  # a thread holds 8 channels
    cos, sin, q_norm, k_norm = rope or (None, None, None, None)
    gains = (q_norm.gain, k_norm.gain, q_norm.eps) if q_norm and k_norm else (None, None, 0.0)
    _decode_attention[H, B, D // part](
        q, k, v, *memory, position, out, cos, sin, *gains,
        *(t.stride()[:2] for t in (q, k, v)), D**-0.5 * 1.4426950408889634,
        memory.shape[3], H // k.shape[1], D, lanes, DEPTH, part, overlaps(q),
        num_warps=KEY_WARPS, launch_pdl=overlaps(q),
    )  # fmt: skip
    return out
