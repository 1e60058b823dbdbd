"""The one error that users see, and the way they see it."""

import io
import os
import sys
from collections.abc import Callable


class UserError(Exception):
    """Bad input. The message is one line that names the cause and the fix."""


def notice(message: str) -> None:
    """Tell the user something, on stderr and from one process only."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


def run(main: Callable[[list[str]], None], argv: list[str] | None = None) -> None:
    """Run a command. Library code raises; only this prints the line and exits."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # a console may not know every character
            stream.reconfigure(errors="backslashreplace")
    try:
        main(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:  # `| head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))
    except KeyboardInterrupt:
        sys.exit(130)
