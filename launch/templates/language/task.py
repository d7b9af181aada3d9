"""A small transformer learns to predict the next byte of text. To use your own text, set task.data in job.yaml."""

import random
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom


class Transformer(nn.Module):
    def __init__(self, length, width):
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(length, width)
        self.layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens):
        length = tokens.shape[1]
        future = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        return self.head(self.layer(self.tokens(tokens) + self.positions.weight[:length], future, is_causal=True))


class Language(fedloom.Task):
    # The arguments are the job's task.* keys. A Path starts from the job file's folder.
    def __init__(self, data: Path | None = None, length: int = 32, width: int = 32):
        self.data = data
        self.length = length
        self.width = width

    def model(self):
        return Transformer(self.length, self.width)

    def clients(self):
        """Each client's training data, as any torch Dataset. Only workers call this."""
        if self.data is None:
            return {f"writer-{number}": self.windows(made_up(number)) for number in range(4)}
        return {file.stem: self.windows(file.read_bytes()) for file in (self.data / "clients").iterdir()}

    def test_data(self):
        return self.windows(made_up(1000) if self.data is None else (self.data / "test.txt").read_bytes())

    def windows(self, text):
        rows = torch.tensor(list(text)).unfold(0, self.length + 1, self.length)
        return TensorDataset(rows[:, :-1], rows[:, 1:])

    def forward(self, model, batch):
        """One row for each token, so that the loss and the metrics are means over tokens."""
        tokens, following = batch
        return model(tokens).flatten(0, 1), following.flatten()

    def metrics(self):
        return {"accuracy": lambda output, target, model: (output.argmax(1) == target).float().mean()}


def made_up(seed):
    """Made-up data: short sentences from a few words."""
    pick = random.Random(seed).choice
    who = ("weaver", "dyer", "spinner")
    does = ("mends", "folds", "sells")
    what = ("linen", "wool", "silk", "cotton")
    return "".join(f"The {pick(who)} {pick(does)} the {pick(what)}. " for _ in range(100)).encode()
