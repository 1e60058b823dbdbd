"""Gradient clipping inside AdamW, which saves a pass over the gradients. Reference: Engine.update.

torch's fused AdamW can divide each gradient by a number as it reads it. This uses the optimizer's
own groups and state, so `optimizer.step()` can take over at any time.
"""

import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from briskgpt.engine.fast.streams import together
from briskgpt.engine.muon import Muon
from briskgpt.engine.shipped import as_shipped
from briskgpt.model.parts import modules_of

base = sys.modules["torch.optim.optimizer"]  # torch.optim hides it


def spare_dynamo_import() -> None:
    """An optimizer's methods import Dynamo, only to hide from it. That takes over a second."""
    for name in "add_param_group", "zero_grad", "state_dict", "load_state_dict":
        if inner := getattr(getattr(base.Optimizer, name), "__wrapped__", None):
            vars(inner).setdefault("__dynamo_disable", inner)


def is_shipped(optimizer: Any) -> bool:
    """Whether it is torch's fused AdamW or our Muon, with no subclass, variant, patch or hook."""
    hooks = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    hooks += base._global_optimizer_pre_hooks, base._global_optimizer_post_hooks
    if any(hooks) or not as_shipped(optimizer.step):
        return False
    if type(optimizer) is torch.optim.AdamW:
        return all(group["fused"] and not group["amsgrad"] for group in optimizer.param_groups)
    return type(optimizer) is Muon and as_shipped(Muon)


def states(optimizer: Any, params: list[Tensor]) -> list[dict[str, Tensor]]:
    """AdamW's state for these parameters, made if there is none."""
    found = [optimizer.state[p] for p in params]
    for p, state in zip(params, found, strict=True):
        if not state:
            moments = {name: torch.zeros_like(p) for name in ("exp_avg", "exp_avg_sq")}
            state |= {"step": torch.zeros((), device=p.device)} | moments
    return found


@torch.no_grad()
def update(optimizers: list[Any], model: nn.Module, limit: float) -> Tensor | None:
    """Returns the gradient's norm. Unless the optimizers have just the model's parameters, None."""
    own = (p for module in modules_of(model) for p in module._parameters.values() if p is not None)
    grads = {id(p): p.grad for p in own if p.grad is not None}
    params = _with_gradients(group for each in optimizers for group in each.param_groups)
    if not grads or sorted(grads) != sorted(map(id, params)):
        return None
    norm = torch.stack(torch._foreach_norm(list(grads.values()))).norm()
    divisor = ((norm + 1e-6) / limit).clamp(min=1).float() if limit else None
    for optimizer in optimizers:
        step = _step_muon if type(optimizer) is Muon else _step_adamw
        step(optimizer, divisor)
    for p in params:
        p.grad = None
    return norm


def _with_gradients(groups: Iterable[dict[str, Any]]) -> list[Any]:
    return [p for group in groups for p in group["params"] if p.grad is not None]


def _step_muon(optimizer: Any, divisor: Tensor | None) -> None:
    if divisor is not None and (params := _with_gradients(optimizer.param_groups)):
        torch._foreach_div_([p.grad for p in params], divisor)
    optimizer.step()


def _step_adamw(optimizer: Any, divisor: Tensor | None) -> None:
    for group in optimizer.param_groups:
        params = _with_gradients([group])
        names = "exp_avg", "exp_avg_sq", "step"
        found = states(optimizer, params)
        means, squares, steps = ([state[name] for state in found] for name in names)
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")}
        options |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
        options |= {"fused": True, "grad_scale": divisor, "amsgrad": False}
        lists: Any = params, [p.grad for p in params], means, squares, [], steps
        halves = ([each[i::2] for each in lists] for i in range(min(2, len(params))))
        together(*(partial(adamw, *half, **options) for half in halves))  # no idle tails
