"""Find the data files in a folder."""

from collections.abc import Sequence
from pathlib import Path

from fedloom.errors import InputError


def visible_entries(folder: Path) -> list[Path]:
    """What the folder holds, sorted, without the files that macOS, Excel and editors leave in it."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__MACOSX")))
    except FileNotFoundError:
        raise InputError(f"{folder} does not exist. Check the paths under 'task'.") from None
    except NotADirectoryError:
        raise InputError(f"{folder} is a file, and this task needs a folder.") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None


def subfolder(folder: Path, name: str) -> Path | None:
    """The folder of that name, in any letter case."""
    return next((path for path in visible_entries(folder) if path.name.lower() == name and path.is_dir()), None)


def data_files(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """The files with one of these suffixes, plain or gzipped."""
    found: dict[str, Path] = {}
    for path in visible_entries(folder):
        name = unpacked_name(path)
        if name.lower().endswith(tuple(suffixes)) and not path.is_dir():
            if name in found:
                raise InputError(f"{found[name]} is also there as {path.name}. Remove one, or it counts twice.")
            found[name] = path
    return [found[name] for name in sorted(found)]


def unpacked_name(path: Path) -> str:
    return path.stem if path.suffix.lower() == ".gz" else path.name
