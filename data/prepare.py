"""Tokenize a stream of documents on all cores, and write a folder of token files."""

import json
import os
import pickle
import shutil
import sys
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from briskgpt.errors import UserError
from data.chat import TEMPLATE
from data.documents import ANSWER, BLOCK, END, LAST_ANSWER, QUESTION, Piece, Reader
from data.holdout import choose, move
from data.records import FORMATS, format_of
from data.summary import notes_on, progress_bar
from data.tokenizer import Tokenizer, char_tokenizer, mend
from data.tokens import FORMAT, IS_ANSWER, IS_LAST, IS_QUESTION
from data.vocabulary import EOT_TEXT

Splits = dict[str, Iterator[Piece]]
Encoded = tuple[np.ndarray, np.ndarray, np.ndarray]  # the ids, and each piece's length and kind

OUTPUTS = ("train.bin", "val.bin", "test.bin", "train.mask", "val.mask", "meta.json", "meta.pkl")


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Make the folder `out`, and wait until no other process is preparing it."""
    from filelock import FileLock

    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock"):
            yield
    except UserError:
        if is_new and all(path.name == ".lock" for path in out.glob("*")):  # leave nothing
            shutil.rmtree(out, ignore_errors=True)
        raise


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A folder to write in, whose files replace those of `out` only if all went well."""
    stage = out / ".partial"
    shutil.rmtree(stage, ignore_errors=True)  # left by a process that was killed
    stage.mkdir(parents=True)
    try:
        yield stage
        made = [stage / name for name in OUTPUTS if (stage / name).exists()]
        for path in made:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        # A folder counts as prepared when it has a train.bin, so that goes first and comes last.
        for name in OUTPUTS:
            (out / name).unlink(missing_ok=True)
        for path in reversed(made):
            path.replace(out / path.name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def prepare_files(
    out: Path,
    files: list[Path],
    reader: Reader,
    tokenizer: Tokenizer | None,
    val_fraction: float,
    seed: int = 1337,
) -> None:
    """One plain text is split by characters, and anything else by documents."""
    if not 0 <= val_fraction <= 1:
        raise UserError(f"--val_fraction={val_fraction} is not a share. Give one from 0 to 1.")
    one_text = len(files) == 1 and format_of(files[0]) not in FORMATS and not reader.separator

    def read() -> Splits:
        if one_text:
            return reader.head_and_tail(files[0], val_fraction)
        return {"train": reader.documents(files)}

    prepare(out, read, reader, tokenizer, val_fraction, seed)


def prepare(
    out: Path,
    read: Callable[[], Splits],
    reader: Reader,
    tokenizer: Tokenizer | None,
    val_fraction: float = 0.0,
    seed: int = 1337,
) -> None:
    """Write what `read` gives. If that has no "val", a share of its documents is held out.

    With no `tokenizer`, a first pass over the text finds its characters, and they are the tokens.
    """
    if tokenizer is None:
        chars: set[str] = set()
        for text, kind in (piece for pieces in read().values() for piece in pieces):
            chars.update(mend(text), "\n" if kind == END else "")
        tokenizer = char_tokenizer("".join(sorted(chars)))
    tokenizer.encode("")  # builds its tables once, before the threads would each do it
    counts: Counter[str] = Counter()
    with staged(out) as stage, progress_bar(reader) as show:
        splits = read()
        for name, pieces in splits.items():
            write_split(stage / f"{name}.bin", encode_all(pieces, tokenizer, counts, show), counts)
        if not counts["visible"]:
            source = next(iter(reader.starts), out)
            raise UserError(f"{source} has no text: it is empty or blank. Name a source that has.")
        answers_only = counts["examples"] == counts["documents"] > 0
        if "val" not in splits:
            widths = {".bin": dtype_of(tokenizer).itemsize} | ({".mask": 1} if answers_only else {})
            for suffix, width in widths.items():
                spans = choose(stage / "train.lengths", val_fraction, seed, not answers_only)
                move(spans, stage / f"train{suffix}", stage / f"val{suffix}", width)
        for mask in [] if answers_only else stage.glob("*.mask"):
            mask.unlink()
        template = TEMPLATE if answers_only else None
        notes = notes_on(reader, counts)
        write_meta(stage, tokenizer, counts["documents"] or 1, template, notes)


def dtype_of(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def encode_all(
    pieces: Iterable[Piece], tokenizer: Tokenizer, counts: Counter[str], show: Callable[[], None]
) -> Iterator[Encoded]:
    """Encode batches in order, with only a few in memory. Tokenizers let other threads run."""
    cores = count_cores()
    with ThreadPoolExecutor(cores) as pool:
        running: deque[Future[Encoded]] = deque()
        batch, size = [], 0
        for piece in pieces:
            batch.append(piece)
            size += len(piece[0])
            if size >= BLOCK:
                running.append(pool.submit(encode, tally(batch, counts), tokenizer))
                batch, size = [], 0
                show()
                if len(running) > 2 * cores:
                    yield running.popleft().result()
        if batch:
            running.append(pool.submit(encode, tally(batch, counts), tokenizer))
        yield from (future.result() for future in running)


def tally(batch: list[Piece], counts: Counter[str]) -> list[Piece]:
    """Count what the summary mentions, and what tells a blank source from a real one."""
    counts["markers"] += sum(text.count(EOT_TEXT) for text, _ in batch)
    counts["visible"] += any(text.strip() for text, _ in batch)
    return batch


def encode(batch: list[Piece], tokenizer: Tokenizer) -> Encoded:
    kinds = np.array([kind for _, kind in batch])
    if tokenizer.eot is None:
        if QUESTION in kinds:
            raise UserError(
                f"Answers need an end-of-text token, and {tokenizer} has none. Use gpt2 or byte."
            )
        batch = [(text + "\n\n" if kind == END else text, kind) for text, kind in batch]
    ids, lengths = tokenizer.encode_batch([text for text, _ in batch])
    ids = ids.astype(dtype_of(tokenizer))
    if tokenizer.eot is not None:
        closed = kinds >= ANSWER
        ids, lengths = np.insert(ids, lengths.cumsum()[closed], tokenizer.eot), lengths + closed
    return ids, lengths, kinds


def write_split(path: Path, batches: Iterable[Encoded], counts: Counter[str]) -> None:
    """Write the ids, and beside them the mask of answers and each document's length."""
    at = last_end = 0
    with (
        path.open("wb") as id_file,
        path.with_suffix(".mask").open("wb") as mask_file,
        path.with_suffix(".lengths").open("wb") as length_file,
    ):
        for ids, lengths, kinds in batches:
            id_file.write(ids.data)
            stops = lengths.cumsum()
            ends = np.concatenate([[last_end], at + stops[kinds >= LAST_ANSWER]])
            length_file.write(np.diff(ends).astype(np.int64).data)
            at, last_end = at + len(ids), ends[-1]
            counts["documents"] += len(ends) - 1
            counts["examples"] += int((kinds == LAST_ANSWER).sum())
            if np.isin(kinds, (QUESTION, ANSWER, LAST_ANSWER)).all():
                roles = np.where(kinds == QUESTION, IS_QUESTION, IS_ANSWER)
                mask = np.repeat(roles.astype(np.uint8), lengths)
                mask[stops[kinds == LAST_ANSWER] - 1] = IS_LAST
                mask_file.write(mask.data)


def write_meta(
    stage: Path, tokenizer: Tokenizer, documents: int, template: str | None, notes: list[str]
) -> None:
    dtype, checksum, sizes = dtype_of(tokenizer), 0, {}
    for path in sorted(stage.glob("*.bin")):
        sizes[path.stem] = path.stat().st_size // dtype.itemsize
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
    meta: dict[str, Any] = {
        "format": FORMAT,
        "dtype": dtype.name,
        "tokens": sizes,
        "documents": documents,
        "checksum": checksum,
        "template": template,
        "notes": notes,
        "tokenizer": tokenizer.to_dict(),
    }
    (stage / "meta.json").write_text(json.dumps(meta, indent=1) + "\n", encoding="utf-8")
    if tokenizer.kind == "char":  # nanoGPT's scripts find the characters here
        itos = dict(enumerate(tokenizer.table))
        table = {"vocab_size": len(itos), "itos": itos, "stoi": {c: i for i, c in itos.items()}}
        (stage / "meta.pkl").write_bytes(pickle.dumps(table))
