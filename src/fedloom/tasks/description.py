"""`description.json`: what a `csv` model's inputs and outputs mean. With it, the model file is all that one needs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom.config.components import load_component
from fedloom.config.section import Named
from fedloom.errors import InputError
from fedloom.system.files import write_file
from fedloom.task import Task
from fedloom.tasks import BUILT_IN
from fedloom.tasks.tabular import Csv

DESCRIPTION_FILE = "description.json"
_FORMAT = 1
_MAX_BYTES = 16 << 20


def describe(task: Task, folder: Path) -> None:
    """Write the description beside a model file, if the task has one. A subclass may read or compute otherwise."""
    if type(task) is Csv:
        inputs = []
        for column in task.schema.features:
            if column.codes:
                inputs += [f"{column.name}={value}" for value in task.levels[column.name]]
            else:
                inputs.append(column.name)
        content = {"format": _FORMAT, "task": task.description, "inputs": inputs}
        write_file(folder / DESCRIPTION_FILE, [json.dumps(content, indent=2).encode(), b"\n"])


def read_description(path: Path) -> dict[str, Any]:
    """The keys of the task."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
        if content["format"] == _FORMAT:
            return dict(content["task"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a model's description ({error}). Export the model again.") from None
    raise InputError(f"{path} is from a newer fedloom. Upgrade this one.")


def described_task(keys: Mapping[str, Any]) -> Csv:
    """The task with no data. Its keys are checked as a job's are."""
    spec = Named(**{**keys, "name": "csv", "data": []})
    return load_component("task", spec, Csv, BUILT_IN, lambda _: Path.cwd()).build()
