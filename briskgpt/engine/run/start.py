"""From the settings that were given to all that a first step needs. Every refusal comes first."""

import gc
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from briskgpt import edits
from briskgpt.cache import mark_of
from briskgpt.data.tokenizer import Tokenizer
from briskgpt.data.tokens import Dataset
from briskgpt.engine import cost, device, parallel
from briskgpt.engine.inference import samples
from briskgpt.engine.inference.answers import task_of
from briskgpt.engine.monitor.probe import open_device
from briskgpt.engine.monitor.records import read_record
from briskgpt.engine.plain import Engine
from briskgpt.engine.run import announce, folder, inputs, pace, record, resolve, resume
from briskgpt.engine.run.retry import make_engine
from briskgpt.engine.run.snapshot import restore_optimizers
from briskgpt.engine.run.state import RunState
from briskgpt.engine.run.tuning import set_dropout, slow_layers
from briskgpt.engine.settings import Settings
from briskgpt.engine.shipped import as_shipped
from briskgpt.errors import UserError
from briskgpt.model.build import ARCHS
from briskgpt.model.bundle import Bundle, start_lora


class Job:
    """One command's work on a run. train.py calls its methods in order."""

    def __init__(
        self,
        given: dict[str, Any],
        argv: list[str] | None = None,
        module: nn.Module | None = None,
        tokenizer: Tokenizer | None = None,
        loaded: Bundle | None = None,
    ) -> None:
        """`argv` is None in a call from Python, which may bring a model and a tokenizer."""
        self.given = given
        self.module = module
        self.tokenizer = tokenizer
        self.loaded = loaded
        self.on_eval: Callable[..., float | None] | None = None  # of the run and a Bundle
        self.from_python = argv is None
        self.launch = resume.launch(argv or [f"{name}={value}" for name, value in given.items()])
        # The collector need never look at torch's objects again, not even at exit. (Triton would
        # report its own as leaks, and a notebook has objects that should be freed.)
        if argv and "triton" not in sys.modules and not gc.get_freeze_count():
            gc.freeze()

        alone = not parallel.launched()
        self.stored = resume.asked_for(Settings(**given))  # the checkpoint, or {} for a new run
        self.s = resolve.over_saved(given, self.stored, alone)
        self.hw = open_machine(self.s)
        if not self.stored:
            self.stored = resume.left_by_this_job(self.s, self.launch)
            self.s = resolve.over_saved(given, self.stored, alone)
        resume.check_same_everywhere(self.stored, self.s.checkpoint)
        self.changed = resolve.changed(given, self.stored)
        if self.stored:
            announce.resuming(self.s, self.stored, self.changed)
            needed = RunState.of(self.stored, self.s).configs or [
                edits.Edit(**edit) for edit in read_record(Path(self.s.out_dir)).get("edits", ())
            ]
            edits.require(needed, self.s.out_dir)
        if parallel.rank() == 0 and not self.s.eval_only:
            folder.check(self.s)

    def open_model_and_data(self) -> tuple[Bundle, Dataset]:
        return inputs.open_model_and_data(
            self.s, self.given, self.stored, self.module, self.tokenizer, self.loaded
        )

    def resolve_settings(self, bundle: Bundle, data: Dataset) -> Settings:
        self.packed = self.s.objective == "sft" and inputs.may_pack(bundle, data, self.s.block_size)
        if self.stored.get("data") != data.fingerprint or "labels" in self.given:
            bundle.task = task_of(self.s, data, bundle)
        self.s, self.state = resolve.resolve(
            self.s, self.given, self.stored, bundle, data, self.packed
        )
        bundle.context = max(bundle.context, self.s.block_size)  # a bare module does not say
        if self.module is not None:  # so that a command can resume it
            self.s.dropout = getattr(getattr(self.module, "config", None), "dropout", 0.0)
        elif bundle.arch in ARCHS and getattr(bundle.model.config, "dropout", 0) != self.s.dropout:
            set_dropout(bundle.model, self.s.dropout)
        samples.prompt_of(self.s, bundle, data)  # refuses one that the tokenizer cannot spell
        return self.s

    def make_engine(self, bundle: Bundle, data: Dataset) -> Engine:
        s = self.s
        as_it_is = self.module is not None and s.init_from == inputs.name_of(self.module)
        self.start = record.start_of(bundle, as_it_is)
        if s.lora_rank and not self.stored:
            start_lora(
                bundle, s.lora_rank, s.lora_alpha, data.train, inputs.names_in(s.lora_targets)
            )
        bundle.edited = not as_shipped(bundle.model)  # before an engine adds hooks of its own
        plan, self.peak, self.seconds = make_plan(self.hw, s, self.given, self.state, bundle.model)
        engine = make_engine(bundle.model, s, parallel.one_plan(plan, s, data.fingerprint), self.hw)
        slow_layers(engine)
        if self.stored:
            restore_optimizers(engine, self.stored, self.changed)
        if s.deterministic:  # the grouping decides the rounding, so a resumed run needs the same
            s.micro_batch_size = engine.micro_batch_size
        return engine


def open_machine(s: Settings) -> device.Hardware:
    """Pick the device, and meet the other processes."""
    if s.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    hw = open_device(s.device, s.dtype)
    device.choose(hw, s)  # its refusals should not wait for a download
    if s.shard and not parallel.launched():
        raise UserError("--shard=True splits a model over processes. Start it with torchrun.")
    parallel.join(hw.device, s.backend)
    return hw


def kernels_mark(hw: device.Hardware, s: Settings, model: nn.Module) -> Path:
    step = s.block_size, s.global_batch_size, s.dtype, s.dropout, s.recompute, s.objective
    return mark_of(hw.name, torch.__version__, step, [p.shape for p in model.parameters()])


def make_plan(
    hw: device.Hardware,
    s: Settings,
    given: dict[str, Any],
    state: RunState,
    model: nn.Module,
    world_size: int = 0,
) -> tuple[device.Plan, tuple[float, str], float]:
    """The plan, the device's peak FLOP/s with its source, and the run's likely seconds."""
    needs_fp32 = s.dtype == "auto" and getattr(model, "needs_fp32", False)
    built = kernels_mark(hw, s, model).exists()

    def choose(seconds: float = float("inf")) -> device.Plan:
        plan = device.choose(hw, replace(s, dtype="float32") if needs_fp32 else s, seconds, built)
        if needs_fp32:
            plan.reasons["dtype"] = "this model's logits are too large for half precision"
        return plan

    plan = choose()
    peak = cost.peak_flops(hw, plan.dtype)
    each = cost.step_seconds(model, s, plan, peak[0], world_size or parallel.world_size())
    if s.train_minutes:
        pace.begin(s, state, given, each)
        each = 60 * s.train_minutes / s.max_iters
    seconds = 0 if s.eval_only else each * max(0, s.max_iters - state.iter_num)
    if s.max_minutes:
        seconds = min(seconds, 60 * s.max_minutes)
    plan = choose(seconds)
    if s.init_from == "resume" and (began := read_record(Path(s.out_dir))):
        plan.pretrained = began["settings"].get("init_from") != "scratch"
    return plan, peak, seconds
