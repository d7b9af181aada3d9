"""Whatever happens to a checkpoint's files, the reader gives a whole checkpoint or says that there is none."""

import json
import shutil
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from fedloom.config.job import CheckpointSettings
from fedloom.errors import FedloomError, InputError
from fedloom.master.store.checkpoints import Checkpoints
from fedloom.master.store.client_states import ClientStates
from fedloom.model.tensors import checksums

STORED = Path(__file__).parents[1] / "stored_run" / "run" / "checkpoints"
MANIFEST = "round-000003/manifest.json"
#: The rounds in which each client trained. The stored checkpoints are those of rounds 2 and 3.
TRAINED = {"a": (1, 2), "b": (2, 3), "c": (1, 3)}
FILES = sorted(
    str(path.relative_to(STORED)) for pattern in ("round-*/*", "clients/*/*/*") for path in STORED.glob(pattern)
)
NEWEST = [name for name in FILES if name.startswith("round-000003") or Path(name).name.startswith("3-")]
#: Places in a manifest. The first is all of it.
KEYS = ["", "format", "crc", "state_crc", "clients_digest", "previous", "progress", "progress.round", "progress.job"]

PLACES = st.integers(0, 2**16)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at // 8 % len(content)] ^= 1 << at % 8
    path.write_bytes(content)


def cut(path, at):
    path.write_bytes(path.read_bytes()[: at % path.stat().st_size])


def zero(path, at):
    content = path.read_bytes()
    path.write_bytes(content[: at % len(content)].ljust(len(content), b"\0"))


def extend(path, at):
    path.write_bytes(path.read_bytes() + at.to_bytes(3))


def swap(path, at):
    shutil.copyfile(STORED / FILES[at % len(FILES)], path)


def remove(path, _):
    path.unlink()


DAMAGE = st.tuples(st.sampled_from([flip, cut, zero, extend, swap, remove]), PLACES)


@contextmanager
def copy_of_the_checkpoints():
    with tempfile.TemporaryDirectory() as folder:
        yield shutil.copytree(STORED, Path(folder) / "checkpoints")


def resume(folder):
    """The round that a master would go on from, once all that it read is known to be what that round stored."""
    states = ClientStates(folder / "clients", folder)
    with closing(Checkpoints(folder, states, CheckpointSettings())) as checkpoints:
        progress = checkpoints.find()
        tensors = checkpoints.roll_back(progress)
    stored = STORED / f"round-{progress.round:06d}"
    assert checksums(tensors) == checksums(load_file(stored / "state.safetensors"))
    assert json.loads((stored / "manifest.json").read_text())["progress"].items() <= vars(progress).items()
    for client, rounds in TRAINED.items():
        try:
            path = states.newest(client)
        except FedloomError as error:  # a file older than the checkpoint is checked only now
            assert "is damaged. Restore it" in str(error)
            assert max(round for round in rounds if round <= progress.round) < progress.round
        else:
            assert path.name.startswith(f"{max(round for round in rounds if round <= progress.round)}-")
            assert path.read_bytes() == (STORED / path.relative_to(folder)).read_bytes()
    return progress.round


def resume_or_refusal(folder):
    try:
        return resume(folder)
    except InputError as error:
        return str(error)


def test_an_undamaged_run_goes_on_from_its_newest_checkpoint():
    with copy_of_the_checkpoints() as folder:
        assert resume(folder) == 3


@given(st.sampled_from(NEWEST), DAMAGE)
def test_damage_to_the_newest_checkpoint_gives_the_one_before(name, damage):
    with copy_of_the_checkpoints() as folder:
        harm, at = damage
        harm(folder / name, at)
        if (folder / name).is_file() and (folder / name).read_bytes() == (STORED / name).read_bytes():
            assert resume(folder) == 3
        else:  # a manifest may have lost nothing but its spacing
            assert resume(folder) in ((2, 3) if name == MANIFEST else (2,))


@given(st.dictionaries(st.sampled_from(FILES), DAMAGE, min_size=1, max_size=4))
def test_damage_anywhere_gives_a_whole_checkpoint_or_a_refusal(damages):
    with copy_of_the_checkpoints() as folder:
        for name, (harm, at) in damages.items():
            harm(folder / name, at)
        outcome = resume_or_refusal(folder)
    assert outcome in (2, 3) or "is damaged. Restore one, or start again with --overwrite" in outcome


@given(st.sampled_from(KEYS), JSON)
def test_any_json_in_a_manifest_gives_the_checkpoint_before(key, value):
    whole = holder = {"": json.loads((STORED / MANIFEST).read_text())}
    *parents, last = ["", *filter(None, key.split("."))]
    for parent in parents:
        holder = holder[parent]
    unchanged = json.dumps(holder[last]) == json.dumps(value)
    holder[last] = value
    with copy_of_the_checkpoints() as folder:
        (folder / MANIFEST).write_text(json.dumps(whole[""]))
        assert resume(folder) == (3 if unchanged else 2)
