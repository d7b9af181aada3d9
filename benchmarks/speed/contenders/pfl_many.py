"""Many clients on pfl. Start it with torchrun: each process trains half the cohort."""

import os
from argparse import Namespace

import common
import numpy as np
import protocol
import torch
from pfl.aggregate.base import get_num_devices_weight_name
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.common_types import Population
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn


class Net(nn.Module):
    def __init__(self, network: str) -> None:
        super().__init__()
        self.layers = common.NETWORKS[network].build()

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.layers(x), y)

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Weighted]:
        """pfl evaluates every client twice in its first round. This spares it that work."""
        return {"examples": Weighted.from_unweighted(len(y))}


class Timer(TrainingProcessCallback):
    def __init__(self, options: Namespace) -> None:
        self._log, self._data = protocol.Log(options.out), (options.data, options.network)

    def after_central_iteration(
        self, aggregate_metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        self._log.round(round(aggregate_metrics[get_num_devices_weight_name(Population.TRAIN)]))
        return False, Metrics()

    def on_train_end(self, *, model: PyTorchModel) -> None:
        self._log.write(test={"accuracy": common.accuracy(model.pytorch_model.layers, *self._data)})


def main() -> None:
    options = protocol.arguments()
    np.random.seed(0)  # every process must draw the same cohort
    x, y = (tensor.to(options.device) for tensor in common.fashion(options.data, "train", options.network))
    clients = [Dataset(common.share(x, y, client)) for client in range(common.CLIENTS)]
    federation = FederatedDataset(clients.__getitem__, get_user_sampler("random", range(common.CLIENTS)))
    net = Net(options.network).to(options.device)
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=options.rounds,
            evaluation_frequency=options.rounds,
            train_cohort_size=common.COHORT,
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(federation, federation),
        model=PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), lr=1.0)),
        model_train_params=NNTrainHyperParams(
            local_batch_size=options.batch, local_num_epochs=1, local_learning_rate=options.lr
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[Timer(options)] if os.environ["RANK"] == "0" else [],
        send_metrics_to_platform=False,
    )
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
