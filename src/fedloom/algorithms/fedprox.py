"""FedProx (Li et al. 2020): each local step is pulled towards the global model.

It adds μ(y − x) to each gradient, where y is the client's model and x the global one.
"""

from typing import Annotated

from pydantic import Field

from fedloom.algorithm import Algorithm, Client, sliceable
from fedloom.config.job import Job
from fedloom.correction import Correction
from fedloom.errors import InputError


class FedProx(Algorithm):
    def __init__(self, mu: Annotated[float, Field(ge=0)] = 0.01) -> None:
        self.mu = mu

    def check(self, job: Job) -> None:
        for key, optimizer in job.client.optimizers().items():
            if optimizer.name == "sparseadam":
                raise InputError(
                    f"{key}: the pull towards the global model makes every gradient dense, which sparseadam refuses"
                )

    @sliceable
    def gradient_correction(self, client: Client) -> Correction:
        # A subclass may have a second base with a correction, such as Scaffold.
        other = super().gradient_correction(client)
        return other._replace(pull=self.mu + (other.pull or 0))
