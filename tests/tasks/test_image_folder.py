import struct
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageOps

from fedloom.datasets.partition import Partition
from fedloom.datasets.pictures import read_picture
from fedloom.errors import InputError
from fedloom.tasks.image_folder import ImageFolder


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    width = 40 + ord(path.name[0]) % 8  # or two of them would be copies
    (image or Image.new("RGB", (width, 24), "red")).save(path, **options)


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


def seen(tmp_path, name, image, **options):
    """The grey levels that the model gets, in the picture's left and right half."""
    save(tmp_path / "test/a" / name, image, **options)
    x, _ = ImageFolder(tmp_path, ["a", "b"], size=16).test_data()[0]
    return [round((float(x[0, 0, column]) + 2) * 255 / 4) for column in (0, 15)]


def halves(left, right, dtype=np.uint8):
    return Image.fromarray(np.array([[left] * 8 + [right] * 8] * 16, dtype))


@pytest.mark.parametrize(
    ("name", "image", "options", "levels"),
    [
        ("ink.png", halves((0, 0, 0, 0), (0, 0, 0, 255)), {}, [255, 0]),
        ("faint.webp", halves((0, 0, 0, 51), (9, 9, 9, 255)), {"lossless": True}, [204, 9]),
        ("chalk.png", halves((255, 0), (255, 255)), {}, [0, 255]),
        ("keyed.gif", halves(0, 90), {"transparency": 0}, [255, 90]),
        ("12-bit.tif", halves(819, 4095, np.uint16), {}, [51, 255]),
        ("12-bit.png", halves(0, 819, np.uint16), {}, [0, 51]),
        ("16-bit.tif", halves(257, 65535, ">u2"), {}, [1, 255]),
        ("13-bit.tif", halves(1000, 5000, np.uint16), {}, [0, 255]),
        ("inverted.tif", halves(819, 4095, np.uint16), {"tiffinfo": {262: 0}}, [204, 0]),
        ("hounsfield.tif", halves(-1000, 400, np.int32), {}, [0, 255]),
        ("unit.tif", halves(0.2, 1, np.float32), {}, [51, 255]),
        ("bytes.tif", halves(20, 200, np.float32), {}, [20, 200]),
        ("tiny.tif", halves(1e-6, 2e-6, np.float32), {}, [0, 255]),
        ("holes.tif", halves(np.nan, 0.2, np.float32), {}, [0, 51]),
        ("a.jfif", halves(0, 255), {}, [0, 255]),
        ("a.tga", halves(5, 250), {}, [5, 250]),
        ("a.pcx", halves(5, 250), {}, [5, 250]),
        ("IM0001", halves(5, 250), {"format": "PNG"}, [5, 250]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_picture_looks_as_in_a_viewer(tmp_path, caplog, name, image, options, levels):
    assert (seen(tmp_path, name, image, **options), caplog.messages) == (levels, [])


def test_further_frames_and_files_that_are_not_read_are_reported_once(tmp_path, caplog):
    for name in ("train/a/cat/1.png", "train/a/cat/2.png", "val/cat/1.png"):
        save(tmp_path / name)
    save(tmp_path / "train/a/cat/stack.tif", save_all=True, append_images=[halves(0, 9)])
    (tmp_path / "train/a/cat/scan.dcm").write_bytes(bytes(128) + b"DICM")
    (tmp_path / "train/a/cat/figure.eps").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    task = ImageFolder(tmp_path, ["cat", "dog"], size=16, validation=0.3)
    for _ in range(2):
        assert len([*task.clients()["a"], *task.validation_data("a")]) == 3
    unread, frames = caplog.messages
    assert unread.startswith(f"{tmp_path / 'val'} and 2 more: not read.") and "stack.tif has several frames" in frames


def test_folder_names_compare_in_one_unicode_form(tmp_path):
    save(tmp_path / unicodedata.normalize("NFD", "train/Zürich/Käfer/1.png"))
    clients = ImageFolder(tmp_path, ["Biene", "käfer"]).clients()
    assert {name: data.targets for name, data in clients.items()} == {"Zürich": [1]}
    save(tmp_path / "train/Zürich/Käfer/1.png")
    with pytest.raises(InputError, match="two Unicode forms"):
        ImageFolder(tmp_path, ["Biene", "käfer"]).clients()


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


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_a_photograph_is_turned_whatever_its_other_tags(tmp_path, orientation, suffix):
    image = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16))
    plain = Image.Exif()
    plain[0x0112] = orientation
    save(tmp_path / f"plain.{suffix}", image, exif=plain)
    # Its resolution is text, where a fraction belongs.
    tags = struct.pack("<H HHIHH HHI4s I", 2, 0x0112, 3, 1, orientation, 0, 0x011A, 2, 4, b"n/a", 0)
    save(tmp_path / f"odd.{suffix}", image, exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    with Image.open(tmp_path / f"plain.{suffix}") as file:
        expected = ImageOps.exif_transpose(file).convert("RGB")
    assert read_picture(str(tmp_path / f"odd.{suffix}"), 16).tobytes() == expected.tobytes()


def test_a_tiff_is_turned_once_and_unreadable_tags_turn_nothing(tmp_path):
    assert seen(tmp_path / "1", "a.tif", halves(5, 250), tiffinfo={0x0112: 3}) == [250, 5]
    assert seen(tmp_path / "2", "a.png", halves(5, 250), exif=b"Exif\0\0no tags at all") == [5, 250]
