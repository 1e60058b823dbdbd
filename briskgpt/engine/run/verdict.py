"""How good the model is: what a run measures beside the loss, and what it says of that at the end.

english.txt, on which forgetting is measured, is from three books in the public domain: Morris's
News from Nowhere, Krehbiel's How to Listen to Music, and Doyle's Adventures of Sherlock Holmes.
"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from torch import nn

from briskgpt.data.batches import shift
from briskgpt.engine.inference.answers import judge
from briskgpt.engine.monitor.records import Record, records
from briskgpt.engine.run.evaluate import mean_loss
from briskgpt.model.parts import evaluating
from briskgpt.terminal import brief

if TYPE_CHECKING:
    from briskgpt.engine.run.run import Run

MOST_JUDGED = 2000  # validation examples, whose accuracy is then good to a point or so
CURVES = ("accuracy", "english_loss", "margin", "dpo_loss")
LEVEL = 0.005  # a change in the loss that is too small to act on
Losses = TypedDict(
    "Losses", {"train/loss": float, "val/loss": float, "val/english_loss": float}, total=False
)


def measure(run: "Run", model: nn.Module) -> dict[str, Any]:
    """For answers, what `judge` gives. For a loaded model on text, its loss on other English."""
    s, engine, data = run.s, run.engine, run.data
    if run.objective:
        return run.objective.judge(model, run.iter)
    if data.val.mask is not None and not s.shard:
        is_target = run.feed.val[1] >= 0
        answers = int((is_target[:, 1:] > is_target[:, :-1]).sum())  # in the validation sequences
        at_most = MOST_JUDGED if run.bundle.task.get("labels") else max(1, answers)
        with evaluating(model):  # once, and not for each of its many calls
            return judge(run.judged(model), data, engine.device, engine.dtype, at_most)
    if not run.state.loaded or data.tokenizer.eot is None or data.val.mask is not None:
        return {}
    text = Path(__file__).with_name("english.txt").read_text(encoding="utf-8")
    ids = np.array(data.tokenizer.encode(text), dtype=np.int64)
    T = s.block_size + 1
    ids = ids[: min(3072, len(run.feed.val[0]) * T)]  # it costs no more than validation does
    rows = np.pad(ids, (0, -len(ids) % T), constant_values=-1).reshape(-1, T)
    return {"english_loss": mean_loss(engine, model, shift(rows)[:2], run.at_once)}


def summary(run: "Run") -> list[str]:
    """A few lines on what best/ holds."""
    state, best = run.state, run.best
    if state.first_val_loss is None or best.val_loss == math.inf:
        return []
    line = f"validation loss: {state.first_val_loss:.4f} before, {best.val_loss:.4f} after "
    line += f"(the best weights, in {run.out_dir / 'best'})"
    if state.first_val_iter:
        line += f"; the first figure is of step {state.first_val_iter:,}, when judging began anew"
    logged = records(run.out_dir / "metrics.jsonl", Losses)
    history = [r for r in logged if "val/loss" in r and r["iter"] >= state.first_val_iter]
    lines = [] if run.objective else [line]  # which is not what it lowers
    if best.iter == state.first_val_iter < run.iter and history:
        return [*lines, _did_not_help(run, history)]
    if "accuracy" in best.found:
        lines += _on_answers(best.found)
    elif len(history) > 2 and run.data.val.mask is None:
        lines.append(_on_text(run, history))
    if history and "val/english_loss" in history[0] and "english_loss" in best.found:
        before, after = history[0]["val/english_loss"], best.found["english_loss"]
        lines.append(f"forgetting: the loss on other English went from {before:.2f} to {after:.2f}")
        lines[-1] += "; --mix=self:0.2 would hold it" if after > before + 0.1 else ""
    return lines


def _on_answers(found: Record) -> list[str]:
    if "margin" in found:
        score = f"{found['accuracy']:.1%} of {found['n']:,} held-out pairs"
        return [f"the chosen answer gained in {score}, by a mean margin of {found['margin']:.3f}"]
    score = f"{found['accuracy']:.1%} of {found['n']:,} held-out answers"
    if "classes" not in found:
        return [f"exact match: {score}"]
    missed = [(label, c) for label, c in found["classes"].items() if c["recall"] < 1]
    # By Laplace's rule, 0 of 1 is not as bad as 2 of 10.
    missed.sort(key=lambda each: (each[1]["right"] + 1) / (each[1]["examples"] + 2))
    worst = [f"{brief(label, 40)} ({c['right']} of {c['examples']})" for label, c in missed[:3]]
    lines = [f"accuracy: {score}; always giving the commonest label: {found['commonest']:.1%}"]
    return [*lines, "worst classes: " + ", ".join(worst)] if worst else lines


def _on_text(run: "Run", history: list[Record]) -> str:
    # The last evaluation may be a single step after the one before it, and too close to differ.
    earlier = [r for r in history if r["iter"] <= run.iter - run.s.eval_interval] or history[:1]
    last, before = history[-1]["val/loss"], earlier[-1]["val/loss"]
    if last > run.best.val_loss + LEVEL:
        return (
            f"it overfitted: after step {run.best.iter:,} the validation loss rose to {last:.4f}. "
            "Add data, or take fewer steps"
        )
    if last < before - LEVEL:
        more = "--epochs" if run.s.epochs else "--max_iters and --lr_decay_iters"
        more = "--train_minutes" if run.s.train_minutes else more
        return f"it was still improving: a new run with more {more} should do better"
    return "it has levelled off: more data would help more than more steps"


def _did_not_help(run: "Run", history: list[Record]) -> str:
    s, step = run.s, run.best.iter
    change = history[-1].get("train/loss", 0) - history[0].get("train/loss", 0)
    if change > 0.01:
        cause = f"The training loss rose too: lower --learning_rate (now {s.learning_rate:g})"
    elif change < -0.01:
        cause = "The training loss fell, so it overfit: add data, or take fewer steps"
    else:
        cause = "The training loss hardly moved: raise --learning_rate, or take more steps"
    held = f"the weights of step {step:,}" if step else "the weights that it started from"
    last = f"The last weights are in {s.checkpoint}"
    return f"Training did not help: best/ holds {held}. {cause}. {last}"
