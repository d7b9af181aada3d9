"""Built-in tasks, imported only when a job names them or a program asks for their class."""

import pkgutil
from typing import Any

BUILT_IN = {
    "cifar10": "fedloom.tasks.cifar:Cifar10",
    "cifar100": "fedloom.tasks.cifar:Cifar100",
    "csv": "fedloom.tasks.tabular:Csv",
    "digits": "fedloom.tasks.digits:Digits",
    "dpo": "fedloom.tasks.llm.dpo:Dpo",
    "emnist": "fedloom.tasks.mnist:Emnist",
    "fashion-mnist": "fedloom.tasks.mnist:FashionMnist",
    "femnist": "fedloom.tasks.femnist:Femnist",
    "image-folder": "fedloom.tasks.image_folder:ImageFolder",
    "mnist": "fedloom.tasks.mnist:Mnist",
    "sft": "fedloom.tasks.llm.sft:Sft",
    "shakespeare": "fedloom.tasks.shakespeare:Shakespeare",
    "text": "fedloom.tasks.llm.text:Text",
}


def __getattr__(name: str) -> Any:
    for place in BUILT_IN.values():
        if place.endswith(f":{name}"):
            return pkgutil.resolve_name(place)
    raise AttributeError(f"module 'fedloom.tasks' has no attribute {name!r}")
