"""Copies every packet of a lab host's interface to a file, until it is killed: sniffer.py INTERFACE FILE."""

import socket
import sys

_ALL_PROTOCOLS, _SO_RCVBUFFORCE = 3, 33

if __name__ == "__main__":
    interface, path = sys.argv[1:]
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap, open(path, "wb", buffering=0) as capture:
        tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 64 << 20)
        tap.bind((interface, _ALL_PROTOCOLS))
        print("capturing", flush=True)
        while True:
            capture.write(tap.recv(1 << 20))
