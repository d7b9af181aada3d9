"""An offer's settings for a person to read. A hundred defaults would bury the few keys that matter."""

from typing import Any

from fedloom.config import yamlfile
from fedloom.config.job import Job
from fedloom.federation.offer import Offer


def without_defaults(offer: Offer) -> str:
    """As YAML, which gives the same job as all the settings do. The defaults are the site's own."""
    defaults = Job.model_validate({"task": "", "rounds": 0}).plain()
    settings = offer.settings
    task = settings["task"]
    if isinstance(task, dict):
        task = {"name": task["name"]} | task
    shown = {"task": task, "rounds": settings["rounds"]}
    others = {key: value for key, value in settings.items() if key not in shown}
    return yamlfile.dump(shown | _differences(others, defaults), compact=True)


def _differences(section: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for key, value in section.items():
        default = defaults.get(key)
        # What is chosen by name stands whole, since the name decides what the other keys mean.
        if isinstance(value, dict) and isinstance(default, dict) and "name" not in default:
            if inner := _differences(value, default):
                found[key] = inner
        elif key not in defaults or not _is_same(value, default):
            found[key] = value
    return found


def _is_same(value: Any, default: Any) -> bool:
    """The type counts too: 1 is one client, and 1.0 is everyone."""
    return type(value) is type(default) and value == default
