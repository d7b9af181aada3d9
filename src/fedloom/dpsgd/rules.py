"""What a job with `privacy.unit: example` cannot have. All else follows from the noisy gradients, and so is covered."""

from collections.abc import Iterable, Iterator

from torch import nn

from fedloom.algorithm import Algorithm
from fedloom.algorithms.personal import Ditto
from fedloom.config.job import Job
from fedloom.dpsgd.accountant import LEAST_DELTA
from fedloom.errors import InputError, UnskippableError, require
from fedloom.model import torch_private

KEY = "privacy.unit: example"


class UnfitError(UnskippableError):
    """What a task does rules out DP-SGD, whatever its data."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"with {KEY}, {problem}")


def check_job(job: Job, algorithm: Algorithm) -> None:
    require("dp_accounting", "dp")
    if problem := next(_conflicts(job, algorithm), ""):
        raise InputError(f"with {KEY}, {problem}.")


def _conflicts(job: Job, algorithm: Algorithm) -> Iterator[str]:
    client = job.client
    if not algorithm.sends_weights:
        yield f"the noise goes on gradients, and {job.algorithm.name} takes none. Use fedavg"
    if isinstance(algorithm, Ditto):
        yield "ditto's second model would double the cost in privacy. Use client.local for personal models"
    if job.privacy and job.privacy.delta < LEAST_DELTA:
        yield f"the accountant cannot resolve a privacy.delta below {LEAST_DELTA:g}. Raise it"
    if job.task.name == "csv" and job.task.options.get("standardize", True) is True:
        yield "csv must not upload its columns' sums. Set task.standardize: false, and scale them by known values"
    for place, optimizer in client.optimizers().items():
        if optimizer.name in ("lbfgs", "sparseadam"):
            yield f"a step has one dense gradient and no loss, so {place} cannot be {optimizer.name}. Use sgd or adam"
    for key in ("compile", "cuda_graphs"):
        if getattr(client, key):
            yield f"batches vary in size, and each example has a pass of its own. Remove client.{key}"
    if client.autocast == "fp16":
        yield "one example must not set the loss scale of all, as under client.autocast: fp16. Use bf16"
    if job.asynchronous:
        yield "a run ends when a budget does, and buffered rounds have clients under way by then. Remove asynchronous"
    if job.cluster.parallel:
        yield "an example's whole gradient must be on one device. Remove cluster.parallel"
    if job.server.weighting and job.server.weighting.metric:
        yield "no noise would cover the scores of a softmax server.weighting. Use examples or uniform"
    if job.eval.finetune:
        yield "eval.finetune would report on a model that has trained without noise. Remove it"
    if job.round.on_error == "skip":
        yield "one example that raises must not decide whether its client counts. Remove round.on_error: skip"
    if (job.stop.metric or "").startswith("train."):
        yield "there are no training metrics for stop.metric to watch. Name a test or validation metric"


def check_layers(model: nn.Module) -> None:
    """Those that can be told by their kind. A worker finds the others by what they do."""
    for name, layer in model.train().named_modules():
        statistics = getattr(layer, "running_mean", None) is not None
        if isinstance(layer, torch_private.BatchNorm) and (layer.training or not statistics):
            raise InputError(
                f"with {KEY}, no layer may mix examples, as the BatchNorm '{name}' does. Use GroupNorm or LayerNorm "
                "(for a built-in task, task.model: resnet18-gn), or keep a pretrained one in eval mode."
            )
        if layer.training and statistics:
            raise InputError(
                f"with {KEY}, no noise would cover the statistics of the layer '{name}'. "
                "Give it track_running_stats=False."
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.scale_grad_by_freq:
            raise InputError(
                f"with {KEY}, no layer may mix examples, and '{name}' counts each word over the whole batch. "
                "Remove its scale_grad_by_freq."
            )


def loose_delta(key: str, delta: float, sizes: Iterable[int], hidden: bool) -> str:
    """Why this δ protects nobody among clients of these sizes, if so: it would allow some example to be published.

    Where sizes are `hidden`, their sum is rounded up to a power of two. Else a master could find it by trying each δ.
    """
    examples = 0
    for size in sizes:
        examples += size
        bound = 1 << (examples - 1).bit_length() if hidden and examples else examples
        if delta * bound >= 1:
            return (
                f"{key}: a δ of {delta:g} would allow some example to be published whole. Set it well below 1 over "
                f"the site's number of examples, such as {min(delta / 100, 1e-6):.0e}."
            )
    return ""
