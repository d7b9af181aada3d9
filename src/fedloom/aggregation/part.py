"""What transforms and reducers have in common: what they need of the rest of the job, and their checks of it."""

from collections.abc import Callable, Mapping
from enum import Flag, auto
from pathlib import Path
from typing import NamedTuple

from fedloom.algorithm import Client, Upload
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.flat import FlatModel
from fedloom.model.tensors import Tensors

Uploads = dict[str, Upload]
#: The name of the upload that holds a client's delta.
DELTA = "parameters"


class Need(Flag):
    """What a part asks of the rest of the job. The table of refusals turns away a job that cannot give it."""

    NOTHING = 0
    #: The algorithm uploads deltas.
    DELTAS = auto()
    #: The master gets each client's own delta, to limit what one client can do. So no worker adds any up.
    SINGLE_DELTAS = auto()
    EQUAL_WEIGHTS = auto()
    #: Nothing else about a client reaches the model, or chooses it.
    NO_OTHER_UPLOADS = auto()
    #: The part keeps something in each client's stored state.
    CLIENT_STATE = auto()


class Part:
    """The master and each worker have an instance of their own."""

    #: The job key that asks for the part, for messages.
    key: str
    needs = Need.DELTAS
    #: The values of `Upload.reduce` that the delta may have.
    reduces: tuple[str, ...] = ("mean", "sum")

    def __init__(self, job: Job) -> None:
        self.job = job

    def check_uploads(self, uploads: Uploads) -> None:
        """Refuse an algorithm that does not upload what this part acts on."""
        delta = uploads.get(DELTA)
        if delta and delta.reduce in self.reduces and delta.dtype.is_floating_point:
            return
        found = f"declares it with reduce='{delta.reduce}' and {delta.dtype}" if delta else "has none"
        raise InputError(
            f"{self.key} acts on the mean of the upload named 'parameters', and this algorithm {found}. "
            f"Upload the delta so, or remove {self.key}."
        )

    def check_model(self, model: Callable[[], FlatModel]) -> None:
        """Runs on the master, before round 1."""

    def check_upload(self, client: Client, upload: Tensors) -> None:
        """Runs on a worker, after each client."""


class Forking(NamedTuple):
    """A fork that is being made, for the parts that have files of their own to copy into it."""

    #: The first run: its job, its folder, and its name at the sites.
    first_job: Job
    first_folder: Path
    first_name: str
    #: The round of its checkpoint, and the server's state in that.
    round: int
    state: Tensors
    #: The fork's folder, and its name at the sites.
    folder: Path
    name: str
    #: For each folder of a site of the first run, the one that the fork's will use, where those differ.
    site_folders: Mapping[Path, Path]


class Sender(NamedTuple):
    """The client whose update a worker encodes."""

    id: str
    round: int
    #: Its stored state from before the round, and what transforms add to its next one.
    stored: Tensors
    kept: Tensors


class Transform(Part):
    """Changes an update on its way. The master's halves run in the reverse order. By default it changes nothing."""

    #: Whether the master's half of a mean equals the mean of its halves, so that it need not see single clients.
    linear = False

    def declare(self, uploads: Uploads) -> Uploads:
        """What `encode` makes of these uploads."""
        return uploads

    def encode(self, tensors: Tensors, sender: Sender) -> Tensors:
        """The worker's half, for one client. It must leave the given tensors as they are."""
        return tensors

    def decode(self, tensors: Tensors, uploads: Uploads, age: int) -> Tensors:
        """The master's half. It may change the tensors in place.

        `uploads` are as the algorithm declares them, and the update's version is `age` rounds old.
        """
        return tensors
