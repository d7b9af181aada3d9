"""Test data has a budget of its own, or none on the master. So it must hold no example that is trained on."""

from pathlib import Path

from fedloom.datasets.copies import find_copies, find_links
from fedloom.datasets.folders import is_about_data, visible_entries
from fedloom.errors import UnskippableError
from fedloom.task import Task


def _given(owner: object, key: str) -> object:
    return getattr(owner, key, None) or getattr(owner, f"_{key}", None)


def _places(value: object) -> list[Path]:
    values = value if isinstance(value, list) else [value]
    return [place for place in values if isinstance(place, Path)]


def _files_in(place: Path) -> list[Path]:
    if not place.is_dir():
        return [place]
    return [entry for entry in visible_entries(place) if entry.is_file() and not is_about_data(entry)]


def tests_on_training_data(task: Task) -> bool:
    """Whether a built-in task's `test` has a file of its `data`: by its name, through a link, or as a copy."""
    if hasattr(task, "pictures_by_use"):  # a few equal pictures are usual, so only links count
        trained_on, tested_on = task.pictures_by_use()
        return _crosses(find_links([*trained_on, *tested_on]), set(trained_on), set(tested_on))
    owner = getattr(task, "corpus", task)
    test_places = [place.resolve() for place in _places(_given(owner, "test"))]
    tested = {file.resolve() for place in test_places for file in _files_in(place)}
    if not tested:
        return False
    trained = set()
    for place in _places(_given(owner, "data")):
        files = {file.resolve() for file in _files_in(place)}
        keeps_apart = place.is_dir() and place.resolve() not in test_places  # the task leaves a folder's test files out
        trained |= files - tested if keeps_apart else files
    if trained & tested:
        return True
    return _crosses(find_copies([*sorted(trained), *sorted(tested)]), trained, tested)


def check_test_persons(task: Task) -> None:
    """For a plain worker, whose master scores the test data with no noise. At a site, this would be a free question."""
    if hasattr(task, "tests_on_trained_persons") and task.tests_on_trained_persons():
        raise UnskippableError(
            "task.test: it has rows of a person whom task.data trains on, and no noise covers the figures on them. "
            "Keep each person in one of the two."
        )


def _crosses(repeats: list[tuple[Path, Path]], trained: set[Path], tested: set[Path]) -> bool:
    """Whether any pair of equal files has one for training and one for testing."""
    return any(earlier in trained and later in tested for earlier, later in repeats)
