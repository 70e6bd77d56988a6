"""The local baseline: each site's estimates from its own rows, to compare with the network's."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from peer.algorithms.rule import Round
from peer.membership.members import Roster
from peer.models.coefficients import Coefficients
from peer.models.posterior import Estimate, Posterior
from peer.study.plan import Plan


def estimates_alone(
    plan: Plan,
    sites: Iterable[str] | None = None,
    beside: Posterior | None = None,
) -> dict[str, dict[str, Estimate]]:
    """By site, for the models that keep evidence records; otherwise empty.

    A coefficient is left out where it means something else than it does in `beside`.
    """
    found = {}
    for name in (plan.sites if sites is None else sites) if plan.study.is_exact else ():
        rule = plan.study.algorithm.rule(plan.study, plan.sites[name], Roster(name, (), (name,)))
        with np.errstate(all="ignore"):
            rule.adapt(Round(1, ()))
        found[name] = _comparable(own, beside) if (own := rule.posterior()) else {}
    return found


def _comparable(own: Posterior, beside: Posterior | None) -> dict[str, Estimate]:
    """Leaves out the terms whose meaning differs, as when the site lacks a reference level."""
    ours, theirs = getattr(own, "coefficients", None), getattr(beside, "coefficients", None)
    if not isinstance(ours, Coefficients) or not isinstance(theirs, Coefficients):
        return dict(own.estimates())
    if getattr(own, "classes", ()) != getattr(beside, "classes", ()):
        return {}
    firsts = theirs.design.layout.reference_levels
    layout, terms = ours.design.layout, ours.design.terms
    odd = [
        each.name for each, level in layout.reference_levels.items() if level != firsts.get(each)
    ]
    # In an interaction, each term depends on which of the others a site could estimate.
    if any(len(each) > 1 for each in layout.coding) and terms != theirs.design.terms:
        return {}
    unlike = {term for term in terms if term.startswith(tuple(f"{name}=" for name in odd))}
    # A number that does not vary at this site is part of its intercept too.
    numbers = [each.design.layout.numeric[each.design.kept].sum() for each in (ours, theirs)]
    if odd or numbers[0] < numbers[1]:
        unlike.add(terms[0])
    alike = {name for at, name in enumerate(ours.names) if terms[at % len(terms)] not in unlike}
    return {name: each for name, each in own.estimates().items() if name in alike}
