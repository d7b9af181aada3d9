"""`fedloom run` gives its workers the master's own TLS settings."""

import pytest

from fedloom.launch.certs import make_certs
from support.jobs import PLAIN, lines, write_job


@pytest.mark.parametrize("ranks", [1, 2], ids=["local", "srun"])
def test_a_run_with_a_certificate_and_no_authority(cli, tmp_path, ranks):
    make_certs(tmp_path / "certs", ["master.example"])
    tls = {"cert": "certs/master.pem", "key": "certs/master.key"}
    job = write_job(tmp_path, PLAIN, cluster={"workers": 1, "transport": "grpc", "tls": tls})
    step = {"SLURM_STEP_NUM_TASKS": str(ranks), "SLURM_STEP_NUM_NODES": "1", "FEDLOOM_NOTES": str(tmp_path / "notes")}
    for process in [cli.start("run", job, env=step | {"SLURM_PROCID": str(rank)}) for rank in range(ranks)]:
        process.wait(0)
    assert lines(tmp_path / "run")[-1]["round"] == 2
