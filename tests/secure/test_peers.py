"""Outside a federation, a master invents the other sites of a sum."""

from dataclasses import replace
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
    def summed(names, min_sites=None):
        clients = [client_with_own_key(tmp_path / name, FirstPeersClient) for name in names]
        held = Input("run", 1, ["c"], "data", names.encode(), b"", [], {"test": partial(pack, figures={})})
        members = [one.hold(replace(held, min_sites=min_sites)) for one in clients]
        terms = Terms(run="run", round=1, purpose="test", members=members, slots={}, min_sites=min_sites)

        def ask(step, take):
            for client in clients:
                take(*client.answer(step.pack()))

        return open_sum(terms, ask).wholes(SITES)

    assert summed("abc") == summed("abd") == [3]
    with pytest.raises(InputError, match=r"could have invented the others.*a/peers\.json"):
        summed("axy")
    with pytest.raises(InputError, match="could have invented the others"):  # the master could leave b out
        summed("abxy", min_sites=3)
    (tmp_path / "a" / "peers.json").unlink()
    assert summed("axy") == [3]
