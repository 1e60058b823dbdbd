"""CUDA graphs: record a function's kernels once, then launch them all with one call.

Python needs some 10 microseconds to launch a kernel, and a step has hundreds. A replay runs no
Python at all, so the caller must know that the Python would do the same again: because it is as
shipped and its state is unchanged, or because the user has said so.
"""

import gc
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from briskgpt import metrics
from briskgpt.engine.fast.streams import forking, stream
from briskgpt.errors import notice
from briskgpt.model.parts import hooks_of, modules_of
from briskgpt.terminal import brief

SYNC = "called a synchronizing CUDA operation"  # torch's warning
PATIENCE = 8  # calls in a row that each find a change, after which there will be no graph
SCALARS = bool, int, float, str, type(None)


def state_of(thing: Any) -> Any:
    """What a recording holds fixed of a model or a value, in a form that can be compared."""
    if isinstance(thing, Tensor):
        # A kernel reads a GPU tensor's values afresh. A CPU tensor's are passed to it as numbers.
        values = thing.is_cuda or float(thing.detach().sum())
        return thing.data_ptr(), thing.shape, thing.dtype, thing.requires_grad, values
    if isinstance(thing, dict | list | tuple):
        members = thing.values() if isinstance(thing, dict) else thing
        return [each if type(each) in SCALARS else state_of(each) for each in members]
    if isinstance(thing, nn.Module):
        modules = modules_of(thing)
        files = {k.__module__ for k in set(map(type, modules)) if k.__module__[:6] != "torch."}
        constants = [v for f in files for k, v in vars(sys.modules[f]).items() if k.isupper()]
        public = [v for m in modules for k, v in vars(m).items() if k[0] != "_"]
        tensors = [t for m in modules for t in (*m._parameters.values(), *m._buffers.values())]
        grads = [t.grad for m in modules for t in m._parameters.values() if t is not None]
        plain = [value for value in constants if isinstance(value, SCALARS)]
        return modules, list(map(hooks_of, modules)), plain, state_of([public, tensors, grads])
    if isinstance(thing, SCALARS):
        return thing
    if isinstance(thing, torch.Generator) and thing.device.type == "cpu":
        return thing.get_state().numpy().tobytes()
    return state_of(vars(thing)) if is_dataclass(thing) else id(thing)


class Graphed:
    """Calls `function` as it is twice, to warm up and to watch it, and from then on as a replay."""

    def __init__(
        self,
        function: Callable[..., Any],
        fall_back: Callable[[str, str], None] = lambda *line: notice(" falls back: ".join(line)),
        siblings: Any = (),
        may_draw: bool = True,
    ) -> None:
        """`siblings` never run at once, and share memory."""
        self.function = function
        self.fall_back = fall_back
        self.siblings = siblings
        self.may_draw = may_draw
        self.forks = self.ahead = False  # see streams.forking
        self.graph: torch.cuda.CUDAGraph | None = None
        self.key: Any = None
        self.warm = False
        self.changes = 0
        self.given_up = False

    def __call__(self, *inputs: Tensor, state: Any = None) -> Any:
        """It starts again when the inputs' shapes or dtypes change, or `state` does."""
        if self.given_up:
            return self.function(*inputs)
        key = [(t.shape, t.dtype) for t in inputs], state
        if key != self.key:
            return self._start_again(inputs, key)
        self.changes = 0
        if not self.warm:
            return self._warm_up(inputs)
        if self.graph is None and (why := self._record(inputs)):
            self._give_up(f"recording it failed ({why})")
            return self.function(*inputs)
        return self._replay(inputs)

    def _replay(self, inputs: tuple[Tensor, ...]) -> Any:
        assert self.graph
        for recorded, new in zip(self.inputs, inputs, strict=True):
            recorded.copy_(new)
        self.graph.replay()
        # Copies, since the next replay overwrites these.
        metrics.pending += [(k, v.clone() if isinstance(v, Tensor) else v) for k, v in self.logged]
        return tree_map_only(Tensor, Tensor.clone, self.outputs)

    def _start_again(self, inputs: tuple[Tensor, ...], key: Any) -> Any:
        """A real call, in which kernels are built and tuned, and state is made."""
        if self.graph:  # memory is freed only when no graph shares it
            for sibling in self, *self.siblings:
                sibling.graph = sibling.outputs = None
        if self.key is None or self.warm:
            torch.cuda.empty_cache()  # cached memory belongs to its stream, or to its graph
        self.key, self.warm, self.changes = key, False, self.changes + 1
        outputs = self._on_our_stream(inputs)
        if self.changes >= PATIENCE:
            fix = "keep what changes in a tensor on the GPU, and update that in place"
            self._give_up(f"a shape or a Python value changes at every step. To have it, {fix}")
        return outputs

    def _warm_up(self, inputs: tuple[Tensor, ...]) -> Any:
        """A real call, which shows whether a replay would do the same."""
        cpu_draws, gpu_draws = torch.get_rng_state(), torch.cuda.get_rng_state()
        with _host_syncs() as syncs:
            outputs = self._on_our_stream(inputs)
        if syncs:
            self._give_up(f"{syncs[0]} waits for the GPU")
        elif not torch.get_rng_state().equal(cpu_draws):
            self._give_up("it draws on the CPU. To have it, draw on the GPU")
        elif not (self.may_draw or torch.cuda.get_rng_state().equal(gpu_draws)):
            self._give_up("with --recompute it cannot repeat random draws")
        self.warm = True
        return outputs

    def _give_up(self, why: str) -> None:
        self.given_up = True
        self.fall_back("the CUDA graph", why)
        gc.collect()  # autograd's nodes and cached memory belong to their stream
        torch.cuda.empty_cache()

    def _on_our_stream(self, inputs: tuple[Tensor, ...]) -> Any:
        """The default one cannot be recorded, and graphs share memory only within one stream."""
        stream("trunk").wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream("trunk")), forking(self.forks, ahead=False):
                return self.function(*inputs)
        finally:
            torch.cuda.current_stream().wait_stream(stream("trunk"))

    def _record(self, inputs: tuple[Tensor, ...]) -> str:
        """Returns why it could not, if so. No kernel has run, either way."""
        pool = next((sibling.graph.pool() for sibling in self.siblings if sibling.graph), None)
        self.inputs = [t.clone() for t in inputs]
        graph, earlier = torch.cuda.CUDAGraph(), metrics.take()
        collecting = gc.isenabled()
        gc.disable()  # freeing an old graph meanwhile would spoil the recording
        try:
            # thread_local: a checkpoint may be leaving the GPU on another thread meanwhile.
            with (
                torch.cuda.graph(graph, pool, stream("trunk"), "thread_local"),
                forking(self.forks, self.ahead),
            ):
                self.outputs = self.function(*self.inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return brief(error)
        finally:
            if collecting:
                gc.enable()
            self.logged = metrics.take()
            metrics.pending += earlier
        self.graph = graph
        return ""


@contextmanager
def _host_syncs() -> Iterator[list[str]]:
    """The places where the step waits for the GPU. The saver's thread waits too, harmlessly."""
    places, thread, show = [], threading.current_thread(), warnings.showwarning

    def note(message: Any, category: Any, filename: str, lineno: int, *more: Any) -> None:
        if SYNC in str(message) and threading.current_thread() is thread:
            places.append(f"{filename}:{lineno}")
        elif "ynchroniz" not in str(message):
            show(message, category, filename, lineno, *more)

    warnings.filterwarnings("ignore", SYNC)  # the saver's may arrive after we have left
    with warnings.catch_warnings():
        warnings.filterwarnings("always", SYNC)
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")
