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
from fedloom.model.devices import autocast, autocast_dtype
from fedloom.model.fixed_draws import FixedDraws
from fedloom.model.loader import Loader
from fedloom.model.seeding import seed_all
from fedloom.model.streams import seeded
from fedloom.model.tensors import map_tensors, tensors_in
from fedloom.task import overrides
from fedloom.worker.trainers.client import LocalClient
from fedloom.worker.trainers.context import TrainingContext
from fedloom.worker.trainers.private_client import Pass, PrivateClient, forward_and_loss
from fedloom.worker.trainers.private_passes import Sample

Examples = Sequence[Any]
#: What rounding may change of a gradient, in float32 and in 16 bits.
_TOLERANCE = 0.005
_TOLERANCE_OF_HALVES = 0.2


_COMPARES = (
    "each example has a gradient of its own, and here it depends on the others in its batch. A loss that compares "
    "examples, such as Cox's or a contrastive or ranking loss, cannot learn so, and neither can a root or a ratio of "
    "sums over the batch. Use a mean of one loss for each example, as discrete-time survival is, or make each pair or "
    "group one example. Divide a summed term, as a VAE has, by the number of examples. "
    "Replace a layer that works across the batch by GroupNorm or LayerNorm."
)
_CANCELS = (
    "each example has a loss of its own, and this loss weighs it against the others in its batch, which cancels in a "
    "batch of one. To keep cross-entropy's weights, give it reduction='none' and take the mean. Divide any other sum "
    "by the number of examples, and take no root of it."
)


@contextmanager
def _unless_it_fails() -> Iterator[None]:
    """Ignore a pass in which the task raises, since that proves nothing. The trial's own refusals still come out."""
    try:
        yield
    except UnfitError:
        raise
    except Exception:
        return


def _nodes_behind(loss: Tensor) -> set[Any]:
    nodes: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


class TaskTrial:
    def __init__(self, context: TrainingContext, client: LocalClient | None = None) -> None:
        """With a client, the algorithm's extra loss is tried too."""
        self._context = context
        self._client = client
        self._model = context.model
        self._loader = Loader(context.task, self._model.device)
        self._parameters = [parameter for parameter in self._model.trained if parameter.requires_grad]
        halved = any(one.is_floating_point() and one.itemsize < 4 for one in self._model.module.parameters())
        self._tolerance = _TOLERANCE_OF_HALVES if halved or context.job.client.tf32 else _TOLERANCE
        #: Autocast's rounding would hide a difference, so it is used only if the model fails without it.
        self._autocast = False

    def padding_rows(self, example: Any) -> dict[int, int]:
        """The padding row of each embedding that has one. Empty if the task fails on the example."""
        rows = PaddingRows(self._parameters)
        with suppress(Exception), self._passing(0), autocast(self._context.job, self._model.device):
            batch = self._collate([example], 0)
            with rows:
                forward_and_loss(self._context, batch, None)
            return rows.found()
        return {}

    def on_made_up(self, example: Any) -> None:
        for examples in samples.made_up(example):
            with _unless_it_fails():
                self._check(examples)

    def on_real(self, examples: Examples) -> None:
        try:
            self._check(examples)
        except Exception as error:
            advise(error, self._context.job)
            raise
        # Real examples may lack what a loss compares, such as a rare event. Made-up ones may simply make it raise.
        for made_up in samples.made_up(examples[0]):
            with _unless_it_fails():
                self._check_batch(made_up, compare=False)

    def _check(self, examples: Examples) -> None:
        """Only examples of one shape are compared. Padding may change a result, and DP-SGD does well without it."""
        if autocast_dtype(self._context.job) and self._try_gradient(examples[:1]) is None:
            self._autocast = True
            self._tolerance = _TOLERANCE_OF_HALVES
        by_shape = defaultdict(list)
        for example in examples:
            shapes = tuple(tensor.shape for tensor in tensors_in(self._collate([example], 0)))
            by_shape[shapes].append(example)
        alike = samples.batches_of(max(by_shape.values(), key=len))
        self._check_outputs(alike[0])
        for batch in alike:
            self._check_batch(batch, compare=True)
        if len(by_shape) > 1:
            for batch in samples.batches_of(examples):
                self._check_batch(batch, compare=False)
        self._check_class_weights(examples[0])
        self._check_memory(examples[0], examples[-1])

    def _check_batch(self, examples: Examples, compare: bool) -> None:
        whole = self._try_gradient(examples)
        singles = self._singles(examples, batch_works=whole is not None)
        if whole is None:
            return
        if comparison.vanishes_alone(whole, singles):
            raise UnfitError(_COMPARES)
        if not compare:
            return
        if self._repeats(examples, whole):
            self._compare(examples, whole, singles)
            return
        self._model.set_training(False)  # dropout's draws differ between a batch and its examples
        try:
            with FixedDraws():
                whole = self._try_gradient(examples)
                if whole is not None and self._repeats(examples, whole):
                    self._compare(examples, whole, self._singles(examples, batch_works=True))
        finally:
            self._model.set_training(True)

    def _repeats(self, examples: Examples, gradient: Tensor) -> bool:
        """Whether another seed gives the same gradient, so that the task draws no random numbers."""
        again = self._try_gradient(examples, seed=1)
        return again is not None and comparison.is_close(gradient, again, gradient.norm(), 1e-4)

    def _compare(self, examples: Examples, whole: Tensor, singles: list[Tensor]) -> None:
        if comparison.is_mean_or_sum(whole, singles, self._tolerance):
            return
        if not comparison.is_weighted_mean(whole, singles, self._tolerance):
            raise UnfitError(_COMPARES)
        if not self._has_tokens(examples[0]):
            raise UnfitError(_CANCELS)

    def _collate(self, examples: Examples, seed: int) -> Any:
        copies = [map_tensors(torch.clone, example) for example in examples]  # a task may change its batch in place
        with torch.no_grad():
            (loaded,) = self._loader.load(copies, [(torch.arange(len(copies)), seed)])  # type: ignore[arg-type]
        return loaded.batch

    @contextmanager
    def _passing(self, seed: int) -> Iterator[None]:
        traces = Traces(self._model.module)
        try:
            with seeded(self._context.streams, seed):
                yield
        finally:
            traces.wipe()
        traces.check()

    def _forward(self, examples: Examples, seed: int = 0) -> Pass:
        batch = self._collate(examples, seed)
        seed_all(seed, self._model.device)
        if not self._autocast:
            return forward_and_loss(self._context, batch, self._client)
        with autocast(self._context.job, self._model.device):
            return forward_and_loss(self._context, batch, self._client)

    def _gradient(self, examples: Examples, seed: int = 0) -> Tensor:
        with self._passing(seed):
            loss = self._forward(examples, seed).loss
            self._check_graph(loss)
            return comparison.folded(gradients_of(loss, self._parameters))

    def _try_gradient(self, examples: Examples, seed: int = 0) -> Tensor | None:
        """None where there is nothing to compare with, as for a batch that is too large for the device."""
        with _unless_it_fails():
            gradient = self._gradient(examples, seed)
            return gradient if gradient.isfinite().all() else None
        return None

    def _singles(self, examples: Examples, batch_works: bool) -> list[Tensor]:
        """As in training, a gradient that is not finite counts as zero."""
        gradients = []
        errors = []
        for example in examples:
            try:
                gradient = self._gradient([example])
                gradients.append(gradient if gradient.isfinite().all() else torch.zeros_like(gradient))
            except FedloomError:
                raise
            except Exception as error:
                errors.append(error)
        if batch_works and not gradients:
            said = str(errors[0]).strip().partition("\n")[0]
            raise UnfitError(
                f"each example goes through the model as a batch of one, and there the task fails ({said:.300}). "
                "If it calls squeeze(), name the dimension, as in squeeze(-1). A loss that needs several examples "
                "cannot be used."
            )
        if errors:
            raise errors[0]
        return gradients

    def _check_graph(self, loss: Tensor) -> None:
        """Refuse gradients that `backward` would find, but that DP-SGD's `autograd.grad` would miss."""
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
            kept_shape = [name for name in used if grown[name] == shapes.get(name)]  # a growing one is a cache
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
        with _unless_it_fails(), self._passing(0):
            output = next(tensors_in(self._forward(examples).output)).detach().cpu().double()
            return output if output.isfinite().all() else None
        return None

    def _has_tokens(self, example: Any) -> bool:
        """Whether an example may have several labels, by whose number a batch's mean weighs it."""
        if overrides(self._context.task, "count"):
            return True
        with self._passing(0):
            output, target, _ = self._forward([example])
        labels = list(tensors_in(target))
        if any(not tensor.ndim for tensor in tensors_in(output)):  # forward() gives the loss, and may keep the labels
            labels += [tensor for tensor in tensors_in(self._collate([example], 0)) if not tensor.is_floating_point()]
        return any(tensor.numel() > 1 for tensor in labels)


class TrialEnded(BaseException):
    """Ends the training of a `TrialClient`. It is no Exception, which an algorithm might swallow."""


class TrialClient(PrivateClient):
    """An extra loss may need what its algorithm has prepared. So it is tried in place of a round's first gradient."""

    def _sample(self, step: int) -> Sample:
        return Sample((), [])

    def backward(self, batch: Any) -> NoReturn:
        TaskTrial(self._context, self).on_made_up(samples.read(self._data, 1)[0])
        raise TrialEnded
