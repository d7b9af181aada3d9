"""A model that is handed its hidden state needs only its own `forward` in the task."""

from pathlib import Path

import torch
from torch import Tensor, nn

from fedloom.tasks.shakespeare import VOCABULARY, Shakespeare


class CharGru(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.gru = nn.GRU(16, width, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def init_hidden(self, batch_size: int) -> Tensor:
        return torch.zeros(1, batch_size, self.gru.hidden_size, device=self.head.weight.device)

    def forward(self, codes: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        _, hidden = self.gru(self.embedding(codes.long()), hidden)
        return self.head(hidden[-1]), hidden


class Recurrent(Shakespeare):
    def __init__(self, data: Path, width: int = 64):
        super().__init__(data)
        self.width = width

    def model(self) -> nn.Module:
        return CharGru(self.width)

    def forward(self, model, batch):
        codes, following = batch
        scores, _ = model(codes, model.init_hidden(len(codes)))
        return scores, following
