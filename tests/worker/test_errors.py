"""Under secure aggregation and example-level privacy, an error's text stays at the worker."""

import re

import pytest
from torch.utils.data import TensorDataset

from support.gate import IMPORTABLE
from support.jobs import PLAIN, merged, write_job
from support.processes import free_address
from support.tasks import Plain

CELL = "Doe, Jane"
EXAMPLES = {"privacy": {"unit": "example", "clip": 1.0, "noise": 1.0, "delta": 1e-5}, "client": {"batch_size": 2}}
SECURE = {"server": {"aggregate": "secure"}, "cluster": {"workers": 3}}
SKIPPING = SECURE | {"round": {"on_error": "skip"}}


class Quoting(Plain):
    def __init__(self, when: str, first: int):
        super().__init__(first=first)
        self.when = when

    def clients(self):
        if self.when == "loading":
            raise ValueError(f"cannot read {CELL}")
        clients = super().clients()
        if "c01" in clients:
            clients["c01"] = Unreadable(*clients["c01"].tensors)
        return clients


class Unreadable(TensorDataset):
    def __getitem__(self, index):
        raise ValueError(f"cannot read {CELL}")


@pytest.mark.parametrize(
    ("settings", "when", "workers"),
    [({}, "loading", 1), (SECURE, "loading", 1), (EXAMPLES, "training", 1), (SKIPPING, "training", 3)],
    ids=["plain", "secure", "example-level", "a skipped client"],
)
def test_the_master_hears_only_a_reference_or_a_count(cli, tmp_path, settings, when, workers):
    """It is the master's job that asks for these, and not the worker's own."""
    task = {"name": f"{__file__}:Quoting", "when": when, "first": "{worker}"}
    job, address = merged(PLAIN, {"task": task, "cluster": {"workers": 1}}), free_address()
    master = cli.start("master", write_job(tmp_path, merged(job, settings)), "--listen", address, env=IMPORTABLE)
    master.until("listening")
    own = write_job(tmp_path, job, "own.yaml")
    first, *_ = [cli.start("worker", own, "--master", address, "--index", n, env=IMPORTABLE) for n in range(workers)]
    if settings is SKIPPING:
        master.until("leaves out 1 of its clients (raised)")
        first.until(CELL)
    else:
        assert CELL in first.wait(None)
        master.until("under the reference" if settings else "ValueError")
    master.kill()
    stored = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert any(CELL.encode() in text for text in (master.output.encode(), *stored)) == (not settings)
    assert ("ValueError" in master.output) == (not settings)
    if settings and settings is not SKIPPING:
        reference = re.search(r"under the reference (\w+)", master.output)[1]
        assert f"{reference}: " in first.output
