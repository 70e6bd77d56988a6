"""One agent's node and learner, as both the simulator and the runtime drive them."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from peer.algorithms.learner import Learner, LearnerSettings
from peer.algorithms.rule import Roster
from peer.assembly.catalogue import family_of
from peer.assembly.history import HistoryWriter
from peer.assembly.plan import Plan
from peer.assembly.reports import AgentReport, NeighbourReport, coefficients_of, contrast_of
from peer.beliefs.parcel import Parcel
from peer.data.rows import Column, Labels
from peer.protocol.neighbour import Neighbour
from peer.protocol.node import Node, Phase
from peer.protocol.settings import NodeSettings


class Participant:
    def __init__(
        self, plan: Plan, roster: Roster, timing: NodeSettings, factory: Any = None
    ) -> None:
        network, self.id = plan.network, roster.me
        self._network, self._site, self._factory = network, plan.sites[self.id], factory
        # Rows that could not be used, by reason. Streams add to it.
        self.left_out = dict(self._site.left_out)
        self.learner = Learner(
            family_of(network).build_rule(network, self._site, roster, factory),
            LearnerSettings(
                agent=self.id,
                seed=network.seed,
                random_selection=network.selection == "random",
                max_message_bytes=network.max_message_bytes,
                test=plan.test,
                until_accuracy=network.until_accuracy,
                keep=HistoryWriter.of(network, self.id),
                keep_every=network.history_every,
            ),
        )
        lockstep = network.algorithm != "baygo" if network.lockstep is None else network.lockstep
        self.settings = replace(
            timing,
            follows=self.learner.follows,
            lockstep=lockstep,
            # A missing neighbour's weight can move to oneself; a block of a subspace's cannot.
            needs_all=network.algorithm == "subspace",
            rounds=network.rounds,
        )
        self.node = Node(roster.neighbours, self.settings)

    def specification(self) -> str:
        """All that must be equal for two agents to be learning the same thing."""
        network, rows = self._network, self._site.rows
        whole: dict[str, Any] = {
            "network": network.name,
            "algorithm": network.algorithm,
            "lockstep": self.settings.lockstep,
            "target": f"{network.target} ({_kind(rows.target)})".casefold(),
        }
        # In social learning each agent has a model and columns of its own.
        if network.algorithm != "social":
            whole["model"] = network.model
            whole |= {f"column {n.casefold()}": _kind(each) for n, each in rows.features.items()}
        if not network.keeps_evidence:
            whole |= network.model_dump(include={"levels", "classes"})
        whole |= family_of(network).specification(network, self._site, self._factory)
        if self._site.codings:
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
        standing, problem = learner.standing, learner.diverged or self._pause()
        left_out = dict(self.left_out)
        for reason, count in standing.left_out.items():
            left_out[reason] = left_out.get(reason, 0) + count
        # Only the default algorithm can have its result before its rounds are over.
        under_way = self._network.algorithm != "baygo" and node.phase is not Phase.FINISHED
        return AgentReport(
            id=self.id,
            rows=standing.rows,
            rounds=node.rounds,
            phase=node.phase.value,
            following=node.following,
            published=node.links.sequence,
            missing=standing.missing,
            pending=standing.pending or under_way or node.has_instructions or bool(problem),
            agreement=standing.agreement,
            passed=learner.passed is not None,
            left_out=left_out,
            coefficients=coefficients_of(standing.estimates),
            quality=dict(standing.quality),
            notes=standing.notes + ((problem,) if problem else ()),
            problems=standing.problems,
            contrast=contrast_of(standing.classes),
            neighbours={
                name: self._about(name, each) for name, each in node.links.neighbours.items()
            },
        )

    def _pause(self) -> str | None:
        if not self.settings.needs_all or self.node.phase is Phase.FINISHED:
            return None
        down = sorted(self.node.links.neighbours.keys() - set(self.node.links.reachable()))
        why = "its block of the subspace's matrix cannot move to another agent"
        return f"{self.id} has paused until {', '.join(down)} is back: {why}" if down else None

    def _about(self, name: str, neighbour: Neighbour) -> NeighbourReport:
        rejections = self.learner.rejections
        return NeighbourReport(
            state=neighbour.liveness.value,
            kl=neighbour.divergence,
            selections=neighbour.selections,
            stalls=neighbour.stalls,
            considered=neighbour.link.considered if neighbour.link else 0,
            rejected=rejections.counts[name],
            problem=rejections.reasons.get(name),
        )


def _kind(column: Column | None) -> str:
    return "categorical" if isinstance(column, Labels) else "numeric"
