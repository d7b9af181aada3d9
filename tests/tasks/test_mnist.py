import gzip
import hashlib
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from torchvision import datasets

from fedloom.datasets.partition import Partition
from fedloom.errors import InputError
from fedloom.tasks.mnist import Emnist, FashionMnist, Mnist

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 28, 28), np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 9 + 1
ONE = Partition(clients=1)


def write_idx(folder, prefix, suffix=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    for kind, array in {"images": IMAGES, "labels": LABELS}.items():
        content = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        path = folder / f"{prefix}-{kind}-idx{array.ndim}-ubyte{suffix}"
        path.write_bytes(gzip.compress(content) if suffix else content)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server in place of MNIST's. Gives its folder, and the requests it got."""
    folder, requests = tmp_path / "served", []
    for prefix in ("train", "t10k"):
        write_idx(folder, prefix)

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        sums = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in sorted(folder.iterdir())]
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(datasets.MNIST, "resources", sums)
        monkeypatch.setenv("FEDLOOM_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder, requests
        server.shutdown()


def test_many_workers_download_once(mirror, tmp_path, monkeypatch):
    Mnist().clients()
    alone = list(mirror[1])
    monkeypatch.setenv("FEDLOOM_CACHE", str(tmp_path / "another"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: len(Mnist().clients()), range(4))) == [10] * 4
    assert mirror[1] == alone * 2


def test_a_failed_download_is_named_and_leaves_nothing_in_the_way(mirror):
    last = mirror[0] / "train-labels-idx1-ubyte.gz"
    whole = last.read_bytes()
    last.write_bytes(whole[:-5])
    with pytest.raises(InputError, match=r"MNIST could not be downloaded .* Set task\.data"):
        Mnist().test_data()
    last.write_bytes(whole)
    assert len(Mnist().test_data()) == 20


def test_a_torchvision_root_and_a_plain_folder_read_as_torchvision_does(tmp_path):
    for prefix in ("train", "t10k"):
        write_idx(tmp_path / "root/FashionMNIST/raw", prefix, suffix="")
    write_idx(tmp_path / "plain", "train")
    theirs = datasets.FashionMNIST(tmp_path / "root")
    for folder in ("root", "plain"):
        x, y = FashionMnist(tmp_path / folder, ONE).clients()["0"].tensors
        assert torch.equal(x[:, 0], theirs.data / 255)
        assert torch.equal(y, theirs.targets)
    assert FashionMnist(tmp_path / "plain").test_data() is None


def test_emnist_is_turned_upright_and_its_letters_count_from_zero(tmp_path):
    write_idx(tmp_path, "emnist-letters-test")
    task = Emnist(tmp_path, "letters")
    x, y = task.test_data().tensors
    assert torch.equal(x[3, 0], torch.from_numpy(IMAGES[3].T) / 255)
    assert y[:2].tolist() == [0, 1]
    assert task.model()(x).shape == (20, 26)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-1], "cut off"),
        (lambda content: b"<html>" + content, "not an IDX file"),
        (lambda content: content[:4] + b"\xff" * 12, "at most"),
        (lambda content: content[:7] + b"\x13" + content[8:-784], r"asks for \(20, 28, 28\)"),
    ],
)
def test_bad_files(tmp_path, change, message):
    write_idx(tmp_path, "t10k", suffix="")
    path = tmp_path / "t10k-images-idx3-ubyte"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=f"t10k-images.*{message}"):
        Mnist(tmp_path).test_data()


def test_real_test_files(real_data):
    x, y = Mnist(real_data / "mnist").test_data().tensors
    assert (len(x), y[:5].tolist()) == (10_000, [7, 2, 1, 0, 4])
    with pytest.raises(InputError, match="has no train-images-idx3-ubyte"):
        Mnist(real_data / "mnist").clients()
