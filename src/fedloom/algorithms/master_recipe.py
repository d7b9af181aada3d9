"""The master's half of a recipe: the cohort, the aggregation and the update."""

from pathlib import Path

from fedloom.algorithm import ClientResult, Server, Updates
from fedloom.algorithms import compression, rules
from fedloom.algorithms.aggregation import Mean, clip_norm
from fedloom.algorithms.privacy import Mechanism, NoisyMean
from fedloom.algorithms.recipe import Recipe
from fedloom.algorithms.robust import OrderStatistic
from fedloom.algorithms.weighting import total
from fedloom.model.tensors import Tensors, is_finite, under


class MasterRecipe(Recipe):
    _mechanism: Mechanism | None = None

    def check_model(self, server: Server) -> None:
        rules.check_model(self.job, self.algorithm, server.model)

    def open(self, folder: Path, scratch: Path, rounds_done: int) -> None:
        """`folder` is the run's, and `scratch` is for files that need not outlast a round."""
        self._scratch = scratch
        if self.job.privacy:
            self._mechanism = Mechanism(self.job, folder / "privacy", rounds_done)

    def opening_line(self) -> dict[str, float]:
        """What to add to round 0's metrics line."""
        return {"epsilon": 0.0} if self.job.privacy else {}

    def select(self, server: Server) -> list[str]:
        if self._mechanism:
            return self._mechanism.select(server)
        return sorted(set(self.algorithm.select(server, self.job.cohort_size(len(server.clients)))))

    def broadcast(self, server: Server) -> Tensors:
        return self.algorithm.broadcast(server) | self._optimizer_state.broadcast(server)

    def begin(self, server: Server) -> None:
        """Start a round's aggregation."""
        uploads, rule = self.uploads(server.round), self.job.server.aggregate
        self._clients: list[ClientResult] = []
        self._aggregator: Mean
        if self._mechanism:
            self._aggregator = NoisyMean(uploads, self._mechanism, server)
        elif rule.name == "mean":
            self._aggregator = Mean(uploads, self._spare)
        else:
            self._aggregator = OrderStatistic(uploads, self._spare, rule, self._scratch)

    def add(self, clients: list[ClientResult], wire: Tensors) -> bool:
        """Count a group, in its turn. False, with nothing changed, if its values are not finite."""
        if not clients:
            return True
        tensors = compression.decode(wire) if self.job.compression else dict(wire)
        if not all(map(is_finite, tensors.values())):
            return False
        for index, client in enumerate(clients if any("/" in name for name in tensors) else ()):
            client.tensors = {name: tensors.pop(f"{index}/{name}").clone() for name in under(str(index), tensors)}
        if bound := self.job.privacy.clip if self.job.privacy else self.job.server.clip:
            clip_norm(tensors["parameters"], bound)
        self._aggregator.add(tensors, total(map(self.weight, clients)))
        self._clients += clients
        return True

    def conclude(self) -> Updates | None:
        """End the round's aggregation. None if there is nothing to make a new model from."""
        tensors = dict(self._aggregator.result())
        clients = [] if self._mechanism else self._clients  # with privacy, the noisy mean is all there is
        del self._aggregator
        whole = total(map(self.weight, clients))
        for client in clients:
            client.weight = self.weight(client) / whole
        return Updates(clients, tensors) if tensors or clients else None

    def update(self, server: Server, updates: Updates) -> None:
        self._optimizer_state.update(server, updates.tensors)
        self.algorithm.update(server, updates)

    def exhausted(self, server: Server, round: int) -> bool:
        """Whether it is known already that `round` may not run."""
        return self._mechanism is not None and round > 1 and not self._mechanism.affords(server, round)

    def release_memory(self) -> None:
        self._spare.clear()
