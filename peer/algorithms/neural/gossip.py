"""What agents of a neural study tell each other: records, scores, weights, a body and stages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from peer.algorithms.neural.adoption import generation_in
from peer.algorithms.neural.generations import Generations
from peer.algorithms.neural.models import ModelDelivery
from peer.algorithms.neural.rule import Weights
from peer.algorithms.rule import (
    Appraisal,
    Publication,
    Round,
)
from peer.beliefs.parcel import Parcel
from peer.totals.ledger import Delivery

_FIRST = 1e30  # a weight that puts a neighbour before all others


@dataclass(frozen=True)
class _Payload:
    generation: int
    departed: tuple[str, ...]
    records: Delivery | None
    scores: Delivery | None
    model: ModelDelivery
    weights: Weights | None


class NeuralRule(Generations):
    fair = True
    counts_rounds = True  # the limit is on rounds of training; the stages take further ones
    _published: object = None  # the version that the neighbours were last told of
    _saved: object = None  # what the last publication needed on disk

    @property
    def _version(self) -> tuple[object, ...]:
        ledger, scores = self._statistics.ledger, self._training and self._validation.ledger.whole
        own = self._generation, self._is_format_1, self._given_up
        return *own, ledger.whole, ledger.roster, scores, self._models.version

    def publish(self) -> Publication | None:
        if self._body and (weights := self._body.publish()):
            self._weights, self._published = weights, None
        if self._published == self._version:
            return None
        self._published, weights, models = self._version, self._weights, self._models
        heading = Parcel({"generation": self._generation, "departed": list(self._departed)})
        ledgers = {"ledger": self._statistics.ledger}
        ledgers |= {"scores": self._validation.ledger} if self._training else {}
        summary = heading | models.digest().under("model")
        summary |= Parcel({"format_1": True} if self._is_format_1 else {})
        summary |= Parcel({"given_up": self._given_up} if self._given_up else {})
        servers = {name: each.server() for name, each in ledgers.items()}
        servers["model"] = models.server()
        for name, each in ledgers.items():
            summary |= each.digest().under(name)

        def payload(neighbour: str, request: Parcel) -> Parcel:
            whole = heading
            for name, answer in servers.items():
                if (part := request.part(name)).facts:
                    whole |= answer(part).under(name)
            if weights and weights.payload and "weights" in request.facts:
                whole |= weights.payload(neighbour, request)
            return whole

        stages = models.fitting.stages.own_version if models.fitting else 0
        # The guard must not forget a record that others hold, nor the sites that a total has had.
        is_guarded = self._statistics.source.floor.is_on
        memory = (self._statistics.ledger.own_version, models.pledge) if is_guarded else None
        saved, self._saved = self._saved, (self._departed, models.version[0], stages, memory)
        must_save = saved != self._saved and (is_guarded or saved is not None)
        summary |= weights.summary if weights else Parcel()
        return Publication(summary, payload, save_first=must_save)

    def _trains_too(self, summary: Parcel) -> bool:
        return summary.facts.get("generation") == self._generation and "version" in summary.facts

    def observe(self, round: Round, summaries: Mapping[str, Parcel]) -> None:
        self._note_reachable(round)
        self._is_format_1 &= all("format_1" in each.facts for each in summaries.values())
        key = self._models.version[0]
        # An empty summary stands for a neighbour whose last summary or payload was rejected.
        if self._is_paused and any(
            not each.facts or each.facts.get("given_up") == key for each in summaries.values()
        ):
            self._given_up = key
        if self._body:
            peers = {
                n: each if self._trains_too(each) else Parcel() for n, each in summaries.items()
            }
            self._body.observe(round, peers)

    def _has_news(self, name: str, neighbour: str, summary: Parcel) -> bool:
        ledger = self._statistics.ledger if name == "ledger" else self._validation.ledger
        is_kept = name == "ledger" or (self._training and summary.part(name).facts)
        return bool(is_kept) and ledger.has_news(neighbour, summary.part(name))

    def _weights_of(self, neighbour: str, summary: Parcel) -> Appraisal | None:
        if self._is_format_1 or self._is_paused or not (self._body and self._trains_too(summary)):
            return None
        has_records = self._is_busy and self._has_news("ledger", neighbour, summary)
        return self._body.appraise(neighbour, summary, has_records)

    def appraise(self, neighbour: str, summary: Parcel) -> Appraisal | None:
        models, model = self._models, summary.part("model")
        stages = models.has_news_of_stages(neighbour, model)
        records, scores = (
            self._has_news(name, neighbour, summary) for name in ("ledger", "scores")
        )
        is_urgent = generation_in(summary) > self._generation or models.has_later(model)
        if appraisal := self._weights_of(neighbour, summary):
            return replace(appraisal, weight=_FIRST) if is_urgent else appraisal
        if self._is_busy:
            # Each exchange ends a round of training, so other news comes with the next weights.
            # A preview's cannot, since its sender may have paused.
            stages, scores = stages and self._is_current, False
            records = records and not self._trains_too(summary)
        return Appraisal(None) if is_urgent or stages or records or scores else None

    def request(self, neighbour: str, summary: Parcel) -> Parcel:
        whole = self._models.request(neighbour, summary.part("model")).under("model")
        ledgers = {"ledger": self._statistics.ledger, "scores": self._validation.ledger}
        for name, ledger in ledgers.items():
            if self._has_news(name, neighbour, summary):
                whole |= ledger.request(summary.part(name)).under(name)
        if self._body and self._weights_of(neighbour, summary):
            whole |= self._body.request(neighbour, summary)
        return whole

    def read(self, neighbour: str, parcel: Parcel) -> _Payload:
        records, scores = parcel.part("ledger"), parcel.part("scores")
        return _Payload(
            generation_in(parcel),
            parcel.names("departed"),
            self._statistics.ledger.read(records) if records.facts else None,
            self._validation.ledger.read(scores) if scores.facts else None,
            self._models.read(parcel.part("model")),
            self._body.read(neighbour, parcel) if self._body and self._trains_too(parcel) else None,
        )

    def combine(self, round: Round, heard: Mapping[str, _Payload]) -> None:
        for name, payload in heard.items():
            if payload.records:
                self._statistics.ledger.merge(payload.records, name)
                self._statistics.refresh()
            if payload.scores:
                self._validation.ledger.merge(payload.scores, name)
            self._models.merge(payload.model, name)
            self._follow(payload.generation)
        # Weights that were trained on a departed site's rows must not come back in.
        own = self._generation, self._departed
        usable = {n: each for n, each in heard.items() if (each.generation, each.departed) == own}
        if self._body:
            self._body.combine(
                round, {n: each.weights for n, each in usable.items() if each.weights}
            )

    def has_work(self, round: Round) -> bool:
        self._models.route(round.reachable)
        fitting, own = self._fitting, self._validation.says_finished
        return (
            self._published != self._version
            or self._may_update
            or bool(self._training and own != self._has_finished_training)
            or bool(self._body and not self._is_paused and self._body.has_work(round))
            or bool(fitting and fitting.is_due)
        )
