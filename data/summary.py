"""What preparation tells the user: its progress, its counts, and what it left out."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from data.documents import Reader
from data.tokens import read_meta
from data.vocabulary import EOT_TEXT


def notes_on(reader: Reader, counts: Counter[str]) -> list[str]:
    """What the user may not expect: all that was left out, or read in another way."""
    notes = [
        f"skipped {len(names):,} ({why}): {', '.join(names[:3])}{', ...' * (len(names) > 3)}"
        for why, names in reader.skipped.items()
    ]
    if empty := reader.empty.total():
        most = reader.empty.most_common(1)[0][0].name
        notes.append(
            f"skipped {empty:,} (a blank text, question or answer), most of them in {most}"
        )
    if counts["markers"]:
        notes.append(
            f"{EOT_TEXT} occurs {counts['markers']:,} times and is kept as ordinary text; to end "
            f"documents there, use briskgpt prepare --separator='{EOT_TEXT}'"
        )
    if 0 < counts["examples"] < counts["documents"]:
        notes.append(
            f"{counts['examples']:,} questions and answers are mixed with plain text, so the "
            "questions are trained on too; give them alone to train on the answers only"
        )
    return notes


def summary(folder: Path, title: str = "") -> str:
    meta = read_meta(folder)
    what = ("example" if meta["template"] else "document") + "s" * (meta["documents"] != 1)
    sizes = ", ".join(f"{name} has {n:,} tokens" for name, n in meta["tokens"].items())
    first = f"{title or folder}: {meta['documents']:,} {what}; {sizes}"
    return "\n  ".join([first, *meta["notes"]])


@contextmanager
def progress_bar(reader: Reader) -> Iterator[Callable[[], None]]:
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("tokenizing", total=1)
        yield lambda: bar.update(task, completed=reader.progress())
