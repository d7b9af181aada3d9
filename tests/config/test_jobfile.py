import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom import InputError
from fedloom.config import yamlfile
from fedloom.config.job import Job
from fedloom.config.jobfile import flatten, load_job
from fedloom.config.training import RateSchedule

BASE = "task: digits\nrounds: 3\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_job(tmp_path / "job.yaml", overrides).job

    return load


def test_only_task_and_rounds_are_required(load, tmp_path):
    job = load(BASE)
    assert (job.algorithm.name, job.client.epochs, job.cohort_size(7)) == ("fedavg", 1, 7)
    assert job.server.optimizer.model_dump() == {"name": "sgd", "lr": 1.0}
    assert job.out == tmp_path / "runs" / "job"


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-3", 0.001), ("5E+2", 500.0), (".5", 0.5), ("010", 10), ("1_000", 1000), ("1:30", "1:30"), ("'1e-3'", "1e-3")],
)
def test_numbers_read_as_people_mean_them(load, text, value):
    for job in load(f"rounds: 1\ntask:\n  name: x\n  key: {text}"), load(BASE, f"task.key={text}"):
        assert (type(job.task.options["key"]), job.task.options["key"]) == (type(value), value)


@pytest.mark.parametrize(("text", "size"), [("1", 1), ("1.0", 40), ("0.25", 10), ("0.001", 1), ("7", 7), ("'7'", 7)])
def test_an_integer_is_a_count_and_a_float_a_fraction(load, text, size):
    job = load(f"{BASE}clients_per_round: {text}")
    assert job.cohort_size(40) == load(yamlfile.dump(job.plain())).cohort_size(40) == size


def test_overrides(load):
    text = BASE + "algorithm: fedprox\nclient: {epochs: 2, optimizer: &both {name: Adam}}\nserver: {optimizer: *both}"
    job = load(text, "algorithm.mu=0.5", "client.steps=4", "client.optimizer.lr=1e-3", "task.data={worker}/a=b")
    assert job.algorithm.model_dump() == {"name": "fedprox", "mu": 0.5}
    assert (job.client.epochs, job.client.steps) == (None, 4)
    assert (job.client.optimizer.options, job.server.optimizer.options) == ({"lr": 0.001}, {})
    assert job.task.options == {"data": "{worker}/a=b"}


def test_paths_start_at_the_job_file_or_on_the_command_line_here(load, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    job = load(BASE + "out: a\ninit: b", "init=c")
    assert (job.out, job.init) == (tmp_path / "a", here / "c")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_reads_like_a_clean_one(load, caplog, encoding):
    text = "```yaml\n# café\ntask: digits\t\nrounds: 3\nclient:\n\N{NO-BREAK SPACE} epochs: 2\neval:\n```"
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(BASE + "client: {epochs: 2}")
    assert not caplog.messages


@pytest.mark.parametrize(("first", "second", "line"), [("cp1252", "utf-8", 2), ("utf-8", "cp1252", 1)])
def test_a_file_in_two_encodings_is_refused(load, first, second, line):
    with pytest.raises(InputError, match=f"line {line}: this line is UTF-8, and others are not"):
        load("# café\n".encode(first) + f"out: Zürich\n{BASE}".encode(second))


def test_a_file_in_another_encoding_is_refused(load):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        load(f"{BASE}# 年齢、性別".encode("shift-jis"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "rouds: 2", "unknown key 'rouds'. Did you mean 'rounds'?"),
        ("task: x\nRounds: 2", "unknown key 'Rounds'. Did you mean 'rounds'?"),
        (BASE + "client: {batchsize: 2}", "unknown key 'client.batchsize'. Did you mean 'batch_size'?"),
        ("task: x\nrounds: 1\nround: 3", "not 3. Did you mean 'rounds'?"),
        (BASE + "client: {lr: 0.1}", "Did you mean 'client.optimizer.lr'?"),
        (BASE + "epochs: 2", "Did you mean 'client.epochs'?"),
        (BASE + "cluster: {tls: {certs: a}}", "Did you mean 'cert'?"),
        (BASE + "seed: 1\nrounds: 4", "line 4: the key 'rounds' is given twice (first on line 2)"),
        (BASE + "client: {epochs: 1, epochs: 2}", "'epochs' is given twice"),
        ("task: x", "the key 'rounds' is missing"),
        ("task: x\nrounds: many", "rounds: should be a valid integer"),
        ("task: x\nrounds: -1", "rounds: should be greater than or equal to 0"),
        (BASE + "clients_per_round: 10.0", "a whole number of clients, or a fraction"),
        (BASE + "client: {epochs: 1, steps: 1}", "epochs or steps, not both"),
        (BASE + "client: 3", "client: should hold keys and values"),
        (BASE + "client: {schedule: step}", "a step schedule needs every and gamma"),
        (BASE + "client:\n\tepochs: 1", "line 4: "),
        (BASE + "client:\n\tepochs: 1", "spaces, not tabs"),
        (BASE + "seed: !!python/object/apply:os.getpid []", "line 3"),
        ("", "is not a job"),
        ("- a\n- b", "is not a job"),
        (b"\x00\x01\xff", "is not YAML"),
        ("a: " + "[" * 5000, "nested over 32 deep"),
        ("a: &a [*a]", "expands to over"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)), "expands to over"),
        ("#" * (1 << 20) + "\n", "the limit for a job file"),
        (f"a: &a {'x' * 70_000}\nseed: [{'*a, ' * 30}]", "line 1: expands to over 1,048,576 characters"),
        (f"a: &a\n  ? {'x' * 70_000}\nseed: [{'*a, ' * 30}]", "expands to over 1,048,576 characters"),
        # In quadratic time, this would take longer than a test may.
        (BASE + f"seed: {'1' * 300_000}x", "seed: "),
        (BASE + f"seed: {'1' * 101}", "line 3: a whole number has over 100 digits"),
        (BASE + f"seed: 1{'_000' * 5000}", "line 3: a whole number has over 100 digits"),
        (BASE + f"? {'k' * 5000}\n: 1", "unknown key 'kkk"),
        (BASE + f"clients_per_round: {'x' * 5000}", "a whole number of clients"),
        (BASE + f"seed: *{'x' * 5000}", "undefined alias"),
        ("rounds: 1\ntask: {name: x, a: {1: a, 01: b}}", "'01' is given twice"),
        ("rounds: 1\ntask: {name: x, a: {no: a, false: b}}", "'false' is given twice"),
        (BASE + 'out: "a\\0b"', "cannot be a path"),
        (BASE + 'init: "a\\ud800"', "cannot be a path"),
        (BASE + f"out: {'a/' * 3000}", "cannot be a path: it has over 4,096 bytes"),
        (BASE + 'out: "\\UFFFFFFFF"', "is not YAML"),
        (BASE + "seed:\t1", "spaces, not tabs"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_job_gets_one_clear_message(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)) as refusal:
        load(text)
    assert len(str(refusal.value)) < 1100


def test_reading_stops_at_the_limit_of_values(load, monkeypatch):
    monkeypatch.setattr(yamlfile, "MAX_VALUES", 10)
    assert load("rounds: 1\ntask: {name: x, a: [1, 2, 3, 4, 5]}").task.options == {"a": [1, 2, 3, 4, 5]}
    with pytest.raises(InputError, match="line 11: holds over 10 values"):
        load("- 1\n" * 20 + "]")


def test_a_loop_of_links_is_no_path(load, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(InputError, match="cannot be a path"):
        load(BASE + "out: loop/run")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("!!str 010", "010"),
        ("!!float 1", 1.0),
        ("!!int '7'", 7),
        ("!!bool yes", True),
        ("!!null ''", None),
        ("!!seq [a]", ["a"]),
        ("!!map {<<: {a: 1}}", {"a": 1}),
        ("<<", "<<"),
        ('"\\ud83d\\ude00"', "\N{GRINNING FACE}"),
    ],
)
def test_a_tag_that_fits_its_value_is_obeyed(load, text, value):
    for job in load(f"rounds: 1\ntask:\n  name: x\n  key: {text}"), load(BASE, f"task.key={text}"):
        assert (type(job.task.options["key"]), job.task.options["key"]) == (type(value), value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("!!timestamp 2026-01-02", "2026-01-02"),
        ("!!set {a}", ["a"]),
        ("!!omap [a: 1]", [["a", 1]]),
        ("!!binary aGk=", "hi"),
    ],
)
def test_the_tags_of_other_types_become_json_values(text, value):
    assert load_job({"task": "x", "rounds": 1}, [f"task.key={text}"]).job.task.options["key"] == value


def test_every_other_tag_is_refused_by_name(load):
    tags = ["!!int", "!!float", "!!bool", "!!null", "!!binary", "!!timestamp", "!!set", "!!omap", "!!pairs", "!!value"]
    cases = [(tag, value) for tag in [*tags, "!!python/none", "!mine"] for value in ("maybe", "1:30", "[a]", "{a: b}")]
    for tag, value in [*cases, ("!!float", "''"), ("!!str", "[a]"), ("!!seq", "{a: b}"), ("!!map", "a")]:
        for text in (f"{tag} {value}", f"{{{tag} {value} : 1}}"):
            with pytest.raises(InputError, match=f"line 3: .*tag {tag}"):
                load(f"{BASE}seed: {text}")
            with pytest.raises(InputError, match=f"the override of task.key, line 1: .*tag {tag}"):
                load(BASE, f"task.key={text}")


@pytest.mark.parametrize("text", ["|", ">", "-", ":", "?", ",", "\t", "#", "#fff", "a #b"])
def test_an_override_that_yaml_would_misread_is_text(load, text):
    assert load(BASE, f"task.key={text}").task.options == {"key": text}


def test_overrides_take_effect_in_their_order(load):
    assert load(BASE, "client.epochs=2", "client={batch_size: 4}", "client.epochs=3").client.epochs == 3


def test_an_override_is_as_deep_as_its_key_and_its_value_together(load):
    deepest = "task" + ".a" * 29
    job = load(BASE, f"{deepest}=[1]")
    assert load(yamlfile.dump(job.plain())) == job
    for override in (f"{deepest}=[[1]]", f"{deepest}{'.a' * 400}=#"):
        with pytest.raises(InputError, match="nested over 32 deep"):
            load(BASE, override)


@pytest.mark.parametrize("override", ["rounds", "=3", "a..b=1", "rounds.x=1", "seed=[", "client.epochz=1"])
def test_a_bad_override_is_refused(load, override):
    with pytest.raises(InputError):
        load(BASE, override)


SCALARS = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text(max_size=8)
LOOKALIKES = st.sampled_from(
    ["1e-3", "010", "yes", "1:30", "~", "2026-01-01", "{worker}", "1_000", "a\xa0b", "a\u2028b"]
)
VALUES = st.recursive(SCALARS | LOOKALIKES, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=4), inner))
KEYS = sorted(flatten(Job.model_validate({"task": "x", "rounds": 1}).plain()))


@given(VALUES)
def test_what_is_written_reads_back(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_text(yamlfile.dump({"key": value}), encoding="utf-8")
    assert yamlfile.read(path) == {"key": value}


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2))
def test_any_values_give_a_job_that_loads_again_or_an_input_error(overrides):
    job = None
    with contextlib.suppress(InputError):
        job = load_job({"task": "x", "rounds": 1}, overrides).job
    assert job is None or load_job(job.plain()).job == job


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"warmup": 4}, [0.25, 0.5, 0.75, 1, 1]),
        ({"name": "step", "every": 2, "gamma": 0.1}, [1, 1, 0.1, 0.1, 0.01]),
        ({"name": "exponential", "gamma": 0.5, "floor": 0.2}, [1, 0.5, 0.25, 0.2, 0.2]),
        ({"name": "cosine", "rounds": 3, "floor": 0.2}, [1, 0.8, 0.4, 0.2, 0.2]),
    ],
)
def test_schedules(schedule, factors):
    assert [RateSchedule(**schedule).factor(round) for round in range(1, 6)] == pytest.approx(factors)
