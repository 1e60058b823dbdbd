"""A run in progress: all that the loop in train.py calls on, but for the step itself."""

import math
import shlex
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from briskgpt.errors import UserError, notice
from data.batches import Batches, eval_rows
from data.tokens import Dataset
from engine import checkpoint, cost, folder, parallel, samples
from engine.defaults import rows_in_epochs
from engine.device import Hardware, Plan
from engine.evaluate import mean_loss, to_device
from engine.fit import make_engine
from engine.log import Log, diverged
from engine.optim import learning_rate
from engine.settings import Settings
from engine.stop import Stop
from model.load import Bundle, describe

SAMPLE_EVERY = 60.0  # seconds, at the least, between samples in mid-run


class Run:
    def __init__(
        self, s: Settings, hw: Hardware, plan: Plan, peak: tuple[float, str], seconds: float,
        bundle: Bundle, data: Dataset, state: dict[str, Any], stored: dict[str, Any],
    ) -> None:  # fmt: skip
        self.s, self.bundle, self.data, self.state = s, bundle, data, state
        self.out_dir, self.first = Path(s.out_dir), parallel.rank() == 0
        self.batches = Batches(data.train, s.block_size, s.seed, s.epochs > 0)
        # The last step of the last epoch is short: no token is seen once more than the rest.
        last = rows_in_epochs(s, self.batches)
        self.last_row = last if s.max_iters == math.ceil(last / s.rows) else s.max_iters * s.rows
        if s.eval_iters:
            self.val_rows = eval_rows(data.val, s.block_size, s.eval_iters * s.batch_size)
            mixed = Batches(data.train, s.block_size, s.seed + 1, epochs=True)
            self.train_rows = mixed.rows(0, min(len(self.val_rows[0]), mixed.rows_per_epoch))

        self.engine = make_engine(bundle.model, s, plan, hw)
        checkpoint.restore(self.engine, stored)
        self.eval_batch = self.engine.micro_batch_size
        if s.deterministic:  # the grouping decides the rounding, so a resumed run needs the same
            s.micro_batch_size = self.engine.micro_batch_size
        self.announce(plan, peak[1], seconds)
        if self.first and not s.eval_only:
            about = {"plan": str(plan), "weights": cost.count_weights(bundle.model)[0]}
            self.lock = folder.claim(s, about | {"train_tokens": len(data.train)})
        self.saver, self.saved_at = checkpoint.Saver(self.out_dir, bundle), state["iter_num"] or -1
        fresh = state["best_val_loss"] == math.inf and stored.get("data") != data.fingerprint
        self.loss_in_best = math.inf if fresh else checkpoint.best_loss(self.out_dir)
        flops = cost.flops_per_token(bundle.model, s.block_size) * s.rows * s.block_size
        self.log = Log(s, plan, flops / (peak[0] * parallel.size()), state)
        self.stop, self.sampled_at, self.val_loss = Stop(s, state), -math.inf, math.nan

    @property
    def iter(self) -> int:
        """Updates made so far."""
        return self.state["iter_num"]

    @iter.setter
    def iter(self, value: int) -> None:
        self.state["iter_num"] = value

    def announce(self, plan: Plan, peak_source: str, seconds: float) -> None:
        s, model, tokens = self.s, self.bundle.model, len(self.data.train)
        weights, trained = cost.count_weights(model)
        passes = s.max_iters * s.rows / self.batches.rows_per_epoch
        notice(f"{plan}, micro_batch_size={self.engine.micro_batch_size}")
        notice(
            f"model: {self.bundle.source}, {weights:,} weights"
            + f", {trained:,} trained" * (trained < weights)
        )
        if s.eval_only:
            return
        if self.first:
            print(f"tokens per iteration will be: {s.rows * s.block_size:,}", flush=True)
        notice(
            f"plan: {s.max_iters:,} steps, {s.epochs or passes:.3g} passes over {tokens:,} tokens, "
            f"about {cost.clock(seconds)}; MFU is against {peak_source}"
        )
        if (s.epochs or passes) > (4 if s.init_from != "scratch" else 10) and trained > tokens:
            notice(
                "warning: with so many passes over so little text the model will overfit. "
                "best/ keeps the weights from before that; --patience=3 would stop there."
            )
        if self.batches.cut:
            notice(f"warning: block_size={s.block_size} cuts {self.batches.cut:,} answers short")
        nearest = next(p for p in (self.out_dir, *self.out_dir.absolute().parents) if p.exists())
        if (need := cost.disk_bytes(model)) > shutil.disk_usage(nearest).free:
            notice(f"warning: saving needs up to {need / cost.GIB:.1f} GiB, more than is free")

    def rows(self) -> tuple[Tensor, Tensor]:
        """This process's share of the next step's rows, on the device."""
        began, each = time.perf_counter(), -(-self.s.rows // parallel.size())
        end = min((self.iter + 1) * self.s.rows, self.last_row)
        start = min(self.iter * self.s.rows + parallel.rank() * each, end)
        rows = self.batches.rows(start, min(each, end - start))
        self.data_seconds = time.perf_counter() - began
        return to_device(rows, each, self.engine.device)

    def evaluate(self) -> bool:
        """Log the loss on fixed rows of both splits. Returns whether it is the best so far."""
        state = self.state
        self.log.flush()
        state["evaluated_at"] = self.iter
        if not self.s.eval_iters:
            return True
        train, val = (
            mean_loss(self.engine, r, self.eval_batch) for r in (self.train_rows, self.val_rows)
        )
        if not math.isfinite(train + val):
            raise diverged(f"At step {self.iter} the validation loss is {val:g}", self.s)
        self.log.evaluation(self.iter, learning_rate(self.s, self.iter), train, val)
        self.val_loss, improved = val, val < state["best_val_loss"]
        state["first_val_loss"] = state["first_val_loss"] or val
        state["best_val_loss"] = min(val, state["best_val_loss"])
        state["evals_since_best"] = 0 if improved else state["evals_since_best"] + 1
        return improved

    def save(self, resumable: bool, last: bool = False) -> None:
        """Write best/ if these weights deserve it and, if `resumable`, ckpt.pt."""
        self.log.flush()  # a step that went wrong raises here, before anything is written
        resumable = resumable and self.saved_at != self.iter
        is_best = self.state["evaluated_at"] == self.iter and self.val_loss < self.loss_in_best
        is_best = is_best or resumable and not self.s.eval_iters  # unjudged, the newest is best
        if parallel.most(is_best or resumable) and (self.first or self.s.shard):
            weights, optimizer, on_gpu = checkpoint.snapshot(self.engine, resumable)
            state = describe(self.bundle) | self.state | {"config": asdict(self.s)}
            state |= {
                "model": weights,
                "optimizer": optimizer,
                "scaler": self.engine.scaler.state_dict(),
            }
            notes = {"iter": str(self.iter)} | (
                {"val_loss": repr(self.val_loss)} if self.s.eval_iters else {}
            )
            if self.first:
                if not on_gpu:  # the host may not have room for a queue of them
                    self.saver.wait()
                self.saver.save(
                    weights, notes if is_best else None, state if resumable else None, last
                )
        self.loss_in_best = self.val_loss if is_best and self.s.eval_iters else self.loss_in_best
        self.saved_at = self.iter if resumable else self.saved_at

    def sample(self, now: bool = False) -> None:
        due = now or time.monotonic() - self.sampled_at > SAMPLE_EVERY
        if due and self.first and self.s.sample_tokens and not self.s.shard:
            with suppress(torch.OutOfMemoryError):  # never worth a run
                sample = samples.sample(self.engine, self.data)
                self.log.record("samples.jsonl", {"iter": self.iter} | sample)
                text = "".join(
                    c for c in sample["prompt"] + sample["text"] if c.isprintable() or c in "\n\t"
                )
                self.log.say(
                    f"sample at step {self.iter}:\n  | " + text.strip().replace("\n", "\n  | ")
                )
            self.sampled_at = time.monotonic()

    def finish(self) -> None:
        """Save, then say how the run went and what to type next."""
        s, state, say = self.s, self.state, self.log.say
        self.save(resumable=True, last=True)
        out_dir = shlex.quote(s.out_dir)
        if not self.stop.signal:
            self.sample(now=True)
            if self.first:
                from engine.report import write_report

                write_report(self.out_dir, self.data)
        self.saver.wait()
        if self.stop.reason:
            say(f"stopped at step {self.iter}: {self.stop.reason}")
        if state["first_val_loss"] and not self.stop.signal:
            say(
                f"validation loss: {state['first_val_loss']:.4f} before, "
                f"{state['best_val_loss']:.4f} after (the best weights, in {self.out_dir / 'best'})"
            )
        if self.stop.reason and not self.stop.lost_patience:
            say(f"resume with: {command('train')} --init_from=resume --out_dir={out_dir}")
        else:
            say(f"report: {self.out_dir / 'report.html'}")
            say(f"next: {command('sample')} --out_dir={out_dir}")

    def close(self) -> None:
        """However the run ends, let a save that is under way finish."""
        self.log.close()
        with suppress(UserError):
            self.saver.wait()
        self.stop.release()
        vars(self.engine).pop("graphs", None)  # NCCL cannot shut down while a graph holds it
        if hasattr(self, "lock"):
            self.lock.release()


def command(name: str) -> str:
    """How to type one of our commands, in the way that this one was typed."""
    script, python = Path(sys.argv[0]), Path(sys.executable)
    with suppress(ValueError):
        python = Path(".", python.relative_to(Path.cwd()))
    words = [python.name if shutil.which(python.name) == sys.executable else str(python)]
    if name == "train" and parallel.size() > 1:
        words = ["torchrun", "--standalone", f"--nproc_per_node={parallel.size()}"]
    if script.name == "train.py":
        return shlex.join([*words, str(script.with_name(f"{name}.py"))])
    if script.stem == "briskgpt" and shutil.which("briskgpt") == str(script):
        return f"briskgpt {name}"
    return shlex.join([*words, "-m", "briskgpt", name])
