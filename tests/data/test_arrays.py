"""Archives of arrays, idx folders and MNIST by name."""

import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from peer.data import mnist
from peer.data.columns import Columns
from peer.data.sources import load, read_rows
from peer.errors import BaygoError

IMAGES = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
LABELS = np.array([7, 2, 7, 10], dtype=np.uint8)


def idx(array):
    return struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "digits"
    folder.mkdir()
    for name, array in zip(mnist.SHA256, (IMAGES, LABELS, IMAGES[:1], LABELS[:1]), strict=True):
        (folder / name).write_bytes(gzip.compress(idx(array)))
    return folder


def check(dataset, plain):
    rows = dataset.sites[0].rows
    assert rows.features["image"].dtype == np.uint8
    assert plain(rows) == {"image": IMAGES.tolist(), "target": ["7", "2", "7", "10"]}


def test_an_idx_folder_brings_its_test_set(folder, plain):
    (folder / "train-labels-idx1-ubyte").write_bytes(idx(LABELS))
    dataset = load([folder], Columns())
    check(dataset, plain)
    expected = {"image": IMAGES[:1].tolist(), "target": ["7"]}
    assert plain(dataset.test) == plain(read_rows(folder, dataset.columns)[0]) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (idx(LABELS)[:-1], "cut short"),
        (idx(LABELS[:3]), "different lengths"),
        (b"label\n1\n", "not an idx file"),
        (struct.pack(">2xBB2I", 8, 2, 1 << 30, 1 << 30), "limit"),
    ],
)
def test_a_damaged_idx_file(content, cause, folder):
    (folder / "train-labels-idx1-ubyte.gz").write_bytes(content)
    with pytest.raises(BaygoError, match=cause):
        load([folder], Columns())


@pytest.mark.parametrize("names", [("x", "y"), ("images", "labels"), ("X_train", "y_train")])
def test_an_npz_with_the_usual_names(names, tmp_path, plain):
    np.savez(tmp_path / "a.npz", **dict(zip(names, (IMAGES, LABELS), strict=True)), about="text")
    dataset = load([tmp_path / "a.npz"], Columns())
    check(dataset, plain)
    check(load([tmp_path / "a.npz"], Columns(names[1], names[:1])), plain)
    np.savez(tmp_path / "b.npz", x_test=IMAGES, y_test=LABELS[:, None])
    assert plain(read_rows(tmp_path / "b.npz", dataset.columns)[0]) == plain(dataset.sites[0].rows)


def test_an_npz_with_names_of_its_own(tmp_path, plain):
    np.savez(tmp_path / "a.npz", images=IMAGES, size=LABELS / 2, drawer=[1, 1, 2, 2], names=["a"])
    dataset = load([tmp_path / "a.npz"], Columns("size", site="drawer"))
    assert plain(dataset.sites[1].rows) == {"image": IMAGES[2:].tolist(), "target": [3.5, 5]}


def test_an_npz_of_objects_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}], dtype=object), y=[1])
    with pytest.raises(BaygoError, match="plain arrays"):
        load([tmp_path / "a.npz"], Columns())


@pytest.fixture
def mirror(folder, tmp_path, monkeypatch):
    """Serves `folder` on the loopback interface in MNIST's place, and lists the requests."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        sums = {n: hashlib.sha256((folder / n).read_bytes()).hexdigest() for n in mnist.SHA256}
        monkeypatch.setattr(mnist, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(mnist, "SHA256", sums)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("BAYGO_DATA_DIR", str(tmp_path / "data"))
        monkeypatch.chdir(tmp_path)
        yield requests
        server.shutdown()


def test_mnist_is_downloaded_once(mirror, plain):
    check(load(["mnist"], Columns()), plain)
    check(load(["mnist"], Columns()), plain)
    assert len(mirror) == 4


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror, folder, tmp_path):
    (folder / "train-images-idx3-ubyte.gz").write_bytes(b"something else")
    with pytest.raises(BaygoError, match="checksum is wrong"):
        load(["mnist"], Columns())
    assert not list((tmp_path / "data" / "mnist").iterdir())
