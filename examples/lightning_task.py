"""A Lightning module, which Lightning trains at each client. It needs the packages lightning and scikit-learn.

fedloom run examples/lightning.yaml
"""

import logging
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fedloom

logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)  # or it greets each client


class Net(lightning.LightningModule):
    """An ordinary module, which knows nothing of fedloom."""

    def __init__(self, lr: float = 0.1) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.layers(pixels)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def fifth(number: int) -> TensorDataset:
    pixels, labels = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(pixels[number::5] / 16).float(), torch.tensor(labels[number::5]))


class LightningDigits(fedloom.Task):
    def model(self) -> Net:
        return Net()

    def clients(self) -> dict[str, TensorDataset]:
        return {str(number): fifth(number) for number in range(4)}

    def test_data(self) -> TensorDataset:
        return fifth(4)

    def metrics(self) -> dict[str, Any]:
        return {"accuracy": lambda output, target, model: (output.argmax(1) == target).float().mean()}

    def train_client(self, model: Net, client: Any) -> dict[str, Tensor]:
        model.hparams.lr = client.lr
        trainer = lightning.Trainer(
            max_epochs=1,  # client.batches() spans all of the round's epochs
            accelerator=client.device.type,
            devices=[client.device.index] if client.device.index else 1,
            plugins=LightningEnvironment(),  # or it takes fedloom's Slurm tasks for ranks of its own
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, client.batches())
        return trainer.callback_metrics
