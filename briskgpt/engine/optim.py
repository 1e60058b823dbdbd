"""The optimizers, which turn gradients into updates, and the schedule that sizes those updates.

AdamW moves each parameter against a running mean of its gradient, divided by the root of a running
mean of its square. So all move at about one speed, the learning rate, whatever their gradients are.
"""

import math
from typing import Any

import torch
from torch import nn

from briskgpt.engine.muon import Muon
from briskgpt.engine.settings import Settings
from briskgpt.model.parts import blocks_of

EPS = 1e-8  # AdamW's guard against dividing by zero
WSD_DECAY = 0.5  # the share of a warmup-stable-decay run that decays
Optimizers = list[torch.optim.Optimizer]


def make_optimizers(model: nn.Module, s: Settings) -> Optimizers:
    groups = [
        {"weight_decay": s.weight_decay, **group, "params": list(group["params"])}
        for group in parameter_groups(model)
    ]

    def adamw(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        betas, cuda = (s.beta1, s.beta2), next(model.parameters()).is_cuda
        return torch.optim.AdamW(groups, s.learning_rate, betas, EPS, fused=True, capturable=cuda)

    if s.optimizer != "muon":
        return [adamw(groups)]
    # Muon takes the blocks' matrices. The embeddings and the vectors stay with AdamW.
    hidden = {p for p in blocks_of(model).parameters() if p.dim() == 2}
    taken = [g | {"params": [p for p in g["params"] if p in hidden]} for g in groups]
    left = [g | {"params": [p for p in g["params"] if p not in hidden]} for g in groups]
    muon = Muon([g for g in taken if g["params"]], s.weight_decay, momentum=s.muon_momentum)
    return [muon, adamw(left)]


def parameter_groups(model: Any) -> list[dict[str, Any]]:
    """Parameters that share their options. A model may have a method of this name."""
    if hasattr(model, "parameter_groups"):
        return list(model.parameter_groups())
    matrices, vectors = (list(group.values()) for group in weight_groups(model))
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


def weight_groups(model: nn.Module) -> tuple[dict[str, nn.Parameter], dict[str, nn.Parameter]]:
    """The trained parameters by name: matrices, which decay, and biases and gains, which do not."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    matrices = {name: p for name, p in trained.items() if p.dim() >= 2}
    return matrices, {name: p for name, p in trained.items() if name not in matrices}


def learning_rate(s: Settings, step: int) -> float:
    if not s.decay_lr:
        return s.learning_rate
    if step < s.warmup_iters:  # early gradients are wild, and Adam has no averages yet
        return s.learning_rate * (step + 1) / (s.warmup_iters + 1)
    if step >= s.lr_decay_iters:
        return s.min_lr
    done = (step - s.warmup_iters) / (s.lr_decay_iters - s.warmup_iters)
    if s.schedule == "wsd":
        height = min(1.0, (1 - done) / WSD_DECAY)
    else:
        height = (1 + math.cos(math.pi * done)) / 2
    return s.min_lr + height * (s.learning_rate - s.min_lr)


def set_learning_rate(optimizers: Optimizers, lr: float, s: Settings) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr_scale"] = lr_scale(optimizer, group, s)
            group["lr"] = lr * group["lr_scale"]


def lr_scale(optimizer: torch.optim.Optimizer, group: dict[str, Any], s: Settings) -> Any:
    """A group that was given its own rate keeps its ratio to --learning_rate."""
    if "lr_scale" in group:
        return group["lr_scale"]
    has_own = optimizer.defaults["lr"] or group["lr"]
    return float(group["lr"]) / s.learning_rate if has_own and s.learning_rate else 1.0
