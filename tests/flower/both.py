"""Run the guide's command, which is this program's arguments, and then fedloom and Flower from the same weights.

They share a process, since the imports take longer than all else.
"""

import json
import sys
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity
from pytorchexample.client_app import app as client_app
from pytorchexample.task import Net
from safetensors.torch import load_file, save_file

from fedloom.launch.cli import app as fedloom

CLIENTS = 10
EPOCHS = 2  # so that momentum counts


class LocalGrid:
    """Hands each of the strategy's messages to the ClientApp, in the place of Flower's runtime."""

    def get_node_ids(self):
        return list(range(100, 100 + CLIENTS))

    def send_and_receive(self, messages, timeout):
        replies = []
        for message in messages:
            node = message.metadata.dst_node_id
            own = {"partition-id": node - 100, "num-partitions": CLIENTS}
            context = Context(1, node, own, RecordDict(), {"batch-size": 32, "local-epochs": EPOCHS})
            replies.append(client_app(message, context))
        return replies


command = [*sys.argv[1:], "cluster.workers=0"]
fedloom(command, standalone_mode=False)
start = "runs/quickstart/model.safetensors"
fedloom([*command, f"init={start}", f"client.epochs={EPOCHS}", "out=ours"], standalone_mode=False)

net = Net()
net.load_state_dict(load_file(start))
TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
result = FedAvg().start(LocalGrid(), ArrayRecord(net.state_dict()), 3, train_config=ConfigRecord({"lr": 0.1}))
save_file(result.arrays.to_torch_state_dict(), "flower.safetensors")
Path("flower.json").write_text(json.dumps(dict(result.evaluate_metrics_clientapp[3])))
