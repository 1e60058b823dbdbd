"""Many prompts at once, of any lengths, each with the result that it would get alone.

Our own GPT-2 and Llama read a batch as one long sequence with no padding, and only their KV cache
knows of rows. Any other code is told nothing new: it writes for prompts of equal length side by
side, and is scored on rows that are padded on the right. The reference is model/generate.py.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from briskgpt.engine.attention import attend
from briskgpt.engine.inference.decode import Decoder
from briskgpt.engine.inference.inference import Inference
from briskgpt.model.cache import Cache
from briskgpt.model.generate import Sampling, pick

Ids = list[int]
Add = Callable[[int, Ids], bool]


def places(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each token, when rows of these lengths are laid end to end."""
    row = np.repeat(np.arange(len(counts)), counts)
    return row, np.arange(len(row)) - (counts.cumsum() - counts)[row]


def batches(
    model: Inference, lengths: np.ndarray, tokens: int = 0, unpadded: int = 0
) -> Iterator[np.ndarray]:
    """The rows of each batch. The longest go first, so that a batch's rows are alike.

    Each row takes the room of its batch's longest, unless that is no longer than `unpadded`.
    """
    order, tokens = np.argsort(-lengths, kind="stable"), tokens or model.tokens_at_once()
    while len(order):
        sizes = lengths[order[: 8192 if model.keeps_rows_apart else 1]]
        room = sizes if sizes[0] <= unpadded else np.full_like(sizes, sizes[0])
        size = max(1, np.searchsorted(room.cumsum(), tokens, "right"))
        yield order[:size]
        order = order[size:]


def longest_ragged(decoder: Decoder) -> int:
    """The longest prompt for a RaggedCache. One past it fills the device, and has a large mask."""
    return 2048 if decoder.is_gpt_or_llama else 0


class RaggedCache(Cache):
    """The keys and values of prompts, with `room` for more tokens after each.

    They lie in the order in which they were read. `slots` says where, by row and position.
    """

    def __init__(self, model: Inference, prompts: list[Ids], room: int = 0) -> None:
        self.model, self.lengths = model, np.array([len(prompt) for prompt in prompts])
        rows, untyped = np.arange(len(prompts)), list[Any](prompts)
        self.slots = np.zeros((len(rows), self.lengths.max() + room), dtype=np.int64)
        # A template begins them all alike, and that much is read and kept once.
        shared = min(len(commonprefix(untyped)), int(self.lengths.min()) - 1)
        rest, tokens = self.lengths - shared, list(chain(*(p[shared:] for p in prompts)))
        super().__init__(shared + len(tokens) + len(rows) * room, model.device)
        if shared:
            self.read(rows[:1], rows[:1], np.array([shared]), prompts[0][:shared])
            self.slots[:, :shared] = self.slots[0, :shared]
        self.last = self.read(rows, self.lengths - rest, rest, tokens)[rest.cumsum() - 1]  # (B, C)

    def read(
        self,
        rows: np.ndarray,
        starts: np.ndarray,
        counts: np.ndarray,
        tokens: Any,
        keep: bool = True,
    ) -> Tensor:
        """Each of `rows` gets so many of the N `tokens`, from that position on. Returns (N, C)."""
        (line, column), ends = places(counts), starts + counts
        positions, self.T, self.S = starts[line] + column, int(counts.max()), int(ends.max())
        self.kept = slice(self.length, self.length + len(line)) if keep else None
        if self.kept:
            self.slots[rows[line], positions] = self.length + np.arange(len(line))
            self.length = self.kept.stop
        if self.model.has_varlen:
            self.edges = [self._sent(np.append(0, n.cumsum())).int() for n in (counts, ends)]
        else:  # each row is padded to T queries and S keys
            index, ends = torch.arange(self.S, device=self.device), np.full_like(ends, self.S)
            self.mask = index <= (self._sent(starts)[:, None] + index[: self.T])[:, None, :, None]
            self.places = self._sent(line), self._sent(column)
        self.seen = self._sent(self.slots[rows, : self.S][np.arange(self.S) < ends[:, None]])
        self.new = self._sent((ends.cumsum() - ends)[line] + positions)  # their places in `seen`
        self.positions = self._sent(positions)
        return self.model(self._sent(tokens).view(1, -1), self)[0]

    def _sent(self, values: Any) -> Tensor:
        values = np.array(values) if isinstance(values, list) else values  # quicker than torch
        return torch.as_tensor(values).to(self.device, non_blocking=True)  # with no host sync

    def branch(self, rows: np.ndarray, endings: list[Ids]) -> Tensor:
        """The output for each token of an ending after its row's prompt. A row may come twice."""
        counts = np.array([len(ending) for ending in endings])
        return self.read(rows, self.lengths[rows], counts, list(chain(*endings)), keep=False)

    def advance(self, T: int) -> Tensor:
        return self.positions

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (t[0].transpose(0, 1).to(v.dtype) for t in (q, k, v))  # each (N, H, D)
        if layer not in self.layers:
            self.layers[layer] = v.new_empty(self.size, 2, *v.shape[1:])
        memory, new = self.layers[layer], torch.stack([k, v], 1)
        if self.kept:
            memory[self.kept] = new
        # A copy, with the keys and values of one row after another.
        keys, values = memory.index_select(0, self.seen).index_copy_(0, self.new, new).unbind(1)
        if (group := q.shape[1] // k.shape[1]) > 1:
            keys, values = (t.repeat_interleave(group, 1) for t in (keys, values))
        by = self._varlen if self.model.has_varlen else self._padded
        return by(q, keys, values).transpose(0, 1)[None]

    def _padded(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        B = len(self.mask)
        queries = q.new_zeros(B, self.T, *q.shape[1:])
        queries[self.places] = q
        keys, values = (t.unflatten(0, (B, -1)).transpose(1, 2) for t in (keys, values))
        y = attend("efficient", queries.transpose(1, 2), keys, values, self.mask)
        return y.transpose(1, 2)[self.places]

    def _varlen(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The same, by the kernel behind torch's attention, which can be told where rows end."""
        kernel, from_the_last_key = torch.ops.aten._efficient_attention_forward, 2  # a causal mask
        sizes = *self.edges, self.T, self.S
        return kernel(q[None], keys[None], values[None], None, *sizes, 0.0, from_the_last_key)[0][0]


class NoCache:
    """The same outputs from any module, which reads a prompt again with each of its endings."""

    def __init__(self, model: Inference, prompts: list[Ids], room: int = 0) -> None:
        self.model, self.prompts = model, [prompt[:-1] for prompt in prompts]
        self.last = self.branch(np.arange(len(prompts)), [prompt[-1:] for prompt in prompts])
        self.prompts = prompts

    def branch(self, rows: np.ndarray, endings: list[Ids]) -> Tensor:
        prompts = [self.prompts[row] for row in rows]
        texts = [torch.tensor(a + b) for a, b in zip(prompts, endings, strict=True)]
        output = self.model(nn.utils.rnn.pad_sequence(texts, True).to(self.model.device))
        line, column = places(np.array([len(ending) for ending in endings]))
        return output[line, np.array([len(prompt) for prompt in prompts])[line] + column]


def write(decoder: Decoder, texts: list[Ids], left: np.ndarray, how: Sampling, add: Add) -> None:
    """Continue each text until it has no tokens `left`.

    `add(i, tokens)` appends to text i, lowers its `left`, and says whether any are left.
    """
    model, context = decoder.model, decoder.context
    # For a few texts, the CUDA graph is quicker than a ragged batch.
    may_be_ragged = how.repetition_penalty == 1 and not (decoder.static and len(texts) < 16)
    longest = min(context, longest_ragged(decoder)) if may_be_ragged else 0
    while len(todo := np.flatnonzero(left)):
        lengths = np.array([len(texts[i]) for i in todo])
        # Most answers end long before their limit. One that outgrows its room is read again.
        room, ragged = np.minimum(left[todo], np.maximum(32, 2 * lengths)), lengths <= longest
        for some in batches(model, (lengths + room)[ragged]):
            rows, steps = todo[ragged][some], int(room[ragged][some].max())
            _write_ragged(decoder, texts, rows, steps, how, add)
        for length in np.unique(lengths[~ragged]):
            alike = todo[lengths == length]
            for some in batches(model, np.minimum(length + left[alike], context)):
                rows = alike[some]
                for news in decoder.extend([texts[i] for i in rows], int(left[rows].max()), how):
                    if not sum(add(i, new) for i, new in zip(rows, news, strict=True)):
                        break


def _write_ragged(
    decoder: Decoder, texts: list[Ids], rows: np.ndarray, steps: int, how: Sampling, add: Add
) -> None:
    """At most `steps` tokens for these texts. One that ends or fills the context drops out."""
    cache, live = RaggedCache(decoder.model, [texts[i] for i in rows], steps), np.arange(len(rows))
    output, made = cache.last, []
    for step in range(1, steps + 1):
        made.append(torch.cat([pick(logits, how) for _, logits in decoder.model.heads(output)]))
        tokens, fits = made[-1], cache.lengths[live] + step <= decoder.context
        if step % (4 if output.is_cuda else 1) == 0 or step == steps or not fits.all():
            news = torch.cat(made, 1).tolist()  # the host sync
            fits &= [add(i, new) for i, new in zip(rows[live], news, strict=True)]
            tokens, live, made = tokens[fits], live[fits], []
        if not len(live) or step == steps:
            return
        output = cache.read(live, cache.lengths[live] + step - 1, np.ones_like(live), tokens)
