"""The ranks of torchrun, or of anything else that sets its variables. Their notes are in its store.

That store has no authentication and listens on every interface, so no note holds the token or an error's text.
"""

import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path

from torch.distributed import DistError, TCPStore

from fedloom.errors import FedloomError
from fedloom.launch.handover import ByFile, ByPublicKey
from fedloom.launch.world import World, number_in
from fedloom.transport.addresses import join_address

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_HIDDEN = (
    *_VARIABLES,
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",  # torchrun's value would end the master with any worker's link
)
_TIMEOUT = timedelta(seconds=20)

#: The connection to the store by process id, since a forked child must not use its parent's connection.
_stores: dict[int, TCPStore] = {}


class TorchrunWorld(World):
    @staticmethod
    def launched() -> bool:
        return all(os.environ.get(variable) for variable in _VARIABLES)

    def __init__(self) -> None:
        rank = number_in("RANK")
        size = number_in("WORLD_SIZE")
        local_rank = number_in("LOCAL_RANK", 0)
        one_host = number_in("LOCAL_WORLD_SIZE", 1) == size
        super().__init__(rank, size, local_rank, with_master=rank == local_rank, one_host=one_host)
        self._host = "127.0.0.1" if self.one_host else os.environ["MASTER_ADDR"]
        self._port = number_in("MASTER_PORT")
        self._address = join_address(self._host, self._port)
        self.advice = f"Look for its error in the output of rank 0, and check that this node reaches {self._address}."
        self._restarts = number_in("TORCHELASTIC_RESTART_COUNT", 0)
        #: The store of torchrun's agent outlives restarts. Without one, rank 0 holds the store.
        self._agent_holds_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._handover = ByFile() if self.one_host else ByPublicKey(self)

    def _store(self) -> TCPStore:
        if os.getpid() not in _stores:
            serve = self.rank == 0 and not self._agent_holds_store
            if not serve:  # TCPStore itself would try until its timeout, and be deaf to signals meanwhile
                socket.create_connection((self._host, self._port), _TIMEOUT.total_seconds()).close()
            _stores[os.getpid()] = TCPStore(
                self._host, self._port, is_master=serve, timeout=_TIMEOUT, wait_for_workers=False
            )
        return _stores[os.getpid()]

    def read(self, key: str) -> str | None:
        try:
            store = self._store()
            key = f"fedloom/{key}"
            if not store.check([key]):
                return None
            return store.get(key).decode() or None
        except (DistError, OSError) as error:
            _stores.pop(os.getpid(), None)
            # Silence may be a passing fault of the network, but a refusal means that the agent has gone.
            if self._agent_holds_store and isinstance(error, ConnectionRefusedError):
                raise FedloomError(f"torchrun's store at {self._address} has closed, so the launch is over") from None
            return None

    def write(self, key: str, text: str | None) -> None:
        try:
            self._store().set(f"fedloom/{key}", text or "")  # a deleted key could stall a reader's `get`
        except (DistError, OSError):
            _stores.pop(os.getpid(), None)
            raise FedloomError(
                f"cannot use the ranks' store at {self._address}. Check MASTER_ADDR, or choose another MASTER_PORT."
            ) from None

    def offer_token(self, token: str, is_wanted: Callable[[], bool]) -> AbstractContextManager[str]:
        return self._handover.offer(token, is_wanted)

    def fetch_token(self, offer: str) -> str | None:
        return self._handover.fetch(offer)

    def hosts(self) -> list[str]:
        return [self._host]

    def began(self, out: Path) -> bool:
        # The count of restarts goes up only on a node where a rank failed.
        if not self._agent_holds_store:
            return self._restarts > 0
        # This removes a dead master's note. It also raises if the store cannot be reached, which would read as "no".
        self.write("master", None)
        return self.read("begun") is not None

    def mark_begun(self, out: Path) -> None:
        self.write("begun", "yes")

    def announce_exit(self, code: int) -> None:
        self.write("master", None)
        # After a failure torchrun restarts the master or closes the store, and a note would outlive the restart.
        if code == 0:
            self.write("exit", "0")

    def hide(self) -> None:
        for variable in _HIDDEN:
            os.environ.pop(variable, None)
