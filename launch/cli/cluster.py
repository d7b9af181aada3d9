"""The commands that prepare a cluster: `slurm`, `kubernetes` and `certs`."""

import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from fedloom.errors import FedloomError, InputError
from fedloom.launch.cli.arguments import JobPath, Overrides
from fedloom.launch.slurm import array_script, batch_script, is_sweep
from fedloom.system.text import printable


def slurm(
    job: JobPath,
    overrides: Overrides = None,
    nodes: Annotated[
        int | None, typer.Option(min=1, help="How many nodes to ask for. In a sweep: points at once.")
    ] = None,
    gpus_per_node: Annotated[int, typer.Option(min=0, help="Each GPU gets a worker.")] = 0,
    time: Annotated[str | None, typer.Option(help="The time limit, as Slurm writes it: 90, 4:00:00, 2-12.")] = None,
    partition: Annotated[str | None, typer.Option(help="The partition to run in.")] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Read all commas as `fedloom sweep` does.")] = False,
    submit: Annotated[bool, typer.Option("--submit", help="Pass the script to sbatch, in place of printing.")] = False,
) -> None:
    """Print or submit a Slurm batch script that runs a job, or a sweep as a job array. It requeues before its limit."""
    if sweep or is_sweep(job, overrides or []):
        script = os.fsencode(array_script(job, overrides or [], nodes, gpus_per_node, time, partition))
    elif nodes:
        script = os.fsencode(batch_script(job, overrides or [], nodes, gpus_per_node, time, partition))
    else:
        raise InputError("say how many nodes the job needs, with --nodes N")
    if not submit:
        sys.stdout.buffer.write(script)
        return
    try:
        if subprocess.run(["sbatch"], input=script, check=False).returncode:
            raise FedloomError("sbatch refused the script. Leave out --submit to see it and edit it.")
    except OSError as error:
        raise InputError(f"cannot run sbatch ({error.strerror}). Use a login node, or leave out --submit.") from None


def kubernetes(
    job: JobPath,
    image: Annotated[str, typer.Option(help="An image with fedloom, which the cluster can pull.")],
    overrides: Overrides = None,
    workers: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default, cluster.workers.")] = None,
    gpus: Annotated[int, typer.Option(min=0, max=64, metavar="N", help="NVIDIA GPUs for each worker.")] = 0,
    data: Annotated[str | None, typer.Option(metavar="CLAIM", help="A volume claim to mount at /data.")] = None,
    storage: Annotated[str, typer.Option(metavar="SIZE", help="The size of the run's volume.")] = "10Gi",
) -> None:
    """Print Kubernetes manifests that run a job, for `kubectl apply`. They hold a new token."""
    from fedloom.launch.kubernetes import KubernetesOptions, manifests

    overrides = list(overrides or [])
    if workers:
        overrides.append(f"cluster.workers={workers}")
    with redirect_stdout(sys.stderr):  # the user's code may print as it is imported
        text = manifests(job, overrides, KubernetesOptions(image, gpus, storage, data))
    print(text, end="")


def certs(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write.")],
    hosts: Annotated[
        list[str] | None,
        typer.Option("--host", metavar="NAME", help="A name or address at which workers reach the master. Repeatable."),
    ] = None,
) -> None:
    """Make TLS certificates for a trial."""
    from fedloom.launch.certs import make_certs

    print(printable(make_certs(folder, hosts or [])))
