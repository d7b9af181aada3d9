"""How many workers one master can feed without the relay, computed from the master's measured CPU time."""

from dataclasses import dataclass
from typing import Self

from results import Results
from trials import BIG

#: A worker's training time in a round, which the master's work should not exceed.
TRAINING_SECONDS = 60
MODELS = {"10 MB": 10e6, "1 GB": 1e9, "14 GB": 14e9}
LINKS = {"10 Gbit/s": 10e9 / 8, "100 Gbit/s": 100e9 / 8}


@dataclass(frozen=True)
class Costs:
    """The master's CPU seconds in a round."""

    per_worker: float
    #: To send a worker the model, and to receive, check and add its sum.
    per_worker_byte: float
    #: What does not grow with the workers: the server's step and checkpoints.
    per_byte: float

    @classmethod
    def of(cls, results: Results) -> Self:
        two, eight = (results.median(f"memory/{n}-workers-{n}-clients", "cpu") for n in (2, 8))
        slope, size = max(0.0, eight - two) / 6, 4 * BIG
        return cls(results.median("scale/gloo-32-workers", "cpu") / 32, slope / size, max(0.0, two - 2 * slope) / size)

    def workers(self, size: float) -> int:
        """The most that one core can serve."""
        return max(0, int((TRAINING_SECONDS - self.per_byte * size) / (self.per_worker + self.per_worker_byte * size)))


def workers_on_link(size: float, bandwidth: float) -> int:
    """The link carries the model down, and only then a sum up."""
    return int(TRAINING_SECONDS / (2 * size / bandwidth))
