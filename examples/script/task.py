"""Federates a script that reads and writes a checkpoint, without a change to it. Adapt this file to your script.

The checkpoints stay in a private folder on the worker. Only the model's tensors travel, and never as a pickle.
"""

import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

import fedloom


class Script(fedloom.Task):
    """Each CSV file in the folder `data` is a client."""

    def __init__(self, script: Path, data: Path, test: Path | None = None, epochs: int = 1) -> None:
        self.script = script
        self.data = data
        self.test = test
        self.epochs = epochs
        definitions = runpy.run_path(str(script))  # which does not run its main()
        self.make_model = definitions["make_model"]
        self.read = definitions["read_digits"]

    def model(self) -> nn.Module:
        return self.make_model()

    def clients(self) -> dict[str, Dataset]:
        """The script reads the files itself. fedloom needs their sizes, to weight the clients."""
        return {path.stem: self.read(path) for path in sorted(self.data.glob("*.csv"))}

    def test_data(self) -> Dataset | None:
        return self.read(self.test) if self.test else None

    def metrics(self) -> dict[str, Any]:
        return {"accuracy": lambda output, target, model: (output.argmax(1) == target).float().mean()}

    def train_client(self, model: nn.Module, client: Any) -> dict[str, float]:
        with TemporaryDirectory() as folder:
            start = Path(folder, "start.pt")
            trained = Path(folder, "trained.pt")
            torch.save({"model": model.state_dict()}, start)
            self.run_script(
                self.data / f"{client.id}.csv",
                f"--resume={start}",
                f"--save={trained}",
                f"--epochs={self.epochs}",
                f"--batch-size={client.batch_size}",
                f"--lr={client.lr}",
                f"--seed={client.seed}",
                f"--device={client.device}",
            )
            checkpoint = self.read_checkpoint(trained)
        model.load_state_dict(checkpoint["model"])
        return {"loss": checkpoint["loss"]}

    def run_script(self, *arguments: str | Path) -> None:
        # The last bits depend on the number of threads, so the script gets the job's `cluster.threads`.
        threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(torch.get_num_threads()))
        done = subprocess.run([sys.executable, self.script, *arguments], env=os.environ | threads, check=False)
        if done.returncode:
            raise fedloom.FedloomError(f"{self.script.name} failed with the code {done.returncode}. See its output.")

    def read_checkpoint(self, path: Path) -> dict[str, Any]:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise fedloom.InputError(
                f"the checkpoint of {self.script.name} holds more than tensors and plain values. "
                "Allow each class that you trust, with torch.serialization.add_safe_globals in this task."
            ) from None
