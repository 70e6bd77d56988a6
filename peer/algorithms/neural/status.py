"""What an agent reports of a neural study: its scores, and what the shared model waits for."""

from __future__ import annotations

from peer.algorithms.neural.clearance import Clearance
from peer.algorithms.neural.models import Models
from peer.algorithms.neural.rule import TemperedRule
from peer.algorithms.neural.statistics import SharedStatistics
from peer.algorithms.neural.validation import SharedScores
from peer.algorithms.rule import Status
from peer.totals.guard import LOWER_THE_FLOOR


def status_of(
    statistics: SharedStatistics,
    models: Models,
    validation: SharedScores,
    body: TemperedRule | None,
    clearance: Clearance,
    *,
    is_adopted: bool,
    is_paused: bool,
    is_format_1: bool,
    rounds: int,
) -> Status:
    """`body` is the training under way. `is_adopted`: this generation's body has been chosen."""
    me = statistics.ledger.roster.me
    fitting = models.fitting if is_adopted else None
    is_done = (is_adopted and models.is_finished) or is_format_1 or not statistics.leader
    (notes, problems), missing = statistics.source.explain(me), set(statistics.ledger.missing)
    left_out = statistics.source.left_out
    if statistics.withheld:
        left_out["min_rows"] += len(statistics.source.rows)
        (notes if statistics.source.floor.is_stream else problems).append(
            f"the rows of {me} wait, as others could tell their sums from the rest: "
            f"{statistics.withheld}. Add rows, or {LOWER_THE_FLOOR}"
        )
    own_notes = tuple(notes)
    problems += [clearance.obstacle] if clearance.obstacle and not is_done else []
    problems += [fitting.problem] if fitting and fitting.problem else []
    interim = "" if is_done else "training has not finished"
    abstains = clearance.abstains and models.adoption and models.adoption.layer
    if fitting and not is_done and abstains and me in fitting.stages.roster.members:
        problems.append(f"{me} adds to no total, though the floor of {statistics.leader} allows it")
    if statistics.has_withdrawn:
        notes.append(f"{me} has withdrawn or been removed, and its rows are not used")
    notes += clearance.notes
    if body and body.diverged:
        notes.append(f"training diverges at {me}, so its last round was left out")
    if is_paused and models.fitting and (awaited := models.fitting.stages.awaited):
        notes.append(f"training pauses for a preview, which waits for {', '.join(awaited):.500}")
    answering = models.answering(body)
    if answering and not models.final:
        notes.append("a preview from earlier in training answers, until the model is finished")
    elif answering and not is_done:
        notes.append("the last finished model answers, while a new one learns the rows as they are")
        interim = "this is the last finished model, and the rows have changed since"
    if answering and not is_done:
        missing |= statistics.sizes.keys() - {*answering.adoption.sites, *clearance.left_out}
    if is_done and models.finished and models.finished.adoption.layer is None:
        notes.append("the model has no exact last layer, so no row is marked unfamiliar")
    if not (is_done or clearance.obstacle or (body and body.has_rounds_left())):
        awaited = validation.unfinished(statistics.sizes) or (str(statistics.leader),)
        awaited = tuple(statistics.ledger.missing) if clearance.awaits_members else awaited
        awaited = fitting.stages.awaited if fitting else awaited
        notes += [f"the shared model waits for {', '.join(awaited):.500}"] * bool(awaited)
    scores = models.finished.scores if models.finished and is_done else validation.total()
    quality = {"progress": body.progress if body else 1.0}
    quality |= {"weight_sd": body.typical_sd()} if body else {}
    stage = fitting.stages.stage if fitting else None
    return Status(
        rows=len(statistics.rows),
        missing=tuple(sorted(missing)),
        versions=statistics.ledger.versions,
        pending=not is_done or statistics.has_update,
        agreement=f"{statistics.subject ^ models.version[0] ^ (stage.key if stage else 0):016x}",
        left_out={why: count for why, count in left_out.items() if count},
        quality=quality | scores.quality(validation.has_classes),
        notes=tuple(notes),
        own_notes=own_notes,
        problems=tuple(problems),
        withdrawn=statistics.has_withdrawn,
        interim=interim,
        rounds=rounds or (stage.number if stage else 0),
    )
