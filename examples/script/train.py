"""Stands for a training script that you already have. It knows nothing of fedloom."""

import argparse

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_model():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def read_digits(path):
    table = torch.from_numpy(np.loadtxt(path, delimiter=",", dtype="float32", ndmin=2))
    return TensorDataset(table[:, :-1] / 16, table[:, -1].long())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--resume")
    parser.add_argument("--save", default="checkpoint.pt")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    model = make_model().to(args.device)
    if args.resume:
        model.load_state_dict(torch.load(args.resume, weights_only=True)["model"])
    optimizer = torch.optim.SGD(model.parameters(), args.lr)
    loader = DataLoader(read_digits(args.data), args.batch_size, shuffle=True)
    losses = []
    for _ in range(args.epochs):
        for pixels, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(pixels.to(args.device)), labels.to(args.device))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    torch.save({"model": model.state_dict(), "loss": sum(losses) / len(losses)}, args.save)


if __name__ == "__main__":
    main()
