"""Families that we have no code for, against transformers itself."""

import pytest
import torch
import torch.nn.functional as F
from families import their_tokenizer
from runs import assert_same_bits, logged, refused

import briskgpt
from briskgpt.engine.device import Hardware
from briskgpt.engine.run.start import make_plan
from briskgpt.engine.run.state import RunState
from briskgpt.engine.settings import Settings
from briskgpt.model.load import load

pytestmark = pytest.mark.slow
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
FAMILIES = {
    "gpt_neox": {},
    "gemma3_text": {"head_dim": 16, "sliding_window": 8},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "cohere": {},
    "phi3": {},
    "olmo2": {},
    "mistral": {"sliding_window": 8},
    "mixtral": EXPERTS,
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "dropout": 0.0},
    "bloom": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},  # its convolution mixes packed examples
}
CHATS = [
    [
        {"role": "user", "content": "In " + "a " * (n % 7)},
        {"role": "assistant", "content": f"km {n}"},
    ]
    for n in range(12)
]
HELD = CHATS[::-1]
SMALL = dict(device="cpu", sample_tokens=0, block_size=128, batch_size=2, learning_rate=3e-3)
SMALL |= dict(warmup_iters=0, lr_decay_iters=4, eval_interval=2, labels=False)


def make(folder, family):
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = their_tokenizer(qwen=True)
    shape = dict(vocab_size=320, hidden_size=32, intermediate_size=64, num_hidden_layers=2)
    shape |= dict(num_attention_heads=2, num_key_value_heads=2, max_position_embeddings=128)
    shape |= dict(eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **shape | FAMILIES[family])
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


@torch.no_grad()
def their_loss(model, tokenizer):
    losses = []
    for chat in HELD:
        start = len(
            tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        )
        ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])  # no line break
        logits = model(ids[None]).logits[0, start - 1 : -1]
        losses.append(F.cross_entropy(logits, ids[start:], reduction="none"))
    return torch.cat(losses).mean().item()


def their_answers(model, tokenizer):
    def answer(chat):
        ids = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        spare = list(range(len(tokenizer), 320))  # these have no text, and we never draw them
        made = model.generate(torch.tensor([ids]), max_new_tokens=5, suppress_tokens=spare)
        made = made[0, len(ids) :]
        return tokenizer.decode(made).removesuffix(tokenizer.eos_token)

    return [answer(chat) for chat in CHATS[:3]]


def our_answers(source):
    prompts = [chat[:1] for chat in CHATS[:3]]
    return briskgpt.load(source).generate(prompts, max_new_tokens=5, temperature=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_resumes_and_answers_as_in_transformers(tmp_path, family):
    from transformers import AutoModelForCausalLM

    model, tokenizer = make(tmp_path / "model", family)
    settings = SMALL | {"dataset": CHATS, "val_dataset": HELD}

    whole = briskgpt.fit(tmp_path / "model", **settings, out_dir=tmp_path / "whole", max_iters=4)
    parts = briskgpt.fit(tmp_path / "model", **settings, out_dir=tmp_path / "parts", max_iters=2)
    briskgpt.fit(parts, init_from="resume", max_iters=4)

    assert whole.val_losses[0] == pytest.approx(their_loss(model, tokenizer), rel=1e-5)
    assert_same_bits(whole.out_dir, parts.out_dir)
    best = AutoModelForCausalLM.from_pretrained(whole.out_dir / "best")
    assert whole.val_losses[0] > whole.best_val_loss
    assert whole.best_val_loss == pytest.approx(their_loss(best, tokenizer), rel=1e-5)
    assert our_answers(whole) == their_answers(best, tokenizer)


@pytest.mark.parametrize("family", ["gpt_neox", "gemma3_text"])
def test_lora_with_new_tokens_opens_in_peft(tmp_path, family):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    make(tmp_path / "model", family)
    target = {"gpt_neox": "query_key_value"}.get(family, "v_proj")
    lora = {"lora_rank": 2, "lora_targets": target, "add_tokens": "km", "max_iters": 4}

    run = briskgpt.fit(
        tmp_path / "model", CHATS, val_dataset=HELD, out_dir=tmp_path / "out", **SMALL, **lora
    )

    best = AutoPeftModelForCausalLM.from_pretrained(run.out_dir / "best")
    tokenizer = AutoTokenizer.from_pretrained(run.out_dir / "best")
    assert run.best_step and run.best_val_loss == pytest.approx(their_loss(best, tokenizer), 1e-5)
    assert {name.split(".")[-4] for name, _ in best.named_parameters() if "lora_A" in name} == {
        target
    }
    assert our_answers(run) == their_answers(best, tokenizer)


@pytest.mark.parametrize(("gain", "dtype"), [(1, "bfloat16"), (1000, "float32")])
def test_logits_too_large_for_half_precision_get_fp32(tmp_path, gain, dtype):
    model, _ = make(tmp_path / "model", "gpt_neox")
    model.get_output_embeddings().weight.data *= gain
    model.save_pretrained(tmp_path / "model")
    hw, s = Hardware("cpu", "a CPU with bf16 units", cpu_bf16=True), Settings()

    plan, *_ = make_plan(hw, s, {}, RunState(), load(str(tmp_path / "model")).model)

    assert plan.dtype == dtype


def test_an_object_of_transformers_brings_its_tokenizer_and_reopens_by_itself(tmp_path):
    from transformers import AutoModelForCausalLM

    _, tokenizer = make(tmp_path / "model", "gpt_neox")
    settings = SMALL | {"dataset": CHATS, "val_dataset": HELD, "max_iters": 2}
    first, second = (AutoModelForCausalLM.from_pretrained(tmp_path / "model") for _ in range(2))

    a = briskgpt.fit(first, **settings, out_dir=tmp_path / "a")
    b = briskgpt.fit(second, **settings, out_dir=tmp_path / "b", tokenizer=tokenizer)

    assert logged(a.out_dir) == logged(b.out_dir)
    assert a.val_losses[2] == pytest.approx(their_loss(first.eval(), tokenizer), rel=1e-5)
    assert our_answers(a) == their_answers(first, tokenizer)
    with refused("convert_hf_to_gguf.py .* --outfile="):
        briskgpt.export(a, tmp_path / "a.gguf")


def test_a_repositorys_own_code_is_never_run(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = '{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}'
    (tmp_path / "config.json").write_text(config)

    with refused("own code is never run"):
        briskgpt.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", ["gpt_neox", "gemma3_text"])
def test_a_forward_pass_reads_no_value_back_from_the_device(family, tmp_path):
    make(tmp_path / "model", family)
    model = load(str(tmp_path / "model")).model

    with torch.profiler.profile() as trace:
        model.body(torch.zeros(2, 16, dtype=torch.long))

    names = {event.name for event in trace.events()}
    assert "aten::linear" in names and "aten::item" not in names
