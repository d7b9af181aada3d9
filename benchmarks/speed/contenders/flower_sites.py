"""Two sites on Flower's `start_server` and `start_client`, over plain gRPC."""

import logging
import multiprocessing
import socket
import time

import common
import protocol
from flower_parts import TimedFedAvg, Trainer
from flwr.client import start_client
from flwr.server import ServerConfig, start_server

HOST, PORT = "127.0.0.1", 18080  # free, since the benchmark has a network of its own
SITES = 2


def be_site(site: int, parameters: int) -> None:
    trainer = Trainer(common.Ballasted(parameters), *common.one_batch(site))
    while True:  # a client that starts before its server gives up
        try:
            socket.create_connection((HOST, PORT)).close()
            break
        except ConnectionRefusedError:
            time.sleep(0.05)
    start_client(server_address=f"{HOST}:{PORT}", client=trainer.to_client(), insecure=True)


def main() -> None:
    options = protocol.arguments()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for site in range(SITES):
        multiprocessing.get_context("fork").Process(
            target=be_site, args=(site, options.parameters), daemon=True
        ).start()
    strategy = TimedFedAvg(common.Ballasted(options.parameters), SITES, SITES, protocol.Log(options.out))
    start_server(server_address=f"{HOST}:{PORT}", config=ServerConfig(num_rounds=options.rounds), strategy=strategy)


if __name__ == "__main__":
    main()
