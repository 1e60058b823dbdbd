"""Things that make a fine-tune better, and forget less. defaults.py says when each is used."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from briskgpt.engine.optim import lr_scale
from briskgpt.engine.plain import Engine
from briskgpt.model.parts import blocks_of


def set_dropout(model: Any, share: float) -> None:
    """The model was opened before its data, which decides the default."""
    model.config.dropout = share
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = share


def slow_layers(engine: Engine) -> None:
    """Give the lower blocks and the embeddings their share of the rate, in groups of their own.

    The lower a block is, the more general is what it knows, and the less a new task should move it.
    AdamW moves the row of every token that the text lacks at the full rate, and all the same way.
    """
    model, s = engine.model, engine.s
    from_the_top = enumerate(reversed(blocks_of(model)))
    shares = {p: s.layer_lr_decay**n for n, block in from_the_top for p in block.parameters()}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Embedding) or "lm_head" in name:
            shares |= dict.fromkeys(layer.parameters(recurse=False), s.embedding_lr_share)
    for optimizer in engine.optimizers:
        for group in list(optimizer.param_groups):
            by_share = defaultdict(list)
            for p in group["params"]:
                by_share[shares.get(p, 1)].append(p)
            group["params"] = by_share.pop(1, [])
            for share, params in by_share.items():
                scale = lr_scale(optimizer, group, s) * share
                slower = {"params": params, "lr": group["lr"] * share, "lr_scale": scale}
                optimizer.add_param_group(group | slower)


class Copies:
    """Of the trained parameters: as they were loaded, to decay toward, and their running mean."""

    def __init__(self, engine: Engine) -> None:
        self.s, model = engine.s, engine.model
        self.trained: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        self.start = [p.detach().clone() for p in self.trained if self.s.decay_to_start]
        self.averaged = model  # with --average, a twin that shares all that does not train
        if self.s.average:
            shared = (t for t in (*model.parameters(), *model.buffers()) if not t.requires_grad)
            self.averaged = copy.deepcopy(model, {id(t): t for t in shared})
        twins = self.averaged.parameters() if self.s.average else ()
        self.mean: list[Tensor] = [p for p in twins if p.requires_grad]

    @torch.no_grad()
    def update(self, step: int, lr: float, epoch_length: int) -> None:
        if self.start and lr:
            epochs = self.s.global_batch_size * float(self.s.main_share) / epoch_length  # of a step
            pull = self.s.decay_to_start * epochs * lr / self.s.learning_rate
            torch._foreach_lerp_(self.trained, self.start, min(1, pull))
        if self.mean:  # over about the last quarter of the steps so far
            torch._foreach_lerp_(self.mean, self.trained, min(1, 4 / (step + 1)))

    def state_dict(self) -> dict[str, list[Any]]:
        return {"start": self.start, "mean": self.mean}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, list[Tensor]]) -> None:
        for live, saved in zip(self.start + self.mean, state["start"] + state["mean"], strict=True):
            live.copy_(saved)
