"""Where prepared data and tuning results are kept. All of it is safe to delete."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("BRISKGPT_CACHE") or "~/.cache/briskgpt").expanduser() / name
