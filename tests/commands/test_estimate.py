import json
import math
import socket
import sys

import huggingface_hub
import pytest
from conftest import ROOT
from runs import files, refused, write_text

from briskgpt import estimate_gpu_memory_gb, train
from briskgpt.commands.estimate import main
from briskgpt.engine.monitor.log import counted
from briskgpt.model import GPT

XL = "--init_from=gpt2-xl --block_size=1024 --micro_batch_size=1 --card=A100"


@pytest.fixture
def estimate(capsys, monkeypatch, tmp_path):
    def offline(*args, **options):
        pytest.fail("estimate asked for the network or for a cached model")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", offline)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", offline)

    def run(line):
        capsys.readouterr()
        main([*line.split(), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def test_gpt2_on_a_named_card_and_on_eight(estimate, tmp_path):
    one, eight = (estimate(f"config/train_gpt2.py --card=A100-40GB --ranks={n}") for n in (1, 8))

    assert one["weights"] == 124_337_664 and one["tokens_per_step"] == 491_520
    assert one["memory_bytes"]["optimizer"] == 8 * one["weights"]
    assert one["total_bytes"] == sum(one["memory_bytes"].values()) < one["available_bytes"]
    assert one["fits"] and one["available_bytes"] == 40 << 30 and "bfloat16" in one["plan"]
    assert eight["seconds"] == pytest.approx(one["seconds"] / 8, rel=0.01)
    assert 2 < eight["seconds"] / 86400 < 5 and not list(tmp_path.iterdir())


def test_lora_recompute_and_sharding_lower_gpt2_xl(estimate):
    whole, lora = estimate(XL), estimate(f"{XL} --lora_rank=8")
    parts = whole["memory_bytes"]

    assert whole["weights"] == whole["trained_weights"] == 1_557_611_200
    assert lora["trained_weights"] == 48 * 8 * 16 * 1600
    assert lora["total_bytes"] < whole["total_bytes"] / 3
    assert estimate(f"{XL} --recompute")["memory_bytes"]["activations"] < parts["activations"] / 10
    assert (
        estimate(f"{XL} --shard --ranks=4")["memory_bytes"]["optimizer"] * 4 == parts["optimizer"]
    )


def llama(folder, layers, width, heads, kv_heads, inner, vocab):
    config = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "vocab_size": vocab,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return f"--init_from={folder}"


SMOL, QWEN = (30, 576, 9, 3, 1536, 50304), (24, 896, 14, 2, 4864, 151936)


@pytest.mark.parametrize(
    ("shape", "flags", "measured"),  # torch's peak in GiB, on an H100 or H200
    [
        (None, "", 9.81),
        (None, "--dtype=float16", 13.20),
        (None, "--fp8=True", 9.5),
        (SMOL, "--fp8=True", 16.0),
        (SMOL, "", 15.81),
        (SMOL, "--lora_rank=16", 14.52),
        ((16, 2048, 32, 8, 8192, 128256), "--lora_rank=16 --batch_size=16", 19.16),
        (QWEN, "--batch_size=512", 55.45),
    ],
)
def test_memory_is_within_a_twentieth_of_measured_peaks(estimate, tmp_path, shape, flags, measured):
    source = llama(tmp_path, *shape) if shape else ""
    step = "--block_size=1024 --batch_size=32 --gradient_accumulation_steps=1 --compile=True"

    found = estimate(f"{source} {step} {flags} --card=H200")

    assert found["total_bytes"] / 2**30 == pytest.approx(measured, rel=0.05)


def test_so_is_that_of_a_model_with_a_block_of_its_own(estimate):
    found = estimate(f"{ROOT / 'config/train_speedrun.py'} --compile=True --card=H100")
    assert found["total_bytes"] / 2**30 == pytest.approx(4.2, rel=0.05)


def test_what_does_not_fit_is_said_with_what_would(estimate, capsys):
    main([*XL.split(), "--card=T4"])

    out, err = capsys.readouterr()
    assert "available      15.00 GiB: it does not fit" in out and "dtype=float16" in out
    assert "Try --recompute=True, --lora_rank=8, --shard=True" in err


def test_an_edited_forward_holds_whole_logits(estimate, monkeypatch):
    line = "--card=H100 --batch_size=8 --gradient_accumulation_steps=1 --compile=False"
    chunked, forward = estimate(line)["memory_bytes"]["scratch"], GPT.forward
    monkeypatch.setattr(GPT, "forward", lambda self, x: 30 * (forward(self, x) / 30).tanh())

    assert estimate(line)["memory_bytes"]["scratch"] > 12 * 8192 * 50257 > 4 * chunked


def test_a_mistyped_card_or_path_is_refused(estimate):
    with refused("my_ntoes"):
        estimate("--dataset=my_ntoes")
    with refused("card=H10 is not known. Use one of .*H100"):
        estimate("--card=H10")


def test_it_agrees_with_a_real_run_and_counts_what_is_left(train_tiny, tiny_flags, estimate):
    plan, out = estimate(" ".join(tiny_flags)), train_tiny()
    about, before = json.loads((out / "run.json").read_bytes()), files(out)

    assert (plan["weights"], plan["plan"], plan["steps"]) == (about["weights"], about["plan"], 6)
    assert plan["passes"] == 6 * 6 / math.ceil((about["train_tokens"] - 1) / 16)
    assert estimate(f"--init_from=resume --out_dir={out} --max_iters=10")["steps"] == 4
    assert files(out) == before


@pytest.mark.parametrize(
    "flags", ["--dataset=a.txt --mix=b.txt:0.4", "--dataset=pairs.jsonl --objective=dpo"]
)
def test_its_steps_and_epochs_are_the_runs(base, estimate, tmp_path, monkeypatch, capsys, flags):
    write_text(tmp_path / "a.txt"), write_text(tmp_path / "b.txt", seed=1)
    pairs = ({"prompt": str(i), "chosen": "y" * (1 + i), "rejected": "n"} for i in range(60))
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    monkeypatch.setattr(train, "train", lambda run: sys.exit())  # it has said its plan
    line = f"--init_from={base} --device=cpu --epochs=2 {flags}"

    plan = estimate(line)
    with pytest.raises(SystemExit):
        train.main(line.split())

    assert plan["passes"] == 2
    assert f"plan: {counted(plan['steps'], 'step')}, 2 epochs" in capsys.readouterr().err


def test_the_rule_of_thumb():
    parts = {"weights": 4, "gradients": 4, "optimizer": 8, "activations": 6, "scratch": 1}
    assert estimate_gpu_memory_gb(2**30, 2**29, 12) == {
        "total_gb": 23,
        "breakdown_gb": parts,
        "breakdown_bytes": {name: size << 30 for name, size in parts.items()},
    }
    cut = estimate_gpu_memory_gb(7, 2.5, 3, 1.5, 0.5, 0.25)["breakdown_bytes"]
    assert cut == {"weights": 3, "gradients": 3, "optimizer": 4, "activations": 7, "scratch": 2}
    assert estimate_gpu_memory_gb(0, 0, 0)["total_gb"] == 0


@pytest.mark.parametrize("position", range(6))
@pytest.mark.parametrize("bad", [-1, float("nan")])
def test_the_rule_of_thumb_refuses_a_negative_input(position, bad):
    with pytest.raises(ValueError, match=f"0 or more, not {bad}"):
        estimate_gpu_memory_gb(*[bad if i == position else 1 for i in range(6)])
