import pytest
import torch
from conftest import tiny_model
from hypothesis import given
from hypothesis import strategies as st

from briskgpt.engine.muon import Muon
from briskgpt.engine.optim import learning_rate, make_optimizers
from briskgpt.engine.settings import Settings


@pytest.mark.parametrize(
    "changes, rates",
    [
        ({}, {0: 0.2, 3: 0.8, 4: 1, 6: 0.868198, 8: 0.55, 12: 0.1, 99: 0.1}),
        ({"schedule": "wsd"}, {0: 0.2, 4: 1, 8: 1, 10: 0.55, 12: 0.1, 99: 0.1}),
        ({"decay_lr": False}, {0: 1, 99: 1}),
        ({"lr_decay_iters": 4}, {0: 0.2, 3: 0.8, 4: 0.1}),
        ({"lr_decay_iters": 2, "schedule": "wsd"}, {2: 0.6, 3: 0.8, 4: 0.1}),
        ({"warmup_iters": 0, "lr_decay_iters": 0}, {0: 0.1}),
    ],
)
def test_the_schedule(changes, rates):
    usual = {"learning_rate": 1.0, "min_lr": 0.1, "warmup_iters": 4, "lr_decay_iters": 12}
    s = Settings(**usual | changes)
    assert {step: learning_rate(s, step) for step in rates} == pytest.approx(rates)


@given(st.integers(0, 20), st.integers(0, 20), st.sampled_from(["cosine", "wsd"]))
def test_any_schedule_rises_and_then_falls_to_min_lr(warmup, decay, schedule):
    s = Settings(warmup_iters=warmup, lr_decay_iters=decay, schedule=schedule)
    rates = [learning_rate(s, step) for step in range(22)]

    assert rates[:warmup] == sorted(rates[:warmup]) and rates[-1] == s.min_lr
    assert rates[warmup:] == sorted(rates[warmup:], reverse=True)
    assert all(0 < rate <= s.learning_rate * (1 + 1e-12) for rate in rates)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_is_torchs():
    torch.manual_seed(0)
    first = [torch.randn(shape) for shape in [(16, 48)] * 4 + [(48, 16), (24, 24)]]
    ours, theirs = ([torch.nn.Parameter(p.clone()) for p in first] for _ in range(2))

    def groups(params):  # the first two share a stack
        own = [{"lr": 0.005}, {}, {"momentum": 0.5}, {"weight_decay": 0.0}, {}, {}]
        return [{"params": [p]} | options for p, options in zip(params, own, strict=True)]

    options = {"lr": 0.02, "weight_decay": 0.1, "momentum": 0.8}
    muon = Muon(groups(ours), **options)
    reference = torch.optim.Muon(groups(theirs), **options, adjust_lr_fn="match_rms_adamw")

    for _ in range(5):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        muon.step()
        reference.step()

    for a, b, before in zip(ours, theirs, first, strict=True):
        assert (a - b).norm() < 0.03 * (b - before).norm()  # torch's iterates in bf16
        torch.testing.assert_close(muon.state[a], reference.state[b])


def test_muon_takes_the_blocks_matrices_and_only_matrices_decay():
    model = tiny_model()
    names = {p: name for name, p in model.named_parameters()}

    muon, adamw = make_optimizers(model, Settings(optimizer="muon"))

    assert [".h." in names[p] for p in muon.param_groups[0]["params"]] == [True] * 8
    tables, vectors = adamw.param_groups
    assert {names[p].split(".")[1] for p in tables["params"]} == {"wte", "wpe"}
    assert (tables["weight_decay"], vectors["weight_decay"]) == (0.1, 0)
    assert set(vectors["params"]) == {p for p in names if p.dim() == 1}
