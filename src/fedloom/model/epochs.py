"""How many local epochs a client takes."""

from fedloom.config.job import Job
from fedloom.model.seeding import derive


def epochs_of(job: Job, client: str) -> int:
    """Under `client.min_epochs` each client has a number of its own, which is the same in every round."""
    most = job.client.epochs or 1
    fewest = job.client.min_epochs or most
    if fewest == most:
        return most
    return fewest + derive(job.seed, "epochs", client) % (most - fewest + 1)
