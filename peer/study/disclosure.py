"""What would leave a site that takes part in a study, in words for its data officer."""

from __future__ import annotations

from peer.models.site_effects.options import SiteOptions
from peer.models.validation.options import asks_validation
from peer.study.submission import Submission


def what_leaves(study: Submission) -> list[str]:
    algorithm, model = study.algorithm, study.model
    columns = ", ".join(study.columns) if study.columns else None
    used = f"the columns {columns}" if columns else "every usable column of the data set"
    lines = [
        f"It reads {used}. No row is sent, and nothing at all before the site approves.",
        "To every member of the network: the names and kinds of those columns, how those with two "
        "values are coded, and "
        + (
            "whether the rows pass the guard alone or nearly repeat an earlier study's."
            if study.is_masked
            else "how many rows are used and left out."
        ),
    ]
    if not algorithm.is_exact(model):
        lines += [
            "To every member, too: the names of the classes and categories in the rows.",
            "To the study's other sites: each column's mean and spread, and in every round the "
            f"site's {kind_of_release(study.algorithm.vertical, False)}.",
            "Weights and beliefs can memorise rows, and a site that receives them may be able to "
            "recover some. No guard or mask covers them.",
        ]
        if algorithm.ends_in_totals(model):
            lines.append(
                "To the same sites: the rows of each class and the site's losses, unmasked; and "
                "for the last layer, sums of the rows' features, of their products and of their "
                "gradients, and each column's histogram, "
                + (
                    "under masks."
                    if study.asks_masks
                    else "unmasked too. Of a site with few rows, these sums can show the rows."
                )
            )
    elif study.is_masked:
        lines.append(
            "To the study's other sites: sums over the rows (counts, and sums of the columns and "
            "of their products), under masks. They see only the total over all sites, and the "
            "names of its categories. If all of them conspire, they can work out this site's sums."
        )
        if isinstance(model, SiteOptions) and (
            model.effects_asked != "none" or model.cluster_errors
        ):
            lines.append(
                "If the sites differ, or errors are clustered, the totals also have sums by site. "
                "Where sites are few, one member can then work out this site's number of rows and "
                "its means of every column, the target's too. Only a study with --site-effects "
                "none and no --cluster-errors keeps these from it."
            )
    else:
        lines.append(
            "To the study's other sites: this site's own sums over its rows (counts, and sums of "
            "the columns and of their products) and the names of its categories, unmasked. They "
            "can fit the model to this site alone."
        )
    if asks_validation(model):
        lines.append("In the same way: the rows of each class, counted in bins of predicted risk.")
    if algorithm.is_exact(model):
        lines.append(
            "Unless the site has turned its guard off, no member can form a sum that rests on so "
            "few rows, of all or of some class or category, that it would show one."
        )
    if study.settings.schema.names is not None:
        lines.append(
            "With --names it names the columns by position, whatever the site calls them: check "
            "which columns those are."
        )
    if study.settings.streams.follow:
        lines.append("Rows that are later added to the file count too, until the study is stopped.")
    if study.modules:
        lines.append(
            f"It runs the code {', '.join(study.modules)} on the rows, if the site allows that, "
            "and such code decides for itself what it sends."
        )
    return [
        *lines,
        "A member that is needed to pass messages on gets what the sites get. The result goes to "
        "the sites, the submitter and the operator.",
    ]


def kind_of_release(is_vertical: bool, is_exact: bool, is_masked: bool = False) -> str:
    if is_exact:
        return "masked sums" if is_masked else "sums"
    return "beliefs" if is_vertical else "weights"
