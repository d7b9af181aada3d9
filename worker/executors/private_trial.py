"""Before DP-SGD pays for anything: does the task learn from single examples what it learns from a batch of them?

A refusal has no noise. So the trial never meets the master's weights with real examples, and at a site that demands
privacy its examples are made up.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fedloom.dpsgd import comparison, samples
from fedloom.dpsgd.gradients import gradients_of
from fedloom.dpsgd.padding import PaddingRows
from fedloom.dpsgd.rules import UnfitError
from fedloom.dpsgd.traces import Traces, buffer_digests, check_unchanged
from fedloom.errors import FedloomError
from fedloom.evaluation.means import divides_by_class_weight
from fedloom.model.advice import advise
from fedloom.model.devices import autocast
from fedloom.model.loader import Loader
from fedloom.model.seeding import seed_all
from fedloom.model.streams import seeded
from fedloom.model.tensors import map_tensors, tensors_in
from fedloom.task import overrides
from fedloom.worker.executors.client import LocalClient, Resident
from fedloom.worker.executors.private_client import Pass, PrivateClient, forward_and_loss

Examples = Sequence[Any]


_COMPARES = (
    "each example has a gradient of its own, and here it depends on the others in its batch. A loss that compares "
    "examples, such as Cox's or a contrastive or ranking loss, cannot learn so, and neither can a root or a ratio of "
    "sums over the batch. Use a mean of one loss for each example, as discrete-time survival is, or make each pair or "
    "group one example. Replace a layer that works across the batch by GroupNorm or LayerNorm."
)
_CANCELS = (
    "each example has a loss of its own, and this loss weighs it against the others in its batch, which cancels in a "
    "batch of one. To keep cross-entropy's weights, give it reduction='none' and take the mean. Divide any other sum "
    "by the number of examples, and take no root of it."
)


def _nodes_behind(loss: Tensor) -> set[Any]:
    nodes: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


class Trial:
    def __init__(self, resident: Resident, client: LocalClient | None = None) -> None:
        """With a client, the algorithm's extra loss is tried too."""
        self._resident = resident
        self._client = client
        self._model = resident.model
        self._loader = Loader(resident.task, self._model.device)
        self._parameters = [parameter for parameter in self._model.trained if parameter.requires_grad]
        halved = any(one.is_floating_point() and one.itemsize < 4 for one in self._model.module.parameters())
        self._tolerance = 0.2 if halved else 0.03 if resident.job.client.tf32 else 0.005
        #: Autocast's rounding would hide a difference, so it is used only if the model fails without it.
        self._autocast = False

    def padding_rows(self, example: Any) -> dict[int, int]:
        """An example on which the task fails finds none."""
        rows = PaddingRows(self._parameters)
        with suppress(Exception), self._passing(0), autocast(self._resident.job, self._model.device):
            batch = self._collate([example], 0)
            with rows:
                forward_and_loss(self._resident, batch, None)
            return rows.found()
        return {}

    def on_made_up(self, example: Any) -> None:
        """Numbers that the task cannot take say nothing of it."""
        for examples in samples.made_up(example):
            try:
                self._check(examples)
            except UnfitError:
                raise
            except Exception:
                continue

    def on_real(self, data: Any) -> None:
        examples = samples.read(data, samples.SIZE**2)
        try:
            self._check(examples)
        except Exception as error:
            advise(error, self._resident.job)
            raise

    def _check(self, examples: Examples) -> None:
        spread = examples[:: -(-len(examples) // samples.SIZE)]
        spread = [*spread, *spread] if len(spread) == 1 else spread
        if self._resident.job.client.autocast and self._try_gradient(spread[:1]) is None:
            self._autocast = True
            self._tolerance = 0.2
        whole = self._try_gradient(spread)
        singles = [self._alone(example, whole is not None) for example in spread]
        self._check_class_weights(spread[0])
        self._check_memory(spread[0], spread[-1])
        if whole is not None and comparison.vanishes_alone(whole, singles):
            raise UnfitError(_COMPARES)
        alike = self._alike(examples)
        if len(alike) > 1:
            self._check_outputs(alike)
            self._check_gradients(alike)

    def _alike(self, examples: Examples) -> Examples:
        """The most that have one shape. Padding may change a result, and DP-SGD is none the worse for having none."""
        by_shape = defaultdict(list)
        for example in examples:
            shapes = tuple(tensor.shape for tensor in tensors_in(self._collate([example], 0)))
            by_shape[shapes].append(example)
        most = max(by_shape.values(), key=len)
        return most[:: -(-len(most) // samples.SIZE)]

    def _collate(self, examples: Examples, seed: int) -> Any:
        copies = [map_tensors(torch.clone, example) for example in examples]  # a task may change its batch in place
        with torch.no_grad():
            (loaded,) = self._loader.load(copies, [(torch.arange(len(copies)), seed)])  # type: ignore[arg-type]
        return loaded.batch

    @contextmanager
    def _passing(self, seed: int) -> Iterator[None]:
        traces = Traces(self._model.module)
        try:
            with seeded(self._resident.streams, seed):
                yield
        finally:
            traces.wipe()
        traces.check()

    def _forward(self, examples: Examples, seed: int = 0) -> Pass:
        batch = self._collate(examples, seed)
        seed_all(seed, self._model.device)
        if not self._autocast:
            return forward_and_loss(self._resident, batch, self._client)
        with autocast(self._resident.job, self._model.device):
            return forward_and_loss(self._resident, batch, self._client)

    def _gradient(self, examples: Examples, seed: int = 0) -> Tensor:
        with self._passing(seed):
            loss = self._forward(examples, seed).loss
            self._check_graph(loss)
            return comparison.folded(gradients_of(loss, self._parameters))

    def _try_gradient(self, examples: Examples, seed: int = 0) -> Tensor | None:
        """None where there is nothing to compare with, as for a batch that is too large for the device."""
        try:
            gradient = self._gradient(examples, seed)
        except UnfitError:
            raise
        except Exception:
            return None
        return gradient if gradient.isfinite().all() else None

    def _alone(self, example: Any, batch_works: bool) -> Tensor:
        """As in training, a gradient that is not finite counts as zero."""
        try:
            gradient = self._gradient([example])
        except Exception as error:
            if isinstance(error, FedloomError) or not batch_works:
                raise
            said = str(error).strip().partition("\n")[0]
            raise UnfitError(
                f"each example goes through the model as a batch of one, and there the task fails ({said:.300}). "
                "If it calls squeeze(), name the dimension, as in squeeze(-1). A loss that needs several examples "
                "cannot be used."
            ) from None
        return gradient if gradient.isfinite().all() else torch.zeros_like(gradient)

    def _check_graph(self, loss: Tensor) -> None:
        """`autograd.grad` would pass these over, where `backward` does not."""
        trained = set(map(id, self._parameters))
        for node in _nodes_behind(loss):
            if node.name() == "CheckpointFunctionBackward":
                raise UnfitError("a reentrant checkpoint hides its gradients. Give checkpoint() use_reentrant=False.")
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, nn.Parameter) and id(leaf) not in trained:
                raise UnfitError(
                    "only the model's parameters get noisy gradients, and the loss has another. "
                    "Make it a part of the model, or freeze it."
                )

    def _check_class_weights(self, example: Any) -> None:
        with self._passing(0):
            if divides_by_class_weight(lambda: self._forward([example])):
                raise UnfitError(_CANCELS)

    def _buffers_after(self, *examples: Any) -> tuple[dict[str, str], dict[str, torch.Size]]:
        module = self._model.module
        with self._passing(0):
            for example in examples:
                self._forward([example])
            return buffer_digests(module), {name: buffer.shape for name, buffer in module.named_buffers()}

    def _check_memory(self, one: Any, other: Any) -> None:
        """Training wipes non-persistent buffers after each example, which changes a layer that remembers by them."""
        if next(self._model.module.buffers(), None) is None:
            return
        _, shapes = self._buffers_after()
        for first, second in ((one, other), (other, one)):
            fresh, _ = self._buffers_after(second)
            used, grown = self._buffers_after(first, second)
            kept_shape = [name for name in used if grown[name] == shapes.get(name)]  # one that grows is a cache
            check_unchanged(fresh, {name: used[name] for name in kept_shape})

    def _check_outputs(self, examples: Examples) -> None:
        """Under one seed and one shape, dropout draws the same. So this also finds what mixes in training alone."""
        alone = self._first_output([examples[0]])
        same = self._first_output([examples[0]] * len(examples))
        mixed = self._first_output(examples)
        if alone is None or same is None or mixed is None:
            return
        by_example = alone.shape[:1] == (1,) and same.shape == mixed.shape == (len(examples), *alone.shape[1:])
        if by_example and not comparison.is_close(same[0], mixed[0], same[0].norm(), self._tolerance):
            raise UnfitError(
                "no layer may mix examples, and this model's output for one depends on the others in its batch. "
                "Replace what works across the batch, as by GroupNorm or LayerNorm."
            )

    def _first_output(self, examples: Examples) -> Tensor | None:
        with suppress(Exception), self._passing(0):
            output = next(tensors_in(self._forward(examples).output)).detach().cpu().double()
            return output if output.isfinite().all() else None
        return None

    def _check_gradients(self, examples: Examples) -> None:
        """Dropout's draws differ between a batch and its examples, so then it is done in eval mode."""
        if not self._compare(examples):
            self._model.set_training(False)
            try:
                self._compare(examples)
            finally:
                self._model.set_training(True)

    def _compare(self, examples: Examples) -> bool:
        """False if the task fails or draws random numbers, so that nothing can be told."""
        whole, again = (self._try_gradient(examples, seed) for seed in (0, 1))
        if whole is None or again is None or not comparison.is_close(whole, again, whole.norm(), 1e-4):
            return False
        singles = [self._alone(example, True) for example in examples]
        if comparison.is_mean_or_sum(whole, singles, self._tolerance):
            return True
        if not comparison.is_weighted_mean(whole, singles, self._tolerance):
            raise UnfitError(_COMPARES)
        if not self._has_tokens(examples[0]):
            raise UnfitError(_CANCELS)
        return True

    def _has_tokens(self, example: Any) -> bool:
        """Whether an example may have several labels, by whose number a batch's mean weighs it."""
        if overrides(self._resident.task, "count"):
            return True
        with self._passing(0):
            output, target, _ = self._forward([example])
        labels = list(tensors_in(target))
        if any(not tensor.ndim for tensor in tensors_in(output)):  # forward() gives the loss, and may keep the labels
            labels += [tensor for tensor in tensors_in(self._collate([example], 0)) if not tensor.is_floating_point()]
        return any(tensor.numel() > 1 for tensor in labels)


class Tried(BaseException):
    """Ends the training of a `TrialClient`. It is no Exception, which an algorithm might swallow."""


class TrialClient(PrivateClient):
    """An extra loss may need what its algorithm has prepared. So it is tried in place of a round's first gradient."""

    _together = False

    def _draws(self, step: int, size: int) -> list[Any]:
        return []

    def backward(self, batch: Any) -> NoReturn:
        Trial(self._resident, self).on_made_up(samples.read(self._data, 1)[0])
        raise Tried
