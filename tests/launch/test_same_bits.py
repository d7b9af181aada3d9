import pytest

from support.jobs import FRAGILE, bits, merged, results, write_job


@pytest.mark.parametrize(
    "overrides",
    [
        "cluster.workers=1",
        "cluster.workers=2",
        "cluster.workers=3",
        "cluster.workers=2 cluster.transport=grpc",
        "cluster.workers=2 cluster.transport=nccl",
        "cluster.workers=2 eval.where=workers",
        "cluster.workers=1 cluster.loader_workers=1",
    ],
)
def test_same_bits_and_metrics_as_in_one_process(cli, train, tmp_path, overrides):
    job = merged(FRAGILE, {"task": {"hidden": 2000}} if "transport" in overrides else {})  # too large for a message
    alone = train(job, cluster={"workers": 0})
    cli("run", write_job(tmp_path, job), *overrides.split(), env={"OMP_NUM_THREADS": "2"})
    assert bits(tmp_path / "run") == bits(alone.out)
    assert results(tmp_path / "run") == results(alone.out)


def test_the_seed_decides_the_result(train):
    one, other = (train(FRAGILE, seed=seed, cluster={"workers": 0}) for seed in (0, 1))
    assert bits(one.out) != bits(other.out)


def test_python_starts_worker_processes_too(train):
    alone, apart = (train(FRAGILE, cluster={"workers": workers}) for workers in (0, 2))
    assert bits(apart.out) == bits(alone.out)
    assert apart.history[-1]["test"] == alone.history[-1]["test"]
