import subprocess
import sys

import pytest
import torch

from fedloom.config.jobfile import load_job
from fedloom.errors import InputError
from fedloom.model.devices import (
    configure_torch,
    make_attention_strict,
    make_strict,
    parse_device,
    pick_device,
    torch_settings_restored,
)
from support.jobs import PLAIN


@pytest.mark.parametrize(
    ("name", "gpus", "picked"),
    [
        ("auto", 0, ["cpu"] * 3),
        ("auto", 1, ["cuda:0"] * 3),
        ("auto", 2, ["cuda:0", "cuda:1", "cuda:0"]),
        ("cuda", 4, ["cuda:0", "cuda:1", "cuda:2"]),
        ("cuda:3", 4, ["cuda:3"] * 3),
        ("cpu", 4, ["cpu"] * 3),
    ],
)
def test_workers_take_the_visible_gpus_in_turn(name, gpus, picked):
    assert [str(pick_device(name, index, gpus)) for index in range(3)] == picked


@pytest.mark.parametrize(("name", "gpus"), [("cuda", 0), ("cuda:0", 0), ("cuda:2", 2)])
def test_a_gpu_that_is_not_there_is_refused(name, gpus):
    with pytest.raises(InputError, match=f"cluster.device is {name}, but this process sees {gpus} GPUs"):
        pick_device(name, 0, gpus)


@pytest.mark.parametrize("name", ["gpu", "", "meta", "cuda:-1", "cuda:01", "cuda:256", "cuda:0,1"])
def test_what_is_no_device_is_refused(name):
    with pytest.raises(InputError, match="Use auto, cpu, cuda or cuda:N"):
        parse_device(name)


@pytest.mark.parametrize("on", [True, False])
def test_the_job_sets_torchs_switches(on):
    backends = torch.backends
    with torch_settings_restored():
        configure_torch(load_job(PLAIN, {"client.tf32": on, "client.deterministic": on}).job)
        for owner in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            assert (owner.fp32_precision == "tf32") == on
        assert torch.are_deterministic_algorithms_enabled() == on
        assert backends.cudnn.benchmark == backends.cuda.cudnn_sdp_enabled() == (not on)


CALLER = """
import torch
from fedloom.model.devices import configure_torch, torch_settings_restored
from fedloom.config.jobfile import load_job

b = torch.backends
owners = (b, b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv)

def visit():
    before = [owner.fp32_precision for owner in owners]
    with torch_settings_restored():
        configure_torch(load_job({"task": "digits", "rounds": 1}).job)
        assert {owner.fp32_precision for owner in owners} <= {"none", "ieee"}
        assert not (b.cuda.matmul.allow_tf32 or b.cudnn.allow_tf32)
    assert [owner.fp32_precision for owner in owners] == before
    assert torch.utils.deterministic.fill_uninitialized_memory and b.cuda.cudnn_sdp_enabled()

torch.set_float32_matmul_precision("medium")
visit()
assert torch.get_float32_matmul_precision() == "medium" and b.cudnn.allow_tf32
torch.set_float32_matmul_precision("highest")
b.cuda.matmul.fp32_precision, b.cudnn.conv.fp32_precision = "tf32", "ieee"
visit()
b.fp32_precision = "tf32"
visit()
"""


def test_a_strict_operator_alone_sees_the_strict_mode():
    def put():
        return torch.zeros(2).put_(torch.tensor([1]), torch.ones(1)).tolist()

    with torch_settings_restored(), torch.library._scoped_library("aten", "IMPL") as library:
        make_strict(library, "put_", "CPU")
        torch.set_deterministic_debug_mode("default")
        assert put() == [0, 1]
        torch.set_deterministic_debug_mode("warn")
        with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
            put()
        assert torch.is_deterministic_algorithms_warn_only_enabled()


def test_strict_attention_has_the_same_gradient():
    def gradient():
        query = torch.linspace(-1, 1, 64).view(1, 2, 4, 8).requires_grad_()
        torch.nn.functional.scaled_dot_product_attention(query, query, query, scale=0.3).square().sum().backward()
        return query.grad

    plain = gradient()
    make_attention_strict()  # this torch has the GPU's operators under those names
    with torch.library._scoped_library("aten", "IMPL") as library:
        make_strict(library, "_scaled_dot_product_flash_attention_for_cpu_backward", "CPU")
        assert torch.equal(gradient(), plain)


def test_a_callers_precision_is_given_back_and_the_compiler_is_not_imported():
    program = CALLER + "import sys; assert not {'torch._inductor', 'torch._dynamo'} & set(sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


def test_other_accelerators_are_taken_in_turn_too():
    assert [str(pick_device("xpu", index, 2)) for index in range(3)] == ["xpu:0", "xpu:1", "xpu:0"]
    assert pick_device("mps", 3, 1) == torch.device("mps:0")
    with pytest.raises(InputError, match="mps, but this process sees 0 GPUs of that kind"):
        pick_device("mps", 0, 0)
