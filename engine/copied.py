"""The longest stretch of a sample that the training text holds too: is the model reciting?"""

import time

import numpy as np

from data.tokens import Split

CHUNK = 1 << 20  # tokens in memory at a time


def spelled(ids: np.ndarray) -> str:
    """A character for each token, so that Python's fast search for substrings does the work."""
    points = ids.astype("<u4")
    points[points >= 0xD800] += 0x800  # surrogates are not characters
    return points.tobytes().decode("utf-32-le")


def longest_copies(
    samples: list[list[int]], split: Split, seconds: float
) -> tuple[list[slice], int]:
    """Each sample's longest span in `split`, and how many tokens there was time to search."""
    deadline, overlap = time.monotonic() + seconds, max(map(len, samples), default=0)
    needles = [spelled(np.array(ids)) for ids in samples]
    spans, searched = [slice(0, 0)] * len(samples), 0
    while searched < len(split):
        text = spelled(split[max(0, searched - overlap) : searched + CHUNK])
        for i, needle in enumerate(needles):
            # Only a span longer than the best so far is worth a search, so each start needs one.
            start, length = 0, spans[i].stop - spans[i].start
            while start + length < len(needle):
                if needle[start : start + length + 1] in text:
                    length += 1
                    spans[i] = slice(start, start + length)
                else:
                    start += 1
        searched = min(searched + CHUNK, len(split))
        if time.monotonic() > deadline:
            break
    return spans, searched
