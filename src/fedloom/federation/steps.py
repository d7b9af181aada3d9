"""Small steps: when a job needs a person although `policy.approve` is `builtin`.

The rule: a job needs a person if a step has fewer than `policy.min_examples` examples, and only plain training, which
sets nothing but a learning rate, may end a pass with a shorter step.

`min_examples` counts the examples of a whole upload. But many settings, such as a high weight decay, let one step
outweigh all the others, so that the upload shows that step's examples alone. Plain training weighs them about alike.
"""

from fedloom.config.job import ClientSettings, Job

#: The algorithms of plain training, each with its optimizers. Under any other than SGD, SCAFFOLD's variate and its
#: delta are two different sums of the steps, which could be solved for one step.
_PLAIN_OPTIMIZERS = {"fedavg": ("sgd", "adam"), "scaffold": ("sgd",)}
_HIGHEST_RATE = 1
#: Plain training leaves these keys of `client` at a federation's defaults. Each can give one step more weight.
_PLAIN_KEYS = ("schedule", "switch", "state", "state_at", "autocast")
_PLAIN_CLIENT = ClientSettings(state_at="site")


def why_approval_is_needed(job: Job, min_examples: int, examples: int | None = None) -> str:
    """Empty if the policy may approve the job by itself. The master hears the reason.

    `examples` is the size of one client. Without it, the last step of a pass is not judged.
    """
    step = job.client.batch_size * job.client.accumulate
    if step < min_examples:
        return (
            f"policy.min_examples: a step has fewer than {min_examples} examples. Raise client.batch_size, or a person "
            "at the site must approve this job."
        )
    if examples is None:
        return ""
    left_over = examples % step
    setting = _beyond_plain_training(job)
    if 0 < left_over < min_examples and setting:
        return (
            f"policy.min_examples: the last step of a pass has fewer than {min_examples} examples, and {setting} "
            "could single it out. A person at the site must approve this job."
        )
    return ""


def _beyond_plain_training(job: Job) -> str:
    """The first setting that plain training does not have, if there is one."""
    if job.algorithm.name not in _PLAIN_OPTIMIZERS:
        return f"the algorithm {job.algorithm.name:.80}"
    optimizer = job.client.optimizer
    if optimizer.name not in _PLAIN_OPTIMIZERS[job.algorithm.name]:
        return "client.optimizer.name"
    for key, value in optimizer.options.items():
        is_plain_rate = key == "lr" and isinstance(value, int | float) and 0 <= value <= _HIGHEST_RATE
        if not is_plain_rate:
            return f"client.optimizer.{key:.80}"
    for key in _PLAIN_KEYS:
        if getattr(job.client, key) != getattr(_PLAIN_CLIENT, key):
            return f"client.{key}"
    return ""
