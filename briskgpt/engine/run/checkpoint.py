"""ckpt.pt and best/: written beside training, and never half-written.

Each file gets its name by a rename, so a crash or a full disk at any moment leaves the last save.
Within a run only the weights' file in best/ changes, so best/ is always of one moment.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import serialization

from briskgpt import outputs
from briskgpt.engine.run.folder import way_on
from briskgpt.errors import FULL, UserError
from briskgpt.formats import hf
from briskgpt.model.bundle import FILES, Bundle, weights_name, write_folder
from briskgpt.paths import atomic
from briskgpt.terminal import brief

MAX_DELAY = 5.0  # seconds that a save may wait for a newer one to replace it


class _File:
    """Torch reports a failed write as a RuntimeError about positions. This keeps the cause."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.flush = file.flush
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            size = self.file.write(data)
        except OSError as error:
            self.error = self.error or error
            raise
        if size > 2**20 and hasattr(os, "posix_fadvise"):  # start the disk now, not at the end
            os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return int(size)


class Saver:
    """Writes on a thread of its own. If saves come faster than the disk, the newest one wins."""

    def __init__(self, out_dir: Path, bundle: Bundle, device: torch.device) -> None:
        self.out_dir = out_dir
        self.bundle = bundle
        self.device = device
        self.waiting: dict[str, Any] = {}
        self.lock = threading.Lock()
        self.hurry = threading.Event()
        self.thread: threading.Thread | None = None
        self.error: Exception | None = None
        self.wrote_best = False

    def save(self, last: bool, size_on_gpu: int, **parts: Any) -> None:
        """Write `best`, which is weights and their notes, `checkpoint` and `kept`, if given."""
        self.check()
        with self.lock:
            self.waiting |= parts
            if last:
                self.hurry.set()
            if self.thread is None:
                # A GPU may reach its next save before this one is written: give it a moment to.
                delay = min(MAX_DELAY, size_on_gpu / 1e8)
                self.thread = threading.Thread(target=self._work, args=[delay], daemon=True)
                self.thread.start()

    def wait(self) -> None:
        if thread := self.thread:
            self.hurry.set()
            thread.join()
        self.hurry.clear()
        self.check()

    def check(self) -> None:
        if self.error is None:
            return
        error, self.error = self.error, None
        if not isinstance(error, OSError):  # a fork's own, which needs its traceback
            raise error
        # By its words, since safetensors gives no errno.
        full = any(os.strerror(number) in str(error) for number in FULL)
        raise UserError(
            f"Saving failed ({error.strerror or brief(error)}). "
            f"{'Make room' if full else 'Check the folder and its disk'}, then "
            f"{way_on(self.out_dir)}."
        )

    def _work(self, delay: float) -> None:
        while True:
            with self.lock:
                if not self.waiting:
                    self.thread = None
                    return
            self.hurry.wait(delay)
            with self.lock:
                parts, self.waiting = self.waiting, {}
            try:
                with ThreadPoolExecutor(1) as pool:  # the two are written side by side
                    best = pool.submit(self._write_best, parts.get("best"))
                    self._write_checkpoint(parts.get("checkpoint"), best.result)
                    best.result()
                if "kept" in parts:
                    self._write_kept(*parts["kept"])
            except Exception as error:
                self.error = error

    def _off_stream(self) -> AbstractContextManager[Any]:
        """On a stream of its own, copying from the GPU does not queue behind training.

        Torch reuses the streams of each priority, so it takes one that no CUDA graph records on.
        """
        if self.device.type != "cuda":
            return nullcontext()
        return torch.cuda.stream(torch.cuda.Stream(self.device, priority=-1))

    def _write_checkpoint(
        self, state: dict[str, Any] | None, best_done: Callable[[], None]
    ) -> None:
        if state is None:
            return
        serialization.config.save.use_pinned_memory_for_d2h = True
        with atomic(self.out_dir / "ckpt.pt") as new, new.open("wb") as opened, self._off_stream():
            file: Any = _File(opened)
            try:
                torch.save(state, file)
            except RuntimeError as error:
                raise file.error or error from None
            best_done()  # or ckpt.pt would vouch for best weights that are not there

    def _write_best(self, best: tuple[dict[str, Tensor], dict[str, str]] | None) -> None:
        if best is None:
            return
        (weights, notes), name = best, weights_name(self.bundle)
        with outputs.writing(self.out_dir / "best", FILES) as new, self._off_stream():
            if self.wrote_best and (self.out_dir / "best" / name).exists():
                hf.write_weights(new / name, self.bundle.model, weights, **notes)
            else:
                write_folder(new, self.bundle, weights, **notes)
        self.wrote_best = True

    def _write_kept(self, weights: dict[str, Tensor], step: int, count: int) -> None:
        """For --keep_checkpoints: a folder like best/. The last `count` of them stay."""
        home = self.out_dir / "checkpoints"
        with outputs.writing(home / f"step-{step}", FILES) as new, self._off_stream():
            write_folder(new, self.bundle, weights, iter=str(step))
        steps = (path.name.removeprefix("step-") for path in home.glob("step-*"))
        for old in sorted(n for n in map(int, filter(str.isdecimal, steps)) if n <= step)[:-count]:
            for name in outputs.present(home / f"step-{old}", FILES):
                (home / f"step-{old}" / name).unlink()
            with suppress(OSError):  # the user has put something there
                (home / f"step-{old}").rmdir()
