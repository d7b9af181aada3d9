"""Many clients on Flower's `start_simulation`, with two Ray actors."""

import logging
import random
from functools import partial

import common
import protocol
from flower_parts import TimedFedAvg, simulated_client
from flwr.common import parameters_to_ndarrays
from flwr.server import ServerConfig
from flwr.simulation import start_simulation


def main() -> None:
    options = protocol.arguments()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    random.seed(0)
    model, log = common.lenet(), protocol.Log(options.out)
    strategy = TimedFedAvg(model, common.CLIENTS, common.COHORT, log)
    start_simulation(
        client_fn=partial(simulated_client, options.data),
        num_clients=common.CLIENTS,
        client_resources={"num_cpus": 1, "num_gpus": 0},
        config=ServerConfig(num_rounds=options.rounds),
        strategy=strategy,
        ray_init_args={"num_cpus": 2, "include_dashboard": False, "log_to_driver": False},
    )
    common.load(model, parameters_to_ndarrays(strategy.latest))
    log.write(test={"accuracy": common.accuracy(model, options.data)})


if __name__ == "__main__":
    main()
