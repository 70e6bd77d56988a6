"""What an agent reports of a neural study: its scores, and what the shared model waits for."""

from __future__ import annotations

from peer.algorithms.neural.models import Models
from peer.algorithms.neural.rule import TemperedRule
from peer.algorithms.neural.statistics import SharedStatistics
from peer.algorithms.neural.validation import SharedScores
from peer.algorithms.rule import Status
from peer.totals.masking.sites import FEWEST_SITES


def status_of(
    statistics: SharedStatistics,
    models: Models,
    validation: SharedScores,
    body: TemperedRule | None,
    *,
    is_adopted: bool,
    is_format_1: bool,
    lacks_partners: bool,
    awaits_members: bool,
    rounds: int,
) -> Status:
    """`body` is the training under way. `is_adopted`: this generation's body has been chosen."""
    me = statistics.ledger.roster.me
    fitting = models.fitting if is_adopted else None
    is_done = (is_adopted and models.is_finished) or is_format_1 or not statistics.leader
    notes, missing = [], set(statistics.ledger.missing)
    interim = "" if is_done else "the model is still in training"
    if statistics.has_withdrawn:
        notes.append(f"{me} has withdrawn or been removed, and its rows are not used")
    if lacks_partners:
        notes.append(
            f"masks need {FEWEST_SITES} sites with rows, so no sums are shared and the last layer "
            "is only trained. For its exact fit, start again with `privacy` set to open"
        )
    if body and body.diverged:
        notes.append(f"training diverges at {me}, so its last round was left out")
    if models.finished and not is_done:
        notes.append("the last finished model answers, while a new one learns the rows as they are")
        missing |= statistics.sizes.keys() - set(models.finished.adoption.sites)
        interim = "this is the last finished model, and the rows have changed since"
    if is_done and models.finished and models.finished.adoption.layer is None:
        notes.append("the model has no exact last layer, so no row is marked unfamiliar")
    if not (is_done or (body and body.has_rounds_left())):
        awaited = validation.unfinished(statistics.sizes) or (str(statistics.leader),)
        awaited = tuple(statistics.ledger.missing) if awaits_members else awaited
        awaited = fitting.stages.awaited if fitting else awaited
        notes += [f"the shared model waits for {', '.join(awaited):.500}"] * bool(awaited)
    scores = models.finished.scores if models.finished and is_done else validation.total()
    quality = {"progress": body.progress if body else 1.0}
    quality |= {"weight_sd": body.typical_sd()} if body else {}
    stage = fitting.stages.stage if fitting else None
    is_short = statistics.waiting and not statistics.has_update
    return Status(
        rows=len(statistics.rows),
        missing=tuple(sorted(missing)),
        versions=statistics.ledger.versions,
        pending=not is_done or statistics.has_update,
        agreement=f"{statistics.subject ^ models.version[0] ^ (stage.key if stage else 0):016x}",
        left_out={"min_rows": statistics.waiting} if is_short else {},
        quality=quality | scores.quality(validation.has_classes),
        notes=tuple(notes),
        problems=(fitting.problem,) if fitting and fitting.problem else (),
        withdrawn=statistics.has_withdrawn,
        interim=interim,
        rounds=rounds or (stage.number if stage else 0),
    )
