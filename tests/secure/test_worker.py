"""Three real executors in this process, under a master that lies about the model or the scale."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedloom.errors import InputError
from fedloom.launch.load import load_program
from fedloom.protos import control_pb2 as pb
from fedloom.secure.messages import MASKED, Answer, Terms
from fedloom.secure.values import SCALE
from fedloom.secure.words import write_words
from fedloom.worker.parts import open_executor
from fedloom.worker.secure import SecureSite, client_with_own_key
from support.jobs import PLAIN, merged
from support.sums import open_sum

JOB = merged(PLAIN, {"task": {"first": "{worker}"}, "server": {"aggregate": "secure"}})
CONNECTION = SimpleNamespace(begin=None, store=None, tick=lambda: None, stepped=lambda client: None)


def settings_of(program):
    return json.dumps(
        program.job.plain() | {"task": program.task.portable(), "algorithm": program.algorithm.portable()}
    )


class Site:
    def __init__(self, folder, index, run="run", nudge=0.0, start=b"", job=JOB):
        program = load_program(job)
        self.executor = executor = open_executor(program, settings_of(program), index, torch.device("cpu"))
        executor.start({})
        executor.broadcast = executor.model.weights()
        executor.broadcast["parameters"][0] += nudge
        welcome = pb.Welcome(settings=settings_of(program), run=run)
        self.work = SecureSite(executor, [client_with_own_key(folder / str(index))], welcome, "data")
        self.work.start(start)
        told = self.work.run(pb.Work(kind=pb.Work.TRAIN, round=1, clients=executor.workload.ids), CONNECTION)
        self.member = Answer.model_validate_json(told.result.answer).member


def summed(sites, purpose, run="run", **settled):
    executor = sites[0].executor
    values = executor.plan.reducer.values(1, executor.broadcast)
    form = {"slots": values.scale_slots}
    if purpose != SCALE:
        form = {"slots": values.slots, "values": values.words(settled)}
    terms = Terms(run=run, round=1, purpose=purpose, members=[site.member for site in sites], settled=settled, **form)

    def ask(step, take):
        for site in sites:
            result, _, upload = site.work.run(pb.Work(kind=pb.Work.SUM, step=step.pack()), CONNECTION)
            take(Answer.model_validate_json(result.answer), upload[MASKED].numpy().view(np.uint32) if upload else None)

    opened = open_sum(terms, ask)
    return values.settled_by(opened)[SCALE] if purpose == SCALE else opened


@pytest.mark.parametrize("lie", [{"nudge": 1e-6}, {"start": b"other frozen weights"}])
def test_a_site_with_another_model_is_found_out(tmp_path, lie):
    with pytest.raises(InputError, match="another model"):
        summed([Site(tmp_path, 0), Site(tmp_path, 1, **lie), Site(tmp_path, 2)], SCALE)


def test_a_new_process_under_a_new_runs_name_remembers_the_opening(tmp_path):
    summed([Site(tmp_path, index) for index in range(4)], SCALE)
    with pytest.raises(InputError, match="has opened this sum before"):
        summed([Site(tmp_path, index, run="new") for index in range(3)], SCALE, run="new")


def test_a_scale_that_would_clip_gives_noise(tmp_path):
    scales = summed(sites := [Site(tmp_path / "lied to", index) for index in range(3)], SCALE)
    assert summed(sites, "delta", scale=[scales[0] - 8, *scales[1:]]).largest("too fine") == [1]
    sites = [Site(tmp_path, index) for index in range(3)]
    assert 1 << 26 < np.abs(summed(sites, "delta", scale=scales).values).max() <= 1 << 30


def test_a_scale_between_two_powers_of_two_is_refused(tmp_path):
    scales = summed(sites := [Site(tmp_path, index) for index in range(3)], SCALE)
    with pytest.raises(InputError, match="scales are not for this model"):
        summed(sites, "delta", scale=[scales[0] + 0.5, *scales[1:]])


def test_a_sum_is_opened_at_one_scale_whatever_the_run_is_called(tmp_path):
    scales = summed(sites := [Site(tmp_path, index) for index in range(3)], SCALE)
    first = summed(sites, "delta", scale=scales).values
    sites = [Site(tmp_path, index, run="new") for index in range(3)]
    assert (summed(sites, "delta", run="new", scale=scales).values == first).all()
    with pytest.raises(InputError, match=r"opened this sum before.*other figures, scales or bins.*opened/\w+\.json"):
        summed(sites, "delta", run="new", scale=[scales[0] + 1, *scales[1:]])


def test_sites_with_other_keys_give_the_same_bits(tmp_path):
    sums = []
    for folder in (tmp_path / "first", tmp_path / "second"):
        sites = [Site(folder, index) for index in range(3)]
        sums.append(summed(sites, "delta", scale=summed(sites, SCALE)).values)
    assert (sums[0] == sums[1]).all()


@pytest.mark.parametrize("value", [0.01, -0.01, 2.75, 0.0])
def test_a_coarse_scale_silences_no_site(value):
    """To the nearest, 0.01 would be 0, and the sum would be that of the larger sites alone."""
    values = (value * np.random.default_rng(0).uniform(0.9, 1.1, 100_000)).astype(np.float32)
    words = np.empty(len(values), np.uint32)
    write_words(values, 1.0, words)
    errors = words.view(np.int32) - values
    assert np.abs(errors).max() < 1 and abs(errors.mean()) <= abs(value) / 10
    assert abs(errors.mean()) < 0.005


@pytest.mark.parametrize(
    ("kind", "places"),
    [
        (pb.Work.TRAIN, [0] * 200),
        (pb.Work.TRAIN, [0, 1, 0]),
        (pb.Work.TRAIN, [1, 0]),
        (pb.Work.VALIDATION, [0, 0]),
        (pb.Work.TEST, [0]),
    ],
)
def test_no_client_counts_twice_and_no_input_passes_for_a_new_one(tmp_path, kind, places):
    site = Site(tmp_path, 0, job=merged(JOB, {"cluster": {"group_size": 1}}))
    clients = [site.executor.workload.ids[at] for at in places]
    with pytest.raises(InputError, match="in their order, and each once"):
        site.work.run(pb.Work(kind=kind, round=1, clients=clients), CONNECTION)


def test_a_worker_that_expects_masks_takes_no_plain_job():
    plain = load_program(merged(JOB, {"server": {"aggregate": "mean"}}))
    with pytest.raises(InputError, match="would see its updates"):
        open_executor(load_program(JOB), settings_of(plain), 0, torch.device("cpu"))


def test_a_site_gives_no_part_of_its_sum_as_a_rehearsal_does(tmp_path):
    site = Site(tmp_path, 0)
    with pytest.raises(InputError, match="gives only its whole sum"):
        site.work.run(pb.Work(kind=pb.Work.TRAIN, round=1, clients=site.executor.workload.ids, shard=1), CONNECTION)
