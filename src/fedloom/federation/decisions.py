"""What a person has decided on an offer, and the index by which a later offer finds the decisions that concern it."""

import json
import os
import pwd
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import NamedTuple

from fedloom.errors import InputError
from fedloom.federation import identity
from fedloom.federation.offer import ID, Offer, id_of
from fedloom.federation.tuning import digest_without
from fedloom.system.files import write_file, writing

MAX_REASON = 500
#: In a site's folder. It has a folder for each list of keys that was ever allowed, and that list in `keys.json`. There,
#: each offer that was decided with this list has the empty file `DIGEST/ID`, by its digest without those keys.
_INDEX = "decided"


class Decision(NamedTuple):
    verdict: str = ""
    #: The whole hash of the offer. An id is short enough that a master could make two offers with the same one.
    offer: str = ""
    #: A random text, which tells one approval of the job from the next.
    mark: str = ""
    #: When an approval ends, in ISO format, if it does.
    expires: str = ""
    #: The keys in which a later offer may differ.
    allowed: tuple[str, ...] = ()
    #: Why the job is refused. The master hears it.
    reason: str = ""

    @property
    def end(self) -> datetime | None:
        return datetime.fromisoformat(self.expires) if self.expires else None

    @property
    def has_expired(self) -> bool:
        return self.end is not None and self.end <= identity.now()


def parse_expiry(text: str) -> datetime:
    """A span such as `30d` or `12h`, a time, or a day, which counts to its end. Local time is the default."""
    with suppress(ValueError, OverflowError):
        if span := re.fullmatch(r"(\d+)([dh])", text):
            return identity.now() + timedelta(hours=int(span[1]) * (24 if span[2] == "d" else 1))
        with suppress(ValueError):
            return datetime.combine(date.fromisoformat(text), time(23, 59, 59)).astimezone()
        return datetime.fromisoformat(text).astimezone()
    raise InputError(f"{text!r:.80} is no expiry. Give a span such as 30d or 12h, or a day such as 2030-06-30.")


def add_to_index(site: Path, offer: Offer, allowed: Sequence[str]) -> None:
    keys = json.dumps(allowed).encode()
    folder = site / _INDEX / id_of(keys)
    entry = folder / digest_without(offer, allowed) / offer.id
    with writing(folder):
        entry.parent.mkdir(parents=True, exist_ok=True)
    write_file(folder / "keys.json", [keys])
    write_file(entry, [])


def decided_relatives(site: Path, offer: Offer) -> list[str]:
    """The ids of the offers whose decisions may hold for this one, the last decided first."""
    entries: list[os.DirEntry[str]] = []
    with suppress(FileNotFoundError):
        for name in os.listdir(site / _INDEX):
            folder = site / _INDEX / name
            with suppress(OSError, ValueError, TypeError):  # no such offer, or a damaged list, which covers nothing
                allowed = json.loads((folder / "keys.json").read_bytes())
                entries += [
                    one for one in os.scandir(folder / digest_without(offer, allowed)) if ID.fullmatch(one.name)
                ]
    return [entry.name for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns, reverse=True)]


def user_name() -> str:
    if "SUDO_USER" in os.environ:
        return os.environ["SUDO_USER"]
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # as in a container
        return str(os.getuid())
