"""Optimizers by name, and their state as named tensors."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedloom.config.training import ClientOptimizer, ServerOptimizer
from fedloom.errors import InputError, suggest
from fedloom.model import torch_private
from fedloom.model.tensors import Tensors


class FedAdam(torch.optim.Optimizer):
    """Reddi et al. 2021, Adaptive Federated Optimization. Unlike Adam it corrects no bias, and v starts at τ².

    With the mean delta Δ: m ← β₁m + (1 − β₁)Δ, v ← β₂v + (1 − β₂)Δ², and the weights fall by lr·m / (√v + τ).
    """

    def __init__(
        self, params: Iterable[Tensor], lr: float = 0.01, betas: tuple[float, float] = (0.9, 0.99), tau: float = 1e-3
    ) -> None:
        if not (lr >= 0 and tau > 0 and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError(f"needs lr >= 0, tau > 0 and betas in [0, 1), not {lr}, {tau} and {betas}")
        super().__init__(params, {"lr": lr, "betas": betas, "tau": tau})

    def _advance(self, v: Tensor, square: Tensor, beta2: float) -> None:
        v.lerp_(square, 1 - beta2)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            tau = group["tau"]
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state.update(m=torch.zeros_like(parameter), v=torch.full_like(parameter, tau**2))
                state["m"].lerp_(parameter.grad, 1 - beta1)
                self._advance(state["v"], parameter.grad.square(), beta2)
                parameter.addcdiv_(state["m"], state["v"].sqrt().add_(tau), value=-group["lr"])


class FedYogi(FedAdam):
    """As FedAdam, with v ← v − (1 − β₂)·Δ²·sign(v − Δ²)."""

    def _advance(self, v: Tensor, square: Tensor, beta2: float) -> None:
        v.addcmul_(square, (v - square).sign_(), value=beta2 - 1)


class FedAdagrad(FedAdam):
    """As FedAdam, with v ← v + Δ²."""

    def __init__(self, params: Iterable[Tensor], lr: float = 0.01, beta1: float = 0.0, tau: float = 1e-3) -> None:
        super().__init__(params, lr, (beta1, 0.0), tau)

    def _advance(self, v: Tensor, square: Tensor, beta2: float) -> None:
        v.add_(square)


_TORCH = {
    name.lower(): cls
    for name, cls in vars(torch.optim).items()
    if inspect.isclass(cls) and issubclass(cls, Optimizer) and cls is not Optimizer
}
_ALL: dict[str, Any] = _TORCH | {"fedadam": FedAdam, "fedyogi": FedYogi, "fedadagrad": FedAdagrad}
#: These treat each value on its own, and so can step on slices of tensors, or on several clients' tensors at once.
ELEMENTWISE = ("adadelta", "adagrad", "adam", "adamax", "adamw", "asgd", "nadam", "radam", "rmsprop", "rprop", "sgd")
_SGD_EXTRAS = ("momentum", "weight_decay", "maximize", "fused")
_NOT_ON_SERVER = {"lbfgs": "it needs to evaluate the loss itself", "sparseadam": "it needs sparse gradients"}
#: The usual ones, for which it is worth going around torch's guards. Those would import its compiler.
_UNGUARDED = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class _PlainSgd(torch.optim.SGD):
    """SGD without `_SGD_EXTRAS`. Making one does not import torch's compiler."""

    add_param_group = torch_private.unguarded_add_param_group


def _is_plain(settings: Mapping[str, Any]) -> bool:
    return not any(map(settings.get, _SGD_EXTRAS))


@cache
def arguments_of(name: str) -> dict[str, Any]:
    """The optimizer's arguments, with their defaults."""
    parameters = inspect.signature(_ALL[name]).parameters
    return {key: parameter.default for key, parameter in parameters.items() if key != "params"}


def build(spec: ClientOptimizer, parameters: Sequence[Tensor]) -> Optimizer:
    options = {key: tuple(value) if isinstance(value, list) else value for key, value in spec.options.items()}
    kind: Any = _PlainSgd if spec.name == "sgd" and _is_plain(options) else _ALL[spec.name]
    try:
        if kind in _UNGUARDED:
            return torch_private.build_unguarded(kind, parameters, options)
        return kind(parameters, **options)
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        raise InputError(f"the optimizer {spec.name} refuses its settings or the model: {error}") from None


def _may_skip_guards(optimizer: Optimizer) -> bool:
    """Until the compiler is loaded, nothing is compiled, and so the guards around `step` have nothing to do."""
    if type(optimizer) not in _UNGUARDED or torch_private.compiler_is_loaded():
        return False
    return not torch_private.step_is_watched(optimizer)


def _is_bare_sgd(optimizer: Optimizer) -> bool:
    """Whether it is plain SGD with one rate and no hooks."""
    group, *others = optimizer.param_groups
    is_plain_sgd = type(optimizer) is _PlainSgd and not others and _is_plain(group)
    return is_plain_sgd and not torch_private.step_is_watched(optimizer)


def only_subtracts(optimizer: Optimizer) -> bool:
    """Whether a step takes each gradient from its parameter, and does nothing else."""
    return _is_bare_sgd(optimizer) and optimizer.param_groups[0]["lr"] == 1


def step(optimizer: Optimizer) -> None:
    """`optimizer.step()`. Plain SGD with no hooks skips torch's wrappers, a twentieth of a small model's time."""
    if _is_bare_sgd(optimizer):
        group = optimizer.param_groups[0]
        trained = [parameter for parameter in group["params"] if parameter.grad is not None]
        if set(map(type, trained)) == {nn.Parameter}:  # no sharded tensor, or other subclass
            with torch.set_grad_enabled(False):  # quicker than no_grad
                torch_private.add_each(trained, [parameter.grad for parameter in trained], alpha=-group["lr"])
            return
    try:
        if _may_skip_guards(optimizer):
            torch_private.step_unguarded(optimizer)
        else:
            optimizer.step()
    except (RuntimeError, ValueError) as error:
        if "sparse" not in str(error).lower():
            raise
        raise InputError(
            f"the optimizer {type(optimizer).__name__} does not fit the model's gradients ({error!s:.120}). Sparse "
            "ones need sgd with no weight_decay, and sparseadam takes no others. Give embeddings sparse=False."
        ) from None


def _is_like(value: Any, usual: tuple[Any, ...]) -> bool:
    """Whether `value` has as many numbers as the default. It may keep a default's None, as in Adafactor's `eps`."""
    if not (isinstance(value, list | tuple) and len(value) == len(usual)):
        return False
    return all(isinstance(one, int | float) or one is default for one, default in zip(value, usual, strict=True))


def check(spec: ClientOptimizer, key: str) -> None:
    """Refuse an unknown optimizer, argument or value. `key` is its place in the job."""
    on_server = isinstance(spec, ServerOptimizer)
    if spec.name in _ALL.keys() - _TORCH.keys() and not on_server:
        raise InputError(f"{key}: {spec.name} is a server optimizer. Put it under server.optimizer.")
    if spec.name not in _ALL:
        raise InputError(f"{key}: unknown optimizer '{spec.name}'. {suggest(spec.name, _ALL if on_server else _TORCH)}")
    if on_server and spec.name in _NOT_ON_SERVER:
        raise InputError(f"{key}: {spec.name} cannot run on the server, since {_NOT_ON_SERVER[spec.name]}")
    defaults = arguments_of(spec.name)
    for argument, value in spec.options.items():
        if argument not in defaults:
            hint = "Did you mean 'lr'?" if "rate" in argument else suggest(argument, defaults)
            if argument.endswith(")"):  # Inside braces, the comma of (0.9, 0.99) begins another key.
                hint = "Write several numbers in square brackets, as in [0.9, 0.99]."
            raise InputError(f"unknown key '{key}.{argument}': {spec.name} has no such argument. {hint}")
        usual = defaults[argument]
        if isinstance(usual, int | float) and not isinstance(value, int | float):
            wanted = "true or false" if isinstance(usual, bool) else "a number"
            raise InputError(f"{key}.{argument}: should be {wanted}, not {value!r}")
        if isinstance(usual, tuple) and not _is_like(value, usual):
            wanted = f"{len(usual)} numbers in square brackets, as in {list(usual)}"
            raise InputError(f"{key}.{argument}: should be {wanted}, not {value!r:.80}")
    try:
        build(spec, [nn.Parameter(torch.zeros(1, 1))])
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def export_state(optimizer: Optimizer, names: Sequence[str]) -> Tensors:
    """The state as "parameter name/key". Not a copy."""
    exported = {}
    for name, parameter in zip(names, optimizer.param_groups[0]["params"], strict=True):
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor) and value.is_sparse:
                raise InputError(f"the optimizer's state for {name} is sparse and cannot be kept. Use sparse=False.")
            if value is not None:
                exported[f"{name}/{key}"] = value if isinstance(value, Tensor) else torch.tensor(value)
    return exported


def import_state(optimizer: Optimizer, names: Sequence[str], exported: Mapping[str, Tensor]) -> None:
    """Give a new optimizer a copy of this state. `load_state_dict` would round scalars to a bf16 model's dtype."""
    group = optimizer.param_groups[0]
    parameters = dict(zip(names, group["params"], strict=True))
    scalars_on_device = group.get("fused") or group.get("capturable")
    for path, tensor in exported.items():
        name, _, key = path.rpartition("/")
        parameter = parameters[name]
        value: Tensor | int
        if not tensor.is_floating_point():  # SparseAdam counts in Python
            value = int(tensor)
        elif key in ("step", "mu_product") and not scalars_on_device:
            value = tensor.to("cpu", copy=True)
        elif tensor.shape == parameter.shape:
            value = torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)
        else:
            value = tensor.to(parameter.device, copy=True)
        optimizer.state[parameter][key] = value
