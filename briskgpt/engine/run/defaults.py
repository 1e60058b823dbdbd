"""The settings of a fine-tune that the user left out. nanoGPT's defaults suit pretraining.

They follow from the model and the data, and never from the machine. Each was chosen on validation
data; docs/results.md has what they reach.
"""

import math
from dataclasses import replace
from typing import Any

from briskgpt.data.packing import Packing
from briskgpt.data.tokens import Dataset
from briskgpt.engine.settings import Settings
from briskgpt.model.bundle import Bundle

Values = dict[str, Any]
SMALL_MODEL = 200_000_000  # parameters. A larger one has no memory to spare for copies of them
SMALL_TEXT = 1_000_000  # tokens. From a longer text a model does not overfit in a few epochs
MUON_STEP = 4096  # tokens. In a smaller step, Muon costs more arithmetic than the model does


def unless_given(chosen: Values, given: Values) -> Values:
    return {name: given.get(name, value) for name, value in chosen.items()}


def step_of(tokens: float, most: int = 32768) -> int:
    return 2 ** round(math.log2(min(most, max(512, tokens))))


def with_steps(s: Settings, given: Values, bundle: Bundle, data: Dataset, loaded: bool) -> Settings:
    """Unless the weights are ones that we `loaded`, nothing here assumes that they are trained."""
    chosen: Values = {"epochs": 3.0, "learning_rate": 1e-3 if s.lora_rank else 1e-4}
    tokens = step_of(len(data.train) / 32)
    T: int = max(128, tokens // 4)
    if s.objective == "dpo":
        chosen = {"epochs": 2.0, "learning_rate": chosen["learning_rate"] / 10}
        splits = (split for split in (data.train, data.val) if len(split))
        lengths = (stop - start - 1 for split in splits for start, stop in split.example_spans())
        T = max(n for n in lengths if n <= s.block_size)  # a row is a pair
        tokens = given.get("block_size", T) * min(32, max(4, len(data.train.spans or ()) // 32))
    elif loaded:
        more, tokens, T = for_trained_weights(s, given, bundle, data)
        chosen |= more
    if s.shard:
        chosen |= {"average": False, "decay_to_start": 0.0}
    if s.attention == "triton":
        chosen["dropout"] = 0.0
    if "max_iters" in given:
        chosen["epochs"] = 0.0
    chosen["min_lr"] = (chosen | given)["learning_rate"] / 10

    T = min(s.block_size, T)
    while data.train.mask is not None and s.block_size > T and Packing(data.train, T, False).cut:
        T = min(2 * T, s.block_size)  # long enough for whole examples
    chosen["block_size"] = T = given.get("block_size", T)
    chosen["batch_size"] = max(1, tokens // T // given.get("gradient_accumulation_steps", 1))
    chosen["gradient_accumulation_steps"] = 1
    eval_iters = s.eval_iters if "eval_iters" in given else min(s.eval_iters, 20)
    return replace(s, eval_iters=eval_iters, **unless_given(chosen, given))


def for_trained_weights(
    s: Settings, given: Values, bundle: Bundle, data: Dataset
) -> tuple[Values, int, int]:
    """What pays for this kind of data, with the tokens in a step and in a sequence."""
    n, is_text = len(data.train), data.train.mask is None
    is_small = sum(p.numel() for p in bundle.model.parameters()) <= SMALL_MODEL
    tokens = step_of(n / 32)
    if is_text and n > SMALL_TEXT:
        return {}, tokens, tokens // 4
    # A running mean of the weights cancels the noise of the last steps.
    chosen: Values = {"average": is_small or s.lora_rank > 0, "recut": is_text}
    # Dropout helps a model that was trained with it, as GPT-2 was, and wrecks one that was not.
    dropout = bundle.original.get("config", {}).get("resid_pdrop") if bundle.arch == "gpt2" else 0
    if has_dropout := isinstance(dropout, float) and 0 < dropout < 1:
        chosen["dropout"] = min(dropout, 0.1)  # more may be left over from an earlier fine-tune
        tokens = tokens if is_text else step_of(n / 128)  # with it, answers gain from more steps
    is_bold = has_dropout and is_small and not s.lora_rank  # it bears more epochs at a higher rate
    if not (s.lora_rank or s.add_tokens or bundle.task.get("labels")):
        # Most forgetting is in the embeddings: see tuning.slow_layers.
        chosen["embedding_lr_share"] = 0.03 if is_bold and is_text else 0.1

    if bundle.task.get("labels"):  # accuracy still rises long after the loss has turned
        tokens = step_of(n / 64, MUON_STEP)
        chosen["epochs"] = 8.0
        if is_bold:  # a high rate suits only the top blocks: see tuning.slow_layers
            chosen |= {"learning_rate": 6e-4, "layer_lr_decay": 0.8, "embedding_lr_share": 0.3}
        optimizer = given.get("optimizer", "muon" if tokens == MUON_STEP else "adamw")
        if is_bold and optimizer == "muon" and not s.shard:
            chosen |= {"optimizer": "muon", "learning_rate": 3e-3, "embedding_lr_share": 0.1}
            chosen["muon_momentum"] = 0.8  # a few hundred steps call for a short memory
            chosen["dropout"] = 0.2  # Muon soon knows every row by heart
        return chosen, tokens, 128
    if is_text and is_bold:  # decay toward the loaded weights keeps only what the text renews
        chosen |= {"epochs": 8.0, "learning_rate": 3e-4, "decay_to_start": 0.65}
        return chosen, tokens, tokens
    return chosen, tokens, max(128, tokens // 4)


def with_schedule(s: Settings, given: Values) -> Settings:
    chosen = {
        "warmup_iters": min(100, s.max_iters // 20),
        "lr_decay_iters": s.max_iters,
        "eval_interval": min(500, max(5, math.ceil(s.max_iters / 6))),
    }
    return replace(s, **unless_given(chosen, given))
