"""Writing an offer's files out, as a site does once it has approved the job, and as a rehearsal does."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom.federation import folders
from fedloom.federation.offer import Offer
from fedloom.system.files import writing


def unpacked(offer: Offer, code: Path, parts: Mapping[str, Any]) -> dict[str, Any]:
    """Make the folder `code` hold the offer's files and no others. Gives the job's `parts` with paths into it.

    If the offer has more than code, this process moves into that folder, so that relative paths work as at home.
    """
    wanted = {name: text.encode() for name, text in offer.files.items()}
    with folders.locked(code.with_suffix(".lock")), writing(code):
        if _files_in(code) != wanted:  # otherwise another run of the job may be reading them
            shutil.rmtree(code, ignore_errors=True)
            for name, content in wanted.items():
                (code / name).parent.mkdir(parents=True, exist_ok=True)
                (code / name).write_bytes(content)
    if not all(name.endswith(".py") for name in wanted):
        os.chdir(code)
    return offer.located(parts, code)


def _files_in(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.parent.name != "__pycache__")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
