"""A run in progress: what the loop in train.py calls on, beside the step itself."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from briskgpt import edits, metrics
from briskgpt.cache import set_mark
from briskgpt.data.batches import Batches
from briskgpt.data.tokens import Dataset
from briskgpt.engine import cost, parallel
from briskgpt.engine.inference import samples
from briskgpt.engine.monitor.log import Log, counted
from briskgpt.engine.monitor.profiler import profiled
from briskgpt.engine.monitor.records import Record, read_record
from briskgpt.engine.optim import learning_rate
from briskgpt.engine.plain import Engine
from briskgpt.engine.run import announce, dpo, pace, record, verdict
from briskgpt.engine.run.best import Best, best_notes, find_best, set_best_aside
from briskgpt.engine.run.checkpoint import Saver
from briskgpt.engine.run.evaluate import mean_loss, to_device
from briskgpt.engine.run.feed import Feed, seed_everything
from briskgpt.engine.run.folder import Folder, way_on
from briskgpt.engine.run.mix import Mix
from briskgpt.engine.run.retry import release_graphs, retrying
from briskgpt.engine.run.snapshot import optimizers_of, restoring, snapshot, weights_of
from briskgpt.engine.run.start import Job, kernels_mark
from briskgpt.engine.run.stop import Stop
from briskgpt.engine.run.tuning import Copies
from briskgpt.errors import Diverged, UserError, notice
from briskgpt.model.build import OWN
from briskgpt.model.bundle import Bundle, describe, keep_base
from briskgpt.model.load import load

SAMPLE_EVERY = 60.0  # seconds, at the least, between samples in mid-run
# Settings that are read once. The loop may change any other as it goes.
READ_ONCE = """out_dir init_from epochs eval_iters dataset val_dataset exclude encoding field
val_fraction block_size arch n_layer n_head n_kv_head n_embd dropout bias lora_rank lora_alpha
optimizer weight_decay beta1 beta2 device dtype compile fast micro_batch_size shard fp8
recut embedding_lr_share layer_lr_decay muon_momentum average question answer mix
objective""".split()
Thing = TypeVar("Thing")


class Run:
    def __init__(
        self, job: Job, engine: Engine, bundle: Bundle, data: Dataset, batches: Batches
    ) -> None:
        self.job = job
        self.engine = engine
        self.bundle = bundle
        self.data = data
        self.s = s = engine.s
        self.settings = replace(s)  # as they are saved, whatever the loop does to `s`
        self.state = job.state
        self.feed = Feed(s, data, batches, self.state, job.packed)
        self.out_dir = Path(s.out_dir)
        self.first = parallel.rank() == 0  # the process that prints and writes
        self.began_at = self.iter
        self.paced = pace.chosen(s, job.given)
        self.at_once = engine.micro_batch_size  # as it is now, so that evaluations round alike
        self.over = False
        self.measured: Record = {}  # by this command's latest evaluation
        self.sampled_at = -math.inf
        self.kept: dict[str, Any] = {}
        self.unclaimed = job.stored.get("kept", {})
        self.copies = self.keep("copies", Copies(engine))
        self.objective: dpo.Pairs | None = None  # it judges, if not the next token's loss
        if s.mix and not s.eval_only:
            saved = self.unclaimed.pop("mix", {})
            self.feed.mix = self.keep("mix", Mix(s, engine.plan, bundle, data, saved))
        if s.objective == "dpo":
            self.feed.batches = self.keep("pairs", dpo.Pairs(engine, data.train, data.fingerprint))
            if len(data.val):
                self.objective = self.keep("held out", dpo.Pairs(engine, data.val, ""))
        self._take_over_state()

        code = record.running_code()
        announce.opening(self, code)
        job.stored = {}  # its tensors have found their places
        with ExitStack() as opened:  # if a line fails, what is open so far is closed
            self.folder = None
            if self.first and not s.eval_only and not self.finished:
                self.folder = Folder(s)
                opened.callback(self.folder.lock.release)
                self.record = record.record_of(self, code, read_record(self.out_dir))
                self.folder.write_record(self.record)
                self.folder.rewind_logs(self.iter)
                keep_base(bundle, self.out_dir, again=s.init_from != "resume")
                if self.best.iter is None:
                    set_best_aside(self.out_dir)
            self.saver = Saver(self.out_dir, bundle, engine.device)
            flops = cost.flops_per_token(engine.model, s.block_size, self.feed.target_share)
            at_peak = flops / (job.peak[0] * parallel.world_size())
            write = self.folder.append if self.folder else None
            self.log = Log(s, engine.plan, at_peak, self.state, write, self.diverged)
            opened.callback(self.log.close)
            self.stop = Stop(s, self.state, may_exit=not job.from_python)
            opened.callback(self.stop.release)
            self.opened = opened.pop_all()

    def _take_over_state(self) -> None:
        """Find what best/ holds, and forget the losses that do not compare with those to come."""
        s, state, resumed = self.s, self.state, self.s.init_from == "resume"
        self.new_data = state.data not in ("", self.data.fingerprint)
        asks = resumed and self.first and not s.eval_only
        self.best = find_best(self.out_dir, state) if asks else Best()
        no_steps = self.iter >= s.max_iters or 0 < s.patience <= state.evals_since_best
        judged_on = state.judged_on
        state.began = 3 if self.new_data else state.began
        state.data, state.val_windows = self.data.fingerprint, self.feed.val_windows
        state.judged_by = "accuracy" if self.bundle.task.get("labels") else ""
        state.judged_by = "on_eval" if self.job.on_eval else state.judged_by
        state.launch, state.configs = self.job.launch, list(edits.applied)
        if state.judged_on != judged_on:
            self.best, state.first_val_loss = Best(), None
        lost = self.first and (self.best.iter is None or self.best.score > state.best_score)
        if parallel.all_reduce_max(lost):
            state.forget_best()
        # A finished run changes no file. Data that it takes no step on is no ground to.
        self.finished = resumed and no_steps and (self.new_data or state.evaluated_at == self.iter)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("s", "engine", "data", "bundle") and hasattr(self, name):
            raise AttributeError(
                f"run.{name} is in use, and cannot be replaced. Change it in place."
            )
        super().__setattr__(name, value)

    @property
    def iter(self) -> int:
        """Updates made so far."""
        return self.state.iter_num

    def keep(self, name: str, thing: Thing) -> Thing:
        """Save `thing.state_dict()` with each checkpoint. In a resumed run, load it now."""
        self.kept[name] = thing
        if name in self.unclaimed:
            with restoring(repr(name), self.s):
                self.kept[name].load_state_dict(self.unclaimed.pop(name))
        return thing

    def prepare(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """function(engine, *batch) as a function of the batch, as the loop should call it."""
        step = retrying(self.engine, function)
        if self.s.profile:
            left = self.s.max_iters - self.iter
            step, vars(self)["next_batch"] = profiled(self.engine, step, self.next_batch, left)
        return step

    def next_batch(self) -> tuple[Tensor, ...]:
        """This process's share of the next batch, on the device."""
        return to_device(self.feed.next_share(), self.feed.each, self.engine.device)

    def count_step(self, batch: tuple[Tensor, ...], lr: float, loss: Tensor, norm: Tensor) -> None:
        for name in READ_ONCE:
            if getattr(self.s, name) != getattr(self.settings, name):
                raise UserError(
                    f"The loop changed s.{name}, which is read only at the start. Change what was "
                    "made from it: the batch, the model, or the optimizer's param_groups."
                )
        tokens = batch[0].numel() * self.s.global_batch_size // self.feed.each  # of all processes
        self.state.tokens += tokens
        self.copies.update(self.iter, lr, self.state.epoch_length)
        self.log.step(self.iter, lr, loss, norm, tokens)
        self.state.iter_num += 1

    def evaluation_due(self) -> bool:
        """It also finds out whether the run is `over`."""
        parallel.heartbeat()
        self.saver.check()  # hours more of training would be wasted on a disk that takes nothing
        self._keep_pace(saving=False)
        s, state = self.s, self.state
        at_end = self.iter >= s.max_iters or state.position >= self.feed.end
        self.over = s.eval_only or at_end or self.stop.wanted()
        on_time = self.iter % s.eval_interval == 0 and state.evaluated_at != self.iter
        return s.eval_only or not self.finished and (self.over or on_time or state.evaluated_at < 0)

    def evaluate_and_save(
        self, model: nn.Module, score: Callable[[Record], float] | None = None
    ) -> None:
        """Judge `model`, write it to best/ if it has the lowest score yet, and write ckpt.pt.

        `score` gets the evaluation's line of metrics.jsonl. With --average, the running mean is
        judged in place of the engine's model, which ckpt.pt always has.
        """
        s, state, best = self.s, self.state, None
        model = self.copies.averaged if model is self.engine.model else model
        self.log.flush()  # a step that went wrong raises here, before anything is written
        due = s.eval_only or state.evaluated_at != self.iter
        improved = False
        if not s.eval_iters:  # with nothing to judge by, the newest is best
            state.evaluated_at, improved = self.iter, True
            best = Best(self.iter) if self.over or self.iter > self.began_at else None
        elif due and not self.stop.signal:  # after a signal there may be time only to save
            found = self._evaluate(model)
            asked = self.job.on_eval(self, self.judged(model)) if self.job.on_eval else None
            value = float((score or self._usual_score)(self.measured) if asked is None else asked)
            improved = bool(parallel.all_reduce_max(self.first and value < state.best_score))
            state.best_score = min(value, state.best_score)
            state.evals_since_best = 0 if improved else state.evals_since_best + 1
            if self.first and value < self.best.score:
                best = Best(self.iter, value, self.measured["val/loss"], found)
        if s.eval_only:
            return
        self.over = self.over or self.stop.is_enough()
        wanted = self.iter > self.began_at and (improved or s.always_save_checkpoint)
        kept = bool(s.keep_checkpoints and due and self.iter)
        self._save(model, best, self.over or wanted, kept)
        if self.first and s.sample_tokens and not s.shard and not self.stop.signal:
            self._sample(self.judged(model))
        self.log.restart_clock()

    def judged(self, model: Any) -> Bundle:
        return replace(self.bundle, model=model)

    def _usual_score(self, line: Record) -> float:
        """The lowest loss is a poor guide to the best accuracy, so there it only breaks ties."""
        if self.objective:
            return -1e-6 * line["val/margin"] - line["val/accuracy"]
        if self.bundle.task.get("labels") and "val/accuracy" in line:
            return 1e-6 * line["val/loss"] - line["val/accuracy"]
        return line["val/loss"]

    def _evaluate(self, model: nn.Module) -> Record:
        """Log the loss, and what the model logs meanwhile, on fixed sequences of both splits."""
        state, logged, losses = self.state, metrics.take(), []
        for split, batch in ("train", self.feed.train), ("val", self.feed.val):
            parallel.heartbeat()
            seed_everything(self.s.seed)
            losses.append(mean_loss(self.engine, model, batch, self.at_once))
            logged += [(f"{split}/{name}", value) for name, value in metrics.take()]
        train, val = losses
        if not math.isfinite(train + val):
            raise self.diverged(f"At step {self.iter} the validation loss is {val:g}")
        found = verdict.measure(self, model)
        metrics.take()
        logged += [(f"val/{name}", found[name]) for name in verdict.CURVES if name in found]
        lr = learning_rate(self.s, self.iter)
        self.measured = self.log.evaluation(self.iter, lr, train, val, logged)
        if state.first_val_loss is None:
            state.first_val_iter, state.first_val_loss = self.iter, val
        state.evaluated_at = self.iter
        state.best_val_loss = min(val, state.best_val_loss)
        return found

    def _save(self, judged: nn.Module, best: Best | None, resumable: bool, kept: bool) -> None:
        engine, live = self.engine, {}
        if resumable:
            self._keep_pace(saving=True)
            live = optimizers_of(engine) | {"model": weights_of(engine.model, engine)}
            live["kept"] = {name: thing.state_dict() for name, thing in self.kept.items()}
        if parallel.all_reduce_max(best is not None or kept):
            live["best"] = weights_of(judged, engine)
        if not live or not (self.first or self.s.shard):  # shards are gathered by all together
            return
        copies, on_gpu = snapshot(live, engine)
        if not self.first:
            return
        weights = copies.get("model") or copies["best"]
        # Of the parameters: a buffer, such as a mask, may rightly hold infinity.
        learned = [weights[name] for name, _ in engine.model.named_parameters() if name in weights]
        if not nn.utils.get_total_norm(learned, torch.inf).isfinite():
            raise self.diverged(f"At step {self.iter} the weights are no longer finite")
        parts: dict[str, Any] = {}
        judged_weights = copies.pop("best", None)
        if best:
            self.best = best
            parts["best"] = judged_weights, best.notes(self.state)
        if kept:
            self.saver.wait()  # a newer save must not replace this one
            parts["kept"] = judged_weights, self.iter, self.s.keep_checkpoints
        if resumable:
            about = describe(self.bundle) | asdict(self.state) | {"config": asdict(self.settings)}
            parts["checkpoint"] = about | copies
        if not on_gpu:  # the host may not have room for a queue of snapshots
            self.saver.wait()
        self.saver.save(self.over, on_gpu * sum(tensor.nbytes for tensor in learned), **parts)

    def _keep_pace(self, saving: bool) -> None:
        if pace.measure(self.s, self.state, self.log.step_seconds, saving):
            steps, each = counted(self.s.max_iters, "step"), 1e3 * self.state.step_seconds
            notice(f"train_minutes={self.s.train_minutes:g} is {steps} of {each:,.1f} ms")
            length: Any = {"max_iters": self.s.max_iters, "lr_decay_iters": self.s.lr_decay_iters}
            self.settings = replace(self.settings, **length)
            if self.folder:
                self.record["settings"] |= length
                self.folder.write_record(self.record)

    def _sample(self, bundle: Bundle) -> None:
        """A text and, before and after training, the answers to some held-out questions."""
        if not self.over and time.monotonic() - self.sampled_at < SAMPLE_EVERY:
            return
        parallel.heartbeat()
        from_the_loop, step = metrics.take(), self.iter
        with suppress(torch.OutOfMemoryError):  # never worth a run
            line = samples.sample(self.engine, bundle, self.data)
            at_an_end = self.over or step == self.state.first_val_iter
            if at_an_end and self.s.objective == "sft" and samples.questions(self.data):
                if self.best.iter not in (None, step) and not bundle.arch.startswith(OWN):
                    if best_notes(self.out_dir).get("iter") != str(self.best.iter):
                        self.saver.wait()
                    bundle, step = load(str(self.out_dir / "best")), self.best.iter
                line["answers"] = samples.answers(self.engine, bundle, self.data)
                line["answers_iter"] = step
            self.log.sample(self.iter, line)
        metrics.pending[:] = from_the_loop
        self.sampled_at = time.monotonic()

    def diverged(self, what: str) -> UserError:
        self.saver.wait()
        return Diverged(
            f"{what}, so the run stopped, and saved nothing from then. "
            f"Lower --learning_rate (now {self.s.learning_rate:g}), and {way_on(self.out_dir)}."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        """However the run ends, a save that is under way is finished."""
        with self.opened:
            try:
                if not error and self.folder and not self.stop.signal:
                    announce.report(self)
                self.saver.wait()
            except UserError as failure:
                if not error:
                    raise
                notice(f"error: {failure}")  # it must not hide the one that is on its way
        release_graphs(self.engine)
        if self.engine.plan.compile and self.iter > self.began_at:
            set_mark(kernels_mark(self.job.hw, self.settings, self.engine.model))
        if not error and not self.s.eval_only:
            announce.outcome(self)
