"""The reproduction in reproductions/flamby-tcga."""

import pytest
import torch
from lifelines.utils import concordance_index

from fedloom.config.grid import load_plan
from fedloom.launch.load import load_program
from fedloom.launch.sweep.check import load_point
from support.jobs import lines
from support.pages import ROOT

FOLDER = ROOT / "reproductions/flamby-tcga"
TASK = {"name": f"{FOLDER}/task.py:Survival", "data": "absent"}


def test_every_variant_loads():
    points = load_plan(FOLDER / "sweep.yaml", {}).points
    assert len(points) == 13 * 5
    for point in points[::5]:
        load_point(point)


def test_the_c_index_is_that_of_lifelines_with_ties_in_time_and_risk():
    metric = load_program({"task": TASK, "rounds": 1}).build_task().metrics()["c_index"]
    draw = torch.Generator().manual_seed(0)
    risk, died, time = (torch.randint(top, (80,), generator=draw).float() for top in (6, 2, 12))
    found = metric.compute(metric.stats(risk, torch.stack([died, time], 1)))
    assert found.item() == pytest.approx(concordance_index(time, -risk, died))


def test_fedadam_gives_the_figure_in_flambys_result_file(real_data, cli, tmp_path):
    cli("sweep", FOLDER / "sweep.yaml", f"task.data={real_data}/tcga-brca", "variant=FedAdam", "seed=43", "out=sweep")
    [run] = tmp_path.glob("sweep/FedAdam*")
    assert lines(run)[-1]["test"]["c_index"] == pytest.approx(0.8209, abs=0.002)
