"""Federated learning for PyTorch. Names load on first use, so that the command line starts without torch."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedloom.system.hub_kernels import forbid_hub_kernels

if sys.platform == "win32":
    raise SystemExit(
        "fedloom needs the signals and file locks of Linux or macOS. On Windows, run `wsl --install` once, and then "
        "install and run fedloom inside WSL."
    )

# It must come before a task's own import of transformers.
forbid_hub_kernels()

if TYPE_CHECKING:
    from fedloom.aggregator import Aggregator
    from fedloom.algorithm import Algorithm, Choice, Upload, sliceable
    from fedloom.analysis import Analysis
    from fedloom.correction import Correction
    from fedloom.errors import FedloomError, InputError
    from fedloom.evaluation.curves import Curve
    from fedloom.launch.api import run
    from fedloom.launch.sweep.api import sweep
    from fedloom.task import Task
    from fedloom.tracker import Tracker

__all__ = [
    "Aggregator",
    "Algorithm",
    "Analysis",
    "Choice",
    "Correction",
    "Curve",
    "FedloomError",
    "InputError",
    "Task",
    "Tracker",
    "Upload",
    "run",
    "sliceable",
    "sweep",
]

_HOMES = {
    "Aggregator": "aggregator",
    "Algorithm": "algorithm",
    "Analysis": "analysis",
    "Choice": "algorithm",
    "Correction": "correction",
    "Curve": "evaluation.curves",
    "FedloomError": "errors",
    "InputError": "errors",
    "Task": "task",
    "Tracker": "tracker",
    "Upload": "algorithm",
    "run": "launch.api",
    "sliceable": "algorithm",
    "sweep": "launch.sweep.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedloom' has no attribute {name!r}")
    return getattr(import_module(f"fedloom.{_HOMES[name]}"), name)
