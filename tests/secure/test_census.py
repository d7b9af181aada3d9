"""Under masks, the master knows how many clients do not count. It must still get what the plain mean gives."""

import pytest
import torch

from fedloom.errors import FedloomError, InputError
from fedloom.launch.load import load_program
from fedloom.master.membership import Retired, Roster
from fedloom.transport.wire import HIDDEN_SIZE
from fedloom.worker.job import agreed_job
from support.jobs import PLAIN, merged, weights
from support.tasks import Plain

SECURE = {"server": {"aggregate": "secure"}}
NINE = merged(PLAIN, {"task": {"sizes": (5, 9, 3, 12, 0, 4, 8, 2, 6)}, "client": {"batch_size": 4}, "rounds": 3})


class Mixed(Plain):
    """The client c01 diverges, and c06 raises."""

    def clients(self):
        clients = super().clients()
        clients["c01"].tensors[0][0] = torch.nan
        clients["c06"].tensors[1][0] = 99
        return clients


@pytest.mark.parametrize("algorithm", ["scaffold", "feddyn"])
def test_clients_that_do_not_count_leave_the_variates_right(train, algorithm):
    changes = {"task": {"name": f"{__file__}:Mixed"}, "algorithm": algorithm, "round": {"on_error": "skip"}}
    secure, plain = train(merged(NINE, changes), **SECURE), train(merged(NINE, changes))
    torch.testing.assert_close(weights(secure.out), weights(plain.out), rtol=1e-4, atol=1e-6)
    line = secure.history[-1]
    assert (line["clients"], line["uncounted"]) == (6, {"not finite": 1, "raised": 1, "empty": 1})
    assert not {"left_out", "empty"} & line.keys()


def test_clients_that_raise_count_against_the_quorum(train):
    changes = {"task": {"name": f"{__file__}:Mixed"}, "round": {"on_error": "skip", "min_clients": 9}}
    with pytest.raises(FedloomError, match="answers from 8 of its 9 clients"):
        train(merged(NINE, changes), **SECURE)


def test_open_figures_are_those_of_the_plain_job(train):
    job = merged(NINE, {"task": {"name": f"{__file__}:Validated"}, "eval": {"per_client": True}})
    secure, plain = train(job, **SECURE).history[-1], train(job).history[-1]
    assert secure["per_client"].keys() == {"validation"}
    for client, figures in plain["per_client"]["validation"].items():
        assert secure["per_client"]["validation"][client] == pytest.approx(figures, rel=1e-4)


class Validated(Plain):
    def validation_data(self, client):
        return self.clients()[client]


def test_a_worker_opens_its_figures_only_if_its_own_job_says_so():
    theirs = load_program(merged(merged(PLAIN, SECURE), {"eval": {"per_client": True}}))
    with pytest.raises(InputError, match="figures would leave with no mask"):
        agreed_job(load_program(merged(PLAIN, SECURE)), theirs.job.model_dump_json())


def test_a_stored_run_knows_its_sites_although_they_no_longer_hash_their_sizes(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    stored = Roster(tmp_path)
    kept, retired = (stored.announce([name], [(1 << 40) + 7]) for name in "ab")
    kept.since = 1
    stored.files.add(kept)
    stored.files.write([kept], {"changes": 1, "retired": []})
    stored.files.ask(retired)

    roster = Roster(tmp_path)
    roster.restore(1, 1)
    assert roster.announce(["a"], [HIDDEN_SIZE + 3]).since == 1
    with pytest.raises(Retired):
        roster.announce(["b"], [HIDDEN_SIZE + 3])
