"""The AUROC of examples/heart-disease-private.yaml, with and without `task.scale`.

    python benchmarks/private_heart.py FOLDER [--runs 5] [key=value ...]

FOLDER holds the four hospitals' files. scikit-learn scores each final model on the validation rows, with no noise.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch
from sklearn.metrics import roc_auc_score

import fedloom
from fedloom.launch.load import load_program

JOB = Path(__file__).parents[1] / "examples" / "heart-disease-private.yaml"
#: Round numbers that a clinician would give.
SCALE = {"age": [55, 10], "trestbps": [130, 20], "chol": [240, 60], "thalach": [140, 25], "oldpeak": [1, 1]}
SCALE |= {"sex": [0.5, 0.5], "fbs": [0.5, 0.5], "exang": [0.5, 0.5], "ca": [1, 1]}


def one_run(overrides: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        overrides = [*overrides, f"out={out}/run", f"cluster.site_dir={out}/site", "cluster.workers=0"]
        run = fedloom.run(JOB, overrides)
        task = load_program(JOB, overrides).build_task()
        held = [task.validation_data(client).tensors for client in task.clients()]
        inputs, labels = (torch.cat(parts) for parts in zip(*held, strict=True))
        with torch.no_grad():
            scores = run.model.eval()(inputs).softmax(1)[:, 1]
        line = run.history[-1]
    return {"auroc": roc_auc_score(labels, scores), "noisy": line["validation"]["auroc"], "epsilon": line["epsilon"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_intermixed_args()
    common = [f"task.data={given.folder.resolve()}", *given.overrides]
    for name, scale in (("noisy scaling", []), ("task.scale", [f"task.scale={json.dumps(SCALE)}"])):
        runs = [one_run([*common, *scale, f"seed={seed}"]) for seed in range(given.runs)]
        for key in runs[0]:
            values = sorted(run[key] for run in runs)
            print(f"{name}: {key} {statistics.median(values):.3f} ({values[0]:.3f} to {values[-1]:.3f})", flush=True)


if __name__ == "__main__":
    main()
