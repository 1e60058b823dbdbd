"""Write briskgpt/engine/shipped.txt, or with --check, fail if it is out of date.

Run it only when a function has changed along with every speed-up that replaces it. A fork that
edits a function does not run it: its version must be seen to differ.
"""

import sys

from briskgpt.engine.shipped import PACKAGE, TABLE, fingerprints

ONLY = {  # of these files
    "train.py": "train_step",
    "model/token_rows.py": "TokenRows.",
    "model/foreign.py": "ForeignWithHead.head",
}
FILES = [*ONLY, "engine/plain.py", "engine/muon.py"]
MODELS = "gpt", "llama", "speedrun", "lora*", "cache", "generate"
FILES += [f"model/{p.name}" for name in MODELS for p in sorted(PACKAGE.glob(f"model/{name}.py"))]


def table() -> str:
    lines = (
        line
        for file in FILES
        for name, line in fingerprints(PACKAGE / file, (PACKAGE / file).read_bytes())
        if name.startswith(ONLY.get(file, ""))
    )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        TABLE.write_text(table(), newline="\n")
    elif changed := set(table().splitlines()) - set(TABLE.read_text().splitlines()):
        sys.exit("\n".join(["These differ from briskgpt/engine/shipped.txt:", *sorted(changed)]))
