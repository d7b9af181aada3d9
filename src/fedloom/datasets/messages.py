"""The turns of a chat, as chat templates take them."""

import json
import re
from typing import Any

from fedloom.datasets.fields import first_of, lowered, note_unused, shown
from fedloom.datasets.records import decoded
from fedloom.datasets.reporting import note
from fedloom.errors import InputError, suggest

#: A `role` and its `content`. An answer may have `tool_calls`, and `weight: 0` if it is not to be learnt.
#: A tool's message may have its `name` and a `tool_call_id`.
Message = dict[str, Any]

#: The role that each speaker's name stands for.
_ROLES = {
    name: names[0]
    for names in (
        ("system", "developer"),
        ("user", "human", "prompter"),
        ("assistant", "gpt", "model", "chatgpt", "bing", "bard", "bot", "ai", "function_call"),
        ("tool", "function", "observation", "ipython", "function_response"),
    )
    for name in names
}
_TEXT_TYPES = ("text", "input_text", "output_text")
_TURN = re.compile(r"(?:\A\s{0,8}|\r?\n\r?\n)(Human|Assistant):")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def transcript(text: str) -> list[Message] | None:
    """The turns of an hh-rlhf transcript, or None for other text."""
    before, *turns = _TURN.split(text)
    if before or turns[:1] != ["Human"]:
        return None
    pairs = zip(turns[::2], turns[1::2], strict=True)
    return merged([message(_ROLES[role.lower()], content.strip()) for role, content in pairs])


def messages_in(value: Any, name: str, where: str) -> list[Message]:
    items = [] if value is None else _listed(value)
    return merged([_message(item, name, where) for item in items])


def _message(item: Any, name: str, where: str) -> Message:
    own = lowered(item) if isinstance(item, dict) else {}
    role = first_of(own, ("role", "from"))
    content = first_of(own, ("content", "value"))
    calls = own.get("tool_calls") or own.get("function_call")
    if not role or not (content or calls):
        raise InputError(
            f"{where}: '{name}' must be a list of messages, each with a 'role' and a 'content', "
            f"but it holds {shown(item)}."
        )
    speaker = text_of(own[role], role, where).strip().lower()
    if speaker not in _ROLES:
        raise InputError(f"{where}: {shown(speaker)} is not a role. {suggest(speaker, {*_ROLES.values()})}")
    said = own[content] if content else None
    if speaker == "function_call":  # ShareGPT makes a call a turn of its own.
        calls = said
        said = None
    parts = [_text_of_part(part) for part in _listed(said)]
    if _ROLES[speaker] == "tool" and any(isinstance(part, dict | list) for part in parts):
        parts = [json.dumps(said, ensure_ascii=False, default=str)]
    found = message(_ROLES[speaker], "".join(text_of(part, content or "content", where) for part in parts))
    if found["role"] == "tool":
        found |= {key: text_of(own[key], key, where) for key in ("name", "tool_call_id") if own.get(key)}
    if calls := decoded(calls):
        if found["role"] != "assistant":
            raise InputError(f"{where}: a {found['role']} message has tool calls, and only the assistant's may.")
        found["tool_calls"] = [_call(call, where) for call in _listed(calls)]
    if len(own) > 2:  # Most messages have only a role and a content.
        if found["role"] == "assistant" and is_marked_bad(own, ("train", "training", "label"), where):
            found["weight"] = 0
        note_unused(own, (role, content, "tool_calls", "function_call"), [found["content"]], where)
    return found


def _text_of_part(part: Any) -> Any:
    """The text of one part of a message's content, or else the part itself.

    `value` and `content` count only in a part whose type is text. In others they hold a picture's path or a call.
    """
    if not isinstance(part, dict):
        return part
    if part.get("type") in _TEXT_TYPES:
        return part.get(first_of(part, ("text", "value", "content")), part)
    return part if part.get("text") is None else part["text"]  # A table gives a picture a null text.


def is_marked_bad(fields: dict[str, Any], flags: tuple[str, ...], where: str) -> bool:
    """Whether the weight is 0, or one of `flags` is false."""
    weight = re.sub(r"\.0+$", "", str(fields.get("weight")).strip().lower())
    if weight not in ("0", "1", "false", "true", "none", "nan", ""):
        note("a weight other than 0 or 1 counts as 1.", where)
    return weight in ("0", "false") or any(str(fields.get(flag)).strip().lower() == "false" for flag in flags)


def _call(call: Any, where: str) -> dict[str, Any]:
    """A tool call in transformers' form, which has the arguments as an object. OpenAI's has them as JSON text."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{where}: a tool call needs a 'name' and 'arguments', and this one is {shown(call)}.")
    arguments = decoded(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise InputError(f"{where}: a tool call's arguments must be a JSON object, not {shown(arguments)}.")
    own_id = {"id": call["id"]} if call.get("id") else {}
    return own_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def tools_in(value: Any, where: str) -> list[dict[str, Any]]:
    if not value or value != value:  # NaN is pandas' empty cell.
        return []
    tools = _listed(decoded(value))
    if not all(isinstance(tool, dict) for tool in tools):
        note("its tools are not a list of JSON schemas, and are not used.", where)
        return []
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def history_in(value: Any, name: str, where: str) -> list[Message]:
    """Earlier turns: messages, pairs of a question and its answer, or a transcript."""
    value = decoded(value)
    if not isinstance(value, list | dict):
        text = text_of(value, name, where)
        if not text.strip():
            return []
        return transcript(text) or [message("user", text)]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        return messages_in(value, name, where)
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in value)
    return [message(role, text_of(text, name, where)) for pair in turns for role, text in pair]


def merged(messages: list[Message]) -> list[Message]:
    """One message for a speaker's turns in a row, since many chat templates need roles to alternate.

    The results of tool calls stay apart, as do answers of which only one is learnt.
    """
    found: list[Message] = []
    has_calls = False
    for turn in messages:
        last = found[-1] if found else {}
        has_calls = has_calls or "tool_calls" in turn
        is_alike = all(last.get(key) == turn.get(key) for key in ("role", "weight", "name", "tool_call_id"))
        is_result = has_calls and turn["role"] == "tool"
        if is_alike and not is_result:
            last["content"] = paragraphs(last["content"], turn["content"])
            if calls := [*last.get("tool_calls", ()), *turn.get("tool_calls", ())]:
                last["tool_calls"] = calls
        else:
            found.append(turn)
    return found


def text_of(value: Any, name: str, where: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{where}: '{name}' must be text, not {shown(value)}.")
    if isinstance(value, str):
        # JSON can escape half of an emoji that was cut in two, and tokenizers refuse that.
        return value if value.isascii() else _HALF_CHARACTER.sub("\ufffd", value)
    if value is None or value != value:  # NaN is pandas' empty cell.
        return ""
    return json.dumps(value) if isinstance(value, int | float) else str(value)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
