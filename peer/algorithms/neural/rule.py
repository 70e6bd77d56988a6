"""Training a network from its initial weights: local steps, then log-linear pooling with one peer.

It has the methods of a `Rule`, and `NeuralRule` calls them.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from math import inf

import numpy as np

from peer.algorithms.neural.budget import Budget
from peer.algorithms.neural.quantised import dequantise, pack_sketch, quantise, unpack_sketch
from peer.algorithms.neural.scheduler import PeerProgress, RoundScheduler
from peer.algorithms.neural.statistics import SharedStatistics
from peer.algorithms.rule import Appraisal, Publication, Round
from peer.beliefs.meanfield import MeanField
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.beliefs.tempered import TEMPERING, Tempered
from peer.models.neural.local_trainer import Diverged, LocalTrainer, RoundInput
from peer.seeds import generator

_ROUNDS_A_SKETCH = 16
_TRAINING_SEED = "lesson"  # a label of the random stream: another would change seeded runs
# The served average gives the newest of k beliefs a weight of 4 / (k + 3), down to a floor.
_RECENCY, _LEAST_RENEWAL = 4, 0.2
# The progress at which the schedule waits for the validation loss to stop falling.
HOLD = 0.5
# The schedule is set back to this progress when rows arrive at any site.
_EARLY = 0.1
# The progress at each preview. The body is of use long before the sites' own last layers agree.
PREVIEWS = (1 / 32, 1 / 4)


@dataclass(frozen=True)
class TemperedSettings:
    budget: Budget
    tempering: float
    quantisation: float
    seed: int


@dataclass(frozen=True)
class Weights:
    belief: Tempered
    version: int
    progress: float
    subject: int  # the sender's, as in `SharedStatistics`


class TemperedRule:
    def __init__(
        self, trainer: LocalTrainer, statistics: SharedStatistics, settings: TemperedSettings
    ) -> None:
        self.diverged = False
        self._trainer, self._statistics, self._settings = trainer, statistics, settings
        self._me = statistics.ledger.roster.me
        self._scheduler = RoundScheduler(self._me)
        self._round = 0
        self._published: PeerProgress | None = None
        self._sketches: dict[int, MeanField] = {}
        self._sketched: Tempered | None = None
        self.belief = trainer.prior()
        self._served: Tempered | None = None
        self._averaged = 0
        self._has_weights = False
        self._has_trained = False  # since it last served
        trainer.forget()
        self.note_new_rows()

    def note_new_rows(self) -> None:
        """After any site's rows have changed."""
        scheduler, statistics = self._scheduler, self._statistics
        scheduler.rows = statistics.sizes.get(self._me, 0)
        scheduler.progress = min(scheduler.progress, _EARLY)
        self._must_train = True

    @property
    def progress(self) -> float:
        return self._scheduler.progress

    @property
    def length(self) -> float:
        """Of the schedule, in rounds, unless it is held."""
        budget, roster = self._budget, self._statistics.ledger.roster
        members, neighbours = len(roster.members), len(roster.neighbours)
        return budget.rounds or budget.length(self._largest, members, neighbours)

    @property
    def previews_due(self) -> int:
        is_worth = self.progress < HOLD and self._budget.affords_preview(self._largest, self.length)
        return bisect(PREVIEWS, self.progress) if is_worth else 0

    @property
    def _largest(self) -> int:
        return max(self._statistics.pooled.largest, self._scheduler.largest())

    @property
    def _budget(self) -> Budget:
        budget, rows = self._settings.budget, self._statistics.pooled.rows
        is_led = self._scheduler.is_led(self._largest, rows)
        return replace(budget, exchange=inf) if is_led else budget

    def adapt(self, round: Round, held_out: np.ndarray, is_improving: bool) -> int:
        """`held_out` are the positions of the site's validation rows."""
        scheduler, budget = self._scheduler, self._budget
        statistics, own = self._statistics.pooled, self._statistics.own
        self._round = round.number
        # Training waits for the neighbours' records, which set its scales, for a round each.
        is_early = round.number <= len(round.reachable) and (
            round.number == 1 or not {*round.reachable}.isdisjoint(self._statistics.ledger.missing)
        )
        if not (budget.rounds or (self._must_train and not is_early)):
            return 0
        largest, length = self._largest, self.length
        progress = (round.number - 1) / length if budget.rounds else scheduler.progress
        # Its record may count rows that are not at hand.
        steps = budget.steps_of(scheduler.rows, largest) if len(self._statistics.rows) else 0
        self.belief = self._rescaled(self.belief)
        if steps:
            random = generator(self._settings.seed, self._me, scheduler.version, _TRAINING_SEED)
            adjustment = statistics.logit_adjustment(own, progress)
            begun, scaler = min(progress, 1 - 1 / length), statistics.scaler
            rows, total = self._statistics.rows, statistics.rows
            given = RoundInput(rows, held_out, scaler, steps, begun, total, adjustment, random)
            try:
                self.belief, self.diverged = self._trainer.train(self.belief, given), False
            except Diverged:
                self.diverged = True
        # The margin keeps rounding error from adding a round.
        reached = progress + 1 / length + 1e-12
        is_held = is_improving and progress <= HOLD and budget.rounds is None
        scheduler.advance(min(reached, HOLD) if is_held else reached)
        self._must_train, self._has_trained = False, True
        self._has_weights |= scheduler.rows > 0
        return steps * budget.batch

    def _rescaled(self, belief: Tempered) -> Tempered:
        return replace(belief, fisher_scale=TEMPERING * self._statistics.pooled.rows)

    def has_rounds_left(self) -> bool:
        """A site without rows joins in, as a relay, once it has heard something."""
        rounds = self._settings.budget.rounds
        unfinished = self._round < rounds if rounds else self._scheduler.progress < 1
        return unfinished and (self._scheduler.rows > 0 or self._has_weights)

    def publish(self) -> Publication | None:
        scheduler, belief, settings = self._scheduler, self.belief, self._settings
        announced = scheduler.announcement(self.has_rounds_left())
        if self._published == announced:
            return None
        self._published, key = announced, scheduler.version // _ROUNDS_A_SKETCH
        facts = {"version": scheduler.version, "progress": scheduler.progress}
        heading = Parcel({**facts, "subject": self._statistics.subject})
        random = generator(settings.seed, self._me, scheduler.version, "rounding")
        weights = cache(partial(quantise, belief, settings.quantisation, random))
        return Publication(
            announced.pack() | pack_sketch(self._sketch(key), belief.floor),
            lambda neighbour, request: heading | weights(),
        )

    def _sketch(self, key: int) -> MeanField:
        if self._sketched is not self.belief:
            self._sketched, self._sketches = self.belief, {}
        if key not in self._sketches:
            self._sketches[key] = self.belief.sketch(self._settings.seed, key)
        return self._sketches[key]

    def observe(self, round: Round, summaries: Mapping[str, Parcel]) -> None:
        peers = {}
        for name, summary in summaries.items():
            # An invalid summary is reported by `appraise`.
            with suppress(InvalidParcel):
                peers[name] = summary.as_read_by(PeerProgress.unpack)
        self._scheduler.observe(round.reachable, summaries.keys(), peers)

    def appraise(self, neighbour: str, summary: Parcel, has_records: bool) -> Appraisal | None:
        """`has_records` says that the neighbour has news of some site's rows."""
        scheduler, announced = self._scheduler, summary.as_read_by(PeerProgress.unpack)
        if not scheduler.is_due() or not (has_records or scheduler.has_news(neighbour)):
            return None
        # The whole belief is at hand, so it can be compared on whatever coordinates were sent.
        own = self._sketch(announced.version // _ROUNDS_A_SKETCH)
        kl = own.kl(unpack_sketch(summary, self.belief)) * self.belief.blocks.size / len(own.mean)
        return Appraisal(kl, scheduler.age(neighbour) * scheduler.share(neighbour))

    def request(self, neighbour: str, summary: Parcel) -> Parcel:
        return Parcel({"weights": True} if summary.as_read_by(PeerProgress.unpack).version else {})

    def read(self, neighbour: str, parcel: Parcel) -> Weights:
        version, subject = parcel.fact("version", int), parcel.fact("subject", int)
        return Weights(dequantise(parcel, self.belief), version, _progress(parcel), subject)

    def combine(self, round: Round, heard: Mapping[str, Weights]) -> None:
        scheduler, unfinished = self._scheduler, self._scheduler.progress < 1
        pooled: list[str] = []
        for name, payload in heard.items():
            share = scheduler.share(name, pooled) if payload.version > 0 else 0.0
            if share:
                self.belief = self._rescaled(self.belief).pooled(payload.belief, share)
                self._has_weights = True
                pooled.append(name)
            is_current = payload.subject == self._statistics.subject
            progress = payload.progress if is_current else min(payload.progress, _EARLY)
            scheduler.record_pooling(name, payload.version, progress, share)
        self._must_train |= unfinished or scheduler.progress < 1
        if self._has_weights and (heard or self._has_trained or self._served is None):
            self._serve()

    def _serve(self) -> None:
        """Polynomial-decay averaging of the pooled beliefs, each biased to one neighbour's rows."""
        self._averaged += 1
        renewal = max(_RECENCY / (_RECENCY + self._averaged - 1), _LEAST_RENEWAL)
        belief = self._rescaled(self.belief)
        self._served = belief if self._served is None else self._served.averaged(belief, renewal)
        self._has_trained = False

    def has_work(self, round: Round) -> bool:
        # The last round has to end, for its training to be served, even with nobody to hear.
        last = self._has_trained and self._has_weights and not self._scheduler.expects_news()
        return (last or self.has_rounds_left()) and self._scheduler.is_due()

    @property
    def is_finished(self) -> bool:
        """Whether this agent and its neighbours have had their rounds, and it serves the last."""
        is_busy = self.has_rounds_left() or self._has_trained or self._scheduler.expects_news()
        return self._served is not None and not (is_busy or self.diverged)

    def typical_sd(self) -> float:
        precision = self._sketch(self._scheduler.version // _ROUNDS_A_SKETCH).precision
        return float(np.mean((precision * (self._settings.tempering / TEMPERING)) ** -0.5))

    def served(self) -> Tempered | None:
        if self._served is None and self._has_weights:
            return self._rescaled(self.belief)
        return self._served

    def state(self) -> Parcel:
        facts = {"version": self._scheduler.version, "progress": self._scheduler.progress}
        return (
            Parcel({**facts, "averaged": self._averaged, "round": self._round})
            | (self._served or self.belief).pack()
        )

    def restore(self, state: Parcel) -> None:
        """Training goes on from the served average, so a checkpoint holds one set of weights."""
        belief, progress = self.belief.unpack(state), _progress(state)
        version, averaged = state.fact("version", int), state.fact("averaged", int)
        round_number = state.fact("round", int)
        self.belief, self._averaged = self._rescaled(belief), max(averaged, 0)
        self._served = self.belief if self._averaged else None
        self._round = round_number
        neighbours = self._statistics.ledger.roster.neighbours
        self._scheduler.resume(max(version, 0), progress, neighbours)
        self._must_train, self._has_weights = progress < 1, self._averaged > 0


def _progress(parcel: Parcel) -> float:
    if not 0 <= (progress := parcel.fact("progress", float)) <= 1:
        raise InvalidParcel("progress is not between 0 and 1")
    return progress
