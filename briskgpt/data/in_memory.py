"""Data that Python holds: a list of texts or records, a DataFrame, or a datasets.Dataset."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from briskgpt.cache import cache_folder
from briskgpt.data.meta import name_for
from briskgpt.data.sources import make_private
from briskgpt.errors import UserError
from briskgpt.paths import write_atomic


def lines_of(table: Any) -> Iterator[str]:
    """Each row as JSON, so that it is read just as a file's would be."""

    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):  # NumPy's arrays and numbers
            return value.tolist()
        return None if str(value) in ("<NA>", "NaT") else str(value)  # pandas' blanks

    if hasattr(table, "iterrows"):
        table = table.to_dict("records")
    if isinstance(table, Mapping | str | bytes) or not isinstance(table, Iterable):
        raise UserError(
            f"The data is a {type(table).__name__}. Give a path, a list of texts or records, a "
            "DataFrame, or one split of a datasets.Dataset."
        )
    encode = json.JSONEncoder(default=plain, skipkeys=True).encode
    return (encode(row) + "\n" for row in table)


def as_source(data: Any) -> Any:
    """What --dataset would take. Rows go to the cache, where later commands can find them."""
    if isinstance(data, str | os.PathLike | None):
        return data
    content = "".join(lines_of(data)).encode()
    folder = cache_folder("data") / name_for(content)
    make_private(folder)
    folder.mkdir(exist_ok=True)
    write_atomic(folder / "rows.jsonl", content)
    return folder / "rows.jsonl"
