"""Faster passes through a model: `client.compile`, and `client.cuda_graphs`, which makes a pass one launch."""

import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.config.job import ClientSettings
from fedloom.errors import UnskippableError
from fedloom.model import torch_private
from fedloom.model.advice import cure_of
from fedloom.model.flat import FlatModel
from fedloom.model.recording import Kernels, Recording
from fedloom.model.tensors import map_tensors, moves_itself, tensors_in
from fedloom.system.start import no_collection

Output = TypeVar("Output")
_MAX_SHAPES = 32
#: In lockstep, each number of clients is a shape too.
_MAX_BATCHED_SHAPES = 128


class CompileError(UnskippableError):
    """A batched pass cannot be compiled. If its clients trained in another way, the bits might depend on the worker."""

    def __init__(self, why: str) -> None:
        super().__init__(f"client.compile cannot compile a batched pass, {why}. Or set client.lockstep: false.")


class Compiled:
    """The model under `torch.compile`.

    Kernels for dynamic shapes are tuned to the first shapes that a worker met, and so are their last bits. So a
    deterministic job compiles each shape apart, and runs a client's short last batch uncompiled.
    """

    def __init__(self, module: nn.Module, settings: ClientSettings) -> None:
        self._module = module
        self._settings = settings
        options: dict[str, Any] = {"deterministic": settings.deterministic}
        self._options = options
        self._kernels: dict[object, Kernels] = {}
        self._compiled: Any = torch.compile(module, dynamic=False if settings.deterministic else None, options=options)

    def run(self, forward: Callable[[nn.Module], Output], examples: int) -> Output:
        if not self._settings.deterministic:
            return forward(self._compiled)
        if examples < self._settings.batch_size:
            return forward(self._module)
        with torch_private.compiling_at_most(_MAX_SHAPES, _too_many_shapes):
            return forward(self._compiled)

    def kernels(self, recording: Recording, inputs: Sequence[Tensor]) -> Kernels:
        """A recording's kernels, compiled for inputs with these shapes and strides."""
        arguments = [*inputs, *recording.constants]
        key = recording.source, *map(_form_of, arguments)
        if key not in self._kernels:
            if len(self._kernels) == _MAX_BATCHED_SHAPES:
                raise CompileError(f"since it has compiled {_MAX_BATCHED_SHAPES} already. Pad batches to a few shapes")
            # In a loop that threads share, a label out of range would end the process, and not raise.
            options = self._options | {"cpp.threads": 1}
            try:
                self._kernels[key] = torch_private.compile_kernels(
                    recording.kernels, arguments, options, recording.changed
                )
            except Exception as error:
                said = str(error).strip().partition("\n")[0][:300]
                raise CompileError(f'since torch says "{said}". {cure_of(said) or "Remove the key"}') from error
        return self._kernels[key]


def _too_many_shapes() -> UnskippableError:
    return UnskippableError(
        f"client.compile has compiled the model {_MAX_SHAPES} times, once for each shape of batch. Pad batches "
        "to a few shapes, or set client.deterministic: false to compile once for all."
    )


#: Leaves gradients in the model, and gives any nest of tensors.
BackwardPass = Callable[[Any], Any]

_MAX_GRAPHS = 32
_MAX_KINDS = 1024


def _refusal(reason: str) -> UnskippableError:
    advice = "Change that, or remove the key."
    return UnskippableError(f"client.cuda_graphs cannot replay this task, since {reason}. {advice}")


def _not_opaque(leaf: Any) -> Any:
    """Refuse an object that hides its tensors. A replay would go on reading those of the captured batch."""
    if moves_itself(leaf):
        raise _refusal(f"its batches hold a {type(leaf).__name__}, and not tuples, dicts or dataclasses of tensors")
    return leaf


def _form_of(tensor: Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.dtype


def _host_streams() -> object:
    """The state of the CPU's random generators."""
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:], torch.get_rng_state().numpy().tobytes()


class _Graph:
    def __init__(self, model: FlatModel, work: BackwardPass, batch: Any, pool: Any) -> None:
        self._parameters = model.trained
        inputs = map_tensors(Tensor.clone, batch)
        self._inputs = list(tensors_in(inputs))
        self._graph = torch.cuda.CUDAGraph()
        try:
            # The link's thread may use the GPU meanwhile. Freeing an earlier run's graph would end the capture.
            with no_collection(), torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):
                self._outputs = work(inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error.__context__ or error).partition("\n")[0]
            raise _refusal(f"it waits for the GPU or copies to it, as .item() does ({cause})") from None
        self._trained = [parameter for parameter in self._parameters if parameter.grad is not None]
        self._gradients: Any = [parameter.grad for parameter in self._trained]

    def replay(self, batch: Any) -> Any:
        """Hands out copies, since the next replay of any graph writes over the originals."""
        for place, tensor in zip(self._inputs, tensors_in(batch), strict=True):
            place.copy_(tensor)
        self._graph.replay()
        for parameter in self._parameters:
            parameter.grad = None
        for parameter, gradient in zip(self._trained, torch_private.copy_each(self._gradients), strict=True):
            parameter.grad = gradient
        return map_tensors(Tensor.clone, self._outputs)


class Graphs:
    """The first batch of each kind runs plainly, which starts cuDNN and shows what a graph would miss."""

    def __init__(self, model: FlatModel) -> None:
        self._model = model
        self._pool = torch.cuda.graph_pool_handle()
        self._modules = list(model.module.modules())
        self._tried: set[object] = set()
        self._graphs: dict[object, _Graph] = {}

    def _buffers(self) -> list[Tensor]:
        tables = map(torch_private.own_buffers, self._modules)
        return [buffer for table in tables for buffer in table.values() if buffer is not None]

    def _kind_of(self, batch: Any, variant: object) -> object:
        """All that must be the same for one graph to serve."""
        form = repr(map_tensors(_form_of, batch, _not_opaque))
        addresses = tuple(tensor.data_ptr() for tensor in (*self._model.trained, *self._buffers()))
        return variant, form, self._model.module.training, addresses

    def run(self, work: BackwardPass, batch: Any, variant: object) -> Any:
        """`variant` tells apart calls in which `work` does different things."""
        kind = self._kind_of(batch, variant)
        if kind in self._tried and kind not in self._graphs and len(self._graphs) < _MAX_GRAPHS:
            self._graphs[kind] = _Graph(self._model, work, batch, self._pool)
        if kind in self._graphs:
            return self._graphs[kind].replay(batch)
        if kind in self._tried or len(self._tried) >= _MAX_KINDS:
            return work(batch)
        outputs = self._try(work, batch)
        self._tried.add(kind)
        return outputs

    def _try(self, work: BackwardPass, batch: Any) -> Any:
        streams = _host_streams()
        buffers = self._buffers()
        outputs = work(batch)
        if _host_streams() != streams:
            raise _refusal("it draws random numbers on the CPU")
        if list(map(id, self._buffers())) != list(map(id, buffers)):
            raise _refusal("it assigns a new tensor to a buffer, where it could write in place")
        return outputs
