"""The worker's end of a link, for tests that hold the master's end."""

import torch

from fedloom.config.job import ClusterSettings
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
