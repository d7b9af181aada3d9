"""`asynchronous.staleness`: an old delta counts for less (Nguyen et al. 2022)."""

from fedloom.aggregation.part import DELTA, Transform, Uploads
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors


class Discount(Transform):
    """It is decoded last, so that a bound on a delta's norm does not undo it."""

    key = "asynchronous.staleness above 0"
    linear = True

    def __init__(self, job: Job, exponent: float) -> None:
        super().__init__(job)
        self._exponent = exponent

    def check_uploads(self, uploads: Uploads) -> None:
        delta = uploads.get(DELTA)
        if not (delta and delta.reduce in self.reduces and delta.dtype.is_floating_point):
            raise InputError(
                "asynchronous.staleness scales the delta that is uploaded as 'parameters' for a mean, and this "
                "algorithm has none. Set asynchronous.staleness to 0, so that old uploads count in full."
            )

    def factor(self, age: int) -> float:
        return float((1 + age) ** -self._exponent)

    def decode(self, tensors: Tensors, uploads: Uploads, age: int) -> Tensors:
        if age:
            tensors[DELTA].mul_(self.factor(age))
        return tensors
