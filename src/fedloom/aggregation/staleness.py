"""`asynchronous`: an old delta counts for less (Nguyen et al. 2022), and what cannot work with old deltas at all."""

from fedloom.aggregation.pipeline import Need, Stage, Uploads
from fedloom.algorithm import Algorithm, replaces
from fedloom.algorithms.corrected import Corrected
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors

_NO_DELTA = (
    "asynchronous.staleness scales the delta that is uploaded as 'parameters' for a mean, and this algorithm has none. "
    "Set asynchronous.staleness to 0, so that old uploads count in full."
)


class Discount(Stage):
    """It is decoded last, so that a bound on a delta's norm does not undo it."""

    key = "asynchronous.staleness above 0"
    #: How many rounds old the next delta is. The driver sets it.
    age = 0

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.asynchronous is not None
        self._settings = job.asynchronous
        self.needs = Need.DELTAS if self._settings.staleness else Need.NOTHING

    def check(self, algorithm: Algorithm) -> None:
        job, name = self.job, self.job.algorithm.name.rpartition(":")[2]
        conflicts = {
            "client-level privacy, whose guarantee needs a cohort that no client's speed can change": job.privacy,
            f"{name}, whose corrections hold only if a round's clients begin on one model and count in full": (
                isinstance(algorithm, Corrected)
            ),
            f"the select() of {name}, since there is no cohort to choose": replaces(algorithm, "select"),
            "cluster.group_size, since each client arrives by itself": (job.cluster.group_size or 1) != 1,
            "round.min_clients, since a round always waits for asynchronous.buffer clients": job.round.min_clients,
            "client.switch under client.state: average, since a round could get two optimizers' states": (
                job.client.switch and job.client.state == "average"
            ),
        }
        for conflict in filter(conflicts.get, conflicts):
            raise InputError(f"asynchronous cannot work with {conflict}. Drop one.")
        if self._settings.replay and job.simulate:
            raise InputError(
                "asynchronous.replay and simulate would both decide the order of arrivals. Drop one: a simulated run "
                "repeats without a replay."
            )

    def check_uploads(self, uploads: Uploads) -> None:
        delta = uploads.get("parameters")
        if not (delta and delta.reduce in self.reduces and delta.dtype.is_floating_point):
            raise InputError(_NO_DELTA)

    def decode(self, tensors: Tensors) -> Tensors:
        if self.age and self._settings.staleness:
            tensors["parameters"].mul_((1 + self.age) ** -self._settings.staleness)
        return tensors
