"""GPT-2 trains in full on four containers that relay, and on one, and the two models are compared bit for bit.

    python benchmarks/relay_containers.py IMAGE tinyshakespeare.txt

IMAGE is fedloom's, built with `--build-arg EXTRAS=llm`. The model comes from the Hugging Face Hub, and the containers
get it read-only, on a network that nothing leaves. It takes about 15 GB of memory. Needs the `dev` extra.
"""

import contextlib
import hashlib
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from huggingface_hub import snapshot_download

from support.docker import Container, docker, let_anyone_read
from support.jobs import bits, lines, weights, write_job

MODEL, WORKERS = "openai-community/gpt2", 4
JOB = {
    "task": {
        "name": "text",
        "model": "model",
        "data": "text.txt",
        "partition": {"name": "iid", "clients": WORKERS},
        "max_length": 32,
        "holdout": 0.03,
    },
    "rounds": 2,
    "client": {"optimizer": {"name": "sgd", "lr": 0.003}, "clip": 1.0, "steps": 2, "batch_size": 1},
    "eval": {"every": 2, "batch_size": 4},
    "cluster": {"device": "cpu"},
    "out": "/app/runs/run",
}


def prepare(folder, text):
    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    shutil.copytree(snapshot_download(MODEL, allow_patterns=files), folder / "model")
    (folder / "text.txt").write_text(text.read_text()[:40_000])
    write_job(folder, JOB)
    let_anyone_read(folder)


@contextlib.contextmanager
def containers(image, job_folder):
    """Gives a function that starts one, with a host name and the arguments of `fedloom`."""
    network = f"fedloom-relay-{secrets.token_hex(4)}"
    shared = ["--network", network, "--volume", f"{job_folder}:/job:ro", "-e", f"FEDLOOM_TOKEN={secrets.token_hex(32)}"]
    with contextlib.ExitStack() as cleanup:
        docker("network", "create", "--internal", network)
        cleanup.callback(docker, "network", "rm", network)

        def start(host, command, *arguments):
            name = f"{network}-{host}"
            own = ["--detach", "--name", name, "--hostname", host, "--network-alias", host]
            docker("run", *own, *shared, image, command, "/job/job.yaml", *arguments)
            cleanup.callback(docker, "rm", "--force", name)
            return Container(name)

        yield start


def describe(name, container, target):
    print(container.wait(), file=sys.stderr)
    run = container.copy(JOB["out"], target)
    first, *_, last = lines(run)
    losses = f"{first['test']['loss']:.4f} to {last['test']['loss']:.4f}"
    moved = " | ".join(f"{last[key] / 1e6:,.0f} MB" for key in ("bytes_down", "bytes_up"))
    digest = hashlib.sha256(bits(run)).hexdigest()[:16]
    print(f"| {name} | {losses} | {moved} | `{digest}` |", flush=True)
    return digest


def main(image, text):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").mkdir()
        prepare(folder / "job", text)
        with containers(image, folder / "job") as start:
            master = start("master", "master", "--listen", "0.0.0.0:5000", f"cluster.workers={WORKERS}")
            for number in range(WORKERS):
                start(f"worker{number}", "worker", "--master", "master:5000")
            relayed = describe(f"{WORKERS} containers", master, folder / "relayed")
            alone = describe("One", start("alone", "run", "cluster.workers=0"), folder / "alone")
        trained = weights(folder / "relayed")
    print(f"{sum(tensor.numel() for tensor in trained.values()):,} weights")
    sys.exit(0 if relayed == alone else "The models differ.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case [image, text]:
            main(image, Path(text))
        case _:
            sys.exit(__doc__)
