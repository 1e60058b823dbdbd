"""Kernels for sampling one token. Each does so little that launching it is most of its cost, so
a block's dozen steps become five. The plain twins are the model's own layers and Cache.attend.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MOST_ROWS = 16  # with more samples than this, torch's matmuls are the better ones
ONE, MANY = (4, 4), (16, 4)  # for one row and for more: outputs that a program makes, and warps
DEPTH = 512  # columns that it takes at a time, for more than one row
KEYS, KEY_WARPS = 512, 16


def _overlaps(x: Tensor) -> bool:
    """From compute capability 9.0, a kernel can be launched while the one before still runs."""
    return x.is_cuda and torch.cuda.get_device_capability(x.device) >= (9, 0)


@triton.jit
def _block(pointer, rows, count, start, K: tl.constexpr, BK: tl.constexpr):
    """BK columns of some rows of a (count, K) matrix."""
    k = start + tl.arange(0, BK)[None, :]
    return tl.load(pointer + rows[:, None] * K + k, (rows[:, None] < count) & (k < K), 0.0)


@triton.jit
def _normed(x, mean, rstd, gain, shift, start, K: tl.constexpr, BK: tl.constexpr):
    if gain is not None:
        x = (x - mean) * rstd * _block(gain, tl.arange(0, 1), 1, start, K, BK)
        if shift is not None:
            x += _block(shift, tl.arange(0, 1), 1, start, K, BK)
    return x


@triton.jit
def _decode_linear(
    xs, weights, bias, gain, shift, residual, out, M, eps,
    N: tl.constexpr, K: tl.constexpr, GELU: tl.constexpr, OVERLAP: tl.constexpr,
    ROWS: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WHOLE: tl.constexpr,
    SPLIT: tl.constexpr,
):  # fmt: skip
    rows, outputs = tl.arange(0, ROWS), tl.program_id(0) * BN + tl.arange(0, BN)
    # The weights do not depend on the kernel before this one: fetch while it finishes.
    w = _block(weights, outputs, N, 0, K, BK)
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    x, mean, rstd = _block(xs, rows, M, 0, K, WHOLE).to(tl.float32), 0.0, 1.0
    if gain is not None:  # every program works out the norm for itself
        mean = tl.sum(x, 1, keep_dims=True) / K
        off = tl.where(tl.arange(0, WHOLE)[None, :] < K, x - mean, 0.0)
        rstd = tl.rsqrt(tl.sum(off * off, 1, keep_dims=True) / K + eps)
    if ROWS == 1:  # too little for the tensor cores
        y = tl.sum(w * _normed(x, mean, rstd, gain, shift, 0, K, WHOLE), 1)[None, :]
    else:
        y = tl.zeros([SPLIT, ROWS, BN], tl.float32)  # each warp sums a part of the columns
        for k in tl.static_range(0, K, BK):
            if BK < WHOLE:
                x = _block(xs, rows, M, k, K, BK)
            ahead = _block(weights, outputs, N, k + BK, K, BK)
            left = _normed(x, mean, rstd, gain, shift, k, K, BK).to(w.dtype)
            left = left.reshape(ROWS, SPLIT, BK // SPLIT).permute(1, 0, 2)
            y = tl.dot(left, w.reshape(BN, SPLIT, BK // SPLIT).permute(1, 2, 0), y)
            w = ahead
        y = tl.sum(y, 0)
    if bias is not None:
        y += tl.load(bias + outputs, outputs < N, 0.0)[None, :]
    if GELU == "tanh":
        y *= tl.sigmoid(1.5957691216 * (y + 0.044715 * y * y * y))
    if GELU == "none":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067812)
    at, inside = rows[:, None] * N + outputs[None, :], (rows[:, None] < M) & (outputs[None, :] < N)
    if residual is not None:
        y += tl.load(residual + at, inside, 0.0)
    tl.store(out + at, y, inside)


def linear(
    norm: nn.LayerNorm | None,
    layer: nn.Linear,
    gelu: str,
    x: Tensor,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + gelu(layer(norm(x))), for a few rows. gelu is nn.GELU's `approximate`, or ""."""
    N, K = layer.weight.shape
    M, out = x.numel() // K, x.new_empty(*x.shape[:-1], N)
    BN, warps = ONE if M == 1 else MANY
    gain, shift, eps = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
    residual = None if residual is None else residual.expand_as(out).contiguous()
    whole = max(16 * warps, triton.next_power_of_2(K))
    rows, depth = (1, whole) if M == 1 else (MOST_ROWS, min(DEPTH, whole))
    _decode_linear[(triton.cdiv(N, BN),)](
        x.contiguous(), layer.weight, layer.bias, gain, shift, residual, out, M, eps,
        N, K, gelu, _overlaps(x), rows, BN, depth, whole, warps,
        num_warps=warps, launch_pdl=_overlaps(x),
    )  # fmt: skip
    return out


@triton.jit
def _decode_attention(
    Q, K, V, keys, values, position, out, sq, sk, sv, scale, size,
    GROUP: tl.constexpr, D: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    h, b, H, d = tl.program_id(0), tl.program_id(1), tl.num_programs(0), tl.arange(0, D)
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    length = tl.load(position).to(tl.int32)
    q = tl.load(Q + b * sq[0] + h * sq[1] + d).to(tl.float32) * scale
    k = tl.load(K + b * sk[0] + h // GROUP * sk[1] + d)
    v = tl.load(V + b * sv[0] + h // GROUP * sv[1] + d)
    head = ((b * H + h) // GROUP).to(tl.int64) * size * D
    tl.store(keys + head + length * D + d, k)
    tl.store(values + head + length * D + d, v)
    # A running softmax, as in attention.py, that starts from the new token itself.
    top, total, y = tl.sum(q * k, 0), 1.0, v.to(tl.float32)
    for start in range(0, length, KEYS):
        t = start + tl.arange(0, KEYS)
        at, seen = head + t[:, None] * D + d[None, :], t[:, None] < length
        past_k, past_v = tl.load(keys + at, seen, 0.0), tl.load(values + at, seen, 0.0)
        scores = tl.where(t < length, tl.sum(past_k * q[None, :], 1), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        p, shrink = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * shrink + tl.sum(p, 0)
        y = y * shrink + tl.sum(p[:, None] * past_v, 0)
        top = new_top
    tl.store(out + (b * H + h) * D + d, y / total)


def attend(q: Tensor, k: Tensor, v: Tensor, memory: Tensor, position: Tensor) -> Tensor:
    """Write k and v (B, H, 1, D) into `memory` at `position`, and attend up to there."""
    B, H, _, D = q.shape
    out = q.new_empty(q.shape)
    keys = min(KEYS, KEYS * 64 // D, triton.next_power_of_2(memory.shape[3]))
    _decode_attention[H, B](
        q, k, v, *memory, position, out, *(t.stride()[:2] for t in (q, k, v)), D**-0.5,
        memory.shape[3], H // k.shape[1], D, keys, _overlaps(q),
        num_warps=KEY_WARPS, launch_pdl=_overlaps(q),
    )  # fmt: skip
    return out
