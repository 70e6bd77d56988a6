"""Whom to follow: among the neighbours with news, the one with the highest KL."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf, isfinite

import numpy as np

from peer.algorithms.rejections import Rejections
from peer.algorithms.rule import Appraisal, FollowingRule, ObservingRule, Round
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.protocol.jobs import Select, Selected
from peer.wire.parcels import encode_parcel


@dataclass(slots=True)
class _Candidate:
    body: bytes
    summary: Parcel | None = None  # None if it is not to be followed
    offer: Appraisal | None = None
    appraised: bool = False


class Selector:
    """Work is done again only when a summary or this agent's own posterior has changed.

    `chance` gives a round's generator, for the baseline that follows a random neighbour.
    """

    def __init__(
        self,
        rule: FollowingRule,
        decode: Callable[[bytes], Parcel],
        rejections: Rejections,
        chance: Callable[[int], np.random.Generator] | None,
    ) -> None:
        self.rule = rule
        self._observing = rule if isinstance(rule, ObservingRule) else None
        self._decode = decode
        self._rejections = rejections
        self._chance = chance
        self._candidates: dict[str, _Candidate] = {}
        self._passed_over: Counter[str] = Counter()

    def select(self, job: Select) -> Selected:
        round = Round(job.round, job.reachable)
        self._candidates = {name: self._read(name, body) for name, body in job.summaries.items()}
        summaries = {name: each.summary for name, each in self._candidates.items() if each.summary}
        if self._observing:
            self._observing.observe(round, {n: summaries.get(n, Parcel()) for n in job.summaries})
            self.reconsider()
        offers = {name: offer for name in summaries if (offer := self._appraise(name))}
        if not offers:
            return Selected(None, has_work=self.rule.has_work(round))
        chosen = self._choose(offers, round)
        passed_over = offers.keys() - {chosen}
        self._passed_over = Counter({name: self._passed_over[name] + 1 for name in passed_over})
        request = encode_parcel(self.rule.request(chosen, summaries[chosen]))
        divergences = {name: each.kl for name, each in offers.items() if each.kl is not None}
        return Selected(chosen, request, divergences=divergences)

    def reconsider(self) -> None:
        for candidate in self._candidates.values():
            candidate.appraised = False

    def distrust(self, name: str) -> None:
        """The neighbour is not followed again until its summary has changed."""
        if name in self._candidates:
            self._candidates[name].summary = None

    def _read(self, name: str, body: bytes) -> _Candidate:
        if name in self._candidates and self._candidates[name].body == body:
            return self._candidates[name]
        try:
            return _Candidate(body, self._decode(body) if body else None)
        except InvalidParcel as error:
            self._rejections.add(name, "a summary", error)
            return _Candidate(body)

    def _appraise(self, name: str) -> Appraisal | None:
        candidate = self._candidates[name]
        if candidate.summary and not candidate.appraised:
            try:
                offer = self.rule.appraise(name, candidate.summary)
            except InvalidParcel as error:
                self._rejections.add(name, "a summary", error)
                candidate.summary = offer = None
            # NaN would win an argmax.
            overflowed = offer and offer.kl is not None and not isfinite(offer.kl)
            candidate.offer, candidate.appraised = Appraisal(None) if overflowed else offer, True
        return candidate.offer

    def _choose(self, offers: Mapping[str, Appraisal], round: Round) -> str:
        """Ties go to the first in order of id."""
        longest = max(offers, key=lambda name: self._passed_over[name])
        if self.rule.fair and self._passed_over[longest] >= 2 * len(round.reachable):
            return longest
        if self._chance:
            return list(offers)[self._chance(round.number).integers(len(offers))]
        return max(offers, key=lambda name: _worth(offers[name]))


def _worth(offer: Appraisal) -> float:
    return -inf if offer.kl is None else offer.kl * offer.weight
