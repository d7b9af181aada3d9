"""Figures and accumulated steps equal those of all the data at once, whatever a loss is a mean over."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from fedloom.evaluation.means import Loss
from fedloom.evaluation.metrics import Meter, Totals
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Faulty
from fedloom.transport.wire import pack_totals, read_totals
from support.jobs import PLAIN
from support.reference import seeded
from support.tasks import accuracy
from support.zoo import Case

WEIGHTS = torch.tensor([0.2, 1.0, 7.0])


def some_ignored(x, y):
    return x, y if x[3] > 0 else torch.tensor(-100)


def sequence(x, y):
    """Three positions, of which none to all have a label."""
    return x, torch.where(x[:3] > 0, y, -100)


def tagger():
    return nn.Sequential(nn.Linear(4, 9), nn.Unflatten(1, (3, 3)))


def by_hand(output, target):
    return (cross_entropy(output, target, reduction="none") * WEIGHTS[target]).sum() / WEIGHTS[target].sum()


def masked(output, target, model):
    return (output.argmax(1) == target)[target != -100].float().mean()


def divided(output, target, model):
    return 100 * ((output.argmax(1) == target).sum() / (target != -100).sum().clamp(min=1)).item()


def ratio(output, target, model):
    return (output.argmax(1) == target).sum() / (target != -100).sum()


def labelled(target):
    return (target != -100).sum()


def weight(target):
    return WEIGHTS[target].sum()


weighted = nn.CrossEntropyLoss(WEIGHTS)
CASES = {
    "weights": Case(loss=weighted, metric=accuracy),
    "weights_counted": Case(loss=weighted, metric=accuracy, count=weight),
    "weights_counted_in_python": Case(
        loss=weighted, metric=lambda out, y, _: (out.argmax(1) == y).sum().item() / len(y), count=weight
    ),
    "weights_scaled": Case(loss=lambda out, y: 0.5 * nn.NLLLoss(WEIGHTS)(out.log_softmax(1), y), metric=accuracy),
    "weights_by_hand": Case(loss=by_hand, metric=accuracy),
    "weights_by_hand_counted": Case(loss=by_hand, metric=accuracy, count=weight),
    "ignored": Case(example=some_ignored, metric=masked),
    "ignored_unmasked": Case(example=some_ignored, metric=accuracy),
    "ignored_counted": Case(example=some_ignored, metric=divided, count=labelled),
    "ignored_late": Case(  # the probe sees a batch with no ignored label
        loss=nn.CrossEntropyLoss(ignore_index=7),
        wrap=lambda items: [*items[:-1], (items[-1][0], torch.tensor(7))],
        metric=accuracy,
    ),
    "numbers": Case(example=lambda x, y: (x, x[:3]), loss=nn.MSELoss(), metric=lambda out, y, _: out.abs().mean()),
    "ignored_class": Case(loss=nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1), metric=accuracy),
    "masked_numbers": Case(
        example=lambda x, y: (x, x[:3].relu()),
        loss=lambda out, y: nn.MSELoss()(out[y > 0], y[y > 0]),
        metric=lambda out, y, _: (out - y)[y > 0].abs().mean(),
    ),
    "tokens": Case(tagger, sequence, metric=ratio),
    "tokens_counted": Case(tagger, sequence, metric=divided, count=labelled),
    "tokens_weighted": Case(tagger, sequence, loss=weighted, metric=masked),
    "tokens_weighted_counted": Case(tagger, sequence, loss=weighted, metric=divided, count=labelled),
}


@pytest.mark.parametrize("name", CASES)
def test_batch_sizes_change_neither_figures_nor_an_accumulated_step(train, name):
    task = CASES[name]
    model = seeded(task.model)
    data = task.examples(1, 12)
    task.clients, task.test_data, task.validation_data = lambda: {"a": data}, lambda: data, lambda _: data
    output, target = task.forward(model, default_collate(data))
    loss = task.loss(output, target)
    figures = pytest.approx({"loss": loss.item(), "mine": float(task.metric(output.detach(), target, model))}, rel=1e-5)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    for size in (1, 5):
        run = train(
            PLAIN, task=task, rounds=1, client={"batch_size": size, "accumulate": 12}, eval={"batch_size": size}
        )
        assert [run.history[0]["test"], run.history[0]["validation"], run.history[1]["train"]] == [figures] * 3
        torch.testing.assert_close(run.model.state_dict(), model.state_dict())


def read(loss, task, model, batch):
    """What a batch's loss and its metric are means over."""
    output, target = task.forward(model, default_collate(batch))
    reading = Meter(task.metrics()).read(model, output, target, loss(output, target, len(batch)))
    return {name: float(over) for name, (_, over) in reading.means.items()}


def branching(output, target):
    if not (target == 0).any():
        return output.sum() / output.numel()
    return output[target == 0].square().mean()


def relabelled(output, target):
    target = target.clone()
    target[target == 0] = -100
    return cross_entropy(output, target)


class Stashed(Case):
    """Its divisor comes from `forward`, past the target."""

    def forward(self, model, batch):
        self.mask = batch[0][:, 0] > 0
        self.earlier = [*getattr(self, "earlier", []), self.mask]
        return super().forward(model, batch)

    def loss(self, output, target):
        return (cross_entropy(output, target, reduction="none") * self.mask).sum() / self.mask.sum()


class Reweighted(Case):
    def forward(self, model, batch):
        self.weights = batch[0][0, :3].abs()
        return super().forward(model, batch)

    def loss(self, output, target):
        return cross_entropy(output, target, self.weights)


#: One batch of these cannot stand for the others.
UNREPEATABLE = {
    "branching": Case(loss=branching),
    "relabelled": Case(loss=relabelled),
    "stashed": Stashed(),
    "reweighted": Reweighted(),
    "two_masks": Case(loss=lambda out, y: out[y > 0].mean() + out[y > 1].mean()),
    "mask_in_a_tuple": Case(loss=lambda out, y: out[y > 0, 0].mean()),
}


@pytest.mark.parametrize("name", CASES | UNREPEATABLE)
def test_it_does_not_matter_which_batch_was_probed(name):
    task = (CASES | UNREPEATABLE)[name]
    model, data = seeded(task.model), task.examples(1, 12)
    batches = [data[at : at + 2] for at in range(0, 12, 2)]
    alone = [read(Loss(task), task, model, batch) for batch in batches]
    for first in batches:
        loss = Loss(task)
        read(loss, task, model, first)
        assert [read(loss, task, model, batch) for batch in batches] == alone


@pytest.mark.parametrize("name", CASES)
def test_after_the_probe_the_loss_runs_under_no_mode(name, monkeypatch):
    task, traced = CASES[name], []
    plain_loss = task.loss

    def noting(output, target):
        traced.append(torch.overrides.has_torch_function((output,)))
        return plain_loss(output, target)

    monkeypatch.setitem(vars(task), "loss", noting)
    model, data, loss = seeded(task.model), task.examples(1, 36), Loss(task)
    for at in range(0, 36, 12):
        read(loss, task, model, data[at : at + 12])
    assert traced == [True, False, False]


def test_a_masked_loss_whose_divisor_does_not_show_is_told_to_count(train, caplog):
    class Hidden(Case):
        def loss(self, output, target):
            picked = output[target > 0]
            return picked.square().sum() / max(1, len(picked))

    train(PLAIN, task=Hidden())
    assert caplog.text.count("Define count(target) on the task") == 1


@pytest.mark.parametrize("client", [{}, {"autocast": "fp16", "clip": 1}])
def test_a_step_with_no_label_drops_nobody(train, client):
    line = train(PLAIN, task=Case(example=some_ignored), client={"batch_size": 1} | client).history[-1]
    assert line["clients"] == 2 and 0 < line["train"]["loss"] < 3


def test_clients_with_no_label_at_all_leave_the_model_as_it_is(train):
    task = Case(example=lambda x, y: (x, torch.tensor(-100)), metric=accuracy)
    run = train(PLAIN, task=task)
    assert (run.history[-1]["clients"], run.history[-1]["train"]) == (2, {"mine": 0})
    torch.testing.assert_close(run.model.state_dict(), seeded(task.model).state_dict(), atol=0, rtol=0)


def test_a_loss_that_is_no_single_mean_gets_a_warning(train, caplog):
    class Mixed(Case):
        def loss(self, output, target):
            return weighted(output, target) + output.square().mean()

    train(PLAIN, task=Mixed())
    assert caplog.text.count("Mixed.loss() joins a cross-entropy") == 1


def test_a_metric_that_only_some_workers_report_is_a_mean_over_their_examples():
    pooled = Totals()
    for totals in (
        Totals(10, {"loss": 5, "f1": 8}, counts={"loss": 2.5, "f1": 10}),
        Totals(30, {"loss": 15}, counts={"loss": 7.5}),
    ):
        pooled.add(read_totals(pack_totals(totals), None))
    assert read_totals(pack_totals(pooled), None).values({"f1": None}) == {"loss": 2.0, "f1": 0.8}


@pytest.mark.parametrize("count", [-1, float("nan"), float("inf")])
def test_a_metrics_own_count_is_checked(count):
    with pytest.raises(Faulty, match="over a count"):
        read_totals(pb.Totals(count=1, sums={"loss": 1}, counts={"loss": count}), None)
