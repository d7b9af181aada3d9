"""A task that hits its own process with the faults that `support.faults` has planned, each in an exact phase.

Importing it wraps fedloom's functions, so only processes that a test has started may name it.
"""

import ctypes
import functools
import json
import os
import signal
import time
from pathlib import Path

from fedloom.aggregation.pipeline import RoundSum
from fedloom.evaluation import history
from fedloom.master.dispatcher import Dispatcher
from fedloom.master.store import checkpoints
from fedloom.master.store.client_states import ClientStates
from fedloom.protos import control_pb2 as pb
from fedloom.transport import link, rpc_link
from fedloom.transport.control import DialedChannel
from fedloom.transport.group_link import GroupLink
from fedloom.transport.link import StreamLink
from support.tasks import Augmented, Fragile

now = {"round": 0, "uploading": False}
link.ENCLOSED_BYTES = 0  # or these small models would never cross a link


def _claim(phase, client, round):
    for path in sorted(Path(os.environ["FAULTS"]).glob(f"*.{phase}")):
        try:
            fault = json.loads(path.read_text())
            if round >= fault["round"] and fault["client"] in (None, client):
                if not fault["repeat"]:
                    path.rename(path.with_suffix(".claimed"))
                return fault | {"name": path.stem}
        except FileNotFoundError:  # another process took it
            continue
    return None


def hit(phase, client=None, before=lambda: None, round=None):
    """Carry out the next fault that is due in this phase, if any, and tell whether there was one.

    `round` is for what the master does while its workers may have the next round.
    """
    round = now["round"] if round is None else round
    if (fault := _claim(phase, client, round)) is None:
        return False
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
    return True


def around(owner, name):
    def install(wrapper):
        inner = getattr(owner, name)
        setattr(owner, name, functools.wraps(inner)(lambda *given, **named: wrapper(inner, *given, **named)))

    return install


@around(DialedChannel, "receive")
def _(receive, channel):
    message = receive(channel)
    if message.HasField("work"):
        now.update(round=message.work.round, uploading=False, channel=channel)
        hit("downloading")
    return message


@around(DialedChannel, "send")
def _(send, channel, message):
    now["uploading"] = message.HasField("result") or (now["uploading"] and message.HasField("chunk"))
    send(channel, message)


def _phase_at_the_master():
    channel = now["channel"]
    status = json.loads(channel._stub.Status(pb.StatusRequest(), metadata=channel._metadata).json)
    return next(worker["phase"] for worker in status["workers"] if worker["pid"] == os.getpid())


def _upload(send, link, chunks):
    def send_a_part():
        send(link, chunks[:1])
        while _phase_at_the_master() != "uploading":
            time.sleep(0.01)

    if now["uploading"] and len(chunks) > 1 and hit("uploading", before=send_a_part):
        chunks = chunks[1:]
    send(link, chunks)


for kind in (GroupLink, StreamLink, rpc_link._Callee):
    around(kind, "_send")(_upload)


@around(Dispatcher, "post")
def _(post, dispatcher, request, *given, **named):
    now["round"] = max([now["round"], *(work.round for work in request.work)])
    hit("posting")
    post(dispatcher, request, *given, **named)


@around(RoundSum, "add")
def _(add, *given, **named):
    counted = add(*given, **named)
    hit("summing")
    return counted


@around(ClientStates, "commit")
def _(commit, *given):
    commit(*given)
    hit("committing")


@around(history, "append")
def _(append, path, line, crc):
    def half_a_line():
        with path.open("a") as file:
            file.write(json.dumps(line)[:30])

    hit("recording", before=half_a_line, round=line["round"])
    return append(path, line, crc)


@around(checkpoints, "write_sealed")
def _(write_sealed, path, *given, **named):
    hit("checkpointing", round=int(path.parent.name.rpartition("-")[2]))
    write_sealed(path, *given, **named)


@around(checkpoints, "write_file")
def _(write_file, path, pieces):
    hit("saving", before=lambda: path.with_name(f".{path.name}.partial").symlink_to("/dev/full"))
    return write_file(path, pieces)


class Watched(Augmented):
    def __init__(self, data, phase, client):
        self.inputs, self.labels, self.phase, self.client = data.inputs, data.labels, phase, client

    def __getitem__(self, index):
        hit(self.phase, self.client)
        return super().__getitem__(index)


class Troubled(Fragile):
    def clients(self):
        hit("loading")
        return {client: Watched(data, "training", client) for client, data in super().clients().items()}

    def validation_data(self, client):
        return Watched(super().validation_data(client), "evaluating", client)
