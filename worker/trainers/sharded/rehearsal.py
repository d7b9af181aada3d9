"""What tensor parallelism would do to a model, found by acting out one rank's pass on the whole model.

Between a column cut and the next row cut, a rank has only its slice of the activations. That is right only if the
code there treats each slice apart, and takes nothing that needs a gradient from outside but whole parameters.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge


class UncuttableError(Exception):
    """Says why the cuts would change what the model computes."""


def rehearse(
    model: Any, columns: Sequence[nn.Module], rows: Sequence[nn.Module], ranks: int
) -> tuple[set[str], set[str]]:
    """The names of the trained parameters that are used between the cuts, and of those used outside them.

    Both are empty for a model that needs other input than token ids.
    """
    names = {module: name for name, module in model.named_modules()}
    whole: dict[nn.Module, list[Tensor]] = defaultdict(list)
    between: list[Tensor] = []
    outside: list[Tensor] = []
    joined: list[Tensor] = []

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        whole[layer].append(inputs[0].clone())

    def enter(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        outside.append(output)
        return output.detach().chunk(ranks, dim=-1)[-1].clone(memory_format=torch.contiguous_format)

    def leave(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        between.append(inputs[0])
        expected = whole[layer].pop(0)
        if not _alike(inputs[0].detach(), expected.chunk(ranks, dim=-1)[-1]):
            raise UncuttableError(f"the input of {names[layer]} cannot be computed from one rank's slice")
        joined.append(expected.requires_grad_())  # It stands for all that is trained in earlier layers.
        return expected

    try:
        with torch.no_grad():
            _run(model, [layer.register_forward_pre_hook(record) for layer in rows])
    except Exception:  # Each architecture has its own error for an input that it lacks.
        return set(), set()
    try:
        with torch.enable_grad():
            hooks = [layer.register_forward_hook(enter) for layer in columns]
            hooks += [layer.register_forward_pre_hook(leave) for layer in rows]
            outside.append(_run(model, hooks))
    except (RuntimeError, ValueError, IndexError) as error:
        raise UncuttableError(f"its layers cannot run on one rank's slice ({error})") from None
    inner = _graph(between)
    outer = _graph(outside)
    if any(get_gradient_edge(tensor).node in inner for tensor in joined):
        raise UncuttableError("whole activations reach a rank's slice by a way that the plan does not cut")
    trained = {get_gradient_edge(own).node: name for name, own in model.named_parameters() if own.requires_grad}
    return {trained[node] for node in inner & trained.keys()}, {trained[node] for node in outer & trained.keys()}


def _run(model: Any, hooks: list[Any]) -> Tensor:
    """A pass over a few tokens, without dropout. It removes the hooks, and leaves the model as it was."""
    with ExitStack() as undo:
        for hook in hooks:
            undo.callback(hook.remove)
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        undo.enter_context(torch.random.fork_rng(devices=[]))
        ids = torch.arange(4, device=model.device).unsqueeze(0)
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)[0]


def _alike(found: Tensor, expected: Tensor) -> bool:
    tolerance = max(1e-4, torch.finfo(expected.dtype).eps) * expected.float().norm()
    if found.shape != expected.shape:
        return False
    differs = (found.float() - expected.float()).norm() > tolerance  # false for NaN, which proves nothing
    return not differs


def _graph(tensors: Iterable[Tensor]) -> set[Node]:
    """What a backward pass from `tensors` would reach. It runs no such pass, as gradients take memory."""
    reached = set()
    waiting = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in reached:
            reached.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return reached
