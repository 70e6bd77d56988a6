"""Tables for the terminal: estimates with intervals, and what each agent knows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import isnan
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from peer.models.discrete import DiscretePosterior
from peer.models.inference import validation_of
from peer.models.posterior import Estimate, Posterior
from peer.report.estimates import estimate_cells, fit_sentence
from peer.report.figures import figure, size
from peer.report.learning import measures_sentence
from peer.report.validation import validation_cells
from peer.study.reports import AgentReport, contrast_in

if TYPE_CHECKING:
    from peer.study.outcome import Outcome

_MOST_AGENTS = 60
_NARROW_NAME = 12


def console(stderr: bool = False) -> Console:
    """Names from users' files stay text: no markup, and no folding of lines that are piped."""
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 400
    return made


def printable(text: str) -> str:
    return "".join(
        each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text
    )


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)
) -> Table:
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for position, name in enumerate(header):
        justify = "left" if position in left else "right"
        made.add_column(Text(printable(name)), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        made.add_row(*(Text(printable(str(cell))) for cell in row))
    return made


def plus_minus(estimate: Estimate | None) -> str:
    """The mean, and half the width of the 95% interval."""
    if estimate is None:
        return "-"
    low, high = estimate.interval()
    half_width = (high - low) / 2
    return f"{estimate.mean:.4g}" + ("" if isnan(half_width) else f" ± {half_width:.2g}")


def contrast_sentence(target: str | None, contrast: Mapping[str, Any] | None) -> list[str]:
    """One sentence for a logistic model, and none for another."""
    if contrast is None:
        return []
    name, modelled = target or "the target", ", ".join(f'"{each}"' for each in contrast["modelled"])
    each = " each" * (len(contrast["modelled"]) > 1)
    return [
        f"The coefficients are log-odds of {name} = {modelled},{each} against the reference "
        f'"{contrast["reference"]}".'
    ]


def sentences_on(target: str | None, posterior: Posterior) -> list[str]:
    """What stands under the table of coefficients."""
    return contrast_sentence(target, contrast_in(posterior)) + fit_sentence(posterior)


def print_estimates(target: str | None, posterior: Posterior, out: Console) -> None:
    if posterior.estimates():
        out.print(table(*estimate_cells(posterior)), "")
    for line in sentences_on(target, posterior):
        out.print(printable(line), soft_wrap=True)
    if validation := validation_of(posterior):
        out.print("", table(*validation_cells(validation)), "")


def print_outcome(outcome: Outcome, out: Console, with_agents: bool = True) -> None:
    agents = list(outcome.agents.values())
    if with_agents and agents:
        out.print(_agents_table(outcome), "")
    best = outcome.best_informed
    if best and (posterior := best.posterior) and (estimates := posterior.estimates()):
        whose = "every agent" if outcome.complete and best.report.agreement else best.report.id
        what = "estimate" if all(isnan(e.scale) for e in estimates.values()) else "posterior"
        out.print(printable(f"The {what} of {whose}:"))
        if isinstance(posterior, DiscretePosterior):
            likeliest = sorted(posterior.probabilities.items(), key=lambda each: -each[1])[:10]
            out.print(
                table(["hypothesis", "probability"], [(n, f"{p:.4g}") for n, p in likeliest]), ""
            )
        print_estimates(outcome.plan.study.schema.target, posterior, out)
    print_summaries(best.posterior if best else None, out)
    for line in measures_sentence(each.report for each in agents):
        out.print(line, soft_wrap=True)
    for note in outcome.notes[len(outcome.plan.notes) :]:
        out.print(printable(f"Note: {note}."), soft_wrap=True)
    state = "Complete" if outcome.complete else "Not complete"
    cost = f"{outcome.seconds:.2f} s, {size(outcome.bytes)} sent"
    out.print(f"{state}: {outcome.coverage()}, {cost}.", soft_wrap=True)


def print_summaries(posterior: Posterior | None, out: Console) -> None:
    from peer.report.summaries import summary_tables

    for caption, header, rows in summary_tables(posterior):
        out.print(printable(f"{caption}:"), table(header, rows), "", sep="\n")


def _agents_table(outcome: Outcome) -> Table:
    agents = list(outcome.agents.values())
    # Sites with rows left out are always shown.
    shown = [each for at, each in enumerate(agents) if at < _MOST_AGENTS or each.report.left_out]
    estimates = [each.posterior.estimates() if each.posterior else {} for each in shown]
    # Agents may have different columns, or know of different levels.
    every = list(dict.fromkeys(name for known in estimates for name in known))
    names = every if len(every) <= 3 else []
    scores = [name for name in agents[0].test if name != "rows"]
    header = ["agent", "rows", "rounds", "sent", *names, *scores]
    rows = [
        [
            *(each.report.id, each.report.rows_text, each.report.rounds, size(each.report.bytes)),
            *(plus_minus(known.get(name)) for name in names),
            *(figure(each.test.get(name)) for name in scores),
        ]
        for each, known in zip(shown, estimates, strict=True)
    ]
    if any(each.report.left_out for each in shown):
        header.append("left out")
        for row, each in zip(rows, shown, strict=True):
            row.append(", ".join(f"{n:,} {why}" for why, n in each.report.left_out.items()))
    if len(agents) > len(shown):
        rows.append([f"{len(agents) - len(shown):,} more"])
    return table(header, rows, left=(0, 4 + len(names) + len(scores)))


def reports_table(reports: Mapping[str, AgentReport], members: int, narrow: bool = False) -> Table:
    """Who follows whom, how far apart they are, and how much of the network each has heard.

    A `narrow` one has one line of 80 columns an agent: it cuts names, and omits links.
    """

    def row(report: AgentReport) -> list[object]:
        followed = report.neighbours.get(report.following or "")
        known = len(report.members) or members  # its own network file may list others
        heard = known - len(report.missing)
        down = [
            f"{name} {each.state}" for name, each in report.neighbours.items() if each.state != "up"
        ]
        return [
            *(report.id, report.rows_text, report.rounds, report.following or report.phase),
            "-" if followed is None or followed.kl is None else f"{followed.kl:.3g}",
            *(f"{heard}/{max(known, members)}", size(report.bytes), ", ".join(down)),
        ]

    header = ["agent", "rows", "round", "follows", "KL", "data of", "sent", "neighbours"]
    rows = [row(each) for each in reports.values()]
    kept = len(header) - (narrow or not any(each[-1] for each in rows))
    made = table(header[:kept], (each[:kept] for each in rows), left=(0, 3, 5, 7))
    made.collapse_padding = True
    for column in (made.columns[0], made.columns[3]) if narrow else ():
        column.max_width, column.no_wrap, column.overflow = _NARROW_NAME, True, "ellipsis"
    return made
