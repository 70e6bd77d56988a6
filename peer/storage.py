"""Files that are whole or absent after a power cut, and parcels as safetensors files."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote
from zlib import crc32

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.errors import BaygoError

FORMAT = 2
_MOST_NAME_BYTES = 255
_DRAFT = ".{}.part"


class NewerFormat(InvalidParcel):
    pass


def file_name(agent: str, pattern: str = "{}") -> str:
    """An id as one harmless component of a path: a folder's name, or a file's by `pattern`.

    An id that is too long once percent-encoded keeps its beginning, and gains a hash after a `+`,
    which no other name holds.
    """
    encoded = quote(agent, safe=" ").replace(".", "%2E")
    room = _MOST_NAME_BYTES - len(_DRAFT.format("")) * (pattern != "{}")
    if len(pattern.format(encoded)) > room:
        encoded = f"{encoded[:96]}+{sha256(agent.encode()).hexdigest()[:32]}"
    return pattern.format(encoded)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into a message for the user."""
    try:
        yield
    except OSError as error:
        raise BaygoError(f"cannot write {path}: {error.strerror}") from None


def write_atomically(path: Path, content: bytes, mode: int = 0o600, durable: bool = True) -> None:
    """Without `durable` it does not wait for the disk, and a power cut may damage the file."""
    draft = path.with_name(_DRAFT.format(path.name))
    try:
        draft.unlink(missing_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_parcel(path: Path, parcel: Parcel, durable: bool = True) -> None:
    """Raises OSError."""
    write_atomically(path, parcel_bytes(parcel, str(path)), durable=durable)


def parcel_bytes(parcel: Parcel, name: str = "") -> bytes:
    """The content of its file, with the facts as JSON in the metadata. Raises OSError."""
    from safetensors import SafetensorError
    from safetensors.numpy import save

    facts = json.dumps(parcel.facts)
    arrays = {name: np.asarray(array, order="C") for name, array in parcel.arrays.items()}
    metadata = {"format": str(FORMAT), "facts": facts}
    metadata["crc32"] = _checksum(metadata, arrays)
    try:
        return save(arrays, metadata)
    except SafetensorError as error:  # such as for a header of over 100 MB
        raise OSError(errno.EFBIG, f"safetensors cannot hold it ({error})", name) from None


def read_parcel(path: Path) -> Parcel:
    """Raises OSError or InvalidParcel."""
    return read_versioned(path)[1]


def read_versioned(path: Path) -> tuple[int, Parcel]:
    """The format that the file was written in, and its contents as they were written."""
    from safetensors import SafetensorError, safe_open

    try:
        # Python opens it first, since safetensors calls every failure to open FileNotFoundError.
        with path.open("rb"), safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError, AttributeError, ValueError) as error:
        raise InvalidParcel(f"it is damaged ({error})") from None
    if metadata.pop("crc32", None) != _checksum(metadata, arrays):
        raise InvalidParcel("it is damaged, or was not written by BayGO")
    if (found := metadata.get("format")) not in [str(n + 1) for n in range(FORMAT)]:
        raise NewerFormat(f"it has format {found}, and this release reads 1 to {FORMAT}")
    return int(metadata["format"]), Parcel(json.loads(metadata["facts"]), arrays)


def stored_checksum(path: Path) -> str | None:
    """Equal for files of the same contents, whose bytes may differ. It reads the header alone."""
    from safetensors import SafetensorError, safe_open

    with suppress(SafetensorError, OSError), safe_open(path, framework="numpy") as file:
        return str((file.metadata() or {}).get("crc32"))
    return None


def _checksum(metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> str:
    """The same for every format, so that a damaged file is never taken for a newer one."""
    layout = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    checksum = crc32(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        checksum = crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
    return str(checksum)
