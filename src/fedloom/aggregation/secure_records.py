"""The master's record of the secure sums whose unmasking has begun, from which a resume finishes or repeats each."""

import logging
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fedloom.aggregation.reducer import RunAccess
from fedloom.aggregation.work import Result, Work
from fedloom.protos import control_pb2 as pb
from fedloom.secure.messages import Terms
from fedloom.secure.threshold import Unmasking
from fedloom.system.files import read_sealed, write_file, write_sealed, writing

log = logging.getLogger("fedloom")


class StoredResult(BaseModel):
    """What a site has said in the open of a round's training. With it, the site counts even if it never returns."""

    message: str
    #: By client, the name and the content of its new state's receipt.
    states: dict[str, tuple[str, str]]

    @classmethod
    def of(cls, result: Result) -> "StoredResult":
        states = {client: (path.name, path.read_bytes().hex()) for client, path in result.states.items()}
        return cls(message=result.message.SerializeToString().hex(), states=states)

    def restore(self, work: Work, scratch: Path) -> Result:
        result = Result(work, message=pb.Result.FromString(bytes.fromhex(self.message)))
        with writing(scratch):
            for client, (name, content) in self.states.items():
                result.states[client] = path = scratch / Path(name).name
                path.write_bytes(bytes.fromhex(content))
        return result


class SumRecord(BaseModel):
    terms: Terms
    #: The members' sites.
    sites: list[str]
    #: The sum, once it is unmasked. A round's delta is not here, since a checkpoint follows it at once.
    head: str | None = None
    # Under `round.min_sites`: what it takes to finish the sum, the CRC-32 of its masked total, and a delta's results.
    unmasking: Unmasking | None = None
    total_crc: int | None = None
    results: dict[str, StoredResult] = {}

    @property
    def counted(self) -> list[str]:
        """The sites whose inputs are in the sum."""
        return [self.sites[place] for place in self.unmasking.survivors] if self.unmasking else self.sites


class SumRecords:
    def __init__(self, run: RunAccess) -> None:
        self._run = run
        self._folder = run.folder / "privacy" / "sums"

    def _path(self, round: int, purpose: str, suffix: str = "json") -> Path:
        return self._folder / f"{round}-{purpose}.{suffix}"

    def _files(self, purpose: str) -> Iterator[tuple[int, Path]]:
        for path in self._folder.glob(f"[0-9]*-{purpose}.*"):
            yield int(path.name.partition("-")[0]), path

    def read(self, round: int, purpose: str) -> SumRecord | None:
        path = self._path(round, purpose)
        try:
            return SumRecord.model_validate(read_sealed(path))
        except FileNotFoundError:
            return None
        except ValueError:
            log.warning("%s is damaged, so the sites may refuse to open that sum again", path)
            return None

    def last_before(self, round: int, purpose: str) -> SumRecord | None:
        earlier = [its_round for its_round, _ in self._files(purpose) if its_round < round]
        return self.read(max(earlier), purpose) if earlier else None

    def masked_total(self, record: SumRecord) -> np.ndarray | None:
        """None if it was not kept, or is damaged."""
        path = self._path(record.terms.round, record.terms.purpose, "masked")
        if record.total_crc is None or not path.exists():
            return None
        total = np.fromfile(path, np.uint32)
        return total if zlib.crc32(total.data) == record.total_crc else None

    def write(self, record: SumRecord, masked_total: np.ndarray | None = None) -> None:
        round = record.terms.round
        purpose = record.terms.purpose
        self._run.check_folder()
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            oldest = min(self._run.checkpointed_rounds(), default=0)
            for its_round, path in list(self._files(purpose)):
                if its_round < oldest:  # no resume goes back so far
                    path.unlink()
        if masked_total is not None:
            record.total_crc = write_file(self._path(round, purpose, "masked"), [masked_total.view(np.uint8).data])
        write_sealed(self._path(round, purpose), record.model_dump(mode="json"))
