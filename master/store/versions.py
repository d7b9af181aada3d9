"""The versions that clients still train on. They wait on disk, so the master's memory does not grow with them."""

import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from weakref import WeakValueDictionary

from safetensors.torch import load_file

from fedloom.errors import InputError
from fedloom.master.work import Version
from fedloom.model.tensors import Tensors, payload, safetensors_pieces
from fedloom.system.files import writing
from fedloom.system.state_files import file_name, is_whole, versions

#: So much stays in memory too. For a small model, mapping its file costs a tenth of a client's training.
_COPIED_BYTES = 16 << 20


class _Stored(Version):
    path: Path
    copy: Tensors

    def __init__(self, path: Path, like: Version, sent: list[int], copy: Tensors) -> None:
        vars(self).update(vars(like), path=path, sent=sent, copy=copy)
        del vars(self)["tensors"]

    @property
    def tensors(self) -> Tensors:
        """Mapped anew for each use. Only what is read takes memory, and only until the user lets go of it."""
        return self.copy or load_file(self.path)


class Versions:
    """Each is a file named ROUND-CRC.safetensors, after the round that it was published for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept: dict[int, _Stored] = {}
        #: Also those that only work refers to. It may have been given up, and still be under way.
        self._alive: WeakValueDictionary[int, _Stored] = WeakValueDictionary()
        self._sent: list[int] = []
        self._synced: set[Path] = set()
        self._files = {path for _, path in versions(folder)}

    def __getitem__(self, round: int) -> Version:
        return self._kept[round]

    def add(self, round: int, version: Version) -> None:
        """Copy it, since it shares its memory with the global model. Only a checkpoint flushes the file to disk."""
        draft, crc = self._folder / "draft", 0
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            with draft.open("wb") as file:
                for piece in safetensors_pieces(version.tensors):
                    file.write(piece)
                    crc = zlib.crc32(piece, crc)
            self._keep(round, draft.replace(self._folder / file_name(round, crc)), version)

    def _keep(self, round: int, path: Path, like: Version) -> None:
        small = sum(payload(version.copy) for version in self._alive.values()) + payload(like.tensors) <= _COPIED_BYTES
        copy = {name: tensor.detach().clone() for name, tensor in like.tensors.items()} if small else {}
        self._kept[round] = self._alive[like.number] = _Stored(path, like, self._sent, copy)
        self._files.add(path)
        self._synced.discard(path)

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
                self._keep(round, found[round], Version({}))

    def keep_only(self, rounds: Collection[int]) -> None:
        self._kept = {round: version for round, version in self._kept.items() if round in rounds}
        with writing(self._folder):
            for path in self._files - {version.path for version in self._alive.values()}:
                path.unlink(missing_ok=True)
                self._files.remove(path)
        self._synced &= self._files

    def take_unsynced(self, rounds: Iterable[int]) -> list[Path]:
        """What a checkpoint that needs these versions must flush to disk."""
        paths = {self._kept[round].path for round in rounds} - self._synced
        self._synced |= paths
        return [*paths, self._folder] if paths else []

    def take_sent(self) -> int:
        """The bytes that have gone to workers since the last call."""
        return sum(self._sent.pop() for _ in range(len(self._sent)))
