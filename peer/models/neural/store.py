"""A map-style data set as the store of a site's lazy rows. Free of torch until it is read."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from peer.data.formats.opening import Source, is_path
from peer.data.images import ImageFolder, LostImage, is_image_folder
from peer.data.rows import ITEM, Column, Labels, Rows, concatenate, merge_levels
from peer.errors import BaygoError
from peer.models.neural.job import Job, blaming, required_arguments

LABEL = "label"
_TARGET_KEYS = ("labels", LABEL, "target", "targets", "y")
_SCANNED_AT_ONCE, _SPOT_CHECKS = 64, 16


def is_dataset(value: object) -> bool:
    """Whether it holds items, each a row, and is no table. A list's items are tuples or dicts."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], tuple | Mapping)
    if _torch_kind(value):
        return True
    is_other = isinstance(value, str | bytes | tuple | Mapping)
    is_other = is_other or hasattr(value, "columns") or hasattr(value, "__array__")
    return not is_other and hasattr(value, "__getitem__") and hasattr(value, "__len__")


def _torch_kind(value: object) -> str | None:
    names = (each.__name__ for each in type(value).__mro__)
    return next((n for n in names if n in ("IterableDataset", "DataLoader", "Dataset")), None)


@dataclass(frozen=True)
class DatasetOpener:
    """Opens sources as a job wants. `image_shape` is for folders that it leaves to BayGO."""

    job: Job | None = None
    target: str | None = None  # the key of the target in items that are dicts
    image_shape: tuple[int, ...] | None = None

    @property
    def opens_all(self) -> bool:
        return bool(self.job and self.job.dataset)

    def takes(self, source: Source) -> bool:
        return self.opens_all or is_dataset(source) or is_image_folder(source)

    def open(self, source: Source) -> DatasetStore:
        plain = augmented = source
        is_raw = is_path(source) or isinstance(source, Mapping) or hasattr(source, "columns")
        if self.job and (make := self.job.dataset) and is_raw:
            given = os.fspath(source) if is_path(source) else source
            with blaming("the job's dataset"):
                if "training" in inspect.signature(make).parameters:
                    plain, augmented = make(given, training=False), make(given, training=True)
                elif required_arguments(make) > 1:
                    plain, augmented = make(given, False), make(given, True)
                else:
                    plain = augmented = make(given)
        elif is_image_folder(source):
            plain = augmented = ImageFolder(source, shape=self.image_shape)
        elif is_raw:
            what = source if is_path(source) else "a table"
            raise BaygoError(f"this takes a folder of images or a data set, and {what} is neither")
        if (size := _length(plain)) != _length(augmented):
            raise BaygoError(
                f"the job's dataset has {len(augmented):,} rows in training, and {size:,} otherwise"
            )
        collate = self.job.collate if self.job else None
        keys = (self.target, *_TARGET_KEYS) if self.target else _TARGET_KEYS
        name = os.fspath(source) if is_path(source) else ""
        return DatasetStore(name, plain, augmented, collate, keys)


def _length(dataset: Any) -> int:
    kind = _torch_kind(dataset)
    if kind == "DataLoader":
        raise BaygoError("BayGO makes the batches: give the DataLoader's `dataset` in its place")
    if kind == "IterableDataset" or not all(
        hasattr(dataset, n) for n in ("__len__", "__getitem__")
    ):
        raise BaygoError(
            f"sites count their rows and draw them at random, which {type(dataset).__name__} "
            "does not allow: give a map-style data set, with __len__ and __getitem__"
        )
    with blaming("the data set's length"):
        return len(dataset)


@dataclass(frozen=True, eq=False)
class DatasetStore:
    """A `Store`. An item is (input, target), (input, input, ..., target) or a dict."""

    source: str
    dataset: Any
    augmented: Any
    collate: Any
    target_keys: tuple[str, ...]
    lost: dict[int, str] = field(default_factory=dict)  # by position, why an image failed

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self._first, "shape", ())[1:])

    @property
    def holds_integers(self) -> bool:
        return bool(self.shape) and np.asarray(self._first).dtype.kind in "iu"

    @property
    def notes(self) -> tuple[str, ...]:
        return self.dataset.notes if isinstance(self.dataset, ImageFolder) else ()

    def files(self) -> tuple[str, ...]:
        """The name of each row's image, if it has one."""
        folder = self.dataset
        return (
            tuple(map(folder.name, range(len(folder)))) if isinstance(folder, ImageFolder) else ()
        )

    @cached_property
    def _first(self) -> Any:
        """One row's inputs, unless a `collate` of the job's may pad them to any length."""
        return None if self.collate or not len(self.dataset) else self.read(np.zeros(1, int))[0]

    def rows(self) -> Rows:
        """All of them. It takes a pass over the items, unless the data set lists its `targets`."""
        positions = np.arange(len(self.dataset), dtype=np.int32)
        if not len(positions):
            raise BaygoError("the data set has no rows")
        target = self._listed_targets()
        if target is None:
            parts = list(self._scan(positions))
            if (
                len({(type(each.target), getattr(each.target, "shape", ())[1:]) for each in parts})
                > 1
            ):
                raise BaygoError("the data set's targets differ in kind or in length")
            target = concatenate(parts).target
        return Rows({ITEM: positions}, target, store=self)

    def _scan(self, positions: np.ndarray) -> Iterator[Rows]:
        for start in range(0, len(positions), _SCANNED_AT_ONCE):
            yield Rows({}, self.read(positions[start : start + _SCANNED_AT_ONCE])[1])

    def _listed_targets(self) -> Column | None:
        """As torchvision's data sets list them. They may be those before a `target_transform`."""
        listed: Any = getattr(self.dataset, "targets", None)
        size = len(self.dataset)
        if not isinstance(listed, Labels):
            if not hasattr(listed, "__len__") or len(listed) != size:
                return None
            listed = self._column(listed, size)
        return listed if self._has_at_spots(np.arange(size), listed) else None

    def _has_at_spots(self, positions: np.ndarray, targets: Column) -> bool:
        spots = np.linspace(0, len(positions) - 1, _SPOT_CHECKS).astype(int)
        found = self.read(positions[spots])[1]
        return found is not None and _values(found) == _values(targets[spots])

    def reopened(self, rows: Rows) -> Rows:
        """Rows from a file, which holds their positions and targets but not their store."""
        positions, targets = np.asarray(rows.features[ITEM]), rows.target
        assert targets is not None
        if positions.max() >= len(self.dataset):
            raise BaygoError(f"{self.source} has lost rows since it was first read")
        if not self._has_at_spots(positions, targets):
            raise BaygoError(
                f"{self.source} has other rows, or another order, than when it was first read: "
                "a job's dataset must not shuffle or split without a seed"
            )
        return replace(rows, store=self)

    def without_lost(self, rows: Rows) -> tuple[Rows, list[str]]:
        """Tries every image, and says why for each that is left out.

        The last rows fill the gaps, so that validation rows keep their places.
        """
        positions = np.asarray(rows.features[ITEM])
        for position in positions.tolist():
            with suppress(LostImage):
                self._item(self.dataset, position)
        is_lost = np.isin(positions, list(self.lost))
        kept = np.arange(size := len(rows) - is_lost.sum())
        kept[is_lost[:size]] = size + np.flatnonzero(~is_lost[size:])
        return rows[kept], [self.lost[each] for each in positions[is_lost].tolist()]

    def _item(self, dataset: Any, position: int) -> Any:
        try:
            return dataset[position]
        except LostImage as error:
            self.lost[position] = str(error)
            raise
        except (Exception, SystemExit):
            with blaming(f"reading item {position} of the data set"):
                raise

    def read(self, positions: np.ndarray, training: bool = False) -> tuple[Any, Column | None]:
        from torch.utils.data import default_collate

        dataset = self.augmented if training else self.dataset
        items = [self._item(dataset, position) for position in positions.tolist()]
        with blaming("the job's collate" if self.collate else "stacking items, with no `collate`,"):
            inputs, targets = self._split((self.collate or default_collate)(items))
            column = None if targets is None else self._column(targets, len(items))
        if self.collate and column is not None and not training:
            self._check_order(items, targets)
        return inputs, column

    def _split(self, batch: Any) -> tuple[Any, Any]:
        """The inputs and the targets, of a batch or of one item."""
        if isinstance(batch, Mapping):
            key = next((key for key in self.target_keys if key in batch), None)
            return {name: batch[name] for name in batch if name != key}, batch.get(key)
        if not isinstance(batch, tuple | list) or all(isinstance(each, str) for each in batch):
            return batch, None
        *inputs, targets = batch if len(batch) > 1 else (*batch, None)
        return tuple(inputs) if len(inputs) > 1 else inputs[0], targets

    def _column(self, targets: Any, count: int) -> Column:
        """Whole numbers and words are classes. Other values are numbers."""
        values = np.asarray(targets)
        if isinstance(targets, list) and values.ndim > 1 and hasattr(targets[0], "shape"):
            # torch collates the rows' lists of numbers into one tensor for each place in the list.
            values = values if self.collate else values.T
        if values.shape[:1] != (count,) or values.dtype.kind not in "biufU":
            raise BaygoError(
                f"each row's target must be a class or numbers, but {count} rows have targets of "
                f"shape {values.shape} and type {values.dtype}"
            )
        values = values.reshape(count, -1)
        values = values[:, 0] if values.shape[1] == 1 else values
        if values.dtype.kind == "f" or values.ndim > 1:
            if values.dtype.kind == "U" or not np.isfinite(values).all():
                raise BaygoError("a target in the data set is NaN, infinite or a list of words")
            return values.astype(float)
        distinct, codes = np.unique(values, return_inverse=True)
        names = [str(each) if isinstance(each, str) else self._name(int(each)) for each in distinct]
        levels = merge_levels([names])
        return Labels(Labels(codes, tuple(names)).positions(levels), levels)

    def _name(self, number: int) -> str:
        """Each data set numbers its `classes` for itself, so sites must go by their names."""
        return str(self._classes[number] if 0 <= number < len(self._classes) else number)

    @cached_property
    def _classes(self) -> Sequence[Any]:
        inner = self.dataset
        while not hasattr(inner, "classes") and hasattr(inner, "dataset"):  # a Subset
            inner = inner.dataset
        classes = getattr(inner, "classes", ())
        return classes if isinstance(classes, Sequence) else ()

    def _check_order(self, items: list[Any], targets: Any) -> None:
        """Predictions are matched to rows by their order."""
        own = [self._split(item)[1] for item in items]
        if all(each is not None and np.ndim(each) == 0 for each in own):
            before, after = (np.asarray(each).ravel().tolist() for each in (own, targets))
            if before != after and sorted(before) == sorted(after):
                raise BaygoError("the job's collate must keep the rows in their order")


def _values(column: Column) -> list[Any]:
    if isinstance(column, Labels):
        return [column.levels[code] for code in column.codes]
    return list(column.astype(np.float32).tolist())
