"""`baygo` for neural models: train a body, adopt one, fit its last layer, and again for new rows.

A generation trains from the initial weights, so it ends as if its rows had always been there. Once
every site has finished, the largest offers its body, and whoever holds that stops training. Any
change of rows after that, or a departure at any time, starts the next generation. A long
first one is interrupted for previews: the body as it stands, with a rough fit of its last layer.
"""

from __future__ import annotations

from math import ceil
from threading import Event

from peer.algorithms.neural.adoption import Adoption, Fitting, generation_in
from peer.algorithms.neural.clearance import Clearance
from peer.algorithms.neural.models import Models
from peer.algorithms.neural.rule import TemperedRule, TemperedSettings
from peer.algorithms.neural.statistics import SharedStatistics
from peer.algorithms.neural.status import status_of
from peer.algorithms.neural.validation import SharedScores
from peer.algorithms.rule import (
    Appended,
    Publication,
    Reload,
    Round,
    Status,
    StreamInstruction,
)
from peer.beliefs.parcel import Parcel
from peer.beliefs.tempered import Tempered
from peer.data.rows import Rows
from peer.membership.members import Roster
from peer.models.neural.last_layer.features import LinearLayer
from peer.models.neural.last_layer.refitting import Refitting
from peer.models.neural.local_trainer import LocalTrainer
from peer.models.posterior import Posterior
from peer.totals.masking.sites import Pledge

_SCORINGS = 10  # in a schedule
_TRAINER_KEY = "pupil"  # as checkpoints store it


class Generations:
    """What an agent does by itself. `scope` names the study if the totals are masked."""

    def __init__(
        self,
        trainer: LocalTrainer,
        refitting: Refitting,
        statistics: SharedStatistics,
        settings: TemperedSettings,
        scope: str | None,
    ) -> None:
        self._trainer, self._refitting, self._settings = trainer, refitting, settings
        self._statistics, self._scope = statistics, scope
        self._me = statistics.ledger.roster.me
        self._validation = SharedScores(statistics.ledger.roster, bool(trainer.encoding.classes))
        self._models = Models(trainer, refitting, statistics, scope)
        self._probed: LinearLayer | None = None
        self._has_probed = False
        self._cleared: tuple[object, Clearance] = None, Clearance()
        self._replacing: Event | None = None
        self._subject, self._departed = statistics.subject, statistics.pooled.departed
        self._rounds = 0  # of training, in all generations
        self._updated_after: object = self  # the finished model at the time of the last update
        self._reachable: tuple[str, ...] = statistics.ledger.roster.neighbours
        self._begin(0)

    def _begin(self, generation: int) -> None:
        self._generation, self._first_round = generation, self._rounds
        # None once a body has been adopted.
        self._training: TemperedRule | None = self._new_training()
        self._weights: Publication | None = None
        self._provisional: tuple[Tempered, Posterior] | None = None
        self._is_format_1 = False  # finished in that format, so it stays as it was
        self._has_scored = False
        self._given_up: int | None = None  # the key of a preview that training no longer waits for
        self._validation.restart()

    def _new_training(self) -> TemperedRule:
        return TemperedRule(self._trainer, self._statistics, self._settings)

    def _follow(self, generation: int = 0) -> None:
        """Brings the generation and its phase in line with the rows, and with a neighbour's."""
        statistics, models = self._statistics, self._models
        statistics.refresh()
        changed, self._subject = statistics.subject != self._subject, statistics.subject
        left, self._departed = (
            statistics.pooled.departed != self._departed,
            statistics.pooled.departed,
        )
        models.drop_departed()
        if left or not (self._training or self._is_adopted):
            generation = max(generation, self._generation + 1)
        generation = max(generation, models.adoption.generation if models.adoption else 0)
        if generation > self._generation:
            self._begin(generation)
        elif changed and self._training:
            self._training.note_new_rows()
            self._validation.restart()
            self._is_format_1 = False
        if self._is_adopted:
            self._training = self._weights = None

    @property
    def _is_current(self) -> bool:
        """Whether the newest adoption is of this generation and these rows."""
        adoption = self._models.adoption
        return adoption is not None and adoption.heading[:2] == [self._generation, self._subject]

    @property
    def _is_adopted(self) -> bool:
        adoption = self._models.adoption
        return adoption is not None and self._is_current and not adoption.preview

    @property
    def _is_paused(self) -> bool:
        """Training gives way to a preview, whose every hop would otherwise wait for a round."""
        is_open = self._is_current and not (self._is_adopted or self._models.is_finished)
        return is_open and self._given_up != self._models.version[0]

    def _note_reachable(self, round: Round) -> None:
        """A preview needs every site, but training must go on without one that is down."""
        self._reachable, models = round.reachable, self._models
        if self._is_paused and models.fitting and models.adoption:
            is_cut = not set(round.reachable) >= set(self._statistics.ledger.roster.neighbours)
            abstains = self._me in models.adoption.sites and not self._fitting
            if is_cut or abstains or models.fitting.problem:
                self._given_up = models.adoption.key

    @property
    def _clearance(self) -> Clearance:
        statistics, pledge = self._statistics, self._models.pledge
        adoption = self._models.adoption
        adopted = adoption.layer if adoption and self._is_current else None
        known = statistics.subject, statistics.ledger.missing, pledge, adopted
        if self._cleared[0] != known:
            given = statistics, pledge, bool(self._scope), adopted
            self._cleared = known, Clearance.of(self._probed, *given)
        return self._cleared[1]

    @property
    def _layer(self) -> LinearLayer | None:
        return self._clearance.layer

    @property
    def _is_frozen(self) -> bool:
        return self._layer is not None and self._layer.is_all_that_is_trained

    @property
    def _body(self) -> TemperedRule | None:
        """The training under way, unless the last layer is all that there is to learn."""
        return None if self._is_frozen or self._statistics.source.refusal else self._training

    @property
    def _served(self) -> Tempered | None:
        """Under a frozen body too, since format 1 trained that model in rounds."""
        return self._training.served() if self._training else None

    @property
    def _is_busy(self) -> bool:
        return self._body is not None and self._body.has_rounds_left() and not self._is_paused

    @property
    def _has_finished_training(self) -> bool:
        missing = set(self._statistics.ledger.missing)
        clearance = self._clearance
        if clearance.awaits_members or clearance.obstacle or self._statistics.source.refusal:
            return False
        return self._body.is_finished if self._body else missing.isdisjoint(self._reachable)

    @property
    def _may_update(self) -> bool:
        """New rows restart training, so a site adds some once a model, or when they double."""
        statistics, models = self._statistics, self._models
        is_blocked = self._is_adopted and models.fitting is not None and models.fitting.problem
        is_turn = self._updated_after is not models.final or is_blocked or self._clearance.obstacle
        has_doubled = len(statistics.source.ready) >= len(statistics.rows)
        return statistics.has_update and bool(is_turn or has_doubled)

    def instruct(self, instruction: StreamInstruction) -> None:
        statistics = self._statistics
        if isinstance(instruction, Reload):
            statistics.reload(instruction.key)
            self._refitting.drop_features(lasting=True)
            for rows in instruction.rows:
                self.instruct(rows)
            self._replacing = instruction.replacing
        elif isinstance(instruction, Rows | Appended):
            statistics.source.add(
                instruction if isinstance(instruction, Rows) else instruction.rows
            )
        elif isinstance(instruction, Roster):
            for ledger in (statistics.ledger, self._validation.ledger, self._models.fitting):
                if ledger:
                    ledger.set_roster(instruction)
            self._follow()
        else:
            statistics.ledger.withdraw()
            self._refitting.drop_features(lasting=True)
            self._follow()

    def _take_rows(self) -> None:
        statistics = self._statistics
        statistics.judge(is_ordered=self._replacing is not None)
        while self._may_update:
            if len(statistics.rows):
                self._updated_after = self._models.final
            statistics.release()
            self._write()
        self._write()
        replacing = None if statistics.source.refusal else self._replacing
        # Other rows may have the same statistics, and the weights must forget the old ones.
        self._follow(self._generation + 1 if replacing else 0)
        if replacing:
            replacing.set()
            self._replacing = None

    def _write(self) -> None:
        statistics = self._statistics
        statistics.write(self._clearance.must_pass_alone)
        statistics.refresh()
        if len(statistics.rows) and not self._has_probed:
            self._probed = layer = self._refitting.last_layer(
                statistics.rows, statistics.pooled.scaler
            )
            self._has_probed, self._cleared = True, (None, Clearance())
            if layer:
                statistics.expect_sums(layer.module.in_features, layer.is_all_that_is_trained)

    def adapt(self, round: Round) -> int:
        self._note_reachable(round)
        self._take_rows()
        processed = self._train(round)
        if self._training:
            self._validation.write(self._generation, self._subject, self._has_finished_training)
            self._propose()
        if fitting := self._fitting:
            fitting.contribute()
        self._models.route(round.reachable)
        statistics = self._statistics
        if self._is_frozen and len(statistics.rows) and self._me in self._models.pledge.sites:
            statistics.source.tighten(statistics.sums_guard)
        return processed

    @property
    def _fitting(self) -> Fitting | None:
        """The stages to which this site adds. It must hold the rows of its record."""
        has_sums = self._models.adoption and self._models.adoption.layer
        is_barred = self._statistics.source.refusal or (has_sums and self._clearance.abstains)
        return self._models.fitting if self._is_current and not is_barred else None

    def _train(self, round: Round) -> int:
        body, statistics, limit = self._body, self._statistics, self._settings.budget.rounds
        if body is None or self._is_paused:
            return 0
        done, is_busy = self._rounds - self._first_round, body.has_rounds_left()
        held = statistics.held_out
        is_due = done % ceil(body.length / _SCORINGS) == 0 if is_busy else not self._has_scored
        self._has_scored = not is_busy
        if is_due and (served := body.served()):
            if len(held):
                given = statistics.pooled.scaler, statistics.rows, held
                self._validation.own = self._refitting.scores(served, *given)
            self._validation.write(self._generation, self._subject, False)
            self._validation.note_loss()
        if limit and not is_busy:
            return 0
        self._rounds, self._is_format_1 = self._rounds + is_busy, self._is_format_1 and not is_busy
        return body.adapt(Round(done + 1, round.reachable), held, self._validation.is_improving)

    def _propose(self) -> None:
        statistics, layer = self._statistics, self._clearance.fitted
        if statistics.leader != self._me:
            return
        if not (self._validation.unfinished(statistics.sizes) or self._is_format_1):
            body, preview = self._served or self._trainer.prior(), 0
        elif self._body and (preview := self._preview_due):
            body = self._body.belief  # the served average lags this early
        else:
            return
        earlier = self._models.pledge if self._is_frozen else Pledge()
        given = self._generation, statistics, earlier, self._clearance.left_out if layer else ()
        self._models.adopt(Adoption.of(body, layer, *given, preview))
        self._follow()

    @property
    def _preview_due(self) -> int:
        """Its number, or 0. One is of use only until some model has been finished."""
        models = self._models
        if not (self._body and self._layer) or models.final or self._statistics.ledger.missing:
            return 0
        # None is repeated for new rows: two totals of nearly one body would differ by just those.
        adoption = models.adoption
        held = adoption.preview if adoption and adoption.generation == self._generation else 0
        return due if (due := self._body.previews_due) > held else 0

    def status(self) -> Status:
        return status_of(
            self._statistics,
            self._models,
            self._validation,
            self._body,
            self._clearance,
            is_adopted=self._is_adopted,
            is_paused=self._is_paused,
            is_format_1=self._is_format_1,
            rounds=self._rounds,
        )

    def posterior(self) -> Posterior | None:
        """The last finished model or, until there is one, the body as it stands."""
        finished = self._models.answering(self._body)
        if finished and not self._is_format_1:
            return finished.posterior()
        adoption, scaler = self._models.adoption, self._statistics.pooled.scaler
        body = self._served
        if adoption and self._is_adopted and adoption.body.fisher_scale:
            body = adoption.body
        if body and not (self._provisional and self._provisional[0] is body):
            self._provisional = body, self._trainer.posterior(body, scaler)
        return self._provisional[1] if self._provisional else None

    def state(self) -> Parcel:
        facts = {"generation": self._generation, "first": self._first_round, "total": self._rounds}
        more = {"limit": self._settings.budget.rounds, "format_1": self._is_format_1}
        return (
            Parcel(facts | more)
            | self._statistics.pack().under("ledger")
            | self._trainer.state().under(_TRAINER_KEY)
            | self._models.pack().under("model")
            | (self._training.state() if self._training else Parcel())
        )

    def restore(self, state: Parcel) -> None:
        limit = self._settings.budget.rounds
        if "generation" not in state.facts:
            rounds = state.fact("round", int)
            is_finished = rounds >= limit if limit else state.fact("progress", float) >= 1
            facts = {"generation": 0, "first": 0, "total": rounds, "limit": limit}
            state |= Parcel(facts | {"format_1": is_finished})
        generation, first = generation_in(state), state.fact("first", int)
        rounds, is_format_1 = state.fact("total", int), state.fact("format_1", bool)
        statistics = self._statistics.restored(state.part("ledger"))
        models = Models(self._trainer, self._refitting, statistics, self._scope)
        models.restore(state.part("model"))
        training = None
        if "version" in state.facts:
            training = TemperedRule(self._trainer, statistics, self._settings)
            training.restore(state)
        self._trainer.restore(state.part(_TRAINER_KEY))
        self._statistics, self._models, self._training = statistics, models, training
        self._subject, self._departed = statistics.subject, statistics.pooled.departed
        self._generation, self._first_round, self._rounds = generation, first, rounds
        self._is_format_1, self._has_probed = is_format_1, False
        if is_format_1 and statistics.leader and (body := self._served):
            # Rounded as any adopted body, it answers once training starts again.
            models.keep(Adoption.of(body, None, generation, statistics, Pledge()))
        # A finished run that is given other `rounds` trains again.
        self._follow(generation + (not training and state.facts.get("limit") != limit))
