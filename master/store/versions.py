"""The versions that clients still train on, in buffered rounds. They wait on disk, so that memory stays flat."""

import zlib
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakSet

from safetensors.torch import load_file

from fedloom.aggregation.work import Version
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors, payload, safetensors_pieces
from fedloom.system.files import writing
from fedloom.system.state_files import file_name, is_whole, versions

#: So much stays in memory too. For a small model, mapping its file costs a tenth of a client's training.
_COPIED_BYTES = 16 << 20


@dataclass(eq=False)
class _File:
    path: Path
    #: Empty unless its tensors are in memory too.
    copy: Tensors

    def open(self) -> AbstractContextManager[Tensors]:
        """The file is mapped anew for each use. Only what is read takes memory, and only until it is let go."""
        return nullcontext(self.copy or load_file(self.path))


class StoredVersions:
    """Each is a file named ROUND-CRC.safetensors, after the round that it was published for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept: dict[int, tuple[Version, _File]] = {}
        #: This includes those that only work refers to. It may have been given up, and still be under way.
        self._alive: WeakSet[_File] = WeakSet()
        self._synced: set[Path] = set()
        self._paths = {path for _, path in versions(folder)}

    def __getitem__(self, round: int) -> Version:
        return self._kept[round][0]

    def add(self, round: int, version: Version) -> None:
        """Copy it, so that it outlasts the server's step. Only a checkpoint flushes the file to disk."""
        draft = self._folder / "draft"
        crc = 0
        with writing(self._folder), version.open() as tensors:
            self._folder.mkdir(exist_ok=True)
            with draft.open("wb") as file:
                for piece in safetensors_pieces(tensors):
                    file.write(piece)
                    crc = zlib.crc32(piece, crc)
            in_memory = sum(payload(stored.copy) for stored in self._alive)
            copy = {}
            if in_memory + version.nbytes <= _COPIED_BYTES:
                copy = {name: tensor.detach().clone() for name, tensor in tensors.items()}
            self._keep(round, version, _File(draft.replace(self._folder / file_name(round, crc)), copy))

    def _keep(self, round: int, version: Version, file: _File) -> None:
        self._kept[round] = (replace(version, open=file.open), file)
        self._alive.add(file)
        self._paths.add(file.path)
        self._synced.discard(file.path)

    def restore(self, needed: Collection[int], spare: Collection[int]) -> None:
        """Find what an earlier master has left. The `spare` ones are for older checkpoints."""
        # A round that began again after a site was retired may have left two files.
        found = dict(sorted(versions(self._folder), key=lambda version: version[1].stat().st_mtime_ns))
        for round in sorted({*needed, *spare} - self._kept.keys()):
            if round in needed and not (round in found and is_whole(found[round])):
                raise InputError(
                    f"clients were training on the model of round {round}, which is missing or damaged in "
                    f"{found.get(round, self._folder)}. Restore it, or start again with --overwrite."
                )
            if round in found:
                nbytes = payload(load_file(found[round])) if round in needed else 0
                self._keep(round, Version(nbytes=nbytes), _File(found[round], {}))

    def keep_only(self, rounds: Collection[int]) -> None:
        self._kept = {round: kept for round, kept in self._kept.items() if round in rounds}
        with writing(self._folder):
            for path in self._paths - {file.path for file in self._alive}:
                path.unlink(missing_ok=True)
                self._paths.remove(path)
        self._synced &= self._paths

    def take_unsynced(self, rounds: Iterable[int]) -> list[Path]:
        """What a checkpoint that needs these versions must flush to disk."""
        paths = {self._kept[round][1].path for round in rounds} - self._synced
        self._synced |= paths
        return [*paths, self._folder] if paths else []
