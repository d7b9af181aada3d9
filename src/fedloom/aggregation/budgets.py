"""What the master keeps of the privacy that clients spend at their sites, under DP-SGD."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom.aggregation.part import Forking
from fedloom.aggregation.work import Sum
from fedloom.dpsgd import spending
from fedloom.dpsgd.ledger import Ledger, releases_in
from fedloom.evaluation.history import Line
from fedloom.model.tensors import Tensors
from fedloom.privacy.figures import in_range
from fedloom.system.state_folder import find_privacy_folder, privacy_folder, site_privacy_folder
from fedloom.task import Task


class Budgets:
    """For a job in which the sites spend none."""

    hides_training_metrics = False
    #: Whether the sites count what is spent under the run's name, so that a run that starts again needs another.
    counts_by_run_name = False

    def check_site_folder(self, folder: Path) -> None:
        """Raises if the workers that keep their ledger in this folder would refuse it."""

    def copy_into_fork(self, fork: Forking) -> None:
        """Give the fork's sites what the first run's have spent."""

    def opening_line(self) -> dict[str, float]:
        """What to add to the metrics line of round 0."""
        return {}

    def note(self, total: Sum, state: Tensors, line: Line) -> None:
        """Put what a round's clients have spent into the server's state and the round's line."""

    def note_evaluation(self, epsilon: float, state: Tensors, line: Line) -> None:
        """Put what the sites' held-out data has spent into the server's state and the round's line."""

    def shown(self, values: dict[str, float], task: Task, metrics: Mapping[str, Any]) -> dict[str, float]:
        """The sites' pooled figures, as a line has them."""
        return values

    def exhausted(self, state: Tensors) -> bool:
        """Whether some client could not pay for another round."""
        return False


class SiteBudgets(Budgets):
    hides_training_metrics = True
    counts_by_run_name = True

    def check_site_folder(self, folder: Path) -> None:
        if folder.exists():
            privacy_folder(folder)

    def copy_into_fork(self, fork: Forking) -> None:
        """A site that keeps its folder keeps one ledger for both runs. A new folder gets a new secret."""
        for theirs, own in fork.site_folders.items():
            if not (theirs / "privacy").is_dir():
                continue
            releases = releases_in(find_privacy_folder(theirs / "privacy"))
            ledger = Ledger(site_privacy_folder(own, fork.folder))
            with ledger.held():
                for release in releases:
                    if release.round > fork.round:
                        continue
                    if release.run == fork.first_name:  # what the first run spent counts as the fork's own
                        release = release._replace(run=fork.name)
                    ledger.record(release)

    def opening_line(self) -> dict[str, float]:
        return {"epsilon": 0.0}

    def note(self, total: Sum, state: Tensors, line: Line) -> None:
        line["epsilon"] = max((result.message.epsilon for result in total.results), default=0.0)
        line["budget_spent"] = any(result.message.budget_spent for result in total.results)
        line["budget_spent"] |= total.census.out_of_budget > 0
        spending.note(state, line)

    def note_evaluation(self, epsilon: float, state: Tensors, line: Line) -> None:
        spending.note_evaluation(state, line, epsilon)

    def shown(self, values: dict[str, float], task: Task, metrics: Mapping[str, Any]) -> dict[str, float]:
        return in_range(values, task, metrics)

    def exhausted(self, state: Tensors) -> bool:
        return spending.exhausted(state)
