"""Turn files, folders or a named data set into token files."""

import argparse
from pathlib import Path
from typing import NoReturn

from briskgpt.errors import UserError, notice
from data.documents import Reader
from data.named import LARGE, SMALL, TOKENIZERS, prepare_named
from data.prepare import OUTPUTS, locked, prepare_files
from data.summary import summary
from data.tokenizer import load_tokenizer
from data.tokens import read_meta

EXAMPLES = f"""named sets: {", ".join(SMALL + LARGE)}

examples:
  briskgpt prepare shakespeare_char
  briskgpt prepare notes/ 'code/**/*.py' --out=data/mine
  briskgpt prepare faq.csv --field=title,reply --out=data/faq
  briskgpt prepare 'hf:OWNER/NAME/data/train-*.parquet' --out=data/name"""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See briskgpt prepare --help.")


def parse(argv: list[str]) -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = Parser("briskgpt prepare", None, __doc__, EXAMPLES, formatter_class=layout)
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a file, folder, glob, hf:OWNER/NAME or name")
    add("--out", type=Path, help="the folder to write (for a named set: data/NAME)")
    add("--tokenizer", help="gpt2 (the default), char, byte, or a model's folder or hub id")
    add("--val_fraction", "--val-fraction", type=float, help="the share for validation (0.1)")
    add("--encoding", default="utf-8", help="of the files (utf-8)")
    add("--field", default="", help="the field of a record's text, or QUESTION,ANSWER")
    add("--separator", default="", help="the text between the documents of a text file")
    add("--seed", type=int, default=1337, help="picks the documents for validation (1337)")
    add(
        "--overwrite",
        nargs="?",
        const="true",
        type=str.lower,
        choices=["true", "false"],
        help="replace token files that briskgpt did not write",
    )
    return parser.parse_intermixed_args(argv)


def main(argv: list[str]) -> None:
    args = parse(argv)
    first = args.sources[0]
    is_named = len(args.sources) == 1 and first in SMALL + LARGE
    if args.out is None and not is_named:
        raise UserError("Say where the token files go, as in --out=data/mine.")
    out = (args.out or Path("data", first)).expanduser()
    if out.is_file():
        raise UserError(f"--out={out} is a file. Name a folder.")
    there = [name for name in OUTPUTS if (out / name).exists()]
    if there and args.overwrite != "true" and "checksum" not in read_meta(out):
        raise UserError(
            f"{out / there[0]} was not written by briskgpt. Choose another --out, or pass "
            "--overwrite=True to replace it."
        )
    choice = args.tokenizer or (TOKENIZERS.get(first, "gpt2") if is_named else "gpt2")
    if Path(choice).name == "tokenizer.json":
        choice = str(Path(choice).parent)
    tokenizer = None if choice == "char" else load_tokenizer(choice)
    if is_named:
        if Path(first).exists() and Path(first).resolve() != out.resolve():
            notice(f"{first} is the named set; for the files here, write ./{first}")
        with locked(out):
            prepare_named(first, out, tokenizer, args.val_fraction, args.seed)
    else:
        reader = Reader(args.encoding, args.field, args.separator)
        files = reader.find(args.sources)
        val_fraction = 0.1 if args.val_fraction is None else args.val_fraction
        with locked(out):
            prepare_files(out, files, reader, tokenizer, val_fraction, args.seed)
    print(summary(out))
