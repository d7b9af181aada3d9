"""A task for tests of the relay, with the faults of `support.troubled`. Only processes that a test starts may name it.

Its master takes each worker for a host of its own, in the order of their names, and forgives a failed link at once.
"""

import os
from dataclasses import replace
from pathlib import Path

from torch.utils.data import TensorDataset

from fedloom.master.relay import routes
from fedloom.master.sites import Sites
from support import troubled
from support.tasks import Plain

routes._DETACHED_SECONDS = 0.0


def _admit_as_a_host(sites, worker, admit=Sites.admit):
    worker.contact = replace(worker.contact, host=worker.name)
    admit(sites, worker)


Sites.admit = _admit_as_a_host


class Noted(TensorDataset):
    """Writes a line for each round in which its client trains, if that takes one batch."""

    def __getitem__(self, index):
        if index == 0 and troubled.now["round"]:
            with Path(os.environ["FAULTS"], "trained").open("a") as file:
                file.write(f"{troubled.now['round']} {self.client}\n")
        return super().__getitem__(index)


class Relayed(Plain):
    def clients(self):
        clients = {client: Noted(*data.tensors) for client, data in super().clients().items()}
        for client, data in clients.items():
            data.client = client
        troubled.now["clients"] = list(clients)
        return clients
