"""Any module from tokens to logits: its parts, what it offers, and how to call it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from briskgpt.errors import UserError

HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{kind}") for kind in HOOKS]


def blocks_of(model: nn.Module) -> nn.ModuleList:
    """The stack of repeated blocks. It is empty if the model has none."""
    n_layer = getattr(getattr(model, "config", None), "n_layer", None)

    def likeness(stack: nn.Module) -> tuple[bool, int]:
        return len(list(stack.children())) == n_layer, sum(p.numel() for p in stack.parameters())

    def holds_blocks(stack: nn.Module) -> bool:
        """A list of embeddings, heads or norms is no stack: a block has layers of its own."""
        layered = [any(True for _ in member.children()) for member in stack.children()]
        return bool(layered) and all(layered)

    lists = (m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential))
    best = max(filter(holds_blocks, lists), key=likeness, default=nn.ModuleList())
    return best if isinstance(best, nn.ModuleList) else nn.ModuleList(best.children())


def head_of(model: nn.Module) -> nn.Linear | None:
    """The layer that makes the logits: `lm_head`, or the last with an output for each token."""
    if isinstance(head := getattr(model, "lm_head", None), nn.Linear):
        return head
    sizes = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
    heads = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features in sizes]
    return heads[-1] if heads else None


def takes_cache(model: nn.Module) -> bool:
    return "cache" in inspect.signature(model.forward).parameters


def modules_of(model: nn.Module) -> list[nn.Module]:
    """model.modules() in a tenth of the time, for checks at every step. A shared one repeats."""
    modules = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    return modules


def hooks_of(module: nn.Module) -> list[Any]:
    """Those that a call of this module runs, except FSDP's, which only gather its parameters."""
    if not any(tables := [*map(vars(module).get, HOOKS), *GLOBAL_HOOKS]):
        return []
    hooks = [hook for table in tables if table for hook in table.values()]
    return [h for h in hooks if not getattr(h, "__module__", "").startswith("torch.distributed")]


def offers_head(model: Any) -> bool:
    """Whether model(tokens, cache, positions) is just model.head(model.body(...)).

    The head can then be run on a few tokens at a time. A hook would see the difference.
    """

    def instructions(function: Any) -> Any:
        code = getattr(function, "__code__", None)
        return code and (code.co_code, code.co_names, code.co_varnames)

    def forward(self: Any, tokens: Any, cache: Any = None, positions: Any = None) -> Any:
        return self.head(self.body(tokens, cache, positions))

    if instructions(model.forward) != instructions(forward):
        return False
    return not any(hooks_of(module) for module in (model, head_of(model)) if module is not None)


def logits_of(output: Any) -> Tensor:
    """A model returns its logits, a tuple that starts with them, or an object with `.logits`."""
    logits = getattr(output, "logits", output)
    logits = logits[0] if isinstance(logits, tuple | list) and logits else logits
    if not isinstance(logits, Tensor) or logits.dim() != 3:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UserError(
            f"The model returned {found}. Return the logits, (B, T, V), and put any loss of "
            "its own in an attribute named aux_loss."
        )
    return logits


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, and no gradients. Afterwards each module is back in the mode that it had."""
    modes = {module: module.training for module in modules_of(model)}
    try:
        if any(modes.values()):
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            vars(module)["training"] = training
