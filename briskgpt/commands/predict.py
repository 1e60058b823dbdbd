"""`briskgpt predict`: a table's rows, each with the model's answer beside it."""

from collections.abc import Iterator
from itertools import tee

from tqdm import tqdm

from briskgpt.commands.options import PredictOptions
from briskgpt.data.fields import PART, checked_format, fields_in
from briskgpt.data.records import FORMATS, Record, format_of, lower_case, records_of
from briskgpt.data.tables import DELIMITERS, table_path, write_table
from briskgpt.engine.inference.options import model_source, read_options
from briskgpt.engine.inference.predict import added_columns, fields_for, predictions, prompt_of
from briskgpt.engine.inference.text import Prompt, open_decoder
from briskgpt.errors import UserError, notice
from briskgpt.model.load import load
from briskgpt.sample import find


def question_for(o: PredictOptions, own: str) -> str:
    """--field takes the place of the one field in the model's `own` question, whose words stay."""
    if o.question or not o.field:
        return checked_format("question", o.question) or own
    field = checked_format("field", f"{{{o.field.split(',')[0]}}}")
    return PART.sub(lambda p: field if p[1] else p[0], own) if len(fields_in(own)) == 1 else field


def main(argv: list[str]) -> None:
    o = PredictOptions(**read_options(PredictOptions, argv))
    if not (o.dataset and o.out):
        raise UserError("Name the table and the file to write: --dataset=new.csv --out=done.csv.")
    path, out = find(o.dataset), table_path(o.out, o.overwrite)
    if format_of(path) not in FORMATS or not path.is_file():
        raise UserError(f"{path} is not a table. Name a file in one of {', '.join(FORMATS)}.")
    bundle = load(model_source(o.init_from, o.out_dir))
    question = question_for(o, bundle.task.get("question", ""))
    labels = bundle.task.get("labels", []) if o.labels else []

    def read() -> Iterator[tuple[Record, Prompt]]:
        with path.open("rb") as file:
            names = fields_for(question)
            for where, row in records_of(path, file, o.encoding, names, as_written=True):
                yield row, prompt_of(lower_case(row), where, question)

    columns, count = Record(), 0
    for row, _ in read():  # a bad row is refused now, and not after an hour
        columns |= row
        count += 1
    if not count:
        raise UserError(f"{path} has no rows. Name a table that has.")
    added = added_columns(columns, labels)
    decoder = open_decoder(bundle, o.device, o.dtype, exact=True)
    rows, asked = tee(read())
    found = predictions(bundle, decoder, (prompt for _, prompt in asked), labels, o.max_new_tokens)
    done = (row | answer for (row, _), answer in zip(rows, found, strict=True))
    shown = tqdm(done, total=count, unit=" rows", leave=False, disable=None)
    write_table(out, [*columns, *added], shown, columns if format_of(path) in DELIMITERS else ())
    notice(f"wrote {o.out}: {count:,} rows, with {' and '.join(added)}")
