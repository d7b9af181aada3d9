"""Sums under `round.min_sites`, with sites in this process, and the test as a master that may lie."""

import itertools
import secrets

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedloom.errors import FedloomError, InputError
from fedloom.secure import shamir
from fedloom.secure.client import Input, SecAggClient
from fedloom.secure.figures import Figure, pack
from fedloom.secure.masks import add_masks
from fedloom.secure.messages import Slot, Step, Terms
from fedloom.secure.pairs import Pairs
from fedloom.secure.record import Openings
from fedloom.secure.threshold import ThresholdServer
from fedloom.system import keys
from support.sums import open_sum

VALUES = 100


class Site:
    """Its input is its number, as a figure and as every value."""

    def __init__(self, folder, number):
        self.key, self.folder, self.number = keys.new_key(), folder / str(number), number
        self.restart()

    def restart(self):
        self.client = SecAggClient(self.key, Openings(self.folder), "Ask the operator.")

    def work(self, purpose="delta", round=1, min_sites=3, **more):
        def encode(terms):
            words = pack(terms, {"x": Figure("whole", self.number)}, VALUES)
            words[terms.head :] = self.number
            return words

        held = {"cohort": [purpose], "data": "data", "model": b"model", "settings": b"", "content": [b"input"]}
        return self.client.hold(Input("run", round, **held | more, encoders={purpose: encode}, min_sites=min_sites))

    def ask(self, step):
        return self.client.answer(step.pack())


class Attempt:
    def __init__(self, sites, min_sites=3, purpose="delta", round=1, members=None, **changes):
        members = members or [site.work(purpose, round, min_sites) for site in sites]
        terms = {"run": "run", "round": round, "purpose": purpose, "members": members, "min_sites": min_sites}
        self.terms = Terms(**terms | changes, slots={"x": Slot(format="whole")}, values=VALUES)
        self.sites, self.server = sites, ThresholdServer(self.terms)

    def step(self, lost=(), change=lambda step: step):
        for place, step in self.server.next_steps().items():
            self.name = step.attempt
            if place not in lost:
                self.server.receive(place, *self.sites[place].ask(change(step)))
        return self

    def uploaded(self):
        return self.step().step().step()

    def confirm(self, place, survivors):
        return self.sites[place].ask(Step(attempt=self.name, survivors=survivors))[0].confirmation

    def shares(self, place, confirmations):
        return self.sites[place].ask(Step(attempt=self.name, confirmations=confirmations))[0].shares

    def finish(self, lost=()):
        unmasking = self.server.unmasking()
        for place in unmasking.confirmations.keys() - set(lost):
            unmasking.receive(place, self.sites[place].ask(unmasking.step())[0])
        assert not unmasking.lacking(self.terms)
        opened = unmasking.unmask(self.terms, self.server.total)
        assert set(opened.values) == set(opened.wholes("x"))
        return opened.wholes("x")[0]

    def open(self):
        return self.uploaded().step().finish()


@pytest.fixture
def sites(tmp_path):
    return [Site(tmp_path, 10**power) for power in range(5)]


def test_any_three_shares_give_the_secret_and_two_do_not():
    assert all(pow(base, shamir.PRIME - 1, shamir.PRIME) == 1 for base in (2, 3, 5, 7))
    for secret in (bytes(32), b"\xff" * 32, secrets.token_bytes(32)):
        shares = shamir.split(secret, 3, 5)
        for count in (2, 3, 4):
            for places in itertools.combinations(range(5), count):
                assert (shamir.combine({place: [shares[place]] for place in places}) == [secret]) == (count >= 3)
    by_hand = {x - 1: [(42 + 5 * x + 7 * x**2).to_bytes(33)] for x in (2, 4, 5)}
    assert shamir.combine(by_hand) == [(42).to_bytes(32)]


@pytest.mark.parametrize("lost", [[], [0], [2], [1, 4]])
def test_sites_that_are_lost_count_just_if_they_have_uploaded(sites, lost):
    without = 11111 - sum(sites[place].number for place in lost)
    assert Attempt(sites, purpose="a").step().step().step(lost).step().finish() == without
    assert Attempt(sites, purpose="b").uploaded().step(lost).finish() == 11111
    assert Attempt(sites, purpose="c").uploaded().step().finish(lost) == 11111
    assert Attempt(sites).step(lost).server.goes_on == Attempt(sites).step().step(lost).server.goes_on == (not lost)


def test_with_too_few_sites_left_an_attempt_ends_and_binds_nobody(sites):
    assert not Attempt(sites).step().step().step(lost=[0, 1, 2]).server.goes_on
    assert not Attempt(sites).uploaded().step(lost=[0, 1, 2]).server.goes_on
    assert Attempt(sites[1:]).open() == 11110


def test_sites_that_have_restarted_still_finish_the_sum(sites):
    attempt = Attempt(sites).step().step().step(lost=[4]).step()
    for site in sites:
        site.restart()
    assert attempt.finish(lost=[0]) == 1111
    [pledge] = (sites[0].folder / "pledged").glob("*.json")
    pledge.write_text(pledge.read_text()[:-5])
    assert attempt.shares(0, attempt.server.unmasking().confirmations) is None


def test_a_site_signs_one_list_and_gives_one_kind_of_share_for_each_peer(sites):
    attempt = Attempt(sites).uploaded()
    everyone = [0, 1, 2, 3, 4]
    confirmations = {place: attempt.confirm(place, everyone) for place in everyone}
    first = attempt.shares(0, confirmations)
    assert [attempt.confirm(place, everyone[:4]) for place in everyone] == [None] * 5
    assert attempt.shares(0, confirmations) == first and len(first) == 5
    assert sites[0].ask(Step(attempt=attempt.name))[0].seed is None


@pytest.mark.parametrize("told_all", [(0, 1, 2), (0, 1), (0, 4), (4,)])
def test_a_master_that_tells_two_lists_gets_the_shares_of_one_alone(sites, told_all):
    """It wants the seed of site 4 from some sites, and its key from the others."""
    attempt = Attempt(sites).uploaded()
    lists = {place: [0, 1, 2, 3, 4] if place in (*told_all, 4) else [0, 1, 2, 3] for place in range(5)}
    confirmations = {place: attempt.confirm(place, survivors) for place, survivors in lists.items()}
    given = set()
    for place, survivors in lists.items():
        if list(lists.values()).count(survivors) >= 3:
            assert attempt.shares(place, confirmations)
            given.add("seed" if 4 in survivors else "key")
        else:
            with pytest.raises(InputError, match="have signed the survivors that this site was told"):
                attempt.shares(place, confirmations)
    assert len(given) == 1


def test_signatures_count_once_for_each_survivor_and_only_in_their_own_attempt(sites):
    earlier = Attempt(sites).uploaded().step().server.unmasking().confirmations
    attempt = Attempt(sites).uploaded()
    own, second = (attempt.confirm(place, [0, 1, 2, 3, 4]) for place in (0, 1))
    for forged in ({0: own, 1: own, 2: own}, {0: own, 1: second, -4: second, 6: second}, earlier | {0: own}):
        with pytest.raises(InputError, match="it takes 3"):
            attempt.shares(0, forged)


@pytest.mark.parametrize("survivors", [[0, 1], [0, 1, 1], [0, 1, 7], [0, 1, -1], [1, 2, 3], []])
def test_a_list_of_too_few_survivors_or_without_the_site_is_refused(sites, survivors):
    with pytest.raises(InputError, match="the survivors must be at least 3"):
        Attempt(sites).uploaded().confirm(0, survivors)


def test_an_upload_that_is_called_late_stays_masked_though_its_key_is_given_up(sites):
    attempt = Attempt(sites).step().step()
    kept = {place: sites[place].ask(step)[1] for place, step in attempt.server.next_steps().items()}
    for place in range(4):
        attempt.server.receive(place, None, kept[place])
    assert attempt.step().finish() == 1111
    unmasking = attempt.server.unmasking()
    for place in range(4):
        unmasking.receive(place, sites[place].ask(unmasking.step())[0])
    found = shamir.combine({place: list(map(bytes.fromhex, own)) for place, own in unmasking.shares.items()})
    pairs = Pairs(attempt.name, attempt.terms, unmasking.keys)
    shared = [pairs.mask(X25519PrivateKey.from_private_bytes(found[4]), 4, other) for other in range(4)]
    add_masks(kept[4], attempt.terms.head, [(seed, -sign) for seed, sign in shared])
    assert len(set(kept[4][attempt.terms.head :])) > VALUES // 2
    add_masks(kept[4], attempt.terms.head, [(sites[4].client._attempt.seed, -1)])  # all that the master lacks
    assert set(kept[4][attempt.terms.head :]) == {10_000}
    with pytest.raises(InputError, match="it takes 3"):
        attempt.shares(4, unmasking.confirmations | {4: attempt.confirm(4, [0, 1, 2, 3, 4])})


def test_a_master_gets_no_second_sum_with_other_survivors(sites):
    assert Attempt(sites).open() == 11111
    for site in sites:
        site.restart()
    with pytest.raises(InputError, match=r"has opened this sum before.*without"):
        Attempt(sites).step().step().step(lost=[4]).step()
    with pytest.raises(InputError, match=r"has opened this sum before.*without"):
        Attempt(sites[2:]).open()
    assert Attempt(sites).open() == 11111


def test_of_two_sums_that_are_ready_at_once_only_one_is_opened(sites):
    first = Attempt(sites).uploaded().step()
    for site in sites:  # a copy of each pledge, as if a replica had made it under another run's name
        [pledge] = (site.folder / "pledged").glob("*.json")
        pledge.rename(pledge.with_name("other" + pledge.name))
    second = Attempt(sites).step().step().step(lost=[4]).step()
    assert first.finish(lost=[0, 1]) == 11111
    confirmations = second.server.unmasking().confirmations
    assert second.shares(0, confirmations) and second.shares(1, confirmations)
    for place in (2, 3):
        with pytest.raises(InputError, match="has opened this sum before"):
            second.shares(place, confirmations)


def test_the_threshold_is_the_jobs_and_over_half_of_the_members(sites, tmp_path):
    for own, asked in ((4, 3), (None, 3), (3, None)):
        with pytest.raises(InputError, match=r"do not have the job's round\.min_sites"):
            Attempt(sites, asked, members=[site.work(min_sites=own) for site in sites]).step()
    with pytest.raises(InputError, match="over half of the sum's 6 sites"):
        Attempt([*sites, Site(tmp_path, 7)]).step()
    with pytest.raises(InputError, match="at least 4 sites"):
        Attempt(sites[:3], min_sites=4).step()
    with pytest.raises(InputError, match="at least 3 sites"):
        Attempt(sites[:3], min_sites=2).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda sealed: sealed[:-1],
        lambda sealed: sealed[::-1],
        lambda sealed: [*sealed[:-1], sealed[0]],
        lambda sealed: [*sealed[:-1], ""],
    ],
)
def test_no_upload_is_made_without_every_members_own_shares(sites, change):
    with pytest.raises(InputError, match="withheld or changed the shares"):
        Attempt(sites).step().step().step(change=lambda step: step.model_copy(update={"sealed": change(step.sealed)}))


def test_the_master_cannot_put_in_a_sealing_key_of_its_own_nor_skip_the_shares(sites):
    def replace_a_key(step):
        peers = [step.peers[0], step.peers[1].model_copy(update={"sealing": step.peers[2].key}), *step.peers[2:]]
        return step.model_copy(update={"peers": peers})

    with pytest.raises(InputError, match="has not signed"):
        Attempt(sites).step().step(change=replace_a_key)
    skipped = Attempt(sites).step().step(change=lambda step: Step(attempt=step.attempt, keys=step.peers))
    assert not skipped.server.answered and not skipped.server.total.any()


def test_a_wrong_share_is_noticed(sites):
    attempt = Attempt(sites).uploaded().step()
    unmasking = attempt.server.unmasking()
    unmasking.shares = {place: attempt.shares(place, unmasking.confirmations) for place in range(3)}
    unmasking.shares[1][4] = "00" * shamir.SHARE_BYTES
    with pytest.raises(FedloomError, match="do not cancel"):
        unmasking.unmask(attempt.terms, attempt.server.total)


def test_each_round_may_open_a_scale_of_its_own_on_one_model_but_no_second_delta(sites):
    assert Attempt(sites[:4], purpose="scale").open() == 1111
    with pytest.raises(InputError, match="has opened this sum before"):
        Attempt(sites[1:], purpose="scale").open()
    assert Attempt(sites[1:], purpose="scale", round=2).open() == Attempt(sites[1:], round=2).open() == 11110
    with pytest.raises(InputError, match="has opened this sum before"):
        Attempt(sites[:4], round=3).open()


@pytest.mark.parametrize(("other", "refusal"), [({"round": 1}, "another sum"), ({"model": b"other"}, "another model")])
def test_where_no_update_can_be_late_buffered_sites_insist_on_one_round_and_model(sites, other, refusal):
    usual = {"round": 2, "min_sites": None, "is_buffered": True}
    members = [sites[0].work(**usual | other), *(site.work(**usual) for site in sites[1:])]
    terms = Terms(run="run", round=2, purpose="delta", members=members, slots={}, values=VALUES)
    with pytest.raises(InputError, match=refusal):
        open_sum(terms, lambda step, take: [take(*site.ask(step)) for site in sites])


def test_a_buffered_update_outlasts_an_evaluation_and_joins_one_later_round(sites):
    def hold():
        return [
            site.work(round=2 + place % 2, model=bytes([place]), is_buffered=True) for place, site in enumerate(sites)
        ]

    with pytest.raises(InputError, match="another sum"):
        Attempt(sites, round=2, members=hold()).step()
    members = hold()
    assert Attempt(sites, purpose="validation", round=3).open() == 11111
    assert Attempt(sites, round=4, members=members).open() == 11111
    with pytest.raises(InputError, match="has opened this sum before"):
        Attempt(sites, round=5, members=members).open()
