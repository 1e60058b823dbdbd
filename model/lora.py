"""LoRA: freeze the model, and learn a low-rank change to each matrix of its blocks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.build import Model, blocks_of


class LoRALinear(nn.Module):
    """A frozen linear layer whose matrix W acts as W + scale * B @ A."""

    def __init__(self, base: nn.Linear, rank: int, scale: float) -> None:
        super().__init__()
        self.weight, self.bias, self.scale = base.weight, base.bias, scale
        self.lora_A = nn.Linear(base.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)  # so training starts from the loaded model

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias) + self.lora_B(self.lora_A(x) * self.scale)


def add_lora(model: Model, rank: int) -> None:
    model.requires_grad_(False)
    for parent in list(blocks_of(model).modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, LoRALinear(child, rank, scale=2.0))


def lora_layers(model: nn.Module) -> dict[str, LoRALinear]:
    return {name: m for name, m in model.named_modules() if isinstance(m, LoRALinear)}


@torch.no_grad()
def merge_lora(model: Model) -> None:
    """Fold each change into its matrix, leaving an ordinary model."""
    for name, layer in lora_layers(model).items():
        change = layer.scale * layer.lora_B.weight @ layer.lora_A.weight
        merged = nn.Linear(change.shape[1], change.shape[0], bias=False, device="meta")
        merged.weight, merged.bias = nn.Parameter(layer.weight + change), layer.bias
        model.set_submodule(name, merged)
    model.requires_grad_(True)
