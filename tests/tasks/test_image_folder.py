import numpy as np
import pytest
from PIL import Image

from fedloom.datasets.partition import Partition
from fedloom.errors import InputError
from fedloom.tasks.image_folder import ImageFolder


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (40, 24), "red")).save(path, **options)


def test_labels_come_from_the_job_and_not_from_what_a_site_has(tmp_path):
    for name in ("train/a/Dog/1.JPG", "train/b/cat/more/1.png", "train/b/dog/1.png", "test/dog/1.png"):
        save(tmp_path / name)
    (tmp_path / "train/a/Dog/._1.JPG").write_bytes(b"\0")
    (tmp_path / "train/a/Dog/Thumbs.db").write_bytes(b"\0")
    task = ImageFolder(tmp_path, ["cat", "dog"], size=16)
    assert {name: [y for _, y in data] for name, data in task.clients().items()} == {"a": [1], "b": [0, 1]}
    x, y = task.test_data()[0]
    assert (x.shape, x[:, 0, 0].tolist(), y) == ((3, 16, 16), [2, -2, -2], 1)


def test_class_folders_are_partitioned(tmp_path):
    for name in ("train/00/1.png", "train/00/2.png", "train/01/1.png"):
        save(tmp_path / name)
    clients = ImageFolder(tmp_path, [0, 1], partition=Partition(name="column")).clients()
    assert {name: len(data) for name, data in clients.items()} == {"0": 2, "1": 1}
    with pytest.raises(InputError, match=r"set task\.partition"):
        ImageFolder(tmp_path, [0, 1]).clients()


def test_sixteen_bit_and_rotated_pictures(tmp_path):
    save(tmp_path / "test/a/1.png", Image.fromarray(np.full((16, 16), 51 * 257, np.uint16)))
    upside_down = Image.Exif()
    upside_down[0x0112] = 3
    save(tmp_path / "test/a/2.png", Image.fromarray(np.tri(16, dtype=np.uint8) * 255), exif=upside_down)
    data = ImageFolder(tmp_path, ["a", "b"], size=16).test_data()
    assert data[0][0].unique().tolist() == pytest.approx([-1.2])
    assert data[1][0][0, 0, 15] == 2


def test_bad_folders_and_pictures(tmp_path):
    task = ImageFolder(tmp_path, ["cat", "dog"])
    with pytest.raises(InputError, match="no train/ folder"):
        task.clients()
    save(tmp_path / "train/a/dogs/1.png")
    with pytest.raises(InputError, match=r"dogs is not in task\.classes\. Did you mean 'dog'"):
        task.clients()
    save(path := tmp_path / "test/cat/1.jpg")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"1\.jpg cannot be read as a picture"):
        task.test_data()[0]
