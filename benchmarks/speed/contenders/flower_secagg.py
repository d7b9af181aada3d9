"""Three sites under Flower's SecAgg+, in its simulation with two Ray actors."""

import functools
import logging

import common
import protocol
from flower_parts import TimedFedAvg, Trainer
from flwr.client import Client, ClientApp
from flwr.client.mod import secaggplus_mod
from flwr.common import Context
from flwr.server import Grid, LegacyContext, ServerApp, ServerConfig
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.simulation import run_simulation

SITES = 3
_resident = functools.cache(common.Ballasted)


def site(parameters: int, context: Context) -> Client:
    return Trainer(_resident(parameters), *common.one_batch(int(context.node_config["partition-id"]))).to_client()


def main() -> None:
    options, server = protocol.arguments(), ServerApp()
    logging.getLogger("flwr").setLevel(logging.ERROR)

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        strategy = TimedFedAvg(common.Ballasted(options.parameters), SITES, SITES, protocol.Log(options.out))
        workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(num_shares=SITES, reconstruction_threshold=2))
        workflow(grid, LegacyContext(context, ServerConfig(num_rounds=options.rounds), strategy))

    def client_fn(context: Context) -> Client:
        from flower_secagg import site  # by name, so that each actor keeps its model

        return site(options.parameters, context)

    ray = {"init_args": {"num_cpus": 2, "include_dashboard": False}, "client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server, ClientApp(client_fn, mods=[secaggplus_mod]), SITES, backend_config=ray)


if __name__ == "__main__":
    main()
