"""The fast engine against the plain one, through the real train_step."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, needs_gpu, tiny_model
from engines import GPU, batch, engine_for, needs_triton, unedited
from torch.utils._python_dispatch import TorchDispatchMode

from briskgpt.data.tokenizer import load_tokenizer
from briskgpt.engine import cost
from briskgpt.engine.attention import preferring
from briskgpt.engine.device import Hardware, Plan
from briskgpt.engine.fast import engine as fast_engine
from briskgpt.engine.fast import linear, linear_cross_entropy, stacked
from briskgpt.engine.kernels import tune
from briskgpt.engine.plain import Engine
from briskgpt.engine.run.evaluate import mean_loss, to_device
from briskgpt.engine.run.retry import make_engine, retrying
from briskgpt.engine.settings import Settings
from briskgpt.errors import UserError
from briskgpt.model import gpt, llama
from briskgpt.model.load import load
from briskgpt.model.lora import add_lora, lora_layers
from briskgpt.model.token_rows import add_rows
from briskgpt.train import train_step

pytestmark = [pytest.mark.usefixtures("quick_inductor"), unedited]
COMPILE = [False, pytest.param(True, marks=pytest.mark.slow)]
DTYPE = "bfloat16" if GPU else "float32"


def outcome(engine, steps):
    """The losses and gradient norms of some steps, and how far each weight moved."""
    before = [p.detach().cpu().clone() for p in engine.model.parameters()]
    step, figures = retrying(engine, train_step), []
    for i in range(steps):
        engine.set_lr(1e-3 * (i + 1))
        figures += [float(value) for value in step(*batch(i))]
    figures.append(mean_loss(engine, engine.model, [t.cpu().numpy() for t in batch(9)], 3))
    moves = zip(engine.model.parameters(), before, strict=True)
    return torch.tensor(figures), torch.cat([(p.detach().cpu() - q).flatten() for p, q in moves])


def assert_same_training(model, compile=False, dtype=DTYPE, **changes):
    fast, steps = engine_for(copy.deepcopy(model), True, compile, dtype, **changes), 2 + 2 * GPU
    plain_changes = {k: v for k, v in changes.items() if k in ("optimizer", "grad_clip")}
    ours, moved = outcome(fast, steps)
    theirs, wanted = outcome(engine_for(copy.deepcopy(model), False, **plain_changes), steps)

    half = dtype != "float32"
    torch.testing.assert_close(ours, theirs, rtol=3e-2 if half else 1e-4, atol=0)
    # Adam turns a gradient that is only rounding, as the keys' bias has, into a full step.
    assert (moved - wanted).norm() < (0.2 if half else 0.05) * wanted.norm()
    assert fast.fallbacks.keys() <= {"the CUDA graph"}
    assert not GPU or "edited" in str(fast.fallbacks) or fast.graphs[train_step].graph
    return fast


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.mark.parametrize("compile", COMPILE)
@pytest.mark.parametrize("shape", [{"bias": True, "gelu": "tanh"}, {"bias": False}], ids=str)
def test_fast_trains_gpt2_as_plain_does(shape, compile):
    assert_same_training(tiny_model(**shape), compile)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("edited", [False, True])
def test_a_changed_block_keeps_each_kernel_that_still_fits(edited, monkeypatch):
    from briskgpt.engine.fast import fused

    if edited:
        monkeypatch.setattr(gpt.MLP, "forward", lambda m, x: m.c_proj(F.relu(m.c_fc(x)).square()))
    mlps, norms = spy(monkeypatch, fused.MLP, "apply"), spy(monkeypatch, fused._AddNorm, "apply")

    engine_for(tiny_model(), True, True, DTYPE).loss(*batch(0))

    assert (len(mlps), len(norms)) == (0 if edited else 2, 5)


@pytest.mark.parametrize("compile", COMPILE)
@pytest.mark.parametrize("arch", ["gpt2", "llama"])
def test_float16_has_the_chunked_head_and_scales_its_loss(arch, compile):
    assert assert_same_training(tiny_model(arch), compile, "float16").scaler.get_scale() > 1


def test_float16_skips_a_step_that_overflows():
    engine = engine_for(tiny_model(), True, False, "float16")
    engine.scaler.load_state_dict(engine.scaler.state_dict() | {"scale": 2.0**40})
    assert not outcome(engine, 2)[1].any()
    assert engine.scaler.get_scale() == 2.0**38
    assert not any(t.any() for state in engine.optimizers[0].state.values() for t in state.values())


@pytest.mark.parametrize(
    "changes", [{}, {"optimizer": "muon"}, {"recompute": True}, {"grad_clip": 0}], ids=str
)
@pytest.mark.parametrize("arch", ["gpt2", "llama", "speedrun"])
def test_fast_trains_as_plain_does(arch, changes):
    assert_same_training(tiny_model(arch, n_kv_head=1), **changes)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"recompute": True}], ids=str)
def test_compiled_llama_blocks_train_as_plain_does(changes):
    extras = {"qk_norm": True, "qkv_bias": True, "mlp_bias": True} if changes else {}
    assert_same_training(tiny_model("llama", n_kv_head=1, **extras), True, **changes)


def turned_back(x, cos, sin):
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos + b * sin, b * cos - a * sin], dim=-1).to(x.dtype)


ROTATIONS = {
    "as shipped": llama.rotate,
    "other mathematics": turned_back,
    "its input is read again": lambda x, *angles, rotate=llama.rotate: rotate(x, *angles) + x,
    "its input is kept": lambda x, *angles, rotate=llama.rotate: rotate(x.tanh(), *angles),
    "its gradient is shared": lambda x, *angles, rotate=llama.rotate: rotate(x, *angles) + 1,
}


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("name", ROTATIONS)
def test_rope_is_in_place_only_where_nothing_could_tell(name, monkeypatch):
    from briskgpt.engine.fast import rope

    calls = spy(monkeypatch, rope, "rotate_")
    monkeypatch.setattr(llama, "rotate", ROTATIONS[name])
    model = tiny_model("llama", n_layer=1, n_kv_head=1)
    assert_same_training(model, True, kernels=("rope",), recompute=name == "as shipped")
    assert bool(calls) == (name == "as shipped")


@needs_triton
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.slow
def test_training_can_use_our_attention(recompute, monkeypatch):
    from briskgpt.engine.kernels import attention

    calls = spy(monkeypatch, attention, "flash_attention")
    assert_same_training(tiny_model(n_layer=1), attention="triton", recompute=recompute)
    assert calls


@pytest.mark.parametrize("compile", COMPILE)
@pytest.mark.parametrize("arch", ["gpt2", "llama"])
def test_fast_trains_an_adapter_as_plain_does(arch, compile, monkeypatch):
    monkeypatch.setattr(linear, "LARGE", 2000)
    stacks = spy(monkeypatch, stacked._Stack, "apply")
    model = tiny_model(arch, n_kv_head=1, n_layer=1)
    add_lora(model, 4)
    for layer in lora_layers(model).values():
        layer.lora_B.weight.data.normal_(std=0.1)

    assert_same_training(model, compile)

    assert bool(stacks) == compile and all(stack.adapters for stack, *_ in stacks)


@pytest.mark.slow
@pytest.mark.parametrize("change", [lambda q: q.mul_(3), lambda q: q.view(-1).view(q.shape) * 3])
def test_layers_are_not_merged_where_a_slice_would_not_do(change, monkeypatch):
    rotate = llama.rotate
    monkeypatch.setattr(llama, "rotate", lambda x, *angles: rotate(change(x), *angles))
    assert_same_training(tiny_model("llama", n_layer=1), True, kernels=())


def test_logits_are_made_only_for_tokens_with_a_target(monkeypatch):
    heads = spy(monkeypatch, linear_cross_entropy.LinearCrossEntropy, "apply")
    x, y = torch.randint(50, (2, 4, 256), generator=torch.Generator().manual_seed(0))
    losses = []
    for fast in True, False:
        engine = engine_for(tiny_model(block_size=256), fast, micro_batch_size=4)
        step = retrying(engine, train_step)
        engine.set_lr(1e-3)
        for first in 200, 210, 220, 205, 100, 200, 210, 220:  # one batch needs more room
            masked = y.where(torch.arange(256) >= first, -1)
            losses += step(*to_device((x.numpy(), masked.numpy()), 4, engine.device))

    torch.testing.assert_close(losses[:16], losses[16:], rtol=5e-3 if GPU else 1e-4, atol=0)
    assert len(heads[0][0]) < 400 and all(len(x) < 850 for x, *_ in heads)


def test_targets_that_the_step_itself_adds_all_count():
    def step(engine, x, y):
        return train_step(engine, x, y.clamp_(min=0))

    x, y = (t.cpu().numpy() for t in batch(0))
    y[:, 1:] = -1
    engines = (engine_for(tiny_model(block_size=256), fast) for fast in (True, False))
    long = x.repeat(16, 1), y.repeat(16, 1)

    ours, theirs = (retrying(e, step)(*to_device(long, 3, e.device)) for e in engines)

    torch.testing.assert_close(ours, theirs, rtol=5e-3, atol=0)


def test_a_loss_near_zero_is_not_rounded_away_in_bf16():
    logits, targets = torch.eye(4, 64, device=DEVICE) * 13, torch.arange(4, device=DEVICE)
    found = linear_cross_entropy.softmax_loss(logits.bfloat16(), targets, 64, False)
    wanted = F.cross_entropy(logits.double(), targets, reduction="none")
    torch.testing.assert_close(found.double(), wanted, rtol=0.01, atol=0)


def test_the_head_in_chunks_is_the_head(monkeypatch):
    monkeypatch.setattr(linear_cross_entropy, "chunk_size", lambda *_: 7)
    assert_same_training(tiny_model())


@pytest.mark.skipif(GPU, reason="only CUDA uses out=")
@pytest.mark.parametrize("arch", ["gpt2", "speedrun"])
def test_no_result_is_written_into_a_slice_by_out_which_mps_gets_wrong(arch, monkeypatch):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = (kwargs or {}).get("out")
            assert out is None or out.nbytes == out.untyped_storage().nbytes(), function
            return function(*args, **kwargs or {})

    for module in linear_cross_entropy, fast_engine:
        monkeypatch.setattr(module, "chunk_size", lambda *_: 7)
    with Recorder():
        train_step(engine_for(tiny_model(arch), dtype="bfloat16"), *batch(0))


def test_rows_that_learn_beside_an_adapter_keep_every_speed_up(monkeypatch):
    heads = spy(monkeypatch, linear_cross_entropy.LinearCrossEntropy, "apply")
    add_lora(model := tiny_model("llama", n_layer=1), 4)
    add_rows(model, [3, 7])
    assert not assert_same_training(model).fallbacks and heads


def test_a_step_that_triton_fails_goes_on_with_no_kernels(monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    engine = engine_for(tiny_model(), True, True)
    engine.plan.triton = True
    monkeypatch.setattr(engine.forward.compiler, "module", fail)
    found, wanted = outcome(engine, 2)[0], outcome(engine_for(tiny_model(), False), 2)[0]

    torch.testing.assert_close(found, wanted, rtol=5e-3, atol=0)
    assert (
        capsys.readouterr().err == "compile falls back: RuntimeError: Failed to find C compiler\n"
    )


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True], ids=["whole", "by-block"])
def test_gpt_neox_as_transformers_writes_it_compiles(recompute):
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = GPTNeoXForCausalLM(
        GPTNeoXConfig(vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes)
    )
    fast = engine_for(
        copy.deepcopy(model), True, True, DTYPE, None if GPU else (), recompute=recompute
    )

    found, wanted = outcome(fast, 2)[0], outcome(engine_for(model, False), 2)[0]

    torch.testing.assert_close(found, wanted, rtol=3e-2 if GPU else 1e-4, atol=0)
    assert fast.fallbacks.keys() <= {"the CUDA graph", "the chunked head"}


def test_single_pass_softmax_trains_as_plain_does(monkeypatch):
    def method(*args):
        return linear_cross_entropy.single_pass(linear_cross_entropy.reference_exp, *args)

    monkeypatch.setattr(linear_cross_entropy, "chunk_size", lambda *_: 7)
    monkeypatch.setattr(fast_engine, "best_method", lambda *_: method)
    assert_same_training(tiny_model())


@needs_triton
def test_a_gluon_kernel_that_fails_to_build_is_passed_over_until_the_next_run(monkeypatch, capsys):
    def refuse():
        raise AttributeError("renamed")

    def winner(name):
        return tune.fastest("refusal", {name: refuse, "torch": lambda: None})

    card = {"is_available": True, "get_device_name": "a card", "current_device": 0}
    for function, answer in card.items():
        monkeypatch.setattr(torch.cuda, function, lambda answer=answer: answer)
    monkeypatch.setattr(torch.random, "fork_rng", nullcontext)
    monkeypatch.setattr(tune, "gpu_seconds", lambda work: 1.0)
    for _ in range(2):  # runs, of three blocks each
        monkeypatch.setattr(tune, "_winners", {})
        assert [winner("overlap") for _ in range(3)] == ["torch"] * 3
        assert capsys.readouterr().err.count("renamed") == 1
    with pytest.raises(AttributeError):
        winner("triton")


@pytest.mark.parametrize("compile", COMPILE)
def test_dropout_follows_the_seed_and_is_off_in_evaluation(compile):
    engine = engine_for(tiny_model(dropout=0.3, n_layer=1), True, compile, DTYPE)
    step, losses = retrying(engine, train_step), []
    engine.set_lr(0.0)
    for seed in 1, 2, 2, 1:  # on a GPU: two real calls, then two replays
        torch.manual_seed(seed)
        losses.append(float(step(*batch(0))[0]))
    assert losses[0] == losses[3] != losses[1] == losses[2]
    fixed = [t.cpu().numpy() for t in batch(0)]
    assert mean_loss(engine, engine.model, fixed, 3) == mean_loss(engine, engine.model, fixed, 3)


@pytest.mark.parametrize("fast", [True, False])
def test_a_step_with_no_targets_is_not_nan(fast):
    engine, (x, y) = engine_for(tiny_model(), fast), batch(0)
    engine.set_lr(1e-3)
    assert [float(v) for v in train_step(engine, x, torch.full_like(y, -1))] == [0, 0]
    assert all(p.isfinite().all() for p in engine.model.parameters())


@pytest.fixture
def fp8_wins(monkeypatch):
    """So small a model gains nothing from FP8, which is tried last."""
    for module in "fp8", "linear_cross_entropy":
        monkeypatch.setattr(
            f"briskgpt.engine.fast.{module}.fastest", lambda job, trials: list(trials)[-1]
        )


@needs_gpu
@pytest.mark.parametrize("arch", ["gpt2", "llama"])
def test_fp8_keeps_the_forward_pass_of_pretrained_weights_in_bf16(arch, fp8_wins):
    losses = []
    for pretrained in True, False:
        engine = engine_for(tiny_model(arch, n_embd=64), True, True, DTYPE, ("loss",), fp8=True)
        engine.plan.pretrained = pretrained
        x = batch(0)[0]
        losses.append(engine.loss(x, x).item())
    engine = engine_for(tiny_model(arch, n_embd=64), True, True, DTYPE, ("loss",))

    assert losses[0] == pytest.approx(engine.loss(x, x).item(), rel=1e-6)
    assert losses[1] != losses[0]


def test_a_run_is_pretrained_if_it_began_with_loaded_weights(train_tiny, tmp_path, monkeypatch):
    plans, init = [], Engine.__init__

    def noting(engine, model, s, plan, size):
        plans.append(plan)
        init(engine, model, s, plan, size)

    monkeypatch.setattr(Engine, "__init__", noting)
    for out, source in ("new", "scratch"), ("tuned", tmp_path / "new"):
        for steps, init_from in enumerate([source, "resume", "resume"], 1):
            train_tiny(f"--init_from={init_from}", f"--max_iters={steps}", out=out)

    assert [plan.pretrained for plan in plans] == [False] * 3 + [True] * 3


@needs_gpu
@pytest.mark.parametrize("arch", ["gpt2", "llama"])
def test_fp8_stays_near_bf16(arch, fp8_wins):
    engines = (
        engine_for(tiny_model(arch, n_embd=64), True, True, DTYPE, fp8=on) for on in (True, False)
    )
    ours, theirs = (outcome(engine, 4)[0] for engine in engines)
    assert not ours.equal(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0.1, atol=0)


@pytest.mark.network
def test_a_centred_head_keeps_real_gpt2s_loss_in_bf16(shared, monkeypatch):
    text = (shared / "tinyshakespeare.txt").read_text()
    tokens = torch.tensor([load_tokenizer("gpt2").encode(text[int(len(text) * 0.9) :][:400])[:65]])
    model, x, y = load("gpt2").model, tokens[:, :-1].to(DEVICE), tokens[:, 1:].to(DEVICE)
    seen, real = [], linear_cross_entropy.softmax_loss
    monkeypatch.setattr(
        linear_cross_entropy, "softmax_loss", lambda *a: seen.append(real(*a)) or seen[-1]
    )
    with torch.no_grad():
        logits = model(tokens[:, :-1])[0]
        want = F.cross_entropy(logits, tokens[0, 1:], reduction="none")
        uncentred = F.cross_entropy(logits.bfloat16().float(), tokens[0, 1:], reduction="none")
        engine_for(model, True, dtype="bfloat16").validation_loss(x, y)
    assert (seen[0].cpu() - want).abs().mean() < 0.04 < (uncentred - want).abs().mean()


def test_a_sequence_that_cannot_fit_is_refused_with_what_would():
    s, plan = Settings(block_size=16, init_from="gpt2"), Plan("cpu", "float32", True, False)
    with pytest.raises(
        UserError, match="one sequence.*--recompute=True, --lora_rank.*--block_size"
    ):
        make_engine(tiny_model(), s, plan, Hardware("cpu", "", memory=1000))


@pytest.mark.parametrize(
    ("rows", "most", "size"), [(32, 64, 32), (480, 64, 60), (32, 20, 16), (37, 10, 10)]
)
def test_micro_batches_are_as_even_as_can_be(rows, most, size):
    assert cost.even_split(rows, most) == size


@pytest.mark.parametrize("compile", COMPILE)
@pytest.mark.parametrize("arch", ["gpt2", "llama"])
def test_fast_drops_out_wherever_plain_does(arch, compile):
    """One seed draws the same masks on both, so a dropout that is skipped changes the loss."""
    losses = []
    for fast in True, False:
        model = tiny_model(arch, dropout=0.3, n_layer=1)
        engine = engine_for(model, fast, compile and fast, "float32", attention="math")
        torch.manual_seed(0)
        with preferring("math"):
            losses.append(engine.loss(*batch(0)).item())
    assert losses[0] == pytest.approx(losses[1], rel=5e-4 if GPU else 1e-5)


@needs_gpu
def test_recompute_with_dropout_runs_with_no_graph():
    engine = engine_for(tiny_model(dropout=0.5), recompute=True)
    assert outcome(engine, 4)[0].isfinite().all()
    assert "random draws" in engine.fallbacks["the CUDA graph"]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "program"), [(0.2, "the model"), (0.5, "Block")])
def test_a_small_step_with_no_graph_is_compiled_whole_or_by_block(size, program, quick_inductor):
    model, (x, y) = tiny_model(), batch(0)
    fast, reference = engine_for(model, True, True), engine_for(copy.deepcopy(model), False)
    fast.small_step = fast.forward.size(model, x) / size
    fast.forward.launch_bound = True

    for engine in fast, reference:
        engine.backward(engine.loss(x, y))

    assert list(fast.forward.compiler.programs) == [(program, True)] and not fast.fallbacks
    for ours, theirs in zip(model.parameters(), reference.model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-2, atol=1e-2)


@pytest.mark.slow
def test_a_short_run_compiles_nothing_to_evaluate():
    engine, reference = engine_for(tiny_model(), True, True), engine_for(tiny_model(), False)
    engine.plan.brief = True

    found, wanted = (each.validation_loss(*batch(0)) for each in (engine, reference))

    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=0)
    assert "compiler" not in vars(engine.forward)
