import gzip

import pytest

from fedloom.datasets import text
from fedloom.errors import InputError

READERS = [text.read_text, lambda path: "".join(line for _, line in text.read_lines(path))]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_encoding_and_line_ending_reads_alike(tmp_path, read, pack, encoding):
    path = tmp_path / "file"
    path.write_bytes(pack("Zürich\r\n🙂\u2028b\rc\n".encode(encoding)))
    assert read(path) == "Zürich\n🙂\u2028b\nc\n"


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(b"a line\n" * 99)[:-12], "cut off"),
        ("ab".encode("utf-16")[:-1], "cut off"),
        (b"one\nZ\xfcrich\n", "line 2: this is not UTF-8"),
        (b"one\ntwo\n\0\0\0", "line 3: this is not UTF-8"),
        (b"PK\x03\x04....", "zip or Excel"),
    ],
)
def test_bad_content_is_named(tmp_path, read, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "file")


@pytest.mark.parametrize("read", READERS)
def test_missing_file_folder_and_limits(tmp_path, read, monkeypatch):
    with pytest.raises(InputError, match="absent does not exist"):
        read(tmp_path / "absent")
    with pytest.raises(InputError, match=r"site:heart does not exist\. Only a federation"):
        read(tmp_path / "site:heart")
    with pytest.raises(InputError, match="cannot be read"):
        read(tmp_path)
    monkeypatch.setattr(text, "MAX_LINE", 10)
    monkeypatch.setattr(text, "MAX_TEXT", 10)
    (tmp_path / "long").write_text("x" * 11)
    with pytest.raises(InputError, match="10 characters"):
        read(tmp_path / "long")


def test_windows_code_page_on_request(tmp_path):
    (tmp_path / "file").write_bytes("Zürich €\n".encode("cp1252"))
    assert list(text.read_lines(tmp_path / "file", windows_1252=True)) == [(1, "Zürich €\n")]
