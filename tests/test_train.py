import re

import pytest
import torch
from conftest import briskgpt
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from runs import ENGINES, assert_same_bits, at_step, files, logged, refused, resume, saved, spoil

from briskgpt.engine.run.best import best_notes
from briskgpt.model.load import load


@ENGINES
def test_it_learns_and_prints_nanogpts_lines(train_tiny, capsys, engine):
    out = train_tiny(engine, "--max_iters=29", "--eval_interval=30")

    text, val = capsys.readouterr().out, logged(out, "val/loss")
    assert list(val) == [0, 29] and saved(out)["iter_num"] == 29  # the end is always kept
    assert val[29] < val[0] - 0.8
    assert (
        f"step 29: train loss {logged(out, 'train/loss')[29]:.4f}, val loss {val[29]:.4f}" in text
    )
    assert (
        len(re.findall(r"^iter \d+: loss \d\.\d{4}, time [\d.]+ms, mfu [\d.]+%$", text, re.M)) == 29
    )
    assert min(logged(out, "mfu").values()) > 0


@ENGINES
def test_grouping_the_sequences_does_not_change_the_losses(train_tiny, engine):
    whole = train_tiny("--fast=False", "--batch_size=6", "--gradient_accumulation_steps=1")
    parts = train_tiny(engine, "--micro_batch_size=4", out="parts")
    assert logged(parts) == pytest.approx(logged(whole), abs=1e-4)


@ENGINES
@pytest.mark.parametrize(
    "more", ["--dropout=0.2", "--optimizer=muon --layer_lr_decay=0.5", "--arch=llama"]
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(train_tiny, engine, more):
    flags = engine, *more.split()
    whole = train_tiny(*flags, out="whole")
    assert_same_bits(resume(train_tiny(*flags, "--max_iters=4"), "--max_iters=6"), whole)


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(cuts=st.lists(st.integers(0, 7), min_size=1, max_size=3), fast=st.booleans())
@pytest.mark.slow
def test_any_cuts_across_epochs_give_the_same_bits(train_tiny, cuts, fast):
    flags = f"--fast={fast} --dropout=0.1 --epochs=1.5 --batch_size=42 --overwrite=True".split()
    whole = train_tiny(*flags, "--max_iters=99", out="whole")
    assert saved(whole)["iter_num"] == 8
    first, *later = sorted(cuts)
    out = train_tiny(*flags, f"--max_iters={first}")
    for cut in *later, 8:
        resume(out, f"--max_iters={cut}")
    assert_same_bits(out, whole)


@pytest.mark.slow
def test_lora_resumes_exactly(train_tiny):
    flags = f"--init_from={train_tiny(out='base')}", "--lora_rank=2", "--min_lr=0"
    whole = train_tiny(*flags, out="whole")
    assert_same_bits(resume(train_tiny(*flags, "--max_iters=2"), "--max_iters=6"), whole)


@pytest.mark.slow
def test_float16_scales_the_loss_and_resumes_with_its_scale(train_tiny, monkeypatch, capsys):
    def too_high(run):
        run.engine.scaler.update(new_scale=2.0**30)

    at_step(monkeypatch, 3, too_high)
    whole = train_tiny("--dtype=float16", out="whole")
    at_step(monkeypatch, 3, too_high)
    out = resume(train_tiny("--dtype=float16", "--max_iters=4"), "--max_iters=6")

    assert_same_bits(out, whole)
    assert saved(out)["scaler"]["scale"] == 2.0**27  # halved at each of three skipped steps
    assert saved(out)["optimizer"]["state"][0]["step"] == 3
    assert logged(out, "grad_norm")[3] is None and "will be slow" in capsys.readouterr().err
    exact = logged(train_tiny("--max_iters=3", out="exact"))
    assert [logged(out)[n] for n in exact] == pytest.approx(list(exact.values()), abs=0.01)


@pytest.mark.parametrize("clip", [0, 1])
def test_an_overflow_in_one_optimizer_does_not_poison_the_other(train_tiny, monkeypatch, clip):
    def overflow(run):
        def once(weight):
            weight.grad[0, 0] = torch.nan
            hook.remove()

        hook = run.engine.model.lm_head.weight.register_post_accumulate_grad_hook(once)

    at_step(monkeypatch, 2, overflow)
    out = train_tiny("--dtype=float16", "--optimizer=muon", f"--grad_clip={clip}")
    assert logged(out, "grad_norm")[2] is None and logged(out)[5] < logged(out)[0]


def test_patience_stops_the_run_and_the_best_weights_stay(train_tiny, monkeypatch, capsys):
    at_step(monkeypatch, 3, spoil)
    out = train_tiny("--fast=False", "--patience=2", "--max_iters=99")

    val = logged(out, "val/loss")
    assert list(val) == [0, 3, 6, 9] and float(best_notes(out)["val_loss"]) == val[3] < val[9]
    assert "no new best in 2 evaluations" in capsys.readouterr().out
    assert load(str(out)).model.lm_head.weight.std() < 0.1


def test_max_minutes_stops_saves_and_says_how_to_go_on(train_tiny, monkeypatch, capsys):
    at_step(monkeypatch, 1, lambda run: setattr(run.stop, "began", run.stop.began - 3601))
    out = train_tiny("--max_minutes=60")

    assert saved(out)["iter_num"] == 2 and list(logged(out, "val/loss")) == [0, 2]
    assert f"--init_from=resume --out_dir={out}" in capsys.readouterr().out
    assert_same_bits(resume(out), train_tiny(out="whole"))


def test_eval_only_changes_no_file_and_repeats_its_number(train_tiny, tmp_path, capsys):
    out = train_tiny("--dropout=0.3")
    before, expected = files(tmp_path), f"val loss {logged(out, 'val/loss')[6]:.4f}\n"
    capsys.readouterr()

    resume(out, "--eval_only=True")
    train_tiny(f"--init_from={out / 'ckpt.pt'}", "--eval_only=True", out="new")

    assert capsys.readouterr().out.count(expected) == 2
    assert files(tmp_path) == before and not (tmp_path / "new").exists()


def test_resume_brings_back_the_settings_and_lists_changes(train_tiny, capsys):
    out = resume(train_tiny("--beta2=0.9"), "--max_iters=7")
    assert "at iter 6; changed: max_iters 6 -> 7\n" in capsys.readouterr().err
    assert saved(out)["config"]["beta2"] == 0.9
    with refused("optimizer=adamw, which resuming cannot change"):
        resume(out, "--optimizer=muon")
    with refused("no .*ckpt.pt to resume"):
        resume(out / "elsewhere")


def test_a_run_resumes_from_before_a_crash_and_repeats_no_line(train_tiny, monkeypatch, tmp_path):
    whole = train_tiny(out="whole")
    at_step(monkeypatch, 5, lambda run: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_tiny()
    out = resume(tmp_path / "out")
    assert_same_bits(out, whole)
    assert (out / "metrics.jsonl").read_text().count("\n") == 6 + 3


def test_always_save_checkpoint_false_saves_on_a_new_best_and_at_the_end(train_tiny, monkeypatch):
    seen = []
    at_step(monkeypatch, 4, lambda run: seen.append(run.s.checkpoint.exists()))

    out = train_tiny("--always_save_checkpoint=False", "--learning_rate=0", "--min_lr=0")

    assert seen == [False] and saved(out)["iter_num"] == 6


@pytest.mark.slow
def test_a_short_run_and_its_resume_do_not_import_the_compiler(tiny_flags):
    """That takes two seconds, of a fine-tune's ten."""
    for more in [], ["--init_from=resume", "--max_iters=8"]:
        done = briskgpt("train", *tiny_flags, *more, env={"PYTHONPROFILEIMPORTTIME": "1"})
        assert done.returncode == 0 and "torch.nn" in done.stderr
        assert "torch._dynamo" not in done.stderr and "sympy" not in done.stderr
