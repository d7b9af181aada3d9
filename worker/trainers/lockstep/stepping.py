"""A stack's steps, from its batches to its new weights."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from fedloom.evaluation.metrics import Reading, Totals
from fedloom.model.cpu_linear import GradientTerm, deferred_products
from fedloom.worker.trainers.lockstep.feed import StackedBatch
from fedloom.worker.trainers.lockstep.stack import PureResult, Stack
from fedloom.worker.trainers.lockstep.steps import Adjustment, OneOptimizer, OwnOptimizers, Sgd, StepState
from fedloom.worker.trainers.lockstep.traces import Traces

#: Gives the context in which a part's pass runs, if it may draw random numbers.
Untraced = Callable[[StackedBatch], AbstractContextManager[None]]


class _Unfinished(NamedTuple):
    """A step whose pass is done."""

    result: PureResult
    products: list[GradientTerm]


class Stepper:
    def __init__(
        self, stack: Stack, state: StepState, adjustment: Adjustment, totals: Sequence[Totals], traces: Traces
    ) -> None:
        """Each client's metrics are added to its `totals`."""
        self._stack = stack
        self._state = state
        self._adjustment = adjustment
        self._totals = totals
        self._traces = traces

    def _is_whole(self, rows: slice) -> bool:
        return rows == slice(0, len(self._totals))

    def _state_of(self, rows: slice) -> StepState:
        return self._state if self._is_whole(rows) else self._state.of_rows(rows)

    def _is_traced(self, part: StackedBatch, state: StepState) -> bool:
        return self._traces.covers(self._stack.pure_pass, part, state.weights, self._is_whole(part.rows))

    # With an optimizer of torch's, which steps on all rows at once. Only the passes are traced.

    def step_with(
        self, optimizer: OneOptimizer | OwnOptimizers, parts: Sequence[StackedBatch], untraced: Untraced
    ) -> None:
        stack = self._stack
        found = []
        for part in parts:
            state = self._state_of(part.rows)
            if self._is_traced(part, state):
                result = self._traces.run(stack.pure_pass, part, state.weights, self._is_whole(part.rows))
                found.append(stack.settle(result, state.weights, self._totals[part.rows], untraced(part)))
            else:
                with untraced(part):
                    found.append(stack.gradients(part, self._totals))
        active = parts[-1].rows.stop
        gradients = stack.joined(found)
        self._adjustment.apply(gradients, self._state_of(slice(0, active)))
        optimizer.step(gradients, active)

    # With SGD, a part's whole step is one function of its batch and its state, and is traced as one.

    def descend(self, sgd: Sgd, parts: Sequence[StackedBatch], untraced: Untraced) -> None:
        for part in parts:
            state = self._state_of(part.rows)
            if self._is_traced(part, state):
                self._descend_traced(sgd, part, state, untraced)
                continue
            with untraced(part), self._deferring(sgd, state) as products:
                gradients = self._stack.gradients(part, self._totals)
            self._update(sgd, state, gradients, products)

    def _descend_traced(self, sgd: Sgd, part: StackedBatch, state: StepState, untraced: Untraced) -> None:
        def step(inputs: Any, examples: int, state: StepState) -> Reading | _Unfinished:
            with self._deferring(sgd, state) as products:
                result = self._stack.pure_pass(inputs, examples, state.weights)
            reading = result.computed.reading
            if reading is None or self._adjustment.reads_values(result.gradients, state):
                return _Unfinished(result, products)
            self._stack.keep_buffers(result, state.weights)
            self._update(sgd, state, result.gradients, products)
            return reading

        totals = self._totals[part.rows]
        variant = sgd, self._adjustment
        done = self._traces.run(step, part, state, self._is_whole(part.rows), variant)
        if isinstance(done, Reading):
            done.add_rows(totals)
        else:
            gradients = self._stack.settle(done.result, state.weights, totals, untraced(part))
            self._update(sgd, state, gradients, done.products)

    def _deferring(self, sgd: Sgd, state: StepState) -> AbstractContextManager[list[GradientTerm]]:
        is_linear = sgd.is_plain and self._adjustment == Adjustment()
        return deferred_products(state.weights) if is_linear else nullcontext([])

    def _update(self, sgd: Sgd, state: StepState, gradients: Any, products: Sequence[GradientTerm]) -> None:
        gradients = self._stack.joined([gradients])
        self._adjustment.apply(gradients, state)
        sgd.step(gradients, products, state)
