"""What a run's `job.yaml` says of privacy. It is not validated, so a run of any release can be read.

Each function takes the job under dotted keys.
"""

from collections.abc import Mapping
from typing import Any


def hides_clients(settings: Mapping[str, Any]) -> bool:
    return settings.get("privacy.unit") == "client"


def is_simulation(settings: Mapping[str, Any]) -> bool:
    return settings.get("privacy.seed") is not None


def is_secure(settings: Mapping[str, Any]) -> bool:
    return "secure" in (settings.get("server.aggregate"), settings.get("server.aggregate.name"))


def guarantee(settings: Mapping[str, Any]) -> tuple[str, float] | None:
    """The unit and the δ of the run's privacy, if it has any. A simulation has none."""
    if "privacy.delta" not in settings or is_simulation(settings):
        return None
    return settings.get("privacy.unit", "client"), settings["privacy.delta"]
