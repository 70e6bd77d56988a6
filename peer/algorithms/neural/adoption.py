"""The one body that all sites adopt, and the stages that fit its last layer."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from peer.algorithms.neural.quantised import dequantise, quantise
from peer.algorithms.neural.rule import PREVIEWS
from peer.algorithms.neural.statistics import SharedStatistics
from peer.beliefs.meanfield import bounded
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.beliefs.tempered import Tempered
from peer.membership.members import Roster
from peer.models.neural.encoding import RowEncoding, Scaler
from peer.models.neural.last_layer.subspace import Subspace
from peer.seeds import generator
from peer.totals.encoding import encoding_of
from peer.totals.masking import ring
from peer.totals.masking.masks import Masks
from peer.totals.masking.sites import Pledge, read_pledge
from peer.totals.masking.stages import MaskedStages
from peer.totals.stages import Computation, Stage, Stages

# A tensor's difference from its initial value is rounded to this share of its root mean square.
_STEP = 1 / 12
_HEADER = "site"


class FittedLayer(NamedTuple):
    name: str
    subspace: Subspace

    def pack(self) -> Parcel:
        return Parcel({"name": self.name}) | self.subspace.pack()

    @classmethod
    def unpack(cls, parcel: Parcel) -> FittedLayer:
        return cls(parcel.fact("name", str), Subspace.unpack(parcel))


@dataclass(frozen=True)
class Adoption:
    """The layers before the last, as `parcel` has them, and the sites that its totals cover.

    A `preview`, numbered from 1, is adopted during training and rounded as a payload is.
    """

    parcel: Parcel
    generation: int
    subject: int
    sites: tuple[str, ...]
    departed: tuple[str, ...]
    earlier: Pledge  # the sites that a frozen body's totals have had before
    rows: int
    layer: FittedLayer | None  # the last one, if that is to be fitted
    body: Tempered
    scaler: Scaler
    preview: int

    @cached_property
    def key(self) -> int:
        return Stage(0, 0, self.parcel).key

    @property
    def heading(self) -> list[int]:
        return [self.generation, self.subject, self.preview or len(PREVIEWS) + 1, self.key]

    @classmethod
    def of(
        cls,
        body: Tempered,
        layer: FittedLayer | None,
        generation: int,
        statistics: SharedStatistics,
        earlier: Pledge,
        left_out: Collection[str] = (),
        preview: int = 0,
    ) -> Adoption:
        sizes = {name: rows for name, rows in statistics.sizes.items() if name not in left_out}
        pooled = statistics.pooled
        weights = quantise(body, 1.0, generator(0, "preview")) if preview else _rounded(body)
        facts = {"generation": generation, "subject": statistics.subject}
        facts |= {"rows": sum(sizes.values())}
        names = {"sites": list(sizes), "departed": list(pooled.departed), "earlier": earlier.header}
        arrays = {"centre": pooled.scaler.centre, "scale": pooled.scaler.scale}
        parcel = Parcel(facts | names | {"preview": preview}, arrays)
        parcel |= layer.pack().under("last") if layer else Parcel()
        return cls.unpack(parcel | weights, body, pooled.scaler.encoding)

    @classmethod
    def unpack(cls, parcel: Parcel, like: Tempered, encoding: RowEncoding) -> Adoption:
        """Raises InvalidParcel."""
        preview, gain = parcel.fact("preview", int), parcel.fact("gain", float)
        if not 0 <= preview <= len(PREVIEWS):
            raise InvalidParcel("there is no such preview")
        body = dequantise(parcel, like) if preview else _read_rounded(parcel, like)
        generation, rows = generation_in(parcel), parcel.fact("rows", int)
        if not (0 <= gain <= 1e24 and 0 < rows <= 1e15 and parcel.names("sites")):
            raise InvalidParcel("a body has no rows, or its gain is out of range")
        return cls(
            parcel,
            generation,
            parcel.fact("subject", int),
            tuple(sorted(set(parcel.names("sites")))),
            parcel.names("departed"),
            read_pledge(parcel.fact("earlier", str)),
            rows,
            FittedLayer.unpack(last) if (last := parcel.part("last")).facts else None,
            replace(body, fisher_scale=gain),
            replace(Scaler.unpack(parcel | encoding.pack()), encoding=encoding),
            preview,
        )


def generation_in(parcel: Parcel) -> int:
    if not 0 <= (generation := parcel.fact("generation", int)) < 2**40:
        raise InvalidParcel("its generation is out of range")
    return generation


def _rounded(body: Tempered) -> Parcel:
    parts = [body.displacement[span] for span in _spans(body)]
    steps = np.array([_step_of(part) for part in parts], np.float32)
    codes = np.concatenate([np.rint(p / step) for p, step in zip(parts, steps, strict=True)])
    arrays = {name: each for name, each in body.pack().arrays.items() if name != "shift"}
    arrays |= {"codes": codes.astype(np.int16), "steps": steps}
    return Parcel({"gain": body.fisher_scale}, arrays)


def _read_rounded(parcel: Parcel, like: Tempered) -> Tempered:
    shift = parcel.array("codes", like.displacement.shape, np.int16).astype(np.float32)
    steps = bounded(parcel, "steps", (len(_spans(like)),), 0, 1e6)
    for span, step in zip(_spans(like), steps, strict=True):
        shift[span] *= step
    return like.unpack(parcel | Parcel(arrays={"shift": shift}))


def _spans(belief: Tempered) -> list[slice]:
    starts = np.cumsum([0, *(rows * columns for rows, columns in belief.blocks.shapes)])
    return [slice(start, end) for start, end in pairwise(starts.tolist())]


def _step_of(part: np.ndarray) -> float:
    spread = np.sqrt(np.square(part).sum(dtype=float) / max(len(part), 1))
    return float(max(_STEP * spread, np.abs(part).max(initial=0) / 32000, 1e-30))


class Fitting:
    """The stages of one adoption, among its sites. Under masks, `scope` names the study."""

    def __init__(
        self, adoption: Adoption, computation: Computation, roster: Roster, scope: str | None
    ) -> None:
        self._adoption = adoption
        self._hashed: tuple[Stage, dict[str, np.ndarray]] | None = None
        self.stages = (
            Stages(self._among(roster), _check, lambda headers: computation)
            if scope is None
            else MaskedStages(
                self._among(roster), f"{scope} {adoption.key}", lambda _: _InRing(computation)
            )
        )

    def _among(self, roster: Roster) -> Roster:
        """Signatures are bound to this adoption, so none can be replayed in another."""
        keyring = replace(roster.keyring, study=f"{roster.keyring.study} {self._adoption.key}")
        return Roster(roster.me, roster.neighbours, self._adoption.sites, keyring=keyring)

    def set_roster(self, roster: Roster) -> None:
        self.stages.set_roster(self._among(roster))

    @property
    def _must_announce(self) -> bool:
        stages, own = self.stages, self.stages.own
        is_unheard = stages.roster.me in self._adoption.sites and not (own and own.is_current)
        return is_unheard or (isinstance(stages, MaskedStages) and stages.must_announce)

    @property
    def is_due(self) -> bool:
        return self._must_announce or self.stages.is_due

    def contribute(self) -> None:
        stages = self.stages
        if self._must_announce and isinstance(stages, MaskedStages):
            # `Clearance` has judged the sites, which stay the same for as long as these stages do.
            stages.renew(*stages.announcement(1, True, bytes(32)))
        elif self._must_announce:
            stages.renew(_HEADER, np.ones(1))
        stages.contribute()

    @property
    def problem(self) -> str | None:
        return self.stages.problem or getattr(self.stages, "obstacle", None)

    def request(self, digest: Parcel) -> Parcel:
        """Most of a state's arrays outlast a stage, and those that it lists are not sent again."""
        return self.stages.request(digest) | Parcel({"held": list(self._held())})

    def server(self) -> Callable[[Parcel], Parcel]:
        answer, names = self.stages.server(), {id(each): key for key, each in self._held().items()}

        def shortened(request: Parcel) -> Parcel:
            whole, held = answer(request), request.names("held")
            left_out = {
                n: names[id(a)] for n, a in whole.arrays.items() if names.get(id(a)) in held
            }
            arrays = {name: each for name, each in whole.arrays.items() if name not in left_out}
            return Parcel({**whole.facts, "held": left_out}, arrays)

        return shortened

    def completed(self, answer: Parcel) -> Parcel:
        """With the arrays that the server left out. Raises InvalidParcel."""
        held, left_out = self._held(), answer.fact("held", dict)
        if not all(isinstance(key, str) and key in held for key in left_out.values()):
            raise InvalidParcel("it leaves out an array that this agent does not hold")
        return answer | Parcel(arrays={name: held[key] for name, key in left_out.items()})

    def _held(self) -> dict[str, np.ndarray]:
        """The state's larger arrays, by the hash of their contents."""
        stage = self.stages.stage
        if self._hashed is None or self._hashed[0] is not stage:
            arrays = (each for each in stage.state.arrays.values() if each.nbytes > 1024)
            self._hashed = stage, {_hash(each): each for each in arrays}
        return self._hashed[1]


def _hash(array: np.ndarray) -> str:
    layout = f"{array.dtype.str} {array.shape}".encode()
    return blake2b(layout + array.tobytes(), digest_size=6).hexdigest()


def _check(header: str, values: np.ndarray) -> None:
    if header != _HEADER or values.shape[1] != 1:
        raise InvalidParcel("a record announces no site")


@dataclass(frozen=True)
class _InRing:
    """The `MaskedComputation` of a plain one. No stage has to start again for a new key."""

    plain: Computation

    def shape(self, state: Parcel) -> tuple[int, int]:
        return self.plain.length(state), ring.limbs(encoding_of(self.plain, state))

    def addend(self, state: Parcel, masks: Masks) -> np.ndarray:
        return ring.encode(self.plain.addend(state), encoding_of(self.plain, state))

    def advance(self, state: Parcel, total: np.ndarray) -> Parcel:
        numbers = ring.decode(total, encoding_of(self.plain, state))
        return self.plain.advance(state, numbers) | Parcel({"agreed": True})

    def check(self, state: Parcel) -> None:
        self.plain.check(state)
