"""Run a model with the fast engine's layers, compile and recompute, for one call.

All of it is applied from outside. Between calls the model is an ordinary module, and during one its
Python runs as written (engine/swap.py), or as Dynamo traced it (engine/compile.py).
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from briskgpt.engine.attention import bounds_of, preferring
from briskgpt.engine.fast.head import Loss
from briskgpt.engine.fast.layers import Layers
from briskgpt.engine.plain import losses_of
from briskgpt.engine.recompute import recomputed
from briskgpt.engine.shipped import as_shipped
from briskgpt.engine.swap import Swap, wrapping
from briskgpt.model.parts import blocks_of

Call = Callable[..., Any]
TINY = 1 / 3  # the size of a step below which the model is compiled whole


class Forward:
    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.layers = Layers(engine)
        self.off = False  # an edit has failed on our layers
        self.launch_bound = False  # this call is on a GPU, and in no graph
        self.stacks: WeakKeyDictionary[nn.Module, tuple[nn.ModuleList, int]] = WeakKeyDictionary()

    @cached_property
    def compiler(self) -> Any:
        from briskgpt.engine.compile import Compiler  # it takes seconds to import

        return Compiler(self.layers.lower, self.engine.fall_back)

    def precision(self) -> torch.autocast:
        device, dtype = self.engine.device, self.engine.dtype
        return torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False)

    def _stack(self, model: nn.Module) -> tuple[nn.ModuleList, int]:
        """Its blocks, and the parameters in one."""
        if model not in self.stacks:
            blocks = blocks_of(model)
            size = sum(p.numel() for p in (blocks[0] if blocks else model).parameters())
            self.stacks[model] = blocks, size
        return self.stacks[model]

    def size(self, model: nn.Module, x: Tensor) -> float:
        """Of a step on these tokens. Below 1, it is small."""
        return x.numel() * self._stack(model)[1] / max(1, self.engine.small_step)

    def _is_small(self, model: nn.Module, x: Tensor, below: float = 1) -> bool:
        """Our layers save the GPU's time and cost Python's, so such a step takes torch's own."""
        s = self.engine.s
        asked = s.fp8 or s.recompute or s.attention != "auto"
        return self.launch_bound and self.size(model, x) < below and not asked

    @property
    def compiles(self) -> bool:
        """A short run evaluates too little to gain by kernels that only evaluation uses."""
        plan = self.engine.plan
        return plan.compile and not self.off and (torch.is_grad_enabled() or not plan.brief)

    @contextmanager
    def applied(self, model: nn.Module, x: Tensor, positions: Tensor | None) -> Iterator[None]:
        s, plan = self.engine.s, self.engine.plan
        if self._is_small(model, x):
            # A model compiled whole takes the least Python, and may take minutes to build.
            by_block = self.compiles and not self._is_small(model, x, TINY)
            blocks = list(self._stack(model)[0]) if by_block else []
            kernel = "flash" if plan.brief and not by_block else "auto"
            with preferring(kernel), wrapping(blocks, self._by_inductor):
                yield
            return
        # Our attention takes seconds to build, and has no dropout.
        gains = plan.triton and (plan.compile or x.shape[1] >= 512 and not s.dropout)
        packed = positions is not None and (gains or s.attention == "triton")
        # Only the shipped attention is known to use gpt.packed_mask, and no other mask.
        bounds = bounds_of(positions) if packed and as_shipped(model) else ()  # type: ignore[arg-type]
        swap = Swap({} if self.off else self.layers.replacements(model, bounds))
        blocks = list(self._stack(model)[0] or [model]) if self.compiles or s.recompute else []
        with preferring(s.attention), wrapping(blocks, partial(self._block, swap)), swap:
            yield

    def _by_inductor(self, block: nn.Module, forward: Call, /, *args: Any, **named: Any) -> Any:
        call = partial(forward, **named)
        return self.compiled(type(block).__name__, None, call, call, *args)

    def _block(
        self, swap: Swap, block: nn.Module, forward: Call, /, *args: Any, **named: Any
    ) -> Any:
        if self.compiles:
            forward = partial(self.compiler.module, swap, block, forward)
        if not (self.engine.s.recompute and torch.is_grad_enabled()):
            return forward(*args, **named)

        def swapped(*args: Any, **named: Any) -> Any:
            with preferring(self.engine.s.attention), swap:  # again in the backward pass
                return forward(*args, **named)

        with swap.paused():
            return recomputed(block, swapped, *args, **named)

    def compiled(
        self, name: str, swap: Swap | None, function: Call, otherwise: Call, *args: Any
    ) -> Any:
        """`function` as one program if it can be: with `swap` our layers, and without, torch's."""
        if not self.compiles:
            return otherwise(*args)
        return self.compiler.function(name, swap, function, otherwise, *args)

    def body(self, model: Any, x: Tensor, positions: Tensor | None) -> Tensor:
        def call(x: Tensor, positions: Tensor | None) -> Any:
            return model.body(x, None, positions)

        if self.engine.s.shard and model is self.engine.model:
            # FSDP gathers the outer parameters when the model is called, and keeps them until the
            # backward pass ends. It learns that that has begun from a hook on the result.
            def forward(*_: Any) -> Tensor:
                return call(x, positions).clone().requires_grad_(torch.is_grad_enabled())

            with self.applied(model, x, positions), self.precision(), wrapping([model], forward):
                return model(x)
        with self.applied(model, x, positions), self.precision():
            if self._is_small(model, x, TINY) and torch.is_grad_enabled():
                return self.compiled("the model", None, call, call, x, positions)
            return call(x, positions)

    def head_loss(self, model: Any, loss: Loss, hidden: Tensor, y: Tensor) -> Tensor:
        swap = Swap(self.layers.replacements(model, embeddings=False))

        def call(hidden: Tensor, y: Tensor) -> Tensor:
            with self.precision():
                logits = model.head(hidden)
            return losses_of(loss, logits, y).sum()

        def swapped(hidden: Tensor, y: Tensor) -> Tensor:
            with swap:
                return call(hidden, y)

        return self.compiled("the head with its loss", swap, call, swapped, hidden, y)

    def whole(
        self, name: str, model: nn.Module, function: Call, otherwise: Call, *batch: Any
    ) -> Any:
        """One program from the tokens to the loss, so that the logits are never held in fp32."""
        s, small = self.engine.s, self._is_small(model, batch[0])
        if s.recompute or s.shard or (small and not torch.is_grad_enabled()):
            return otherwise(*batch)
        swap = None if small else Swap(self.layers.replacements(model))
        return self.compiled(name, swap, function, otherwise, *batch)
