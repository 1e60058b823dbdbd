"""An object that the loop can see is the one that is used, under the CUDA graph too."""

import copy
import random
import threading
from dataclasses import replace

import pytest
import torch
from conftest import DEVICE, needs_gpu, tiny_model
from edits import mlp_of
from engines import GPU, batch, engine_for, unedited

from briskgpt.engine.fast.adamw import is_shipped
from briskgpt.engine.fast.graph import Graphed
from briskgpt.engine.optim import make_optimizers
from briskgpt.engine.run.tuning import slow_layers
from briskgpt.model import speedrun
from briskgpt.train import train_step


def groups(engine):
    return engine.optimizers[0].param_groups


def forget(engine):
    state = copy.deepcopy(engine.optimizers[0].state_dict())
    for moments in state["state"].values():
        moments["exp_avg"] *= -9
    engine.optimizers[0].load_state_dict(state)


def renew(engine):
    engine.optimizers = make_optimizers(engine.model, replace(engine.s, weight_decay=30.0))


def sgd(engine):
    engine.optimizers = [torch.optim.SGD(engine.model.parameters(), 1.0)]


CHANGES = {
    "new optimizers": renew,
    "another kind of optimizer": sgd,
    "the optimizer's state": forget,
    "a group's option": lambda engine: groups(engine)[0].update(eps=1.0),
    "a group's rate": lambda engine: groups(engine)[0].update(lr=0.05),
    "a setting": lambda engine: setattr(engine.s, "grad_clip", 1e-9),
    "the settings": lambda engine: setattr(engine, "s", replace(engine.s, grad_clip=1e-9)),
    "a frozen layer": lambda engine: engine.model.lm_head.requires_grad_(False),
    "a norm's eps": lambda engine: setattr(engine.model.transformer.ln_f, "eps", 1.0),
    "a layer": lambda engine: setattr(engine.model.transformer.h[1], "mlp", mlp_of(engine.model)),
    "fewer blocks": lambda engine: engine.model.transformer.h.pop(1),
    "a method": lambda engine: setattr(engine, "aux_loss", lambda y: 9.0),
    "a gradient left behind": lambda engine: engine.backward(engine.loss(*batch(9))),
}
BATCHES = {
    "fewer sequences": lambda x, y: (x[:2], y[:2]),
    "shorter sequences": lambda x, y: (x[:, :13], y[:, :13]),
    "another dtype": lambda x, y: (x.int() // 2, y),
    "another tensor": lambda x, y: (x, y, torch.arange(16, device=DEVICE).expand_as(x) % 1),
}


def figures(fast, change=id, of_batch=lambda *batch: batch, arch="gpt2", **settings):
    """Of ten steps, with the change after the fifth."""
    engine, seen = engine_for(tiny_model(arch), fast, learning_rate=1e-2, **settings), []
    slow_layers(engine)
    step = engine.capture(train_step)
    engine.set_lr(1e-2)
    for i in range(10):
        if i == 5:
            assert not (fast and GPU) or engine.graphs[train_step].graph
            change(engine)
        seen += [
            *step(*(of_batch(*batch(i)) if i >= 5 else batch(i))),
            engine.validation_loss(*batch(20)) / 20,
        ]
    return torch.stack(seen)


@unedited
@pytest.mark.parametrize("name", [*CHANGES, *BATCHES])
@pytest.mark.slow
def test_a_change_in_mid_run_takes_effect(name):
    how = {"change": CHANGES[name]} if name in CHANGES else {"of_batch": BATCHES[name]}
    wanted = figures(False, **how)

    torch.testing.assert_close(figures(True, **how), wanted, rtol=5e-3, atol=0)
    assert not wanted.allclose(figures(False), rtol=1e-2)


@unedited
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_optimizers_as_shipped_may_be_recorded(optimizer):
    assert all(map(is_shipped, engine_for(tiny_model(), optimizer=optimizer).optimizers))


@unedited
def test_each_matrix_of_a_muon_stack_follows_its_own_groups_rate():
    settings, change = {"optimizer": "muon", "layer_lr_decay": 0.2}, CHANGES["a group's rate"]
    wanted = figures(False, change, **settings)

    torch.testing.assert_close(figures(True, change, **settings), wanted, rtol=1e-2, atol=0)
    assert not wanted.allclose(figures(False, **settings), rtol=3e-2)


@needs_gpu
@unedited
@pytest.mark.parametrize("arch", ["gpt2", "llama"])
def test_the_branches_of_a_small_steps_graph_give_what_one_stream_does(arch):
    def run(graph):
        how = {"small_step": 1e9 if graph else 0, "micro_batch_size": 3, "cuda_graph": graph}
        engine = engine_for(tiny_model(arch, n_embd=256), dtype="bfloat16", **how)
        engine.set_lr(1e-3)
        found = [torch.stack(engine.capture(train_step)(*batch(i))) for i in range(12)]
        assert not graph or engine.graphs[train_step].ahead and engine.graphs[train_step].graph
        return torch.stack(found)

    torch.testing.assert_close(run(True), run(False), rtol=5e-3, atol=0)


@needs_gpu
@unedited
def test_so_does_a_constant_of_the_models_file(monkeypatch):
    def run(fast):
        monkeypatch.setattr(speedrun, "SOFT_CAP", 15.0)
        return figures(fast, lambda _: setattr(speedrun, "SOFT_CAP", 0.1), arch="speedrun")

    torch.testing.assert_close(run(True), run(False), rtol=2e-2, atol=0)


@pytest.mark.parametrize("fast", [True, False])
def test_the_model_cannot_be_replaced_but_another_can_be_validated(fast):
    engine, other = engine_for(tiny_model(), fast), tiny_model("llama").to(DEVICE).train()
    with pytest.raises(AttributeError):
        engine.model = other

    for model in [None] * 4 + [other] * 4:
        wanted = engine_for(copy.deepcopy(model or engine.model), False).validation_loss(*batch(0))
        torch.testing.assert_close(
            engine.validation_loss(*batch(0), model=model), wanted, rtol=1e-3, atol=0
        )
    assert other.training and engine.model.training


@needs_gpu
def test_a_recording_that_fails_after_the_backward_pass_leaves_no_gradient():
    def step(engine, x, y):
        loss = engine.loss(x, y)
        engine.backward(loss)
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("this cannot be recorded")
        return engine.update()

    fast, plain = (engine_for(tiny_model(), on, cuda_graph=True) for on in (True, False))
    for i in range(4):
        found, wanted = (engine.capture(step)(*batch(i)) for engine in (fast, plain))
        torch.testing.assert_close(found, wanted, rtol=5e-3, atol=0)
    assert "cannot be recorded" in fast.fallbacks["the CUDA graph"]


@needs_gpu
def test_only_a_host_sync_in_the_function_itself_rules_out_a_graph():
    x, said = torch.ones(4, device=DEVICE), []

    def beside_a_save(t):
        saver = threading.Thread(target=x.cpu)
        if not torch.cuda.is_current_stream_capturing():
            saver.start(), saver.join()
        return t * 2

    waits, free, draws = (
        Graphed(function, lambda what, why: said.append(why))
        for function in (lambda t: t * t[0].item(), beside_a_save, lambda t: t * torch.rand(()))
    )
    for n in random.Random(0).sample(range(99), 4):
        assert (waits(x * n)[0], free(x * n)[0]) == (n * n, 2 * n)
        draws(x)
    assert free.graph and "waits for the GPU" in said[0] and "draws on the CPU" in said[1]
