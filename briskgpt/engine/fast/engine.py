"""The fast engine: the plain engine's mathematics, with less memory traffic and less Python.

A speed-up replaces Python only if Dynamo traced that Python and guards it, or if it is as shipped
(engine/shipped.py). Edit a method in engine/plain.py, and yours runs.
"""

import ctypes
import math
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from briskgpt.engine import parallel, plain
from briskgpt.engine.cost import chunk_size, memory
from briskgpt.engine.device import Plan, free_memory
from briskgpt.engine.fast import adamw
from briskgpt.engine.fast.forward import Forward
from briskgpt.engine.fast.graph import Graphed, state_of
from briskgpt.engine.fast.head import Loss, in_chunks, treats_tokens_alone
from briskgpt.engine.fast.linear import accumulating
from briskgpt.engine.fast.linear_cross_entropy import LinearCrossEntropy, best_method
from briskgpt.engine.plain import Engine, losses_of
from briskgpt.engine.recompute import Snapshot
from briskgpt.engine.settings import Settings
from briskgpt.engine.shipped import as_shipped
from briskgpt.errors import UserError, notice
from briskgpt.model import speedrun
from briskgpt.model.lora import lora_layers
from briskgpt.model.parts import evaluating, head_of, offers_head
from briskgpt.terminal import brief

STEP = "mean micro_batches loss logits aux_loss backward update zero_grad".split()  # what it calls
EDITED = (
    "the code is edited or not ours. If its Python does the same at every step, --cuda_graph=True "
    "makes small steps several times as fast"
)
NO_HEAD = (
    "the model's forward is not just `self.head(self.body(tokens, cache, positions))`, or has a "
    "hook. To get the logits' memory back, do all that follows lm_head in `head`"
)
OWN_LOSS = (
    "Engine.loss or Engine.logits is edited. To get the logits' memory back, edit `token_loss` or "
    "the model's `head` instead"
)
MIXES = (
    "the head or the loss mixes tokens, draws at random or keeps state, or a gradient has a hook"
)
MOSTLY = 0.85  # from this share of targets on, picking them out gains nothing


class FastEngine(Engine):
    # Tokens times a block's parameters. Below this a GPU waits for Python, unless it has a graph.
    small_step = 6e10

    def __init__(self, model: nn.Module, s: Settings, plan: Plan, micro_batch_size: int) -> None:
        if plan.device == "cpu":
            _keep_freed_memory()
        adamw.spare_dynamo_import()
        need = sum(memory(model, s, plan, micro_batch_size).values()) if plan.cuda else 0
        self.roomy = plan.cuda and 2 * need < free_memory()  # enough for a graph's branches
        for layer in lora_layers(model).values() if plan.cuda and not s.shard else ():
            if not layer.weight.requires_grad:  # never updated or saved, so it needs no fp32
                layer.weight.data = layer.weight.data.to(plan.device).to(getattr(torch, plan.dtype))
        super().__init__(model, s, plan, micro_batch_size)
        # Made now, a lack of memory for AdamW's state shows before any parameter has moved.
        for optimizer in filter(adamw.is_shipped, self.optimizers if plan.cuda else ()):
            adamw.states(optimizer, [p for g in optimizer.param_groups for p in g["params"]])
        self.forward = Forward(self)
        self.fallbacks: dict[str, str] = {}
        self.graphs: dict[Any, Graphed] = {}
        self.rates: dict[int, Tensor] = {}  # each group's, where a graph can read it
        self.verdicts: dict[Any, bool] = {}  # of treats_tokens_alone
        self.share = 1.0 if s.deterministic else 0.0  # of the tokens, that the head has room for
        self.graph_share = 1.0  # the same while a graph's function runs, and outside a step
        self.updates = 0

    @property
    def kernels(self) -> tuple[str, ...]:
        return self.forward.layers.kernels

    def fall_back(self, what: str, why: str) -> None:
        if what not in self.fallbacks:
            self.fallbacks[what] = why
            notice(f"{what} falls back: {why}")

    # The loss

    def logits(self, x: Tensor, positions: Any = None, *more: Any, **named: Any) -> Tensor:
        call = partial(super().logits, x, positions, *more, **named)
        if torch.compiler.is_compiling():
            return call()
        model = self.model if named.get("model") is None else named["model"]
        with self.forward.applied(model, x, positions if as_shipped(Engine.logits) else None):
            return call()

    def loss(self, x: Tensor, y: Tensor, *more: Any, **named: Any) -> Tensor:  # type: ignore[override]
        if self.forward.off:
            return super().loss(x, y, *more, **named)
        if as_shipped(Engine.loss, Engine.logits, self.logits, apart_from=plain.token_loss):
            total = self._summed(self.model, plain.token_loss, x, y, *more, **named)
            return total + self.aux_loss(y)
        self.fall_back("the chunked head", OWN_LOSS)
        call = partial(Engine.loss, self, **named)
        return self.forward.whole("Engine.loss", self.model, call, call, x, y, *more)

    def validation_loss(self, *batch: Any, model: nn.Module | None = None, **named: Any) -> Tensor:  # type: ignore[override]
        if len(batch) > 3 or named or not as_shipped(Engine.validation_loss, Engine.logits):
            named |= {} if model is None else {"model": model}
            return super().validation_loss(*batch, **named)
        self.judged = self.model if model is None else model
        shipped = self.plan.cuda and as_shipped(self.judged)
        tensors = [t for t in batch if t is not None]
        return self._run(FastEngine._validate, self.judged, shipped, *tensors)

    def _validate(self, *batch: Tensor) -> Tensor:
        with evaluating(self.judged):
            return self._summed(self.judged, plain.cross_entropy, *batch)

    def _summed(
        self, model: Any, loss: Loss, x: Tensor, y: Tensor, positions: Any = None
    ) -> Tensor:
        if offers_head(model) and not self.forward.off:
            return self.head_loss(model, loss, self.forward.body(model, x, positions), y)
        if model is self.model and not self.forward.off:
            self.fall_back("the chunked head", NO_HEAD)

        def total(logits: Tensor, y: Tensor) -> Tensor:
            return losses_of(loss, logits, y).sum()

        def together(x: Tensor, y: Tensor, positions: Tensor | None) -> Tensor:
            return total(self.logits(x, positions, model=model), y)

        def in_turn(x: Tensor, y: Tensor, positions: Tensor | None) -> Tensor:
            logits = self.logits(x, positions, model=model)
            return self.forward.compiled("the loss", None, total, total, logits, y)

        return self.forward.whole(
            "the model with its loss", model, together, in_turn, x, y, positions
        )

    def head_loss(self, model: Any, loss: Loss, hidden: Tensor, y: Tensor) -> Tensor:
        """The summed loss of model.head(hidden), with no more than a chunk of logits at a time."""
        cap, kernels = _soft_cap(model), self.kernels
        if cap and self.plan.triton and not (self.plan.compile or self.s.deterministic):
            kernels = ("loss",)  # only that kernel takes a cap, and it pays even in a short run
        if cap is not None and (not cap or "loss" in kernels) and as_shipped(loss):
            x, targets, weight = hidden.flatten(0, 1), y.flatten(), model.lm_head.weight
            if (room := self._room(y)) <= MOSTLY * len(x):  # in a conversation most are prompts
                rows = (targets < 0).argsort(stable=True)[: max(16, room)]
                x, targets = x.index_select(0, rows), targets[rows]
            x = x.to(self.dtype)
            method = best_method(x, weight, kernels, self.s.fp8, self.plan.pretrained, cap)
            return LinearCrossEntropy.apply(
                x, weight, targets, method, torch.is_grad_enabled(), cap
            )

        run, layer = partial(self.forward.head_loss, model, loss), head_of(model)
        # The logits and their gradient are both held. Uncompiled, so are several copies in fp32.
        copies = 1 if not self.plan.cuda else 2 if self.plan.compile else 8
        V = layer.out_features if layer else 1
        if (size := chunk_size(y.numel(), V * copies, self.plan.cuda)) >= y.numel():
            return run(hidden, y)
        if (key := (type(model), getattr(model.head, "__func__", None), loss)) not in self.verdicts:
            self.verdicts[key] = treats_tokens_alone(model, loss, hidden)
        if not self.verdicts[key] or any(p._backward_hooks for p in model.parameters()):
            self.fall_back("the chunked head", MIXES)
            return run(hidden, y)
        with self.forward.layers.sharing_head(model) as head:
            return in_chunks(run, head, hidden, y, size)

    def _room(self, y: Tensor) -> int:
        """A number of rows that holds all of y's targets."""
        if not y.is_cuda:
            return int((y >= 0).sum())
        share = self._widen(y) if self.forward.launch_bound else self.graph_share
        return math.ceil(share * y.numel() / 128) * 128

    def _widen(self, y: Tensor) -> float:
        """Kernels and graphs are made for one shape, so the room only grows, in sixteenths.

        Counting waits for the GPU. Plain text fills the room at once, and is not counted again.
        """
        if self.share <= MOSTLY:
            shares = [(part >= 0).float().mean() for part in y.split(self.micro_batch_size)]
            if (most := float(torch.stack(shares).max())) >= self.share:
                share = (int(most * 1.15 * 16) + 1) / 16
                self.share = share if share <= MOSTLY else 1.0
        return self.share

    # The update

    def backward(self, loss: Tensor) -> None:
        # Autograd's own thread for the GPU only adds delays while Python is the limit.
        threads = torch.autograd.set_multithreading_enabled(not self.forward.launch_bound)
        with accumulating(), threads:
            super().backward(loss)

    def update(self) -> Tensor:
        self.updates += 1
        usual = not (self.scaler.is_enabled() or self.s.shard or self.plan.device == "mps")
        shipped = all(map(adamw.is_shipped, self.optimizers))
        if usual and shipped and as_shipped(Engine.update, self.zero_grad):
            norm = adamw.update(self.optimizers, self.model, self.s.grad_clip)
            if norm is not None:
                return norm
        return super().update()

    # The whole step

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def step(*batch: Tensor) -> Any:
            methods = (getattr(owner, name) for owner in (self, Engine) for name in STEP)
            shipped = self.plan.cuda and as_shipped(function, self.model, *methods)
            shipped = shipped and all(map(adamw.is_shipped, self.optimizers))
            return self._run(function, self.model, shipped, *batch)

        return step

    def _run(self, function: Any, model: nn.Module, shipped: bool, *batch: Tensor) -> Any:
        """function(self, *batch), as a CUDA graph if it may be."""
        call = partial(self._or_simpler, function, model)
        training = function is not FastEngine._validate
        if not (graphed := self._graph(function, call, shipped, training, batch)):
            self.forward.launch_bound = self.plan.cuda
            try:
                return call(*batch)
            finally:
                self.forward.launch_bound = False
        graphed.function, graphed.forks = call, self.roomy
        one_pass = len(batch[0]) <= self.micro_batch_size
        graphed.ahead = shipped and one_pass and self.forward.size(model, batch[0]) < 1
        state = [shipped, model, self.s, self.plan, self.dtype, self.micro_batch_size]
        with self._rates_in_tensors(self.optimizers if training else []):
            if training:
                state += [(o, o.param_groups, o.state) for o in self.optimizers]
                state += [vars(self.scaler).get("_scale")]
            state = state_of(state)
            # Last, since it may wait for the GPU. An edit may add targets, and gets all the room.
            self.graph_share = self._widen(batch[1]) if shipped else 1.0
            try:
                return graphed(*batch, state=(self.graph_share, state))
            finally:
                self.graph_share = 1.0

    def _graph(self, key: Any, call: Any, shipped: bool, training: bool, batch: Any) -> Any:
        """The graph for this call, if there may be one."""
        if not (self.plan.cuda and self.s.cuda_graph) or self.s.shard:
            return None
        if training and parallel.active():  # DDP and FSDP send their messages from Python
            return None
        groups = [group for o in self.optimizers for group in o.param_groups] if training else []
        if not shipped and self.s.cuda_graph == "auto":
            why = EDITED
        elif not all(isinstance(t, Tensor) and t.is_cuda for t in batch):
            why = "a part of the batch is not a tensor on the GPU"
        elif not all(group.get("capturable") for group in groups):
            why = "an optimizer was made without capturable=True"
        else:
            if key not in self.graphs:
                siblings, may_draw = self.graphs.values(), not self.s.recompute
                self.graphs[key] = Graphed(call, self.fall_back, siblings, may_draw)
            return None if self.graphs[key].given_up else self.graphs[key]
        self.fall_back("the CUDA graph", why)
        if key in self.graphs:  # free their memory
            self.graphs.clear()
        return None

    @contextmanager
    def _rates_in_tensors(self, optimizers: list[Any]) -> Iterator[None]:
        """A graph would freeze a Python number. Outside it, a group's rate is one again."""
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        rates = [group["lr"] for group in groups]
        for i, group in enumerate(groups):
            if i not in self.rates:
                self.rates[i] = torch.zeros((), device=self.device)
            group["lr"] = self.rates[i].fill_(group["lr"])
        try:
            yield
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def _or_simpler(self, function: Any, model: nn.Module, *batch: Tensor) -> Any:
        """If the call fails, undo it and go on with no kernels, or else with torch's own layers."""
        if self.plan.cuda and torch.cuda.is_current_stream_capturing():
            try:
                return function(self, *batch)
            except RuntimeError:  # the call is then made for real
                if function is not FastEngine._validate:
                    self.zero_grad()  # recording gave the gradients memory, but no values
                raise
        if self.forward.off or parallel.world_size() > 1:  # others cannot go back
            return function(self, *batch)
        before, updates = Snapshot(model), self.updates
        try:
            return function(self, *batch)
        except Exception as error:
            tritons = type(error).__module__.startswith("triton") or "C compiler" in str(error)
            not_ours = isinstance(error, UserError | MemoryError) or "memory" in str(error)
            if self.updates > updates or (not_ours and not tritons):
                raise
            why = f"{type(error).__name__}: {brief(error)}"
        before.restore()
        if function is not FastEngine._validate:
            self.zero_grad()
        if tritons and self.plan.triton:
            self.plan.compile = self.plan.triton = False
            self.fall_back("compile", why)
            return self._or_simpler(function, model, *batch)
        self.forward.off = True
        try:
            result = function(self, *batch)
        except Exception:  # so the fault was not in our layers
            self.forward.off = False
            raise
        self.fall_back("the fast engine", why)
        return result


def _keep_freed_memory() -> None:
    """On a CPU, keep freed memory for the next pass, as torch does on a GPU.

    glibc hands each large block back to the system when it is freed. Taking it again means a page
    fault and a zeroing for every 4 KiB, which is a tenth of a step.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(-4, 0)  # M_MMAP_MAX
        libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def _soft_cap(model: Any) -> float | None:
    """If its head is lm_head's matmul and at most a soft cap: that cap, or 0."""
    name = model.head.__qualname__ if as_shipped(model.head) else ""
    if name in ("GPT.head", "Llama.head"):
        cap = 0.0
    elif name == "Speedrun.head":
        cap = 0.0 if model.config.ablate == "soft_cap" else speedrun.SOFT_CAP
    elif name == "ForeignWithHead.head" and model.scale == 1:
        cap = model.cap
    else:
        return None
    layer = model.lm_head
    is_matmul = isinstance(layer, nn.Linear) and layer.bias is None and as_shipped(layer)
    return cap if is_matmul else None
