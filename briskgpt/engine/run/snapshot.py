"""All that training changes, out of an engine and back into a new one, by `state_dict`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from briskgpt.engine import parallel
from briskgpt.engine.device import free_memory
from briskgpt.engine.plain import Engine
from briskgpt.engine.settings import Settings
from briskgpt.errors import UserError, notice_once
from briskgpt.formats.older import runs as older
from briskgpt.formats.tensors import EXTRA, packed
from briskgpt.model.lora import lora_layers
from briskgpt.terminal import brief

State = dict[str, Any]
# What torch.load opens without running code, beside lists and dicts of it.
PLAIN = Tensor | int | float | complex | str | bytes | None | np.generic | set
PLAIN |= torch.dtype | torch.Size | torch.device
OF_THE_MACHINE = ("fused", "foreach", "capturable")
FROM_SETTINGS = {
    "weight_decay": "weight_decay",
    "beta1": "betas",
    "beta2": "betas",
    "muon_momentum": "momentum",
}


def _trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def weights_of(model: nn.Module, engine: Engine) -> State:
    """The state of the engine's model or a twin of it, without LoRA's frozen base."""
    weights = model.state_dict(keep_vars=True)
    if model is not engine.model and weights.keys() != engine.model.state_dict().keys():
        raise UserError(
            f"A {type(model).__name__} cannot be saved in place of the model, since their tensors "
            "have other names. Of an AveragedModel, give its .module."
        )
    if lora_layers(model):
        trained = {p for optimizer in engine.optimizers for p in _trained_by(optimizer)}
        for name, p in engine.model.named_parameters(remove_duplicate=False):
            if not p.requires_grad and p not in trained:
                del weights[name]
    return packed({k: _copy(v, {}, False) if k.endswith(EXTRA) else v for k, v in weights.items()})


def optimizers_of(engine: Engine) -> State:
    """The last optimizer goes where nanoGPT keeps its AdamW."""
    names: dict[Tensor, str] = {p: name for name, p in engine.model.named_parameters()}
    states = []
    for optimizer in engine.optimizers:
        state, trained = optimizer.state_dict(), _trained_by(optimizer)
        state["param_groups"] = [
            {key: value for key, value in group.items() if key not in OF_THE_MACHINE}
            for group in state["param_groups"]
        ]
        state["class"] = type(optimizer).__name__
        state["names"] = [names.get(p, "") for p in trained]
        state["requires_grad"] = {names[p]: p.requires_grad for p in trained if p in names}
        states.append(state)
    scaler = engine.scaler.state_dict()
    return {
        "optimizer": states.pop() if states else {},
        "more_optimizers": states,
        "scaler": scaler,
    }


def snapshot(live: State, engine: Engine) -> tuple[State, bool]:
    """A copy that training cannot change, and whether it is on the GPU.

    A copy within the GPU takes a millisecond, and can then leave while training goes on.
    """
    tensors = {id(leaf): leaf for leaf in tree_leaves(live) if isinstance(leaf, Tensor)}
    size = sum(tensor.nbytes for tensor in tensors.values())
    on_gpu = engine.plan.cuda and not engine.s.shard and free_memory() > 4 * size
    return _copy(live, {}, on_gpu), on_gpu


def _copy(value: Any, copies: dict[int, Tensor | None], on_gpu: bool) -> Any:
    if isinstance(value, Tensor):
        if id(value) not in copies:  # each once, so that tied weights stay tied
            whole = parallel.whole(value.detach())  # every process takes part; one keeps the result
            device = whole.device if on_gpu else "cpu"
            copies[id(value)] = None if parallel.rank() else whole.to(device, copy=True)
        return copies[id(value)]
    if isinstance(value, dict):
        return {k: _copy(v, copies, on_gpu) for k, v in value.items() if _storable(k, v)}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [_copy(item, copies, on_gpu) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value.item() if isinstance(value, np.generic) else value


def _storable(key: Any, value: Any) -> bool:
    """One entry that cannot be stored is no reason to lose the rest."""
    parts = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(p, dict | PLAIN) or p is not value and _storable(key, p) for p in parts):
        return True
    notice_once(
        f"warning: ckpt.pt cannot hold the {type(value).__name__} in {key!r}, so a resumed run "
        "will start that anew. Keep it in tensors, numbers, lists and dicts."
    )
    return False


@contextmanager
def restoring(what: str, s: Settings) -> Iterator[None]:
    """A state that does not load is damaged, or was written by other code."""
    try:
        yield
    except torch.OutOfMemoryError:  # a RuntimeError, but no fault of the file
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"{what} in {s.checkpoint} does not fit ({brief(error)}). Start a new run from its "
            f"weights, with --init_from={s.checkpoint} and a new --out_dir, or use the code that "
            "wrote it."
        ) from None


def restore_optimizers(engine: Engine, stored: State, changed: Collection[str] = ()) -> None:
    """A setting that a parameter group holds keeps its new value if it is among the `changed`."""
    fresh = optimizers_of(engine)
    renewed = {*OF_THE_MACHINE, "lr", *(FROM_SETTINGS.get(name) for name in changed)}
    with restoring("The optimizer", engine.s):
        if stored.get("scaler") and engine.scaler.is_enabled():
            engine.scaler.load_state_dict(stored["scaler"])
        saved = older.optimizers(
            stored, [*fresh["more_optimizers"], fresh["optimizer"]], engine.model
        )
        for optimizer, state in zip(engine.optimizers, saved, strict=True):
            _restore(optimizer, state, engine.model, renewed)


def _restore(optimizer: Optimizer, state: State, model: nn.Module, renewed: set[Any]) -> None:
    named = dict(model.named_parameters())
    if state["class"] != type(optimizer).__name__:
        raise ValueError(f"it is {state['class']}, and this code makes {type(optimizer).__name__}")
    for name, trains in state["requires_grad"].items():
        named[name].requires_grad_(trains)
    for added in state["param_groups"][len(optimizer.param_groups) :]:
        optimizer.add_param_group({"params": [named[state["names"][i]] for i in added["params"]]})
    for i, (name, p) in enumerate(zip(state["names"], _trained_by(optimizer), strict=True)):
        if name and named[name] is not p:
            raise ValueError(f"{name} is in another place among its parameters")
        for key, value in state["state"].get(i, {}).items():
            if isinstance(value, Tensor) and value.isnan().any():
                raise ValueError(f"it holds NaN for {name}")
            if isinstance(value, Tensor) and value.shape == p.shape:
                state["state"][i][key] = parallel.like(value, p)
    groups = [
        new | {key: value for key, value in old.items() if key not in renewed}
        for new, old in zip(optimizer.param_groups, state["param_groups"], strict=True)
    ]
    for new, group in zip(optimizer.param_groups, groups, strict=True):
        for key, value in new.items():
            if isinstance(value, bool | float | tuple) and _form(value) != _form(group[key]):
                raise ValueError(f"its {key} is {group[key]!r}")
    optimizer.load_state_dict(state | {"param_groups": groups})


def _form(value: Any) -> Any:
    """Where a hyperparameter has switches and numbers: (True, True) for Adam's betas."""
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    return bool if isinstance(value, bool) else isinstance(value, int | float | Tensor)
