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
from fedloom.secure.opener import open_sum
from fedloom.secure.values import SCALE, Values
from fedloom.worker.executors.choice import open_executor
from fedloom.worker.secure import SecureWork, rehearsing_party
from support.jobs import PLAIN, merged

JOB = merged(PLAIN, {"task": {"first": "{worker}"}, "server": {"aggregate": "secure"}})
CONNECTION = SimpleNamespace(begin=None, store=None, tick=lambda: None)


def settings_of(program):
    return json.dumps(
        program.job.plain() | {"task": program.task.portable(), "algorithm": program.algorithm.portable()}
    )


class Site:
    def __init__(self, folder, index, run="run", nudge=0.0, start=b""):
        program = load_program(JOB)
        self.executor = executor = open_executor(program, settings_of(program), index, torch.device("cpu"))
        executor.start({})
        executor.message = executor.model.weights()
        executor.message["parameters"][0] += nudge
        welcome = pb.Welcome(settings=settings_of(program), run=run)
        self.work = SecureWork(executor, rehearsing_party(folder / str(index)), welcome, "data")
        self.work.start(start)
        told = self.work.carry_out(pb.Work(kind=pb.Work.TRAIN, round=1, clients=executor.served.ids), CONNECTION)
        self.member = Answer.model_validate_json(told.result.answer).member


def summed(sites, purpose, run="run", **settled):
    executor = sites[0].executor
    values = Values(executor.pipeline.uploads(1), executor.model.layout, executor.message)
    form = {"slots": values.scale_slots} if purpose == SCALE else {"slots": values.slots, "values": values.count}
    terms = Terms(run=run, round=1, purpose=purpose, members=[site.member for site in sites], settled=settled, **form)

    def ask(step, take):
        for site in sites:
            result, _, upload = site.work.carry_out(pb.Work(kind=pb.Work.SUM, step=step.pack()), CONNECTION)
            take(Answer.model_validate_json(result.answer), upload[MASKED].numpy().view(np.uint32) if upload else None)

    opened = open_sum(terms, ask)
    return values.scales(opened) if purpose == SCALE else opened


@pytest.mark.parametrize("lie", [{"nudge": 1e-6}, {"start": b"other frozen weights"}])
def test_a_site_with_another_model_is_found_out(tmp_path, lie):
    with pytest.raises(InputError, match="another model"):
        summed([Site(tmp_path, 0), Site(tmp_path, 1, **lie), Site(tmp_path, 2)], SCALE)


def test_a_new_process_under_a_new_runs_name_remembers_the_opening(tmp_path):
    summed([Site(tmp_path, index) for index in range(4)], SCALE)
    with pytest.raises(InputError, match="has opened this sum before"):
        summed([Site(tmp_path, index, run="new") for index in range(3)], SCALE, run="new")


def test_a_scale_that_would_clip_is_refused(tmp_path):
    scales = summed(sites := [Site(tmp_path, index) for index in range(3)], SCALE)
    assert 1 << 26 < np.abs(summed(sites, "delta", scale=scales).values).max() <= 1 << 30
    with pytest.raises(InputError, match="would be clipped"):
        summed(sites, "delta", scale=[scales[0] - 8, *scales[1:]])


def test_a_worker_that_expects_masks_takes_no_plain_job():
    plain = load_program(merged(JOB, {"server": {"aggregate": "mean"}}))
    with pytest.raises(InputError, match="would see its updates"):
        open_executor(load_program(JOB), settings_of(plain), 0, torch.device("cpu"))
