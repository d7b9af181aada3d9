"""What we assume of torch's private interfaces. Links' tests cover the process groups and the rpc agent at work."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fedloom.model import torch_private

ROOT = Path(__file__).parents[2]


def test_no_other_module_reaches_into_torch():
    private = re.compile(
        r"\b(torch|dist|rpc|nn|autograd|c10d)(\.\w+)*\._[a-zA-Z]|^from torch\S* import .*\b_[a-zA-Z]"
        r"|(?<!self)\._(buffers|modules|parameters|version|base|non_persistent_buffers_set)\b",
        re.MULTILINE,
    )
    sources = [path for folder in ("src", "master", "worker", "launch") for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["torch_private.py"]


def test_buffers_and_wrappers():
    module = nn.Module()
    module.register_buffer("empty", None)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert list(torch_private.own_buffers(module)) == ["empty", "scratch"]
    assert torch_private.non_persistent(module) == {"scratch"}
    assert getattr(torch.compile(module, backend="eager"), torch_private.COMPILED_MODULE) is module
    assert torch_private.compiler_is_loaded()
    kinds = (nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.InstanceNorm1d)
    assert [issubclass(kind, torch_private.BatchNorm) for kind in kinds] == [True, True, True, False]


def test_the_rows_behind_vmap():
    rows, layer = torch.arange(6.0).view(2, 3), nn.Linear(1, 1, bias=False)
    assert torch_private.own_parameters(layer) == {"weight": layer.weight, "bias": None}
    assert torch_private.transform_level() is None and torch_private.behind(rows) is rows

    def doubled(column):
        level = torch_private.transform_level()
        assert torch_private.behind(column).numel() == 6 and torch_private.rows_of(rows, level) is None
        assert torch.equal(torch_private.rows_of(column, level), rows.T)
        with torch_private.outside_transform():
            assert torch_private.transform_level() is None
        return torch_private.as_batched(2 * rows, 1, level)

    assert torch.equal(torch.vmap(doubled, in_dims=1)(rows), 2 * rows.T)
    torch_private.copy_each_to([rows[0]], [rows[1]])
    assert rows.tolist() == [[3, 4, 5]] * 2


def test_tensors():
    tensor = torch.ones(2)
    before = torch_private.version(tensor)
    [copy] = torch_private.copy_each([tensor])
    torch_private.add_each([tensor], [torch.tensor([1.0, 2.0])], alpha=-0.5)
    assert (tensor.tolist(), copy.tolist()) == ([0.5, 0.0], [1.0, 1.0])
    assert torch_private.version(tensor) > before
    assert torch_private.is_view(tensor[:1]) and not torch_private.is_view(tensor)


def test_a_subclass_can_step_aside():
    class Marked(torch.Tensor):
        pass

    marked = torch.ones(1).as_subclass(Marked)
    with torch_private.without_subclass_dispatch():
        assert type(marked + 1) is torch.Tensor
    assert type(marked + 1) is Marked


def test_the_cpu_allocators_error_is_recognised():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert torch_private.is_out_of_memory(caught.value) and not torch_private.is_out_of_memory(RuntimeError("other"))


def test_the_limit_on_compiling_raises():
    double = torch.compile(lambda x: 2 * x, backend="eager", dynamic=False)
    with pytest.raises(LookupError), torch_private.compiling_at_most(2, LookupError):
        for size in range(2, 6):
            double(torch.ones(size))
    assert size == 4


def test_a_lone_gloo_group_takes_our_options():
    device = dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")
    options = torch_private.group_options(dist.ProcessGroupGloo, timedelta(seconds=7), device)
    taken = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options).options
    assert (taken._timeout, taken._threads) == (timedelta(seconds=7), 1)


def test_the_guard_around_add_param_group_is_gone():
    assert not hasattr(torch_private.unguarded_add_param_group, "__wrapped__")
    assert torch_private.unguarded_add_param_group.__name__ == "add_param_group"


def test_gloos_errors_are_told_from_others():
    store, timeout = dist.HashStore(), timedelta(seconds=60)

    def join(rank):
        device = dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")
        return dist.ProcessGroupGloo(
            store, rank, 2, torch_private.group_options(dist.ProcessGroupGloo, timeout, device)
        )

    with ThreadPoolExecutor(2) as threads:
        groups = list(threads.map(join, (0, 1)))
    with pytest.raises(RuntimeError) as silent:
        groups[0].recv([torch.ones(1)], 1, 0).wait(timedelta(milliseconds=1))
    with pytest.raises(RuntimeError) as gone:  # that timeout has closed the connection
        groups[1].allreduce([torch.ones(1)]).wait()
    errors = (silent.value, gone.value, dist.DistBackendError("NCCL"), RuntimeError("shapes differ"))
    assert list(map(torch_private.is_from_a_collective, errors)) == [True, True, True, False]


def test_a_function_mode_can_be_passed_by():
    with torch.device("meta"), torch_private.without_function_dispatch():
        assert torch.zeros(1).is_cpu
