"""Tempered beliefs in few bytes: the payload, and the sketch that a summary carries.

Neither depends on what the receiver holds, so a lost message or a restart needs no repair and one
encoding serves every neighbour.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from peer.algorithms.neural.low_rank import Factors, is_large
from peer.beliefs.meanfield import LARGEST_WEIGHT, SKETCH_SIZE, MeanField, bounded
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.beliefs.tempered import LOG_FISHERS, PIECE, Tempered
from peer.seeds import generator

_FISHER_STEPS_A_NAT = 16
_SKETCH_STEPS = 8  # in a nat of precision, and in an sd of the mean
# Codes from -7 to 7 take four bits; this sixteenth value says that the code is listed in `far`.
_ZERO, _FAR = 7, 15
_LARGEST_SCALE = 1e24


def quantise(belief: Tempered, step: float, random: np.random.Generator) -> Parcel:
    """The mean in steps of `step` posterior sd, and the log of the Fisher factors.

    A large matrix goes as low-rank factors if those are close enough. Other weights are rounded
    stochastically, and so without bias, as in QSGD.
    """
    logs = np.log(np.clip(belief.fisher, *np.exp(LOG_FISHERS)))
    log_fisher = np.rint(logs * _FISHER_STEPS_A_NAT).astype(np.int16)
    # Its sd is the step.
    grid = replace(belief, fisher=_fisher(log_fisher)).tempered(step**-2)
    parcel = Parcel(
        {"gain": float(belief.fisher_scale), "step": step},
        {"log_fisher": log_fisher, "statistics": belief.statistics},
    )
    factored = []
    for block, by_row, by_column in _large_blocks(grid):
        matrix = grid.blocks.matrix(block, grid.displacement) * by_column
        matrix *= by_row[:, None]
        if factors := Factors.of(matrix):
            parcel |= factors.pack().under(str(block))
            factored.append(block)
    return parcel | _pack_codes(grid, factored, random)


def dequantise(parcel: Parcel, like: Tempered) -> Tempered:
    """Raises InvalidParcel."""
    fisher_scale, step = parcel.fact("gain", float), parcel.fact("step", float)
    if not (0 <= fisher_scale <= _LARGEST_SCALE and 1e-3 <= step <= 1e3):
        raise InvalidParcel("its gain or step is out of range")
    least, most = (log * _FISHER_STEPS_A_NAT for log in LOG_FISHERS)
    belief = replace(
        like,
        fisher_scale=fisher_scale,
        displacement=np.empty_like(like.displacement),
        fisher=_fisher(bounded(parcel, "log_fisher", like.fisher.shape, least, most, np.int16)),
        statistics=like.read_statistics(parcel),
    )
    grid, factored = belief.tempered(step**-2), []
    for block, by_row, by_column in _large_blocks(grid):
        if (part := parcel.part(str(block))).arrays:
            factors = Factors.unpack(part, len(by_row), len(by_column))
            left = factors.left.T * factors.scales / by_row[:, None]
            matrix = grid.blocks.matrix(block, belief.displacement)
            np.matmul(left, factors.right / by_column, out=matrix)
            factored.append(block)
    codes, at = _unpack_codes(parcel, grid.blocks.size_without(factored)), 0
    for span, piece in grid.precisions(factored):
        np.divide(codes[at : at + len(piece)], np.sqrt(piece), out=belief.displacement[span])
        at += len(piece)
    if not max(belief.displacement.max(), -belief.displacement.min()) <= LARGEST_WEIGHT:
        raise InvalidParcel("a weight is out of range")
    return belief


def _large_blocks(grid: Tempered) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each one's position, and the factors by row and by column that put it in units of sd."""
    for block, shape in enumerate(grid.blocks.shapes):
        if is_large(*shape):
            by_row, by_column = grid.blocks.margins(
                block, grid.fisher, grid.floor, grid.fisher_scale
            )
            yield block, np.sqrt(by_row), np.sqrt(by_column)


def _pack_codes(grid: Tempered, skipped: Sequence[int], random: np.random.Generator) -> Parcel:
    """Two codes share a byte: zstd's entropy coder then gets close to their entropy."""
    half, at = (grid.blocks.size_without(skipped) + 1) // 2, 0
    codes, far = np.zeros(2 * half, np.uint8), [np.empty(0, np.float32)]
    for span, piece in grid.precisions(skipped):
        np.sqrt(piece, out=piece)
        piece *= grid.displacement[span]
        piece += _uniform(len(piece), random)
        np.floor(piece, out=piece)
        beyond = np.flatnonzero(np.abs(piece) > _ZERO)
        far.append(piece[beyond])
        piece += _ZERO
        piece[beyond] = _FAR
        codes[at : at + len(piece)] = piece
        at += len(piece)
    pairs = codes[:half] * np.uint8(16) + codes[half:]
    return Parcel(arrays={"codes": pairs, "far": np.concatenate(far)})


def _unpack_codes(parcel: Parcel, size: int) -> np.ndarray:
    pairs = parcel.array("codes", ((size + 1) // 2,), np.uint8)
    codes = np.concatenate([pairs // np.uint8(16), pairs & np.uint8(15)])[:size]
    beyond = np.flatnonzero(codes == _FAR)
    steps: np.ndarray = np.subtract(codes, _ZERO, dtype=np.float32)
    steps[beyond] = bounded(parcel, "far", beyond.shape, -1e24, 1e24)
    return steps


def pack_sketch(sketch: MeanField, floor: float) -> Parcel:
    """Under two bytes a coordinate after zstd. No precision is below `floor`."""
    logs = np.clip(np.rint(np.log(sketch.precision / floor) * _SKETCH_STEPS), 0, 255)
    means = np.rint(sketch.mean * np.sqrt(_precision(logs, floor)) * _SKETCH_STEPS)
    arrays = {
        "log_precision": logs.astype(np.uint8),
        "mean": np.clip(means, -32767, 32767).astype(np.int16),
    }
    return Parcel(arrays=arrays)


def unpack_sketch(parcel: Parcel, like: Tempered) -> MeanField:
    """Raises InvalidParcel."""
    shape = (min(len(like.displacement), SKETCH_SIZE),)
    precision = _precision(parcel.array("log_precision", shape, np.uint8), like.floor)
    mean = parcel.array("mean", shape, np.int16) / (np.sqrt(precision) * _SKETCH_STEPS)
    return MeanField(mean, precision)


def _precision(logs: np.ndarray, floor: float) -> np.ndarray:
    precision: np.ndarray = floor * np.exp(logs / np.float32(_SKETCH_STEPS))
    return precision


def _fisher(log_fisher: np.ndarray) -> np.ndarray:
    fisher: np.ndarray = np.exp(log_fisher / np.float32(_FISHER_STEPS_A_NAT))
    return fisher


def _uniform(count: int, random: np.random.Generator) -> np.ndarray:
    """The dither: a random slice of a fixed table, as fresh draws would dominate the time."""
    if count > PIECE:
        return random.random(count, np.float32)
    start = random.integers(PIECE)
    return _table()[start : start + count]


@cache
def _table() -> np.ndarray:
    """A shuffled even grid on (0, 1), repeated so that a slice can wrap around."""
    spread = (generator(0, "rounding").permutation(PIECE) + 0.5) / PIECE
    return np.tile(spread.astype(np.float32), 2)
