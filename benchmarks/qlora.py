"""QLoRA on a real small model: its base's memory beside bf16's, a short run, and the loss of the exported model.

    python benchmarks/qlora.py DOLLY [KEY=VALUE ...]

The job is examples/sft.yaml, with these overrides. The memory is measured on Linux.
"""

import gc
import importlib
import multiprocessing
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM

import fedloom
from fedloom.launch.export import export
from fedloom.launch.load import load_program

JOB = Path(__file__).resolve().parents[1] / "examples" / "sft.yaml"
NF4 = "task.quantize=nf4"
SIZE = ["task.max_length=64", "task.max_test_examples=24", "rounds=2", "client.steps=2"]
#: Every pass unpacks the base, so batches are whole. fp32 is for CPUs without bf16 instructions.
SPEED = ["task.dtype=float32", "client.batch_size=2", "client.accumulate=1", "eval.batch_size=8", "cluster.workers=0"]


def print_memory(name, keys):
    """Of the frozen tensors with their scales, and what the process gains by loading the model."""
    task, process = load_program(JOB, keys).build_task(), psutil.Process()
    before = process.memory_info()
    model = task.model()
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    frozen += [weight.quant_state.absmax for weight in frozen if hasattr(weight, "quant_state")]
    for weight in frozen:  # a tensor that is mapped from its file is resident only once it has been read
        weight.detach().view(-1).view(torch.uint8).max()
    gc.collect()
    embedding, whole = model.get_input_embeddings().weight.nbytes, sum(weight.nbytes for weight in frozen)
    after = process.memory_info()
    mapped = after.shared - before.shared
    sizes = (whole - embedding, embedding, whole, after.rss - before.rss - mapped, mapped)
    print(f"| {name} |", " | ".join(f"{size / 1e6:.0f} MB" for size in sizes), "|", flush=True)


@torch.no_grad()
def loss_of(folder, keys):
    task, model = load_program(JOB, keys).build_task(), AutoModelForCausalLM.from_pretrained(folder)
    return -task.forward(model, task.collate(list(task.test_data())))[0].mean().item()


def main(data, *overrides):
    torch.set_num_threads(1)
    for library in ("bitsandbytes", "peft"):  # so that they do not count as the model's memory
        importlib.import_module(library)
    keys = [f"task.data={Path(data).resolve()}", *overrides]
    print("| Base | Layers | Embedding and head | All tensors | Own memory gained | Mapped files |", flush=True)
    for name, changes in {"bf16": [], "nf4": [NF4]}.items():
        child = multiprocessing.get_context("fork").Process(target=print_memory, args=(name, keys + changes))
        child.start()
        child.join()
    with tempfile.TemporaryDirectory() as folder:
        keys = [*SIZE, *SPEED, NF4, *keys]
        lines = fedloom.run(JOB, [*keys, f"out={folder}/run"]).history
        print(f"held-out loss: {lines[0]['test']['loss']:.5f} before, {lines[-1]['test']['loss']:.5f} after")
        export(Path(folder, "run"), Path(folder, "merged"), merge=True)
        print(f"exported with --merge, and loaded by from_pretrained: {loss_of(Path(folder, 'merged'), keys):.5f}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
