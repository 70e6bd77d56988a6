"""`baygo` for networks: train a little, pool with the neighbour that has most to tell, repeat."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from peer.algorithms.neural.census import Census, check_tallies, tally, write_tally
from peer.algorithms.neural.pace import Pace, Position
from peer.algorithms.neural.quantised import dequantise, pack_sketch, quantise, unpack_sketch
from peer.algorithms.neural.schedule import Schedule
from peer.algorithms.records.ledger import Delivery, Ledger
from peer.algorithms.rule import Instruction, Offer, Publication, Roster, Round, Standing
from peer.beliefs.meanfield import MeanField
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.beliefs.tempered import Tempered
from peer.data.rows import Rows, concatenate
from peer.errors import BaygoError
from peer.models.neural.lesson import Diverged, Lesson, Pupil
from peer.models.posterior import Posterior
from peer.seeds import generator

_ROUNDS_A_SKETCH = 16
# The served average gives the newest of k beliefs a weight of 4 / (k + 3), down to a floor.
_RECENCY, _LEAST_RENEWAL = 4, 0.2


@dataclass(frozen=True)
class TemperedSettings:
    schedule: Schedule
    tempering: float
    quantisation: float
    min_rows: int
    seed: int


@dataclass(frozen=True)
class _Payload:
    belief: Tempered
    version: int
    progress: float
    departed: tuple[str, ...]
    records: Delivery


class TemperedRule:
    fair = True

    def __init__(
        self, pupil: Pupil, rows: Rows, roster: Roster, settings: TemperedSettings
    ) -> None:
        self._pupil = pupil
        self._settings = settings
        self._me = roster.me
        self._rows, self._waiting = rows, rows[:0]
        self._tally = tally(pupil.encoding, rows)
        self._check = partial(check_tallies, pupil.encoding)
        self._ledger = Ledger(roster, self._check)
        self._census = Census.of(self._ledger, pupil.encoding)
        self._counted: int | None = None  # the hash of the ledger that the census is of
        self._pace = Pace(roster.me)
        self._round = 0
        self._diverged = False
        self._published: object = None
        self._sketches: dict[int, MeanField] = {}
        self._sketched: Tempered | None = None
        self._begin()
        self._recount()

    def _begin(self) -> None:
        self._belief = self._pupil.prior()
        self._served: Tempered | None = None
        self._posterior: Posterior | None = None
        self._averaged = 0
        self._pace.progress = 0.0
        self._has_learned = False
        self._owes_a_round = True
        self._has_trained = False  # since it last served

    def instruct(self, instruction: Instruction) -> None:
        match instruction:
            case Rows():
                waiting = concatenate([self._waiting, instruction])
                self._waiting = waiting if len(waiting) < self._settings.min_rows else waiting[:0]
                if len(waiting) >= self._settings.min_rows:
                    self._rows = concatenate([self._rows, waiting])
                    self._tally = tally(self._pupil.encoding, self._rows)
            case _:
                self._ledger.instruct(instruction)
        self._recount()

    def _recount(self) -> None:
        """Brings the own record and the census up to date."""
        if not (self._ledger.own and self._ledger.own.is_tombstone):
            self._renew()
        if self._counted == self._ledger.whole:
            return
        departed, self._counted = self._census.departed, self._ledger.whole
        self._census = Census.of(self._ledger, self._pupil.encoding)
        self._pace.rows = self._rows_in_use
        if self._pace.rows and self._census.stands_apart(self._tally):
            # Adam's steps do not grow with the loss, so larger sites would outvote its classes.
            self._pace.rows = self._census.largest
        if self._census.departed != departed:
            # Weights cannot unlearn a site's rows, so everyone starts again without them.
            self._pupil.forget()
            self._begin()

    def _renew(self) -> None:
        old = self._ledger.own
        try:
            if not write_tally(self._ledger, self._tally):
                return
        except InvalidParcel as error:
            raise BaygoError(f"the rows of {self._me} cannot be summarised: {error}") from error
        if old is not None and self._rows_in_use:
            self._pace.progress *= min(old.rows / self._rows_in_use, 0.9)
        self._owes_a_round = True

    @property
    def _rows_in_use(self) -> int:
        return self._ledger.own.rows if self._ledger.own else 0

    def adapt(self, round: Round) -> int:
        pace, census, schedule = self._pace, self._census, self._settings.schedule
        self._round = round.number
        # The first summary goes out before any training, so that each site knows how it compares.
        introducing = round.number == 1 and round.reachable and schedule.rounds is None
        if introducing or not (self._owes_a_round or schedule.rounds):
            return 0
        largest, roster = max(census.largest, pace.largest()), self._ledger.roster
        length = schedule.rounds or schedule.length(
            largest, len(roster.members), len(roster.neighbours)
        )
        progress = (round.number - 1) / length if schedule.rounds else pace.progress
        steps = schedule.steps_of(pace.rows, largest)
        self._belief = self._with_gain(self._belief)
        if steps:
            random = generator(self._settings.seed, self._me, pace.version, "lesson")
            skew, begun = census.skew(self._tally, progress), min(progress, 1 - 1 / length)
            lesson = Lesson(self._rows, census.scaler, steps, begun, census.rows, skew, random)
            try:
                self._belief, self._diverged = self._pupil.learn(self._belief, lesson), False
            except Diverged:
                self._diverged = True
        # The margin keeps rounding error from adding a round.
        pace.advance(progress + 1 / length + 1e-12)
        self._owes_a_round, self._has_trained = False, True
        self._has_learned |= pace.rows > 0
        return steps * schedule.batch

    def _with_gain(self, belief: Tempered) -> Tempered:
        return replace(belief, gain=float(self._settings.tempering * self._census.rows))

    def _has_rounds_left(self) -> bool:
        """A site without rows joins in, as a relay, once it has heard something."""
        rounds = self._settings.schedule.rounds
        unfinished = self._round < rounds if rounds else self._pace.progress < 1
        return unfinished and (self._pace.rows > 0 or self._has_learned)

    def publish(self) -> Publication | None:
        pace, belief, settings = self._pace, self._belief, self._settings
        position = pace.position(self._has_rounds_left())
        if self._published == (current := (position, self._ledger.whole, self._ledger.roster)):
            return None
        self._published, key = current, pace.version // _ROUNDS_A_SKETCH
        facts = {"version": pace.version, "progress": pace.progress}
        heading = Parcel({**facts, "departed": list(self._census.departed)})
        random = generator(settings.seed, self._me, pace.version, "rounding")
        weights = cache(partial(quantise, belief, settings.quantisation, random))
        answer = self._ledger.server()
        return Publication(
            position.pack() | pack_sketch(self._sketch(key), belief.floor) | self._ledger.digest(),
            lambda neighbour, request: heading | weights() | answer(request).under("ledger"),
        )

    def _sketch(self, key: int) -> MeanField:
        if self._sketched is not self._belief:
            self._sketched, self._sketches = self._belief, {}
        if key not in self._sketches:
            self._sketches[key] = self._belief.sketch(self._settings.seed, key)
        return self._sketches[key]

    def survey(self, round: Round, summaries: Mapping[str, Parcel]) -> None:
        positions = {}
        for name, summary in summaries.items():
            # `appraise` reports it.
            with suppress(InvalidParcel):
                positions[name] = Position.unpack(summary)
        self._pace.survey(round.reachable, summaries.keys(), positions)

    def appraise(self, neighbour: str, summary: Parcel) -> Offer | None:
        pace, position = self._pace, Position.unpack(summary)
        if not pace.is_due() or not (
            self._ledger.has_news(neighbour, summary) or pace.has_news(neighbour)
        ):
            return None
        # The whole belief is at hand, so it can be compared on whatever coordinates were sent.
        own = self._sketch(position.version // _ROUNDS_A_SKETCH)
        kl = own.kl(unpack_sketch(summary, self._belief)) * len(self._belief.shift) / len(own.mean)
        return Offer(kl, pace.age(neighbour) * pace.share(neighbour))

    def request(self, neighbour: str, summary: Parcel) -> Parcel:
        return self._ledger.request(summary)

    def read(self, neighbour: str, parcel: Parcel) -> _Payload:
        return _Payload(
            dequantise(parcel, self._belief),
            parcel.fact("version", int),
            _progress(parcel),
            parcel.names("departed"),
            self._ledger.read(parcel.part("ledger")),
        )

    def combine(self, round: Round, heard: Mapping[str, _Payload]) -> None:
        pace, unfinished = self._pace, self._pace.progress < 1
        pooled: list[str] = []
        for name, payload in heard.items():
            self._ledger.merge(payload.records, name)
            self._recount()
            # Weights that still owe something to a site that has left must not come back in.
            usable = payload.version > 0 and payload.departed == self._census.departed
            share = pace.share(name, pooled) if usable else 0.0
            if share:
                self._belief = self._with_gain(self._belief).pooled(payload.belief, share)
                self._has_learned = True
                pooled.append(name)
            pace.took(name, payload.version, payload.progress, share)
        self._owes_a_round |= unfinished or pace.progress < 1
        if self._has_learned and (heard or self._has_trained or self._served is None):
            self._serve()

    def _serve(self) -> None:
        """One neighbour's classes tilt each pooled belief; the running average has all of them."""
        self._averaged += 1
        renewal = max(_RECENCY / (_RECENCY + self._averaged - 1), _LEAST_RENEWAL)
        belief = self._with_gain(self._belief)
        self._served = belief if self._served is None else self._served.averaged(belief, renewal)
        self._posterior, self._has_trained = None, False

    def has_work(self, round: Round) -> bool:
        # The last round has to end, for its training to be served, even with nobody to hear.
        last = self._has_trained and self._has_learned and not self._pace.expects_news()
        return (last or self._has_rounds_left()) and self._pace.is_due()

    def standing(self) -> Standing:
        notes = []
        if self._me in self._census.departed:
            notes.append(f"{self._me} has withdrawn or been removed, and its rows are not used")
        if self._diverged:
            notes.append(f"training diverges at {self._me}, so its last round was left out")
        return Standing(
            rows=self._rows_in_use,
            missing=self._ledger.missing,
            pending=self._has_rounds_left() or self._diverged,
            agreement=f"{self._ledger.whole:016x}",
            left_out={"min_rows": len(self._waiting)} if len(self._waiting) else {},
            quality={"progress": self._pace.progress, "weight_sd": self._typical_sd()},
            notes=tuple(notes),
        )

    def _typical_sd(self) -> float:
        precision = self._sketch(self._pace.version // _ROUNDS_A_SKETCH).precision
        return float(np.mean(precision**-0.5))

    def posterior(self) -> Posterior | None:
        if self._served is None and self._has_learned:
            return self._pupil.posterior(self._with_gain(self._belief), self._census.scaler)
        if self._posterior is None and self._served is not None:
            self._posterior = self._pupil.posterior(self._served, self._census.scaler)
        return self._posterior

    def state(self) -> Parcel:
        facts = {"version": self._pace.version, "progress": self._pace.progress}
        return (
            Parcel({**facts, "averaged": self._averaged, "round": self._round})
            | (self._served or self._belief).pack()
            | self._ledger.pack().under("ledger")
            | self._pupil.state().under("pupil")
        )

    def restore(self, state: Parcel) -> None:
        """Training goes on from the served average, so a checkpoint holds one set of weights."""
        belief, progress = self._belief.unpack(state), _progress(state)
        version, averaged = state.fact("version", int), state.fact("averaged", int)
        round_number = state.fact("round", int)
        records = self._ledger.read(state.part("ledger"))
        self._pupil.restore(state.part("pupil"))
        self._ledger = Ledger(self._ledger.roster, self._check)
        self._ledger.merge(records)
        self._census, self._counted = Census.of(self._ledger, self._pupil.encoding), None
        self._belief, self._averaged = self._with_gain(belief), max(averaged, 0)
        self._served, self._posterior = self._belief if self._averaged else None, None
        self._round = round_number
        self._pace.resume(max(version, 0), progress, self._ledger.roster.neighbours)
        self._owes_a_round, self._has_learned = progress < 1, self._averaged > 0
        self._recount()


def _progress(parcel: Parcel) -> float:
    if not 0 <= (progress := parcel.fact("progress", float)) <= 1:
        raise InvalidParcel("progress is not between 0 and 1")
    return progress
