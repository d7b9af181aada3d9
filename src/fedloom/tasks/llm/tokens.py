"""Examples as tokens: made once, kept in the cache, and mapped by every process."""

import hashlib
import logging
from array import array
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
from torch.utils.data import Dataset

from fedloom.datasets.conversations import Conversation
from fedloom.datasets.corpus import Selection, cache_name, draw
from fedloom.datasets.mapped import Arrays
from fedloom.errors import InputError
from fedloom.tasks.llm.chat import Chat, Tokens

log = logging.getLogger(__name__)

#: An example: one row of tokens, or a pair's two.
Rows = tuple[Tokens, ...]


class Examples(Dataset):
    """Some of the examples in `arrays`, by their places there."""

    def __init__(self, arrays: Arrays, places: np.ndarray, persons: np.ndarray | None = None):
        """`persons` has the person of each example in `arrays`."""
        self._arrays = arrays
        self._places = places
        self._persons = persons
        self.person_ids = None if persons is None else persons[places]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Rows:
        ids, counted, ends, cut, firsts = (self._arrays[name] for name in ("ids", "counted", "ends", "cut", "firsts"))
        place = self._places[index]
        spans = {row: slice(ends[row], ends[row + 1]) for row in range(firsts[place], firsts[place + 1])}
        return tuple(
            Tokens(np.array(ids[span]), np.array(counted[span]), bool(cut[row])) for row, span in spans.items()
        )

    @property
    def items(self) -> list[Rows]:
        return [self[index] for index in range(len(self))]

    def split(self, share: float) -> tuple["Examples", "Examples"]:
        """A share of the examples or of the persons, at random, and the rest. Neither is empty if it need not be."""
        count = len(self) if self.person_ids is None else len(np.unique(self.person_ids))
        size = min(max(round(share * count), 1), count - 1) if share and count else 0
        some, rest = draw(self._places, size, self.person_ids)
        return Examples(self._arrays, some, self._persons), Examples(self._arrays, rest, self._persons)


def tokenised(
    selection: Selection, encode: Callable[[Conversation], Rows | str], chat: Chat, vocabulary: int, use: str
) -> dict[str, Examples]:
    """Each group's examples. `encode` gives an example's tokens, or the reason to drop it."""
    encoder = cache_name(encode)
    settings = encoder, chat.fingerprint(), vocabulary, hashlib.sha256(selection.numbers.data).hexdigest()
    arrays = selection.source.parse_once(
        settings, lambda: _encoded(selection, encode, chat, vocabulary), keep=encoder is not None, again=True
    )
    kept = arrays["numbers"]
    counts, *remarks = arrays["report"].tolist()
    report = "; ".join([f"{use} data: {counts}", *remarks])
    if not len(kept):
        raise InputError(f"{report}. Nothing is left: check the files, and task.max_length.")
    log.log(logging.WARNING if remarks or arrays["cut"].any() else logging.INFO, "%s.", report)
    parts = {}
    persons = selection.persons_of(kept)
    for name, numbers in selection.groups.items():
        places = np.searchsorted(kept, numbers).clip(max=len(kept) - 1)
        parts[name] = Examples(arrays, places[kept[places] == numbers], persons)
    return parts


def _with_rows(
    selection: Selection, encode: Callable[[Conversation], Rows | str], chat: Chat
) -> Iterator[tuple[tuple[int, Conversation], Rows | str]]:
    def rows_of(example: tuple[int, Conversation]) -> Rows | str:
        return example[1].flaw or encode(example[1])

    def size(example: tuple[int, Conversation]) -> int:
        return sum(len(message["content"]) for message in example[1].prompt) + sum(map(len, example[1].answers))

    if cache_name(encode) is None:  # A user's own need not be fit for threads.
        return ((example, rows_of(example)) for example in selection)
    return chat.encoder.map(rows_of, selection, size)


def _encoded(selection: Selection, encode: Callable[[Conversation], Rows | str], chat: Chat, vocabulary: int) -> Arrays:
    """The examples that are kept, as these arrays:

    - `ids` and `counted`, of all rows end to end;
    - `ends`, the bounds of the rows among those, and `cut`, whether each row was shortened;
    - `firsts`, each example's first row, and `numbers`, its number in the corpus;
    - `report`, the parts of a line for the log.
    """
    ids = array("i")
    counted = bytearray()
    cut = bytearray()
    ends = array("q", [0])
    firsts = [0]
    numbers = array("q")
    remarks: Counter[str] = Counter()
    first: dict[str, str] = {}
    shortened = 0
    for (number, conversation), rows in _with_rows(selection, encode, chat):
        remark = f"for {rows}" if isinstance(rows, str) else chat.remark(conversation)
        if remark:
            remarks[remark] += 1
            first.setdefault(remark, conversation.where)
        if isinstance(rows, str):
            continue
        for row in rows:
            if row.ids.max() >= vocabulary:
                raise InputError(
                    f"{conversation.where}: the tokenizer gives a token that the model lacks. "
                    "Check that task.model holds a model with its own tokenizer."
                )
            ids.frombytes(row.ids.astype(np.int32).tobytes())
            counted += row.counted.astype(bool).tobytes()
            cut.append(bool(row.cut))
            ends.append(len(ids))
        if any(row.cut for row in rows):
            shortened += 1
        firsts.append(len(cut))
        numbers.append(number)
    dropped = len(selection.numbers) - len(numbers)
    report = [f"{len(numbers):,} examples, {shortened:,} cut to {chat.max_length} tokens, {dropped:,} dropped"]
    report += [f"{count:,} {remark} (first: {first[remark]})" for remark, count in remarks.items()]
    return {
        "ids": np.frombuffer(ids, np.int32),
        "counted": np.frombuffer(counted, bool),
        "cut": np.frombuffer(cut, bool),
        "ends": np.frombuffer(ends, np.int64),
        "firsts": np.array(firsts),
        "numbers": np.frombuffer(numbers, np.int64),
        "report": np.array(report),
    }
