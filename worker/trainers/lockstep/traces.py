"""A stack's pass or step, as a function of tensors alone. It is recorded once for each shape, and then replayed.

Whether a pass is traced follows from the job, the round and the batch's shape. A traced pass runs either under the
recorder or as a replay, which have the same bits. So it does not matter which worker has recorded what, or when.

Under vmap, a task's code can read neither the batch nor the weights. So a trial on one batch holds for its shape.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedloom.model import torch_private
from fedloom.model.batched import flattened, signature
from fedloom.model.recording import Recorder, Recording
from fedloom.model.seeding import draws_kept
from fedloom.model.streams import seeded
from fedloom.model.tensors import map_tensors
from fedloom.model.vmap_rules import UnbatchableError
from fedloom.task import is_built_in
from fedloom.worker.trainers.capture import CompileError
from fedloom.worker.trainers.context import TrainingContext
from fedloom.worker.trainers.lockstep.draws import without_draws
from fedloom.worker.trainers.lockstep.effects import noting_effects
from fedloom.worker.trainers.lockstep.feed import StackedBatch
from fedloom.worker.trainers.lockstep.python_state import PythonState

log = logging.getLogger("fedloom")

#: Takes a part's inputs, the number of its examples and the weights. Gives a nest of tensors, and changes no argument.
PurePass = Callable[[Any, int, Sequence[Tensor]], Any]
#: As a `PurePass`, with any nest of tensors in place of the weights.
Traced = Callable[[Any, int, Any], Any]

_MAX_SHAPES = 512
#: A larger batch has too many shorter ones to keep a recording of each.
_LARGEST_WITH_SHORT_ONES = 64
#: The recordings kept for one shape. A loss branches on whether its batch has an ignored label.
_MAX_BRANCHES = 4


class _Recorded(NamedTuple):
    result: Any
    #: None if the pass cannot be replayed, for the reason in `obstacle`.
    recording: Recording | None
    obstacle: str


def _same_bits(one: Any, other: Any) -> bool:
    pairs = zip(flattened(one), flattened(other), strict=True)
    return all(((a == b) | ((a != a) & (b != b))).all() for a, b in pairs)


class Traces:
    def __init__(self, context: TrainingContext, algorithm: object) -> None:
        self._context = context
        # It alone knows the round, and could pass that on to the model in ways that `PythonState` cannot see.
        self._has_own_algorithm = not is_built_in(type(algorithm))
        #: By the signature of one client's batch, why its pass is not traced. Empty if it is.
        self._obstacles: dict[str, str] = {}
        self._recordings: dict[object, deque[Recording]] = {}
        #: The signatures for which a pass has called nothing with an effect, with the Python values of `_state`.
        self._effectless: set[str] = set()
        self._state: PythonState | None = None
        self._covers_rare_shapes = False

    def begin_stack(self, round: int) -> None:
        """A batch has about as many rare shapes as it has examples. Only a long run wins their recordings back."""
        self._covers_rare_shapes = self._context.job.client.batch_size < min(round, _LARGEST_WITH_SHORT_ONES + 1)
        self._forget_outdated()

    def _python_state(self) -> PythonState:
        task, module = self._context.task, self._context.model.module
        methods = [method for method in (task.forward, task.loss, task.count) if not is_built_in(method)]
        owners = [*methods, *module.modules(), *self._context.metrics.values()]
        return PythonState(owners, own=[*module.parameters(), *module.buffers()])

    def _forget_outdated(self) -> None:
        """Call it after the user's code has run, since a recording holds the Python values that its pass has read."""
        if self._state is None or self._state.has_changed():
            self._recordings.clear()
            self._effectless.clear()
            self._state = self._python_state()

    def covers(self, function: PurePass, part: StackedBatch, weights: Sequence[Tensor], is_whole: bool) -> bool:
        """Whether this pass is traced. `is_whole` says that it has all the rows of its stack."""
        compiles = self._compiles(part, is_whole)
        if not (compiles or (part.is_sliced and (self._covers_rare_shapes or self._is_common(part)))):
            return False
        kind = signature(part.inputs, skipped_dimensions=1)
        if kind not in self._obstacles:
            self._obstacles[kind] = self._find_obstacle(function, part, weights)
            if self._obstacles[kind]:
                log.debug("batched passes are not traced, since %s", self._obstacles[kind])
        if compiles and self._obstacles[kind]:
            raise UnbatchableError(f"client.compile cannot compile their batched pass: {self._obstacles[kind]}")
        return not self._obstacles[kind]

    def _is_common(self, part: StackedBatch) -> bool:
        return part.examples == self._context.job.client.batch_size and part.rows.start == 0 and part.rows.stop > 1

    def _compiles(self, part: StackedBatch, is_whole: bool) -> bool:
        """A compilation takes seconds, which only the commonest shapes win back."""
        return is_whole and self._context.compiled is not None and self._is_common(part)

    def _find_obstacle(self, function: PurePass, part: StackedBatch, weights: Sequence[Tensor]) -> str:
        """A trial on copies of two rows. A recording must give the very bits of a pass on other values."""
        if self._has_own_algorithm:
            return "the algorithm is not built in"
        inputs = map_tensors(lambda tensor: tensor[:2].expand(2, *tensor.shape[1:]).clone(), (part.inputs, weights))
        batch, others = map_tensors(lambda tensor: torch.empty_like(tensor).copy_(tensor.flip(0)), inputs)
        for tensor in others[: len(self._context.model.trained)]:
            tensor.mul_(0.9).add_(0.01)
        state = self._python_state()
        try:
            with draws_kept(), seeded(self._context.streams, 0):
                # This fills a model's caches, and raises what is the fault of the data.
                function(map_tensors(Tensor.clone, inputs[0]), part.examples, inputs[1])
                return self._compare(function, part.examples, inputs, (batch, others))
        finally:
            state.restore()

    def _compare(self, function: PurePass, examples: int, first: Any, second: Any) -> str:
        try:
            _, recording, obstacle = self._record(function, examples, first)
            if recording is None:
                return obstacle
            replayed = recording.replay(flattened(second)) if recording.fits(flattened(second)) else None
            expected = self._record(function, examples, second).result
        except Exception as error:
            if torch_private.is_out_of_memory(error):
                raise
            return str(error).partition("\n")[0] or "a pass cannot be recorded"
        return "" if replayed is not None and _same_bits(replayed, expected) else "a replay gives other values"

    def _record(self, function: Traced, examples: int, inputs: Any, is_step: bool = False) -> _Recorded:
        batch, weights = inputs
        state = self._python_state()
        recorder = Recorder(flattened(batch), flattened(weights)) if is_step else Recorder(flattened(inputs))
        kind = signature(batch, skipped_dimensions=1)
        # Watching the calls is slow, and the user's code cannot make them depend on the number of rows.
        watching: AbstractContextManager[list[str]] = nullcontext([]) if kind in self._effectless else noting_effects()
        with without_draws(self._context), watching as effects, recorder:
            result = function(batch, examples, weights)
        recording = recorder.finish(result)
        result = map_tensors(Tensor.detach, result)
        if effects:
            return _Recorded(result, None, f"a pass calls {effects[0]}()")
        if state.has_changed():
            return _Recorded(result, None, "a pass changes Python objects")
        self._effectless.add(kind)
        return _Recorded(result, recording, recorder.obstacle)

    def run(self, function: Traced, part: StackedBatch, state: Any, is_whole: bool, variant: object = None) -> Any:
        """The result of a pass that `covers` has accepted, or of a step around it.

        A step may change its `state`, and has a `variant`: all else that its kernels depend on.
        """
        if not part.is_sliced:  # a data set's code has run
            self._forget_outdated()
        tensors = flattened(part.inputs)
        compiles = self._compiles(part, is_whole)
        layouts = [(tensor.stride(), tensor.storage_offset()) for tensor in tensors]
        key = compiles, variant, signature(part.inputs), *layouts
        tensors += flattened(state)
        for known in self._recordings.get(key, ()):
            if known.fits(tensors):
                return known.replay(tensors)

        if compiles:
            recording = self._compiled(function, part, state, tensors, is_step=variant is not None)
            self._keep(key, recording)
            return recording.replay(tensors)
        recorded = self._record(function, part.examples, (part.inputs, state), is_step=variant is not None)
        self._keep(key, recorded.recording)
        return recorded.result

    def _compiled(
        self, function: Traced, part: StackedBatch, state: Any, inputs: Sequence[Tensor], is_step: bool
    ) -> Recording:
        def on_copies() -> _Recorded:
            return self._record(function, part.examples, (part.inputs, map_tensors(Tensor.clone, state)), is_step)

        recorded = on_copies()
        if recorded.recording is None:  # it may have filled a cache
            recorded = on_copies()
        recording, compiled = recorded.recording, self._context.compiled
        if recording is None or compiled is None:
            raise CompileError(f"since {recorded.obstacle}")
        return recording._replace(kernels=compiled.kernels(recording, inputs))

    def _keep(self, key: object, recording: Recording | None) -> None:
        if recording is None:
            return
        if len(self._recordings) == _MAX_SHAPES:
            self._recordings.clear()
        self._recordings.setdefault(key, deque(maxlen=_MAX_BRANCHES)).appendleft(recording)
