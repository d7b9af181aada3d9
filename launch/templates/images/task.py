"""Classify images. To use your own, set task.data in job.yaml."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom


class Images(fedloom.Task):
    # The arguments are the job's task.* keys. A Path starts from the job file's folder.
    def __init__(self, data: Path | None = None, classes: int = 4, size: int = 16):
        self.data = data
        self.classes = classes
        self.size = size

    def model(self):
        return nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(self.size // 2),  # over the whole picture
            nn.Flatten(),
            nn.Linear(32, self.classes),
        )

    def clients(self):
        """Each client's training data, as any torch Dataset. Only workers call this."""
        if self.data is None:
            return {f"client-{number}": stripes(number, 40 + 20 * number, self.size) for number in range(8)}
        return {folder.name: self.read(folder) for folder in (self.data / "clients").iterdir() if folder.is_dir()}

    def test_data(self):
        return stripes(1000, 400, self.size) if self.data is None else self.read(self.data / "test")

    def metrics(self):
        return {"accuracy": lambda output, target, model: (output.argmax(1) == target).float().mean()}

    def read(self, folder):
        """A folder for each class, named 0, 1 and so on, so that a client may lack some."""
        from torchvision import datasets, transforms

        prepare = transforms.Compose([transforms.Resize((self.size, self.size)), transforms.ToTensor()])
        images = datasets.ImageFolder(folder, prepare)
        images.target_transform = [int(name) for name in images.classes].__getitem__
        return images


def stripes(seed, count, size):
    """Made-up data: noisy stripes that run in one of four directions."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (count,), generator=generator)
    angle = labels.view(-1, 1, 1, 1) * torch.pi / 4
    across = torch.arange(size).view(-1, 1) * angle.sin() + torch.arange(size) * angle.cos()
    waves = torch.sin(1.5 * across + 2 * torch.pi * torch.rand(count, 1, 1, 1, generator=generator))
    return TensorDataset(waves + 1.5 * torch.randn(count, 3, size, size, generator=generator), labels)
