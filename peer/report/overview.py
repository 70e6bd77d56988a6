"""The head of the report: what a reader must know before trusting any figure."""

from __future__ import annotations

from collections import Counter

from peer.catalogue import names_code
from peer.models.descriptive.summary import SummaryTables
from peer.models.posterior import Posterior
from peer.models.regression import RegressionPosterior
from peer.models.site_effects.posterior import with_intercepts
from peer.report.figures import p_figure
from peer.report.markup import Markup, tag
from peer.study.outcome import Outcome
from peer.study.reports import contrast_in
from peer.study.study import Study

_MOST_NOTES, _MOST_FEATURES = 100, 30
_PRIVACY = {
    "masked": "Masked: members saw only totals over all sites. Each site reports its row count.",
    "open": "Open: each site's own sums went to every member.",
}


def title_of(study: Study, posterior: Posterior | None) -> str:
    schema, name = study.schema, study.model.name
    subject = schema.target or (schema.formula or "").partition("~")[0].strip()
    if not subject:
        return "Description of the sites' rows"
    if names_code(name):
        return f"{subject}, by {name}"
    kind = "curves" if isinstance(posterior, SummaryTables) else "model"
    return f"{name.upper() if name == 'mlp' else name.title()} {kind} of {subject}"


def overview(outcome: Outcome) -> list[Markup]:
    study, best = outcome.plan.study, outcome.best_informed
    posterior = best.posterior if best else None
    state = "Complete" if outcome.complete else "Not complete"
    verdict = tag("b", f"{state}: "), f"{outcome.coverage()}. {outcome.shortfall() or ''}"
    facts = {
        "Columns" if not (study.schema.target or study.schema.formula) else "Model": _model(
            study, posterior
        ),
        "Left out": _left_out(outcome),
        "Sites": _sites(outcome, posterior),
        "Privacy": _privacy(outcome),
    }
    pairs = (
        part for name, text in facts.items() if text for part in (tag("dt", name), tag("dd", text))
    )
    notes = [tag("li", each.removesuffix(".") + ".") for each in outcome.notes[:_MOST_NOTES]]
    if len(outcome.notes) > _MOST_NOTES:
        notes.append(tag("li", "The other notes are in result.json."))
    warnings = [tag("dt", "Notes"), tag("dd", tag("ul", *notes))] * bool(notes)
    return [
        tag("p", *verdict, class_="verdict" if outcome.complete else "verdict warning"),
        tag("dl", *pairs, *warnings),
    ]


def _model(study: Study, posterior: Posterior | None) -> Markup:
    schema, features = study.schema, study.schema.features or ()
    listed = ", ".join(features[:_MOST_FEATURES]) + " and more" * (len(features) > _MOST_FEATURES)
    terms, parts = schema.formula or " ~ ".join(filter(None, [schema.target, listed])), []
    if schema.where:
        parts.append(f"Only rows where {schema.where}")
    if schema.row_weights:
        parts.append(f"Rows are weighted by {schema.row_weights}")
    if (contrast := contrast_in(posterior)) and len(contrast["modelled"]) == 1:
        parts.append(f'The event is "{contrast["modelled"][0]}", against "{contrast["reference"]}"')
    if not study.is_exact:
        parts.append(f"The algorithm was {study.algorithm.name}")
    return tag("div", tag("code", terms), " ".join(f"{each}." for each in parts))


def _left_out(outcome: Outcome) -> str:
    if outcome.is_masked:
        return "Under masks, each site tells this only to the operator."
    reasons = sum((Counter(each.report.left_out) for each in outcome.agents.values()), Counter())
    if not (count := outcome.rows_read - outcome.rows_used):
        return "No rows."
    why = ", ".join(f"{rows:,} {reason}" for reason, rows in reasons.most_common())
    return f"{count:,} rows ({count / outcome.rows_read:.1%})" + (f": {why}." if why else ".")


def _sites(outcome: Outcome, posterior: Posterior | None) -> str:
    best, study = outcome.best_informed, outcome.plan.study
    if best is None or len(outcome.plan.sites) == 1 or not study.is_exact:
        return ""
    if not isinstance(posterior, RegressionPosterior):
        return ""
    if "time" in study.schema.roles:
        return "Stratified: each site has its own baseline hazard."
    told = "Pooled: all sites share one intercept."
    if by_site := with_intercepts(posterior):
        told = (
            f"Each site has its own intercept ({by_site.site_effects} effects), with an sd of "
            f"{by_site.site_sd:.3g} between sites."
        )
    if (p_value := best.report.quality.get("site_p_value")) is not None:
        shown = p_figure(p_value).replace("<", "< ")
        told += f" Test of equal intercepts: p {shown if '<' in shown else f'= {shown}'}."
    return told + " Errors are clustered by site." * getattr(study.model, "cluster_errors", False)


def _privacy(outcome: Outcome) -> str:
    if not outcome.plan.study.is_exact:
        masks = " The last layer's totals were masked." * (outcome.privacy == "masked")
        return f"The agents exchanged their models, and no rows.{masks}"
    return _PRIVACY[outcome.privacy]
