"""`baygo` for neural models: local steps, then log-linear pooling with one chosen neighbour."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from peer.algorithms.neural.budget import Budget
from peer.algorithms.neural.quantised import dequantise, pack_sketch, quantise, unpack_sketch
from peer.algorithms.neural.scheduler import PeerProgress, RoundScheduler
from peer.algorithms.neural.statistics import (
    GlobalStatistics,
    check_statistics,
    site_statistics,
    write_statistics,
)
from peer.algorithms.rule import Appraisal, Instruction, Publication, Round, Status, Withdrawal
from peer.beliefs.meanfield import MeanField
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.beliefs.tempered import Tempered
from peer.data.rows import Rows, concatenate
from peer.errors import BaygoError
from peer.membership.members import Roster
from peer.models.neural.local_trainer import Diverged, LocalTrainer, RoundInput
from peer.models.posterior import Posterior
from peer.seeds import generator
from peer.totals.ledger import Delivery, Ledger

_ROUNDS_A_SKETCH = 16
# Fixed by stored checkpoints and by the figures of seeded runs.
_TRAINER_KEY, _TRAINING_SEED = "pupil", "lesson"
# The served average gives the newest of k beliefs a weight of 4 / (k + 3), down to a floor.
_RECENCY, _LEAST_RENEWAL = 4, 0.2


@dataclass(frozen=True)
class TemperedSettings:
    budget: Budget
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
        self, trainer: LocalTrainer, rows: Rows, roster: Roster, settings: TemperedSettings
    ) -> None:
        self._trainer = trainer
        self._settings = settings
        self._me = roster.me
        self._rows, self._waiting = rows, rows[:0]
        self._own = site_statistics(trainer.encoding, rows)
        self._check = partial(check_statistics, trainer.encoding)
        self._ledger = Ledger(roster, self._check)
        self._global = GlobalStatistics.of(self._ledger, trainer.encoding)
        self._ledger_hash: int | None = None  # when the global statistics were last made
        self._scheduler = RoundScheduler(roster.me)
        self._round = 0
        self._diverged = False
        self._published: object = None
        self._sketches: dict[int, MeanField] = {}
        self._sketched: Tempered | None = None
        self._reset()
        self._refresh_statistics()

    def _reset(self) -> None:
        self._belief = self._trainer.prior()
        self._served: Tempered | None = None
        self._posterior: Posterior | None = None
        self._averaged = 0
        self._scheduler.progress = 0.0
        self._has_weights = False
        self._must_train = True
        self._has_trained = False  # since it last served

    def instruct(self, instruction: Instruction) -> None:
        match instruction:
            case Rows():
                waiting = concatenate([self._waiting, instruction])
                self._waiting = waiting if len(waiting) < self._settings.min_rows else waiting[:0]
                if len(waiting) >= self._settings.min_rows:
                    self._rows = concatenate([self._rows, waiting])
                    self._own = site_statistics(self._trainer.encoding, self._rows)
            case Roster():
                self._ledger.set_roster(instruction)
            case Withdrawal():
                self._ledger.withdraw()
        self._refresh_statistics()

    def _refresh_statistics(self) -> None:
        """Brings the own record and the global statistics up to date."""
        self._write_own_record()
        if self._ledger_hash == self._ledger.whole:
            return
        departed, self._ledger_hash = self._global.departed, self._ledger.whole
        self._global = GlobalStatistics.of(self._ledger, self._trainer.encoding)
        self._scheduler.rows = self._rows_in_use
        if self._scheduler.rows and self._global.has_isolated_classes(self._own):
            # Adam's steps do not grow with the loss, so larger sites would outvote its classes.
            self._scheduler.rows = self._global.largest
        if self._global.departed != departed:
            # Weights cannot unlearn a site's rows, so everyone starts again without them.
            self._trainer.forget()
            self._reset()

    def _write_own_record(self) -> None:
        old = self._ledger.own
        try:
            if not write_statistics(self._ledger, self._own):
                return
        except InvalidParcel as error:
            raise BaygoError(f"the rows of {self._me} cannot be summarised: {error}") from error
        if old is not None and self._rows_in_use:
            self._scheduler.progress *= min(old.rows / self._rows_in_use, 0.9)
        self._must_train = True

    @property
    def _rows_in_use(self) -> int:
        return self._ledger.own.rows if self._ledger.own else 0

    def adapt(self, round: Round) -> int:
        scheduler, statistics, budget = self._scheduler, self._global, self._settings.budget
        self._round = round.number
        # The first summary goes out before any training, so that each site knows how it compares.
        introducing = round.number == 1 and round.reachable and budget.rounds is None
        if introducing or not (self._must_train or budget.rounds):
            return 0
        largest, roster = max(statistics.largest, scheduler.largest()), self._ledger.roster
        length = budget.rounds or budget.length(
            largest, len(roster.members), len(roster.neighbours)
        )
        progress = (round.number - 1) / length if budget.rounds else scheduler.progress
        steps = budget.steps_of(scheduler.rows, largest)
        self._belief = self._rescaled(self._belief)
        if steps:
            random = generator(self._settings.seed, self._me, scheduler.version, _TRAINING_SEED)
            adjustment = statistics.logit_adjustment(self._own, progress)
            begun, scaler = min(progress, 1 - 1 / length), statistics.scaler
            given = RoundInput(
                self._rows, scaler, steps, begun, statistics.rows, adjustment, random
            )
            try:
                self._belief, self._diverged = self._trainer.train(self._belief, given), False
            except Diverged:
                self._diverged = True
        # The margin keeps rounding error from adding a round.
        scheduler.advance(progress + 1 / length + 1e-12)
        self._must_train, self._has_trained = False, True
        self._has_weights |= scheduler.rows > 0
        return steps * budget.batch

    def _rescaled(self, belief: Tempered) -> Tempered:
        return replace(belief, fisher_scale=float(self._settings.tempering * self._global.rows))

    def _has_rounds_left(self) -> bool:
        """A site without rows joins in, as a relay, once it has heard something."""
        rounds = self._settings.budget.rounds
        unfinished = self._round < rounds if rounds else self._scheduler.progress < 1
        return unfinished and (self._scheduler.rows > 0 or self._has_weights)

    def publish(self) -> Publication | None:
        scheduler, belief, settings = self._scheduler, self._belief, self._settings
        announced = scheduler.announcement(self._has_rounds_left())
        if self._published == (current := (announced, self._ledger.whole, self._ledger.roster)):
            return None
        self._published, key = current, scheduler.version // _ROUNDS_A_SKETCH
        facts = {"version": scheduler.version, "progress": scheduler.progress}
        heading = Parcel({**facts, "departed": list(self._global.departed)})
        random = generator(settings.seed, self._me, scheduler.version, "rounding")
        weights = cache(partial(quantise, belief, settings.quantisation, random))
        answer = self._ledger.server()
        return Publication(
            announced.pack() | pack_sketch(self._sketch(key), belief.floor) | self._ledger.digest(),
            lambda neighbour, request: heading | weights() | answer(request).under("ledger"),
        )

    def _sketch(self, key: int) -> MeanField:
        if self._sketched is not self._belief:
            self._sketched, self._sketches = self._belief, {}
        if key not in self._sketches:
            self._sketches[key] = self._belief.sketch(self._settings.seed, key)
        return self._sketches[key]

    def observe(self, round: Round, summaries: Mapping[str, Parcel]) -> None:
        peers = {}
        for name, summary in summaries.items():
            # An invalid summary is reported by `appraise`.
            with suppress(InvalidParcel):
                peers[name] = PeerProgress.unpack(summary)
        self._scheduler.observe(round.reachable, summaries.keys(), peers)

    def appraise(self, neighbour: str, summary: Parcel) -> Appraisal | None:
        scheduler, announced = self._scheduler, PeerProgress.unpack(summary)
        if not scheduler.is_due() or not (
            self._ledger.has_news(neighbour, summary) or scheduler.has_news(neighbour)
        ):
            return None
        # The whole belief is at hand, so it can be compared on whatever coordinates were sent.
        own = self._sketch(announced.version // _ROUNDS_A_SKETCH)
        kl = own.kl(unpack_sketch(summary, self._belief)) * self._belief.blocks.size / len(own.mean)
        return Appraisal(kl, scheduler.age(neighbour) * scheduler.share(neighbour))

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
        scheduler, unfinished = self._scheduler, self._scheduler.progress < 1
        pooled: list[str] = []
        for name, payload in heard.items():
            self._ledger.merge(payload.records, name)
            self._refresh_statistics()
            # Weights that were trained on a departed site's rows must not come back in.
            usable = payload.version > 0 and payload.departed == self._global.departed
            share = scheduler.share(name, pooled) if usable else 0.0
            if share:
                self._belief = self._rescaled(self._belief).pooled(payload.belief, share)
                self._has_weights = True
                pooled.append(name)
            scheduler.record_pooling(name, payload.version, payload.progress, share)
        self._must_train |= unfinished or scheduler.progress < 1
        if self._has_weights and (heard or self._has_trained or self._served is None):
            self._serve()

    def _serve(self) -> None:
        """Polynomial-decay averaging of the pooled beliefs, each biased to one neighbour's rows."""
        self._averaged += 1
        renewal = max(_RECENCY / (_RECENCY + self._averaged - 1), _LEAST_RENEWAL)
        belief = self._rescaled(self._belief)
        self._served = belief if self._served is None else self._served.averaged(belief, renewal)
        self._posterior, self._has_trained = None, False

    def has_work(self, round: Round) -> bool:
        # The last round has to end, for its training to be served, even with nobody to hear.
        last = self._has_trained and self._has_weights and not self._scheduler.expects_news()
        return (last or self._has_rounds_left()) and self._scheduler.is_due()

    def status(self) -> Status:
        notes = []
        if self._me in self._global.departed:
            notes.append(f"{self._me} has withdrawn or been removed, and its rows are not used")
        if self._diverged:
            notes.append(f"training diverges at {self._me}, so its last round was left out")
        return Status(
            rows=self._rows_in_use,
            missing=self._ledger.missing,
            pending=self._has_rounds_left() or self._diverged,
            agreement=f"{self._ledger.whole:016x}",
            left_out={"min_rows": len(self._waiting)} if len(self._waiting) else {},
            quality={"progress": self._scheduler.progress, "weight_sd": self._typical_sd()},
            notes=tuple(notes),
        )

    def _typical_sd(self) -> float:
        precision = self._sketch(self._scheduler.version // _ROUNDS_A_SKETCH).precision
        return float(np.mean(precision**-0.5))

    def posterior(self) -> Posterior | None:
        if self._served is None and self._has_weights:
            return self._trainer.posterior(self._rescaled(self._belief), self._global.scaler)
        if self._posterior is None and self._served is not None:
            self._posterior = self._trainer.posterior(self._served, self._global.scaler)
        return self._posterior

    def state(self) -> Parcel:
        facts = {"version": self._scheduler.version, "progress": self._scheduler.progress}
        return (
            Parcel({**facts, "averaged": self._averaged, "round": self._round})
            | (self._served or self._belief).pack()
            | self._ledger.pack().under("ledger")
            | self._trainer.state().under(_TRAINER_KEY)
        )

    def restore(self, state: Parcel) -> None:
        """Training goes on from the served average, so a checkpoint holds one set of weights."""
        belief, progress = self._belief.unpack(state), _progress(state)
        version, averaged = state.fact("version", int), state.fact("averaged", int)
        round_number = state.fact("round", int)
        ledger = Ledger(self._ledger.roster, self._check)
        ledger.restore(state.part("ledger"))
        self._trainer.restore(state.part(_TRAINER_KEY))
        self._ledger = ledger
        self._global = GlobalStatistics.of(self._ledger, self._trainer.encoding)
        self._ledger_hash = None
        self._belief, self._averaged = self._rescaled(belief), max(averaged, 0)
        self._served, self._posterior = self._belief if self._averaged else None, None
        self._round = round_number
        self._scheduler.resume(max(version, 0), progress, self._ledger.roster.neighbours)
        self._must_train, self._has_weights = progress < 1, self._averaged > 0
        self._refresh_statistics()


def _progress(parcel: Parcel) -> float:
    if not 0 <= (progress := parcel.fact("progress", float)) <= 1:
        raise InvalidParcel("progress is not between 0 and 1")
    return progress
