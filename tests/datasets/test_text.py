import bz2
import gzip
import io
import logging
import lzma
import re
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
from pydantic import TypeAdapter
from xopen import xopen

from fedloom.datasets import reporting, text
from fedloom.errors import InputError


def read(path, encoding=None, **options):
    return "".join(text.read_blocks(path, encoding, **options))


def zipped(content, names=("folder/", "folder/rows", "__MACOSX/folder/._rows", ".DS_Store")):
    with ZipFile(file := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return file.getvalue()


def zstd(content):
    with xopen(file := io.BytesIO(), "wb", threads=0, format="zst") as packed:
        packed.write(content)
    return file.getvalue()


PACKS = [gzip.compress, bz2.compress, lzma.compress, zstd, zipped]


@pytest.mark.parametrize("pack", [bytes, *PACKS])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_any_packing_encoding_and_line_ending_reads_alike(tmp_path, pack, encoding):
    path = tmp_path / "file.gz"  # A browser may unpack a file and keep its name.
    path.write_bytes(pack("Zürich\r\n🙂\u2028b\rc\n".encode(encoding)))
    assert list(text.read_lines(path)) == [(1, "Zürich\n"), (2, "🙂\u2028b\n"), (3, "c\n")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *((pack(b"a line\n" * 99)[:-12], "cut off") for pack in PACKS),
        ("ab".encode("utf-16")[:-1], "cut off"),
        (b"one\nZ\xfcrich\n", "line 2: this is not UTF-8 text.*task.encoding"),
        (b"one\ntwo\n\0\0\0", "line 3: this is no text.*such as tar"),
        (zipped(b"", ["a.csv", "b.csv"]), "holds 2 files.*Unpack it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_content_is_named(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "file")


def test_missing_file_folder_and_limits(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="absent does not exist"):
        read(tmp_path / "absent")
    with pytest.raises(InputError, match=r"site:heart does not exist\. Only a federation"):
        read(tmp_path / "site:heart")
    with pytest.raises(InputError, match="cannot be read"):
        read(tmp_path)
    monkeypatch.setattr(text, "BLOCK", 1)
    monkeypatch.setattr(text, "MAX_LINE", 10)
    (tmp_path / "long").write_text("x" * 11)
    with pytest.raises(InputError, match="10 characters"):
        list(text.read_lines(tmp_path / "long"))


@pytest.mark.parametrize("block", [1, 5, text.BLOCK])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("has_mark", [True, False])
def test_a_mark_or_the_job_names_the_encoding(tmp_path, monkeypatch, block, encoding, has_mark):
    monkeypatch.setattr(text, "BLOCK", block)
    content = "\r\n上🙂\r\nZürich\r"
    (tmp_path / "file").write_bytes((f"\ufeff{content}" if has_mark else content).encode(encoding))
    assert read(tmp_path / "file", None if has_mark else encoding, table=True) == "\n上🙂\nZürich\n"


def test_utf16_with_no_mark_is_not_guessed(tmp_path):
    (tmp_path / "file").write_bytes("a,b\n".encode("utf-16-le"))
    with pytest.raises(InputError, match=r"line 1: .* set task\.encoding to utf-16-le"):
        read(tmp_path / "file", table=True)


@pytest.mark.parametrize("block", [4, text.BLOCK])
def test_a_table_may_show_late_that_it_is_windows_1252(tmp_path, monkeypatch, caplog, block):
    monkeypatch.setattr(text, "BLOCK", block)
    (tmp_path / "file").write_bytes("plain\r\nlines\r\n„Fuß“ €\r\n".encode("cp1252"))
    with caplog.at_level(logging.INFO, "fedloom"):
        assert read(tmp_path / "file", table=True) == "plain\nlines\n„Fuß“ €\n"
    [record] = caplog.records
    assert record.levelno == logging.INFO and "line 3: read as Windows-1252" in record.message


@pytest.mark.parametrize("block", [1, 9, text.BLOCK])
@pytest.mark.parametrize("word", ["Zürich", "Łódź", "🙂"])
def test_utf8_after_windows_1252_is_refused(tmp_path, monkeypatch, block, word):
    monkeypatch.setattr(text, "BLOCK", block)
    (tmp_path / "file").write_bytes("Köln\r\n„Fuß“\r\n".encode("cp1252") + f"{word}\r\n".encode())
    with pytest.raises(InputError, match="line 3: this line is UTF-8, and others are not"):
        read(tmp_path / "file", table=True)


@pytest.mark.parametrize(
    "content",
    ["plain\nŁódź\n".encode() + "„Fuß“ €\n".encode("cp1252"), "a\nb\n年齢、性別\n".encode("shift-jis")],
    ids=["mixed", "neither"],
)
def test_a_table_that_fits_no_encoding_is_refused_and_no_detector_is_asked(tmp_path, monkeypatch, content):
    monkeypatch.delattr("bs4.dammit._chardet_dammit")
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=r"line 3: this is not UTF-8 text.*task\.encoding"):
        read(tmp_path / "file", table=True)


@pytest.mark.parametrize(("encoding", "words"), [("cp1250", "Łódź"), ("gbk", "年龄"), ("shift-jis", "年齢")])
def test_a_named_encoding_holds_unless_the_file_has_a_mark(tmp_path, caplog, encoding, words):
    for own in (encoding, "utf-8-sig", "utf-16"):
        (tmp_path / "file").write_bytes(words.encode(own))
        assert read(tmp_path / "file", encoding) == words
    assert not caplog.messages


def test_a_named_encoding_that_is_wrong(tmp_path, caplog):
    (tmp_path / "file").write_bytes("Zürich".encode())
    read(tmp_path / "file", "cp1250")
    assert "looks like UTF-8" in caplog.text
    with pytest.raises(InputError, match="line 1: this is not ascii text"):
        read(tmp_path / "file", "ascii")
    for name in ("ansi-ish", "zlib"):
        with pytest.raises(ValueError, match="is not an encoding"):
            TypeAdapter(text.Encoding).validate_python(name)


def test_a_long_read_shows_a_bar(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reporting, "PROGRESS_SECONDS", 0)
    for name in "ab":
        (tmp_path / name).write_text("some text")
    with caplog.at_level(logging.INFO, "fedloom"), reporting.reporting([tmp_path / "a", tmp_path / "b"]):
        read(tmp_path / "a")
    assert re.fullmatch(r"reading 2 files \[#{10} {10}\] 50%, \d+ s left", caplog.messages[0])
