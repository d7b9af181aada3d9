"""Conversations as tokens, with the answers marked."""

import hashlib
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.datasets.conversations import Conversation
from fedloom.datasets.messages import Message
from fedloom.tasks.llm.encoder import Encoder
from fedloom.tasks.llm.template import ChatTemplate


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: np.ndarray
    #: Which tokens belong to an answer. The first never does, as nothing predicts it.
    counted: np.ndarray
    cut: bool = False


class Chat:
    """A tokenizer, its chat template and a limit on length."""

    def __init__(self, tokenizer: Any, max_length: int, template: str | None = None):
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.encoder = Encoder(tokenizer)
        self._template = ChatTemplate(tokenizer, template)
        self.end_id: int = tokenizer.convert_tokens_to_ids(self._template.end)
        #: The token that ends an answer when the conversation goes on. Most templates have one for both.
        self.earlier_end_id: int = tokenizer.convert_tokens_to_ids(self._template.earlier_end)
        end = tokenizer.added_tokens_decoder.get(self.earlier_end_id)
        #: The tokenizer cuts a text at such a token before all else, so what follows has no effect on what precedes.
        self._divider = end.content if end and not end.normalized and self.encoder.is_direct() else None

    def fingerprint(self) -> str:
        """A key for the cache, of all that decides the tokens of a conversation."""
        return f"{self.max_length} {tokenizer_digest(self.tokenizer)}"

    def remark(self, conversation: Conversation) -> str | None:
        """What the tokens lack, in words that follow a count."""
        if conversation.tools and not self._template.writes_tools:
            return "without their list of tools, which the chat template does not write"
        return None

    def example(self, conversation: Conversation) -> Tokens | None:
        """The tokens for supervised tuning, or None if the last answer is empty. Answers of weight 0 do not count."""
        messages = self._messages(conversation, 0)
        unlearnt = {turn for turn, message in enumerate(conversation.prompt) if "weight" in message}
        turns = [turn for turn, message in enumerate(messages) if turn and _is_answer(message) and turn not in unlearnt]
        if not _is_answer(messages[-1]):
            return None
        text, spans = self._template.for_conversation(conversation).text_and_spans(messages, turns)
        start, _ = spans[-1]
        ids = self.encoder(text)
        first = self._boundary(ids, text, start)
        counted = np.arange(len(ids)) >= first
        for start, end in spans[:-1]:
            counted[self._boundary(ids, text, start) : self._boundary(ids, text, end)] = True
        return self._cut(ids, counted, first, len(ids))

    def pair(self, conversation: Conversation) -> tuple[Tokens, Tokens] | None:
        """The tokens of both sides, or None if an answer is empty. Only the last answers count."""
        sides = []
        firsts = []
        for answer in range(len(conversation.answers)):
            messages = self._messages(conversation, answer)
            if not _is_answer(messages[-1]):
                return None
            text, [(start, _)] = self._template.for_conversation(conversation).text_and_spans(
                messages, [len(messages) - 1]
            )
            sides.append(self.encoder(text))
            firsts.append(self._boundary(sides[-1], text, start))
        first = min(firsts)
        longest = max(map(len, sides))
        chosen, rejected = (self._cut(ids, np.arange(len(ids)) >= first, first, longest) for ids in sides)
        return chosen, rejected

    def prompt(self, conversation: Conversation, room: int) -> list[int]:
        """The tokens to generate from, cut to leave `room` for an answer, or half the length."""
        text = self._template.for_conversation(conversation).render(self._messages(conversation, 0)[:-1], ask=True)
        ids = self.encoder(text)
        return ids[self._kept_of_prompt(ids, len(ids), len(ids) + room)].tolist()

    def _cut(self, ids: np.ndarray, counted: np.ndarray, prompt: int, longest: int) -> Tokens:
        rows = np.concatenate([self._kept_of_prompt(ids, prompt, longest), np.arange(prompt, len(ids))])
        rows = rows[: self.max_length]
        counted = counted[rows]
        counted[0] = False
        return Tokens(ids[rows], counted, cut=len(rows) < len(ids))

    def _kept_of_prompt(self, ids: np.ndarray, prompt: int, longest: int) -> np.ndarray:
        """The positions that stay of a prompt of `prompt` tokens, where the whole example has `longest`.

        The prompt is cut from the left, down to half of `max_length`, so an answer is never cut away whole.
        Many models fail without their start token, so that stays.
        """
        size = min(prompt, max(self.max_length - (longest - prompt), self.max_length // 2))
        rows = np.arange(prompt - size, prompt)
        if size > 1 and ids[0] == self.tokenizer.bos_token_id:
            rows[0] = 0
        return rows

    def _boundary(self, ids: np.ndarray, text: str, place: int) -> int:
        """How many of the text's `ids` spell `text[:place]`. A token that straddles it belongs to what follows."""
        tokens, characters = self._last_divider(ids, text, place)
        own = self.encoder(text[characters:place])[: len(ids) - 1 - tokens]
        differing = np.flatnonzero(own != ids[tokens : tokens + len(own)])
        return tokens + (int(differing[0]) if len(differing) else len(own))

    def _last_divider(self, ids: np.ndarray, text: str, place: int) -> tuple[int, int]:
        """The tokens and the characters before the last end token up to `place`. They need not be encoded again."""
        if self._divider and (before := text.count(self._divider, 0, place)):
            found = np.flatnonzero(ids == self.earlier_end_id)
            if len(found) == text.count(self._divider):
                return int(found[before - 1]), text.rindex(self._divider, 0, place)
        return 0, 0

    def _messages(self, conversation: Conversation, answer: int) -> list[Message]:
        last: Message = {"role": "assistant", "content": conversation.answers[answer]}
        if conversation.calls and conversation.calls[answer]:
            last["tool_calls"] = conversation.calls[answer]
        messages = [{key: one[key] for key in one if key != "weight"} for one in (*conversation.prompt, last)]
        return [
            one | {"content": self._without_end_tokens(one["content"])} if one["role"] == "assistant" else one
            for one in messages
        ]

    def _without_end_tokens(self, answer: str) -> str:
        """Some data has them written out, and the template would add another."""
        ends = (self._template.end, self._template.earlier_end, self.tokenizer.eos_token or self._template.end)
        while end := next(filter(answer.rstrip().endswith, ends), None):
            answer = answer.rstrip().removesuffix(end)
        return answer


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or "tool_calls" in message)


def tokenizer_digest(tokenizer: Any) -> str:
    """A digest of all that decides the tokens of a text, and of the chat template."""
    digest = hashlib.sha256(repr((version("transformers"), version("tokenizers"))).encode())
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for file in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
            digest.update(file.read_bytes())
    return digest.hexdigest()
