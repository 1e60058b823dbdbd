"""What a run says before its first step and after its last."""

import shlex
import shutil
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from briskgpt import edits
from briskgpt.data.fields import fields_in
from briskgpt.engine import cost, parallel
from briskgpt.engine.monitor.log import counted, say
from briskgpt.engine.run import folder, record
from briskgpt.engine.run.resolve import epochs_of
from briskgpt.engine.run.verdict import summary
from briskgpt.engine.settings import Settings
from briskgpt.errors import notice
from briskgpt.model.build import OWN
from briskgpt.paths import TREE
from briskgpt.terminal import command_line

if TYPE_CHECKING:
    from briskgpt.engine.run.run import Run

REPORT = "briskgpt.engine.monitor.report"
# What defaults.py may choose, beside the model's shape.
CHOSEN = """block_size batch_size gradient_accumulation_steps epochs max_iters learning_rate min_lr
warmup_iters lr_decay_iters eval_interval eval_iters dropout recut embedding_lr_share decay_to_start
layer_lr_decay average optimizer muon_momentum question answer""".split()


def resuming(s: Settings, stored: dict[str, Any], changed: dict[str, Any]) -> None:
    changes = ", ".join(
        f"{name} {stored['config'][name]} -> {new}" for name, new in changed.items()
    )
    where = f"resuming {s.out_dir} at iter {stored.get('iter_num', 0)}"
    notice(f"{where}; changed: {changes}" if changes else where)


def opening(run: "Run", code: dict[str, Any]) -> None:
    s, engine, given = run.s, run.engine, run.job.given
    total, trained = cost.count_weights(engine.model)
    notice(f"code: {TREE}, {record.name_of(code)}")
    notice(f"{engine.plan}, micro_batch_size={engine.micro_batch_size}")
    part = f", {trained:,} trained" if trained < total else ""
    notice(f"model: {run.bundle.source}, {total:,} parameters{part}")
    for name, value in vars(Settings(**given)).items():
        if name in given and getattr(s, name) != value and name != "init_from" and value != "auto":
            notice(f"{name}={value} has no effect: this run has {name}={getattr(s, name)}")
    if run.new_data:
        notice(f"warning: {s.dataset} is not the data that this run had")
    if s.eval_only or run.finished:
        return
    before = vars(Settings()) | run.job.stored.get("config", {}) | given
    if chosen := [f"{k}={_shown(getattr(s, k))}" for k in CHOSEN if getattr(s, k) != before[k]]:
        notice("chosen for this model and data: " + ", ".join(chosen))
    if labels := run.bundle.task.get("labels"):
        notice(f"the answers are {len(labels):,} labels, so best/ goes by accuracy (see --labels)")
    _outlook(run, trained)
    if run.first:  # matplotlib takes half a second to import
        threading.Thread(target=import_module, args=[REPORT]).start()


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else shlex.quote(str(value))


def _outlook(run: "Run", trained: int) -> None:
    """How long the run will be, and what is likely to go wrong with it."""
    s, state, tokens = run.s, run.state, len(run.data.train)
    epochs = epochs_of(s, state)
    say(f"tokens per iteration will be: {s.global_batch_size * s.block_size:,}")
    rough = "until steps are timed, " if s.train_minutes and not state.step_seconds else ""
    notice(
        f"plan: {rough}{counted(s.max_iters, 'step')}, {counted(epochs, 'epoch')} over {tokens:,} "
        f"tokens, about {cost.clock(run.job.seconds)}; MFU is against {run.job.peak[1]}"
    )
    if epochs > 10 and trained > tokens:
        notice(
            "warning: with so many epochs over so little text the model will overfit. "
            "best/ keeps the weights from before that; --patience=3 would stop there."
        )
    if (packing := run.feed.batches.packing) and packing.cut:
        notice(
            f"block_size={s.block_size} cuts {counted(packing.cut, 'example')}, and leaves out "
            f"{packing.lost:,} of {packing.targets:,} targets"
        )
    if s.decay_lr and s.min_lr > s.learning_rate:
        notice(
            f"warning: the learning rate rises from {s.learning_rate:g} to min_lr={s.min_lr:g}. "
            f"For it to decay, add --min_lr={s.learning_rate / 10:g}"
        )
    if s.decay_lr and s.warmup_iters >= s.max_iters > 0:
        notice("warning: the run ends in its warm-up, and never reaches learning_rate")
    if run.new_data and s.decay_lr and run.iter >= s.lr_decay_iters:
        notice(f"warning: the schedule has ended, at min_lr={s.min_lr:g}. Better: {_tune(run)}")
    need = cost.disk_bytes(run.engine.model, s)
    if need > shutil.disk_usage(folder.nearest(run.out_dir)).free:
        notice(f"warning: saving needs up to {need / cost.GIB:.1f} GiB, more than is free")


def report(run: "Run") -> None:
    import_module(REPORT).write_report(run.out_dir, run.data, run.best.iter, summary(run))


def outcome(run: "Run") -> None:
    """How the run went, and what to type next."""
    s, stop = run.s, run.stop
    if s.init_from == "resume" and run.iter == run.began_at and not stop.interrupted:
        say(f"{s.out_dir} is finished, at step {run.iter:,}: {stop.reason or 'no step is left'}")
        say(f"to go on: {_tune(run) if run.new_data else _resume(run, _more(run))}")
    elif stop.reason:
        say(f"stopped at step {run.iter}: {stop.reason}")
    for line in [] if stop.signal else summary(run):
        say(line)
    if stop.interrupted:
        say(f"resume with: {_resume(run, {})}")
    else:
        say(f"report: {run.out_dir / 'report.html'}")
        say(f"next: {_next(run)}")


def _more(run: "Run") -> dict[str, Any]:
    """The settings with which a finished run takes further steps, and this command's changes."""
    s, state, more = run.s, run.state, dict(run.job.changed)
    if 0 < s.patience <= state.evals_since_best:
        more["patience"] = 0
    if run.iter < s.max_iters and state.position < run.feed.end:
        return more
    more = {name: value for name, value in more.items() if name not in ("epochs", "max_iters")}
    if s.train_minutes:
        return more | {"train_minutes": 2 * s.train_minutes}
    if state.ends_with_epochs:
        return more | {"epochs": max(int(s.epochs), state.position // state.epoch_length) + 1}
    return more | dict.fromkeys(["max_iters", "lr_decay_iters"], 2 * run.iter or 100)


def _resume(run: "Run", more: dict[str, Any]) -> str:
    if parallel.nodes() > 1:
        flags = command_line([f"--{name}={value}" for name, value in more.items()])
        return f"the same command on each node, ending in --init_from=resume {flags}"
    return _train(run, {"init_from": "resume", "out_dir": run.s.out_dir} | more)


def _tune(run: "Run") -> str:
    """New data deserves a schedule of its own."""
    new = {"init_from": run.s.out_dir, "dataset": run.s.dataset, "out_dir": f"{run.out_dir}-2"}
    return _train(run, new)


def _train(run: "Run", settings: dict[str, Any]) -> str:
    """A run stores no code, so a later command must name the files that edit it again."""
    files = [edit.file for edit in edits.applied]
    if not run.job.from_python:
        flags = (f"--{name}={value}" for name, value in settings.items())
        return command_line([*command("train"), *files, *flags])
    model = "model, " if run.bundle.arch.startswith(OWN) else ""
    settings |= {"config": files[-1]} if files else {}
    return f"briskgpt.fit({model}{', '.join(f'{k}={v!r}' for k, v in settings.items())})"


def _next(run: "Run") -> str:
    """A model predicts a table's rows, is talked to, or continues a text."""
    task = run.bundle.task  # a typed prompt can fill only one field
    is_for_tables = "labels" in task or len(fields_in(task.get("question", ""))) > 1
    if run.job.from_python:
        own = ", model=model" if run.bundle.arch.startswith(OWN) else ""
        call = "predict(table)" if is_for_tables else 'generate("...")'
        return f"briskgpt.load({run.s.out_dir!r}{own}).{call}"
    program = command("chat" if run.bundle.is_chat else "sample")
    if is_for_tables:
        program = [*command("predict"), "--dataset=new.csv", "--out=done.csv"]
    files = (edit.file for edit in run.bundle.edits)
    return command_line([*program, *files, f"--out_dir={run.s.out_dir}"])


def command(name: str) -> list[str]:
    """How to type one of our commands, in the way that this one was typed."""
    script = Path(sys.argv[0])
    if script.stem == "briskgpt" and shutil.which("briskgpt") == str(script):
        return ["briskgpt", name]
    words = [_short(Path(sys.executable))]
    if name == "train" and parallel.world_size() > 1:
        torchrun = Path(sys.executable).with_name("torchrun")
        words = [_short(torchrun) if torchrun.exists() else "torchrun", "--standalone"]
        words.append(f"--nproc_per_node={parallel.world_size()}")
    if script.name == "train.py" and script.with_name(f"{name}.py").exists():
        return [*words, str(script.with_name(f"{name}.py"))]
    return [*words, "-m", "briskgpt", name]


def _short(program: Path) -> str:
    if shutil.which(program.name) == str(program):
        return program.name
    with suppress(ValueError):
        program = program.relative_to(Path.cwd())
    return str(program)
