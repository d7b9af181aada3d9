"""Run one schedule, and check all that must hold after any."""

import logging
import os
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fedloom.aggregation import staging
from fedloom.aggregation.reducer import RunAccess
from fedloom.aggregation.work import Request
from fedloom.master.dispatcher import Batch
from fedloom.secure.messages import DELTA, SCALE, Step
from fedloom.system import fault_points
from fedloom.system.keys import public_der
from simulation.parties import RUN, Connection, key_of
from simulation.scenario import Scenario
from simulation.world import World


class Failure(AssertionError):
    def __init__(self, seed, cause, trace, option):
        super().__init__(f"seed {seed}: {cause!r}. `python benchmarks/simulation.py {option} {seed}` repeats it.")
        self.trace = trace


def simulate(seed, death=None):
    """Gives the world after its run, or raises `Failure`."""
    return run_checked(Scenario(seed, death), World, seed)


def run_checked(scenario, kind_of_world, seed, option="--seed"):
    with tempfile.TemporaryDirectory() as name, _quiet(), pytest.MonkeyPatch.context() as patch:
        folder = Path(name)
        world = kind_of_world(scenario, seed, folder)
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(staging, "_SMALL_BYTES", scenario.staging_bytes)
        try:
            patch.setattr(fault_points, "listeners", [world.at_fault_point])
            world.run()
            patch.setattr(fault_points, "listeners", [])
            _check_for_leaks(world, folder)
            _check_openings(scenario, world)
            _check_validations(scenario, world)
            for index, round in enumerate(world.rounds):
                _check_who_counts(scenario, world, round)
                if round.delta is not None:
                    undisturbed = _undisturbed(scenario, world, round, folder / f"undisturbed {index}")
                    assert round.delta.numpy().tobytes() == undisturbed.tobytes(), "the sum has other bits"
                    assert np.allclose(
                        undisturbed, _in_float64(scenario, round), 0, 1e-6 if scenario.secure else 1e-5
                    ), "the sum is wrong"
        except Exception as error:
            raise Failure(seed, error, world.trace, option) from error
    return world


@contextmanager
def _quiet():
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _counted(round):
    return round.counted


def _identity(site):
    return public_der(key_of(site.digest).public_key()).hex()


def _check_for_leaks(world, folder):
    assert world.staging._memory_in_use == 0, "staged memory leaks"
    assert world.staging._disk_in_use == 0 and world.staging._file is None, "scratch space leaks"
    assert not list((folder / "scratch").iterdir()), "a state file leaks"


def _check_openings(scenario, world):
    if not scenario.secure:
        return
    assert all(len(sets) == 1 for sets in world.opened.values()), "a sum is opened with two sets of sites"
    deltas = {}
    for round in world.rounds:
        if round.total.shortfall:
            assert round.number not in deltas, "a round that had a sum falls short"
            continue
        sites = {_identity(site) for site in scenario.sites if site.ids[0] in _counted(round)}
        assert world.opened[round.number, DELTA] == {frozenset(sites)}, "other sites count than were unmasked"
        assert deltas.setdefault(round.number, round.delta).equal(round.delta), "a round has two secure sums"


def _check_validations(scenario, world):
    for round, request, total in world.validations:
        counted = [work for work in request.work if work not in total.missing]
        if total.left_out:  # too few sites have answered for a secure sum
            counted = []
        assert scenario.leaves_out or len(counted) == len(request.work), "a validation lacks work with no time limit"
        examples = sum(scenario.examples[client] for work in counted for client in work.clients)
        assert total.totals.count == examples, "a validation's figures are not those of the work that counts"
        if scenario.secure and counted:
            sites = frozenset(_identity(work.site) for work in counted)
            # After a round that has left the model as it was, the last validation stands.
            opened = world.opened.get((round, "validation")) or world.opened.get((round - 1, "validation"))
            assert opened == {sites}, "other sites are validated than were unmasked"


def _check_who_counts(scenario, world, round):
    total = round.total
    counted = _counted(round)
    cohort = set(scenario.cohorts[round.number])
    assert len(counted) == len(set(counted)), "a client counts twice"
    examples = sum(scenario.examples[client] for client in counted)
    assert total.examples == total.totals.count == examples, "the metrics are not those of the clients that count"
    assert len(total.clients) == len(counted), "the master has another number of clients than count"
    stored = counted
    if scenario.secure and not total.shortfall:
        stored = [client for result in total.results for client in result.work.clients]
    assert round.clients_with_state == set(stored if scenario.stateful else ()), "the wrong clients get a new state"

    late = {client for work in total.missing for client in work.clients} | total.left_out.keys()
    raised = {client for result in total.results for client in result.raised}
    if scenario.secure:
        assert not raised, "the master of a secure sum knows who has raised"
        raised = scenario.broken
    assert scenario.leaves_out or not late, "work is left out with no time limit"
    assert raised <= world.raised, "a client is skipped that has never raised"
    assert set(counted) == cohort - late - raised - scenario.empty, "a client is neither counted nor accounted for"
    assert (round.delta is None) == (not counted)


class _Undisturbed:
    """Stands in for `Sites`: each site has one worker, which does one piece after the other."""

    gone = ()

    def __init__(self, connections, in_scale_only):
        self._connections = connections
        self._in_scale_only = in_scale_only

    def collect(self, request, count, early=None):
        late = []
        for work in request.work:
            terms = Step.model_validate_json(work.step).terms if work.step else None
            if terms and terms.purpose == DELTA and work.site in self._in_scale_only:
                late.append(work)
                continue
            [result] = self._connections[work.site].exchange(Batch([work]))
            assert count(result)
            result.release()
        return late


def _undisturbed(scenario, world, round, folder):
    """The sum of the round's groups with no fault and no dispatcher, where those that did not count have no examples.

    A site that is left out between the two secure sums has had its part in the scale, so it has that here too.
    """
    counted = set(_counted(round))
    in_scale_only = []
    for identities in world.opened.get((round.number, SCALE), ()):
        in_scale = [site for site in scenario.sites if _identity(site) in identities]
        in_scale_only = [site for site in in_scale if site.ids[0] not in counted]
    if in_scale_only:
        world.seen["site left out between the two sums"] += 1
    present = counted.union(*(site.ids for site in in_scale_only)) - scenario.empty

    folder.mkdir()
    plan = scenario.plan(stateful=False)
    plan.reducer.open(RunAccess(RUN, folder, folder, 0, {}))
    connections = {site: Connection(scenario, site, site.digest, plan, plan, folder) for site in scenario.sites}
    for connection in connections.values():
        connection.executor.empty = scenario.examples.keys() - present
    # A site that is asked takes part in a secure sum even with no examples, and so moves its scale.
    asked = [work for work in round.request.work if present.intersection(work.clients) or not scenario.secure]
    request = Request([replace(work, stateful=False) for work in asked])
    total = plan.reducer.collect(round.number, [request], _Undisturbed(connections, in_scale_only))
    return plan.reducer.updates(total, SimpleNamespace(state={}, round=round.number))["parameters"].numpy()


def _in_float64(scenario, round):
    repeats = Counter(scenario.cohorts[round.number])
    clients = [client for client in _counted(round) for _ in range(repeats[client])]
    deltas = np.array([scenario.delta(client, round.number, round.model).tolist() for client in clients])
    if scenario.reducer == "median":
        return np.median(deltas, axis=0)
    return np.average(deltas, axis=0, weights=[scenario.examples[client] for client in clients])
