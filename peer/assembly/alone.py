"""What a site would have learned by itself, to set beside what the network gave it."""

from __future__ import annotations

from peer.algorithms.rule import Roster, Round
from peer.assembly.plan import Plan
from peer.assembly.small import build_rule
from peer.models.posterior import Estimate


def estimates_alone(plan: Plan) -> dict[str, dict[str, Estimate]]:
    """By site, for the models that keep evidence records; otherwise empty."""
    found = {}
    for name, site in plan.sites.items() if plan.network.keeps_evidence else ():
        rule = build_rule(plan.network, site, Roster(name, (), (name,)))
        rule.adapt(Round(1, ()))
        found[name] = dict(rule.standing().estimates)
    return found
