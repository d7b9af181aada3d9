"""A task's own training loop, and its own sampler."""

import multiprocessing

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

import fedloom
from fedloom.model.seeding import split_seed
from support.jobs import PLAIN, bits, merged
from support.reference import assert_weights, flat, gradient, mean, setting
from support.tasks import Plain

JOB = merged(PLAIN, {"client": {"batch_size": 2, "epochs": 2}})
#: It leaves every key under `client` at its default.
BARE = {"rounds": 2, "cluster": PLAIN["cluster"]}


class Looping(Plain):
    def train_client(self, model, client):
        for inputs, labels in client.batches():
            client.optimizer.zero_grad()
            cross_entropy(model(inputs), labels).backward()
            client.optimizer.step()
        return {"size": len(client.data), "loss": torch.tensor(0.5)}


class Aloof(Plain):
    def train_client(self, model, client):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        cross_entropy(model(client.data.tensors[0]), client.data.tensors[1]).backward()
        optimizer.step()


class Rated(Plain):
    def train_client(self, model, client):
        cross_entropy(model(client.data.tensors[0]), client.data.tensors[1]).backward()
        torch.optim.SGD(model.parameters(), client.lr).step()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"client": {"clip": 0.05, "schedule": "cosine"}},
        {"client": {"optimizer": {"name": "adam"}, "state": "keep", "epochs": None, "steps": 3, "local": "2.*"}},
        {"compression": "int8", "server": {"optimizer": "fedadam"}},
    ],
    ids=str,
)
def test_a_plain_loop_gives_the_bits_of_fedlooms_own(train, changes):
    job = merged(JOB, changes)
    run = train(job, task={"name": Looping})
    assert bits(run.out) == bits(train(job).out)
    assert run.history[1]["train"] == pytest.approx({"loss": 0.5, "size": (25 + 81 + 9 + 144) / 29})


def test_a_loop_may_take_only_the_rate(train):
    client = {"optimizer": {"lr": 0.3}, "schedule": "cosine"}
    assert_weights(train(BARE | {"task": Rated}, client=client), flat(train(PLAIN, client=client).model))


class Closing(Plain):
    """Its gradients are made inside the step, as Lightning's are."""

    def __init__(self, by_name: bool):
        super().__init__()
        self.by_name = by_name

    def train_client(self, model, client):
        for batch in client.batches():

            def closure(batch=batch):
                client.optimizer.zero_grad()
                (loss := cross_entropy(model(batch[0]), batch[1])).backward()
                return loss.detach()

            client.optimizer.step(closure=closure) if self.by_name else client.optimizer.step(closure)


@pytest.mark.parametrize(("by_name", "optimizer"), [(True, {"lr": 0.1}), (False, {"name": "lbfgs", "max_iter": 3})])
def test_gradients_are_clipped_after_a_closure_has_made_them(train, by_name, optimizer):
    job = merged(JOB, {"client": {"clip": 0.05, "optimizer": optimizer}})
    assert bits(train(job, task={"name": Closing, "by_name": by_name}).out) == bits(train(job).out)


class OwnClosure(fedloom.Algorithm):
    def step(self, client, batch):
        def closure():
            client.optimizer.zero_grad()
            inputs, labels = batch
            cross_entropy(client.model.module(inputs), labels).backward()

        client.optimizer.step(closure)


def test_an_algorithms_own_closure_is_clipped_after_it_has_run(train):
    job = merged(PLAIN, {"client": {"clip": 0.05, "batch_size": 4}})
    assert bits(train(job, algorithm=OwnClosure).out) == bits(train(job).out)


class Scaling(Plain):
    def train_client(self, model, client):
        optimizer, scaler = torch.optim.SGD(model.parameters(), client.lr, fused=True), torch.amp.GradScaler("cpu")
        for inputs, labels in client.batches():
            optimizer.zero_grad()
            scaler.scale(cross_entropy(model(inputs), labels)).backward()
            scaler.step(optimizer)
            scaler.update()


def test_the_bound_holds_for_gradients_that_a_fused_optimizer_has_yet_to_unscale(train):
    job = merged(PLAIN, {"client": {"clip": 0.05, "batch_size": 4}})
    assert_weights(train(job, task={"name": Scaling}), flat(train(job).model))


class Derived(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Layered(Plain):
    """In each step, the hooks are called for an optimizer of something else, for Derived, and for its parent."""

    def train_client(self, model, client):
        other = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        optimizer = Derived(model.parameters(), client.lr)
        for inputs, labels in client.batches():
            optimizer.zero_grad()
            other.step()
            cross_entropy(model(inputs), labels).backward()
            optimizer.step()


class Counting(fedloom.Algorithm):
    def update(self, server, updates):
        server.log["taken"] = [client.steps for client in updates.clients]
        super().update(server, updates)


def test_each_step_of_the_model_is_clipped_and_counted_once(train):
    job = merged(JOB, {"client": {"clip": 0.05}, "algorithm": Counting})
    run = train(job, task={"name": Layered})
    assert run.history[1]["taken"] == [6, 10, 4, 12]
    assert bits(run.out) == bits(train(job).out)


class Noisy(Dataset):
    def __init__(self, data):
        self.data, self.generator = data, torch.Generator()

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index][0] + torch.randn(4, generator=self.generator), self.data[index][1]


class Drawing(Plain):
    """The task and its data hold generators, and the loop has a loader and seeding of its own."""

    def __init__(self):
        super().__init__()
        self.generator, self.noisy = torch.Generator(), {id: Noisy(data) for id, data in Plain().clients().items()}

    def clients(self):
        return self.noisy

    def train_client(self, model, client):
        assert 0 <= client.seed < 2**32
        torch.manual_seed(client.seed)
        for inputs, labels in DataLoader(client.data, client.batch_size, shuffle=True):
            client.optimizer.zero_grad()
            cross_entropy(model(inputs + torch.randn(4, generator=self.generator)), labels).backward()
            client.optimizer.step()


def test_a_loops_own_generators_draw_alike_after_a_resume(train):
    job = merged(PLAIN, {"task": {"name": Drawing}})
    assert bits(train(job, rounds=4, out=train(job).out).out) == bits(train(job, rounds=4).out)


class Uploading(fedloom.Algorithm):
    def upload(self, client):
        client.counts[f"split by {split_seed()}"] += 1
        client.counts["loaders"] += len(multiprocessing.active_children())
        return super().upload(client)


def test_a_loop_that_seeds_torch_does_not_change_how_data_is_split(train):
    assert train(PLAIN, task={"name": Drawing}, algorithm=Uploading, seed=7).history[-1]["counts"]["split by 7"] == 4


class Hoarding(Drawing):
    def train_client(self, model, client):
        self.batches = client.batches()
        inputs, labels = next(self.batches)
        cross_entropy(model(inputs), labels).backward()
        client.optimizer.step()
        return {"loaders": len(multiprocessing.active_children())}


def test_loader_processes_end_with_a_loop_that_stops_early(train):
    before = len(multiprocessing.active_children())
    run = train(JOB, task={"name": Hoarding}, algorithm=Uploading, rounds=1, cluster={"loader_workers": 1})
    assert run.history[1]["train"]["loaders"] == before + 1
    assert run.history[1]["counts"].get("loaders", 0) == 4 * before


def test_a_loop_with_an_optimizer_of_its_own_is_clipped_too(train):
    run = train(BARE | {"task": Aloof}, client={"clip": 0.05})
    assert_weights(run, flat(train(PLAIN, client={"clip": 0.05}).model))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"client": {"optimizer": {"lr": 0.3}}}, "ignores the job's client.optimizer"),
        ({"task": Rated, "client": {"optimizer": {"name": "adam"}}}, "client.lr gives only its rate"),
        ({"task": Rated, "client": {"optimizer": {"momentum": 0.9}}}, "client.lr gives only its rate"),
        ({"client": {"epochs": 2}}, "ignores the job's client.epochs"),
        ({"client": {"batch_size": 2}}, "ignores the job's client.batch_size"),
        ({"client": {"state": "keep"}}, "ignores the job's client.state"),
        ({"client": {"autocast": "bf16"}}, "client.autocast cannot reach"),
        ({"algorithm": "fedprox"}, "FedProx acts on each local step"),
        ({"algorithm": "fednova"}, "FedNova acts on each local step"),
        ({"algorithm": "ditto"}, "Ditto acts on each local step"),
        ({"task": type("Chatty", (Plain,), {"train_client": lambda *_: {"loss": [1, 2]}})}, "a dict of numbers"),
    ],
)
def test_a_setting_that_the_loop_would_ignore_is_refused(train, changes, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(BARE | {"task": Aloof, "round": {"on_error": "skip"}} | changes)


class FirstOnly(Plain):
    def make_sampler(self, data):
        return WeightedRandomSampler([1] + [0] * (len(data) - 1), 3)


class Weighted(Plain):
    def make_sampler(self, data):
        return WeightedRandomSampler(torch.arange(len(data)) + 1, 2 * len(data))


def test_a_sampler_decides_the_examples_and_the_length_of_a_pass(train):
    model, x, clients = setting()
    trained = []
    for data in clients.values():
        y = x
        for _ in range(4):  # two passes of three examples, in batches of two
            y = y - 0.1 * gradient(model, y, data[:1])
        trained.append(y)
    assert_weights(train(JOB, task={"name": FirstOnly}, rounds=1), mean(trained, [5, 9, 3, 12]))


def test_a_sampler_draws_alike_after_a_resume(train):
    job = merged(JOB, {"task": {"name": Weighted}, "client": {"epochs": None, "steps": 4}})
    assert bits(train(job, rounds=4, out=train(job).out).out) == bits(train(job, rounds=4).out)


@pytest.mark.parametrize("sampler", [[], [99], [0.5], [[0, 1]], iter([0])], ids=lambda sampler: type(sampler).__name__)
def test_a_sampler_that_gives_no_indices_is_refused(train, sampler):
    with pytest.raises(fedloom.InputError, match="must give indices from 0 to 4"):
        train(PLAIN | {"task": type("Odd", (Plain,), {"make_sampler": lambda *_: sampler})})
