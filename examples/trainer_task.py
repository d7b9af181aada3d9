"""A tiny vision transformer, which Hugging Face's Trainer trains at each client. It downloads nothing.

fedloom run examples/trainer.yaml

It needs the packages transformers, accelerate and scikit-learn.
"""

from tempfile import TemporaryDirectory
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import StackDataset
from transformers import PrinterCallback, Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

import fedloom


def fifth(number: int) -> StackDataset:
    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels[number::5] / 16).float().view(-1, 1, 8, 8)
    return StackDataset(pixel_values=images, labels=torch.tensor(labels[number::5]))


class TrainerDigits(fedloom.Task):
    def model(self) -> nn.Module:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, initializer_range=0.2, **sizes)
        return ViTForImageClassification(config)

    def clients(self) -> dict[str, StackDataset]:
        return {str(number): fifth(number) for number in range(4)}

    def test_data(self) -> StackDataset:
        return fifth(4)

    def forward(self, model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return model(batch["pixel_values"]).logits, batch["labels"]

    def metrics(self) -> dict[str, Any]:
        return {"accuracy": lambda output, target, model: (output.argmax(1) == target).float().mean()}

    def train_client(self, model: nn.Module, client: Any) -> dict[str, float]:
        with TemporaryDirectory() as folder:
            arguments = TrainingArguments(
                folder,
                max_steps=client.steps,
                per_device_train_batch_size=client.batch_size,
                seed=client.seed,  # its default, 42, would shuffle alike in every round
                lr_scheduler_type="constant",  # its default would fall to zero within each round
                use_cpu=client.device.type == "cpu",
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            trainer = Trainer(model, arguments, train_dataset=client.data, optimizers=(client.optimizer, None))
            trainer.remove_callback(PrinterCallback)
            return {"loss": trainer.train().training_loss}
