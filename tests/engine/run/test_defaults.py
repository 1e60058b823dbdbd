import json
import re

import numpy as np
import pytest
import torch
from conftest import tiny_model
from runs import assert_same_bits, saved

import briskgpt
from briskgpt import train
from briskgpt.data.batches import Batches
from briskgpt.data.sources import open_dataset
from briskgpt.data.tokenizer import load_tokenizer
from briskgpt.engine.run.resolve import resolve
from briskgpt.engine.settings import Settings
from briskgpt.errors import UserError
from briskgpt.model.bundle import Bundle


@pytest.fixture
def data_of(tmp_path):
    def make(tokens):
        with (tmp_path / "train.bin").open("wb") as file:
            file.truncate(2 * tokens)  # sparse, so a large one costs nothing
        np.zeros(100, np.uint16).tofile(tmp_path / "val.bin")
        return open_dataset(str(tmp_path))

    return make


def tuned(data, model=None, **given):
    given = {"init_from": "gpt2"} | given
    bundle = Bundle(tiny_model(**model or {"block_size": 1024}), None, source=given["init_from"])
    return resolve(Settings(**given), given, {}, bundle, data)[0]


@pytest.mark.parametrize(
    ("tokens", "T", "sequences", "steps"),
    [(2_000, 128, 4, 12), (300_000, 1024, 8, 110), (20_000_000, 1024, 32, 1832)],
)
def test_the_step_grows_with_the_set_and_the_schedule_fits_the_run(
    data_of, tokens, T, sequences, steps
):
    s = tuned(data_of(tokens))
    assert (s.block_size, s.global_batch_size, s.max_iters, s.epochs) == (T, sequences, steps, 3)
    assert s.eval_iters == 20
    assert s.warmup_iters < s.lr_decay_iters == steps and s.eval_interval < steps / 2


def test_what_the_user_gives_stays(data_of):
    s = tuned(data_of(300_000), learning_rate=3e-5, max_iters=40, block_size=256, warmup_iters=7)

    assert (s.learning_rate, s.max_iters, s.block_size, s.warmup_iters) == (3e-5, 40, 256, 7)
    assert (s.min_lr, s.global_batch_size, s.epochs, s.lr_decay_iters) == (
        pytest.approx(3e-6),
        32,
        0,
        40,
    )


def test_lora_learns_faster_and_a_large_set_keeps_nanogpts_defaults(data_of):
    assert tuned(data_of(2000), lora_rank=4).learning_rate > tuned(data_of(2000)).learning_rate
    assert tuned(data_of(101_000_000)).max_iters == 600_000


def test_only_a_whole_recipe_gets_nanogpts_defaults(data_of):
    recipe = dict(batch_size=2, gradient_accumulation_steps=3, max_iters=40, learning_rate=1e-4)

    assert tuned(data_of(2000), **recipe).warmup_iters == 2000
    assert tuned(data_of(2000), eval_only=True).block_size == 1024
    for name in recipe:
        assert (
            tuned(data_of(2000), **{k: v for k, v in recipe.items() if k != name}).warmup_iters < 9
        )


def test_the_window_grows_to_hold_whole_answers(tmp_path):
    (tmp_path / "qa.jsonl").write_text(
        (json.dumps({"question": "Why?", "answer": "x" * 300}) + "\n") * 10
    )
    data = open_dataset(str(tmp_path / "qa.jsonl"), load_tokenizer("byte"))

    s = tuned(data)

    assert s.block_size == 512 and not Batches(data.train, 512, 0, True).packing.cut


def test_epochs_set_the_steps_unless_fewer_are_given(data_of):
    given = {"epochs": 2.5, "block_size": 10, "batch_size": 4, "gradient_accumulation_steps": 1}
    data, fewer = data_of(1001), given | {"max_iters": 9}
    s = tuned(data, init_from="scratch", **given)
    assert (s.max_iters, s.lr_decay_iters, s.warmup_iters) == (63, 63, 3)
    assert tuned(data, init_from="scratch", **fewer).max_iters == 9


def test_a_loaded_model_keeps_its_shape(data_of):
    s = tuned(data_of(2000), {"arch": "llama"}, n_layer=9)

    assert (s.arch, s.n_layer, s.n_embd, s.block_size) == ("llama", 2, 32, 16)
    with pytest.raises(UserError, match="block_size=17 .* context of 16"):
        tuned(data_of(2000), {"arch": "llama"}, block_size=17)


def test_a_value_means_the_same_in_a_config_file_a_flag_and_fit(
    train_tiny, chars, tmp_path, capsys
):
    settings = dict(init_from=str(train_tiny()), dataset=str(chars), epochs=0.2, learning_rate=1e-3)
    config = tmp_path / "config.py"
    config.write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))

    train.main([str(config), f"--out_dir={tmp_path / 'file'}"])
    train.main([*(f"--{k}={v}" for k, v in settings.items()), f"--out_dir={tmp_path / 'flags'}"])
    briskgpt.fit(**settings, out_dir=tmp_path / "fit")

    assert_same_bits(tmp_path / "file", tmp_path / "flags")
    assert_same_bits(tmp_path / "file", tmp_path / "fit")
    assert saved(tmp_path / "file")["iter_num"] == 3
    chosen = re.findall("chosen for this model and data: (.*)", capsys.readouterr().err)[-1]
    assert "batch_size=32" in chosen and "learning_rate" not in chosen


def test_a_window_that_parts_most_targets_from_their_question_is_refused(train_tiny, tmp_path):
    (tmp_path / "qa.jsonl").write_text(
        "".join(json.dumps({"question": f"{n}?", "answer": "x" * 400}) + "\n" for n in range(20))
    )
    with pytest.raises(UserError, match="block_size=128, 7.% of the answers' tokens .* Raise"):
        briskgpt.fit(
            dataset=tmp_path / "qa.jsonl",
            tokenizer="byte",
            out_dir=tmp_path / "out",
            block_size=128,
            depth=1,
        )


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--learning_rate=1e-5", "the learning rate rises from 1e-05 to min_lr=6e-05"),
        ("--val_fraction=0.3", "val_fraction has no effect"),
        ("--field=body", "field has no effect"),
        ("--arch=llama --bias=True", "bias=True has no effect"),
        ("--warmup_iters=9", "never reaches learning_rate"),
    ],
)
def test_a_setting_with_no_effect_or_the_opposite_one_is_named(train_tiny, capsys, flags, said):
    train_tiny(*flags.split(), "--max_iters=3", "--eval_iters=0")
    assert said in capsys.readouterr().err


def test_sound_settings_draw_no_remark(train_tiny, capsys):
    train_tiny()
    assert not re.search("no effect|warning", capsys.readouterr().err)


def gpt2_like(data, given=(), **about):
    """The settings for a model whose config says that it was trained with dropout."""
    about = {"source": "gpt2", "original": {"config": {"resid_pdrop": 0.1}}} | about
    given = {"init_from": about["source"]} | dict(given)
    bundle = Bundle(tiny_model(block_size=1024), None, **about)
    return resolve(Settings(**given), given, {}, bundle, data)[0]


def test_what_assumes_trained_weights_is_only_for_weights_that_we_loaded(data_of):
    ours, theirs = gpt2_like(data_of(64_000)), gpt2_like(data_of(64_000), source="your Net")

    assert ours.average and ours.recut and ours.decay_to_start and ours.embedding_lr_share < 1
    assert ours.dropout == 0.1 and ours.epochs <= 9
    assert not (theirs.average or theirs.decay_to_start or theirs.dropout)
    assert not gpt2_like(data_of(64_000), original={}).dropout
    assert gpt2_like(data_of(64_000), original={"config": {"resid_pdrop": 0.2}}).dropout == 0.1
    assert not gpt2_like(data_of(5_000_000)).average


def test_a_default_never_clashes_with_a_given_setting(data_of):
    labels = {"task": {"labels": ["a", "b"]}}

    assert gpt2_like(data_of(300_000), **labels).optimizer == "muon"
    assert gpt2_like(data_of(300_000), {"dropout": 0.0}, **labels).dropout == 0
    assert gpt2_like(data_of(300_000), {"attention": "triton"}, **labels).dropout == 0
    assert gpt2_like(data_of(300_000), {"shard": True}, **labels).optimizer == "adamw"
    assert gpt2_like(data_of(300_000), {"attention": "triton"}).dropout == 0
    adamw = gpt2_like(data_of(300_000), {"optimizer": "adamw"}, **labels)
    assert adamw.learning_rate == gpt2_like(data_of(30_000), **labels).learning_rate


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("fast", [False, True])
def test_a_lower_block_moves_by_its_share_of_the_step(base, tmp_path, optimizer, fast):
    def moved(out, **settings):
        settings |= dict(max_iters=1, learning_rate=0.01, decay_lr=False, average=False)
        settings |= dict(optimizer=optimizer, fast=fast, eval_iters=0, sample_tokens=0)
        tuned = briskgpt.fit(base, ["Words to learn. " * 9], out_dir=tmp_path / out, **settings)
        before, after = (briskgpt.load(each).model.state_dict() for each in (base, tuned))
        return {name: after[name] - before[name] for name in before}

    whole, slowed = moved("whole"), moved("slowed", layer_lr_decay=0.25)

    assert any(".h.0." in name and step.any() for name, step in whole.items())
    for name, step in whole.items():
        share = 0.25 if ".h.0." in name else 1  # of two blocks
        torch.testing.assert_close(slowed[name], share * step, rtol=0, atol=1e-6)


def test_the_mean_and_the_decay_toward_the_start_follow_their_formulas(base, tmp_path):
    def fit(out, steps, **settings):
        fixed = dict(decay_lr=False, batch_size=2, block_size=16, eval_iters=0, sample_tokens=0)
        where = {"out_dir": tmp_path / out, "max_iters": steps, "device": "cpu"}
        return briskgpt.fit(base, ["Some words to learn. " * 9], **where, **fixed, **settings)

    def weight(source):
        return briskgpt.load(source).model.transformer.h[0].mlp.c_fc.weight

    free, held = fit("free", 1), fit("held", 1, decay_to_start=3)
    kept = 1 - 3 * 2 / saved(held.out_dir)["epoch_length"]
    torch.testing.assert_close(weight(held), weight(base).lerp(weight(free), kept))

    four, five = (fit(str(n), n, decay_to_start=3) for n in (4, 5))
    last = weight(five.out_dir / "ckpt.pt")
    torch.testing.assert_close(weight(five), weight(four).lerp(last, 4 / 5), rtol=0, atol=1e-7)
    assert torch.equal(weight(briskgpt.fit(four, init_from="resume", max_iters=5)), weight(five))


def test_a_run_on_text_ends_with_how_it_went_and_what_it_forgot(base, tmp_path, capsys):
    text = ["The quick brown fox jumps over the lazy dog. " * 99]
    # The last evaluation comes one step after another, at the lowest rate.
    briskgpt.fit(base, text, out_dir=tmp_path, max_iters=16, learning_rate=3e-3, min_lr=0)

    said = capsys.readouterr().out
    assert "it was still improving" in said and "forgetting: the loss on other English" in said
