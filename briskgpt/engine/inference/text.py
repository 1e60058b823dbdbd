"""From a prompt or a conversation to text. sample, chat, eval and briskgpt.load all come here."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile, tee
from typing import Any, TypedDict

import numpy as np
import torch

from briskgpt.data.template import Message, encode_prompt, render, stop_texts
from briskgpt.engine.device import choose_dtype
from briskgpt.engine.inference.batches import write
from briskgpt.engine.inference.decode import Decoder, make_decoder, samples_as_shipped
from briskgpt.engine.inference.options import Generation
from briskgpt.engine.monitor.probe import open_device
from briskgpt.errors import UserError, notice
from briskgpt.model.build import size_of
from briskgpt.model.bundle import Bundle
from briskgpt.model.generate import Sampling
from briskgpt.stored import check

Prompt = str | list[Message]
Chunks = Iterator[list[int]]  # one sample's tokens, a few at a time


class Turn(TypedDict):
    role: str
    content: str


def open_decoder(
    bundle: Bundle,
    device: str = "auto",
    dtype: str = "auto",
    compile: bool | str = "auto",
    long_job: bool = False,
    exact: bool = False,
) -> Decoder:
    """Put the model on a device, and say so. Only a `long_job` is worth building kernels for.

    With `exact`, auto means float32's answers, which do not depend on the prompts beside them.
    """
    hw = open_device(device, dtype)
    if exact:
        torch.set_float32_matmul_precision("highest")  # not TF32
    may_draft = False
    if dtype == "auto" and exact:
        may_draft = hw.cuda and choose_dtype(hw, "auto", 0)[0] != "float32"
        dtype, why = "float32", "asked for"
    elif dtype == "auto" and not samples_as_shipped(bundle.model):
        dtype, why = "float32", "the code is edited or not ours, and runs as it is written"
    else:
        dtype, why = choose_dtype(hw, dtype, size_of(bundle.model, "n_embd", 0))
    reason = "" if why == "asked for" else f" ({why})"  # `exact` asks on the user's behalf
    notice(f"model: {bundle.source}, on {hw.name} in {dtype}{reason}")
    bundle.warn_if_untrained()
    decoder = make_decoder(bundle.model, hw, dtype, compile, long_job, bundle.context)
    decoder.may_draft = may_draft
    return decoder


def messages_of(bundle: Bundle, prompt: Prompt, template: bool) -> list[Message]:
    """The conversation to answer. It is empty for a text that is continued as it is."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if template and bundle.is_chat else []
    fix = "Give a text, or a list of messages that each have a role and content."
    if not check(prompt, list[Turn], "The prompt", fix):
        raise UserError("There are no messages. Give at least one.")
    return prompt


def prompt_text(bundle: Bundle, prompt: Prompt, template: bool = True) -> str:
    if not (messages := messages_of(bundle, prompt, template)):
        return str(prompt)
    return render(bundle.need_tokenizer(), messages, bundle.template, add_generation_prompt=True)


def prompt_ids(bundle: Bundle, prompt: Prompt, template: bool = True) -> list[int]:
    tokenizer = bundle.need_tokenizer()
    if messages := messages_of(bundle, prompt, template):
        ids = encode_prompt(tokenizer, messages, bundle.template)
    else:
        ids = tokenizer.encode_prompt(str(prompt))
    bundle.check_ids(ids)
    return ids or [tokenizer.eot or 0]


def sampling(bundle: Bundle, o: Generation) -> Sampling:
    return Sampling(o.temperature, o.top_k, o.top_p, bundle.vocab_size, o.repetition_penalty)


def before_end(tokens: list[int], ends: Collection[int]) -> list[int]:
    return list(takewhile(lambda token: token not in ends, tokens))


def stream_tokens(
    bundle: Bundle, decoder: Decoder, prompt: list[int], o: Generation, samples: int = 1
) -> list[Chunks]:
    """The tokens of each sample. They are made side by side, and only as far as they are read."""
    made = tee(decoder.generate(prompt, samples, o.max_new_tokens, sampling(bundle, o)), samples)
    ends = set(bundle.end_ids if o.stop_at_eot else ())

    def chunks(i: int) -> Chunks:
        for rows in made[i]:
            yield (kept := before_end(rows[i], ends))
            if kept != rows[i]:
                return

    return [chunks(i) for i in range(samples)]


def stops_of(bundle: Bundle, o: Generation) -> list[str]:
    stops = [o.stop] if isinstance(o.stop, str) else list(o.stop)  # `generate` takes several
    if o.stop_at_eot and bundle.is_chat:
        with suppress(UserError):  # a template that fails is refused when it is used
            stops += stop_texts(bundle.need_tokenizer(), bundle.template)
    return list(filter(None, stops))


def stream_text(
    bundle: Bundle, prompt: list[int], chunks: Iterable[list[int]], o: Generation
) -> Iterator[str]:
    """The text that these tokens add to the prompt, as they come, and up to the first stop."""
    tokenizer = bundle.need_tokenizer()

    def pieces() -> Iterator[str]:
        # Whether a token begins with a space may depend on the one before it.
        shown, held, text = prompt[-bundle.context :], [], ""
        for chunk in filter(None, chunks):
            held += chunk
            text = tokenizer.decode(shown + held)[len(tokenizer.decode(shown)) :]
            if not text.endswith("\ufffd"):  # else a character's last bytes are yet to come
                yield text
                shown, held, text = held, [], ""
        yield text

    return until(pieces(), stops_of(bundle, o))


def until(pieces: Iterator[str], stops: Collection[str]) -> Iterator[str]:
    """The pieces up to where one of `stops` is first complete."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [(held.find(s) + len(s), held.find(s)) for s in stops if s in held]:
            yield held[: min(found)[1]]
            return
        # What may yet turn out to be the start of a stop is held back.
        begun = (n for s in stops for n in range(len(s)) if held.endswith(s[:n]))
        cut = len(held) - max(begun, default=0)
        yield held[:cut]
        held = held[cut:]
    yield held


def continue_text(
    bundle: Bundle, decoder: Decoder, prompt: list[int], o: Generation, samples: int = 1
) -> list[Iterator[str]]:
    """The text of each sample, in pieces."""
    each = stream_tokens(bundle, decoder, prompt, o, samples)
    return [stream_text(bundle, prompt, chunks, o) for chunks in each]


def continue_all(
    bundle: Bundle,
    decoder: Decoder,
    prompts: list[list[int]],
    o: Generation,
    most: Iterable[int] = (),
) -> list[str]:
    """The text of each prompt, in batches. `most` gives each its own max_new_tokens."""
    texts, decode = [list(prompt) for prompt in prompts], bundle.need_tokenizer().decode
    left = np.array(list(most) or [o.max_new_tokens] * len(prompts))
    ends, stops = set(bundle.end_ids if o.stop_at_eot else ()), stops_of(bundle, o)

    def add(i: int, tokens: list[int]) -> bool:
        texts[i] += (kept := before_end(tokens[: left[i]], ends))
        said = decode(texts[i][len(prompts[i]) :]) if stops else ""
        is_over = kept != tokens or any(stop in said for stop in stops)
        left[i] = 0 if is_over else left[i] - len(kept)
        return bool(left[i])

    write(decoder, texts, left, sampling(bundle, o), add)
    pairs = zip(prompts, texts, strict=True)
    return ["".join(stream_text(bundle, ids, [text[len(ids) :]], o)) for ids, text in pairs]


def complete(
    bundle: Bundle, decoder: Decoder, prompts: list[Prompt], template: bool = True, **options: Any
) -> list[str]:
    """Each one's continuation or answer, without the prompt. The options are Generation's."""
    ids = [prompt_ids(bundle, prompt, template) for prompt in prompts]
    return continue_all(bundle, decoder, ids, Generation(**options))
