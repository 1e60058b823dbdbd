"""From messages to token ids and a loss mask, through a chat template.

A template is a model's own Jinja, or a text with {question} in it, as TEMPLATE is. Where none is
given, it is the tokenizer's own, and TEMPLATE for a tokenizer that has none. A target is always
what follows the generation prompt, since that is what the model continues when it is asked.
"""

import json
import re
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from briskgpt.data.tokenizer import Tokenizer
from briskgpt.data.vocabulary import EOT_TEXT
from briskgpt.errors import UserError

Message = dict[str, Any]  # role and content; an answer with "weight": 0 is not a target
Tools = list[dict[str, Any]] | None

TEMPLATE = "### Question:\n{question}\n\n### Answer:\n"
# How it writes an answer and a question. A question of several lines keeps its first one's indent.
ANSWER = "m['content']"
QUESTION = "m['content'].rstrip() if '\\n' in m['content'].strip() else m['content'].strip()"
REASONING = ("reasoning_content", "reasoning", "thinking")  # what templates call it in a message
# Unicode sets these characters aside for a program's internal use.
MARK = "\ufdd0{}\ufdd1"
MARKS = re.compile("\ufdd0([0-9]+)\ufdd1")
QUOTED_EOT = "\ufdd2" * len(EOT_TEXT)  # replaces it inside a message, where it is only text


class Example(str):
    """A conversation as the model reads it."""

    answers: list[tuple[int, int]]  # the spans of characters that are targets
    said: list[str]  # "role: content" for each message, which is the same under any template
    altered: set[int]  # the messages of which the template dropped or changed a part
    apart: list[int]  # earlier answers that are not here as they follow their own prompt


class Turn(NamedTuple):
    """What a template writes around an answer."""

    opening: str  # the generation prompt
    closing: str  # the token or text that ends the last answer, if any
    middle: str  # the one that ends an earlier answer, if any
    gap: str  # all that comes between an answer and the next question


def template_for(tokenizer: Tokenizer, template: str | None = None) -> str:
    return template or tokenizer.chat_template or TEMPLATE


def is_jinja(template: str) -> bool:
    return "{%" in template or "{{" in template


@lru_cache
def as_jinja(template: str, bos: bool = False) -> str:
    """A template in the form that other tools take. With `bos`, ours opens with that token."""
    if is_jinja(template):
        return template
    before, _, after = (json.dumps(part) for part in template.partition("{question}"))
    opening = "{{ bos_token }}" if bos else ""
    # All that was said since the last answer, a system message too, is the next question.
    return opening + (
        "{% for m in messages %}"
        "{% if loop.first or messages[loop.index0 - 1]['role'] == 'assistant' %}"
        "{{ " + before + " }}{% elif m['role'] != 'assistant' %}{{ '\\n\\n' }}{% endif %}"
        "{% if m['role'] == 'assistant' %}"
        "{{ " + after + " }}{{ " + ANSWER + " }}{{ eos_token }}{% else %}"
        "{{ " + QUESTION + " }}{% if loop.last %}{{ " + after + " }}{% endif %}"
        "{% endif %}{% endfor %}"
    )


def jinja_for(tokenizer: Tokenizer, template: str | None = None) -> str:
    """The Jinja that training and inference render, and that an export carries."""
    return as_jinja(template_for(tokenizer, template), tokenizer.add_bos)


@lru_cache
def ours(bos: bool) -> Any:
    from jinja2 import Template

    template = Template(as_jinja(TEMPLATE, bos))
    template.globals = {}  # it uses none, and to copy them is half of a rendering
    return template


def render(
    tokenizer: Tokenizer,
    messages: list[Message],
    template: str | None = None,
    tools: Tools = None,
    add_generation_prompt: bool = False,
) -> str:
    """The text that transformers' `apply_chat_template` gives."""
    jinja, special = jinja_for(tokenizer, template), tokenizer.special_tokens
    if jinja == as_jinja(TEMPLATE, tokenizer.add_bos):  # needs no sandbox, and so no transformers
        return ours(tokenizer.add_bos).render(messages=messages, **special)
    apply = tokenizer.pretrained.apply_chat_template
    options = {"add_generation_prompt": add_generation_prompt, "tokenize": False}
    try:
        return apply(messages, tools, chat_template=jinja, **options, **special)
    except Exception as error:  # a template can raise nearly anything
        reason = str(error).rstrip(".") or type(error).__name__
        raise UserError(f"The chat template failed: {reason}.") from None


def encode_prompt(
    tokenizer: Tokenizer, messages: list[Message], template: str | None = None, tools: Tools = None
) -> list[int]:
    """The ids that a model continues with its next answer."""
    text = render(tokenizer, quoted(messages), template, tools, True)
    if QUOTED_EOT not in text:
        return tokenizer.encode(text, bos=False)
    asked = Example(text)
    asked.answers = []
    return encode_example(tokenizer, asked)[0].tolist()


def quoted(messages: list[Message]) -> list[Message]:
    return [
        m | {"content": (m.get("content") or "").replace(EOT_TEXT, QUOTED_EOT)} for m in messages
    ]


def stop_ids(tokenizer: Tokenizer, template: str | None = None) -> set[int]:
    """The tokens that end an answer: end-of-text, and the template's end of a turn."""
    turn = turn_of(tokenizer, jinja_for(tokenizer, template))
    ids = tokenizer.eot, *map(tokenizer.added_tokens.get, (turn.closing, turn.middle))
    return {i for i in ids if i is not None}


def stop_texts(tokenizer: Tokenizer, template: str | None = None) -> list[str]:
    """The texts that end an answer, where the end of a turn is not one token."""
    turn = turn_of(tokenizer, jinja_for(tokenizer, template))
    ends = {turn.closing, turn.middle or turn.gap.rstrip()}
    return sorted(end for end in ends if end and end not in tokenizer.added_tokens)


def turn_of(tokenizer: Tokenizer, jinja: str) -> Turn:
    """Found by rendering a made-up conversation."""
    if jinja in tokenizer.turns:
        return tokenizer.turns[jinja]

    def after(number: int, *roles: str, prompt: bool = False) -> str:
        messages = [{"role": role, "content": MARK.format(i)} for i, role in enumerate(roles)]
        text = render(tokenizer, messages, jinja, add_generation_prompt=prompt)
        return text.rpartition(MARK.format(number))[2].partition(MARK[0])[0]

    def first_token(text: str) -> str:
        tokens = [token for token in tokenizer.added_tokens if token.strip() and token in text]
        return min(tokens, key=text.find, default="")

    asked = after(0, "user", prompt=True)
    opening = asked.removeprefix(after(0, "user")) or asked
    tail, gap = after(1, "user", "assistant"), after(1, "user", "assistant", "user", prompt=True)
    closing = first_token(tail)
    words = (tail.partition(closing)[0] if closing else tail).strip()
    if closing and gap.startswith(tail.partition(closing)[0] + closing):
        middle = closing
    elif words and gap.lstrip().startswith(words):
        middle = words
    else:
        middle = first_token(gap) if gap.lstrip().startswith(first_token(gap)) else ""
    return tokenizer.turns.setdefault(jinja, Turn(opening, closing or words, middle, gap))


def make_example(
    tokenizer: Tokenizer, messages: list[Message], template: str | None = None, tools: Tools = None
) -> Example:
    """Render a conversation, and find each answer: from the generation prompt to the turn's end."""
    jinja = jinja_for(tokenizer, template)
    if "tool_calls" not in jinja and any(m.get("tool_calls") for m in messages):
        raise UserError("The chat template has no place for tool calls.")
    is_ours = not is_jinja(template_for(tokenizer, template))
    if is_ours and any(m["role"] == "tool" for m in messages):
        raise UserError("The chat template has no place for a tool's results.")
    messages = quoted(messages)
    text = render(tokenizer, messages, jinja, tools)
    ends = content_ends(tokenizer, messages, jinja, tools, text)
    turn, last = turn_of(tokenizer, jinja), len(messages) - 1
    answers, altered, apart = [], set(), []
    at = 0
    for i, message in enumerate(messages):
        end = ends.get(i)  # a bare tool call has no content
        thoughts = [str(message[k]) for k in REASONING if message.get(k) and reads(jinja, k)]
        place = text[at:end] if end and end >= at else text  # a system message may have moved
        if not all(holds(place, part) for part in [message["content"], *thoughts]):
            altered.add(i)
        if message["role"] != "assistant":
            at = max(at, end or 0) if message["role"] != "system" else at
            continue
        opened = text.find(turn.opening, at, end)
        start = opened + len(turn.opening)
        end = max(at, start) if end is None else end
        closing = turn.closing if i == last else turn.middle
        closed = text.find(closing, end)
        at = end if closed < 0 else closed + len(closing)
        if not message.get("weight", 1):
            continue
        if opened < 0 or i in altered or (message["content"].strip() and i not in ends):
            apart.append(i)
        elif i in ends or message.get("tool_calls"):
            answers.append((start, at))
    # Where a template ends an answer with nothing, end-of-text teaches the model to stop.
    ending = turn.closing or tokenizer.special_tokens.get("eos_token", "")
    if last in apart:
        if messages[last].get("tool_calls"):
            raise UserError("The chat template's tool calls do not follow its generation prompt.")
        prompt = render(tokenizer, messages[:last], jinja, tools, add_generation_prompt=True)
        text = prompt + continuing(prompt, messages[last]["content"]) + ending
        answers = [(len(prompt), len(text))]
        apart = [i for i in range(last) if is_target(messages[i])]
    elif not turn.closing and is_target(messages[last]) and answers:
        text = text.rstrip() + ending
        answers[-1] = answers[-1][0], len(text)
    example = Example(text)
    example.answers, example.altered, example.apart = answers, altered, apart
    example.said = [f"{m['role']}: {m['content'].strip()}" for m in messages]
    return example


def is_target(message: Message) -> bool:
    says = message["content"].strip() or message.get("tool_calls")
    return bool(message["role"] == "assistant" and says and message.get("weight", 1))


def reads(jinja: str, key: str) -> bool:
    """Whether a template looks at this key of a message."""
    return key in jinja and bool(re.search(rf"[.'\"]{re.escape(key)}\b", jinja))


def holds(text: str, part: str) -> bool:
    """Whether the text has all of `part`, whatever became of its blanks."""
    return part.strip() in text or "".join(part.split()) in "".join(text.split())


def continuing(prompt: str, answer: str) -> str:
    """The answer, less its first tag if the prompt has opened that, as it may open <think>."""
    tag = "<" + prompt.rstrip().rpartition("<")[2]
    return answer.lstrip().removeprefix(tag).lstrip() if answer.lstrip().startswith(tag) else answer


def content_ends(
    tokenizer: Tokenizer, messages: list[Message], jinja: str, tools: Tools, text: str
) -> dict[int, int]:
    """Where in `text` each message's content ends, by rendering again with a mark after each."""
    marked = list(messages)
    for i, message in enumerate(messages):
        if words := message["content"].rstrip():  # the mark must not keep blanks from a `trim`
            blanks = message["content"][len(words) :]
            marked[i] = message | {"content": words + MARK.format(i) + blanks}
    parts = MARKS.split(render(tokenizer, marked, jinja, tools))
    ends = dict(zip(map(int, parts[1::2]), accumulate(map(len, parts[::2])), strict=False))
    for i, message in enumerate(messages):
        if i not in ends and message["role"] != "assistant" and not holds(text, message["content"]):
            raise UserError(f"The chat template has no place for a {message['role']} message.")
    return ends if "".join(parts[::2]) == text else {}  # else the marks have changed the result


def encode_example(tokenizer: Tokenizer, example: Example) -> tuple[np.ndarray, np.ndarray]:
    """Tokenize it whole, as at inference. A token is a target if it ends inside an answer."""
    in_answer = np.zeros(len(example), dtype=bool)
    for start, stop in example.answers:
        in_answer[start:stop] = True
    ids, last_characters = [], []
    at = 0
    # No token reaches across end-of-text, so the parts between can be tokenized alone.
    eot = tokenizer.added_tokens.get(EOT_TEXT)
    for i, part in enumerate([example] if eot is None else example.split(EOT_TEXT)):
        if i:
            ids.append(np.array([eot]))
            last_characters.append(np.array([at]))
            at += len(EOT_TEXT)
        if part:
            part_ids, offsets = tokenizer.encode_with_offsets(part.replace(QUOTED_EOT, EOT_TEXT))
            ids.append(part_ids)
            last_characters.append(at + offsets)
            at += len(part)
    return np.concatenate(ids, dtype=np.int64), in_answer[np.concatenate(last_characters)]
