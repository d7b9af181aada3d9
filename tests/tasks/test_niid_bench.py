"""The reproduction in reproductions/niid-bench."""

import zlib

import pytest
import torch
from torch.utils.data import TensorDataset

from fedloom.config.grid import load_plan
from fedloom.launch.load import load_program
from fedloom.launch.sweep.check import load_point
from support.pages import ROOT

FOLDER = ROOT / "reproductions/niid-bench"
ROWS = torch.arange(60_000)
#: The CRC-32 of each row's client, as the functions of Flower's baseline split these rows with the seed 42.
FLOWERS = {
    "iid": 1701726417,
    "dirichlet": 1908404855,
    "1-label": 1912412014,
    "2-labels": 1213013470,
    "3-labels": 256578398,
}


def checksum_of_owners(seed, **keys):
    job = {"task": {"name": f"{FOLDER}/task.py:NiidBench", **keys}, "rounds": 1, "seed": seed}
    task = load_program(job).build_task()
    task.read = lambda train: TensorDataset(ROWS, ROWS % 10)
    owners = torch.full(ROWS.shape, 255, dtype=torch.uint8)
    for client, data in task.clients().items():
        owners[data.tensors[0]] = int(client)
    return zlib.crc32(owners.numpy())


def test_every_variant_loads():
    points = load_plan(FOLDER / "sweep.yaml", {}).points
    assert len(points) == 8 * 15
    for point in points[::15]:
        load_point(point)


@pytest.mark.parametrize("split", FLOWERS)
def test_each_client_has_the_rows_that_flower_gives_it(split):
    assert checksum_of_owners(42, split=split) == FLOWERS[split]


def test_only_the_split_seed_changes_the_split():
    assert checksum_of_owners(43, split="dirichlet") == FLOWERS["dirichlet"]
    assert checksum_of_owners(42, split="dirichlet", split_seed=43) != FLOWERS["dirichlet"]
