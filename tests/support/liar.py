"""A task whose worker breaks the protocol in the way that the variable LIE names."""

import math
import os

from fedloom.protos import control_pb2 as pb
from fedloom.transport import link
from fedloom.transport.control import DialedChannel
from fedloom.transport.link import Link
from fedloom.transport.pacing import MAX_MESSAGE_BYTES
from support.tasks import Fragile

LIE = os.environ.get("LIE")
_send, _send_tensors = DialedChannel.send, Link.send
if LIE == "nan":
    link.ENCLOSED_BYTES = 0


def _change_result(result):
    report = result.clients[0]
    if LIE == "size":
        result.tensors[0].shape[0] += 1
    elif LIE == "dtype":
        result.tensors[0].dtype = "F64"
    elif LIE == "negative weight":
        report.examples = -5
    elif LIE == "huge weight":
        report.examples = 2**60
    elif LIE == "other weight":
        report.examples += 1
    elif LIE == "loss":
        result.totals.sums["loss"] = math.nan
    elif LIE == "client":
        report.client = "stranger"
    elif LIE == "stats":
        result.totals.stats.add(name="huge", dtype="F64", shape=[1 << 40])
    elif LIE in ("short", "long"):
        result.enclosed = result.enclosed[:-1] if LIE == "short" else result.enclosed + b"x"
    elif LIE == "more":
        result.more.add()
    elif LIE == "oversized":
        report.error = "x" * MAX_MESSAGE_BYTES


def send(channel, message):
    if message.HasField("hello") and LIE == "protocol":
        message.hello.protocol = 0
    elif message.HasField("client_state") and LIE == "state":
        message.client_state.tensors[0].name = "__metadata__"
    elif message.HasField("result"):
        _change_result(message.result)
        if LIE == "order":
            message = pb.Message(started=pb.Started())
    _send(channel, message)


def send_tensors(link, tensors):
    if LIE == "nan" and "0/parameters" in tensors:
        tensors["0/parameters"][3] = math.nan
    elif LIE == "nan state" and "state" in tensors:
        tensors["state"][:] = 255
    _send_tensors(link, tensors)


DialedChannel.send, Link.send = send, send_tensors


class Liar(Fragile):
    pass
