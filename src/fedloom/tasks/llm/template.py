"""Conversations as text, and where a chat template has put the answers.

A template is a program. It may trim or rewrite a message, end the last turn otherwise than the earlier ones, or
move the system text about. So a message is not searched for: it is changed, and the two texts are compared.
"""

import copy
import re
from bisect import bisect_left
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

from fedloom.datasets.conversations import Conversation
from fedloom.datasets.messages import Message
from fedloom.errors import InputError

#: For a model with no chat template: hh-rlhf's transcripts, with the end token after each answer.
_PLAIN = (
    "{% if tools %}{{ '\\n\\nTools: ' }}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}"
    "{{ '\\n\\n' + ('Human' if message.role == 'user' else message.role | capitalize) + ': ' }}"
    "{{ (message.content or '') | trim }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
)
#: Some templates write today's date, which would make a job's tokens change from day to day.
_TODAY = datetime(2025, 1, 1)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
#: Added to a message, to see where the template puts it. Unicode keeps this character out of all text.
_MARK = "\uffff"
#: A conversation that shows what the template writes around answers.
_PROBE = [
    {"role": "user", "content": "Ready?"},
    {"role": "assistant", "content": "Quite so"},
    {"role": "user", "content": "Steady?"},
    {"role": "assistant", "content": "Off we go"},
]
_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}},
}

Span = tuple[int, int]


class ChatTemplate:
    """A tokenizer's chat template. `source` replaces it, and a tokenizer that has none gets a plain one."""

    def __init__(self, tokenizer: Any, source: str | None = None):
        self._tokenizer = tokenizer
        if source:
            tokenizer.chat_template = source
        elif not tokenizer.chat_template:
            has_start_token = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
            tokenizer.chat_template = "{{ bos_token }}" + _PLAIN if has_start_token else _PLAIN
        # A model may have another template for tools. transformers lets no argument stand in for its clock.
        self._sources = [
            _CLOCK.sub(lambda call: repr(_TODAY.strftime(call[2])), tokenizer.get_chat_template(tools=tools))
            for tools in (None, [_TOOL])
        ]
        self._where = "task.model"
        self._tools: list[dict[str, Any]] = []

        _, found, closing = self.render(_PROBE[:2]).rpartition(_PROBE[1]["content"])
        if not found:
            raise InputError("the chat template leaves out the assistant's answers. Set task.chat_template.")
        written = self._special_token(closing)
        if not written and not tokenizer.eos_token:
            raise InputError("task.model: the tokenizer has no end token. Set eos_token, and save it again.")
        self._writes_end = bool(written)
        #: The token that ends the last answer, which need not be the tokenizer's own.
        self.end: str = written or tokenizer.eos_token
        between = self._between_turns() if written else ""
        #: The token that ends an answer when the conversation goes on.
        self.earlier_end = self.end
        if self.end not in between:
            self.earlier_end = self._special_token(between) or self.end
        lead, token, _ = between.partition(self.earlier_end)
        self._closing = re.compile(rf"\s*{re.escape((lead + token).lstrip())}" if token else "")

    def for_conversation(self, conversation: Conversation) -> Self:
        """The template with the conversation's tools, and with its place for errors."""
        own = copy.copy(self)
        own._where = conversation.where
        own._tools = list(conversation.tools)
        return own

    @cached_property
    def writes_tools(self) -> bool:
        own = copy.copy(self)
        own._tools = [_TOOL]
        return "probe_tool" in own.render(_PROBE[:1], ask=True)

    def render(self, messages: list[Message], ask: bool = False) -> str:
        """The messages as text. With `ask`, it ends with the request for an answer."""
        source = self._sources[1] if self._tools else self._sources[0]
        tools = self._tools or None
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=source, tokenize=False, add_generation_prompt=ask
            )
        except Exception as error:  # Jinja passes on Python's own errors, such as for text added to a list.
            raise InputError(
                f"{self._where}: the chat template fails: {error}. Change the messages, or task.chat_template."
            ) from None

    def text_and_spans(self, messages: list[Message], turns: list[int]) -> tuple[str, list[Span]]:
        """The text through the last answer's end token, and the span of each answer in `turns`, the last among them."""
        asked = self.render(messages[:-1], ask=True)
        text, ends = self._as_asked(messages, asked)
        for message, at in zip(messages, ends, strict=True):
            if at is None and "tool_calls" in message:
                raise self._left_out("a tool call", "Use a model whose template knows tools")
        spans = [self._answer_span(text, messages, ends, turn, asked) for turn in turns]

        last_start, last_end = spans[-1]
        for message, at in zip(messages, ends, strict=True):
            if message["role"] == "assistant" or not message["content"].strip():
                continue
            if at is None:
                advice = "Move its text into a message that the template writes"
                raise self._left_out(f"a {message['role']} message", advice)
            if at > last_start or any(start < at <= end for start, end in spans):
                raise self._unmaskable()
        text = text[:last_end]
        # A call may have an end token of its own.
        is_closed = text.endswith(self.end) or (self._writes_end and "tool_calls" in messages[-1])
        if not is_closed:
            text += self.end
        return text, spans

    def _answer_span(self, text: str, messages: list[Message], ends: list[int | None], turn: int, asked: str) -> Span:
        """Where an answer lies in `text`, with its end token.

        `ends` says where each message's content ends, and `asked` is the request for the last answer.
        """
        prompt_end = ends[turn - 1] or 0
        answer_end = ends[turn]
        if answer_end is not None and answer_end < prompt_end:
            raise self._unmaskable()
        if turn < len(messages) - 1:
            asked = self.render(messages[:turn], ask=True)
        start = self._start(text, messages[:turn], prompt_end, asked)
        end = max(start, answer_end or 0)
        if "tool_calls" in messages[turn]:
            end = self._end_of_calls(text, end, messages[: turn + 1])
        elif turn < len(messages) - 1:
            closing = self._closing.match(text, end)  # An end token further on is another message's.
            end = closing.end() if closing else end
        elif self._writes_end and self.end in text[end:]:
            end = text.index(self.end, end) + len(self.end)
        elif messages[turn]["content"].strip() not in text[start:]:  # The template has rewritten the answer.
            end = len(text)
        return start, end

    def _as_asked(self, messages: list[Message], asked: str) -> tuple[str, list[int | None]]:
        """The text, with the prompt as the model gets it in use, and where each message ends in that text."""
        text = self.render(messages)
        prompt = messages[:-1]
        ends = self._all_ends(messages, text) or [self._end_of(turn, messages, text) for turn in range(len(messages))]
        prompt_end = ends[-2]
        if prompt_end is None or text.startswith(asked):
            return text, ends
        if None not in ends and _common_prefix(text, asked) >= prompt_end:
            return text, ends

        # The prompt differs in use. Mistral's templates write the system text only while the user has the last word.
        asked_ends = [self._end_of(turn, prompt, asked, ask=True) for turn in range(len(prompt))]
        asked_end = asked_ends[-1]
        if asked_end is None or not text.startswith(asked[asked_end : asked_end + 1], prompt_end):
            raise self._unmaskable()
        answer_end = ends[-1]
        if answer_end:
            answer_end += asked_end - prompt_end
        return asked[:asked_end] + text[prompt_end:], [*asked_ends, answer_end]

    def _all_ends(self, messages: list[Message], text: str) -> list[int | None] | None:
        """`_end_of` each message from one rendering, if the template writes each once, in order and unchanged."""
        if any(message.get("tool_calls") for message in messages):
            return None
        other = self.render([_marked(message, f"{_MARK}{turn}{_MARK}") for turn, message in enumerate(messages)])
        pieces = other.split(_MARK)
        if pieces[1::2] != list(map(str, range(len(messages)))) or "".join(pieces[::2]) != text:
            return None
        return list(accumulate(map(len, pieces[:-1:2])))

    def _end_of(self, turn: int, messages: list[Message], text: str, ask: bool = False) -> int | None:
        """Where a message's content, or its last call's name, ends in the messages' `text`. None if it is left out."""
        message = messages[turn]
        if calls := message.get("tool_calls"):
            function = calls[-1]["function"] | {"name": calls[-1]["function"]["name"] + _MARK}
            marked = message | {"tool_calls": [*calls[:-1], calls[-1] | {"function": function}]}
        else:
            marked = _marked(message, _MARK)
        other = self.render([*messages[:turn], marked, *messages[turn + 1 :]], ask)
        if other == text:
            return None
        # A call's name may come again with its result.
        return _common_prefix(text, other) if calls else len(text) - _common_prefix(text[::-1], other[::-1])

    def _end_of_calls(self, text: str, name_end: int, messages: list[Message]) -> int:
        """Where the last message's calls end: as far as `text` goes on like these messages, up to an end token."""
        alone = self.render(messages)
        rest = alone[self._end_of(len(messages) - 1, messages, alone) or 0 :]
        if self._writes_end:
            for token in (self.end, self.earlier_end):
                before, found, _ = rest.partition(token)
                rest = before + found
        body = rest.removesuffix(self.end)
        if text.startswith(body + self.earlier_end, name_end):
            return name_end + len(body + self.earlier_end)
        return name_end + len(rest[: _common_prefix(text[name_end:], rest)].rstrip())

    def _start(self, text: str, prompt: list[Message], prompt_end: int, asked: str) -> int:
        """Where the answer to `prompt` starts: after as much of the request for an answer as `text` has."""
        if text.startswith(asked):
            return len(asked)
        own_end = self._end_of(len(prompt) - 1, prompt, asked, ask=True) or 0
        return prompt_end + _common_prefix(text[prompt_end:], asked[own_end:])

    def _between_turns(self) -> str:
        """What stands between an answer and the next question."""
        try:
            text = self.render(_PROBE)
        except InputError:  # It takes one turn only. If the data has more, that error names the record.
            return ""
        return text.partition(_PROBE[1]["content"])[2].partition(_PROBE[2]["content"])[0]

    def _special_token(self, text: str) -> str | None:
        """The first special token in `text`."""
        tokenizer = self._tokenizer
        added = tokenizer.added_tokens_decoder
        for at in tokenizer.encode(text, add_special_tokens=False):
            if at != tokenizer.unk_token_id and at in added and added[at].special:
                return added[at].content
        return tokenizer.eos_token if tokenizer.eos_token and tokenizer.eos_token in text else None

    def _left_out(self, what: str, advice: str) -> InputError:
        return InputError(f"{self._where}: the chat template leaves out {what}. {advice}, or set task.chat_template.")

    def _unmaskable(self) -> InputError:
        return InputError(
            f"{self._where}: the chat template mixes the answers with the other messages, so they cannot be scored "
            "alone. Set task.chat_template to one that writes each message once, in order."
        )


def _marked(message: Message, mark: str) -> Message:
    words = message["content"].rstrip()
    return message | {"content": words + mark + message["content"][len(words) :]}


def _common_prefix(one: str, other: str) -> int:
    """The length of the common prefix."""
    return bisect_left(range(1, len(other) + 1), True, key=lambda size: not one.startswith(other[:size]))
