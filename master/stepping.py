"""The plain step of a large model, taken chunk by chunk on a thread of its own.

Each chunk of the round's sum gets its last addition and is subtracted while it is in the cache. Sessions send the
chunks that are done while the next ones are made. It begins only when every upload is whole and checked, so a transfer
that fails has changed nothing.
"""

import threading
from collections.abc import Iterable, Iterator

from torch import Tensor

from fedloom.aggregation.part import DELTA
from fedloom.algorithm import Server, Upload, replaces
from fedloom.errors import explain
from fedloom.model.tensors import Tensors
from fedloom.plan import Plan
from fedloom.transport.link import CHUNK_BYTES

#: With fewer chunks, the thread costs more than it saves.
_FEWEST_CHUNKS = 3


def can_stream(plan: Plan, server: Server) -> bool:
    """Whether this round's step only subtracts the mean, and nothing needs the new parameters whole right away."""
    parameters = server.state.get(DELTA)
    if parameters is None or parameters.nbytes < _FEWEST_CHUNKS * CHUNK_BYTES or not parameters.is_cpu:
        return False
    if plan.download or plan.buffering or not plan.reducer.gives_plain_mean:
        return False
    if replaces(plan.algorithm, "update", "broadcast", "message", "models", "select", "recount_states"):
        return False
    is_their_mean = plan.uploads(server.round).get(DELTA) == Upload(len(parameters), dtype=parameters.dtype)
    return is_their_mean and server._prepare_step()


class StreamedStep:
    def __init__(self, parameters: Tensor, mean: Iterable[tuple[slice, Tensor]]) -> None:
        """`mean` gives the link's chunks, in order."""
        self._parameters = parameters
        self._changed = threading.Condition()
        #: How many of the parameters are final.
        self._done = 0
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._step, args=(mean,), name="fedloom-step")
        self._thread.start()

    def _step(self, mean: Iterable[tuple[slice, Tensor]]) -> None:
        try:
            for place, delta in mean:
                self._parameters[place].detach().sub_(delta)
                with self._changed:
                    self._done = place.stop
                    self._changed.notify_all()
        except Exception as error:
            with self._changed:
                self._error = explain(error, "the server's step")
                self._changed.notify_all()

    def _wait_for(self, count: int) -> int:
        """Gives how many parameters are final, once that is at least `count`."""
        with self._changed:
            self._changed.wait_for(lambda: self._done >= count or self._error)
            if self._error:
                raise self._error
            return self._done

    def wait(self) -> None:
        self._thread.join()
        if self._error:
            raise self._error

    def parts(self, tensors: Tensors) -> Iterator[Tensors]:
        """A broadcast in its order, each part as soon as it is final. A link sends them as it would the whole."""
        for name, tensor in tensors.items():
            if name != DELTA:
                yield {name: tensor}
                continue
            sent = 0
            while sent < len(tensor):
                done = self._wait_for(sent + 1)
                yield {name: tensor[sent:done]}
                sent = done
