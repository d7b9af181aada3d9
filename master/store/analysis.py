"""The run folder of an analysis. Its checkpoint is the list of its questions, each with the sum that answered it.

`checkpoints/sums/job.json` has what decides the result, and `checkpoints/sums/N.json` the Nth question and its sum.
"""

import json
import logging
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from fedloom.aggregation.analysis_sums import Figures, as_json
from fedloom.aggregation.reducer import RunAccess
from fedloom.analysis import MAX_RESULT_BYTES, Analysis
from fedloom.config import yamlfile
from fedloom.config.jobfile import flatten
from fedloom.errors import InputError
from fedloom.master.membership import Roster
from fedloom.master.store.client_states import ClientStates
from fedloom.master.store.folder import RunFolder
from fedloom.plan import Plan
from fedloom.program import Program
from fedloom.system.files import read_sealed, write_file, write_sealed, writing
from fedloom.system.results import note_results
from fedloom.system.text import counted, some_of, strict

log = logging.getLogger("fedloom")


def no_layout() -> NoReturn:
    raise AssertionError("the job has no model")


@dataclass
class AnalysisProgress:
    #: The run's name.
    name: str
    #: How many sums this master has given the analysis.
    round: int = 0


class AnalysisRun:
    def __init__(
        self, program: Program, analysis: Analysis, folder: RunFolder, overwrite: bool, federated: bool
    ) -> None:
        """`analysis` has been started. Checks all that it can before it changes a stored run."""
        self.job = program.job
        self.program = program
        self.folder = folder
        self.analysis = analysis
        self.plan = Plan(self.job, program.algorithm.build(), no_layout)
        self.plan.reducer.check_new_run()
        self.roster = Roster(folder.path)
        self.states = ClientStates(folder.scratch, folder.scratch)  # they stay empty, since no work names a client
        self._sums = folder.checkpoints / "sums"
        self._deciding = _deciding(program)

        resumes = not overwrite and self._may_resume()
        self.has_finished = resumes and folder.analysis.exists()
        name = folder.run_name()
        if not resumes:
            folder.clear(keep_privacy=False, name=name)
            if federated:  # its sites count each run's sums by its name
                name = folder.new_name()
            self.forget_sums()
        elif self.has_finished:
            self.roster.restore(round=1, changes=0)
        self.progress = AnalysisProgress(name)
        # Each sum has all sites, so a resume needs no record of who was in one.
        self.plan.reducer.open(RunAccess(name, folder.scratch, folder.scratch, 0, {}, folder.check))
        write_file(folder.metrics, [])
        write_file(folder.job, [yamlfile.dump(self.job.plain()).encode()])

    def _may_resume(self) -> bool:
        """An analysis that has given no result may still be mended in any way, and then begins anew."""
        folder = self.folder
        start_again = "Choose another 'out', or start again with --overwrite."
        if folder.model.exists() or any(folder.checkpoints.glob("round-*")):
            raise InputError(f"{folder.path} holds a run that trains. {start_again}")
        try:
            stored = read_sealed(self._sums / "job.json")
        except (FileNotFoundError, ValueError):
            if folder.analysis.exists():
                raise InputError(f"{folder.path} holds a result, but no whole checkpoint. {start_again}") from None
            return False
        changed = [key for key in stored | self._deciding if stored.get(key) != self._deciding.get(key)]
        if changed and folder.analysis.exists():
            raise InputError(f"{folder.path} holds the result for other values of {some_of(changed)}. {start_again}")
        if not changed and (count := len(list(self._sums.glob("[0-9]*.json")))):
            log.info("resuming %s after %s", folder.path, counted(count, "sum"))
        return not changed

    def forget_sums(self) -> None:
        with writing(self._sums):
            self._sums.mkdir(exist_ok=True)
            for path in self._sums.glob("[0-9]*.json"):
                path.unlink()
        write_sealed(self._sums / "job.json", self._deciding)

    def recall(self, number: int) -> tuple[str, Figures] | None:
        """A question and its sum. One that is damaged is asked again."""
        try:
            stored = read_sealed(self._sums / f"{number}.json")
            return stored["question"], Figures.read(stored["figures"])
        except (FileNotFoundError, ValueError, KeyError):
            return None

    def record(self, number: int, question: str, figures: Figures) -> None:
        self.folder.check()
        write_sealed(self._sums / f"{number}.json", {"question": question, "figures": figures.pack()})

    def write_result(self, result: Any) -> None:
        if not isinstance(result, Mapping):
            raise InputError("the analysis's run() must give a mapping, which becomes analysis.json.")
        plain = strict(json.loads(as_json(dict(result), "the result of the analysis's run()")))
        content = json.dumps(plain, indent=1).encode()
        if len(content) > MAX_RESULT_BYTES:
            raise InputError(f"the result of the analysis's run() has over {MAX_RESULT_BYTES >> 20} MiB. Give less.")
        self.folder.check()
        with writing(self.folder.path):
            self.folder.summary.unlink(missing_ok=True)
            self.folder.checksums.unlink(missing_ok=True)
        write_file(self.folder.analysis, [content])

    def write_summary(self, more: Mapping[str, Any]) -> dict[str, Any]:
        summary = {"rounds": 0, "sums": self.progress.round, "reason": "rounds", "best": None, **more}
        text = json.dumps(summary).encode()
        note_results(self.folder.path, zlib.crc32(text), [self.folder.analysis])
        write_file(self.folder.summary, [text])
        return summary


def _deciding(program: Program) -> dict[str, Any]:
    """The keys that decide the result, and the user's code."""
    sections = {
        "seed": program.job.seed,
        "task": program.task.plain() | program.task.portable(),
        "analysis": program.analysis and program.analysis.portable(),
        "code": program.code_digests(),
    }
    return dict(json.loads(json.dumps(flatten(sections))))
