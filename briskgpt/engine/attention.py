"""The ways to compute attention: torch's back ends and our kernel, chosen by --attention."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from briskgpt.engine.swap import autocast

BACKENDS = {  # cuDNN plans for a second or two at each new shape, so it is no stand-in for another
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}


def formula(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention as it is written on paper. It stores a T x T matrix for each head."""
    T, D = q.shape[-2:]
    scores = q @ k.mT / D**0.5  # (B, H, T, T): how well each query matches each key
    future = torch.ones(T, T, dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ v


def bounds_of(positions: Tensor) -> tuple[Tensor, Tensor]:
    """Where each token's packed example starts and ends: gpt.packed_mask, in 2 T numbers."""
    index = torch.arange(positions.shape[1], device=positions.device).expand_as(positions)
    starts = (index - positions).int()
    return starts, torch.searchsorted(starts, index.int(), right=True, out_int32=True)


@cache
def _settle_default_order() -> None:
    """Torch's first choice of a back end on a GPU overwrites any order that was asked for."""
    torch._fused_sdp_choice(*torch.empty(3, 1, 1, 8, 8, device="cuda"))


def preferring(kernel: str) -> AbstractContextManager[Any]:
    """Have torch's attention use this back end wherever it can."""
    if kernel not in BACKENDS:
        return nullcontext()
    if kernel == "math":  # it can everywhere, and a CPU follows no order
        return sdpa_kernel(SDPBackend.MATH)
    if torch.cuda.is_initialized():
        _settle_default_order()
    order = sorted(BACKENDS, key=lambda other: other != kernel)
    return sdpa_kernel([BACKENDS[name] for name in order], set_priority=True)


def attend(
    kernel: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    bounds: tuple[Tensor, ...] = (),
    **options: Any,
) -> Tensor:
    """F.scaled_dot_product_attention by `kernel`, or by torch's choice where that one cannot.

    With `bounds`, the caller knows that the mask is the one that they describe.
    """
    causal = bounds or (is_causal and attn_mask is None)
    scaled_as_usual = options.get("scale") in (None, query.shape[-1] ** -0.5)
    if kernel == "triton" and causal and not dropout_p and scaled_as_usual:
        from briskgpt.engine.kernels.attention import flash_attention, supports

        if supports(query, key, value, options.get("enable_gqa", False)):
            return flash_attention(*map(autocast, (query, key, value)), *bounds)
    if attn_mask is not None and options.pop("enable_gqa", False):  # no quick kernel has both
        group = query.shape[-3] // key.shape[-3]
        key, value = (t.repeat_interleave(group, dim=-3) for t in (key, value))
    with preferring(kernel):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
