"""TensorFlow Federated's HDF5 files of FEMNIST: `examples/WRITER/pixels` and `label`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from fedloom.datasets.folders import data_files
from fedloom.datasets.users import UserData
from fedloom.errors import InputError, require


def tff_files(data: Path, only_digits: bool) -> list[Path]:
    """The HDF5 files. If both of the published editions are there, those of the one asked for."""
    files = data_files(data, [".h5", ".hdf5"])
    return [path for path in files if ("digitsonly" in path.name) == only_digits] or files


def read_tff(files: Iterable[Path]) -> Iterator[UserData]:
    h5py = require("h5py", "hdf5")
    for path in files:
        try:
            with h5py.File(path, "r") as file:
                for writer, group in file["examples"].items():
                    yield UserData(writer, group["pixels"][:], group["label"][:], str(path))
        except OSError as error:
            raise InputError(f"{path} is cut off, or is not HDF5: {error}") from None
        except (KeyError, AttributeError, TypeError, ValueError):
            raise InputError(f"{path} is not FEMNIST: it needs examples/WRITER/pixels and label.") from None
