"""Outside a federation, a master invents the other sites of a sum."""

from functools import partial

import pytest

from fedloom.errors import InputError
from fedloom.secure.client import Input
from fedloom.secure.figures import pack
from fedloom.secure.messages import SITES, Terms
from fedloom.worker.peers import FirstPeersClient
from fedloom.worker.secure import client_with_own_key
from support.sums import open_sum


def test_a_worker_takes_newcomers_but_no_sum_of_strangers_alone(tmp_path):
    def summed(names):
        clients = [client_with_own_key(tmp_path / name, FirstPeersClient) for name in names]
        held = Input("run", 1, ["c"], "data", names.encode(), b"", [], {"test": partial(pack, figures={})})
        terms = Terms(run="run", round=1, purpose="test", members=[one.hold(held) for one in clients], slots={})

        def ask(step, take):
            for client in clients:
                take(*client.answer(step.pack()))

        return open_sum(terms, ask).wholes(SITES)

    assert summed("abc") == summed("abd") == [3]
    with pytest.raises(InputError, match=r"could have invented the others.*a/peers\.json"):
        summed("axy")
    (tmp_path / "a" / "peers.json").unlink()
    assert summed("axy") == [3]
