"""Two network namespaces joined by a link of a given rate and round trip. It needs root, and no netem.

Each has a TUN device, and this process carries the packets between the two after a delay. So TCP itself meets the
round trip, as it would not behind a proxy.
"""

import contextlib
import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque

ADDRESSES = {"master": "10.78.0.1", "worker": "10.78.0.2"}
#: Large packets, or Python could not carry a gigabit.
MTU = 32000
_TUNSETIFF, _TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001


def on(host, *command):
    return ["ip", "netns", "exec", f"long{os.getpid()}-{host}", *map(str, command)]


def _add_host(host, cleanup):
    """Gives the descriptor through which its packets come and go."""
    space, device = f"long{os.getpid()}-{host}", f"{host[0]}{os.getpid()}"
    subprocess.run(["ip", "netns", "add", space], check=True)
    cleanup.callback(subprocess.run, ["ip", "netns", "delete", space])
    tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    cleanup.callback(os.close, tun)
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", device.encode(), _TUN_WITHOUT_HEADERS))
    subprocess.run(["ip", "link", "set", device, "netns", space], check=True)
    for command in (
        f"address add {ADDRESSES[host]}/24 dev {device}",
        f"link set {device} mtu {MTU} txqueuelen 10000 up",
        "link set lo up",
    ):
        subprocess.run(["ip", "-n", space, *command.split()], check=True)
    return tun


def _carry(source, sink, bytes_a_second, delay, stop):
    """The queue has no limit, so no packet is lost."""
    on_the_way = deque()
    free_at = 0.0
    while not stop.is_set():
        select.select([source], [], [], max(0.0, on_the_way[0][0] - time.monotonic()) if on_the_way else 0.1)
        with contextlib.suppress(BlockingIOError):
            while packet := os.read(source, MTU):
                free_at = max(free_at, time.monotonic()) + len(packet) / bytes_a_second
                on_the_way.append((free_at + delay, packet))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            os.write(sink, on_the_way.popleft()[1])


@contextlib.contextmanager
def up(bits_a_second, round_trip):
    with contextlib.ExitStack() as cleanup:
        ends = [_add_host(host, cleanup) for host in ADDRESSES]
        stop = threading.Event()
        for source, sink in (ends, ends[::-1]):
            thread = threading.Thread(target=_carry, args=(source, sink, bits_a_second / 8, round_trip / 2, stop))
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(stop.set)
        yield
