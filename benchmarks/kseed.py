"""FedKSeed's rebuild, local step and peak memory, each beside its baseline.

    python benchmarks/kseed.py [--device cuda] [--layers 48 --width 1600] [--directions gaussian] [--count]

The model is a GPT-2 in fp32 with random weights, by default of distilgpt2's size. Needs the `llm`
extra and Linux. Exits with 1 if a target is missed. With --count it times nothing, and
counts the hooks and the launches that a step has on a GPU. That works on any device.
"""

import argparse
import re
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from fedloom.algorithms.kseed import kernels, probe, weights
from fedloom.algorithms.kseed.directions import Directions
from fedloom.algorithms.kseed.kernels import kernel_for
from fedloom.algorithms.kseed.walk import Walk
from fedloom.model.flat import FlatModel

SEEDS, BASELINE_SEEDS, TOKENS, EPS = 4096, 4, 256, 5e-4


def seconds(device, work):
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def peak_megabytes(device):
    """On a CPU all that is resident, on a GPU all of torch's tensors."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def forget_peak(device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")


def count(step):
    """The calls of Python hooks, and of the kernel."""
    hook = mock.Mock(wraps=probe._Probed.__torch_function__)
    with (
        mock.patch.object(
            probe._Probed, "__torch_function__", classmethod(lambda _, *args, **kwargs: hook(*args, **kwargs))
        ),
        mock.patch.object(kernels, "add", wraps=kernels.add) as add,
    ):
        step()
    return hook.call_count, add.call_count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--directions", choices=["sign", "gaussian"], default="sign")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--count", action="store_true")
    options = parser.parse_args()
    device = options.device
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    with device:
        config = GPT2Config(n_layer=options.layers, n_embd=options.width, n_head=options.width // 64)
        tokens = torch.randint(config.vocab_size, (1, TOKENS))
        model = FlatModel(GPT2LMHeadModel(config).eval(), tokens.device).module  # as a worker holds it
    forget_peak(device)

    def loss():
        return model(tokens, labels=tokens, use_cache=False).loss

    @torch.inference_mode()
    def two_passes():
        return float(loss() - loss())

    def step():
        difference = float(walk.probe(7, EPS, loss) - walk.probe(7, -EPS, loss))
        walk.descend(7, 1e-7 * difference / (2 * EPS), dither=0)

    @torch.no_grad()
    def rebuild_by_normal():
        for seed in range(BASELINE_SEEDS):
            torch.manual_seed(seed)
            for parameter in model.parameters():
                parameter.add_(torch.normal(0.0, 1.0, parameter.shape, device=device), alpha=-1e-6)

    if options.count:
        on_gpu = weights.sizes_on(torch.device("cuda"), sum(parameter.numel() for parameter in model.parameters()))
        with mock.patch.object(weights, "sizes_on", return_value=on_gpu):
            walk = Walk(model, Directions(0, options.directions))
        print("a step has {} hooks and {} launches of the kernel".format(*count(step)))
        return True

    for _ in range(2):
        two_passes()
    inference_peak = peak_megabytes(device)

    walk = Walk(model, Directions(0, options.directions))
    walk.rebuild(1e-6 * torch.randn(SEEDS))
    step()
    # In turns, so that a change in the machine's load falls on both alike.
    pairs = [(seconds(device, step), seconds(device, two_passes)) for _ in range(options.repeats)]
    step_time, passes_time = map(statistics.median, zip(*pairs, strict=True))
    rebuild_time = min(seconds(device, lambda: walk.rebuild(1e-6 * torch.randn(SEEDS))) for _ in range(2))
    training_peak = peak_megabytes(device)
    normal_time = min(seconds(device, rebuild_by_normal) for _ in range(2)) * SEEDS / BASELINE_SEEDS

    speedup, cost, memory = (
        normal_time / rebuild_time,
        step_time / passes_time,
        training_peak / inference_peak,
    )
    kernel = kernel_for(tokens.device).__module__.rpartition(".")[2]
    print(f"{walk.weights.size / 1e6:.0f} million parameters, {options.directions}, {device}, {kernel}")
    print(f"rebuild {rebuild_time:.3f} s, by torch.normal {normal_time:.1f} s: {speedup:.0f} times faster")
    print(f"step {step_time * 1e3:.1f} ms, two passes {passes_time * 1e3:.1f} ms: {cost:.2f} times")
    print(f"peak {training_peak:.0f} MB, inference {inference_peak:.0f} MB: {memory:.2f} times")
    return speedup >= 50 and cost <= 1.3 and memory <= 1.15


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
