"""Files of arrays: .npz archives, and folders of MNIST-style idx files."""

from __future__ import annotations

import math
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from peer.data.formats.cells import check_size
from peer.data.formats.files import opener_of, reading
from peer.data.formats.frames import MemoryTable
from peer.data.values import key
from peer.errors import BaygoError

_INPUTS = ("image", "images", "x")
_LABELS = ("label", "labels", "y")
_PART = re.compile(r"^(train|test)_|_(train|test)$")
_IDX_NAME = re.compile(r"(images|labels)[-.]idx\d-\w+(\.gz)?$", re.IGNORECASE)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


@dataclass(kw_only=True)
class ArrayTable(MemoryTable):
    def is_categorical_target(self, name: str) -> bool:
        return self.array(self.position(name)).dtype.kind in "iu"


def open_npz(path: Path, name: str) -> ArrayTable:
    try:
        with reading(name), np.load(path, allow_pickle=False) as archive:
            check_size(sum(member.file_size for member in archive.zip.infolist()) // 8, name)
            arrays = {array: archive[array] for array in archive.files}
    except (ValueError, zipfile.BadZipFile, MemoryError) as error:
        raise BaygoError(
            f"{name} must hold plain arrays of numbers or strings, as numpy.savez writes: {error}"
        ) from None
    parts: dict[bool, dict[str, np.ndarray]] = {False: {}, True: {}}
    for array, values in arrays.items():
        part = _PART.search(key(array))
        parts[part is not None and "test" in part[0]][array] = values
    return _with_test(parts[False], parts[True], name)


def open_idx(folder: Path, name: str) -> ArrayTable:
    parts: dict[bool, dict[str, np.ndarray]] = {False: {}, True: {}}
    for (test, kind), path in idx_files(folder).items():
        parts[test][kind] = _read_idx(path)
    if not any(parts.values()):
        raise BaygoError(
            f"{name} is a folder with no idx files, such as train-images-idx3-ubyte.gz. "
            "To read the tables in a folder, name the files themselves."
        )
    return _with_test(parts[False], parts[True], name)


def idx_files(folder: Path) -> dict[tuple[bool, str], Path]:
    """The folder's idx files, by whether they are for testing and whether images or labels."""
    found: dict[tuple[bool, str], Path] = {}
    with reading(str(folder)):
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    for path in paths:
        if (match := _IDX_NAME.search(path.name)) and path.is_file():
            role = (re.search("t10k|test", path.name.lower()) is not None, match[1].lower())
            if found.setdefault(role, path).name not in (path.name, path.name.removesuffix(".gz")):
                raise BaygoError(
                    f"{folder} holds two sets of idx files: {found[role].name} and {path.name}."
                )
    return found


def _read_idx(path: Path) -> np.ndarray:
    with reading(str(path)), opener_of(path, str(path))() as file:
        magic = file.read(4)
        if len(magic) < 4 or any(magic[:2]) or magic[2] not in _IDX_TYPES or not 0 < magic[3] < 9:
            raise BaygoError(f"{path} is not an idx file.")
        dtype = np.dtype(_IDX_TYPES[magic[2]])
        shape = [int.from_bytes(file.read(4)) for _ in range(magic[3])]
        check_size(math.prod(shape), str(path))
        data = file.read(math.prod(shape) * dtype.itemsize + 1)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise BaygoError(f"{path} is damaged or cut short: it does not hold {shape} values.")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="))


def _with_test(
    train: Mapping[str, np.ndarray], test: Mapping[str, np.ndarray], name: str
) -> ArrayTable:
    if not train or not test:
        return _table(train or test, name)
    table = _table(train, name)
    table.test = _table(test, f"the test set of {name}")
    return table


def _table(arrays: Mapping[str, np.ndarray], name: str) -> ArrayTable:
    """The usual names of inputs and labels all lead to the same two columns."""
    arrays = {array: values for array, values in arrays.items() if np.ndim(values)}
    stems = {array: _PART.sub("", key(array)) for array in arrays}
    spelt = {array: stems[array] if stems[array] != key(array) else array for array in arrays}
    inputs = next((array for array in arrays if stems[array] in _INPUTS), None)
    labels = next((array for array in arrays if stems[array] in _LABELS), None)
    aliases: dict[str, str] = {}
    if inputs and (arrays[inputs].ndim > 2 or arrays[inputs][:0].dtype == np.uint8):
        spelt[inputs] = "image"
    for array, usual in ((inputs, _INPUTS), (labels, _LABELS)):
        if array:
            aliases |= {other: spelt[array] for other in usual if other not in stems.values()}
    for array in arrays:
        aliases |= dict.fromkeys((key(array), stems[array], stems[array] + "_train"), spelt[array])
    return ArrayTable(
        name=name,
        header=tuple(spelt.values()),
        columns=list(arrays.values()),
        aliases=aliases,
        usual_target=spelt[labels] if labels else None,
        usual_features=(spelt[inputs],) if inputs and arrays[inputs].ndim > 1 else None,
    )
