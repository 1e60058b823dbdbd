"""A learning rate for each layer: the top block gets all of it, and each one below a little less.

It is meant for fine-tuning, where the lower layers already know most of what they need.
--layer_lr_decay does much the same; this shows how to make groups of your own.
In a fork: edit `parameter_groups` in briskgpt/engine/optim.py, or add a method of that name.
"""

from typing import Any

from torch import nn

from briskgpt.engine import optim
from briskgpt.model.parts import blocks_of

DECAY = 0.8  # from one block to the one below


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The schedule multiplies its rate by each group's lr_scale."""
    blocks = blocks_of(model)
    below_top = {p: n for n, block in enumerate(blocks[::-1]) for p in block.parameters()}
    matrices, vectors = optim.weight_groups(model)
    groups = []
    for n in range(len(blocks) + 1):
        # Outside the blocks, the matrices are embeddings and the vectors are the last norm's.
        decayed = [p for p in matrices.values() if below_top.get(p, len(blocks)) == n]
        others = [p for p in vectors.values() if below_top.get(p, 0) == n]
        groups.append({"params": decayed, "lr_scale": DECAY**n})
        groups.append({"params": others, "lr_scale": DECAY**n, "weight_decay": 0.0})
    return groups


optim.parameter_groups = parameter_groups
