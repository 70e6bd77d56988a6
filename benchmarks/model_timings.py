"""Each model of tables through each interface, beside statsmodels on the pooled file.

Every time includes reading the files. `python -m benchmarks.interfaces` runs this last; alone it is

python -m benchmarks.model_timings [ROWS...]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf

import peer
from benchmarks.commands import measure, network_on, print_header, print_row

SIZES = 2_000, 1_000_000
SITES = "a", "b", "c", "d"
TERMS = "age * treated + smoking + log(crp) + x1 + x2 + x3"
POOLED = TERMS.replace("log", "np.log")
# The options of each model, and the same work on a pooled frame.
MODELS = {
    "linear": (
        {"formula": f"level ~ {TERMS}"},
        lambda f: smf.ols(f"level ~ {POOLED}", f).fit().bse,
    ),
    "logistic": (
        {"formula": f"ill ~ {TERMS}"},
        lambda f: smf.logit(f"ill ~ {POOLED}", f).fit(disp=False).bse,
    ),
    "logistic, `--validation`": ({"formula": f"ill ~ {TERMS}", "validation": True}, None),
    "poisson": (
        {"formula": f"visits ~ {TERMS}", "model": "poisson"},
        lambda f: smf.poisson(f"visits ~ {POOLED}", f).fit(disp=False).bse,
    ),
    "cox": (
        {"formula": f"Surv(days, died) ~ {TERMS}"},
        lambda f: smf.phreg(f"days ~ {POOLED}", f, "died", strata="site", ties="efron").fit().bse,
    ),
    "kaplan-meier": (
        {"formula": "Surv(days, died) ~ 1", "by": "smoking"},
        lambda f: [sm.SurvfuncRight(each.days, each.died) for _, each in f.groupby("smoking")],
    ),
    "describe": (
        {"model": "describe", "by": "smoking"},
        lambda f: [each.describe(include="all") for each in (f, f.groupby("smoking"))],
    ),
}


def write_sites(folder, rows):
    """Returns the sites' files. Their rows are in pooled.csv too."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 3)), columns=["x1", "x2", "x3"]).assign(
        age=random.normal(60, 10, rows).round(),
        treated=random.integers(2, size=rows),
        smoking=random.choice(["never", "former", "current"], rows),
        crp=random.lognormal(2, 0.7, rows),
        site=random.choice(SITES, rows),
    )
    risk = (frame.age - 60) / 30 - 0.3 * frame.treated + 0.2 * frame.x1
    frame = frame.assign(
        level=risk + random.normal(size=rows),
        ill=(random.logistic(size=rows) < risk).astype(int),
        visits=random.poisson(np.exp(risk)),
        days=np.ceil(random.exponential(300 * np.exp(-risk))).astype(int),
        died=(random.random(rows) < 0.6).astype(int),
    ).round(4)
    frame.to_csv(folder / "pooled.csv", index=False)
    for site, own in frame.groupby("site"):
        own.drop(columns="site").to_csv(folder / f"{site}.csv", index=False)
    return [folder / f"{site}.csv" for site in SITES]


def timed(work, *arguments, **options):
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def time_models(folder, rows):
    files = write_sites(folder, rows)
    interfaces = "`baygo run`", "`baygo simulate`", "`peer.fit`", "`baygo study submit`, masked"
    print_header(f"Seconds, {rows:,} rows", *interfaces, "statsmodels or pandas")
    with network_on(folder, dict(zip(SITES, files, strict=True))) as (network, _):
        for number, (name, (options, pooled)) in enumerate(MODELS.items()):
            flags = [f"--{key}" + f"={each}" * (each is not True) for key, each in options.items()]
            seconds = [
                measure("run", *files, *flags).seconds,
                measure("simulate", *files, *flags).seconds,
                timed(peer.fit, files, **options),
                measure("study", "submit", network, f"--name=s{number}", "--wait", *flags).seconds,
            ]
            if pooled:
                seconds.append(timed(lambda fit: fit(pd.read_csv(folder / "pooled.csv")), pooled))
            print_row(name, *(f"{each:.2f}" for each in seconds), *["-"] * (not pooled))


def main(sizes=SIZES):
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            time_models(Path(folder), rows)


if __name__ == "__main__":
    main([*map(int, sys.argv[1:])] or SIZES)
