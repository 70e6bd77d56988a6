"""Site effects on open records, without a network: quick enough for hundreds of studies."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from peer.data.rows import Rows
from peer.models.design import Layout
from peer.models.evidence import Evidence, Fit, Groups, OpenTotals
from peer.models.generalised.model import Generalised
from peer.models.likelihoods.logistic import Logistic
from peer.models.likelihoods.poisson import Poisson
from peer.models.linear import Linear
from peer.models.site_effects.options import SiteOptions
from peer.models.site_effects.records import SiteEffects


def fitted(family: str, sites: Sequence[Rows], **options: object) -> Fit:
    """The sites renew their records in turn, until none is stale."""
    layout, rules = Layout.of(sites[0]), SiteOptions.of(options).rules(is_stream=False)
    models, records = [], dict[int, Evidence]()
    for rows in sites:
        likelihood = {"logistic": Logistic(), "poisson": Poisson()}.get(family)
        pooled = Generalised(layout, likelihood) if likelihood else Linear(layout)
        models.append(SiteEffects(OpenTotals(pooled), rules, "a site"))
        models[-1].add(rows)

    def groups(without: int | None = None) -> Groups:
        others = [record for at, record in records.items() if at != without]
        headers = dict.fromkeys(record.header for record in others)
        return {h: np.array([r.values for r in others if r.header == h]) for h in headers}

    for _ in range(50):
        renewed = False
        for at, model in enumerate(models):
            if at not in records or model.is_stale(fit := model.fit(groups())):
                records[at], renewed = model.evidence(groups(without=at)), True
        if not renewed:
            return fit
    raise RuntimeError("the records have not settled")
