"""`eval.holdout`: the clients that never train."""

from collections.abc import Collection, Sequence

from fedloom.config.job import Job
from fedloom.errors import InputError, suggest


def _is_named(client: str, name: str) -> bool:
    """In a federation, a client's id is its site's name, a slash and its own."""
    return client == name or client.startswith(f"{name}/")


class Holdout:
    def __init__(self, job: Job | None = None) -> None:
        """Without a job, it holds nobody."""
        self.names = job.eval.holdout if job else ()
        self._trains = bool(job and job.rounds)

    def __contains__(self, client: str) -> bool:
        return any(_is_named(client, name) for name in self.names)

    def among(self, clients: Collection[str]) -> list[str]:
        return [client for client in clients if client in self] if self.names else []

    def others(self, clients: Collection[str]) -> list[str]:
        return [client for client in clients if client not in self] if self.names else list(clients)

    def check(self, clients: Sequence[str]) -> None:
        """Before a run begins. After a slip in a name, the site that it meant would train."""
        for name in self.names:
            if not any(_is_named(client, name) for client in clients):
                known = {*clients, *(client.partition("/")[0] for client in clients)}
                hint = suggest(name, sorted(known))[:300]
                raise InputError(f"eval.holdout: there is no client or site {name!r:.80}. {hint}")
        if self._trains and not self.others(clients):
            raise InputError("eval.holdout leaves no client to train. Hold fewer out.")
