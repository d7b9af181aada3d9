"""The MONAI project in examples/segmentation, on tiny made-up volumes of unequal size."""

import shutil

import nibabel
import numpy as np
import pytest
import torch
import yaml

import fedloom
from fedloom.config.grid import load_plan
from fedloom.launch.load import load_program
from fedloom.launch.rehearsal import check_any_job
from fedloom.launch.sweep.check import load_point
from support.jobs import bits, lines
from support.pages import ROOT

CASES = 15


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """Each volume has a bright box and a dark one. Some sides are shorter than a crop, and some longer."""
    folder = tmp_path_factory.mktemp("scans")
    draw = np.random.default_rng(0)
    for part in ("imagesTr", "labelsTr"):
        (folder / part).mkdir()
        (folder / part / "._0.nii.gz").write_text("left by macOS")
    for number in range(CASES):
        label = np.zeros((7 + number % 5, 12 - number // 3, 10), np.uint8)
        x, y = draw.integers(0, 3, 2)
        label[x : x + 4, y : y + 5, 1:4] = 1
        label[x : x + 4, y : y + 5, 5:9] = 2
        image = np.float32([0, 1, -1])[label] + draw.normal(5, 0.1, label.shape).astype(np.float32)
        for part, volume in {"imagesTr": image, "labelsTr": label}.items():
            nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), folder / part / f"{number}.nii.gz")
    return folder


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The project with smaller crops and fewer channels."""
    project = shutil.copytree(ROOT / "examples/segmentation", tmp_path_factory.mktemp("project") / "segmentation")
    path = project / "configs/hippocampus.yaml"
    config = yaml.safe_load(path.read_text())
    config["crop"] = [8, 8, 8]
    config["network"] |= {"channels": [8, 8], "strides": [2]}
    # Transforms that hold further transforms, each with a generator of its own.
    turn = {"_target_": "RandAffined", "keys": "@keys", "prob": 1, "rotate_range": 0.01, "mode": "nearest"}
    noise = {"_target_": "RandGaussianNoised", "keys": "image", "prob": 1}
    config["augmentation"].append({"_target_": "OneOf", "transforms": [turn, noise]})
    path.write_text(yaml.safe_dump(config))
    return project / "job.yaml"


@pytest.fixture
def task(job, scans):
    return load_program(job, [f"task.data={scans}"]).build_task()


def test_the_simulation_loads():
    assert (
        len([load_point(point) for point in load_plan(ROOT / "examples/segmentation/simulation.yaml", {}).points]) == 2
    )


def test_it_learns_with_the_same_bits_on_two_workers_and_scores_each_whole_case(job, scans, tmp_path, warm_children):
    keys = [f"task.data={scans}", "task.partition.clients=3", "task.validation=0.4", "eval.holdout=['2']"]
    keys += ["rounds=5", "client.epochs=3", "client.optimizer.lr=0.03", "cluster.device=cpu"]
    here, apart = (fedloom.run(job, [*keys, f"cluster.workers={n}", f"out={tmp_path / str(n)}"]) for n in (0, 2))
    assert bits(here.out) == bits(apart.out)
    first, *_, last = lines(here.out)
    assert last["validation"] == lines(apart.out)[-1]["validation"]
    assert last["examples"] == 6
    assert first["validation"]["dice"] < 0.4 and last["validation"]["dice"] > 0.7

    task = load_program(job, keys).build_task()
    torch.manual_seed(0)  # the job's seed, by which the cases are dealt out
    scores = []
    for case in task.cases["2"]:
        image, label = (nibabel.load(case[part]).get_fdata(dtype=np.float32) for part in ("image", "label"))
        with torch.no_grad():
            output = task.inferer(torch.tensor((image - image.mean()) / image.std())[None, None], here.model)
        found = output[0].argmax(0).numpy()
        for structure in (1, 2):
            drawn, true = found == structure, label == structure
            scores.append(2 * (drawn & true).sum() / (drawn.sum() + true.sum()))
    assert len(scores) == 10
    assert last["holdout"]["dice"] == pytest.approx(np.mean(scores), abs=1e-4)


def test_no_case_is_both_trained_and_validated_on(task, scans):
    training, validation = task.clients()[scans.name], task.validation_data(scans.name)
    assert (len(training), len(validation)) == (12, 3)
    assert len({case["image"] for case in [*training.data, *validation.data]}) == CASES
    assert len({case["image"].shape for case in validation}) > 1


def test_an_empty_folder_and_a_missing_label_are_named(task, scans, tmp_path):
    task.data = tmp_path
    with pytest.raises(fedloom.InputError, match="has no NIfTI files in imagesTr"):
        task.clients()
    shutil.copytree(scans / "imagesTr", tmp_path / "imagesTr")
    with pytest.raises(fedloom.InputError, match=r"labelsTr/0\.nii\.gz is missing"):
        task.clients()


def test_its_offer_works_in_an_empty_folder(job, scans, warm_children):
    said = "\n".join(check_any_job(job, ["cluster.device=cpu"], {"scans": scans}))
    assert "with 4 files" in said and "one step:  loss" in said and "validation loss" in said
