import gc
import itertools
import os
import random
import re
import secrets
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

import fedloom
from fedloom.system.processes import freeze_objects
from support import DEPRECATIONS, OURS
from support.interpreters import start_warm
from support.jobs import merged
from support.lab import lab  # noqa: F401  (a fixture)
from support.processes import Launcher, language_server, unsynced

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    for category in DEPRECATIONS:
        config.addinivalue_line("filterwarnings", f"error::{category.__name__}:{OURS}")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries that the tests import stay until the end, so no garbage collection need look at them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        freeze_objects()
        gc.enable()


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets."""
    if not os.environ.get("FEDLOOM_DATA"):
        pytest.skip("set FEDLOOM_DATA to the folder of real data sets")
    return Path(os.environ["FEDLOOM_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep parsed data, compiled kernels, secrets and ledgers out of the user's own folders."""
    os.environ["FEDLOOM_STATE"] = str(tmp_path_factory.mktemp("state"))
    os.environ["FEDLOOM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", unsynced)


@pytest.fixture(autouse=True)
def own_state(tmp_path_factory, monkeypatch):
    """No test finds another's secrets and ledgers."""
    monkeypatch.setenv("FEDLOOM_STATE", str(tmp_path_factory.getbasetemp() / "states" / uuid.uuid4().hex))


@pytest.fixture(autouse=True)
def same_noise_each_time(request, monkeypatch):
    """Privacy's noise follows from a secret. With a new one in each run, any bound on a noisy figure fails some day."""
    draw = random.Random(request.node.name).randbytes

    def token_bytes(size):
        is_fixed_by_the_test = secrets.token_bytes.__module__ != "secrets"
        return secrets.token_bytes(size) if is_fixed_by_the_test else draw(size)

    for module in ("fedloom.system.state_folder", "fedloom.dpsgd.ledger"):
        monkeypatch.setattr(f"{module}.secrets", SimpleNamespace(token_bytes=token_bytes))


@pytest.fixture
def cli(tmp_path):
    """`cli("run", job)` runs the command in `tmp_path` and gives its output; `cli.start(...)` does not wait."""
    launcher = Launcher(tmp_path)
    yield launcher
    launcher.close()


@pytest.fixture
def warm_children(monkeypatch):
    """What this process would start as a fresh interpreter is forked from the warm server."""
    monkeypatch.setattr("fedloom.system.child.start_interpreter", start_warm)


@pytest.fixture
def warm_transformers(monkeypatch, warm_children):
    """The test's processes are forked from a server that has imported transformers and peft too."""
    monkeypatch.setattr("multiprocessing.forkserver.connect_to_new_process", language_server.connect_to_new_process)


@pytest.fixture
def train(tmp_path, warm_children):
    """`train(job, **sections)` runs a job through `fedloom.run`, each call in a new run folder."""
    runs = itertools.count()
    return lambda job, **changes: fedloom.run(merged({"out": tmp_path / f"run{next(runs)}"} | job, changes))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in getattr(item, "fixturenames", ()):
            item.add_marker("lab")


@pytest.hookimpl(specname="pytest_collection_modifyitems", trylast=True)  # after -m and -k have selected
def pytest_start_long_tests_first(config, items):
    """A test in containers or on lab hosts can take a minute. If it began last, the other processes would sit idle.

    `--dist worksteal` first gives each process an equal stretch of the list, so each stretch begins with some of them.
    """
    count = getattr(config, "workerinput", {}).get("workercount", 1)
    if count == 1:
        return
    stretches = [[] for _ in range(count)]
    in_containers, on_hosts, others = itertools.cycle(stretches[::2]), itertools.cycle(stretches[1::2]), []
    for item in items:
        if item.get_closest_marker("docker"):
            next(in_containers).append(item)
        elif item.get_closest_marker("lab"):
            next(on_hosts).append(item)
        else:
            others.append(item)
    ordered = []
    for index, stretch in enumerate(stretches):
        size = (len(items) - len(ordered)) // (count - index)
        missing = max(0, size - len(stretch))
        ordered += stretch + others[:missing]
        del others[:missing]
    items[:] = ordered + others


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A GPU machine need not have the packages that only other tests import."""
    report = yield
    if report.failed and collector.config.option.markexpr == "gpu":
        missing = re.search(r"ModuleNotFoundError: No module named '(?!fedloom|support)(.+)'", str(report.longrepr))
        if missing:
            report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {missing[1]}")
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
