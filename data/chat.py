"""Questions and answers: the records that hold them, and the text that a model sees."""

from typing import Any

from briskgpt.errors import UserError

TEMPLATE = "### Question:\n{question}\n\n### Answer:\n"

# The fields of a question and of its answer. The first pair that a record has is used.
PAIRS = [
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
]
CHATS = ("messages", "conversations")  # OpenAI's name, and ShareGPT's
ASKERS, ANSWERERS = ("system", "developer", "user", "human", "tool"), ("assistant", "gpt")


def format_prompt(template: str, question: str) -> str:
    """The text that a tuned model continues with its answer, and then with end-of-text."""
    return template.replace("{question}", as_text(question, "The question").strip())


def as_text(value: Any, where: str) -> str:
    """A field's text, with the line ends that a text file is read with."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
    if value is None or isinstance(value, int | float):
        return "" if value is None else str(value)
    raise UserError(f"{where} holds {value!r:.40}, which is not text. Fix it, or set --field.")


def turns_of(record: dict[str, Any], field: str, where: str) -> list[tuple[str, str]] | None:
    """A record's (question, answer) turns, or None if it is not that kind of record."""
    for name in [field] if field else CHATS:
        if isinstance(record.get(name), list):
            return chat_turns(record[name], where)
    for asks, answers in [field.partition(",")[::2]] if field else PAIRS:
        if answers and asks in record and answers in record:
            extra = [] if field or asks != "instruction" else ["input", "context"]
            parts = [as_text(record.get(name), where).strip() for name in [asks, *extra]]
            question = "\n\n".join(filter(None, parts))
            answer = as_text(record[answers], where).strip()
            return [(question, answer)] if question and answer else []
    return None


def chat_turns(messages: list[Any], where: str) -> list[tuple[str, str]]:
    """All that was said since the last answer, a system message too, is the next question."""
    turns, said = [], []
    for message in messages:
        fields = {k.lower(): v for k, v in message.items()} if isinstance(message, dict) else {}
        role = str(fields.get("role", fields.get("from"))).lower()
        if role not in ASKERS + ANSWERERS or not fields.keys() & {"content", "value"}:
            raise UserError(
                f"{where} has the message {message!r:.60}. Each needs a content, and a role of "
                "system, user or assistant."
            )
        if text := as_text(fields.get("content", fields.get("value")), where).strip():
            if role in ASKERS:
                said.append(text)
            else:
                turns.append(("\n\n".join(said), text))
                said = []
    return turns
