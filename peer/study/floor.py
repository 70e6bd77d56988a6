"""What a site demands of any study, and the refusal of rows that could never pass its guard."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import ceil, log

from peer.data.rows import Labels, Rows, Site
from peer.errors import BaygoError, Declined
from peer.membership.members import Member
from peer.membership.network import Network
from peer.study.study import Study
from peer.totals.guard import DEFAULT_FLOOR, ROWS_A_COLUMN, Guard, columns_of

_MOST_NAMED = 3


@dataclass(frozen=True)
class Floor:
    """What the site itself has said, where it starts its agent. A study can only raise it."""

    min_rows: int | None = None
    privacy: str | None = None

    def __post_init__(self) -> None:
        if self.min_rows is not None and not (type(self.min_rows) is int and self.min_rows >= 1):
            raise BaygoError(f"min_rows is a whole number from 1 up, not {self.min_rows!r}")
        if self.privacy not in (None, "open", "masked"):
            raise BaygoError(f"a site's floor for privacy is open or masked, not {self.privacy!r}")

    def rows(self, member: Member) -> int:
        """Someone else may have written the network file, so its entry cannot lower the default."""
        return self.min_rows or max(DEFAULT_FLOOR, member.min_rows or 1)

    def require_privacy(self, study: Study, site: str, member: Member) -> None:
        if (self.privacy or member.privacy) == "masked" and study.masks_last_layer:
            raise Declined(
                f"{site} takes part in masked studies only, and a network's weights are shared in "
                "the open. Start this agent with --privacy open"
            )
        if (self.privacy or member.privacy) == "masked" and not study.masked:
            raise Declined(
                f"{site} takes part in masked studies only, and this one is open. Run the study "
                "with --privacy masked, or start this agent with --privacy open"
            )


# With `run`, `simulate` and `fit`, one user holds all the rows.
ONE_OWNER = Floor(1, "open")


def refusal(study: Study, site: Site) -> str | None:
    """Why the site's rows, if no more are to come, can have no open record."""
    guard = study.guard
    if guard.is_on and guard.half_life and (reason := _too_forgetful(study, site)):
        return reason
    if study.masked or guard.is_stream:
        return None
    expansions = study.model.expansions if study.is_exact else 0
    objection = guard.objection(site.rows, expansions)
    if not (objection or guard.cross_products or study.is_exact):
        # A network has weights for each level, which its few rows alone would train.
        labels = {n: each for n, each in site.rows.features.items() if isinstance(each, Labels)}
        objection = Guard(guard.min_rows).objection(Rows(labels))
    if not objection:
        return None
    remedy = "Add rows or use fewer columns"
    if objection.column:
        remedy = f"Leave {objection.column} out, correct it, or merge its rare values"
    masks = "; mask the totals of three or more agents (--privacy masked)" * study.is_exact
    return (
        f"the sums of {site.id} could give a row away: {objection}. {remedy}{masks}; or, if all "
        "members may see its rows, turn the guard off with --min-rows 1"
    )


def _too_forgetful(study: Study, site: Site) -> str | None:
    """With forgetting, the effective sample size is at most (1 + decay) / (1 - decay)."""
    guard = study.guard
    assert guard.half_life
    decay, needed = 0.5 ** (1 / guard.half_life), rows_an_update(study, site)
    if 1 + decay >= needed * (1 - decay):
        return None
    return (
        f"with half_life = {guard.half_life:g}, no update can have the {needed} effective rows "
        f"that hide each of them. Make it at least {ceil(needed * log(2) / 2)}; or, if all "
        "members may see the rows, turn the guard off with --min-rows 1"
    )


def rows_an_update(study: Study, site: Site) -> int:
    """The fewest rows that the guard needs in an update with all of the site's levels."""
    counts = {cell: members.sum() for cell, members in study.guard.cells(site.rows)}
    return study.guard.rows_needed(columns_of(counts))


def advice(study: Study | None, sites: Mapping[str, Site], network: Network) -> tuple[str, ...]:
    """What the guard will ask of separate agents. `study` is None if no data is at hand."""
    floors = {name: each.min_rows or DEFAULT_FLOOR for name, each in network.members.items()}
    if max(floors.values()) == 1 or (study and study.algorithm.vertical):
        return ()
    offer = "If one owner holds every site, --min-rows 1 turns the guard off."
    waits = "To hide single rows, a site will share sums only of"
    if study is None:
        return (f"{waits} {ROWS_A_COLUMN} rows or more for each column and level. {offer}",)
    own = {n: replace(study, min_rows=max(study.min_rows, floors[n])) for n in sites if n in floors}
    reasons = [reason for name, each in own.items() if (reason := refusal(each, sites[name]))]
    notes = [f"An agent will not start: {reason}." for reason in reasons[:_MOST_NAMED]]
    if len(reasons) > _MOST_NAMED:
        notes.append(f"Nor will {len(reasons) - _MOST_NAMED:,} more.")
    if study.is_exact:
        needed = max(rows_an_update(each, sites[name]) for name, each in own.items())
        notes.append(f"{waits} {needed:,} rows or more at a time. {offer}")
    return tuple(notes)
