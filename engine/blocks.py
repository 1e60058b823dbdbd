"""Changes to how a model's modules run, made from outside so the model knows nothing of them."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from engine.attention import attention_by
from model.build import Model, blocks_of, split_head

M = TypeVar("M", bound=nn.Module)


def share(model: M, replace: dict[int, Tensor] | None = None) -> M:
    """A second tree of modules over the same weights, or over their stand-ins by id()."""
    return copy.deepcopy(model, {id(p): p for p in model.parameters()} | (replace or {}))


def centre_head(model: Model) -> None:
    """Keep half-precision logits near zero; model.build.centre says why."""
    head = split_head(model.eval())[1]
    if head is not None:

        def forward(x: Tensor) -> Tensor:
            return F.linear(x, head.weight - head.weight.detach().mean(0))

        head.forward = forward  # type: ignore[method-assign, assignment]


def set_up_blocks(model: nn.Module, attention: str, compile: bool, recompute: bool) -> None:
    for block in blocks_of(model):
        vars(block).pop("forward", None)  # undo an earlier call
        forward: Callable[..., Any] = block.forward
        if compile:  # all blocks share one compiled program: seconds, where a model takes a minute
            forward = torch.compile(forward, dynamic=False)
        if attention != "auto":
            forward = partial(attention_by, attention, forward)
        if recompute:  # keep only the block's input, and run it again in the backward pass
            dropout = any(isinstance(m, nn.Dropout) and m.p for m in block.modules())
            forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=dropout)
        block.forward = forward  # type: ignore[method-assign]
