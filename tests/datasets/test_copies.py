import gzip
import json
import os
import shutil
import zipfile

import pytest
from PIL import Image

from fedloom.datasets.conversations import examples_in
from fedloom.datasets.copies import find_copies, find_shared
from fedloom.datasets.corpus import Corpus
from fedloom.datasets.partition import Partition
from fedloom.errors import InputError
from fedloom.tasks.image_folder import ImageFolder
from fedloom.tasks.shakespeare import Shakespeare
from fedloom.tasks.tabular import Csv

BY_PATIENT = Partition(name="column", column="mrn")
TABLE = "mrn,age,ill\n1,50,0\n2,61,1\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def pack(original, copy):
    copy.with_name(f"{copy.name}.gz").write_bytes(gzip.compress(original.read_bytes()))


@pytest.fixture(params=[os.symlink, os.link, shutil.copy, pack])
def repeat(request):
    return request.param


def table(data, **keys):
    return Csv(data, "ill", ["age"], [0, 1], **keys)


def test_a_table_that_is_named_twice_is_refused(tmp_path):
    file = write(tmp_path / "site.csv", TABLE)
    for data in ([file, file], [tmp_path, file], [tmp_path, tmp_path / ".." / tmp_path.name]):
        with pytest.raises(InputError, match="twice"):
            table(data, partition=BY_PATIENT).clients()


def test_no_task_reads_a_file_and_its_copy(tmp_path, repeat):
    leaf = {"user_data": {"Lear": {"x": ["Blow"], "y": [","]}}}
    readers = {
        "table/a.csv": (TABLE, table(tmp_path / "table", partition=BY_PATIENT).clients),
        "tests/a.csv": (TABLE, table(tmp_path / "table", test=tmp_path / "tests").test_data),
        "chats/a.jsonl": ('{"prompt": "a", "answer": "b"}', Corpus(examples_in, tmp_path / "chats").clients),
        "plays/train/a.json": (json.dumps(leaf), Shakespeare(tmp_path / "plays").clients),
    }
    for name, (text, read) in readers.items():
        file = write(tmp_path / name, text)
        repeat(file, file.with_stem("b"))
        with pytest.raises(InputError, match="would count twice"):
            read()


def test_files_that_differ_only_at_their_end_or_are_empty_are_no_copies(tmp_path):
    files = [write(tmp_path / end, "x" * 20_000 + end) for end in "ab"]
    assert find_copies([*files, write(tmp_path / "c", ""), write(tmp_path / "d", "")]) == []


def test_a_pictures_file_counts_once_in_a_class_and_an_equal_picture_is_another(tmp_path, caplog):
    for place in ("a/cat", "a/dog"):
        (tmp_path / "train" / place).mkdir(parents=True)
        Image.new("RGB", (16, 16), "red").save(first := tmp_path / "train" / place / "1.png")
    shutil.copy(first, first.with_stem("2"))
    os.symlink(first, first.with_stem("3"))
    assert ImageFolder(tmp_path, ["cat", "dog"]).clients()["a"].targets == [0, 1, 1]
    assert "3.png: not read" in caplog.text
    shutil.copytree(tmp_path / "train/a", tmp_path / "train/b", copy_function=os.link)
    with pytest.raises(InputError, match=r"b/cat/1\.png are one file"):
        ImageFolder(tmp_path, ["cat", "dog"]).clients()
    os.symlink(first.parent, first.parent / "again")
    with pytest.raises(InputError, match="a link to a folder above it"):
        ImageFolder(tmp_path, ["cat", "dog"]).clients()


def test_two_places_share_a_file_however_deep_it_lies(tmp_path, repeat):
    places = [tmp_path / "one", tmp_path / "two"]
    for place in places:
        write(place / "README.md", "the same words")
        write(place / "broken.gz", place.name).write_bytes(gzip.compress(place.name.encode())[:-5])
        with zipfile.ZipFile(place / "several.zip", "w") as archive:
            archive.writestr("a", place.name)
            archive.writestr("b", "")
    file = write(tmp_path / "one/deep/a.csv", TABLE)
    shutil.copy(file, file.with_stem("within"))
    assert find_shared(places) is None
    assert find_shared([places[0], file]) == (file, file)
    repeat(file, tmp_path / "two/b.csv")
    assert [path.parent.name for path in find_shared(places)] == ["deep", "two"]
