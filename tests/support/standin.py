"""Runs jobs on a stand-in accelerator, in a process of its own, since torch cannot forget a back end.

    python -m support.standin FOLDER

Each job runs on the CPU into FOLDER/cpu/NAME, and on the accelerator into FOLDER/fake/NAME. What goes wrong is written
beside the run, to NAME.error.
"""

import os
import sys
import traceback
from pathlib import Path

import fedloom
from support.jobs import FRAGILE, PLAIN, merged

ADAM = {"name": "adam", "lr": 0.01}
NOISE = {"clip": 1.0, "noise": 1.0, "delta": 1e-5}
#: Each step takes everybody, and has next to no noise.
BY_PERSON = {
    "privacy": NOISE | {"unit": "person", "noise": 1e-9},
    "rounds": 1,
    "client": {"steps": 2, "batch_size": 64},
}
STEADY = merged(PLAIN, {"client": {"batch_size": 4}, "eval": {"every": 1}})
TABLE = {"name": "csv", "data": "table.csv", "features": ["age", "chol"], "target": "ill", "classes": [0, 1]}
TABLE |= {"partition": {"name": "iid", "clients": 3}, "validation": 0.25}
LANGUAGE = {"clients_per_round": 2, "rounds": 1, "client": {"optimizer": ADAM, "steps": 1, "batch_size": 4}}
LLAMA = {"model": "llama", "partition": {"name": "iid", "clients": 3}, "validation": 0.25}

#: Nothing in these draws random numbers on the device, so the CPU gives the same model up to rounding.
SAME_AS_CPU = {
    "fedavg": {"cluster": {"group_size": 2}, "eval": {"per_client": True}},
    "fedprox": {"algorithm": {"name": "fedprox", "mu": 0.1}, "client": {"optimizer": ADAM, "state": "average"}},
    "scaffold": {"algorithm": "scaffold", "client": {"optimizer": ADAM, "state": "keep", "state_at": "site"}},
    "feddyn": {"algorithm": {"name": "feddyn", "alpha": 0.1}},
    "fednova": {"algorithm": "fednova", "client": {"accumulate": 2, "clip": 0.5}},
    "ditto": {"task": TABLE, "algorithm": "ditto"},
    "personal": {"client": {"local": "2.*"}, "eval": {"finetune": {"steps": 1}}},
    "softmax": {
        "task": TABLE,
        "server": {"weighting": {"name": "softmax", "metric": "loss"}, "optimizer": "fedyogi"},
    },
    "median": {"server": {"aggregate": "median", "clip": 0.1}},
    "topk": {"compression": {"name": "topk", "fraction": 0.5}, "cluster": {"group_size": 2}},
    "feedback": {"compression": {"name": "int8", "error_feedback": True, "download": True}},
    "lockstep": {"client": {"lockstep": True, "clip": 0.5}, "algorithm": "scaffold"},
    "lockstep_one_step": {"client": {"lockstep": True, "batch_size": 100}},
    "buffered": {"asynchronous": {"buffer": 2, "concurrency": 3}, "simulate": {"seconds": {"name": "lognormal"}}},
    "table": {
        "task": TABLE | {"metrics": ["accuracy", "auroc"]},
        "eval": {"where": "workers"},
    },
    "fedkseed": {"algorithm": {"name": "fedkseed", "seeds": 8}, "client": {"optimizer": {"name": "sgd", "lr": 1e-3}}},
    "sft": LANGUAGE | {"task": LLAMA | {"name": "sft", "data": "sft.jsonl", "lora": {"r": 2}}},
    "dpo": LANGUAGE | {"task": LLAMA | {"name": "dpo", "data": "dpo.jsonl", "lora": {"r": 2}}},
    "persons": BY_PERSON | {"task": TABLE | {"person": "who", "standardize": False, "hidden": [16], "validation": 0}},
    "private_sft": BY_PERSON
    | {"task": LLAMA | {"name": "sft", "data": "sft.jsonl", "person": "category", "validation": 0}},
}
RANDOM = {
    "dropout": merged(FRAGILE, {"cluster": {"workers": 0}}),
    "dropout_in_lockstep": merged(FRAGILE, {"cluster": {"workers": 0}, "client": {"lockstep": True}}),
    "int4": {"compression": "int4"},
    "client_privacy": {"privacy": NOISE},
    "example_privacy": {"privacy": NOISE | {"unit": "example"}},
}
JOBS = SAME_AS_CPU | RANDOM


def write_inputs():
    from support.tiny_llama import instructions, preferences, save_tiny_llama, write_jsonl

    rows = [f"{40 + row % 37},{180 + row * 7 % 90},{int(row % 37 > 17)},{row % 40}" for row in range(90)]
    Path("table.csv").write_text("\n".join(["age,chol,ill,who", *rows]))
    save_tiny_llama(Path("llama"))
    write_jsonl(Path("sft.jsonl"), instructions(24))
    write_jsonl(Path("dpo.jsonl"), preferences(24))


def run(name, device):
    out = Path(device, name).resolve()
    out.parent.mkdir(exist_ok=True)
    job = merged(STEADY, JOBS[name])
    try:
        fedloom.run(job | {"out": out}, {"cluster.device": device})
    except Exception:
        out.with_suffix(".error").write_text(traceback.format_exc())


if __name__ == "__main__":
    import fakedev  # noqa: F401  (adds the device to torch)

    os.chdir(sys.argv[1])
    write_inputs()
    for name in JOBS:
        run(name, "fake")
    for name in SAME_AS_CPU:
        run(name, "cpu")
