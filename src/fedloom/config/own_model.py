"""A built-in task with the user's own model, as in `task: {name: mnist, model: nets.py:resnet}`.

Reading the job renames that task to `nets.py:resnet@mnist`. From then on it is the user's code like any other: it is
shipped, checksummed and shown to the sites, and none of them takes it for built in.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from fedloom.errors import InputError, suggest, user_code

#: Their `model` is a folder or a name on the Hub.
_LANGUAGE_TASKS = ("text", "sft", "dpo")


def split_name(name: str) -> tuple[str, str]:
    """The model's `file.py:function`, or "" if the task has no such model, and the task's own name."""
    model, _, task = name.rpartition("@")
    return (model, task) if ":" in model and ":" not in task else ("", name)


def renamed_task(task: Mapping[str, Any], name_wins: bool) -> dict[str, Any] | None:
    """The section `task` with its own model in its name. None if it needs no change.

    If the name has a model already, `model` replaces that one, unless the `name_wins`.
    """
    model = task.get("model")
    named, base = split_name(task["name"])
    if ":" in base or base.lower() in _LANGUAGE_TASKS or not isinstance(model, str):
        return None
    others = {key: value for key, value in task.items() if key != "model"}
    if named and name_wins:
        return others
    if ":" in model:
        return others | {"name": f"{model}@{base.lower()}"}
    if model.endswith(".py"):
        raise InputError(f"task.model: write {model:.80}:NAME, with the function or the class that makes the model")
    return dict(task) | {"name": base} if named else None


def with_own_model(task: type, make: Callable[..., Any], name: str, module: str) -> type:
    """A subclass of the task. `make` gets those arguments of its `network` that it has a parameter for."""
    if not hasattr(task, "network"):
        task_name = name.rpartition("@")[2]
        raise InputError(f"task.model: the task {task_name} takes no model of your own. Subclass it instead.")

    def network(self: Any, **offered: int) -> Any:
        parameters = inspect.signature(make).parameters
        for key, parameter in parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.default is parameter.empty and not is_variadic and key not in offered:
                raise InputError(f"task.model has a parameter '{key}', which needs a default. {suggest(key, offered)}")
        with user_code("task.model"):
            return make(**{key: value for key, value in offered.items() if key in parameters})

    # As a member, a notebook's `make` is reached by the checksum of the class's code.
    return type(name, (task,), {"network": network, "_make": staticmethod(make), "__module__": module})
