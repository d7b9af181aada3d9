"""SmolLM2-135M-Instruct with LoRA: SFT on Dolly, then DPO on hh-rlhf, federated, pooled and alone.

    python benchmarks/language_models.py DATA OUT

DATA holds dolly/ and preferences/hh-helpful/. Finished steps are kept in OUT and not repeated.
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fedloom
from fedloom.datasets.conversations import pairs_in
from fedloom.datasets.records import read_records
from fedloom.launch.saved import SavedRun
from fedloom.model.build import read_model

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
SITES, PAIRS = 4, 400


def with_error(values: Tensor) -> str:
    return f"{values.float().mean():.3f} ± {values.float().std() / math.sqrt(len(values)):.3f}"


def train(job: str, out: Path, overrides: dict[str, Any]) -> Path:
    if not (out / "model.safetensors").exists():
        # The scores below need each example's value, so evaluating in the run would only repeat them.
        fedloom.run(EXAMPLES / job, {"out": str(out), "eval.every": 0} | overrides)
    return out


@torch.no_grad()
def outputs(saved: SavedRun, data: Any) -> list[tuple[Tensor, Tensor]]:
    return [saved.task.forward(saved.model.module, saved.task.collate([item])) for item in data]


def held_out_loss(run: Path) -> dict[str, Any]:
    saved = SavedRun(run)
    data = saved.task.test_data()
    after = outputs(saved, data)
    with saved.model.module.disable_adapter():  # type: ignore[operator]
        before = outputs(saved, data)
    result: dict[str, Any] = {"examples": len(after)}
    for name, with_end in (("loss", True), ("loss_without_end", False)):
        counts = torch.tensor([(with_end | ~ends).sum() for _, ends in after])
        old, new = (
            torch.stack([-log_probs[with_end | ~ends].sum() for log_probs, ends in scores])
            for scores in (before, after)
        )
        change = (new - old).sum() / counts.sum()
        # The loss is a ratio of sums over examples, so its paired error comes from the delta method.
        error = (new - old - change * counts).std() * math.sqrt(len(counts)) / counts.sum()
        values = {"before": old.sum() / counts.sum(), "after": new.sum() / counts.sum()}
        result[name] = {key: value.item() for key, value in (values | {"change": change, "se": error}).items()}
    return result


def write_sites(source: Path, out: Path) -> None:
    """Sites differ in how long their conversations are: one, two, three, or more questions."""
    sites: list[list[str]] = [[] for _ in range(SITES)]
    for record in read_records(source):
        (pair,) = pairs_in(record)
        if not pair.flaw:
            sites[min(len(pair.prompt) // 2, SITES - 1)].append(json.dumps(record.fields) + "\n")
    (out / "sites").mkdir(parents=True, exist_ok=True)
    for site, lines in enumerate(sites):
        (out / "sites" / f"site{site + 1}.jsonl").write_text("".join(lines[: PAIRS // SITES]))
    (out / "site1.jsonl").write_text("".join(sites[0][:PAIRS]))


def compare(jobs: dict[str, dict[str, Any]], out: Path) -> None:
    # The runs have one reference, so one model scores them all and computes its values once.
    saved = SavedRun(train("dpo.yaml", out / "federated", jobs["federated"]))

    def score(data: Any) -> dict[str, Any]:
        pairs = outputs(saved, data)
        result = {"pairs": len(pairs), "loss": with_error(torch.stack([saved.task.loss(*p) for p in pairs]))}
        for name, metric in saved.task.metrics().items():
            result[name] = with_error(torch.stack([metric(*p, None) for p in pairs]))  # type: ignore[operator, arg-type]
        return result

    for name, overrides in jobs.items():
        saved.model.load_named(read_model(train("dpo.yaml", out / name, overrides)), name)
        report(out / f"{name}-held-out.json", lambda: score(saved.task.test_data()))


def traffic(run: Path) -> dict[str, Any]:
    rounds = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    adapter = sum(4 * tensor.numel() for tensor in read_model(run).values())
    trained = [line for line in rounds if line["round"]]
    return {
        "adapter_bytes": adapter,
        "down_per_worker": [line["bytes_down"] / adapter / 2 for line in trained],
        "up_per_group": [line["bytes_up"] / adapter / SITES for line in trained],
    }


def report(file: Path, measure: Callable[[], dict[str, Any]]) -> None:
    if not file.exists():
        file.write_text(json.dumps(measure(), indent=2, ensure_ascii=False))
    print(file.stem, file.read_text(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    data, out = (path.resolve() for path in vars(parser.parse_args()).values())

    sft = train("sft.yaml", out / "sft", {"task.data": str(data / "dolly")})
    report(out / "sft-traffic.json", lambda: traffic(sft))
    report(out / "sft-held-out.json", lambda: held_out_loss(sft))

    pairs = data / "preferences" / "hh-helpful"
    write_sites(pairs / "train.jsonl.gz", out)
    common = {"init": str(sft), "task.test": str(pairs / "test.jsonl.gz"), "task.max_examples": None}
    common |= {"task.data": str(out / "sites"), "task.partition": None}
    common |= {"client.state": "keep"}  # So that pooled training is one unbroken run of AdamW.
    one_client = common | {"client.steps": 20, "cluster.workers": 0}
    jobs = {
        "federated": common,
        "alone": one_client | {"task.data": str(out / "site1.jsonl")},
        "pooled": one_client | {"task.partition": {"name": "iid", "clients": 1}},
    }
    compare(jobs, out)


if __name__ == "__main__":
    main()
