"""What a master hears of clients whose files are named after patients."""

import json

import pytest
import torch

from fedloom.federation.migrate import migrate_site
from fedloom.federation.pseudonyms import file_names
from fedloom.model.tensors import safetensors_pieces
from fedloom.protos import control_pb2 as pb
from fedloom.system.files import write_file
from fedloom.system.state_files import RECEIPT, file_name, home_of
from fedloom.worker.states import SiteStates, home_of_site
from support.federation import TABLE, configure, offered, write_table
from support.site_master import Heard, Master

OWN = """
from pathlib import Path
import torch
from torch.utils.data import TensorDataset
import fedloom

class Own(fedloom.Task):
    def __init__(self, data: Path, ids: str):
        files = sorted(data.iterdir())
        self.ids = {
            "stems": [file.stem for file in files],
            "parts": [file.stem.split("-")[0].upper() for file in files],
            "folder": [data.name],
            "own": ["all"],
        }[ids]

    def model(self):
        return torch.nn.Linear(1, 2)

    def clients(self):
        return {id: TensorDataset(torch.ones(10, 1), torch.zeros(10).long()) for id in self.ids}
"""
SIZES = {"miller-4711": 20, "smith-0815": 30}


def with_patients(site):
    (site.folder / "patients").mkdir()
    for name, rows in SIZES.items():
        write_table(site.folder / "patients" / f"{name}.csv", rows, name)
    configure(site, {"heart": "patients"})
    return site


@pytest.fixture
def site(consortium):
    return with_patients(consortium.site("va"))


def sizes(job):
    with Master(job) as master:
        return {report.client: report.examples for report in master.admit().ask()[0].clients}


def test_no_name_leaves_and_the_site_knows_who_is_who(site):
    job = offered(site, TABLE, task={"test": "site:tests"}, eval={"per_client": True})
    (site.folder / "tests").mkdir()
    write_table(site.folder / "tests" / "jones.csv", 20)
    configure(site, {"heart": "patients", "tests": "tests"})
    with Master(job) as master:
        master.admit().ask()
        assert [report.client for report in master.ask(pb.Work.TEST)[0].clients] == ["va/0"]
    said = "".join(map(str, master.said))
    assert not [name for name in ("miller", "smith", "jones", "patients") if name in said]
    clients = {"va/0": "miller-4711", "va/1": "smith-0815"}
    assert json.loads((job.run / "client-ids.json").read_text()) == {"clients": clients, "test": {"va/0": "jones"}}
    assert file_names(job, "run") == clients


def test_a_client_keeps_its_id_when_files_come_and_go_and_in_another_job(site):
    assert sizes(offered(site, TABLE)) == {"va/0": 20, "va/1": 30}
    write_table(site.folder / "patients" / "adams.csv", 40)
    (site.folder / "patients" / "miller-4711.csv").unlink()
    assert sizes(offered(site, TABLE, task={"hidden": [2]})) == {"va/1": 30, "va/2": 40}


def test_a_value_of_a_column_keeps_its_id_too(consortium):
    site = consortium.site("va")
    job = offered(site, TABLE, task={"partition": {"name": "column", "column": "ward"}})
    assert sizes(job) == {"va/0": 30, "va/1": 30}
    with (site.folder / "heart.csv").open("a") as file:
        file.writelines(f"MRN{row},burns,{40 + row},200,{row % 2}\n" for row in range(12))
    assert sizes(job) == {"va/0": 30, "va/1": 30, "va/2": 12}


def test_a_site_with_another_key_gives_the_same_bits(site, consortium):
    twin, uploads = site.create(consortium.folder / "twin", "va"), []
    for one in (site, with_patients(twin)):
        with Master(offered(one, TABLE)) as master:
            uploads.append(master.admit().ask()[1]["parameters"])
    assert torch.equal(*uploads)


@pytest.mark.parametrize(
    ("ids", "heard"),
    [("stems", ["va/0", "va/1"]), ("parts", ["va/0", "va/1"]), ("folder", ["va/0"]), ("own", ["va/all"])],
)
def test_a_jobs_own_ids_leave_only_if_they_are_like_no_files_name(site, tmp_path, ids, heard):
    (tmp_path / "own.py").write_text(OWN)
    task = {"name": f"{tmp_path}/own.py:Own", "data": "site:heart", "ids": ids}
    assert list(sizes(offered(site, {"task": task, "rounds": 1}))) == heard


@pytest.mark.parametrize("harm", ["lost", "cut", "changed"])
def test_numbers_are_never_given_out_anew(site, harm, caplog):
    sizes(job := offered(site, TABLE))
    path = site.folder / "clients.json"
    text = path.read_text()
    path.write_text(text[:-9] if harm == "cut" else text.replace('"1"', '"2"'))
    if harm == "lost":
        path.unlink()
    with pytest.raises(Heard, match="InputError at the site va"):
        sizes(job)
    assert f"{path}, which has the clients' pseudonyms, is missing or damaged" in caplog.text


def test_a_run_from_before_the_pseudonyms_goes_on_with_its_ids_and_its_state(site):
    """Its state is named by a checksum, which is also the master's receipt."""
    state, client = {"position": torch.tensor(1)}, "va/miller-4711"
    home = home_of(home_of_site(site.folder / "state", client) / "run", client)
    home.mkdir(parents=True)
    crc = write_file(home / "draft", safetensors_pieces(state))
    (home / "draft").rename(home / file_name(1, crc))
    job = offered(site, TABLE, client={"steps": 1, "batch_size": 5, "accumulate": 2})
    job.run.mkdir(parents=True)
    (job.run / "name").write_text("run")
    migrate_site(site.folder)
    receipt = {RECEIPT: torch.tensor([1, crc])}
    for round in (2, 3):
        with Master(job) as master:
            assert master.admit().ids == [client, "va/smith-0815"]
            master._receipt = receipt
            master.ask(round=round, clients=[client])
            receipt = master._receipt
    assert SiteStates(site.folder / "state", "run").read(client, receipt)["position"] > 1

    with Master(job) as master:
        master._welcome.run = "next"
        assert master.admit().ids == ["va/0", "va/1"]


def test_a_run_without_state_is_known_by_its_metrics(site):
    job = offered(site, TABLE)
    job.run.mkdir(parents=True)
    (job.run / "name").write_text("run")
    (job.run / "metrics.jsonl").write_text('{"round": 1, "clients": ["va/miller-4711"], "train": {"loss": 1.0}}\n')
    migrate_site(site.folder)
    assert sizes(job) == {"va/miller-4711": 20, "va/smith-0815": 30}

    write_table(site.folder / "jones-42.csv", 25)
    configure(site, {"heart": "patients", "lung": "jones-42.csv"})
    assert sizes(offered(site, TABLE, task={"data": "site:lung"})) == {"va/0": 25}, "the name is not for other data"


def test_a_master_cannot_pass_its_run_off_as_an_earlier_one(site):
    job = offered(site, TABLE)
    job.folder_for("run")  # as when it hands over a model unasked
    assert list(sizes(job)) == list(sizes(job)) == ["va/0", "va/1"]
