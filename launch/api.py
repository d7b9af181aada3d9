"""Running a job from Python."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedloom.config.jobfile import Overrides
from fedloom.errors import FedloomError, InputError
from fedloom.evaluation.history import Line, read_history
from fedloom.launch.debugging import from_users_frame
from fedloom.launch.load import load_program, warn_of_unseen_edits
from fedloom.launch.local import run_locally
from fedloom.launch.master import run_in_process
from fedloom.model.build import build_model, read_model
from fedloom.model.devices import torch_settings_restored
from fedloom.program import Program
from fedloom.report.analysis import AnalysisReport
from fedloom.report.logs import show_messages
from fedloom.report.wording import ending
from fedloom.system.results import check_history
from fedloom.transport.access import token_from_environment

log = logging.getLogger("fedloom")


@dataclass(repr=False)
class FinishedRun:
    """What `fedloom.run` gives: the model, the metrics and the summary."""

    _program: Program
    #: What `summary.json` holds.
    summary: dict[str, Any]
    #: The lines of `metrics.jsonl`, or why they cannot be trusted.
    _history: list[Line] | InputError

    def __repr__(self) -> str:
        parts = ".analysis" if self._program.analysis else ".model, .history and .summary"
        return f"<the run in {self.out}, which {ending(self.summary)}; see {parts}>"

    @property
    def out(self) -> Path:
        return self._program.job.out

    @property
    def history(self) -> list[Line]:
        """The lines of `metrics.jsonl`. A run outlives damage to that file, but its figures do not."""
        if isinstance(self._history, InputError):
            raise self._history
        return self._history

    @cached_property
    def analysis(self) -> dict[str, Any]:
        """What `analysis.json` holds."""
        if not self._program.analysis:
            raise InputError("the job has no 'analysis'. Its results are .model, .history and .summary.")
        return AnalysisReport.of_run(self.out).result

    @cached_property
    def model(self) -> nn.Module:
        """The final model, on the CPU and in eval mode."""
        if self._program.analysis:
            raise InputError("an analysis trains no model. Its result is .analysis.")
        with torch_settings_restored():
            model = build_model(self._program.job, self._program.build_task(), torch.device("cpu"))
        if not model.layout.is_whole:
            log.warning("the tensors of client.local are untrained here. `fedloom export --client` gives a whole model")
        model.load_named(read_model(self.out), str(self.out))
        module = model.module
        for parameter in module.parameters():
            parameter.data = parameter.data.clone()  # views of one buffer would trouble whoever saves it
        return module.eval()


def run(
    job: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = (), *, overwrite: bool = False
) -> FinishedRun:
    """Run a job file, or a job as a dict, on this host. Overrides are "key=value" strings or a dict of dotted keys.

    In the job and its overrides, a class may stand wherever its name would, and `task` may be an instance. What
    workers cannot import, such as a class made in a notebook, runs in this process.

    Raises `InputError` for a bad job or input, and `FedloomError` when the run fails or is stopped.
    """
    show_messages()
    try:
        with torch_settings_restored():
            program = load_program(job, overrides)
            if not overwrite:
                warn_of_unseen_edits(program.job)
            if program.job.cluster.workers:
                summary = run_locally(program, overwrite, token_from_environment())
            else:
                summary = run_in_process(program, overwrite, may_exit=False)
    except FedloomError as error:
        raise from_users_frame(error) from error.__cause__
    return FinishedRun(program, summary, _history_of(program.job.out))


def _history_of(run: Path) -> list[Line] | InputError:
    try:
        check_history(run)
    except InputError as damage:
        return damage
    return list(read_history(run / "metrics.jsonl"))
