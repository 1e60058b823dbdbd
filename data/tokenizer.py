"""Text to token ids and back: GPT-2's byte pairs, characters, bytes, or a tokenizer.json."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from briskgpt.errors import UserError
from data.vocabulary import (
    EOT_TEXT,
    GPT2_SOURCES,
    LETTERS,
    Spec,
    is_gpt2,
    make_spec,
    read_json,
    read_spec,
    spelled_bytes,
    tokens_of,
    write_spec,
)

BYTE_TOKENS = [*LETTERS[:255], EOT_TEXT]  # UTF-8 never uses byte 255, so that id is end-of-text


@dataclass(frozen=True, eq=False, repr=False)
class Tokenizer:
    """Costs nothing to make: its files are read and its tables are built on first use."""

    kind: str  # gpt2, char, byte or hf
    vocab_size: int
    eot: int | None  # the id of end-of-text
    table: str = ""  # char: the characters, in the order of their ids; hf: its tokenizer.json
    source: str = "gpt2"  # gpt2: a folder or hub repository that has its files

    def encode(self, text: str, special: bool = False) -> list[int]:
        """With `special`, the text <|endoftext|> is the end-of-text token, as prompts want."""
        if not special or self.eot is None:
            return self._encode(text).tolist()
        parts = [self._encode(part, special).tolist() for part in text.split(EOT_TEXT)]
        return [i for part in parts for i in [self.eot, *part]][1:]

    def encode_batch(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the texts, end to end, and how many each text gave."""
        if self.kind == "gpt2" and not any(EOT_TEXT in text for text in texts):
            # One call, not one a text: after each call a thread must queue for Python's lock.
            ids = self._encode(EOT_TEXT.join(texts) + EOT_TEXT, special=True)
            is_end = ids == self.eot
            if is_end.sum() == len(texts):
                return ids[~is_end], np.diff(np.flatnonzero(is_end), prepend=-1) - 1
        each = [self._encode(text) for text in texts]
        return np.concatenate(each), np.array([len(ids) for ids in each])

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """One character may span tokens, so these bytes alone need not be valid UTF-8."""
        return self._bytes[token]

    def to_dict(self) -> dict[str, Any]:
        table = {"table": self.table} if self.table else {}
        return {"kind": self.kind, "vocab_size": self.vocab_size, "eot": self.eot} | table

    def save(self, folder: Path | str) -> None:
        """Write the files that transformers' AutoTokenizer opens."""
        write_spec(Path(folder), self.spec, self.eot, gpt2=self.kind == "gpt2")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tokenizer) or self.kind != other.kind:
            return False
        # Each version of transformers spells the same tokenizer.json in its own way.
        return self.table == other.table or tokens_of(self.spec) == tokens_of(other.spec)

    def __hash__(self) -> int:
        return hash((self.kind, self.vocab_size))

    def __repr__(self) -> str:
        return f"the {self.kind} tokenizer of {self.vocab_size:,} tokens"

    @cached_property
    def spec(self) -> Spec:
        """This tokenizer as the contents of a tokenizer.json."""
        if self.kind == "char":
            return make_spec(list(self.table), [], [], byte_level=False)
        if self.kind == "byte":
            return make_spec(BYTE_TOKENS, [], [EOT_TEXT], byte_level=True)
        if self.kind == "hf":
            return json.loads(self.table)
        spec = read_spec(self.source if Path(self.source).is_dir() else "gpt2")
        if spec is None:
            raise UserError(f"{self.source} has no tokenizer files. Add GPT-2's, or rename it.")
        return spec

    @cached_property
    def _bytes(self) -> list[bytes]:
        tokens = tokens_of(self.spec)
        if self.kind == "char":
            return [token.encode() for token in tokens]
        if "ByteLevel" in json.dumps(self.spec.get("decoder")):
            added = {token["id"] for token in self.spec.get("added_tokens", [])}
            return [t.encode() if i in added else spelled_bytes(t) for i, t in enumerate(tokens)]
        # SentencePiece spells a space as "▁" and a lone byte as <0x0A>.
        return [
            bytes.fromhex(t[3:5]) if re.fullmatch("<0x..>", t) else t.replace("▁", " ").encode()
            for t in tokens
        ]

    @cached_property
    def _engine(self) -> Any:
        if self.kind == "char":  # from code point to id, with -1 for the rest
            ids = np.full(0x110000, -1, dtype=np.int32)
            ids[[ord(char) for char in self.table]] = range(self.vocab_size)
            return ids
        if self.kind == "gpt2":
            import tiktoken
            from tiktoken_ext.openai_public import r50k_pat_str

            ranks = {token: i for i, token in enumerate(self._bytes[:-1])}
            special = {EOT_TEXT: len(ranks)}
            return tiktoken.Encoding(
                "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special
            )
        try:
            import tokenizers
        except ImportError:
            raise UserError(f"Using {self} needs a package: pip install tokenizers") from None
        whole_text = json.dumps(self.spec | {"truncation": None, "padding": None})
        plain, with_special = (tokenizers.Tokenizer.from_str(whole_text) for _ in range(2))
        plain.encode_special_tokens = True  # as ordinary text
        return plain, with_special

    def _encode(self, text: str, special: bool = False) -> np.ndarray:
        text = mend(text)
        if self.kind == "byte":
            return np.frombuffer(text.encode(), dtype=np.uint8)
        if self.kind == "char":
            ids = self._engine[np.frombuffer(text.encode("utf-32-le"), dtype="<u4")]
            if (ids < 0).any():
                char = text[ids.argmin()]
                raise UserError(
                    f"The character {char!r} (U+{ord(char):04X}) is not among the "
                    f"{self.vocab_size} that this model knows. Remove it from the text."
                )
            return ids
        if self.kind == "hf":  # its batch call is the one that lets other threads run
            (result,) = self._engine[special].encode_batch_fast([text], add_special_tokens=False)
            return np.array(result.ids, dtype=np.uint32)
        # A million blanks in a row overflow tiktoken's stack, so such a run is cut up.
        starts = range(0, len(text) - 900_000, 50_000)
        cuts = [0, *(i + 450_000 for i in starts if text[i : i + 900_000].isspace()), len(text)]
        options = {"allowed_special": {EOT_TEXT} if special else set(), "disallowed_special": ()}
        parts = [self._engine.encode_to_numpy(text[a:b], **options) for a, b in pairwise(cuts)]
        return np.concatenate(parts)


def mend(text: str) -> str:
    """JSON can hold half of a surrogate pair. It becomes U+FFFD, as it does in tiktoken."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def char_tokenizer(chars: str) -> Tokenizer:
    """Character `chars[i]` is token `i`."""
    return Tokenizer("char", len(chars), None, chars)


def load_tokenizer(name: str) -> Tokenizer:
    """`gpt2`, `byte`, a Hugging Face folder or a hub id."""
    tokenizer = Tokenizer("byte", 256, 255) if name == "byte" else find_tokenizer(name)
    if tokenizer is None:
        raise UserError(
            f"{name} has no tokenizer.json, nor vocab.json and merges.txt. "
            "Name a folder or hub id that has, or gpt2 or byte."
        )
    return tokenizer


def find_tokenizer(source: str) -> Tokenizer | None:
    """The tokenizer of a model's folder or hub repository, or None if it has none."""
    source = str(source)
    if source in GPT2_SOURCES and not Path(source).is_dir():
        return Tokenizer("gpt2", 50257, 50256)
    try:
        if (spec := read_spec(source)) is None:
            return None
        if is_gpt2(spec):
            return Tokenizer("gpt2", 50257, 50256, source=source)
        tokens = tokens_of(spec)
        if tokens == BYTE_TOKENS:
            return load_tokenizer("byte")
        if not spec.get("pre_tokenizer") and all(len(token) == 1 for token in tokens):
            return char_tokenizer("".join(tokens))
        eos = (read_json(source, "tokenizer_config.json") or {}).get("eos_token") or EOT_TEXT
        eos = eos["content"] if isinstance(eos, dict) else eos
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The tokenizer files of {source} are damaged ({error!r}). Copy them again."
        ) from None
    eot = tokens.index(eos) if eos in tokens else None
    return Tokenizer("hf", len(tokens), eot, json.dumps(spec, ensure_ascii=False))


def tokenizer_from_dict(saved: dict[str, Any]) -> Tokenizer:
    """The inverse of `Tokenizer.to_dict`."""
    match saved:
        case {"kind": "gpt2"}:
            return Tokenizer("gpt2", 50257, 50256)
        case {"kind": "byte"}:
            return load_tokenizer("byte")
        case {"kind": "char", "table": str(chars)}:
            return char_tokenizer(chars)
        case {"kind": "hf", "vocab_size": int(size), "eot": int() | None, "table": str(table)}:
            return Tokenizer("hf", size, saved["eot"], table)
    raise UserError(f"The saved tokenizer {saved!r:.60} is of no known kind. Upgrade briskgpt.")
