"""`fedloom kubernetes`. tests/docker/test_pods.py runs the pods' commands."""

import re

import pytest
import typer
import yaml

from fedloom.errors import InputError
from fedloom.launch.cli import app
from fedloom.launch.kubernetes import KubernetesOptions, manifests
from support.jobs import PLAIN, write_job
from support.kubernetes import control_plane
from support.pages import ROOT
from support.processes import wait_until

DIGITS = {"task": "digits", "rounds": 2}


@pytest.fixture
def printed(tmp_path):
    def printed(*overrides, job=DIGITS, image="fedloom:1", gpus=0, storage="1Gi", data=None):
        return manifests(write_job(tmp_path, job), list(overrides), KubernetesOptions(image, gpus, storage, data))

    return printed


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as api:
        yield api


def of_kind(kind, text):
    return [one for one in yaml.safe_load_all(text) if one["kind"] == kind]


def apply(api, text):
    """Gives the names of the master's Job and the workers'."""
    for document in re.split(r"(?m)^---\n", text):
        written = yaml.safe_load(document)
        assert api.create(written["kind"], document).get("data", {}).items() >= written.get("data", {}).items()
    return [job["metadata"]["name"] for job in of_kind("Job", text)]


def pods_of(api, job, count):
    wait_until(lambda: len(api.waiting_pods(job)) == count, f"{count} pods of {job}")
    return api.waiting_pods(job)


def wait_for_condition(api, job, kind):
    wait_until(lambda: kind in [one["type"] for one in api.get("Job", job)["status"].get("conditions", ())], kind)


def test_a_real_api_server_takes_every_option_and_odd_names(api, printed, tmp_path):
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets" / "größe.py").write_bytes("# coding: latin-1\nUNIT = 'µ'\n".encode("latin-1"))
    code = "import nets.größe\nfrom fedloom.tasks.digits import Digits\n\n\nclass Own(Digits):\n"
    (tmp_path / "own.py").write_text(code + "    def __init__(self, note=''):\n        super().__init__()\n")
    overrides = ["task.note=$(HOME) {worker}", "client.state_at=site", "algorithm=scaffold", "cluster.workers=3"]
    text = printed(*overrides, f"out={'A run_' * 20}", job=DIGITS | {"task": "own.py:Own"}, gpus=1, data="1e3")
    master, workers = apply(api, text)

    [pod] = pods_of(api, master, 1)
    assert "limits" not in pod["spec"]["containers"][0]["resources"]
    for pod in pods_of(api, workers, 3):
        [container] = pod["spec"]["containers"]
        assert container["resources"]["limits"] == {"nvidia.com/gpu": "1"}
        assert {"$(JOB_COMPLETION_INDEX)", "task.note=$$(HOME) {worker}", "cluster.device=cuda"} <= set(
            container["args"]
        )
        assert "JOB_COMPLETION_INDEX" in [variable["name"] for variable in container["env"]]
        job, runs, _, data = pod["spec"]["volumes"]
        assert {item["path"] for item in job["configMap"]["items"]} == {"job.yaml", "own.py", "nets/größe.py"}
        shared = api.get("PersistentVolumeClaim", runs["persistentVolumeClaim"]["claimName"])
        assert shared["spec"]["accessModes"] == ["ReadWriteMany"]
        assert data["persistentVolumeClaim"] == {"claimName": "1e3", "readOnly": True}


def test_the_job_controller_replaces_what_stops_or_crashes_but_not_a_bad_job(api, printed):
    master, workers = apply(api, printed("cluster.workers=2"))
    api.end_pod(pods_of(api, master, 1)[0], 75)
    stopped, crashed = pods_of(api, workers, 2)
    api.end_pod(stopped, 75)
    api.end_pod(crashed, 137)

    api.end_pod(pods_of(api, master, 1)[0], 2)
    wait_for_condition(api, master, "Failed")
    assert api.get("Job", master)["status"]["failed"] == 1  # the stop did not count
    api.end_pod(pods_of(api, workers, 2)[0], 0)
    wait_for_condition(api, workers, "SuccessCriteriaMet")


def test_each_call_makes_a_new_token_and_prints_only_manifests(cli, tmp_path):
    (tmp_path / "own.py").write_text("from fedloom.tasks.digits import Digits\nprint('hello')\n")
    job = write_job(tmp_path, DIGITS | {"task": "own.py:Digits"})
    said = [cli("kubernetes", job, "--image", "fedloom:1", "--workers", "5").replace("hello\n", "") for _ in range(2)]
    [first], [second] = (of_kind("Secret", text) for text in said)
    assert first["stringData"] != second["stringData"] and first["metadata"] != second["metadata"]
    assert of_kind("Job", said[0])[1]["spec"]["parallelism"] == 5


@pytest.mark.parametrize(
    ("overrides", "claims"),
    [
        (["algorithm=scaffold"], 1),
        (["client.local=[2.*]"], 2),
        (["privacy={unit: example, clip: 1, noise: 1, delta: 1e-5}"], 2),
    ],
)
def test_workers_get_a_volume_only_if_they_keep_something(printed, overrides, claims):
    assert len(of_kind("PersistentVolumeClaim", printed(*overrides, "cluster.workers=1", job=PLAIN))) == claims


def test_runs_with_similar_names_share_no_volume(printed):
    claims = [of_kind("PersistentVolumeClaim", printed(f"out={name}"))[0] for name in ("a-b", "a_b", "A-b", "é", "è")]
    assert len({claim["metadata"]["name"] for claim in claims}) == 5


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["task={name: csv, data: heart.csv, target: ill}"], {}, "as in task.data=/data/heart.csv"),
        (["task={name: csv, data: /data/a, test: ~/b.csv, target: ill}"], {"data": "a"}, "task.test is ~/b.csv"),
        (["init=runs/first"], {}, "init is runs/first, which no pod can see"),
        (["fork=runs/first@3"], {}, "fork is runs/first@3"),
        (["cluster.site_dir=/srv/site"], {}, "remove cluster.site_dir"),
        (["cluster.workers=0"], {}, "--workers N"),
        (["cluster.device=cuda"], {}, "with --gpus 1"),
        (["cluster.device=cpu"], {"gpus": 1}, "would stay idle"),
        (["cluster.parallel=fsdp", "cluster.ranks=4"], {"gpus": 2}, "Pass --gpus 4"),
        (["cluster.transport=nccl"], {"gpus": 1}, "needs a GPU at the master"),
        ([], {"image": "a b"}, "--image"),
        ([], {"storage": "10"}, "--storage"),
        ([], {"data": "/srv/data"}, "--data"),
        (["task.nothing=1"], {}, "unknown key 'task.nothing'"),
    ],
)
def test_what_could_not_run_is_refused(printed, overrides, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        printed(*overrides, **options)


def test_code_that_kubectl_could_not_apply_is_refused(printed, tmp_path):
    (tmp_path / "large.py").write_text("from fedloom.tasks.digits import Digits\n" + "# a long comment\n" * 20_000)
    with pytest.raises(InputError, match="Install the code in the image"):
        printed("task=" + str(tmp_path / "large.py:Digits"))


@pytest.mark.parametrize("role", ["coordinator", "site"])
def test_the_files_for_a_federation_are_accepted_and_their_commands_parse(api, role):
    text = (ROOT / "docker" / f"kubernetes.{role}.yaml").read_text()
    apply(api, text)
    [container] = api.get("StatefulSet", f"fedloom-{role}")["spec"]["template"]["spec"]["containers"]
    group, name, *words = container["args"]
    assert typer.main.get_command(app).commands[group].commands[name].make_context(name, words).params["metrics"]
