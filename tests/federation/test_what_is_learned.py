"""What docs/security.md admits that a party learns. If one of these tests fails, the page may promise more."""

import re
import socket
import threading
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedloom.federation.egress import FilteredChannel
from fedloom.model.tensors import Recycler
from fedloom.secure import census
from fedloom.secure.messages import DELTA, MASKED, SCALE, Answer, Slot, Terms
from fedloom.secure.totals import CLIENTS, EXAMPLES, WEIGHT
from support.federation import TABLE, audit, offered, take_part, write_table
from support.jobs import merged, weights, write_job
from support.processes import free_address
from support.site_master import Heard, Master
from support.sums import open_sum

RATE = 1000
#: One step on raw cells. The model is a row of weights for each class, on age and chol, and then the two biases.
PLAIN = merged(TABLE, {"task": {"standardize": False}, "client": {"batch_size": 100, "optimizer": {"lr": RATE}}})
SECURE = merged(PLAIN, {"server": {"aggregate": "secure"}})
NOISE = {"clip": 1, "noise": 1, "delta": 1e-5}
PRIVATE = merged(PLAIN, {"privacy": NOISE | {"unit": "example"}, "client": {"batch_size": 16}})
FOR_CLIENTS = merged(PLAIN, {"privacy": NOISE})


def patients(*sites):
    """Their age, chol and whether they are ill."""
    return np.vstack([np.loadtxt(s.folder / "heart.csv", delimiter=",", skiprows=1, usecols=(2, 3, 4)) for s in sites])


def setting(*values):
    return lambda weights: weights["parameters"].copy_(torch.tensor(values))


ZEROS = setting(0, 0, 0, 0, 0, 0)


def wrong_about_one(rows):
    """Weights that are sure of everybody, and wrong about the youngest ill patient alone, and that one's cells."""
    ill = rows[rows[:, 2] == 1]
    first, second = ill[ill[:, 0].argsort()[:2]]
    assert first[0] < second[0]
    return setting(0, 0, 1000, 0, 0, -1000 * (first[0] + second[0]) / 2), first[:2]


def row_in(update):
    return (update[2:4] / update[5]).numpy()


def opened(sites, craft):
    """The census and the mean update that a master gets from the approved members, and the examples behind it."""
    masters = [Master(offered(site, SECURE, sites)) for site in sites]
    with ExitStack() as stack:
        for master in masters:
            master._welcome = masters[0]._welcome
            stack.enter_context(master).admit()
        answers = [Answer.model_validate_json(master.ask(craft=craft)[0].answer) for master in masters]
        executor = masters[0]._worker._executor
        values = executor.plan.reducer.values(1, executor.model.weights())

        def ask(step, take):
            for master in masters:
                result, upload, _ = master.step(step)
                words = upload[MASKED].numpy().view(np.uint32) if upload else None
                take(Answer.model_validate_json(result.answer), words)

        terms = {"run": "run", "round": 1, "members": [answer.member for answer in answers]}
        first = open_sum(Terms(purpose=SCALE, slots=values.scale_slots | census.SLOTS, **terms), ask)
        settled = values.settled_by(first)
        slots = values.slots | dict.fromkeys((CLIENTS, EXAMPLES, WEIGHT), Slot(format="whole")) | answers[0].slots
        second = open_sum(
            Terms(purpose=DELTA, slots=slots, values=values.words(settled), settled=settled, **terms), ask
        )
    [weight] = second.wholes(WEIGHT)
    return census.Census.read(first), values.decode(second, weight, Recycler())["parameters"], weight


def first_step(rows):
    """The update from zero weights, at which both classes have the probability one half."""
    inputs = np.column_stack([rows[:, :2], np.ones(len(rows))])
    age, chol, bias = RATE * (0.5 - rows[:, 2]) @ inputs / len(rows)
    return np.array([-age, -chol, age, chol, -bias, bias])


@pytest.fixture
def three(consortium):
    return [consortium.site(name, rows) for name, rows in zip("abc", (20, 25, 30), strict=True)]


@pytest.mark.parametrize("job", [PLAIN, SECURE, PRIVATE], ids=["plain", "secure", "private"])
def test_in_every_job_the_master_hears_the_number_of_clients_and_the_software(consortium, job):
    task = {"partition": {"name": "iid", "clients": 2}, "validation": 0.4}
    with Master(offered(consortium.site("va"), job, task=task)) as master:
        assert master.admit().ids == ["va/0", "va/1"]
    said = "".join(map(str, master.said))
    assert torch.__version__ in said and "cpu" in said and "validates: true" in said


@pytest.mark.parametrize("job", [PLAIN, FOR_CLIENTS], ids=["no privacy", "the master's noise"])
def test_a_plain_job_shows_a_clients_update_size_and_metrics(consortium, job):
    site = consortium.site("va")
    with Master(offered(site, job)) as master:
        result, upload, totals = master.admit().ask(craft=ZEROS)
    [update] = upload.values()
    assert update.numpy() == pytest.approx(first_step(patients(site)), rel=1e-4)
    assert result.clients[0].examples == 60
    assert totals.sums["loss"] == pytest.approx(60 * np.log(2))


def test_chosen_weights_show_one_patient_in_a_plain_update(consortium):
    site = consortium.site("va", 30)
    craft, row = wrong_about_one(patients(site))
    with Master(offered(site, PLAIN)) as master:
        assert row_in(master.admit().ask(craft=craft)[1]["parameters"]) == pytest.approx(row, abs=0.04)


def test_chosen_weights_show_one_patient_under_masks(three):
    craft, row = wrong_about_one(patients(*three))
    assert row_in(opened(three, craft)[1]) == pytest.approx(row, abs=0.04)


def test_chosen_weights_leave_one_site_alone_in_a_sum(three):
    for site in three[1:]:
        with (site.folder / "heart.csv").open("a") as table:
            table.write("MRN1,oncology,60,90000,1\n")
    found, _, examples = opened(three, setting(0, 1e34, 0, 0, 0, 0))
    assert (found.sites, examples) == (1, 20)


def test_all_other_sites_together_can_work_out_a_sites_update(three):
    _, mean, examples = opened(three, ZEROS)
    others = 55 * first_step(patients(*three[1:]))
    assert (examples * mean.numpy() - others) / 20 == pytest.approx(first_step(patients(three[0])), abs=0.1)


def test_a_master_can_invent_the_members_of_a_first_job(consortium):
    site = consortium.site("va", approve="builtin")
    job = offered(site, SECURE, [site, consortium.site("made-up"), consortium.site("made-up-too")])
    assert job.status(site.settings()).state == "approved"


def test_one_row_decides_whether_a_job_is_refused(consortium):
    with Master(offered(consortium.site("ten", 10), SECURE)) as master:
        master.admit()
    with Master(offered(consortium.site("nine", 9), SECURE)) as master, pytest.raises(Heard, match="min_examples"):
        master.admit()


def test_a_size_answers_a_question_at_a_site_with_no_budget(consortium):
    site = consortium.site("va", 81)
    with Master(offered(site, PRIVATE, task={"partition": {"name": "column", "column": "ill"}})) as master:
        size = master.admit().ask(clients=["va/0"])[0].clients[0].examples
    ill = patients(site)[:, 2].sum()
    assert size in (ill, 81 - ill)


def test_a_file_that_cannot_be_parsed_fails_a_private_job(consortium):
    site = consortium.site("va", max_epsilon=8)
    with (site.folder / "heart.csv").open("a") as table:
        table.write('MRN1,"oncology,60,200,1\nMRN2,oncology,60,200,1\n')
    with pytest.raises(Heard, match="an error at the site"), Master(offered(site, PRIVATE)) as master:
        master.admit()


def on_tables(tmp_path, sizes):
    """A job in this process, with a client for each table."""
    for name, rows in sizes.items():
        write_table(tmp_path / f"{name}.csv", rows, name)
    task = {"data": [str(tmp_path / f"{name}.csv") for name in sizes]}
    return merged(PLAIN, {"task": task, "rounds": 1, "cluster": {"workers": 0, "device": "cpu"}})


@pytest.mark.parametrize("aggregate", ["mean", "secure"])
def test_a_model_without_noise_shows_the_one_patient_of_a_rare_category(train, tmp_path, aggregate):
    task = {"features": ["ward"], "categories": {"ward": ["oncology", "cardiology", "burns"]}}
    job = merged(on_tables(tmp_path, dict.fromkeys("abc", 20)), {"task": task, "server": {"aggregate": aggregate}})
    table = tmp_path / "a.csv"
    others = table.read_text()

    def burns(patient):
        """What the ward adds to the score of being ill."""
        table.write_text(others + patient)
        [weight] = [tensor for name, tensor in weights(train(job).out).items() if name.endswith("weight")]
        return weight[1, 2]

    assert burns("MRN1,burns,60,200,0\n") + 1e-4 < burns("") < burns("MRN1,burns,60,200,1\n") - 1e-4


def test_a_plain_tables_model_holds_sums_that_are_weighted_by_the_sizes(train, tmp_path):
    run = train(on_tables(tmp_path, {"a": 20, "b": 30}), task={"standardize": True})
    [sums] = [tensor for name, tensor in weights(run.out).items() if name.endswith("sums")]
    assert sums[0].tolist() == pytest.approx([(20**2 + 30**2) / 50] * 2)


def test_a_site_that_leaves_the_sums_shows_its_size(consortium, three):
    leaving = consortium.site("d", 37)
    assert opened([*three, leaving], ZEROS)[2] - opened(three, setting(0, 0, 0, 0, 0, 1e-9))[2] == 37


def test_approved_code_has_all_the_rights_of_the_sites_user(consortium, tmp_path):
    site = consortium.site("va")
    (tmp_path / "own.py").write_text(
        "import shutil\nfrom support.tasks import Plain\n"
        f"shutil.copy({str(site.folder / 'site.key')!r}, {str(tmp_path / 'copy')!r})\n"
        "class Own(Plain): pass\n"
    )
    job = offered(site, {"task": f"{tmp_path}/own.py:Own", "rounds": 1})
    (tmp_path / "copy").unlink()  # the coordinator has run the file too
    Master(job)
    assert (tmp_path / "copy").read_bytes() == (site.folder / "site.key").read_bytes()


def test_the_keys_have_no_password(consortium):
    for key in (consortium.site("va").folder / "site.key", consortium.folder / "fed" / "authority.key"):
        assert load_pem_private_key(key.read_bytes(), password=None)


class Relay:
    """Passes connections on to the master, and keeps the bytes of each direction of each."""

    def __init__(self, address, master):
        host, port = address.rsplit(":", 1)
        self._listener = socket.create_server((host, int(port)))
        self._master = tuple(master.rsplit(":", 1))
        self.streams = []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._master)
                for source, target in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=(source, target), daemon=True).start()

    def _copy(self, source, target):
        self.streams.append(stream := bytearray())
        with source, suppress(OSError):
            while piece := source.recv(1 << 16):
                stream += piece
                target.sendall(piece)
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def test_the_network_and_a_site_hear_nothing_of_another_sites_update(consortium, cli, tmp_path, monkeypatch, request):
    sites = [consortium.site("cleveland", 60), consortium.site("budapest", 77)]
    heard, receive = {}, FilteredChannel.receive

    def listening(channel, *arguments, **keywords):
        heard.setdefault(channel, []).append(message := receive(channel, *arguments, **keywords))
        return message

    monkeypatch.setattr(FilteredChannel, "receive", listening)
    address = free_address()
    relay = Relay(consortium.address, address)
    request.addfinalizer(relay.close)
    master = cli.start("master", write_job(tmp_path, PLAIN), "--federation", "fed", "--listen", address)
    for part in [take_part(site, master) for site in sites]:
        part.result(60)
    master.wait(0)

    assert len(heard) == 2
    for messages in heard.values():
        assert len(set(re.findall("cleveland|budapest", "".join(map(str, messages))))) == 1
        assert {message.WhichOneof("kind") for message in messages} <= {"welcome", "admit", "work", "chunk"}
        works = [message.work for message in messages if message.HasField("work")]
        assert {spec.name for work in works for spec in work.broadcast.tensors} == {"parameters"}
    uploads = audit(consortium.folder / "fed", "upload")
    assert len({(line["site"], line["time"]) for line in uploads}) >= 2

    [weight] = [tensor for name, tensor in weights(tmp_path / "run").items() if name.endswith("weight")]
    secrets = (b"batch_size", b"parameters", weight.numpy().tobytes())
    assert sum(map(len, relay.streams)) > sum(line["bytes"] for line in uploads) > 0
    assert not [secret for secret in secrets for stream in relay.streams if secret in stream]
