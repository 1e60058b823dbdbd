"""The GPU's sampler (fixed shapes, fused kernels) against cropping with no cache."""

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, needs_gpu, tiny_model
from engines import unedited
from torch import nn

from briskgpt.engine.inference.decode import Decoder
from briskgpt.engine.inference.fused import fused_logits
from briskgpt.model import generate, gpt
from briskgpt.model.generate import Sampling

KERNELS = [False, pytest.param(True, marks=pytest.mark.slow)]


def text(decoder, prompt, samples, count, how):
    chunks = list(decoder.generate(prompt, samples, count, how))
    return [sum((chunk[i] for chunk in chunks), []) for i in range(samples)]


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("arch", "qwen"), [("gpt2", False), ("llama", False), ("llama", True)])
def test_greedy_text_is_that_of_cropping_with_no_cache(arch, qwen, kernels):
    extras = {"qk_norm": True, "qkv_bias": True, "mlp_bias": True} if qwen else {}
    model = tiny_model(arch, n_layer=1, n_kv_head=1, block_size=6, **extras)
    with torch.no_grad():
        for block_weight in (p for name, p in model.named_parameters() if "proj" in name):
            block_weight *= 8  # or the tied head just repeats its input
    decoder = Decoder(model, DEVICE, torch.float32, kernels=kernels, static=True)
    assert decoder.kernels == kernels and fused_logits(model, 1)
    prompts = [[3], [4, 1, 2, 9, 8, 7], list(range(9)), [1, 2, 3]]
    for prompt in (
        prompts[-1:] if kernels and DEVICE == "cpu" else prompts
    ):  # an interpreter is slow
        want = list(prompt)
        for _ in range(8):
            want.append(int(model(torch.tensor([want[-6:]]))[0, -1].argmax()))
        assert text(decoder, prompt, 1, 8, Sampling(temperature=0)) == [want[len(prompt) :]]
    assert len(set(want)) > 3


def test_samples_in_a_batch_differ_and_follow_the_seed():
    decoder, how = (
        Decoder(tiny_model(), DEVICE, torch.float32, static=True),
        Sampling(vocab_size=20),
    )
    draws = []
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        draws.append(text(decoder, [1, 2], 3, 70, how))
    assert draws[0] == draws[2] != draws[1]
    assert draws[0][0] != draws[0][1] and len(draws[0][0]) == 70
    assert max(map(max, draws[0])) < 20


@needs_gpu
@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("samples", [1, 10, 20])
@pytest.mark.parametrize("arch", ["gpt2", "llama", "speedrun"])
def test_in_bf16_each_greedy_token_is_a_likeliest_one_of_fp32s(arch, samples, kernels):
    model = tiny_model(arch, n_kv_head=1, n_embd=128, block_size=512, vocab_size=1000)
    decoder = Decoder(model, DEVICE, torch.bfloat16, kernels=kernels)
    tokens = torch.tensor([[1, 2, 3] + text(decoder, [1, 2, 3], samples, 400, Sampling(0))[-1]])
    logits = model(tokens[:, :-1])[0, 2:]
    assert (logits.max(-1).values - logits.gather(1, tokens[:, 3:].T)[:, 0]).max() < 0.1
    assert all(loop.step.graph for loop in decoder.loops.values()) and decoder.loops


def sharp_model(**shape):
    model = tiny_model(n_layer=1, **shape)
    with torch.no_grad():
        for weight in (p for name, p in model.named_parameters() if ".c_" in name):
            weight *= 8
    return model


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    return [tokens[len(prompt) :]]


def sliding_window(attn, x, cache=None):
    q, k, v = (t.unflatten(2, (2, 16)).transpose(1, 2) for t in attn.c_attn(x).chunk(3, -1))
    if cache is None:
        mask = x.new_ones(x.shape[1], x.shape[1], dtype=torch.bool).tril().triu(-3)
        y = F.scaled_dot_product_attention(q, k, v, mask)
    else:
        y = cache.attend(attn, q, k, v)
    return attn.c_proj(y.transpose(1, 2).flatten(2))


def banned_and_capped(model, tokens, cache=None):
    logits = model.lm_head(model.transformer(tokens, cache))
    logits[..., ::2] = -torch.inf
    return 30 * torch.tanh(logits / 30)


def keys_in_fp32(attn, x, cache=None):
    q, k, v = (t.unflatten(2, (2, 16)).transpose(1, 2) for t in attn.c_attn(x).chunk(3, -1))
    k = k * torch.ones(16, device=x.device)
    if cache is None:
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    else:
        y = cache.attend(attn, q, k, v)
    return attn.c_proj(y.transpose(1, 2).flatten(2))


@unedited
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("arch", ["gpt2", "llama", "speedrun", "mixed"])
def test_in_half_precision_a_token_is_a_likeliest_one_past_the_context_too(
    arch, static, monkeypatch
):
    if arch == "mixed":
        monkeypatch.setattr(gpt.Attention, "forward", keys_in_fp32)
    model = tiny_model(arch.replace("mixed", "gpt2"), block_size=8)
    decoder = Decoder(model, DEVICE, torch.bfloat16, static=static)

    tokens = [1, 2, 3] + text(decoder, [1, 2, 3], 1, 8, Sampling(0))[0]

    for i in range(3, len(tokens)):
        logits = model.cpu()(torch.tensor([tokens[:i][-8:]]))[0, -1]
        assert logits.max() - logits[tokens[i]] < 0.1
    assert decoder.cached and decoder.shipped == (arch != "mixed")
    assert all(p.dtype == torch.float32 for p in model.parameters())


def test_logits_far_from_zero_keep_their_precision_in_bf16():
    model = tiny_model().requires_grad_(False)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight - 3)
    model.transformer.ln_f.bias += 1
    tokens = torch.tensor([[1, 2, 3]])
    wanted = model(tokens)[:, -1]

    found = Decoder(model, DEVICE, torch.bfloat16).model.next_logits(tokens.to(DEVICE)).cpu()

    assert wanted.max() < -80 and (found - wanted).abs().max() < 1
    torch.testing.assert_close(found.log_softmax(-1), wanted.log_softmax(-1), atol=0.03, rtol=0)


def squared_relu(mlp, x):
    return mlp.c_proj(F.relu(mlp.c_fc(x)).square())


@pytest.mark.parametrize(
    ("kind", "forward", "cached"),
    [
        (gpt.Attention, sliding_window, False),
        (gpt.GPT, banned_and_capped, True),
        (gpt.MLP, squared_relu, True),
    ],
)
def test_an_edit_to_the_model_reaches_sampling(kind, forward, cached, monkeypatch, capsys):
    model = sharp_model()
    unedited = greedy(model, [1, 2], 10)
    monkeypatch.setattr(kind, "forward", forward)
    wanted = greedy(model, [1, 2], 10)
    decoder = Decoder(model, DEVICE, torch.float32, kernels=True, static=True)

    assert text(decoder, [1, 2], 1, 10, Sampling(0)) == wanted != unedited
    assert ("no KV cache" not in capsys.readouterr().err) == cached


def test_a_layer_that_was_replaced_by_another_of_torchs_reaches_sampling():
    model = sharp_model()
    unedited = greedy(model, [1, 2], 4)
    model.transformer.h[0].mlp.gelu = nn.LayerNorm(128)
    decoder = Decoder(model, DEVICE, torch.float32, kernels=True, static=True)

    assert text(decoder, [1, 2], 1, 4, Sampling(0)) == greedy(model, [1, 2], 4) != unedited


def test_an_edit_to_the_drawing_of_a_token_reaches_sampling(monkeypatch):
    def least_likely(logits, how):
        return logits.argmin(-1, keepdim=True)

    monkeypatch.setattr(generate, "pick", least_likely)
    model = sharp_model()
    wanted = greedy(lambda tokens: -model(tokens), [1, 2], 6)
    decoder = Decoder(model, DEVICE, torch.float32, kernels=True, static=True)

    assert text(decoder, [1, 2], 1, 6, Sampling()) == wanted


def test_a_module_that_returns_a_tuple_and_takes_no_cache_samples():
    class Mean(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(20, 20)

        def forward(self, tokens):
            return self.table(tokens).cumsum(1), None

    model = Mean()
    wanted = greedy(lambda tokens: model(tokens)[0], [1, 2], 6)

    assert text(Decoder(model, DEVICE, torch.float32, 16), [1, 2], 1, 6, Sampling(0)) == wanted


def test_the_repetition_penalty_is_the_same_with_both_caches():
    how = Sampling(0, repetition_penalty=9.0)
    decoders = (Decoder(tiny_model(), DEVICE, torch.float32, static=on) for on in (False, True))

    plain, static = (text(decoder, [1, 2], 1, 20, how) for decoder in decoders)

    assert plain == static and len({1, 2, *plain[0]}) > 15


@pytest.mark.slow
def test_the_speedrun_model_writes_the_same_with_kernels():
    model, how = tiny_model("speedrun", n_layer=1), Sampling(temperature=0)
    decoders = (
        Decoder(model, DEVICE, torch.float32, kernels=on, static=True) for on in (True, False)
    )

    with_kernels, without = (text(decoder, [1, 2, 3], 2, 6, how) for decoder in decoders)

    assert with_kernels == without and len(set(without[0])) > 2
