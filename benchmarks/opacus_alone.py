"""The row "example, 1 client" of sweeps/privacy.yaml, trained by Opacus alone.

python benchmarks/opacus_alone.py FEMNIST_FOLDER
"""

import statistics
import sys
import warnings
from pathlib import Path

import torch
import yaml
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from sweeps.writers import Writers
from torch.utils.data import DataLoader

from fedloom.model.build import build_module
from fedloom.tasks.classifier import accuracy

SWEEP = yaml.safe_load(Path(__file__).with_name("sweeps").joinpath("privacy.yaml").read_text())
EPOCHS, PRIVACY, ROW = SWEEP["rounds"], SWEEP["privacy"], SWEEP["variants"]["example, 1 client"]


def train(task: Writers, loader: DataLoader, noise: float, seed: int) -> float:
    model = build_module(task, seed)
    model, optimizer, batches = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), ROW["client.optimizer.lr"]),
        data_loader=loader,
        noise_multiplier=noise,
        max_grad_norm=PRIVACY["clip"],
    )
    for _ in range(EPOCHS):
        for inputs, labels in batches:
            optimizer.zero_grad()
            task.loss(model(inputs), labels).backward()
            optimizer.step()
    inputs, labels = task.test_data().tensors
    return float(accuracy(model.eval()(inputs), labels, model))


def main(data: Path) -> None:
    task = Writers(data, clients=1)
    # The batch size divides the number of pictures, so Opacus samples at the same rate as fedloom.
    loader = DataLoader(task.clients()["0"], SWEEP["client"]["batch_size"])
    for epsilon in ROW["grid"]["privacy.epsilon"]:
        budget = {"target_epsilon": epsilon, "target_delta": float(PRIVACY["delta"]), "epochs": EPOCHS}
        noise = get_noise_multiplier(**budget, sample_rate=1 / len(loader), accountant="prv")
        scores = [train(task, loader, noise, seed) for seed in SWEEP["grid"]["seed"]]
        print(f"ε = {epsilon}: noise {noise:.3f}, {statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # Opacus warns that its noise is not cryptographic
    main(Path(sys.argv[1]))
