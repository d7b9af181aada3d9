import pytest
import torch

import fedloom
from fedloom.algorithm import Server
from fedloom.config.job import Job
from fedloom.master.versions import Versions
from fedloom.plan import Plan
from fedloom.transport.channel import Disconnected


@pytest.fixture
def published():
    job = Job(task="any", rounds=1)
    server = Server(job, None, None, None)
    server.state["parameters"] = torch.ones(3)
    versions = Versions(Plan(job, fedloom.Algorithm(), None), server)
    versions.publish()
    return versions, server.state


def test_a_version_that_is_being_sent_outlasts_the_servers_step(published):
    versions, state = published
    with versions.newest.open() as sent:
        versions.close_newest()
        state["parameters"] += 1
        assert sent["parameters"].tolist() == [1, 1, 1]


def test_any_other_costs_no_copy_and_cannot_be_read_after_the_step(published):
    versions, state = published
    before = state["parameters"]
    versions.close_newest()
    assert state["parameters"] is before
    with pytest.raises(Disconnected), versions.newest.open():
        pass
