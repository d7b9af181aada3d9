"""A process's place among the ranks of torchrun or srun, and the notes that those ranks leave each other."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from fedloom.errors import InputError


def number_in(variable: str, default: int | None = None) -> int:
    text = os.environ.get(variable, "").strip()
    if text.isascii() and text.isdigit():
        return int(text)
    if not text and default is not None:
        return default
    raise InputError(f"the launcher's variable {variable} is {text!r}, not a whole number. Set it right, or unset it.")


class World(ABC):
    """Rank 0 is the master. The notes are:

    - `master`: its hosts and port, and what `offer_token` gave;
    - `exit`: its exit code, once it has ended;
    - `failure`: why a worker could not even try to reach it.
    """

    def __init__(self, rank: int, size: int, local_rank: int, with_master: bool, one_host: bool) -> None:
        """`with_master` says that rank 0 is on this host."""
        if rank >= size:
            raise InputError(f"the launcher's variables say rank {rank} of {size}. Set them right, or unset them.")
        self.rank = rank
        self.size = size
        self.local_rank = local_rank
        self.one_host = one_host
        #: This rank's place among the workers of its host. The master takes no worker's GPU.
        self.local_index = max(0, local_rank - 1) if with_master else local_rank

    #: What to try when the master leaves no note.
    advice = ""
    #: Whether only this user can read the notes.
    is_private = False

    @abstractmethod
    def read(self, key: str) -> str | None: ...

    @abstractmethod
    def write(self, key: str, text: str | None) -> None:
        """None removes the note."""

    @abstractmethod
    def offer_token(self, token: str, is_wanted: Callable[[], bool]) -> AbstractContextManager[str]:
        """On rank 0. Gives what the note must hold, so that the other ranks can get the token while this lasts."""

    @abstractmethod
    def fetch_token(self, offer: str) -> str | None:
        """On another rank, the token for the master's note. None if it cannot be had yet."""

    @abstractmethod
    def hosts(self) -> list[str]:
        """On rank 0, the names and addresses under which workers may reach it, the best first."""

    @abstractmethod
    def began(self, out: Path) -> bool:
        """Whether an earlier attempt of this launch got as far as `mark_begun`."""

    @abstractmethod
    def mark_begun(self, out: Path) -> None: ...

    @abstractmethod
    def announce_exit(self, code: int) -> None: ...

    def hide(self) -> None:  # noqa: B027
        """Keep libraries from taking the launcher's ranks for those of one data-parallel model."""
