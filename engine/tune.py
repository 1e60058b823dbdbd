"""Choose among kernels by timing them on the card at hand, and remember the winner."""

import hashlib
import os
import statistics
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from briskgpt import __version__

T = TypeVar("T")


def gpu_seconds(run: Callable[[], Any], repeats: int = 10) -> float:
    """The median time of `run` on the GPU, without the host's time to launch it."""
    run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    torch.cuda._sleep(repeats * 2_000_000)  # the host queues all the work during this wait
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    events[-1].synchronize()
    return (
        statistics.median(a.elapsed_time(b) for a, b in zip(events, events[1:], strict=False)) / 1e3
    )


def fastest(job: str, trials: dict[T, Callable[[], Callable[[], Any]]]) -> T:
    """The key of the quickest trial. A trial makes its inputs and returns the work to time."""
    if len(trials) == 1 or not torch.cuda.is_available():
        return next(iter(trials))
    from triton import OutOfResources

    about = f"{torch.cuda.get_device_name()} {torch.__version__} {__version__} {job} {list(trials)}"
    folder = Path(os.environ.get("BRISKGPT_CACHE", "~/.cache/briskgpt")).expanduser() / "tuned"
    path = folder / hashlib.sha256(about.encode()).hexdigest()[:16]
    with suppress(OSError, ValueError, IndexError):
        return list(trials)[int(path.read_text())]

    times = {}
    with torch.random.fork_rng([torch.cuda.current_device()]), torch.enable_grad():
        for name, trial in trials.items():
            with suppress(OutOfResources):  # a tile too large for this card's shared memory
                times[name] = gpu_seconds(trial())
    best = min(times, key=lambda name: times[name])
    with suppress(OSError):  # with no cache, the next run measures again
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(str(list(trials).index(best)))
    return best
