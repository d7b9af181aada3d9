"""Instructions, chats and preference pairs in their usual layouts, each read as a prompt and its answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fedloom.datasets.fields import NAMES, first_of, lowered, note_unused, shown, truth_of
from fedloom.datasets.messages import (
    Message,
    history_in,
    is_marked_bad,
    merged,
    message,
    messages_in,
    paragraphs,
    text_of,
    tools_in,
    transcript,
)
from fedloom.datasets.records import DataRecord, decoded
from fedloom.datasets.reporting import note
from fedloom.errors import InputError

#: The fields that may hold the prompt, in the order in which they are tried.
_PROMPT_FIELDS = (*NAMES["prompt"], *NAMES["messages"], *NAMES["context"])
_MARKED = "an answer marked as not to be learnt"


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
    #: The schemas of the tools that the model may call.
    tools: Sequence[dict[str, Any]] = ()
    #: The tool calls that go with each answer, if any has some.
    calls: Sequence[list[dict[str, Any]]] = ()


def examples_in(record: DataRecord) -> Iterator[Conversation]:
    """What a record holds for supervised tuning. Of a preference pair, that is the chosen side."""
    fields = _fields(record)
    where = record.where
    if "instances" in fields:
        yield from _instances(fields, where)
        return
    answer = first_of(fields, (*NAMES["answer"], *NAMES["chosen"]))
    chat = first_of(fields, NAMES["messages"])
    if chat and _chat_stands_alone(fields, answer, where):
        messages = _with_earlier(messages_in(fields[chat], chat, where), fields, where)
        used = [chat]
    elif answer:
        messages, used = _dialogue(fields, answer, where)
    else:
        raise _missing("answer", fields, where, "'instruction' and 'response', or 'messages'")
    _note_unused(fields, used, messages, where)

    flaw = _MARKED if _is_marked_bad(fields, where) else None
    # A message has a weight only if that is 0.
    learnt = [at for at, turn in enumerate(messages) if turn["role"] == "assistant" and "weight" not in turn]
    if any("weight" in turn for turn in messages):
        if learnt:
            note("an answer is marked as not to be learnt, and is not.", where)
        else:
            flaw = _MARKED
    if learnt and 0 < learnt[-1] < len(messages) - 1:
        note("the turns after the last answer to learn teach nothing, and are left out.", where)
        del messages[learnt[-1] + 1 :]
    yield _conversation([messages], fields, where, flaw)


def _chat_stands_alone(fields: dict[str, Any], answer: str | None, where: str) -> bool:
    """Whether a record's chat is the whole example, and not the prompt for its field `answer`."""
    if not answer or fields[answer] is None:
        return True
    return answer in NAMES["answer"] and _is_answered(fields, where)


def pairs_in(record: DataRecord) -> Iterator[Conversation]:
    """A record's preference pair."""
    fields = _fields(record)
    where = record.where
    chosen_field = first_of(fields, NAMES["chosen"])
    rejected_field = first_of(fields, NAMES["rejected"])
    if not chosen_field or not rejected_field:
        raise _missing("'rejected'" if chosen_field else "'chosen'", fields, where, "'chosen' and 'rejected'")
    chosen, used = _dialogue(fields, chosen_field, where)
    rejected, _ = _dialogue(fields, rejected_field, where)
    _note_unused(fields, used, chosen + rejected, where)
    is_marked = _is_marked_bad(fields, where) or any("weight" in one for one in chosen[-1:])
    yield _conversation([chosen, rejected], fields, where, _MARKED if is_marked else None)


def _conversation(sides: list[list[Message]], fields: dict[str, Any], where: str, flaw: str | None) -> Conversation:
    """`sides` holds one whole conversation, or the chosen and the rejected one of a pair."""
    prompts, replies = zip(*map(_last_answer, sides), strict=True)
    answers = tuple(one["content"] for one in replies)
    calls = [one.get("tool_calls", []) for one in replies]
    flaw = flaw or _flaw(prompts[0], replies)
    if not flaw and len(sides) == 2:
        if prompts[0] != prompts[1]:
            flaw = "two different prompts"
        elif answers[0].strip() == answers[1].strip() and calls[0] == calls[1]:
            flaw = "equal answers"
    tools_field = first_of(fields, NAMES["tools"])
    tools = tools_in(fields[tools_field], where) if tools_field else []
    return Conversation(prompts[0], answers, fields, where, flaw, tools, calls if any(calls) else ())


def _fields(record: DataRecord) -> dict[str, Any]:
    fields = lowered(record.fields)
    inner = fields.get("input")
    if isinstance(inner, dict) and "messages" in inner:  # OpenAI's preference pairs
        fields |= lowered(fields.pop("input"))
    for name in NAMES["messages"]:
        if name in fields:
            fields[name] = decoded(fields[name])
    return fields


def _is_answered(fields: dict[str, Any], where: str) -> bool:
    """Whether the only prompt is a chat that ends with an answer of its own."""
    asked = first_of(fields, _PROMPT_FIELDS)
    if asked not in NAMES["messages"] or not isinstance(fields[asked], list):
        return False
    messages = messages_in(fields[asked], asked, where)
    return bool(messages) and messages[-1]["role"] == "assistant"


def _is_marked_bad(fields: dict[str, Any], where: str) -> bool:
    if truth_of(fields.get("kto_tag")) is False:
        return True
    label = fields.get("label")
    if truth_of(label) is False and str(label).strip().lower() != "false":
        note("its label is 0, and it is learnt. If 0 marks a bad answer, set task.fields.label to label.", where)
    return is_marked_bad(fields, NAMES["label"], where)


def _note_unused(fields: dict[str, Any], used: list[str], messages: list[Message], where: str) -> None:
    others = [first_of(fields, NAMES[meaning]) for meaning in ("history", "tools", "rejected")]
    note_unused(fields, used + others, [one["content"] for one in messages], where)


def _instances(task: dict[str, Any], where: str) -> Iterator[Conversation]:
    """A Natural Instructions task: one definition for many instances."""
    instances = task.pop("instances")
    if not isinstance(instances, list) or "definition" not in task:
        raise InputError(f"{where}: a Natural Instructions task needs a 'Definition' and a list of 'Instances'.")
    definition = "\n".join(_texts(task["definition"], "Definition", where))
    categories = _texts(task.get("categories", []), "Categories", where)
    task.setdefault("category", categories[0] if categories else None)
    for number, instance in enumerate(instances, 1):
        place = f"{where}, instance {number}"
        own = lowered(instance) if isinstance(instance, dict) else {}
        if "output" not in own:
            raise _missing("'output'", own, place, "'input' and 'output'")
        prompt = [message("user", paragraphs(definition, text_of(own.get("input"), "input", place)))]
        answers = tuple(text for text in _texts(own["output"], "output", place) if text.strip()) or ("",)
        note_unused(own, ("input", "output"), [], place)
        yield Conversation(prompt, answers, task, place, _flaw(prompt, [message("assistant", answers[0])]))


def _dialogue(fields: dict[str, Any], name: str, where: str) -> tuple[list[Message], list[str]]:
    """The whole conversation that ends with the field `name`, and the fields whose content it holds in full."""
    value = fields[name]
    asked = first_of(fields, _PROMPT_FIELDS)
    if isinstance(value, list | dict):
        reply = messages_in(value, name, where)
    else:
        text = text_of(value, name, where)
        # Beside a prompt, only hh-rlhf's own opening tells a transcript from an answer that is a dialogue.
        may_be_transcript = not asked or text.startswith("\n\nHuman:")
        turns = transcript(text) if may_be_transcript else None
        reply = turns or [message("assistant", text)]
    if any(one["role"] == "user" for one in reply):
        return _with_earlier(reply, fields, where), [name]
    if not asked:
        _, last = _last_answer(reply)
        if not last["content"].strip():
            return [], [name]
        raise _missing("prompt", fields, where, "a 'prompt' or an 'instruction'")

    if isinstance(fields[asked], list | dict):
        prompt = messages_in(fields[asked], asked, where)
        if _is_answered(fields, where):
            replaced = prompt.pop()
            if replaced["content"] != fields.get("chosen"):
                note(f"the last answer in {asked!r} is left out, since {name!r} takes its place.", where)
    elif turns := transcript(text_of(fields[asked], asked, where)):
        prompt = turns
        if reply and prompt[-1]["role"] == "assistant":  # The answer goes on from "Assistant:".
            reply[0]["content"] = (prompt.pop()["content"] + reply[0]["content"]).strip()
    else:
        prompt = [message("user", _question(fields, asked, where))]
    return _with_earlier(prompt + reply, fields, where), [name, asked]


def _question(fields: dict[str, Any], asked: str, where: str) -> str:
    """The prompt, its context, and any second prompt, as one text.

    A second prompt is left out if one of the two contains the other, as a formatted copy does.
    """
    parts = [text_of(fields.get(key), key, where) for key in dict.fromkeys((asked, *NAMES["context"]))]
    for key in NAMES["prompt"]:
        if key != asked and isinstance(fields.get(key), str):
            text = text_of(fields[key], key, where)
            first = parts[0].strip()
            is_contained = any(text.strip() in part for part in parts)
            contains_first = bool(first) and first in text
            if not is_contained and not contains_first:
                parts.append(text)
    return paragraphs(*parts)


def _with_earlier(messages: list[Message], fields: dict[str, Any], where: str) -> list[Message]:
    """The messages, after the record's system prompt and history, unless they have those already."""
    if not messages:
        return messages
    if history_field := first_of(fields, NAMES["history"]):
        earlier = history_in(fields[history_field], history_field, where)
        start = 1 if messages[0]["role"] == "system" else 0
        if earlier != messages[start : start + len(earlier)]:
            if start == len(messages):
                messages = []
            else:
                messages = merged([*messages[:start], *earlier, messages[start]]) + messages[start + 1 :]
    if system_field := first_of(fields, NAMES["system"]):
        system = text_of(fields[system_field], system_field, where)
        if system.strip() and messages and messages[0]["role"] != "system":
            return [message("system", system), *messages]
    return messages


def _last_answer(messages: list[Message]) -> tuple[list[Message], Message]:
    """The prompt, and the answer that ends the messages. That is empty if they end otherwise."""
    if messages and messages[-1]["role"] == "assistant":
        return messages[:-1], messages[-1]
    return messages, message("assistant", "")


def _flaw(prompt: list[Message], replies: Sequence[Message]) -> str | None:
    if not all(one["content"].strip() or "tool_calls" in one for one in replies):
        return "an empty answer"
    return None if any(one["content"].strip() for one in prompt) else "an empty prompt"


def _texts(value: Any, name: str, where: str) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [text_of(item, name, where) for item in items]


def _missing(what: str, fields: dict[str, Any], where: str, needed: str) -> InputError:
    return InputError(
        f"{where}: found no {what} among the fields {shown(list(fields))}. It needs {needed}. "
        "If they have other names, give those in task.fields, as in {prompt: q, answer: a}."
    )
