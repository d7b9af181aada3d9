"""Models, data sets and metrics as users write them. `WORKING` should train; `REFUSED` should say what to change."""

import warnings
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils import checkpoint, data

import fedloom
from support.tasks import Plain, accuracy, make_data

SIZES = (6, 9)


def layers(*middle, width=4):
    return nn.Sequential(nn.Linear(4, width), *middle, nn.Linear(width, 3))


class Net(nn.Module):
    """`function(self, x)` is its forward pass."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Case(fedloom.Task):
    """`example(x, y)` makes an example, and `wrap` a data set from a list of them. Other keys replace methods."""

    def __init__(self, model=layers, example=lambda x, y: (x, y), wrap=list, metric=None, **methods):
        self.build, self.example, self.wrap, self.metric = model, example, wrap, metric
        vars(self).update(methods)

    def model(self):
        return self.build()

    def examples(self, client, size):
        return self.wrap([self.example(x, y) for x, y in zip(*make_data(client, size), strict=True)])

    def clients(self):
        return {f"c{at}": self.examples(at, size) for at, size in enumerate(SIZES)}

    def test_data(self):
        return self.examples(9, 5)

    def metrics(self):
        return {"mine": self.metric} if self.metric else {}


def tokens(x, y):
    return (x.abs() * 3).long().clamp(max=9), y


def ragged(x, y):
    return x[: 2 + int(y), None], y


def packed(items):
    sequences, labels = zip(*items, strict=True)
    return rnn.pack_sequence(sequences, enforce_sorted=False), torch.stack(labels)


def recurrent(kind):
    return Net(lambda m, x: m.head(m.rnn(x[..., None])[0][:, -1]), rnn=kind(1, 4, batch_first=True), head=layers())


def transformer():
    block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return Net(lambda m, x: m.head(m.block(m.table(x)).mean(1)), table=nn.Embedding(10, 4), block=block, head=layers())


def convolutional():
    parts = [nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 4, 2, padding=1), nn.GroupNorm(2, 4), nn.ReLU(inplace=True)]
    model = nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    return model.to(memory_format=torch.channels_last)


def scripted(module):
    """Older releases of torch give users this function as `torch.jit.script`."""
    with warnings.catch_warnings(action="ignore"):
        return torch.jit._script.script(module)


def pruned():
    model = layers()
    prune.l1_unstructured(model[0], "weight", 0.5)
    return model


def qat(warm):
    model = nn.Sequential(quantization.QuantStub(), layers(nn.ReLU()), quantization.DeQuantStub())
    with warnings.catch_warnings(action="ignore"):  # deprecated, but users' models still do it
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        model = quantization.prepare_qat(model)
    if warm:
        model(torch.randn(8, 4))
    return model


class Extra(nn.Linear):
    def __init__(self, state):
        super().__init__(4, 3)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class Counting(Extra):
    def forward(self, x):
        self.state["seen"] += self.training
        return super().forward(x)


def hiding():
    model = layers()
    model.register_state_dict_post_hook(lambda _, state, *__: state.__delitem__("0.bias"))
    return model


class Stateful(nn.Linear):
    def forward(self, x):
        self.carried = super().forward(x) + getattr(self, "carried", torch.zeros(1)).mean()
        return self.carried


class Stream(data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)

    def __len__(self):
        return len(self.items)


class Graph:
    """Neither a container nor a dataclass, as in PyTorch Geometric."""

    def __init__(self, items):
        self.x, self.y = data.default_collate(items)

    def to(self, device):
        self.x, self.y = self.x.to(device), self.y.to(device)
        return self


@dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Summed:
    def __init__(self, stats, compute):
        self.stats, self.compute = stats, compute


Pair = namedtuple("Pair", "x y")


def by_numpy(output, target, model):
    return np.mean(output.detach().numpy().argmax(1) == target.numpy())


def from_fields(model, batch):
    return model(batch.x), batch.y


#: Those that a plain loop must match.
WORKING = {
    "lstm": Case(lambda: recurrent(nn.LSTM)),
    "gru": Case(lambda: recurrent(nn.GRU)),
    "packed": Case(
        lambda: Net(lambda m, x: m.head(m.rnn(x)[1][0]), rnn=nn.GRU(1, 4), head=layers()), ragged, collate=packed
    ),
    "transformer": Case(transformer, tokens),
    "convolutional": Case(convolutional),
    "sparse": Case(lambda: nn.Sequential(nn.EmbeddingBag(10, 4, sparse=True), nn.Linear(4, 3)), tokens),
    "max_norm": Case(lambda: nn.Sequential(nn.Embedding(10, 1, 0, max_norm=1), nn.Flatten(), layers()), tokens),
    "weight_norm": Case(lambda: layers(parametrizations.weight_norm(nn.Linear(4, 4)))),
    "spectral_norm": Case(lambda: layers(parametrizations.spectral_norm(nn.Linear(4, 4)))),
    "pruned": Case(pruned),
    "batch_norm": Case(lambda: layers(nn.BatchNorm1d(4, momentum=None), nn.PReLU())),
    "checkpointed": Case(lambda: Net(lambda m, x: checkpoint.checkpoint(m.net, x, use_reentrant=False), net=layers())),
    "scripted": Case(lambda: scripted(layers(nn.GELU()))),
    "traced_by_fx": Case(lambda: torch.fx.symbolic_trace(layers(nn.GELU()))),
    "temperature": Case(lambda: Net(lambda m, x: m.net(x) * m.t.exp(), net=layers(), t=nn.Parameter(torch.zeros(())))),
    "fourier": Case(lambda: Net(lambda m, x: m.b(torch.fft.fft(m.a(x)).real), a=nn.Linear(4, 4), b=layers())),
    "extra_state": Case(lambda: Extra(torch.tensor([0.5, 2.0]))),
    "qat": Case(lambda: qat(warm=True)),
    "two_heads": Case(
        lambda: Net(lambda m, x: {"a": m.a(x), "b": m.b(x)}, a=layers(), b=layers()),
        loss=lambda out, y: functional.cross_entropy(out["a"], y) + 0.3 * functional.cross_entropy(out["b"], y),
    ),
    "binary": Case(
        lambda: nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), lambda x, y: (x, (y > 0).float()[None]), loss=nn.BCELoss()
    ),
    "regression": Case(example=lambda x, y: (x, x[:3] * 2), loss=nn.HuberLoss()),
    "dicts": Case(
        example=lambda x, y: {"x": x.numpy(), "y": int(y), "path": "a.png"}, forward=lambda m, b: (m(b["x"]), b["y"])
    ),
    "named_tuples": Case(example=Pair, wrap=lambda items: data.ConcatDataset([items[:2], items[2:]])),
    "dataclass": Case(collate=lambda items: Record(*data.default_collate(items)), forward=from_fields),
    "graph": Case(collate=Graph, forward=from_fields),
    "numpy_metric": Case(metric=by_numpy),
    "float_metric": Case(metric=lambda *arguments: accuracy(*arguments).item()),
}
#: What torch itself cannot do under autocast on some CPUs.
NOT_IN_HALF = {"lstm", "fourier", "qat", "numpy_metric"}

REFUSED = {
    "extra_dict": (Case(lambda: Counting({"seen": 0})), r"get_extra_state.*the model \(Counting\).*register_buffer"),
    "extra_tensor": (
        Case(lambda: nn.Sequential(Counting({"seen": torch.zeros(1)}))),
        r"get_extra_state\(\) gives in 0",
    ),
    "hidden_weight": (Case(hiding), "leaves out the trainable 0.bias"),
    "cold_qat": (Case(lambda: qat(warm=False)), "changed its shape.*run one batch|remove client.autocast"),
    "lazy": (Case(lambda: nn.LazyLinear(3)), "no shape yet. Run one batch"),
    "stateful": (Case(lambda: Stateful(4, 3)), r"last batch. Call .detach\(\)"),
    "stream": (Case(wrap=Stream), r"IterableDataset \(Stream\).*__getitem__"),
    "part_of_stream": (Case(wrap=lambda items: data.Subset(Stream(items), [0])), r"IterableDataset \(Stream\)"),
    "data_loader": (Case(wrap=data.DataLoader), "is a DataLoader. Give its Dataset"),
    "ragged": (Case(example=ragged), "cannot be stacked.*Define collate"),
    "objects": (Case(example=Record), "cannot be stacked.*Define collate"),
    "triples": (Case(example=lambda x, y: (x, y, 1)), "not a pair.*Define forward"),
    "dicts": (Case(example=lambda x, y: {"x": x, "y": y}), "is a dict.*Define forward"),
    "float64": (Case(example=lambda x, y: (x.double().numpy(), y)), r"is float64.*\.float\(\)"),
    "int32": (Case(example=lambda x, y: (x, y.int())), r"int64. Call \.long\(\)"),
    "from_one": (Case(example=lambda x, y: (x, y + 1)), "Labels must run from 0"),
    "column": (Case(example=lambda x, y: (x, y[None])), "one class label"),
    "tuple_output": (Case(lambda: nn.GRU(4, 3)), r"Define forward\(\) or loss\(\)|remove client.autocast"),
    "unreduced": (Case(loss=nn.CrossEntropyLoss(reduction="none")), r"loss\(\) gave the shape.*mean"),
    "loss_parts": (Case(loss=lambda out, y: {"total": out.mean()}), r"loss\(\) gave a dict"),
    "detached": (Case(loss=lambda out, y: out.detach().mean()), "no trainable parameter"),
    "list_metric": (Case(metric=lambda out, y, model: [0.5, 0.5]), "'mine' gave a list. Return one number"),
    "dict_metric": (Case(metric=lambda out, y, model: {"a": 0.5}), "'mine' gave a dict. Return one number"),
    "array_metric": (Case(metric=lambda out, y, model: np.ones(3)), r"'mine' gave the shape \[3\]"),
    "no_return": (Case(metric=lambda out, y, model: None), "'mine' gave a NoneType"),
    "two_arguments": (Case(metric=lambda out, y: 0.5), r"'mine' must take \(output, target, model\)"),
    "dict_stats": (Case(metric=Summed(lambda out, y: {"n": 1}, float)), r"'mine' gave a dict from stats\(\)"),
    "per_class": (Case(metric=Summed(lambda out, y: out.sum(0), torch.Tensor.tolist)), "'mine' gave a list"),
}


class Aliased(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.aliases = [self.bias]

    def forward(self, x):
        return functional.linear(x, self.weight, self.aliases[0])


class Altered(Plain):
    """`Plain` with the model that `build` gives, and other `methods`. A subclass gives its clients' sizes."""

    client_sizes = SIZES

    def __init__(self, build=None, **methods):
        super().__init__(self.client_sizes)
        self.build = build
        vars(self).update(methods)

    def model(self):
        return self.build() if self.build else super().model()
