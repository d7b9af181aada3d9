import hashlib
from collections import Counter
from itertools import islice

from fedloom.model.seeding import derive, sample, series


def test_seeds_are_pinned_and_identities_do_not_run_together():
    digest = hashlib.blake2b(b"i7e6:cohorti3e", digest_size=8).digest()
    assert derive(7, "cohort", 3) == int.from_bytes(digest, "little") >> 1
    assert len({derive("ab", "c"), derive("a", "bc"), derive(1, 23), derive(12, 3), derive("1", 23)}) == 5


def test_samples_are_pinned_uniform_and_cheap():
    assert sample(range(10**12), 3, seed=1) == [134364244112, 763774618976, 847433736936]
    counts = Counter(tuple(sample("abcd", 2, seed)) for seed in range(6000))
    assert len(counts) == 6
    assert all(900 < count < 1100 for count in counts.values())


def test_a_series_has_the_derived_seeds():
    assert list(islice(series(7, "load"), 12)) == [derive(7, "load", number) for number in range(12)]
