"""report.html: one page with no scripts, that fetches nothing."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.resources import files
from math import isfinite
from statistics import median

from peer.models.descriptive.summary import Summary
from peer.models.discrete import DiscretePosterior
from peer.models.posterior import Estimate
from peer.report.calibration import calibration_section
from peer.report.charts import interval_chart, line_chart
from peer.report.graph import MOST_WITH_ALL_ARROWS, graph_figure
from peer.report.history import MOST_TRACED_AGENTS, History, Moment
from peer.report.markup import Markup, table, tag
from peer.report.summary_sections import summary_sections
from peer.report.terminal import ESTIMATE_HEADER, contrast_sentence, estimate_row, figure, size
from peer.study.baseline import estimates_alone
from peer.study.outcome import AgentOutcome, Outcome
from peer.study.reports import contrast_in

_MOST_SITES_DRAWN = 60
_MOST_COEFFICIENTS_DRAWN = 24
_MOST_NOTES = 100
# The least distance that the chart of convergence shows.
_FLOOR = 1e-4


def report_page(outcome: Outcome, history: History) -> str:
    study = outcome.plan.study
    best = outcome.best_informed
    nothing = [tag("p", "No agent has a posterior.")]
    if best and isinstance(best.posterior, Summary):
        sections = summary_sections(best.posterior)
    else:
        sections = {"Estimates": _estimates(outcome, best) if best else nothing}
        if study.schema.target:
            sections["Calibration"] = calibration_section(outcome, best) if best else nothing
    sections |= {
        "Who followed whom": _graph(outcome),
        "Convergence": _convergence(outcome, history.moments),
        "Bytes": _bytes(history.moments),
        "Agents": [_agents(outcome)],
    }
    subject = study.schema.target or study.schema.formula or "The sites' rows"
    title = f"{subject}: {study.model.name} model, by {study.algorithm.name}"
    body = tag(
        "body",
        tag("h1", title),
        *_summary(outcome),
        *(tag("section", tag("h2", name), *parts) for name, parts in sections.items()),
    )
    style = Markup(files(__package__).joinpath("report.css").read_text(encoding="utf-8"))
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"{tag('title', title)}{tag('style', style)}</head>{body}</html>\n"
    )


def _summary(outcome: Outcome) -> list[Markup]:
    state = "Complete" if outcome.complete else "Not complete"
    facts = {
        "result": state,
        "agents": f"{len(outcome.plan.network.members):,}",
        "rows used": f"{outcome.rows_used:,}",
        "rows left out": f"{outcome.rows_read - outcome.rows_used:,}",
        "seconds": f"{outcome.seconds:.2f}",
        "sent": size(outcome.bytes),
    }
    tiles = (tag("div", tag("b", value), name) for name, value in facts.items())
    notes = [tag("li", each.removesuffix(".") + ".") for each in outcome.notes[:_MOST_NOTES]]
    if len(outcome.notes) > _MOST_NOTES:
        notes.append(tag("li", "The other notes are in result.json."))
    warning = [tag("p", shortfall, class_="warning")] if (shortfall := outcome.shortfall()) else []
    closing = tag("p", f"{state}: {outcome.coverage()}.")
    return [tag("div", *tiles, class_="tiles"), closing, *warning, tag("ul", *notes)]


def _estimates(outcome: Outcome, best: AgentOutcome) -> list[Markup]:
    assert best.posterior is not None
    if not (estimates := best.posterior.estimates()):
        return [tag("p", "This model has too many weights to read one by one.")]
    plan, agreed = outcome.plan, outcome.complete and best.report.agreement
    parts = [tag("p", f"The posterior of {'every agent' if agreed else best.report.id}.")]
    if isinstance(best.posterior, DiscretePosterior):
        likeliest = sorted(best.posterior.probabilities.items(), key=lambda each: -each[1])
        parts.append(table(["hypothesis", "probability"], [(n, figure(p)) for n, p in likeliest]))
    parts.append(table(ESTIMATE_HEADER, map(estimate_row, estimates, estimates.values())))
    sentences = contrast_sentence(plan.study.schema.target, contrast_in(best.posterior))
    parts += [tag("p", each) for each in sentences]
    if len(plan.sites) == 1:
        return parts
    by_size = sorted(outcome.agents, key=lambda name: -outcome.agents[name].report.rows)
    names = by_size[:: (len(by_size) - 1) // _MOST_SITES_DRAWN + 1]
    sites: Mapping[str, Mapping[str, Estimate]]
    if plan.study.is_exact:
        sites = estimates_alone(plan, names, best.posterior)
        about = "Grey: the 95% interval that each site would have had alone. Blue: the network's."
    else:
        sites = {n: each.estimates() for n in names if (each := outcome.agents[n].posterior)}
        about = "Where each agent ended, with its 95% interval if the algorithm gives one."
    drawn = list(estimates)[:_MOST_COEFFICIENTS_DRAWN]
    if len(names) < len(by_size) or len(drawn) < len(estimates):
        about += (
            f" Drawn are {len(names):,} of {len(by_size):,} sites, and {len(drawn):,} of "
            f"{len(estimates):,} coefficients."
        )
    charts = (
        interval_chart(
            name,
            {site: found[name] for site, found in sites.items() if name in found},
            estimates[name] if plan.study.is_exact else None,
        )
        for name in drawn
    )
    return [*parts, tag("p", about), tag("div", *charts, class_="charts")]


def _graph(outcome: Outcome) -> list[Markup]:
    members = outcome.plan.network.members
    followed = {
        name: {other: each.selections for other, each in agent.report.neighbours.items()}
        for name, agent in outcome.agents.items()
    }
    about = "A line joins neighbours, and a larger dot holds more rows. "
    if not any(any(counts.values()) for counts in followed.values()):
        about += "No agent chose one neighbour to follow."
    elif len(members) <= MOST_WITH_ALL_ARROWS:
        about += "An arrow points at a neighbour that was followed: the thicker, the more often."
    else:
        about += "Each agent's arrow points at the neighbour that it followed most."
    neighbours = {name: each.neighbours or () for name, each in members.items()}
    rows = {name: each.report.rows for name, each in outcome.agents.items()}
    return [tag("p", about), graph_figure(neighbours, followed, rows)]


def _convergence(outcome: Outcome, moments: list[Moment]) -> list[Markup]:
    count = len(outcome.plan.network.members)
    heard = [(each.seconds, (each.agents * count - each.lacking) / count**2) for each in moments]
    charts = [line_chart("How far the data had spread", "seconds", {"": heard}, "{:.0%}".format)]
    found = [(each.seconds, _distances(outcome, each)) for each in moments]
    if any(distances for _, distances in found):
        series = {
            name: [(seconds, max(pick(each), _FLOOR)) for seconds, each in found if each]
            for name, pick in (("furthest agent", max), ("median agent", median))
        }
        sure = any(
            isfinite(each["sd"] or float("nan"))
            for agent in outcome.agents.values()
            for each in agent.report.coefficients.values()
        )
        title = "Distance from the final estimates" + ", in sds" * sure
        title += f" ({MOST_TRACED_AGENTS} agents at most)" * (count >= MOST_TRACED_AGENTS)
        charts.append(line_chart(title, "seconds", series, logarithmic=True))
    elif kls := [(each.seconds, each.kl) for each in moments if each.kl and each.kl > 0]:
        title = "Median KL divergence between neighbours"
        charts.append(line_chart(title, "seconds", {"": kls}, logarithmic=True))
    else:
        rounds = [(each.seconds, each.rounds) for each in moments]
        charts.append(line_chart("Rounds of the slowest agent", "seconds", {"": rounds}))
    return [tag("div", *charts, class_="charts")]


def _distances(outcome: Outcome, moment: Moment) -> list[float]:
    """For each agent traced, how far its furthest coefficient was from where it ended."""
    distances = []
    for name in moment.means.keys() & outcome.agents.keys():
        gaps = []
        for term, end in outcome.agents[name].report.coefficients.items():
            if (mean := moment.means[name].get(term)) is not None and end["mean"] is not None:
                sd = end["sd"]
                gaps.append(abs(mean - end["mean"]) / (sd if sd and isfinite(sd) else 1))
        distances += [max(gaps)] if gaps else []
    return distances


def _bytes(moments: list[Moment]) -> list[Markup]:
    sent = [(each.seconds, each.bytes) for each in moments]
    chart = line_chart("Sent between agents, summaries included", "seconds", {"": sent}, size)
    return [tag("div", chart, class_="charts")]


def _agents(outcome: Outcome) -> Markup:
    agents = outcome.agents.values()
    scores = list(dict.fromkeys(name for each in agents for name in each.test if name != "rows"))

    def row(agent: AgentOutcome) -> list[object]:
        report = agent.report
        followed = sorted(report.neighbours.items(), key=lambda each: -each[1].selections)[:4]
        return [
            *(report.id, f"{report.rows:,}", f"{report.rounds:,}", size(report.bytes)),
            *("-" if (score := agent.test.get(name)) is None else figure(score) for name in scores),
            ", ".join(f"{name} ({each.selections})" for name, each in followed if each.selections),
            ", ".join(f"{count:,} {why}" for why, count in report.left_out.items()),
        ]

    header = ["agent", "rows", "rounds", "sent", *scores, "followed most", "left out"]
    return table(header, map(row, agents), left=(0, len(header) - 2, len(header) - 1))
