"""Social machine learning (Bordignon, Vlaski, Matta and Sayed, 2023).

Each agent trains a classifier alone. Then each round is one observation of a stream: the agent
adds its log likelihood ratios to its belief, and averages that with its neighbours' beliefs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from peer.algorithms.heterogeneous.mixing import degree_in, mixed, roster_in
from peer.algorithms.heterogeneous.pretraining import Observations, Pretraining
from peer.algorithms.rule import Instruction, Publication, Round, Status
from peer.beliefs.parcel import Parcel
from peer.graph.weights import Weighting
from peer.membership.members import Roster
from peer.models.point.decisions import Decisions
from peer.models.posterior import Posterior
from peer.totals.flood import Flood, FloodMessage


@dataclass(frozen=True)
class SocialOptions:
    weighting: Weighting
    forgetting: float = 0.0
    episode: int | None = None
    rounds: int | None = None

    def memory(self, observation: int) -> float:
        """The share of the belief that is kept on meeting an observation, counted from 0."""
        return 0.0 if self.episode and observation % self.episode == 0 else 1 - self.forgetting


@dataclass(frozen=True)
class _NeighbourBelief:
    belief: np.ndarray
    degree: int
    sites: FloodMessage


class SocialRule:
    def __init__(
        self,
        pretraining: Pretraining,
        stream: Observations,
        classes: tuple[str, ...],
        roster: Roster,
        options: SocialOptions,
    ) -> None:
        self._pretraining, self._stream, self._classes = pretraining, stream, classes
        self._options = options
        self._sites = Flood(roster)
        self._classifier: Posterior | None = None
        self._trained = Status(len(pretraining.rows), ())
        self._evidence: np.ndarray | None = None
        self._belief = self._adapted = np.zeros(len(classes))
        self._chosen = np.full(len(stream.seen), -1, np.int32)
        self._skipped = int(np.count_nonzero(~stream.seen))
        self._degree = self._decided = self._judged = self._right = 0

    def instruct(self, instruction: Instruction) -> None:
        self._sites.set_roster(roster_in(instruction))

    def adapt(self, round: Round) -> int:
        if self._evidence is None:
            if self._classifier is None and (rule := self._pretraining.train()):
                self._classifier, self._trained = rule.posterior(), rule.status()
            self._evidence = self._pretraining.log_ratios(
                self._classifier, self._stream, self._classes
            )
        self._degree, self._adapted = len(round.reachable), self._belief
        if (now := round.number - 1) < len(self._evidence):
            self._adapted = self._options.memory(now) * self._belief + self._evidence[now]
        return 1

    def publish(self) -> Publication:
        return Publication(self._pack(self._adapted))

    def read(self, neighbour: str, parcel: Parcel) -> _NeighbourBelief:
        belief = parcel.array("belief", self._belief.shape)
        return _NeighbourBelief(belief, degree_in(parcel), self._sites.read(parcel.part("sites")))

    def combine(self, round: Round, heard: Mapping[str, _NeighbourBelief]) -> None:
        degrees = {name: each.degree for name, each in heard.items()}
        row = self._options.weighting(self._degree, degrees)
        self._belief = mixed(
            self._adapted, {name: each.belief for name, each in heard.items()}, row
        )
        self._sites.merge(each.sites for each in heard.values())
        if (now := round.number - 1) < len(self._chosen):
            self._chosen[now] = self._belief.argmax() if np.ptp(self._belief) else -1
            # Observations that passed while the agent was away count against it.
            self._judged += int((self._stream.truth[self._decided : now + 1] >= 0).sum())
            self._decided = round.number
            self._right += int(0 <= self._stream.truth[now] == self._chosen[now])

    def has_work(self, round: Round) -> bool:
        return not round.reachable

    def status(self) -> Status:
        notes, quality, me = self._trained.notes, {}, self._sites.ledger.roster.me
        # An agent that resumes after its last round does not adapt again.
        pretrained = self._evidence is not None or self._decided > 0
        if self._decided == len(self._chosen) and (last := self._chosen[-1]) >= 0:
            notes += (f"After the last observation the decision is {self._classes[last]}",)
        if pretrained and self._classifier is None:
            notes += (f"{me} has no rows of two classes, so it only relays",)
        if self._decided == self._options.rounds and self._decided < len(self._chosen):
            notes += (
                f"The rounds ended at observation {self._decided:,} of {len(self._chosen):,}",
            )
        if unscored := self._judged and self._decided - self._judged:
            notes += (f"{unscored:,} observations have no known class, and are not scored",)
        if self._skipped:
            notes += (f"{me} skips {self._skipped:,} observations that lack a value",)
        if self._judged:
            quality["stream_accuracy"] = self._right / self._judged
        return Status(
            self._trained.rows,
            self._sites.missing,
            pending=not pretrained,
            left_out=self._trained.left_out,
            quality=quality,
            notes=notes,
        )

    def posterior(self) -> Decisions:
        chosen = self._chosen[: self._decided].copy()
        return Decisions(self._classifier, self._pretraining.feature_view, self._classes, chosen)

    def state(self) -> Parcel:
        return self._pack(self._belief) | self.posterior().pack().under("result")

    def restore(self, state: Parcel) -> None:
        saved, result = self.read("", state), Decisions.unpack(state.part("result"))
        self._classifier = self._pretraining.with_code(result).classifier
        self._belief, chosen = saved.belief, result.chosen[: len(self._chosen)]
        self._decided, truth = len(chosen), self._stream.truth[: len(chosen)]
        self._chosen[: len(chosen)] = chosen
        self._judged = int((truth >= 0).sum())
        self._right = int((truth == chosen)[truth >= 0].sum())
        self._sites.merge([saved.sites])

    def _pack(self, belief: np.ndarray) -> Parcel:
        return Parcel({"degree": self._degree}, {"belief": belief}) | self._sites.pack().under(
            "sites"
        )
