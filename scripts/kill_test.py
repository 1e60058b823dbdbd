"""Kill a training run again and again, resume it each time, and compare it with an unbroken one.

    python scripts/kill_test.py --kills=50 [more train.py flags]

Every other kill waits until a checkpoint is being written. Needs fork(), so Linux or macOS.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # threads do not survive a fork
sys.path.insert(0, str(Path(__file__).parents[1]))

import torch  # noqa: E402
import torch._dynamo  # noqa: E402 - imported once here, not by each forked run
from safetensors.torch import load_file  # noqa: E402

import briskgpt.engine.monitor.report  # noqa: E402, F401 - likewise
from briskgpt import errors, train  # noqa: E402
from briskgpt.commands import prepare  # noqa: E402
from briskgpt.engine.monitor.records import read_lines  # noqa: E402

FLAGS = """--n_layer=2 --n_head=2 --n_embd=64 --block_size=32 --batch_size=4 --dropout=0.1
--gradient_accumulation_steps=1 --eval_interval=2 --eval_iters=2 --warmup_iters=5
--learning_rate=3e-3 --device=cpu --sample_tokens=0"""
LEASH = 12  # steps that a run may make before it is killed, however slowly this process looks


def launch(flags: list[str], out: Path, last_step: float) -> multiprocessing.process.BaseProcess:
    """Start the run, or resume it. It waits to be killed once it has made `last_step` steps."""

    def child() -> None:
        from briskgpt.engine.run.run import Run

        def evaluation_due(run: Run, really: Callable[[Run], bool] = Run.evaluation_due) -> bool:
            while run.iter >= last_step:
                (out / "waiting").touch()
                time.sleep(1)
            return really(run)

        Run.evaluation_due = evaluation_due  # type: ignore[method-assign, assignment]
        sys.stdout = sys.stderr = out.with_suffix(".log").open("w")
        # A kill within the first save can leave best/ alone, which a new run must move aside.
        again = [*flags, "--overwrite=True"] if (out / "best").exists() else flags
        resume = ["--init_from=resume"] if (out / "ckpt.pt").exists() else again
        errors.run(train.main, [*resume, f"--out_dir={out}"])

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    return process


def losses(out: Path) -> list[tuple[int, float]]:
    records = read_lines(out / "metrics.jsonl")
    return [(r["iter"], r["loss" if "loss" in r else "val/loss"]) for r in records]


def steps_in(out: Path) -> int:
    path = out / "ckpt.pt"
    return torch.load(path)["iter_num"] if path.exists() else 0


def kill_once(flags: list[str], out: Path, draw: random.Random, in_save: bool) -> bool:
    """Returns whether the kill left a half-written file."""
    done, began = steps_in(out), time.time_ns()
    process = launch(flags, out, done + LEASH)

    def written(name: str) -> bool:
        try:
            return (out / name).stat().st_mtime_ns > began
        except FileNotFoundError:
            return False

    def saving() -> bool:
        return any(written(str(new.relative_to(out))) for new in out.glob("*partial"))

    def wait_for(happened: Callable[[], bool]) -> None:
        while process.is_alive() and not happened():
            time.sleep(0.0003)

    step = done + draw.randrange(LEASH - 4)
    wait_for(lambda: written("run.json"))
    wait_for(lambda: step == done or any(n >= step for n, _ in losses(out)))
    if in_save:  # if every save slips by unseen, the leash ends the wait
        wait_for(lambda: saving() or (out / "waiting").exists())
    time.sleep(draw.uniform(0, 0.005 if in_save else 0.05))
    process.kill()
    process.join()
    if process.exitcode != -9:
        sys.exit(f"A run ended by itself:\n{out.with_suffix('.log').read_text()}")
    (out / "waiting").unlink(missing_ok=True)
    return saving()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=50)
    args, more = parser.parse_known_args()
    steps, draw = LEASH * args.kills + 1, random.Random()
    with tempfile.TemporaryDirectory() as name:
        whole, broken, data = (Path(name, part) for part in ("whole", "broken", "data"))
        prepare.main([str(Path(train.__file__)), f"--out={data}", "--tokenizer=byte"])
        flags = [*FLAGS.split(), f"--dataset={data}", f"--max_iters={steps}", *more]
        in_saves = sum(kill_once(flags, broken, draw, n % 2 == 1) for n in range(args.kills))
        print(
            f"{args.kills} kills, {in_saves} during a save, by step {steps_in(broken)} of {steps}"
        )
        for out in broken, whole:
            process = launch(flags, out, float("inf"))
            process.join()
            if process.exitcode:
                sys.exit(out.with_suffix(".log").read_text())
        a, b = (torch.load(out / "ckpt.pt") for out in (whole, broken))
        for part in lambda c: c["model"], lambda c: c["optimizer"]["state"]:
            torch.testing.assert_close(part(a), part(b), rtol=0, atol=0)
        assert losses(whole) == losses(broken), "metrics.jsonl differs"
        best = [load_file(out / "best" / "model.safetensors") for out in (whole, broken)]
        torch.testing.assert_close(*best, rtol=0, atol=0)
        print("the same bits as an unbroken run: weights, optimizer, best/ and every loss")


if __name__ == "__main__":
    main()
