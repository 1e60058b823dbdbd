"""Autotuning: choose among kernels by timing them on the GPU at hand, and remember the winner."""

import statistics
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from briskgpt.cache import cache_entry
from briskgpt.errors import notice
from briskgpt.terminal import brief

T = TypeVar("T")
EXPERIMENTAL = "overlap"  # the name of a trial that is written in Gluon, whose API still moves
_winners: dict[tuple[Any, ...], Any] = {}  # of this process: every block asks the same questions


def can_overlap(dtype: torch.dtype) -> bool:
    """Whether overlap.py can run here. Its instructions are Hopper's alone."""
    nvidia = torch.cuda.is_available() and torch.version.hip is None
    return nvidia and dtype == torch.bfloat16 and torch.cuda.get_device_capability() == (9, 0)


def gpu_seconds(run: Callable[[], Any], repeats: int = 10, with_host: bool = False) -> float:
    """The median time of `run` by the GPU's clock. Python's share is left out, as in a graph."""
    run()
    began = time.perf_counter()
    run()
    launch_seconds = 0 if with_host else time.perf_counter() - began
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    torch.cuda._sleep(int(launch_seconds * repeats * 3e9))  # cycles: all is queued meanwhile
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    events[-1].synchronize()
    return (
        statistics.median(a.elapsed_time(b) for a, b in zip(events, events[1:], strict=False)) / 1e3
    )


def fastest(job: str, trials: Mapping[T, Callable[[], Callable[[], Any]]]) -> T:
    """The key of the quickest trial. A trial makes its inputs and returns the work to time."""
    if len(trials) == 1 or not torch.cuda.is_available():
        return next(iter(trials))
    question = job, *trials
    if question not in _winners:
        path = cache_entry("tuned", torch.cuda.get_device_name(), torch.__version__, question)
        _winners[question] = _recall_or_time(path, trials)
    return _winners[question]


def _recall_or_time(path: Path, trials: Mapping[T, Callable[[], Callable[[], Any]]]) -> T:
    from triton import OutOfResources

    with suppress(OSError, ValueError, IndexError):
        return list(trials)[int(path.read_text())]

    times, failures = {}, []
    with (
        torch.random.fork_rng([torch.cuda.current_device()]),
        torch.enable_grad(),
        # This may be inside an activation checkpoint, which must not count a trial's tensors.
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    ):
        for name, trial in trials.items():
            try:
                with warnings.catch_warnings(action="ignore"):
                    times[name] = gpu_seconds(trial())
            except OutOfResources:  # a tile too large for this GPU's shared memory
                pass
            except Exception as error:
                if name != EXPERIMENTAL or isinstance(error, torch.OutOfMemoryError):
                    raise
                failures.append(f"the {name} kernel did not build ({brief(error)}): using another")
    best = min(times, key=lambda name: times[name])
    if failures:  # not saved, so that the next run tries it again
        notice(failures[0])
        return best
    with suppress(OSError):  # with no cache, the next run measures again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(list(trials).index(best)))
    return best


_thread = threading.local()


def bind_context(device: torch.device) -> None:
    """Tensor descriptors need a CUDA context, and autograd's thread has none before a launch."""
    if getattr(_thread, "device", None) != device:
        torch.ones(1, device=device)
        _thread.device = device
