"""Conversations as tokens, with the answers marked."""

import re
from dataclasses import dataclass
from datetime import datetime
from os.path import commonprefix
from typing import Any

import numpy as np

from fedloom.datasets.conversations import Conversation, Message
from fedloom.errors import InputError, require

#: For a model with no chat template: hh-rlhf's transcripts, with the end token after each answer.
_PLAIN = (
    "{% for message in messages %}"
    "{{ '\\n\\n' + ('Human' if message.role == 'user' else message.role | capitalize) + ': ' }}"
    "{{ message.content | trim }}{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
)
#: Some templates write today's date, which would make a job's tokens change from day to day.
_TODAY = datetime(2025, 1, 1)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: np.ndarray
    #: Which tokens belong to an answer. The first never does, as nothing predicts it.
    counted: np.ndarray
    cut: bool = False


class Chat:
    """A tokenizer, its chat template and a limit on length."""

    def __init__(self, tokenizer: Any, max_length: int, template: str | None = None):
        self.tokenizer, self.max_length = tokenizer, max_length
        if template:
            tokenizer.chat_template = template
        elif not tokenizer.chat_template:
            starts = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
            tokenizer.chat_template = "{{ bos_token }}" * starts + _PLAIN
        # transformers lets no argument stand in for its clock, so the calls are replaced.
        self._template = _CLOCK.sub(lambda call: repr(_TODAY.strftime(call[2])), tokenizer.get_chat_template())
        self.end: str = self._end_token()
        self.end_id: int = tokenizer.convert_tokens_to_ids(self.end)

    def example(self, conversation: Conversation) -> Tokens | None:
        """Every answer in the conversation counts. None if the last one is empty."""
        messages = self._messages(conversation, conversation.answers[0])
        turns = [turn for turn, message in enumerate(messages) if turn and _is_answer(message)]
        if not _is_answer(messages[-1]):
            return None
        text = self._render(messages, conversation.where)
        *earlier, (start, end) = (self._span(text, messages, turn, conversation.where) for turn in turns)
        ids = self._closed(text[:end])
        first = self._boundary(ids, text[:start])
        counted = np.arange(len(ids)) >= first
        for start, end in earlier:
            counted[self._boundary(ids, text[:start]) : self._boundary(ids, text[:end])] = True
        return self._cut(ids, counted, first, len(ids))

    def pair(self, conversation: Conversation) -> tuple[Tokens, Tokens] | None:
        """The last answers count, after one prompt. None if one is empty."""
        sides, firsts = [], []
        for answer in conversation.answers:
            messages = self._messages(conversation, answer)
            if not _is_answer(messages[-1]):
                return None
            text = self._render(messages, conversation.where)
            start, end = self._span(text, messages, len(messages) - 1, conversation.where)
            sides.append(self._closed(text[:end]))
            firsts.append(self._boundary(sides[-1], text[:start]))
        first, longest = min(firsts), max(map(len, sides))
        chosen, rejected = (self._cut(ids, np.arange(len(ids)) >= first, first, longest) for ids in sides)
        return chosen, rejected

    def prompt(self, conversation: Conversation, room: int) -> list[int]:
        """The tokens to generate from, cut to leave `room` for an answer, or half the length."""
        ids = self._encode(self._render(self._messages(conversation, "")[:-1], conversation.where, ask=True))
        return ids[self._kept(ids, len(ids), len(ids) + room)].tolist()

    def _cut(self, ids: np.ndarray, counted: np.ndarray, prompt: int, longest: int) -> Tokens:
        rows = np.concatenate([self._kept(ids, prompt, longest), np.arange(prompt, len(ids))])
        rows = rows[: self.max_length]
        counted = counted[rows]
        counted[0] = False
        return Tokens(ids[rows], counted, cut=len(rows) < len(ids))

    def _kept(self, ids: np.ndarray, prompt: int, longest: int) -> np.ndarray:
        """The prompt's positions that stay. It gives way from the left, down to half the length,
        so an answer is never cut away. Many models fail without their start token, so that stays."""
        size = min(prompt, max(self.max_length - (longest - prompt), self.max_length // 2))
        rows = np.arange(prompt - size, prompt)
        if size > 1 and ids[0] == self.tokenizer.bos_token_id:
            rows[0] = 0
        return rows

    def _span(self, text: str, messages: list[Message], turn: int, where: str) -> tuple[int, int]:
        """Where an answer lies in `text`, with its end token if the template writes one."""
        asked = self._render(messages[:turn], where, ask=True)
        start = len(commonprefix([text, asked]))  # noqa: RUF071
        answer = messages[turn]["content"].strip()
        found = text.find(answer, start)  # A template may rewrite an answer, to drop its reasoning.
        after = start if found < 0 else found + len(answer)
        end = text.find(self.end, after)
        if end >= 0 and (found < 0 or self._template_ends):
            return start, end + len(self.end)
        return start, len(text) if found < 0 else after

    def _boundary(self, ids: np.ndarray, before: str) -> int:
        """How many of `ids` spell `before`. A token that straddles its end belongs to what follows."""
        own = self._encode(before)[: len(ids) - 1]
        differing = np.flatnonzero(own != ids[: len(own)])
        return int(differing[0]) if len(differing) else len(own)

    def _messages(self, conversation: Conversation, answer: str) -> list[Message]:
        return [
            message | {"content": self._open(message["content"])} if message["role"] == "assistant" else message
            for message in (*conversation.prompt, {"role": "assistant", "content": answer})
        ]

    def _open(self, answer: str) -> str:
        """Without the end tokens that some data has written out."""
        ends = (self.end, self.tokenizer.eos_token or self.end)
        while end := next(filter(answer.rstrip().endswith, ends), None):
            answer = answer.rstrip().removesuffix(end)
        return answer

    def _closed(self, text: str) -> np.ndarray:
        return self._encode(text if text.endswith(self.end) else text + self.end)

    def _encode(self, text: str) -> np.ndarray:
        return np.array(self.tokenizer.encode(text, add_special_tokens=False, verbose=False), dtype=np.int32)

    def _render(self, messages: list[Message], where: str, ask: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, add_generation_prompt=ask
            )
        except require("jinja2", "llm").TemplateError as error:
            raise InputError(
                f"{where}: the chat template fails: {error}. Change the messages, or task.chat_template."
            ) from None

    def _end_token(self) -> str:
        """The special token that the template puts after an answer, which need not be the tokenizer's own."""
        probe = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Quite so"}]
        _, found, closing = self._render(probe, "task.model").rpartition("Quite so")
        if not found:
            raise InputError("the chat template leaves out the assistant's answers. Set task.chat_template.")
        added = self.tokenizer.added_tokens_decoder
        ids = [at for at in self._encode(closing).tolist() if at != self.tokenizer.unk_token_id]
        ends = [added[at].content for at in ids if at in added and added[at].special]
        if self.tokenizer.eos_token and self.tokenizer.eos_token in closing:
            ends.append(self.tokenizer.eos_token)
        self._template_ends = bool(ends)
        if not ends and not self.tokenizer.eos_token:
            raise InputError("task.model: the tokenizer has no end token. Set eos_token, and save it again.")
        return ends[0] if ends else self.tokenizer.eos_token


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip())
