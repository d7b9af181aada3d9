"""The worker's end of a link, for tests that hold the master's end."""

import ctypes

import torch

from fedloom.config.job import ClusterSettings
from fedloom.protos import control_pb2 as pb
from fedloom.transport.connect import open_link
from fedloom.transport.control import DialedChannel


def serve(address, size, sends, receives):
    """Move `size` bytes, one way or back and forth, until it is killed."""
    cluster = ClusterSettings()
    channel = DialedChannel(address, cluster, "")
    link = open_link(channel.expect("admit"), channel, 1, torch.device("cpu"), cluster)
    tensors = {"all": torch.zeros(size, dtype=torch.uint8)}
    while True:
        if receives:
            link.receive(tensors)
        if sends:
            link.send(tensors)


def echo(address, timeout):
    """Gather chunks, and send them back as one message at `started`. At `begin`, hold the interpreter lock."""
    channel, gathered = DialedChannel(address, ClusterSettings(heartbeat_timeout=timeout), ""), bytearray()
    while True:
        message = channel.receive()
        gathered += message.chunk
        if message.HasField("begin"):
            ctypes.PyDLL(None).sleep(timeout + 1)
        elif message.HasField("started"):
            channel.send(pb.Message(store_entry=pb.StoreEntry(value=bytes(gathered))))
