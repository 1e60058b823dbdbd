"""Whole questions and answers, packed into rows so that little of a row is padding."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from data.tokens import IS_LAST, IS_QUESTION, Split

Span = tuple[int, int]  # start and stop


class Packing:
    def __init__(self, split: Split, block_size: int) -> None:
        assert split.mask is not None
        self.split, self.mask, self.room = split, split.mask, block_size + 1
        self.cut = 0  # examples that are longer than a row
        spans: list[Span] = []
        for start, stop in pairwise([0, *(np.flatnonzero(self.mask == IS_LAST) + 1).tolist()]):
            if stop - start <= self.room:
                spans.append((start, stop))
                continue
            # Cut from the end, so that a short answer stays with the end of a long question.
            # Pieces share one token, so that every token of the answer is still a target.
            self.cut += 1
            pieces = [(max(start, b - self.room), b) for b in range(stop, start + 1, -block_size)]
            spans += [(a, b) for a, b in pieces if self.mask[a + 1 : b].any()]
        self.rows = pack(spans, self.room)

    def read(self, picks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These rows' tokens, padded with -1, and which of them are answers: each (B, T + 1)."""
        tokens = np.full((len(picks), self.room), -1, dtype=np.int64)
        answers = np.zeros(tokens.shape, dtype=bool)
        for i, pick in enumerate(picks):
            at = 0
            for start, stop in self.rows[pick]:
                end = at + stop - start
                tokens[i, at:end] = self.split[start:stop]
                answers[i, at + 1 : end] = self.mask[start + 1 : stop] != IS_QUESTION
                at = end
        return tokens, answers


def pack(spans: list[Span], room: int) -> list[list[Span]]:
    """Rows of at most `room` tokens that hold each span once."""
    waiting = defaultdict(list)  # by length, the longest first
    for span in sorted(spans, key=lambda span: span[0] - span[1]):
        waiting[span[1] - span[0]].append(span)
    rows = []
    while waiting:
        lengths = fullest_row(waiting, room)
        # The search is the slow part, so its answer is used for as many rows as it can be.
        for _ in range(min(len(waiting[n]) // lengths.count(n) for n in set(lengths))):
            rows.append([waiting[n].pop() for n in lengths])
        for n in set(lengths):
            if not waiting[n]:
                del waiting[n]
    return sorted(rows)  # by place in the file, so that the first rows are a fair sample


def fullest_row(waiting: dict[int, list[Span]], room: int) -> list[int]:
    """The longest length that waits, and the others that best fill the rest of its row."""
    longest = next(iter(waiting))
    free = room - longest
    offers = (
        n
        for n, spans in waiting.items()
        if n <= free
        for _ in range(min(len(spans) - (n == longest), free // n))
    )
    sums, steps = 1, []  # bit k of `sums` is set if some of the offers so far add up to k
    for n in offers:
        steps.append((n, sums))
        sums |= (sums << n) & ((2 << free) - 1)
        if sums >> free:
            break
    lengths, total = [longest], sums.bit_length() - 1
    for n, without in reversed(steps):
        if not without >> total & 1:
            lengths.append(n)
            total -= n
    return lengths
