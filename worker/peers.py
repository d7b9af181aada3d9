"""Outside a federation, nobody vouches for the sites' keys. So a worker remembers those of its first secure sum."""

import logging
from pathlib import Path

import numpy as np

from fedloom.errors import InputError
from fedloom.secure.client import SecAggClient
from fedloom.secure.messages import Answer, Step, Terms
from fedloom.secure.record import held
from fedloom.system.files import read_sealed, write_sealed

log = logging.getLogger("fedloom")


class FirstPeersClient(SecAggClient):
    """Sites may come and go, but each sum must have another of the first. Else the master could invent them all."""

    def answer(self, asked: bytes) -> tuple[Answer, np.ndarray | None]:
        answer, upload = super().answer(asked)
        if answer.key:
            terms = Step.model_validate_json(asked).terms
            assert terms is not None
            self._check_members(terms)
        return answer, upload

    def _check_members(self, terms: Terms) -> None:
        path = self.folder / "peers.json"
        found = terms.fingerprints
        with held(self.folder):
            if not path.exists():
                write_sealed(path, {"peers": sorted(found)})
                log.info(
                    "the sites of the first secure sum have these keys, which each of them should print too: %s",
                    ", ".join(sorted(found)),
                )
        # Under `round.min_sites`, the master may leave some members out of the sum, and would keep the strangers.
        may_be_left_out = len(found) - (terms.min_sites or len(found))
        if len(found & _read(path)) - may_be_left_out < 2:
            raise self.refusal(
                "the sum could be opened with none of the sites that this worker began with, and the master could "
                f"have invented the others. If you know that they are real, delete {path}."
            )


def _read(path: Path) -> set[str]:
    try:
        return set(read_sealed(path)["peers"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Restore it, or delete it to trust the sites of the next sum.") from None
