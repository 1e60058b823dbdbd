"""Many prompts at once get what each would get alone."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from conftest import DEVICE, tiny_model
from torch import nn

from briskgpt.data.sources import open_dataset
from briskgpt.data.tokenizer import load_tokenizer
from briskgpt.engine.inference.answers import judge, label_ids, pairs_in, task_of
from briskgpt.engine.inference.decode import Decoder
from briskgpt.engine.inference.labels import likeliest
from briskgpt.engine.inference.options import Generation
from briskgpt.engine.inference.text import continue_all, continue_text
from briskgpt.engine.settings import Settings
from briskgpt.model.bundle import Bundle
from briskgpt.model.lora import add_lora

CONTEXT = 32
KINDS = ["gpt2", "llama", "speedrun", "lora", "hooked", "recurrent", "leaky"]


class Recurrent(nn.Module):
    """It takes neither a cache nor positions."""

    def __init__(self, leak=0.0):
        super().__init__()
        self.wte, self.rnn = nn.Embedding(257, 16), nn.GRU(16, 16, batch_first=True)
        self.out, self.leak = nn.Linear(16, 257), leak

    def forward(self, tokens):
        x = self.rnn(self.wte(tokens))[0]
        return 9 * self.out(x + self.leak * x.mean(0))  # as experts that fill up, it mixes rows


def model_of(kind, context=CONTEXT):
    torch.manual_seed(0)
    if kind in ("recurrent", "leaky"):
        return Recurrent(kind == "leaky").eval()
    shape = {"vocab_size": 257, "block_size": context} | {"llama": {"n_kv_head": 1}}.get(kind, {})
    model = tiny_model(kind if kind in ("llama", "speedrun") else "gpt2", **shape)
    if kind == "lora":
        add_lora(model, 2, 2.0)
    if kind == "hooked":
        model.transformer.h[0].mlp.register_forward_hook(lambda m, x, y: y.cumsum(1) * 0 + 2 * y)
    with torch.no_grad():
        for p in model.parameters():
            p += 0.2 * torch.randn_like(p)
    return model


def prompts_of(seed, count, longest=40):
    draw = random.Random(seed)
    rest = ([draw.randrange(128) for _ in range(draw.randrange(longest))] for _ in range(count))
    return [[7, 8, 9][: 3 - seed % 3] + ids for ids in rest]


@torch.no_grad()
def log_prob(model, prompt, ending):
    tokens = torch.tensor([prompt + ending[:-1]], device=DEVICE)
    logits = model.to(DEVICE)(tokens)[0, len(prompt) - 1 :]
    return float(logits.log_softmax(-1)[range(len(ending)), ending].sum())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3, "stop": "e"}])
@pytest.mark.slow
def test_a_batch_writes_what_each_prompt_writes_alone(kind, options):
    bundle = Bundle(model_of(kind), load_tokenizer("byte"), context=CONTEXT)
    decoder = Decoder(bundle.model, DEVICE, torch.float32, CONTEXT)
    prompts, o = prompts_of(len(kind), 20), Generation(6, temperature=0, **options)

    found = continue_all(bundle, decoder, prompts, o)

    alone = ["".join(continue_text(bundle, decoder, prompt, o)[0]) for prompt in prompts]
    assert found == alone
    assert len(set(alone)) > 3


@pytest.mark.parametrize("kind", KINDS)
def test_the_search_of_labels_finds_what_scoring_every_label_finds(kind):
    model, draw = model_of(kind), random.Random(1)
    labels = {(*draw.choices([1, 2, 3], k=draw.randint(1, 4)), 256) for _ in range(14)}
    labels, prompts = sorted(map(list, labels)), prompts_of(len(kind), 7, 24)

    found = likeliest(Decoder(model, DEVICE, torch.float32, CONTEXT), prompts, labels)

    every = np.array([[log_prob(model, prompt, ids) for ids in labels] for prompt in prompts])
    assert [k for k, _ in found] == every.argmax(1).tolist()
    np.testing.assert_allclose(np.log([p for _, p in found]), every.max(1), atol=2e-3)


def labelled(kind):
    model, draw = model_of(kind), random.Random(2)
    labels = {(*draw.choices([1, 2, 3], k=draw.randint(1, 4)), 256) for _ in range(14)}
    decoder = Decoder(model, DEVICE, torch.float32, CONTEXT)
    return decoder, prompts_of(1, 60, 24), sorted(map(list, labels))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_draft_in_float16_picks_the_labels_that_float32_picks(kind):
    decoder, prompts, labels = labelled(kind)
    labels += [[4, 256], [5, 256]]
    for rows in (p.data for p in decoder.model.model.parameters() if len(p) == 257):
        rows[4] *= 9
        rows[5] = rows[4] * (1 + 1e-5)  # too close for float16 to tell
    wanted = likeliest(decoder, prompts, labels)
    del decoder.draft
    decoder.may_draft = True

    found = likeliest(decoder, prompts, labels)

    assert [k for k, _ in found] == [k for k, _ in wanted] and found != wanted
    assert len(labels) - 1 in dict(wanted)
    np.testing.assert_allclose(
        *(np.log([p for _, p in each]) for each in (found, wanted)), atol=0.1
    )


def test_what_overflows_float16_is_asked_again():
    decoder, prompts, labels = labelled("gpt2")
    decoder.model.model.transformer.h[0].mlp.c_proj.bias.data[0] = 1e5
    wanted = likeliest(decoder, prompts, labels)
    del decoder.draft
    decoder.may_draft = True

    assert likeliest(decoder, prompts, labels) == wanted and decoder.draft


def test_a_run_is_judged_on_labels_without_touching_its_model(tmp_path):
    kinds = random.Random(0).choices(["card", "card lost", "fee"], [5, 2, 1], k=200)
    lines = (f"{i},{i % 7},{kind}\n" for i, kind in enumerate(kinds))
    (table := tmp_path / "table.csv").write_text("a,b,kind\n" + "".join(lines))
    s = Settings(question="{a} and {b}", answer="{kind}")
    data = open_dataset(str(table), load_tokenizer("byte"), question=s.question, answer=s.answer)
    bundle = Bundle(model_of("gpt2", 64).to(DEVICE).train(), data.tokenizer, data.template)
    bundle.task = task_of(s, data, bundle)
    assert bundle.task["labels"] == ["card", "card lost", "fee"]

    found = judge(bundle, data, DEVICE, torch.float32, 1000)

    assert bundle.model.training
    labels = {label: label_ids(bundle, label) for label in bundle.task["labels"]}
    wanted, right = Counter(), Counter()
    for prompt, ids in pairs_in(data.val):
        (label,) = (label for label in labels if labels[label] == ids)
        wanted[label] += 1
        right[label] += ids == max(labels.values(), key=lambda e: log_prob(bundle.model, prompt, e))
    counts = {label: (c["right"], c["examples"]) for label, c in found["classes"].items()}
    assert counts == {label: (right[label], wanted[label]) for label in wanted}
    assert found["commonest"] == wanted["card"] / found["n"]
    assert judge(bundle, data, DEVICE, torch.float32, 5)["n"] == 5
