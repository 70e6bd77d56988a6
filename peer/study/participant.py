"""One agent's node and learner, as both the simulator and the runtime drive them."""

from __future__ import annotations

import json
import logging
from dataclasses import replace

from peer.algorithms.learner import Learner, LearnerSettings
from peer.algorithms.rule import Rule
from peer.beliefs.parcel import Parcel
from peer.data.images import DAMAGED, LostImage, notes_on_lost
from peer.data.rows import Rows
from peer.errors import BaygoError
from peer.membership.members import Roster
from peer.models.neural.store import DatasetStore
from peer.protocol.neighbour import Neighbour
from peer.protocol.node import Node, Phase
from peer.protocol.settings import NodeSettings
from peer.study.history import HistoryWriter
from peer.study.plan import Plan
from peer.study.reports import AgentReport, NeighbourReport, coefficients_of, contrast_of

log = logging.getLogger(__name__)


class Participant:
    def __init__(self, plan: Plan, roster: Roster, timing: NodeSettings) -> None:
        self.id, self.study = roster.me, plan.study
        study, self._network, self._site = plan.study, plan.network.name, plan.sites[self.id]
        if not study.is_exact or study.lockstep or study.rounds:
            roster = replace(roster, branch=None)  # rounds that are counted cannot be spent waiting
        # Rows that could not be used, by reason. Streams add to it.
        self.left_out = dict(self._site.left_out)

        self._failure: str | None = None  # why it goes on without its rows
        self._lost: list[str] = []  # why, for each image that it has left out since it started

        def remake(error: BaygoError, changed: Roster | None) -> Rule:
            rows = self._rows_after(error)
            return study.algorithm.rule(study, replace(self._site, rows=rows), changed or roster)

        self.learner = Learner(
            study.algorithm.rule(study, self._site, roster),
            LearnerSettings(
                agent=self.id,
                seed=study.seed,
                random_selection=getattr(study.algorithm, "selection", None) == "random",
                max_message_bytes=plan.max_message_bytes,
                test=plan.test,
                until_accuracy=plan.run.until_accuracy,
                keep=HistoryWriter.of(plan, self.id),
                keep_every=plan.run.history_every,
                remake=remake if study.model.needs_torch else None,
            ),
        )
        self.settings = replace(
            timing,
            follows=self.learner.follows,
            lockstep=study.lockstep,
            needs_all=study.algorithm.needs_all,
            rounds=None if getattr(self.learner.rule, "counts_rounds", False) else study.rounds,
        )
        self.node = Node(roster.neighbours, self.settings)

    def _rows_after(self, error: BaygoError) -> Rows:
        """A lost image costs its row. Any other failure costs all, and a second one is fatal."""
        rows = self._site.rows
        if self._failure:
            raise error
        if isinstance(error, LostImage) and isinstance(rows.store, DatasetStore):
            known = len(self._lost)
            try:
                kept, self._lost = rows.store.without_lost(rows)
            except BaygoError as other:
                kept, error = rows[:0], other
            if len(kept) and len(self._lost) > known:
                log.warning("%s goes on with %d of its rows: %s", self.id, len(kept), error)
                return kept
        self._failure = f"{self.id} goes on without its rows: {error}"
        log.warning(self._failure)
        return rows[:0]

    def specification(self) -> str:
        """The study's, with the network's name and how this site codes its two-valued columns."""
        whole = {"network": self._network, **self.study.specification}
        # Under masks they would tell of this site's values, so the stages compare them.
        if self._site.codings and not self.study.masked:
            whole["codings"] = dict(self._site.codings)
        return json.dumps(whole, sort_keys=True)

    def state(self, rounds: int) -> Parcel:
        return self.learner.rule.state().under("rule") | Parcel({"rounds": rounds})

    def restore(self, state: Parcel) -> None:
        """Before the node is started. Raises InvalidParcel."""
        rounds = state.fact("rounds", int)
        self.learner.rule.restore(state.part("rule"))
        self.node.rounds = rounds

    def report(self) -> AgentReport:
        node, learner = self.node, self.learner
        status, problem = learner.status, learner.diverged or self._pause()
        left_out = dict(self.left_out)
        lost = {DAMAGED: len(self._lost)} if self._lost else {}
        for reason, count in (*status.left_out.items(), *lost.items()):
            left_out[reason] = left_out.get(reason, 0) + count
        own = problem, learner.unscored, *notes_on_lost(self._lost)
        under_way = not self.study.algorithm.asynchronous and node.phase is not Phase.FINISHED
        phase, is_done = node.phase, not (status.pending or status.missing)
        # Only at rest has it published all that it holds. In lockstep there is no rest.
        is_done &= phase is Phase.IDLE or self.study.lockstep
        if is_done and self.study.rounds and status.rounds is not None:
            phase = Phase.FINISHED
        elif phase is Phase.IDLE and status.gathering:
            phase = Phase.GATHERING
        return AgentReport(
            id=self.id,
            rows=status.rows,
            rounds=node.rounds if status.rounds is None else status.rounds,
            phase=phase.value,
            following=node.following,
            published=node.channels.sequence,
            missing=status.missing,
            pending=status.pending or under_way or node.has_instructions or bool(problem),
            agreement=status.agreement,
            passed=learner.passed is not None,
            left_out=left_out,
            coefficients=coefficients_of(status.estimates),
            quality=dict(status.quality),
            notes=(*status.notes, *filter(None, own)),
            problems=(*status.problems, *filter(None, [self._site.problem, self._failure])),
            interim=status.interim,
            rows_in_all=status.rows_in_all,
            contrast=contrast_of(status.classes),
            neighbours={
                name: self._about(name, each) for name, each in node.channels.neighbours.items()
            },
        )

    def _pause(self) -> str | None:
        if not self.settings.needs_all or self.node.phase is Phase.FINISHED:
            return None
        down = sorted(self.node.channels.neighbours.keys() - set(self.node.channels.reachable()))
        why = "its block of the subspace's matrix cannot move to another agent"
        return f"{self.id} has paused until {', '.join(down)} is back: {why}" if down else None

    def _about(self, name: str, neighbour: Neighbour) -> NeighbourReport:
        rejections = self.learner.rejections
        return NeighbourReport(
            state=neighbour.liveness.value,
            kl=neighbour.divergence,
            selections=neighbour.selections,
            stalls=neighbour.stalls,
            considered=neighbour.channel.considered if neighbour.channel else 0,
            rejected=rejections.counts[name],
            problem=rejections.reasons.get(name),
        )
