"""The project's ClientApp, which fedloom's job replaces."""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from .task import Net, load_data

app = ClientApp()


def _received(message, context):
    net = Net()
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    node = context.node_config
    return net, *load_data(node["partition-id"], node["num-partitions"], context.run_config["batch-size"])


@app.train()
def train(message, context):
    net, loader, _ = _received(message, context)
    sgd = torch.optim.SGD(net.parameters(), message.content["config"]["lr"], momentum=0.9)
    for _ in range(context.run_config["local-epochs"]):
        for batch in loader:
            sgd.zero_grad()
            torch.nn.functional.cross_entropy(net(batch["img"]), batch["label"]).backward()
            sgd.step()
    metrics = MetricRecord({"num-examples": len(loader.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    net, _, loader = _received(message, context)
    losses = torch.cat([torch.nn.functional.cross_entropy(net(b["img"]), b["label"], reduction="none") for b in loader])
    metrics = MetricRecord({"loss": losses.mean().item(), "num-examples": len(losses)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
