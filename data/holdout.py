"""Choose whole documents for validation, and move their tokens out of the training file."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

GROUP = 1 << 16  # documents weighed at a time, so that memory stays flat however many there are
TOLERANCE = 0.25  # how far whole documents may miss the share that was asked for


def choose(lengths: Path, fraction: float, seed: int, may_cut: bool) -> Iterator[tuple[int, int]]:
    """Spans of tokens, in order, that add up to `fraction` of all. `lengths` is a file of int64."""
    draws, n_documents = np.random.PCG64(seed % 2**64), lengths.stat().st_size // 8
    at = taken = 0
    for first in range(0, n_documents, GROUP):
        sizes = np.fromfile(lengths, np.int64, count=GROUP, offset=8 * first)
        ends = at + sizes.cumsum()
        at = int(ends[-1])
        target = round(at * fraction)
        share = np.zeros_like(sizes)  # the tokens that each document gives
        order = np.argsort(draws.random_raw(len(sizes)))
        for i, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
            if taken + size <= target:
                share[i] = size
                taken += size
        rest = np.flatnonzero(share == 0)
        if first + GROUP >= n_documents and len(rest) and taken < target:
            # Every document that is left would overshoot. Take the shortest if that comes closer.
            shortest, longest = rest[sizes[rest].argmin()], rest[sizes[rest].argmax()]
            under, over = target - taken, taken + sizes[shortest] - target
            if len(rest) > 1 and (over < min(under, TOLERANCE * target) or not (taken or may_cut)):
                share[shortest] = sizes[shortest]
            elif may_cut and under > TOLERANCE * target:
                share[longest] = under
        yield from ((int(ends[i] - share[i]), int(ends[i])) for i in np.flatnonzero(share))


def move(spans: Iterator[tuple[int, int]], train: Path, val: Path, width: int) -> None:
    """Move spans of `width`-byte items. The rest close up in place, which needs no more disk."""
    with train.open("rb") as source, train.open("r+b") as kept, val.open("wb") as moved:
        for start, stop in spans:
            copy(source, kept, start * width)
            copy(source, moved, stop * width)
        copy(source, kept, train.stat().st_size)
        kept.truncate()


def copy(source: IO[bytes], target: IO[bytes], stop: int) -> None:
    while block := source.read(min(stop - source.tell(), 1 << 20)):
        target.write(block)
