"""A task that hits its own process with the faults that `support.faults` has planned, each in an exact phase.

The phases are fedloom's fault points, and three in the task's own code. Importing this file makes it listen to the
points, so only processes that a test has started may name it.
"""

import ctypes
import json
import os
import signal
import time
from functools import partial
from pathlib import Path

from fedloom.protos import control_pb2 as pb
from fedloom.secure.messages import Step
from fedloom.system import fault_points
from fedloom.transport import link
from support.tasks import Augmented, Fragile, Plain

now = {"round": 0}
purposes = {}
STEPS = {
    "keys": "signing",
    "shares": "dealing",
    "uploads": "masking",
    "confirmations": "confirming",
    "seeds": "opening",
}
link.ENCLOSED_BYTES = 0  # or these small models would never cross a link


def _claim(phase, clients, round):
    for path in sorted(Path(os.environ["FAULTS"]).glob(f"*.{phase}")):
        try:
            fault = json.loads(path.read_text())
            if round >= fault["round"] and fault["client"] in (None, *clients):
                if not fault["repeat"]:
                    path.rename(path.with_suffix(".claimed"))
                return fault | {"name": path.stem}
        except FileNotFoundError:  # another process took it
            continue
    return None


def hit(phase, clients=(), before=lambda: None, round=None):
    """Carry out the next fault that is due in this phase, if there is one.

    `round` is for what the master does while its workers may have the next round.
    """
    round = now["round"] if round is None else round
    if (fault := _claim(phase, clients, round)) is None:
        return
    before()
    folder, action = Path(os.environ["FAULTS"]), fault["action"]
    with (folder / "hits.jsonl").open("a") as file:
        file.write(json.dumps(fault | {"phase": phase, "round": round, "pid": os.getpid()}) + "\n")
    if action == "pause":
        while not (folder / f"{fault['name']}.released").exists():
            time.sleep(0.01)
    elif action == "raise":
        raise RuntimeError("a planned error")
    elif action == "hold the lock":
        ctypes.PyDLL(None).sleep(5)
    elif action != "fill the disk":
        os.kill(os.getpid(), getattr(signal, action))


def _downloading(round, channel):
    now.update(round=round, channel=channel)
    hit("downloading")


def _phase_at_the_master():
    channel = now["channel"]
    status = json.loads(channel._stub.Status(pb.StatusRequest(), metadata=channel._metadata).json)
    return next(worker["phase"] for worker in status["workers"] if worker["pid"] == os.getpid())


def _uploading(link, tensors):
    def send_a_part():
        first = next(iter(tensors))
        link.send({first: tensors.pop(first)})
        while _phase_at_the_master() != "uploading":
            time.sleep(0.01)

    if len(tensors) > 1:
        hit("uploading", before=send_a_part)


def _relaying(phase, round, piece):
    """In the middle of a transfer between workers. A fault's client chooses the worker."""
    if piece == 2:
        hit(phase, now.get("clients", ()), round=round)


def _posting(round):
    now["round"] = max(now["round"], round)
    hit("posting")


def _recording(round, path):
    def half_a_line():
        with path.open("a") as file:
            file.write(f'{{"round": {round}, "seconds": 0.')

    hit("recording", before=half_a_line, round=round)


def _saving(path):
    hit("saving", before=lambda: path.with_name(f".{path.name}.partial").symlink_to("/dev/full"))


def _step_phase(who, asked):
    """Such as site-delta-masking."""
    step = Step.model_validate_json(asked)
    if step.terms:
        purposes[step.attempt] = step.terms.purpose
    return f"{who}-{purposes.get(step.attempt)}-{STEPS[step.asks]}"


POINTS = {
    "downloading": _downloading,
    "uploading": _uploading,
    "taking over": partial(_relaying, "taking"),
    "passing on": partial(_relaying, "passing"),
    "adding up": partial(_relaying, "adding"),
    "posting": _posting,
    "summing": lambda round: hit("summing", round=round),
    "committing": lambda round: hit("committing", round=round),
    "recording": _recording,
    "checkpointing": lambda round: hit("checkpointing", round=round),
    "saving": _saving,
    "answering a step": lambda step, clients: hit(_step_phase("site", step), clients),
    "after a step": lambda step, round: hit(_step_phase("master", step), round=round),
}
fault_points.listeners[:] = [lambda name, **surroundings: POINTS[name](**surroundings)]


class Watched(Augmented):
    def __init__(self, data, phase, client):
        self.inputs, self.labels, self.phase, self.client = data.inputs, data.labels, phase, client

    def __getitem__(self, index):
        hit(self.phase, [self.client])
        return super().__getitem__(index)


class TroubledPlain(Plain):
    """A task with no buffers. Loading it from here lets faults strike at fedloom's own points."""


class Troubled(Fragile):
    def clients(self):
        hit("loading")
        return {client: Watched(data, "training", client) for client, data in super().clients().items()}

    def validation_data(self, client):
        return Watched(super().validation_data(client), "evaluating", client)
