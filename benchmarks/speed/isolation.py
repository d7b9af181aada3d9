"""The namespaces in which every contender runs: a network with only loopback, and process ids of its own."""

import contextlib
import fcntl
import ipaddress
import os
import shutil
import socket
import struct
import sys
from pathlib import Path

import psutil
from prepare import HERE, WORK

_MARK = "FEDLOOM_BENCH_ISOLATED"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": str(HERE / "contenders"),
    "FLWR_HOME": str(WORK / "flower-home"),
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray from looking for an outward address
}


def enter() -> None:
    """Start this program again inside the namespaces, unless it is there."""
    if _MARK not in os.environ:
        if not shutil.which("unshare"):
            sys.exit("The benchmark needs Linux, with util-linux's `unshare`.")
        spaces = ["--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
        sys.stdout.flush()
        os.execvpe("unshare", ["unshare", *spaces, sys.executable, *sys.argv], os.environ | {_MARK: "1"})
    addresses = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    outward = [
        entry.address
        for entry in addresses
        if entry.family in (socket.AF_INET, socket.AF_INET6) and not ipaddress.ip_address(entry.address).is_loopback
    ]
    if outward or os.getpid() != 1:
        sys.exit(f"The benchmark is not in namespaces of its own. Unset {_MARK}.")
    with socket.socket() as handle:  # ip link set lo up
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, a trial dies before other programs
    os.environ.update(_SETTINGS)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile some modules again


def end_leftovers() -> None:
    """End what a contender left running. As process 1, this one inherits its orphans."""
    leftovers = psutil.Process().children(recursive=True)
    for process in leftovers:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(leftovers, timeout=10)
