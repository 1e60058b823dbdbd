"""Muon: momentum whose singular values are all pulled to 1, so rare directions move too.

The mathematics is torch.optim.Muon's with adjust_lr_fn="match_rms_adamw". This one takes all
matrices of a shape at once and reads nothing back from the device, so a CUDA graph can hold it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from briskgpt.engine.device import has_bf16


def orthogonalise(x: Tensor) -> Tensor:
    """About U @ V.T for each x = U @ S @ V.T of a stack, by five Newton-Schulz steps."""
    if x.shape[-2] > x.shape[-1]:  # work with the smaller of x @ x.T and x.T @ x
        return orthogonalise(x.mT).mT
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if x.is_cuda and has_bf16(x.device) else x  # emulated, it would be slower
    for _ in range(5):  # each maps a singular value s to 3.4445 s - 4.775 s^3 + 2.0315 s^5
        gram = x @ x.mT
        x = torch.baddbmm(x, gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(
        self, params: Any, weight_decay: float, lr: float = 0.0, momentum: float = 0.95
    ) -> None:
        """With lr=0 it takes the schedule's learning rate."""
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, defaults | {"capturable": True})
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p] = {"momentum_buffer": torch.zeros_like(p)}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        stacks: dict[Any, dict[Any, Any]] = defaultdict(dict)  # a stack may span several groups
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    stacks[p.shape, group["weight_decay"], group["momentum"]][p] = group["lr"]
        for (_, weight_decay, momentum), rates in stacks.items():
            self._update(rates, weight_decay, momentum)

    def _update(self, rates: dict[Any, Any], weight_decay: float, momentum: float) -> None:
        """`rates` has each matrix with its learning rate: a number or, in a graph, a tensor."""
        params = list(rates)
        grads = [p.grad for p in params]
        buffers = [self.state[p]["momentum_buffer"] for p in params]
        torch._foreach_lerp_(buffers, grads, 1 - momentum)
        nesterov = torch.stack(torch._foreach_lerp(grads, buffers, momentum))
        lr = nesterov.new_empty(len(params), 1, 1)
        for place, rate in zip(lr, rates.values(), strict=True):
            place.fill_(rate)
        # Scaled to the size of an AdamW update, so one learning rate serves both.
        scale = lr * 0.2 * max(params[0].shape) ** 0.5
        updates = torch.mul(orthogonalise(nesterov), scale, out=nesterov)
        torch._foreach_mul_(params, (1 - lr * weight_decay).unbind())
        torch._foreach_sub_(params, updates.unbind())
