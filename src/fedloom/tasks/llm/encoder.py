"""Text as token ids, on all cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from fedloom.errors import require
from fedloom.system.limits import usable_cores

T = TypeVar("T")
R = TypeVar("R")

#: The Python around the tokenizer runs on one thread at a time, so more would only wait.
_MOST_THREADS = 8
#: A thread takes items of about this many characters at once.
_SHARE = 2**16


class Encoder:
    """Gives what `tokenizer.encode` does with no special tokens added."""

    def __init__(self, tokenizer: Any):
        self._tokenizer = tokenizer
        plain = require("transformers", "llm").PreTrainedTokenizerFast
        # Some tokenizers, such as Code Llama's, change the text in Python first.
        is_plain = isinstance(tokenizer, plain) and all(
            getattr(type(tokenizer), name, None) is getattr(plain, name, None) for name in ("encode", "_encode_plus")
        )
        self._core = tokenizer.backend_tokenizer if is_plain else None

    def __call__(self, text: str) -> np.ndarray:
        if self.is_direct():  # It skips the tokens' offsets, which are a quarter of the work.
            ids = self._core.encode_batch_fast([text], add_special_tokens=False)[0].ids  # type: ignore[union-attr]
        else:
            ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return np.array(ids, dtype=np.int32)

    def is_direct(self) -> bool:
        """Whether the tokenizer's core is set as `encode` would set it. Only then may threads share it."""
        core = self._core
        if core is None or core.truncation or core.padding:
            return False
        return core.encode_special_tokens == self._tokenizer.split_special_tokens

    def map(self, function: Callable[[T], R], items: Iterable[T], size: Callable[[T], int]) -> Iterator[tuple[T, R]]:
        """Each item with the result of `function`, which encodes about `size` characters. Little is read ahead."""
        self("")  # this sets the core
        threads = min(usable_cores(), _MOST_THREADS) if self.is_direct() else 1
        if threads == 1:
            yield from ((item, function(item)) for item in items)
            return

        def work(share: list[T]) -> list[tuple[T, R]]:
            return [(item, function(item)) for item in share]

        # The tokenizer's own threads do not survive a fork. These end here, and it lets go of the GIL for them.
        with ThreadPoolExecutor(threads, thread_name_prefix="tokens") as pool:
            pending: deque[Future[list[tuple[T, R]]]] = deque()
            for share in _shares(items, size):
                pending.append(pool.submit(work, share))
                if len(pending) > 2 * threads:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()


def _shares(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    share = []
    characters = 0
    for item in items:
        share.append(item)
        characters += size(item) + 100  # so that empty items fill a share too
        if characters >= _SHARE:
            yield share
            share = []
            characters = 0
    yield share
