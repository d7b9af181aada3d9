"""What a worker uploads for one group of clients."""

from fedloom.algorithm import ClientResult
from fedloom.algorithms import compression
from fedloom.algorithms.fold import Fold
from fedloom.algorithms.recipe import Recipe
from fedloom.model.seeding import derive
from fedloom.model.tensors import Tensors


class GroupUpload:
    def __init__(self, recipe: Recipe, round: int, spare: Tensors | None) -> None:
        """With no `spare`, there is one client, whose tensors are sent as they are."""
        self._recipe, self._round = recipe, round
        self._uploads = recipe.uploads(round)
        self._fold = None if spare is None else Fold(self._uploads, spare)
        self._tensors: Tensors = {}
        self._clients: list[str] = []

    def add(self, client: ClientResult, upload: Tensors) -> None:
        reduced = {}
        for name, tensor in upload.items():
            if self._uploads[name].reduce == "each":
                self._tensors[f"{len(self._clients)}/{name}"] = tensor.clone()
            else:
                reduced[name] = tensor
        if self._fold is not None:
            self._fold.add(reduced, self._recipe.weight(client))
        self._tensors |= reduced if self._fold is None else self._fold.tensors
        self._clients.append(client.id)

    def tensors(self) -> Tensors:
        job = self._recipe.job
        if not (job.compression and self._clients):
            return self._tensors
        seed = derive(job.seed, "rounding", self._round, self._clients[0])
        return self._tensors | compression.encode(self._tensors["parameters"], seed)
