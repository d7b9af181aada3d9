"""Built-in trackers, imported only when a job names them."""

BUILT_IN = {
    "comet": "fedloom.report.trackers.comet:Comet",
    "tensorboard": "fedloom.report.trackers.tensorboard:TensorBoard",
}
