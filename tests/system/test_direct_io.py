"""Files that are written past the page cache."""

import errno
import os
import zlib

import pytest

from fedloom.system.files import write_file

WRITE = os.write


def refuse(descriptor, data):
    raise OSError(errno.EINVAL, "this file system has no direct writes")


def write_a_part(descriptor, data):
    return WRITE(descriptor, data[:8192])


@pytest.mark.parametrize("write", [WRITE, refuse, write_a_part])
@pytest.mark.parametrize("sizes", [[], [5], [1 << 20], [101, 0, 3 << 20, 3]])
def test_the_file_has_all_pieces_whatever_the_file_system_takes(tmp_path, monkeypatch, write, sizes):
    pieces = [os.urandom(size) for size in sizes]
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write)
        crc = write_file(tmp_path / "file", pieces, direct=True)
    assert (tmp_path / "file").read_bytes() == b"".join(pieces)
    assert crc == zlib.crc32(b"".join(pieces))
