"""report.html: one page with no scripts, that fetches nothing."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.resources import files
from itertools import pairwise
from math import isfinite
from statistics import median

from peer.models.descriptive.summary import SummaryTables
from peer.models.discrete import DiscretePosterior
from peer.models.posterior import Estimate
from peer.report.calibration import calibration_section
from peer.report.charts import interval_chart, line_chart
from peer.report.description import description_section
from peer.report.estimates import reading_sentence
from peer.report.figures import figure, size
from peer.report.forest import forest_table
from peer.report.graph import MOST_WITH_ALL_ARROWS, graph_figure
from peer.report.history import MOST_TRACED_AGENTS, History, Moment
from peer.report.learning import MEASURES, measures_sentence
from peer.report.markup import Markup, table, tag
from peer.report.overview import overview, title_of
from peer.report.summary_sections import summary_sections
from peer.report.terminal import sentences_on
from peer.study.baseline import estimates_alone
from peer.study.outcome import AgentOutcome, Outcome

_MOST_SITES_DRAWN = 60
_MOST_COEFFICIENTS_DRAWN = 24
# The least distance that the chart of convergence shows.
_FLOOR = 1e-4


def report_page(outcome: Outcome, history: History) -> str:
    study, best = outcome.plan.study, outcome.best_informed
    posterior = best.posterior if best else None
    curves = {"Learning curves": _curves(outcome, history.moments)}
    if isinstance(posterior, SummaryTables):
        sections = summary_sections(posterior) | curves
    elif best:
        sections = {
            "Estimates": _estimates(outcome, best),
            "Scores": _scores(outcome),
            **curves,
            "Calibration": calibration_section(outcome, best) if study.schema.target else [],
            "Description": description_section(study.schema, posterior),
            "Site by site": _site_by_site(outcome, best),
        }
    else:
        sections = {"Estimates": [tag("p", "No agent has a posterior.")], **curves}
    sections |= {"Agents": [_agents(outcome)], "Who followed whom": _graph(outcome)}
    title = title_of(study, posterior)
    body = tag(
        "body",
        tag("h1", title),
        *overview(outcome),
        *(tag("section", tag("h2", name), *parts) for name, parts in sections.items() if parts),
    )
    style = Markup(files(__package__).joinpath("report.css").read_text(encoding="utf-8"))
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"{tag('title', title)}{tag('style', style)}</head>{body}</html>\n"
    )


def _estimates(outcome: Outcome, best: AgentOutcome) -> list[Markup]:
    assert best.posterior is not None
    if not best.posterior.estimates():
        return []
    agreed = outcome.complete and best.report.agreement
    parts = [] if agreed else [tag("p", f"The posterior of {best.report.id}.")]
    if isinstance(best.posterior, DiscretePosterior):
        likeliest = sorted(best.posterior.probabilities.items(), key=lambda each: -each[1])
        parts.append(table(["hypothesis", "probability"], [(n, figure(p)) for n, p in likeliest]))
    sentences = sentences_on(outcome.plan.study.schema.target, best.posterior)
    about = tag("p", " ".join([*reading_sentence(best.posterior), *sentences]))
    return [*parts, forest_table(best.posterior), about]


def _scores(outcome: Outcome) -> list[Markup]:
    agents = outcome.agents.values()
    parts = [tag("p", each) for each in measures_sentence(each.report for each in agents)]
    found: dict[str, list[float]] = {}
    for agent in agents:
        for name, value in agent.test.items():
            if name != "rows" and value is not None and isfinite(value):
                found.setdefault(name, []).append(value)
    rows = [(name, figure(min(each)), figure(max(each))) for name, each in found.items()]
    return parts + [table(["on the test rows", "lowest agent", "highest agent"], rows)] * bool(rows)


def _site_by_site(outcome: Outcome, best: AgentOutcome) -> list[Markup]:
    """A site alone can be fitted only by one who holds its rows, and is not shown under masks."""
    assert best.posterior is not None
    plan, estimates = outcome.plan, best.posterior.estimates()
    if len(plan.sites) == 1 or not estimates or plan.study.masked:
        return []
    if plan.study.is_exact and not any(len(site.rows) for site in plan.sites.values()):
        return []
    by_size = sorted(outcome.agents, key=lambda name: -outcome.agents[name].report.rows)
    names = by_size[:: (len(by_size) - 1) // _MOST_SITES_DRAWN + 1]
    sites: Mapping[str, Mapping[str, Estimate]]
    if plan.study.is_exact:
        sites = estimates_alone(plan, names, best.posterior)
        about = "Grey: each site's 95% interval for the coefficient, alone. Blue: the network's."
    else:
        sites = {n: each.estimates() for n in names if (each := outcome.agents[n].posterior)}
        about = "Where each agent ended, with its 95% interval if the algorithm gives one."
    drawn = list(estimates)[:_MOST_COEFFICIENTS_DRAWN]
    if len(names) < len(by_size) or len(drawn) < len(estimates):
        about += (
            f" Drawn are {len(names):,} of {len(by_size):,} sites, and {len(drawn):,} of "
            f"{len(estimates):,} coefficients."
        )
    if not any(sites.values()):
        return []
    charts = (
        interval_chart(
            name,
            {site: found[name] for site, found in sites.items() if name in found},
            estimates[name] if plan.study.is_exact else None,
        )
        for name in drawn
    )
    return [tag("p", about), tag("div", *charts, class_="charts")]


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
    rows = {n: None if outcome.is_masked else a.report.rows for n, a in outcome.agents.items()}
    return [tag("p", about), graph_figure(neighbours, followed, rows)]


def _training_charts(moments: list[Moment]) -> list[Markup]:
    def series(*names: str) -> dict[str, list[tuple[float, float]]]:
        found = {n: [(m.seconds, m.measures[n]) for m in moments if n in m.measures] for n in names}
        return {MEASURES[name]: points for name, points in found.items() if points}

    charts = (
        ("Loss", series("loss", "validation_loss"), None),
        ("Accuracy", series("validation_accuracy"), lambda share: f"{100 * share:.4g}%"),
        ("Root mean square error", series("validation_rmse"), None),
    )
    return [
        line_chart(title, "seconds", lines, text, from_zero=title != "Accuracy")
        for title, lines, text in charts
        if lines
    ]


def _curves(outcome: Outcome, moments: list[Moment]) -> list[Markup]:
    if len(moments) < 2:
        return []
    count = len(outcome.plan.network.members)
    heard = [(each.seconds, (each.agents * count - each.lacking) / count**2) for each in moments]
    spread = line_chart("How far the data had spread", "seconds", {"": heard}, "{:.0%}".format)
    charts = _training_charts(moments)
    # A study in stages starts from nothing with every total, so its chart would be a sawtooth.
    charts += [spread] * all(before <= after for (_, before), (_, after) in pairwise(heard))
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
    sent = [(each.seconds, each.bytes) for each in moments]
    charts.append(line_chart("Bytes sent, summaries included", "seconds", {"": sent}, size))
    cost = f"The run took {outcome.seconds:.2f} s, and the agents sent {size(outcome.bytes)}."
    return [tag("p", cost), tag("div", *charts, class_="charts")]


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


def _agents(outcome: Outcome) -> Markup:
    agents = outcome.agents.values()
    scores = list(dict.fromkeys(name for each in agents for name in each.test if name != "rows"))

    def row(agent: AgentOutcome) -> list[object]:
        report = agent.report
        followed = sorted(report.neighbours.items(), key=lambda each: -each[1].selections)[:4]
        return [
            *(report.id, report.rows_text, f"{report.rounds:,}", size(report.bytes)),
            *("-" if (score := agent.test.get(name)) is None else figure(score) for name in scores),
            ", ".join(f"{name} ({each.selections})" for name, each in followed if each.selections),
            ", ".join(f"{count:,} {why}" for why, count in report.left_out.items()),
        ]

    header = ["agent", "rows", "rounds", "sent", *scores, "followed most", "left out"]
    kept = len(header) - (not any(each.report.left_out for each in agents))
    rows = (row(each)[:kept] for each in agents)
    return table(header[:kept], rows, left=(0, len(header) - 2, len(header) - 1))
