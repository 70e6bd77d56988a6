"""Sampling N-way, K-shot episodes from a site's rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from peer.data.rows import Column, Labels
from peer.data.splits import group


@dataclass(frozen=True)
class Episode:
    """Row positions. With `ways`, each part holds equally many rows of each class, in turn."""

    examples: np.ndarray
    queries: np.ndarray


class Episodes:
    """A task is the rows with one value of `task`, or all the site's rows without that column.

    With `ways` it is that many classes from among those rows, in a random order. A task or class
    with fewer than `shots + queries` rows is never drawn.
    """

    def __init__(
        self, task: Column | None, target: Column, ways: int | None, shots: int, queries: int
    ) -> None:
        self.ways, self._shots, self._size = ways, shots, shots + queries
        tasks = [np.arange(len(target))] if task is None else _groups(task)
        parts = [[rows[at] for at in _groups(target[rows])] if ways else [rows] for rows in tasks]
        parts = [[rows for rows in each if len(rows) >= self._size] for each in parts]
        self._tasks = [each for each in parts if len(each) >= (ways or 1)]
        self.rows = sum(len(rows) for each in self._tasks for rows in each)
        self.rows_each = self._size * (ways or 1)
        # A task with more classes to choose from is drawn more often.
        sizes = np.array([len(each) for each in self._tasks])
        self._chances = sizes / max(sizes.sum(), 1)

    def draw(self, random: np.random.Generator) -> Episode:
        task = self._tasks[random.choice(len(self._tasks), p=self._chances)]
        chosen = random.choice(len(task), self.ways or 1, replace=False)
        rows = np.array([random.choice(task[at], self._size, replace=False) for at in chosen])
        return Episode(rows[:, : self._shots].ravel(), rows[:, self._shots :].ravel())


def _groups(column: Column) -> list[np.ndarray]:
    values = column.codes if isinstance(column, Labels) else column
    distinct, codes = np.unique(values, return_inverse=True)
    return group(codes, len(distinct))
