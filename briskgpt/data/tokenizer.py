"""Text to token ids and back.

GPT-2's byte pairs go through tiktoken, and characters and bytes through a table. Any other
tokenizer is built and run by transformers, which takes seconds to import, so it is imported late.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from briskgpt.data import vocabulary
from briskgpt.data.vocabulary import EOT_TEXT, Spec, make_spec, pretrained, read_spec, tokens_of
from briskgpt.errors import UserError
from briskgpt.hub import SHORT_NAMES, folder_of
from briskgpt.stored import check, parse_json
from briskgpt.terminal import brief


@dataclass(frozen=True, eq=False, repr=False)
class Tokenizer:
    """Costs nothing to make: its files are read and its tables are built on first use."""

    kind: str  # gpt2, char, byte or hf
    vocab_size: int
    eot: int | None  # the id of end-of-text
    table: str = ""  # char: the characters, in the order of their ids; hf: its tokenizer.json
    source: str = "gpt2"  # gpt2: a folder or hub repository that has its files
    config: dict[str, Any] = field(default_factory=dict)  # its tokenizer_config.json

    def encode(self, text: str, bos: bool = True) -> list[int]:
        """As in transformers, a special token's spelling is that token, and BOS comes first."""
        ids = self._encode(text, eot=True).tolist()
        return [self.bos, *ids] if bos and self.add_bos and self.bos is not None else ids

    def encode_prompt(self, text: str) -> list[int]:
        """The same, for a text in which the user may have spelled BOS already."""
        return self.encode(text, bos=not text.startswith(self.special_tokens.get("bos_token", "")))

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        """The ids of texts to train on. They get no BOS, and <|endoftext|> is only text."""
        if self.kind != "gpt2" or any(EOT_TEXT in text for text in texts):
            return [self._encode(text) for text in texts]
        # One call, not one a text: after each call a thread must queue for Python's lock.
        ids = self._encode(EOT_TEXT.join(texts), eot=True)
        ends = [-1, *np.flatnonzero(ids == self.eot).tolist(), len(ids)]
        return [ids[before + 1 : end] for before, end in pairwise(ends)]

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids that `encode_batch` gives, and the last character of each."""
        text = mend(text)
        if self.kind == "hf":
            result = hf_encode(self._engine.encode_batch, text)
            ends = np.array([end for _, end in result.offsets], dtype=np.int64)
            return np.array(result.ids, dtype=np.uint32), np.maximum(ends - 1, 0)
        ids = self._encode(text)
        utf8 = np.frombuffer(text.encode(), dtype=np.uint8)
        character_of_byte = np.cumsum(utf8 >> 6 != 0b10) - 1  # 10xxxxxx continues a character
        return ids, character_of_byte[np.cumsum(self._byte_counts[ids]) - 1]

    def decode(self, ids: Iterable[int]) -> str:
        if self.kind == "hf":
            return self.pretrained.decode([int(i) for i in ids])
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text. A character may span tokens, so it need not be UTF-8."""
        return self._bytes[token]

    def to_dict(self) -> dict[str, Any]:
        optional = {"table": self.table, "config": self.config}
        saved = {"kind": self.kind, "vocab_size": self.vocab_size, "eot": self.eot}
        return saved | {name: value for name, value in optional.items() if value}

    def save(self, folder: Path | str, chat_template: str | None = None) -> None:
        """Write the files that AutoTokenizer opens. `chat_template` is Jinja to replace its own."""
        spec = self.spec
        # transformers goes by the post-processor.
        if self.add_bos != bool(vocabulary.leading_token(spec)):
            bos = {"bos_token": self.special_tokens.get("bos_token"), "add_bos_token": self.add_bos}
            spec = json.loads(pretrained(spec, **bos).backend_tokenizer.to_str())
        opener = "GPT2Tokenizer" if self.kind == "gpt2" else "PreTrainedTokenizerFast"
        config = {
            "clean_up_tokenization_spaces": False,
            "eos_token": self.special_tokens.get("eos_token"),
            **self.config,
            "tokenizer_class": opener,
            # Without this, transformers 4 also hands the model token_type_ids.
            "model_input_names": ["input_ids", "attention_mask"],
        } | ({"chat_template": chat_template} if chat_template else {})
        files = {"tokenizer.json": json.dumps(spec)}
        if isinstance(config.get("chat_template"), str):
            files["chat_template.jinja"] = config.pop("chat_template")
        files["tokenizer_config.json"] = json.dumps(config, indent=2)
        if self.kind == "gpt2":  # some tools read only these two
            files["vocab.json"] = json.dumps(spec["model"]["vocab"])
            files["merges.txt"] = "\n".join(["#version: 0.2", *vocabulary.merges_of(spec), ""])
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8", newline="\n")

    @property
    def chat_template(self) -> str | None:
        """The model's own, in Jinja."""
        template = self.config.get("chat_template")
        if isinstance(template, list):
            return {entry.get("name"): entry.get("template") for entry in template}.get("default")
        return template

    @property
    def add_bos(self) -> bool:
        """Whether a text begins with the BOS token."""
        return bool(self.config.get("add_bos_token"))

    @property
    def bos(self) -> int | None:
        return self.added_tokens.get(self.special_tokens.get("bos_token", ""))

    @property
    def pad(self) -> int | None:
        return self.added_tokens.get(self.special_tokens.get("pad_token", ""))

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The spellings of bos_token, eos_token, pad_token and the like."""
        named = {}
        if self.kind == "gpt2":
            named = dict.fromkeys(["bos_token", "eos_token", "unk_token"], EOT_TEXT)
        elif self.eot is not None:
            named = {"eos_token": tokens_of(self.spec)[self.eot]}
        own = {k: v for k, v in self.config.items() if k.endswith("_token") and isinstance(v, str)}
        return named | own

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The ids of the tokens that are matched whole, before the rest is split into words."""
        if self.kind == "hf":
            return {token["content"]: token["id"] for token in self.spec.get("added_tokens", [])}
        return {} if self.eot is None else {EOT_TEXT: self.eot}

    @cached_property
    def turns(self) -> dict[str, Any]:
        """What template.py has found out about each chat template, with this tokenizer."""
        return {}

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
            return make_spec(vocabulary.BYTE_TOKENS, [], [EOT_TEXT], byte_level=True)
        if self.kind == "hf":
            saved = parse_json(self.table, "the saved tokenizer")
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                size = len(tokens_of(saved))
                if size <= self.vocab_size and (self.eot or 0) in range(size):
                    return saved
            raise UserError("The saved tokenizer is damaged. Restore the file that holds it.")
        folder = folder_of(self.source if Path(self.source).is_dir() else "gpt2", "merges.txt")
        if (spec := read_spec(folder)) is None:
            raise UserError(f"{folder} has no tokenizer files. Add GPT-2's, or rename it.")
        return spec

    @cached_property
    def pretrained(self) -> Any:
        """This tokenizer in transformers."""
        tidies = bool(self.config.get("clean_up_tokenization_spaces"))
        return pretrained(self.spec, clean_up_tokenization_spaces=tidies)

    @cached_property
    def _bytes(self) -> list[bytes]:
        if self.kind == "char":
            return [char.encode() for char in mend(self.table)]
        byte_level = "ByteLevel" in json.dumps(self.spec.get("decoder"))

        def bytes_of(i: int, token: str) -> bytes:
            if token in self.added_tokens:
                return token.encode()
            if byte_level:
                return token.translate(vocabulary.BYTE_OF_LETTER).encode("latin-1", "replace")
            if re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):  # SentencePiece's lone byte
                return bytes.fromhex(token[3:5])
            # A text's first token may lose its space, so take what a second one adds.
            decode = self._engine.decode
            return decode([i, i])[len(decode([i])) :].encode()

        return [bytes_of(i, token) for i, token in enumerate(tokens_of(self.spec))]

    @cached_property
    def _byte_counts(self) -> np.ndarray:
        return np.array([len(token) for token in self._bytes])

    @cached_property
    def _engine(self) -> Any:
        if self.kind == "char":  # from code point to id, with -1 for the rest
            ids = np.full(0x110000, -1, dtype=np.int32)
            ids[[ord(char) for char in self.table]] = range(len(self.table))
            return ids
        if self.kind == "gpt2":
            from tiktoken import Encoding
            from tiktoken_ext.openai_public import r50k_pat_str as words

            ranks = {token: i for i, token in enumerate(self._bytes[:-1])}
            special = self.added_tokens
            return Encoding("gpt2", pat_str=words, mergeable_ranks=ranks, special_tokens=special)
        # For data: what is marked as special here is read as ordinary text.
        added = self.spec.get("added_tokens", [])
        added = [token | {"special": token["content"] == EOT_TEXT} for token in added]
        quoting = pretrained(self.spec | {"added_tokens": added}, split_special_tokens=True)
        return quoting.backend_tokenizer

    def _encode(self, text: str, eot: bool = False) -> np.ndarray:
        """With `eot`, <|endoftext|> is that token and not ordinary text."""
        text = mend(text)
        if self.kind == "hf":
            engine = self.pretrained.backend_tokenizer if eot else self._engine
            return np.array(hf_encode(engine.encode_batch_fast, text).ids, dtype=np.uint32)
        if self.kind == "byte":
            utf8 = text.encode().replace(EOT_TEXT.encode(), b"\xff") if eot else text.encode()
            return np.frombuffer(utf8, dtype=np.uint8)
        if self.kind == "char":
            ids = self._engine[np.frombuffer(text.encode("utf-32-le"), dtype="<u4")]
            if (ids < 0).any():
                char = text[ids.argmin()]
                raise UserError(
                    f"The character {char!r} (U+{ord(char):04X}) is not among the "
                    f"{self.vocab_size} that this model knows. Remove it from the text."
                )
            return ids
        options = {"allowed_special": {EOT_TEXT} if eot else set(), "disallowed_special": ()}
        # A million blanks in a row overflow tiktoken's stack, so such a run is cut up.
        if not (starts := range(0, len(text) - 900_000, 50_000)):
            return self._engine.encode_to_numpy(text, **options)
        cuts = [0, *(i + 450_000 for i in starts if text[i : i + 900_000].isspace()), len(text)]
        parts = [self._engine.encode_to_numpy(text[a:b], **options) for a, b in pairwise(cuts)]
        return np.concatenate(parts)


def hf_encode(batch_call: Any, text: str) -> Any:
    """The batch calls are the ones that let other threads run."""
    try:
        return batch_call([text], add_special_tokens=False)[0]
    except Exception as error:
        raise UserError(
            f"The text has a word that this model's tokenizer lacks ({error}). Remove it."
        ) from None


def mend(text: str) -> str:
    """JSON can hold half of a surrogate pair. It becomes U+FFFD, as it does in tiktoken."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def char_tokenizer(chars: str) -> Tokenizer:
    """Character `chars[i]` is token `i`."""
    return Tokenizer("char", len(chars), None, chars)


def tokenizer_from_dict(saved: dict[str, Any]) -> Tokenizer:
    """The inverse of `Tokenizer.to_dict`."""
    match saved:
        case {"kind": "gpt2"}:
            tokenizer = Tokenizer("gpt2", 50257, 50256)
        case {"kind": "byte"}:
            tokenizer = load_tokenizer("byte")
        case {"kind": "char", "table": str(chars)}:
            tokenizer = char_tokenizer(chars)
        case {"kind": "hf", "vocab_size": int(size), "eot": int() | None, "table": str(table)} if (
            0 < size < 2**24
        ):
            tokenizer = Tokenizer("hf", size, saved["eot"], table)
        case _:
            raise UserError("The saved tokenizer is of no known kind. Upgrade briskgpt.")
    check(saved.get("config", {}), vocabulary.Config, "the saved tokenizer")
    return replace(tokenizer, config=saved.get("config", {}))


def load_tokenizer(name: str) -> Tokenizer:
    """`gpt2`, `byte`, a Hugging Face folder or a hub id."""
    tokenizer = Tokenizer("byte", 256, 255) if name == "byte" else find_tokenizer(name)
    if tokenizer is None:
        raise UserError(
            f"{name} has no tokenizer.json, nor vocab.json and merges.txt. "
            "Name a folder or hub id that has, or gpt2 or byte. A tokenizer.model becomes a "
            "tokenizer.json when transformers opens and saves it."
        )
    return tokenizer


def find_tokenizer(source: str) -> Tokenizer | None:
    """The tokenizer of a model's folder or hub repository, or None if it has none."""
    if source in {*SHORT_NAMES, *SHORT_NAMES.values()} and not Path(source).is_dir():
        return Tokenizer("gpt2", 50257, 50256)
    folder = folder_of(str(source), "tokenizer.json", "vocab.json")
    try:
        if (spec := read_spec(folder)) is None:
            return None
        spec, config = vocabulary.configured(spec, folder)
        kind, tokens = vocabulary.kind_of(spec), tokens_of(spec)
    except UserError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything in transformers
        why = brief(repr(error))
        raise UserError(
            f"The tokenizer of {source} does not open ({why}). Copy it again."
        ) from None
    eos = (config.get("eos_token") if kind == "hf" else None) or EOT_TEXT
    table = json.dumps(spec, ensure_ascii=False) if kind == "hf" else ""
    table = "".join(tokens) if kind == "char" else table
    eot = tokens.index(eos) if eos in tokens else None
    return Tokenizer(kind, len(tokens), eot, table, str(folder), config)
