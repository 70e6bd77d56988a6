"""Coverage of a treatment's 95% interval where sites differ: python -m benchmarks.site_effects

Four sites of 300 rows give the treatment at rates of 0.2 to 0.8. Their intercepts rise in step
with that rate, which is the worst case. The models are driven directly.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from benchmarks.commands import print_header, print_row
from peer.data.rows import Labels, Rows
from peer.models.site_effects.posterior import with_intercepts
from tests.site_records import fitted

EFFECT, ROWS, RATES = 0.3, 300, np.linspace(0.2, 0.8, 4)
# From the lowest intercept to the highest, in log-odds. The other models get half of it, since
# their rows hold four times the information.
RANGES = (0.0, 3.0, 0.2, 0.4, 0.8)
# No rule was tuned on these.
SEEDS = range(10_000, 10_500)


def study(family: str, intercepts: np.ndarray, random: np.random.Generator) -> list[Rows]:
    sites = []
    for rate, intercept in zip(RATES, intercepts, strict=True):
        treated = (random.random(ROWS) < rate).astype(float)
        predictor = intercept + EFFECT * treated
        if family == "logistic":
            target = Labels((random.logistic(predictor) > 0).astype(np.int32), ("no", "yes"))
        elif family == "poisson":
            target = random.poisson(np.exp(predictor)).astype(float)
        else:
            target = random.normal(predictor)
        sites.append(Rows({"treated": treated, "age": random.normal(60, 10, ROWS)}, target))
    return sites


def coverage(family: str, spread: float, seeds: range) -> np.ndarray:
    """Per cent: covered by default, by the test of equal intercepts alone, by pooling; pooled."""
    counts = np.zeros(4)
    intercepts = np.linspace(-0.5, 0.5, 4) * spread * (1 if family == "logistic" else 0.5)
    for seed in seeds:
        fit = fitted(family, study(family, intercepts, np.random.default_rng(seed)))
        default, own = fit.posterior.estimates(), with_intercepts(fit.posterior)
        pooled = own.pooled_estimates() if own else default
        alone = default if fit.quality["site_p_value"] < 0.01 else pooled
        intervals = (each["treated"].interval() for each in (default, alone, pooled))
        counts += [*(low < EFFECT < high for low, high in intervals), own is None]
    return 100 * counts / len(seeds)


def main(families: Sequence[str]) -> None:
    print_header(
        "Model", "Range", "Default", "The first test alone", "Ignoring the site", "Left pooled"
    )
    for family in families:
        for spread in RANGES:
            shares = (f"{each:.1f}" for each in coverage(family, spread, SEEDS))
            print_row(family, f"{spread:g}", *shares)


if __name__ == "__main__":
    main(sys.argv[1:] or ("linear", "logistic", "poisson"))
