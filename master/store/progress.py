"""What a checkpoint says of its run, beside the tensors."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """It is stored as JSON. A new field needs a default, which the checkpoints that lack it then get."""

    #: The last round that changed the model.
    round: int
    #: That round's metrics line, if its evaluation has not finished.
    unfinished: dict[str, Any] | None
    #: The latest confusion matrix, if any.
    confusion: list[list[int]] | None
    job: dict[str, Any]
    #: Checksums of the files that the job names, by key.
    files: dict[str, int]
    #: By dotted key, the values that the run took by default. A resume keeps them, even if a default has changed.
    defaults: dict[str, Any] = field(default_factory=dict)
    #: By section and name, the curves of the latest evaluation.
    curves: dict[str, Any] = field(default_factory=dict)
    #: The digests of the sites that are not worth waiting for.
    gone: list[str] = field(default_factory=list)
    #: The state of the rules under `stop`.
    monitor: dict[str, Any] | None = None
    #: The CRC-32 of the lines of `metrics.jsonl` that those rules have seen. An open run always has one.
    history_crc: int | None = None
    #: The name of the best model's file.
    best: str | None = None
    #: The name of the run's folder at each site.
    name: str = "run"
    #: How often the roster had changed.
    roster_changes: int = 0
    #: What `clients.json` holds.
    client_sizes: dict[str, int] = field(default_factory=dict)
    #: Whether any client has counted in any round.
    trained: bool = True
    #: The rounds in a row in which no client has counted, and some of the clients whose code raised in them.
    idle_rounds: int = 0
    failing: list[str] = field(default_factory=list)
    #: Whether the run has failed because no client ever counted.
    futile: bool = False
    #: With `simulate`: the time at the end of the round.
    simulated_seconds: float = 0.0
    #: What `client.lockstep: auto` has chosen: the most clients in a batched group, or 1 for plain training.
    chosen_width: int | None = None

    @property
    def last_recorded(self) -> int:
        """The last round that has its line in `metrics.jsonl`."""
        return self.round if self.unfinished is None else self.round - 1
