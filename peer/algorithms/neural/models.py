"""The models that an agent holds: the newest adopted body, and the last one that was finished."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial

from peer.algorithms.neural.adoption import Adoption, Fitting
from peer.algorithms.neural.rule import HOLD, PREVIEWS, TemperedRule
from peer.algorithms.neural.statistics import SharedStatistics
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.models.neural.body_scores import BodyScores
from peer.models.neural.last_layer.refitting import Refitting
from peer.models.neural.last_layer.stages import LastLayerFit
from peer.models.neural.local_trainer import LocalTrainer
from peer.models.neural.validation import ScoreSums
from peer.models.posterior import Posterior
from peer.totals.ledger import Delivery
from peer.totals.masking.sites import Pledge, read_pledge


@dataclass(frozen=True)
class Finished:
    adoption: Adoption
    state: Parcel  # the final one of its stages; empty for a model of format 1
    posterior: Callable[[], Posterior]
    scores: ScoreSums


@dataclass(frozen=True)
class ModelDelivery:
    """What a neighbour has sent: a later adoption, or news of the stages of the one held."""

    adoption: Adoption | None = None
    stages: Delivery | None = None


class Models:
    """They spread by gossip. `scope` names the study if the totals are masked."""

    def __init__(
        self,
        trainer: LocalTrainer,
        refitting: Refitting,
        statistics: SharedStatistics,
        scope: str | None,
    ) -> None:
        self.adoption: Adoption | None = None
        self.fitting: Fitting | None = None
        self.finished: Finished | None = None
        self.pledge = Pledge()  # the sites that any total has had. It outlasts the models.
        self._pledged: Adoption | None = None
        self._trainer, self._refitting, self._statistics = trainer, refitting, statistics
        self._scope, self._prior = scope, trainer.prior()

    def _computation(self, adoption: Adoption) -> LastLayerFit | None:
        if adoption.layer is None:
            return None
        given = *adoption.layer, adoption.body, adoption.scaler, adoption.rows
        statistics = self._statistics
        floors = statistics.min_rows, statistics.rows_needed(adoption.layer.subspace.size)
        fit = self._refitting.computation(*given, *floors, lambda: statistics.rows)
        return replace(fit, is_rough=adoption.preview > 0)

    def _unpack(self, parcel: Parcel) -> Adoption:
        adoption = Adoption.unpack(parcel, self._prior, self._trainer.encoding)
        self._computation(adoption)
        return adoption

    def _fitting(self, adoption: Adoption) -> Fitting:
        statistics, roster = self._statistics, self._statistics.ledger.roster
        if computation := self._computation(adoption):
            return Fitting(adoption, computation, roster, self._scope)

        def scores() -> ScoreSums:
            given = adoption.body, adoption.scaler, statistics.rows, statistics.held_out
            return self._refitting.scores(*given)

        # In the open, like the same rows' scores in training.
        return Fitting(adoption, BodyScores(scores), roster, None)

    def _finish(self, adoption: Adoption, state: Parcel) -> Finished:
        body, scaler = adoption.body, adoption.scaler
        if (computation := self._computation(adoption)) is None:
            plain = cache(partial(self._trainer.posterior, body, scaler))
            scores = ScoreSums.unpack(state) if state.facts else ScoreSums()
            return Finished(adoption, state, plain, scores)
        layer, weights, scores = computation.result(state)
        posterior = cache(partial(self._refitting.posterior, body, scaler, layer, weights))
        return Finished(adoption, state, posterior, scores)

    def adopt(self, adoption: Adoption) -> None:
        self.adoption, self.fitting = adoption, self._fitting(adoption)
        self._extend_pledge(adoption.earlier)
        self.note_result()

    def _extend_pledge(self, more: Pledge) -> None:
        pairs = zip(self.pledge, more, strict=True)
        self.pledge = Pledge(*(tuple(sorted({*old, *new})) for old, new in pairs))

    def keep(self, adoption: Adoption) -> None:
        """A body without a last layer becomes the finished model, at this agent alone."""
        self.finished = self._finish(adoption, Parcel())

    def note_result(self) -> None:
        if self.adoption is None or self.fitting is None:
            return
        adoption, held, stage = self.adoption, self.finished, self.fitting.stages.stage
        # Past the first total, which only counts, no site can be missing from the stages.
        if adoption.layer and stage.number and self._pledged is not adoption:
            statistics, self._pledged = self._statistics, adoption
            sites = (name for name in adoption.sites if name in statistics.sizes)
            self._extend_pledge(Pledge(adoption.sites, (*filter(statistics.objection_to, sites),)))
        if not stage.final or (adoption.preview and self.final):
            return
        if not (held and held.adoption is adoption and held.state is stage.state):
            self.finished = self._finish(adoption, stage.state)
            self._refitting.drop_features(lasting=False)

    @property
    def final(self) -> Finished | None:
        """The finished model, unless it is a preview."""
        return self.finished if self.finished and not self.finished.adoption.preview else None

    def answering(self, body: TemperedRule | None) -> Finished | None:
        """The finished model, unless it is an early preview that training has left far behind."""
        finished = self.finished
        is_early = finished and 0 < finished.adoption.preview < len(PREVIEWS)
        return None if is_early and (body is None or body.progress >= HOLD) else finished

    @property
    def is_finished(self) -> bool:
        """Whether the newest adoption has its last layer, or else its scores."""
        return self.fitting is not None and self.fitting.stages.stage.final

    def drop_departed(self) -> None:
        """Weights cannot unlearn a site's rows, so no model from before it left may stay."""
        departed = self._statistics.pooled.departed
        if self.adoption and self.adoption.departed != departed:
            self.adoption = self.fitting = None
        if self.finished and self.finished.adoption.departed != departed:
            self.finished = None

    def route(self, reachable: Collection[str]) -> None:
        if self.fitting:
            self.fitting.stages.route(reachable)
            self.note_result()

    @property
    def version(self) -> tuple[int, int]:
        key = self.adoption.key if self.adoption else 0
        return key, self.fitting.stages.version if self.fitting else 0

    def digest(self) -> Parcel:
        if self.adoption is None:
            return Parcel()
        facts = {"adoption": self.adoption.heading, "departed": list(self.adoption.departed)}
        return Parcel(facts) | (self.fitting.stages.digest() if self.fitting else Parcel())

    def _is_later(self, heading: list[int], departed: tuple[str, ...]) -> bool:
        def rank(generation: int, subject: int, *rest: int) -> tuple[int, ...]:
            return generation, subject == self._statistics.subject, *rest

        is_later = self.adoption is None or rank(*heading) > rank(*self.adoption.heading)
        return is_later and departed == self._statistics.pooled.departed

    def has_later(self, digest: Parcel) -> bool:
        if "adoption" not in digest.facts:
            return False
        if list(map(type, heading := digest.fact("adoption", list))) != [int] * 4:
            raise InvalidParcel("it names no adoption")
        return self._is_later(heading, digest.names("departed"))

    def _shared(self, parcel: Parcel) -> Fitting | None:
        """The stages, if the parcel is about them."""
        is_same = self.adoption and parcel.facts.get("adoption") == self.adoption.heading
        return self.fitting if is_same else None

    def has_news_of_stages(self, neighbour: str, digest: Parcel) -> bool:
        fitting = self._shared(digest)
        return fitting is not None and fitting.stages.has_news(neighbour, digest)

    def request(self, neighbour: str, digest: Parcel) -> Parcel:
        if self.has_later(digest):
            return Parcel({"body": True})
        if self.fitting and self.has_news_of_stages(neighbour, digest):
            return self.fitting.request(digest) | Parcel({"adoption": digest.facts["adoption"]})
        return Parcel()

    def server(self) -> Callable[[Parcel], Parcel]:
        adoption, stages = self.adoption, self.fitting and self.fitting.server()

        def answer(request: Parcel) -> Parcel:
            if adoption and "body" in request.facts:
                return adoption.parcel.under("body")
            if adoption and stages and request.facts.get("adoption") == adoption.heading:
                return stages(request) | Parcel({"adoption": adoption.heading})
            return Parcel()

        return answer

    def read(self, parcel: Parcel) -> ModelDelivery:
        if (body := parcel.part("body")).facts:
            return ModelDelivery(self._unpack(body))
        fitting = self._shared(parcel)
        stages = fitting.stages.read(fitting.completed(parcel)) if fitting else None
        return ModelDelivery(None, stages)

    def merge(self, delivery: ModelDelivery, sender: str) -> None:
        if (adoption := delivery.adoption) and self._is_later(adoption.heading, adoption.departed):
            self.adopt(adoption)
        elif delivery.stages and self.fitting:
            self.fitting.stages.merge(delivery.stages, sender)
            self.note_result()

    def pack(self) -> Parcel:
        whole = self.adoption.parcel.under("body") if self.adoption else Parcel()
        whole |= Parcel({"pledge": self.pledge.header})
        if self.fitting:
            whole |= self.fitting.stages.pack().under("stages")
        if (finished := self.finished) and finished.adoption is not self.adoption:
            whole |= finished.adoption.parcel.under("finished") | finished.state.under("layer")
        return whole

    def restore(self, state: Parcel) -> None:
        """Raises InvalidParcel."""
        if state.facts:
            self.pledge = read_pledge(state.fact("pledge", str))
        if (finished := state.part("finished")).facts:
            self.finished = self._finish(self._unpack(finished), state.part("layer"))
        if (body := state.part("body")).facts:
            self.adoption = self._unpack(body)
            self.fitting = self._fitting(self.adoption)
            self.fitting.stages.restore(state.part("stages"))
            self.note_result()
        self.drop_departed()
