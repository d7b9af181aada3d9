"""Every use of a private interface of torch. Its test fails when a release of torch changes one."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

BatchNorm = nn.modules.batchnorm._BatchNorm
#: Inside, a subclass's `__torch_function__` is not called.
without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
#: Inside, no `__torch_function__` is called, of a subclass or of a mode.
without_function_dispatch = torch._C.DisableTorchFunction
#: Inside, operations do not pass through the innermost transform of `torch.func`.
outside_transform = temporarily_pop_interpreter_stack
#: The attribute under which `torch.compile` keeps the module that it wraps.
COMPILED_MODULE = "_orig_mod"
#: torch's guard around this method imports its compiler, which takes almost as long as importing torch.
unguarded_add_param_group = inspect.unwrap(torch.optim.SGD.add_param_group)
#: The kernel behind `item()` and `bool()`.
READ_VALUE = torch.ops.aten._local_scalar_dense.default


class DispatchMode(TorchDispatchMode):
    """A mode that sees each kernel, and does not import the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def kernels_are_watched() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator of aten says that it changes."""
    declared = operator._schema.arguments
    given = dict(zip((one.name for one in declared), args, strict=False)) | kwargs
    return [given.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write]


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` for matrices, with no gradient. The kernel reads a weight that lies by rows or by columns."""
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(
        input, weight, None if bias is None else bias.contiguous(), "none", [], ""
    )


def compile_kernels(
    kernels: Callable[..., Any], arguments: Sequence[Tensor], options: dict[str, Any], changed: Collection[int] = ()
) -> Any:
    """`torch.compile` for a function that only calls operators. What it gives checks no argument's shape.

    `changed` has the places of the arguments that the function writes to.
    """
    from torch._inductor import compile as compile_graph
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch.no_grad():
        copies = [tensor.detach().clone() if at in changed else tensor.detach() for at, tensor in enumerate(arguments)]
        return compile_graph(make_fx(lambda *tensors: kernels(*tensors))(*copies), list(copies), options)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table of buffers, with those that are None. Not a copy."""
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def non_persistent(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def version(tensor: Tensor) -> int:
    """Rises with each operation in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def add_each(tensors: Sequence[Any], others: Sequence[Any], alpha: float) -> None:
    torch._foreach_add_(tensors, others, alpha=alpha)  # type: ignore[call-overload]


def copy_each(tensors: Sequence[Any]) -> Sequence[Tensor]:
    """Copies of the tensors, made in one kernel launch."""
    return torch._foreach_mul(tensors, 1)  # type: ignore[call-overload]


def copy_each_to(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


def transform_level() -> int | None:
    """The level of the innermost transform of `torch.func` that is running."""
    return torch._C._functorch.maybe_current_level()


def rows_of(tensor: Tensor, level: Any) -> Tensor | None:
    """The values that a tensor stands for under this vmap, as rows. None if it is the same for all rows."""
    rows, dim = torch._C._functorch._unwrap_batched(tensor, level)
    if dim is None:
        return None
    return rows if dim == 0 else rows.movedim(dim, 0)


def as_batched(rows: Tensor, dim: int, level: Any) -> Tensor:
    return torch._C._functorch._add_batch_dim(rows, dim, level)


def behind(tensor: Tensor) -> Tensor:
    """Under vmap, the values of all rows, in any order. Otherwise the tensor itself."""
    return torch._C._functorch.get_unwrapped(tensor) if torch._C._functorch.is_batchedtensor(tensor) else tensor


def end_loader_processes(batches: Any) -> None:
    """`batches` is a `DataLoader`'s iterator, which would otherwise end its processes only when it is collected."""
    batches._shutdown_workers()


def step_is_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether anything waits for `step()`: a hook, or the wrapper that a learning-rate scheduler puts around it."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer)
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def build_unguarded(kind: Any, parameters: Sequence[Tensor], options: dict[str, Any]) -> torch.optim.Optimizer:
    """`kind(parameters, **options)`, without importing the compiler."""
    optimizer = kind.__new__(kind)
    optimizer.add_param_group = partial(inspect.unwrap(kind.add_param_group), optimizer)
    try:
        optimizer.__init__(parameters, **options)
    finally:
        del optimizer.add_param_group
    return optimizer


def step_unguarded(optimizer: torch.optim.Optimizer) -> None:
    """`optimizer.step()`, without its hooks and without importing the compiler."""
    with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
        inspect.unwrap(type(optimizer).step)(optimizer)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator raises a plain RuntimeError, which only its text tells from others."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def is_from_a_collective(error: BaseException) -> bool:
    """gloo raises a plain RuntimeError, which only the path of its source file tells from others."""
    from_gloo = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    return from_gloo or isinstance(error, torch.distributed.DistError)


def set_deterministic_mode(mode: int) -> None:
    """As `torch.set_deterministic_debug_mode`, which takes a second to import the compiler and tell it too."""
    torch._C._set_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def tensor_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """The tables of the hooks that wait for its gradient. Not copies."""
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


def has_gradient_hooks(module: nn.Module) -> bool:
    """Whether a hook waits for the gradient of any of its layers or parameters."""
    layers = any(layer._backward_hooks or layer._backward_pre_hooks for layer in module.modules())
    return layers or any(map(tensor_hooks, module.parameters()))


#: The attribute in which a module holds its buffers.
BUFFER_TABLE = "_buffers"


def has_hooks(module: nn.Module) -> bool:
    """Whether a pass or a step calls any hook: one of this module's, or one for all modules or optimizers."""
    for_modules = nn.modules.module._has_any_global_hook()
    for_optimizers = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    forward = any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())
    return bool(for_modules or for_optimizers or forward or has_gradient_hooks(module))


@contextmanager
def hooks_suspended(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Inside, a backward pass calls none of these tensors' own hooks."""
    kept = [(table, dict(table)) for tensor in tensors for table in tensor_hooks(tensor)]
    for table, _ in kept:
        table.clear()  # in place, since autograd holds the table itself
    try:
        yield
    finally:
        for table, hooks in kept:
            table.update(hooks)


def innermost_function_mode() -> Any:
    return torch.overrides._get_current_function_mode()


def has_cpu_kernels(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies matrices of a 16-bit type with oneDNN, and not with torch's fallback."""
    name = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}[dtype]
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)()


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


@contextmanager
def compiling_at_most(times: int, refusal: Callable[[], Exception]) -> Iterator[None]:
    """Raise `refusal()` once a function has been compiled so many times. torch would go on uncompiled."""
    try:
        with torch._dynamo.config.patch(recompile_limit=times, fail_on_recompile_limit_hit=True):
            yield
    except torch._dynamo.exc.FailOnRecompileLimitHit:
        raise refusal() from None


def group_options(backend: Any, timeout: timedelta, gloo_device: Any = None, connections: int = 1) -> Any:
    """Options for a process group that is no part of a world. gloo gets one thread, on the given device.

    A message takes the connection whose number is its tag modulo `connections`.
    """
    options = backend.Options() if gloo_device is None else backend._Options()
    options._timeout = timeout
    if gloo_device is not None:
        options._devices = [gloo_device] * connections
        options._threads = 1
    return options


class LoneAgent:
    """An agent of `torch.distributed.rpc` that knows itself alone, and is told of its peers one by one."""

    def __init__(self) -> None:
        from torch.distributed import HashStore, autograd, rpc

        if rpc._is_current_rpc_agent_set():
            raise RuntimeError("this process has called init_rpc itself")
        options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=2, _transports=["uv"], _channels=["basic"])
        self._store: Any = HashStore()
        autograd._init(0)
        self._agent: Any = rpc.TensorPipeAgent(self._store, "self", 0, None, options, {}, [])
        rpc.api._init_rpc_states(self._agent)
        self._agent.join(shutdown=True)  # it still answers, but no longer warns of each connection that closes
        self.url: bytes = self._store.get("addrs/self")

    def meet(self, peer: Any, url: bytes) -> None:
        self._store.set(f"addrs/{peer.name}", url)
        self._agent._update_group_membership(peer, [], {}, True)

    def forget(self, peer: Any) -> None:
        self._agent._update_group_membership(peer, [], {}, False)
        self._store.delete_key(f"addrs/{peer.name}")
