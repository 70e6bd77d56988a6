"""Tables that are easily misread, through `simulate`, `fit`, separate agents and `predict`."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from click.testing import CliRunner

import peer
from peer.cli.simulate import command as simulate
from peer.errors import BaygoError
from tests.separate import separately

ROWS = 360
_random = np.random.default_rng(1)
X, NOISE = _random.normal(size=(2, ROWS)).round(2)
LINE = pd.DataFrame({"site": np.resize(list("abc"), ROWS), "x": X, "y": (2 * X + NOISE).round(2)})
BINARY = LINE.assign(y=(_random.logistic(size=ROWS) < X).astype(int))
GAP, LEVEL = _random.random(ROWS) < 0.1, _random.integers(0, 3, ROWS)
COUNTS = LINE.assign(y=_random.poisson(np.exp(1 + 0.3 * X) * _random.gamma(0.5, 2, ROWS)))
RATING = LINE.assign(y=(2.5 + X / 2 + NOISE).round().clip(0, 5))
AT_C = LINE.site == "c"


def with_levels(*levels, table=LINE):
    return table.assign(k=np.array(levels)[LEVEL], y=table.y + LEVEL)


def marked(table, column, mark):
    return table.assign(**{column: table[column].astype(object).mask(GAP, mark)})


def said(table, no="no", yes="yes"):
    return table.assign(y=table.y.map({0: no, 1: yes}))


def at_c(table, other):
    return pd.concat([table[~AT_C], other[AT_C]]).sort_index()


# What is written, the options, the table that is meant, and its model.
CASES = {
    "spss": (marked(said(BINARY), "y", "#NULL!"), {}, BINARY[~GAP], smf.logit),
    "stata": (marked(LINE, "x", ".a"), {}, LINE[~GAP], smf.ols),
    "sas": (marked(LINE, "x", "._"), {}, LINE[~GAP], smf.ols),
    "excel": (marked(LINE, "y", "#DIV/0!"), {}, LINE[~GAP], smf.ols),
    "sentinel": (marked(LINE, "x", -200.0), {"missing": "-200"}, LINE[~GAP], smf.ols),
    "no sentinel": (
        marked(LINE, "x", -200),
        # With x of no use the sites happen to differ: statsmodels' F test gives p = 0.004.
        {"missing": "NA", "site_effects": "none"},
        LINE.assign(x=LINE.x.mask(GAP, -200)),
        smf.ols,
    ),
    "regions": (
        with_levels("AF", "EU", "NA"),
        {"missing": ""},
        with_levels("AF", "EU", "NA"),
        smf.ols,
    ),
    "genotypes": (with_levels("AA", "Aa", "aa"), {}, with_levels("AA", "Aa", "aa"), smf.ols),
    "ltd": (
        at_c(with_levels("Co", "Ltd", "Plc"), with_levels("co", "Ltd.", "Plc")),
        {},
        with_levels("Co", "Ltd", "Plc"),
        smf.ols,
    ),
    "one-two": (said(BINARY, 1, 2), {}, BINARY, smf.logit),
    "padded": (said(BINARY, "01", "02"), {}, BINARY, smf.logit),
    "five-ten": (said(BINARY, 5, 10), {"model": "logistic"}, BINARY, smf.logit),
    "yes at one site": (at_c(BINARY, said(BINARY)), {}, BINARY, smf.logit),
    "rating": (RATING, {}, RATING, smf.ols),
    "one-site-left": (BINARY.assign(scan=np.where(AT_C, NOISE, np.nan)), {}, BINARY, smf.logit),
}
# What is written, and what the refusal says.
REFUSED = {
    "sentinel": (marked(LINE, "x", -200), "'x' holds -200.*--missing x=-200"),
    "regions": (with_levels("AF", "EU", "NA"), "'k', NA .*--missing"),
    "target recoded": (at_c(BINARY, said(BINARY, 1, 2)), "1 and 2'? at (site )?c.*--categorical"),
    "feature recoded": (LINE.assign(sex=(X > 0) * 1 + AT_C), "sex.*1 and 2'? at (site )?c"),
}


@pytest.fixture
def written(tmp_path):
    def write(table):
        table.to_csv(whole := tmp_path / "all.csv", index=False)
        files = {site: tmp_path / f"{site}.csv" for site in "abc"}
        for site, path in files.items():
            table[table.site == site].drop(columns="site").to_csv(path, index=False)
        return whole, files

    return write


def means(result):
    return {name: estimate.mean for name, estimate in result.estimates.items()}


@pytest.mark.parametrize("case", CASES)
def test_every_way_in_fits_and_predicts_the_table_that_was_meant(case, written):
    table, options, meant, model = CASES[case]
    whole, files = written(table)
    reference = model("y ~ x" + " + k" * ("k" in meant), meant).fit(disp=0)
    names = (name.replace("[T.", "=").rstrip("]") for name in reference.params.index[1:])
    expected = dict(zip(("intercept", *names), reference.params, strict=True))
    expected = pytest.approx(expected, abs=0.002)

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    done = CliRunner().invoke(simulate, [str(whole), "--site=site", "--target=y", "--json", *flags])
    found = json.loads(done.stdout)["agents"][0]["coefficients"]
    assert {name: each["mean"] for name, each in found.items()} == expected

    results = [peer.fit(list(files.values()), "y", **options)]
    results += separately(dict.fromkeys("abc", whole), site="site", **options)
    if case == "one-site-left":
        with pytest.raises(BaygoError, match=r"column scan is .*--features"):
            separately(files, **options)
        options = {"features": "x"}
    results += separately(files, **options)
    for result in results:
        assert means(result) == expected
        columns = result.predict(whole).columns()
        predicted = (
            columns["mean"]
            if model is smf.ols
            else [columns[n] for n in columns if n.startswith("p(")][1]
        )
        np.testing.assert_allclose(predicted[meant.index], reference.predict(meant), atol=0.02)
        assert np.isnan(predicted).sum() == (
            GAP.sum() if case in ("stata", "sas", "sentinel") else 0
        )


@pytest.mark.parametrize("case", REFUSED)
def test_every_way_in_refuses_what_is_ambiguous(case, written):
    table, cause = REFUSED[case]
    whole, files = written(table)
    for way in (
        lambda: peer.fit(whole, "y", site="site"),
        lambda: peer.fit(list(files.values()), "y"),
        lambda: separately(files, privacy="open"),  # only then is the odd site named to others
        lambda: separately(dict.fromkeys("abc", whole), site="site"),
    ):
        with pytest.raises(BaygoError, match=cause):
            way()


def test_a_recoded_target_is_refused_under_a_named_model_until_it_is_called_categorical():
    table = at_c(BINARY, said(BINARY, 1, 2))
    with pytest.raises(BaygoError, match="1 and 2 at site c"):
        peer.fit(table, "y", site="site", model="logistic")
    assert "2: x" in peer.fit(table, "y", site="site", categorical="y").estimates


def test_counts_are_poisson_for_all_sites_or_left_to_the_user(written):
    expected = smf.poisson("y ~ x", COUNTS).fit(disp=0).params.x
    _, files = written(COUNTS)
    for result in (peer.fit(list(files.values()), "y"), *separately(files)):
        assert means(result)["x"] == pytest.approx(expected, abs=0.002)
    with pytest.raises(BaygoError, match="--model"):
        separately(written(COUNTS[:90])[1])


def test_rows_to_predict_are_asked_about_a_sentinel_too(written):
    result, (whole, _) = peer.fit(LINE, "y", site="site"), written(marked(LINE, "x", -200))
    with pytest.raises(BaygoError, match="--missing x=-200"):
        result.predict(whole)
    assert (np.isnan(result.predict(whole, missing="-200").columns()["mean"]) == GAP).all()


def test_in_a_frame_text_is_text():
    assert "k=NA" in peer.fit(with_levels("AF", "EU", "NA"), "y", site="site").estimates


def test_a_column_named_like_a_level_is_shown_beside_it():
    table = with_levels("a", "b", "c").assign(**{"k=b": NOISE})
    expected = {"intercept": 0, "x": 2, "k=b": 1, "k=c": 2, "column k=b": 1}
    assert means(peer.fit(table, "y", site="site")) == pytest.approx(expected, abs=0.01)


def test_a_copy_of_a_file_is_refused_by_name(written, tmp_path):
    _, files = written(LINE)
    (copy := tmp_path / "a (1).csv").write_bytes(files["a"].read_bytes())
    with pytest.raises(BaygoError, match=r"a \(1\).csv is a copy of .*a.csv"):
        peer.fit([*files.values(), copy], "y")
