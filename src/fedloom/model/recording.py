"""Recording the kernels that a function of tensors runs, to run them again without its Python, vmap or autograd.

`make_fx` records the same. But it imports torch's compiler, which takes longer than most small jobs could win back,
and it cannot go on where the function reads a truth value.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from fedloom.model import torch_private
from fedloom.model.batched import flattened, refilled
from fedloom.model.tensors import map_tensors

aten = torch.ops.aten
#: Takes tensors, and gives a sequence of tensors.
Kernels = Callable[..., Sequence[Tensor]]


class Recording(NamedTuple):
    #: Takes the inputs and then the constants. Gives the result's tensors.
    kernels: Kernels
    #: Its code, which is equal for equal kernels.
    source: str
    #: The other tensors that the function has used, such as frozen weights. They are not copies.
    constants: list[Tensor]
    #: The result, with a placeholder for each tensor.
    form: Any
    #: The truth values that the function has read, and so may have branched on.
    truths: list[bool]
    #: Takes what `kernels` does, changes none of it, and gives the tensors behind those values.
    conditions: Kernels
    #: The places of the inputs that the function changes.
    changed: list[int]

    def fits(self, inputs: Sequence[Tensor]) -> bool:
        """Whether the function would branch as it did, for inputs with the recorded shapes and strides."""
        try:
            with torch.set_grad_enabled(False):  # quicker than no_grad
                return list(map(bool, self.conditions(*inputs, *self.constants))) == self.truths
        except (RuntimeError, IndexError) as error:  # An earlier branch may differ. If not, the function raises too.
            if torch_private.is_out_of_memory(error):
                raise
            return False

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        """The function's result, for inputs that fit."""
        with torch.set_grad_enabled(False):
            return refilled(self.form, self.kernels(*inputs, *self.constants))


class _UnrecordableError(Exception):
    """A kernel that a replay could not repeat."""


def _memory_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _shape_follows_values(operator: Any, args: Any) -> bool:
    if operator is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in operator.tags


class Recorder(torch_private.DispatchMode):
    """Sees each kernel beneath vmap, autograd and autocast. It never stops the function, but may find an `obstacle`.

    While it watches, torch picks other kernels for a few functions. A replay has the bits of such a watched run.
    """

    def __init__(self, inputs: Sequence[Tensor], state: Sequence[Tensor] = ()) -> None:
        """`state` are further inputs. The function may change them, once it has read its last truth value."""
        super().__init__()
        #: Why the function cannot be replayed, if it cannot.
        self.obstacle = ""
        self._graph = fx.Graph()
        self._nodes = WeakIdKeyDictionary()
        self._versions: list[tuple[Tensor, int]] = []
        self._constants: list[Tensor] = []
        self._read: list[tuple[fx.Node, bool]] = []
        self._input_memory = set(map(_memory_of, (*inputs, *state)))
        self._memory = set(self._input_memory)
        self._state = range(len(inputs), len(inputs) + len(state))
        self._state_memory = set(map(_memory_of, state))
        self._has_changed_state = False
        #: The memory behind each node's tensor, and that which each kernel writes to.
        self._held: dict[fx.Node, StorageWeakRef] = {}
        self._written: dict[fx.Node, set[StorageWeakRef]] = {}
        self._first = self._graph.call_function(tuple)  # marks the end of the arguments
        for tensor in (*inputs, *state):
            if tensor in self._nodes:
                self.obstacle = "a batch holds one tensor twice"
            self._add_argument(tensor)

    def _add_argument(self, tensor: Tensor) -> None:
        with self._graph.inserting_before(self._first):
            self._nodes[tensor] = self._graph.placeholder(f"argument_{len(self._versions)}")
        self._held[self._nodes[tensor]] = _memory_of(tensor)
        self._versions.append((tensor, torch_private.version(tensor)))

    def _node_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            if _memory_of(value) in self._memory:
                self.obstacle = "a pass reaches a tensor's memory other than through torch's operations"
            self._constants.append(value)
            self._add_argument(value)
        return self._nodes[value]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if not self.obstacle:
            try:
                self._note(operator, args, kwargs, result, is_plain=set(types) <= {Tensor, nn.Parameter})
            except (_UnrecordableError, RuntimeError):  # the latter is for a sparse tensor, which has no storage
                self.obstacle = f"{operator} cannot be recorded"
        return result

    def _note(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any, is_plain: bool) -> None:
        if operator is torch_private.READ_VALUE and isinstance(result, bool):
            if self._has_changed_state:
                raise _UnrecordableError
            self._read.append((self._graph.call_function(aten.clone.default, (self._node_of(args[0]),)), result))
            return
        if not is_plain or operator.namespace not in ("aten", "fedloom"):
            raise _UnrecordableError
        if kwargs.get("generator") is not None or _shape_follows_values(operator, args):
            raise _UnrecordableError
        if operator is aten.as_strided.default and _memory_of(args[0]) in self._input_memory:
            raise _UnrecordableError  # its offset would not hold for an input that lies elsewhere in its memory
        if operator is aten.lift_fresh.default:  # `torch.tensor` has made it, and the function may yet change it
            operator, args = aten.clone.default, (result.clone(),)
        nodes = fx.node.map_aggregate((args, kwargs), self._node_of)
        node = self._graph.call_function(operator, *nodes)
        self._written[node] = set(map(_memory_of, flattened(torch_private.written_by(operator, args, kwargs))))
        self._has_changed_state |= bool(self._written[node] & self._state_memory)
        self._add_result(result, node)

    def _add_result(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._memory.add(_memory_of(result))
            self._held[node] = _memory_of(result)
            self._nodes[result] = node
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self._add_result(item, self._graph.call_function(getitem, (node, index)))
        elif result is not None:
            raise _UnrecordableError

    def finish(self, result: Any) -> Recording | None:
        """`result` is what the function gave: any nest of tensors. None if there is an obstacle."""
        outputs = [] if self.obstacle else [self._node_of(tensor) for tensor in flattened(result)]
        changed = [at for at, (tensor, was) in enumerate(self._versions) if torch_private.version(tensor) != was]
        if any(at not in self._state for at in changed):
            self.obstacle = "a pass changes its batch, a parameter or another tensor that is no buffer"
        if self.obstacle:
            return None
        self._graph.erase_node(self._first)
        leading = self._leading_to_truths()
        conditions, _ = _function_of(self._graph_of(leading))
        self._graph.output(tuple(outputs))
        self._drop_idle_kernels(leading)
        kernels, source = _function_of(self._graph)
        placeholder = torch.empty(0)
        form = map_tensors(lambda _: placeholder, result)
        truths = [truth for _, truth in self._read]
        return Recording(kernels, source, self._constants, form, truths, conditions, changed)

    def _leading_to_truths(self) -> set[fx.Node]:
        """The few kernels that lead to the truth values. A replay runs them first, since it cannot take a step back."""
        needed = {node for node, _ in self._read}
        memory: set[StorageWeakRef] = set()
        for node in reversed(self._graph.nodes):
            if node in needed or node.op == "placeholder" or self._written.get(node, set()) & memory:
                needed.update((node, *node.all_input_nodes))
                memory.update(self._held[one] for one in node.all_input_nodes if one in self._held)
        return needed

    def _graph_of(self, needed: set[fx.Node]) -> fx.Graph:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in filter(needed.__contains__, self._graph.nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node, _ in self._read))
        return graph

    def _drop_idle_kernels(self, leading: set[fx.Node]) -> None:
        """Those that only serve the conditions, and autograd's aliases. A small model's kernel is mostly its call."""
        reshapes_in_place = any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in self._written)
        for node in reversed(self._graph.nodes):
            if node.target is aten.detach.default and not reshapes_in_place:
                node.replace_all_uses_with(node.all_input_nodes[0])
                self._graph.erase_node(node)
            elif node in leading and node.op != "placeholder" and not (node.users or self._written.get(node)):
                self._graph.erase_node(node)


def _function_of(graph: fx.Graph) -> tuple[Kernels, str]:
    """With its source. A GraphModule would keep each source for as long as the process lives."""
    code = graph.python_code("self")
    exec(code.src, code.globals)
    return partial(code.globals["forward"], None), code.src
