from pathlib import Path

import pytest

from support import tasks
from support.faults import Rig

LIAR = f"task.name={Path(tasks.__file__).with_name('liar.py')}:Liar"
REFUSALS = {
    "protocol": "it speaks protocol 0",
    "size": "wrong size or type",
    "dtype": "wrong size or type",
    "negative weight": "it claims -5 examples",
    "huge weight": f"it claims {2**60} examples",
    "other weight": "which was announced with",
    "loss": "loss is not finite",
    "client": "other clients than it was given",
    "more": "other clients than it was given",
    "short": "encloses fewer bytes",
    "long": "encloses more bytes",
    "nan": "its update is not finite",
    "state": "no safetensors file",
    "nan state": "state that is not finite",
    "stats": "are over 32 MiB",
    "order": "it sent 'started' in the middle of its work",
    "oversized": "a message of over 32 MB",
}


@pytest.mark.parametrize("transport", ["gloo", "grpc"])
def test_each_faulty_worker_is_refused_and_the_run_goes_on(cli, train, transport):
    rig = Rig(cli, rounds=1, eval={"every": 0}, cluster={"workers": 1, "transport": transport})
    master = rig.master("cluster.heartbeat_timeout=30")
    for lie, reason in REFUSALS.items():
        assert reason in rig.worker(LIAR, env={"LIE": lie}).wait(2), lie
    assert "the models differ" in rig.worker("task.hidden=5").wait(2)
    assert "not the same set of clients" in rig.worker("task.clients=3").wait(2)
    rig.worker().wait(0)
    assert "Traceback" not in master.wait(0)
    rig.assert_undisturbed(train)
