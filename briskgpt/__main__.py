"""`briskgpt COMMAND ...`: import that one command, and run it."""

import sys

from briskgpt import __version__
from briskgpt.errors import UserError, run

COMMANDS = {
    "train": "train or fine-tune a model",
    "sample": "continue a prompt",
    "prepare": "turn files or a named set into token files",
    "eval": "score a model",
    "export": "write a model for transformers or llama.cpp",
    "estimate": "the memory, time and disk that a run would take",
    "bench": "time the step, sampling or attention",
    "doctor": "what this machine can do, and whether its GPUs talk correctly",
    "check": "test the model code in this tree",
    "explain": "walk one prompt or batch through a model",
    "compare": "set runs side by side",
}


def dispatch(argv: list[str]) -> None:
    match argv[:1]:
        case ["train"]:
            from briskgpt.train import main
        case ["sample"]:
            from briskgpt.sample import main
        case ["prepare"]:
            from briskgpt.commands.prepare import main
        case ["eval"]:
            from briskgpt.commands.eval import main
        case ["export"]:
            from briskgpt.commands.export import main
        case ["estimate"]:
            from briskgpt.commands.estimate import main
        case ["bench"]:
            from briskgpt.commands.bench import main
        case ["doctor"]:
            from briskgpt.commands.doctor import main
        case ["check"]:
            from briskgpt.commands.check import main
        case ["explain"]:
            from briskgpt.commands.explain import main
        case ["compare"]:
            from briskgpt.commands.compare import main
        case ["--version"]:
            return print(f"briskgpt {__version__}")
        case [] | ["-h" | "--help" | "help"]:
            print("usage: briskgpt COMMAND [--help] ...\n")
            return print("\n".join(f"  {name:<9} {job}" for name, job in COMMANDS.items()))
        case _:
            raise UserError(f"{argv[0]} is not a command. Use one of {', '.join(COMMANDS)}.")
    main(argv[1:])


def main() -> None:
    run(dispatch, sys.argv[1:])


if __name__ == "__main__":
    main()
