"""A data set's folder, and which of its files are read."""

import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from fedloom.datasets.text import members
from fedloom.errors import InputError, not_found

_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_NO_DATA = ("readme", "license", "licence", "citation", "thumbs", "desktop")
#: What Hugging Face's `save_to_disk` writes beside the data, along with a state.json.
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}

log = logging.getLogger(__name__)


def visible_entries(folder: Path) -> list[Path]:
    """What the folder holds, sorted, without the files that macOS, Excel, editors and `save_to_disk` leave in it."""
    try:
        found = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__MACOSX")))
        is_saved = any(path.name in _METADATA for path in found)
        return [path for path in found if not (is_saved and path.name in (*_METADATA, "state.json"))]
    except FileNotFoundError:
        raise InputError(not_found(folder)) from None
    except NotADirectoryError:
        raise InputError(f"{folder} is a file, and this task needs a folder.") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None


def files_under(place: Path) -> list[Path]:
    """The file itself, or those in the folder at any depth, through links, without READMEs and hidden files."""
    if not place.is_dir():
        return [place]
    files = []
    folders = [place]
    seen = {place.resolve()}  # A link may lead back.
    while folders:
        for path in visible_entries(folders.pop()):
            if not path.is_dir():
                if not (is_about_data(path) and path.suffix.lower() in ("", ".md", ".txt")):
                    files.append(path)
            elif path.resolve() not in seen:
                seen.add(path.resolve())
                folders.append(path)
    return files


def refuse_loop(folder: Path) -> None:
    """Refuses a link to a folder above it, whose files would be read again and again."""
    if folder.is_symlink() and any(folder.samefile(above) for above in folder.absolute().parents):
        raise InputError(f"{folder} is a link to a folder above it. Remove the link.")


def subfolder(folder: Path, name: str) -> Path | None:
    """The folder of that name, in any letter case."""
    return next((path for path in visible_entries(folder) if path.name.lower() == name and path.is_dir()), None)


def data_files(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """The files with one of these suffixes, plain or packed. An archive beside what it holds is left out."""
    found: dict[str, Path] = {}
    for path in sorted(visible_entries(folder), key=_is_archive):
        name = unpacked_name(path)
        if not name.lower().endswith(tuple(suffixes)) or path.is_dir():
            continue
        if name not in found:
            found[name] = path
        elif not _is_archive(path):
            raise InputError(f"{found[name]} is also there as {path.name}. Remove one, or it counts twice.")
    return [found[name] for name in sorted(found)]


def _is_archive(path: Path) -> bool:
    """Whether the file is packed in a way that often stays beside what was unpacked. gunzip removes its .gz."""
    return is_packed(path) and path.suffix.lower() != ".gz"


def tables_in(
    folder: Path, usual: Sequence[str], others: Sequence[str], known: Collection[Path], fits: Callable[[Path], bool]
) -> list[Path]:
    """The folder's files of data, without those that are `known` to be something else. It reports the rest.

    Beside files with a `usual` suffix, one of the `others` may be a copy or a code book. It is read if its name is
    new, and it `fits` the task.
    """
    apart = {path.resolve() for path in known}
    files = data_files(folder, usual)
    has_usual_files = bool(files)
    stems = {stem_of(file, usual) for file in files}
    for file in data_files(folder, others):
        stem = stem_of(file, others)
        if stem in stems or file.resolve() in apart:
            continue
        if not has_usual_files or _opens_and_fits(file, fits):
            files.append(file)
            stems.add(stem)
    read = set(files)
    warn_of_unread(
        [path for path in visible_entries(folder) if path not in read and path.resolve() not in apart],
        f"A file is read if it ends in {', '.join([*usual, *others])}, is no copy of another, and fits the task.",
    )
    return sorted((file for file in files if file.resolve() not in apart), key=unpacked_name)


def _opens_and_fits(file: Path, fits: Callable[[Path], bool]) -> bool:
    """An error is only a warning here, since the file may be no data at all."""
    try:
        return fits(file)
    except InputError as error:
        log.warning("%s is passed over: %s", file.name, error)
        return False


def is_about_data(path: Path) -> bool:
    """Whether the file is a README, a licence or the like."""
    return path.name.lower().partition(".")[0] in _NO_DATA


def warn_of_unread(paths: Sequence[Path], rule: str) -> None:
    if unread := [path for path in paths if not is_about_data(path)]:
        more = f" and {len(unread) - 1:,} more" if len(unread) > 1 else ""
        log.warning("%s%s: not read. %s", unread[0], more, rule)


def is_packed(path: Path) -> bool:
    return path.suffix.lower() in _PACKED


def unpacked_name(path: Path) -> str:
    """The file's name without .gz or the like. A zip file takes the suffix of the one file inside it."""
    name = path.stem if is_packed(path) else path.name
    if path.suffix.lower() == ".zip":
        with contextlib.suppress(OSError, BadZipFile, ValueError), ZipFile(path) as archive:
            (inner,) = members(archive)
            return name.removesuffix(Path(inner).suffix) + Path(inner).suffix
    return name


def stem_of(path: Path, suffixes: Sequence[str]) -> str:
    name = Path(unpacked_name(path))
    return name.stem if name.suffix.lower() in suffixes else path.name
