"""A site that shards the model over its own ranks."""

import json
import signal

import pytest
import torch

from fedloom.federation.jobs import jobs_of
from support.federation import TABLE, audit, configure, write_table
from support.jobs import bits, lines, merged, weights, write_job

SHARDED = ("cluster.device=cpu", "cluster.parallel=fsdp", "cluster.ranks=2")
#: A client's second round begins near the end of a pass, where the site skips a batch.
JOB = merged(TABLE, {"task": {"hidden": [8], "validation": 0.25}, "client": {"steps": 1}, "eval": {"every": 1}})


def with_a_rare_column(path):
    """All but three rows lack their cholesterol."""
    head, *rows = (line.split(",") for line in path.read_text().splitlines())
    for row in rows[3:]:
        row[head.index("chol")] = ""
    path.write_text("".join(",".join(row) + "\n" for row in (head, *rows)))


def test_it_trains_the_same_model_under_the_same_rules(consortium, cli, tmp_path):
    va, zurich = (consortium.site(name, approve="builtin") for name in ("va", "zurich"))
    (va.folder / "wards").mkdir()
    for name, rows in (("miller", 48), ("smith", 70)):
        write_table(va.folder / "wards" / f"{name}.csv", rows, name)
    with_a_rare_column(va.folder / "wards" / "smith.csv")
    configure(va, {"heart": "wards"}, approve="builtin")
    job = write_job(tmp_path, JOB, rounds=4)
    cli.start("site", "serve", zurich.folder)

    sharded = cli.start("site", "serve", va.folder, *SHARDED)
    master = cli.start("master", job, "--federation", "fed", "out=sharded", "cluster.parallel=fsdp")
    sharded.until(lambda: len(sharded.descendants()) >= 2)
    assert "each site decides" in master.wait(0)
    assert "miller" not in master.output and "without the rare values of the column 'chol'" in sharded.output
    [offer] = jobs_of(va)
    assert bits(offer.run) == bits(tmp_path / "sharded")
    own_lines = lines(offer.run)
    assert len(own_lines) == len(set(map(json.dumps, own_lines))) > 0
    taken = [line["sha256"] for line in audit(tmp_path / "fed", "upload") if line["site"] == "va"]
    assert [line["sha256"] for line in audit(va.folder, "upload")] == taken
    sharded.signal(signal.SIGTERM)
    sharded.wait(0)

    cli.start("site", "serve", va.folder)
    cli("master", job, "--federation", "fed", "out=whole")
    assert len(jobs_of(va)) == 1
    torch.testing.assert_close(weights(tmp_path / "sharded"), weights(tmp_path / "whole"), rtol=1e-5, atol=2e-6)
    for found, expected in zip(lines(tmp_path / "sharded"), lines(tmp_path / "whole"), strict=True):
        for key in ("examples", "train", "validation"):
            assert found.get(key) == pytest.approx(expected.get(key), abs=2e-5)


def test_it_refuses_a_small_client(consortium, cli, tmp_path):
    site = consortium.site("va", 9, approve="builtin")
    cli.start("site", "serve", site.folder, *SHARDED)
    master = cli.start("master", write_job(tmp_path, TABLE), "--federation", "fed")
    master.until("the site va refuses the job: policy.min_examples")
    assert not audit(site.folder, "upload")
