"""A task with one unusual thing on its model or in its loss."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset, default_collate

import fedloom

ACTS_THE_SAME = [
    *("masking hook", "clamping hook", "hook after accumulation", "layer hook", "layer pre-hook", "activation hook"),
    *("forward hook", "weight norm", "orthogonal", "pruned", "frozen", "kept in a list", "penalty", "checkpoint"),
    *("padding", "padding by function", "padding in a bag", "tied padding", "padding tied by function", "set buffer"),
]
COMPARING = [
    *("cox", "cox with dropout", "cox beside cross-entropy", "contrastive", "contrastive in forward", "ranking"),
    *("root", "dice", "hardest", "variance", "mixup", "clamping activation hook", "ragged cox"),
    "cox with no event in sight",
]
UNFIT = {
    "squeeze": r"batch of one.*squeeze\(-1\)",
    "sample weights": "cancels in a batch of one",
    "class weights in forward": "reduction='none'",
    "max_norm": "a forward pass changed 'words.weight'",
    "spectral norm": "a forward pass changed 'body.parametrizations",
    "counting buffer": "a forward pass changed 'scale'",
    "by frequency": "Remove its scale_grad_by_freq",
    "reentrant": "use_reentrant=False",
    "own parameter": "the loss has another",
}
_MASK = torch.tensor([0.0, 0, 1, 1])[:, None]


def _mask_gradient(parameter):
    parameter.grad.mul_(_MASK)


_ON_BODY = {
    "masking hook": lambda body: body.weight.register_hook(lambda gradient: gradient * _MASK),
    "clamping hook": lambda body: body.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)),
    "hook after accumulation": lambda body: body.weight.register_post_accumulate_grad_hook(_mask_gradient),
    "layer hook": lambda body: body.register_full_backward_hook(lambda _, inward, __: (-inward[0],)),
    "layer pre-hook": lambda body: body.register_full_backward_pre_hook(lambda _, outward: (3 * outward[0],)),
    "forward hook": lambda body: body.register_forward_hook(lambda _, __, output: output.tanh()),
    "weight norm": parametrizations.weight_norm,
    "orthogonal": parametrizations.orthogonal,
    "spectral norm": parametrizations.spectral_norm,
    "pruned": lambda body: prune.custom_from_mask(body, "weight", _MASK.expand(4, 4)),
    "frozen": lambda body: body.requires_grad_(False),
}
_ON_ACTIVATION = {
    "activation hook": lambda gradient: -gradient,
    "clamping activation hook": lambda gradient: gradient.clamp(-0.02, 0.02),
}


class _Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        padding = 0 if kind in ("padding", "padding in a bag", "tied padding", "padding tied by function") else None
        table = nn.EmbeddingBag if kind == "padding in a bag" else nn.Embedding
        options = {"max_norm": 0.1 if kind == "max_norm" else None, "scale_grad_by_freq": kind == "by frequency"}
        self.words = table(4, 4, padding_idx=padding, **options)
        self.body = nn.Linear(4, 4)
        self.head = nn.Linear(4, 4)
        self.listed = [self.head.weight]
        self.register_buffer("scale", torch.ones(()), persistent=False)
        if kind == "tied padding":
            self.head.weight = self.words.weight
        if kind in _ON_BODY:
            _ON_BODY[kind](self.body)

    def _embed(self, words):
        if self.kind == "padding by function":
            return functional.embedding(words, self.words.weight, -1).mean(1)
        return self.words(words) if self.kind == "padding in a bag" else self.words(words).mean(1)

    def forward(self, x, words):
        kind = self.kind
        x = x + self._embed(words)
        if kind == "set buffer":
            self.scale = torch.full((), 2.0)
        if kind == "counting buffer":
            self.scale += 1
        if kind == "mixup" and self.training:
            x = functional.dropout(0.7 * x + 0.3 * x.roll(1, 0), 0.1)
        if kind in ("checkpoint", "reentrant"):
            hidden = checkpoint(self.body, x, use_reentrant=kind == "reentrant")
        else:
            hidden = self.body(x * self.scale)
        if kind in _ON_ACTIVATION and hidden.requires_grad:
            hidden.register_hook(_ON_ACTIVATION[kind])
        if "dropout" in kind:
            hidden = functional.dropout(hidden, 0.3, self.training)
        if kind == "kept in a list":
            return self.head(hidden) + hidden @ self.listed[0]
        return hidden @ self.words.weight.T if kind == "padding tied by function" else self.head(hidden)


def _cox(output, times, events=True):
    risk, alive = output[:, 0], times[None, :] >= times[:, None]
    return ((risk[None, :].masked_fill(~alive, -torch.inf).logsumexp(1) - risk) * events).mean()


def _contrastive(output):
    return functional.cross_entropy(output[:, :2] @ output[:, 2:].T, torch.arange(len(output)))


def _each(output, labels):
    return functional.cross_entropy(output, labels, reduction="none")


def _token_mean(output, words):
    return functional.cross_entropy(output[:, :, None].expand(-1, -1, words.shape[1]), words, ignore_index=0)


def _dice(output, labels):
    chances = output.softmax(1)[:, 0]
    return 1 - (2 * (chances * (labels == 0)).sum() + 1) / (chances.sum() + (labels == 0).sum() + 1)


def _squeezed(output, labels):
    return functional.binary_cross_entropy_with_logits(output[:, :1].squeeze(), (labels == 0).float())


#: Of the output, the labels and the times.
_LOSSES = {
    **dict.fromkeys(("cox", "cox with dropout", "ragged cox"), lambda out, _, times: _cox(out, times)),
    "cox beside cross-entropy": lambda out, labels, times: _each(out, labels).mean() + 0.1 * _cox(out, times),
    "cox with no event in sight": lambda out, _, times: _cox(out, times, events=times < 0.1),
    "contrastive": lambda out, _, __: _contrastive(out),
    "ranking": lambda out, _, times: (1 - out[:, :1] + out[:, 0]).relu()[times[:, None] > times].mean(),
    "root": lambda out, _, times: functional.mse_loss(out[:, 0], times).sqrt(),
    "dice": lambda out, labels, _: _dice(out, labels),
    "hardest": lambda out, labels, _: _each(out, labels).topk(-(-len(out) // 2)).values.mean(),
    "variance": lambda out, labels, _: _each(out, labels).mean() - out.std(0).mean(),
    "squeeze": lambda out, labels, _: _squeezed(out, labels),
    "sample weights": lambda out, labels, times: (_each(out, labels) * times).sum() / times.sum(),
    "sum": lambda out, labels, _: _each(out, labels).sum(),
    "ignored labels": lambda out, labels, _: functional.cross_entropy(out, labels, ignore_index=1),
}


def examples(seed, count=12):
    draw = torch.Generator().manual_seed(seed)
    words = torch.randint(4, (count, 3), generator=draw)
    labels = torch.randint(4, (count,), generator=draw)
    return torch.randn(count, 4, generator=draw), words, labels, torch.rand(count, generator=draw) + 0.1


def _pad(items):
    longest = max(len(item[1]) for item in items)
    return default_collate([(x, functional.pad(words, (0, longest - len(words))), *rest) for x, words, *rest in items])


class Unusual(fedloom.Task):
    def __init__(self, kind: str, one_by_one: bool = False):
        self.kind = kind
        self.temperature = nn.Parameter(torch.ones(()))
        if one_by_one or "ragged" in kind:
            self.collate = _pad

    def model(self):
        return _Model(self.kind)

    def clients(self):
        data = TensorDataset(*examples(0))
        if "ragged" in self.kind:
            return {"a": [(x, words.repeat(at + 1), *rest) for at, (x, words, *rest) in enumerate(data)]}
        return {"a": data}

    def forward(self, model, batch):
        x, words, labels, times = batch
        output = model(x, words)
        in_forward = {
            "contrastive in forward": lambda: _contrastive(output),
            "token mean in forward": lambda: _token_mean(output, words),
            "penalty": lambda: _each(output, labels).mean() + model.body.weight.square().sum(),
            "own parameter": lambda: _each(output * self.temperature, labels).mean(),
            "class weights in forward": lambda: functional.cross_entropy(output, labels, torch.arange(1.0, 5)),
        }
        if self.kind in in_forward:
            return in_forward[self.kind](), labels
        return output, words if self.kind == "token mean" else (labels, times)

    def loss(self, output, target):
        if not output.ndim:
            return output
        if self.kind == "token mean":
            return _token_mean(output, target)
        return _LOSSES.get(self.kind, lambda out, labels, _: _each(out, labels).mean())(output, *target)


class Shrinking(fedloom.Algorithm):
    def extra_loss(self, client, batch, output):
        return sum(parameter.square().sum() for parameter in client.model.parameters)


class Decorrelating(fedloom.Algorithm):
    def __init__(self, first: int):
        self.first = first

    def extra_loss(self, client, batch, output):
        centred = output - output.mean(0)
        return (centred.T @ centred).square().mean() if client.round >= self.first else 0.0
