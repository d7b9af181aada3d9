"""A record of the torch calls that a function has made, from which some of its values can be computed again.

Only calls that are known to be pure are repeated, and only on the function's inputs and on tables of class weights.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedloom.model.tensors import tensors_in

#: Calls that draw no random numbers and change nothing. Operators go by their names without underscores.
_PURE = frozenset(
    """
    eq ne lt le gt ge and or xor invert logical_and logical_or logical_not isnan isinf isfinite isin any all
    add radd sub rsub mul rmul div truediv neg abs pow square sqrt exp log sign round relu sigmoid softmax log_softmax
    clamp clamp_min clamp_max where masked_fill sum mean count_nonzero argmax argmin amax amin
    getitem masked_select gather view view_as reshape reshape_as flatten squeeze unsqueeze transpose permute T mT
    expand expand_as contiguous clone detach cat stack roll pad ones_like zeros_like
    to type type_as float double half bfloat16 long int bool cpu cuda
    cross_entropy nll_loss mse_loss l1_loss binary_cross_entropy binary_cross_entropy_with_logits
    """.split()  # noqa: SIM905
)
#: Calls that make or move a table without changing its values.
_KEEP_A_TABLE = frozenset(("tensor", "as_tensor", "to", "type_as", "float", "double", "cpu", "cuda", "detach"))
#: Calls that tell the shape of a tensor, and those that tell its kind.
_SHAPE_QUERIES = frozenset(("shape", "size", "len", "numel", "nelement", "iter"))
_KIND_QUERIES = frozenset(
    ("ndim", "dim", "dtype", "device", "is_cuda", "is_cpu", "is_sparse", "is_floating_point", "is_complex")
)
#: Calls whose results have a shape that depends on the values.
_SHAPED_BY_VALUES = frozenset(
    ("nonzero", "argwhere", "unique", "unique_consecutive", "bincount", "repeat_interleave", "one_hot", "masked_select")
)
_OPERATORS_IN_PLACE = frozenset(("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow", "iand", "ior", "ixor"))


@dataclass(eq=False, slots=True)
class Node:
    """Where a tensor came from: an input, a tensor from outside the function, or a call on other nodes."""

    input: int | None = None
    outside: "weakref.ref[Tensor] | None" = None
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    #: Whether it follows from the inputs by pure calls, so that it can be computed for another batch.
    repeatable: bool = False
    #: Whether it owes nothing to the inputs, and may be a table of class weights.
    table: bool = False
    #: Whether a mask has decided its shape.
    masked: bool = False


class TableGone(Exception):
    """A table that the tape refers to has been replaced since."""


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name == "__get__":  # of a property, such as shape
        name = getattr(function.__self__, "__name__", "")
    return name[2:-2] if name.startswith("__") else name


def is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bool


def _is_shaped_by_values(name: str, args: tuple[Any, ...]) -> bool:
    """Whether the shape of a call's result depends on the values of its arguments."""
    if name == "getitem":
        indices = args[1] if isinstance(args[1], tuple) else [args[1]]
        for index in indices:
            if isinstance(index, slice) and any(isinstance(end, Tensor) for end in (index.start, index.stop)):
                return True
            if is_mask(index):
                return True
    return name in _SHAPED_BY_VALUES or (name == "where" and len(args) == 1)


def _replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """An argument, with `replace` applied to everything of that kind in it."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, list):
        return [_replaced(item, kind, replace) for item in value]
    if isinstance(value, tuple):
        return tuple(_replaced(item, kind, replace) for item in value)
    if isinstance(value, dict):
        return {key: _replaced(item, kind, replace) for key, item in value.items()}
    return value


class Tape:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        #: By a tensor's id. The references are weak, so that a function which works in chunks needs no more memory.
        self._nodes: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        #: The values of the nodes that `keep` has given.
        self.values: dict[Node, Tensor] = {}
        #: Whether Python code has seen the batch's values, and so may make other calls for another batch.
        self.read_values = False
        #: Whether a tensor other than a scalar was changed in place, which a node cannot show.
        self.changed_in_place = False
        for index, tensor in enumerate(inputs):
            self._add(tensor, Node(input=index, repeatable=True))

    def _add(self, tensor: Tensor, node: Node) -> Node:
        self._nodes[id(tensor)] = weakref.ref(tensor), node
        return node

    def _node(self, tensor: Tensor) -> Node:
        if id(tensor) in self._nodes:
            known, node = self._nodes[id(tensor)]
            if known() is tensor:  # or else a tensor that is gone had this id
                return node
        return self._add(tensor, Node(outside=weakref.ref(tensor), table=True))

    def keep(self, tensor: Tensor) -> Node:
        node = self._node(tensor)
        self.values[node] = tensor
        return node

    def record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = _name_of(function)
        operands = list(tensors_in((args, kwargs)))
        results = list(tensors_in(result))
        sources = [self._node(operand) for operand in operands]
        masked = any(source.masked for source in sources)

        in_place = name.endswith("_") or name in _OPERATORS_IN_PLACE or kwargs.get("inplace")
        if in_place or kwargs.get("out") is not None:
            self.changed_in_place |= any(tensor.ndim for tensor in operands)
        elif not results:
            is_harmless = name in _KIND_QUERIES or (name in _SHAPE_QUERIES and not masked)
            self.read_values |= bool(operands) and not is_harmless
        elif name in ("getitem", "masked_select") and args and is_mask(args[-1]):
            self._add(result, self._call(function, args, kwargs, sources, masked=True))
            return
        elif _is_shaped_by_values(name, args):
            self.read_values = True
        elif any(result is operand for operand in operands):  # as after a cast to the dtype that it has
            return
        elif isinstance(result, Tensor):
            self._add(result, self._call(function, args, kwargs, sources, masked))
            return
        for tensor in results:
            self._add(tensor, Node(masked=masked))

    def _call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], sources: list[Node], masked: bool
    ) -> Node:
        """`sources` are the nodes of the tensors among the arguments."""
        name = _name_of(function)
        stored_args, stored_kwargs = _replaced((args, kwargs), Tensor, self._node)
        node = Node(function=function, args=stored_args, kwargs=stored_kwargs, masked=masked)
        if name in _KEEP_A_TABLE and (not sources or sources[0].table):
            node.table = all(source.table or source.repeatable for source in sources)
        elif name == "getitem" and len(sources) == 2 and sources[0].table and not is_mask(args[-1]):
            node.repeatable = sources[1].repeatable  # each label's class weight
        elif name in _PURE and sources:
            node.repeatable = all(source.repeatable for source in sources)
        return node


class Replay:
    """The values of a tape's nodes for other inputs. Each is computed once, when it is first asked for."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._inputs = inputs
        self._values: dict[Node, Tensor] = {}

    def __getitem__(self, node: Node) -> Tensor:
        if node.input is not None:
            return self._inputs[node.input]
        if node.outside is not None:
            table = node.outside()
            if table is None:
                raise TableGone
            return table
        if node not in self._values:
            assert node.function is not None
            args, kwargs = _replaced((node.args, node.kwargs), Node, self.__getitem__)
            with torch.no_grad():
                self._values[node] = node.function(*args, **kwargs)
        return self._values[node]
