"""Jobs that are whole projects: `about`, `sites`, `include` and `requires`."""

import json

import pytest

from fedloom.config.code import edited_files
from fedloom.config.jobfile import load_job
from fedloom.errors import FedloomError, InputError
from fedloom.federation.jobs import SiteJob
from fedloom.federation.offer import Offer, make_offer
from fedloom.launch.load import load_program
from fedloom.launch.rehearsal import check_any_job
from fedloom.launch.shipping import ship
from fedloom.master.store.settling import file_checksums
from fedloom.master.store.sites import retire
from support.federation import TABLE, audit, offered, poll, take_part, write_table
from support.jobs import bits, write_job

TASK = """
import json
from pathlib import Path

from fedloom.tasks.tabular import Csv


class Risk(Csv):
    def __init__(self, data: Path, columns_file: Path):
        target = json.loads((Path(__file__).parents[1] / "configs/target.json").read_text())
        with open("configs/classes.json") as file:
            classes = json.load(file)
        super().__init__(data=data, features=json.loads(columns_file.read_text()), target=target, classes=classes)
"""
PROJECT = TABLE | {
    "task": {"name": "src/risk.py:Risk", "data": "site:heart", "columns_file": "configs/columns.json"},
    "about": {"title": "Heart risk", "purpose": "Protocol 2027-14"},
    "include": ["configs/*.json"],
    "requires": ["torch>=2", "pywin32; sys_platform == 'none'"],
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("src", "configs"):
        (tmp_path / folder).mkdir()
    (tmp_path / "src/risk.py").write_text(TASK)
    for name, value in {"target": "ill", "classes": [0, 1], "columns": ["age", "chol"]}.items():
        (tmp_path / f"configs/{name}.json").write_text(json.dumps(value))
    return write_job(tmp_path, PROJECT)


def test_a_project_runs_at_the_sites_that_it_names(consortium, project, cli, tmp_path):
    va, zurich = consortium.site("va"), consortium.site("zurich")
    master = cli.start("master", project, "--federation", "fed", "sites=[va]", "out=run")
    master.until("listening")
    with pytest.raises(FedloomError, match="its job is for other sites"):
        poll(zurich)
    job = take_part(va, master).result()
    assert "warning" not in master.wait(0)
    assert bits(job.run) == bits(tmp_path / "run")
    with pytest.raises(InputError, match="fedloom federation remove FED va"):
        retire(
            tmp_path / "run",
            json.loads(next(tmp_path.glob("run/checkpoints/sites/" + 16 * "?" + ".json")).read_text())[0],
        )
    offer = job.offer()
    assert (offer.title, offer.purpose) == ("Heart risk", "Protocol 2027-14")
    assert sorted(offer.files) == ["configs/classes.json", "configs/columns.json", "configs/target.json", "src/risk.py"]
    assert str(tmp_path).encode() not in offer.content
    assert not [line for line in audit(tmp_path / "fed") if line.get("job") and line.get("site") == "zurich"]


def test_a_check_tries_the_offer_in_an_empty_folder(project, tmp_path):
    write_table(tmp_path / "sample.csv", 40)
    said = "\n".join(check_any_job(project, [], {"heart": tmp_path / "sample.csv"}))
    assert "with 4 files" in said and "one step:  loss" in said
    with pytest.raises(FedloomError, match=r"(?s)fails in an empty folder.*target\.json.*`include`"):
        list(check_any_job(project, ["include=[configs/c*.json]", "task.data=sample.csv"], {}))
    with pytest.raises(InputError, match=r"task\.columns_file must be.*`include`"):
        list(check_any_job(project, ["include=[configs/target.json]"], {}))
    with pytest.raises(InputError, match="the job has no site:haert"):
        list(check_any_job(project, [], {"haert": tmp_path / "sample.csv"}))


def test_the_files_keep_their_places_on_the_way_to_a_cluster(project):
    shipment = ship(project, load_job(project), load_program(project), "/job")
    assert {"job.yaml", "src/risk.py", "configs/target.json"} < shipment.files.keys()
    assert shipment.overrides == ['task.name="/job/src/risk.py:Risk"']


def test_a_resume_would_notice_an_edit_to_an_included_file(project, tmp_path):
    before = file_checksums(load_program(project))
    (tmp_path / "configs/columns.json").write_text('["chol", "age"]')
    assert edited_files(before, file_checksums(load_program(project))) == ["the included file"]


def test_an_unknown_site_is_named(consortium):
    consortium.site("zurich")
    with pytest.raises(InputError, match=r"sites: the federation has no site named 'zurih'.*zurich"):
        consortium.federation.only(["zurih"])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("include=[configs/*.yaml]", "no file in .* matches 'configs/\\*.yaml'"),
        ("include=[../*]", "leaves the job's folder"),
        ("include=[/etc/passwd]", "leaves the job's folder"),
        ("include=[weights.bin]", "weights.bin is no text"),
        ("include=[large.txt]", "large.txt has over 1 MiB"),
        ("include=[many]", "over 64 files"),
        ("requires=['monai @ https://example.org/monai.zip']", "is no package"),
        ("requires=['monai=>1']", "is no package"),
        ("task=digits", "only built-in code"),
    ],
)
def test_what_cannot_go_with_a_job(project, tmp_path, override, words):
    (tmp_path / "weights.bin").write_bytes(b"\x80\x00")
    (tmp_path / "large.txt").write_text("a" * (2 << 20))
    (tmp_path / "many").mkdir()
    for number in range(65):
        (tmp_path / f"many/{number}.txt").touch()
    with pytest.raises(InputError, match=words):
        make_offer(load_program(project, [override]).job)


def test_patterns_hold_wherever_the_job_is_loaded_again(project, tmp_path, monkeypatch):
    job = load_program(project).job
    monkeypatch.chdir(tmp_path / "src")
    assert make_offer(load_job(job.plain()).job).id == make_offer(job).id


def test_a_missing_package_blocks_the_approval(consortium):
    site = consortium.site("va", approve="builtin")
    job = offered(site, TABLE, requires=["torch>=2", "torch<1", "no-such-package>=1.4"])
    state, reason = job.status(site.settings())
    assert state == "refused" and "the site lacks torch<1, no-such-package>=1.4." in reason
    with pytest.raises(InputError, match="no-such-package"):
        job.approve()


@pytest.mark.parametrize(
    "fields",
    [
        {"title": 1},
        {"title": "a" * 201},
        {"purpose": "\ud800"},
        {"submitter": "a\nb"},
        {"requires": "torch"},
        {"requires": ["a b"]},
    ],
)
def test_labels_that_make_no_sense(consortium, fields):
    site = consortium.site("va")
    content = Offer(offered(site, TABLE).offer().settings, {}, **fields).content
    assert SiteJob.receive(site, content).status(site.settings()) == ("refused", "the offer is malformed")
