"""The one learner: runs a node's jobs with any rule, and lets nothing bad in or out."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import inf, isfinite
from typing import Any, cast

from peer.algorithms.rule import (
    FollowingRule,
    Instruction,
    Offer,
    Publication,
    Round,
    Rule,
    Standing,
)
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.models.posterior import Posterior
from peer.models.scoring import reaches, score
from peer.protocol.jobs import Job, Outcome, Published, Select, Selected, Step, Stepped
from peer.seeds import generator
from peer.wire.parcels import decode_parcel, encode_parcel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LearnerSettings:
    agent: str
    seed: int = 0
    random_selection: bool = False
    max_message_bytes: int = 64 << 20
    test: Rows | None = None
    until_accuracy: float | None = None


@dataclass
class Rejections:
    """Messages dropped, by sender, and the last reason."""

    counts: Counter[str] = field(default_factory=Counter)
    reasons: dict[str, str] = field(default_factory=dict)

    def add(self, agent: str, sender: str, what: str, error: Exception | str) -> None:
        self.counts[sender] += 1
        self.reasons[sender] = f"{agent} dropped {what} from {sender}: {error}"
        # At the 1st, 2nd, 4th... so that a broken neighbour cannot fill the log.
        if self.counts[sender].bit_count() == 1:
            log.warning(self.reasons[sender])


class Learner:
    def __init__(self, rule: Rule, settings: LearnerSettings) -> None:
        self.rule = rule
        self.rejections = Rejections()
        self.standing = Standing(rows=0, missing=(), pending=True)
        self.diverged: str | None = None
        self.passed: tuple[Posterior, dict[str, float]] | None = None  # met `until_accuracy`
        self._following = rule if isinstance(rule, FollowingRule) else None
        self._settings = settings
        self._summaries: dict[str, _Appraisal] = {}
        self._passed_over: Counter[str] = Counter()

    @property
    def follows(self) -> bool:
        return self._following is not None

    def run(self, job: Job) -> Outcome:
        return self._step(job) if isinstance(job, Step) else self._select(job)

    def result(self) -> tuple[Posterior | None, dict[str, float]]:
        """The posterior to hand to the user, and its scores on the test rows."""
        if self.passed is not None:
            return self.passed
        posterior, test = self.rule.posterior(), self._settings.test
        return posterior, score(posterior, test) if posterior and test is not None else {}

    def _step(self, job: Step) -> Stepped:
        if job.ended is not None:
            self.rule.combine(Round(job.ended, job.reachable), self._read(job.heard))
            self._check_accuracy()
        for instruction in job.instructions:
            self.rule.instruct(cast(Instruction, instruction))
        for appraisal in self._summaries.values():
            appraisal.current = False
        processed, has_work, published = 0, False, None
        if job.begins is not None:
            round = Round(job.begins, job.reachable)
            processed = self.rule.adapt(round)
            has_work = self.rule.has_work(round)
        # A last step only combines, but a fair rule may then hold what others still wait for.
        if job.begins is not None or (self._following and self._following.fair):
            published = self._encode(self.rule.publish())
        self.standing = self.rule.standing()
        return Stepped(published, has_work, processed)

    def _read(self, bodies: Mapping[str, bytes]) -> dict[str, Any]:
        heard = {}
        for name, body in bodies.items():
            try:
                if body:
                    heard[name] = self.rule.read(name, self._decode(body))
            except InvalidParcel as error:
                self._reject(name, "a payload", error)
                if name in self._summaries:
                    self._summaries[name].summary = None  # not followed again until it has changed
        return heard

    def _check_accuracy(self) -> None:
        test, accuracy = self._settings.test, self._settings.until_accuracy
        if accuracy is None or test is None or self.passed is not None:
            return
        if (posterior := self.rule.posterior()) and (scores := reaches(posterior, test, accuracy)):
            self.passed = posterior, scores

    def _encode(self, publication: Publication | None) -> Published | None:
        if publication is None:
            return None
        try:
            summary = encode_parcel(publication.summary)
        except InvalidParcel as error:
            self._diverge(error)
            return None
        self.diverged = None
        return Published(summary, partial(self._serve, publication.payload), publication.save_first)

    def _serve(
        self, build: Callable[[str, Parcel], Parcel] | None, neighbour: str, request: bytes
    ) -> bytes | None:
        try:
            if build is None:
                raise InvalidParcel("this algorithm has no payloads")
            payload = build(neighbour, self._decode(request))
        except InvalidParcel as error:
            self._reject(neighbour, "a subscription", error)
            return None
        try:
            return encode_parcel(payload)
        except InvalidParcel as error:
            self._diverge(error)
            return None

    def _diverge(self, error: InvalidParcel) -> None:
        first, self.diverged = (
            self.diverged is None,
            f"{self._settings.agent} has diverged ({error})",
        )
        if first:
            log.warning("%s and publishes nothing", self.diverged)

    def _select(self, job: Select) -> Selected:
        rule = self._following
        assert rule is not None
        self._summaries = {
            name: self._appraise(rule, name, job.summaries[name]) for name in job.summaries
        }
        offers = {
            name: each.offer
            for name, each in self._summaries.items()
            if each.offer and each.summary
        }
        divergences = {name: offer.kl for name, offer in offers.items() if offer.kl is not None}
        if not offers:
            return Selected(None, has_work=rule.has_work(Round(job.round, job.reachable)))
        chosen = self._choose(rule, offers, job)
        self._passed_over = Counter({name: self._passed_over[name] + 1 for name in offers})
        del self._passed_over[chosen]
        summary = self._summaries[chosen].summary
        assert summary is not None
        return Selected(chosen, encode_parcel(rule.request(chosen, summary)), False, divergences)

    def _appraise(self, rule: FollowingRule, name: str, body: bytes) -> _Appraisal:
        """Done again only when the neighbour's summary or this agent's posterior has changed."""
        appraisal = self._summaries.get(name)
        try:
            if appraisal is None or appraisal.body != body:
                appraisal = _Appraisal(body)
                appraisal.summary = self._decode(body) if body else None
            if appraisal.summary is not None and not appraisal.current:
                offer = rule.appraise(name, appraisal.summary)
                # NaN would win an argmax.
                usable = offer is None or offer.kl is None or isfinite(offer.kl)
                appraisal.offer, appraisal.current = offer if usable else Offer(None), True
        except InvalidParcel as error:
            self._reject(name, "a summary", error)
            appraisal = _Appraisal(body)
        return appraisal

    def _choose(self, rule: FollowingRule, offers: Mapping[str, Offer], job: Select) -> str:
        """Ties go to the first in order of id."""
        longest = max(offers, key=lambda name: self._passed_over[name])
        if rule.fair and self._passed_over[longest] >= 2 * len(job.reachable):
            return longest
        if self._settings.random_selection:
            random = generator(self._settings.seed, self._settings.agent, job.round, "selection")
            return list(offers)[random.integers(len(offers))]
        return max(offers, key=lambda name: _worth(offers[name]))

    def _decode(self, body: bytes) -> Parcel:
        return decode_parcel(body, self._settings.max_message_bytes)

    def _reject(self, sender: str, what: str, error: InvalidParcel) -> None:
        self.rejections.add(self._settings.agent, sender, what, error)


@dataclass(slots=True)
class _Appraisal:
    body: bytes
    summary: Parcel | None = None
    offer: Offer | None = None
    current: bool = False


def _worth(offer: Offer) -> float:
    return -inf if offer.kl is None else offer.kl * offer.weight
