"""The folder where a host keeps what can be made again: parsed data and compiled kernels."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("FEDLOOM_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fedloom"
