"""Branches in a CUDA graph. A small step's kernels fill little of a GPU, so several run at once.

The work is the same as in order, which is the reference, and is what happens outside a graph.
Branches cost memory, since each stream has a pool of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

_forking = False
_early: list[Any] | None = None  # what `ahead` has made. Its memory must not be used again yet


@cache
def stream(name: Any) -> torch.cuda.Stream:
    return torch.cuda.Stream()


@contextmanager
def forking(allowed: bool, ahead: bool) -> Iterator[None]:
    """Around a graph's function. With `ahead`, it moves no parameter until it has read them all."""
    global _forking, _early
    _forking, _early = allowed, [] if ahead else None
    stream("ahead").wait_stream(stream("trunk"))
    try:
        yield
    finally:
        stream("trunk").wait_stream(stream("ahead"))
        _forking, _early = False, None


def _on_trunk() -> bool:
    return _forking and torch.cuda.current_stream() == stream("trunk")


def together(*works: Callable[[], Any]) -> list[Any]:
    """The results of works that do not depend on one another."""
    if not _on_trunk():
        return [work() for work in works]
    results, branches = [], [stream(i) for i in range(len(works))]
    try:
        for branch, work in zip(branches, works, strict=True):
            branch.wait_stream(stream("trunk"))
            with torch.cuda.stream(branch):
                results.append(work())
    finally:
        for branch in branches[: len(results) + 1]:
            stream("trunk").wait_stream(branch)
    return results


def ahead(function: Callable[..., Any], tensor: torch.Tensor, *args: Any) -> Any:
    """function(tensor, *args). A parameter is ready from the start, so that need not wait."""
    if _early is None or not isinstance(tensor, torch.nn.Parameter) or not _on_trunk():
        return function(tensor, *args)
    with torch.cuda.stream(stream("ahead")):
        _early.append(function(tensor, *args))
    stream("trunk").wait_stream(stream("ahead"))
    return _early[-1]
