"""Questions and their answers: is there a closed set of labels, and how often is a model right?"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from briskgpt.data.evaluation import spread
from briskgpt.data.fields import formats_of
from briskgpt.data.template import encode_example, make_example
from briskgpt.data.tokens import Dataset, Split
from briskgpt.engine.inference.batches import Ids
from briskgpt.engine.inference.decode import Decoder
from briskgpt.engine.inference.labels import likeliest
from briskgpt.engine.inference.options import Generation
from briskgpt.engine.inference.score import score_endings
from briskgpt.engine.inference.text import before_end, continue_all, stream_text
from briskgpt.engine.settings import Settings
from briskgpt.errors import UserError
from briskgpt.model.bundle import Bundle

Pair = tuple[Ids, Ids]  # a prompt, and its answer with the end of the turn
SHORT, MOST_LABELS = 100, 10_000  # characters in a label, and labels, for --labels=auto


def pairs_in(split: Split, at_most: int | None = None) -> Iterator[Pair]:
    """Each answer after all that precedes it, of so many examples from all over the split."""
    examples = split.examples() if split.mask is not None else iter(())
    if at_most and split.mask is not None:
        picks = set(spread(sum(1 for _ in split.example_spans()), at_most).tolist())
        examples = (example for i, example in enumerate(examples) if i in picks)
    for ids, is_target in examples:
        for start, stop in np.flatnonzero(np.diff(is_target, prepend=0, append=0)).reshape(-1, 2):
            if start > 1:  # else it is a plain text, in a set that has both kinds
                yield ids[:start].tolist(), ids[start:stop].tolist()


def text_of(bundle: Bundle, prompt: Ids, answer: Ids) -> str:
    said = before_end(answer, bundle.end_ids)
    return "".join(stream_text(bundle, prompt[-8:], [said], Generation()))


def bare(answer: str) -> str:
    return answer.rpartition("</think>")[2].strip()  # Qwen3 reasons before it answers


def label_ids(bundle: Bundle, label: str) -> Ids:
    """The targets that training makes of this answer."""
    tokenizer = bundle.need_tokenizer()
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": label}]
    ids, is_target = encode_example(tokenizer, make_example(tokenizer, messages, bundle.template))
    return ids[is_target].tolist()


def labels_in(bundle: Bundle, train: Split, val: Split | None = None) -> list[str]:
    """The answers of `train`, the commonest first. With `val`, none unless the set is closed."""
    texts, counts = dict[tuple[int, ...], str](), Counter[tuple[int, ...]]()
    for prompt, ids in pairs_in(train):
        if (key := tuple(ids)) not in texts:
            texts[key] = text_of(bundle, prompt, ids)
            if val is not None and (len(bare(texts[key])) > SHORT or len(texts) > MOST_LABELS):
                return []
        counts[key] += 1
    spellings, totals = dict[str, tuple[int, ...]](), Counter[str]()
    for key, count in counts.most_common():  # "yes" and "yes " are one label
        spellings.setdefault(label := bare(texts[key]), key)
        totals[label] += count
    del totals[""]
    if val is not None:
        seen = [
            tuple(i) in texts or bare(text_of(bundle, p, i)) in totals for p, i in pairs_in(val)
        ]
        # With no validation data, each answer is held against the other answers.
        seen = seen or [count > 1 for count in totals.values() for _ in range(count)]
        if len(totals) < 2 or np.mean(seen) < 0.99 or max(map(len, counts)) >= bundle.context:
            return []
    # Blanks around a label stay if they are the data's own, and not the template's.
    return [
        label if tuple(label_ids(bundle, label)) == spellings[label] else texts[spellings[label]]
        for label, _ in totals.most_common()
    ]


def task_of(s: Settings, data: Dataset, bundle: Bundle) -> dict[str, Any]:
    """A run's Bundle.task. A resumed run has labels if it had, and its data may bring new ones."""
    formats = data.formats or formats_of(s.field, s.question, s.answer)
    if s.objective != "sft":
        return formats
    wanted = "labels" in bundle.task if s.init_from == "resume" and s.labels == "auto" else s.labels
    labels = labels_in(bundle, data.train, data.val if wanted == "auto" else None) if wanted else []
    if s.labels is True and not labels:
        raise UserError(
            "--labels=True, but the data has no answers. Name them: --field=TEXT,LABEL."
        )
    return formats | ({"labels": labels} if labels else {})


def answer_all(
    bundle: Bundle, decoder: Decoder, prompts: list[Ids], labels: list[str], most: Iterable[int]
) -> list[dict[str, Any]]:
    """Each prompt's likeliest label, or else its greedy answer."""
    if not labels:
        texts = continue_all(bundle, decoder, prompts, Generation(temperature=0), most)
        return [{"prediction": text.strip()} for text in texts]
    encoded = [label_ids(bundle, label) for label in labels]
    if max(map(len, encoded)) > decoder.context:
        raise UserError(f"A label is longer than {decoder.context:,} tokens. Add --labels=False.")
    found = likeliest(decoder, prompts, encoded)
    return [{"prediction": bare(labels[k]), "probability": float(f"{p:.5g}")} for k, p in found]


def marked(
    bundle: Bundle, decoder: Decoder, pairs: list[Pair], labels: list[str], most: Iterable[int] = ()
) -> list[dict[str, Any]]:
    """Each wanted `answer` beside the model's. Earlier turns are the data's, not the model's."""
    found = answer_all(bundle, decoder, [prompt for prompt, _ in pairs], labels, most)
    examples = {tuple(ids): prompt for prompt, ids in pairs}  # labels repeat
    texts = {ids: bare(text_of(bundle, prompt, list(ids))) for ids, prompt in examples.items()}
    rows = [{"answer": texts[tuple(ids)]} | found[i] for i, (_, ids) in enumerate(pairs)]
    form: Callable[[str], object] = str if labels else words
    return [row | {"right": form(row["prediction"]) == form(row["answer"])} for row in rows]


def words(text: str) -> list[str]:
    """What exact match and F1 compare. Punctuation counts: -3.5 is not 35, nor C# C."""
    return bare(text).casefold().split()


def f1(given: list[str], wanted: list[str]) -> float:
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted)) if given or wanted else 1.0


def by_class(rows: list[dict[str, Any]], labels: list[str]) -> dict[str, Any]:
    """`commonest` is the accuracy of always giving training's commonest label."""
    wanted, given = (Counter(row[name] for row in rows) for name in ("answer", "prediction"))
    right = Counter(row["answer"] for row in rows if row["right"])
    classes = {
        label: {
            "examples": n,
            "right": right[label],
            "precision": right[label] / max(1, given[label]),
            "recall": right[label] / n,
            "f1": 2 * right[label] / (n + given[label]),
        }
        for label, n in sorted(wanted.items())
    }
    return {
        "accuracy": right.total() / len(rows),
        "commonest": wanted[bare(labels[0])] / len(rows),
        "classes": classes,
    }


def judge(
    bundle: Bundle, data: Dataset, device: torch.device | str, dtype: torch.dtype, at_most: int
) -> dict[str, Any]:
    """A run's own score, on so many validation examples. It is {} if they have no answers."""
    if not (pairs := list(pairs_in(data.val, at_most))):
        return {}
    decoder = Decoder(bundle.model, device, dtype, bundle.context, rounded=False)
    if labels := bundle.task.get("labels"):
        return {"n": len(pairs)} | by_class(marked(bundle, decoder, pairs, labels), labels)
    # Greedy decoding writes an answer if each of its tokens is the first guess: one pass tells.
    fitting = [(prompt, ids) for prompt, ids in pairs if len(ids) <= decoder.context]
    exact = score_endings(decoder.model, fitting, decoder.context)[1]
    return {"n": len(pairs), "accuracy": int(exact.sum()) / len(pairs)}
