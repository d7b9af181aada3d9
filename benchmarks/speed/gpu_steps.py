"""A round of many clients on one GPU, as a bare loop: stepped plainly, from a CUDA graph, and batched with vmap.

    python benchmarks/speed/gpu_steps.py

The images are random, since no time depends on them. Kernels are deterministic, as they are in a job.
"""

import statistics
import time

import torch
from contenders import common
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

STEPS = common.EXAMPLES // common.BATCH


def plain(model, x, y):
    weights = list(model.parameters())

    def step(images, labels):
        gradients = torch.autograd.grad(cross_entropy(model(images), labels), weights)
        torch._foreach_add_([weight.data for weight in weights], gradients, alpha=-common.LR)

    return step


def graphed(model, x, y):
    step, images, labels = plain(model, x, y), x[0, 0].clone(), y[0, 0].clone()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        step(images, labels)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step(images, labels)

    def replay(new_images, new_labels):
        images.copy_(new_images)
        labels.copy_(new_labels)
        graph.replay()

    return replay


def one_by_one(make_step, x, y):
    model = common.lenet().cuda()
    weights = [weight.data for weight in model.parameters()]
    start, step = [weight.clone() for weight in weights], make_step(model, x, y)

    def round():
        total = [torch.zeros_like(weight) for weight in weights]
        for images, labels in zip(x, y, strict=True):
            torch._foreach_copy_(weights, start)
            for batch in zip(images, labels, strict=True):
                step(*batch)
            torch._foreach_add_(total, weights)
        return torch._foreach_div(total, len(x))

    return round


def batched(group, x, y):
    model = common.lenet().cuda().to(memory_format=torch.contiguous_format)
    gradient = vmap(
        grad(lambda weights, images, labels: cross_entropy(functional_call(model, weights, images), labels))
    )

    def round():
        total = [torch.zeros_like(weight) for weight in model.parameters()]
        for images, labels in zip(x.split(group), y.split(group), strict=True):
            weights = {name: w.data.expand(len(images), *w.shape).clone() for name, w in model.named_parameters()}
            for step in range(STEPS):
                gradients = gradient(weights, images[:, step], labels[:, step])
                torch._foreach_add_(list(weights.values()), list(gradients.values()), alpha=-common.LR)
            torch._foreach_add_(total, [weight.sum(0) for weight in weights.values()])
        return torch._foreach_div(total, len(x))

    return round


def timed(round):
    torch.cuda.synchronize()
    began = time.perf_counter()
    round()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def main():
    torch.set_num_threads(1)
    torch.set_deterministic_debug_mode("warn")
    torch.backends.cudnn.allow_tf32 = False
    x = torch.randn(common.COHORT, STEPS, common.BATCH, 1, 28, 28, device="cuda")
    y = torch.randint(10, x.shape[:3], device="cuda")
    rounds = {"plain": one_by_one(plain, x, y), "CUDA graph": one_by_one(graphed, x, y)}
    rounds |= {f"vmap over {group}": batched(group, x, y) for group in (4, common.COHORT)}
    expected = rounds["plain"]()
    for name, round in rounds.items():
        gap = max(float((found - wanted).abs().max()) for found, wanted in zip(round(), expected, strict=True))
        print(f"{name}: {1e3 * statistics.median(timed(round) for _ in range(5)):.1f} ms, differs by {gap:.1g}")


if __name__ == "__main__":
    main()
