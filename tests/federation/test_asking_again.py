"""A master asks a real site for one thing in two ways, and compares what it hears."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch

from fedloom.aggregation import noise_in_shares
from fedloom.federation.disclosure import describe
from fedloom.model.tensors import Recycler
from fedloom.protos import control_pb2 as pb
from fedloom.secure import census
from fedloom.secure.messages import DELTA, MASKED, SCALE, Answer, Slot, Terms
from fedloom.secure.totals import WEIGHT
from fedloom.transport.channel import Disconnected
from support.federation import TABLE, configure, offered
from support.jobs import merged
from support.site_master import Heard, Master
from support.sums import open_sum

PLAIN = merged(TABLE, {"task": {"standardize": False}, "client": {"optimizer": {"lr": 1e-6}}})
SECURE = merged(PLAIN, {"server": {"aggregate": "secure"}})
KEEPS_STATE = {"client": {"state": "keep", "optimizer": {"momentum": 0.9}}}
NOISE = {"clip": 1, "noise": 1, "delta": 1e-5}
PRIVATE = merged(PLAIN, {"privacy": NOISE | {"unit": "example"}})
ORDERS = noise_in_shares.Clipping(bound=1, cohort=3).model_dump_json().encode()


def all_at(value):
    return lambda weights: weights["parameters"].fill_(value)


DIVERGING = all_at(3e38)
HARMLESS = all_at(0.0)


def answer(master, *arguments, **keywords):
    return Answer.model_validate_json(master.ask(*arguments, **keywords)[0].answer)


@contextmanager
def masters_of(sites, **changes):
    masters = [Master(offered(site, SECURE, sites, **changes)) for site in sites]
    with ExitStack() as stack:
        for master in masters:
            master._welcome = masters[0]._welcome
            stack.enter_context(master).admit()
        yield masters


def opened(masters, answers, purpose, round=1, **form):
    def ask(step, take):
        for master in masters:
            result, upload, _ = master.step(step)
            take(Answer.model_validate_json(result.answer), upload[MASKED].numpy().view(np.uint32) if upload else None)

    members = [one.member for one in answers]
    return open_sum(Terms(run="run", round=round, purpose=purpose, members=members, **form), ask)


@pytest.fixture
def three(consortium):
    return [consortium.site(name, rows) for name, rows in zip("abc", (25, 30, 40), strict=True)]


# A site that has diverged always holds the same zeros. So equal inputs must not show in equal tags.


def in_two_rounds(site, craft):
    with Master(offered(site, SECURE)) as master:
        master.admit()
        return [answer(master, round=round, craft=craft) for round in (1, 2)]


def with_two_weightings(site, craft):
    answers = []
    for weighting in ("examples", "uniform"):
        with Master(offered(site, SECURE, server={"weighting": weighting})) as master:
            answers.append(answer(master.admit(), craft=craft))
    return answers


def from_two_states(site, craft):
    with Master(offered(site, SECURE, **KEEPS_STATE)) as master:
        first = answer(master.admit(), round=2, craft=HARMLESS)
        master._receipt = {}
        master.ask(craft=craft)
        return first, answer(master, round=2, craft=HARMLESS)


def for_the_global_and_the_tuned_model(site, craft):
    job = offered(site, SECURE, task={"validation": 0.4}, eval={"finetune": {"steps": 2}})
    with Master(job) as master:
        master.admit()
        return [answer(master, kind, craft=craft) for kind in (pb.Work.VALIDATION, pb.Work.PERSONAL)]


@pytest.mark.parametrize(
    "ask_twice", [in_two_rounds, with_two_weightings, from_two_states, for_the_global_and_the_tuned_model]
)
def test_two_tags_do_not_tell_whether_a_site_has_diverged(consortium, ask_twice):
    site = consortium.site("va")
    pairs = [ask_twice(site, craft) for craft in (DIVERGING, HARMLESS)]
    assert len({first.member.tag == second.member.tag for first, second in pairs}) == 1


def test_a_sum_is_not_opened_again_with_another_state_at_one_site(three):
    with masters_of(three, **KEEPS_STATE) as masters:
        answers = [answer(master, craft=HARMLESS) for master in masters]
        opened(masters, answers, SCALE, slots=census.SLOTS)
        answers[0] = answer(masters[0], craft=HARMLESS)  # from the state that it has just stored
        with pytest.raises(Heard, match="with another input from a alone"):
            opened(masters, answers, SCALE, slots=census.SLOTS)


@pytest.mark.parametrize("job", [SECURE, PRIVATE], ids=["secure", "private"])
@pytest.mark.parametrize("part", ["parameters", "buffers"])
def test_no_part_of_a_model_may_stay_from_the_last_request(consortium, job, part):
    """Sites that were left with different parts would sign one hash, and a replay would meet other weights."""
    with Master(offered(consortium.site("va"), job, task={"standardize": True, "validation": 0.4})) as master:
        master.admit().ask()
        with pytest.raises(Disconnected):
            master.ask(pb.Work.VALIDATION, craft=lambda weights: weights.pop(part))


def test_the_account_names_a_job_whose_noise_is_for_whole_clients(three):
    with masters_of(three, privacy=NOISE | {"epsilon": 99}) as masters:
        answers = [answer(master, craft=HARMLESS, orders=ORDERS) for master in masters]
        opened(masters, answers, DELTA, slots=dict(noise_in_shares.SLOTS), values=7, settled={SCALE: [20]})
    private = offered(three[0], PRIVATE)
    with Master(private) as master:
        master.admit().ask()
    shown = describe(private, three[0].settings()).replace("'", "")
    assert f"jobs without DP-SGD have told of it: {masters[0].egress.job.id}\n" in shown


# What masks do not hide


def test_sums_with_and_without_a_client_show_its_size_and_its_update(three):
    """All members are in both sums, whose models differ in the last bit."""
    totals = []
    with masters_of(three, task={"partition": {"name": "iid", "clients": 2}}) as masters:
        executor = masters[0]._worker._executor
        values = executor.plan.reducer.values(1, executor.model.weights())
        for clients, craft in ((None, HARMLESS), (masters[0].ids[1:], all_at(1e-45))):
            answers = [answer(masters[0], clients=clients, craft=craft)]
            answers += [answer(master, craft=craft) for master in masters[1:]]
            settled = values.settled_by(opened(masters, answers, SCALE, slots=dict(values.scale_slots)))
            slots = values.slots | {WEIGHT: Slot(format="whole")}
            total = opened(masters, answers, DELTA, slots=slots, values=values.words(settled), settled=settled)
            [weight] = total.wholes(WEIGHT)
            totals.append((weight, weight * values.decode(total, weight, Recycler())["parameters"]))
        inputs, targets = executor.workload.data(masters[0].ids[0]).tensors
    (both, with_it), (fewer, without_it) = totals
    assert both - fewer == len(targets) == 13
    torch.testing.assert_close((with_it - without_it)[2:4], 1e-6 * (0.5 - targets) @ inputs, rtol=1e-3, atol=1e-8)


def test_the_names_of_a_sites_figures_show_that_all_its_clients_have_raised(consortium, monkeypatch):
    job = offered(consortium.site("va"), SECURE, task={"validation": 0.4}, round={"on_error": "skip"})
    with Master(job) as master:
        usual = answer(master.admit(), pb.Work.VALIDATION).slots
        monkeypatch.setattr(master._worker._executor.workload.task, "forward", None)
        after_an_error = answer(master, pb.Work.VALIDATION).slots
    assert usual.keys() - after_an_error.keys() == {"stats/__confusion__"}


def test_a_budget_for_whole_clients_holds_over_all_jobs(three):
    for site in three:
        configure(site, max_epsilon=8, unit="client")
    assert "budget is for whole clients" in offered(three[0], PRIVATE).status(three[0].settings()).reason
    for seed in range(3):  # by the accountant, two sums cost 7.1 and three 9.0
        with masters_of(three, privacy=NOISE | {"epsilon": 99}, seed=seed) as masters:
            if seed == 2:
                assert masters[0].ask(craft=HARMLESS, orders=ORDERS)[0].budget_spent
                break
            answers = [answer(master, craft=HARMLESS, orders=ORDERS) for master in masters]
            opened(masters, answers, DELTA, slots=dict(noise_in_shares.SLOTS), values=7, settled={SCALE: [20]})
    shown = describe(masters[0].egress.job, three[0].settings())
    assert "heart: ε = 7.0" in shown and "of 8 for each client" in shown and "leaves out" not in shown
