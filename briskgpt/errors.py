"""The one error that users see, and the way they see it."""

import errno
import gc
import io
import os
import sys
from collections.abc import Callable
from typing import TextIO

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(Exception):
    """Bad input. The message is one line that names the cause and the fix."""


def notice(message: str, stream: TextIO | None = None) -> None:
    """Tell the user something, from one process only, and on stderr unless told otherwise."""
    stream = stream or sys.stderr
    if os.environ.get("RANK", "0") == "0":
        try:
            print(message, file=stream, flush=True)
        except OSError:  # the terminal has closed, or Ctrl-C ended `tee`: a run must still save
            _silence(stream)


def _silence(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def run(main: Callable[[list[str]], None], argv: list[str] | None = None) -> None:
    """Run a command. Library code raises; only this prints the line and exits."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # a console may not know every character
            stream.reconfigure(errors="backslashreplace")
    gc.set_threshold(50_000)  # importing torch would set off the collector again and again
    sys.setswitchinterval(2e-4)  # a save asks for Python's lock hundreds of times, from a thread
    try:
        main(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:  # `| head` has read enough
        _silence(sys.stdout)
        sys.exit(141)
    except (UserError, OSError) as error:
        fix = ". Make room on the disk." if getattr(error, "errno", 0) in FULL else ""
        sys.exit("error: " + " ".join(str(error).splitlines()) + fix)
    except (MemoryError, RuntimeError) as error:
        # On a CPU and on Apple's GPUs, torch has no class for this.
        text = " ".join(str(error).split())
        if isinstance(error, RuntimeError) and "tried to allocate" not in text.lower():
            raise
        sys.exit(f"error: Out of memory ({text:.200}). Use a smaller model, batch or window.")
    except KeyboardInterrupt:
        sys.exit(130)
