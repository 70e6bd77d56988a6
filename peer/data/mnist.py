"""MNIST by name (LeCun, Cortes and Burges): found on disk, or downloaded once."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from peer.data.formats.arrays import idx_files
from peer.errors import BaygoError

URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
SHA256 = {
    "train-images-idx3-ubyte.gz": (
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
    ),
    "train-labels-idx1-ubyte.gz": (
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
    ),
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}


def mnist_folder() -> Path:
    """`./mnist` or `$BAYGO_DATA_DIR/mnist` if it has the files; else a checked download."""
    data_dir = os.environ.get("BAYGO_DATA_DIR")
    shared = Path(data_dir).expanduser() / "mnist" if data_dir else None
    for folder in (Path("mnist"), shared):
        if folder and folder.is_dir() and len(idx_files(folder)) == len(SHA256):
            return folder
    return download(URL, SHA256, shared)


def download(url: str, sha256: Mapping[str, str], folder: Path | None) -> Path:
    """Fetch the files that `folder`, by default in the user's cache, does not hold intact."""
    import pooch

    folder = folder or Path(pooch.os_cache("baygo")) / "mnist"
    for name, checksum in sha256.items():
        try:
            pooch.retrieve(url + name, f"sha256:{checksum}", fname=name, path=folder)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else _first_cause(error)
            raise BaygoError(
                f"Could not download {url}{name} to {folder}: {cause}. If you have the four "
                "MNIST files, give their folder in place of 'mnist'."
            ) from None
    return folder


def _first_cause(error: BaseException) -> str:
    """`requests` wraps the system's own short reason in several long ones."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error)
