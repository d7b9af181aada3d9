"""Any text is a safe id, and the limits on ids are those that docs/datasets.md states."""

import json
from collections.abc import Mapping

import pytest

from fedloom import InputError
from fedloom.report.page import write_report
from support.jobs import PLAIN, bits
from support.tasks import Plain

ODD = ["../../../x", "/x", "CON", "con", "🙂", "a\nb\0", "<script>", "é" * 256]


class Renamed(Plain):
    def __init__(self, ids: list[str]):
        super().__init__(sizes=(4,) * len(ids))
        self.ids = ids

    def clients(self):
        return dict(zip(self.ids, super().clients().values(), strict=True))


class Crowded(Plain):
    def clients(self):
        return Crowd()


class Crowd(Mapping):
    def __len__(self):
        return 10_000_001

    def __iter__(self):
        pytest.fail("too many clients are refused before their ids are read")

    def __getitem__(self, client):
        raise KeyError(client)


def test_odd_ids_keep_their_own_state_through_a_resume_and_name_no_file(train, tmp_path):
    job = PLAIN | {"task": Renamed(ODD), "algorithm": "scaffold", "eval": {"per_client": True}}
    out = tmp_path / "deep" / "in" / "run"
    train(job, out=out, rounds=1)
    assert bits(train(job, out=out).out) == bits(train(job, out=tmp_path / "unbroken").out)
    assert sorted(json.loads((out / "clients.json").read_bytes())) == sorted(ODD)
    assert len(list(out.glob("checkpoints/clients/*/*"))) == len(ODD)
    assert not {path.name for path in tmp_path.rglob("*")} & {"x", *ODD}
    write_report([out], tmp_path / "report.html")
    assert "🙂" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("client", ["", "x" * 257, "\ud83d"], ids=["empty", "long", "half an emoji"])
def test_an_id_past_the_limits_is_refused(train, client):
    with pytest.raises(InputError, match="must be 1 to 256 characters of valid Unicode"):
        train(PLAIN | {"task": Renamed(["a", client])})


def test_too_many_clients_are_refused(train):
    with pytest.raises(InputError, match=r"10,000,001 clients.* at most 10,000,000"):
        train(PLAIN | {"task": Crowded()})
