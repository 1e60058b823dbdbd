"""The learning rate of each step, and the optimizers that use it."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from engine.settings import Settings
from model.build import blocks_of

EPS = 1e-8  # AdamW's guard against dividing by zero
WSD_DECAY = 0.5  # the share of a warm-up, steady, decay run that decays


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


def weight_groups(model: nn.Module) -> tuple[dict[str, nn.Parameter], dict[str, nn.Parameter]]:
    """The trained weights by name: matrices, which decay, and biases and gains, which do not."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    matrices = {name: p for name, p in trained.items() if p.dim() >= 2}
    return matrices, {name: p for name, p in trained.items() if name not in matrices}


def make_optimizers(model: nn.Module, s: Settings) -> list[torch.optim.Optimizer]:
    matrices, vectors = (list(group.values()) for group in weight_groups(model))
    optimizers: list[torch.optim.Optimizer] = []
    if s.optimizer == "muon":  # for the blocks; the embeddings are tables, and stay with AdamW
        from engine.muon import Muon

        inner = set(blocks_of(model).parameters())
        optimizers.append(Muon([p for p in matrices if p in inner], s.weight_decay))
        matrices = [p for p in matrices if p not in inner]

    decayed: dict[str, Any] = {"params": matrices, "weight_decay": s.weight_decay}
    groups = [decayed, {"params": vectors}]
    cuda = next(model.parameters()).is_cuda or any(p.is_cuda for p in matrices)
    adamw = torch.optim.AdamW(
        groups, betas=(s.beta1, s.beta2), eps=EPS, weight_decay=0.0, fused=True, capturable=cuda
    )
    for p in matrices + vectors:  # now, so that a lack of memory shows before the first step
        adamw.state[p] = {"step": torch.zeros((), device=p.device)}
        adamw.state[p] |= {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
    return [*optimizers, adamw]


def state_of(optimizers: list[torch.optim.Optimizer], p: Tensor) -> dict[str, Tensor]:
    """What its optimizer remembers about one weight."""
    owners = (o for o in optimizers for g in o.param_groups if any(p is q for q in g["params"]))
    return next(owners).state[p]
