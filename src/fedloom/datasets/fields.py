"""A record's fields: their usual names, `task.fields`, and those that look like content but are not used."""

import json
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from fedloom.datasets.cells import GAPS, category
from fedloom.datasets.records import DataRecord
from fedloom.datasets.reporting import note
from fedloom.errors import InputError

#: What a field can mean, and its usual names. `task.fields` renames a field to the first of them.
NAMES = {
    "prompt": ("instruction", "prompt", "question"),
    "context": ("context", "input"),
    "answer": ("response", "output", "completion", "answer"),
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "history": ("history", "chat_history", "conversation_history"),
    "messages": ("messages", "conversations", "conversation"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "tools": ("tools", "functions"),
    "label": ("label", "kto_tag"),
}
Meaning = Literal[
    "prompt", "context", "answer", "system", "history", "messages", "chosen", "rejected", "tools", "label"
]
#: For each meaning: a field, several whose texts are joined, or None if no field has that meaning.
Fields = dict[Meaning, str | list[str] | None]

#: Fields with these names are reported if they hold text and are not used.
_CONTENT = {name for meaning, names in NAMES.items() if meaning != "label" for name in names}
_CONTENT |= {"text", "query", "passage", "document", "choices", "options", "solution", "explanation", "rationale"}
_CONTENT |= {"reasoning", "reasoning_content", "thinking", "refusal", "image", "images", "audio", "video"}
#: Under any other name, text counts as content from this many words on.
_SENTENCE = 6


def lowered(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in fields.items()}


def first_of(fields: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of `names` with a value. A table that joins layouts has null for the fields of the others."""
    present = [name for name in names if name in fields]
    filled = [name for name in present if fields[name] is not None]
    return next(iter(filled or present), None)


def sources_in(mapping: Mapping[Any, str | list[str] | None]) -> dict[str, list[str]]:
    """`task.fields`, with a list of names in lower case for each meaning."""
    sources = {}
    for meaning, names in mapping.items():
        listed = [names] if isinstance(names, str) else names
        sources[meaning] = [name.strip().lower() for name in listed or []]
    return sources


def renamed(record: DataRecord, sources: Mapping[str, list[str]]) -> DataRecord:
    """The record with the fields in `sources` under their usual names. A meaning whose field it lacks is left alone."""
    original = lowered(record.fields)
    values = {}
    for meaning, names in sources.items():
        try:
            values[meaning] = [_at(original, name) for name in names]
        except KeyError as error:
            note(f"this record has no field {error}, which task.fields.{meaning} names.", record.where)

    taken = {name for meaning in values for name in sources[meaning]}
    replaced = {name for meaning in values for name in NAMES.get(meaning, (meaning,))}
    usual = {name for names in NAMES.values() for name in names}
    dropped = replaced | (taken & usual)
    fields = {name: value for name, value in original.items() if name not in dropped}
    for meaning, parts in values.items():
        if parts:
            usual_name = NAMES.get(meaning, (meaning,))[0]
            fields[usual_name] = parts[0] if len(parts) == 1 else _joined(parts)

    label = fields.get("label")
    if "label" in values and str(label).strip().casefold() not in GAPS:
        fields["label"] = truth_of(label)
        if fields["label"] is None:
            raise InputError(
                f"{record.where}: task.fields.label names a field whose value is {shown(label)}. "
                "Mark a good answer with 1, true or yes, and a bad one with 0, false or no."
            )
    # A field that was taken stays under its own name too, since it may name the client.
    for name in (taken & original.keys()) - usual:
        fields[name] = UsedText(original[name]) if isinstance(original[name], str | int) else None
    return replace(record, fields=fields)


def _joined(values: list[Any]) -> str:
    """Several fields as paragraphs. A list gets a line for each item."""
    texts = []
    for value in values:
        if isinstance(value, list):
            texts.append("\n".join(map(str, value)))
        elif value is not None:
            texts.append(str(value))
    return "\n\n".join(text for text in texts if text.strip())


def truth_of(value: Any) -> bool | None:
    """False for 0 and True for 1, also as "0.0" or "no" or Postgres's "f". None for any other value."""
    if not isinstance(value, Hashable):
        return None
    truths: dict[object, bool] = {0: False, "f": False, 1: True, "t": True}
    return truths.get(category(value) if isinstance(value, str) else value)


class UsedText(str):
    """The text of a field that `task.fields` has put to use under another name."""


def _at(fields: dict[str, Any], name: str) -> Any:
    """The field's value. A dot leads into an object, as in `answers.text`."""
    outer, dot, inner = name.partition(".")
    if name not in fields and dot and isinstance(fields.get(outer), dict):
        return _at(lowered(fields[outer]), inner)
    return fields[name]


def note_unused(fields: Mapping[str, Any], used: Collection[str | None], said: list[str], where: str) -> None:
    """Report each other field that looks like content, unless the texts in `said` have it anyway."""
    for name, value in fields.items():
        if name in used or isinstance(value, UsedText):
            continue
        for text in _texts_in(value):
            is_content = name in _CONTENT or len(text.split(maxsplit=_SENTENCE)) >= _SENTENCE or _is_cjk(text)
            if is_content and text.strip() and not any(text.strip() in part for part in said):
                note(f"the field {name!r:.60} is not used. If it should be, name it in task.fields.", where)
                break


def _is_cjk(text: str) -> bool:
    """Whether the text is a sentence in a script that has no spaces."""
    return not text.isascii() and sum("\u0e00" <= letter <= "\u9fff" for letter in text[:80]) >= 2 * _SENTENCE


def _texts_in(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += [inner for key, inner in item.items() if key not in ("role", "from")]
        elif isinstance(item, list):
            pending += item
        elif isinstance(item, str):
            yield item
        elif isinstance(item, bytes):
            yield "\0"  # stands for a picture or a sound, which no text contains


def shown(value: Any) -> str:
    """The beginning of a value, for a message."""
    return json.dumps(value, default=str)[:80]
