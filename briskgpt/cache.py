"""Where prepared data and tuning results are kept. All of it is safe to delete."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from briskgpt import __version__
from briskgpt.paths import user_path


def cache_folder(name: str) -> Path:
    return user_path(os.environ.get("BRISKGPT_CACHE") or "~/.cache/briskgpt") / name


def cache_entry(name: str, *about: object) -> Path:
    """Where that folder keeps what this release has found out about all this."""
    digest = hashlib.sha256(repr((__version__, about)).encode()).hexdigest()
    return cache_folder(name) / digest[:16]


def mark_of(*about: object) -> Path:
    """It exists once the kernels for all this have been built, and so load quickly."""
    return cache_entry("built", *about)


def set_mark(mark: Path) -> None:
    with suppress(OSError):
        mark.mkdir(parents=True)
