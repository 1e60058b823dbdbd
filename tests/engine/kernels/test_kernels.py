"""Each kernel against its reference: in bf16 on a GPU, else in fp32 in Triton's interpreter."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, needs_gpu
from torch import nn

from briskgpt.engine.attention import bounds_of, formula
from briskgpt.engine.fast import linear_cross_entropy
from briskgpt.engine.fast.linear import bias_gradient, join
from briskgpt.engine.fast.stacked import reference_gradients, reference_merge
from briskgpt.engine.kernels.tune import can_overlap
from briskgpt.model import generate, llama

pytest.importorskip("triton")
from briskgpt.engine.fast import fp8_head  # noqa: E402
from briskgpt.engine.fast.fused import (  # noqa: E402
    MLP,
    GatedMLP,
    add_norm,  # noqa: E402
)
from briskgpt.engine.fast.rope import Rotate  # noqa: E402
from briskgpt.engine.kernels import attention, decode, gelu, lora, loss, pick, quantise, swiglu  # noqa: E402

DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
pytestmark = pytest.mark.filterwarnings("ignore:invalid value")  # numpy, in the interpreter
needs_hopper = pytest.mark.skipif(not can_overlap(DTYPE), reason="needs a Hopper GPU")


def draw(*shape, scale=1.0, dtype=DTYPE):
    return (scale * torch.randn(*shape, device=DEVICE)).to(dtype).requires_grad_()


def weight(*shape, scale=1.0):
    return nn.Parameter(draw(*shape, scale=scale).float())


def exact(*tensors):
    return [t.detach().double().requires_grad_() for t in tensors]


def agree(ours, theirs, tolerance=1e-2 if DEVICE == "cuda" else 2e-4):
    for a, b in zip(ours, theirs, strict=True):
        assert a.shape == b.shape
        assert (a.double() - b).norm() <= tolerance * b.norm() + 1e-5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", dict.fromkeys([DTYPE, torch.float32]), ids=str)
@pytest.mark.parametrize(("T", "D"), [(1, 16), (33, 16), (128, 32), (200, 16), (77, 64)])
def test_flash_attention_is_the_formula(T, D, dtype):
    qkv, dy = draw(2, T, 3, 2, D, dtype=dtype), draw(2, 2, T, D, dtype=dtype)
    (reference,) = exact(qkv)

    y = attention.flash_attention(*qkv.permute(2, 0, 3, 1, 4))
    want = formula(*reference.permute(2, 0, 3, 1, 4))

    agree([y], [want])
    agree(torch.autograd.grad(y, qkv, dy), torch.autograd.grad(want, reference, dy.double()))


@pytest.mark.parametrize(("B", "T"), [(6, 33), (1, 128)])
def test_flash_attention_shares_a_head_of_keys_among_its_group(B, T):
    qkv, dy = draw(B, T, 8, 16), draw(B, 4, T, 16)
    (reference,) = exact(qkv)

    y = attention.flash_attention(*qkv.transpose(1, 2).split([4, 2, 2], 1))
    q, k, v = reference.transpose(1, 2).split([4, 2, 2], 1)
    want = formula(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))

    agree([y], [want])
    agree(torch.autograd.grad(y, qkv, dy), torch.autograd.grad(want, reference, dy.double()))


def test_add_norm_without_centring_is_rms_norm():
    x, branch, gain, dy = draw(9, 40), draw(9, 40), weight(40), draw(9, 40)
    references = exact(x, branch, gain)
    want = F.rms_norm(references[0] + references[1], [40], references[2], 0.1)

    y = add_norm(x, branch, None, gain, None, 0.1, centre=False)[1]

    agree([y], [want])
    agree(
        torch.autograd.grad(y, [x, branch, gain], dy),
        torch.autograd.grad(want, references, dy.double()),
    )


def gated_mlp(x, up, up_bias, down, down_bias):
    gate, up = F.linear(x, up, up_bias).chunk(2, 1)
    return F.linear(F.silu(gate) * up, down, down_bias)


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=needs_hopper)])
@pytest.mark.parametrize("biased", [False, True])
def test_the_gated_mlp_is_linear_swiglu_linear(fused, biased):
    x, up, down = draw(21, 24), weight(592, 24, scale=0.3), weight(24, 296, scale=0.1)
    inputs = [x, up, down, weight(24)] + [weight(592)] * biased
    references, dy = exact(*inputs), draw(21, 24)

    def in_order(x, up, down, down_bias, up_bias=None):
        return x, up, up_bias, down, down_bias

    want = gated_mlp(*in_order(*references))
    y = GatedMLP.apply(*in_order(*inputs), (fused, fused))

    agree([y], [want])
    agree(torch.autograd.grad(y, inputs, dy), torch.autograd.grad(want, references, dy.double()))


@needs_hopper
@pytest.mark.parametrize(("M", "W", "C"), [(8200, 1544, 576), (4096, 2048, 64)])
@torch.no_grad()
def test_overlapped_swiglu_is_right_in_every_value_over_many_tiles_a_program(M, W, C):
    x, up, down = draw(M, C), draw(2 * W, C, scale=C**-0.5), draw(C, W, scale=C**-0.5)
    gate_up = x @ up.T

    got, want = (
        (*swiglu.matmul_forward(x, up, fused), *swiglu.matmul_backward(x, down, gate_up, fused))
        for fused in (True, False)
    )

    torch.testing.assert_close(got, want, rtol=0.03, atol=0.02)


@pytest.mark.parametrize("tile", [*lora.TILES, "torch"], ids=str)
@pytest.mark.parametrize(("sizes", "rank"), [([40], 3), ([130, 24, 24], 16), ([64, 64], 8)])
@pytest.mark.parametrize("inputs", [24, 64, 136])
def test_the_adapters_gradients_are_autograds(inputs, sizes, rank, tile):
    x, dy = draw(300, inputs), draw(300, sum(sizes))
    A, B = draw(len(sizes) * rank, inputs), draw(sum(sizes), rank)
    references = exact(A, B)
    layers = zip(references[0].split(rank), references[1].split(sizes), strict=True)
    y = torch.cat([0.7 * x.double() @ a.T @ b.T for a, b in layers], 1)

    way = reference_gradients if tile == "torch" else partial(lora.adapter_gradients, tile)

    agree(way(x, dy, A, B, sizes, 0.7), torch.autograd.grad(y, references, dy.double()))


@pytest.mark.parametrize("merge", [lora.merge, reference_merge])
@pytest.mark.parametrize("rank", [3, 16, 40])
@torch.no_grad()
def test_merging_an_adapter_is_addmm(rank, merge):
    W, A, B = draw(70, 136), weight(rank, 136), weight(70, rank)
    outs = [torch.full_like(t, torch.nan, dtype=DTYPE) for t in (W, A, B)]

    merge(W, A, B, 0.7, outs)

    agree(outs, [torch.addmm(*exact(W, B, A), alpha=0.7), *exact(A, B)])


@pytest.mark.parametrize("D", [6, 64])
def test_rope_in_place_is_rotate_and_leaves_its_neighbours_alone(D):
    qkv, dy = draw(2, 37, 5, D), draw(2, 3, 37, D).transpose(1, 2).detach()
    angles = 9 * torch.randn(37, 1, D // 2, device=DEVICE)
    (reference,) = exact(qkv)
    want = llama.rotate(reference[:, :, 1:4], angles.cos(), angles.sin())
    gradient = torch.autograd.grad(want, reference, dy.double())

    y = Rotate.apply(qkv[:, :, 1:4], angles.cos(), angles.sin())

    agree([y, qkv[:, :, ::4]], [want, reference[:, :, ::4]])
    agree(torch.autograd.grad(y, qkv, dy), gradient)


@pytest.mark.parametrize("lengths", [[1] * 9, [5, 64, 1, 70], [64, 64, 3], [130, 7]], ids=str)
def test_flash_attention_of_packed_examples_is_that_of_each_alone(lengths):
    orders = lengths, lengths[::-1]
    positions = torch.stack([torch.cat([torch.arange(n) for n in order]) for order in orders])
    bounds, T = bounds_of(positions.to(DEVICE)), sum(lengths)
    qkv, dy = draw(3, 2, 1, T, 16), draw(2, 1, T, 16)
    (reference,) = exact(qkv)

    y = attention.flash_attention(*qkv, *bounds)
    alone = [[formula(*one) for one in reference[:, b].split(orders[b], 2)] for b in (0, 1)]
    want = torch.stack([torch.cat(sequence, 1) for sequence in alone])

    agree([y], [want])
    if max(lengths) > 1:  # else the gradients of q and k are only rounding
        agree(torch.autograd.grad(y, qkv, dy), torch.autograd.grad(want, reference, dy.double()))


@pytest.mark.parametrize("function", [loss.softmax_loss, linear_cross_entropy.softmax_loss])
@pytest.mark.parametrize(("V", "width"), [(65, 128), (50, 50), (9001, 9088), (50257, 50304)])
def test_fused_loss_is_cross_entropy_whatever_the_padding_holds(function, V, width):
    logits = draw(3, width, scale=3).detach()
    logits[:, V:] = 1e4
    targets = torch.tensor([V - 1, 0, -1], device=DEVICE)
    (reference,) = exact(logits[:, :V])
    want = F.cross_entropy(reference, targets, ignore_index=-1, reduction="none")
    want.sum().backward()

    losses = function(logits, targets, V, True)

    agree([losses, logits[:2, :V]], [want, reference.grad[:2]])
    assert not logits[:, V:].any() and (function is not loss.softmax_loss or not logits[2].any())


@pytest.mark.parametrize("C", [24, 768])
@pytest.mark.parametrize("extras", [True, False])
def test_add_norm_is_add_then_layer_norm(C, extras):
    layer = nn.LayerNorm(C, bias=extras)
    layer.weight, layer.bias = weight(C), weight(C) if extras else None
    x, branch, bias = draw(3, 7, C), draw(3, 7, C), weight(C)
    grads = draw(2, 3, 7, C).unbind()
    rx, rbranch, rbias, gain = exact(x, branch, bias, layer.weight)
    shift = exact(layer.bias)[0] if extras else None
    total = rx + rbranch + rbias if extras else rx * 1
    want = total, F.layer_norm(total, [C], gain, shift)
    torch.autograd.backward(want, [g.double() for g in grads])

    added = (branch, bias) if extras else (None, None)
    got = add_norm(x, *added, layer.weight, layer.bias, layer.eps)
    torch.autograd.backward(got, grads)

    agree([*got, x.grad, layer.weight.grad], [*want, rx.grad, gain.grad])
    if extras:
        agree([branch.grad, bias.grad, layer.bias.grad], [rbranch.grad, rbias.grad, shift.grad])


@pytest.mark.parametrize(
    "config", [*gelu.TILES, "torch", pytest.param("overlap", marks=needs_hopper)], ids=str
)
@pytest.mark.parametrize("curve", ["tanh", "none"])
def test_fused_mlp_is_linear_gelu_linear(curve, config):
    weights = weight(200, 72, scale=0.3), weight(200), weight(72, 200, scale=0.1), weight(72)
    x, dy = draw(150, 72), draw(150, 72)
    rx, *rw = exact(x, *weights)
    want = F.linear(F.gelu(F.linear(rx, *rw[:2]), approximate=curve), *rw[2:])
    want.backward(dy.double())

    got = MLP.apply(x, *weights, curve, (config, config))
    got.backward(dy)

    agree([got, x.grad, *(w.grad for w in weights)], [want, rx.grad, *(w.grad for w in rw)])


@needs_hopper
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("M", "N", "K"), [(1, 8, 8), (20001, 776, 200), (777, 20008, 448)])
def test_overlapped_gelu_is_right_in_every_value_over_many_tiles_a_program(M, N, K, backward):
    x, w, kept = (draw(*shape).detach() for shape in ((M, K), (N, K), (M, N)))
    w = (w.T.contiguous() if backward else w.T) / K**0.5
    results = []
    for config in "torch", "overlap", "overlap":
        left = kept.clone()
        results.append((gelu.gelu_matmul(x, w, left, None, "tanh", backward, config), left))
    torch.testing.assert_close(results[1], results[0], rtol=0.02, atol=0.02)
    torch.testing.assert_close(results[2], results[1], rtol=0, atol=0)


EXP = [
    linear_cross_entropy.reference_exp,
    pytest.param(linear_cross_entropy.fused_exp, marks=needs_hopper),
]


def single_pass(exp, x, W, V, targets, size):
    dx = torch.empty_like(x)
    chunks = zip(x.split(size), targets.split(size), dx.split(size), strict=True)
    losses, dW, factors = linear_cross_entropy.single_pass(exp, chunks, W, V, True, True)
    return torch.cat(losses), dx * factors, dW


@pytest.mark.parametrize("function", EXP)
@pytest.mark.parametrize(("V", "width"), [(65, 128), (512, 512), (50257, 50304)])
def test_single_pass_softmax_is_cross_entropy_whatever_the_padding_holds(function, V, width):
    x, W = draw(300, 32).detach(), draw(width, 32, scale=0.2).detach()
    W[V:], targets = 100, torch.randint(V, (300,), device=DEVICE)
    targets[:2] = torch.tensor([-1, V - 1])
    rx, rW = exact(x, W[:V])
    want = F.cross_entropy(rx @ rW.T, targets, ignore_index=-1, reduction="none")
    want.sum().backward()

    losses, dx, dW = single_pass(function, x, W, V, targets, 160)

    agree([losses, dx, dW[:V]], [want, rx.grad, rW.grad])
    assert not (losses[0] or dx[0].any() or dW[V:].any())


@pytest.mark.parametrize("function", EXP)
@pytest.mark.parametrize("lead", [-8, 40, 128, 1000, torch.nan])
@pytest.mark.parametrize("level", [-120, 0, 120])
def test_bf16_holds_odds_of_e_to_the_131_and_longer_ones_count_as_those(function, level, lead):
    """The target's logit is `level`, and its one rival's is `lead` more."""
    x, W = (torch.zeros(n, 16, device=DEVICE, dtype=torch.bfloat16) for n in (1, 128))
    x[0, :2], W[0, 0], W[1, 1] = torch.tensor([level, level + lead]), 1, 1
    gap = (x[0, 1].double() - level).clamp(max=131.7)

    loss, dx, dW = single_pass(function, x, W, 2, torch.tensor([0], device=DEVICE), 1)

    pull = gap.sigmoid()
    want = torch.stack([F.softplus(gap), -pull, pull, pull * x[0, 1]])
    got = torch.stack([loss[0], dx[0, 0], dx[0, 1], dW[1, 1]]).double()
    torch.testing.assert_close(got, want, rtol=0.03, atol=0, equal_nan=True)


def test_the_fit_to_exact_gelu_is_far_within_bf16s_rounding():
    x = torch.linspace(-30, 30, 60001, dtype=torch.float64)
    (a, b, c), square = gelu.CURVES["none"], (x * x).clamp(max=50)
    fit = x * (1 + torch.tanh(x * (a + square * (b + square * c)))) / 2
    assert (fit - F.gelu(x)).abs().max() < 3e-5


@pytest.mark.parametrize("side_by_side", [True, False])
def test_join_is_cat_and_a_bias_gradient_its_column_sums(side_by_side):
    whole = draw(139, 3 * 41).detach()
    parts = [part if side_by_side else part.clone() for part in whole.chunk(3, -1)]

    joined = join(parts)
    total = bias_gradient(joined, True)

    assert joined.equal(whole)
    assert (joined.data_ptr() == whole.data_ptr()) == side_by_side
    agree([total], [whole.double().sum(0)])


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("K", "curve"), [(40, "tanh"), (40, "none"), (1100, ""), (3100, "")])
def test_decode_linear_is_norm_linear_gelu_add(rows, K, curve):
    layer, before = nn.Linear(K, 20, device=DEVICE, dtype=DTYPE), nn.LayerNorm(K)
    before.weight, before.bias = nn.Parameter(draw(K)), nn.Parameter(draw(K))
    x, residual = draw(rows, 1, K), draw(rows, 1, 20)
    middle = layer(before(x))
    want = residual + (F.gelu(middle, approximate=curve) if curve else middle)

    norm = decode.Norm(before.weight, before.bias, before.eps)
    agree([decode.linear(x, layer.weight, layer.bias, norm, curve, residual)], [want.double()])
    agree([decode.linear(x, layer.weight, layer.bias)], [layer(x).double()])


@pytest.mark.parametrize("length", [0, 5, 300])
def test_decode_attention_remembers_and_attends(length):
    q, k, v = draw(2, 4, 1, 16), draw(2, 2, 1, 16), draw(2, 2, 1, 16)
    memory = draw(2, 2, 2, 310, 16).detach()
    keys, values = (
        torch.cat([m[:, :, :length], t], 2) for m, t in zip(memory, (k, v), strict=True)
    )

    y = decode.attend(q, k, v, memory, torch.tensor([length], device=DEVICE))

    agree([y], [F.scaled_dot_product_attention(*exact(q, keys, values), enable_gqa=True)])
    assert memory[:, :, :, : length + 1].equal(torch.stack([keys, values]))


def picked(logits, how):
    seeds = torch.empty(len(logits), dtype=torch.long, device=DEVICE).random_()
    return pick.pick(logits, how.temperature, how.top_k, seeds)


@pytest.mark.parametrize("k", [0, 1, 7, 200, 10**6])
@pytest.mark.parametrize(("V", "temperature"), [(50, 0.8), (9001, 5.0), (9001, 1e-30)])
def test_the_picked_token_is_among_the_k_likeliest(V, temperature, k):
    logits = draw(6, V + 47).detach()
    logits[:, V:], logits[:, :5] = 1e4, -torch.inf
    allowed = 1 if temperature < 1e-9 else min(k or V, V - 5)

    tokens = picked(logits[:, :V], generate.Sampling(temperature, k))

    assert tokens.max() < V
    assert (logits.gather(1, tokens) >= logits[:, :V].topk(allowed).values[:, -1:]).all()


@pytest.mark.parametrize("function", [generate.pick, picked])
@pytest.mark.slow
def test_tokens_are_picked_as_often_as_the_softmax_of_the_k_likeliest_says(function, monkeypatch):
    monkeypatch.setattr(pick, "LANES", 2)  # the likeliest two share a lane, and many draws repeat
    count = 40000 if DEVICE == "cuda" else 400
    logits = torch.tensor([0.5, 2.0, 0.0, 1.0, 0.25], device=DEVICE)
    tokens = function(logits.repeat(count, 1), generate.Sampling(temperature=2.0, top_k=3))
    shares = tokens.flatten().bincount(minlength=5) / count
    want = (logits[[0, 1, 3]] / 2).softmax(0)
    assert not shares[[2, 4]].any() and (shares[[0, 1, 3]] - want).abs().max() < 1.6 / count**0.5


def test_each_pick_moves_its_seed_on():
    logits, seeds = torch.zeros(1, 999, device=DEVICE), torch.tensor([5], device=DEVICE)
    assert len({pick.pick(logits, 1.0, 0, seeds).item() for _ in range(4)}) == 4


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("count", [1, 40])
def test_picking_from_logits_that_are_not_finite_ends(value, count):
    logits = torch.arange(40.0, device=DEVICE)[None]
    logits[:, -count:] = value
    assert 0 <= picked(logits, generate.Sampling(top_k=3)).item() < 40


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("outlier", [False, True])
@pytest.mark.parametrize("how", ["plain", "swiglu", "its gradient"])
@pytest.mark.parametrize("sampled", [False, True])
@torch.no_grad()
def test_quantising_is_division_and_rounding_in_both_layouts(sampled, how, outlier, monkeypatch):
    if sampled:
        monkeypatch.setattr(quantise, "LARGE", 0)
    x, d_hidden = draw(272, 160), draw(272, 80) if how == "its gradient" else None
    x[200] *= 40 if outlier else 1  # outside the sample
    want = x if how == "plain" else swiglu.forward(x)
    if d_hidden is not None:
        want = swiglu.backward(x, d_hidden.clone())

    how = {"gated": how != "plain", "d_hidden": d_hidden}
    sums = None if how["gated"] else torch.zeros(160, device=DEVICE)

    (plain, scale), (transposed, _) = quantise.quantise(x, quantise.E4M3, sums=sums, **how)
    (nothing, _), (alone, _) = quantise.quantise(x, quantise.E4M3, plain=False, **how)

    assert 100 < want.abs().max() / scale < 448 * (1 + 2**-7)  # e4m3's largest, to a step of bf16
    assert plain.float().equal(transposed.float().T)
    assert nothing is None and alone.float().equal(transposed.float())
    if sums is not None:
        agree([sums], [x.double().sum(0)])
    assert quantise.transpose(plain).float().equal(transposed.float())
    if DEVICE == "cuda":  # the interpreter rounds to FP8 wrongly
        torch.testing.assert_close(
            plain.float() * scale, want.float(), rtol=1 / 14, atol=scale.item() / 500
        )


@needs_gpu
@pytest.mark.parametrize("pretrained", [False, True])
def test_fp8_gated_mlp_is_near_the_bf16_one(pretrained):
    from briskgpt.engine.fast.fp8 import GatedMLP8

    inputs = x, up, down = draw(144, 80), weight(416, 80, scale=0.1), weight(80, 208, scale=0.1)
    references, dy = exact(*inputs), draw(144, 80, scale=1e-3)
    want = gated_mlp(*references[:2], None, references[2], None)

    got = GatedMLP8.apply(x, up, None, down, None, (False, False), pretrained)

    ours = [got, *torch.autograd.grad(got, inputs, dy)]
    agree(ours, [want, *torch.autograd.grad(want, references, dy.double())], tolerance=0.12)


@needs_gpu
@pytest.mark.parametrize("pretrained", [False, True])
def test_fp8_linear_is_near_the_bf16_one(pretrained):
    from briskgpt.engine.fast.fp8 import Linear8

    x, w, b, dy = draw(144, 80), weight(48, 80), weight(48), draw(144, 48)
    rx, rw, rb = exact(x, w, b)
    want = F.linear(rx, rw, rb)
    want.backward(dy.double())

    got = Linear8.apply(x, w, b, (), pretrained)
    got.backward(dy)

    agree([got, x.grad, w.grad, b.grad], [want, rx.grad, rw.grad, rb.grad], tolerance=0.08)


@needs_gpu
@pytest.mark.parametrize("pretrained", [False, True])
def test_fp8_mlp_is_near_the_bf16_one(pretrained):
    from briskgpt.engine.fast.fp8 import MLP8

    weights = weight(208, 80, scale=0.1), weight(208), weight(80, 208, scale=0.1), weight(80)
    x, dy = draw(144, 80), draw(144, 80, scale=1e-3)
    rx, *rw = exact(x, *weights)
    want = F.linear(F.gelu(F.linear(rx, *rw[:2])), *rw[2:])
    want.backward(dy.double())

    got = MLP8.apply(x, *weights, "none", gelu.TILES[:1] * 2, pretrained)
    got.backward(dy)

    ours, theirs = (
        [got, x.grad, *(w.grad for w in weights)],
        [want, rx.grad, *(w.grad for w in rw)],
    )
    agree(ours, theirs, tolerance=0.12)


@pytest.mark.parametrize(("distinct", "tolerance"), [(20, 0.001), (150, 0.101)])
def test_a_sample_of_the_vocabulary_is_unbiased_and_has_the_targets_that_fit(distinct, tolerance):
    weights, total = torch.ones(310, device=DEVICE), torch.zeros(310, device=DEVICE)
    weights[:distinct], weights[300:] = 1 + fp8_head.TARGET_WEIGHT, 0

    for draws in torch.rand(3000, 310, device=DEVICE):
        order, worth = fp8_head.sample_columns(weights, draws, 100)
        total[order[:100]] += worth[:, 0] / 3000

    assert order[300:].tolist() == list(range(300, 310))
    assert total[:distinct].tolist() == pytest.approx([1] * distinct, abs=tolerance)
    assert total[distinct:300].mean().item() == pytest.approx(1, abs=0.1)


@needs_gpu
@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize("fewest", [256, 4096])
def test_the_mean_of_fp8_heads_is_near_cross_entropy(pretrained, fewest, monkeypatch):
    monkeypatch.setattr(fp8_head, "FEWEST", fewest)
    monkeypatch.setattr(linear_cross_entropy, "chunk_size", lambda *_: 96)
    inputs, targets = (draw(144, 80), weight(1000, 80, scale=0.3)), torch.randint(-1, 1000, [144])
    targets[:9] = -1
    x, W = references = exact(*inputs)
    want = F.cross_entropy(x @ W.T, targets.cuda(), ignore_index=-1, reduction="sum")
    method, head = (
        partial(fp8_head.head_in_fp8, pretrained),
        linear_cross_entropy.LinearCrossEntropy,
    )

    got = sum(head.apply(*inputs, targets.cuda(), method, True) for _ in range(200)) / 200

    agree([got], [want])
    agree(torch.autograd.grad(got, inputs), torch.autograd.grad(want, references), tolerance=0.15)


@pytest.mark.parametrize("V", [50, 9000])
def test_the_loss_kernel_takes_a_soft_cap(V):
    inputs = draw(7, 16), weight(V, 16, scale=2)
    targets = torch.tensor([3, -1, 0, V - 1, 9, 9, 20], device=DEVICE)
    x, W = references = exact(*inputs)
    want = F.cross_entropy(5 * (x @ W.T / 5).tanh(), targets, ignore_index=-1, reduction="sum")
    method = partial(linear_cross_entropy.through_logits, True)

    got = linear_cross_entropy.LinearCrossEntropy.apply(*inputs, targets, method, True, 5.0)

    agree([got], [want])
    wanted = torch.autograd.grad(want, references)
    for again in True, False:  # the first is for a second derivative
        found = torch.autograd.grad(got, inputs, create_graph=again)
        agree(found, wanted, tolerance=3e-2 if DEVICE == "cuda" else 2e-4)
