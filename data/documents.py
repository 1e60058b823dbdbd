"""Users' files as one stream of short pieces of text, so that memory stays flat."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from briskgpt.errors import UserError
from data.chat import CHATS, PAIRS, TEMPLATE, as_text, format_prompt, turns_of
from data.files import Skipped, find_files, is_binary
from data.records import FORMATS, Record, format_of, open_text, records_of

# What a piece is. End-of-text follows the last three, and the last two finish a document.
TEXT, QUESTION, ANSWER, LAST_ANSWER, END = range(5)
Piece = tuple[str, int]

TEXT_FIELDS = ("text", "content", "body")
BLOCK = 1 << 18  # characters read at a time
LONGEST_WORD = 1 << 22  # text with no safe cut for this long is cut anyway
# The last place where GPT-2's tokenizer starts a new word whatever follows, so that a cut there
# changes no token. Before a space is tried first, because it is safe for other tokenizers too.
SAFE_CUTS = (
    re.compile(r".*\S(?= )", re.S),
    re.compile(r".*(?:\S(?=[\t\n])|[^\W_](?=[!-/:-@\[-`{-~、。，])|[0-9](?=[A-Za-z]))", re.S),
)


def cut_safely(blocks: Iterable[str]) -> Iterator[str]:
    """The same text, cut again at places where each piece can be tokenized alone."""
    held = ""
    for block in blocks:
        if held and (found := SAFE_CUTS[0].match(block) or SAFE_CUTS[1].match(block)):
            yield held + block[: found.end()]
            held = block[found.end() :]
        elif len(held) >= LONGEST_WORD:
            yield held
            held = block
        else:
            held += block
    yield held


@dataclass
class Reader:
    """Reads documents from files, and keeps account of what it leaves out."""

    encoding: str = "utf-8"
    field: str = ""  # of the text; or of a question and its answer, with a comma between
    separator: str = ""  # between the documents of a text file

    def __post_init__(self) -> None:
        self.field = ",".join(name.strip() for name in self.field.lower().split(","))
        self.skipped: Skipped = defaultdict(list)
        self.empty: Counter[Path] = Counter()  # records with no text, by file
        self.starts: dict[Path, int] = {}  # the bytes before each file, for the progress bar
        self.total = 0
        self.current: tuple[Path, IO[bytes]] | None = None

    def find(self, sources: Iterable[str]) -> list[Path]:
        """The files to read. One that the user names is never skipped: it is read or refused."""
        files: dict[Path, Path] = {}  # sources may overlap
        for source in sources:
            found = find_files(source, self.skipped)
            named = len(found) == 1 and found[0].name == Path(source).name
            kept = [path for path in found if named or self.wanted(path)]
            if not kept:
                why = "; ".join(f"{names[0]}: {why}" for why, names in self.skipped.items())
                raise UserError(f"{source} has no text to read ({why or 'no files'}). Add some.")
            files |= {path.absolute(): path for path in kept}
        for path in files.values():
            self.starts[path], self.total = self.total, self.total + path.stat().st_size
        return list(files.values())

    def wanted(self, path: Path) -> bool:
        if is_binary(path) and not re.search("16|32", self.encoding):
            self.skipped["not text"].append(path.name)
            return False
        if format_of(path) in (".json", ".csv", ".tsv"):  # among code, these are seldom prose
            try:
                _, first = next(self.records(path), ("", {}))
            except UserError as error:
                if isinstance(error.__context__, UnicodeError) or path.stat().st_size > 1 << 20:
                    raise  # that is damaged data, not a program's settings
                first = {}
            if self.fields().isdisjoint(first):
                self.skipped["not records with a text field; see --field"].append(path.name)
                return False
        return True

    def fields(self) -> set[str]:
        known = [*TEXT_FIELDS, *CHATS, *(answer for _, answer in PAIRS)]
        return set(self.field.split(",") if self.field else known)

    def progress(self) -> float:
        """The share of the files' bytes that has been read."""
        if self.current is None or self.current[1].closed:
            return 1.0
        path, raw = self.current
        return (self.starts[path] + raw.tell()) / self.total

    def blocks(self, path: Path) -> Iterator[str]:
        with path.open("rb") as raw, open_text(path, raw, self.encoding) as text:
            self.current = path, raw
            first = text.read(BLOCK)
            # Read as UTF-8, UTF-16 with no mark has a zero after each letter, and raises no error.
            if first.count("\0") > len(first) / 4 or path.suffix.lower() == ".pdf":
                raise UserError(
                    f"{path} is not {self.encoding} text. Save it as plain text in UTF-8, or name "
                    "its encoding: --encoding=utf-16-le, for example."
                )
            yield first
            yield from iter(lambda: text.read(BLOCK), "")

    def records(self, path: Path) -> Iterator[tuple[str, Record]]:
        with path.open("rb") as raw:
            self.current = path, raw
            yield from records_of(path, raw, self.encoding, self.fields())

    def documents(self, paths: Iterable[Path]) -> Iterator[Piece]:
        for path in paths:
            self.empty.pop(path, 0)  # a character tokenizer reads everything twice
            if format_of(path) in FORMATS:
                each = (self.record_pieces(record, where) for where, record in self.records(path))
            elif self.separator:
                each = (text_pieces(text) for text in split_at(self.separator, self.blocks(path)))
            else:
                each = (document(blocks) for blocks in [self.blocks(path)])
            for pieces in each:
                piece = None
                for piece in pieces:
                    yield piece
                if piece is None:
                    self.empty[path] += 1

    def record_pieces(self, record: Record, where: str) -> Iterable[Piece]:
        if (turns := turns_of(record, self.field, where)) is not None:
            pieces = []
            for i, (question, answer) in enumerate(turns, 1):
                pieces.append((format_prompt(TEMPLATE, question), QUESTION))
                pieces.append((answer, LAST_ANSWER if i == len(turns) else ANSWER))
            return pieces
        for name in [self.field] if self.field else TEXT_FIELDS:
            if name in record:
                return text_pieces(as_text(record[name], where))
        raise UserError(
            f"{where} has no field {self.field or 'text'!r}; it has {list(record)!r:.200}. Fix it, "
            "or pass --field=NAME, or --field=QUESTION,ANSWER for questions and answers."
        )

    def head_and_tail(self, path: Path, val_fraction: float) -> dict[str, Iterator[Piece]]:
        """nanoGPT's split of one text: validation is its last characters, tokenized apart."""
        n_train = int(sum(map(len, self.blocks(path))) * (1 - val_fraction))

        def part(start: int, stop: float) -> Iterator[str]:
            at = 0
            for block in self.blocks(path):
                yield block[max(start - at, 0) : int(min(stop - at, BLOCK))]
                if (at := at + len(block)) >= stop:
                    break

        spans = {"train": part(0, n_train), "val": part(n_train, float("inf"))}
        return {name: ((t, TEXT) for t in cut_safely(part)) for name, part in spans.items()}


def document(blocks: Iterable[str]) -> Iterator[Piece]:
    """The pieces of one document: none at all if it is short and blank."""
    pieces = cut_safely(blocks)
    last, whole = next(pieces), True
    for piece in pieces:
        yield last, TEXT
        last, whole = piece, False
    if last.strip() or not whole:
        yield last, END


def text_pieces(text: str) -> Iterable[Piece]:
    if len(text) <= BLOCK:
        return [(text, END)] if text.strip() else []
    return document(text[i : i + BLOCK] for i in range(0, len(text), BLOCK))


def split_at(separator: str, blocks: Iterable[str]) -> Iterator[str]:
    held = ""
    for block in blocks:
        *texts, held = (held + block).split(separator)
        yield from (text.strip() for text in texts)
    if held.strip():
        yield held.strip()


def read_records(source: str, encoding: str = "utf-8") -> Iterator[Record]:
    """The records of JSONL, JSON, CSV or parquet files, here or at `hf:OWNER/NAME/FILE`."""
    for path in find_files(source, defaultdict(list)):
        with path.open("rb") as raw:
            yield from (record for _, record in records_of(path, raw, encoding))
