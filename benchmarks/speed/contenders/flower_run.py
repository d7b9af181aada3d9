"""Flower's `flwr run` on `flower_app`: its simulation with two Ray actors, or a SuperLink and two SuperNodes.

The benchmark ends the processes that this leaves behind.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import common
import protocol

HOST, PORT = "127.0.0.1", 18000  # free, since the benchmark has a network of its own
SIMULATION = f"num-supernodes={common.CLIENTS} client-resources-num-cpus=1 init-args-num-cpus=2"


def start_sites() -> None:
    link = subprocess.Popen(["flower-superlink", "--insecure", f"--host={HOST}", f"--port={PORT}"])
    while link.poll() is None:
        try:
            socket.create_connection((HOST, PORT)).close()
            break
        except ConnectionRefusedError:
            time.sleep(0.05)
    for site in range(2):
        own = [f"--host={HOST}", f"--port={PORT + 1 + site}", f"--node-config=partition-id={site}"]
        subprocess.Popen(["flower-supernode", "--insecure", f"--superlink={HOST}:{PORT}", *own])


def main() -> None:
    options = protocol.arguments()
    home = options.out / "home"
    home.mkdir()
    os.environ |= {"FLWR_HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    settings = f"rounds={options.rounds} out='{options.out}'"
    if options.parameters:
        start_sites()
        link = f'address = "{HOST}:{PORT}"\ninsecure = true'
        arguments = ["--run-config", f"{settings} parameters={options.parameters}"]
    else:
        link = 'address = ":local-in-memory:"'
        arguments = ["--run-config", f"{settings} data='{options.data}'", "--federation-config", SIMULATION]
    (home / "config.toml").write_text(f'[superlink]\ndefault = "local"\n\n[superlink.local]\n{link}\n')
    sys.exit(subprocess.call(["flwr", "run", Path(__file__).with_name("flower_app"), "--stream", *arguments]))


if __name__ == "__main__":
    main()
