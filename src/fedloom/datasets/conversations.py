"""Instructions, chats and preference pairs in their usual layouts, each read as a prompt and its answers."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fedloom.datasets.records import Record
from fedloom.errors import InputError, suggest

#: A `role` and its `content`, as chat templates take them.
Message = dict[str, str]

_ROLES = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_ROLES |= {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant"}
_PROMPTS = ("instruction", "prompt", "question")
_CONTEXTS = ("context", "input")
_ANSWERS = ("response", "output", "completion", "answer")
_CHATS = ("messages", "conversations", "conversation")

_TURN = re.compile(r"(?:\A\s{0,8}|\r?\n\r?\n)(Human|Assistant):")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Conversation:
    prompt: list[Message]
    #: A pair's chosen and rejected answer, or else every right answer, the one to learn first.
    answers: tuple[str, ...]
    #: The record's fields, by their names in lower case.
    fields: dict[str, Any]
    where: str
    #: Why the example is of no use, in words that follow "dropped for".
    flaw: str | None = None


def examples_in(record: Record) -> Iterator[Conversation]:
    """What a record holds for supervised tuning. Of a preference pair, that is the chosen side."""
    fields = _lowered(record.fields)
    if "instances" in fields:
        yield from _instances(fields, record.where)
        return
    answer, chat = _first(fields, (*_ANSWERS, "chosen")), _first(fields, _CHATS)
    if chat and (not answer or fields[answer] is None):
        messages = _with_system(_messages(fields[chat], chat, record.where), fields, record.where)
    elif answer:
        messages = _dialogue(fields, answer, record.where)
    else:
        raise _missing("answer", fields, record.where, "'instruction' and 'response', or 'messages'")
    while len(messages) > 2 and messages[-1]["role"] != "assistant":
        messages.pop()  # A last question that nobody answered teaches nothing.
    prompt, reply = _last_answer(messages)
    yield Conversation(prompt, (reply,), fields, record.where, _flaw(prompt, reply))


def pairs_in(record: Record) -> Iterator[Conversation]:
    """A record's preference pair."""
    fields = _lowered(record.fields)
    for side in ("chosen", "rejected"):
        if side not in fields:
            raise _missing(f"'{side}'", fields, record.where, "'chosen' and 'rejected'")
    prompt, chosen = _last_answer(_dialogue(fields, "chosen", record.where))
    other_prompt, rejected = _last_answer(_dialogue(fields, "rejected", record.where))
    flaw = _flaw(prompt, chosen, rejected)
    if not flaw and prompt != other_prompt:
        flaw = "two different prompts"
    elif not flaw and chosen.strip() == rejected.strip():
        flaw = "equal answers"
    yield Conversation(prompt, (chosen, rejected), fields, record.where, flaw)


def _instances(task: dict[str, Any], where: str) -> Iterator[Conversation]:
    """A Natural Instructions task: one definition for many instances."""
    instances = task.pop("instances")
    if not isinstance(instances, list) or "definition" not in task:
        raise InputError(f"{where}: a Natural Instructions task needs a 'Definition' and a list of 'Instances'.")
    definition = "\n".join(_texts(task["definition"], "Definition", where))
    task.setdefault("category", next(iter(_texts(task.get("categories", []), "Categories", where)), None))
    for number, instance in enumerate(instances, 1):
        place = f"{where}, instance {number}"
        own = _lowered(instance) if isinstance(instance, dict) else {}
        if "output" not in own:
            raise _missing("'output'", own, place, "'input' and 'output'")
        prompt = [_message("user", _paragraphs(definition, _text(own.get("input"), "input", place)))]
        answers = tuple(text for text in _texts(own["output"], "output", place) if text.strip()) or ("",)
        yield Conversation(prompt, answers, task, place, _flaw(prompt, *answers))


def _dialogue(fields: dict[str, Any], name: str, where: str) -> list[Message]:
    """The whole conversation that ends with the field `name`."""
    value = fields[name]
    asked = _first(fields, (*_PROMPTS, *_CHATS, *_CONTEXTS))
    if isinstance(value, list | dict):
        reply = _messages(value, name, where)
    else:
        text = _text(value, name, where)
        # Beside a prompt, only hh-rlhf's own opening tells a transcript from an answer that is a dialogue.
        whole = not asked or text.startswith("\n\nHuman:")
        reply = (_transcript(text) if whole else None) or [_message("assistant", text)]
    if any(message["role"] == "user" for message in reply):
        return _with_system(reply, fields, where)
    if not asked:
        if not _last_answer(reply)[1].strip():
            return []
        raise _missing("prompt", fields, where, "a 'prompt' or an 'instruction'")

    if isinstance(fields[asked], list | dict):
        prompt = _messages(fields[asked], asked, where)
    elif transcript := _transcript(_text(fields[asked], asked, where)):
        prompt = transcript
        if reply and prompt[-1]["role"] == "assistant":  # The answer goes on from "Assistant:".
            reply[0]["content"] = (prompt.pop()["content"] + reply[0]["content"]).strip()
    else:
        parts = (_text(fields.get(key), key, where) for key in dict.fromkeys((asked, *_CONTEXTS)))
        prompt = [_message("user", _paragraphs(*parts))]
    return _with_system(prompt + reply, fields, where)


def _transcript(text: str) -> list[Message] | None:
    """The turns of an hh-rlhf transcript, or None for other text."""
    before, *turns = _TURN.split(text)
    if before or turns[:1] != ["Human"]:
        return None
    pairs = zip(turns[::2], turns[1::2], strict=True)
    return _merged([_message(_ROLES[role.lower()], content.strip()) for role, content in pairs])


def _messages(value: Any, name: str, where: str) -> list[Message]:
    messages = []
    for item in value if isinstance(value, list) else [] if value is None else [value]:
        own = _lowered(item) if isinstance(item, dict) else {}
        role, content = _first(own, ("role", "from")), _first(own, ("content", "value"))
        if not role or not content:
            raise InputError(
                f"{where}: '{name}' must be a list of messages, each with a 'role' and a 'content', "
                f"but it holds {_shown(item)}."
            )
        speaker = _text(own[role], role, where).strip().lower()
        if speaker not in _ROLES:
            raise InputError(f"{where}: {_shown(speaker)} is not a role. {suggest(speaker, {*_ROLES.values()})}")
        parts = own[content] if isinstance(own[content], list) else [own[content]]
        texts = (part.get("text", part) if isinstance(part, dict) else part for part in parts)
        messages.append(_message(_ROLES[speaker], "".join(_text(text, content, where) for text in texts)))
    return _merged(messages)


def _merged(messages: list[Message]) -> list[Message]:
    """One message for a speaker's turns in a row, since many chat templates need roles to alternate."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"]:
            merged[-1]["content"] = _paragraphs(merged[-1]["content"], message["content"])
        else:
            merged.append(message)
    return merged


def _with_system(messages: list[Message], fields: dict[str, Any], where: str) -> list[Message]:
    system = _text(fields.get("system"), "system", where)
    if system.strip() and messages and messages[0]["role"] != "system":
        return [_message("system", system), *messages]
    return messages


def _last_answer(messages: list[Message]) -> tuple[list[Message], str]:
    if messages and messages[-1]["role"] == "assistant":
        return messages[:-1], messages[-1]["content"]
    return messages, ""


def _flaw(prompt: list[Message], *answers: str) -> str | None:
    if not all(answer.strip() for answer in answers):
        return "an empty answer"
    return None if any(message["content"].strip() for message in prompt) else "an empty prompt"


def _text(value: Any, name: str, where: str) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"{where}: '{name}' must be text, not {_shown(value)}.")
    if isinstance(value, str):
        # JSON can escape half of an emoji that was cut in two, and tokenizers refuse that.
        return value if value.isascii() else _HALF_CHARACTER.sub("\ufffd", value)
    return "" if value is None or value != value else json.dumps(value)  # NaN is pandas' empty cell.


def _texts(value: Any, name: str, where: str) -> list[str]:
    return [_text(item, name, where) for item in (value if isinstance(value, list) else [value])]


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _lowered(fields: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in fields.items()}


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of `names` with a value. A table that joins layouts has null for the fields of the others."""
    present = [name for name in names if name in fields]
    return next((name for name in present if fields[name] is not None), present[0] if present else None)


def _shown(value: Any) -> str:
    return json.dumps(value)[:80]


def _missing(what: str, fields: dict[str, Any], where: str, needed: str) -> InputError:
    return InputError(f"{where}: found no {what} among the fields {_shown(list(fields))}. It needs {needed}.")
