import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from torch.utils.data import TensorDataset

import fedloom
from fedloom.datasets.partition import Partition
from fedloom.errors import InputError

LABELS = np.arange(6000) % 10


def label_counts(**keys):
    rows = Partition(seed=0, **keys).indices(len(LABELS), LABELS)
    return np.array([np.bincount(LABELS[part], minlength=10) for part in rows.values()])


@given(
    labels=st.lists(st.integers(0, 6), min_size=2, max_size=200),
    alpha=st.sampled_from([1e-9, 0.001, 0.5, 1e6]),
    data=st.data(),
)
@pytest.mark.parametrize("name", ["iid", "dirichlet", "shards", "quantity", "column"])
def test_every_example_is_used_once_and_no_client_is_empty(name, labels, alpha, data):
    clients = data.draw(st.integers(1, len(labels) // (2 if name == "shards" else 1)))
    keys = {"alpha": alpha} if name in ("dirichlet", "quantity") else {}
    keys |= {} if name == "column" else {"clients": clients}
    parts = Partition(name=name, seed=1, **keys).indices(len(labels), labels)
    assert sorted(np.concatenate(list(parts.values()))) == list(range(len(labels)))
    assert min(map(len, parts.values())) > 0
    assert len(parts) == (len(set(labels)) if name == "column" else clients)


@pytest.mark.parametrize("name", ["iid", "dirichlet", "shards", "quantity"])
def test_the_seed_decides_and_defaults_to_torchs(name):
    def first(seed, torch_seed):
        torch.manual_seed(torch_seed)
        return Partition(name=name, seed=seed).indices(len(LABELS), LABELS)["0"].tolist()

    assert first(1, 5) == first(1, 6) != first(2, 5)
    assert first(None, 5) == first(None, 5) != first(None, 6)


class Splitting(fedloom.Task):
    """Cuts its data anew in each method, and notes the first client's rows."""

    def __init__(self, partition: Partition, own_seed: int | None = None):
        self.partition, self.own_seed = partition, own_seed

    def parts(self, method):
        if self.own_seed is not None:
            torch.manual_seed(self.own_seed)
        rows = torch.arange(12.0)[:, None]
        parts = self.partition.split(TensorDataset(rows, torch.zeros(12).long()))
        SEEN.add((method, tuple(parts["0"].tensors[0].flatten().tolist())))
        return parts

    def model(self):
        return torch.nn.Linear(1, 2)

    def clients(self):
        return self.parts("clients")

    def validation_data(self, client):
        return self.parts("validation_data")[client]

    def test_data(self):
        return self.parts("test_data")["0"]


SEEN = set()


@pytest.mark.parametrize("instance", [False, True])
@pytest.mark.parametrize(("own_seed", "seed"), [(None, 7), (3, 3)])
def test_every_method_of_a_task_gets_the_same_split(tmp_path, instance, own_seed, seed):
    keys = {"partition": {"clients": 2}, "own_seed": own_seed}
    task = Splitting(Partition(clients=2), own_seed) if instance else {"name": Splitting, **keys}
    SEEN.clear()
    fedloom.run({"task": task, "seed": 7, "rounds": 1, "out": str(tmp_path), "cluster": {"workers": 0}})
    rows = tuple(sorted(np.random.default_rng(seed).permutation(12)[:6]))
    assert {(method, rows) for method in ("clients", "validation_data", "test_data")} == SEEN


@pytest.mark.parametrize("alpha", [0.001, 0.1, 1.0, 100.0])
def test_dirichlet_skew_matches_theory(alpha):
    counts = label_counts(name="dirichlet", clients=200, alpha=alpha)
    assert set(counts.sum(1)) == {30}
    # Two of a client's examples share a label with probability (α + 1) / (Kα + 1).
    same_label = (counts * (counts - 1)).sum(1).mean() / (30 * 29)
    assert same_label == pytest.approx((alpha + 1) / (10 * alpha + 1), rel=0.12)


def test_shards_bound_the_labels_and_quantity_skews_the_sizes():
    assert (label_counts(name="shards", clients=50) > 0).sum(1).max() == 2
    sizes = label_counts(name="quantity", clients=200, alpha=1.0).sum(1)
    assert sizes.std() / sizes.mean() == pytest.approx(1, abs=0.2)


def test_tensor_datasets_stay_sliceable_and_others_keep_their_getitem():
    class Doubled(TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return 2 * x, y

    x, y = torch.arange(4.0), torch.tensor([7, 3, 7, 3])
    by_label = Partition(name="column")
    plain = by_label.split(TensorDataset(x, y))["7"]
    assert type(plain) is TensorDataset
    assert plain.tensors[0].tolist() == [0, 2]
    assert [float(x) for x, _ in by_label.split(Doubled(x, y))["3"]] == [2, 6]
    assert list(by_label.split(["a", "b", "c"], labels=["x", None, "x"])["x"]) == ["a", "c"]


def test_refusals():
    with pytest.raises(InputError, match="3 examples cannot fill 10 clients"):
        Partition().indices(3)
    with pytest.raises(InputError, match="Pass labels="):
        Partition(name="shards").split([{"x": 1}] * 30)
    with pytest.raises(InputError, match=r"shape \(30, 2\)"):
        Partition(name="dirichlet").split(TensorDataset(torch.zeros(30), torch.zeros(30, 2)))
    with pytest.raises(InputError, match="has no columns"):
        Partition(name="column", column="site").split([(0, 1)])
    with pytest.raises(ValidationError, match="'alpha' has no meaning for 'iid'"):
        Partition(alpha=0.1)
    assert Partition.model_validate("shards").name == "shards"


@pytest.mark.parametrize("name", ["dirichlet_by_class", "dirichlet_balanced"])
def test_a_split_by_class_has_the_distribution_of_a_plain_loop(name):
    labels = np.repeat(np.arange(5), 400)

    def by_hand(random):
        counts = np.zeros((5, 8), int)
        while counts.sum(0).min() < 10:
            counts[:] = 0
            for label in range(5):
                shares = random.dirichlet([0.3] * 8)
                if name == "dirichlet_balanced":
                    shares *= counts.sum(0) < 250
                cuts = ((shares / shares.sum()).cumsum() * 400).astype(int)[:-1]
                counts[label] = np.diff([0, *cuts, 400])
        return counts

    def ours(seed):
        parts = Partition(name=name, clients=8, alpha=0.3, seed=seed).indices(2000, labels).values()
        assert sorted(np.concatenate(list(parts))) == list(range(2000)) and min(map(len, parts)) >= 10
        return np.array([np.bincount(labels[rows], minlength=5) for rows in parts]).T

    found = np.array([ours(seed) for seed in range(300)])
    expected = np.array([by_hand(np.random.default_rng(seed)) for seed in range(300)])
    for figure in (lambda counts: counts.sum(1).max(1), lambda counts: counts[:, -1].max(1)):
        assert scipy.stats.ks_2samp(figure(found), figure(expected)).pvalue > 0.01


def test_a_split_by_class_that_starves_a_client_says_what_to_change():
    with pytest.raises(InputError, match=r"Raise partition\.alpha"):
        Partition(name="dirichlet_by_class", clients=50, alpha=1e-6).indices(1000, np.arange(1000) % 2)
