"""`briskgpt eval`: score a model, and change nothing."""

import json
import math
from itertools import islice
from typing import Any

import torch

from briskgpt.commands.options import EvalOptions
from briskgpt.data.evaluation import eval_batches
from briskgpt.data.packing import Packing
from briskgpt.data.tables import table_path, write_table
from briskgpt.data.tokens import Dataset, Split
from briskgpt.engine.device import Hardware, choose_dtype
from briskgpt.engine.flags import checked
from briskgpt.engine.inference import answers, score
from briskgpt.engine.inference.inference import Inference
from briskgpt.engine.inference.options import model_source, read_options, run_of
from briskgpt.engine.inference.text import open_decoder
from briskgpt.engine.monitor.probe import open_device
from briskgpt.engine.run.inputs import READING, may_pack, open_data
from briskgpt.engine.settings import Settings
from briskgpt.errors import UserError, notice
from briskgpt.model.build import check_window, size_of
from briskgpt.model.load import Bundle, load
from briskgpt.paths import real_path, user_path
from briskgpt.terminal import printable

Values = dict[str, Any]
DATA = ("dataset", "objective", *READING)
OF_DATA = ("text", "answers")  # the other tasks bring their own
FORMATS = ("field", "question", "answer")


def same_source(a: str, b: str) -> bool:
    return bool(a and b) and real_path(a) == real_path(b)


def settings_of(run: Values) -> Settings:
    names = run["settings"].keys() & {*DATA, "block_size", "eval_iters", "batch_size"}
    return Settings(**checked(Settings, {name: run["settings"][name] for name in names}))


def formats_in(saved: Values) -> Values:
    """How a record was made an example, by a run's settings or a model's task."""
    if saved.get("objective") == "dpo":  # --field=PROMPT,GOOD,BAD: the good one is the answer
        return formats_in({"field": ",".join(saved["field"].split(",")[:2])})
    return {name: saved[name] for name in FORMATS if saved.get(name)}


def from_run(run: Values, given: Values, hw: Hardware) -> Values:
    """The defaults that a run gives. With its own split, it is not scored on what it learned."""
    s, is_text = settings_of(run), given.get("task", "text") == "text"
    own = {name: getattr(s, name) for name in DATA}
    own |= dict.fromkeys(FORMATS if given.keys() & FORMATS else (), "")
    if named := given.get("dataset"):
        if same_source(named, s.dataset):
            return own | {"val_dataset": ""}
        if same_source(named, s.val_dataset):
            return own | {"val_dataset": "", "val_fraction": 1.0}
        # Other files are likely to have the same fields, and may be a copy of the run's.
        own = {} if given.keys() & FORMATS else formats_in(vars(s))
        has_own_share = s.val_fraction not in (0, Settings.val_fraction)
        if is_text and has_own_share and "val_fraction" not in given:
            own["val_fraction"] = s.val_fraction
        for name, value in own.items():
            notice(f"{named} is read with the run's --{name}={value}")
        return own
    if is_text:  # the very windows and precision of the run's own validation loss
        own["block_size"] = s.block_size
        if not given.keys() & {"block_size", "stride", *DATA}:
            own["max_windows"] = s.eval_iters * s.batch_size
        if run["dtype"] and run["hardware"] == hw.name.partition(",")[0]:
            own |= checked(EvalOptions, {"dtype": run["dtype"]})
    return own


def open_scored(o: EvalOptions, bundle: Bundle, run: Values) -> Dataset:
    """The data, whose `val` is to be scored."""
    s = Settings(block_size=o.block_size, eval_iters=0, **{name: getattr(o, name) for name in DATA})
    is_own = bool(run) and same_source(o.dataset, (own := settings_of(run)).dataset)
    as_run = is_own and all(getattr(own, name) == getattr(o, name) for name in READING)
    data = open_data(s, bundle, run if as_run else None)
    if as_run and run["fingerprint"] not in ("", data.fingerprint):
        notice(
            f"warning: {o.dataset} has changed since the run read it. The scores cannot be set "
            "beside the run's, and may include text that it was trained on"
        )
    elif is_own and not as_run and not o.val_dataset:
        notice("warning: this is not the run's own split, and has text that it was trained on")
    bundle.tokenizer = bundle.tokenizer or data.tokenizer
    if o.dataset.endswith(".bin") and not data.val.paths:  # named alone, whatever its name
        data.val = data.train
    if len(data.val) < 2:
        raise UserError(
            f"{data.val.name} has {len(data.val)} tokens, and scoring needs 2 or more. Name a "
            "token file, or score all of your own files with --val_fraction=1."
        )
    bundle.check_ids(data.val)
    return data


def score_text(o: EvalOptions, bundle: Bundle, model: Inference, run: Values) -> dict[str, float]:
    data, T, limit = open_scored(o, bundle, run), o.block_size, o.max_windows or None
    split, size = data.val, score.rows_at_once(model, T)
    if o.stride and split.mask is not None:
        raise UserError("Conversations are scored whole. Leave out --stride.")
    about = f"{split.name} has {len(split):,} tokens, read in windows of {T:,}"
    if limit:
        about += f", {limit:,} at most (--max_windows=0 reads all)"
    if split.name != str(split.path) and o.val_fraction < 1 and not o.val_dataset:
        about += "; --val_fraction=1 scores all of it"
    notice(about)
    if split.mask is not None and (pieces := Packing(split, T, packed=False)).cut:
        notice(
            f"{pieces.cut:,} conversations are longer than a window, and are cut: {pieces.lost:,} "
            f"of {pieces.targets:,} targets are too far from their question to be scored"
        )
    if o.stride:
        batches = score.strided(split, T, o.stride, limit, size)
    else:
        packed = run.get("packed", True) and may_pack(bundle, data, T)
        batches = eval_batches(split, T, limit, packed, size)
    return score.score_text(model, bundle.need_tokenizer(), batches)


def score_answers(o: EvalOptions, bundle: Bundle, split: Split, device: str) -> Values:
    step = 2 if o.objective == "dpo" else 1  # each chosen answer is followed by a rejected one
    if not (pairs := list(islice(answers.pairs_in(split), 0, step * o.max_windows or None, step))):
        raise UserError(f"{split.name} is plain text. Name conversations, or drop --task.")
    decoder = open_decoder(bundle, device, o.dtype, exact=True)
    if too_long := sum(len(prompt) + len(ids) > bundle.context + 1 for prompt, ids in pairs):
        notice(
            f"{too_long:,} of {len(pairs):,} answers, with their prompts, are longer than the "
            f"context of {bundle.context:,} tokens: the model loses sight of the start"
        )
    most = [o.max_new_tokens or 2 * len(ids) for _, ids in pairs]
    labels = bundle.task.get("labels", []) if o.labels else []
    rows = answers.marked(bundle, decoder, pairs, labels, most)
    if o.out:
        prompts = (bundle.need_tokenizer().decode(prompt) for prompt, _ in pairs)
        whole = ({"prompt": prompt} | row for prompt, row in zip(prompts, rows, strict=True))
        write_table(user_path(o.out), ["prompt", *rows[0]], whole)
        notice(f"wrote {o.out}")
    f1 = sum(answers.f1(*map(answers.words, (row["prediction"], row["answer"]))) for row in rows)
    right = sum(row["right"] for row in rows)
    scores = {"examples": len(rows), "exact_match": right / len(rows), "f1": f1 / len(rows)}
    return scores | (answers.by_class(rows, labels) if labels else {})


def scores_of(o: EvalOptions, bundle: Bundle, hw: Hardware, run: Values) -> Values:
    T = o.block_size = o.block_size or bundle.context
    check_window(bundle.model, T)
    if o.stride > T:
        raise UserError(f"stride={o.stride} would skip tokens between windows of {T}. Lower it.")
    if o.task == "answers":
        return score_answers(o, bundle, open_scored(o, bundle, run).val, hw.device)
    # A task is won or lost by an argmax, which rounding can tip.
    exact = o.task != "text" or hw.device == "cpu" or getattr(bundle.model, "needs_fp32", False)
    asked = "float32" if exact and o.dtype == "auto" else o.dtype
    dtype = choose_dtype(hw, asked, size_of(bundle.model, "n_embd", 0))[0]
    notice(f"model: {bundle.source}, on {hw.name} in {dtype}")
    model = Inference(bundle.model, hw.device, getattr(torch, dtype))
    if o.task == "text":
        return score_text(o, bundle, model, run)
    torch.set_float32_matmul_precision("highest")  # TF32 would keep 10 bits of a matmul's inputs
    questions = score.read_questions(o.task, o.dataset, o.encoding, o.max_windows or None)
    return score.score_task(model, bundle, o.task, questions, T)


def evaluate(given: Values, bundle: Bundle | None = None) -> Values:
    """The scores for these values of EvalOptions, of the model that they name or of `bundle`."""
    o = EvalOptions(**given)
    if o.out:
        table_path(o.out, o.overwrite)
        if o.task != "answers":
            raise UserError("--out is for the answers to questions. Add --task=answers.")
    source = bundle.source if bundle else model_source(o.init_from, o.out_dir)
    hw, run = open_device(o.device, o.dtype), run_of(source) if o.task in OF_DATA else {}
    defaults: Values = {"val_fraction": 1.0} if o.task == "answers" else {}
    o = EvalOptions(**defaults | (from_run(run, given, hw) if run else {}) | given)
    if not o.dataset and o.task in OF_DATA:
        raise UserError(f"There is nothing to score {source} on. Add --dataset or --task.")
    bundle = bundle or load(source)
    if not (o.field or "field" in given):  # the model remembers them, even without its run
        o.question = o.question or bundle.task.get("question", "")
        o.answer = o.answer or bundle.task.get("answer", "")
    scores = scores_of(o, bundle, hw, run)
    if not all(math.isfinite(value) for value in scores.values() if isinstance(value, float)):
        raise UserError("The scores are not finite. Check the weights, or try --dtype=float32.")
    return scores


def main(argv: list[str]) -> None:
    def shown(scores: Values) -> str:
        return ", ".join(f"{k} {v:{',' if type(v) is int else '.4f'}}" for k, v in scores.items())

    scores = evaluate(given := read_options(EvalOptions, argv))
    if given.get("json"):
        print(json.dumps(scores))
        return
    for label, own in sorted(scores.pop("classes", {}).items(), key=lambda c: -c[1]["f1"]):
        print(f"  {printable(label)}: {shown(own)}")
    print(shown(scores))
