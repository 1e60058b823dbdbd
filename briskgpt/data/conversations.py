"""The many spellings of a conversation, read as one list of messages, and the examples it gives."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from briskgpt.data.records import Record, as_text, lower_case, take
from briskgpt.data.template import Example, Message, Tools, is_jinja, is_target, make_example
from briskgpt.data.tokenizer import Tokenizer
from briskgpt.errors import UserError
from briskgpt.stored import parse_json
from briskgpt.terminal import brief

# The fields of a question and of its answer. The first pair that a record has is used.
PAIRS = [
    *((asks, "chosen") for asks in ("prompt", "instruction", "question", "query", "input")),
    ("prompt", "chosen_response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
    ("question", "response"),
    ("query", "response"),
    ("prompt", "answer"),
    ("prompt", "output"),
    ("user", "assistant"),
    ("human", "assistant"),
]
CHATS = tuple("messages conversations conversation dialogue dialog chat turns contents".split())
SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter", "customer"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "agent", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
ROLES = {spelling: role for role, spellings in SPELLINGS.items() for spelling in spellings}
ROLE_KEYS = ("role", "from", "speaker", "author")
CONTENT_KEYS = ("content", "value", "text", "message", "parts")
# One of these fields with one of these values marks an answer as bad, and so does "masked": true.
VERDICTS = ("weight", "train", "training", "label", "kto_tag", "loss", "loss_weight", "loss_mask")
BAD = ("false", "no", "0", "0.0", "-1", "bad", "rejected")
CONVERSATION_IDS = ("conversation_id", "conversation", "chat_id", "thread_id", "session_id")
OBJECTS = re.compile(r"\s*\[\s*\{\s*[\"']")  # opens a list of them; "[[Paris]] is ..." is a text
MAX_CHARACTERS = 1 << 21  # a conversation is tokenized whole, in some hundred times its size
MESSAGE_COST = 100  # rendering a message takes as long as this many characters do


class LeftOut(Exception):
    """A record that is sound, but cannot be trained on. The message is the reason."""


def conversation_of(record: Record, field: str, where: str) -> tuple[list[Message], Tools] | None:
    """A record's messages and tools, or None if it is no conversation.

    Each field that is read is taken out of `record`, so what remains there is unused. Where
    `field` names a field, no other has a meaning.
    """
    if field:
        messages = named_turns(record, field, where)
        return None if messages is None else (messages, None)
    if (messages := turns_in(record, where)) is None:
        return None
    if name := marked_bad(record):
        raise LeftOut(f"marked as a bad answer by its {name!r}")
    earlier = as_prompt(read_messages(take_list(record, "history", where), where))
    opening = [m for m in messages[:1] if m["role"] == "system"]
    for name in "system", "system_prompt":
        system = as_text(record.pop(name, None))
        if system.strip() and all(system != m["content"] for m in opening):
            opening.insert(0, {"role": "system", "content": system})
    if messages and messages[0]["role"] == "system":
        del messages[0]
    return opening + earlier + messages, take_list(record, "tools", where) or None


def named_turns(record: Record, field: str, where: str) -> list[Message] | None:
    value = take(dict(record), field)
    if field not in CHATS and isinstance(value, str) and not OBJECTS.match(value):
        return None
    chat = as_list(value, where)
    if chat is None or not (field in CHATS or any(map(is_message, chat))):
        return None
    take(record, field)
    return read_messages(chat, where)


def turns_in(record: Record, where: str) -> list[Message] | None:
    for name in CHATS:
        if (chat := as_list(record.get(name), where)) is not None:
            del record[name]
            messages = read_messages(chat, where)
            if not record.get("chosen"):
                return messages
            return joined(messages, side(record.pop("chosen"), "assistant", where))
    for asks, answers in PAIRS:
        if asks in record and answers in record:
            prompt = side(record.pop(asks), "user", where)
            add_context(prompt, record)
            return joined(prompt, side(record.pop(answers), "assistant", where))
    if isinstance(record.get("chosen"), list):  # it holds the prompt too
        return read_messages(record.pop("chosen"), where)
    return None


def add_context(prompt: list[Message], record: Record) -> None:
    for name in ("input", "context") if prompt else ():
        if (text := as_text(record.pop(name, None), paragraphs=True)).strip():
            parts = prompt[-1]["content"].rstrip(), text
            prompt[-1]["content"] = "\n\n".join(filter(None, parts))


def joined(prompt: list[Message], answer: list[Message]) -> list[Message]:
    if not any(m["content"].strip() for m in prompt):
        return []
    if not answer or answer[0]["role"] == "assistant":
        return as_prompt(prompt) + answer
    # The answer repeats the conversation, though perhaps not its system message.
    has_system = answer[0]["role"] == "system"
    return [m for m in prompt[:1] if m["role"] == "system" and not has_system] + answer


def as_prompt(messages: list[Message]) -> list[Message]:
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]


def side(value: Any, role: str, where: str) -> list[Message]:
    """A prompt or an answer: messages if it is written as such, and else one text."""
    items = value if isinstance(value, list) else [value]
    if any(map(is_message, items)):
        return read_messages(items, where)
    return [{"role": role, "content": as_text(value)}]


def is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    fields = lower_case(item)
    has_role = any(str(fields.get(key)).strip().lower() in ROLES for key in ROLE_KEYS)
    return has_role and not fields.keys().isdisjoint([*CONTENT_KEYS, "tool_calls"])


def take_list(record: Record, name: str, where: str) -> list[Any]:
    """A field that should be a list. Anything else stays in the record, and is named as unused."""
    if (items := as_list(record.get(name), where)) is not None or not record.get(name):
        record.pop(name, None)
    return items or []


def as_list(value: Any, where: str) -> list[Any] | None:
    """A list, or one written as JSON, as a spreadsheet's cell must hold it."""
    if isinstance(value, str) and "".join(value[:40].split())[:2] in ("[{", "[[", "[]"):
        return parse_json(value, f"The list in {where}", list, "Write it as JSON.")
    return value if isinstance(value, list) else None


def marked_bad(fields: dict[str, Any]) -> str:
    """The field that marks an answer as bad, if one does."""
    if fields.pop("masked", None) is True:
        return "masked"
    verdicts = {name: str(fields.pop(name)).strip().lower() for name in VERDICTS if name in fields}
    return next((name for name, verdict in verdicts.items() if verdict in BAD), "")


def read_messages(items: list[Any], where: str) -> list[Message]:
    if all(isinstance(item, str) for item in items):  # the two speakers take turns
        roles = "user", "assistant"
        return [side(text, roles[i % 2], where)[0] for i, text in enumerate(items)]
    return [message for item in items for message in read_turn(item, where)]


def read_turn(item: Any, where: str) -> list[Message]:
    """One message, or a question with its answer."""
    if isinstance(item, list) and len(item) == 2:
        return side(item[0], "user", where) + side(item[1], "assistant", where)
    fields = lower_case(item) if isinstance(item, dict) else {}
    role_key = next((key for key in ROLE_KEYS if key in fields), None)
    spelled = str(fields.pop(role_key)).strip().lower() if role_key else ""
    content_key = next((key for key in CONTENT_KEYS if fields.get(key) is not None), "content")
    content = fields.get(content_key)
    calls = take_list(fields, "tool_calls", where)
    if fields.get("function_call"):
        calls = [fields.pop("function_call")]
    if spelled == "function_call":
        calls = [parse_json(str(content), f"The call in {where}", dict, "Write it as JSON.")]
        content = ""
    if spelled in ROLES and (calls or not fields.keys().isdisjoint(CONTENT_KEYS)):
        message: Message = {"role": ROLES[spelled], "content": text_of(content)}
        if calls:
            message["tool_calls"] = [tool_call(call, where) for call in calls]
        if marked_bad(fields):
            message["weight"] = 0
        # The rest, such as a name or the reasoning, is for the template, if it wants them.
        message = {k: v for k, v in fields.items() if k != content_key and v is not None} | message
        return [message]
    for asks, answers in [] if spelled else PAIRS:
        if asks in fields and answers in fields:
            system = side(fields.pop("system"), "system", where) if fields.get("system") else []
            turn = system + side(fields.pop(asks), "user", where)
            turn += side(fields.pop(answers), "assistant", where)
            turn = as_prompt(turn) if marked_bad(fields) else turn
            return [*turn[:-1], fields | turn[-1]]
    raise UserError(
        f"{where} has the message {brief(repr(item), 80)}. Each needs a content, and a role of "
        "system, user, assistant or tool."
    )


def text_of(content: Any) -> str:
    """A message's content, which may come in parts."""
    if not isinstance(content, list):
        return as_text(content)
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if None in texts:
        raise LeftOut("a message has a part that is not text")
    return "\n".join(map(as_text, texts))


def tool_call(call: Any, where: str) -> dict[str, Any]:
    """Templates take the arguments as an object, where OpenAI's files hold them as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise UserError(f"{where} has a tool call with no name and arguments. Fix it.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"A tool call in {where}", object, "Write it as JSON.")
    outer = call if "function" in call else {"type": "function"}
    return outer | {"function": function | {"arguments": arguments}}


def examples_of(
    messages: list[Message], tools: Tools, tokenizer: Tokenizer, template: str
) -> list[Example]:
    """One example, and one more for each answer that the template alters once it is history."""
    if tokenizer.eot is None:
        raise UserError(
            f"Answers need an end-of-text token, and the {tokenizer.kind} tokenizer has none. "
            "Use gpt2 or byte."
        )
    if not is_jinja(template):  # ours has no use for a blank message
        messages = [m for m in messages if m["content"].strip() or m.get("tool_calls")]
    if not any(map(is_target, messages)):
        if any(is_target(m | {"weight": 1}) for m in messages):
            raise LeftOut("marked as a bad answer")
        return []
    examples: list[Example] = []
    waiting, size = [len(messages) - 1], 0
    for i in waiting:
        turns = as_prompt(messages[:i]) + [messages[i]] if examples else messages
        length = sum(len(m["content"]) for m in turns)
        size += length + i * MESSAGE_COST
        if length > MAX_CHARACTERS or size > 32 * MAX_CHARACTERS:
            raise LeftOut(f"a conversation of over {MAX_CHARACTERS:,} characters")
        try:
            examples.append(make_example(tokenizer, turns, template, tools))
        except UserError as error:
            raise LeftOut(brief(str(error).removesuffix(".").replace("The", "the", 1))) from None
        waiting += examples[-1].apart
    return [example for example in [*examples[1:], examples[0]] if example.answers]


def gather_messages(records: Iterator[tuple[str, Record]]) -> Iterable[tuple[str, Record]]:
    """A table with a message in each row becomes a record for each conversation.

    Rows go by their id. In a table of messages alone, a system message begins a conversation.
    """
    if (first := next(records, None)) is None:
        return []
    (start, columns), records = first, chain([first], records)
    if role_of(columns) is None or columns.keys().isdisjoint(CONTENT_KEYS):
        return records
    id_field = next((name for name in CONVERSATION_IDS if name in columns), "")
    conversations: dict[object, tuple[str, Record]] = {}
    key: object = None
    for where, row in records:
        others = [name for name in row if name not in ("role", "name", *CONTENT_KEYS, *VERDICTS)]
        if links := [name for name in others if re.search("parent|reply_?to", name)]:
            raise UserError(
                f"{start} is a message in a tree, linked by {links[0]!r}. Save each path through "
                "it as a list of messages, or pass --field=NAME to train on the texts alone."
            )
        if id_field:  # a spreadsheet may give the id in a conversation's first row only
            key = key if (given := row.pop(id_field, "")) in ("", None) else str(given)
        elif others := [name for name in others if not name.startswith("tool_call")]:
            raise UserError(
                f"{start} is one message, and no column says of which conversation. If one of "
                f"{brief(others)} does, rename it to conversation_id; if none does, remove them."
            )
        elif role_of(row) == "system":
            key = where
        conversations.setdefault(key, (where, {"messages": []}))[1]["messages"].append(row)
    return conversations.values()


def role_of(record: Record) -> str | None:
    return ROLES.get(str(record.get("role")).strip().lower())
