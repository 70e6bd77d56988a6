"""A folder of images with a sub-folder for each class, read one image at a time."""

from __future__ import annotations

import os
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from peer.data.formats.arrays import idx_files
from peer.data.formats.opening import Source, is_path
from peer.data.rows import Labels, merge_levels
from peer.data.values import tidy
from peer.errors import BaygoError

if TYPE_CHECKING:
    from PIL.Image import Image

# For images that differ in size or are large, unless the user names a shape.
USUAL_SHAPE = (3, 64, 64)
_LARGEST_KEPT = 224
DAMAGED, NO_CLASS = "damaged images", "images in no class's folder"
# Pillow goes by a file's content, and for some other formats it would start a program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_SUFFIX = re.compile(r"\.(png|jpe?g|jpe|jfif|bmp|gif|p[bgp]m|tiff?|webp|avif)\Z", re.IGNORECASE)
# What file managers, archivers and file servers leave behind, beside names with a leading dot.
_HIDDEN = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin"}
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_MOST_NAMED = 10


class LostImage(BaygoError):
    """An image that was sound when its folder was opened, and is now damaged or gone."""


def notes_on_lost(reasons: Sequence[str]) -> list[str]:
    skipped = _Skipped()
    for reason in reasons:
        skipped.add(DAMAGED, reason)
    return [note.removesuffix(".") for note in skipped.notes()]


def is_image_folder(source: Source) -> bool:
    is_folder = is_path(source) and source not in ("mnist", "demo")
    return is_folder and os.path.isdir(path := Path(source).expanduser()) and not idx_files(path)


class ImageFolder:
    """A map-style data set of (image, name of its class). Damaged images are left out.

    `transform` gets an upright Pillow image, RGB unless `shape` has one channel. If it gives one
    back, or there is none, that is resized to `shape` = (channels, height, width) and becomes
    float32 values from 0 to 1. Without a `shape`, small images that are all of one size keep it.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        transform: Callable[[Image], Any] | None = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        if shape is not None and not (len(shape) == 3 and shape[0] in (1, 3) and min(shape) > 0):
            raise BaygoError(f"an image's shape is 1 or 3 channels, height and width, not {shape}")
        self._root, self._transform = os.path.abspath(os.path.expanduser(folder)), transform
        self._listing = listing = _listing(self._root, _stamp(self._root))
        self.stored_shape, self.shape = listing.shape, tuple(shape or (3, *listing.shape[1:]))
        self.is_plain = transform is None and type(self) is ImageFolder
        self.targets, self.left_out = listing.targets, listing.left_out
        self.notes = tuple(f"{os.fspath(folder)}: {note}" for note in listing.notes)

    def __len__(self) -> int:
        return len(self.targets)

    def name(self, position: int) -> str:
        """The image's path within the folder."""
        start, end = self._listing.ends[position : position + 2]
        return os.fsdecode(self._listing.names[start:end])

    def __getitem__(self, position: int) -> tuple[Any, str]:
        from PIL.Image import Image

        position = range(len(self))[position]
        path, (channels, height, width) = os.path.join(self._root, self.name(position)), self.shape
        try:
            # Unless a transform is to see it, a JPEG may be decoded in a smaller size.
            image = _decoded(path, None if self._transform else 2 * max(height, width))
        except Exception as error:
            raise LostImage(f"{path} can no longer be read: {_why(error)}") from None
        mode = "L" if channels == 1 else "RGB"
        found = self._transform(_in_mode(image, mode)) if self._transform else image
        if isinstance(found, Image):
            found = _in_mode(found, mode)
            found = found if found.size == (width, height) else found.resize((width, height))
            pixels = np.asarray(found).reshape(height, width, channels).transpose(2, 0, 1)
            found = np.divide(pixels, 255, dtype=np.float32, order="C")
        return found, self.targets.levels[self.targets.codes[position]]


def _decoded(path: str, least_side: int | None) -> Image:
    from PIL import Image, ImageOps

    with Image.open(path, formats=_FORMATS) as image:
        if least_side:
            image.draft(None, (least_side, least_side))
        ImageOps.exif_transpose(image, in_place=True)  # which also decodes it
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    return image


def _in_mode(image: Image, mode: str) -> Image:
    from PIL import Image

    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip, not scale
        image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _why(error: Exception) -> str:
    from PIL import UnidentifiedImageError

    if isinstance(error, UnidentifiedImageError):
        return "not an image"
    return str(getattr(error, "strerror", None) or error)


@dataclass(frozen=True)
class _Listing:
    """The names lie end to end, so that an image costs a few dozen bytes."""

    names: bytes
    ends: Sequence[int]  # with a leading 0
    targets: Labels  # of images without sub-folders, the one level ""
    shape: tuple[int, ...]
    left_out: dict[str, int]
    notes: list[str]


@dataclass
class _Skipped:
    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, list[str]] = field(default_factory=dict)

    def add(self, reason: str, name: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= _MOST_NAMED + 1:
            last = self.counts[reason] > _MOST_NAMED
            self.first.setdefault(reason, []).append("..." if last else name)

    def notes(self) -> list[str]:
        named = {reason: ", ".join(names) for reason, names in self.first.items()}
        return [f"{why} left out: {count:,} ({named[why]})." for why, count in self.counts.items()]


def _files(root: str) -> Iterator[str]:
    """Each visible file's path within `root`, in an order that depends on the names alone."""

    def fail(error: OSError) -> None:
        raise BaygoError(f"{error.filename} cannot be read: {error.strerror}.")

    def visible(names: list[str]) -> list[str]:
        return sorted(n for n in names if not n.startswith(".") and n.casefold() not in _HIDDEN)

    seen = set()
    for folder, folders, files in os.walk(root, onerror=fail, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen  # a link may lead back
        seen.add(real)
        folders[:] = visible(folders) if is_new else []
        within = folder[len(root) :].lstrip(os.sep)
        yield from (os.path.join(within, name) for name in visible(files) if is_new)


def _stamp(root: str) -> bytes:
    """Changes with any file, so that a folder's images are checked once, and again if need be."""
    stamp = blake2b()
    for name in _files(root):
        stamp.update(os.fsencode(name))
        with suppress(OSError):  # reading it will fail too, and name it
            status = os.stat(os.path.join(root, name))
            stamp.update(b" %d %d " % (status.st_size, status.st_ctime_ns))
    return stamp.digest()


@lru_cache(maxsize=16)
def _listing(root: str, stamp: bytes) -> _Listing:
    """Decodes every image once: only that shows a file that was cut short."""
    try:
        from PIL import Image
    except ImportError:
        raise BaygoError("images need Pillow: pip install 'baygo[neural]'") from None

    names, ends, codes, skipped = bytearray(), array("q", [0]), array("i"), _Skipped()
    classes: dict[str, int] = {}
    sizes, is_grey = set[tuple[int, int]](), True
    has_classes = any(os.sep in name and _is_image(name) for name in _files(root))
    for name in _files(root):
        folder = name.partition(os.sep)[0] if os.sep in name else ""
        if not _is_image(name) or (has_classes and not folder):
            skipped.add(NO_CLASS if _is_image(name) else "files of other kinds", name)
            continue
        try:
            # A JPEG that is too large to keep its size is still too large after this reduction.
            image = _decoded(os.path.join(root, name), _LARGEST_KEPT + 1)
        except Exception as error:  # Pillow's decoders raise many kinds
            skipped.add(DAMAGED, f"{name}: {_why(error)}")
            continue
        sizes |= {image.size} if len(sizes) < 2 else set()
        is_grey &= image.mode != "P" and Image.getmodebase(image.mode) == "L"
        names += os.fsencode(name)
        ends.append(len(names))
        codes.append(classes.setdefault(folder, len(classes)))
    if not codes:
        raise BaygoError(
            f"{root} holds no images that can be read, and no idx files. To read the tables in a "
            f"folder, name the files themselves. {' '.join(skipped.notes())}".strip()
        )
    if len(classes) < 4 and _SPLITS.issuperset(map(str.casefold, classes)):
        raise BaygoError(
            f"{root} holds {', '.join(classes)}, which are no classes: name the folder whose "
            f"sub-folders are the classes, such as {os.path.join(root, next(reversed(classes)))}"
        )
    spelt = Labels(np.asarray(codes), tuple(tidy(n) for n in classes))
    levels = merge_levels([spelt.levels])
    (width, height), *others = sizes
    is_kept = not others and max(width, height) <= _LARGEST_KEPT
    return _Listing(
        bytes(names),
        ends,
        Labels(spelt.positions(levels), levels),
        (1 if is_grey else 3, height, width) if is_kept else USUAL_SHAPE,
        {why: count for why, count in skipped.counts.items() if why in (DAMAGED, NO_CLASS)},
        skipped.notes(),
    )


def _is_image(name: str) -> bool:
    return _SUFFIX.search(name) is not None
