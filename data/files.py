"""From what a user names (a file, a folder, a glob, a hub data set) to files on this disk."""

import fnmatch
import glob
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from briskgpt.errors import UserError, notice
from data.records import FORMATS, format_of

Skipped = defaultdict[str, list[str]]  # from a reason to the files that it applies to

TEXT = (".txt", ".md", ".rst", *FORMATS)  # never taken for binary: bad bytes in these are refused
BINARY = (".bin", ".pdf", ".pkl", ".mask")  # these need not have a zero byte near the start


def find_files(source: str, skipped: Skipped) -> list[Path]:
    """The files of one source, in a fixed order."""
    if not source:
        raise UserError("The data set's name is empty. Name a file, a folder or a data set.")
    if source.startswith("hf:"):
        return hub_files(source)
    path = Path(os.path.expanduser(source))
    if path.is_file():
        return [path]
    matches = [path] if path.is_dir() else map(Path, sorted(glob.glob(str(path), recursive=True)))
    files = [f for match in matches for f in (walk(match, skipped) if match.is_dir() else [match])]
    files = [file for file in files if file.is_file()]  # not a pipe: files are read more than once
    if not (files or path.is_dir()):
        raise UserError(
            f"No file or folder matches {source!r}, and it is not a data set under data/. Check "
            "the spelling; a data set on the hub is written hf:OWNER/NAME."
        )
    return files


def walk(folder: Path, skipped: Skipped) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in ("__pycache__", "node_modules"):
            skipped["hidden or generated"].append(path.name)
        elif (path / "train.bin").exists() or (path / "ckpt.pt").exists():
            skipped["token files or a run"].append(path.name)
        elif path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():  # a link may lead in a circle
            yield from walk(path, skipped)
        else:
            skipped["a link or a special file"].append(path.name)


def is_binary(path: Path) -> bool:
    """Git's rule: text has no zero byte near its start."""
    if format_of(path) in TEXT or format_of(path) in BINARY:
        return format_of(path) in BINARY
    if path.suffix.lower() == ".gz":
        return format_of(path) == ".tar"
    with path.open("rb") as file:
        return b"\0" in file.read(8000)


def hub_files(source: str) -> list[Path]:
    """Download `hf:OWNER/NAME`, or the files of it that match `hf:OWNER/NAME/GLOB`."""
    import huggingface_hub as hub

    owner, name, pattern = (*re.sub("^hf:(//datasets/)?", "", source).split("/", 2), "", "")[:3]
    repo = f"{owner}/{name}"
    try:
        cached = pattern and hub.try_to_load_from_cache(repo, pattern, repo_type="dataset")
        if cached and isinstance(cached, str):
            return [Path(cached)]
        info = hub.dataset_info(repo, timeout=10)
        names = sorted(file.rfilename for file in info.siblings or [])
        chosen = choose_files(names, pattern)
        files = [Path(hub.hf_hub_download(repo, name, repo_type="dataset")) for name in chosen]
    except Exception as error:  # the hub's HTTP client, and so its errors, change by version
        raise UserError(
            f"Could not fetch {source} ({type(error).__name__}). Check its spelling, the network "
            "and the disk, and for a private set, HF_TOKEN."
        ) from None
    if not files:
        raise UserError(
            f"{source} matches no data among {', '.join(names[:8])} ({len(names)} files). "
            f"Name the files, as in hf:{repo}/data/train*."
        )
    return files


def choose_files(names: list[str], pattern: str) -> list[str]:
    """With no pattern or a folder: its training files, in one format, for sets hold copies."""
    folder = pattern.rstrip("/") + "/" if pattern else ""
    inside = [name for name in names if name.startswith(folder) and "dataset_info" not in name]
    if not inside:
        return fnmatch.filter(names, pattern)
    for suffix in (".parquet", *FORMATS, ".txt"):
        if found := [name for name in inside if format_of(Path(name)) == suffix]:
            return [name for name in found if "train" in name] or found
    return []


def download(url: str, path: Path) -> Path:
    """Fetch a file unless it is there. It gets its name only once it is whole."""
    import http.client
    import urllib.request

    if not path.exists():
        notice(f"downloading {url}")
        partial = path.with_name(f".{path.name}.partial")
        try:
            with urllib.request.urlopen(url, timeout=10) as reply, partial.open("wb") as file:
                shutil.copyfileobj(reply, file)
                if reply.length:
                    raise OSError(f"{reply.length:,} bytes never came")
            partial.replace(path)
        except (OSError, http.client.HTTPException) as error:
            raise UserError(
                f"Could not download {url} ({error}). Check the network, or save it as {path}."
            ) from None
        finally:
            partial.unlink(missing_ok=True)
    return path
