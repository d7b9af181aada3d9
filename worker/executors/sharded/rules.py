"""What cannot run on a slice of the model, refused with the reason."""

from fedloom.algorithm import Algorithm
from fedloom.config.job import Job
from fedloom.errors import InputError

#: Optimizers that treat each weight on its own.
_ELEMENTWISE = ("adadelta", "adagrad", "adam", "adamax", "adamw", "asgd", "nadam", "radam", "rmsprop", "rprop", "sgd")
_ON_WORKERS = ("load", "train", "step", "gradient", "upload", "uploads")


def check(job: Job, algorithm: Algorithm) -> None:
    if not algorithm.sends_weights:
        raise InputError(
            f"cluster.parallel: {job.algorithm.name} makes the whole model on each worker's device. Drop one."
        )
    for method in _ON_WORKERS:
        if not getattr(algorithm, method).__module__.startswith("fedloom."):
            raise InputError(
                f"cluster.parallel: {type(algorithm).__name__} has its own {method}(), which expects whole tensors "
                "where a rank holds slices. Use a built-in algorithm, or one that changes the master's methods alone."
            )
    for key, optimizer in job.client.optimizers().items():
        if optimizer.name not in _ELEMENTWISE:
            raise InputError(
                f"{key}: with cluster.parallel, a rank steps on slices of dense tensors, which {optimizer.name} "
                f"cannot. Choose from: {', '.join(_ELEMENTWISE)}."
            )
    if job.client.compile or job.client.cuda_graphs:
        raise InputError("cluster.parallel works with neither client.compile nor client.cuda_graphs. Remove them.")
    if job.round.on_error == "skip":
        raise InputError(
            "cluster.parallel: an error in one rank leaves the others waiting, so the worker cannot skip the client. "
            "Remove round.on_error."
        )
