"""Muon: momentum whose singular values are all pulled to 1, so rare directions move too.

The mathematics is torch.optim.Muon's with adjust_lr_fn="match_rms_adamw". This one takes all
matrices of a shape at once and reads nothing back from the device, so a CUDA graph can hold it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95


def orthogonalise(x: Tensor) -> Tensor:
    """About U @ V.T for each x = U @ S @ V.T of a stack, by five Newton-Schulz steps."""
    if x.shape[-2] > x.shape[-1]:  # work with the smaller of x @ x.T and x.T @ x
        return orthogonalise(x.mT).mT
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):  # each maps a singular value s to 3.4445 s - 4.775 s^3 + 2.0315 s^5
        gram = x @ x.mT
        x = torch.baddbmm(x, gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, params: list[nn.Parameter], weight_decay: float) -> None:
        super().__init__(params, {"lr": 0.0, "weight_decay": weight_decay})
        self.by_shape = defaultdict(list)
        for p in params:
            self.state[p] = {"momentum_buffer": torch.zeros_like(p)}
            self.by_shape[p.shape].append(p)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        lr, weight_decay = (self.param_groups[0][name] for name in ("lr", "weight_decay"))
        for shape, params in self.by_shape.items():
            grads: list[Any] = [p.grad for p in params]
            momenta = [self.state[p]["momentum_buffer"] for p in params]
            torch._foreach_lerp_(momenta, grads, 1 - MOMENTUM)
            ahead = torch.stack(torch._foreach_lerp(grads, momenta, MOMENTUM))  # Nesterov
            # Scaled to the size of an AdamW update, so one learning rate serves both.
            updates = orthogonalise(ahead).contiguous().float() * (lr * 0.2 * max(shape) ** 0.5)
            torch._foreach_mul_(list(params), 1 - lr * weight_decay)
            torch._foreach_sub_(list(params), updates.unbind())
