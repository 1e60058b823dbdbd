"""Token ids in, more token ids out, by the quickest way that is known to be right.

The reference is model/generate.py, by which edited code runs. Shipped code samples from a copy in
half precision. On a GPU, which would spend its time waiting for Python, each of its tokens is one
replay of a CUDA graph.
"""

import copy
import math
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from briskgpt.cache import mark_of, set_mark
from briskgpt.engine.attention import preferring
from briskgpt.engine.device import Hardware, free_memory
from briskgpt.engine.fast.graph import Graphed
from briskgpt.engine.fast.linear_cross_entropy import centred
from briskgpt.engine.inference.inference import Inference, agree
from briskgpt.engine.shipped import as_shipped
from briskgpt.errors import notice
from briskgpt.model import GPT, Llama
from briskgpt.model import generate as reference
from briskgpt.model.cache import Cache
from briskgpt.model.generate import Sampling
from briskgpt.model.parts import offers_head, takes_cache
from briskgpt.terminal import brief

CHUNK = 32  # tokens made between two host syncs


def samples_as_shipped(model: Any) -> bool:
    """Whether it is one of our models, and neither it nor the sampling loop has been edited."""
    shipped = offers_head(model) and as_shipped(model, Cache, reference.generate)
    return shipped and type(model.lm_head) is nn.Linear and model.lm_head.bias is None


class CentredHead(nn.Module):
    """lm_head in half precision, less its mean row.

    GPT-2's logits lie near -100, where bf16 moves in halves. Without that row they lie near 0.
    """

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features = len(weight)
        self.mean: Any
        self.weight, self.mean = centred(weight, dtype)  # with spare rows, for the tensor cores
        self.exact = True  # whether to add that row's share back, which a softmax would ignore

    def forward(self, x: Tensor) -> Tensor:
        logits = F.linear(x, self.weight)[..., : self.out_features]
        return logits + (x * self.mean).sum(-1, keepdim=True) if self.exact else logits


def rounded_copy(model: Any, device: torch.device | str, dtype: torch.dtype) -> nn.Module:
    """With its weights in `dtype`: autocast would round every one of them again for each token."""
    made: dict[int, Any] = {
        id(p): nn.Parameter(p.detach().to(device).to(dtype), requires_grad=False)
        for p in model.parameters()
    }
    if dtype != torch.float32:
        made[id(model.lm_head)] = CentredHead(model.lm_head.weight.detach().to(device), dtype)
    return copy.deepcopy(model, made).eval()


def cache_fault(model: Inference, length: int) -> str:
    """Why cached logits would not be the model's own over `length` tokens, or "" if they are."""
    exact = Inference(model.model, model.device, torch.float32)
    draws = torch.Generator().manual_seed(0)
    tokens = torch.randint(exact.vocab_size, (1, length), generator=draws).to(model.device)
    wanted = exact.next_logits(tokens)
    cache = Cache(length, model.device)
    try:
        for some in tokens[:, :-2], tokens[:, -2:-1], tokens[:, -1:]:
            if some.numel():
                found = exact.next_logits(some, cache)
    except Exception as error:  # the pass with no cache worked, so the fault is in this branch
        return f"the model fails with it ({brief(error, 80)})"
    return "" if agree(found, wanted) else "with it the model gives other logits than in training"


class StaticCache(Cache):
    """A KV cache for one token at a time, whose length is a tensor: no shape ever changes."""

    def __init__(self, size: int, device: torch.device, kernels: bool) -> None:
        super().__init__(size, device)
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        self.kernels = kernels
        self.mask: Tensor | None = None  # the first layer makes it for all

    def advance(self, T: int) -> Tensor:
        self.position += 1
        self.mask = None
        return self.position

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        memory = self.memory(layer, k)
        if self.kernels and q.shape[-1].bit_count() == 1:
            from briskgpt.engine.kernels.decode import attend

            return attend(q, k, v, memory, self.position)
        if self.mask is None:
            future = torch.arange(self.size, device=self.device) > self.position
            self.mask = q.new_zeros(1, self.size).masked_fill_(future, -torch.inf)
        keys = memory[0].index_copy_(2, self.position, k)
        values = memory[1].index_copy_(2, self.position, v)
        # Query heads that share keys go through as so many queries of one head.
        grouped = q.reshape(*k.shape[:2], -1, k.shape[3])
        with preferring("efficient"):
            y = F.scaled_dot_product_attention(grouped, keys, values, self.mask)
        return y.reshape(q.shape)


class StaticLoop:
    """The buffers and the graphs for so many samples, in a cache of `size` positions."""

    def __init__(
        self, model: Inference, samples: int, size: int, how: Sampling, kernels: bool
    ) -> None:
        self.model, self.how, device = model, how, model.device
        self.cache = StaticCache(size, device, kernels)
        self.text = torch.zeros(samples, size + 1, dtype=torch.long, device=device)
        self.newest = self.text[:, :1].clone()
        self.seen = self.seeds = None
        if how.repetition_penalty != 1:
            self.seen = torch.zeros(samples, model.vocab_size, dtype=torch.bool, device=device)
        self.next_logits: Callable[[Tensor, Cache], Tensor] = model.next_logits
        if kernels:
            from briskgpt.engine.inference.fused import fused_logits

            self.next_logits = fused_logits(model.model, samples) or self.next_logits
            if how.temperature > 0 and how.top_p == 1:  # what the top-k kernel can draw
                self.seeds = torch.zeros(samples, dtype=torch.long, device=device)
        loop = weakref.proxy(self)  # a cycle would keep the GPU's memory from a run's next step
        self.step: Callable[..., None] = lambda: loop._step()
        self.slide: Callable[..., Tensor] = lambda window: loop._slide(window)
        if device.type == "cuda":
            self.step, self.slide = Graphed(self.step), Graphed(self.slide)

    def _draw(self, logits: Tensor) -> None:
        """Put the next tokens in `newest`."""
        how = self.how
        if self.seen is not None:
            logits = reference.penalise(logits, self.seen, how)
        if self.seeds is None:
            self.newest.copy_(reference.pick(logits, how))
        else:
            from briskgpt.engine.kernels.pick import pick

            pick(logits[:, : how.vocab_size], how.temperature, how.top_k, self.seeds, self.newest)
        if self.seen is not None:
            self.seen.scatter_(1, self.newest, True)

    def _step(self) -> None:
        self._draw(self.next_logits(self.newest, self.cache))
        self.text[:, 1:].index_copy_(1, self.cache.position, self.newest)

    def _slide(self, window: Tensor) -> Tensor:
        with preferring("flash"):
            self._draw(self.model.next_logits(window))
        return torch.cat([window[:, 1:], self.newest], dim=1)

    def generate(self, prompt: Tensor, count: int, context: int) -> Iterator[list[list[int]]]:
        tokens = prompt[:, -context:]
        T = tokens.shape[1]
        self.text[:, :T] = tokens
        self.newest[:] = tokens[:, -1:]
        if self.seeds is not None:
            self.seeds.random_()
        if self.seen is not None:
            self.seen.zero_().scatter_(1, prompt, True)
        self.cache.position.fill_(T - 2)
        if T > 1:  # prefill: all of the prompt but its last token goes in at once
            prefill = Cache(self.cache.size, self.model.device)
            prefill.layers = self.cache.layers
            with preferring("flash"):  # cuDNN plans slowly for each new length
                self.model(tokens[:, :-1], prefill)
        cached = min(T + count, context + 1)
        for start in range(T, cached, CHUNK):
            stop = min(start + CHUNK, cached)
            for _ in range(start, stop):
                self.step()
            yield self.text[:, start:stop].tolist()
        window = self.text[:, 1:]  # past the context, the last `context` tokens are read anew
        for start in range(cached, T + count, CHUNK):
            chunk = []
            for _ in range(min(CHUNK, T + count - start)):
                window = self.slide(window)
                chunk.append(window[:, -1])
            yield torch.stack(chunk, 1).tolist()


class Decoder:
    """`context` is the config's unless it is given. `static` is the default on a GPU.

    Unless it is `rounded`, it makes no copy of the weights, for which a run may have no room.
    """

    def __init__(
        self,
        model: Any,
        device: torch.device | str,
        dtype: torch.dtype,
        context: int = 0,
        kernels: bool = False,
        static: bool | None = None,
        rounded: bool = True,
    ) -> None:
        self.context = context or model.config.block_size
        self.shipped = samples_as_shipped(model)
        self.is_gpt_or_llama = self.shipped and type(model) in (GPT, Llama)
        if self.shipped and rounded:
            model, dtype = rounded_copy(model, device, dtype), torch.float32  # no autocast
        self.model = Inference(model, device, dtype)
        if self.shipped:  # the tests have shown it, and the copy would not pass for shipped
            self.model.keeps_rows_apart = True
        on_gpu = self.model.device.type == "cuda"
        self.static = self.shipped and (on_gpu if static is None else static)
        self.kernels = kernels and self.static
        self.cached = takes_cache(model)
        self.checked_length = math.inf if self.shipped else 0
        self.loops: dict[Any, StaticLoop] = {}  # only the latest is kept
        self.may_draft = False  # whether float32 was our choice, on a card that gains by float16

    @cached_property
    def draft(self) -> Inference | None:
        """A copy in float16, which picks among labels and leaves close calls to the model."""
        model, device = self.model.model, self.model.device
        if not (self.may_draft and self.is_gpt_or_llama):
            return None
        if device.type == "cuda" and 2 * sum(p.nbytes for p in model.parameters()) > free_memory():
            return None
        notice("labels are picked in float16, and close calls in float32 (see --dtype)")
        draft = Inference(rounded_copy(model, device, torch.float16), device, torch.float32)
        draft.model.lm_head.exact, draft.keeps_rows_apart = False, True
        return draft

    def generate(
        self, prompt: list[int], samples: int, count: int, how: Sampling
    ) -> Iterator[list[list[int]]]:
        """Continue `prompt` by `count` tokens. Yields the newest few tokens of every sample."""
        # Of what lies before the context, only the penalty asks, and only which tokens it has.
        prompt = [*set(prompt[: -self.context]), *prompt[-self.context :]]
        return self.extend([prompt] * samples, count, how)

    @torch.no_grad()
    def extend(
        self, prompts: list[list[int]], count: int, how: Sampling
    ) -> Iterator[list[list[int]]]:
        """The same for prompts of one length."""
        tokens, samples = torch.tensor(prompts, device=self.model.device), len(prompts)
        length = min(self.context, len(prompts[0]) + count)
        if self.static:
            yield from self._loop(samples, length, how).generate(tokens, count, self.context)
            return
        if self.cached and length > self.checked_length:
            self.checked_length = length
            if why := cache_fault(self.model, length):
                self.cached = False
                notice(f"sampling has no KV cache: {why}. Make the same edit in Cache.attend")

        def next_logits(new: Tensor, cache: Cache | None) -> Tensor:
            with preferring("flash" if new.is_cuda else "auto"):  # cuDNN plans each new length
                # A cache that is not used stays empty, and `new` is then the whole text.
                return self.model.next_logits(new, cache if self.cached else None)

        for new in reference.generate(next_logits, tokens, count, self.context, how):
            yield new.tolist()

    def _loop(self, samples: int, length: int, how: Sampling) -> StaticLoop:
        size, model = min(self.context, math.ceil(length / 256) * 256), self.model.model
        if (key := (samples, size, how, self.kernels)) not in self.loops:
            self.loops.clear()
            # A penalty reads a logit's sign, and the speedrun's soft cap its size.
            model.lm_head.exact = how.repetition_penalty != 1 or not self.is_gpt_or_llama
            self.loops[key] = StaticLoop(self.model, *key)
        return self.loops[key]


def make_decoder(
    model: nn.Module,
    hw: Hardware,
    dtype: str,
    compile: bool | str,
    long_job: bool,
    context: int = 0,
) -> Decoder:
    """Kernels are used if asked for, if the job is worth building them, or if they are built."""
    built = mark_of(hw.name, dtype, torch.__version__, [p.shape for p in model.parameters()])
    wanted = long_job or built.exists() if compile == "auto" else bool(compile)
    kernels = wanted and hw.runs_kernels and dtype != "float32"
    decoder = Decoder(model, hw.device, getattr(torch, dtype), context, kernels)
    if decoder.kernels:
        try:
            next(decoder.generate([0], 1, 1, Sampling()))
        except Exception as error:  # Triton needs a C compiler, for one
            decoder.kernels = False
            notice(f"sampling falls back to torch's kernels: {brief(repr(error))}")
        else:
            set_mark(built)
    return decoder
