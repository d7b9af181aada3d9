"""From arguments and sweep files to points."""

import pytest

from fedloom.config.grid import command_line_layer, load_plan, split_values
from fedloom.errors import InputError
from support.jobs import PLAIN, write_job


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1,2", ["1", "2"]),
        ("[1,2],[3]", ["[1,2]", "[3]"]),
        ("{name: a, b: [1, 2]},c", ["{name: a, b: [1, 2]}", "c"]),
        ('\'a,b\',"c,\\"d"', ["'a,b'", '"c,\\"d"']),
        ("it's,Bob's", ["it's", "Bob's"]),
        ("['],', b],c", ["['],', b]", "c"]),
        ("site{worker}.csv", ["site{worker}.csv"]),
        ("", [""]),
    ],
)
def test_commas_in_brackets_and_quotes_belong_to_the_value(text, values):
    assert split_values(text) == values


@pytest.fixture
def plan(tmp_path):
    def plan(text, *overrides):
        write_job(tmp_path, PLAIN, client={"epochs": 2})
        (tmp_path / "sweeps").mkdir(exist_ok=True)
        (path := tmp_path / "sweeps" / "s.yaml").write_text(text)
        return load_plan(path, command_line_layer(overrides))

    return plan


FILE = """
job: ../job.yaml
init: start.safetensors
client.epochs: 3
grid: {seed: [0, 1], client.optimizer.lr: [0.1, 0.2]}
variants:
  A:
  B: {client.optimizer: adam, client.steps: 4, grid: {rounds: [5]}}
"""


def test_a_variant_goes_over_the_file_and_the_command_line_over_both(plan, tmp_path):
    points = plan(FILE).points
    assert [point.folder.name for point in points] == [
        *(f"A_client.optimizer.lr={lr}_seed={seed}" for lr in (0.1, 0.2) for seed in (0, 1)),
        *(f"B_rounds=5_seed={seed}" for seed in (0, 1)),
    ]
    first, last = points[0].load().job, points[-1].load().job
    assert (first.client.epochs, first.client.optimizer.options, first.rounds) == (3, {"lr": 0.1}, 2)
    assert (last.client.epochs, last.client.steps, last.client.optimizer.options, last.seed) == (None, 4, {}, 1)
    assert last.out == tmp_path / "sweeps" / "runs" / "s" / "B_rounds=5_seed=1"
    [point] = plan(FILE, "variant=B", "seed=1").points
    assert point.folder == last.out, "a part of a sweep must find the runs of the whole"


def test_a_path_starts_from_the_place_where_it_is_written(plan, tmp_path, monkeypatch):
    monkeypatch.chdir("/")
    found = plan(FILE, "task.data=x").points[0].load()
    assert found.job.init == tmp_path / "sweeps" / "start.safetensors"
    assert (str(found.base("task.data")), found.base("task.name").resolve()) == ("/", tmp_path)
    assert str(plan(FILE, "init=a").points[0].load().job.init) == "/a"


def test_any_value_gives_a_folder_of_its_own_inside_the_sweeps(plan):
    values = ["../../x", "a/b", "a b", "a-b", "é", "è", "x" * 500, "x" * 501]
    found = plan("job: ../job.yaml\nvariants: {'..': {}, results.csv: {}}", f"task.note={','.join(values)}")
    names = {point.folder.name for point in found.points if point.folder.parent == found.folder}
    assert len(names) == 16 and max(map(len, names)) < 140
    names = [point.folder.name for point in plan("job: ../job.yaml\nvariants: {'..': {}, results.csv: {}}").points]
    assert len(names) == 2 and not {"", "..", "results.csv"} & set(names)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (FILE, "seed=0,", "empty value"),
        (FILE, "seed=0,0", "is there 2 times"),
        (FILE, "out=a,b", "one folder"),
        (FILE, "variant=C", "no variant 'C'"),
        (FILE, "seed", "not an override"),
        (FILE, " ".join(f"task.k{key}=1,2" for key in range(60)), "over 10,000 points"),
        ("grid: {seed: 3}", "", "needs a list"),
        ("grid: {seed: []}", "", "needs a list"),
        ("grid: {client: {steps: [1]}}", "", "with dots"),
        ("grid: [seed]", "", "should hold keys"),
        ("grid: {1: [1]}", "", "not a job's key"),
        ("seed: 1\ngrid: {seed: [1]}", "", "both in the grid and beside"),
        ("variants: [a]", "", "a name for each"),
        ("variants: {a: 1}", "", "keys below it"),
        ("variants: {a: {out: x}}", "", "Move out"),
        ("job: {task: digits}", "", "path of a job file"),
        ("table: {metric: x}", "", "Did you mean 'metrics'"),
        ("table: {target: 0.9}", "", "table.target"),
        ("table: {target: test.accuracy}", "", "a metric and a number"),
        ("- 1", "", "neither a job nor a sweep"),
    ],
)
def test_a_bad_sweep_is_refused(plan, text, overrides, message):
    with pytest.raises(InputError, match=message):
        plan(text, *overrides.split())


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("client.optimizer.lr: 0.05\ngrid: {client.optimizer: [sgd, adam]}", []),
        ("", ["client.optimizer.lr=0.05", "client.optimizer=sgd,adam"]),
    ],
)
def test_a_key_holds_beside_its_swept_section(plan, text, overrides):
    specs = [point.load().job.client.optimizer for point in plan(f"job: ../job.yaml\n{text}", *overrides).points]
    assert [(spec.name, spec.options) for spec in specs] == [("sgd", {"lr": 0.05}), ("adam", {"lr": 0.05})]
