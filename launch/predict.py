"""`fedloom predict`: a `csv` model's answer for each row of a new table."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedloom.config.jobfile import parse_overrides
from fedloom.datasets.cells import number_values
from fedloom.errors import InputError
from fedloom.launch.load import load_program
from fedloom.model.build import model_file, read_model, untrained_tensors
from fedloom.tasks.description import DESCRIPTION_FILE, described_task, read_description
from fedloom.tasks.tabular import Csv

#: The keys that may be overridden. They say how a file is written, and not what the model means.
_FREE_KEYS = ("task.columns", "task.decimal", "task.encoding", "task.missing")
_ROWS_AT_ONCE = 4096
#: In a line: what needs quotes, or a cell that may begin like a formula and is no plain negative number.
_NEEDS_CARE = re.compile(r'["\r\n]|[-=+@](?<![^,\s].)(?!(?<=-)(?<![^,]-)\d{1,30}(?:\.\d+)?(?:,|\Z))')


def predict(run: Path, file: Path, overrides: Sequence[str] = ()) -> Iterator[list[str]]:
    """A header, and each row of `file` with its line number and the model's answer. Any error comes before them.

    The answer is the column `prediction` and, with classes, a column `probability_CLASS` for each. If the file has
    one of these names already, all the added columns begin with an underscore.
    """
    keys = _task_keys(run)
    for key, value in parse_overrides(overrides).items():
        if key not in _FREE_KEYS:
            raise InputError(f"{key:.80} cannot change after training. These can: {', '.join(_FREE_KEYS)}.")
        keys[key.removeprefix("task.")] = value
    columns = keys.pop("columns", None)  # The task would ask for the target among them.
    if columns is not None and not (isinstance(columns, list) and all(isinstance(name, str) for name in columns)):
        raise InputError("task.columns must be a list of names, as in task.columns=[age,sex].")
    task = described_task(keys)
    model = _load(task, run)
    table = task.schema.read_new(file, columns)
    with torch.no_grad():
        outputs = torch.cat([model(rows) for rows in torch.from_numpy(table.x).split(_ROWS_AT_ONCE)])
    not_finite = (~outputs.isfinite()).nonzero()
    if len(not_finite):
        line, _ = next(islice(table.rows, int(not_finite[0, 0]), None))
        raise InputError(
            f"{file}, line {line}: the model's answer is not finite. "
            "Check the row's numbers, and that the run did not diverge."
        )
    names = [_class_name(entry) for entry in task.description["classes"] or []]
    added = ["line", "prediction", *(f"probability_{name}" for name in names)]
    while {name.casefold() for name in added} & {name.casefold() for name in table.header}:
        added = [f"_{name}" for name in added]
    yield [added[0], *table.header, *added[1:]]
    for (line, cells), answer in zip(table.rows, _answers(outputs, names), strict=True):
        yield [str(line), *cells, *answer]


def as_csv(rows: Iterable[list[str]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    for row in rows:
        line = ",".join(row)  # Most rows need no more, and this is several times quicker.
        if line.count(",") < len(row) and not _NEEDS_CARE.search(line):
            text.write(line + "\r\n")
        else:
            writer.writerow(map(_inert, row))
    return text.getvalue()


def _inert(cell: str) -> str:
    """A spreadsheet would run text that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and not number_values(cell) else cell


def _task_keys(run: Path) -> dict[str, Any]:
    if not run.exists():
        raise InputError(f"{run} does not exist. Name a run folder, an exported folder, or a model file in one.")
    folder = run.parent if run.is_file() else run
    if (folder / DESCRIPTION_FILE).exists():
        return read_description(folder / DESCRIPTION_FILE)
    if not (folder / "job.yaml").is_file():
        raise InputError(
            f"{folder} has no {DESCRIPTION_FILE} and no job.yaml. Name a run of the task csv, or export one again: "
            "with --client ID if the job has client.local."
        )
    program = load_program(folder / "job.yaml")
    task = program.build_task() if program.task.cls is Csv else None
    if not isinstance(task, Csv):
        raise InputError(f"fedloom predict is for the task csv, and this run's is {program.task.name}.")
    if untrained_tensors(folder):
        raise InputError(
            "in this run only clients have whole models. "
            "Write one with `fedloom export RUN DIR --client ID`, and name DIR here."
        )
    return dict(task.description)


def _layout(tensors: Mapping[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _load(task: Csv, run: Path) -> nn.Module:
    tensors = read_model(run)
    # A description must not ask for more memory than the file fills. Building on the meta device would import sympy.
    widths = [sum(column.width for column in task.schema.features), *task.hidden, task.classes]
    weights = sum(inputs * outputs for inputs, outputs in pairwise(widths))
    model = task.model() if weights <= sum(tensor.numel() for tensor in tensors.values()) else None
    if model is None or _layout(model.state_dict()) != _layout(tensors):
        raise InputError(f"{model_file(run)} is not the model that its folder describes. Export it again.")
    model.load_state_dict(tensors, assign=True)
    return model.eval()


def _class_name(entry: Any) -> str:
    return "|".join(map(str, entry)) if isinstance(entry, list) else str(entry)


def _answers(outputs: Tensor, classes: list[str]) -> Iterator[list[str]]:
    if not classes:
        yield from ([str(value)] for value in outputs.numpy())
        return
    for part in outputs.split(_ROWS_AT_ONCE):
        shares = part.double().softmax(1).numpy()  # in float32, confident rows would tie at 1
        for best, row in zip(shares.argmax(1).tolist(), shares.tolist(), strict=True):
            yield [classes[best], *map(str, row)]
