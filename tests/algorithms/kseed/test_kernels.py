import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from fedloom.algorithms.kseed import c_kernel, eager_kernel, kernels
from fedloom.algorithms.kseed.directions import Directions

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
INSTRUCTIONS = ["DEFAULT", "AVX2", "AVX512"]


def combination(kind="sign", dither=None):
    return Directions(1, kind).combine(np.arange(70), np.linspace(-1e-3, 2e-3, 70), dither)


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def added(source, change, start=0):
    out = torch.empty_like(source)
    kernels.add(out, source, change.to(source.device), start)
    return out


ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "eager")]


@pytest.fixture(params=[*INSTRUCTIONS, *ON_GPU])
def kernel_and_device(request):
    if request.param == "triton":
        from fedloom.algorithms.kseed import triton_kernel

        assert kernels.kernel_for(torch.device("cuda", 0)) is triton_kernel.add
        return triton_kernel.add, torch.device("cuda", 0)
    if request.param == "eager":
        return eager_kernel.add, torch.device("cuda", 0)
    capability = torch.backends.cpu.get_cpu_capability()
    if request.param not in INSTRUCTIONS[: INSTRUCTIONS.index(capability) + 1 if "AVX" in capability else 1]:
        pytest.skip(f"this CPU has no {request.param}")
    return functools.partial(c_kernel.add, instructions=request.param), CPU


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_gives_the_bits_of_eager_torch_on_a_cpu(kernel_and_device, dtype):
    kernel, device = kernel_and_device
    source = noise(3, 9001, dtype=dtype)
    singles = [Directions(1, "sign").combine([j], [size], dither=j) for j, size in ((0, 0.3), (63, -0.01), (70, 0.1))]
    for change in (combination("sign"), combination("gaussian"), combination("sign", dither=2**32 - 5), *singles):
        for start, rows in [(1, None), (2**32 - 77, None), (2**32 - 20_000, torch.tensor([10**6, 2, 0]))]:
            expected, out = torch.empty_like(source), torch.empty_like(source, device=device)
            eager_kernel.add(expected, source, change, start, rows)
            kernel(out, source.to(device), change.to(device), start, rows if rows is None else rows.to(device))
            assert torch.equal(out.cpu(), expected)
            assert not torch.equal(expected, source)


# The interpreter truncates to bf16 where a GPU rounds, so bf16 is checked with stochastic rounding alone.
@pytest.mark.parametrize(("dtype", "dither"), [(torch.float32, 1), (torch.float16, None), (torch.bfloat16, 2**31)])
def test_the_triton_kernel_gives_the_same_bits_in_its_interpreter(dtype, dither, monkeypatch):
    pytest.importorskip("triton.language")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    kernel = runpy.run_path(Path(kernels.__file__).with_name("triton_kernel.py"))["add"]
    source, change = noise(3, 401, dtype=dtype), combination(dither=dither)
    for start, rows in [(2**32 - 77, None), (5, torch.tensor([10**8, 2, 0]))]:
        expected, out = torch.empty_like(source), torch.empty_like(source)
        eager_kernel.add(expected, source, change, start, rows)
        kernel(out, source, change, start, rows)
        assert torch.equal(out, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_strides_and_slices_change_nothing(device, dtype, monkeypatch):
    source = noise(6, 5, 3, 3, dtype=dtype)
    expected = added(source, combination(dither=1), 11)
    monkeypatch.setattr(kernels, "CPU_SLICE", 100)
    monkeypatch.setattr(kernels, "GPU_SLICE", 100)
    for layout in (torch.contiguous_format, torch.channels_last):
        weight = source.to(device, memory_format=layout, copy=True)
        kernels.add(weight, weight, combination(dither=1).to(weight.device), 11)
        assert torch.equal(weight.cpu(), expected)
    rows = torch.tensor([4, 0, 4, 5])
    some = source[rows].to(device)
    kernels.add(some, some, combination(dither=1).to(some.device), 11, rows.to(device))
    assert torch.equal(some.cpu(), expected[rows])


def test_threads_change_nothing():
    source, threads = noise(100_000), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        threaded = added(source, combination())
        torch.set_num_threads(1)
        assert torch.equal(threaded, added(source, combination()))
    finally:
        torch.set_num_threads(threads)


def test_float64_keeps_its_precision():
    source = noise(50, dtype=torch.float64) / 3
    assert torch.equal(added(source, combination()), source + added(torch.zeros(50), combination()).double())


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_small_updates_to_16_bit_weights_add_up(dtype):
    start = (0.02 * noise(100_000)).to(dtype)
    directions, weight = Directions(0, "sign"), start.clone()
    for step in range(200):
        kernels.add(weight, weight, directions.combine([step], [1e-6], dither=step), 0)
    wanted = added(torch.zeros(100_000), directions.combine(np.arange(200), np.full(200, 1e-6)))
    kept = (weight.float() - start.float()) @ wanted / (wanted @ wanted)
    assert kept == pytest.approx(1, abs=0.04)


@pytest.fixture
def uncompiled(monkeypatch, tmp_path):
    monkeypatch.setenv("FEDLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(c_kernel, "load", functools.cache(c_kernel.load.__wrapped__))
    monkeypatch.setattr(kernels, "kernel_for", functools.cache(kernels.kernel_for.__wrapped__))
    return tmp_path / "cache"


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_host_with_no_compiler_is_warned_and_gets_the_same_bits(compiler, request, monkeypatch, caplog):
    expected = added(noise(70_000), combination())
    request.getfixturevalue("uncompiled")
    monkeypatch.setenv("CC", compiler)
    assert torch.equal(added(noise(70_000), combination()), expected)
    assert kernels.kernel_for(CPU) is eager_kernel.add
    assert "Install a C compiler" in caplog.text


def test_a_kernel_that_gives_other_numbers_is_not_used(uncompiled, tmp_path, monkeypatch, caplog):
    faulty = tmp_path / "kernel.c"
    faulty.write_text(c_kernel.SOURCE.read_text().replace("x >> 15", "x >> 14"))
    monkeypatch.setattr(c_kernel, "SOURCE", faulty)
    assert kernels.kernel_for(CPU) is eager_kernel.add
    assert "wrong numbers" in caplog.text


def test_a_cache_that_cannot_be_written_still_gives_the_compiled_kernel(uncompiled):
    uncompiled.write_text("a file, not a folder")
    assert kernels.kernel_for(CPU) is c_kernel.add


def test_a_damaged_kernel_is_compiled_again(uncompiled, tmp_path, monkeypatch):
    c_kernel.load.__wrapped__(torch.backends.cpu.get_cpu_capability())
    (built,) = uncompiled.rglob("*.so")
    (cut := tmp_path / "other" / "kernels" / built.name).parent.mkdir(parents=True)
    cut.write_bytes(built.read_bytes()[:2000])  # Loading this would end the process.
    monkeypatch.setenv("FEDLOOM_CACHE", str(tmp_path / "other"))
    assert kernels.kernel_for(CPU) is c_kernel.add
