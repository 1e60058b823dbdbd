"""`briskgpt.load`: open a model from Python, and have it write, predict or score."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from briskgpt import metrics
from briskgpt.commands.options import PredictOptions
from briskgpt.data.fields import as_question, checked_format, fields_in
from briskgpt.data.in_memory import lines_of
from briskgpt.data.records import Record, lower_case, named, records_of
from briskgpt.engine.flags import checked
from briskgpt.engine.inference.decode import Decoder, samples_as_shipped
from briskgpt.engine.inference.options import Generation, Options, read_options
from briskgpt.engine.inference.predict import added_columns, fields_for, predictions, prompt_of
from briskgpt.engine.inference.score import log_probabilities
from briskgpt.engine.inference.text import Prompt, complete, open_decoder
from briskgpt.errors import UserError, for_python
from briskgpt.model.load import Bundle, merged
from briskgpt.model.load import load as load_bundle
from briskgpt.sample import find
from briskgpt.stored import check

if TYPE_CHECKING:
    from briskgpt.api import Result

Source = str | os.PathLike[str]


class LoadedModel:
    """A model with its tokenizer and its chat template."""

    def __init__(self, bundle: Bundle, options: Options, shared: bool = False) -> None:
        self.tokenizer = bundle.need_tokenizer()
        self.template = bundle.template or self.tokenizer.chat_template
        self._bundle = bundle
        self._options = options
        self._shared = shared  # whether the caller has had the module, and so may change it
        self._decoder: Decoder | None = None
        self._state: list[Any] = []

    @property
    def model(self) -> nn.Module:
        self._shared = True
        return self._bundle.model

    @for_python()
    def generate(self, prompt: Any, *, seed: int | None = None, **options: Any) -> Any:
        """The continuation of a text, or the answer to a question or a list of messages.

        A list of such prompts gives a list of texts.
        """
        known = [*vars(Generation()), "template"]
        if unknown := options.keys() - known:
            raise UserError(
                f"generate has no option {min(unknown)}. It has seed, {', '.join(known)}."
            )
        if not isinstance(seed, Integral | None):
            raise UserError(f"seed is a {type(seed).__name__}. Give a whole number.")
        stop = check(options.pop("stop", None), str | list[str] | None, "stop", "Give texts.")
        options = checked(Options, options) | {"stop": stop or ""}
        prompts, task = _each(prompt), self._bundle.task if options.get("template", True) else {}
        asked = [as_question(task, one) for one in ([prompt] if prompts is None else prompts)]
        with self._running(seed) as decoder:
            texts = complete(self._bundle, decoder, asked, **options)
        return texts[0] if prompts is None else texts

    @for_python()
    def predict(
        self, table: Any, *, question: str = "", labels: bool = True, max_new_tokens: int = 500
    ) -> Any:
        """The table with a `prediction` for each row and, among labels, its `probability`.

        A DataFrame or a Dataset gives one of its own kind. A list or a file gives a list of dicts.
        """
        given = {"question": question, "labels": labels, "max_new_tokens": max_new_tokens}
        bundle, o = self._bundle, PredictOptions(**checked(PredictOptions, given))
        question = checked_format("question", o.question) or bundle.task.get("question", "")
        known, read = bundle.task.get("labels", []) if o.labels else [], _rows(table, question)
        added = added_columns({name for _, row in read for name in row}, known)
        prompts = [prompt_of(lower_case(row), where, question) for where, row in read]
        with self._running(exact=True) as decoder:
            found = list(predictions(bundle, decoder, prompts, known, o.max_new_tokens))
        columns = {name: [answer[name] for answer in found] for name in added}
        if hasattr(table, "assign"):  # a DataFrame
            return table.assign(**columns)
        if hasattr(table, "add_column"):  # a Dataset
            for name, values in columns.items():
                table = table.add_column(name, values)
            return table
        rows = [row for _, row in read]
        if isinstance(table, list):  # its own records, whose values have not been through JSON
            rows = [a if isinstance(a, dict) else b for a, b in zip(table, rows, strict=True)]
        return [row | answer for row, answer in zip(rows, found, strict=True)]

    @for_python()
    def score(self, texts: Any) -> Any:
        """The log-probability of a text, or of a conversation's answers. A list gives a list."""
        each = _each(texts)
        with self._running(exact=True) as decoder:
            found = log_probabilities(
                self._bundle, decoder.model, [texts] if each is None else each
            )
        return found[0] if each is None else found

    def copied(self) -> Bundle:
        """To train or convert, while this one stays as it is."""
        permanent = self._bundle.permanent and not self._shared
        model = deepcopy(self._bundle.model)
        copy = replace(self._bundle, model=model, permanent=permanent, edited=False)
        if copy.base:  # on_eval's, in a LoRA run, which may keep its base in half precision
            model.float()
            return merged(copy)
        return copy

    @contextmanager
    def _running(self, seed: int | None = None, exact: bool = False) -> Iterator[Decoder]:
        """Scores are `exact` by default, as in the commands: bf16 moves GPT-2's by whole tenths."""
        module, logged = self._bundle.model, metrics.take()
        home = next(module.parameters(), torch.empty(0)).device
        precision = torch.get_float32_matmul_precision()
        try:
            decoder = self._current_decoder(exact)
            torch.set_float32_matmul_precision("highest")  # not TF32
            device = decoder.model.device
            decoder.model.model.to(device)
            with torch.random.fork_rng([device] if device.type == "cuda" else [], seed is not None):
                if seed is not None:
                    torch.manual_seed(int(seed) % 2**64)
                yield decoder
        finally:
            torch.set_float32_matmul_precision(precision)
            module.to(home)  # edited code runs on the module itself, and not on a copy
            metrics.pending[:] = logged  # what the model logs here belongs to no run

    def _current_decoder(self, exact: bool) -> Decoder:
        """It may hold a copy of the model, so it is made again when that has changed."""
        module, o = self._bundle.model, self._options
        state: list[Any] = [exact and o.dtype == "auto", samples_as_shipped(module)]
        if self._shared:  # a change through `.data` shows only in the values
            state += [(p._version, p.detach().sum().item()) for p in module.parameters()]
            state += [repr(module), repr(getattr(module, "config", ""))]
        if self._decoder is None or state != self._state:
            self._decoder = open_decoder(self._bundle, o.device, o.dtype, o.compile, exact=exact)
            self._state = state
        return self._decoder


def _each(prompts: Any) -> list[Prompt] | None:
    """The prompts of a batch, or None for one prompt: a text, or a list of messages."""
    if hasattr(prompts, "columns"):  # iterating over a DataFrame gives the names of its columns
        raise UserError("The prompts are a table. Give one of its columns, or call predict.")
    if isinstance(prompts, str | dict) or not isinstance(prompts, Iterable):
        return None
    each = list(prompts)
    return None if not each or isinstance(each[0], dict) else each


def _rows(table: Any, question: str) -> list[tuple[str, Record]]:
    """Each row after its place. A bare text stands for the question's one field."""
    if isinstance(table, str | os.PathLike):
        with (path := find(str(table))).open("rb") as file:
            return list(records_of(path, file, "utf-8", fields_for(question), as_written=True))
    name, rows = [*fields_in(question), "text"][0], map(json.loads, lines_of(table))
    records = (row if isinstance(row, dict | list) else {name: row} for row in rows)
    return list(named("Row", enumerate(records)))


def config_files(config: Source | None) -> list[str]:
    if not isinstance(config, str | os.PathLike | None):
        raise UserError(f"config is a {type(config).__name__}. Give a path.")
    return [str(config)] if config else []


def uncompiled(module: nn.Module | None) -> nn.Module | None:
    """The module inside what torch.compile returns, which is the one that a file can describe."""
    return getattr(module, "_orig_mod", module)


def place_of(source: Any) -> str:
    place = getattr(source, "out_dir", source)
    if not isinstance(place, str | os.PathLike):
        raise UserError(f"The model is a {type(place).__name__}. Give a name, path or Result.")
    return os.fspath(place)


@for_python()
def load(
    source: "Source | Result",
    model: nn.Module | None = None,
    *,
    config: Source | None = None,
    device: str = "auto",
    dtype: str | torch.dtype = "auto",
    compile: bool | str = "auto",
) -> LoadedModel:
    """Open a run, a ckpt.pt, a Hugging Face folder or a hub id.

    No code is stored with weights, so a run of your own module needs an instance to fill: `model`.
    A run whose config file edited the model's code needs that file again: `config`.
    """
    if not isinstance(model, nn.Module | None):
        raise UserError(f"The model is a {type(model).__name__}. Give an instance of nn.Module.")
    options = Options(**checked(Options, {"device": device, "dtype": dtype, "compile": compile}))
    read_options(Options, config_files(config))  # for its edits
    bundle = load_bundle(place_of(source), module=uncompiled(model))
    return LoadedModel(bundle, options, shared=model is not None)
