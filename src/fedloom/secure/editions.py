"""Numbers for the different things that a site has had under one name, such as its inputs to one sum.

The master may hear such a number in the place of a checksum. It says whether the thing has changed since the site last
spoke of it, and the first is 0 whatever the data.
"""

import hashlib
import operator
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedloom.secure.record import held
from fedloom.system.files import read_sealed, write_sealed


def edition(folder: Path, name: bytes, content: Any, same: Callable[[Any, Any], bool] = operator.eq) -> int:
    """`content` is JSON data. A record that is lost or damaged begins again."""
    path = folder / f"{hashlib.sha256(name).hexdigest()[:32]}.json"
    with held(folder):
        known = []
        with suppress(FileNotFoundError, ValueError, KeyError):
            known = read_sealed(path)["editions"]
        for number, earlier in enumerate(known):
            if same(earlier, content):
                return number
        write_sealed(path, {"editions": [*known, content]})
    return len(known)
