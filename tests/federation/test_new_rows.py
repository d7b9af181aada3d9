"""New rows wait at the site. Each test reads the rows in use off the column sums that a mock master gets."""

import random
from collections import Counter

import pytest

from fedloom.federation import intake
from fedloom.federation.disclosure import describe
from support.federation import TABLE, admit_new_rows, configure, offered, write_table
from support.site_master import Heard, Master, statistics

PATIENT = "MRN9000,oncology,91.3,333,1"
GROWING = """
import torch
from pathlib import Path
import fedloom

class Lines(fedloom.Task):
    def __init__(self, data: Path):
        self.data = data

    def model(self):
        return torch.nn.Linear(1, 2)

    def clients(self):
        count = len(self.data.read_text().splitlines())
        return {"all": torch.utils.data.TensorDataset(torch.ones(count, 1), torch.zeros(count, dtype=torch.long))}
"""


@pytest.fixture
def site(consortium):
    return consortium.site("va")


def edit(site, change, name="heart.csv"):
    header, *rows = (site.folder / "heart.csv").read_text().splitlines()
    (site.folder / name).write_text("\n".join([header, *change(rows)]) + "\n")


def newcomers(count, ward="oncology"):
    return [f"MRN{9100 + row},{ward},{30.05 + row},{150 + row},0" for row in range(count)]


def released(site, **task):
    """Each client's size, and its upload."""
    with Master(offered(site, TABLE, task=task)) as master:
        result, upload, _ = master.admit().ask()
    return [client.examples for client in result.clients], {name: flat.tolist() for name, flat in upload.items()}


def test_one_new_patient_changes_nothing_until_there_are_ten(site):
    january = released(site)
    edit(site, lambda rows: [PATIENT, *rows])
    assert released(site) == january
    edit(site, lambda rows: rows + newcomers(8))
    assert released(site) == january
    assert "60 rows are in use, and 9 new or changed rows wait" in describe(offered(site, TABLE), site.settings())
    edit(site, lambda rows: [*rows, "MRN9001,oncology,20.5,100,0"])
    assert released(site)[0] == [70]


def test_they_wait_in_every_job_and_in_the_statistics(site, monkeypatch):
    before = statistics(site, monkeypatch)
    edit(site, lambda rows: [*rows, PATIENT])
    for task in (
        {},
        {"features": ["chol"]},
        {"features": ["ward"], "categories": {"ward": ["oncology", "cardiology"]}},
    ):
        assert released(site, **task)[0] == [60]
    assert statistics(site, monkeypatch) == before
    edit(site, lambda rows: rows + newcomers(9))
    assert statistics(site, monkeypatch)["examples"] == 70
    edit(site, lambda rows: [*rows, "MRN9001,oncology,20.5,100,0"])
    assert released(site)[0] == [70]


def test_a_new_export_does_not_make_its_rows_new(site):
    """It has another name, other record numbers, and another spelling of the numbers."""
    january = released(site)
    edit(site, lambda rows: [f"X{row[:-2]}.0,{row[-1]}" for row in [*rows, PATIENT]], "february.csv")
    configure(site, {"heart": "february.csv"})
    assert released(site)[1]["buffers"] == january[1]["buffers"]


def test_a_job_on_persons_sees_the_same_rows(site):
    released(site)
    edit(site, lambda rows: [PATIENT, *rows])
    privacy = {"unit": "person", "clip": 1, "noise": 2, "delta": 1e-5}
    with Master(offered(site, TABLE, task={"person": "mrn", "standardize": False}, privacy=privacy)) as master:
        assert master.admit().ask()[0].clients[0].examples == 60


def test_another_name_for_the_file_has_the_same_rows(site):
    released(site)
    edit(site, lambda rows: [*rows, PATIENT])
    configure(site, {"heart": "heart.csv", "all": "heart.csv", "around": "tables"})
    (site.folder / "tables").mkdir()
    (site.folder / "tables" / "link.csv").symlink_to(site.folder / "heart.csv")
    assert released(site, data="site:all")[0] == released(site, data="site:around")[0] == [60]


def test_a_job_cannot_rename_the_columns_to_make_all_rows_new(site):
    released(site)
    edit(site, lambda rows: [*rows, PATIENT])
    with pytest.raises(Heard, match="InputError"):
        released(site, columns=["a", "b", "c", "d", "e"], features=["c"], target="e")


def test_a_job_that_reads_each_row_as_blank_does_not_make_them_new(site):
    rows = (site.folder / "heart.csv").read_text().splitlines()[1:]
    configure(site, max_epsilon=1e6)
    privacy = {"unit": "example", "clip": 1, "noise": 2, "delta": 1e-5}

    def size(rows, columns):
        (site.folder / "heart.csv").write_text("\n".join(rows) + "\n")
        task = {"columns": list(columns), "features": ["c"], "target": "d", "standardize": False}
        with Master(offered(site, TABLE, task=task, privacy=privacy)) as master:
            return master.admit().ask()[0].clients[0].examples

    assert size(rows, "abcde") == size([PATIENT, *rows], "abcd") == size([PATIENT, *rows], "abcde") == 60


def test_each_client_waits_for_its_own_rows(site):
    by_ward = {"partition": {"name": "column", "column": "ward"}}
    assert released(site, **by_ward)[0] == [30, 30]
    edit(site, lambda rows: [*rows, PATIENT, *newcomers(12, "cardiology")])
    assert released(site)[0] == [72]
    assert released(site, **by_ward)[0] == [42, 30]


@pytest.mark.parametrize(
    "change", [lambda rows: rows[1:], lambda rows: [PATIENT, *rows[1:]]], ids=["deleted", "changed"]
)
def test_a_row_that_goes_takes_nine_with_it_until_new_ones_come(site, change):
    released(site)
    edit(site, change)
    fewer = released(site)
    assert fewer[0] == [50] and released(site) == fewer
    edit(site, lambda rows: rows + newcomers(10))
    assert released(site)[0] == [len((site.folder / "heart.csv").read_text().splitlines()) - 1]


def test_a_refused_job_lets_no_row_in_and_the_operator_can(site):
    write_table(site.folder / "heart.csv", 9)
    with pytest.raises(Heard, match=r"policy\.min_examples"):
        released(site)
    write_table(site.folder / "heart.csv", 11)
    assert released(site)[0] == [11]
    write_table(site.folder / "heart.csv", 12)
    admit_new_rows(site)
    assert released(site)[0] == [12]


def test_a_damaged_record_lets_no_row_in(site):
    released(site)
    [record] = (site.folder / intake.FOLDER).iterdir()
    record.write_text(record.read_text().replace('"waiting": 0', '"waiting": 1'))
    with pytest.raises(Heard, match="InputError"):
        released(site)
    assert "is damaged. Restore it" in describe(offered(site, TABLE), site.settings())


def test_a_job_on_data_that_is_no_table_waits_as_a_whole(site, tmp_path):
    (tmp_path / "task.py").write_text(GROWING)
    job = offered(site, {"task": {"name": f"{tmp_path}/task.py:Lines", "data": "site:heart"}, "rounds": 3})

    def size(approve=False):
        with Master(job, approve=approve) as master:
            return master.admit().ask()[0].clients[0].examples

    assert size(approve=True) == 61
    edit(site, lambda rows: [*rows, PATIENT])
    with pytest.raises(Heard, match=r"has yet to approve .* fewer than 10 examples"):
        size()
    edit(site, lambda rows: rows + newcomers(9))
    assert size() == 71
    edit(site, lambda rows: rows[1:])
    assert size(approve=True) == 70


def test_such_data_waits_in_another_job_too(site, tmp_path):
    (tmp_path / "task.py").write_text(GROWING)
    (tmp_path / "other.py").write_text(GROWING.replace("ones", "zeros"))

    def size(file, seed):
        task = {"name": f"{tmp_path}/{file}:Lines", "data": "site:heart"}
        with Master(offered(site, {"task": task, "rounds": 3, "seed": seed})) as master:
            return master.admit().ask()[0].clients[0].examples

    assert size("task.py", 0) == 61
    edit(site, lambda rows: [*rows, PATIENT])
    for file in ("task.py", "other.py"):
        with pytest.raises(Heard, match=r"has yet to approve .* 'heart' has changed"):
            size(file, 1)
    edit(site, lambda rows: rows + newcomers(9))
    assert size("task.py", 2) == size("other.py", 2) == 71
    edit(site, lambda rows: rows[1:])
    with pytest.raises(Heard, match="has yet to approve"):
        size("task.py", 3)
    assert size("task.py", 3) == 70  # a person has approved it again


def test_a_site_that_names_its_persons_counts_those(site):
    configure(site, person="mrn")
    privacy = {"unit": "person", "clip": 1, "noise": 2, "delta": 1e-5}
    job = offered(site, TABLE, task={"person": "mrn", "standardize": False}, privacy=privacy)

    def persons():
        with Master(job) as master:
            return master.admit().said[2].ready.sizes[0]

    visits = [f"MRN9000,oncology,{70 + visit},333,1" for visit in range(12)]
    assert persons() == 60
    edit(site, lambda rows: [*rows, *visits, *newcomers(8), ",oncology,20.5,100,0"])
    assert persons() == 60
    edit(site, lambda rows: [*rows, "MRN9001,oncology,20.5,100,0"])
    assert persons() == 70
    edit(site, lambda rows: [row for row in rows if row not in visits])
    assert persons() == 60


@pytest.mark.parametrize("seed", range(20))
def test_the_rows_in_use_never_change_by_a_few_persons(seed):
    draw = random.Random(seed)
    persons = [str(draw.randrange(60)) for _ in range(300)]
    made = (intake.Row(str(number), ("abc"[int(one) % 3],), one) for number, one in enumerate(persons))
    rows = [next(made) for _ in range(150)]
    record = intake.Record(used=rows)
    history = [set(rows)]
    for _ in range(12):
        gone = draw.choice([None, draw.choice(rows).person])
        rows = [row for row in rows if row.person != gone] + [next(made) for _ in range(draw.randrange(9))]
        admission = intake.admit(record, rows, 4, b"secret")
        record = intake.Record(used=[rows[at] for at in admission.used], resting=[rows[at] for at in admission.resting])
        differing = {(row.groups, row.person) for row in history[-1].symmetric_difference(record.used)}
        assert all(count >= 4 for count in Counter(groups for groups, _ in differing).values())
        history.append(set(record.used))
    assert len(history[-1] - history[0]) > 10


@pytest.mark.parametrize("seed", range(20))
def test_no_two_sets_of_rows_in_use_ever_differ_by_a_few(seed):
    draw = random.Random(seed)
    made = (intake.Row(str(number), (draw.choice("abc"),)) for number in range(10_000))
    rows = [next(made) for _ in range(90)]
    record = intake.Record(used=rows)
    history = [set(rows)]
    for _ in range(12):
        rows = draw.sample(rows, len(rows) - draw.choice([0, 0, 1, 3])) + [next(made) for _ in range(draw.randrange(9))]
        admission = intake.admit(record, rows, 5, b"secret")
        record = intake.Record(used=[rows[at] for at in admission.used], resting=[rows[at] for at in admission.resting])
        assert admission.has_changed == (set(record.used) != history[-1])
        for earlier in history:
            differing = Counter(row.groups for row in earlier.symmetric_difference(record.used))
            assert all(count >= 5 for count in differing.values())
        history.append(set(record.used))
    assert len(history[-1] - history[0]) > 10
