"""Whether this host has the packages that a job `requires`. Nothing is imported or installed."""

from collections.abc import Iterable
from importlib import metadata

from packaging.requirements import Requirement

from fedloom.federation.policy import PolicyRefusal


def missing(requirements: Iterable[str]) -> list[str]:
    """Those that are not met, as they are written."""
    return [text for text in requirements if not _is_met(Requirement(text))]


def _is_met(requirement: Requirement) -> bool:
    try:
        if requirement.marker and not requirement.marker.evaluate():
            return True
        return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except (metadata.PackageNotFoundError, ValueError, KeyError):  # the others: a marker or version makes no sense
        return False


def check(requirements: Iterable[str]) -> None:
    """The master hears what is lacking, and not which versions the site has."""
    if lacking := missing(requirements):
        raise PolicyRefusal(
            f"requires: the site lacks {', '.join(lacking)}. Its operator must install that beside fedloom first."
        )
