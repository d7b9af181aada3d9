"""The server and the client that `flwr run` starts, on Flower's Message API."""

import logging
import random
from collections.abc import Iterable
from pathlib import Path

import common
import protocol
from flower_parts import resident
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

server = ServerApp()
client = ClientApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    number = int(context.node_config["partition-id"])
    if parameters := context.run_config["parameters"]:
        model, (x, y) = common.Ballasted(parameters), common.one_batch(number)
    else:
        model, *everything = resident(Path(context.run_config["data"]))
        x, y = common.share(*everything, number)
    common.load(model, message.content["arrays"].to_numpy_ndarrays())
    metrics = MetricRecord({"loss": common.train(model, x, y).item(), "num-examples": len(y)})
    return Message(RecordDict({"arrays": ArrayRecord(common.arrays_of(model)), "metrics": metrics}), reply_to=message)


class TimedFedAvg(FedAvg):
    def __init__(self, clients: int, cohort: int, log: protocol.Log) -> None:
        super().__init__(cohort / clients, fraction_evaluate=0.0, min_train_nodes=cohort, min_available_nodes=clients)
        self._log = log

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple:
        replies = list(replies)
        arrays, metrics = super().aggregate_train(server_round, replies)
        self._log.round(sum(not reply.has_error() for reply in replies), train=dict(metrics or {}))
        return arrays, metrics


@server.main()
def serve(grid: Grid, context: Context) -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    random.seed(0)
    options = context.run_config
    parameters, log = options["parameters"], protocol.Log(Path(options["out"]))
    model = common.Ballasted(parameters) if parameters else common.lenet()
    strategy = TimedFedAvg(2, 2, log) if parameters else TimedFedAvg(common.CLIENTS, common.COHORT, log)
    result = strategy.start(grid, ArrayRecord(common.arrays_of(model)), options["rounds"])
    if not parameters:
        common.load(model, result.arrays.to_numpy_ndarrays())
        log.write(test={"accuracy": common.accuracy(model, Path(options["data"]))})
