"""From a command line to a run that is ready for its first step. Every refusal comes first."""

import os
import uuid
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch

from briskgpt.errors import UserError, notice
from data.sources import open_dataset
from data.tokens import Dataset
from engine import cost, defaults, device, folder, parallel
from engine.cards import peak_flops
from engine.flags import convert
from engine.run import Run
from engine.settings import Settings
from model.build import Model, new_model
from model.load import Bundle, from_checkpoint, load, read_checkpoint, start_lora

# Settings that belong to one command, and that a resumed run does not get back.
ONE_OFF = ("out_dir", "init_from", "overwrite", "eval_only", "profile", "config")
NANOGPT_MACHINE = ("device", "dtype", "compile", "backend")  # its A100 defaults, not choices


def start(given: dict[str, Any], argv: list[str]) -> Run:
    s, stored = Settings(**given), {}
    path = Path(s.out_dir, "ckpt.pt")
    # torchrun and Slurm restart a job with its first command line: find the checkpoint it left.
    restarts = (os.environ.get(f"{by}_RESTART_COUNT", "0") for by in ("TORCHELASTIC", "SLURM"))
    several_nodes = os.environ.get("GROUP_WORLD_SIZE", "1") != "1"  # only the failed one counts
    restarted = any(count != "0" for count in restarts) or several_nodes and not s.overwrite
    if s.init_from == "resume" and not path.is_file():
        raise UserError(
            f"There is no {path} to resume. Check --out_dir, or start without --init_from=resume."
        )
    if s.init_from == "resume" or (restarted and path.is_file()):
        stored = read_checkpoint(path)
        if s.init_from != "resume" and stored.get("launch") != launch(argv):
            stored = {}
    if stored:
        given = given | {"init_from": "resume"}
        s = resumed_settings(stored, given)
    s.check()

    if s.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    hw = device.detect(s.device)
    device.choose(hw, s)  # its refusals should not wait for a download
    if s.shard and "RANK" not in os.environ:
        raise UserError("--shard=True splits a model over processes. Start it with torchrun.")
    parallel.join(hw.device, s.backend)
    if parallel.rank() == 0 and not s.eval_only:
        folder.check(s)
    if parallel.most(step := stored.get("iter_num", -1)) != -parallel.most(-step):
        raise UserError(f"The nodes see different files at {path}. Put out_dir on a shared disk.")

    bundle = None
    if stored:
        bundle = from_checkpoint(stored, path, dropout=s.dropout)
    elif s.init_from != "scratch":
        bundle = load(s.init_from, dropout=s.dropout)
    data = open_data(s, bundle)
    torch.manual_seed(s.seed)
    if bundle is None:
        bundle = Bundle(
            new_model(s.arch, asdict(s) | {"vocab_size": data.tokenizer.vocab_size}), None
        )
    bundle.tokenizer, bundle.template = bundle.tokenizer or data.tokenizer, data.template
    s = settle(s, given, bundle.model, data)
    if s.lora_rank and not stored:
        start_lora(bundle, s.lora_rank)

    plan, peak, seconds = make_plan(hw, s, bundle.model, parallel.size(), max(step, 0))
    return Run(s, hw, plan, peak, seconds, bundle, data, progress(stored, data, argv), stored)


def launch(argv: list[str]) -> list[str]:
    """What a restarted job has in common with its first start, and other jobs do not."""
    return [os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID", ""), *argv]


def resumed_settings(stored: dict[str, Any], given: dict[str, Any]) -> Settings:
    skip = ONE_OFF + (() if "format" in stored else NANOGPT_MACHINE)
    config = stored.get("config", {})
    known = (setting for setting in fields(Settings) if setting.name not in skip)
    saved = {f.name: convert(f, config[f.name]) for f in known if f.name in config}
    before, s = Settings(**saved), Settings(**saved | given)
    for name in "optimizer", "lora_rank":
        if getattr(s, name) != getattr(before, name):
            raise UserError(
                f"The run has {name}={getattr(before, name)}, which resuming cannot change. "
                f"Start a new run from its weights: --init_from={s.out_dir} and a new --out_dir."
            )
    changed = [f"{k} {saved[k]} -> {v}" for k, v in given.items() if saved.get(k, v) != v]
    notice(
        f"resuming {s.out_dir} at iter {stored.get('iter_num', 0)}"
        + "; changed: " * bool(changed)
        + ", ".join(changed)
    )
    return s


def open_data(s: Settings, bundle: Bundle | None) -> Dataset:
    tokenizer = bundle.tokenizer if bundle else None
    data = open_dataset(
        s.dataset, tokenizer, encoding=s.encoding, field=s.field, val_fraction=s.val_fraction
    )
    size = bundle.model.config.vocab_size if bundle else data.tokenizer.vocab_size
    if size < data.tokenizer.vocab_size or (
        not tokenizer and size >= data.tokenizer.vocab_size + 128
    ):
        raise UserError(
            f"{s.dataset} uses {data.tokenizer}, but the model has {size:,} tokens. "
            "Name the data that the model was trained on."
        )
    if s.eval_iters and s.val_fraction and len(data.val) < 2:
        raise UserError(
            f"{data.val.name} has {len(data.val)} tokens, and validation needs 2 or more (train "
            f"has {len(data.train):,}). Add data, or train without validation: --eval_iters=0."
        )
    return data


def settle(s: Settings, given: dict[str, Any], model: Model, data: Dataset) -> Settings:
    """Fill in the settings that follow from the model and the data."""
    if s.init_from != "scratch":
        s = defaults.adopt_shape(s, given, model)
    if len(data.val) < 2:
        s = replace(s, eval_iters=0)
        s.check()
    if s.init_from == "resume":
        return defaults.count_steps(s, given, data) if "epochs" in given else s
    if s.init_from != "scratch" and not s.config:
        s = defaults.fine_tuning(s, given, data)
    return defaults.count_steps(s, given, data)


def make_plan(
    hw: device.Hardware, s: Settings, model: Model, ranks: int, done: int = 0
) -> tuple[device.Plan, tuple[float, str], float]:
    """The plan, the device's peak FLOP/s with its source, and the run's likely seconds."""
    plan = device.choose(hw, s)
    peak = peak_flops(hw, plan.dtype)
    steps = 0 if s.eval_only else max(0, s.max_iters - done)
    seconds = min(
        steps * cost.step_seconds(model, s, plan, peak[0], ranks), 60 * s.max_minutes or 1e18
    )
    return device.choose(hw, s, seconds), peak, seconds


def progress(stored: dict[str, Any], data: Dataset, argv: list[str]) -> dict[str, Any]:
    """The entries of ckpt.pt that say how far the run has come."""
    state: dict[str, Any] = {
        "iter_num": 0,
        "seconds": 0.0,  # spent in steps
        "evaluated_at": -1,
        "first_val_loss": None,
        "best_val_loss": float("inf"),
        "evals_since_best": 0,
        "run_id": uuid.uuid4().hex[:12],
        "data": data.fingerprint,
    }
    state |= {name: stored[name] for name in state if name in stored}
    state |= {"best_val_loss": float(state["best_val_loss"]), "launch": launch(argv)}
    if state["data"] != data.fingerprint:
        notice(
            f"warning: {data.folder} is not the data that this run had; its best loss starts anew"
        )
        state |= {"evaluated_at": -1, "first_val_loss": None, "best_val_loss": float("inf")}
    return state | {"data": data.fingerprint}
