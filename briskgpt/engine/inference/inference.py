"""Call a model for its logits, as training does: in eval mode, under autocast."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_efficient_attention

from briskgpt.engine.device import free_memory
from briskgpt.engine.shipped import as_shipped
from briskgpt.model.build import size_of
from briskgpt.model.cache import Cache
from briskgpt.model.parts import evaluating, logits_of, offers_head

MOST_LOGITS = 1 << 25  # held at once: 128 MB in fp32, however long the window


def agree(found: Tensor, wanted: Tensor) -> bool:
    """Whether two sets of logits differ only by rounding: in TF32 on a GPU, and else in fp32."""
    found, wanted = (logits.log_softmax(-1).nan_to_num(neginf=0) for logits in (found, wanted))
    gap = float((found - wanted).abs().max() / wanted.std().clamp(min=1e-6))
    return gap < (5e-3 if found.is_cuda else 2e-4)


class Inference:
    """Any module from tokens to logits. It is moved to the device, and its weights stay fp32."""

    def __init__(self, model: nn.Module, device: torch.device | str, dtype: torch.dtype) -> None:
        self.device = torch.empty(0, device=device).device  # with its index
        if any(t.device != self.device for t in (*model.parameters(), *model.buffers())):
            model.to(self.device)
        self.model: Any = model
        self.dtype = dtype
        self.has_head = offers_head(model)

    def __call__(
        self, tokens: Tensor, cache: Cache | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """tokens (B, T) -> what `at` takes: the body's output or, with no head, the logits."""
        with self._running():
            return self._body(tokens, cache, positions)

    def at(self, output: Tensor, index: Any) -> Tensor:
        """logits[index]. The head, a third of GPT-2's work, sees only those positions."""
        with self._running():
            return self._head(output[index])

    def heads(self, output: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The logits for N positions of an output, a chunk at a time, each after its slice of N."""
        size = max(1, MOST_LOGITS // self.vocab_size)
        for start in range(0, len(output), size):
            yield (some := slice(start, start + size)), self.at(output, some)

    def next_logits(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        """tokens (B, T) -> (B, V)."""
        with self._running():
            return self._head(self._body(tokens, cache, None)[:, -1])

    @cached_property
    def vocab_size(self) -> int:
        return self.next_logits(torch.zeros(1, 1, dtype=torch.long, device=self.device)).shape[1]

    def tokens_at_once(self) -> int:
        """As many as speed things up, and have room for their KV cache and their logits."""
        size = 8 * (size_of(self.model, "n_layer", 24) + 8) * size_of(self.model, "n_embd", 1024)
        size += 0 if self.has_head else 16 * self.vocab_size
        if self.device.type != "cuda":
            return min(2**31 // size, 2**13)
        spare = free_memory() + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return min(spare // 2 // size, 2**18)

    @cached_property
    def has_varlen(self) -> bool:
        """Whether torch has an attention kernel here that takes rows of any lengths, unpadded."""
        if self.device.type != "cuda" or torch.version.hip:
            return False
        config = self.model.config
        D = size_of(self.model, "head_dim", 0) or config.n_embd // config.n_head
        dtype = next(self.model.parameters()).dtype if self.dtype == torch.float32 else self.dtype
        q = torch.empty(1, 1, 8, D, dtype=dtype, device=self.device)
        return can_use_efficient_attention(SDPAParams(q, q, q, None, 0.0, True, False))

    @cached_property
    def keeps_rows_apart(self) -> bool:
        """Whether a padded row of a batch gets its logits alone. Experts that fill up do not."""
        if as_shipped(self.model):
            return True
        T = min(24, size_of(self.model, "block_size", 8))
        draws = torch.Generator().manual_seed(0)
        exact = Inference(self.model, self.device, torch.float32)
        tokens = torch.randint(self.vocab_size, (4, T), generator=draws).to(self.device)
        alone = exact.next_logits(tokens[-1:, : T // 2 + 1])
        return agree(exact.at(exact(tokens), (-1, T // 2)), alone)

    @contextmanager
    def _running(self) -> Iterator[None]:
        half = self.dtype != torch.float32
        precision = torch.autocast(self.device.type, self.dtype if half else None, half)
        with evaluating(self.model), precision:
            yield

    def _body(self, tokens: Tensor, cache: Cache | None, positions: Tensor | None) -> Tensor:
        if self.has_head:
            return self.model.body(tokens, cache, positions)
        named = {"cache": cache, "positions": positions}  # a module need not take either
        return logits_of(self.model(tokens, **{k: v for k, v in named.items() if v is not None}))

    def _head(self, x: Tensor) -> Tensor:
        return self.model.head(x) if self.has_head else x
