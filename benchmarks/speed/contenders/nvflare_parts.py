"""The server's and the sites' components of the NVFlare job.

Two of NVFlare's polls have no setting that works, and would make up most of a round. They are shortened here.
"""

import sys
from pathlib import Path

import common
import protocol
from nvflare.apis.executor import Executor
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_common.workflows.fedavg import FedAvg
from torch import nn


def _named(model: nn.Module) -> dict:
    return {str(index): array for index, array in enumerate(common.arrays_of(model))}


class TimedFedAvg(FedAvg):
    def __init__(self, parameters: int, out: str, **arguments: object) -> None:
        super().__init__(**arguments)
        self.parameters, self.out = parameters, out

    def run(self) -> None:
        self.communicator._task_check_period = self._task_check_period  # 2.9.0 leaves this at 0.2 s
        self._log = protocol.Log(Path(self.out))
        super().run()

    def load_model(self) -> FLModel:
        return FLModel(params=_named(common.Ballasted(self.parameters)))

    def save_model(self, model: FLModel) -> None:
        """Called after each round. Writes no model, which spares NVFlare that time."""
        self._log.round(model.meta["nr_aggregated"], train=model.metrics)


class Trainer(Executor):
    """An executor, since a script on the Client API is polled only every 0.5 s."""

    def __init__(self, parameters: int) -> None:
        super().__init__()
        self.parameters = parameters
        self._model: nn.Module | None = None

    def execute(self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal) -> Shareable:
        if self._model is None:
            self._model = common.Ballasted(self.parameters)
            self._batch = common.one_batch(int(fl_ctx.get_identity_name().removeprefix("site-")) - 1)
            # With more tries, the simulator sleeps 0.5 s between them, which a deployed site does not.
            sys.modules["__main__"].FETCH_TASK_RUN_RETRY = 1
        arrays = FLModelUtils.from_shareable(shareable).params
        common.load(self._model, (arrays[str(index)] for index in range(len(arrays))))
        loss = common.train(self._model, *self._batch)
        result = FLModel(
            ParamsType.FULL, _named(self._model), metrics={"loss": loss.item()}, meta={"NUM_STEPS_CURRENT_ROUND": 1}
        )
        return FLModelUtils.to_shareable(result)
