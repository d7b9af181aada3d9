"""`server.aggregate: secure`: what a job must give up when the master sees only sums. The protocol is in `secure/`."""

from fedloom.aggregation.pipeline import Aggregator, Need, Uploads
from fedloom.algorithm import Algorithm
from fedloom.errors import InputError
from fedloom.secure.messages import MIN_SITES

KEY = "server.aggregate: secure"


class SecureSum(Aggregator):
    key, needs = KEY, Need.DELTAS

    def check(self, algorithm: Algorithm) -> None:
        job, client, weighting = self.job, self.job.client, self.job.server.weighting
        refused = {
            "server.clip has the master clip each client's delta": job.server.clip,
            "compression sends codes that do not add up": job.compression,
            "asynchronous weighs each delta by its age": job.asynchronous,
            "simulate times each client by its number of steps": job.simulate,
            "eval.per_client shows each client's metrics": job.eval.per_client,
            "server.weighting: softmax compares single clients' scores": weighting and weighting.name == "softmax",
            "client.state_at: master shows each client's state": client.state_at == "master",
            "client.state: average needs a finer range for second moments than 32 bits give": client.state == "average",
        }
        if reason := next((reason for reason, given in refused.items() if given), None):
            raise InputError(f"with {KEY}, the master sees only sums, but {reason}. Drop one.")
        for key, count in (("clients_per_round", job.clients_per_round), ("eval.clients", job.eval.clients)):
            if isinstance(count, int) and count < MIN_SITES:
                raise InputError(f"{key} is {count}, but {KEY} needs clients of {MIN_SITES} sites in a sum. Raise it.")

    def check_uploads(self, uploads: Uploads) -> None:
        for name, upload in uploads.items():
            if upload.reduce not in ("mean", "sum") and (name, upload.reduce) != ("counters", "max"):
                raise InputError(
                    f"with {KEY}, the master sees only sums, but the algorithm declares its upload '{name}' with "
                    f"reduce='{upload.reduce}'. Use 'mean' or 'sum', or drop secure aggregation."
                )
