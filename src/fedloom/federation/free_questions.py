"""The keys of built-in tasks by which a master could ask about the data without paying for it.

Clients' sizes and a job's failure have no noise. So under a budget, no key may decide either by what an example holds.
"""

from collections.abc import Mapping
from typing import Any

_CLASSIFIER = {"data", "metrics", "class_weights", "validation", "own_test"}
_PICTURES = _CLASSIFIER | {"partition", "model"}
_LANGUAGE = {"data", "test", "model", "partition", "validation", "max_length", "lora", "dtype", "attention"}
_LANGUAGE |= {"gradient_checkpointing", "quantize", "person"}
_CONVERSATIONS = _LANGUAGE | {"max_examples", "max_test_examples", "chat_template"}
_TABLE = _CLASSIFIER | {"test", "partition", "target", "features", "classes", "categories", "missing", "columns"}
_TABLE |= {"decimal", "hidden", "standardize", "scale", "target_scale", "person"}

#: By task, the keys that are known to ask nothing. A new key or task is refused until it is listed.
HARMLESS = {
    "cifar10": _PICTURES | {"augment"},
    "cifar100": _PICTURES | {"augment"},
    "csv": _TABLE,
    "digits": _CLASSIFIER | {"partition"},
    "dpo": _CONVERSATIONS | {"loss", "beta", "label_smoothing", "reference_free"},
    "emnist": _PICTURES | {"split"},
    "fashion-mnist": _PICTURES,
    "femnist": _CLASSIFIER | {"model", "max_clients"},
    "image-folder": _PICTURES | {"classes", "size", "augment"},
    "mnist": _PICTURES,
    "sft": _CONVERSATIONS | {"max_new_tokens"},
    "shakespeare": _CLASSIFIER | {"max_clients", "hidden", "layers"},
    "text": _LANGUAGE | {"tokenizer", "holdout"},
}
#: Any other key must be null, or have this value.
_OFF = {"only_digits": False}


def why_refused(task: str, options: Mapping[str, Any]) -> str:
    """Empty if this built-in task's keys ask nothing."""
    partition = options.get("partition") or {}
    if not isinstance(partition, dict):
        partition = {"name": partition}
    if partition.get("name", "iid") not in ("iid", "quantity"):
        return (
            "this task.partition reads the examples, so the clients' sizes would count their values. Remove it, or "
            "use iid."
        )
    given = (key for key, value in options.items() if value is not _OFF.get(key))
    asking = sorted(key for key in given if key not in HARMLESS.get(task, ()))
    if partition.get("column"):
        asking.append("partition.column")
    if asking:
        return f"by task.{asking[0]:.80}, a size or a failure could tell what one example holds. Remove it."
    return ""
