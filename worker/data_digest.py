"""A digest of a worker's examples, by which the master tells replicas from workers that only share ids and sizes.

It is one hash over all that is read, so it shows no single client or column. Where the job keeps the data from the
master, the digest stays in the folder that the replicas share. The master then hears only its number among those that
the folder has seen in this run, under the folder's key.

It covers up to 32 clients: about two million values of `TensorDataset`s, or up to 64 examples of any other data set. A
difference elsewhere goes unnoticed, and so does one in inputs that are drawn from an unseeded generator. Random
augmentation and the last bits of floats do not count. It is not stored, so a run resumes on mended data.
"""

import hashlib
import hmac
import json
import logging
import math
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedloom.config.protections import hides_data_from_master
from fedloom.dpsgd.persons import all_rows
from fedloom.model.loader import Draw, Loader
from fedloom.model.seeding import derive, draws_kept
from fedloom.model.tensors import memory_of
from fedloom.program import Program
from fedloom.secure.editions import edition
from fedloom.system.files import write_file, writing
from fedloom.system.forks import call_in_child
from fedloom.system.locks import exclusive_lock
from fedloom.worker.job import Workload
from fedloom.worker.states import home_of_site, site_dir

#: The most values that are read, of all clients together.
_MAX_VALUES = 1 << 21
#: The most examples, of all clients together, that are loaded one by one.
_MAX_LOADED = 64
_MAX_CLIENTS = 32
_MAX_SECONDS = 60
_MAX_DEPTH = 5
#: Replicas on other CPUs may compute an example's floats with other last bits.
_TOLERANCE = 1e-4

log = logging.getLogger("fedloom")


@dataclass
class _Sketch:
    """A summary of one part of a client's examples, such as the inputs or the labels."""

    seed: int
    #: The hash of all but the floats.
    exact: bytes = b""
    #: A random projection of the floats, and their number.
    projection: float = 0.0
    floats: int = 0

    def add(self, leaf: torch.Tensor | str) -> None:
        if isinstance(leaf, str):
            self._hash(leaf.encode(errors="replace"))
            return
        leaf = leaf.detach().cpu().to_dense()
        self._hash(repr((leaf.dtype, tuple(leaf.shape))).encode())
        if leaf.is_complex():
            leaf = torch.view_as_real(leaf)
        if not leaf.is_floating_point():
            self._hash(memory_of(leaf.contiguous()))
        elif leaf.numel():
            self._project(leaf.double().flatten().numpy())

    def _hash(self, content: bytes | memoryview) -> None:
        self.exact = hashlib.sha256(self.exact + bytes(content)).digest()

    def _project(self, values: np.ndarray) -> None:
        finite = np.isfinite(values)
        self._hash(finite.tobytes())
        values = np.where(finite, values, 0.0)
        # On a logarithmic scale, neither a column of huge numbers nor a table of tiny ones hides a difference.
        unit = min(1.0, float(np.abs(values).mean())) or 1.0
        scaled = np.arcsinh(values / unit) + math.log(unit)
        # RandomState's stream is the same in every release of numpy.
        draws = np.random.RandomState(derive(self.seed, self.floats) % 2**32).uniform(-1, 1, len(values))
        self.projection += float((scaled * (draws + np.sign(draws))).sum())
        self.floats += len(values)


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return {key: value[key] for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return getattr(value, "__dict__", {})


def _leaves(value: Any, depth: int = 0) -> Iterator[torch.Tensor | str]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, str):
        if not os.path.exists(value):  # each host may keep its files elsewhere
            yield value
    elif isinstance(value, int | float | np.number | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
        yield torch.from_numpy(np.array(value))
    elif depth < _MAX_DEPTH:
        for member in _members(value).values():
            yield from _leaves(member, depth + 1)


def _parts(batch: Any) -> Mapping[Any, Any]:
    return _members(batch) if isinstance(batch, Mapping | list | tuple) else {"all": batch}


def _spread(size: int, count: int) -> torch.Tensor:
    """At most `count` indices, from the first to the last."""
    count = max(2, count)
    if size <= count:
        return torch.arange(size)
    return torch.arange(count) * (size - 1) // (count - 1)


def _sketches(loader: Loader, data: Any, client: str, clients: int) -> dict[str, _Sketch]:
    """A sketch of each part. Each example loads under a fixed seed, so all replicas augment it alike."""
    room = _MAX_VALUES // clients
    draws: list[Draw]
    if loader.slices(data):
        width = sum(math.prod(tensor.shape[1:]) for tensor in data.tensors)
        draws = [(_spread(len(data), room // max(1, width)), 0)]
    else:
        indices = _spread(len(data), _MAX_LOADED // clients).tolist()
        draws = [(torch.tensor([index]), derive("digest", index)) for index in indices]
    sketches: dict[str, _Sketch] = {}
    with closing(loader.load(data, draws)) as batches:
        for loaded in batches:
            for key, part in _parts(loaded.batch).items():
                sketch = sketches.setdefault(str(key), _Sketch(derive(client, str(key))))
                for leaf in _leaves(part):
                    sketch.add(leaf)
                    room -= 1 if isinstance(leaf, str) else leaf.numel()
            if room <= 0:
                break
    return sketches


def _read(workload: Workload) -> tuple[list[str], list[_Sketch]]:
    """What cannot be compared, and the sketches of all else."""
    # With loader processes, a data set may count on opening its files in those alone.
    loader = Loader(workload.task, torch.device("cpu"), min(1, workload.job.cluster.loader_workers))
    clients = [workload.ids[at] for at in _spread(len(workload.ids), _MAX_CLIENTS).tolist()]
    unreadable: list[str] = []
    unseeded: set[str] = set()
    readings = []
    for client in clients:
        try:
            data = all_rows(workload.data(client))
            # A part that differs between two readings comes from an unseeded generator.
            first = _sketches(loader, data, client, len(clients))
            second = _sketches(loader, data, client, len(clients))
        except Exception:  # training meets the same error, and the job says what follows from it
            unreadable.append(client)
            continue
        unseeded.update(part for part in first | second if first.get(part) != second.get(part))
        readings.append(first)
    sketches = [sketch for parts in readings for part, sketch in parts.items() if part not in unseeded]
    return [*unreadable, "", *sorted(unseeded)], sketches


def _read_apart(workload: Workload) -> tuple[list[str], list[_Sketch]] | None:
    """Read in a child process. An example that hangs or crashes may stop only a round, where its client is known."""

    def read_on_one_thread() -> tuple[list[str], list[_Sketch]]:
        torch.set_num_threads(1)  # OpenMP's threads do not outlive a fork
        return _read(workload)

    if sys.platform == "linux":
        return call_in_child(read_on_one_thread, min(workload.job.round.timeout or _MAX_SECONDS, _MAX_SECONDS))
    with draws_kept():
        return _read(workload)


def _shared_secret(home: Path) -> bytes:
    """Any 32 bytes will do. So if the file is lost, the master at worst refuses a worker until the master restarts."""
    path = home / "digest.key"
    with writing(home):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with exclusive_lock(home / ".digest.lock"):
            if not path.exists() or path.stat().st_size != 32:
                write_file(path, [secrets.token_bytes(32)], mode=0o600)
            return path.read_bytes()


def data_digest(own: Program, workload: Workload, run: str, index: int) -> list[str]:
    """Three hashes: of what was left out, and twice of the data. Replicas agree in at least one of the latter two.

    Those round the floats' projection on two grids that are half a step apart, so last bits cannot change both.
    """
    if own.same_data:
        return []
    # With the run and the seed, a master can compare nothing but the workers of one run.
    scope = [run, workload.job.seed]
    if not hides_data_from_master(workload.job):
        return _hashes(workload, partial(_keyed, b"", scope))
    home = home_of_site(site_dir(own.job, index), workload.ids[0])
    keyed = partial(_keyed, _shared_secret(home), scope)
    number = edition(home / "digests", keyed().encode(), _hashes(workload, keyed), _may_be_replicas)
    return [keyed(), keyed(number), keyed(number)]


def _keyed(secret: bytes, scope: list[object], *content: object) -> str:
    return hmac.digest(secret, json.dumps([*scope, *content]).encode(), "sha256").hex()[:16]


def _may_be_replicas(first: list[str], second: list[str]) -> bool:
    """Only digests that leave out the same can be compared."""
    return first[:1] != second[:1] or not first or not set(first[1:]).isdisjoint(second[1:])


def _hashes(workload: Workload, keyed: Callable[..., str]) -> list[str]:
    read = _read_apart(workload)
    if read is None:
        log.warning("reading some examples hung or crashed, so the master cannot compare this worker's data")
        return []
    left_out, sketches = read
    exact = [sketch.exact.hex() for sketch in sketches]
    step = _TOLERANCE * math.sqrt(1 + sum(sketch.floats for sketch in sketches))
    position = sum(sketch.projection for sketch in sketches) / step
    return [keyed(left_out), *(keyed(exact, shift, math.floor(position + shift)) for shift in (0.25, 0.75))]
