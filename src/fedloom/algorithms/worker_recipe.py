"""The worker's half of a recipe: training a client, and checking what it gives."""

import torch

from fedloom.algorithm import Client
from fedloom.algorithms.group_upload import GroupUpload
from fedloom.algorithms.recipe import Recipe, mismatch
from fedloom.errors import InputError
from fedloom.model.flat import sendable
from fedloom.model.tensors import Tensors, prefixed, under


class WorkerRecipe(Recipe):
    def train(self, client: Client, stored: Tensors) -> tuple[Tensors, Tensors]:
        """Train a client that holds the global model. Gives its upload, and its state to store."""
        client.state = under("algorithm", stored)
        self._optimizer_state.before(client, stored)
        self.algorithm.train(client)
        kept, averaged = self._optimizer_state.after(client)
        upload = {name: tensor.detach() for name, tensor in self.algorithm.upload(client).items()} | averaged
        if problem := mismatch(self.uploads(client.round), upload):
            raise InputError(f"the algorithm's upload() does not fit its uploads(): {problem}")
        if self.job.privacy:
            _refuse_changed_buffers(client, upload)
        return upload, kept | (prefixed("algorithm", client.state) if self.algorithm.keeps_client_state else {})

    def group(self, round: int, size: int) -> GroupUpload:
        return GroupUpload(self, round, None if size == 1 else self._spare)


def _refuse_changed_buffers(client: Client, upload: Tensors) -> None:
    moved = "buffers" in upload and not torch.equal(upload["buffers"], sendable(client.message["buffers"]))
    if moved or ("counters" in upload and not torch.equal(upload["counters"], client.message["counters"])):
        raise InputError("privacy does not cover buffers, and training changed one. Make it persistent=False.")
