"""The one learner: runs a node's jobs with any rule, and lets nothing bad in or out."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from peer.algorithms.rejections import Rejections
from peer.algorithms.rule import FollowingRule, Instruction, Publication, Round, Rule, Status
from peer.algorithms.selection import Selector
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.errors import BaygoError
from peer.membership.members import Roster
from peer.models.posterior import Posterior
from peer.models.scoring import reaches, score
from peer.protocol.jobs import Job, Outcome, Published, Step, Stepped
from peer.seeds import generator
from peer.wire.parcels import decode_parcel, decode_shared, encode_parcel

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    """What an agent held at the end of a round."""

    posterior: Posterior
    heard: tuple[str, ...]  # the neighbours that the round combined
    missing: tuple[str, ...]  # members whose data it lacked


@dataclass(frozen=True)
class LearnerSettings:
    agent: str
    seed: int = 0
    random_selection: bool = False
    max_message_bytes: int = 64 << 20
    test: Rows | None = None
    until_accuracy: float | None = None
    # Called at the end of every `keep_every`th round, if there is a new posterior.
    keep: Callable[[int, Snapshot], None] | None = None
    keep_every: int = 1
    # Makes the rule anew after a failure of the user's own code, or else raises that error.
    remake: Callable[[BaygoError, Roster | None], Rule] | None = None


class Learner:
    def __init__(self, rule: Rule, settings: LearnerSettings) -> None:
        self.rejections = Rejections(settings.agent)
        self.status = Status(rows=0, missing=(), pending=True)
        self.diverged: str | None = None
        self.passed: tuple[Posterior, dict[str, float]] | None = None  # met `until_accuracy`
        self._settings = settings
        self._decode = partial(decode_parcel, limit=settings.max_message_bytes)
        self._screened: Posterior | None = None
        self._kept: tuple[Posterior | None, int | None] = None, 0
        self.unscored: str | None = None  # why the test rows have no scores
        self._roster: Roster | None = None  # if it has changed
        self._use(rule)

    def _use(self, rule: Rule) -> None:
        self.rule, settings = rule, self._settings
        self._selector = None
        if isinstance(rule, FollowingRule):
            draws = partial(generator, settings.seed, settings.agent, "selection")
            chance = draws if settings.random_selection else None
            summaries = partial(decode_shared, limit=settings.max_message_bytes)
            self._selector = Selector(rule, summaries, self.rejections, chance)

    @property
    def follows(self) -> bool:
        return self._selector is not None

    def run(self, job: Job) -> Outcome:
        # What overflows is caught where it would be used or published.
        with np.errstate(all="ignore"):
            if isinstance(job, Step):
                return self._step(job)
            assert self._selector is not None
            return self._selector.select(job)

    @property
    def early_result(self) -> tuple[Posterior, dict[str, float]] | None:
        """What met `until_accuracy`, unless the agent could report a complete result by now."""
        status = self.status
        return None if status.agreement and not (status.pending or status.missing) else self.passed

    def result(self) -> tuple[Posterior | None, dict[str, float]]:
        """The posterior to hand to the user, and its scores on the test rows."""
        if early := self.early_result:
            return early
        posterior, test = self.rule.posterior(), self._settings.test
        try:
            return posterior, score(posterior, test) if posterior and test is not None else {}
        except BaygoError as error:
            self.unscored = f"{self._settings.agent} cannot score the test rows: {error}"
            return posterior, {}

    def _surviving(self, work: Callable[[], T]) -> T:
        """After a failure the site goes on as it would after a restart with fewer rows."""
        while True:
            try:
                return work()
            except BaygoError as error:
                if self._settings.remake is None:
                    raise
                rule = self._settings.remake(error, self._roster)
            rule.restore(self.rule.state())
            self._use(rule)

    def _step(self, job: Step) -> Stepped:
        if job.ended is not None:
            heard, ended = self._read(job.heard), Round(job.ended, job.reachable)
            self._surviving(lambda: self.rule.combine(ended, heard))
            self._keep(job.ended, tuple(heard))
            self._check_accuracy()
        for instruction in job.instructions:
            self.rule.instruct(cast(Instruction, instruction))
            self._roster = instruction if isinstance(instruction, Roster) else self._roster
        if self._selector:
            self._selector.reconsider()
        processed, has_work, published = 0, False, None
        if job.begins is not None:
            round = Round(job.begins, job.reachable)
            processed = self._surviving(lambda: self.rule.adapt(round))
            has_work = self.rule.has_work(round)
        # A last step only combines, but a fair rule may then hold what others still wait for.
        if job.begins is not None or (self._selector and self._selector.rule.fair):
            published = self._encode(self.rule.publish())
        self.status = self.rule.status()
        return Stepped(published, has_work, processed, self.status.gathering)

    def _read(self, bodies: Mapping[str, bytes]) -> dict[str, Any]:
        heard = {}
        for name, body in bodies.items():
            try:
                if body:
                    heard[name] = self.rule.read(name, self._decode(body))
            except InvalidParcel as error:
                self.rejections.add(name, "a payload", error)
                if self._selector:
                    self._selector.distrust(name)
        return heard

    def _keep(self, round_number: int, heard: tuple[str, ...]) -> None:
        keep, every = self._settings.keep, self._settings.keep_every
        # A status takes time, and the last one has counted this round's training.
        if keep is None or (self.status.rounds or round_number) % every:
            return
        # A network's finished model takes the place of its last round of training.
        round_number = (status := self.rule.status()).rounds or round_number
        if round_number % every:
            return
        posterior = self.rule.posterior()
        # A preview answers for many rounds of training, and each of those has its entry.
        kept, self._kept = self._kept, (posterior, status.rounds)
        if posterior is not None and (posterior is not kept[0] or status.rounds != kept[1]):
            keep(round_number, Snapshot(posterior, heard, status.missing))

    def _check_accuracy(self) -> None:
        test, accuracy = self._settings.test, self._settings.until_accuracy
        if accuracy is None or test is None or self.passed is not None:
            return
        posterior = self.rule.posterior()
        if posterior is not None and posterior is not self._screened:
            self._screened = posterior
            if scores := reaches(posterior, test, accuracy):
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
            self.rejections.add(neighbour, "a subscription", error)
            return None
        try:
            return encode_parcel(payload)
        except InvalidParcel as error:
            self._diverge(error)
            return None

    def _diverge(self, error: InvalidParcel) -> None:
        problem = f"{self._settings.agent} has diverged ({error}), and publishes nothing"
        if self.diverged is None:
            log.warning(problem)
        self.diverged = problem
