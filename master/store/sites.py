"""The roster on disk, and the operator's requests to retire a site. Imports no torch."""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from fedloom.master.store import migrate
from fedloom.site import Site
from fedloom.system.files import read_sealed, seal, write_file, write_sealed, writing
from fedloom.transport.wire import HIDDEN_SIZE

RETIRED = "retired"


def digest_of(ids: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:16]


class SiteFiles:
    """A site is written down before it takes part, and no resume undoes that. So a repeated round has its sites."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "checkpoints"
        self._requests = run / RETIRED
        #: It exists in a federation's run, where only the federation decides who takes part.
        self.federation_mark = self._folder / "federation"
        #: Under client-level privacy, nothing that depends on a client's data goes to disk.
        self.hides_sizes = False

    def _path(self, site: str, kind: str = "") -> Path:
        return self._folder / "sites" / f"{site}{kind}.json"

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"the roster in {path} is damaged ({error}). Restore it, or start again with --overwrite."
            ) from None

    def read(self, changes: int = 0) -> tuple[list[Site], dict[str, Any]]:
        """The sites, and what `write` was given beside them. The roster must have had at least so many `changes`."""
        path = self._folder / "roster.json"
        with self._reading(path):
            record = migrate.read_roster(path, changes)
            if record["changes"] < changes:
                raise ValueError("it is older than the checkpoint")
            sites = []
            for digest, entry in record.pop("sites").items():
                sites.append(Site(digest, [], entry["sizes"], entry["since"], admitted=True))
        for site in sites:
            path = self._path(site.digest)
            with self._reading(path):
                site.ids = json.loads(path.read_bytes())
                if digest_of(site.ids) != site.digest:
                    raise ValueError(f"the site {site.digest} has changed")
        return sites, record

    def add(self, site: Site) -> None:
        with writing(self._folder):
            self._path(site.digest).parent.mkdir(exist_ok=True)
            self._path(site.digest, "-sizes").unlink(missing_ok=True)  # left by a retired site with the same ids
        write_file(self._path(site.digest), [json.dumps(site.ids).encode()])

    def write(self, sites: Sequence[Site], beside: dict[str, Any]) -> None:
        entries = {site.digest: {"since": site.since, "sizes": self._stored_sizes(site)} for site in sites}
        write_sealed(self._folder / "roster.json", {"sites": entries, **beside})

    def _stored_sizes(self, site: Site) -> dict[str, int]:
        return dict.fromkeys(site.sizes, -1) if self.hides_sizes else site.sizes

    def read_sizes(self, site: Site) -> list[int] | None:
        """The sizes of all the site's clients, if they have been counted."""
        path = self._path(site.digest, "-sizes")
        with self._reading(path):
            return read_sealed(path)["sizes"] if path.exists() else None

    def write_sizes(self, site: Site, sizes: list[int]) -> None:
        if not self.hides_sizes:
            write_sealed(self._path(site.digest, "-sizes"), {"sizes": sizes})

    def request(self, site: Site) -> Path:
        """The file that retires the site while it exists. A site with the same ids but other sizes has another file."""
        exact = self._requests / f"{site.digest}-{seal(site.sizes):08x}"
        if max(site.sizes.values(), default=0) >= HIDDEN_SIZE:
            return exact.with_name(f"{exact.name}-key")
        if not self.hides_sizes or exact.exists():
            return exact
        return self._requests / f"{site.digest}-{seal(self._stored_sizes(site)):08x}"

    def request_for_newcomer(self, site: Site) -> Path:
        """For a site that the roster lacks, which may have been retired under another name."""
        is_hidden = max(site.sizes.values(), default=0) >= HIDDEN_SIZE
        earlier = migrate.retirement_under_masks(self._requests, site.digest) if is_hidden else None
        return earlier or self.request(site)

    def ask(self, site: Site, **why: Any) -> None:
        with writing(self._requests):
            self._requests.mkdir(exist_ok=True)
        write_file(self.request(site), [json.dumps(why | {"clients": len(site.ids)}).encode()])

    def bar(self, sites: Sequence[Site], but: Collection[str]) -> None:
        """Retire the sites of parties that have been removed, and let back the parties in `but`."""
        for site in sites:
            if not self.request(site).exists():
                self.ask(site, removed=site.party)
        for request in self.requests():
            with suppress(OSError, ValueError, AttributeError, TypeError):  # the operator may have written the file
                if json.loads(request.read_bytes()).get("removed") in but:
                    request.unlink()

    def requests(self) -> set[Path]:
        return set(self._requests.iterdir()) if self._requests.is_dir() else set()


def retire(run: Path, client: str) -> tuple[Site, Path]:
    """Ask the run's master, now or at its next start, to go on without the site that holds this client."""
    if not (run / "checkpoints" / "roster.json").is_file():
        raise InputError(f"{run} has no sites yet, or is not a run. Name the folder that the job has as 'out'.")
    files = SiteFiles(run)
    stored, _ = files.read()
    sites = [site for site in stored if not files.request(site).exists()]
    site = next((site for site in sites if client in site.ids), None)
    if site is None:
        raise InputError(f"no site of the run holds the client {client!r}. `fedloom status` names those it waits for.")
    if files.federation_mark.exists():
        raise InputError(
            f"{run} is a federation's run, whose sites have approved its members. Shut the site out with "
            f"`fedloom federation remove FED {site.party}`, or run the job again with the others as its `sites`."
        )
    if len(sites) == 1:
        raise InputError(f"{client!r} is at the run's only site. Let another site join first.")
    files.ask(site, client=client)
    return site, files.request(site)
