"""The tasks of one srun. Their notes are files that only their user can read, in a folder that the nodes share."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

from fedloom.errors import FedloomError, InputError
from fedloom.launch.world import World, number_in
from fedloom.system.files import write_file
from fedloom.transport.addresses import interface_addresses, is_loopback

FOLDER_VARIABLE = "FEDLOOM_NOTES"
_KEPT_SECONDS = 60 * 24 * 3600
# Job ids come round again, and a requeued job counts its steps from 0. Each srun has a new port.
_IDENTITY = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT")


class SrunWorld(World):
    is_private = True

    @staticmethod
    def launched() -> bool:
        """False in a batch script, in a step of one task, and in the shell of `srun --pty`."""
        typed_in_a_shell = os.isatty(0) and number_in("SLURM_TASK_PID", 0) != os.getpid()
        return "SLURM_PROCID" in os.environ and number_in("SLURM_STEP_NUM_TASKS", 1) > 1 and not typed_in_a_shell

    def __init__(self) -> None:
        rank = number_in("SLURM_PROCID")
        size = number_in("SLURM_STEP_NUM_TASKS")
        with_master = number_in("SLURM_NODEID", 0) == 0
        one_host = number_in("SLURM_STEP_NUM_NODES", 0) == 1
        super().__init__(rank, size, number_in("SLURM_LOCALID", 0), with_master, one_host)
        self._folder = Path(os.environ.get(FOLDER_VARIABLE) or os.path.expanduser("~/.fedloom"))
        self._name = "-".join(["step", *(str(number_in(variable, 0)) for variable in _IDENTITY)])
        self.advice = f"If the nodes do not share {self._folder}, set {FOLDER_VARIABLE} to a folder that they do."

    def read(self, key: str) -> str | None:
        name = f"{self._name}.{key}"
        try:
            if name in os.listdir(self._folder):  # NFS would remember for a while that a name was missing
                with open(self._folder / name, encoding="utf-8") as file:
                    if os.fstat(file.fileno()).st_uid == os.getuid():
                        return file.read()
        except OSError:
            pass
        return None

    def write(self, key: str, text: str | None) -> None:
        path = self._folder / f"{self._name}.{key}"
        try:
            if text is None:
                path.unlink(missing_ok=True)
            else:
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                write_file(path, [text.encode(errors="replace")], 0o600)
        except (OSError, FedloomError):
            raise InputError(
                f"cannot write in {self._folder}, where srun's tasks find each other. "
                f"Set {FOLDER_VARIABLE} to a folder of yours that the nodes share."
            ) from None

    def offer_token(self, token: str, is_wanted: Callable[[], bool]) -> contextlib.AbstractContextManager[str]:
        return contextlib.nullcontext(token)

    def fetch_token(self, offer: str) -> str | None:
        return offer

    def hosts(self) -> list[str]:
        # Slurm reaches nodes by their NodeAddr, so other nodes need not know this one's name.
        addresses = [address for address in interface_addresses().values() if not is_loopback(address)]
        return [socket.gethostname(), *addresses]

    def began(self, out: Path) -> bool:
        with contextlib.suppress(OSError):
            return number_in("SLURM_RESTART_COUNT", 0) > 0 and (out / ".slurm-job").read_bytes() == self._job()
        return False

    def mark_begun(self, out: Path) -> None:
        write_file(out / ".slurm-job", [self._job()])

    def _job(self) -> bytes:
        return str(number_in("SLURM_JOB_ID", 0)).encode()

    def announce_exit(self, code: int) -> None:
        # The note stays, for tasks that are slow to start and for the batch script. A later master deletes it.
        self.write("exit", str(code))
        self.write("master", None)
        for path in self._folder.glob("step-*-*-*-*.*"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                    path.unlink()
