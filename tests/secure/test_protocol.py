"""Sites in this process, and the test as a master that asks for what it likes."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from scipy import stats

from fedloom.errors import FedloomError, InputError
from fedloom.secure.client import Input, SecAggClient
from fedloom.secure.figures import Figure, Unmasked, pack
from fedloom.secure.masks import add_masks, add_upload
from fedloom.secure.messages import SignedKey, Slot, Step, Terms
from fedloom.secure.record import Openings
from fedloom.secure.server import InputLost
from fedloom.system import keys
from fedloom.system.files import read_sealed, write_sealed
from support.sums import open_sum

VALUES = 20_000
ATTEMPTS = (f"{number:04}" for number in itertools.count())


class Site:
    """Its input is its number, as a figure and as every value."""

    def __init__(self, folder, number):
        self.key, self.openings, self.number = keys.new_key(), Openings(folder / str(number)), number
        self.fingerprint = keys.fingerprint(self.key.public_key())
        self.restart()

    def restart(self, peers=()):
        self.party = SecAggClient(self.key, Openings(self.openings.folder.parent), "Ask the operator.", peers)

    def work(self, model=b"model", run="run", round=1, settings=b"", data="heart", extra=0):
        def encode(terms):
            words = pack(terms, {"x": Figure("whole", self.number + extra)}, VALUES)
            words[terms.head :] = self.number + extra
            return words

        self.member = self.party.hold(
            Input(run, round, ["c"], data, model, settings, [bytes([extra])], {"delta": encode})
        )

    def ask(self, attempt, **step):
        return self.party.answer(Step(attempt=attempt, **step).pack())


class Attempt:
    def __init__(self, sites, work=True, run="run", round=1, **held):
        for site in sites if work else ():
            site.work(run=run, round=round, **held)
        members, self.sites, self.name = [site.member for site in sites], sites, next(ATTEMPTS)
        slots = {"x": Slot(format="whole")}
        self.terms = Terms(run=run, round=round, purpose="delta", members=members, slots=slots, values=VALUES)

    def keys(self):
        return [site.ask(self.name, terms=self.terms)[0].key for site in self.sites]

    def uploads(self):
        signed = self.keys()
        return [site.ask(self.name, keys=signed)[1] for site in self.sites]

    def ask(self, step, take):
        for site in self.sites:
            take(*site.party.answer(step.pack()))

    def open(self):
        opened = open_sum(self.terms, self.ask)
        assert set(opened.values) == set(opened.wholes("x"))
        return opened.wholes("x")[0]


@pytest.fixture
def sites(tmp_path):
    return [Site(tmp_path, 10**power) for power in range(5)]


def is_uniform(words):
    """It fails by chance once in a billion times, and always for data with any visible pattern."""
    counts = np.bincount(np.ascontiguousarray(words).view(np.uint8), minlength=256)
    halves = np.bincount(np.diff(words) >> 28, minlength=16)
    return min(stats.chisquare(counts).pvalue, stats.chisquare(halves).pvalue) > 1e-9


def test_the_master_gets_the_sum_and_each_upload_is_uniform(sites):
    attempt = Attempt(sites)
    assert attempt.open() == 11111
    first, second = attempt.uploads(), attempt.uploads()
    assert all(map(is_uniform, [*first, first[0] - second[0], sum(first)]))
    assert not is_uniform(np.arange(VALUES, dtype=np.uint32) * 214748)
    heads = np.concatenate([attempt.uploads()[0][: attempt.terms.head] for _ in range(150)])
    assert is_uniform(heads)


@pytest.mark.parametrize("again", [{}, {"run": "another", "round": 7, "settings": b"others"}])
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("others", [slice(3), slice(5), slice(1, 5)])
def test_one_model_is_opened_with_one_set_of_sites(sites, others, restart, again):
    assert Attempt(sites[:4]).open() == 1111
    for site in sites if restart else ():
        site.restart()
    with pytest.raises(InputError, match=r"has opened this sum before.*sha256:.*Ask the operator"):
        Attempt(sites[others], **again).open()
    assert Attempt(sites[:4], **again).open() == 1111
    expected = sum(site.number for site in sites[others])
    assert Attempt(sites[others], model=b"the next").open() == Attempt(sites[others], data="lung").open() == expected


def test_a_replica_cannot_be_asked_in_the_meantime(sites, tmp_path):
    twin = Site(tmp_path, sites[0].number)
    twin.key = sites[0].key
    twin.restart()
    first, second = Attempt(sites[:3]), Attempt([twin, *sites[3:]])
    first.uploads(), second.uploads()
    assert sites[0].ask(first.name)[0].seed
    with pytest.raises(InputError, match="has opened this sum before"):
        twin.ask(second.name)


def test_the_same_sites_may_not_differ_in_one_input_or_two(sites):
    Attempt(sites[:4]).open()
    for changed in (1, 2):
        for at, site in enumerate(sites[:4]):
            site.work(extra=int(at < changed))
        with pytest.raises(InputError, match="with another input from"):
            Attempt(sites[:4], work=False).open()
    for at, site in enumerate(sites[:4]):
        site.work(extra=int(at < 3))
    assert Attempt(sites[:4], work=False).open() == 1114


def test_an_approval_is_for_one_model_and_one_set_and_every_site_must_give_it(sites):
    for model in (b"model", b"other"):
        Attempt(sites, model=model).open()
    assert sites[0].openings.approve() is None
    for site in sites[:3]:
        with pytest.raises(InputError, match="without"):
            Attempt(sites[:3]).open()
        assert site.openings.approve()
    assert Attempt(sites[:3]).open() == 111
    for refused in (Attempt(sites[:4]).open, lambda: Attempt(sites[:3], model=b"other").open()):
        with pytest.raises(InputError, match="without"):
            refused()


def test_a_late_upload_that_is_kept_back_stays_noise(sites):
    first = Attempt(sites[:4])
    kept = first.uploads()
    assert Attempt(sites[:3], work=False).open() == 111
    assert [site.ask(first.name)[0].seed for site in sites[:3]] == [None] * 3
    late = bytes.fromhex(sites[3].ask(first.name)[0].seed)  # it has heard of no other attempt
    for uploads in (kept[3:], kept):
        total = np.zeros_like(kept[0])
        for upload in uploads:
            add_upload(total, first.terms.head, upload)
        add_masks(total, first.terms.head, [(late, -1)])
        assert is_uniform(total)


def test_a_key_masks_one_upload_and_no_seed_comes_before_it(sites):
    attempt = Attempt(sites[:3])
    signed = attempt.keys()
    assert sites[0].ask(attempt.name)[0].seed is None
    assert sites[0].ask(attempt.name, keys=signed)[1] is not None
    assert sites[0].ask(attempt.name, keys=signed)[1] is None


def test_a_key_that_its_site_has_not_signed_for_this_attempt_is_refused(sites):
    old, mine = Attempt(sites[:3]).keys()[1], Attempt(sites[2:]).keys()[2]
    forgeries = [
        lambda signed: [signed[0], old, signed[2]],
        lambda signed: [signed[0], mine, signed[2]],
        lambda signed: [signed[0], signed[1].model_copy(update={"key": mine.key}), signed[2]],
        lambda signed: [signed[0], signed[2], signed[1]],
        lambda signed: signed[:2],
        lambda signed: [],
    ]
    for forge in forgeries:
        attempt = Attempt(sites[:3])
        with pytest.raises(InputError, match="has not signed"):
            sites[0].ask(attempt.name, keys=forge(attempt.keys()))


@pytest.mark.parametrize("difference", [{"model": b"crafted"}, {"settings": b"another rate"}])
def test_sites_that_received_different_things_upload_nothing(sites, difference):
    for site in sites[:3]:
        site.work(**(difference if site is sites[1] else {}))
    signed = (attempt := Attempt(sites[:3], work=False)).keys()
    for site in sites[:3]:
        with pytest.raises(InputError, match="another model, other settings"):
            site.ask(attempt.name, keys=signed)


@pytest.mark.parametrize("places", [[0], [0, 1], [0, 1, 1], [0, 1, 2, 2]])
def test_a_sum_needs_three_sites_each_once(sites, places):
    with pytest.raises(InputError, match="at least 3 sites"):
        Attempt([sites[at] for at in places]).keys()


def test_with_peers_the_master_cannot_invent_sites(sites):
    sites[0].restart(peers=[site.fingerprint for site in sites[1:3]])
    with pytest.raises(InputError, match=f"policy.peers: .*{sites[4].fingerprint}"):
        Attempt([*sites[:3], sites[4]]).open()
    assert Attempt(sites[:3]).open() == 111


def test_other_requests_that_a_site_refuses(sites):
    attempt = Attempt(sites[:3])
    stranger = sites[1].member.model_copy(update={"identity": "00"})
    changes = {
        "another sum": [{"purpose": "validation"}, {"round": 2}, {"run": "other"}],
        "no key": [{"members": [sites[0].member, stranger, sites[2].member]}],
        "asks for 1 values": [{"values": 1}],
    }
    for reason, change in ((reason, change) for reason, found in changes.items() for change in found):
        attempt = Attempt(sites[:3])
        attempt.terms = attempt.terms.model_copy(update=change)
        with pytest.raises(InputError, match=reason):
            attempt.uploads()
    huge = Step(attempt="00", terms=Attempt(sites[:3]).terms).pack().replace(b'"shape":[]', b'"shape":[9999999999]')
    with pytest.raises(InputError, match="makes no sense"):
        sites[0].party.answer(huge)


def test_a_restarted_site_costs_the_attempt_and_a_wrong_seed_is_noticed(sites):
    attempt = Attempt(sites[:3])
    sites[1].restart()
    with pytest.raises(InputLost):
        attempt.open()

    def lie(step, take):
        attempt.ask(step, lambda said, upload: take(said.model_copy(update={"seed": said.seed and "0" * 64}), upload))

    attempt = Attempt(sites[:3])
    with pytest.raises(FedloomError, match="do not cancel"):
        open_sum(attempt.terms, lie)


def test_a_damaged_record_opens_nothing(sites):
    Attempt(sites[:4]).open()
    [path] = sites[0].openings.folder.glob("*.json")
    path.write_text(path.read_text().replace("sha256:", "sha256:0", 1))
    with pytest.raises(InputError, match="is damaged"):
        Attempt(sites[:3]).open()


def test_a_record_under_another_sums_name_opens_nothing(sites):
    for model in (b"model", b"other"):
        Attempt(sites[:4], model=model).open()
    first, second = sites[0].openings.folder.glob("*.json")
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    with pytest.raises(InputError, match=f"({first.name}|{second.name}), the record of a secure sum, is damaged"):
        Attempt(sites[:4]).open()


@pytest.mark.parametrize("left", [0, 7])
def test_a_cut_request_for_approval_allows_nothing(sites, left):
    Attempt(sites[:4]).open()
    with pytest.raises(InputError, match="without"):
        Attempt(sites[:3]).open()
    [path] = sites[0].openings.folder.parent.glob("asked-*")
    path.write_text(path.read_text()[:left])
    with pytest.raises(InputError, match=f"{path} is damaged"):
        sites[0].openings.approve()


def with_terms(sites, **changes):
    attempt = Attempt(sites)
    attempt.terms = attempt.terms.model_copy(update=changes)
    return attempt


@pytest.mark.parametrize("what", ["bins", "figures"])
def test_the_same_inputs_are_opened_under_one_set_of_terms_unless_each_site_allows_another(sites, what):
    slots = Attempt(sites[:3]).terms.slots | {"y": Slot(format="whole")}
    changes = {"bins": {"settled": {"age": [50.0]}}, "figures": {"slots": slots}}[what]
    assert Attempt(sites[:3]).open() == 111
    for site in sites[:3]:
        site.restart()
        with pytest.raises(InputError, match="with other figures, scales or bins"):
            with_terms(sites[:3], **changes).open()
        site.openings.approve()
    assert with_terms(sites[:3], **changes).open() == 111
    with pytest.raises(InputError, match="with other figures, scales or bins"):
        with_terms(sites[:3], settled={"age": [51.0]}).open()


def test_a_record_without_terms_still_binds_the_sites_and_takes_the_next_terms(sites):
    Attempt(sites[:4]).open()
    for site in sites[:4]:
        [path] = site.openings.folder.glob("*.json")
        write_sealed(path, {key: read_sealed(path)[key] for key in ("purpose", "subject", "openings")})
    with pytest.raises(InputError, match="without"):
        Attempt(sites[:3]).open()
    assert with_terms(sites[:4], settled={"age": [50.0]}).open() == 1111
    with pytest.raises(InputError, match="with other figures, scales or bins"):
        Attempt(sites[:4]).open()


@pytest.mark.parametrize("copied", [0, 1])
@pytest.mark.parametrize("top_bit", [0, 0x80])
def test_a_site_that_signs_a_copy_of_anothers_key_is_refused(sites, copied, top_bit):
    """X25519 ignores a key's top bit, so a copy need not read the same."""
    attempt = Attempt(sites[:3])
    signed = attempt.keys()
    copy = bytearray.fromhex(signed[copied].key)
    copy[-1] ^= top_bit
    signature = sites[2].key.sign(sites[2].party._attempt.context + copy, ec.ECDSA(hashes.SHA256()))
    signed[2] = SignedKey(key=copy.hex(), signature=signature.hex())
    with pytest.raises(InputError, match="have signed the same key"):
        sites[0].ask(attempt.name, keys=signed)
    assert sites[0].ask(attempt.name)[0].seed is None


def summed(sites, format, columns, times=1):
    members = [sites[0].member] * len(columns)
    slots = {"x": Slot(format=format, shape=(len(columns[0]),))}
    terms = Terms(run="", round=0, purpose="", members=members, slots=slots)
    total = np.zeros(terms.head, np.uint32)
    for values in columns:
        add_upload(total, terms.head, pack(terms, {"x": Figure(format, values, times)}))
    return Unmasked(terms, total)


def test_figures_are_exact_or_marked_and_never_clipped(sites):
    sites[0].work()
    columns = [[1e308, 5e-324, -0.1, math.inf, 1.0], [-1e308, 5e-324, 1e-20, 0.0, math.nan], [3.0, 0.0, -7.0, 0.0, 0.0]]
    exact = [sum(Fraction(row[at]) for row in columns) * 10**9 for at in range(3)]
    assert summed(sites, "exact", columns, 10**9).exact("x") == [*exact, None, None]
    ends = [float(np.finfo(np.float32).max), float(np.finfo(np.float32).smallest_subnormal), -1.0]
    found = summed(sites, "real", [[*ends, 1e80]] * 1000, 10**12).floats("x", over=10**15)
    assert found[:3].tolist() == ends and math.isnan(found[3])
    assert summed(sites, "whole", [[2**63, -(2**63), 0]] * 1000).wholes("x") == [1000 << 63, -1000 << 63, 0]
