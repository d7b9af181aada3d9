"""Built-in trackers, imported only when a job names them."""

BUILT_IN = {
    "comet": "fedloom.report.trackers.comet:Comet",
    "mlflow": "fedloom.report.trackers.mlflow:MLflow",
    "tensorboard": "fedloom.report.trackers.tensorboard:TensorBoard",
    "wandb": "fedloom.report.trackers.wandb:WandB",
}
